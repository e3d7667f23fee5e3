"""Takes back what exporters fold into a parameter, where the values show exactly what it was.

Otherwise each copy of a repeated value would train by itself, and gradients would differ from the original's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from itertools import permutations

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnx_mps.importer.exporters import REARRANGING, scope_of
from onnx_mps.importer.file_editor import FileEditor
from onnx_mps.importer.files import ModelFile
from onnx_mps.ir.names import FOLDED

# The `doc_string` of the node that gives what the file had stored.
UNFOLDED = "onnx_mps: unfolded from a stored tensor"
TABLE, INDEX = "relative_position_bias_table", "relative_position_index"

_Unfolded = tuple[dict[str, np.ndarray], list[NodeProto]]
# By the dynamo exporter's name for a step: its operator, and what it computes. One with two operands starts with 1.
_STEPS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "add": ("Add", lambda x: 1 + x), "sub": ("Sub", lambda x: 1 - x), "rsub": ("Sub", lambda x: 1 - x),
    "neg": ("Neg", np.negative), "reciprocal": ("Reciprocal", np.reciprocal), "sqrt": ("Sqrt", np.sqrt),
    "exp": ("Exp", np.exp), "log": ("Log", np.log), "tanh": ("Tanh", np.tanh), "abs": ("Abs", np.abs),
    "sigmoid": ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
}  # fmt: skip
_MOST_STEPS = 3
_NO_ARITHMETIC = REARRANGING | {"scalar_tensor_default"}


def unfold_parameters(file: ModelFile, kept_apart: Collection[str] = ()) -> None:
    """Compute from its parameter each stored tensor that shows how an exporter made it.

    kept_apart: names or patterns of folded tensors that are to stay as they are.
    """
    editor = FileEditor(file)
    if any(entry.version >= 9 for entry in file.proto.opset_import if entry.domain in ("", "ai.onnx")):
        for tensor in reversed(list(editor.weights.values())):
            _unfold_repeats(editor, tensor)
    _join_standardised_kernels(editor)
    _derive_forms(editor, kept_apart)


def _unfold_repeats(editor: FileEditor, tensor: TensorProto) -> None:
    """Compute a tensor that repeats a parameter's values: a class token, or a bias by relative position."""
    name, readers, record = tensor.name, editor.readers(tensor.name), editor.record
    if not readers or name in editor.ports:
        return
    original, unfolded = editor.original(tensor), None
    if "expand" in record.folded_steps(name) and original != name and not record.is_changed(name, len(tensor.dims)):
        unfolded = _unfold_rows(name, original, editor.array(tensor))
    elif _may_be_position_bias(tensor, readers[-1]) and (original.endswith(TABLE) or name.startswith("onnx::Add")):
        table = original if original != name else f"{scope_of(readers[-1])}.{TABLE}".lstrip(".")
        unfolded = _unfold_position_bias(name, table, editor.array(tensor))
    if unfolded is None:
        return
    arrays, nodes = unfolded
    if editor.names.isdisjoint(new_names := {*arrays, *(node.output[0] for node in nodes[:-1])}):
        editor.names |= new_names
        editor.graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in arrays.items())
        nodes[-1].doc_string = UNFOLDED
        editor.compute(tensor, nodes, readers[-1])


def _join_standardised_kernels(editor: FileEditor) -> None:
    """Compute a kernel that a BatchNorm standardises, as in BiT and NFNet, from the copy that gives its statistics.

    The TorchScript exporter stores it twice. Only that copy is taken for a weight, and no gradient would reach it.
    """
    graph = editor.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    means = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ReduceMean"}
    for node in [node for node in graph.node if node.op_type == "BatchNormalization" and len(node.input) == 5]:
        kernel, copy = stored.get(node.input[0]), stored.get(means.get(node.input[3], ""))
        if kernel is None or copy is None or len(copy.dims) != 3 or kernel.name in editor.inputs:
            continue
        if np.array_equal(editor.array(kernel), editor.array(copy).transpose(0, 2, 1)):
            step = helper.make_node("Transpose", [copy.name], [kernel.name], perm=[0, 2, 1])
            # At the node's own place, or the layers' order would change.
            editor.compute(stored.pop(kernel.name), [step], node, list(graph.node).index(node))


def _derive_forms(editor: FileEditor, kept_apart: Collection[str]) -> None:
    """Compute `exp(log_std)` from `log_std`, where the dynamo exporter has stored both, so that they train as one."""
    record, forms = editor.record, defaultdict(list)
    for tensor in editor.graph.initializer if record.is_parameter else ():
        if record.is_parameter.get(original := editor.original(tensor)):
            forms[original].append(tensor)
    for original, tensors in forms.items():
        if len(tensors) < 2 or any(fnmatchcase(original + FOLDED, pattern) for pattern in kept_apart):
            continue
        base, *others = sorted(tensors, key=lambda tensor: len(record.folded_steps(tensor.name) - _NO_ARITHMETIC))
        for tensor in (each for each in others if each.name not in editor.ports and each.data_type == base.data_type):
            steps = record.folded_steps(tensor.name) - record.folded_steps(base.name) - _NO_ARITHMETIC
            readers, result = editor.readers(tensor.name), editor.array(tensor)
            if readers and (operators := _operators_between(editor.array(base), result, steps)):
                editor.compute(tensor, _chain(base.name, tensor.name, operators, result), readers[0])


def _operators_between(source: np.ndarray, result: np.ndarray, steps: set[str]) -> list[str]:
    """The operators of the recorded steps, in an order that gives `result`. Nothing if there is none."""
    # `1 / x` is traced as a reciprocal times 1, and its `x + 1e-9` as a sum that changes next to nothing.
    is_reciprocal = steps - {"mul", "add"} == {"reciprocal"}
    choices = [steps - {"mul"}, {"reciprocal"}] if is_reciprocal else [steps]
    for choice in choices if source.size == result.size else ():
        for order in permutations(sorted(choice)) if choice <= _STEPS.keys() and len(choice) <= _MOST_STEPS else ():
            values = source.astype(np.float64).reshape(result.shape)
            with np.errstate(all="ignore"):
                for step in order:
                    values = _STEPS[step][1](values)
            if np.allclose(values, result, 1e-5, 1e-7):
                return [_STEPS[step][0] for step in order]
    return []


def _chain(source: str, name: str, operators: list[str], result: np.ndarray) -> Iterator[NodeProto]:
    """The nodes that apply the operators to `source` in turn, and give that the name and shape of `result`."""
    one, shape = f"{name}_one", f"{name}_shape"
    if {"Add", "Sub"}.intersection(operators):
        yield helper.make_node("Constant", [], [one], value=numpy_helper.from_array(np.ones((), result.dtype)))
    yield helper.make_node("Constant", [], [shape], value=numpy_helper.from_array(np.array(result.shape, np.int64)))
    for operator in operators:
        inputs, source = [one, source] if operator in ("Add", "Sub") else [source], f"{name}_{operator}"
        yield helper.make_node(operator, inputs, [source])
    yield helper.make_node("Reshape", [source, shape], [name])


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
