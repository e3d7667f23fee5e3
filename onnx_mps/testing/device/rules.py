"""What a Mac refuses, and what it gets wrong without a word, as tables. The virtual device raises on both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from onnx_mps.mps.workarounds.faults import System, Version, current_system
from onnx_mps.testing.device.call import OperatorCall

Condition = Callable[[OperatorCall], bool]


@dataclass(frozen=True)
class MpsRule:
    name: str
    operators: str  # separated by spaces; each stands for its overloads and its in-place form
    broken_by: Condition
    reason: str
    issue: int | None = None  # in PyTorch's tracker; rules without one were read from the macOS wheel
    fixed_in_torch: Version | None = None
    fixed_in_macos: Version | None = None


class MpsRuleError(RuntimeError):
    """A call that would fail, or give a wrong result, on a Mac."""

    def __init__(self, message: str, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


ANY = "*"
ARITHMETIC = "add sub rsub mul div floor_divide remainder fmod pow neg abs maximum minimum clamp clamp_min clamp_max"
COMPARISONS = "eq ne lt le gt ge"
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
REDUCTIONS = "sum nansum mean prod max min amax amin aminmax argmax argmin all any linalg_vector_norm"
VARIANCES = "var std var_mean std_mean"
ACTIVATIONS = "gelu elu silu mish softplus leaky_relu hardsigmoid hardswish"
POOLS = "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d adaptive_max_pool2d"
SMOOTH_RESIZES = "upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa"
PLAIN_RESIZES = (
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d"
)
EXACT_RESIZES = "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
PADS = (
    "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d"
)
BATCHED_PRODUCTS = "bmm baddbmm addbmm"
FFTS = "_fft_r2c _fft_c2r _fft_c2c"
MPSGRAPH_BEFORE_2_15 = (
    f"{PADS} {VARIANCES} _softmax _log_softmax where logical_and logical_or logical_xor flip softplus"
)
MPSGRAPH_BEFORE_2_16 = (
    f"{FFTS} native_batch_norm _native_batch_norm_legit floor ceil sign prod repeat _prelu_kernel avg_pool2d"
)
NO_EMPTY_TENSORS = "MPSGraph refuses empty tensors: build the empty result yourself"

HALVES = {torch.float16, torch.bfloat16}
WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}
STORAGE_ONLY = {
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and dtype.itemsize == 1 and dtype not in (torch.bool, torch.int8, torch.uint8)
}


def _any_of(dtypes: set[torch.dtype]) -> Condition:
    return lambda call: not dtypes.isdisjoint([tensor.dtype for tensor in call.tensors])


def _not_float(call: OperatorCall) -> bool:
    return not call.x.is_floating_point()


def _has_empty(call: OperatorCall) -> bool:
    return any(tensor.numel() == 0 and tensor is not call.out for tensor in call.tensors)


def _needs_narrow_kernel(call: OperatorCall) -> bool:
    if STORAGE_ONLY.isdisjoint([tensor.dtype for tensor in call.tensors]):
        return False
    copies_bytes = call.non_blocking is not None and call.src.dtype == call.x.dtype
    return not (copies_bytes and call.src.is_contiguous() and call.x.is_contiguous())


def _sizes_do_not_divide(call: OperatorCall) -> bool:
    return any(old and new and old % new and new % old for old, new in zip(call.x.shape[-2:], call.output_size))


def _reduces_leading_axis(call: OperatorCall) -> bool:
    rank = call.x.dim()
    axes = [call.dim] if isinstance(call.dim, int) else call.dim or range(rank)
    return rank > 4 and any(axis % rank < rank - 4 for axis in axes)


def _convolution_too_long(call: OperatorCall) -> bool:
    def setting(values: list[int], axis: int) -> int:
        return values[axis % len(values)]

    sizes = [call.x.shape[0], call.weight.shape[0]]
    for axis, (size, window) in enumerate(zip(call.x.shape[2:], call.weight.shape[2:])):
        reach = setting(call.dilation, axis) * (window - 1) + 1
        sizes.append((size + 2 * setting(call.padding, axis) - reach) // setting(call.stride, axis) + 1)
    return not call.transposed and max(sizes) > 65536


def _depthwise_tile_overflows(call: OperatorCall) -> bool:
    """Whether a depthwise convolution overflows its tile, by `ATen/native/mps/kernels/Convolution.h` of torch 2.16."""
    x, weight = call.x, call.weight
    if call.transposed or call.groups == 1 or weight.shape[1] != 1 or x.dim() > 4 or x.shape[0] == 1:
        return False
    window, steps = (1, *weight.shape[2:])[-2:], (call.stride * 2)[-2:] if x.dim() == 4 else (1, call.stride[-1])
    if max(call.dilation) > 1 or max(steps) > 2 or math.prod([*window, *steps]) > 1024:
        return False
    for *outputs, images in ((2, 2, 32), (4, 2, 31), (2, 4, 31), (16, 2, 16), (2, 16, 16)):
        pixels = math.prod((count - 1) * step + side for count, step, side in zip(outputs, steps, window))
        if pixels * images * x.element_size() >= 65536:
            return True
    return False


def _pads_before_long_tail(call: OperatorCall) -> bool:
    pads, shape = call.pad or call.padding or [], call.x.shape
    if len(shape) <= 4 or len(pads) > 6:  # a longer list takes a generic path
        return False
    padded_axes = [len(shape) - 1 - position // 2 for position, amount in enumerate(pads) if amount]
    return any(math.prod(shape[axis + 1 :]) >= 65536 for axis in padded_axes)


def _long_inner_axis(call: OperatorCall) -> bool:
    right = call.batch2 if call.mat2 is None else call.mat2
    return right.is_floating_point() and right.dim() == 3 and right.shape[1] >= 32767


def _index_out_of_range(call: OperatorCall) -> bool:
    index, size = torch.ops.virtual_mps.retag(call.index), call.x.shape[call.dim] if call.x.dim() else 1
    return bool(((index < 0) | (index >= size)).any())


def _samples_between_pixels(call: OperatorCall) -> bool:
    rank = len(call.output_size)
    scales = [call.scales] if rank == 1 else [call.scales_d, call.scales_h, call.scales_w][-rank:]
    for old, new, scale in zip(call.x.shape[2:], call.output_size, scales):
        positions = ((index + 0.5) / (scale or new / old) for index in range(new))
        if any(math.isclose(position, round(position)) for position in positions):
            return True
    return False


# fmt: off
DTYPE_LIMITS = [
    MpsRule("narrow-dtype", ANY, _needs_narrow_kernel,
            "float8 and 4-bit types have no kernels: keep them as uint8 and decode"),
    MpsRule("wide-unsigned", f"{ARITHMETIC} {BITWISE} {REDUCTIONS} gather", _any_of(WIDE_UNSIGNED),
            "there is no kernel for uint16, uint32 or uint64: compute in int64", 176296),
    MpsRule("wide-unsigned-comparison", COMPARISONS, _any_of(WIDE_UNSIGNED),
            "there is no kernel for uint16, uint32 or uint64: compare in int64", 176296, fixed_in_torch=(2, 15)),
    MpsRule("integer-layer", "convolution linear native_layer_norm", lambda c: _not_float(c) and not c.x.is_complex(),
            "integers are refused"),
    MpsRule("float-only", f"_softmax _log_softmax {ACTIVATIONS} {POOLS} max_unpool2d max_unpool3d {SMOOTH_RESIZES}",
            _not_float, "only floats are accepted"),
    MpsRule("complex-resize", f"{PLAIN_RESIZES} {EXACT_RESIZES}", lambda c: c.x.is_complex(),
            "complex numbers are refused"),
    MpsRule("bool-median", "median nanmedian", _any_of({torch.bool}), "bool is refused"),
    MpsRule("half-transposed-conv3d", "convolution", lambda c: c.x.dim() == 5 and c.x.dtype in HALVES and c.transposed,
            "3-D transposed convolution refuses float16 and bfloat16"),
    MpsRule("half-fft", "_fft_r2c", _any_of(HALVES), "STFT fails in float16 and bfloat16"),
    MpsRule("lu-half", "_linalg_det _linalg_slogdet linalg_lu linalg_lu_factor_ex",
            lambda c: c.x.dtype not in (torch.float32, torch.complex64), "LU factorisation refuses half precision"),
    MpsRule("lu-complex", "_linalg_det _linalg_slogdet linalg_lu linalg_lu_factor_ex", _any_of({torch.complex64}),
            "LU factorisation refuses complex numbers", fixed_in_torch=(2, 16)),
    MpsRule("int64-scatter", "scatter scatter_reduce",
            lambda c: c.x.dtype == torch.int64 and c.reduce in ("prod", "multiply", "amin", "amax"),
            "int64 has no product, and a minimum and maximum only on newer chips from macOS 15"),
    MpsRule("int64-index-reduce", "index_reduce", lambda c: c.x.dtype == torch.int64, "int64 is refused"),
]

SHAPE_LIMITS = [
    MpsRule("rank", ANY, lambda c: any([tensor.dim() > 16 for tensor in c.tensors]), "the rank is at most 16"),
    MpsRule("leading-axis", f"prod {VARIANCES}", _reduces_leading_axis,
            "reducing an axis outside the last four can abort the process: fold to rank 4", 187105,
            fixed_in_torch=(2, 16)),
    MpsRule("adaptive-pool", "_adaptive_avg_pool2d adaptive_avg_pool2d", _sizes_do_not_divide,
            "input and output sizes must divide one another", fixed_in_torch=(2, 16)),
    MpsRule("cubic-grid-3d", "grid_sampler_3d", lambda c: c.interpolation_mode == 2, "there is no 3-D cubic sampling"),
    MpsRule("fft-axes", FFTS, lambda c: len(c.dim) > 4, "at most four axes are transformed at once"),
    MpsRule("long-convolution", "convolution", _convolution_too_long,
            "an output dimension over 65536 is refused before macOS 15.1", 134416, fixed_in_macos=(15, 1)),
    MpsRule("64-bit-index", f"{REDUCTIONS} masked_fill", lambda c: c.x.numel() >= 2**31,
            "2**31 or more elements are refused"),
    MpsRule("empty-softmax", MPSGRAPH_BEFORE_2_15, _has_empty, NO_EMPTY_TENSORS, 188808, fixed_in_torch=(2, 15)),
    MpsRule("empty", MPSGRAPH_BEFORE_2_16, _has_empty, NO_EMPTY_TENSORS, 188808, fixed_in_torch=(2, 16)),
    MpsRule("empty-product", f"mm addmm {BATCHED_PRODUCTS}", lambda c: c.x.is_floating_point() and _has_empty(c),
            NO_EMPTY_TENSORS, 188808),
    MpsRule("empty-power", "pow", lambda c: isinstance(c.exponent, torch.Tensor) and _has_empty(c),
            NO_EMPTY_TENSORS, 188808, fixed_in_torch=(2, 15)),
]

SILENT_FAULTS = [
    MpsRule("rank-5-pad", PADS, _pads_before_long_tail,
            "above rank 4, results are wrong with 65536 or more elements after a padded axis: fold to rank 4", 194922,
            fixed_in_torch=(2, 15)),
    MpsRule("large-depthwise", "convolution", _depthwise_tile_overflows,
            "results are wrong for a depthwise kernel this large: add up smaller ones", 188359, fixed_in_torch=(2, 16)),
    MpsRule("long-bmm", BATCHED_PRODUCTS, _long_inner_axis,
            "results are wrong on M1 and M2 for an inner size of 32767 or more: split it", 195163),
    MpsRule("huge-strided-bmm", BATCHED_PRODUCTS,
            lambda c: any(tensor.numel() > 2**32 and not tensor.is_contiguous() for tensor in c.tensors),
            "results are wrong for strided input of over 2**32 elements", 197636),
    MpsRule("huge-pool", POOLS, lambda c: c.x.numel() >= 2**31, "results are wrong from 2**31 elements", 194460),
    MpsRule("linear-batch", "linear", lambda c: c.x.dim() > 2 and c.x.shape[0] > 65536,
            "results are wrong for a batch of over 65536 matrices: flatten to 2-D", 189495),
    MpsRule("mask-and-causal", "scaled_dot_product_attention", lambda c: c.is_causal and c.attn_mask is not None,
            "a mask together with is_causal is mishandled: merge them", 181856),
    MpsRule("bad-index", "index_copy index_reduce", _index_out_of_range,
            "a negative or too large index writes out of bounds", 189968),
    MpsRule("nearest-exact-tie", EXACT_RESIZES, _samples_between_pixels,
            "a sample halfway between two pixels takes the wrong one: compute indices and gather", 134430),
]
# fmt: on

RULES = [*DTYPE_LIMITS, *SHAPE_LIMITS, *SILENT_FAULTS]


def enforce(operator: str, call: OperatorCall) -> None:
    for rule in _rules_for(operator, current_system()):
        if rule.broken_by(call):
            operands = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in call.tensors)
            link = f" (https://github.com/pytorch/pytorch/issues/{rule.issue})" if rule.issue else ""
            raise MpsRuleError(f"virtual mps: {operator}({operands}): on a Mac, {rule.reason}{link}", rule.name)


@cache
def _rules_for(operator: str, system: System) -> list[MpsRule]:
    names = {ANY, operator, operator.removesuffix("_")}
    rules = [rule for rule in RULES if system.is_before(rule.fixed_in_torch, rule.fixed_in_macos)]
    return [rule for rule in rules if not names.isdisjoint(rule.operators.split())]
