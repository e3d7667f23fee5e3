"""What pickles of format 1 find at `onnx_mps.layers`."""

from onnx_mps.nn.containers import Group as Scope
from onnx_mps.nn.containers import GroupList as ScopeList
from onnx_mps.nn.storage.format1.transplant import BoundForward

__all__ = ["BoundForward", "Scope", "ScopeList"]

# Only ever handed to `BoundForward`, which does not need them.
linear_forward = conv_forward = conv_transpose_forward = embedding_forward = None
batch_norm_forward = layer_norm_forward = group_norm_forward = prelu_forward = None
