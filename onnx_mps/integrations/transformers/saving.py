"""`save_pretrained`: a folder in the layout that the model came from."""

from __future__ import annotations

import fnmatch
import json
import os
import posixpath
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from safetensors.torch import save_file
from torch import Tensor

from onnx_mps.errors import ModelFileError, SaveError
from onnx_mps.export import save_onnx
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.integrations.transformers.configs import CONFIG, GENERATION_CONFIG, Json
from onnx_mps.integrations.transformers.folders import Folder, HubFolder
from onnx_mps.integrations.transformers.layouts import GENAI_CONFIG, Layout
from onnx_mps.integrations.transformers.split_decoders import Interface, part

# The files of tokenizers, processors and sentence-transformers' further modules, which runtimes expect.
_COMPANIONS = (
    "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.spm",
    "*.tiktoken", "chat_template.*", "*processor_config.json", "normalizer.json", "quant*_config.json",
    "modules.json", "*sentence*.json", "*_Pooling/config.json", "*_Dense/*.json", "*_Dense/*.safetensors",
)  # fmt: skip
# `Trainer` turns the cache off for training, and other runtimes would then generate without it.
_NOT_SAVED = ("use_cache", "transformers_version", "_name_or_path", "_from_model_config")


class Origin:
    """What a model keeps of its folder. `home` is the part of the folder that holds the configuration.

    files: the JSON files as they were, by name.
    loaded: what transformers made of them, to tell what the user has changed since.
    interfaces: of the two files of a split decoder.
    """

    def __init__(self, folder: Folder, home: str, layout: Layout, files: dict[str, Json]) -> None:
        self.files = files
        self.layout = Layout(*(name and posixpath.relpath(name, home or ".") for name in layout))  # type: ignore[arg-type]
        self.loaded: dict[str, Json] = {}
        self.interfaces: list[Interface] = []
        self._folder = folder
        # An export in a subfolder often leaves the tokenizer at the top.
        self._companions = _companions_in(folder, home) or _companions_in(folder, "")
        # A local folder may be gone by the time of saving. A hub's files are not downloaded before they are needed.
        self._read = {} if isinstance(folder, HubFolder) else {name: self._fetch(name) for name in self._companions}

    def companions(self, skipping: Path) -> dict[str, bytes]:
        """The tokenizer's and processor's files that the folder `skipping` does not have yet."""
        wanted = [name for name in self._companions if not (skipping / name).exists()]
        return {name: self._read[name] if name in self._read else self._fetch(name) for name in wanted}

    def tokenizer_folder(self) -> Path:
        """A folder on disk with the tokenizer's files, downloaded if need be."""
        if not any(name.startswith(("tokenizer", "vocab")) or name.endswith(".model") for name in self._companions):
            raise ModelFileError(f"{self._folder.label!r} has no tokenizer.")
        return [self._folder.fetch(name) for relative, name in self._companions.items() if "/" not in relative][
            -1
        ].parent

    def _fetch(self, name: str) -> bytes:
        return self._folder.fetch(self._companions[name]).read_bytes()


def _companions_in(folder: Folder, home: str) -> dict[str, str]:
    """Their names in the folder, by their names within `home`."""
    inside = {posixpath.relpath(name, home or "."): name for name in folder.names}
    return {
        relative: name
        for relative, name in inside.items()
        if not relative.startswith("..")
        and any(fnmatch.fnmatch(relative, each) and relative.count("/") == each.count("/") for each in _COMPANIONS)
    }


def current_settings(model: Any) -> dict[str, Json]:
    """The model's configuration as JSON would hold it, by the name of its file."""
    configs = {CONFIG: model.config} | ({GENERATION_CONFIG: model.generation_config} if model.can_generate() else {})
    return {name: json.loads(config.to_json_string(use_diff=False)) for name, config in configs.items()}


def save_folder(model: Any, directory: str | os.PathLike[str]) -> None:
    """Everything is written aside first, so a model that cannot be saved leaves the folder as it was."""
    target, origin = Path(os.path.expanduser(directory)), model.origin
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".onnx_mps-", dir=target) as staging:
            staged = Path(staging)
            _write_graphs(model, staged)
            for name, settings in _json_files(model, staged).items():
                (staged / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
            for name, content in origin.companions(skipping=target).items():
                (staged / name).parent.mkdir(exist_ok=True)
                (staged / name).write_bytes(content)
            for path in [path for path in staged.rglob("*") if path.is_file()]:
                destination = target / path.relative_to(staged)
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.replace(destination)  # a link, which may lead into the hub's cache, is replaced and not followed
    except OSError as error:
        raise SaveError(f"Cannot write to {str(target)!r}: {error.strerror or error}.") from error


def save_checkpoint(state: Mapping[str, Tensor], directory: str | os.PathLike[str]) -> None:
    """safetensors takes no tensors that share memory, so each is copied."""
    copies = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}
    save_file(copies, Path(os.path.expanduser(directory)) / "model.safetensors", metadata={"format": "pt"})


def _write_graphs(model: Any, staged: Path) -> None:
    layout, interfaces = model.origin.layout, model.origin.interfaces
    for name in layout.files:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
    if layout.encoder:
        _name_data_for_hub(_save_graph(model.encoder, staged / layout.encoder))
    path = _save_graph(model, staged / layout.model)
    if GENAI_CONFIG not in model.origin.files:
        _name_data_for_hub(path)
    if layout.with_past:
        joined = onnx.load(path, load_external_data=False)
        onnx.save(part(joined, interfaces[0], with_past=False), path)
        onnx.save(part(joined, interfaces[1], with_past=True), staged / layout.with_past)


def _save_graph(model: Any, path: Path) -> Path:
    return save_onnx(model.onnx_module, path, example_inputs=model.feeder.example(model.device))


def _name_data_for_hub(path: Path) -> None:
    """optimum and transformers.js look for the weights of a model over 2 GB in `NAME.onnx_data`."""
    data = path.with_name(f"{path.name}.data")
    if not data.exists():
        return
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in stored_tensors(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = f"{path.name}_data"
    onnx.save(model, path)
    data.rename(path.with_name(f"{path.name}_data"))


def _json_files(model: Any, staged: Path) -> dict[str, Json]:
    """The folder's own files with the user's changes. Written afresh, they would suit only this transformers."""
    origin = model.origin
    files = json.loads(json.dumps(origin.files))
    for name, settings in current_settings(model).items():
        changes = {
            key: value
            for key, value in settings.items()
            if value != origin.loaded[name].get(key) and key not in _NOT_SAVED
        }
        if name in files:
            files[name] |= changes
        elif changes:
            files[name] = {key: value for key, value in settings.items() if value is not None and key not in _NOT_SAVED}
        if GENAI_CONFIG in files and name == GENERATION_CONFIG:
            search, tokens = files[GENAI_CONFIG].get("search", {}), files[GENAI_CONFIG]["model"]
            for key, value in changes.items():
                section = tokens if key.endswith("_token_id") else search
                if key in section and value is not None:
                    section[key] = value
    if GENAI_CONFIG in files:
        files[GENAI_CONFIG]["model"]["decoder"]["filename"] = origin.layout.model
    if (for_js := files.get(CONFIG, {}).get("transformers.js_config")) is not None:
        for_js["use_external_data_format"] = {
            data.name.removesuffix("_data"): 1 for data in staged.rglob("*.onnx_data")
        }
    return files
