"""Which of a model's values are random."""

from __future__ import annotations

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_mps.importer.protos import all_nodes, in_execution_order, names_read, walk
from onnx_mps.ir.operators import find


def seed_random_nodes(model: ModelProto) -> tuple[list[str], set[str]]:
    """Seed the main graph's random nodes, so that every session draws alike.

    Gives the values that those nodes draw, and the values that depend on a draw inside a subgraph or function.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in all_nodes(model) if node.op_type == "Constant"}
    functions = {(function.domain, function.name): function for function in model.functions}

    def draws(node: NodeProto) -> bool:
        if node.op_type == "Dropout":
            mode = node.input[2] if len(node.input) > 2 else ""
            return bool(mode) and _may_be_true(constants.get(mode))
        operator = find(node.domain, node.op_type, 1 << 30)
        return bool(operator and operator.random)

    def draws_inside(node: NodeProto) -> bool:
        called = [functions[key] for inner in walk([node]) if (key := (inner.domain, inner.op_type)) in functions]
        return any(map(draws, walk([node]))) or any(draws_inside(inner) for each in called for inner in each.node)

    drawn: list[str] = []
    inherit_chance: set[str] = set()
    for node in in_execution_order(model.graph.node):
        if draws(node):
            if all(attribute.name != "seed" for attribute in node.attribute):
                seed = len(drawn) if node.op_type == "Dropout" else float(len(drawn))
                node.attribute.append(helper.make_attribute("seed", seed))
            drawn += filter(None, node.output)
        elif draws_inside(node) or not inherit_chance.isdisjoint(names_read(node)):
            inherit_chance.update(filter(None, node.output))
    return drawn, inherit_chance


def _may_be_true(flag: TensorProto | None) -> bool:
    return flag is None or not flag.data_type or bool(numpy_helper.to_array(flag).any())
