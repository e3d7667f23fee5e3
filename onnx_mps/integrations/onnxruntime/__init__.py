"""onnxruntime's interface, served by a loaded module: as a class of our own, or patched into onnxruntime's."""
