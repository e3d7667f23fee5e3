"""What exporters record about the original model: its modules, and which tensors were its parameters."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnx import ModelProto, NodeProto, StringStringEntryProto, TensorProto

from onnx_mps.ir.data import Provenance
from onnx_mps.ir.names import dotted_path, is_generated

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
SCOPES = "pkg.torch.onnx.name_scopes"
CLASSES = "pkg.torch.onnx.class_hierarchy"
TRACED_CALL = "pkg.torch.onnx.fx_node"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_LITERAL = re.compile(r"Constant(OfShape)?(_\d+)?_output_0$")
# The traced calls that leave a parameter's values as they are. `val` stands for a step inside one call.
REARRANGING = {
    "_to_copy", "_unsafe_view", "alias", "clone", "contiguous", "detach", "expand", "flatten", "numpy_t", "permute",
    "reshape", "squeeze", "t", "to", "transpose", "type_as", "unsqueeze", "val", "view",
}  # fmt: skip


def metadata(properties: Sequence[StringStringEntryProto], key: str) -> str | None:
    return next((entry.value for entry in properties if entry.key == key), None) if properties else None


def quoted(text: str | None) -> list[str]:
    """The names in a list that the dynamo exporter has written as Python does."""
    return re.findall(r"'([^']*)'", text or "")


def scope_of(node: NodeProto) -> str:
    """The dotted path of the module that ran the node, or nothing."""
    if (recorded := metadata(node.metadata_props, SCOPES)) is not None:
        scopes = quoted(recorded)
        return scopes[-2] if len(scopes) > 2 and not scopes[0] else ""
    return dotted_path(node.name.rpartition("/")[0])


def mark_as_constant(tensor: TensorProto) -> None:
    """Record, as the dynamo exporter would, that a tensor was folded from something that is no parameter."""
    tensor.ClearField("metadata_props")
    tensor.metadata_props.add(key=_FOLDED_FROM, value="['constant']")


class ExportRecord:
    """What an exporter has recorded about the origins of a file's tensors.

    `is_parameter` is the dynamo exporter's list of parameters and buffers, and empty for other files.
    """

    def __init__(self, model: ModelProto) -> None:
        signature = metadata(model.graph.metadata_props, _SIGNATURE) or ""
        self.is_parameter = {
            name: kind == "PARAMETER" for kind, name in re.findall(r": (\w+) target='([^']*)'", signature)
        }
        self._targets = dict(re.findall(r"(\w+): \w+ target='([^']*)'", signature))
        self._folded_from = {
            value.name: sources
            for value in ((*model.graph.initializer, *model.graph.value_info) if signature else ())
            if (sources := quoted(metadata(value.metadata_props, _FOLDED_FROM)))
        }

        self.is_from_pytorch = model.producer_name == "pytorch"  # quantisers and optimisers put their own name
        self._initializers = {tensor.name for tensor in model.graph.initializer}

    def state_read_by(self, node: NodeProto) -> list[str]:
        """The parameters and buffers among the arguments of the call that the node was made from."""
        call = metadata(node.metadata_props, TRACED_CALL) or ""
        if node.op_type == "InstanceNormalization" and "group_norm" in call:  # it only standardises
            return []
        return [self._targets[name] for name in re.findall(r"%(\w+)", call) if name in self._targets]

    def folded_steps(self, name: str) -> set[str]:
        """The kinds of call by which the dynamo exporter computed a stored tensor, such as `exp` or `permute`."""
        sources = [*self._folded_from[name], name] if name in self._folded_from else []
        return {re.sub(r"_\d+$", "", source) for source in sources if source not in self.is_parameter}

    def is_folded_from(self, name: str, attribute: str) -> bool:
        """Whether a parameter or a buffer of this name, in any module, went into a stored tensor."""
        return any(source.rpartition(".")[2] == attribute for source in self._folded_from.get(name, ()))

    def is_changed(self, name: str, rank: int) -> bool:
        """Whether a stored tensor was computed from one parameter, and holds other values than that does."""
        parameters = [source for source in self._folded_from.get(name, ()) if self.is_parameter.get(source)]
        if len(parameters) != 1 or name in self.is_parameter:
            return False
        # Whisper's encoder looks up every row of its table, in order.
        is_whole_table = rank == 2 and parameters[0].endswith("encoder.embed_positions.weight")
        return not is_whole_table and not self.folded_steps(name) <= REARRANGING

    def describe(self, name: str, tensor: TensorProto) -> tuple[str, Provenance]:
        """The tensor's original name, and where it came from."""
        if name in self.is_parameter:
            return name, Provenance.PARAMETER if self.is_parameter[name] else Provenance.NO_PARAMETER
        if self.is_parameter:
            sources = self._folded_from.get(name) or quoted(metadata(tensor.metadata_props, _FOLDED_FROM))
            parameters = [source for source in sources if self.is_parameter.get(source)]
            if parameters:
                return parameters[0] if len(parameters) == 1 else name, Provenance.PARAMETER
            return name, Provenance.NO_PARAMETER if sources else Provenance.UNKNOWN
        if _LITERAL.search(name):
            return name, Provenance.LITERAL
        if not self.is_from_pytorch:
            return name, Provenance.UNKNOWN
        if name in self._initializers:
            return name, Provenance.MODULE_STATE
        return name, Provenance.LITERAL if is_generated(name) else Provenance.UNKNOWN
