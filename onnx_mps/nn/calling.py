"""A model's inputs and outputs, and the checking of a call against them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto, ValueInfoProto
from torch import Tensor

from onnx_mps.errors import InputError
from onnx_mps.ir.arrays import to_tensor
from onnx_mps.ir.dtypes import CODED_FLOATS, FLOAT8_VIEWS, TORCH_TYPES, type_name
from onnx_mps.ir.facts import Facts, unwrap
from onnx_mps.text import printable

_LARGEST_SETTING = 8
_MOST_LISTED = 12


class Port(NamedTuple):
    """An input or output as the file declares it.

    onnx_type: a `TensorProto` element type, or None if unknown.
    shape: sizes, names of dynamic axes, or None for unnamed ones; None if even the rank is unknown.
    containers: the wrappers around the tensor, outermost first: "optional", "sequence" or "map".
    """

    name: str
    onnx_type: int | None
    shape: tuple[int | str | None, ...] | None
    containers: tuple[str, ...] = ()

    @classmethod
    def read(cls, info: ValueInfoProto, inferred: Facts) -> Port:
        containers, tensor = unwrap(info.type)
        shape: tuple[int | str | None, ...] | None = None if inferred.shape is None else (None,) * len(inferred.shape)
        if tensor is not None and tensor.HasField("shape"):
            shape = tuple(
                d.dim_param or (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None)
                for d in tensor.shape.dim
            )
        return cls(
            info.name, inferred.dtype or (tensor and tensor.elem_type) or None, shape, containers or inferred.containers
        )

    @property
    def description(self) -> str:
        sizes = (
            "" if self.shape is None else f"[{', '.join('?' if n is None else printable(str(n)) for n in self.shape)}]"
        )
        return " of ".join([*self.containers, type_name(self.onnx_type) + sizes]).removesuffix(" of unknown")


def is_setting(port: Port) -> bool:
    """Whether an input is as small as a sample rate, which callers tend to pass from the host."""
    sizes = [n if isinstance(n, int) else math.inf for n in port.shape or ()]
    return port.shape is not None and len(sizes) <= 1 and math.prod(sizes) <= _LARGEST_SETTING and not port.containers


def bind_inputs(
    ports: Sequence[Port],
    given: Sequence[Any],
    extra: Sequence[Any],
    named: Mapping[str, Any],
    unread: Sequence[int] = (),
) -> list[Any]:
    """Match a call's arguments to the model's inputs, and check each.

    `given` has one entry per port, None where the caller passed nothing. Those in `unread` may be left out.
    """
    if extra:
        raise InputError(f"Got {len(given) + len(extra)} inputs, but {_expected(ports)}.")
    if named:
        given, names = list(given), [port.name for port in ports]
        for name, value in named.items():
            if name not in names:
                raise InputError(f"Unknown input {name!r}: {_expected(ports)}.")
            if given[names.index(name)] is not None:
                raise InputError(f"Input {name!r} was given twice.")
            given[names.index(name)] = value
    return [
        None if value is None and index in unread else _accept(ports, port, value, port.containers)
        for index, (port, value) in enumerate(zip(ports, given))
    ]


def _expected(ports: Sequence[Port]) -> str:
    return describe_inputs((port.name, port.description) for port in ports)


def _accept(ports: Sequence[Port], port: Port, value: Any, containers: tuple[str, ...]) -> Any:
    if containers and containers[0] == "optional":
        return None if value is None else _accept(ports, port, value, containers[1:])
    if value is None:
        raise InputError(f"Missing input {port.name!r}: {_expected(ports)}.")
    if containers:
        if not isinstance(value, dict if containers[0] == "map" else (list, tuple)):
            raise _mismatch(port, f"a {type(value).__name__}")
        return value if isinstance(value, dict) else [_accept(ports, port, item, containers[1:]) for item in value]
    if not isinstance(value, Tensor) or port.onnx_type == TensorProto.STRING:
        value = _from_host(port, value)
    if port.shape is not None and value.ndim != len(port.shape) and "sequence" not in port.containers:
        raise _mismatch(port, f"rank {value.ndim} (shape {list(value.shape)}) where rank {len(port.shape)} is expected")
    expected = TORCH_TYPES.get(port.onnx_type or 0)
    return value if expected is None or value.dtype == expected else _of_other_dtype(port, value, expected)


def _mismatch(port: Port, found: str) -> InputError:
    return InputError(f"Input {port.name!r} must be {port.description}, but got {found}.")


def _from_host(port: Port, value: Any) -> Any:
    wants_text = port.onnx_type == TensorProto.STRING
    try:
        array = None if isinstance(value, Tensor) else np.asarray(value)
    except (RuntimeError, TypeError, ValueError):
        array = None
    if array is None or (array.dtype.kind in "OSU") != wants_text:
        hint = "; pass a dict's items with **" if isinstance(value, Mapping) else ""
        raise _mismatch(port, f"a {type(value).__name__}" + (f" of {value.dtype}" if hasattr(value, "dtype") else hint))
    if wants_text:
        return array.astype(object)
    tensor, expected = to_tensor(array), TORCH_TYPES.get(port.onnx_type or 0)
    # Python's literals have no dtype of their own: 1 will do for 1.0.
    is_literal = not isinstance(value, np.ndarray | np.generic)
    return tensor.to(expected) if is_literal and expected and (expected.is_floating_point or not array.size) else tensor


def _kind(dtype: torch.dtype) -> str:
    return (
        "complex"
        if dtype.is_complex
        else "float"
        if dtype.is_floating_point
        else "bool"
        if dtype == torch.bool
        else "integer"
    )


def _of_other_dtype(port: Port, tensor: Tensor, expected: torch.dtype) -> Tensor:
    """Check a tensor whose dtype is not the declared one.

    Another width of the same kind is accepted, and the translated code converts it.
    """
    if port.onnx_type in CODED_FLOATS and tensor.dtype == FLOAT8_VIEWS.get(port.onnx_type):
        return tensor.view(torch.uint8)
    found = str(tensor.dtype).removeprefix("torch.")
    if _kind(tensor.dtype) != _kind(expected) or port.onnx_type in CODED_FLOATS:
        raise _mismatch(port, f"dtype {found}")
    may_wrap = (
        _kind(expected) == "integer" and expected != torch.int64 and tensor.is_cpu and not torch.compiler.is_compiling()
    )
    if may_wrap and not torch.equal(tensor.to(expected).to(torch.int64), tensor.to(torch.int64)):
        raise _mismatch(port, f"{found} values that do not fit it")
    return tensor


def describe_inputs(inputs: Iterable[tuple[str, str]]) -> str:
    """Describe a model's inputs, given as pairs of a name and a type.

    Inputs whose names differ only in a number, as a cache's do, are listed once.
    """
    families: dict[tuple[str, str], list[str]] = {}
    for name, description in inputs:
        families.setdefault((re.sub(r"\d+", "0", name), description), []).append(name)
    entries = []
    for (_, description), names in families.items():
        if len(names) > 2:
            entries.append(f"{names[0]!r} to {names[-1]!r} ({description})")
        else:
            entries += [f"{name!r} ({description})" for name in names]
    if len(entries) > _MOST_LISTED:
        entries[_MOST_LISTED:] = ["and more, which `onnx_inputs` lists"]
    text = "the model takes " + (", ".join(entries) or "no inputs")
    if any(re.match(r"past_(key|value|\d)", name) for name, _ in families):
        text += ".\nThis is a decoder with a cache. onnx_mps.from_pretrained(folder) supplies the cache and positions"
        text += ", and has `generate`"
    return text
