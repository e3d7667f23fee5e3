"""The paths that format 1 gave to layers and weights. Stored keys were made by these rules, so never change them."""

from __future__ import annotations

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from onnx_mps.compat.inventory import Inventory
from onnx_mps.ir import Graph, Node, Role, Value

_DEEPEST_PATH = 32
_QUANTIZED_PART = re.compile(r"_(quantized|Q\d+|scales?|zero_points?)$")
_INLINED_BRANCH = re.compile(r"^If_\d+_((?:then|else)_branch)__(?:Inline_\d+__)?")
_SUFFIX = re.compile(r"(?i)(.+?)_(weights?|w|kernel|scale|gamma|bias|b|beta|offset)(_\d+)?")
_GENERATED_NODE = re.compile(r"[A-Z][A-Za-z]*([_@]+\d+)?|node.*|p2o\..*|n?_?\d*|.*/.*")
_TENSORFLOW_NOISE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|ReadVariableOp(_\d+)?|resource|read")
_GENERATED = re.compile(r"^onnx::|^_?v?(al)?_?\d+$|_output_\d+$|(?i:const)(ant)?(?![a-z])|\.tmp_\d|^input\.\d+$|^$")
_RESERVED = frozenset(dir(nn.Module()))
_RESERVED_AT_ROOT = {
    "add_submodule", "code", "delete_all_unused_submodules", "delete_submodule", "device", "graph", "input_names",
    "install", "meta", "output_names", "print_readable", "recompile", "run_numpy", "run_subgraph", "shape_env",
    "to_folder", "_code", "_graph",
}  # fmt: skip
_LAYERS = {
    "onnx_mps.Linear": "Linear", "Conv": "Conv", "ConvTranspose": "ConvTranspose", "Gather": "Embedding",
    "LayerNormalization": "LayerNorm", "RMSNormalization": "RMSNorm", "SimplifiedLayerNormalization": "RMSNorm",
    "GroupNormalization": "GroupNorm", "InstanceNormalization": "InstanceNorm", "BatchNormalization": "BatchNorm",
    "onnx_mps.ChannelPRelu": "PReLU", "Dropout": "Dropout",
}  # fmt: skip


class _StockLayer(NamedTuple):
    """A stock layer: the name of its class, the node's attributes, and its weights. Equal specs were one layer."""

    kind: str
    attributes: str
    weights: tuple[tuple[str, Value], ...]


def inventory_of(graph: Graph) -> Inventory:
    """The layers and weights of format 1, for a graph that has been through its passes."""
    inventory, paths = Inventory(), _Paths()
    nodes = list(graph.walk())
    specs = {node: spec for node in nodes if (spec := _layer_spec(node))}
    reads = [(value, node) for node in nodes for value in node.present_inputs if value.data and not value.is_constant]
    held = {value for spec in specs.values() for _, value in spec.weights}
    loose = [_loose_path(value, node) for value, node in reads if value not in held]
    placed: set[Value] = set()

    def record(value: Value, path: str) -> None:
        placed.add(value)
        inventory.bindings[path] = list(value.data.bindings if value.data else ())

    built: dict[_StockLayer, str] = {}
    for node, wanted in _layer_paths(specs, loose).items():
        spec = specs[node]
        if spec not in built or not spec.weights:
            built[spec] = paths.claim(wanted or paths.numbered(_stem(spec.kind)))
            inventory.layers[built[spec]] = spec.kind
            for attribute, value in spec.weights:
                record(value, f"{built[spec]}.{attribute}")
        inventory.origins[built[spec]].update(origin.output for origin in node.origins)
    for value, node in reads:
        if value not in placed:
            record(value, paths.claim(_loose_path(value, node)))
    for value in graph.leaves():
        if not value.is_constant and value not in placed:
            record(value, paths.claim(value.name))
    return inventory


