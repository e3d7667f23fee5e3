"""The joined projections of onnxruntime-genai's files, which formats 1 and 2 held as one layer each.

Phi-3's original joins gate and up in the same way, so its states and adapters are split by these functions too.
"""

from __future__ import annotations

import re

from torch import Tensor

from onnx_mps.compat.keys import State
from onnx_mps.nn.module import OnnxModule

_JOINED = re.compile(r"(model\.layers\.\d+\.)(attn\.qkv_proj|mlp\.gate_up_proj)(\..+)")
# For each part, its path in formats 1 and 2 if the file had not joined it, and its path today.
_PARTS = {
    "attn.qkv_proj": [(f"attn.{name}_proj", f"self_attn.{name}_proj") for name in "qkv"],
    "mlp.gate_up_proj": [(f"mlp.{name}_proj", f"mlp.{name}_proj") for name in ("gate", "up")],
}
_SHARED_BY_PARTS = re.compile(r"lora_A|weight_groups|g_idx")


def joined_path(module: OnnxModule, path: str) -> str:
    """The path that formats 1 and 2 gave a layer or a weight, given the one that it has if nothing is joined."""
    for joined, parts in _PARTS.items():
        for part in (part for part, _ in parts if f".{part}" in path):
            concat = f"/{path.partition(part)[0]}{joined}/Concat".replace(".", "/").replace("layers/", "layers.")
            return path.replace(part, joined) if concat.encode() in module.onnx_source.skeleton else path
    return path


def with_split_projections(module: OnnxModule, given: State) -> State:
    """The state as it would be if the file had held each projection apart. An adapter's parts share its A matrix."""
    state, layers = {}, module.onnx_source.layers
    for key, value in given.items():
        match = _JOINED.fullmatch(key)
        paths = [match[1] + path for _, path in _PARTS[match[2]]] if match else []
        if not match or not isinstance(value, Tensor) or not all(path in layers for path in paths):
            state[key] = value
            continue
        widths = [getattr(module.get_submodule(path), "out_features", 0) for path in paths]
        if _SHARED_BY_PARTS.search(key) or not value.ndim:
            parts = [value] * len(paths)
        elif all(widths) and len(value) % sum(widths) == 0:
            parts = list(value.split([width * len(value) // sum(widths) for width in widths]))
        else:
            state[key] = value
            continue
        # peft puts the adapter's name only into the keys of the layers that it has found.
        ending, adapters = match[3], list(getattr(module.get_submodule(paths[0]), "lora_A", ()))
        if adapters and ending.endswith(("lora_A.weight", "lora_B.weight")):
            ending = f"{ending.removesuffix('weight')}{adapters[-1]}.weight"
        state.update((match[1] + old + ending, part) for (old, _), part in zip(_PARTS[match[2]], parts))
    return state


def adapted_parts(module: OnnxModule, given: State) -> list[str]:
    """The paths of the parts of each joined projection for which the state holds a LoRA adapter."""
    joined = [match for key in given if (match := _JOINED.fullmatch(key)) and ".lora_A." in key]
    paths = [match[1] + path for match in joined for _, path in _PARTS[match[2]]]
    return [path for path in paths if path in module.onnx_source.layers]
