"""Translates a whole graph, and the control flow that holds subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from onnx_mps import program, runtime
from onnx_mps.arrays import from_numpy
from onnx_mps.dtypes import FLOAT8_VIEWS, HOST_ONLY
from onnx_mps.graph import Data, Graph, Node, Value, symbols
from onnx_mps.graph.facts import Symbol
from onnx_mps.passes.converters import CONVERTED
from onnx_mps.passes.kinds import VIEWS
from onnx_mps.passes.placement import Placement
from onnx_mps.translate.forms import AS_GIVEN, DEVICE, HOST, Forms, Shared
from onnx_mps.translate.nodes import translate_node
from onnx_mps.translate.tree import Tree


def translate(graph: Graph, tree: Tree, placement: Placement) -> tuple[program.Program, dict[str, Tensor]]:
    """The code, and the constants that it needs as buffers."""
    shared = Shared(tree, placement)
    forms = Forms(shared)
    for index, value in enumerate(graph.inputs):
        forms.hold(value, AS_GIVEN, forms.graph.placeholder(f"input_{index}"))
    _translate_nodes(forms, graph)
    shared.origins = ()
    results = [_result(forms, value) for value in graph.outputs]
    forms.finish(results[0] if len(results) == 1 else tuple(results))

    if shared.converted:
        tree.root.add_module(CONVERTED, shared.converted)
    code, buffers = program.Program(forms.graph, shared.bodies), {}
    read = {node.target for node in code.nodes() if node.op == "get_attr"}
    for path, contents in shared.constants.items():
        if path not in read:
            continue
        if isinstance(contents, Data):
            contents = contents.read() if contents.known_array is None else from_numpy(contents.array)
        if path.startswith(program.CONSTANT_PREFIX):
            buffers[path] = contents
        else:
            setattr(code.host, path.partition(".")[2], contents)
    return code, buffers


def _translate_nodes(forms: Forms, graph: Graph) -> None:
    for node in graph.nodes:
        forms.shared.origins = tuple(node.origins)
        if node.subgraphs:
            _control(forms, node)
        else:
            translate_node(forms, node)


def _result(forms: Forms, value: Value) -> fx.Node:
    result = forms.tensor(value, DEVICE)
    source = value
    while (
        source.producer
        and source.producer.kind in VIEWS | {"Gather"}
        and source.producer not in forms.shared.tree.calls
    ):
        source = source.producer.present_inputs[0]
    if source.data is not None:
        # A caller who changes the result must not change the model.
        result = forms.call(runtime.copy_of, result)
    return forms.call(runtime.as_float8, result, value.dtype) if value.dtype in FLOAT8_VIEWS else result


def _side(forms: Forms, value: Value) -> str:
    return HOST if forms.shared.placement.lives_on_host(value) else DEVICE


def _body(outer: Forms, node: Node, name: str, sides: Sequence[str]) -> list[Any]:
    """Translate a subgraph whose results go to `sides`; gives its number and the outer values that it reads."""
    graph, forms, shared = node.subgraphs[name], Forms(outer.shared, outer), outer.shared
    is_loop = node.kind == "Loop"
    for index, value in enumerate(graph.inputs):
        placeholder = forms.graph.placeholder(f"input_{index}")
        if is_loop and index < 2:  # the iteration and the condition are a Python int and bool
            shared.contents[value] = symbols.objects(Symbol(None, placeholder))
        else:
            forms.hold(value, _side(forms, value), placeholder)
    _translate_nodes(forms, graph)
    shared.origins = tuple(node.origins)
    results = [forms.number(value) for value in graph.outputs[:is_loop]]
    results += [forms.tensor(value, side) for value, side in zip(graph.outputs[is_loop:], sides)]
    forms.finish(tuple(results))
    shared.bodies.append(forms.graph)
    return [len(shared.bodies) - 1, *forms.captured]


def _control(forms: Forms, node: Node) -> None:
    run, get = forms.attribute("run_subgraph"), node.attributes.get
    sides = [_side(forms, value) for value in node.outputs]
    meta = {program.PLACE: HOST, program.REASON: "control flow"}
    if node.kind == "If":
        branches = [_body(forms, node, name, sides) for name in ("then_branch", "else_branch")]
        results = forms.call(runtime.run_if, run, forms.number(node.present_inputs[0]), *branches, **meta)
    else:
        graph, is_loop = node.subgraphs["body"], node.kind == "Loop"
        skipped = 2 if is_loop else int(node.opset < 9)  # inputs of the node that steer it
        formals = graph.inputs[2 * is_loop :]
        given = [
            value and forms.tensor(value, _side(forms, formal)) for value, formal in zip(node.inputs[skipped:], formals)
        ]
        count = len(given) - get("num_scan_inputs", 0)
        stacked = graph.outputs[is_loop + count :]
        sides = [_side(forms, value) for value in formals[:count]]
        sides += [HOST if value.dtype in HOST_ONLY else DEVICE for value in stacked]
        body = _body(forms, node, "body", sides)
        empty = [
            _empty_step(forms, *step) for step in zip(stacked, graph.declared_shapes[is_loop + count :], sides[count:])
        ]
        carried, scanned = given[:count], given[count:]
        if is_loop:
            limit, condition = (value and forms.number(value) for value in (node.input(0), node.input(1)))
            results = forms.call(runtime.run_loop, run, body, limit, condition, carried, empty, **meta)
        elif node.opset < 9:
            lengths = (value := node.input(0)) and forms.items(value)
            backwards = get("directions", [0] * len(scanned))
            results = forms.call(
                runtime.run_batched_scan, run, body, carried, scanned, lengths, backwards, empty, **meta
            )
        else:
            layout = [
                get(f"scan_{end}_{what}") or [0] * len(values)
                for end, values in (("input", scanned), ("output", stacked))
                for what in ("axes", "directions")
            ]
            results = forms.call(runtime.run_scan, run, body, carried, scanned, *layout, empty, **meta)
    for index, (value, side) in enumerate(zip(node.outputs, sides)):
        forms.hold(value, side, forms.part(results, index))


def _empty_step(forms: Forms, value: Value, declared: list[int], side: str) -> tuple[Any, ...]:
    """With no step to look at, the sizes of a stacked result can only come from the file."""
    shape = [n if isinstance(n, int) else 0 for n in declared or value.shape or ()]
    return shape, forms.context("device", side), forms.dtype(value.dtype, side)
