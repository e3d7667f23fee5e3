"""The com.microsoft operators that onnxruntime's tools write."""
