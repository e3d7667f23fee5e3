"""Knows that a restored BatchNorm is still the identity, so that inference can skip it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

STATE = ("weight", "bias", "running_mean", "running_var")


def is_identity(layer: nn.Module) -> bool:
    """Whether the layer is a restored BatchNorm whose tensors nobody can have changed. It reads no device value."""
    parameters, buffers = layer._parameters, layer._buffers
    if type(parameters) is not _WatchedTensors or type(buffers) is not _WatchedTensors:
        return False
    return parameters.eps == buffers.eps == layer.eps


def watch_tensors(layer: Any) -> None:
    for name in ("_parameters", "_buffers"):
        if type(vars(layer)[name]) is not _WatchedTensors:
            vars(layer)[name] = _WatchedTensors(vars(layer)[name])
        vars(layer)[name].eps = layer.eps


@contextmanager
def keeping_identities(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A context in which handing out tensors does not stop a restored BatchNorm from counting as the identity.

    It is for our own code that goes through all tensors, and neither keeps one nor changes its values.
    """
    identities = list(filter(is_identity, modules))
    yield
    for layer in identities:
        watch_tensors(layer)


class _WatchedTensors(dict[str, Any]):
    """A layer's table of parameters or buffers, which notes when one is handed out.

    Versions would miss a change through `.data`, and reading the values would wait for the device.

    eps: the layer's while it is surely the identity, and then None.
    """

    eps: float | None = None

    def __getitem__(self, name: str) -> Any:
        if name in STATE and not torch.compiler.is_compiling():
            self.eps = None
        return super().__getitem__(name)

    def __setitem__(self, name: str, tensor: Any) -> None:
        self.eps = None
        super().__setitem__(name, tensor)

    def items(self) -> Any:
        self.eps = None
        return super().items()

    def values(self) -> Any:
        self.eps = None
        return super().values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(super().items()),)
