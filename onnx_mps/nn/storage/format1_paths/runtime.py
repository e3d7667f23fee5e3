"""What pickles of format 1 find at `onnx_mps.runtime`."""

from onnx_mps.ops.control_flow import *  # noqa: F403
from onnx_mps.ops.runtime import *  # noqa: F403
