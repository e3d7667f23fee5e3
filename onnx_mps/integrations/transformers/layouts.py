"""Which files of a folder make up a model, in the layouts of optimum, transformers.js and onnxruntime-genai.

A file's name is a part (`model`, `encoder_model`, ...) followed by a variant (nothing, `_q4`, `_quantized`, ...).
"""

from __future__ import annotations

import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx_mps.errors import ModelFileError
from onnx_mps.integrations.transformers.folders import Folder
from onnx_mps.text import printable

GENAI_CONFIG = "genai_config.json"
# In config.json: the files that `save_pretrained` wrote, if older ones beside them would otherwise be chosen.
SAVED_FILES = "onnx_mps_file_names"

_PARTS = re.compile(r"(encoder_model|decoder_model_merged|decoder_with_past_model|decoder_model|model)(.*)\.onnx")


class Layout(NamedTuple):
    """The files of one model, by their names in its folder.

    model: the only file, or the decoder.
    with_past: the second half of a split decoder, which runs every step but the first.
    """

    model: str
    encoder: str | None = None
    with_past: str | None = None

    @property
    def files(self) -> list[str]:
        return [name for name in (self.encoder, self.model, self.with_past) if name]


def choose_layout(folder: Folder, file_name: str | Sequence[str] | None = None, subfolder: str = "") -> Layout:
    """The model that `file_name` belongs to, or the plain one. Several names pick a variant for each part."""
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
        return _named(candidates, [_find(folder, names, name, subfolder) for name in wanted])
    if posixpath.join(subfolder, GENAI_CONFIG) in folder.names:
        config = folder.read_json(posixpath.join(subfolder, GENAI_CONFIG))
        with suppress(KeyError, TypeError):  # reported when the configuration is read
            return Layout(_find(folder, names, config["model"]["decoder"]["filename"], subfolder))
    for directory in (subfolder, posixpath.join(subfolder, "onnx")):
        for layout in candidates:
            if posixpath.dirname(layout.model) == directory and _parse(layout.model)[1] == "":
                return layout
    if len({(posixpath.dirname(layout.model), _parse(layout.model)[1]) for layout in candidates}) == 1:
        if not folder.is_whole:
            warnings.warn(
                f"Using {candidates[0].model!r}, the only model of {folder.label!r} in the cache. The repository "
                "may have a plain one too. Pass file_name to choose.",
                stacklevel=3,
            )
        return candidates[0]
    raise ModelFileError(
        f"{folder.label!r} has several models and no plain one. Pass one of these as file_name:"
        + _listed(layout.model for layout in candidates)
    )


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
    for (directory, _), parts in groups.items():
        encoder = parts.get("encoder_model") or groups.get((directory, ""), {}).get("encoder_model")
        whole = [Layout(parts["model"])] if "model" in parts else []
        decoders = []
        if "decoder_model_merged" in parts:
            decoders.append(Layout(parts["decoder_model_merged"], encoder))
        if "decoder_model" in parts:
            decoders.append(Layout(parts["decoder_model"], encoder, parts.get("decoder_with_past_model")))
        yield from decoders + whole if encoder else whole + decoders
    if not any(parts.keys() - {"encoder_model", "decoder_with_past_model"} for parts in groups.values()):
        yield from map(Layout, names)  # such as an encoder that is published alone


def _find(folder: Folder, names: Sequence[str], wanted: str, subfolder: str) -> str:
    """The file that a name means, which may leave out `onnx/` or any other folder."""
    wanted = posixpath.normpath(wanted)
    for place in (posixpath.join(subfolder, wanted), posixpath.join(subfolder, "onnx", wanted), wanted):
        if place in names:
            return place
    matches = [name for name in names if name.endswith(f"/{wanted}")]
    if len(matches) != 1:
        problem = "several files called" if matches else "no file"
        raise ModelFileError(f"{folder.label!r} has {problem} {wanted!r}. It has:{_listed(matches or names)}")
    return matches[0]


def _named(candidates: Sequence[Layout], names: Sequence[str]) -> Layout:
    by_part = {_parse(name)[0]: name for name in names}
    main = next((name for part, name in by_part.items() if part != "encoder_model"), names[0])
    layout = next((layout for layout in candidates if main in layout.files), Layout(main))
    if layout.encoder:
        layout = layout._replace(encoder=by_part.get("encoder_model", layout.encoder))
    if layout.with_past:
        layout = layout._replace(
            model=by_part.get("decoder_model", layout.model),
            with_past=by_part.get("decoder_with_past_model", layout.with_past),
        )
    if set(names) - set(layout.files):
        raise ModelFileError(f"These files are not the parts of one model:{_listed(names)}")
    return layout


def _listed(names: Iterator[str] | Sequence[str]) -> str:
    return "".join(f"\n  {printable(name)}" for name in names)
