"""Gives a decoder from onnxruntime-genai's model builder the layers, names and blocks of its original.

The builder joins the query, key and value projections into one product, and on request gate and up too. `load` splits
each such product in the file, into one for each projection and a Concat. Saving joins them again where it can.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.writer import rewrite_file
from onnx_mps.ir import Data, Graph, Node, Origin, Value
from onnx_mps.ir.editing import replace_uses, set_inputs
from onnx_mps.ir.names import FOLDED
from onnx_mps.passes.unfuse import unfuse_layers
from onnx_mps.passes.weights import weight_view

PROJECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

_JOINED = re.compile(r"/model/layers\.\d+/(?:attn/(?=qkv)|mlp/(?=gate))(qkv_proj|gate_up_proj)/(MatMul|Add|Concat)\w*")
_ATTENTION = re.compile(r"/model/layers\.\d+/attn/\w*Attention")
_GROUPED_ATTENTION, _NBITS = "com.microsoft.GroupQueryAttention", "com.microsoft.MatMulNBits"
_PART = "/part"
_GROUP_INDEX = 4  # the input of MatMulNBits that has an entry for each input feature, and so is not split

# The builder's steps of a path, and the original's.
_RENAMED = [
    (re.compile(r"^model\.layers\.\d+\.final_norm_layernorm\b"), "model.norm"),
    (re.compile(r"^(model\.layers\.\d+)\.attn\b"), r"\1.self_attn"),
    (re.compile(r"(?<=\.linear_attn\.)(qkv|z|b|a)_proj\b"), r"in_proj_\1"),
    (re.compile(r"(?<=_norm)\.layernorm\b"), ""),
]
# Scopes that only the builder has. Their nodes belong to the module around them.
_MADE_UP = re.compile(
    r"\.(\w+_reformat|[qk]_rotary|([kv]_proj\.)?repeat_kv|q_gate|residual_(add|mul)|ffn_combine|layer_scalar|square|softcap|prune)\b.*"
    r"|(?<=self_attn)\.gate$"
)
_FIRST_NORMS = ("input_layernorm", "operator_layernorm", "final_norm_layernorm")


def split_projections(file: ModelFile) -> None:
    """Edit the file, so that each joined projection has a product, and weights, of its own."""
    if not any(_JOINED.fullmatch(node.name) and node.op_type != "Concat" for node in file.proto.graph.node):
        return
    model = import_model(file)
    rewrite(model.graph, _split)
    rewrite_file(file, model)


def _split(last: Node, editor: Editor) -> None:
    match, steps = _JOINED.fullmatch(last.origins[0].name), _projection(last.output)
    if not match or not steps or not (widths := _widths(last.output)) or len(widths) != len(PROJECTIONS[match[1]]):
        return
    total = sum(widths)
    if any(value.data.shape[_axis(step)] % total for step in steps for value in _tensors(step) if value.data):
        return
    parts = []
    for name, bounds in zip(PROJECTIONS[match[1]], pairwise([0, *accumulate(widths)])):
        x = steps[0].inputs[0]
        for step in steps:
            tensors = {value: _rows(value, _axis(step), bounds, total) for value in _tensors(step)}
            x = _add_like(step, editor, x, tensors, bounds[1] - bounds[0], match[1], name)
        parts.append(x)
    origin = last.origins[0]
    editor.become("Concat", *parts, axis=-1)
    last.origins, last.source = [Origin(f"{origin.name.rpartition('/')[0]}/Concat", "Concat", origin.output)], None


def _projection(result: Value) -> list[Node]:
    """The product with stored weights that gives the value, followed by the Add of its bias if there is one."""
    steps = [result.producer] if result.producer else []
    if steps and steps[0].kind == "Add":
        product = steps[0].present_inputs[0]
        steps = [product.producer, *steps] if product.producer and product.only_user else []
    if not steps or steps[0].kind not in ("MatMul", _NBITS):
        return []
    are_stored = all(value.data and value.rank and value.only_user for step in steps for value in _tensors(step))
    return steps if are_stored else []


def _tensors(step: Node) -> list[Value]:
    """The inputs of a projection's node that have an entry, or several, for each output feature."""
    return [value for position, value in enumerate(step.inputs) if value and position not in (0, _GROUP_INDEX)]


