"""onnxruntime's interface, served by a loaded module."""
