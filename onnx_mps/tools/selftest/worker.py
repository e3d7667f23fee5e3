"""The self-test's child process. It prints lines of JSON: one about the device, then one for each check."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from dataclasses import asdict
from typing import Any

import torch

from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.devices import choose_device
from onnx_mps.testing import presenting
from onnx_mps.tools.selftest.checks import plan


def main(device: str, only: str, first: int, virtual: list[list[int]] | None) -> None:
    # What libraries print goes to standard error, which the parent quotes after a crash.
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=messages, flush=True)

    with contextlib.ExitStack() as stack:
        if virtual:
            torch_version, macos = ("{}.{}".format(*version) for version in virtual)
            stack.enter_context(presenting(torch=torch_version, macos=macos))
        try:
            target = choose_device(device)
        except OnnxMpsError as error:
            send({"problem": str(error)})
            return
        send(_describe(target))
        for job in plan(target, only)[first:]:
            send(asdict(job.run(target)))


def _describe(device: torch.device) -> dict[str, str]:
    if device.type == "mps":
        return {"GPU": torch.backends.mps.get_name()}
    return {"GPU": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
