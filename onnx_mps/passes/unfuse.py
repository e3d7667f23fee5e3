"""Opens onnxruntime's fused operators where they hold learned weights, so that those land in stock `nn` layers.

A bias rejoins its MatMul, under the original name, and adapters find a Linear or a Conv to attach to.
"""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.ir import INTERNAL, Graph, Node, Value, constant
from onnx_mps.ops.contrib.normalization import BERT_EPSILON
from onnx_mps.ops.standard.normalization import EPSILON

_ACTIVATION = ("activation", "activation_params", "activation_alpha", "activation_beta", "activation_gamma")


def unfuse_layers(graph: Graph) -> None:
    def visit(node: Node, editor: Editor) -> None:
        rule = _RULES.get(node.op) if node.domain == "com.microsoft" else None
        if rule and any(value.is_learned for value in node.present_inputs):
            rule(node, editor)

    rewrite(graph, visit)


def _plus(editor: Editor, total: Value | None, *terms: Value | None) -> Value | None:
    for term in filter(None, terms):
        total = editor.add("Add", total, term)
    return total


def _bias_gelu(node: Node, editor: Editor) -> None:
    editor.become("Gelu", _plus(editor, *node.inputs), approximate="tanh" if node.op == "FastGelu" else "none")


def _bias_add(node: Node, editor: Editor) -> None:
    editor.become("Add", _plus(editor, *node.inputs[:2]), node.inputs[2])


def _skip_norm(node: Node, editor: Editor) -> None:
    if any(statistic.users for statistic in node.outputs[1:3]):
        return
    x, skip, gamma, fourth, fifth = map(node.input, range(5))
    simplified = node.op == "SkipSimplifiedLayerNormalization"
    kind, weights, bias = (
        ("RMSNormalization", [gamma], fourth) if simplified else ("LayerNormalization", [gamma, fourth], fifth)
    )
    # Either operand may be the product that the bias was taken from.
    if not _is_product(x) and _is_product(skip):
        x, skip = skip, x
    total = _plus(editor, x, bias, skip)
    y = editor.add(kind, total, *filter(None, weights), epsilon=node.attributes.get("epsilon", BERT_EPSILON))
    editor.forward(y, None, None, total)


def _is_product(value: Value | None) -> bool:
    return bool(value and value.producer and value.producer.kind == "MatMul")


def open_embeddings(node: Node, editor: Editor) -> None:
    ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids = map(node.input, range(9))
    if position_ids is None:
        length = editor.add("Gather", editor.add("Shape", ids), constant(1, "int64"))
        position_ids = editor.add("Range", constant(0, "int64"), length, constant(1, "int64"))
    lookups = [(words, ids), (positions, position_ids), (segments, segment_ids)]
    total = _plus(editor, *(editor.add("Gather", table, rows) for table, rows in lookups if table and rows))
    y = editor.add("LayerNormalization", total, gamma, beta, epsilon=node.attributes.get("epsilon", BERT_EPSILON))
    editor.forward(y, editor.add(f"{INTERNAL}.TokenCounts", ids, mask), total)


def _attention(node: Node, editor: Editor) -> None:
    qkv = _plus(editor, editor.add("MatMul", *node.inputs[:2]), node.input(2))
    kind, inputs = f"{INTERNAL}.PackedAttention", [qkv, *node.inputs[3:]]
    editor.forward(*editor.add_many(kind, inputs, len(node.outputs), **node.attributes))


def _matmul(node: Node, editor: Editor) -> None:
    (a, b), get = node.present_inputs, node.attributes.get
    # In half precision the unscaled product might overflow.
    if b.rank != 2 or get("transA") or get("transBatchA") or a.dtype != TensorProto.FLOAT:
        return
    weight = editor.add("Transpose", b) if get("transB") else b
    if get("alpha", 1) == 1:
        editor.become("MatMul", a, weight)
    else:
        editor.become("Mul", editor.add("MatMul", a, weight), constant(get("alpha"), "float32"))


def _activated(node: Node, editor: Editor) -> None:
    settings = {name: value for name, value in node.attributes.items() if name in _ACTIVATION}
    layer = {name: value for name, value in node.attributes.items() if name not in _ACTIVATION}
    y = editor.add(node.op.removeprefix("Fused"), *node.inputs[:3], **layer)
    editor.become(f"{INTERNAL}.FusedActivation", _plus(editor, y, node.input(3)), **settings)


def _channels(editor: Editor, x: Value | None, *, last: bool) -> Value:
    return editor.add("Transpose", x, perm=(0, 2, 3, 1) if last else (0, 3, 1, 2))


def _group_norm(node: Node, editor: Editor) -> None:
    (x, gamma, beta), get = node.present_inputs, node.attributes.get
    last = get("channels_last", 1)
    if x.rank != 4 or x.dtype != gamma.dtype:
        return
    x = _channels(editor, x, last=False) if last else x
    y = editor.add("GroupNormalization", x, gamma, beta, num_groups=get("groups"), epsilon=get("epsilon", EPSILON))
    y = editor.add("Swish", y) if get("activation") else y
    editor.forward(_channels(editor, y, last=True) if last else y)


_RULES = {
    "Attention": _attention,
    "BiasAdd": _bias_add,
    "BiasGelu": _bias_gelu,
    "EmbedLayerNormalization": open_embeddings,
    "FastGelu": _bias_gelu,
    "FusedConv": _activated,
    "FusedGemm": _activated,
    "FusedMatMul": _matmul,
    "GroupNorm": _group_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
