"""Gives trl's trainers their reference model, which they would read from PyTorch weights in the model's folder.

trl has no setting for how that is done. So once a model meets a trainer, the function that trainers call is wrapped.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_LOADER = "create_model_from_path"


def offer_references() -> None:
    """Wrap the function in each of trl's trainers that has been imported. Every `generate` comes here too."""
    for path in list(sys.modules) if "trl" in sys.modules else ():
        is_trainer = path.startswith("trl.") and path.endswith("_trainer")
        loader = vars(module := sys.modules[path]).get(_LOADER) if is_trainer else None
        if loader and not isinstance(loader, partial):
            setattr(module, _LOADER, partial(_load, loader))


def _load(loader: Callable[..., Any], name: str, *arguments: Any, **options: Any) -> Any:
    """Open the folder as the calling trainer's model was opened, if that model is one of ours."""
    caller: Any = inspect.currentframe()
    model = getattr(caller.f_back.f_locals.get("self"), "model", None)
    reopen = getattr(getattr(model, "origin", None), "reopen", None)
    if model is None or reopen is None or name != model.config.name_or_path:
        return loader(name, *arguments, **options)
    dtype = options.get("dtype")
    return reopen().to(dtype) if isinstance(dtype, torch.dtype) and dtype != torch.float32 else reopen()
