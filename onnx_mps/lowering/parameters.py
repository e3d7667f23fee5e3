"""Gives a parameter back its own shape and values, where an exporter has stored the result of a simple step on it.

The module then holds the parameter and takes that step itself. Its binding says how to get the file's tensor again.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import NamedTuple

from onnx.helper import tensor_dtype_to_np_dtype

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.importer.exporters import REARRANGING, ExportRecord
from onnx_mps.ir import Graph, Node, Value, constant
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.names import FOLDED
from onnx_mps.lowering.layer_specs import layer_spec
from onnx_mps.passes.genai import adds_one_to_norms

_ADDCMUL = {"tmp", "value", "value_cast"}  # how the dynamo exporter spells that call's factor of one


class _OriginalParameter(NamedTuple):
    """The original's parameter behind a stored tensor, which is that parameter, reshaped, plus `offset`."""

    name: str
    shape: tuple[int, ...]
    offset: int = 0


def restore_parameters(graph: Graph, record: ExportRecord, trainable: bool) -> None:
    """Give each such parameter its own shape and values.

    A frozen module keeps `1 + weight` as it is stored, since adding the one would cost it a launch.
    """
    parents = {node.scope.rpartition(".")[0] for node in graph.walk()}
    adds_one = _is_gemma(graph) or adds_one_to_norms(graph)
    restored: dict[Value, Value] = {}
    for leaf in graph.leaves():
        readers = [user for user in leaf.users if isinstance(user, Node)]
        if not leaf.data or not leaf.is_learned or len(leaf.data.bindings) != 1 or len(readers) != len(leaf.users):
            continue
        parameter = _offset_scale(leaf, record, adds_one) if trainable else None
        if parameter is None and not leaf.data.bindings[0].transposed and not any(map(layer_spec, readers)):
            parameter = _whole_table(leaf, record) or _vector(leaf, readers[0], record, parents)
        if parameter:
            restored[leaf] = _leaf_of(parameter, leaf)

    def visit(node: Node, editor: Editor) -> None:
        if not restored.keys().isdisjoint(node.inputs):
            set_inputs(node, [_as_stored(restored[x], x, node, editor) if x in restored else x for x in node.inputs])

    if restored:
        rewrite(graph, visit)


def _is_gemma(graph: Graph) -> bool:
    """Whether the model is a Gemma whose norms add one. Only the dynamo exporter records such a step.

    The family scales its embeddings by the root of their width. Its members that normalise values add nothing.
    """
    nodes = list(graph.walk())
    scopes = {node.scope.rpartition(".")[2] for node in nodes}
    if "input_layernorm" not in scopes or "v_norm" in scopes:
        return False
    for node in (node for node in nodes if node.op == "Mul"):
        factors = [x.data.array.item() for x in node.present_inputs if x.is_constant and x.data and x.data.size == 1]
        lookups = [x for x in node.present_inputs if x.producer and x.producer.scope.endswith("embed_tokens")]
        width = (node.output.shape or (None,))[-1] if factors and lookups else None
        if isinstance(width, int) and math.isclose(float(factors[0]) ** 2, width, rel_tol=0.02):
            return True
    return False


def _offset_scale(leaf: Value, record: ExportRecord, adds_one: bool) -> _OriginalParameter | None:
    """A norm's scale that is stored as `1 + weight`, as Gemma's is."""
    assert leaf.data
    if leaf.rank != 1 or not re.search(rf"norm\w*\.weight{FOLDED}$", leaf.data.name):
        return None
    is_sum = adds_one or record.folded_steps(leaf.name) - REARRANGING - {"scalar_tensor_default"} == {"add"}
    return _OriginalParameter(leaf.data.name.removesuffix(FOLDED), leaf.data.shape, 1) if is_sum else None


def _whole_table(leaf: Value, record: ExportRecord) -> _OriginalParameter | None:
    """A table of positions of which every row was looked up in order, as in CLIP's vision model."""
    assert leaf.data
    name, shape = leaf.data.name, leaf.data.shape
    is_looked_up = record.folded_steps(leaf.name) == {"embedding"} and record.is_folded_from(leaf.name, "position_ids")
    is_whole = is_looked_up and len(shape) == 3 and shape[0] == 1 and name.endswith(FOLDED)
    return _OriginalParameter(name.removesuffix(FOLDED), shape[1:]) if is_whole else None


def _vector(leaf: Value, reader: Node, record: ExportRecord, parents: set[str]) -> _OriginalParameter | None:
    """A vector that was given axes of size one, to broadcast over the channels of an image."""
    assert leaf.data
    name, shape, steps = leaf.data.name, leaf.data.shape, record.folded_steps(leaf.name)
    if len(shape) < 2 or not 1 < leaf.data.size == max(shape) or reader.op not in ("Mul", "Add", "AddProduct"):
        return None
    is_response_norm = reader.scope.endswith(".grn")
    if name != leaf.name and steps & {"view", "reshape", "unsqueeze", "val"} and "expand" not in steps:
        is_unchanged = not name.endswith(FOLDED) or (is_response_norm and steps - REARRANGING <= _ADDCMUL)
        return _OriginalParameter(name.removesuffix(FOLDED), (max(shape),)) if is_unchanged else None
    # TorchScript drops the name. Elsewhere than in ConvNeXt's blocks, such a tensor may be computed from several.
    if len(shape) == 4 and re.fullmatch(r"onnx::(Mul|Add)_\d+", name):
        if is_response_norm:
            return _OriginalParameter(f"{reader.scope}.{'weight' if 'Mul' in name else 'bias'}", (max(shape),))
        if "Mul" in name and reader.scope and reader.scope in parents:
            return _OriginalParameter(f"{reader.scope}.gamma", (max(shape),))
    return None


def _leaf_of(parameter: _OriginalParameter, stored: Value) -> Value:
    assert stored.data
    data = stored.data.laid_out(parameter.shape, transposed=False)
    binding = data.bindings[0]._replace(offset=parameter.offset)
    read = (lambda: data.read() - parameter.offset) if parameter.offset else data.read
    return Value("", data=replace(data, name=parameter.name, read=read, bindings=(binding,)))


def _as_stored(parameter: Value, stored: Value, reader: Node, editor: Editor) -> Value:
    assert parameter.data and stored.data
    if offset := parameter.data.bindings[0].offset:
        return editor.add("Add", parameter, constant(offset, tensor_dtype_to_np_dtype(stored.data.onnx_type)))
    # Where a sum broadcasts it anyway, a view must not be taken: with one sample, torch would keep a view of the sum's
    # gradient as `.grad`, in memory that a class token's `.grad` shares.
    ranks = [value.rank or 0 for value in reader.present_inputs if not value.data]
    is_leading = stored.data.shape[-len(parameter.shape or ()) :] == parameter.shape
    if reader.kind == "Add" and is_leading and max(ranks, default=0) >= len(stored.data.shape):
        return parameter
    return editor.add("Reshape", parameter, constant(stored.data.shape, "int64"))
