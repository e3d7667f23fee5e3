"""Restores which weights were one parameter and which were several. PyTorch's exporters lose both.

They store equal parameters once, such as all fresh biases, and a tied matrix twice if one reader transposes it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnx_mps.importer.exporters import mark_as_constant, scope_of
from onnx_mps.importer.file_editor import FileEditor
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import names_read, subgraphs, walk
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.names import is_generated

# Starts the `doc_string` of a tensor that modules of format 1 did not tell from its source.
COPY_OF = "onnx_mps: a copy of "
# Likewise, of a tensor that modules of format 2 did not tell from its source either.
FRESH = "onnx_mps: a fresh weight, stored once with "
# Ends that of an input's default value which has copies. Feeding the input would not reach those.
HAS_COPIES = "onnx_mps: the source of other weights"
_LAYER_STATE = re.compile(r"(weight|bias|gamma|beta|running_mean|running_var)$|ReadVariableOp")
# By operator, the names of the inputs from the second on that a layer may start with all values equal.
_FRESH_SLOTS = {
    "Add": ("bias",), "Mul": ("weight",), "PRelu": ("weight",),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), ("weight", "bias")),
    **dict.fromkeys(("LayerNormalization", "GroupNormalization", "InstanceNormalization"), ("weight", "bias")),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), ("weight",)),
    "BatchNormalization": ("weight", "bias", "running_mean", "running_var"),
}  # fmt: skip


def restore_ties(file: ModelFile) -> None:
    """Edit the file so that each parameter of the original is one stored tensor."""
    ties = _Ties(file)
    if ties.record.is_parameter:
        ties.part_by_arguments()
        if ties.is_from_pytorch:
            ties.join_transposed()
    else:
        if ties.is_from_pytorch:
            ties.part_identities()
        ties.part_remaining_identities()
        if not ties.is_from_pytorch or _was_optimized(file.proto):
            ties.part_fresh_weights()


def _was_optimized(model: ModelProto) -> bool:
    """Whether a TorchScript export has the types that simplifiers add, or onnxruntime's long list of opsets."""
    return bool(model.graph.value_info) or any(entry.domain == "ai.onnx.training" for entry in model.opset_import)


