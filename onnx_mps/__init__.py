"""Load an ONNX file as a real PyTorch module."""
