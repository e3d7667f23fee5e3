"""MatMulBnb4: weights in the 4-bit floats of bitsandbytes, FP4 and NF4."""

from __future__ import annotations

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.ops.contrib.domain import contrib_op
from onnx_mps.ops.helpers.integer_sums import unpacking_again
from onnx_mps.ops.standard.integer_codes import records_gradient

_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip


def _byte_values(quant_type: int, device: torch.device) -> Tensor:
    """The two weights that each byte stands for, the high half first."""
    levels = _NF4 if quant_type else _FP4
    return torch.tensor([[high, low] for high in levels for low in levels], dtype=torch.float32, device=device)


_kept_byte_values = cache(_byte_values)


@contrib_op("MatMulBnb4", scales=("absmax",))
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
    table = (_byte_values if torch.compiler.is_compiling() else _kept_byte_values)(quant_type, b.device)

    def product(a: Tensor) -> Tensor:
        levels = table.index_select(0, b.flatten().int()).flatten()
        scales = absmax.reshape(-1, 1).expand(-1, block_size).flatten()
        weight = (levels[: N * K] * scales[: N * K]).to(a.dtype).reshape(N, K)
        return linear(a, weight if transB else weight.t())

    return unpacking_again(product, a) if records_gradient(a) else product(a)
