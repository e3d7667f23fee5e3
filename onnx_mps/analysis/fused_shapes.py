"""Result shapes of onnxruntime's operators and of our own, which onnx has no inference for, and of Attention.

A rule takes the node and its inputs' shapes, and gives a shape for each leading output. An output without one keeps
the rank that its operator declares.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.analysis.shapes import matrix_product
from onnx_mps.analysis.sizes import Size, broadcast_shapes, product, quotient
from onnx_mps.ir.facts import Shape, Symbol
from onnx_mps.ir.graph import Node

Shapes = Sequence[Shape | None]


def fused_shapes(node: Node) -> Shapes:
    rule = _RULES.get(node.kind.removeprefix("com.microsoft.") if node.domain else f".{node.op}")
    if not rule and node.domain and node.kind not in ELEMENTWISE:
        rule = {"broadcast": _broadcast, "matmul": _product}.get(node.axis_rule or "")
    if rule:
        # A rank may be unknown. Inputs of the wrong number or rank fail when the node runs, under its own name.
        with suppress(LookupError, TypeError, ValueError):
            return rule(node, *(value and value.shape for value in node.inputs))
    return ()


def _like(*positions: int) -> Callable[..., Shapes]:
    return lambda node, *shapes: [shapes[position] for position in positions]


def _broadcast(node: Node, *shapes: Shape) -> Shapes:
    return [broadcast_shapes(*(shapes[position] for position in node.operand_positions))]


def _keeping(count: int, position: int = 0) -> Callable[..., Shapes]:
    """The result has an input's rank, and its first `count` sizes."""
    return lambda node, *shapes: [tuple(n if axis < count else Symbol() for axis, n in enumerate(shapes[position]))]


def _part(size: Size, parts: int) -> Size:
    return quotient(size, parts) or Symbol()


def _attention(node: Node, q: Shape, k: Shape, v: Shape, *_: Any) -> Shapes:
    """The shapes of Attention's results. At rank 3, onnx takes a size that it does not know for 0."""
    if None in (q, k, v):
        return [None] * 4
    heads, kv_heads = node.attributes.get("q_num_heads", 0), node.attributes.get("kv_num_heads", 0)
    is_packed = len(q) == 3
    if is_packed:
        q, k, v = ((x[0], n, x[1], _part(x[2], n)) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads)))
    batch, heads, queries, _size = q
    keys = Symbol() if node.input(4) else k[2]
    result = (batch, queries, product([heads, v[3]])) if is_packed else (batch, heads, queries, v[3])
    return [result, (*k[:2], keys, k[3]), (*v[:2], keys, v[3]), (batch, heads, queries, keys)]


def _grouped_attention(node: Node, q: Shape, *_: Any) -> Shapes:
    heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    width = q[2] if node.input(1) else product([_part(q[2], heads + 2 * kv_heads), heads])
    return [(*q[:2], width), *((q[0], kv_heads, Symbol(), Symbol()) for _ in "kv")]


def _packed_attention(node: Node, x: Shape, weights: Shape | None = None, *_: Any) -> Shapes:
    width = x[2] if node.op == "PackedAttention" else (weights or ())[1]
    sizes = node.attributes.get("qkv_hidden_sizes")
    return [(*x[:2], sizes[2] if sizes else _part(width, 3))]


def _multi_head_attention(node: Node, q: Shape, k: Any = None, v: Shape | None = None, *_: Any) -> Shapes:
    return [(*q[:2], v[2] if v and len(v) == 3 else Symbol())]


def _embedding(node: Node, ids: Shape, segments: Any, words: Shape, *_: Any) -> Shapes:
    return [(*ids, words[1]), ids[:1], (*ids, words[1])]


def _gather_blocks(node: Node, data: Shape, indices: Shape, *_: Any) -> Shapes:
    """The shape of rows gathered from a quantised table. The last axis may hold several codes to a byte."""
    axis = range(len(data))[node.attributes.get("gather_axis", 0)]
    return [(*data[:axis], *indices, *data[axis + 1 : -1], Symbol())] if axis < len(data) - 1 else []


