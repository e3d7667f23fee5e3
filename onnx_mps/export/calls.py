"""Example calls of modules: their arguments, the same at other sizes, and recording those of inner modules."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from onnx_mps.ir.arrays import to_tensor
from onnx_mps.torch_internals import pytree

# An axis of a call: the position of the tensor among `CallArguments.tensors`, and the axis of that tensor.
Axis = tuple[int, int]


class CallArguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: Any) -> CallArguments:
        """The call that `example_inputs` stands for: one tensor, the arguments in order, or a dict of them by name."""
        if isinstance(inputs, Mapping):
            call = cls((), dict(inputs))
        else:
            call = cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
        return pytree.tree_map_only(np.ndarray, lambda x: x if x.dtype.kind in "OSU" else to_tensor(x), call)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self)

    def with_tensors(self, tensors: Iterable[Any]) -> CallArguments:
        return with_tensors(self, tensors)

    def resized(self, axes: Collection[Axis], size: int) -> CallArguments:
        """The same call with these axes at another size.

        The axes are cut short, or filled up with their own entries again, so that indices stay valid.
        """
        tensors = self.tensors
        for position, axis in axes:
            tensor = tensors[position]
            tensors[position] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
        return self.with_tensors(tensors)

    def moved_to(self, module: nn.Module) -> CallArguments:
        """The same call on the module's device.

        After `.half()` it gets that type too, unless the call shows that it mixes types.
        """
        stored, tensors = [*module.parameters(), *module.buffers()], self.tensors
        device = next((tensor.device for tensor in stored if not tensor.is_cpu), None) or ("cpu" if stored else None)
        dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
        narrows = dtype.itemsize == 2 and all(tensor.dtype != dtype for tensor in tensors)
        return self.with_tensors(
            x if x.dtype == torch.float64 else x.to(device, dtype if narrows and x.dtype == torch.float32 else x.dtype)
            for x in tensors
        )

    def run(self, module: nn.Module) -> Any:
        """Call the module on copies of the tensors, since it may work in place."""
        args, kwargs = self.with_tensors(tensor.clone() for tensor in self.tensors)
        return module(*args, **kwargs)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, tensors: Iterable[Any]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), tree)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in eval mode and turn gradients off, so that a run leaves no trace in it."""
    modes = {inner: inner.training for inner in module.modules()}
    try:
        for inner in modes:
            inner.training = False
        with torch.no_grad():
            yield
    finally:
        for inner, training in modes.items():
            inner.training = training


def record_calls(
    module: nn.Module, call: CallArguments, inner: Sequence[nn.Module]
) -> tuple[dict[nn.Module, list[CallArguments]], Any]:
    """Run `module` on an example, and give the calls that each of the `inner` modules got, and the result."""
    calls: dict[nn.Module, list[CallArguments]] = {each: [] for each in inner}

    def record(called: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls[called].append(pytree.tree_map_only(Tensor, Tensor.clone, CallArguments(args, kwargs)))

    with ExitStack() as hooks, evaluating(module):
        for each in calls:
            hooks.enter_context(each.register_forward_pre_hook(record, with_kwargs=True))
        return calls, call.run(module)
