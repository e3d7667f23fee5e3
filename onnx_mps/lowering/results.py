"""The model's results belong to the caller: changing one changes neither the model nor another result."""

from __future__ import annotations

from torch import fx

from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.ir import Node, Value
from onnx_mps.ir.dtypes import FLOAT8_VIEWS
from onnx_mps.lowering.builder import DEVICE, GraphBuilder
from onnx_mps.ops import runtime

# These always compute a new tensor. Any other operator may hand back its first input, or a view of it.
_FRESH = (ELEMENTWISE - {"Cast", "CastLike", "Ceil", "Clip", "Floor", "Round", "Abs", "PRelu", "Pow"}) | {
    "Conv", "ConvTranspose", "Gemm", "MatMul", "Softmax", "Shape", "Size",
}  # fmt: skip


def results_of(builder: GraphBuilder, outputs: list[Value]) -> list[fx.Node]:
    results: list[fx.Node] = []
    holders: dict[Value | None, list[fx.Node]] = {}
    for value in outputs:
        result, sources = builder.tensor(value, DEVICE), _possible_sources(builder, value)
        # Blocks share their work on anything but weights as the model runs. None stands for all of that.
        keys = [source if source in builder.shared.precision.learned else None for source in sources]
        others = list(dict.fromkeys(other for source in keys for other in holders.get(source, ())))
        if any(source.data is not None for source in sources) or _may_hold_a_table(sources[1:]):
            result = builder.call(runtime.copy_of, result)
        elif others or value.facts.containers:
            result = builder.call(runtime.apart_from, result, others)
        for source in dict.fromkeys(keys):
            holders.setdefault(source, []).append(result)
        results.append(builder.call(runtime.as_float8, result, value.dtype) if value.dtype in FLOAT8_VIEWS else result)
    return results


def _may_hold_a_table(sources: list[Value]) -> bool:
    from_data: set[Value] = set()
    for source in reversed(sources):  # the earliest first, so that each search ends at the one before
        if _may_be_table(source, from_data):
            return True
        from_data.add(source)
    return False


def _may_be_table(value: Value, from_data: set[Value]) -> bool:
    """Whether the value follows from sizes and constants alone, so that compiled code may keep it for the next call."""
    seen, pending = {value}, [value]
    while pending:
        source = pending.pop()
        if source.is_constant or source.facts.contents is not None:
            continue
        if source.producer is None or source in from_data:
            return False
        if source.producer.kind not in ("Shape", "Size"):
            new = set(source.producer.present_inputs) - seen
            seen |= new
            pending += new
    return True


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
