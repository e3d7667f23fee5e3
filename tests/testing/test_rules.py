"""Every rule of the virtual device fires, and leaves the nearest valid call alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.testing import presenting
from onnx_mps.testing.device.rules import ANY, RULES, MpsRuleError


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="mps")


def huge(*shape):
    return ones(1).expand(shape)


def index(*values):
    return torch.tensor(values, device="mps")


def attend(**options):
    return F.scaled_dot_product_attention(*[ones(1, 1, 2, 4)] * 3, **options)


def sample_3d(mode):
    return torch.grid_sampler_3d(ones(1, 1, 2, 2, 2), ones(1, 1, 1, 1, 3), mode, 0, False)


def convolve_3d(function, dtype):
    return function(ones(1, 1, 2, 2, 2, dtype=dtype), ones(1, 1, 1, 1, 1, dtype=dtype))


def scatter(reduce):
    return index(1, 2).scatter_reduce(0, index(0), index(3), reduce)


def as_float8():
    return torch.zeros(2, dtype=torch.float8_e4m3fn).to("mps")


# rule: (a call that breaks it, a similar call that does not)
CASES = {
    "narrow-dtype": (lambda: as_float8().float(), lambda: as_float8().view(torch.uint8) + 1),
    "wide-unsigned": (
        lambda: ones(2, dtype=torch.uint32) * 2,
        lambda: torch.cat([ones(2, dtype=torch.uint32)] * 2).sort()[0].index_select(0, index(1)).long() * 2,
    ),
    "wide-unsigned-comparison": (lambda: ones(2, dtype=torch.uint32) == 0, lambda: ones(2, dtype=torch.int32) == 0),
    "integer-layer": (lambda: F.linear(index(1, 2), index(1, 2)[None]), lambda: index(1, 2)[None] @ index(1, 2)),
    "float-only": (lambda: F.max_pool2d(ones(1, 2, 2, dtype=torch.uint8), 2), lambda: F.max_pool2d(ones(1, 2, 2), 2)),
    "complex-resize": (
        lambda: F.interpolate(ones(1, 1, 2, dtype=torch.complex64), 4),
        lambda: F.interpolate(ones(1, 1, 2, dtype=torch.uint8), 4),
    ),
    "bool-median": (lambda: ones(3, dtype=torch.bool).median(), lambda: index(1, 2).median()),
    "half-transposed-conv3d": (
        lambda: convolve_3d(F.conv_transpose3d, torch.float16),
        lambda: convolve_3d(F.conv3d, torch.float16),
    ),
    "half-fft": (
        lambda: torch.stft(ones(16).half(), 8, window=ones(8).half(), center=False, return_complex=True),
        lambda: torch.stft(ones(16), 8, window=ones(8), return_complex=True),
    ),
    "lu-half": (lambda: torch.linalg.lu_factor_ex(ones(2, 2).half()), lambda: ones(2, 2).det()),
    "lu-complex": (lambda: ones(2, 2, dtype=torch.complex64).det(), lambda: ones(2, 2).det()),
    "int64-scatter": (lambda: scatter("prod"), lambda: scatter("sum")),
    "int64-index-reduce": (
        lambda: index(1, 2).index_reduce(0, index(0), index(3), "amax"),
        lambda: ones(2).index_reduce(0, index(0), ones(1), "amax"),
    ),
    "rank": (lambda: ones(1).view([1] * 17) + 1, lambda: ones(*[1] * 16) + 1),
    "leading-axis": (lambda: ones(2, 2, 2, 2, 2).var(0), lambda: ones(2, 2, 2, 2, 2).prod(-4)),
    "adaptive-pool": (lambda: F.adaptive_avg_pool1d(ones(1, 7), 3), lambda: F.adaptive_avg_pool1d(ones(1, 6), 3)),
    "cubic-grid-3d": (lambda: sample_3d(2), lambda: sample_3d(0)),
    "fft-axes": (
        lambda: torch.fft.fftn(ones(2, 2, 2, 2, 2, dtype=torch.complex64)),
        lambda: torch.fft.fftn(ones(2, 2, 2, 2, dtype=torch.complex64)),
    ),
    "long-convolution": (
        lambda: F.conv1d(ones(1, 1, 65537), ones(1, 1, 1)),
        lambda: F.conv1d(ones(1, 1, 65537), ones(1, 1, 2)),
    ),
    "64-bit-index": (lambda: huge(2**31).sum(), lambda: huge(2**10).sum()),
    "empty-softmax": (lambda: ones(0, 3).softmax(1), lambda: ones(1, 3).softmax(1)),
    "empty": (lambda: ones(0, 3).floor(), lambda: torch.floor(ones(3), out=ones(0)) + ones(0, 3).sum()),
    "empty-product": (lambda: ones(0, 3) @ ones(3, 2), lambda: F.linear(ones(0, 3), ones(2, 3), ones(2))),
    "empty-power": (lambda: ones(0) ** ones(0), lambda: ones(0) ** 3),
    "rank-5-pad": (
        lambda: F.pad(ones(1, 1, 2, 256, 256), (0, 0, 0, 0, 1, 0)),
        lambda: F.pad(ones(1, 1, 2, 256, 255), (0, 0, 0, 0, 1, 0)),
    ),
    "long-bmm": (lambda: ones(2, 2, 32767) @ ones(2, 32767, 2), lambda: ones(2, 2, 32766) @ ones(2, 32766, 2)),
    "huge-strided-bmm": (lambda: huge(2**20, 2**7, 2**7) @ huge(2**20, 2**7, 2), lambda: huge(2, 4, 4) @ huge(2, 4, 2)),
    "huge-pool": (lambda: F.avg_pool2d(huge(1, 2**16, 2**15), 2), lambda: F.avg_pool2d(huge(1, 4, 4), 2)),
    "linear-batch": (lambda: F.linear(ones(65537, 1, 2), ones(2, 2)), lambda: F.linear(ones(65537, 2), ones(2, 2))),
    "mask-and-causal": (lambda: attend(attn_mask=ones(2, 2), is_causal=True), lambda: attend(is_causal=True)),
    "bad-index": (
        lambda: ones(3).index_copy_(0, index(-1), ones(1)),
        lambda: ones(3).index_copy_(0, index(2), ones(1)),
    ),
    "large-depthwise": (
        lambda: F.conv2d(ones(32, 2, 22, 22), ones(2, 1, 22, 22), groups=2),
        lambda: F.conv2d(ones(32, 2, 22, 22), ones(2, 1, 21, 21), groups=2),
    ),
    "nearest-exact-tie": (
        lambda: F.interpolate(ones(1, 1, 4, 4), (2, 2), mode="nearest-exact"),
        lambda: F.interpolate(ones(1, 1, 4, 4), scale_factor=2, mode="nearest-exact"),
    ),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", [rule.name for rule in RULES])
def test_rule_fires_only_when_broken(name):
    broken, valid = CASES[name]
    with presenting(torch="2.14", macos="14.0"):
        with pytest.raises(MpsRuleError) as caught:
            broken()
        assert caught.value.rule == name
        assert valid().is_mps


@pytest.mark.parametrize("rule", [r for r in RULES if r.fixed_in_torch or r.fixed_in_macos], ids=lambda r: r.name)
def test_rule_ends_at_the_version_that_fixes_it(rule):
    part, (major, minor) = ("torch", rule.fixed_in_torch) if rule.fixed_in_torch else ("macos", rule.fixed_in_macos)
    broken, _ = CASES[rule.name]
    with presenting(**{part: f"{major}.{minor - 1}"}), pytest.raises(MpsRuleError):
        broken()
    with presenting(**{part: f"{major}.{minor}"}):
        assert broken().is_mps


def test_rules_name_real_operators():
    names = {name for rule in RULES for name in rule.operators.split()} - {ANY}
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


def test_message_names_the_call_and_the_upstream_issue():
    with pytest.raises(MpsRuleError, match=r"bmm\(float32\[2, 2, 32767\].*pytorch/issues/195163"):
        CASES["long-bmm"][0]()


def test_a_copy_without_blocking_needs_its_source_until_the_next_wait():
    source = torch.ones(2)
    assert source.to("mps", non_blocking=True).to("cpu", non_blocking=True).tolist() == [1, 1]
    torch.mps.synchronize()
    uploaded = torch.ones(2).to("mps", non_blocking=True)
    with pytest.raises(MpsRuleError, match="non_blocking"):
        uploaded.cpu()


BAD_INDEXING = {
    "subscript": lambda x, i: x[:, i],
    "assignment": lambda x, i: x.T.index_put((i,), x[0, 0]),
    "embedding": lambda x, i: F.embedding(i, x.T),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], x),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :2]),
}
WAITS = [Tensor.cpu, Tensor.nonzero, lambda x: x.sum().item(), lambda _: torch.mps.synchronize()]


@pytest.mark.parametrize("operator", BAD_INDEXING)
def test_a_bad_index_raises_once_at_the_next_wait(operator):
    for wait in WAITS:
        result = BAD_INDEXING[operator](ones(2, 3), index(0, 7)) + 1
        with pytest.raises(torch.AcceleratorError, match=r"index 7 is out of bounds .* size 3"):
            wait(result)
        wait(result)


def test_float64_is_refused():
    with pytest.raises(TypeError, match="float64"):
        ones(2).double()


def test_mixed_devices_are_refused():
    with pytest.raises(RuntimeError, match="both mps and cpu"):
        ones(2) + torch.ones(2)


def test_operator_without_mps_kernel_is_refused():
    with pytest.raises(NotImplementedError, match="no MPS kernel"):
        ones(2).mode()
