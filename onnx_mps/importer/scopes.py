"""The call stack of each node: the modules of the original model that were running when it was traced."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache, reduce

from onnx import ModelProto, NodeProto

from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.importer.exporters import CLASSES, SCOPES, ExportRecord, metadata, quoted
from onnx_mps.importer.protos import walk
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.names import dotted_path

Stack = tuple[str, ...]

DEEPEST_STACK = 32


@dataclass
class ExportedModules:
    """What a file says about the original's modules, beyond each node's stack.

    called: the paths of the modules that the original called, also those of which a rewrite leaves nothing.
    classes: by path, the qualified name of the module's class. Only the dynamo exporter records it.
    size_names: by value, the name of each dynamic size. That exporter has proved sizes of one name equal.
    numbers_calls: a module's second call is named like `relu_1`, as the TorchScript exporter does.
    """

    record: ExportRecord
    from_pytorch: bool = False
    numbers_calls: bool = False
    called: set[str] = field(default_factory=set)
    classes: dict[str, str] = field(default_factory=dict)
    size_names: dict[str, tuple[str, ...]] = field(default_factory=dict)


def exported_modules(model: ModelProto) -> ExportedModules:
    entries = (node.metadata_props for node in walk(model.graph.node))
    recorded = {(metadata(each, SCOPES), metadata(each, CLASSES)) for each in entries}
    classes: dict[str, str] = {}
    for scopes, kinds in recorded:
        classes.update(zip(quoted(scopes)[:-1], quoted(kinds)))
    described = (*model.graph.input, *model.graph.value_info, *model.graph.output) if classes else ()
    size_names = {value.name: tuple(d.dim_param for d in value.type.tensor_type.shape.dim) for value in described}
    # Quantisers and optimisers put their own name on a PyTorch export, whose node names start with a slash.
    numbers_calls = not classes and any(node.name.startswith("/") for node in walk(model.graph.node))
    called = {path for stack in set(map(stack_of, walk(model.graph.node))) for path in stack or ()}
    record = ExportRecord(model)
    return ExportedModules(record, record.is_from_pytorch or numbers_calls, numbers_calls, called, classes, size_names)


def stack_of(node: NodeProto) -> Stack | None:
    """The call stack of a node, or None if the file does not say, as for the nodes that an optimiser has added."""
    if node.metadata_props and (scopes := quoted(metadata(node.metadata_props, SCOPES))):
        return None if scopes[0] else _nested(scopes[1:-1])
    return stack_of_name(node.name) if "/" in node.name else None


def stack_of_name(node_name: str) -> Stack:
    """The call stack in a name: `/layer1/layer1.0/conv1/Conv` gives `("layer1", "layer1.0", "layer1.0.conv1")`."""
    return _stack_of_scope(node_name.rpartition("/")[0])


@lru_cache(maxsize=1024)
def _stack_of_scope(scope: str) -> Stack:
    steps = scope.split("/")[: DEEPEST_STACK + 1]
    return _nested(dotted_path("/".join(steps[: depth + 1])) for depth in range(len(steps)))


def _nested(paths: Iterable[str]) -> Stack:
    """A stack in which each path lies under the one before. A shared module counts as each caller's own."""
    stack: list[str] = []
    for path in paths:
        if not path or path in stack[-1:]:
            continue
        if stack and not path.startswith(f"{stack[-1]}."):
            path = f"{stack[-1]}.{path.rpartition('.')[2]}"
        stack.append(path)
    return tuple(stack[:DEEPEST_STACK])


def common_stack(first: Stack, second: Stack) -> Stack:
    depth = 0
    while depth < min(len(first), len(second)) and first[depth] == second[depth]:
        depth += 1
    return first[:depth]


def fill_in_stacks(graph: Graph, unknown: set[Node]) -> None:
    """Put each node of unknown stack into the innermost module that runs both its sources and its readers."""
    nodes = [node for node in graph.walk() if node in unknown]
    if len(nodes) == sum(1 for _ in graph.walk()):
        return
    # None stands for a node that reads only stored tensors and sizes, and so could be anywhere.
    above: dict[Node, Stack | None] = {}
    for node in nodes:
        sources = [_source_stack(value, above) for value in node.present_inputs]
        known = [stack for stack in sources if stack is not None]
        above[node] = reduce(common_stack, known) if known else None
    for node in reversed(nodes):
        readers = [user.stack if isinstance(user, Node) else () for value in node.outputs for user in value.users]
        source = above[node]
        # A module that starts by splitting its input is more common than one that ends so.
        around = readers if source is None or node.op == "Split" else [*readers, source]
        node.stack = reduce(common_stack, around) if readers else ()
    _drop_torn_scopes(graph, [node for node in nodes if node.domain and node.kind not in QUANTIZED])


def _drop_torn_scopes(graph: Graph, fused: list[Node]) -> None:
    """Drop the scopes from which an optimiser's fused node has taken work, since they are no whole modules."""
    torn: set[str] = set()
    for node in fused:
        sources = [value.producer for value in node.present_inputs if value.facts.contents is None]
        readers = [reader for value in node.outputs for reader in value.readers]
        torn.update(*(each.stack[len(node.stack) :] for each in (*sources, *readers) if each))
    for node in graph.walk() if torn else ():
        node.stack = tuple(scope for scope in node.stack if scope not in torn)


def _source_stack(value: Value, above: dict[Node, Stack | None]) -> Stack | None:
    if value.data is not None or value.facts.contents is not None:
        return None
    return () if value.producer is None else above.get(value.producer, value.producer.stack)
