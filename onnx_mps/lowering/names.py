"""The dotted paths of layers and weights, from what exporters leave. They are `state_dict` keys: keep them stable."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

from torch import nn

from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.ir import Node, Value
from onnx_mps.ir.names import FOLDED, dotted_path, is_generated
from onnx_mps.ir.quantizers import float_node_name
from onnx_mps.lowering.layer_specs import LayerSpec

DEEPEST_PATH = 32

_QUANTIZED_PART = re.compile(r"_(quantized|Q\d+|scales?|zero_points?)$")
_INLINED_BRANCH = re.compile(r"^If_\d+_((?:then|else)_branch)__(?:Inline_\d+__)?")
_SUFFIX = re.compile(r"(?i)(.+?)_(weights?|w|kernel|scale|gamma|bias|b|beta|offset)(_\d+)?")
# What exporters call a node that has no name of its own: Conv_12, node_conv2d_1, Conv@3, p2o.Conv.7, n5.
_GENERATED_NODE = re.compile(r"[A-Z][A-Za-z]*([_@]+\d+)?|node.*|p2o\..*|n?_?\d*|.*/.*")


def layer_paths(specs: Mapping[Node, LayerSpec], loose: Iterable[str], format: int) -> dict[Node, str]:
    """The path that each layer wants, empty if the file suggests none. `loose` are the other weights' paths.

    A node is left out if its weights belong to a module with more in it, such as `nn.MultiheadAttention`.
    """
    holders: dict[Value, set[LayerSpec]] = defaultdict(set)
    for spec in specs.values():
        for _, value in spec.weights:
            holders[value].add(spec)
    wanted = {node: _layer_path(node, spec, holders) for node, spec in specs.items()}
    if format >= 4:
        wanted |= _places_of_tied_tables(specs, wanted)
    layers = {(path, specs[node]) for node, path in wanted.items()}
    containers = {parent for path in wanted.values() for parent in _parents(path)}
    occupants = Counter([*(path for path, _ in layers), *(parent for path in loose for parent in _parents(path))])
    paths = {}
    for node, path in wanted.items():
        spec = specs[node]
        originals = {
            attribute: value.data.name.rpartition(".")
            for attribute, value in spec.weights
            if value.data and value.data.provenance.is_module_state and not is_generated(value.data.name)
        }
        unusual = [owner for attribute, (owner, _, name) in originals.items() if name != attribute]
        is_crowded = occupants[path] > 1 or not (node.scope or all(unusual))
        is_changed = any(value.data and value.data.name.endswith(FOLDED) for _, value in spec.weights)
        if (originals and path in containers) or (unusual and is_crowded) or is_changed:
            continue
        paths[node] = f"{path}.{default_stem(spec.kind.__name__)}" if path in containers else path
    return paths


def _places_of_tied_tables(specs: Mapping[Node, LayerSpec], wanted: Mapping[Node, str]) -> dict[Node, str]:
    """The scope of each embedding that must not be named after its table, of whose names the file keeps any one.

    That name may be the output layer's, as in RoBERTa. Or the embedding may scale its rows in its own scope, as
    mBART's does, and would be torn apart.
    """
    lookups = defaultdict(list)
    for node in (node for node, spec in specs.items() if spec.kind is nn.Embedding):
        lookups[specs[node]].append(node)
    others = {wanted[node] for node, spec in specs.items() if spec not in lookups}
    places: dict[Node, str] = {}
    for first, *rest in lookups.values():
        reader = first.output.only_user
        is_scaled = isinstance(reader, Node) and reader.op == "Mul" and reader.scope == first.scope
        is_apart = is_scaled and first.scope.endswith("embed_tokens") and not wanted[first].endswith("embed_tokens")
        if first.scope and all(node.scope == first.scope for node in rest) and (is_apart or wanted[first] in others):
            places |= dict.fromkeys((first, *rest), first.scope)
    return places


def _parents(path: str) -> list[str]:
    return list(accumulate(path.split(".", DEEPEST_PATH)[:-1], "{}.{}".format))


def _layer_path(node: Node, spec: LayerSpec, holders: Mapping[Value, set[LayerSpec]]) -> str:
    # The name of a shared weight fits only one of its layers.
    values = sorted((value for _, value in spec.weights), key=lambda value: len(holders[value]))
    shared = any(other.kind is not spec.kind for value in values for other in holders[value])
    names = [_weight_path(value) for value in values]
    owners = [name.rpartition(".")[0] for name in names]
    # A parent may hold its layer's weight under a second name, as BERT's head does with its decoder's bias.
    is_held_above = all(node.scope.startswith(f"{owner}.") for owner in owners if owner) and not all(owners)
    if any("ReadVariableOp" in value.name for value in values):
        owners = [re.sub(r"\.batchnorm$", "", owner) for owner in owners]
    stems = [match[1] for name in names if (match := _SUFFIX.fullmatch(name))]
    node_name = float_node_name(node.origins[0].name) if node.kind in QUANTIZED else node.origins[0].name
    own_name = "" if _GENERATED_NODE.fullmatch(node_name) else node_name
    return next(
        filter(None, [node.scope if shared or is_held_above else "", *owners, node.scope, *stems, own_name]), ""
    )


def default_stem(kind: str) -> str:
    """The name of a layer that has none, without its number: `batch_norm` for a `BatchNorm2d`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", re.sub(r"\dd$", "", kind)).lower()


def loose_weight_path(value: Value, reader: Node) -> str:
    """The path of a weight that no stock layer holds."""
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
    return f"{reader.scope or default_stem(reader.op)}.{slot}"


def _weight_path(value: Value) -> str:
    name = value.data.name if value.data else ""
    return "" if is_generated(name) else dotted_path(re.sub(r":\d+$", "", _INLINED_BRANCH.sub(r"\1.", name)))
