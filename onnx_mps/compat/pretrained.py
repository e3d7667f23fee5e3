"""Opens what `from_pretrained` models stored in format 2, when they were wrappers around their graphs' modules.

Every key then started with the wrapper's attribute, and pickles name a class for each task.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from onnx_mps.compat.genai import joined_path
from onnx_mps.errors import SaveError
from onnx_mps.nn.module import OnnxModule

# By the part of the layout.
OLD_PREFIXES = {"model": "onnx_module.", "encoder": "encoder.onnx_module."}


def adapter_key_mapping(shown: dict[str, list[tuple[str, str]]]) -> dict[str, str]:
    """Patterns with which peft renames an old adapter's keys, which it must find before the model sees them."""
    return {
        rf"^{re.escape(OLD_PREFIXES[part] + ours)}\.": f"{theirs}.".replace("\\", r"\\")
        for part in shown.keys() & OLD_PREFIXES.keys()
        for ours, theirs in reversed(shown[part])
    }


def upgrade_adapter(model: Any, source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Copy the folder of an adapter of format 2, with today's names for the layers that its configuration targets.

    It is needed where peft finds none of the targets. Other adapters open as they are.

    model: what `load` or `from_pretrained` gives for the files that the adapter was trained on.
    """
    from onnx_mps.compat.format2 import EarlierKeys

    if Path(target).exists():
        raise SaveError(f"{os.fspath(target)!r} exists. Name a new folder.")
    config = json.loads((Path(source) / "adapter_config.json").read_text(encoding="utf-8"))
    paths = {layer: path for path, layer in model.named_modules()}
    modules = (
        {"": model}
        if isinstance(model, OnnxModule)
        else {
            OLD_PREFIXES[part]: feeder.module
            for part, feeder in model._onnx_runner.feeders.items()
            if part in OLD_PREFIXES
        }
    )
    new_paths = [
        (prefix + joined_path(module, old), paths.get(module.get_submodule(today), today))
        for prefix, module in modules.items()
        for today, old in EarlierKeys(module, 2).layers.items()
    ]
    for field in ("target_modules", "exclude_modules", "modules_to_save"):
        if isinstance(names := config.get(field), list):
            config[field] = sorted({new for name in names for new in _renamed(name, new_paths)})
    shutil.copytree(source, target)
    (Path(target) / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _renamed(name: str, new_paths: list[tuple[str, str]]) -> list[str]:
    """The paths of the layers that an entry of the configuration stood for, which is a path or the end of one."""
    return [new for old, new in new_paths if f".{old}".endswith(f".{name}")] or [name]


class PickledWrapper(nn.Module):
    """Stands for any class of the wrappers while pickle fills it, and then becomes today's model."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(state["feeder"]).update(module=state["_modules"]["onnx_module"], config=state["config"])
        vars(state["feeder"].cache).update(states=[])
        if "origin" not in state:  # an encoder, which its encoder-decoder takes in
            return
        from onnx_mps.integrations.transformers.loading import assemble

        encoder = state["_modules"].get("encoder")
        feeders = {"model": state["feeder"]} | ({"encoder": encoder.feeder} if encoder else {})
        modes = {module: module.training for feeder in feeders.values() for module in feeder.module.modules()}
        model: Any = assemble(state["config"], feeders).train(state["training"])
        for module, mode in modes.items():
            module.training = mode
        carried = {name: state[name] for name in ("origin", "generation_config", "peft_config") if name in state}
        self.__class__, self.__dict__ = type(model), vars(model) | carried
