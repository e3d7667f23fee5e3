"""Each kernel's arguments at the sizes of real models."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from onnx_mps.mps.kernels.dequantize_rows import random_matrix
from onnx_mps.mps.kernels.integers import random_integers, random_scales
from onnx_mps.mps.kernels.kernel import Arguments


class Workload(NamedTuple):
    kernel: str
    description: str
    arguments: Arguments
    twin_waits: bool = False


def _quantized(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Workload]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def scales(*shape: int) -> Tensor:
        return random_scales(shape, 0.02, dtype, generator)

    def codes(*shape: int) -> Tensor:
        return random_integers(shape, torch.int8, generator)

    stem, head = [16, 64, 112, 112], [512, 512, 3, 3]
    activations = "ResNet-18 activations, 16×64×112×112, int8"
    yield Workload("quantize", activations, (normal(*stem), scales(), codes(), 0, 0, torch.int8, 8, 0, False))
    yield Workload("dequantize", activations, (codes(*stem), scales(), codes(), stem, 0, 0, 0, 0, True))
    per_axis = (codes(*head), scales(512), codes(512), head, 0, 0, 0, 0, True)
    yield Workload("dequantize", "ResNet-18 weight, 512×512×3×3, int8 per axis", per_axis)
    yield Workload("fake_quantize", activations, (normal(*stem), 0.02, -128.0, 127.0))
    bias = random_integers((512,), torch.int32, generator), scales(512), None
    layer = (normal(1), *per_axis[:3], 512 * 9, *bias)
    yield Workload("dequantize_layer", "ResNet-18 weight, 512×512×3×3, with its bias", layer)
    tokens_in = normal(128, 1536)
    yield Workload("dynamic_quantize", "MiniLM activations, 128×1536", (tokens_in,))
    operands = (tokens_in, codes(1536, 384), scales(384), codes(384), normal(384), True, [], 0.0, 0.0, False)
    yield Workload("integer_layer", "the same, times an int8 weight of 1536×384", operands)
    nibbles = codes(4096 * 4096 // 2).view(torch.uint8)
    blocked = (nibbles, scales(128, 4096), None, [4096, 4096], 0, 32, 4, 0, True)
    yield Workload("dequantize", "4096×4096 weight, int4 in blocks of 32", blocked)

    large = random_matrix(14336, 4096, 32, 4, "none", dtype, generator)
    tokens = torch.randint(14336, (512,), generator=generator)
    for description, rows in ("Llama-3-8B weight, 14336×4096, 4-bit", None), ("512 rows of it", tokens):
        yield Workload("dequantize_rows", description, (*large, rows, None, 4096, 32, 4, False, 8))
    routed = (normal(1, 4096), *large, None, 32, 4, torch.tensor([[3, 9]]), 1024)
    yield Workload("matmul_nbits", "1 row × 2 of 14 experts of 1024×4096, 4-bit", routed)
    for description, rows, weight, bits in (
        ("Llama-3-8B, 1 row × 14336×4096, 4-bit", 1, large, 4),
        ("the same, 8 rows", 8, large, 4),
        ("1 row × 4096×4096, 8-bit", 1, random_matrix(4096, 4096, 32, 8, "packed", dtype, generator), 8),
        ("SmolLM2-135M, 1 row × 1536×576, 4-bit", 1, random_matrix(1536, 576, 32, 4, "none", dtype, generator), 4),
    ):
        yield Workload("matmul_nbits", description, (normal(rows, weight[1].shape[1] * 32), *weight, None, 32, bits))


def _vision(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Workload]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    def boxes(count: int) -> Tensor:
        corner = uniform(count, 2) * torch.tensor([900, 500])
        return torch.cat([corner, corner + 16 + 300 * uniform(count, 2)], 1)

    bilinear = ([128, 1, 0, 2, 1, 1] * 2, [1.0, 0.0, 0.0, 0.0, 0.0] * 2, False, False, False, -0.75, 0.0)
    yield Workload("resize", "DeepLab, asymmetric bilinear, 256×64×64 to 128×128", (normal(256, 64, 64, 1), *bilinear))
    cubic = ([224, 8, 3, 2, 8, 1] * 2, [0.25, 0.0, 0.0, 0.0, 0.0] * 2, True, True, False, -0.5, 0.0)
    yield Workload("resize", "CLIP, antialiased cubic, 24×896×896 to 224×224", (normal(24, 896, 896, 1), *cubic))

    if dtype == torch.float32:
        proposals = (boxes(4000)[None], *uniform(1, 1, 4000).sort(descending=True), 1000, False, 0.7, None)
        yield Workload("nms", "Faster R-CNN, 1,000 of 4,000 proposals", proposals, twin_waits=True)
        classes = (boxes(8400)[None], *(uniform(1, 80, 8400) ** 64).sort(descending=True), 100, False, 0.45, 0.25)
        yield Workload("nms", "YOLOv8, 8,400 boxes, 80 classes", classes, twin_waits=True)

    regions = (normal(1, 256, 100, 152), boxes(1000), torch.zeros(1000, dtype=torch.int64))
    yield Workload("roi_align", "Faster R-CNN, 1,000 regions of 256×100×152", (*regions, 7, 7, 2, 0.125, False, False))
    regions = (normal(1, 512, 50, 76), torch.cat([torch.zeros(300, 1), boxes(300)], 1))
    yield Workload("roi_pool", "Fast R-CNN, 300 regions of 512×50×76", (*regions, 7, 7, 0.0625), twin_waits=True)
    sampled = (normal(2, 256, 50, 76), normal(2, 18, 50, 76), normal(2, 9, 50, 76))
    yield Workload("deform_sample", "DCNv2, 2×256×50×76, 3×3", (*sampled, [3, 3], [1, 1], [1, 1], [1, 1]))

    def sums(*gates: int) -> list[Tensor]:
        return [normal(2, 32, 512 * count) for count in gates]

    step, reals = "one step, 2 directions × 32 × 512", [math.inf] + [0.0] * 6
    yield Workload("lstm_gates", step, (*sums(1, 4, 4), normal(2, 1536), [0, 1, 1], reals, False))
    rounded = (*sums(1, 1, 4), normal(2, 512, 2048), None, [0, 1, 1], reals, False)
    yield Workload("rounded_lstm_step", step, rounded)
    yield Workload("gru_gates", step, (*sums(1, 3, 3), normal(2, 512), [0, 1], reals, True))
    yield Workload("gru_reset", step, (*sums(1, 3, 2), [0, 1], reals))


def _decoding(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Workload]:
    """Steps that fill a new cache, as in beam search. In greedy decoding the shader writes only one row of it."""
    for name, heads, kv_heads, size, rows in ("SmolLM2-135M", 9, 3, 64, 256), ("Llama-3-8B", 32, 8, 128, 2048):
        shapes = (1, 1, (heads + 2 * kv_heads) * size), *[(1, kv_heads, rows - 1, size)] * 2, *[(rows, size // 2)] * 2
        query, keys, values, cos, sin = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
        tensors = (query, None, None, keys, values, torch.tensor([rows - 1], dtype=torch.int32), cos, sin, *[None] * 5)
        settings = ([heads, rows, rows, 0, 0, 0], [size**-0.5, 0.0, 0.0, 0.0])
        yield Workload("decode_attention", f"{name}, one token into a new cache of {rows}", (*tensors, *settings))
    prompt = [torch.randn(shape, generator=generator).to(dtype) for shape in ((1, 512, 32, 128), (512, 64), (512, 64))]
    yield Workload("rotary", "Llama-3-8B, 512 queries", (*prompt, torch.arange(512)[None], 64, False, False))


def _gradients_and_tables(dtype: torch.dtype) -> Iterator[Workload]:
    yield Workload("cross_entropy", "SmolLM2, 256 tokens", (torch.randn(256, 49152).to(dtype), torch.arange(256)))
    if dtype == torch.float32:
        products = torch.randn(2, 4, 9, 512, 512)
        yield Workload("softmax_gradient", "SmolLM2, 4×512 tokens", (products, None, 0, 512, 512, 0.125, True))
        yield Workload("write_table", "8 sizes", (torch.zeros(1, dtype=torch.int64), list(range(8)), []))


def workloads(dtype: torch.dtype) -> list[Workload]:
    generator = torch.Generator().manual_seed(0)
    families = _quantized, _vision, _decoding
    return [workload for family in families for workload in family(dtype, generator)] + list(
        _gradients_and_tables(dtype)
    )