def _product(node: Node, *shapes: Shape) -> Shapes:
    get, (a, b) = node.attributes.get, (shapes[position] for position in node.operand_positions[:2])
    if get("transBatchA") or get("transBatchB"):
        return []
    a, b = ((*x[:-2], *x[-2:][::-1]) if get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    return [matrix_product(a, b)]


def _integer_product(node: Node, a: Shape, b: Shape, *others: Shape | None) -> Shapes:
    """The shape of a scaled integer product, unless a bias or a scale adds axes."""
    if any(shape is not None and len(shape) > len(a) for shape in others):
        return []
    return [(a[0], b[0], *(Symbol() for _ in a[2:])) if node.attributes["convolve"] else matrix_product(a, b)]


def _swap_axes(node: Node, x: Shape) -> Shapes:
    sizes, first, second = list(x), node.attributes["first"], node.attributes["second"]
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return [tuple(sizes)]


def _global_pool(node: Node, x: Shape, *_: Any) -> Shapes:
    ones = (1,) * (len(x) - 2)
    return [(x[0], *ones, x[-1]) if node.attributes.get("channels_last") else (*x[:2], *ones)]


def _quantized_lstm(node: Node, x: Shape, w: Shape, r: Shape, *_: Any) -> Shapes:
    (steps, batch, _features), (directions, hidden, _gates) = x, r
    state = (directions, batch, hidden)
    return [(steps, *state), state, state]


def _quantized_conv(node: Node, x: Shape | None, *_: Any) -> Shapes:
    weight, window = node.attributes["format"].shape, node.attributes["window"]
    features = weight[0] if window.output_padding is None else weight[1] * window.groups
    return [(x[0] if x else Symbol(), features, *(Symbol() for _ in weight[2:]))]


# A standard operator's name starts with a dot, and onnxruntime's have no domain.
_RULES: dict[str, Callable[..., Shapes]] = {
    **dict.fromkeys(
        """.SimplifiedLayerNormalization .ImageScaler BiasSoftmax DequantizeLinear GatedRMSNorm GroupNorm
        MoE MRotaryEmbedding QLinearSoftmax QMoE QuantizeLinear RotaryEmbedding
        SkipGroupNorm Trilu onnx_mps.ChannelPRelu onnx_mps.NegateFirstHalf""".split(),  # noqa: SIM905
        _like(0),
    ),
    **dict.fromkeys(("FusedConv", "NhwcConv", "NhwcMaxPool", "QLinearAveragePool", "QLinearConv"), _keeping(1)),
    **dict.fromkeys(("onnx_mps.PadForConv", "onnx_mps.Crop"), _keeping(2)),
    **dict.fromkeys(("Attention", "QAttention", "onnx_mps.PackedAttention"), _packed_attention),
    **dict.fromkeys(("GroupQueryAttention", "onnx_mps.GroupQueryAttention"), _grouped_attention),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embedding),
    **dict.fromkeys(
        ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        lambda node, x, skip, *_: [broadcast_shapes(x, skip), None, None, broadcast_shapes(x, skip)],
    ),
    **dict.fromkeys(("onnx_mps.SoftmaxZero", "ai.onnx.ml.Normalizer"), _like(0)),
    ".Attention": _attention,
    "CDist": lambda node, a, b: [(a[0], b[0])],
    "onnx_mps.CouplePairs": lambda node, x: [(x[0], node.attributes["classes"])],
    "onnx_mps.TreeScores": lambda node, x, *_: [(x[0], node.attributes["targets"])],
    "BiasSplitGelu": lambda node, x, *_: [(*x[:-1], _part(x[-1], 2))],
    "DynamicQuantizeLSTM": _quantized_lstm,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulNBits": lambda node, a, *_: [(*a[:-1], node.attributes["N"])],
    "MultiHeadAttention": _multi_head_attention,
    "QLinearGlobalAveragePool": _global_pool,
    "onnx_mps.Linear": lambda node, x, weight, *_: [(*x[:-1], weight[0])],
    **dict.fromkeys(("onnx_mps.DynamicFakeQuantize", "onnx_mps.FakeQuantize"), _like(0)),
    "onnx_mps.QuantizedConv": _quantized_conv,
    "onnx_mps.QuantizedEmbedding": lambda node, indices, *_: [(*indices, node.attributes["format"].shape[1])],
    "onnx_mps.QuantizedLinear": lambda node, x, *_: [(*x[:-1], node.attributes["format"].layer_shape[0])],
    "onnx_mps.ScaledIntegerProduct": _integer_product,
    "onnx_mps.SwapAxes": _swap_axes,
    "onnx_mps.TokenCounts": lambda node, ids, *_: [ids[:1]],
}
