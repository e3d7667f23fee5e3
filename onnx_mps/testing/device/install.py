"""Registers the virtual device with torch."""

import contextlib
import platform
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torchgen

from onnx_mps.mps.devices import assume_clock
from onnx_mps.mps.workarounds.faults import System, assume_system, current_system, parse_version
from onnx_mps.testing.counts import COUNTS, Counts
from onnx_mps.testing.device import composites, kernel, stream
from onnx_mps.testing.shaders.library import ShaderKernel, compile_shader
from onnx_mps.testing.toolchain import build, cached

# Allocation and views, which device.cpp or torch itself provides.
NATIVE = {"empty.memory_format", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "permute",
          "view_as_real", "view_as_complex", "set_.source_Storage", "set_.source_Tensor",
          "set_.source_Storage_storage_offset"}  # fmt: skip
# A Mac reaches its own kernels for these through code that other builds leave out.
APPLE_ONLY_ROUTE = {"_convolution", "convolution_backward", "copy_", "native_group_norm", "embedding_renorm_",
                    "_scaled_dot_product_efficient_attention"}  # fmt: skip

ATTENTION_BACKWARD = "_scaled_dot_product_efficient_attention_backward"
DEFAULT_MACOS = "15.7"

_libraries: list[torch.library.Library] = []  # a library's kernels go when it is collected
TABLE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


def install_virtual_mps(macos: str | None = None) -> Counts:
    """Make `.to("mps")` and `torch.mps.compile_shader` work for the rest of this process.

    The device behaves as the installed torch does on `macos`, a version such as "14.6"; at first that is 15.7.
    Returns the device's running counts. Call it before the first backward pass, when autograd lists the devices.
    """
    _install()
    if macos is not None:
        _present(current_system()._replace(macos=parse_version(macos)))
    return COUNTS


def is_installed() -> bool:
    return bool(_libraries)


@contextlib.contextmanager
def presenting(*, torch: str | None = None, macos: str | None = None) -> Iterator[None]:
    """For a while, give the virtual device the faults of other versions, and apply the workarounds for those.

    Which operators have a kernel at all still follows the installed torch.
    """
    _install()
    before = current_system()
    _present(System(parse_version(torch) if torch else before.torch, parse_version(macos) if macos else before.macos))
    try:
        yield
    finally:
        _present(before)


@cache
def _install() -> None:
    if torch.backends.mps.is_built():
        raise RuntimeError("this torch has the real MPS backend, which the virtual device cannot replace")
    if platform.system() != "Linux":
        raise RuntimeError("the virtual mps device runs on Linux only")
    torch.ops.load_library(str(_build_device()))
    _register_kernels()
    _complete_python_api()
    assume_clock("mps", COUNTS.host_seconds)
    _present(current_system()._replace(macos=parse_version(DEFAULT_MACOS)))


def _present(system: System) -> None:
    assume_system(system)
    torch.ops.virtual_mps.set_macos(*system.macos)
    torch.backends.mps.is_macos_or_newer.cache_clear()


def _build_device() -> Path:
    root = Path(torch.__file__).parent
    flags = ["-O1", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    return build("device.so", Path(__file__).with_name("device.cpp").read_text(), flags, [str(torch.__version__)])


def _register_kernels() -> None:
    aten, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for overload in (overloads_with_mps_kernel() | APPLE_ONLY_ROUTE) - NATIVE - {ATTENTION_BACKWARD}:
        aten.impl(overload, partial(kernel.run, overload), "MPS")
    for key in ("AutogradMPS", "MPS"):
        aten.impl("linear", composites.linear, key)
        aten.impl("scaled_dot_product_attention", composites.attention, key)
        aten.impl("rms_norm", composites.rms_norm, key)
    aten.impl(ATTENTION_BACKWARD, composites.attention_backward, "MPS")
    if current_system().torch < (2, 16):
        original = torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode", "FuncTorchBatchedDecomposition"):
                decomposed = partial(composites.decomposed_attention, original)
                aten.impl("scaled_dot_product_attention", decomposed, key, allow_override=True)
    own = torch.library.Library("virtual_mps", "IMPL")
    own.impl("wait", stream.wait, "CompositeExplicitAutograd")
    rest.fallback(_refuse, "MPS")
    _libraries.extend((aten, own, rest))

    # On a Mac these are C++, so torch.compile must not trace into them after a graph break.
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    kernels = (composites.linear, composites.attention, composites.attention_backward, composites.rms_norm)
    for function in (kernel.run, stream.wait, composites.decomposed_attention, *kernels, ShaderKernel.__call__):
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _refuse(op: Any, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"virtual mps: {op} has no MPS kernel in torch {torch.__version__}")


def _complete_python_api() -> None:
    """Add what only Apple builds of torch define."""
    additions = [
        (torch._C, "_has_mps", True),
        (torch.mps, "compile_shader", compile_shader),
        (torch._C, "_mps_get_name", lambda: "virtual mps"),
        (torch._C, "_mps_get_core_count", lambda: 8),
        (torch._C, "_mps_has_mpp", lambda: False),
        # Lightning offers the device only on such a processor.
        (platform, "processor", lambda: "arm"),
        (torch.UntypedStorage, "mps", lambda self: torch.ByteTensor().set_(self).to("mps").untyped_storage()),
    ]
    for owner, name, value in additions:
        setattr(owner, name, value)
    torch.backends.mps.is_available.cache_clear()


def overloads_with_mps_kernel() -> set[str]:
    """The names of the overloads that have an MPS kernel by torch's own table, such as "add.Tensor".

    Parsing takes a second or more, so the list is kept on disk.
    """
    listing = cached("operators.txt", [TABLE, Path(__file__)], lambda path: path.write_text("\n".join(_parse())))
    return set(listing.read_text().split())


def _parse() -> list[str]:
    import yaml

    entries = {entry["func"].split("(")[0]: entry for entry in yaml.load(TABLE.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry: dict[str, Any]) -> bool:
        keys = {key.strip() for group in entry.get("dispatch") or {} for key in group.split(",")}
        if "CompositeImplicitAutograd" in keys:
            return False  # let it decompose: its MPS backward has no CPU twin
        delegate = entry.get("structured_delegate")
        return "MPS" in keys or (delegate is not None and has_kernel(entries[delegate]))

    return [name for name, entry in entries.items() if has_kernel(entry)]
