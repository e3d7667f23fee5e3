"""How each kind of node is compiled. A node without a rule stays a call, which autograd follows if it has to."""

from onnx_mps.compiler.rules import (
    adapters,
    attention,
    attention_nodes,
    convolution,
    counting,
    elementwise,
    gathering,
    normalization,
    products,
    scales,
    shapes,
)

__all__ = [
    "adapters",
    "attention",
    "attention_nodes",
    "convolution",
    "counting",
    "elementwise",
    "gathering",
    "normalization",
    "products",
    "scales",
    "shapes",
]
