"""`load(path, roles={...})`: the user's word on what a stored tensor is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Literal

from torch import nn

from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.analysis.roles.uses import reads_of
from onnx_mps.errors import InputError
from onnx_mps.ir import Binding, Graph, Role, Value

RoleName = Literal["parameter", "buffer", "constant"]
_ROLES = {"parameter": Role.LEARNED, "buffer": Role.FROZEN, "constant": Role.CONSTANT}


def override_roles(graph: Graph, roles: Mapping[str, RoleName], keys: Iterable[tuple[str, Binding]]) -> dict[int, bool]:
    """Give tensors the roles that the user has asked for.

    Returns their sites, each with whether it is a learned tensor that is to be a buffer. That keeps its role and layer.

    A tensor goes by its name in the file and by its `keys`. Of several entries that fit one tensor, the last wins.
    """
    leaves = {leaf.data.bindings[0].site: leaf for leaf in graph.leaves() if leaf.data and leaf.data.bindings}
    sites = defaultdict(set)
    for site, leaf in leaves.items():
        sites[leaf.name].add(site)
    for key, binding in keys:
        sites[key].add(binding.site)
    wanted: dict[int, RoleName] = {}
    for pattern, role in roles.items():
        if role not in _ROLES:
            raise InputError(f'The role of {pattern!r} must be "parameter", "buffer" or "constant", not {role!r}.')
        names = [pattern] if pattern in sites else [name for name in sites if fnmatchcase(name, pattern)]
        if not names:
            similar = get_close_matches(pattern, sites)
            hint = f"Did you mean one of {similar}?" if similar else "onnx_mps.inspect lists them."
            raise InputError(f"The model stores no tensor named {pattern!r}. {hint}")
        obstacles = {site: _obstacle(leaves[site], role) for name in names for site in sites[name]}
        if all(obstacles.values()):
            raise InputError(f"{pattern!r} cannot be a {role}: {next(iter(obstacles.values()))}.")
        wanted |= {site: role for site, obstacle in obstacles.items() if not obstacle}

    is_buffer = {}
    for site, role in wanted.items():
        data = leaves[site].data
        assert data
        is_buffer[site] = role == "buffer" and data.role is Role.LEARNED
        if not is_buffer[site]:
            data.role = _ROLES[role]
    return is_buffer


def make_buffers(module: nn.Module, paths: Iterable[str]) -> None:
    """Turns Parameters into buffers, under every name that they have."""
    buffers = {id(weight): weight.detach() for weight in map(module.get_parameter, paths)}
    for holder in module.modules() if buffers else ():
        for name in [name for name, weight in holder._parameters.items() if id(weight) in buffers]:
            holder._buffers[name] = buffers[id(holder._parameters.pop(name))]


def _obstacle(leaf: Value, role: RoleName) -> str:
    reads = list(reads_of(leaf))
    if leaf.data and leaf.data.role is _ROLES[role]:
        return ""
    if any(read.is_quantized for read in reads):
        return "it belongs to a quantised operator"
    if leaf.dtype not in FLOATS:
        return "it does not hold floats"
    if any(read.node.kind == "BatchNormalization" and read.position > 2 for read in reads):
        return "it is a running statistic"
    if reads and role != "constant" and not any(read.has_gradient for read in reads):
        return "the graph only compares it, or reads it as a setting"
    return ""
