"""Builds a pipeline of diffusers from a folder of ONNX files, and saves it as one."""

from __future__ import annotations

import inspect
import os
import posixpath
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import diffusers
import transformers
from diffusers import DiffusionPipeline

from onnx_mps.api import load
from onnx_mps.errors import InputError, ModelFileError, SaveError, UnsupportedError
from onnx_mps.integrations.diffusers.components import build_component
from onnx_mps.integrations.diffusers.layouts import INDEX, PLAIN, PipelineLayout
from onnx_mps.integrations.folder_writer import FolderWriter, writing_folder
from onnx_mps.integrations.transformers.configs import CONFIG
from onnx_mps.integrations.transformers.folders import Folder
from onnx_mps.integrations.transformers.layouts import SAVED_FILES, Layout
from onnx_mps.integrations.transformers.loading import build_model
from onnx_mps.integrations.transformers.saving import json_files
from onnx_mps.text import printable


class OnnxPipeline:
    """What a pipeline from an ONNX folder adds to the original's class."""

    onnx_layout: PipelineLayout

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], safe_serialization: bool = True) -> None:
        """Write a folder in the layout that the pipeline came from, with any adapters merged into its graphs.

        A pipeline that cannot be saved leaves the folder as it was.
        """
        layout = self.onnx_layout
        with writing_folder(save_directory, map(layout.relative, layout.files)) as writer:
            index = {key: value for key, value in layout.index.items() if key != SAVED_FILES}
            for name, component in self.components.items():
                if name in layout.graphs and (hasattr(component, "onnx_write") or hasattr(component, "onnx_graphs")):
                    _write_graphs(
                        writer, component, {key: layout.relative(x) for key, x in layout.graphs[name].items()}
                    )
                elif component is not None:
                    _refuse_old_graphs(writer, layout, name)
                    component.save_pretrained(writer.path(name))
                    index[name] = self.config[name]
                elif name in layout.graphs or name in index:
                    index[name] = [None, None]
            if variants := [layout.relative(name) for name in layout.files if posixpath.basename(name) != PLAIN]:
                index[SAVED_FILES] = variants
            writer.write_json(INDEX, index)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return empty_pipeline, type(self).__bases__[1:], vars(self)


def _write_graphs(writer: FolderWriter, component: Any, names: dict[str, str]) -> None:
    if hasattr(component, "onnx_write"):
        component.onnx_write(writer, names)
        return
    ((module, example),) = component.onnx_graphs().values()
    writer.write_graph(names["forward"], module, example)
    writer.write_json(posixpath.join(posixpath.dirname(names["forward"]), CONFIG), json_files(component)[CONFIG])


def _refuse_old_graphs(writer: FolderWriter, layout: PipelineLayout, name: str) -> None:
    if old := set(writer.old_names).intersection(map(layout.relative, layout.graphs.get(name, {}).values())):
        raise SaveError(
            f"{min(old)!r} in {str(writer.target)!r} would be opened in place of the pipeline's new {name}. Save to "
            "another folder. Nothing was changed."
        )


def build_pipeline(folder: Folder, layout: PipelineLayout, options: Mapping[str, Any]) -> DiffusionPipeline:
    """Load every component. `options` are those of `load`, and components or settings in place of the folder's."""
    # The runtimes' own pipelines are named after the originals.
    original = _find_class("diffusers", re.sub(r"^(Onnx|ORT)", "", str(layout.index.get("_class_name"))))
    if not issubclass(original, DiffusionPipeline):
        raise ModelFileError(f"{INDEX} of {folder.label!r} names {original.__name__}, which is no pipeline.")
    parameters = dict(list(inspect.signature(original.__init__).parameters.items())[1:])
    load_options = {name: value for name, value in options.items() if name not in parameters}
    if unknown := load_options.keys() - inspect.signature(load).parameters.keys():
        raise InputError(f"from_pretrained has no option {min(unknown)!r}. For a device or a dtype, call `.to()`.")
    if unused := [file for name in layout.graphs.keys() - parameters for file in layout.graphs[name].values()]:
        raise UnsupportedError(
            [f"{name!r} would not be used, since {original.__name__} has no place for it" for name in unused]
        )

    arguments = {}
    for name, parameter in parameters.items():
        entry: Any = layout.index.get(name)
        is_component = isinstance(entry, list) and len(entry) == 2
        if name in options:
            arguments[name] = options[name]
        elif name in layout.graphs and entry != [None, None]:
            arguments[name] = _load_graphs(folder, name, layout.graphs[name], entry, load_options)
        elif is_component and entry[0] and _has_files(folder, directory := posixpath.join(layout.home, name)):
            arguments[name] = folder.open_with(_find_class(*entry), directory)
        elif name in original._optional_components and (is_component or entry is None):
            arguments[name] = None
        elif entry is not None and not is_component:
            arguments[name] = entry
        elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            raise ModelFileError(f"{folder.label!r} has no files for {name!r}, which {original.__name__} needs.")
    pipeline = _pipeline_class(original)(**arguments)
    pipeline.onnx_layout = layout
    return pipeline


def _has_files(folder: Folder, directory: str) -> bool:
    """Whether there is more than a model's configuration, which optimum may leave of one that it does not export."""
    return any(name.startswith(f"{directory}/") and posixpath.basename(name) != CONFIG for name in folder.names)


def _load_graphs(folder: Folder, name: str, files: dict[str, str], entry: Any, options: Mapping[str, Any]) -> Any:
    first = next(iter(files.values()))
    if (place := posixpath.join(posixpath.dirname(first), CONFIG)) not in folder.names:
        raise ModelFileError(
            f"{folder.label!r} lacks {place!r}, which says what {first!r} was exported from. Copy it from the original "
            f"pipeline, or pass another {name}, or None, as {name}=..."
        )
    config = folder.read_json(place)
    if "model_type" in config and "_class_name" not in config:
        if (library := entry[0] if isinstance(entry, list) else None) not in ("transformers", "diffusers"):
            raise UnsupportedError(
                [f"{first!r} is a model of the {printable(str(library))} pipeline's own. Pass the original's, or None, "
                 f"as {name}=..."]
            )  # fmt: skip
        return build_model(folder, Layout(first), options, {})
    original = _find_class("diffusers", config.get("_class_name") or (entry and entry[-1]))
    return build_component(original, config, {method: folder.fetch_model(x) for method, x in files.items()}, options)


def _find_class(library: Any, name: Any) -> Any:
    """A class of diffusers or transformers. No code that a folder names is ever imported."""
    module = {"diffusers": diffusers, "transformers": transformers}.get(str(library))
    module = module or getattr(diffusers.pipelines, str(library), None)
    # transformers has renamed the feature extractors of images.
    for spelling in (str(name), str(name).replace("FeatureExtractor", "ImageProcessor")):
        if isinstance(found := getattr(module, spelling, None), type):
            return found
    raise UnsupportedError([f"the class {printable(f'{library}.{name}')} is in neither diffusers nor transformers"])


@cache
def _pipeline_class(original: type) -> type:
    return type(original.__name__, (OnnxPipeline, original), {"__module__": original.__module__})


def empty_pipeline(original: type) -> Any:
    """A pipeline for pickle to fill. Pickles name this function, so it must keep its path."""
    return object.__new__(_pipeline_class(original))
