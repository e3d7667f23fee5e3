"""A device called "mps" that computes with CPU kernels, under the rules of a Mac."""
