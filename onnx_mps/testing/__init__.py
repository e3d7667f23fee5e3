"""Test code for the Apple GPU on a machine that has none. See docs/testing.md."""

from onnx_mps.testing.counts import Counts
from onnx_mps.testing.device.install import install_virtual_mps, presenting
from onnx_mps.testing.device.rules import MpsRuleError
from onnx_mps.testing.shaders.address_spaces import check_address_spaces, find_clang
from onnx_mps.testing.shaders.library import compile_shader
from onnx_mps.testing.shaders.lint import lint_shader
from onnx_mps.testing.shaders.signatures import Parameter, Signature, parse_kernels
from onnx_mps.testing.shaders.source import preprocess

__all__ = [
    "Counts",
    "MpsRuleError",
    "Parameter",
    "Signature",
    "check_address_spaces",
    "compile_shader",
    "find_clang",
    "install_virtual_mps",
    "lint_shader",
    "parse_kernels",
    "preprocess",
    "presenting",
]
