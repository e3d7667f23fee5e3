"""From a module back to a file: the original graph, patched. Exporting again would bake in shapes."""

from __future__ import annotations

import os
from pathlib import Path

from torch import nn

from onnx_mps.export.changes import refuse_changed_behaviour
from onnx_mps.export.draft import Draft
from onnx_mps.export.files import check_target, write_model
from onnx_mps.export.patching import patch
from onnx_mps.export.snapshot import Snapshot

__all__ = ["Draft", "current_model", "save_onnx", "write_model"]


def save_onnx(module: nn.Module, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write the graph that `module` was loaded from, with its current weights. The module is left as it is.

    module: what `load` returned, also inside peft, DistributedDataParallel or torch.compile.
    path: past 2 GB the weights go into a new data file beside it.
    overwrite: replace a file that is already at `path`.

    Raises `SaveError`, and writes nothing, if the file could not compute what the module does.
    """
    target = Path(path).expanduser()
    check_target(target, overwrite)
    snapshot = Snapshot(module)
    refuse_changed_behaviour(snapshot)
    write_model(patch(snapshot), target, overwrite)
    return target


def current_model(module: nn.Module) -> Draft:
    """The module's graph with its current weights, whatever hooks or edits make the module compute instead."""
    return patch(Snapshot(module))
