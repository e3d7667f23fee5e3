"""Calls a stock layer so that it has ONNX's meaning and avoids the faults of torch's MPS backend.

Layers are torch's exact classes, since peft, quantisers and users test for those. So it is the caller that steers them.
A layer that nothing watches is computed directly, which also saves the cost of a module call. Any other is called as
usual, while its `torch.nn.functional` calls are redirected.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_mps import torch_internals
from onnx_mps.compiler.rules.gathering import embed
from onnx_mps.mps.workarounds.conv import convolve, convolve_transposed
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.nn.layers import functional
from onnx_mps.nn.layers.batch_norms.layer import RESTORED_CLASSES, awaits_statistics, run_restored
from onnx_mps.nn.layers.quantized import QUANTIZED_CLASSES
from onnx_mps.nn.layers.scaled import ScaledEmbedding, ScaledQuantizedEmbedding
from onnx_mps.ops.standard import activations, pool

_LIBRARIES = ("torch.nn.modules.", "onnx_mps.", "peft.tuners.lora.", "peft.utils.other")


def call_layer(layer: Any, *inputs: Any) -> Any:
    """Call whatever stands in the place of a layer or a block now."""
    direct = _DIRECT.get(type(layer)) if len(inputs) == 1 else None
    if direct is None:
        # peft's wrappers call a stock layer, and pruning or a parametrization gives it a subclass.
        is_layer = isinstance(layer, _REDIRECTED) and not hasattr(layer, "_onnx_code")
        if not (is_layer or type(layer).__module__.startswith("peft.")):
            return layer(*inputs)
    elif not needs_real_call(layer) and (result := direct(layer, *inputs)) is not NotImplemented:
        return result
    with _Redirect():
        return layer(*inputs)


def run_as(kind: type[nn.Module], layer: nn.Module, input: Tensor) -> Tensor:
    """Compute a layer of a subclass as its stock class `kind` would."""
    result = _DIRECT[kind](layer, input)
    return kind.forward(layer, input) if result is NotImplemented else result


def unwrapped(module: Any) -> Any:
    """The module that peft's wrapper for `modules_to_save` would just pass a call on to. Any other is given back."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.utils.other", "ModulesToSaveWrapper") or needs_real_call(module):
        return module
    copies, names = module.modules_to_save, [] if module.disable_adapters else module.active_adapters
    return copies[names[0]] if names and all(name in copies for name in names) else module.original_module


def needs_real_call(module: nn.Module) -> bool:
    """Whether calling the module would do, or show, anything but what its class was written to do."""
    return is_hooked(module) or are_all_modules_watched() or not has_own_forward(type(module))


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module would run anything but its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl
    )


def has_own_forward(kind: type[nn.Module]) -> bool:
    """Whether a class still computes as its library wrote it, and not through a patch from elsewhere."""
    for method in (kind.forward, getattr(kind, "_conv_forward", kind.forward)):
        # A patch may copy the name and the `__module__` of what it wraps, but not its globals.
        if not getattr(method, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
            return False
    return True


def are_all_modules_watched() -> bool:
    """Whether a global hook, or a profiler that follows Python's calls, expects every module to be called."""
    if torch.compiler.is_compiling():
        return bool(torch_internals.has_global_hooks())
    return bool(torch_internals.has_global_hooks()) or (sys.getprofile() is not None and torch_internals.is_profiling())


def has_plain_geometry(layer: Any) -> bool:
    """Whether a convolution's settings are as it was built. A user may assign a number, a list or "same" later."""
    if not type(layer.stride) is type(layer.padding) is type(layer.dilation) is tuple or layer.padding_mode != "zeros":
        return False
    return all(type(size) is int for size in (*layer.stride, *layer.padding, *layer.dilation))


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        stand_in, keywords = functional.STAND_INS.get(function), keywords or {}
        result = NotImplemented if stand_in is None else stand_in(*arguments, **keywords)
        return function(*arguments, **keywords) if result is NotImplemented else result


def _pair(layer: nn.Module, stored: dict[str, Any], first: str = "weight", second: str = "bias") -> tuple[Any, Any]:
    """Two tensors of a layer, by default its weight and bias.

    This avoids the slow `Module.__getattr__`, unless pruning or a parametrisation computes one of them.
    """
    if first in stored and second in stored:
        return stored[first], stored[second]
    return getattr(layer, first), getattr(layer, second)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, *_pair(layer, layer._parameters))


def _conv(layer: Any, input: Tensor) -> Tensor:
    if not has_plain_geometry(layer):
        return NotImplemented
    return convolve(input, *_pair(layer, layer._parameters), layer.stride, layer.padding, layer.dilation, layer.groups)