def _layer_spec(node: Node) -> _StockLayer | None:
    kind = _LAYERS.get(node.kind)
    if kind is None or any(value.users for value in node.outputs[1:]):
        return None
    if kind == "Dropout":
        return _StockLayer(kind, "", ()) if all(value.is_constant for value in node.present_inputs[1:]) else None
    x, *tensors = node.inputs[::-1] if kind == "Embedding" else node.inputs
    weights = {name: each for name, each in zip(("weight", "bias", "running_mean", "running_var"), tensors) if each}
    for name, value in weights.items():
        if value.data is None or value.data.role is not (Role.FROZEN if name.startswith("running") else Role.LEARNED):
            return None
    shapes = [value.data.shape for value in weights.values() if value.data]
    if x is None or len({value.dtype for value in weights.values()}) != 1 or not _is_stock(kind, node, x, shapes):
        return None
    if kind.startswith("Conv"):
        kind += f"{len(shapes[0]) - 2}d"
    elif kind in ("InstanceNorm", "BatchNorm"):
        kind += f"{min(max((x.rank or 4) - 2, 1), 3)}d"
    return _StockLayer(kind, repr(sorted(node.attributes.items())), tuple(weights.items()))


def _is_stock(kind: str, node: Node, x: Value, shapes: list[tuple[int, ...]]) -> bool:
    """Whether torch's layer could compute the node, whose input is `x` and whose weights have these shapes."""
    shape, get = shapes[0], node.attributes.get
    if kind == "Embedding":
        return len(shape) == 2 and get("axis", 0) in (0, -2) and not (x.is_constant and x.rank == 0)
    if kind.startswith("Conv"):
        rank = len(shape) - 2
        pads, strides = get("pads") or (0, 0) * rank, get("strides") or (1,) * rank
        is_even = get("auto_pad", "NOTSET") == "NOTSET" and not get("output_shape") and pads[:rank] == pads[rank:]
        overshoots = any(extra >= stride for extra, stride in zip(get("output_padding") or (), strides))
        return 1 <= rank <= 3 and is_even and min(pads) >= 0 and not overshoots
    if not kind.endswith("Norm"):
        return len(shape) == 2 if kind == "Linear" else bool(shape)
    if len(set(shapes)) > 1 or x.dtype not in (None, node.present_inputs[-1].dtype):
        return False
    if kind in ("LayerNorm", "RMSNorm"):
        is_broadcast = 1 in shape and (x.shape or ())[-len(shape) :] != shape
        return bool(shape) and get("axis", -1) == -len(shape) and not is_broadcast
    if kind == "GroupNorm":
        is_per_channel = node.opset >= 21 or shape != (get("num_groups"),) or (x.shape or ())[1:2] == shape
        return len(shape) == 1 and len(shapes) == 2 and is_per_channel
    return len(shape) == 1 and bool(get("spatial", 1)) and x.rank != 1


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


def _layer_paths(specs: Mapping[Node, _StockLayer], loose: list[str]) -> dict[Node, str]:
    holders: dict[Value, set[_StockLayer]] = defaultdict(set)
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
            paths[node] = f"{path}.{_stem(specs[node].kind)}" if path in containers else path
    return paths


def _parents(path: str) -> list[str]:
    return list(accumulate(path.split(".", _DEEPEST_PATH)[:-1], "{}.{}".format))


def _layer_path(node: Node, spec: _StockLayer, holders: Mapping[Value, set[_StockLayer]]) -> str:
    values = sorted((value for _, value in spec.weights), key=lambda value: len(holders[value]))
    shared = any(other.kind != spec.kind for value in values for other in holders[value])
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


def is_generated(name: str) -> bool:
    """Whether an exporter made the name up."""
    return bool(_GENERATED.search(name))


def dotted_path(slashed: str) -> str:
    """A scope as a path: `/layer1/layer1.0/conv1` is `layer1.0.conv1`."""
    steps: list[str] = []
    for step in slashed.split("/"):
        if steps and step.startswith(steps[-1] + "."):
            steps.pop()
        if step and not _TENSORFLOW_NOISE.fullmatch(step):
            steps.append(step)
    return ".".join(steps)
