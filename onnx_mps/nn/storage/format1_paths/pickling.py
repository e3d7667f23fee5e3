"""What pickles of format 1 find at `onnx_mps.pickling`."""

from onnx_mps.nn.storage.pickling import *  # noqa: F403
