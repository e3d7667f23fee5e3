"""The joined projections of onnxruntime-genai's files, which formats 1 and 2 held as one layer each."""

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
        state.update((match[1] + old + match[3], part) for (old, _), part in zip(_PARTS[match[2]], parts))
    return state
