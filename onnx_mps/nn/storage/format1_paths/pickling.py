"""What pickles of format 1 find at `onnx_mps.pickling`."""

from onnx_mps.nn.storage.tables import Step

__all__ = ["Step"]
