"""A BatchNorm that an exporter had folded away, until its first training batch makes a stock layer of it.

The file has lost its statistics, so it starts as the identity. Any mean m and variance v give the identity too, with
the weight √(v + ε) and the bias m. So it can take the statistics of the user's data without changing what it computes.

Pickles name the classes and the hook here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.nn.layers.batch_norms.identity import STATE, is_identity, watch_tensors
from onnx_mps.torch_internals import pytree, running_ddp_module

_AWAITS_STATISTICS = "_onnx_awaits_statistics"  # an attribute that only a restored layer has
LOADED_MOMENTUM = "_onnx_momentum"  # another, with the original's
_RAISED_MOMENTUM = "_onnx_raised_momentum"
VERDICT = "_onnx_verdict"  # a dictionary that a model shares with its restored layers. Empty until one has seen data
_COPIES = "_onnx_copies"
_HAD_GRADIENT = "_onnx_had_gradient"
_ROUNDING = 1e-5  # by how much a layer's results for equal samples may differ


class _Restored(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return run_restored(self, input)

    def _get_name(self) -> str:
        return stock_class(type(self)).__name__


class RestoredBatchNorm1d(_Restored, nn.BatchNorm1d):
    """A restored BatchNorm that becomes an `nn.BatchNorm1d` at its first training batch."""


class RestoredBatchNorm2d(_Restored, nn.BatchNorm2d):
    """A restored BatchNorm that becomes an `nn.BatchNorm2d` at its first training batch."""


class RestoredBatchNorm3d(_Restored, nn.BatchNorm3d):
    """A restored BatchNorm that becomes an `nn.BatchNorm3d` at its first training batch."""


RESTORED_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.BatchNorm1d: RestoredBatchNorm1d,
    nn.BatchNorm2d: RestoredBatchNorm2d,
    nn.BatchNorm3d: RestoredBatchNorm3d,
}


def stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that a restored BatchNorm becomes, or else `kind` itself."""
    return next((stock for stock, restored in RESTORED_CLASSES.items() if kind is restored), kind)


def start_waiting(model: nn.Module, layers: list[nn.Module]) -> None:
    """Make restored BatchNorms of the model's layers that were just built as the identity."""
    verdict = vars(model)[VERDICT] = {}
    for layer in layers:
        set_waiting(layer, True)
        vars(layer).update({LOADED_MOMENTUM: layer.momentum, VERDICT: verdict, _COPIES: _Copies(layer)})
        watch_tensors(layer)


def hand_over(old: object, new: object) -> None:
    """Have a SyncBatchNorm that was made from a waiting BatchNorm take the statistics in its place."""
    if isinstance(new, nn.SyncBatchNorm) and isinstance(old, nn.Module) and awaits_statistics(old):
        new.register_forward_pre_hook(_start_synchronised)


