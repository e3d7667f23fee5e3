"""What pickles of format 1 find at `onnx_mps.module`."""

from onnx_mps.nn.storage.format1.modules import Unopened as empty_module

__all__ = ["empty_module"]
