"""What pickles of format 1 find at `onnx_mps.layers`."""

from onnx_mps.nn.layers.stock import *  # noqa: F403
