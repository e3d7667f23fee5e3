"""Whole models for the self-test, written node by node with seeded weights, as the usual exporters would write them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

Generated = tuple[onnx.ModelProto, list[Tensor]]

_WIDTH, _HEADS, _VOCABULARY = 256, 4, 512
_MICROSOFT = "com.microsoft"


class GraphMaker:
    """Collects the nodes and seeded weights of a model, whose values are known by their names."""

    def __init__(self, opset: int = 21) -> None:
        self.opset = opset
        self.random = np.random.default_rng(0)
        self.graph = onnx.GraphProto(name="selftest")
        self.feeds: list[Tensor] = []

    def input(self, name: str, array: np.ndarray) -> str:
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, array.shape))
        self.feeds.append(torch.from_numpy(array))
        return name

    def stored(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"tensor_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def weight(self, *shape: int, terms: int) -> str:
        """A random weight, scaled so that a sum of `terms` products keeps the size of its inputs."""
        return self.stored(self.normal(*shape) / terms**0.5)

    def gain(self, size: int) -> str:
        return self.stored(self.random.uniform(0.5, 1.5, size))

    def nodes(self, op_type: str, *inputs: str, outputs: int, **attributes: Any) -> list[str]:
        names = [f"{op_type}_{len(self.graph.node)}_{i}" for i in range(outputs)]
        self.graph.node.append(helper.make_node(op_type, inputs, names, name=names[0], **attributes))
        return names

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(op_type, *inputs, outputs=1, **attributes)[0]

    def finish(self, *outputs: str) -> Generated:
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        versions = [helper.make_opsetid("", self.opset), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(self.graph, opset_imports=versions, ir_version=11), self.feeds


def convolutional() -> Generated:
    """A residual image classifier with batch norm, depthwise convolutions and pools."""
    b = GraphMaker()

    def conv(x: str, before: int, after: int, side: int, stride: int = 1, groups: int = 1) -> str:
        weight = b.weight(after, before // groups, side, side, terms=before // groups * side**2)
        x = b.node("Conv", x, weight, pads=[side // 2] * 4, strides=[stride] * 2, group=groups)
        shift, mean = (b.weight(after, terms=100) for _ in range(2))
        return b.node("BatchNormalization", x, b.gain(after), shift, mean, b.gain(after))

    x = b.node("Relu", conv(b.input("images", b.normal(8, 3, 64, 64)), 3, 32, 7, stride=2))
    x = b.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width in (32, 64):
        inner = b.node("HardSwish", conv(x, width, width, 5, groups=width))
        x = b.node("Relu", b.node("Add", x, conv(inner, width, width, 3)))
        x = b.node("AveragePool", conv(x, width, 2 * width, 1), kernel_shape=[2, 2], strides=[2, 2])
    x = b.node("Flatten", b.node("GlobalAveragePool", x))
    return b.finish(b.node("Gemm", x, b.weight(10, 128, terms=128), b.weight(10, terms=100), transB=1))


def transformer() -> Generated:
    """A text encoder with a padding mask, its attention spelt out in matrix products."""
    b, batch, length = GraphMaker(), 4, 32

    def dense(x: str, before: int = _WIDTH, after: int = _WIDTH) -> str:
        return b.node("MatMul", x, b.weight(before, after, terms=before))

    def heads(x: str, *order: int) -> str:
        return b.node("Transpose", b.node("Reshape", dense(x), b.stored([0, 0, _HEADS, -1], np.int64)), perm=order)

    def add_and_norm(x: str, y: str) -> str:
        return b.node("LayerNormalization", b.node("Add", x, y), b.gain(_WIDTH), b.weight(_WIDTH, terms=100))

    ids = b.input("input_ids", b.random.integers(0, _VOCABULARY, (batch, length)))
    seen = b.input("attention_mask", (np.arange(length) < np.array([[32], [20], [9], [27]])).astype(np.int64))
    seen = b.node("Unsqueeze", b.node("Cast", seen, to=TensorProto.BOOL), b.stored([1, 2], np.int64))
    mask = b.node("Where", seen, b.stored(0), b.stored(np.finfo(np.float32).min))
    x = add_and_norm(b.node("Gather", b.weight(_VOCABULARY, _WIDTH, terms=1), ids), b.weight(length, _WIDTH, terms=1))
    for _ in range(2):
        scores = b.node("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1))
        weights = b.node("Softmax", b.node("Add", b.node("Div", scores, b.stored((_WIDTH / _HEADS) ** 0.5)), mask))
        mixed = b.node("Transpose", b.node("MatMul", weights, heads(x, 0, 2, 1, 3)), perm=[0, 2, 1, 3])
        x = add_and_norm(x, dense(b.node("Reshape", mixed, b.stored([0, 0, _WIDTH], np.int64))))
        inner = b.node("Add", dense(x, after=4 * _WIDTH), b.weight(4 * _WIDTH, terms=100))
        x = add_and_norm(x, dense(b.node("Gelu", inner), before=4 * _WIDTH))
    return b.finish(x)


def quantized_decoder(tokens: int, past: int) -> Generated:
    """A language model with 4-bit weights, grouped attention and a cache, as onnxruntime-genai builds them."""
    b, size, kv_heads, block = GraphMaker(), _WIDTH // _HEADS, 2, 32

    def dense(x: str, before: int = _WIDTH, after: int = _WIDTH) -> str:
        codes = b.stored(b.random.integers(0, 256, (after, before // block, block // 2)), np.uint8)
        # The codes spread by about 4.6 around their middle.
        scales = b.stored(b.random.uniform(0.5, 1.5, after * before // block) / 4.6 / before**0.5)
        return b.node("MatMulNBits", x, codes, scales, K=before, N=after, block_size=block, domain=_MICROSOFT)

    def add_and_norm(x: str, y: str) -> list[str]:
        """The normalised sum, then the sum."""
        op_type = "SkipSimplifiedLayerNormalization"
        return b.nodes(op_type, x, y, b.gain(_WIDTH), outputs=4, epsilon=1e-5, domain=_MICROSOFT)[::3]

    ids = b.input("input_ids", b.random.integers(0, _VOCABULARY, (1, tokens)))
    lengths = b.input("seqlens_k", np.array([past + tokens - 1], np.int32)), b.stored(past + tokens, np.int32)
    angles = np.arange(64)[:, None] * 1e4 ** (-np.arange(0, size, 2) / size)
    tables = b.stored(np.cos(angles)), b.stored(np.sin(angles))
    stream = b.node("Gather", b.weight(_VOCABULARY, _WIDTH, terms=1), ids)
    x, caches = b.node("SimplifiedLayerNormalization", stream, b.gain(_WIDTH), epsilon=1e-5), []
    for layer in range(2):
        cache = [b.input(f"past.{layer}.{part}", b.normal(1, kv_heads, past, size)) for part in ("key", "value")]
        qkv = [dense(x, after=count * size) for count in (_HEADS, kv_heads, kv_heads)]
        settings = {"num_heads": _HEADS, "kv_num_heads": kv_heads, "do_rotary": 1, "domain": _MICROSOFT}
        mixed, *cache = b.nodes("GroupQueryAttention", *qkv, *cache, *lengths, *tables, outputs=3, **settings)
        caches += cache
        x, stream = add_and_norm(stream, dense(mixed))
        gate, up = dense(x, after=2 * _WIDTH), dense(x, after=2 * _WIDTH)
        inner = b.node("Mul", b.node("Mul", gate, b.node("Sigmoid", gate)), up)
        x, stream = add_and_norm(stream, dense(inner, before=2 * _WIDTH))
    return b.finish(dense(x, after=_VOCABULARY), *caches)


MODELS: dict[str, Callable[[], Generated]] = {
    "convolutional": convolutional,
    "transformer": transformer,
    "4-bit decoder, prompt": lambda: quantized_decoder(tokens=24, past=0),
    "4-bit decoder, next token": lambda: quantized_decoder(tokens=1, past=24),
}
