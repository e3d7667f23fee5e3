"""The graph that passes work on."""

from onnx_mps.graph.core import INTERNAL, Graph, Node, Origin, Value
from onnx_mps.graph.data import Data, Role, Slot
from onnx_mps.graph.editing import Editor, constant, rewrite

__all__ = ["INTERNAL", "Data", "Editor", "Graph", "Node", "Origin", "Role", "Slot", "Value", "constant", "rewrite"]
