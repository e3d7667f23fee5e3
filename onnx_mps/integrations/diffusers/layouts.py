"""Which graphs of a diffusers folder belong to which component of its pipeline. It needs no diffusers."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx_mps.errors import ModelFileError
from onnx_mps.integrations.transformers.folders import Folder
from onnx_mps.integrations.transformers.layouts import SAVED_FILES, listed

INDEX, PLAIN = "model_index.json", "model.onnx"
# An autoencoder is two graphs, each for one of its methods. optimum gives them the folders `vae_encoder` and
# `vae_decoder`, and a component that is saved by itself has `encoder` and `decoder` inside its folder.
HALVES = {"encode": "encoder", "decode": "decoder"}


@dataclass
class PipelineLayout:
    """The files of one pipeline.

    home: the part of the folder that holds `model_index.json`. index: that file's contents.
    graphs: by component, and by the method of it that they stand for, the files' names in the folder.
    """

    home: str
    index: dict[str, Any]
    graphs: dict[str, dict[str, str]]

    @property
    def files(self) -> list[str]:
        return [name for methods in self.graphs.values() for name in methods.values()]

    def relative(self, name: str) -> str:
        """The name that a file has in a saved pipeline."""
        return posixpath.relpath(name, self.home or ".")


def find_pipeline(folder: Folder, file_name: str | Sequence[str] | None, subfolder: str = "") -> PipelineLayout | None:
    """The pipeline in the folder, if it holds one.

    file_name: the variant to prefer for every component, such as "model_q4.onnx", or for one, as "unet/model_q4.onnx".
    """
    home = "" if subfolder in ("", ".") else posixpath.normpath(subfolder)
    if posixpath.join(home, INDEX) not in folder.names:
        return None
    index = folder.read_json(posixpath.join(home, INDEX))
    inside = sorted(name for name in folder.names if name.endswith(".onnx") and name.startswith(home and f"{home}/"))
    wanted = [file_name] if isinstance(file_name, str) else list(file_name or ())
    if missing := [each for each in wanted if not any(_is_called(name, each) for name in inside)]:
        raise ModelFileError(f"{folder.label!r} has no file {missing[0]!r}. It has:{listed(inside)}")
    saved = index.get(SAVED_FILES)
    wanted = wanted or (list(map(str, saved)) if isinstance(saved, list) else [])

    directories: dict[str, list[str]] = {}
    for name in inside:
        directories.setdefault(posixpath.relpath(posixpath.dirname(name) or ".", home or "."), []).append(name)
    graphs: dict[str, dict[str, str]] = {}
    for directory, names in directories.items():
        component, method = _place(directory)
        if component not in index and directory not in index:
            raise ModelFileError(f"{INDEX} of {folder.label!r} has no component that would use:{listed(names)}")
        graphs.setdefault(component, {})[method] = _choose_variant(folder, names, wanted)
    if not graphs:
        raise ModelFileError(
            f"{folder.label!r} holds no .onnx file. `optimum-cli export onnx` makes them from a pipeline that has only "
            "PyTorch weights."
        )
    return PipelineLayout(home, index, graphs)


def _place(directory: str) -> tuple[str, str]:
    """The component and method that the graphs in this directory stand for."""
    for method, half in HALVES.items():
        if directory == f"vae_{half}" or directory.endswith(f"/{half}"):
            return directory[: -len(half) - 1], method
    return directory, "forward"


def _choose_variant(folder: Folder, names: list[str], wanted: list[str]) -> str:
    # A name with a folder goes before one without.
    for choice in [*sorted(wanted, key=lambda each: "/" not in each), PLAIN]:
        if found := [name for name in names if _is_called(name, choice)]:
            return found[0]
    if len(names) > 1:
        raise ModelFileError(f"{folder.label!r} has no plain one of these. Pass one as file_name:{listed(names)}")
    return names[0]


def _is_called(name: str, wanted: str) -> bool:
    return f"/{name}".endswith(f"/{wanted}")