class _Ties(FileEditor):
    def part_identities(self) -> None:
        """Copy a tensor for each further name, which the TorchScript exporter keeps on an Identity node."""
        seconds = [(index, node) for index, node in enumerate(self.graph.node) if self._is_second_name(node)]
        by_scope = {
            (node.input[0], self._scope(name)): name for _, node in seconds for name in (node.input[0], node.output[0])
        }
        for index, node in reversed(seconds):
            # A module's second call has a numbered scope, and folds its weight again.
            call = re.fullmatch(r"(.+)_\d+", self._scope(node.output[0]))
            if call and is_generated(node.output[0]) and (first := by_scope.get((node.input[0], call[1]))):
                node.input[0] = first
            else:
                self._copy(node.input[0], node.output[0])
                del self.graph.node[index]

    def part_remaining_identities(self) -> None:
        """Copy a tensor for each such Identity node that another tool has left, as in optimum's merged decoders.

        Both branches are exports of one model, so nodes of one name read one parameter.
        """
        graphs = [self.graph, *(graph for node in walk(self.graph.node) for graph in subgraphs(node))]
        places: dict[tuple[str, str, int], str] = {}  # by source, the name of a reader and its position
        copies: dict[tuple[str, str], str] = {}  # by source and the original's name
        for graph in graphs:
            seconds = {node.output[0]: node.input[0] for node in graph.node if self._is_second_name(node)}
            for node in graph.node:
                if not node.name.startswith("/"):
                    continue
                for position, name in enumerate(node.input):
                    if name in seconds and not is_generated(name):
                        if (key := (seconds[name], name)) not in copies:
                            # Named as optimum would, since a branch may not define an outer value's name again.
                            copies[key] = self._copy(seconds[name], self.claim(f"{name}_merged_0"), marked=True).name
                        places[seconds[name], node.name, position] = node.input[position] = copies[key]
        for graph in graphs if places else ():
            for node in graph.node:
                for position, name in enumerate(node.input):
                    node.input[position] = places.get((name, node.name, position), name)
            read = {name for node in graph.node for name in names_read(node)} | {value.name for value in graph.output}
            for index, node in reversed(list(enumerate(graph.node))):
                if self._is_second_name(node) and node.output[0] not in read:
                    del graph.node[index]

    def part_fresh_weights(self) -> None:
        """Give each module its own copy of the ones or zeros that an optimiser has stored once for all of them.

        Nothing shows any more that they were several, but new layers are far more common than tied constants.
        """
        for name in [name for name in self.weights if len(self.reads[name]) > 1 and name not in self.inputs]:
            slots = [(node, position) for node, position in self.reads[name] if node.input[position] == name]
            scopes = {scope_of(node) for node, _ in slots}
            places = [(_first_call(scope_of(node), scopes), _fresh_slot(node, position)) for node, position in slots]
            owners = [place for place in dict.fromkeys(places) if all(place)]
            if len(owners) < 2 or not _LAYER_STATE.search(name) or not self._is_uniform(name):
                continue
            first = next((place for place in owners if f".{name}".endswith(f".{'.'.join(place)}")), owners[0])
            copies = {}
            for place in (place for place in owners if place != first):
                copy = self._copy(name, self.claim(".".join(place)))
                copy.doc_string, copies[place] = FRESH + name, copy.name
            for (node, position), place in zip(slots, places):
                node.input[position] = copies.get(place, name)

    def _is_second_name(self, node: NodeProto) -> bool:
        is_identity = node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name)
        return bool(is_identity and node.input and node.output and node.input[0] in self.weights)

    def part_by_arguments(self) -> None:
        """Copy a tensor for each parameter that the dynamo exporter says its readers were traced with."""
        claims = {name: list(self._claims(name)) for name in self.weights if self._is_shared_state(name)}
        for name, wanted in claims.items():
            places = {self.original(self.weights[name]): name}
            for (node, position), target in zip(self.reads[name], wanted):
                is_new = target not in places
                if is_new and target and target not in self.names:
                    places[target] = self._copy(name, target, marked=not self.is_from_pytorch).name
                elif is_new and not target and any(wanted) and self._is_uniform(name) and self.is_from_pytorch:
                    # Such as the ones of a norm without weights, which a fresh scale happened to equal.
                    constant = self._copy(name, self.claim(f"{name}_constant"))
                    mark_as_constant(constant)
                    places[target] = constant.name
                node.input[position] = places.get(target, name)
        if claims and self.is_from_pytorch:
            read = {name for node in self.graph.node for name in names_read(node)}
            for name in claims.keys() - read - self.ports:
                self.remove(self.weights[name])

    def join_transposed(self) -> None:
        """Compute a matrix from its parameter, where the dynamo exporter has stored that transposed too."""
        for name, tensor in list(self.weights.items()):
            original = self.original(tensor)
            matrix = self.weights.get(original)
            if original == name or name in self.inputs or matrix is None or len(tensor.dims) != 2:
                continue
            if tensor.data_type == matrix.data_type and np.array_equal(self.array(tensor), self.array(matrix).T):
                self.compute(tensor, [helper.make_node("Transpose", [original], [name], perm=[1, 0])], None)

    def _claims(self, name: str) -> Iterator[str]:
        """For each reader, the parameter or buffer that it means, or nothing."""
        for node, position in self.reads[name]:
            if node.op_type in ("LSTM", "GRU", "RNN"):  # their weights are joined from several
                yield self.original(self.weights[name])
                continue
            arguments = self.record.state_read_by(node)
            # A linear layer or a norm may have become several nodes, of which the Add has the bias.
            rank = -1 if node.op_type == "Add" else sum(other in self.weights for other in node.input[:position])
            yield arguments[rank] if -len(arguments) <= rank < len(arguments) else ""

    def _is_shared_state(self, name: str) -> bool:
        is_parameter = self.record.describe(name, self.weights[name])[1] is Provenance.PARAMETER
        return len(self.reads[name]) > 1 and (is_parameter or name in self.record.is_parameter)

    def _scope(self, name: str) -> str:
        return next((scope_of(node) for node in self.readers(name) if node.op_type != "Identity"), "")

    def _is_uniform(self, name: str) -> bool:
        array = self.array(self.weights[name]).ravel()
        return bool((array == array[:1]).all())

    def _copy(self, source: str, name: str, marked: bool = False) -> TensorProto:
        self.graph.initializer.append(self.weights[source])
        self.weights[name] = copy = self.graph.initializer[-1]
        copy.name = name
        if marked:
            copy.doc_string = COPY_OF + source
        if source in self.inputs and not self.weights[source].doc_string.endswith(HAS_COPIES):
            self.weights[source].doc_string += HAS_COPIES
        self.names.add(name)
        return copy


def _fresh_slot(node: NodeProto, position: int) -> str:
    """The attribute by which a layer would hold this input, or nothing."""
    slots = _FRESH_SLOTS.get(node.op_type, ())
    index = 0 if node.op_type in ("Add", "Mul") else position - 1
    return slots[index] if 0 <= index < len(slots) else ""


def _first_call(scope: str, scopes: set[str]) -> str:
    """The scope among `scopes` of which this one is a later call, as `block_1.norm` is of `block.norm`, or itself."""
    earlier = (scope[: number.start()] + scope[number.end() :] for number in re.finditer(r"_\d+(?![^.])", scope))
    return next((_first_call(each, scopes) for each in earlier if each in scopes), scope)
