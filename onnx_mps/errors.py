"""Every error that onnx_mps raises on purpose."""

from __future__ import annotations

from collections.abc import Sequence


class OnnxMpsError(Exception):
    """Base class of all errors of this package."""


class ModelFileError(OnnxMpsError):
    """The source is not a readable, well-formed ONNX model."""


class UnsupportedError(OnnxMpsError):
    """The model asks for things that cannot be computed exactly; `problems` lists them all."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "This model cannot be translated:" + "".join(f"\n  - {problem}" for problem in self.problems)


class InputError(OnnxMpsError):
    """The arguments of a call do not fit the model."""


class ExecutionError(OnnxMpsError):
    """A node failed while the model ran."""


class SizeError(InputError, ExecutionError):
    """A node failed, and an input has another size than the file was exported for."""


class SaveError(OnnxMpsError):
    """The module cannot be written as an ONNX file."""
