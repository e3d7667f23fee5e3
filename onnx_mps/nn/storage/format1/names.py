"""The paths that format 1 gave to layers and weights. Stored keys were made by these rules, so never change them."""

from __future__ import annotations

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import accumulate

from torch import nn

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.names import dotted_path, is_generated
from onnx_mps.lowering.layer_specs import LayerSpec, layer_spec
from onnx_mps.nn.storage.format1.layout import Layout

_DEEPEST_PATH = 32
_QUANTIZED_PART = re.compile(r"_(quantized|Q\d+|scales?|zero_points?)$")
_INLINED_BRANCH = re.compile(r"^If_\d+_((?:then|else)_branch)__(?:Inline_\d+__)?")
_SUFFIX = re.compile(r"(?i)(.+?)_(weights?|w|kernel|scale|gamma|bias|b|beta|offset)(_\d+)?")
_GENERATED_NODE = re.compile(r"[A-Z][A-Za-z]*([_@]+\d+)?|node.*|p2o\..*|n?_?\d*|.*/.*")
_RESERVED = frozenset(dir(nn.Module()))
_RESERVED_AT_ROOT = {
    "add_submodule", "code", "delete_all_unused_submodules", "delete_submodule", "device", "graph", "input_names",
    "install", "meta", "output_names", "print_readable", "recompile", "run_numpy", "run_subgraph", "shape_env",
    "to_folder", "_code", "_graph",
}  # fmt: skip
_LAYERS = re.compile(
    r"Linear|Conv(Transpose)?\dd|Embedding|(Layer|RMS|Group)Norm|(Instance|Batch)Norm\dd|PReLU|Dropout"
)


def layout_of(graph: Graph) -> Layout:
    """The graph must have been through the passes of format 1."""
    layout, paths = Layout(), _Paths()
    nodes = list(graph.walk())
    specs = {node: spec for node in nodes if (spec := layer_spec(node)) and _LAYERS.fullmatch(spec.kind.__name__)}
    reads = [(value, node) for node in nodes for value in node.present_inputs if value.data and not value.is_constant]
    held = {value for spec in specs.values() for _, value in spec.weights}
    loose = [_loose_path(value, node) for value, node in reads if value not in held]
    placed: set[Value] = set()

    def record(value: Value, path: str) -> None:
        placed.add(value)
        layout.bindings[path] = list(value.data.bindings if value.data else ())

    built: dict[LayerSpec, str] = {}
    for node, wanted in _layer_paths(specs, loose).items():
        spec = specs[node]
        if spec not in built or not spec.weights:
            built[spec] = paths.claim(wanted or paths.numbered(_stem(spec.kind.__name__)))
            layout.layers[built[spec]] = spec.kind.__name__
            for attribute, value in spec.weights:
                record(value, f"{built[spec]}.{attribute}")
        layout.origins[built[spec]].update(origin.output for origin in node.origins)
    for value, node in reads:
        if value not in placed:
            record(value, paths.claim(_loose_path(value, node)))
    for value in graph.leaves():
        if not value.is_constant and value not in placed:
            record(value, paths.claim(value.name))
    return layout


class _Paths:
    """The paths that are taken so far. `ends` are those of layers and weights, and nothing goes inside them."""

    def __init__(self) -> None:
        self.groups: set[tuple[str, ...]] = set()
        self.ends: set[tuple[str, ...]] = set()
        self.counts: Counter[object] = Counter()

    def numbered(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem] - 1}"

    def claim(self, wanted: str) -> str:
        *steps, last = [_attribute(step) for step in wanted.split(".", _DEEPEST_PATH) if step] or ["weight"]
        parent: tuple[str, ...] = ()
        for step in steps:
            while self._is_closed(parent, step):
                step += "_"
            parent = (*parent, step)
            self.groups.add(parent)
        name = last
        while self._is_closed(parent, name) or (*parent, name) in self.groups:
            self.counts[parent, last] += 1
            name = f"{last}_{self.counts[parent, last]}"
        self.ends.add((*parent, name))
        return ".".join((*parent, name))

    def _is_closed(self, parent: tuple[str, ...], name: str) -> bool:
        return (*parent, name) in self.ends or name in _RESERVED or (not parent and name in _RESERVED_AT_ROOT)


