"""Writes a model so that whatever was at its path stays whole until the new one is.

A data file is never reused, since other models may refer to it. So the one rename of the model replaces both.
"""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import TensorProto

from onnx_mps.errors import SaveError
from onnx_mps.export.writing.draft import Draft, embed

LARGEST_SINGLE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the tensors' headers
_SMALLEST_EXTERNAL = 1024  # bytes; shape inference must be able to read the small tensors
_ALIGNMENT = 4096  # so that runtimes can map the tensors into memory


def check_target(path: Path, overwrite: bool) -> None:
    if os.path.exists(path) and not path.is_file():
        raise SaveError(f"{str(path)!r} is not a regular file. Pass the path of the .onnx file to write.")
    if os.path.lexists(path) and not overwrite:
        raise SaveError(f"{str(path)!r} already exists. Pass overwrite=True to replace it.")


def write_model(draft: Draft, path: Path, overwrite: bool = False, check: Callable[[Path], None] | None = None) -> None:
    """Write the model aside, let `check` refuse it there, and move it to `path`.

    A link at `path` is replaced, not followed: it may lead into a cache.
    """
    staged = path.parent / f".onnx_mps-{secrets.token_hex(8)}.tmp"
    created: list[Path] = []
    try:
        if draft.size > LARGEST_SINGLE_FILE:
            with _new_file(_free_data_path(path), path, created) as data:
                draft = Draft(draft.fill(partial(store_beside, data)), {})
        with _new_file(staged, path, created) as file:
            draft.write_to(file)
        if check:
            check(staged)
        check_target(path, overwrite)
        os.replace(staged, path)
    except BaseException as error:
        # An interrupt may come just after the rename, when the data file is already in use.
        for unfinished in created if staged not in created or staged.exists() else ():
            unfinished.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise SaveError(f"Cannot write {str(path)!r}: {error.strerror or error}. Nothing was changed.") from error
        raise


def _free_data_path(model: Path) -> Path:
    names = (f"{model.name}.{number}.data" if number else f"{model.name}.data" for number in itertools.count())
    return next(model.parent / name for name in names if not os.path.lexists(model.parent / name))


@contextmanager
def _new_file(path: Path, replaced: Path, created: list[Path]) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        created.append(path)
        if replaced.exists():  # a private model stays private
            shutil.copymode(replaced, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def store_beside(data: BinaryIO, tensor: TensorProto, payload: np.ndarray) -> None:
    """Append a tensor's bytes to the open data file of its model. A small tensor holds them itself."""
    if payload.nbytes < _SMALLEST_EXTERNAL:
        embed(tensor, payload)
        return
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", Path(data.name).name), ("offset", data.tell()), ("length", payload.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    data.write(payload.data)
