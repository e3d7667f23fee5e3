"""Embeddings that multiply their rows by a number, as Gemma's and mBART's do. Pickles name the classes here.

A file has the product as a node behind the lookup. Once the layer computes it, hooks, adapters and prompt tuning see
what they see in the original.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, fx, nn

from onnx_mps.lowering import program
from onnx_mps.lowering.program import Program
from onnx_mps.nn.layers.quantized import QuantizedEmbedding


class ScaledEmbedding(nn.Embedding):
    embed_scale: float  # peft looks for this name, to scale its adapters too

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


class ScaledQuantizedEmbedding(QuantizedEmbedding):
    float_class = ScaledEmbedding
    embed_scale: float

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


SCALED_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Embedding: ScaledEmbedding,
    QuantizedEmbedding: ScaledQuantizedEmbedding,
}


def take_scale(programs: Mapping[str, Program], path: str) -> float | None:
    """Remove from the code the factor behind every call of the layer at `path`, and return it.

    If not every call has the same factor, nothing changes.
    """
    nodes = (node for each in programs.values() for node in each.own_nodes())
    calls = [node for node in nodes if node.op == "call_module" and node.meta.get(program.PATH) == path]
    factors = set(map(_factor_behind, calls))
    if len(factors) != 1 or None in factors:
        return None
    for call in calls:
        (product,) = call.users
        name = product.meta[program.VALUE]
        call.meta |= {program.VALUE: name, program.GIVES: (name,)}
        product.replace_all_uses_with(call)
        call.graph.erase_node(product)
    return factors.pop()


def _factor_behind(call: fx.Node) -> float | None:
    users = list(call.users)
    if len(users) != 1 or users[0].meta.get(program.OPERATOR, ("", ""))[1] != "Mul":
        return None
    return next((operand for operand in users[0].args if isinstance(operand, float)), None)
