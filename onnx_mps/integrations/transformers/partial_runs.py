"""Runs of only a part of a graph: a language model without its head, and one tower of two."""

from __future__ import annotations

import copy
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple, TypeGuard, cast

from torch import Tensor, fx

from onnx_mps.compiler.translation import operators_by_function
from onnx_mps.integrations.transformers.mounting import TABLES
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.nn.block import Block
from onnx_mps.nn.chunked_loss import Ending
from onnx_mps.nn.code import Code, fetch
from onnx_mps.nn.layers import dispatch
from onnx_mps.nn.module import OnnxModule
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.widening import widen

# What lowering puts around operators to follow the module's float types.
_FOR_TYPES = (widen, runtime.narrow, runtime.current_types, runtime.wide_type, runtime.wide_types)


class Head(NamedTuple):
    """The last layer of a language model's graph, and the graph before and behind it.

    path: of the layer, in the graph's module.
    body: gives the layer's input in place of the logits.
    takes_states: its input is the backbone's result, and not something made of that.
    blocks: the code of each block around the layer, which `body` runs without calling the block.
    tail: makes the logits of the layer's result, as a cap does. None if that cannot be done for each token apart.
    tail_reads: the paths of the tensors that `tail` takes before the layer's result.
    """

    path: str
    body: OnnxModule
    takes_states: bool
    blocks: dict[str, Code]
    tail: Code | None
    tail_reads: list[str]

    def is_current(self) -> bool:
        """Whether the blocks around the layer are as they were, and nothing would miss their calls."""
        for path, code in self.blocks.items():
            block = self.body.get_submodule(path)
            if not _can_inline(block) or block._onnx_code is not code or dispatch.needs_real_call(block):
                return False
        return True

    def ending(self) -> Ending | None:
        """What makes the logits of the body's result, if it treats all tokens alike."""
        tensors = [fetch(self.body, tuple(path.split("."))) for path in self.tail_reads]
        if self.tail is None or not all(isinstance(x, Tensor) and x.shape[:-1].numel() == 1 for x in tensors):
            return None
        has_work = any(node.op == "call_function" for node in self.tail.graph.nodes)
        tail = partial(self.body._onnx_run_code, self.tail) if has_work else None
        return Ending(dispatch.unwrapped(self.body.get_submodule(self.path)), tail, tensors)


def find_head(module: OnnxModule, position: int) -> Head | None:
    """The Linear layer from which output `position` comes, if the graph's code calls that last."""
    graph, blocks = _copied(module), {}
    while (call := _last_call(graph)) and _can_inline(block := module.get_submodule(str(call.target))):
        blocks[str(call.target)] = block._onnx_code
        _inline(call, block._onnx_code.graph)
    layer = module.onnx_source.layers.get(str(call.target)) if call else None
    if call is None or layer is None or layer.kind != "Linear":
        return None
    (states,), outputs = call.all_input_nodes, _outputs(graph)
    after = _dependents(graph, [call])
    logits, outputs[position] = outputs[position], states
    if logits not in after or after.intersection(outputs):
        return None
    is_scaled = states.meta.get(program.OPERATOR, ("", ""))[1] in ("Mul", "Div")
    tail, reads = _tail(call, logits)
    body = _with_graph(module, graph, outputs, after)
    return Head(str(call.target), body, not (is_scaled or blocks), blocks, tail, reads)


def _last_call(graph: fx.Graph) -> fx.Node | None:
    return next((node for node in reversed(graph.nodes) if node.op == "call_module"), None)


def _can_inline(block: Any) -> TypeGuard[Block]:
    """Whether this is a block with one result, whose code would mean the same in its parent's."""
    if type(block) is not Block or block._onnx_checkpointed:
        return False
    graph, own = block._onnx_code.graph, (program.HOST_CONSTANTS, program.RUN_SUBGRAPH)
    needs_block = any(LOOP in node.meta or str(node.target).startswith(own) for node in graph.nodes)
    return not needs_block and isinstance(graph.output_node().args[0], fx.Node)


def _inline(call: fx.Node, inner: fx.Graph) -> None:
    """Put a block's nodes in the place of its call."""
    copies: dict[fx.Node, Any] = dict(zip(inner.find_nodes(op="placeholder"), call.args))
    with call.graph.inserting_before(call):
        result = call.graph.graph_copy(inner, copies)
    for node, duplicate in copies.items():
        if node.op in ("call_module", "get_attr"):
            duplicate.target = f"{call.target}.{node.target}"
    call.replace_all_uses_with(cast(fx.Node, result))
    call.graph.erase_node(call)


def _tail(call: fx.Node, logits: fx.Node) -> tuple[Code | None, list[str]]:
    """The code from a layer's call to the logits, if all of it is elementwise, and the attributes that it reads."""
    needed = {logits}
    for node in reversed(call.graph.nodes):
        if node in needed and node is not call:
            needed.update(node.all_input_nodes)
    nodes = [node for node in call.graph.nodes if node in needed and node is not call]
    reads, work = [x for x in nodes if x.op == "get_attr"], [x for x in nodes if x.op != "get_attr"]
    if not all(map(_is_elementwise, work)):
        return None, []
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in (*reads, call)}
    for node in work:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[logits])
    return Code(graph), [str(node.target) for node in reads]


def _is_elementwise(node: fx.Node) -> bool:
    if (known := operators_by_function().get(node.target)) is not None:  # type: ignore[arg-type]
        return known.elementwise and not known.random
    return node.target in _FOR_TYPES or (node.target is getattr and node.args[1] in ("dtype", "device"))


def without_inputs(module: OnnxModule, positions: Collection[int]) -> OnnxModule:
    """A module that computes all that does not depend on those inputs. The other outputs are None."""
    graph = _copied(module)
    inputs = graph.find_nodes(op="placeholder")
    dropped = _dependents(graph, [inputs[position] for position in positions])
    return _with_graph(module, graph, [None if node in dropped else node for node in _outputs(graph)], dropped)


def _copied(module: OnnxModule) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.onnx_program.graph, {}))
    return graph


def _outputs(graph: fx.Graph) -> list[Any]:
    (returned,) = graph.output_node().args
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def _dependents(graph: fx.Graph, nodes: list[fx.Node]) -> set[fx.Node]:
    found = set(nodes)
    for node in graph.nodes:
        if node.op != "output" and found.intersection(node.all_input_nodes):
            found.add(node)
    return found


def _with_graph(module: OnnxModule, graph: fx.Graph, outputs: list[Any], dropped: set[fx.Node]) -> OnnxModule:
    """A twin that shares the module's tables of children and weights, and so follows all changes to them."""
    graph.output_node().args = (tuple(outputs) if len(outputs) > 1 else outputs[0],)
    for node in reversed(graph.nodes):
        if node in dropped and node.op != "placeholder":
            graph.erase_node(node)
    twin = copy.copy(module)
    twin.graph = graph
    vars(twin).update({table: vars(module)[table] for table in TABLES})
    return twin
