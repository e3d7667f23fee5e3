"""Arrays on the command line: .npz and .npy files in, an .npz file out."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnx_mps.errors import InputError, SaveError


def read_inputs(arguments: Sequence[str]) -> dict[str, Any] | list[np.ndarray] | None:
    """The arrays that the `--inputs` options name.

    Each argument is FILE.npz, NAME=FILE.npy, NAME=NUMBER, or FILE.npy for the next input in the graph's order.
    """
    named: dict[str, Any] = {}
    listed: list[np.ndarray] = []
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        if name and not Path(path).exists() and (number := _number(path)) is not None:
            named[name] = number
            continue
        try:
            contents = np.load(Path(os.path.expanduser(path)), allow_pickle=False)
            if isinstance(contents, np.ndarray):
                contents = {name or "arr_0": contents}
            elif name:
                raise InputError(f"{path!r} names its arrays itself. Pass it without {name}=, or pass a .npy file.")
            for key, array in contents.items():
                # np.savez calls arrays that have no name arr_0, arr_1, ...
                if re.fullmatch(r"arr_\d+", key):
                    listed.append(array)
                else:
                    named[key] = array
        except OSError as error:
            raise InputError(f"Cannot read the inputs {path!r}: {error.strerror}.") from error
        except (EOFError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path!r} is not a whole .npy or .npz file of plain arrays. Write it with numpy.savez."
            ) from error
    if named and listed:
        raise InputError("Give every input a name (NAME=FILE.npy), or none of them.")
    return named or listed or None


def _number(text: str) -> float | None:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return {"true": True, "false": False}.get(text.lower())


def read_dims(arguments: Sequence[str]) -> dict[str, int]:
    pairs = [argument.rpartition("=") for argument in arguments]
    for argument, (name, _, size) in zip(arguments, pairs):
        if not (name and size.isdecimal()):
            raise InputError(f"--dim takes NAME=SIZE, such as batch=2, not {argument!r}.")
    return {name: int(size) for name, _, size in pairs}


def write_outputs(path: Path, arrays: Mapping[str, np.ndarray], overwrite: bool) -> None:
    # numpy.savez takes names as keywords, where an output called "file" would clash.
    try:
        with zipfile.ZipFile(path, "w" if overwrite else "x") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)
    except FileExistsError as error:
        raise SaveError(f"{str(path)!r} already exists. Pass --overwrite to replace it.") from error
    except OSError as error:
        raise SaveError(f"Cannot write {str(path)!r}: {error.strerror}.") from error


def _storable(array: np.ndarray) -> np.ndarray:
    """The array in a type that the format has, which lacks Python strings, and bfloat16 and its kin."""
    if array.dtype == object:
        return array.astype(str)
    return array if array.dtype.isbuiltin == 1 else array.astype("f")
