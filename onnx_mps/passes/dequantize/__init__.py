"""`load(path, dequantize=True)`: edits a quantised file into the float model that it was made from."""