def _start_synchronised(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    if layer.training:
        if not layer.num_batches_tracked:
            _take_statistics(layer, inputs[0])
        hooks = layer._forward_pre_hooks
        del hooks[next(key for key, hook in hooks.items() if hook is _start_synchronised)]


def is_restored(layer: nn.Module) -> bool:
    return _AWAITS_STATISTICS in vars(layer)


def awaits_statistics(layer: nn.Module) -> bool:
    """Whether a call of the layer must go through `run_restored`. In eval mode that computes a stock BatchNorm."""
    return getattr(layer, _AWAITS_STATISTICS, False)


def run_restored(layer: Any, x: Tensor) -> Tensor:
    """Compute a BatchNorm that awaits its statistics, and take them if it is training.

    One with frozen weights goes on waiting, since taking statistics changes the weights. So a frozen network under a
    new head or an adapter stays exactly the file's.
    """
    if not (torch.is_grad_enabled() or layer.training or torch.compiler.is_compiling()) and is_identity(layer):
        return x
    weight, bias, mean, variance = layer.weight, layer.bias, layer.running_mean, layer.running_var
    if mean is None or weight is None or not awaits_statistics(layer):
        return nn.BatchNorm2d.forward(layer, x)  # the same function at every rank of tensor
    starts = layer.training and weight.requires_grad and x.numel() > 0
    if not starts:
        return batch_norm(x, mean, variance, weight, bias, False, 0.0, layer.eps)
    if x.numel() > x.shape[1]:  # torch refuses a single value below
        is_final = _is_real_data(layer, x)
        _take_statistics(layer, x)
        if is_final:
            _start(layer, len(x))
    # Copies, since the next batch may change them before this one's backward pass.
    mean, variance, weight, bias = (tensor.clone() for tensor in (mean, variance, weight, bias))
    if awaits_statistics(layer) and weight.requires_grad:
        weight.register_hook(lambda _: setattr(layer, _HAD_GRADIENT, True))
    return batch_norm(x, mean, variance, weight, bias, True, 0.0, layer.eps)


@torch.no_grad()
def _is_real_data(layer: Any, x: Tensor) -> bool:
    """Whether the statistics of a batch may stay. Those of a probe, such as zeros or one sample, give way to the next.

    Single samples count after a backward pass, which shows that they are what the model trains on. One layer's yes
    holds for all, since samples may hardly differ deep in a network, and each look at them waits for the device.
    """
    if torch.compiler.is_compiling():
        return True  # a trace cannot read values
    if not (verdict := vars(layer).setdefault(VERDICT, {})):
        values = x.float()
        differ = (values - values[:1]).square().sum() > _ROUNDING**2 * values.square().sum()
        is_real = differ | (len(x) == 1 and _HAD_GRADIENT in vars(layer))
        if _mean_over_ranks(is_real.float().reshape(1, 1, 1)) > 0:
            verdict["is_real"] = True
    return bool(verdict)


def _start(layer: Any, samples: int) -> None:
    """Make a stock layer of one that has its statistics.

    A folded kernel may be many times smaller than the original's, and then a step changes it so much more that
    running statistics fall behind. They follow faster where batches are large enough for a few to give a good estimate.
    """
    if layer.momentum and layer.momentum == vars(layer).get(LOADED_MOMENTUM):  # one that the user has set stays
        layer.momentum = max(layer.momentum, 0.5 if samples >= 32 else 0.25 if samples >= 16 else 0)
        setattr(layer, _RAISED_MOMENTUM, layer.momentum)
    layer.num_batches_tracked.add_(1)
    set_waiting(layer, False)


def run_first_batches(model: Any, inputs: Any, run: Callable[[], Any]) -> Any:
    """Run a model that is training, and let statistics that came from random noise give way to those of data.

    Looking at a batch waits for the device. So it ends with the batch after the first backward pass.
    """
    verdict = vars(model)[VERDICT]
    if verdict.get("is_noise") and not _is_noise(inputs):
        verdict.clear()
        for layer in model.modules():
            if is_restored(layer) and layer.num_batches_tracked is not None:
                if layer.momentum == vars(layer).get(_RAISED_MOMENTUM, -1):
                    layer.momentum = vars(layer)[LOADED_MOMENTUM]
                layer.num_batches_tracked.zero_()
                set_waiting(layer, True)
    elif verdict.get("has_trained"):
        verdict["is_noise"] = False
    results = run()
    if verdict and "is_noise" not in verdict:
        verdict["is_noise"] = _is_noise(inputs)
    for result in pytree.tree_leaves(results) if verdict.get("is_noise") else ():
        if isinstance(result, Tensor) and result.grad_fn:
            result.register_hook(lambda _: verdict.update(has_trained=True))
    return results


def is_in_first_batches(model: nn.Module) -> bool:
    verdict = vars(model).get(VERDICT)
    return verdict is not None and verdict.get("is_noise", True)


@torch.no_grad()
def _is_noise(inputs: Any) -> bool:
    """Whether neighbours in the largest input have nothing in common, as they have in any picture or sound."""
    signals = [x for x in inputs if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 and x.shape[-1] > 1]
    if not signals:
        return False
    x = max(signals, key=Tensor.numel).float()
    x = x - x.mean()
    limit = 0.05 + 4 / max(x.numel(), 1) ** 0.5  # chance alone stays below it
    is_noise = (x[..., 1:] * x[..., :-1]).mean().abs() < limit * x.square().mean()
    return bool(_mean_over_ranks(is_noise.float().reshape(1, 1, 1)) == 1)


class _Copies:
    """A restored layer, and the same of each deep copy that has been made of it and still exists.

    A moving average mixes the model's tensors into a copy's. Two identities with other statistics mix to no identity,
    so a copy that will take no statistics itself takes those of its source.
    """

    def __init__(self, layer: Any = None) -> None:
        self.layer, self.copies = layer, WeakSet[_Copies]()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Copies:
        self.copies.add(duplicate := _Copies(copy.deepcopy(self.layer, memo)))
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copies, (), {"layer": self.layer}

    def followers(self) -> Iterator[Any]:
        for each in list(self.copies):
            layer = each.layer
            if awaits_statistics(layer) and (tensors := [getattr(layer, name) for name in STATE]):
                is_alike = all(x is not None and x.dtype == self.layer.weight.dtype for x in tensors)
                if is_alike and not (layer.training and layer.weight.requires_grad):
                    yield layer
            yield from each.followers()


@torch.no_grad()
def _take_statistics(layer: Any, x: Tensor) -> None:
    values = x.detach().reshape(len(x), x.shape[1], -1).to(torch.promote_types(layer.weight.dtype, torch.float32))
    mean = _mean_over_ranks(values)
    variance = _mean_over_ranks((values - mean[:, None]).square())
    _set_statistics([getattr(layer, name) for name in STATE], layer.eps, mean, variance)
    if not torch.compiler.is_compiling() and _COPIES in vars(layer):
        for each in vars(layer)[_COPIES].followers():
            # Through `.data`, since a backward pass through the copy may be pending.
            tensors = [getattr(each, name).data for name in STATE]
            _set_statistics(tensors, each.eps, mean.to(tensors[0].device), variance.to(tensors[0].device))


def _set_statistics(tensors: list[Tensor], eps: float, mean: Tensor, variance: Tensor) -> None:
    """Change a layer's statistics, and its weights so that it computes in eval mode what it did."""
    old_weight, old_bias, old_mean, old_variance = tensors
    # The layer may have been trained in eval mode, so it need not be the identity. If it is, no rounding is handed on.
    slope = old_weight * (old_variance.to(mean.dtype) + eps).rsqrt()
    slope = torch.where((slope - 1).abs() < 1e-6, 1, slope)
    old_bias.copy_(old_bias - slope * old_mean + slope * mean)
    old_weight.copy_(slope * (variance + eps).sqrt())
    old_mean.copy_(mean)
    old_variance.copy_(variance)


def _mean_over_ranks(values: Tensor) -> Tensor:
    """The mean of each channel, over all ranks under DistributedDataParallel, whose weights must stay equal."""
    wrapper = running_ddp_module()
    if wrapper is None:
        return values.mean((0, 2))
    totals = torch.cat([values.sum((0, 2)), values.new_tensor([values[:, 0].numel()])])
    dist.all_reduce(totals, group=wrapper.process_group)
    return totals[:-1] / totals[-1]


def set_waiting(layer: nn.Module, waits: bool) -> None:
    """Record whether the layer awaits its statistics, and give it the class for that.

    A BatchNorm that is also a block keeps its class, and so does one that torch.compile is tracing.
    """
    setattr(layer, _AWAITS_STATISTICS, waits)
    if not torch.compiler.is_compiling():
        stock = stock_class(type(layer))
        layer.__class__ = RESTORED_CLASSES.get(stock, stock) if waits else stock
