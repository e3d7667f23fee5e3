"""Which files of a folder make up a model, in the layouts of optimum, transformers.js and onnxruntime-genai.

A file's name is a part (`model`, `encoder_model`, ...) followed by a variant (nothing, `_q4`, `_quantized`, ...).
"""

from __future__ import annotations

import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from onnx_mps.errors import ModelFileError
from onnx_mps.integrations.transformers.folders import Folder
from onnx_mps.text import printable

GENAI_CONFIG = "genai_config.json"
# In config.json: the files that `save_pretrained` wrote, if older ones beside them would otherwise be chosen.
SAVED_FILES = "onnx_mps_file_names"

_DECODERS = ("decoder_model_merged", "decoder_with_past_model", "decoder_model")
_TOWERS = ("text_model", "vision_model")
# The graphs that go before a decoder: by the field of `Layout`, the file's name, and the name in genai_config.json.
_BEFORE_DECODER = {
    "embedding": ("embed_tokens", "embedding"),
    "vision": ("vision_encoder", "vision"),
    "audio": ("audio_encoder", "speech"),
}
_NAMES = ("encoder_model", *_DECODERS, *_TOWERS, *(name for name, _ in _BEFORE_DECODER.values()), "model")
_PARTS = re.compile(rf"({'|'.join(_NAMES)})(.*)\.onnx")


class Layout(NamedTuple):
    """The files of one model, by their names in its folder.

    model: the only file, the decoder, or the text tower.
    with_past: the second half of a split decoder, which runs every step but the first.
    embedding, vision, audio: the graphs that turn tokens, images and sounds into embeddings.
    """

    model: str
    encoder: str | None = None
    with_past: str | None = None
    embedding: str | None = None
    vision: str | None = None
    audio: str | None = None

    @property
    def files(self) -> list[str]:
        return [
            name for name in (self.embedding, self.vision, self.audio, self.encoder, self.model, self.with_past) if name
        ]

    @property
    def parts(self) -> dict[str, str]:
        """By field, the files that each become a module. The halves of a split decoder become one."""
        return {field: name for field, name in self._asdict().items() if name and field != "with_past"}


def choose_layout(folder: Folder, file_name: str | Sequence[str] | None = None, subfolder: str = "") -> Layout:
    """The model that `file_name` belongs to, or the plain one. Several names pick a variant for each part.

    A graph that lies beside the model and is none of its parts is an error, unless the caller has listed the files.
    """
    layout = _choose(folder, file_name, subfolder)
    is_whole = isinstance(file_name, str) and _parse(layout.model)[0] not in _DECODERS and len(layout.files) == 1
    if not (file_name and (is_whole or not isinstance(file_name, str))) and (unused := _unused(folder, layout)):
        raise ModelFileError(
            f"{folder.label!r} has graphs whose place in the model is not known:{listed(unused)}\n"
            f"To open the model without them, pass file_name={layout.files!r}. Each opens with onnx_mps.load."
        )
    return layout


def every_graph(folder: Folder, file_name: str | None) -> list[str]:
    """The model's files, and the graphs beside them that `choose_layout` would refuse."""
    layout = _choose(folder, file_name, "")
    return layout.files + _unused(folder, layout)


def _unused(folder: Folder, layout: Layout) -> list[str]:
    """The graphs beside the model that are neither a part of it, nor a variant or another form of a part."""
    directory, stems = posixpath.dirname(layout.model), tuple(name.removesuffix(".onnx") for name in layout.files)
    beside = [name for name in folder.names if name.endswith(".onnx") and posixpath.dirname(name) == directory]
    return sorted(
        name for name in beside if not name.startswith(stems) and not _PARTS.fullmatch(posixpath.basename(name))
    )


def _choose(folder: Folder, file_name: str | Sequence[str] | None, subfolder: str) -> Layout:
    subfolder = "" if subfolder in ("", ".") else posixpath.normpath(subfolder)
    names = sorted(n for n in folder.names if n.endswith(".onnx") and (not subfolder or n.startswith(f"{subfolder}/")))
    if not names:
        raise ModelFileError(
            f"{posixpath.join(folder.label, subfolder).rstrip('/')!r} holds no .onnx file. "
            "`optimum-cli export onnx` makes them from a model that has only PyTorch weights."
        )
    candidates = list(_candidates(names))
    if not file_name and (config_name := posixpath.join(subfolder, "config.json")) in folder.names:
        saved = folder.read_json(config_name).get(SAVED_FILES)
        if isinstance(saved, list) and all(posixpath.join(subfolder, str(name)) in names for name in saved):
            file_name = saved
    if file_name:
        wanted = [file_name] if isinstance(file_name, str) else file_name
        found = [_find(folder, names, name, subfolder) for name in wanted]
        for config_name in {posixpath.join(posixpath.dirname(name), GENAI_CONFIG) for name in found}:
            if (layout := _genai_layout(folder, names, config_name)) and set(found) <= set(layout.files):
                return layout
        return _named(candidates, found, completes=isinstance(file_name, str))
    if layout := _genai_layout(folder, names, posixpath.join(subfolder, GENAI_CONFIG)):
        return layout
    for directory in (subfolder, posixpath.join(subfolder, "onnx")):
        for layout in candidates:
            if posixpath.dirname(layout.model) == directory and _parse(layout.model)[1] == "":
                return layout
    if len({(posixpath.dirname(layout.model), _parse(layout.model)[1]) for layout in candidates}) == 1:
        if not folder.is_whole:
            warnings.warn(
                f"Using {candidates[0].model!r}, the only model of {folder.label!r} in the cache. The repository "
                "may have a plain one too. Pass file_name to choose.",
                stacklevel=4,
            )
        only = candidates[0]
        return _genai_layout(folder, names, posixpath.join(posixpath.dirname(only.model), GENAI_CONFIG)) or only
    raise ModelFileError(
        f"{folder.label!r} has several models and no plain one. Pass one of these as file_name:"
        + listed(layout.model for layout in candidates)
    )


