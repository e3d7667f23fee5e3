"""A command's MODEL argument, which is a file, a Hugging Face folder, or the name of a repository on the hub."""

from __future__ import annotations

import json
import os
import posixpath
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnx_mps.errors import InputError

_CONFIGS = ("config.json", "genai_config.json")


def model_files(model: str, file_name: str | None, needs_one: bool = False) -> dict[str, Path]:
    """The ONNX files to work on, by the name to show: every graph of a folder's model, unless `file_name` picks one."""
    path = Path(os.path.expanduser(model))
    is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not (path.exists() or path.suffix == ".onnx")
    if not (path.is_dir() or is_repository):
        if file_name:
            raise InputError(f"--file-name picks a file of a folder or repository, which {model!r} is not.")
        return {path.name: path}
    if is_repository:
        require_package("huggingface_hub")

    from onnx_mps.integrations.diffusers.layouts import find_pipeline
    from onnx_mps.integrations.transformers.folders import open_folder
    from onnx_mps.integrations.transformers.layouts import Layout, every_graph, nearest

    folder = open_folder(model)
    pipeline = find_pipeline(folder, file_name)
    names = pipeline.files if pipeline else every_graph(folder, file_name)
    if file_name:
        names = [name for name in names if f"/{name}".endswith(f"/{posixpath.normpath(file_name)}")]
    if needs_one and len(names) > 1:
        raise InputError(f"{model!r} is a model of several files. Pick one with --file-name: {', '.join(names)}.")
    for config in {nearest(folder, Layout(name), config) for name in names for config in _CONFIGS}:
        if config:
            folder.fetch(config)  # for `known_dims`
    return {name if pipeline else posixpath.basename(name): folder.fetch_model(name) for name in names}


def known_dims(path: Path) -> dict[str, int]:
    """Sizes that a file leaves open although only one will do, from the configuration beside or above it."""
    from onnx_mps.importer.files import open_model

    config, genai = (_settings(path, name) for name in _CONFIGS)
    sizes: dict[tuple[str, int], Any] = {}  # by the start of an input's name, and by axis from the end
    with suppress(KeyError, TypeError):
        sizes["past_key_values", -1] = genai["model"]["decoder"]["head_size"]
        window = genai["model"]["decoder"]["sliding_window"]
        for layer in window["layers"]:  # their cache is a buffer, which must hold the window
            sizes[f"past_key_values.{layer}.", -2] = window["window_size"]
    with suppress(KeyError, TypeError):
        sizes["input_features", -2] = config["num_mel_bins"]
        sizes["input_features", -1] = 2 * config["max_source_positions"]  # Whisper halves it
    with suppress(AttributeError, KeyError, TypeError):
        vision = config.get("vision_config", config)
        sizes["pixel_", -2] = sizes["pixel_", -1] = vision["image_size"]
        sizes["pixel_values", -3] = vision["num_channels"]
    dims = {}
    for info in open_model(path).proto.graph.input if sizes else ():
        names = [dim.dim_param for dim in info.type.tensor_type.shape.dim]
        for (start, axis), size in sizes.items():
            if info.name.startswith(start) and isinstance(size, int) and len(names) > 2 and names[axis]:
                dims[names[axis]] = size
    return dims


def _settings(model: Path, name: str) -> Any:
    for folder in model.absolute().parents[: 2 if model.parent.name == "onnx" else 1]:
        with suppress(OSError, ValueError):
            return json.loads((folder / name).read_bytes())
    return {}


def require_package(module: str, package: str = "") -> None:
    if find_spec(module) is None:
        raise InputError(f"This needs {module}. Install it with: pip install {package or module}")
