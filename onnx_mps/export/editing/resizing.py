"""Makes the rest of a graph follow a layer that now takes or gives other sizes, as the module's code does."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from onnx_mps.export.editing.snapshot import Snapshot
from onnx_mps.export.shapes import (
    ShapeTable,
    fix_size,
    fixed_sizes,
    infer_as_declared,
    infer_node,
    needed_sizes,
    numbers,
    size_at,
)
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import set_inputs
from onnx_mps.lowering import program
from onnx_mps.passes.weights import weight_view


def follow_channels(graph: Graph, resized: Collection[Value], open_shapes: ShapeTable) -> None:
    """Make the inputs declare the channels that resized layers read of them.

    open_shapes: those before the edit, inferred as if no input had a fixed size.
    """
    axes = {size: (value, axis) for value in graph.inputs for axis, size in enumerate(open_shapes[value] or ())}
    infer_as_declared(graph)
    for node in (node for node in graph.walk() if _reads_weight(node, resized)):
        for operand, axis, size in needed_sizes(node):
            source = axes.get(size_at(open_shapes.get(operand), axis))  # type: ignore[arg-type]
            if source and source[1] in fixed_sizes(source[0]):
                fix_size(*source, size)


def _reads_weight(node: Node, leaves: Collection[Value]) -> bool:
    view = weight_view(node.input(1))
    return node.input(1) in leaves or (view is not None and view.leaf in leaves)


def mismatched_channels(graph: Graph, affected: Collection[Value]) -> list[str]:
    return [
        f"{node.origins[0]} takes {size} channels, but gets {found}"
        for node in graph.walk()
        if node.outputs and node.output in affected
        for operand, axis, size in needed_sizes(node)
        if isinstance(found := size_at(operand.shape, axis), int) and found != size
    ]


def follow_views(graph: Graph, snapshot: Snapshot, affected: Collection[Value], before: ShapeTable) -> Iterator[str]:
    """Drop the views that hold old sizes, where the module does not run them.

    Lowering drops a Reshape or Expand that changes nothing at the file's sizes, so at others the file must too.

    It also infers the graph's sizes again. Gives the nodes that hold old sizes, and that the module runs otherwise.
    """
    calls = [node.meta for node in snapshot.code.nodes()] if snapshot.code else []
    as_written = {
        meta[program.ORIGINS][0]
        for meta in calls
        if meta.get(program.ORIGINS) and meta.get(program.OPERATOR, "  ")[1] in ("Reshape", "Expand")
    }
    layers = snapshot.kept.layers
    flattens = {site.origin for site in snapshot.sites if site.path in layers and layers[site.path].kind == "Flatten"}
    for node in graph.walk():
        if node.removed or not node.outputs:
            continue
        infer_node(node)
        if node.kind not in ("Reshape", "Expand") or node.output not in before:
            continue
        if (x := node.present_inputs[0]) not in affected or x not in before:
            continue
        if weight_view(x) or numbers(x.shape) == numbers(before[x]):
            continue
        if node.origins[0] in flattens:
            _become(node, "Flatten")
        elif node.origins[0] in as_written:
            continue
        elif before[x] == before[node.output] or _only_reshaped_again(node.output):
            _become(node, "Identity")
        elif numbers(node.output.shape) in (numbers(before[node.output]), None) and not _has_free_axis(node):
            yield f"{node.origins[0]} holds the old sizes, and is fused with its neighbours in the module"


def _become(node: Node, op: str) -> None:
    node.op, node.attributes = op, {}
    set_inputs(node, node.inputs[:1])
    infer_node(node)


def _only_reshaped_again(value: Value) -> bool:
    """Whether the value's one reader is a Reshape that copies none of its sizes."""
    user = value.only_user
    if user is None or user.kind != "Reshape" or user.inputs[0] is not value:
        return False
    shape = user.present_inputs[1].constant
    return bool(user.attributes.get("allowzero")) or (shape is not None and bool(shape.all()))


def _has_free_axis(node: Node) -> bool:
    """Whether the shape has a -1 that is not the batch's."""
    shape = node.present_inputs[1]
    sizes = shape.constant if shape.is_constant else shape.facts.contents
    return sizes is None or -1 in sizes.ravel().tolist()[1:]
