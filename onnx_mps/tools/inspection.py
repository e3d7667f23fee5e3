"""`inspect`, which reports where each node of a file runs, and every wait for the GPU."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto
from torch import fx, nn

from onnx_mps.analysis.support import unsupported
from onnx_mps.api import build_module, read_graph
from onnx_mps.errors import ModelFileError, UnsupportedError
from onnx_mps.importer.converters import apply_converters
from onnx_mps.importer.files import ModelSource, open_model
from onnx_mps.importer.protos import origin_of, walk
from onnx_mps.ir import Origin, Role
from onnx_mps.ir.dtypes import type_name
from onnx_mps.ir.facts import UNKNOWN
from onnx_mps.ir.names import is_generated
from onnx_mps.ir.operators import CUSTOM, Operator, find
from onnx_mps.lowering.options import Options
from onnx_mps.lowering.program import OPERATOR, PATH, PLACE, REASON, origins_of
from onnx_mps.nn.calling import Port
from onnx_mps.nn.module import OnnxModule, unwrap
from onnx_mps.sizes.rules import BakedSize, SizeRules
from onnx_mps.tools.reports import Grid, Line, Markup, Report


class TensorRole(NamedTuple):
    """One stored tensor and its role.

    `name` is its key in the `state_dict`, or for a constant its name in the file. `load(roles=...)` takes either.
    """

    name: str
    in_file: str
    type: str
    role: str


def _tensor_roles(module: OnnxModule) -> list[TensorRole]:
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


def _describe_roles(tensors: Sequence[TensorRole], every_one: bool) -> Iterator[Line | Grid]:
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


class NodePlacement(NamedTuple):
    """Where a node runs: as "torch", "shader", "fused", "folded", "host", "unsupported" or "unknown"."""

    name: str
    op: str
    placement: str
    reason: str


class Wait(NamedTuple):
    """A point where the host waits for the device's queue to drain."""

    node: str
    reason: str


