"""What pickles of format 1 find at `onnx_mps.module`."""

from onnx_mps.nn.module import *  # noqa: F403
