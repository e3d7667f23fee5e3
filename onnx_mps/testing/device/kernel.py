"""The one kernel behind every operator of the virtual device: check, count, then compute on the CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onnx_mps.testing.counts import COUNTS
from onnx_mps.testing.device import stream
from onnx_mps.testing.device.call import OperatorCall
from onnx_mps.testing.device.costs import count_costs
from onnx_mps.testing.device.rules import HALVES, enforce
from onnx_mps.testing.device.substitutes import SUBSTITUTES

# The host must wait for the GPU: these return a number, or a shape that depends on values.
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "_unique2", "unique_dim",
         "unique_consecutive", "unique_dim_consecutive", "bincount", "repeat_interleave"}  # fmt: skip
INDEXING = {"index", "_index_put_impl_"}
NO_WORK = {"resize_", "set_", "is_set_to"}
PUBLIC_NAMES = {
    "_scaled_dot_product_attention_math_for_mps": "scaled_dot_product_attention",
    "_scaled_dot_product_efficient_attention": "scaled_dot_product_attention",
    "_convolution": "convolution",
    "_fused_rms_norm": "rms_norm",
}
# These take the data, an axis and indices, which may not be negative. The value starts the kernel's message.
ALONG_AXIS = {"gather": "gather: ", "scatter": "scatter: ", "scatter_add": "scatter: ", "scatter_reduce": "scatter: ",
              "index_select": "", "index_add": ""}  # fmt: skip
SUBSCRIPTS = {"index", "_index_put_impl"}


def run(overload: str, *args: Any, **kwargs: Any) -> Any:
    return _kernel(overload)(args, kwargs)


class OperatorKernel:
    """The virtual device's kernel for one overload, with all that its schema tells worked out once."""

    def __init__(self, overload: str) -> None:
        base, _, variant = overload.partition(".")
        self.op = getattr(getattr(torch.ops.aten, base), variant or "default")
        self.name = PUBLIC_NAMES.get(base, base)
        self.compute = SUBSTITUTES.get(overload, self.op._op)
        self.retag = torch.ops.virtual_mps.retag.default._op
        formals = self.op._schema.arguments
        self.writes = self.op._schema.is_mutable
        self.is_random = any(formal.name == "generator" for formal in formals)
        self.generator_position = next(
            (i for i, formal in enumerate(formals) if formal.name == "generator" and not formal.kwarg_only), None
        )
        takes_numbers = torch._C._should_allow_numbers_as_tensors(base)
        self.tensor_only = [not takes_numbers and isinstance(formal.type, torch.TensorType) for formal in formals]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = self._rewrap_numbers(args)
        tensors: list[Tensor] = []
        twins: dict[int, Tensor] = {}

        def to_host(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            if id(tensor) not in twins:
                twins[id(tensor)] = self.retag(tensor) if tensor.is_mps else tensor
            return twins[id(tensor)]

        host_args = _map_tensors(to_host, list(args))
        host_kwargs = {key: _map_tensors(to_host, value) for key, value in kwargs.items()}
        call = OperatorCall(self.op, args, kwargs, tensors)
        enforce(self.name, call)
        is_launch = _count(self.name, args, tensors)
        if "device" in host_kwargs:
            host_kwargs["device"] = torch.device("cpu")
        if self.is_random:
            self._use_host_generator(host_args, host_kwargs)
        clamp_bad_indices(self.name, host_args)
        result = self._compute(host_args, host_kwargs)
        if self.writes:
            for tensor in tensors:
                self._follow_resize(tensor, twins[id(tensor)])
        originals = {id(twins[id(tensor)]): tensor for tensor in tensors}
        results: list[Tensor] = []

        def to_device(twin: Tensor) -> Tensor:
            results.append(originals[id(twin)] if id(twin) in originals else self.retag(twin))
            return results[-1]

        result = _map_tensors(to_device, result)
        if is_launch:
            count_costs(self.name, call, results)
        COUNTS.note_memory()
        return result

    def _rewrap_numbers(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Turn a number back into a tensor where the schema takes only a tensor.

        The dispatcher hands over a scalar operand as a number even there.
        """
        for position, value in enumerate(args):
            if self.tensor_only[position] and isinstance(value, (int, float, complex)):
                partner = next(other for other in reversed(args) if isinstance(other, Tensor))
                scalar = torch.tensor(value, dtype=torch.result_type(partner, value), device="cpu")
                args = (*args[:position], scalar, *args[position + 1 :])
        return args

    def _use_host_generator(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        passed_by_position = self.generator_position is not None and self.generator_position < len(args)
        given = args.pop() if passed_by_position else kwargs.get("generator")
        kwargs["generator"] = torch.ops.virtual_mps.host_generator(given)

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self.compute(*args, **kwargs)
        except NotImplementedError:
            # Metal has half-precision kernels for some operators where the CPU has none.
            half = next((value.dtype for value in args if isinstance(value, Tensor) and value.dtype in HALVES), None)
            if half is None or self.writes:
                raise
        result = self.compute(*_map_tensors(lambda t: t.float() if t.dtype == half else t, args), **kwargs)
        return _map_tensors(lambda t: t.to(half) if t.dtype == torch.float32 else t, result)

    def _follow_resize(self, tensor: Tensor, twin: Tensor) -> None:
        if (twin.shape, twin.stride(), twin.data_ptr()) != (tensor.shape, tensor.stride(), tensor.data_ptr()):
            torch.ops.virtual_mps.adopt(tensor, self.retag(twin))


_kernel = cache(OperatorKernel)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to each tensor in nested lists and tuples.

    This is several times quicker than torch's pytree, which matters at once per operator.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [_map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _count(name: str, args: tuple[Any, ...], tensors: list[Tensor]) -> bool:
    """Count the call's launch, waits and uploads. Returns whether it launches a kernel."""
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if name == "copy_" and on_host:
        _count_transfer(*args)
        return False
    if name in INDEXING and args[0].is_mps:
        indices = [index for index in args[1] if index is not None]
        COUNTS.uploads.update(name for index in indices if index.is_cpu)
        for index in indices:
            if index.is_mps and index.dtype == torch.bool:
                _count_wait(name)
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    if on_host and any(tensor.dim() for tensor in on_host):
        raise RuntimeError(f"virtual mps: {name} got tensors on both mps and cpu")
    if name in WAITS:
        _count_wait(name)
    if name not in NO_WORK:
        COUNTS.launches[name] += 1
    return name not in NO_WORK


def _count_transfer(target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    if target.is_cpu:
        # Without blocking, the host still has to wait before it reads the copy, only later.
        COUNTS.waits["copy_"] += 1
    else:
        COUNTS.uploads["copy_"] += 1
    if not non_blocking:
        stream.wait()
    elif source.is_cpu:
        stream.read_later(source)


def _count_wait(name: str) -> None:
    COUNTS.waits[name] += 1
    stream.wait()


def clamp_bad_indices(operator: str, args: list[Any]) -> None:
    """Report the first bad index among the CPU arguments, and put valid ones in their place.

    So a Mac treats it: the operator returns normally, and the next wait raises.
    """
    operator = operator.removesuffix("_")
    if operator in ALONG_AXIS:
        data, axis, indices = args[:3]
        size = data.shape[axis] if data.dim() else 1
        args[2] = _clamped(indices, 0, size, ALONG_AXIS[operator] + "index {} is out of bounds for dimension with")
    elif operator in SUBSCRIPTS:
        data, axis, subscripts = args[0], 0, []
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and axis < data.dim():
                size = data.shape[axis]
                indices = _clamped(indices, -size, size, f"index {{}} is out of bounds for dimension {axis} with")
            subscripts.append(indices)
            axis += indices.dim() if is_mask else 1
        args[1] = subscripts


def _clamped(indices: Tensor, lowest: int, size: int, complaint: str) -> Tensor:
    if size == 0 or indices.numel() == 0 or indices.is_floating_point():
        return indices  # torch refuses these on the host
    valid = indices.clamp(lowest, size - 1)
    if torch.equal(valid, indices):
        return indices
    stream.report(f"{complaint.format(indices[valid != indices][0].item())} size {size}")
    return valid