@dataclass(repr=False)
class Inspection(Report):
    """What `inspect` found: the model's interface, where its nodes run on mps, and its tensors' roles.

    With `every_node` the report lists the nodes one by one, and does not only count them by kind.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    nodes: list[NodePlacement]
    waits: list[Wait] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    every_node: bool = False
    tensors: list[TensorRole] = field(default_factory=list)
    sizes: SizeRules = field(default_factory=SizeRules)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(node.placement for node in self.nodes).most_common())

    def to_dict(self) -> dict[str, Any]:
        return {
            "inputs": [{"name": port.name, "type": port.description} for port in self.inputs],
            "outputs": [{"name": port.name, "type": port.description} for port in self.outputs],
            "counts": self.counts,
            "nodes": [node._asdict() for node in self.nodes],
            "tensors": [tensor._asdict() for tensor in self.tensors],
            "sizes": _sizes_as_dict(self.sizes, self.inputs),
            "waits": [wait._asdict() for wait in self.waits],
            "unsupported": self.unsupported,
        }

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        sides = {"input": self.inputs, "output": self.outputs}
        yield Grid(("", "name", "type"), [(side, x.name, x.description) for side in sides for x in sides[side]])
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items())
        yield Line(f"{len(self.nodes):,} nodes: {counts}")
        if self.every_node:
            yield Grid(("node", "operator", "runs as", "reason"), self.nodes)
        else:
            groups: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
            for node in self.nodes:
                groups[node.placement, "" if node.placement in ("torch", "fused") else node.reason][node.op] += 1
            rows = [
                (*group, ", ".join(f"{op} ×{n}" for op, n in ops.most_common()))
                for group, ops in sorted(groups.items())
            ]
            yield Grid(("runs as", "reason", "operators"), rows)
        yield from _describe_roles(self.tensors, self.every_node)
        yield from _describe_sizes(self.sizes, self.inputs)
        if self.waits:
            yield Line(f"Waits for the GPU: {len(self.waits)}", "yellow")
            yield Grid(("at", "because"), self.waits)
        elif not self.unsupported:
            yield Line("No waits for the GPU.", "green")
        yield from (Line(f"Cannot load: {problem}", "red") for problem in self.unsupported)


def inspect(model: ModelSource | nn.Module) -> Inspection:
    """Report where each node runs on mps and why, and which tensors train.

    It also works on a model that `load` refuses.
    """
    if isinstance(model, nn.Module):
        return _of_module(unwrap(model), {})
    try:
        file, graph = read_graph(model, None, Options())
        apply_converters(graph)
        causes = {}
        for node, cause in unsupported(graph):
            causes[node.origins[0]] = cause
            # A stand-in that is never run, so that the rest can be placed.
            node.domain, node.op, node.attributes, node.subgraphs = CUSTOM, "", {"module": nn.Identity()}, {}
        return _of_module(build_module(file, graph, Options()), causes)
    except (ModelFileError, UnsupportedError) as error:
        problems = list(error.problems) if isinstance(error, UnsupportedError) else [str(error)]
        return _of_unreadable(open_model(model).proto.graph, problems)


def _of_unreadable(graph: GraphProto, problems: list[str]) -> Inspection:
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [Port.read(info, UNKNOWN) for info in graph.input if info.name not in stored]
    nodes = [_placed(origin_of(node), "unknown", "the model cannot be read") for node in walk(graph.node)]
    return Inspection(inputs, [Port.read(info, UNKNOWN) for info in graph.output], nodes, unsupported=problems)


def _placed(origin: Origin, placement: str, reason: str) -> NodePlacement:
    return NodePlacement(origin.name or origin.output, origin.op, placement, reason)


def _of_module(module: OnnxModule, causes: dict[Origin, str]) -> Inspection:
    steps = [node for node in module.onnx_program.nodes() if PLACE in node.meta]
    waits = [Wait(str(next(iter(origins_of(step)), "an output")), reason) for step in steps if (reason := _wait(step))]
    found: dict[tuple[str, str], tuple[str, str]] = {}
    modules = dict(module.named_modules(remove_duplicate=False))
    for place in ("host", "device"):  # a node that also works on the device is not just shape arithmetic
        for step in (step for step in steps if step.meta[PLACE] == place):
            found |= {(origin.name, origin.output): _placement(modules, step) for origin in origins_of(step)}
    found |= {(origin.name, origin.output): ("unsupported", cause) for origin, cause in causes.items()}

    nodes, from_data = [], set(module.input_names)
    from_shapes: set[str] = set()
    for proto in walk(ModelProto.FromString(module.onnx_source.skeleton).graph.node):
        origin = origin_of(proto)
        reads_only_shapes = from_data.isdisjoint(proto.input) and not from_shapes.isdisjoint(proto.input)
        if origin.op in ("Shape", "Size") or reads_only_shapes:
            from_shapes.update(proto.output)
            unplaced = "host", "shape arithmetic"
        elif from_data.intersection(proto.input):
            from_data.update(proto.output)
            unplaced = "folded", "it changes nothing, repeats another node, or is not needed"
        else:
            unplaced = "folded", "it is known at load"
        nodes.append(_placed(origin, *found.get((origin.name, origin.output), unplaced)))
    problems = [f"{origin}: {cause}" for origin, cause in causes.items()]
    tensors, sizes = _tensor_roles(module), module.onnx_sizes
    return Inspection(module.onnx_inputs, module.onnx_outputs, nodes, waits, problems, tensors=tensors, sizes=sizes)


def _operator(step: fx.Node) -> Operator | None:
    return find(*step.meta[OPERATOR]) if OPERATOR in step.meta else None


def _wait(step: fx.Node) -> str | None:
    if step.meta[PLACE] in ("read", "write"):
        return step.meta[REASON]
    operator = _operator(step)
    return operator.waits if operator and step.meta[PLACE] == "device" else None


def _placement(modules: Mapping[str, nn.Module], step: fx.Node) -> tuple[str, str]:
    if step.meta[PLACE] == "host":
        return "host", step.meta[REASON]
    operator = _operator(step)
    torch_suffices = operator and operator.torch_suffices and operator.torch_suffices(step.args, step.kwargs)
    if operator and operator.shader and not torch_suffices:
        return "shader", f"Metal kernel {operator.shader}"
    is_layer = step.op == "call_module"
    if is_layer:
        path = step.meta.get(PATH, step.target)
        what = f"{type(modules[path]).__name__} {path}" if path in modules else f"{path}, since removed"
    else:
        what = operator.name if operator else step.name
    if len(origins_of(step)) > 1:
        return "fused", f"part of {what}"
    return "torch", f"layer {what}" if is_layer else "torch operator"


def _sizes_as_dict(rules: SizeRules, inputs: Sequence[Port]) -> dict[str, Any]:
    batch = rules.batch
    return {
        "batch_axes": {inputs[position].name: axis for position, axis in batch.axes.items()} if batch else {},
        "sample_by_sample": batch.obstacle if batch and batch.apart is None else None,
        "baked": [each._asdict() | {"input": inputs[each.input].name} for each in rules.baked],
    }


def _sizes(baked: BakedSize) -> str:
    return f"{baked.size} ± multiples of {baked.period}" if baked.period else str(baked.size)


def _describe_sizes(rules: SizeRules, inputs: Sequence[Port]) -> Iterator[Line | Grid]:
    if batch := rules.batch:
        opening = f"Exported for a batch of {batch.size}, and takes any"
        if not batch.obstacle:
            yield Line(f"{opening} in one pass.", "green")
        elif batch.apart is None:
            yield Line(f"{opening}, but runs sample by sample, because {batch.obstacle}.", "yellow")
        else:
            names = " or ".join(repr(inputs[position].name) for position in batch.apart)
            yield Line(f"{opening} in one pass. Given one {names} for each sample, it runs them in turn.", "green")
    if rules.baked:
        rows = [(inputs[each.input].name, str(each.axis), _sizes(each), each.node) for each in rules.baked]
        yield Grid(("input", "axis", "must be", "baked into"), rows)
