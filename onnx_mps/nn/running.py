"""What generated code calls to reach its module's children, and to share work within a pass of the model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _is_tracing

from onnx_mps.mps.workarounds.threads import memo_of_pass
from onnx_mps.nn.layers.dispatch import call_layer, call_module, is_watched

_MOST_REMEMBERED = 16
_WITHOUT_SETTINGS = {nn.SiLU: F.silu, nn.ReLU: F.relu, nn.Mish: F.mish}


def fetch(module: Any, path: tuple[str, ...]) -> Any:
    """`Module.__getattr__` is slow: six steps cost about a launch. Wrappers, such as peft's, still need it."""
    for step in path:
        children: Any = getattr(module, "_modules", ())
        module = children[step] if step in children else getattr(module, step)
    return module


def call_block(block: Any, /, *inputs: Any) -> Any:
    """`block` is whatever stands in a block's place now. One that nothing watches is spared the module call."""
    run = None if torch.compiler.is_compiling() else getattr(type(block), "_onnx_run_inside", None)
    if run is None or _is_tracing() or block._onnx_checkpointed or is_watched(block):
        return call_module(block, *inputs)
    return run(block, inputs)


def call_in_turn(modules: Iterable[nn.Module], x: Any, *others: Any) -> Any:
    """Each module takes the last one's result, and the same further arguments."""
    for index, module in enumerate(modules):  # noqa: B007 - `failures` reads the index off this frame
        is_block = others or hasattr(type(module), "_onnx_run_inside")
        x = call_block(module, x, *others) if is_block else call_layer(module, x)
    return x


def without_autocast(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    device = next((x.device.type for x in arguments if isinstance(x, Tensor)), "meta")
    if device == "meta" or not torch.is_autocast_enabled(device):
        return function(*arguments, **keywords)
    with torch.autocast(device, enabled=False):
        return function(*arguments, **keywords)


def reuse(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """The function's result, which an earlier block may have computed from these very tensors.

    So each layer can take the mask that the original's takes, and yet the mask is prepared once.
    """
    if torch.compiler.is_compiling():
        return function(*arguments, **keywords)
    given, calls = (*arguments, *keywords.items()), memo_of_pass().setdefault((reuse, function), [])
    for earlier, versions, result in calls:
        if _are_same(earlier, given) and versions == _versions((given, result)):
            return result
    result = function(*arguments, **keywords)
    # A checkpointed block must save the same tensors for backward when it runs again on its own.
    if not any(tensor.requires_grad for tensor in tensors_among(given)):
        calls[:] = [(given, _versions((given, result)), result), *calls[: _MOST_REMEMBERED - 1]]
    return result


def reuse_activation(layer: nn.Module, x: Tensor) -> Any:
    """`call_layer`, where many blocks activate one input alike, as a U-Net's do with the time."""
    function = _WITHOUT_SETTINGS.get(type(layer))
    return call_layer(layer, x) if function is None or layer.inplace or is_watched(layer) else reuse(function, x)


def _are_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_same, first, second))
    return (
        type(first) is type(second) and isinstance(first, int | float | str | dict | torch.device) and first == second
    )


def tensors_among(value: Any) -> list[Tensor]:
    """Those in a call's arguments or result, through lists, tuples and slices."""
    if isinstance(value, slice):
        return tensors_among([value.start, value.stop, value.step])
    if isinstance(value, list | tuple):
        return [x for item in value if type(item) is not int for x in tensors_among(item)]
    return [value] if isinstance(value, Tensor) else []


def _versions(values: Any) -> list[int]:
    """They show whether a hook has changed a tensor in place."""
    return [tensor._version for tensor in tensors_among(values) if not tensor.is_inference()]
