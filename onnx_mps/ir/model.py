"""A graph together with the rest of its file."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx import FunctionProto, ModelProto

from onnx_mps.ir.graph import Graph, Value


@dataclass
class Model:
    """A graph, with all else that its file holds.

    header: gives the producer, doc string and metadata. Its graph and functions are not read.
    opsets: the version of each domain. The writer converts nodes of other versions.
    functions: those that the graph's nodes call.
    stored: every tensor of the file as a leaf, by site, those in functions and attributes included.
    """

    graph: Graph
    header: ModelProto
    opsets: dict[str, int]
    functions: list[FunctionProto] = field(default_factory=list)
    stored: list[Value] = field(default_factory=list)
