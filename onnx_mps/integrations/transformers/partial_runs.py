"""Results that a graph computes on its way and has no output for, and runs of only a part of a graph."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from onnx_mps.integrations.transformers.mounting import TABLES
from onnx_mps.integrations.transformers.original import OutputSource, Place, first_tensor
from onnx_mps.lowering.program import OPERATOR
from onnx_mps.nn.containers import Group, Part
from onnx_mps.nn.module import OnnxModule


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
    """The last layer of a decoder's graph, and the graph without it.

    path: of the layer, in the graph's module.
    body: gives the layer's input in place of the logits.
    gives_logits: nothing is done to the layer's result, such as capping it.
    takes_states: its input is the backbone's result, and not a multiple of that.
    """

    path: str
    body: OnnxModule
    gives_logits: bool
    takes_states: bool


def find_head(module: OnnxModule, position: int) -> Head | None:
    """The Linear layer from which output `position` comes, if the graph's own code calls that last."""
    graph = _copied(module)
    call = next((node for node in reversed(graph.nodes) if node.op == "call_module"), None)
    layer = call and module.onnx_source.layers.get(str(call.target))
    if call is None or layer is None or layer.kind != "Linear":
        return None
    (states,), outputs = call.all_input_nodes, _outputs(graph)
    after = _dependents(graph, [call])
    logits, outputs[position] = outputs[position], states
    if logits not in after or after.intersection(outputs):
        return None
    is_scaled = states.meta.get(OPERATOR, ("", ""))[1] in ("Mul", "Div")
    return Head(str(call.target), _with_graph(module, graph, outputs, after), logits is call, not is_scaled)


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
