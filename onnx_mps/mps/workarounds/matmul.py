"""Matrix products that are right on every device."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds.faults import NO_GROUPED_PRODUCT

# On M1 and M2 a product that sums this many terms is silently wrong.
LONG_SUM = 32767
# torch itself reroutes 2-D products that sum more terms than this.
_GUARDED_ABOVE = 32768
_PIECE = 16384
_LIMB_BITS = 16


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`, also for long sums and empty operands on mps, and for integers on cuda."""
    if a.is_mps:
        if b.requires_grad and b.dim() == 2 < a.dim():
            # The gradient of `b` sums over all leading axes of `a` at once.
            return matmul(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])
        if a.numel() == 0 or b.numel() == 0 or any(size >= LONG_SUM for size in (*a.shape[-2:], *b.shape[-2:])):
            return _product_of_extreme_sizes(a, b)
    elif a.is_cuda and not (a.is_floating_point() or a.is_complex()):
        return _integer_product(a, b)
    return torch.matmul(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for the same cases as `matmul`."""
    if x.is_floating_point():
        if not x.is_mps:
            return F.linear(x, weight, bias)
        shape, (columns, terms) = x.shape, weight.shape
        if len(shape) > 2 and not torch.is_grad_enabled() and columns != 0 and 0 < terms < LONG_SUM and x.numel() != 0:
            # What follows, in the fewest steps: every layer of a transformer comes this way.
            return F.linear(x.flatten(0, -2), weight, bias).view(*shape[:-1], columns)
        if len(shape) > 2:
            # Wrong on some Macs unless flattened.
            return torch.unflatten(linear(x.flatten(0, -2), weight, bias), 0, x.shape[:-1])
        rows = shape[0]
        if (
            rows != 0
            and columns != 0
            and 0 < terms < LONG_SUM
            and not (_gradient_is_wrong(rows, x, weight) or _gradient_is_wrong(columns, x, weight))
        ):
            return F.linear(x, weight, bias)
    product = matmul(x, weight.t())
    return product if bias is None else product + bias.to(product.dtype)


def has_grouped_product(x: Tensor, features: int, columns: int) -> bool:
    """Whether `F.grouped_mm` can multiply the rows of `x` with matrices of this size without a wait.

    It wants rows of whole 16-byte words. CUDA has a kernel for bfloat16 alone, and the CPU has nothing to wait for.
    """
    has_kernel = not NO_GROUPED_PRODUCT.present if x.is_mps else x.is_cuda and x.dtype is torch.bfloat16
    return has_kernel and all(size * x.element_size() % 16 == 0 for size in (features, columns))


def _gradient_is_wrong(length: int, a: Tensor, b: Tensor) -> bool:
    """Whether mps would get a product's gradient wrong.

    The backward pass sums over the rows of `a` and the columns of `b`, and `length` counts either.
    """
    unguarded = length >= LONG_SUM and (length <= _GUARDED_ABOVE or a.dim() > 2 or b.dim() > 2)
    return unguarded and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)


def _product_of_extreme_sizes(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() == 1:
        return matmul(a[None], b).squeeze(-1 if b.dim() == 1 else -2)
    if b.dim() == 1:
        return matmul(a, b[:, None]).squeeze(-1)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    if a.numel() == 0 or b.numel() == 0:
        # MPSGraph refuses empty tensors.
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2, dtype=a.dtype)
    if a.shape[-1] >= LONG_SUM:
        parts = torch.stack([matmul(*pair) for pair in zip(a.split(_PIECE, -1), b.split(_PIECE, -2))])
        return parts.sum(0, dtype=parts.dtype)
    if _gradient_is_wrong(a.shape[-2], a, b):
        return torch.cat([matmul(rows, b) for rows in a.split(_PIECE, -2)], -2)
    if _gradient_is_wrong(b.shape[-1], a, b):
        return torch.cat([matmul(a, columns) for columns in b.split(_PIECE, -1)], -1)
    return torch.matmul(a, b)


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """An integer matrix product on cuda, where cuBLAS has none.

    In float64, products of 16-bit limbs are exact for sums of up to 2**21 terms.
    """
    longest = 2 ** (53 - 2 * _LIMB_BITS)
    if a.shape[-1] > longest:
        pieces = zip(a.split(longest, -1), b.split(longest, max(b.dim() - 2, 0)))
        return torch.stack([_integer_product(*pair) for pair in pieces]).sum(0, dtype=a.dtype)
    shifts = range(0, 8 * a.element_size(), _LIMB_BITS)
    left, right = ([((x.long() >> shift) & (2**_LIMB_BITS - 1)).double() for shift in shifts] for x in (a, b))
    terms = [
        torch.matmul(x, y).long() << (i + j)
        for i, x in zip(shifts, left)
        for j, y in zip(shifts, right)
        if i + j in shifts
    ]
    return torch.stack(terms).sum(0).to(a.dtype)
