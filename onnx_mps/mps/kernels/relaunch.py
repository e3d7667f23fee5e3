"""Repeats a kernel's launch on other tensors of the same kind, without running its launcher again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from onnx_mps.mps.kernels.kernel import TOO_MANY_ELEMENTS, MetalKernel
from onnx_mps.mps.kernels.library import Library


class _Listener(Library):
    """Notes the launches that are asked of a library, and makes none."""

    def __init__(self, library: Library) -> None:
        super().__init__(library)
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self._compiled, name)
        return lambda *arguments, **options: self.launches.append((function, arguments, options))


def relauncher(
    kernel: MetalKernel, arguments: Sequence[Any], tensors: Sequence[Tensor]
) -> Callable[..., Tensor] | None:
    """A function of `tensors` that gives the kernel's result. The arguments' tensors must be those, or views of them.

    It holds for tensors of the same shapes, strides, offsets and dtypes. None unless the launcher makes one launch, on
    the tensors' own memory and its result.
    """
    dtype = next(x.dtype for x in arguments if isinstance(x, Tensor) and x.is_floating_point())
    if (library := kernel.library(dtype, tensors[0])) is None:
        return None
    result = kernel.launch(listener := _Listener(library), *arguments)
    places = [(x.data_ptr(), x.dtype) for x in (result, *tensors)]
    if len(listener.launches) != 1 or len(set(places)) != len(places):
        return None
    if not all(x.is_mps and x.is_contiguous() and 0 < x.numel() < TOO_MANY_ELEMENTS for x in (result, *tensors)):
        return None
    ((function, given, options),) = listener.launches
    if any(isinstance(x, Tensor) and (x.data_ptr(), x.dtype) not in places for x in given):
        return None
    settings = tuple(None if isinstance(x, Tensor) else x for x in given)
    positions = [
        len(given) + places.index((x.data_ptr(), x.dtype)) if isinstance(x, Tensor) else position
        for position, x in enumerate(given)
    ]
    pick, shape, dtype = itemgetter(*positions), tuple(result.shape), result.dtype
    threads, group_size = options["threads"], options["group_size"]

    def relaunch(*tensors: Tensor) -> Tensor:
        result = tensors[0].new_empty(shape, dtype=dtype)
        function(*pick((*settings, result, *tensors)), threads=threads, group_size=group_size)
        return result

    return relaunch
