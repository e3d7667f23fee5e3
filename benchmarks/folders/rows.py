"""One row of the table, which has a process of its own: a kind's inference or its training step, on both sides."""

from __future__ import annotations

import faulthandler
import tempfile
import warnings
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import onnx_mps
from benchmarks.folders.kinds import KINDS, NEW_TOKENS, STEPS, Batch, Sizes
from benchmarks.kernels.mac_path import take_mac_path
from benchmarks.models.profiling import kernels_of, print_kernels
from benchmarks.models.timing import Step, take_turns
from onnx_mps.torch_internals import pytree


class Settings(NamedTuple):
    """What all rows share. The command line describes the fields."""

    sizes: Sizes
    device: str
    seconds: float
    limit: float
    profile: int


def measure(name: str, trains: bool, settings: Settings, parent: Connection) -> None:
    """Get ready and say so, wait for the turn, and send the row. Past the time limit, show where and exit."""
    faulthandler.dump_traceback_later(settings.limit, exit=True)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", onnx_mps.ShaderFallbackWarning)
    torch.set_num_threads(1)
    work, steps, batch = _prepare(name, trains, settings)
    theirs, ours = (step(batch).detach().float() for step in steps.values())
    row = {"kind": name, "work": work, "error": ((ours - theirs).norm() / theirs.norm()).item()}
    take_turns(steps, [batch], 2, 0)
    faulthandler.cancel_dump_traceback_later()
    parent.send("ready")

    parent.recv()
    faulthandler.dump_traceback_later(settings.limit / 4 + settings.seconds, exit=True)
    times = take_turns(steps, [batch], 6 if settings.seconds else 1, settings.seconds)
    row |= {side: 1e3 * float(np.median(each)) for side, each in times.items()}
    for side, step in steps.items() if settings.profile else ():
        kernels = kernels_of(step, [batch], settings.device)
        print(f"{name}, {work}, {side}: {kernels.ms.total():.2f} ms in {kernels.launches.total():.0f} launches")
        print_kernels(kernels, settings.profile)
    parent.send(row | {"ratio": row["ours"] / row["original"]})


def _prepare(name: str, trains: bool, settings: Settings) -> tuple[str, dict[str, Step], Batch]:
    """What the work is called, the original's step and ours, and their batch."""
    kind, sizes, device = KINDS[name], settings.sizes, settings.device
    original, exported = _original(name, sizes), _original(name, sizes)
    is_pipeline = not isinstance(original, torch.nn.Module)
    if not is_pipeline:
        exported.set_attn_implementation("eager")
    with tempfile.TemporaryDirectory() as scratch:
        kind.write(exported, Path(scratch), sizes)
        if device == "cuda":
            take_mac_path()
        models = {"original": original.to(device), "ours": onnx_mps.from_pretrained(scratch).to(device)}
    torch.manual_seed(0)
    batch = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), kind.batch(original, sizes))
    if trains:
        work, step = "LoRA step" if kind.targets else "training step", _train
        models = {side: _trainable(each.unet if is_pipeline else each, kind.targets) for side, each in models.items()}
    elif is_pipeline:
        work, step = f"an image in {STEPS} steps", _draw
    else:
        work, step = (f"{NEW_TOKENS} new tokens", _generate) if original.can_generate() else ("forward", _predict)
    return work, {side: partial(step, model) for side, model in models.items()}, batch


def _original(name: str, sizes: Sizes) -> Any:
    torch.manual_seed(0)
    original = KINDS[name].build(sizes)
    return original.eval() if isinstance(original, torch.nn.Module) else original


def _draw(pipeline: Any, batch: Batch) -> torch.Tensor:
    pipeline.set_progress_bar_config(disable=True)
    seeded = torch.Generator().manual_seed(0)
    return pipeline("w5 w9", num_inference_steps=STEPS, generator=seeded, output_type="pt").images


def _generate(model: Any, batch: Batch) -> torch.Tensor:
    """The logits of the first new token, for the batch's first row."""
    prompt = {name: x[:1] for name, x in batch.items() if name != "labels"}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(
        **prompt, **lengths, do_sample=False, return_dict_in_generate=True, output_logits=True
    ).logits[0]


@torch.no_grad()
def _predict(model: Any, batch: Batch) -> torch.Tensor:
    return model(**{name: x for name, x in batch.items() if name not in ("labels", "return_loss")})[0]


def _trainable(model: Any, targets: tuple[str, ...]) -> Any:
    if targets:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=list(targets)))
    return model.train()


def _train(model: Any, batch: Batch) -> torch.Tensor:
    """Forward and backward. The optimizer's work would be the same on both sides."""
    model.zero_grad()
    output = model(**batch)
    loss = output.sample.square().mean() if "sample" in batch else output.loss
    loss.backward()
    return loss
