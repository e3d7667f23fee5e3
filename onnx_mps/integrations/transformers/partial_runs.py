"""Results that a graph computes on its way and has no output for, and runs of only a part of a graph."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeGuard, cast

from torch import Tensor, fx, nn

from onnx_mps.compiler.translation import operators_by_function
from onnx_mps.integrations.transformers.mounting import TABLES
from onnx_mps.integrations.transformers.original import OutputSource, Place, first_tensor
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.nn.block import Block
from onnx_mps.nn.chunked_loss import Ending
from onnx_mps.nn.code import Code, fetch
from onnx_mps.nn.containers import Group, Part
from onnx_mps.nn.layers import dispatch
from onnx_mps.nn.module import OnnxModule
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.widening import widen

# What lowering puts around operators to follow the module's float types.
_FOR_TYPES = (widen, runtime.narrow, runtime.current_types, runtime.wide_type, runtime.wide_types)


class Taps:
    """Reads the fields of the original's output off a graph's layers, with hooks that last for one call.

    shell: the module whose output it is, from which the sources' paths start.
    """

    def __init__(self, shell: nn.Module, sources: Mapping[str, OutputSource | list[OutputSource]]) -> None:
        self._shell, self._sources = shell, sources
        self._modules: dict[str, nn.Module] = {}
        self._calls: dict[str, list[tuple[Any, Any]]] = {}
        present = dict(shell.named_modules(remove_duplicate=False))
        for source in sources.values():
            for each in source if isinstance(source, list) else [source]:
                self._modules |= {place.path: present[place.path] for place in each.places if place.path in present}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, module in (self._modules | {"": self._shell}).items():
                if (called := _called_module(module)) is not None:
                    stack.enter_context(called.register_forward_hook(partial(self._note, path)))
            yield

    def _note(self, path: str, module: nn.Module, inputs: Any, result: Any) -> None:
        self._calls.setdefault(path, []).append((inputs, result))

    def results(self) -> dict[str, Any]:
        """The fields that were found whole."""
        results: dict[str, Any] = {}
        for name, source in self._sources.items():
            if not isinstance(source, list):
                results[name] = self._find(source)
                if results[name] is None:
                    results[name] = self._among_results(source)
            else:
                found = tuple(map(self._find, source))
                results[name] = None if any(x is None for x in found) else found
        return {name: result for name, result in results.items() if result is not None}

    def _find(self, source: OutputSource) -> Tensor | None:
        """The tensor at the surest of its places. Among those, later ones are behind any dropout."""

        def doubt(place: Place) -> int:
            module = self._modules[place.path]
            if isinstance(module, Part) or hasattr(module, "_onnx_shell"):
                return 1  # a block has several inputs and results
            # Our layer may be only the core of the original's, as Gemma's embedding is without its scale.
            return 2 if place.is_result and not place.is_stock else 0

        places = [place for place in reversed(source.places) if place.call < len(self._calls.get(place.path, ()))]
        for place in sorted(places, key=doubt):
            tensor = first_tensor(self._calls[place.path][place.call][place.is_result])
            if tensor is not None and tensor.ndim == len(source.shape):
                return tensor
        return None

    def _among_results(self, source: OutputSource) -> Tensor | None:
        """The one result of the shell's own block that has the rank and the width."""
        returned = [result for _, result in self._calls.get("", ())]
        results = [x for result in returned for x in (result if isinstance(result, tuple) else [result])]
        alike = [x for x in results if isinstance(x, Tensor) and x.ndim == 2 and x.shape[1:] == source.shape[1:]]
        return alike[0] if len(alike) == 1 else None


def _called_module(module: Any) -> nn.Module | None:
    """The module whose hooks run when the graph passes `module`, if there is one."""
    if hasattr(module, "_onnx_shell"):
        module = next(reversed(module._onnx_shell.hidden), None)
    return None if isinstance(module, Group | OnnxModule) else module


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
