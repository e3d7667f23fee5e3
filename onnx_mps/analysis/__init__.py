"""Types and sizes, roles of tensors, placement and support. Analyses read a graph and never change it."""

import onnx_mps.ops  # noqa: F401 - fills the table in which nodes find their operators