def _genai_layout(folder: Folder, names: Sequence[str], config_name: str) -> Layout | None:
    """The files that a genai_config.json names, if there is one."""
    if config_name in folder.names:
        model, home = folder.read_json(config_name).get("model"), posixpath.dirname(config_name)
        with suppress(AttributeError, KeyError, TypeError):  # reported when the configuration is read
            files = {field: model.get(key, {}).get("filename") for field, (_, key) in _BEFORE_DECODER.items()}  # type: ignore[union-attr]
            files["encoder"] = model.get("encoder", {}).get("filename")  # type: ignore[union-attr]
            files["model"] = model["decoder"]["filename"]  # type: ignore[index]
            return Layout(**{field: _find(folder, names, name, home) for field, name in files.items() if name})
    return None


def nearest(folder: Folder, layout: Layout, name: str) -> str | None:
    """The file of this name beside the model, or in the closest folder above it."""
    parts = layout.model.split("/")[:-1]
    places = ("/".join([*parts[:depth], name]) for depth in range(len(parts), -1, -1))
    return next((place for place in places if place in folder.names), None)


def _parse(name: str) -> tuple[str, str]:
    """A file's part and variant. A name that follows no convention is a variant of its own."""
    base = posixpath.basename(name)
    match = _PARTS.fullmatch(base)
    return (match[1], match[2]) if match else ("model", base)


def _candidates(names: Sequence[str]) -> Iterator[Layout]:
    """Every model among the files. Of those with one folder and variant, the one to prefer comes first."""
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for name in names:
        part, variant = _parse(name)
        groups.setdefault((posixpath.dirname(name), variant), {})[part] = name

    def partner(directory: str, variant: str, part: str) -> str | None:
        """The part in the same variant, or else the plain one, or else the only one."""
        found = {key[1]: parts[part] for key, parts in groups.items() if key[0] == directory and part in parts}
        return found.get(variant) or found.get("") or (next(iter(found.values())) if len(found) == 1 else None)

    layouts: list[Layout] = []
    for key, parts in groups.items():
        encoder = partner(*key, "encoder_model")
        before = {field: partner(*key, part) for field, (part, _) in _BEFORE_DECODER.items()}
        is_conventional = "model" in parts and _PARTS.fullmatch(posixpath.basename(parts["model"]))
        whole = [Layout(parts["model"], **before if is_conventional else {})] if "model" in parts else []
        decoders = []
        if "decoder_model_merged" in parts:
            decoders.append(Layout(parts["decoder_model_merged"], encoder, **before))
        if "decoder_model" in parts:
            decoders.append(Layout(parts["decoder_model"], encoder, parts.get("decoder_with_past_model"), **before))
        layouts += decoders + whole if encoder else whole + decoders
        if "text_model" in parts:
            layouts.append(Layout(parts["text_model"], vision=partner(*key, "vision_model")))
    yield from layouts or map(Layout, names)  # such as an encoder that is published alone


def _find(folder: Folder, names: Sequence[str], wanted: str, subfolder: str) -> str:
    """The file that a name means, which may leave out `onnx/` or any other folder."""
    wanted = posixpath.normpath(wanted)
    for place in (posixpath.join(subfolder, wanted), posixpath.join(subfolder, "onnx", wanted), wanted):
        if place in names:
            return place
    matches = [name for name in names if name.endswith(f"/{wanted}")]
    if len(matches) != 1:
        problem = "several files called" if matches else "no file"
        raise ModelFileError(f"{folder.label!r} has {problem} {wanted!r}. It has:{listed(matches or names)}")
    return matches[0]


def _named(candidates: Sequence[Layout], names: Sequence[str], completes: bool) -> Layout:
    """The model that the files belong to. Unless it `completes` them, it has no graphs for media that are not named."""
    by_part = {_parse(name)[0]: name for name in names}
    main = next((by_part[part] for part in (*_DECODERS, "model", *_TOWERS) if part in by_part), names[0])
    layout = next((layout for layout in candidates if main in layout.files), Layout(main))
    if len(names) == 1 and _parse(main)[0] in _TOWERS:
        return Layout(main)
    for field, name in layout._asdict().items():
        if name:
            is_kept = completes or len(names) > 1 or field not in _BEFORE_DECODER
            chosen: Any = by_part.get(_parse(name)[0], name if is_kept else None)
            layout = layout._replace(**{field: chosen})
    if set(names) - set(layout.files):
        raise ModelFileError(f"These files are not the parts of one model:{listed(names)}")
    return layout


def listed(names: Iterable[str]) -> str:
    """Names of files for a message, each on a line of its own."""
    return "".join(f"\n  {printable(name)}" for name in names)
