"""What the two builders of graphs, for loaded modules and for a user's own, ask of each other and give back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from onnx_mps.export.calls import Axis, CallArguments
from onnx_mps.export.editing.call_sites import CallSite
from onnx_mps.export.naming import lower_under
from onnx_mps.export.refusal import refusal
from onnx_mps.export.unwrapping import LoadedFrom
from onnx_mps.importer.scopes import Stack
from onnx_mps.ir import Graph, Value
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.editing import replace_uses
from onnx_mps.ir.graph import Model
from onnx_mps.nn.kept import KeptGraph


@dataclass(frozen=True)
class Slot:
    """A call in a loaded model at which a new module stands, and what the file has at its boundary."""

    kept: KeptGraph
    site: CallSite
    open_axes: frozenset[Axis]
    types: frozenset[int | None]
    opset: int

    def suits(self, loaded_at: LoadedFrom) -> bool:
        """Whether a part loaded there, given this call's arguments, finds all else that it reads in the file."""
        is_sibling = self.site.in_list and loaded_at.path.rpartition(".")[0] == self.site.path.rpartition(".")[0]
        return loaded_at.kept is self.kept and (loaded_at.path == self.site.path or is_sibling)


@dataclass(frozen=True)
class Request:
    """A module whose graph is wanted, with what is known of its place.

    path: the module's place in what is being saved, for messages.
    slot: set for every module inside a loaded model.
    replaces: with False, modules that were replaced are taken for the file's.
    """

    module: nn.Module
    example: CallArguments | None
    path: str = ""
    slot: Slot | None = None
    dynamic_batch: bool = False
    replaces: bool = True


@dataclass
class GraphPiece:
    """A module's graph, with paths counted from the module.

    Its inputs are first the arguments: all of them for a loaded module, and the tensors for a user's.
    captured: by their names in the file, its further inputs, which are values around the place where it was loaded.
    is_tied: it is right only at a slot that suits it. It captures values, or has an argument that the file lacks.
    mutated: the arguments that the module changes in place.
    is_edited: it is more than a loaded graph with other values in its weights.
    """

    model: Model
    captured: dict[Value, str] = field(default_factory=dict)
    is_tied: bool = False
    mutated: list[int] = field(default_factory=list)
    is_edited: bool = True


Build = Callable[[Request], GraphPiece]


def absorb(model: Model, piece: Model) -> None:
    """Take on what the nodes of `piece` need. The writer converts those of another standard opset."""
    model.stored += piece.stored
    for domain in {node.domain for node in piece.graph.walk()} & piece.opsets.keys() - {""}:
        if model.opsets.setdefault(domain, piece.opsets[domain]) != piece.opsets[domain]:
            raise refusal(f"its loaded parts use different versions of the domain {domain!r}")


class SharedWeights:
    """Lets the pieces for several calls of one module read one set of weights."""

    def __init__(self) -> None:
        self._leaves: dict[tuple[nn.Module, str, int], Value] = {}

    def move(self, module: nn.Module, graph: Graph, stack: Stack) -> None:
        """Put the graph of one of the module's calls under `stack`, with the weights of its first call."""
        names = {leaf: leaf.name for leaf in graph.leaves() if leaf.is_learned}
        lower_under(graph, stack)
        seen = Counter[str]()  # subgraphs may use a name again
        for leaf in names:
            seen[names[leaf]] += 1
            if (first := self._leaves.setdefault((module, names[leaf], seen[names[leaf]]), leaf)) is not leaf:
                replace_uses(leaf, first)


def halves_to_widen(types: Iterable[int | None]) -> list[torch.dtype]:
    """The half-precision types that the file does not use, and that are saved as float32.

    After `.half()` a module is still saved in its file's types, and so are its new layers.
    """
    in_file = {TORCH_TYPES.get(code or 0) for code in types}
    return [dtype for dtype in (torch.float16, torch.bfloat16) if dtype not in in_file]