def _attribute(text: str) -> str:
    name = re.sub(r"^__+", "_", re.sub(r"\W", "_", text, flags=re.ASCII)) or "_"
    return name + "_" if keyword.iskeyword(name) else name


def _layer_paths(specs: Mapping[Node, LayerSpec], loose: list[str]) -> dict[Node, str]:
    holders: dict[Value, set[LayerSpec]] = defaultdict(set)
    for spec in specs.values():
        for _, value in spec.weights:
            holders[value].add(spec)
    wanted = {node: _layer_path(node, spec, holders) for node, spec in specs.items()}
    layers = {(path, specs[node]) for node, path in wanted.items()}
    containers = {parent for path in wanted.values() for parent in _parents(path)}
    occupants = Counter([*(path for path, _ in layers), *(parent for path in loose for parent in _parents(path))])
    paths = {}
    for node, path in wanted.items():
        originals = {
            attribute: value.data.name.rpartition(".")
            for attribute, value in specs[node].weights
            if value.data and value.data.provenance.is_module_state and not is_generated(value.data.name)
        }
        unusual = [owner for attribute, (owner, _, name) in originals.items() if name != attribute]
        is_crowded = occupants[path] > 1 or not (node.scope or all(unusual))
        if not ((originals and path in containers) or (unusual and is_crowded)):
            paths[node] = f"{path}.{_stem(specs[node].kind.__name__)}" if path in containers else path
    return paths


def _parents(path: str) -> list[str]:
    return list(accumulate(path.split(".", _DEEPEST_PATH)[:-1], "{}.{}".format))


def _layer_path(node: Node, spec: LayerSpec, holders: Mapping[Value, set[LayerSpec]]) -> str:
    values = sorted((value for _, value in spec.weights), key=lambda value: len(holders[value]))
    shared = any(other.kind is not spec.kind for value in values for other in holders[value])
    names = [_weight_path(value) for value in values]
    owners = [name.rpartition(".")[0] for name in names]
    if any("ReadVariableOp" in value.name for value in values):
        owners = [re.sub(r"\.batchnorm$", "", owner) for owner in owners]
    stems = [match[1] for name in names if (match := _SUFFIX.fullmatch(name))]
    own_name = "" if _GENERATED_NODE.fullmatch(node.origins[0].name) else node.origins[0].name
    return next(filter(None, [node.scope if shared else "", *owners, node.scope, *stems, own_name]), "")


def _stem(kind: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", re.sub(r"\dd$", "", kind)).lower()


def _loose_path(value: Value, reader: Node) -> str:
    if name := _weight_path(value):
        return name
    bias = reader.input(2) if reader.op == "Linear" else None
    if bias and _weight_path(bias).endswith("bias"):
        return _weight_path(bias).removesuffix("bias") + "weight"
    operator = reader.operator
    parameter = operator and operator.signature.input_at(reader.inputs.index(value))
    if part := _QUANTIZED_PART.search(value.name):
        slot = ("bias" if "Add" in value.name else "weight") + part[0]
    elif operator and parameter and len(operator.weights) > 2:
        slot = parameter.name
    else:
        slot = "bias" if reader.op in ("Add", "Sub") or reader.input(2) is value else "weight"
    return f"{reader.scope or _stem(reader.op)}.{slot}"


def _weight_path(value: Value) -> str:
    name = value.data.name if value.data else ""
    return "" if is_generated(name) else dotted_path(re.sub(r":\d+$", "", _INLINED_BRANCH.sub(r"\1.", name)))
