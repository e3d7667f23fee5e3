"""What the two builders of graphs, for loaded modules and for a user's own, ask of each other and give back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from onnx_mps.export.calls import Axis, CallArguments
from onnx_mps.export.editing.call_sites import CallSite
from onnx_mps.export.grafting import converted
from onnx_mps.export.naming import lower_under
from onnx_mps.export.refusal import refusal
from onnx_mps.export.unwrapping import LoadedFrom
from onnx_mps.importer.scopes import Stack
from onnx_mps.ir import Graph, Value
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

    @property
    def arguments(self) -> list[Value]:
        return [formal for formal in self.model.graph.inputs if formal not in self.captured]


Build = Callable[[Request], GraphPiece]


class Grafter:
    """Puts the pieces of modules into one model. Those for several calls of a module read one set of weights."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._leaves: dict[tuple[nn.Module, str, int], Value] = {}

    def graft(
        self, graph: Graph, piece: GraphPiece, module: nn.Module, stack: Stack, given: Sequence[Value | None], cast: str
    ) -> list[Value]:
        """Move the nodes of one call of `module` into `graph`, under `stack`, and give their results.

        given: a value for each of the piece's inputs. cast: the name of the nodes that fit their types.
        """
        inner, opsets = piece.model.graph, piece.model.opsets
        self._move(module, inner, stack)
        self._model.stored += piece.model.stored
        # The writer converts the nodes of another standard opset.
        for domain in {node.domain for node in inner.walk()} & opsets.keys() - {""}:
            if self._model.opsets.setdefault(domain, opsets[domain]) != opsets[domain]:
                raise refusal(f"its loaded parts use different versions of the domain {domain!r}")
        for formal, actual in zip(inner.inputs, given):
            if actual is not None and formal.users:
                replace_uses(formal, converted(graph, actual, formal.dtype, cast))
        graph.nodes += inner.nodes
        for value in inner.outputs:
            value.users.pop(inner, None)
        return inner.outputs

    def _move(self, module: nn.Module, graph: Graph, stack: Stack) -> None:
        """Put the graph of one of the module's calls under `stack`, with the weights of its first call."""
        names = {leaf: leaf.name for leaf in graph.leaves() if leaf.is_learned}
        lower_under(graph, stack)
        seen = Counter[str]()  # subgraphs may use a name again
        for leaf in names:
            seen[names[leaf]] += 1
            if (first := self._leaves.setdefault((module, names[leaf], seen[names[leaf]]), leaf)) is not leaf:
                replace_uses(leaf, first)
