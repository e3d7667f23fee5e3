"""What pickles of format 1 find at `onnx_mps.pickling`."""
