"""Checks a shader's address spaces, which plain C++ lacks, with clang's OpenCL C++ mode."""

import re
import shutil
import subprocess
from pathlib import Path

from onnx_mps.testing.shaders.signatures import ATTRIBUTE
from onnx_mps.testing.shaders.source import INCLUDE, SHADER_NAME, code_only, preprocess
from onnx_mps.testing.shaders.translate import apply_edits, half_literals, swizzles, threadgroup_variables

# The generic address space stays, since without it clang cannot pass or return a struct. So a pointer that names
# no address space gets by here, and lint_shader reports it.
ABSENT_FEATURES = [
    "cl_khr_fp64",
    "__opencl_c_fp64",
    "__opencl_c_program_scope_global_variables",
    "__opencl_c_pipes",
    "__opencl_c_device_enqueue",
]
FLAGS = [
    *["-fsyntax-only", "-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-target", "spir64", f"-I{INCLUDE}"],
    *["-Xclang", "-cl-ext=" + ",".join(f"-{feature}" for feature in ABSENT_FEATURES), "-w", "-ferror-limit=0"],
]
OPENCL_WORDS = "local global generic pipe read_only write_only read_write atomic_int atomic_uint atomic_float"
FUNCTIONS = """
    abs acos acosh asin asinh atan atan2 atanh ceil clamp clz copysign cos cosh cospi ctz divide exp exp10 exp2
    extract_bits fabs fdim floor fma fmax fmin fmod fract frexp isfinite isinf isnan isunordered ldexp log log10 log2
    max min mix mulhi nextafter popcount pow powr rint round rsqrt saturate select sign signbit sin sincos sinh sinpi
    sqrt step tan tanh trunc threadgroup_barrier simdgroup_barrier
"""


def find_clang() -> str | None:
    """The path of a clang++, whose name on Debian may end in its version."""
    return next(filter(None, map(shutil.which, ["clang++", *(f"clang++-{n}" for n in range(30, 15, -1))])), None)


def check_address_spaces(source: str) -> list[str]:
    """One message for each mix of address spaces, and each use of double, in Metal source. Needs clang 16 or newer.

    clang also refuses a temporary bound to a `thread const&`, and a struct copied whole from constant
    memory. Metal allows both: pass by value, and copy by field.
    """
    clang = find_clang()
    if clang is None:
        raise RuntimeError("checking address spaces needs clang++ (version 16 or newer)")
    done = subprocess.run([clang, *FLAGS, "-"], input=_as_opencl(source), capture_output=True, encoding="utf-8")
    if done.returncode and not re.search(r":\d+:\d+: error: ", done.stderr):
        raise RuntimeError(f"{clang} could not check the shader:\n{done.stderr}")
    # torch's own headers use more of Metal than is declared here, and Apple's compiler accepts them.
    errors = re.findall(rf"^({SHADER_NAME}:\d+|<stdin>:\d+):\d+: error: (.*)", done.stderr, re.MULTILINE)
    return list(dict.fromkeys(f"{place}: {message}" for place, message in errors))


def _as_opencl(source: str) -> str:
    text = preprocess(source).replace("#include <metal_stdlib>\n", "")
    code = code_only(text)
    simd = set(re.findall(r"\bsimd_(?!is_first|vote|ballot)\w+(?=\s*\()", code))
    atomics = set(re.findall(r"\batomic_\w+_explicit\b", code))
    declarations = [f"FUNCTION({name})" for name in [*FUNCTIONS.split(), *simd]]
    declarations += [f"ATOMIC_FUNCTION({name})" for name in atomics]
    # OpenCL's kernels cannot be templates and its plain functions cannot own shared memory, so they borrow it.
    edits = [*threadgroup_variables(code, "threadgroup "), *swizzles(code), *half_literals(code)]
    edits += [(*attribute.span(), "") for attribute in ATTRIBUTE.finditer(code)]
    renames = "".join(f"#define {word} {word}_\n" for word in OPENCL_WORDS.split())
    header = renames + Path(__file__).with_suffix(".h").read_text()
    return f"{header}namespace metal {{ {' '.join(declarations)} }}\n{apply_edits(text, edits)}"
