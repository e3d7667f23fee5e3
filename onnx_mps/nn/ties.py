"""Ties a language model's output matrix to its embedding. The TorchScript exporter stores such a matrix twice.

Each of the two layers stays bound to its own tensor of the file, so they can part again and still be saved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from onnx import ModelProto
from torch import Tensor, nn

from onnx_mps.importer.exporters import ExportRecord

if TYPE_CHECKING:
    from onnx_mps.nn.kept import KeptGraph


def tie_embeddings(module: nn.Module, kept: KeptGraph, model: ModelProto) -> None:
    """Only where the values are equal bit for bit, and the exporter has not recorded which parameters were one."""
    layers = [] if ExportRecord(model).is_parameter else [module.get_submodule(path) for path in kept.layers]
    tables = [layer.weight for layer in layers if type(layer) is nn.Embedding]
    for layer in layers if tables else ():
        if type(layer) is nn.Linear:
            for table in [table for table in tables if _is_same_matrix(table, layer.weight)][:1]:
                layer.weight = table


def _is_same_matrix(table: Tensor, matrix: Tensor) -> bool:
    if table is matrix or table.shape != matrix.shape or table.dtype != matrix.dtype:
        return False
    first, second = (weight.detach().view(torch.uint8) for weight in (table, matrix))
    # Two matrices that were merely filled with one number are equal by chance.
    return torch.equal(first, second) and bool(table.amin() < table.amax())


def untie_where_different(module: nn.Module, kept: KeptGraph, state: Mapping[str, Any], prefix: str) -> None:
    """Before `state` is loaded. One tensor cannot take two values, and torch would keep the last without a word."""
    sites = {path: binding.site for path, binding in kept.bindings}
    holders = defaultdict(list)
    for path, layer in module.named_modules(remove_duplicate=False):
        weight, given = layer._parameters.get("weight"), state.get(f"{prefix}{path}.weight")
        # peft's wrappers hold the layer as a child.
        bound = (sites.get(f"{owner}.weight") for owner in (path, path.rpartition(".")[0]))
        site = next((site for site in bound if site is not None), None)
        if weight is not None and isinstance(given, Tensor) and site is not None:
            holders[id(weight)].append((layer, site, given))
    for (_, first_site, first), *others in holders.values():
        own: dict[int, nn.Parameter] = {}
        for layer, site, given in others:
            if site != first_site and not given.is_meta and not torch.equal(given, first.to(given)):
                weight = layer._parameters["weight"]
                assert weight is not None
                layer.weight = own.setdefault(site, nn.Parameter(weight.detach().clone(), weight.requires_grad))
