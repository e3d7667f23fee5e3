"""MatMulBnb4: weights in the 4-bit floats of bitsandbytes, FP4 and NF4."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from onnx_mps.ops.contrib.domain import contrib_op
from onnx_mps.ops.helpers.quantized_products import Product, quantized_product
from onnx_mps.ops.helpers.quantized_weights import WeightFormat


@contrib_op("MatMulBnb4", scales=("absmax",), axes="rows")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    format = WeightFormat("nf4" if quant_type else "fp4", (N, K), block_size, 4, transposed=not transB)
    return quantized_product(Product(format), a, b, absmax)
