"""What became of each tensor that a file stores: a parameter, a buffer or a constant."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnx_mps.ir import Role
from onnx_mps.ir.dtypes import type_name
from onnx_mps.ir.names import is_generated
from onnx_mps.nn.module import OnnxModule
from onnx_mps.tools.reports import Grid, Line


class TensorRole(NamedTuple):
    """One stored tensor and its role.

    `name` is its key in the `state_dict`, or for a constant its name in the file. `load(roles=...)` takes either.
    """

    name: str
    in_file: str
    type: str
    role: str


def tensor_roles(module: OnnxModule) -> list[TensorRole]:
    kept, buffers = module.onnx_source, dict(module.named_buffers(remove_duplicate=False))
    keys = defaultdict(list)
    for key, binding in kept.bindings:
        keys[binding.site].append(key)
    rows = []
    for value in kept.graph().leaves():
        if value.data is None or not value.data.bindings:
            continue
        paths, is_frozen = keys[value.data.bindings[0].site], value.data.role is Role.FROZEN
        for key in paths or [value.name]:
            role = "constant" if not paths else "buffer" if is_frozen or key in buffers else "parameter"
            shape = kept.shapes[key] if paths else value.data.shape
            rows.append(TensorRole(key, value.name, f"{type_name(value.data.onnx_type)}{list(shape)}", role))
    return rows


def describe_roles(tensors: Sequence[TensorRole], every_one: bool) -> Iterator[Line | Grid]:
    """The part of a report that lists the tensors' roles.

    Unless `every_one`, tensors that differ only by a number share a row, and nameless constants have none.
    """
    if not tensors:
        return
    counts = Counter(tensor.role for tensor in tensors).most_common()
    yield Line(f"{len(tensors):,} stored tensors: " + ", ".join(f"{n:,} {role}{'s' * (n > 1)}" for role, n in counts))
    if every_one:
        yield Grid(("tensor", "in the file", "type", "role"), tensors)
        return
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.role != "constant" or not is_generated(tensor.name):
            groups[re.sub(r"(?<![A-Za-z\d])\d+", "*", tensor.name), tensor.role].append(tensor)
    rows = [
        (f"{pattern} ×{len(alike)}" if alike[1:] else alike[0].name, _shared_type(alike), role)
        for (pattern, role), alike in groups.items()
    ]
    if rows:
        yield Grid(("tensor", "type", "role"), rows)


def _shared_type(tensors: Sequence[TensorRole]) -> str:
    return tensors[0].type if len({tensor.type for tensor in tensors}) == 1 else "various"
