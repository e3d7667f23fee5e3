"""The table of the MPS backend's faults: which versions of torch and macOS have each, and which file works around it.

A Mac runs torch 2.14 or newer, so faults that were fixed before then are not listed. Each entry's `present` is decided
once, for this process's versions, and a workaround reads it as a plain attribute.
"""

from __future__ import annotations

import platform
from dataclasses import dataclass
from typing import NamedTuple

import torch

Version = tuple[int, int]


def parse_version(text: str) -> Version:
    """The first two numbers of a version such as "2.16.0+cpu" or "15"."""
    major, minor, *_ = *text.split("."), "0"
    return int(major), int(minor)


class System(NamedTuple):
    """The versions that decide how the MPS backend behaves."""

    torch: Version
    macos: Version

    def is_before(self, torch: Version | None, macos: Version | None) -> bool:
        """Whether it has neither of these fixes. None stands for no known fix."""
        return (torch is None or self.torch < torch) and (macos is None or self.macos < macos)


@dataclass
class Fault:
    """Something that the backend refuses or gets wrong, until one of the two versions that fix it."""

    summary: str
    workaround: str  # a file of this folder
    issues: tuple[int, ...] = ()  # in github.com/pytorch/pytorch; faults without one were read from the macOS wheel
    fixed_in_torch: Version | None = None
    fixed_in_macos: Version | None = None
    present: bool = True


# fmt: off
HALF_CAUSAL_ATTENTION = Fault(
    "attention with is_causal is wrong in half precision", "attention.py", (195910,), fixed_in_torch=(2, 16))
LONG_ATTENTION = Fault(
    "fused attention is wrong over long sequences", "attention.py", (174861,), fixed_in_torch=(2, 16))
MASK_CONVERSION = Fault(
    "attention converts a boolean mask anew in every call", "attention.py")
LONG_CONVOLUTION = Fault(
    "a convolution refuses an output axis over 65536", "conv.py", (134416,), fixed_in_macos=(15, 1))
PERMUTED_CONVOLUTION = Fault(
    "a convolution of permuted operands is wrong", "conv.py", (180984,))
HALF_TRANSPOSED_CONVOLUTION = Fault(
    "the 3-D transposed convolution refuses half precision", "conv.py")
LARGE_DEPTHWISE_KERNEL = Fault(
    "a depthwise convolution with a large kernel is wrong", "conv.py", (188335, 188359), fixed_in_torch=(2, 16))
EMPTY_TENSOR = Fault(
    "activations, pads and other MPSGraph operators refuse empty tensors", "empty.py", (188808,),
    fixed_in_torch=(2, 16))
EMPTY_PRODUCT = Fault(
    "matrix products and convolutions refuse empty tensors", "matmul.py", (188808,))
LONG_PRODUCT = Fault(
    "a matrix product that sums 32767 terms or more is wrong on M1 and M2", "matmul.py", (195163,))
NO_GROUPED_PRODUCT = Fault(
    "there is no grouped matrix product", "matmul.py", fixed_in_torch=(2, 15))
BATCHED_LINEAR = Fault(
    "a linear layer is wrong on some Macs above rank 2", "matmul.py", (180776, 189495, 192934))
BATCH_NORM = Fault(
    "batch norm computes in half precision, and has wrong gradients for permuted inputs", "normalization.py",
    (175189,), fixed_in_torch=(2, 16))
HIGH_RANK_PAD = Fault(
    "padding is wrong above rank 4, and slow for over three axes", "pad.py", (194922, 195147), fixed_in_torch=(2, 15))
POOLING = Fault(
    "pools are wrong for permuted inputs, and averages drift along long rows", "pool.py", (174345, 175190, 179608),
    fixed_in_torch=(2, 16))
LEADING_AXIS_REDUCTION = Fault(
    "reducing an axis outside the last four can abort the process", "reductions.py", (136134, 187105),
    fixed_in_torch=(2, 16))
INTEGER_POWER = Fault(
    "integer powers and roots are not known to be exact above 2**24", "integers.py")
INT64_SCATTER = Fault(
    "scatter has no int64 product, and an int64 minimum and maximum only on newer Macs", "scatter.py")
WIDE_UNSIGNED = Fault(
    "uint16, uint32 and uint64 have no arithmetic", "unsigned.py", (176296,))
THREADS = Fault(
    "two threads that use the device at once abort the process", "threads.py", (197805,))
LATE_INDEX_ERROR = Fault(
    "an index out of range raises only at the next wait", "late_errors.py")
SHADER_ENCODING = Fault(
    "shader source is read as ASCII", "shader_text.py")
# fmt: on

FAULTS = {name: value for name, value in list(globals().items()) if isinstance(value, Fault)}

_system: System


def current_system() -> System:
    return _system


def assume_system(system: System) -> None:
    """Decide which workarounds apply. The virtual device calls this with the versions that it presents."""
    global _system
    _system = system
    for fault in FAULTS.values():
        fault.present = system.is_before(fault.fixed_in_torch, fault.fixed_in_macos)


# Off a Mac there is no macOS version, and no mps tensor for a workaround to act on.
assume_system(System(parse_version(torch.__version__), parse_version(platform.mac_ver()[0] or "0")))
