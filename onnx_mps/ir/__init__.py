"""The intermediate representation: graphs, values, element types, and the edits that keep them consistent."""

from onnx_mps.ir.data import Binding, Data, Role
from onnx_mps.ir.editing import constant
from onnx_mps.ir.graph import INTERNAL, Graph, Node, Origin, Value, produced_by

__all__ = ["INTERNAL", "Binding", "Data", "Graph", "Node", "Origin", "Role", "Value", "constant", "produced_by"]
