"""The rule by which the batch is followed through each operator. An operator without one runs sample by sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_mps.sizes.axes import alignment
from onnx_mps.sizes.batch import along, indexing, layers, reshapes
from onnx_mps.sizes.batch.aligned import follow_aligned
from onnx_mps.sizes.batch.layers import batch_first, rows
from onnx_mps.sizes.batch.layout import UNKNOWN_SIZES, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView

# One layout for all outputs, or one for each. None is for a result that is the same for all samples.
BatchLayouts = BatchLayout | Sequence[BatchLayout | None] | None
Rule = Callable[[NodeView], BatchLayouts]

_CACHES = ("key", "value", "past_key", "past_value")
_POSITIONS = {"position_ids": 2}


def _named(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# By name alone: where onnxruntime has an operator of a standard name, the two agree on their axes.
_RULES: dict[str, Rule] = {
    "Reshape": reshapes.reshape,
    "Squeeze": reshapes.squeeze,
    "Unsqueeze": reshapes.unsqueeze,
    "Flatten": reshapes.flatten,
    "Transpose": reshapes.transpose,
    "Expand": reshapes.expand,
    "Tile": reshapes.tile,
    **_named("Resize Upsample", reshapes.resize),
    **_named("Shape Size", reshapes.measure),
    "Slice": along.slice_,
    "Pad": along.pad,
    "OneHot": along.one_hot,
    "DFT": along.fourier,
    "MeanVarianceNormalization": along.standardisation,
    "DynamicQuantizeLinear": along.dynamic_quantisation,
    **_named("Split ArgMax ArgMin", along.one_axis(0)),
    **_named("TopK LpNormalization", along.one_axis(-1)),
    **_named("CumSum CumProd LogCumSumExp", along.one_axis(0, position=1)),
    **_named("Softmax LogSoftmax Hardmax QLinearSoftmax", along.softmax),
    **_named("LayerNormalization RMSNormalization SimplifiedLayerNormalization", along.trailing_axes),
    **_named(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare QLinearReduceMean""",
        along.reduction,
    ),
    **_named("Trilu Det Inverse", along.matrices),
    **_named("QuantizeLinear DequantizeLinear", along.quantisation),
    **_named("Gather GatherBlockQuantized", indexing.gather),
    **_named("GatherElements Scatter ScatterElements", indexing.elements),
    "GatherND": indexing.gather_nd,
    "ScatterND": indexing.scatter_nd,
    **_named(
        """BatchNormalization Col2Im Conv ConvInteger ConvTranspose Crop DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool GroupNorm GroupNormalization ImageScaler InstanceNormalization LRN Multinomial NhwcConv
        QLinearAveragePool QLinearConv QLinearGlobalAveragePool STFT SpaceToDepth""",
        batch_first(),
    ),
    **_named("AveragePool LpPool MaxPool NhwcMaxPool", layers.pool),
    **_named("GRU LSTM RNN", layers.recurrent),
    **_named("MatMulNBits MatMulBnb4 BiasSplitGelu QuantizedLinear", rows()),
    **_named("SkipLayerNormalization SkipSimplifiedLayerNormalization GatedRMSNorm", rows("skip", "gate")),
    **_named(
        "EmbedLayerNormalization QEmbedLayerNormalization", batch_first("segment_ids", "mask", broadcast=_POSITIONS)
    ),
    **_named("QuantizedConv PadForConv", batch_first()),
    "DynamicFakeQuantize": along.dynamic_quantisation,
    **_named("CDist CouplePairs SoftmaxZero TreeScores", rows()),
    "AffineGrid": layers.affine_grid,
    "CausalConvWithState": batch_first("past_state"),
    "LinearAttention": batch_first("key", "value", "past_state", "decay", "beta"),
    "DeformConv": batch_first("offset", "mask"),
    "FusedConv": batch_first("z"),
    "GridSample": batch_first("grid"),
    "SkipGroupNorm": batch_first("skip"),
    "TokenCounts": batch_first("mask"),
    "Attention": batch_first("k", "v", *_CACHES, "nonpad_kv_seqlen", broadcast={"attn_mask": 4}),
    "GroupQueryAttention": batch_first(*_CACHES, "seqlens_k", "position_ids", broadcast={"attention_bias": 4}),
    "MultiHeadAttention": batch_first(*_CACHES, "key_padding_mask", broadcast={"attention_bias": 4}),
    "ScaledIntegerProduct": layers.integer_product,
    "RotaryEmbedding": layers.rotary,
    **_named("com.microsoft.Attention PackedAttention", layers.packed_attention),
}


def follow_node(view: NodeView) -> BatchLayouts:
    node = view.node
    if node.op == "DynamicQuantizeLSTM" and view.plan.size == 1:
        # The samples must run apart. Where the batch lies in the results is known all the same, for joining them.
        view.plan.obstacle = view.plan.obstacle or (node, "takes one scale from all that it is given")
        return layers.recurrent(view)
    is_dynamic = node.op in ("DynamicQuantizeMatMul", "DynamicFakeQuantize") or node.attributes.get("dynamic")
    if is_dynamic and view.plan.size == 1:
        return along.dynamic_quantisation(view)
    if node.domain == "ai.onnx.ml":
        return layers.table_of_rows(view)
    is_built_in = node.domain in ("", "com.microsoft", "onnx_mps")
    if is_built_in and (rule := _RULES.get(node.kind) or _RULES.get(node.op)):
        return rule(view)
    if aligned := alignment(node, lambda value: view.plan.example.value(value).rank):
        return follow_aligned(view, aligned)
    is_known = alignment(node, lambda value: 2) is not None
    raise LostError(UNKNOWN_SIZES if is_known else "is not known to keep the samples of a batch apart")