def _conv_transpose(layer: Any, input: Tensor) -> Tensor:
    if not has_plain_geometry(layer):
        return NotImplemented
    geometry = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    return convolve_transposed(input, *_pair(layer, layer._parameters), *geometry)


def _embedding(layer: nn.Embedding, input: Tensor) -> Tensor:
    if layer.max_norm is not None or layer.sparse or layer.scale_grad_by_freq:
        return NotImplemented
    return embed(input, layer.weight, layer.padding_idx)


def _scaled_embedding(layer: ScaledEmbedding, input: Tensor) -> Tensor:
    return run_as(nn.Embedding, layer, input) * layer.embed_scale


def _batch_norm(layer: Any, input: Tensor) -> Tensor:
    if awaits_statistics(layer):
        return run_restored(layer, input)
    mean, variance = _pair(layer, layer._buffers, "running_mean", "running_var")
    momentum = layer.momentum
    if layer.training and not layer.track_running_stats:
        return batch_norm(input, None, None, *_pair(layer, layer._parameters), True, 0.0, layer.eps)
    if layer.training:
        layer.num_batches_tracked.add_(1)
        momentum = 1 / float(layer.num_batches_tracked) if momentum is None else momentum
    training = layer.training or mean is None
    return batch_norm(input, mean, variance, *_pair(layer, layer._parameters), training, momentum or 0.0, layer.eps)


def _layer_norm(layer: nn.LayerNorm, input: Tensor) -> Tensor:
    return torch.layer_norm(input, layer.normalized_shape, *_pair(layer, layer._parameters), layer.eps)


def _group_norm(layer: nn.GroupNorm, input: Tensor) -> Tensor:
    return functional.group_norm(input, layer.num_groups, *_pair(layer, layer._parameters), layer.eps)


def _instance_norm(layer: Any, input: Tensor) -> Tensor:
    return functional.instance_norm(input, layer.running_mean, None, *_pair(layer, layer._parameters), eps=layer.eps)


def _for_rank(rank: int) -> dict[str, Callable[..., Tensor]]:
    def max_pool(layer: Any, input: Tensor) -> Tensor:
        window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
        return functional.max_pool(rank, input, *window, layer.return_indices)

    def average_pool(layer: Any, input: Tensor) -> Tensor:
        window = layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode, layer.count_include_pad
        return functional.average_pool(rank, input, *window, vars(layer).get("divisor_override"))

    def global_average_pool(layer: Any, input: Tensor) -> Tensor:
        return functional.adaptive_pool(pool.global_average_pool, rank, input, layer.output_size)

    def global_max_pool(layer: Any, input: Tensor) -> Tensor:
        return functional.adaptive_pool(pool.global_max_pool, rank, input, layer.output_size, layer.return_indices)

    return {
        "Conv": _conv,
        "ConvTranspose": _conv_transpose,
        "BatchNorm": _batch_norm,
        "InstanceNorm": _instance_norm,
        "MaxPool": max_pool,
        "AvgPool": average_pool,
        "AdaptiveAvgPool": global_average_pool,
        "AdaptiveMaxPool": global_max_pool,
    }


# Each gives NotImplemented for a setting that it leaves to the layer's own `forward`.
_DIRECT: dict[type[nn.Module], Callable[..., Tensor]] = {
    nn.Linear: _linear,
    nn.Embedding: _embedding,
    ScaledEmbedding: _scaled_embedding,
    nn.LayerNorm: _layer_norm,
    nn.GroupNorm: _group_norm,
    nn.PReLU: lambda layer, input: functional.channel_prelu(input, layer.weight),
    nn.Softmax: lambda layer, input: functional.softmax(activations.softmax, input, layer.dim),
    nn.LogSoftmax: lambda layer, input: functional.softmax(activations.log_softmax, input, layer.dim),
    **{getattr(nn, f"{name}{rank}d"): direct for rank in (1, 2, 3) for name, direct in _for_rank(rank).items()},
}
_REDIRECTED = (*_DIRECT, nn.RNNBase)
_DIRECT |= dict.fromkeys(RESTORED_CLASSES.values(), _batch_norm)
_DIRECT |= {
    kind: kind.forward  # type: ignore[attr-defined]
    for kind in (
        nn.Identity, nn.Dropout, nn.Flatten, nn.RMSNorm, nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh,
        nn.Hardswish, nn.Hardsigmoid, nn.LeakyReLU, nn.ELU, nn.Hardtanh, nn.Mish, nn.Softplus, nn.Softsign,
        nn.CELU, nn.SELU, nn.Upsample, *QUANTIZED_CLASSES.values(), ScaledQuantizedEmbedding,
    )
}  # fmt: skip
#: The classes whose calls we know.
STOCK_LAYERS = frozenset(_DIRECT)
