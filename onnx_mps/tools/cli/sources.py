"""A command's MODEL argument, which is a file, a Hugging Face folder, or the name of a repository on the hub."""

from __future__ import annotations

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnx_mps.errors import InputError
from onnx_mps.text import printable
from onnx_mps.tools.cli.terminal import show
from onnx_mps.tools.reports import to_json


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
    from onnx_mps.integrations.transformers.layouts import choose_layout

    folder = open_folder(model)
    names = choose_layout(folder, file_name).files
    if file_name:
        names = [name for name in names if Path(name).name == Path(file_name).name]
    if needs_one and len(names) > 1:
        raise InputError(f"{model!r} is a model of several files. Pick one with --file-name: {', '.join(names)}.")
    return [folder.fetch_model(name) for name in names]


def known_dims(path: Path) -> dict[str, int]:
    """onnxruntime-genai's files leave the size of a head open, and state it in the configuration beside them."""
    from onnx_mps.importer.files import open_model

    try:
        size = int(json.loads(path.with_name("genai_config.json").read_bytes())["model"]["decoder"]["head_size"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    shapes = (info.type.tensor_type.shape.dim for info in open_model(path).proto.graph.input)
    return {"kv_cache_dim": size} if any(dim.dim_param == "kv_cache_dim" for shape in shapes for dim in shape) else {}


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
