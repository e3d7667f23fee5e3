"""The operators of ONNX's default domain, one file a family."""
