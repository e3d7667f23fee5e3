"""A Metal shader as a torch operator that is checked before it is trusted."""

from __future__ import annotations

import platform
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import torch
from torch import Tensor

from onnx_mps.mps.kernels.library import METAL_TYPES, DryLibrary, Library, read_source, specialise
from onnx_mps.mps.kernels.watching import is_transformed, is_watched

Arguments = tuple[Any, ...]
Built = TypeVar("Built")
Probe = Callable[[torch.dtype, torch.Generator], Iterable[Arguments]]

# Relative, and absolute for values under 1: a few roundings of each type.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Metal numbers threads in 32 bits.
TOO_MANY_ELEMENTS = 2**31
# Starts the name of the thread on which a shader is compiled and probed.
PROBE_THREAD = "onnx-mps probe"


class ShaderFallbackWarning(RuntimeWarning):
    """A shader did not compile or failed its probe, and plain torch operators took its place."""


class MetalKernel:
    """A function of tensors that runs a Metal shader on mps, and its plain-torch twin on other devices.

    name: the operator becomes `torch.ops.onnx_mps.<name>`.
    source: Metal source, or the `Path` of a file. It is compiled at the first use of each dtype, with `T` standing
        for that of the first floating-point argument. A dtype outside `dtypes` runs the twin.
    launcher: `launcher(library, *arguments)` allocates the results, launches functions of the `Library` and returns
        the results. Tensors reach it contiguous. Metal ignores dtypes, so it must convert those that may differ.
    twin: `twin(*arguments)` gives the same results in torch operators, and the gradients. Its annotations are the
        operator's schema (see `torch.library.custom_op`). The first argument is a tensor; all are passed by position.
    probe: `probe(dtype, generator)` gives tuples of small arguments on the CPU that reach every path of the shader.
        Include NaN and infinity, which a compiler set to fast math gets wrong.
        If the shader does not compile or disagrees with the twin on them, the twin takes over, with one warning.
    strided: tensors reach the launcher as they are, and it hands their strides to the shader.
    """

    def __init__(
        self,
        name: str,
        *,
        source: str | Path,
        launcher: Callable[..., Any],
        twin: Callable[..., Any],
        probe: Probe,
        dtypes: Sequence[torch.dtype] = tuple(METAL_TYPES),
        strided: bool = False,
    ) -> None:
        if unknown := set(dtypes) - set(METAL_TYPES):
            raise ValueError(f"kernel {name!r}: a shader takes float32, float16 or bfloat16, not {unknown.pop()}")
        self.name, self.launcher, self.twin, self.probe, self.dtypes = name, launcher, twin, probe, tuple(dtypes)
        self.strided = strided
        self._source = read_source(source) if isinstance(source, Path) else source
        self._libraries: dict[torch.dtype | None, Library | None] = {}
        self._lock = threading.Lock()

        schema = torch.library.infer_schema(twin, mutates_args=())
        definition = torch.library.custom_op(
            f"onnx_mps::{name}",
            lambda *arguments: self.run(arguments),
            mutates_args=(),
            schema=schema,
        )
        definition.register_fake(lambda *arguments: self.launch(DryLibrary(), *arguments))
        definition.register_autograd(partial(_twin_gradients, twin), setup_context=_save_arguments)
        self._operator = getattr(torch.ops.onnx_mps, name).default
        # By the number of arguments, since a caller may leave out those that have defaults.
        takes_tensor = [
            hint in (Tensor, Tensor | None) for key, hint in get_type_hints(twin).items() if key != "return"
        ]
        self._tensor_positions = [
            [position for position in range(count) if takes_tensor[position]] for count in range(len(takes_tensor) + 1)
        ]

    def __repr__(self) -> str:
        return f"MetalKernel({self.name!r})"

    def __call__(self, *arguments: Any) -> Any:
        if not arguments[0].is_mps:
            return self.twin(*arguments)
        # The dispatcher costs more than a launch, so only calls that something records go through it.
        if is_watched(arguments):
            return self.twin(*arguments) if is_transformed() else self._operator(*arguments)
        if torch.is_grad_enabled() and wants_gradient(*[each for each in arguments if isinstance(each, Tensor)]):
            return self._operator(*arguments)
        return self.run(arguments)

    def source_for(self, dtype: torch.dtype) -> str:
        """The shader's source for one dtype, as the compiler gets it."""
        return specialise(self._source, dtype)

    def cases(self, dtype: torch.dtype, seed: int = 0) -> list[Arguments]:
        """The sets of arguments on which the shader is probed."""
        return list(self.probe(dtype, torch.Generator().manual_seed(seed)))

    def launch(self, library: Library, *arguments: Any) -> Any:
        """Run the launcher against any library compiled from `source_for`, unchecked and without gradients."""
        if self.strided:
            return self.launcher(library, *arguments)
        return self.launcher(library, *[a.contiguous() if isinstance(a, Tensor) else a for a in arguments])

    def check(self, run: Callable[..., Any], cases: Iterable[Arguments], device: torch.device | str = "mps") -> None:
        """Raise AssertionError unless `run` on `device` agrees with the twin on the CPU."""
        with torch.no_grad():
            for case in cases:
                ours = run(*moved(case, device))
                theirs = self.twin(*case)
                for got, expected in zip(as_tuple(ours), as_tuple(theirs), strict=True):
                    limit = TOLERANCES.get(expected.dtype, 0.0)
                    torch.testing.assert_close(got.cpu(), expected, rtol=limit, atol=limit, equal_nan=True)

    def compile(self, dtype: torch.dtype, device: torch.device | str = "mps") -> Library:
        """The shader compiled for mps and probed. Raises whatever went wrong."""
        library = Library(torch.mps.compile_shader(self.source_for(dtype)))
        self.check(partial(self.launch, library), self.cases(dtype), device)
        return library

    def run(self, arguments: Arguments) -> Any:
        """Compute without the dispatcher or autograd, so a launcher may write to its arguments and return them.

        Every launch runs this, so it looks at each argument once and calls no helper.
        """
        ready, dtype, fits = list(arguments), None, arguments[0].is_mps
        for position in self._tensor_positions[len(arguments)]:
            tensor = arguments[position]
            if tensor is None:
                continue
            if dtype is None and tensor.dtype.is_floating_point:
                dtype = tensor.dtype
            if tensor.numel() >= TOO_MANY_ELEMENTS:
                fits = False
            if not (self.strided or tensor.is_contiguous()):
                ready[position] = tensor.contiguous()
        if fits and (library := self._libraries.get(dtype) or self.library(dtype or torch.float32, arguments[0])):
            return self.launcher(library, *ready)
        # Like a shader's results, which the compiler was promised: fresh and contiguous.
        results = self.twin(*arguments)
        copies = tuple(result.clone(memory_format=torch.contiguous_format) for result in as_tuple(results))
        return copies[0] if isinstance(results, Tensor) else copies

    def library(self, dtype: torch.dtype, first: Tensor) -> Library | None:
        """The checked shader, probed on the device of `first`. None if the twin must do the work."""
        if dtype not in self._libraries:
            with self._lock:
                if dtype not in self._libraries:
                    build = partial(self.compile, dtype, first.device)
                    self._libraries[dtype] = checked_or_warn(build, self.name, dtype) if dtype in self.dtypes else None
        return self._libraries[dtype]


