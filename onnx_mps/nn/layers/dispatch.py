"""Calls a stock layer so that it has ONNX's meaning and avoids the faults of torch's MPS backend.

Layers are torch's exact classes, since peft, quantisers and users test for those. So it is the caller that steers them.
A layer that nothing watches is computed directly, which also saves the cost of a module call. Any other is called as
usual, while its `torch.nn.functional` calls are redirected.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import TorchFunctionMode

from onnx_mps.mps.kernels.generated.convolution import has_plain_geometry
from onnx_mps.mps.workarounds.conv import convolve, convolve_transposed
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.mps.workarounds.threads import memo_of_pass
from onnx_mps.nn.layers import functional
from onnx_mps.nn.layers.quantized import QUANTIZED_CLASSES
from onnx_mps.nn.layers.restored import RESTORED_CLASSES, awaits_statistics, run_restored
from onnx_mps.ops.standard import activations, pool


def call_layer(layer: Any, input: Any, *others: Any) -> Any:
    """`layer` is whatever stands in a layer's place now."""
    direct = _DIRECT.get(type(layer))
    if direct is None:
        # peft's wrappers call a stock layer, and pruning or a parametrization gives it a subclass.
        if not (isinstance(layer, _REDIRECTED) or type(layer).__module__.startswith("peft.")):
            return call_module(layer, input, *others)
    elif not others and not is_watched(layer) and (result := direct(layer, input)) is not NotImplemented:
        return result
    with _Redirect():
        return call_module(layer, input, *others)


def call_module(module: Any, *inputs: Any) -> Any:
    """An ordinary call. A hook, or a module that is handed a mask, may change in place what the blocks share.

    Tensors of inference mode do not count their changes, so there the shared work is forgotten.
    """
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return module(*inputs)
    if len(inputs) == 1 and isinstance(module, nn.Module) and not is_watched(module):
        return module(*inputs)
    memo_of_pass().clear()
    result = module(*inputs)
    memo_of_pass().clear()
    return result


def run_as(kind: type[nn.Module], layer: nn.Module, input: Tensor) -> Tensor:
    """What the stock class `kind` computes, for a layer of a subclass."""
    result = _DIRECT[kind](layer, input)
    return kind.forward(layer, input) if result is NotImplemented else result


def weights_of(kind: type[nn.Module], layer: Any, input: Tensor) -> tuple[Tensor, ...] | None:
    """The weight and any bias of a norm or a convolution. None unless the stock class `kind` computes it from those."""
    if type(layer) is kind and not is_watched(layer):
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    elif type(layer) is QUANTIZED_CLASSES.get(kind) and not is_watched(layer):
        weight, bias = layer.float_operands(input) or (None, None)
    else:
        return None
    if weight is None:
        return None
    return (weight,) if bias is None else (weight, bias)


def is_watched(layer: nn.Module) -> bool:
    """Whether calling the module would do anything but run its class's `forward`."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
        or layer._compiled_call_impl
        or _has_any_global_hook()
    )


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        stand_in, keywords = functional.STAND_INS.get(function), keywords or {}
        result = NotImplemented if stand_in is None else stand_in(*arguments, **keywords)
        return function(*arguments, **keywords) if result is NotImplemented else result


def _pair(layer: nn.Module, stored: dict[str, Any], first: str = "weight", second: str = "bias") -> tuple[Any, Any]:
    """Avoids the slow `Module.__getattr__`, unless pruning or a parametrisation computes one of them."""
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
    """ONNX counts negative indices from the end. Indexing does so in one launch, but its backward pass is slow."""
    weight = layer.weight
    if layer.max_norm is None and not (weight.requires_grad and torch.is_grad_enabled()):
        return weight[input] if input.dim() else weight[input[None]][0]
    return nn.Embedding.forward(layer, input.add(input < 0, alpha=weight.shape[0]))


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
        nn.Hardswish, nn.Hardsigmoid, nn.LeakyReLU, *QUANTIZED_CLASSES.values(),
    )
}  # fmt: skip
