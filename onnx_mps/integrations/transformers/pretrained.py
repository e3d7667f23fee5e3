"""`from_pretrained`. It can be imported without transformers, which is an extra."""

from __future__ import annotations

import inspect
import os
import posixpath
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from onnx_mps.api import load
from onnx_mps.errors import InputError
from onnx_mps.integrations.diffusers.layouts import find_pipeline
from onnx_mps.integrations.transformers.folders import Folder, open_folder
from onnx_mps.integrations.transformers.layouts import choose_layout, nearest

_ADAPTER = "adapter_config.json"


def from_pretrained(
    folder_or_id: str | os.PathLike[str],
    file_name: str | Sequence[str] | None = None,
    *,
    subfolder: str = "",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    num_labels: int | None = None,
    id2label: Mapping[int, str] | None = None,
    label2id: Mapping[str, int] | None = None,
    problem_type: str | None = None,
    ignore_mismatched_sizes: bool = False,
    ignore_adapter: bool = False,
    **load_options: Any,
) -> Any:
    """Open a folder of optimum, transformers.js or onnxruntime-genai as a transformers model, on the CPU.

    A folder with a `model_index.json` gives a pipeline of diffusers.

    folder_or_id: a folder, or the name of a repository on the Hugging Face hub.
    file_name: the ONNX file to use, such as "model_q4.onnx". One part of an encoder-decoder brings the others of its
        variant with it, and a list names the parts one by one.
    subfolder: where in the folder to look.
    revision, token, cache_dir, local_files_only: as in huggingface_hub.
    num_labels, id2label, label2id, problem_type: as in transformers. For another number of labels the model gets a new
        head, with or without `ignore_mismatched_sizes`.
    ignore_adapter: open the ONNX files as they are, although a peft adapter lies beside them.
    load_options: as in `load`. For a pipeline also components to use in place of its own, such as `scheduler`.
    """
    if find_spec("transformers") is None:
        raise ImportError("from_pretrained needs transformers. Install it with: pip install transformers")
    folder = open_folder(
        folder_or_id, revision=revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only
    )
    labels = {"num_labels": num_labels, "id2label": id2label, "label2id": label2id, "problem_type": problem_type}
    labels = {name: value for name, value in labels.items() if value is not None}
    if pipeline := find_pipeline(folder, file_name, subfolder):
        if find_spec("diffusers") is None:
            raise ImportError(f"{folder.label!r} is a pipeline of diffusers. Install that with: pip install diffusers")
        from onnx_mps.integrations.diffusers.pipelines import build_pipeline

        if not ignore_adapter:
            _refuse_adapter(folder, next((name for name in folder.names if name.endswith(_ADAPTER)), None))
        return build_pipeline(folder, pipeline, load_options | labels)
    if unknown := load_options.keys() - inspect.signature(load).parameters.keys():
        raise InputError(f"from_pretrained has no option {min(unknown)!r}. For a device or a dtype, call `.to()`.")
    from onnx_mps.integrations.transformers.loading import build_model

    layout = choose_layout(folder, file_name, subfolder)
    if not ignore_adapter:
        _refuse_adapter(folder, nearest(folder, layout, _ADAPTER))
    return build_model(folder, layout, load_options, labels)


def _refuse_adapter(folder: Folder, config: str | None) -> None:
    """Refuse to guess whether the graphs beside an adapter's `config` lack that adapter, or would get it twice."""
    if config:
        place = f", subfolder={home!r}" if (home := posixpath.dirname(config)) else ""
        raise InputError(
            f"{folder.label!r} also holds a peft adapter, and nothing shows whether its ONNX files were saved with "
            "it. Open them with ignore_adapter=True. If they lack the adapter, then apply it with "
            f"`peft.PeftModel.from_pretrained(model, {folder.label!r}{place})`."
        )
