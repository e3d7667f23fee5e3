"""A command's MODEL argument, which is a file, a Hugging Face folder, or the name of a repository on the hub."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnx_mps.errors import InputError
from onnx_mps.text import printable
from onnx_mps.tools.cli.terminal import show
from onnx_mps.tools.reports import to_json

_CONFIGS = ("config.json", "genai_config.json")


def model_files(model: str, file_name: str | None, needs_one: bool = False) -> list[Path]:
    """The ONNX files to work on: several for an encoder-decoder, unless `file_name` picks one."""
    path = Path(os.path.expanduser(model))
    is_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not (path.exists() or path.suffix == ".onnx")
    if not (path.is_dir() or is_repository):
        if file_name:
            raise InputError(f"--file-name picks a file of a folder or repository, which {model!r} is not.")
        return [path]
    if is_repository:
        require_transformers("huggingface_hub")

    from onnx_mps.integrations.transformers.folders import open_folder
    from onnx_mps.integrations.transformers.layouts import choose_layout, nearest

    folder = open_folder(model)
    layout = choose_layout(folder, file_name)
    for config in filter(None, (nearest(folder, layout, name) for name in _CONFIGS)):
        folder.fetch(config)  # for `known_dims`
    names = layout.files
    if file_name:
        names = [name for name in names if Path(name).name == Path(file_name).name]
    if needs_one and len(names) > 1:
        raise InputError(f"{model!r} is a model of several files. Pick one with --file-name: {', '.join(names)}.")
    return [folder.fetch_model(name) for name in names]


def known_dims(path: Path) -> dict[str, int]:
    """Sizes that a file leaves open although only one will do, from the configuration beside or above it."""
    from onnx_mps.importer.files import open_model

    config, genai = (_settings(path, name) for name in _CONFIGS)
    sizes: dict[tuple[str, str], Any] = {}  # by input and dimension
    with suppress(KeyError, TypeError):
        sizes["past_key_values.0.key", "kv_cache_dim"] = genai["model"]["decoder"]["head_size"]
    with suppress(KeyError, TypeError):
        sizes["input_features", "feature_size"] = config["num_mel_bins"]
        sizes["input_features", "encoder_sequence_length"] = 2 * config["max_source_positions"]  # Whisper halves it
    with suppress(KeyError, TypeError):
        sizes["pixel_values", "height"] = sizes["pixel_values", "width"] = config["image_size"]
        sizes["pixel_values", "num_channels"] = config["num_channels"]
    inputs = open_model(path).proto.graph.input if sizes else ()
    declared = [(info.name, dim.dim_param) for info in inputs for dim in info.type.tensor_type.shape.dim]
    return {key[1]: sizes[key] for key in declared if isinstance(sizes.get(key), int)}


def _settings(model: Path, name: str) -> Any:
    for folder in model.absolute().parents[: 2 if model.parent.name == "onnx" else 1]:
        with suppress(OSError, ValueError):
            return json.loads((folder / name).read_bytes())
    return {}


def show_each(reports: dict[Path, Any], as_json: bool) -> None:
    """One report as it is, and several under the names of their files."""
    if len(reports) == 1:
        show(next(iter(reports.values())), as_json)
    elif as_json:
        print(to_json({"files": {path.name: report.to_dict() for path, report in reports.items()}}))
    else:
        for path, report in reports.items():
            print(f"\n{printable(path.name)}")
            show(report)


def require_transformers(package: str = "transformers") -> None:
    if find_spec(package) is None:
        raise InputError(f"This needs {package}. Install it with: pip install 'onnx-mps[transformers]'")
