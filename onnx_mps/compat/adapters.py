"""Adds LoRA to the layers that an old adapter was trained on, and that its configuration no longer names.

peft has looked for such a layer's old name in vain, and would drop its weights without a word.
"""

from __future__ import annotations

import copy

from torch import nn

from onnx_mps.errors import InputError
from onnx_mps.nn.module import OnnxModule


def add_adapters(host: nn.Module, module: OnnxModule, paths: list[str]) -> None:
    """Give the adapter that is being loaded to each of these layers that lacks it.

    host: what was handed to peft, which is `module` or the model around it.
    """
    name, config = next(reversed(getattr(host, "peft_config", {}).items()), ("", None))
    layers = {path: module.get_submodule(path) for path in paths}
    adapters = {path: getattr(layer, "lora_A", ()) for path, layer in layers.items()}
    bare = [path for path, names in adapters.items() if (name not in names if config else not names)]
    if not bare:
        return
    if config is None or not isinstance(config.target_modules, set):
        raise InputError(
            f"This adapter was trained on joined projections or under older names, and has weights for {bare[0]!r}. "
            "Add that layer and its like to the adapter's target_modules."
        )
    import peft

    parts = copy.copy(config)
    parts.target_modules, parts.modules_to_save = set(bare), None
    trained = {weight: weight.requires_grad for weight in module.parameters()}
    holder = nn.Module()  # peft leaves its marks on this, and not on the model
    holder._modules.update(module._modules)
    peft.inject_adapter_in_model(parts, holder, name)
    for path in bare:
        module.set_submodule(path, holder.get_submodule(path).train(layers[path].training))
    for weight in module.parameters():
        weight.requires_grad_(trained.get(weight, not config.inference_mode))
    config.target_modules |= {path.rpartition(".")[2] for path in bare}
