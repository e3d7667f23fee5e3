"""Saves a module as an ONNX file.

A loaded model is saved by editing the graph that it kept (`editing`), since exporting it again would bake in
shapes and lose fused and quantised operators. Only a user's own modules go through PyTorch's exporter (`tracing`).
Each kind may hold the other, so the two builders call each other through `_build`. `writing` makes the file.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx import helper
from torch import nn

from onnx_mps.errors import SaveError
from onnx_mps.export.calls import CallArguments
from onnx_mps.export.checks import refuse_missing_values, refuse_unsavable
from onnx_mps.export.editing.build import build_loaded
from onnx_mps.export.pieces import GraphPiece, Request
from onnx_mps.export.refusal import ask_for_example, label
from onnx_mps.export.tracing.build import build_own
from onnx_mps.export.trial import input_ports, try_file
from onnx_mps.export.unwrapping import chain_loaded_from, loaded_from, unwrapped
from onnx_mps.export.writing import Draft, check_target, write_model
from onnx_mps.mps.devices import present_devices
from onnx_mps.passes.genai import join_projections

__all__ = ["current_model", "save_onnx"]


def save_onnx(
    module: nn.Module,
    path: str | os.PathLike[str],
    *,
    example_inputs: Any = None,
    dynamic_batch: bool = False,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a file that computes what `module` does in eval mode. The module is left as it is.

    module: what `load` returned, a block of it, or a module of your own that contains such; also inside peft,
        DistributedDataParallel or torch.compile. The loaded parts keep their nodes, with their current weights.
    path: past 2 GB the weights go into a new data file beside it.
    example_inputs: the inputs of one call: a tensor, a tuple of arguments, or a dict of them by name. They are needed
        where there is new code to export, such as a head of several layers. An edited file is tried on them, or else
        on made-up inputs.
    dynamic_batch: open the batch axis of a model that was exported for one batch size.
    metadata: entries to add to the file's metadata or to replace there, such as a detector's class names.
    overwrite: replace a file that is already at `path`.

    Raises `SaveError`, and writes nothing, if the file could not compute what the module does.
    """
    if not isinstance(module, nn.Module):
        raise SaveError(f"Expected a module, such as one from onnx_mps.load, not a {type(module).__name__}.")
    if not all(isinstance(text, str) for entry in (metadata or {}).items() for text in entry):
        raise SaveError(f"The keys and values of metadata must be strings, but it is {metadata!r}.")
    target = Path(os.path.expanduser(path))
    check_target(target, overwrite)
    with _own_context():
        refuse_unsavable(module)
        example = None if example_inputs is None else CallArguments.of(example_inputs)
        _save(Request(module, example, dynamic_batch=dynamic_batch), target, metadata or {}, overwrite)
    return target


def current_model(module: nn.Module) -> Draft:
    """A loaded model's graph with its current weights, whatever hooks or edits make the module compute instead."""
    with _own_context():
        refuse_missing_values(module)
        return Draft.of(_build(Request(module, None, replaces=False)).model)


def _save(request: Request, target: Path, metadata: Mapping[str, str], overwrite: bool) -> None:
    piece = _build(request)
    entries = {entry.key: entry.value for entry in piece.model.header.metadata_props}
    helper.set_model_props(piece.model.header, {**entries, **metadata})
    join_projections(piece.model.graph)
    if not piece.is_edited:
        write_model(Draft.of(piece.model), target, overwrite)
        return
    ports, draft = input_ports(piece.model.graph), Draft.of(piece.model)
    write_model(draft, target, overwrite, partial(try_file, request, ports, draft.skeleton))
    if request.example:
        gc.collect()  # PyTorch's exporter leaves cycles that hold the module


def _build(request: Request) -> GraphPiece:
    inner = unwrapped(request.module, request.path)
    if loaded_at := loaded_from(inner) or (None if request.example else chain_loaded_from(inner)):
        return build_loaded(request, loaded_at, _build)
    if request.example is None:
        raise ask_for_example(f"{label(request.path)} is not a loaded model but a {type(inner).__name__}")
    return build_own(request, _build)


@contextmanager
def _own_context() -> Iterator[None]:
    """Shield a save from the caller's modes, and the caller from the save.

    The caller's modes must not decide what is saved, and running an example must not use up random numbers.
    """
    with ExitStack() as stack:
        for device in present_devices():
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.device("cpu"))
        yield
