"""An `OrtValue` that holds a torch tensor, so that a result can stay on the device until a later run reads it."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from onnx import helper
from onnxruntime import OrtValue
from torch import Tensor

from onnx_mps.errors import InputError
from onnx_mps.integrations.onnxruntime.metadata import tensor_type_text
from onnx_mps.ir.arrays import from_numpy, onnx_type_of, to_numpy
from onnx_mps.ir.dtypes import HOST_ONLY, TORCH_TYPES
from onnx_mps.mps.devices import choose_device
from onnx_mps.mps.workarounds.threads import device_lock
from onnx_mps.nn.on_mps import reading_results
from onnx_mps.onnxruntime_internals import HostCopyValue
from onnx_mps.ops.runtime import move


def turn_on(device: str) -> contextlib.AbstractContextManager[Any]:
    """The lock to hold during all work on a device of this type."""
    return device_lock if device == "mps" else contextlib.nullcontext()


def onnx_type_code(element_type: Any) -> int:
    """ONNX's number for an element type, which onnxruntime also takes as a NumPy type."""
    return element_type if isinstance(element_type, int) else helper.np_dtype_to_tensor_dtype(np.dtype(element_type))


class DeviceValue(HostCopyValue):
    """An `OrtValue` that can stay on the device.

    `value` is a tensor on any device, or another value as the module gives it: strings, a list or a dict.
    """

    def __init__(self, value: Any, onnx_type: int | None) -> None:
        self.value, self.onnx_type = value, onnx_type or 0

    @classmethod
    def of_array(cls, array: np.ndarray, device: str) -> DeviceValue:
        return cls(from_numpy(array), onnx_type_of(array)).on(device)

    @classmethod
    def zeros(cls, shape: Sequence[int], element_type: Any, device: str) -> DeviceValue:
        onnx_type = onnx_type_code(element_type)
        return cls(torch.zeros(tuple(shape), dtype=TORCH_TYPES[onnx_type], device="cpu"), onnx_type).on(device)

    @classmethod
    def at_address(cls, address: int, shape: Sequence[int], element_type: Any, device: str) -> DeviceValue:
        """A view of the caller's own memory."""
        onnx_type = onnx_type_code(element_type)
        dtype = TORCH_TYPES[onnx_type]
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return cls.zeros(shape, onnx_type, device)
        if device == "cpu":
            memory = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        elif device == "cuda":
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
        else:
            raise InputError(
                f"Memory on {device!r} cannot be bound by its address. Bind the tensor itself, with "
                "bind_ortvalue_input or bind_ortvalue_output."
            )
        return cls(memory.view(dtype).reshape(tuple(shape)), onnx_type)

    def on(self, device: str) -> DeviceValue:
        """The same value on a device. What no GPU can hold, such as float64, stays on the host."""
        if self.device_name() == device or self.onnx_type in HOST_ONLY:
            return self
        with turn_on(device), turn_on(self.device_name()):
            return DeviceValue(move(self.value, choose_device(device), None), self.onnx_type)

    def numpy(self) -> Any:
        with reading_results(torch.device(self.device_name())):
            return to_numpy(self.value, self.onnx_type)

    def update_inplace(self, data: Any) -> None:
        source = from_numpy(plain_value(data))
        if (source.shape, source.dtype) != (self.value.shape, self.value.dtype):
            raise InputError(
                f"A value of {source.dtype} {list(source.shape)} does not fit "
                f"a buffer of {self.value.dtype} {list(self.value.shape)}."
            )
        with turn_on(self.device_name()), turn_on(source.device.type):
            self.value.copy_(source)
        if "host_copy" in vars(self):
            self.host_copy.update_inplace(self.numpy().copy())

    def device_name(self) -> str:
        first = self.value[0] if self.is_tensor_sequence() and self.value else self.value
        return first.device.type if isinstance(first, Tensor) else "cpu"

    def shape(self) -> list[int]:
        return list(self.value.shape)

    def element_type(self) -> int:
        return self.onnx_type

    def data_type(self) -> str:
        tensor = tensor_type_text(self.onnx_type)
        return f"seq({tensor})" if self.is_tensor_sequence() else tensor

    def data_ptr(self) -> int:
        """The address of the elements, for reading and writing. A value on mps has none, so it moves to the CPU."""
        with reading_results(self.value.device):
            self.value = (self.value.cpu() if self.value.is_mps else self.value).contiguous()
        return self.value.data_ptr()

    def tensor_size_in_bytes(self) -> int:
        return self.value.nbytes

    def has_value(self) -> bool:
        return self.value is not None

    def is_tensor(self) -> bool:
        return isinstance(self.value, Tensor | np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __dlpack__(self, **options: Any) -> Any:
        return self.value.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.value.__dlpack_device__()

    @cached_property
    def host_copy(self) -> OrtValue:
        return OrtValue.ortvalue_from_numpy(self.numpy().copy())


# onnxruntime's compiled `run` recognises a value by the name of its class.
DeviceValue.__name__ = "OrtValue"


def plain_value(value: Any) -> Any:
    """What an `OrtValue` holds, as a module takes it. Anything else is given back as it is."""
    if isinstance(value, DeviceValue):
        return value.value
    return value.numpy() if isinstance(value, OrtValue) else value
