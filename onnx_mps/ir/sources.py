"""What a value, node or graph remembers of the file that it was read from, so that it can be written back as it was.

Passes ignore all this. What they add has no source, and the writer makes up the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfoProto

from onnx_mps.ir.data import Data

if TYPE_CHECKING:
    from onnx_mps.ir.graph import Value


class LeafSource(NamedTuple):
    """How the file stored a leaf.

    data: the contents as they were read. The leaf is unchanged while it holds this very object.
    tensor: None for a Constant node that spells out numbers or strings.
    constant: the Constant node that holds it; None for an initializer.
    """

    data: Data
    tensor: TensorProto | None
    constant: NodeProto | None = None


class NodeSource(NamedTuple):
    """How the file spelt a node.

    opset: the version that the file imports.
    attributes: each as it was read, with its proto, which is written again while the node holds that very value.
    """

    proto: NodeProto
    opset: int
    attributes: dict[str, tuple[Any, AttributeProto]]


@dataclass
class GraphSource:
    """How the file spelt a graph.

    proto: gives the graph's name, doc string and metadata, and the order of what it holds.
    listed: what the file lists as inputs, which may include initializers.
    stored: the leaves that this graph defines. unread: those that nothing read, which are kept all the same.
    outputs: the name and type of each output, whichever value comes to give it.
    """

    proto: GraphProto = field(default_factory=GraphProto)
    listed: list[Value] = field(default_factory=list)
    stored: list[Value] = field(default_factory=list)
    unread: set[Value] = field(default_factory=set)
    outputs: list[ValueInfoProto] = field(default_factory=list)
