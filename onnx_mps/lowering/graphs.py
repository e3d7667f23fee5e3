"""Translates a whole graph, and the control flow that holds subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from onnx_mps.analysis import symbols
from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.analysis.placement import Placement
from onnx_mps.analysis.precision import Precision
from onnx_mps.ir import Data, Graph, Node, Value
from onnx_mps.ir.arrays import from_numpy
from onnx_mps.ir.dtypes import FLOAT8_VIEWS, HOST_ONLY
from onnx_mps.ir.facts import Symbol
from onnx_mps.lowering import program
from onnx_mps.lowering.builder import AS_GIVEN, DEVICE, HOST, STACK, WIDE, GraphBuilder, Shared
from onnx_mps.lowering.nodes import translate_node
from onnx_mps.lowering.scopes import Scopes, stack_holding
from onnx_mps.lowering.tree import Tree
from onnx_mps.ops import control_flow, runtime

# These always compute a new tensor. Any other operator may hand back its first input, or a view of it.
_FRESH = (ELEMENTWISE - {"Cast", "CastLike", "Ceil", "Clip", "Floor", "Round", "Abs", "PRelu", "Pow"}) | {
    "Conv", "ConvTranspose", "Gemm", "MatMul", "Softmax", "Shape", "Size",
}  # fmt: skip


def translate(
    graph: Graph, tree: Tree, placement: Placement, scopes: Scopes, size_names: dict[str, tuple[str, ...]]
) -> program.Program:
    """Translate the whole model into one flat program."""
    shared = Shared(tree, placement, Precision(graph, tree.calls), scopes, size_names)
    builder = GraphBuilder(shared)
    for index, value in enumerate(graph.inputs):
        builder.hold(value, AS_GIVEN, builder.graph.placeholder(f"input_{index}"))
    _translate_nodes(builder, graph)
    shared.origins = ()
    results = _results_of(builder, graph.outputs)
    builder.finish(results[0] if len(results) == 1 else tuple(results))

    code = program.Program(builder.graph, shared.bodies)
    read = {node.target for node in code.nodes() if node.op == "get_attr"}
    for (contents, side), path in shared.constants.items():
        if path not in read:
            continue
        if isinstance(contents, Data):
            contents = contents.read() if contents.known_array is None else from_numpy(contents.array)
        if side != HOST:
            code.constants[path] = program.Constant(contents, side == WIDE)
        else:
            setattr(code.host, path.partition(".")[2], contents)
    return code


def _translate_nodes(builder: GraphBuilder, graph: Graph) -> None:
    for node in graph.nodes:
        builder.shared.origins = tuple(node.origins)
        if node.subgraphs:
            _control(builder, node)
        else:
            translate_node(builder, node)


def _side(builder: GraphBuilder, value: Value) -> str:
    return HOST if builder.shared.placement.lives_on_host(value) else DEVICE


def _body(outer: GraphBuilder, node: Node, name: str, sides: Sequence[str]) -> list[Any]:
    """Translate a subgraph whose results go to `sides`; gives its number and the outer values that it reads."""
    graph, builder, shared = node.subgraphs[name], GraphBuilder(outer.shared, outer), outer.shared
    is_loop = node.kind == "Loop"
    for index, value in enumerate(graph.inputs):
        placeholder = builder.graph.placeholder(f"input_{index}")
        if is_loop and index < 2:  # the iteration and the condition are a Python int and bool
            shared.contents[value] = symbols.objects([Symbol(None, placeholder)], (1,) * (value.rank or 0))
        else:
            builder.hold(value, _side(builder, value), placeholder)
    _translate_nodes(builder, graph)
    shared.origins = tuple(node.origins)
    results = [builder.number(value) for value in graph.outputs[:is_loop]]
    results += [builder.tensor(value, side) for value, side in zip(graph.outputs[is_loop:], sides)]
    builder.finish(tuple(results))
    shared.bodies[len(shared.bodies)] = builder.graph
    return [len(shared.bodies) - 1, *builder.captured]


def _control(builder: GraphBuilder, node: Node) -> None:
    run, get = builder.attribute(program.RUN_SUBGRAPH), node.attributes.get
    sides = [_side(builder, value) for value in node.outputs]
    meta = {program.PLACE: HOST, program.REASON: "control flow", **builder.work_of(node)}
    first_body = len(builder.shared.bodies)
    if node.kind == "If":
        branches = [_body(builder, node, name, sides) for name in ("then_branch", "else_branch")]
        results = builder.call(control_flow.run_if, run, builder.number(node.present_inputs[0]), *branches, **meta)
    else:
        graph, is_loop = node.subgraphs["body"], node.kind == "Loop"
        skipped = 2 if is_loop else int(node.opset < 9)  # inputs of the node that steer it
        formals = graph.inputs[2 * is_loop :]
        given = [
            value and builder.tensor(value, _side(builder, formal))
            for value, formal in zip(node.inputs[skipped:], formals)
        ]
        count = len(given) - get("num_scan_inputs", 0)
        stacked = graph.outputs[is_loop + count :]
        sides = [_side(builder, value) for value in formals[:count]]
        sides += [HOST if value.dtype in HOST_ONLY else DEVICE for value in stacked]
        body = _body(builder, node, "body", sides)
        empty = [
            _empty_step(builder, *step)
            for step in zip(stacked, graph.declared_shapes[is_loop + count :], sides[count:])
        ]
        carried, scanned = given[:count], given[count:]
        if is_loop:
            limit, condition = (value and builder.number(value) for value in (node.input(0), node.input(1)))
            results = builder.call(control_flow.run_loop, run, body, limit, condition, carried, empty, **meta)
        elif node.opset < 9:
            lengths = (value := node.input(0)) and builder.items(value)
            backwards = get("directions", [0] * len(scanned))
            results = builder.call(
                control_flow.run_batched_scan, run, body, carried, scanned, lengths, backwards, empty, **meta
            )
        else:
            layout = [
                get(f"scan_{end}_{what}") or [0] * len(values)
                for end, values in (("input", scanned), ("output", stacked))
                for what in ("axes", "directions")
            ]
            results = builder.call(control_flow.run_scan, run, body, carried, scanned, *layout, empty, **meta)
    results.meta[program.BODIES] = [body[0] for body in (branches if node.kind == "If" else [body])]
    # The block that runs the node must hold every layer and weight that its subgraphs use.
    inside = [builder.shared.bodies[number] for number in range(first_body, len(builder.shared.bodies))]
    used = [step.meta[program.PATH] for graph in inside for step in graph.nodes if program.PATH in step.meta]
    results.meta[STACK] = stack_holding(results.meta[STACK], used)
    for index, (value, side) in enumerate(zip(node.outputs, sides)):
        builder.hold(value, side, builder.part(results, index))


def _empty_step(builder: GraphBuilder, value: Value, declared: list[int], side: str) -> tuple[Any, ...]:
    """The shape, device and type of a loop's stacked result when it takes no step.

    With no step to look at, the sizes of a stacked result can only come from the file.
    """
    shape = [n if isinstance(n, int) else 0 for n in declared or value.shape or ()]
    return shape, builder.context("device", side), builder.dtype(value.dtype, side)


def _results_of(builder: GraphBuilder, outputs: list[Value]) -> list[fx.Node]:
    """The model's results, copied where changing one would change the model, another result or another row."""
    results: list[fx.Node] = []
    holders: dict[Value | None, list[fx.Node]] = {}
    for value in outputs:
        result, sources = builder.tensor(value, DEVICE), _possible_sources(builder, value)
        # Blocks share their work on anything but weights as the model runs. None stands for all of that.
        keys = [source if source in builder.shared.precision.learned else None for source in sources]
        others = list(dict.fromkeys(other for source in keys for other in holders.get(source, ())))
        if any(source.data or (source.producer and source.producer.kind == "Expand") for source in sources):
            result = builder.call(runtime.copy_of, result)
        elif others or value.facts.containers:
            result = builder.call(runtime.apart_from, result, others)
        for source in dict.fromkeys(keys):
            holders.setdefault(source, []).append(result)
        results.append(builder.call(runtime.as_float8, result, value.dtype) if value.dtype in FLOAT8_VIEWS else result)
    return results


def _possible_sources(builder: GraphBuilder, result: Value) -> list[Value]:
    """The values whose memory the result may share, itself first."""
    found, pending = {result: None}, [result]
    while pending:
        node = pending.pop().producer
        if node is not None and not (node in builder.shared.tree.calls and node.kind != "Dropout"):
            new = [value for value in _passed_on(node) if value not in found]
            found.update(dict.fromkeys(new))
            pending += new
    return list(found)


def _passed_on(node: Node) -> list[Value]:
    if node.subgraphs:
        carried = node.inputs[2:] if node.kind == "Loop" else node.inputs if node.kind == "Scan" else []
        inside = [value for graph in node.subgraphs.values() for value in graph.outputs[node.kind == "Loop" :]]
        return [*filter(None, carried), *inside]
    if node.output.facts.containers:
        return node.present_inputs
    is_variadic_of_one = node.kind in ("Sum", "Mean", "Min", "Max") and len(node.inputs) == 1
    joins_several = node.kind == "Concat" and len(node.inputs) > 1
    return [] if (node.kind in _FRESH and not is_variadic_of_one) or joins_several else node.present_inputs[:1]