def checked_or_warn(build: Callable[[], Built], name: str, dtype: torch.dtype) -> Built | None:
    """Call `build`, which compiles and probes a shader, and give its result. If it raises, warn and give None."""
    # The probe waits for the device. An error left by earlier work, such as a bad index, must not pass for its own.
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    try:
        return _on_new_thread(build)
    except Exception as error:
        warnings.warn(
            f"The Metal kernel {name!r} cannot be used for {dtype}; plain torch operators take its place, "
            "with the same results at a lower speed. Please report this message to the kernel's authors, with "
            f"the file that `onnx-mps selftest --json` writes (torch {torch.__version__}, {platform.platform()})."
            f"\n{type(error).__name__}: {error}",
            ShaderFallbackWarning,
            stacklevel=2,
        )
        return None


def _on_new_thread(function: Callable[[], Built]) -> Built:
    """Call the function where it is free of the caller's autocast, default device, tracers and transforms.

    A thread pool would not do: it refuses work once the main thread has ended, while a server's threads go on.
    """
    outcome: Future[Built] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=call, name=PROBE_THREAD).start()
    except RuntimeError:  # from Python 3.12, an exit handler can start no thread
        return function()
    return outcome.result()


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]


def _twin_gradients(twin: Callable[..., Any], ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of a kernel, taken by running its twin again in the backward pass."""
    arguments = [setting if saved is None else saved for saved, setting in zip(ctx.saved_tensors, ctx.settings)]
    # The dispatcher leaves out trailing arguments that equal their defaults.
    positions = range(len(ctx.needs_input_grad))
    wanted = [i for i in positions if isinstance(arguments[i], Tensor) and ctx.needs_input_grad[i]]
    differentiate_again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views tell apart the two uses of a tensor that was passed twice.
        for i in wanted:
            arguments[i] = arguments[i].view_as(arguments[i])
        results = as_tuple(twin(*arguments))
    paths = [(y, dy) for y, dy in zip(results, upstream) if y.requires_grad and dy is not None]
    if not paths:
        return (None,) * len(positions)
    found = torch.autograd.grad(
        [y for y, _ in paths],
        [arguments[i] for i in wanted],
        [dy for _, dy in paths],
        create_graph=differentiate_again,
        allow_unused=True,
    )
    gradients = dict(zip(wanted, found))
    return tuple(gradients.get(i) for i in positions)


def moved(arguments: Arguments, device: torch.device | str) -> Arguments:
    return tuple(a.to(device) if isinstance(a, Tensor) else a for a in arguments)


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