def _axis(step: Node) -> int:
    return -1 if step.kind != _NBITS else 0


def _widths(joined: Value) -> list[int]:
    """The widths of the projections, as the node that takes them apart shows them."""
    reader, total = joined.only_user, (joined.shape or (None,))[-1]
    if reader is None or reader.inputs[0] is not joined or not isinstance(total, int):
        return []
    if reader.kind == _GROUPED_ATTENTION and reader.input(1) is None:
        heads = [reader.attributes["num_heads"], *[reader.attributes["kv_num_heads"]] * 2]
        return [] if total % sum(heads) else [count * total // sum(heads) for count in heads]
    if reader.kind == "Split" and reader.attributes.get("axis", 0) in (-1, (joined.rank or 0) - 1):
        count = len(reader.outputs)
        widths = reader.argument("split", 1, [total // count] * count)
        return list(widths) if isinstance(widths, list | tuple) and sum(widths) == total else []
    return []


def _rows(value: Value, axis: int, bounds: tuple[int, int], total: int) -> Data:
    """The part of a stored tensor that belongs to the output features within `bounds`."""
    data = value.data
    assert data
    start, stop = (bound * data.shape[axis] // total for bound in bounds)
    shape = list(data.shape)
    shape[axis] = stop - start
    return Data(data.onnx_type, tuple(shape), lambda: data.read().narrow(axis, start, stop - start).contiguous())


def _add_like(
    step: Node, editor: Editor, x: Value | None, tensors: dict[Value, Data], width: int, old: str, new: str
) -> Value:
    """Add a copy of a projection's node with other tensors, and with `new` in place of `old` in all names."""
    inputs = [
        Value(value.name.replace(old, new), data=tensors[value]) if value in tensors else value
        for value in step.inputs[1:]
    ]
    result = editor.add(step.kind, x, *inputs, **step.attributes | ({"N": width} if step.kind == _NBITS else {}))
    # The builder has given a part's plain name to the output of a Split.
    result.name = step.output.name.removesuffix(_PART).replace(old, new) + (_PART if old in PROJECTIONS else "")
    node = result.producer
    assert node
    node.opset, node.origins = step.opset, [Origin(step.origins[0].name.replace(old, new), step.op, result.name)]
    return result


def join_projections(graph: Graph) -> None:
    """Undo `split_projections`, except where a projection has been replaced or has gained an adapter's branch."""
    rewrite(graph, _join)


def _join(concat: Node, editor: Editor) -> None:
    match = _JOINED.fullmatch(concat.origins[0].name) if concat.kind == "Concat" and concat.origins else None
    parts = [_projection(value) for value in concat.present_inputs if value.only_user] if match else []
    if not match or len(parts) != len(concat.inputs) or not parts[0] or len({_form(part) for part in parts}) > 1:
        return
    x = parts[0][0].inputs[0]
    for steps in zip(*parts):
        first, columns = steps[0], zip(*map(_tensors, steps))
        tensors = {values[0]: _concatenated(values, _axis(first)) for values in columns}
        width = sum(step.attributes.get("N", 0) for step in steps)
        x = _add_like(first, editor, x, tensors, width, PROJECTIONS[match[1]][0], match[1])
    assert x and x.producer
    editor.become_as(x)
    concat.origins = x.producer.origins


def _form(steps: list[Node]) -> str:
    """All that must be equal for projections to be joined."""
    settings = [
        (step.kind, step.attributes | {"N": 0}, step.input_types, id(step.input(_GROUP_INDEX))) for step in steps
    ]
    return repr([settings, [id(step.inputs[0]) for step in steps[:1]]])


def _concatenated(values: Sequence[Value], axis: int) -> Data:
    parts = [value.data for value in values if value.data]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Data(
        parts[0].onnx_type, tuple(shape), lambda: torch.cat([x.read() for x in parts], axis), role=parts[0].role
    )


def is_built_by_genai(graph: Graph) -> bool:
    """Whether onnxruntime-genai's builder wrote the graph.

    Its attention nodes tell, since tools that edit a file put their own name on it.
    """
    return any(node.domain and _ATTENTION.fullmatch(node.origins[0].name) for node in graph.nodes)


def restore_decoder(graph: Graph) -> None:
    """Give nodes and weights the original's paths, and hand each projection straight to its reader."""
    rewrite(graph, _bypass_concat)
    rewrite(graph, _share_embedding)
    unfuse_layers(graph)
    for node in graph.walk():
        if node.op == "Add" and ".Skip" in node.origins[0].op:
            node.scope = _layer_of_residual(node.scope)
        node.scope = _original_path(node.scope)
        if node.origins[0].name.startswith("/"):
            node.stack = tuple(path for path in accumulate(node.scope.split("."), "{}.{}".format) if _is_called(path))
        _name_weights(node)
    for data in (leaf.data for leaf in graph.leaves() if leaf.data) if adds_one_to_norms(graph) else ():
        if data.name.endswith("norm.weight") and ".linear_attn." not in data.name:
            data.name += FOLDED


def adds_one_to_norms(graph: Graph) -> bool:
    """Whether the builder has stored the norms' scales as `1 + weight`, as for Qwen3.5 and Nemotron."""
    scopes = {step for node in graph.nodes for step in node.origins[0].name.split("/")}
    is_nemotron = "square" in scopes and any(node.op == "LayerNormalization" for node in graph.nodes)
    return is_built_by_genai(graph) and ("linear_attn" in scopes or is_nemotron)


def _bypass_concat(reader: Node, editor: Editor) -> None:
    joined = reader.input(0)
    concat = joined and joined.producer
    if not joined or not concat or concat.kind != "Concat" or not _JOINED.fullmatch(concat.origins[0].name):
        return
    parts = concat.present_inputs
    if _widths(joined) != [(value.shape or (None,))[-1] for value in parts]:
        return
    if reader.kind == "Split":
        editor.forward(*parts)
    else:
        set_inputs(reader, [*parts, *reader.inputs[3:]])


def _share_embedding(transpose: Node, editor: Editor) -> None:
    """Store a tied embedding as its two layers want it. The file has the head's matrix, and transposes that."""
    if transpose.origins[0].name != "/model/embed_tokens/Transpose" or weight_view(transpose.output) is None:
        return
    matrix = transpose.present_inputs[0]
    if matrix.data is None or not matrix.is_learned:
        return
    table = Value(matrix.name, data=matrix.data.laid_out(matrix.data.shape[::-1], transposed=True))
    replace_uses(matrix, editor.add("Transpose", table, perm=(1, 0)))
    editor.forward(table)


def _layer_of_residual(norm: str) -> str:
    """Find the decoder layer that a residual sum belongs to.

    The builder fuses each residual sum into the next norm, which may be the first of the following layer.
    """
    match = re.fullmatch(r"model\.layers\.(\d+)\.(\w+)", norm)
    return f"model.layers.{max(int(match[1]) - (match[2] in _FIRST_NORMS), 0)}" if match else norm


def _original_path(path: str) -> str:
    for pattern, replacement in _RENAMED:
        path = pattern.sub(replacement, path)
    return _MADE_UP.sub("", path)


def _is_called(path: str) -> bool:
    return path not in ("", "model.layers")


def _name_weights(node: Node) -> None:
    """Give the weights the original's names.

    The builder names a layer's tensors after its nodes, such as `q_proj.MatMul.weight` and `q_proj.Add.bias`.
    """
    for data in (value.data for value in node.present_inputs if value.data and not value.is_constant):
        data.name = re.sub(r"\.(MatMul|Add)\.(weight|bias)$", r".\2", data.name)
        for pattern, replacement in _RENAMED:
            data.name = pattern.sub(replacement, data.name)
