"""`save_pretrained`: a folder in the layout that the model came from."""

from __future__ import annotations

import copy
import fnmatch
import json
import os
import posixpath
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from onnx_mps.errors import ModelFileError, SaveError
from onnx_mps.importer.files import open_model
from onnx_mps.integrations.folder_writer import FolderWriter, writing_folder
from onnx_mps.integrations.transformers.configs import CONFIG, GENERATION_CONFIG, Json
from onnx_mps.integrations.transformers.folders import Folder, HubFolder
from onnx_mps.integrations.transformers.layouts import GENAI_CONFIG, SAVED_FILES, Layout, choose_layout
from onnx_mps.integrations.transformers.split_decoders import Interface, part
from onnx_mps.integrations.transformers.states import checkpoint_state
from onnx_mps.text import printable

# The files of tokenizers, processors and sentence-transformers' further modules, which runtimes expect.
_COMPANIONS = (
    "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.spm",
    "*.tiktoken", "chat_template.*", "*processor*.json", "normalizer.json", "quant*_config.json",
    "additional_chat_templates/*", "*feature_extraction.json",
    "modules.json", "*sentence*.json", "*_Pooling/config.json", "*_Dense/*.json", "*_Dense/*.safetensors",
)  # fmt: skip
# `Trainer` turns the cache off for training, and other runtimes would then generate without it.
_NOT_SAVED = ("use_cache", "transformers_version", "_name_or_path", "_from_model_config")
_CHECKPOINT = "model.safetensors"
_TORCH_WEIGHTS = (_CHECKPOINT, f"{_CHECKPOINT}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_DECODER = re.compile(r"(.*)(decoder_model_merged|decoder_with_past_model|decoder_model)([^/]*)")
_FOR_JS, _DATA_COUNTS = "transformers.js_config", "use_external_data_format"


class Origin:
    """What a model keeps of its folder. `home` is the part of the folder that holds the configuration.

    files: the JSON files as they were, by name.
    loaded: what transformers made of them, to tell what the user has changed since.
    interfaces: of the two files of a split decoder.
    reopen: loads the same files again, with the same options. Pickles name its function.
    """

    reopen: Callable[[], Any] | None = None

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
        paths = [self._folder.fetch(name) for relative, name in self._companions.items() if "/" not in relative]
        return paths[0].parent

    def _fetch(self, name: str) -> bytes:
        return self._folder.fetch(self._companions[name]).read_bytes()


def _companions_in(folder: Folder, home: str) -> dict[str, str]:
    """The tokenizer's and processor's files: their names in the folder, by their names within `home`."""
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


def save_folder(model: Any, directory: str | os.PathLike[str], state: Mapping[str, Tensor] | None = None) -> None:
    """Write the graphs, configuration and tokenizer, and with `state` the weights that `Trainer` resumes from.

    A model that cannot be saved leaves the folder as it was.
    """
    origin, graphs, files = model.origin, model.onnx_graphs(), json_files(model)
    forms = _decoder_forms(origin, Path(os.path.expanduser(directory)))
    with writing_folder(directory, [*origin.layout.files, *forms]) as writer:
        _refuse_another_models_folder(writer, files, [*origin.layout.files, *forms])
        for name, (module, example) in graphs.items():
            writer.write_graph(name, module, example, ".data" if GENAI_CONFIG in files else "_data")
        if forms:
            _write_decoder_forms(writer, origin.layout.model, forms)
        if CONFIG in files:
            _declare_data_for_js(writer, files[CONFIG])
            files[CONFIG].pop(SAVED_FILES, None)
            if GENAI_CONFIG not in files and not _is_default(writer, origin.layout):
                files[CONFIG][SAVED_FILES] = origin.layout.files
        for name, settings in files.items():
            writer.write_json(name, settings)
        for name, content in origin.companions(skipping=writer.target).items():
            writer.path(name).write_bytes(content)
        if state is None and _is_our_checkpoint(writer.target / _CHECKPOINT):
            state = checkpoint_state(model)  # or training would resume from weights older than the graphs'
        if state is not None:
            _write_checkpoint(writer, state)


def json_files(model: Any) -> dict[str, Json]:
    """The folder's own files with the user's changes. Written afresh, they would suit only this transformers."""
    origin = model.origin
    files = copy.deepcopy(origin.files)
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
    return files


# What the folder already holds


def _old_config(writer: FolderWriter) -> Json:
    try:
        return Folder(writer.target).read_json(CONFIG)
    except ModelFileError:  # there is none, or none that anything could read
        return {}


def _refuse_another_models_folder(writer: FolderWriter, files: Mapping[str, Json], graphs: list[str]) -> None:
    """Refuse to take another model's configuration from it, or to leave one that would be read in place of ours."""
    new, old = files.get(CONFIG, {}), _old_config(writer)
    ours, theirs = new.get("model_type"), old.get("model_type")
    others = [name for name in writer.old_names if name.endswith(".onnx") and name not in graphs]
    others += _others_weights(writer)
    above = [parent.as_posix() for parent in Path(graphs[0]).parents][:-1]
    nearer = {GENAI_CONFIG, *(f"{parent}/{name}" for parent in above for name in (CONFIG, GENAI_CONFIG))}
    if ours and theirs and ours != theirs:
        problem = f"holds a model of the type {printable(str(theirs))!r}, whose {CONFIG} would be lost"
    elif others and new and old and _head_sizes(new) != _head_sizes(old):
        problem = f"holds {others[0]!r}, which would not fit the new number of labels or tokens in {CONFIG}"
    elif read_first := nearer.intersection(writer.old_names) - files.keys():
        problem = f"holds {min(read_first)!r}, which would be read in place of this model's configuration"
    else:
        return
    raise SaveError(f"{str(writer.target)!r} {problem}. Save to another folder. Nothing was changed.")


def _head_sizes(config: Json) -> tuple[Any, ...]:
    """The sizes that fine-tuning tends to change. transformers leaves out its default of two labels."""
    text = config.get("text_config") or config
    return text.get("vocab_size"), len(config.get("id2label") or ()) or 2


def _is_default(writer: FolderWriter, layout: Layout) -> bool:
    """Whether the new graphs are those that the usual rules choose, among the old ones."""
    folder = Folder(writer.staged)
    folder.names = sorted({name for name in folder.names + writer.old_names if name.endswith(".onnx")})
    try:
        return choose_layout(folder) == layout
    except ModelFileError:
        return False


def _declare_data_for_js(writer: FolderWriter, config: Json) -> None:
    """Tell transformers.js how many data files to fetch for each new graph, and keep what it knew of the others."""
    old = _old_config(writer)
    if _FOR_JS not in config and _FOR_JS not in old:
        return
    for_js: Any = config.setdefault(_FOR_JS, old.get(_FOR_JS) or {})
    counts = old.get(_FOR_JS, for_js).get(_DATA_COUNTS, {})
    if not isinstance(counts, dict):  # one answer for every graph
        counts = {posixpath.basename(name): counts for name in writer.old_names if name.endswith(".onnx") and counts}
    for graph in writer.staged.rglob("*.onnx"):
        has_data = graph.with_name(f"{graph.name}_data").exists()
        # A key such as "model" stands for each variant that has no key of its own.
        if has_data or any(graph.name.startswith(key) for key in counts):
            counts[graph.name] = int(has_data)
    if counts or _DATA_COUNTS in for_js:
        for_js[_DATA_COUNTS] = counts


# A decoder as one merged file, and as two


def _decoder_forms(origin: Origin, target: Path) -> dict[str, Interface | None]:
    """The files to cut out of the merged decoder, with their inputs and outputs. None stands for the whole of it.

    optimum exports both forms of a decoder into one folder, and its runtime chooses. So neither may stay old.
    """
    layout = origin.layout
    forms: dict[str, Interface | None] = dict(zip((layout.model, str(layout.with_past)), origin.interfaces))
    match = _DECODER.fullmatch(layout.model)
    if match and forms and (target / (merged := f"{match[1]}decoder_model_merged{match[3]}")).is_file():
        forms[merged] = None
    elif match and match[2] == "decoder_model_merged":
        for name in (f"{match[1]}{stem}{match[3]}" for stem in ("decoder_model", "decoder_with_past_model")):
            with suppress(ModelFileError):  # there is no such file, or it is no model
                forms[name] = Interface.of(open_model(target / name).proto.graph)
    return forms


def _write_decoder_forms(writer: FolderWriter, written: str, forms: Mapping[str, Interface | None]) -> None:
    merged = onnx.load(writer.path(written), load_external_data=False)
    ports = Interface.of(merged.graph)
    for name, wanted in forms.items():
        if wanted and not (set(wanted.inputs) <= set(ports.inputs) and set(wanted.outputs) <= set(ports.outputs)):
            raise SaveError(
                f"{str(writer.target / name)!r} is another export's decoder, and could be opened in place of "
                f"{written!r}. Move it away, or save to another folder. Nothing was changed."
            )
        onnx.save(
            part(merged, wanted, with_past="with_past" in Path(name).name) if wanted else merged, writer.path(name)
        )


# The weights from which Trainer resumes


def _is_our_checkpoint(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            # The releases before this mark had keys that no original model has.
            return "onnx_mps" in (file.metadata() or {}) or any("onnx_module." in key for key in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError):
        return False


def _others_weights(writer: FolderWriter) -> list[str]:
    """The files of PyTorch weights that are not ours to replace."""
    is_trainers = re.fullmatch(r"checkpoint-\d+", writer.target.name)  # it replaces all files of an earlier run there
    if is_trainers or _is_our_checkpoint(writer.target / _CHECKPOINT):
        return []
    return [name for name in _TORCH_WEIGHTS if name in writer.old_names]


def _write_checkpoint(writer: FolderWriter, state: Mapping[str, Tensor]) -> None:
    """Write `model.safetensors`, unless it would replace or hide the PyTorch weights of the original."""
    if theirs := _others_weights(writer):
        warnings.warn(
            f"The model is saved as ONNX in {str(writer.target)!r}. {theirs[0]!r} there is not ours to replace, and "
            "keeps its old weights.",
            stacklevel=4,
        )
        return
    # safetensors takes no tensors that share memory, so each is copied.
    copies = {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}
    try:
        save_file(copies, writer.path(_CHECKPOINT), metadata={"format": "pt", "onnx_mps": "checkpoint"})
    except SafetensorError as error:
        raise SaveError(f"Cannot write {_CHECKPOINT} to {str(writer.target)!r}: {error}.") from error
