"""The modules of the tree. Pickled modules refer to these names."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.workarounds.conv import convolve, convolve_transposed
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.ops.internal.layers import channel_prelu
from onnx_mps.ops.standard.normalization import group_normalization


class Scope(nn.Module):
    """A module of the original model that the file keeps only as a name. It groups layers and is never called."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OnnxMpsError(
            "This module only groups layers by name and is never called. Use one of the layers inside it, "
            "or get any value of the graph with onnx_mps.load(path, outputs=[...])."
        )

    # A hook here would never fire.
    forward = register_forward_hook = register_forward_pre_hook = register_full_backward_hook = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        check_replacement(self, name, value)
        super().__setattr__(name, value)


class ScopeList(Scope):
    """A scope whose children are numbered. The numbers of children without weights are missing."""

    def __getitem__(self, index: int | slice) -> Any:
        return nn.ModuleList(list(self)[index]) if isinstance(index, slice) else self._modules[self._name_at(index)]

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, self._name_at(index), module)

    def __iter__(self) -> Iterator[nn.Module]:
        return (self.get_submodule(name) for name in sorted(self._modules, key=int))

    def __len__(self) -> int:
        return len(self._modules)

    def _name_at(self, index: int) -> str:
        name = sorted(self._modules, key=int)[index] if index < 0 else str(index)
        if name not in self._modules:
            raise IndexError(f"There is no child {index}; the children are {', '.join(self._modules)}.")
        return name


def check_replacement(parent: nn.Module, name: str, new: object) -> None:
    """The graph calls the layers in a scope directly, so a module in the scope's place would not run."""
    old = vars(parent).get("_modules", {}).get(name)
    # peft's wrapper for `modules_to_save` hands out the layers of its copy.
    if isinstance(old, Scope) and not isinstance(new, Scope) and getattr(new, "original_module", None) is not old:
        inside = [f"{name}.{path}" for path, layer in old.named_modules() if not isinstance(layer, Scope)]
        raise OnnxMpsError(
            f"{name!r} only groups layers by name, so a module in its place would never be called. "
            f"Replace the layers inside it one by one{f', such as {inside[-1]!r}' if inside else ''}."
        )


class BoundForward:
    """Holds its layer weakly. In a cycle, a dropped model's weights would stay until the next full collection."""

    def __init__(self, function: Callable[..., Tensor], layer: nn.Module) -> None:
        self.function, self.layer = function, weakref.ref(layer)

    def __call__(self, input: Tensor) -> Tensor:
        return self.function(self.layer(), input)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundForward, (self.function, self.layer())


def guarded(layer: nn.Module) -> nn.Module:
    """The same stock layer, computing through the mps workarounds.

    The method is set on the instance because peft, quantisers and users test for the exact stock class.
    """
    if forward := next((forward for kinds, forward in _FORWARDS if isinstance(layer, kinds)), None):
        layer.forward = BoundForward(forward, layer)
    return layer


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether something other than `guarded` has replaced the instance's `forward`."""
    forward = vars(module).get("forward")
    return forward is not None and not isinstance(forward, BoundForward)


def _pair(layer: nn.Module, stored: dict[str, Any], first: str = "weight", second: str = "bias") -> tuple[Any, Any]:
    """Avoids the slow `Module.__getattr__`, unless pruning or a parametrisation computes one of them."""
    if first in stored and second in stored:
        return stored[first], stored[second]
    return getattr(layer, first), getattr(layer, second)


def linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, *_pair(layer, layer._parameters))


def conv_forward(layer: Any, input: Tensor) -> Tensor:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return type(layer).forward(layer, input)
    return convolve(input, *_pair(layer, layer._parameters), layer.stride, layer.padding, layer.dilation, layer.groups)


def conv_transpose_forward(layer: Any, input: Tensor) -> Tensor:
    geometry = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    return convolve_transposed(input, *_pair(layer, layer._parameters), *geometry)


def embedding_forward(layer: nn.Embedding, input: Tensor) -> Tensor:
    """ONNX counts negative indices from the end. Indexing does so in one launch, but its backward pass is slow."""
    weight = layer.weight
    if layer.max_norm is None and not (weight.requires_grad and torch.is_grad_enabled()):
        return weight[input] if input.dim() else weight[input[None]][0]
    return nn.Embedding.forward(layer, input.add(input < 0, alpha=weight.shape[0]))


def batch_norm_forward(layer: Any, input: Tensor) -> Tensor:
    mean, variance = _pair(layer, layer._buffers, "running_mean", "running_var")
    momentum = layer.momentum
    if layer.training and not layer.track_running_stats:
        return batch_norm(input, None, None, *_pair(layer, layer._parameters), True, 0.0, layer.eps)
    if layer.training:
        layer.num_batches_tracked.add_(1)
        momentum = 1 / float(layer.num_batches_tracked) if momentum is None else momentum
    training = layer.training or mean is None
    return batch_norm(input, mean, variance, *_pair(layer, layer._parameters), training, momentum or 0.0, layer.eps)


def layer_norm_forward(layer: nn.LayerNorm, input: Tensor) -> Tensor:
    return torch.layer_norm(input, layer.normalized_shape, *_pair(layer, layer._parameters), layer.eps)


def group_norm_forward(layer: Any, input: Tensor) -> Tensor:
    """Unlike torch's, ONNX's instance and group norms accept a single value per group."""
    groups = layer.num_groups if isinstance(layer, nn.GroupNorm) else layer.num_features
    return group_normalization(input, *_pair(layer, layer._parameters), num_groups=groups, epsilon=layer.eps)


def prelu_forward(layer: nn.PReLU, input: Tensor) -> Tensor:
    return channel_prelu(input, layer.weight)


_FORWARDS: list[tuple[Any, Callable[..., Tensor]]] = [
    (nn.Linear, linear_forward),
    (nn.Conv1d | nn.Conv2d | nn.Conv3d, conv_forward),
    (nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d, conv_transpose_forward),
    (nn.Embedding, embedding_forward),
    (nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d, batch_norm_forward),
    (nn.LayerNorm, layer_norm_forward),
    (nn.GroupNorm | nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d, group_norm_forward),
    (nn.PReLU, prelu_forward),
]
