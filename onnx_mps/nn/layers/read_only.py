"""The `weight` of a quantised layer: a float tensor that is computed when it is read, and cannot be written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from onnx_mps.errors import OnnxMpsError
from onnx_mps.torch_internals import make_wrapper_subclass, plain_torch_function, pytree


def refuse_change(*arguments: object) -> NoReturn:
    raise OnnxMpsError(
        "The weights of a quantised layer cannot be changed or trained, and no adapter can be merged into them. "
        "Keep adapters unmerged, as save_onnx does, or get float layers with onnx_mps.load(path, dequantize=True)."
    )


class ReadOnlyTensor(Tensor):
    """A tensor without values. It has a shape, a dtype and a device, which is all that most tools ask of a weight.

    An operator gets them from `compute`. One that would write to them fails, since the layer would not notice.
    """

    compute: Callable[[], Tensor]
    __torch_function__ = plain_torch_function

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> ReadOnlyTensor:
        if make_wrapper_subclass is None:
            tensor = torch.empty((), dtype=dtype, device=device).expand(*shape).as_subclass(cls)
        else:
            tensor = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        schema = func._schema.arguments
        given = dict(zip((argument.name for argument in schema), args)) | (kwargs or {})
        written = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
        pytree.tree_map(lambda value: isinstance(value, cls) and refuse_change(), written)

        def run() -> Any:
            computed = pytree.tree_map(
                lambda value: value.compute() if isinstance(value, cls) else value, (args, kwargs or {})
            )
            return func(*computed[0], **computed[1])

        if not func.is_view:
            return run()
        # A view must be as read-only as its base.
        return pytree.tree_map(lambda view: cls(view.contiguous, view.shape, view.dtype, view.device), run())

    data = property(Tensor.detach, refuse_change)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        return refuse_change() if requires_grad else self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[arg-type]

    def numpy(self, *, force: bool = False) -> Any:
        array = self.compute().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.compute().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute().clone()
