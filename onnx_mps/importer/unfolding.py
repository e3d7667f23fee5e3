"""Takes back what exporters fold into a parameter, where the values show exactly what it was.

Otherwise each copy of a repeated value would train by itself, and gradients would differ from the original's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnx_mps.importer.exporters import ExportRecord, scope_of
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.tensors import tensor_data
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS

# The `doc_string` of the node that gives what the file had stored.
UNFOLDED = "onnx_mps: unfolded from a stored tensor"
TABLE, INDEX = "relative_position_bias_table", "relative_position_index"

_Unfolded = tuple[dict[str, np.ndarray], list[NodeProto]]


def unfold_parameters(file: ModelFile) -> None:
    graph, record = file.proto.graph, ExportRecord(file.proto)
    listed = {value.name for value in (*graph.input, *graph.output)}
    taken = listed | {tensor.name for tensor in graph.initializer} | {n for node in graph.node for n in node.output}
    readers = {name: node for node in graph.node for name in node.input}
    opset = max((entry.version for entry in file.proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        name, reader = tensor.name, readers.get(tensor.name)
        if tensor.data_type not in CONVERTIBLE_FLOATS or reader is None or name in listed or opset < 9:
            continue
        original, steps = record.describe(name, tensor)[0], record.folded_steps(name)
        unfolded = None
        if "expand" in steps and original != name and not record.is_changed(name, len(tensor.dims)):
            unfolded = _unfold_rows(name, original, tensor_data(tensor, file).array)
        elif _may_be_position_bias(tensor, reader) and (original.endswith(TABLE) or name.startswith("onnx::Add")):
            table = original if original != name else f"{scope_of(reader)}.{TABLE}".lstrip(".")
            unfolded = _unfold_position_bias(name, table, tensor_data(tensor, file).array)
        if unfolded is None:
            continue
        arrays, nodes = unfolded
        new_names = {*arrays, *(node.output[0] for node in nodes[:-1])}
        if taken.isdisjoint(new_names):
            taken |= new_names
            del graph.initializer[position]
            graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in arrays.items())
            nodes[-1].doc_string = UNFOLDED
            for index, node in enumerate(nodes):
                _run_beside(node, reader)
                graph.node.insert(index, node)


def _run_beside(node: NodeProto, reader: NodeProto) -> None:
    """Put a new node into the module of `reader`, whichever way the exporter records that."""
    node.name = f"{reader.name}_{node.op_type}_{node.output[0].replace('/', '_')}"
    node.metadata_props.extend(entry for entry in reader.metadata_props if not entry.key.endswith("fx_node"))


def _unfold_rows(name: str, original: str, array: np.ndarray) -> _Unfolded | None:
    """Unfold a class token that was repeated for each sample of the example's batch."""
    if array.ndim < 2 or len(array) < 2 or not (array == array[:1]).all():
        return None
    arrays = {original: array[:1], f"{name}_shape": np.array(array.shape, np.int64)}
    return arrays, [helper.make_node("Expand", list(arrays), [name])]


def _may_be_position_bias(tensor: TensorProto, reader: NodeProto) -> bool:
    dims = tensor.dims
    return reader.op_type == "Add" and len(dims) == 4 and dims[0] == 1 and dims[1] > 0 and dims[2] == dims[3] >= 4


def _unfold_position_bias(name: str, table_name: str, array: np.ndarray) -> _Unfolded | None:
    """Unfold Swin's or BEiT's bias of each pair of patches into a table by their offset, with a column per head."""
    _, heads, count, _ = array.shape
    pairs = array.reshape(heads, -1).T
    for index in _position_indices(count):
        table = np.zeros((index.max() + 1, heads), array.dtype)
        table[index] = pairs
        if table[index].tobytes() == pairs.tobytes() and _looks_learned(table):
            index_name, shape = table_name.removesuffix(TABLE) + INDEX, f"{name}_shape"
            arrays = {table_name: table, index_name: index, shape: np.array([1, count, count, heads], np.int64)}
            return arrays, [
                helper.make_node("Gather", [table_name, index_name], [f"{name}_pairs"]),
                helper.make_node("Reshape", [f"{name}_pairs", shape], [f"{name}_grid"]),
                helper.make_node("Transpose", [f"{name}_grid"], [name], perm=[0, 3, 1, 2]),
            ]
    return None


def _looks_learned(table: np.ndarray) -> bool:
    """Whether a table of biases by offset seems to have been a parameter.

    Masks and ALiBi's distances also depend on the offset alone, but repeat their values. A new table is zero.
    """
    first = table[:32, 0].astype(np.float32)
    return (table.shape[1] > 1 and not table.any()) or 4 * len(np.unique(np.abs(first))) > 3 * len(first)


def _position_indices(count: int) -> Iterator[np.ndarray]:
    """For each window that has so many patches, with or without a class token, the table's row for each pair."""
    for has_token in (False, True):
        patches = count - has_token
        heights = [height for height in range(2, patches // 2 + 1) if patches % height == 0]
        for height in sorted(heights, key=lambda height: abs(height - math.sqrt(patches)))[:4]:
            width = patches // height
            rows, columns = np.divmod(np.arange(patches, dtype=np.int64), width)
            index = (rows[:, None] - rows + height - 1) * (2 * width - 1) + columns[:, None] - columns + width - 1
            if has_token:
                # Three more rows: from the token, to the token, and from it to itself.
                first = index.max() + 1
                index = np.pad(index, ((1, 0), (1, 0)))
                index[0, :], index[:, 0], index[0, 0] = first, first + 1, first + 2
            yield index.ravel()
