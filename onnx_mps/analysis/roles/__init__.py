"""Tells learned weights from the other tensors in a file: exponents, masks, tables, statistics.

Only the dynamo exporter records the difference. Otherwise it follows from who reads a tensor and from its values.
"""

from __future__ import annotations

from onnx_mps.analysis.roles.convention import conventional_role
from onnx_mps.analysis.roles.evidence import Evidence
from onnx_mps.analysis.roles.uses import reads_of
from onnx_mps.ir import Graph


def assign_roles(graph: Graph) -> None:
    """Make each of the file's tensors a Parameter, a buffer or a constant."""
    for value in graph.leaves():
        data = value.data
        if data is not None and data.bindings and data.size:
            reads = list(reads_of(value))
            data.role = Evidence(value, data, reads).corrected(conventional_role(data, reads))
