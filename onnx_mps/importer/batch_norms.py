"""Puts back the BatchNorms that an exporter has folded into convolutions, since a deep network trains badly without.

Each comes back as a node that computes the identity. `nn/layers/batch_norms/` gives its layer statistics when training
starts, and `export/editing/restored.py` folds it away again.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_mps.importer.exporters import CLASSES, SCOPES, TRACED_CALL, metadata, quoted, scope_of
from onnx_mps.importer.file_editor import FileEditor
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import in_execution_order
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS

# The `doc_string` of a node that the file did not have, and of its tensors.
RESTORED = "onnx_mps: restored for training"

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_STATE = ("weight", "bias", "running_mean", "running_var")
_FOLDED_NAME = re.compile(r"(onnx::Conv_)?(\d+)")
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax")
_NORMS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization")
_RECTIFIERS = ("Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish")


class _Norm(NamedTuple):
    """A BatchNorm of the original. It is known by its `path`, or by the `step` that ends its scope in a node's name."""

    path: str = ""
    step: str = ""
    momentum: float = 0.1
    eps: float = 1e-5


def restore_batch_norms(file: ModelFile, everywhere: bool, known: Mapping[str, str] | None = None) -> None:
    """Add a BatchNormalization after each layer that shows a folded one.

    everywhere: also after each other convolution at which networks usually have one.
    known: by the path of a convolution in the original, the name of the BatchNorm beside it.
    """
    if any(node.op_type in (*_CONVOLUTIONS, "Gemm") for node in file.proto.graph.node):
        _Restorer(file, known or {}).restore(everywhere)


def restored_sites(model: ModelProto) -> dict[int, int | None]:
    """By the site of each restored BatchNorm's mean, the site of the bias that it had been folded into."""
    sites = {tensor.name: site for site, tensor in enumerate(model.graph.initializer)}
    nodes = [node for node in model.graph.node if node.op_type == "BatchNormalization" and node.input[3] in sites]
    means = {node.input[0]: sites[node.input[3]] for node in nodes}
    restored = {name: site for name, site in means.items() if model.graph.initializer[site].doc_string == RESTORED}
    ends = {name: node for node in model.graph.node for name in node.output if name in restored} if restored else {}
    return {site: sites.get(ends[name].input[-1]) if name in ends else None for name, site in restored.items()}


class _Restorer(FileEditor):
    def __init__(self, file: ModelFile, known: Mapping[str, str]) -> None:
        super().__init__(file)
        self.known, self.nodes = known, list(self.graph.node)
        for node in self.nodes:
            if node.op_type == "Constant":
                floats = (entry.t for entry in node.attribute if entry.t.data_type in CONVERTIBLE_FLOATS)
                self.weights.update(zip(node.output, floats))
            elif node.op_type == "Identity" and node.input and node.output and node.input[0] in self.weights:
                self.weights[node.output[0]] = self.weights[node.input[0]]  # as a module's second call reads it
        reshapes = (node for node in self.nodes if node.op_type == "Reshape" and self.weights.keys() & node.input[:1])
        self.biases = self.weights | {name: self.weights[node.input[0]] for node in reshapes for name in node.output}
        # By a scope as node names spell it, the steps of the scopes inside it.
        self.children: dict[str, set[str]] = defaultdict(set)
        for steps in {tuple(node.name.split("/")[:-1]) for node in self.nodes}:
            for depth, step in enumerate(steps):
                self.children["/".join(steps[:depth])].add(step)
        self.counts: Counter[str] = Counter()

    def restore(self, everywhere: bool) -> None:
        usual = self._usual_places() if everywhere else set()
        made: dict[int, tuple[_Norm, list[str]]] = {}  # by kernel, so that a layer's calls share one BatchNorm
        added: dict[int, NodeProto] = {}
        for layer in self.nodes:
            end = self._end_of(layer)
            if end is None or any(reader.op_type in _NORMS for reader in self.readers(end.output[0])):
                continue
            kernel = self.weights[layer.input[1]]
            if id(kernel) not in made and (
                norm := self._recorded(layer) or self._guessed(layer, end, id(layer) in usual)
            ):
                made[id(kernel)] = norm, self._add_tensors(norm, layer)
            if id(kernel) in made:
                added[id(end)] = self._node(*made[id(kernel)], layer, end)
        for index, node in reversed(list(enumerate(self.nodes))):
            if id(node) in added:
                self.graph.node.insert(index + 1, added[id(node)])

    def _end_of(self, layer: NodeProto) -> NodeProto | None:
        """The node that adds the bias of a layer with stored weights. Paddle does that outside its convolutions."""
        is_layer = layer.op_type in (*_CONVOLUTIONS, "Gemm") and layer.domain in ("", "ai.onnx") and layer.output
        if not is_layer or len(layer.input) < 2 or layer.input[1] not in self.weights:
            return None
        if len(self.weights[layer.input[1]].dims) not in ((2,) if layer.op_type == "Gemm" else (3, 4, 5)):
            return None
        if len(layer.input) > 2 and layer.input[2]:
            return layer if layer.input[2] in self.weights else None
        readers = self.readers(layer.output[0])
        is_bias = len(readers) == 1 and readers[0].op_type == "Add" and self.biases.keys() & readers[0].input
        return readers[0] if is_bias else None

    def _recorded(self, layer: NodeProto) -> _Norm | None:
        """The BatchNorm whose call the dynamo exporter has noted on the layer that it was folded into."""
        call = metadata(layer.metadata_props, TRACED_CALL) or ""
        state = self.record.state_read_by(layer) if re.search(r"target=[\w.]*batch_norm", call) else []
        settings = re.search(r"([\d.e-]+), ([\d.e-]+)\), kwargs", call)
        # A norm whose weights are buffers was frozen, as a detector's are.
        if not state or not settings or not (self.record.is_parameter[state[0]] or len(state) == 2):
            return None
        return _Norm(state[0].rpartition(".")[0], "", float(settings[1]) or 0.1, float(settings[2]))

    def _guessed(self, layer: NodeProto, end: NodeProto, is_wanted: bool) -> _Norm | None:
        """A BatchNorm of which the file has lost the name, under the one that is customary."""
        is_shown = self._has_folded_names(layer, end)
        if not (is_shown or is_wanted):
            return None
        *outer, step = layer.name.split("/")[:-1] or [""]
        if layer.name.startswith("/") and step:
            # A node's name may lack the first modules of the path.
            if names := {name for path, name in self.known.items() if f".{path}".endswith(f".{scope_of(layer)}")}:
                return _Norm(step="".join(step.rpartition(".")[:2]) + min(names))
            guess = self._step_after(end, "/".join(outer), step, is_shown)
            return _Norm(step=guess) if guess else None
        owner = layer.input[1].removesuffix(".weight") if layer.input[1].endswith(".weight") else ""
        parent, dot, name = owner.rpartition(".")
        self.counts[""] += 1
        if path := _next_number(owner):
            is_taken = any(f"{each}.".startswith(f"{path}.") for each in (*self.weights, *map(scope_of, self.nodes)))
            return None if is_taken else _Norm(path)
        return _Norm(f"{parent}{dot}{_customary_name(name)}" if name else f"bn_{self.counts[''] - 1}")

    def _has_folded_names(self, layer: NodeProto, end: NodeProto) -> bool:
        """Whether the weight and the bias are named as exporters name those that they make by folding a BatchNorm."""
        kernel = self.weights[layer.input[1]].name
        bias = next(self.biases[name].name for name in reversed(end.input) if name in self.biases)
        if bias == f"{kernel}_bias":
            return self.is_from_pytorch and not metadata(layer.metadata_props, TRACED_CALL)
        first, second = _FOLDED_NAME.fullmatch(kernel), _FOLDED_NAME.fullmatch(bias)
        if layer.op_type != "Conv" or not first or not second or not (first[1] or self.is_from_pytorch):
            return False
        # An optimiser stores a new model's equal biases once.
        return int(second[2]) == int(first[2]) + 1 or len(self.readers(bias)) > 1

    def _step_after(self, end: NodeProto, outer: str, step: str, is_shown: bool) -> str:
        """The step for the BatchNorm of the convolution whose scope is `outer/step`. Nothing if it has no room."""
        siblings = self.children[outer]
        self.counts[outer] += 1
        readers = [node.name for node in self.readers(end.output[0]) if node.name.startswith(f"{outer}/")]
        # timm's BatchNorms hold the activation, whose name still has theirs.
        for *inner, _ in (name.removeprefix(f"{outer}/").split("/") for name in readers):
            if inner and (re.search(r"(?i)bn|norm", inner[0]) or inner == [_next_number(step), "act"]):
                return inner[0]
        if following := _next_number(step):
            is_chain = step.rpartition(".")[0] in ("", outer.rpartition("/")[2])
            has_gap = not siblings.isdisjoint(_next_number(step, by) for by in (2, 3))
            if following not in siblings and (is_chain or has_gap):
                guess = following
            else:  # one more child would change a chain's numbers, and a list's length
                guess = f"{step.replace('.', '_')}_bn" if is_shown and not is_chain else ""
        else:
            stem, dot, name = step.rpartition(".")
            guess = stem + dot + (f"bn{self.counts[outer]}" if name.startswith("conv_") else _customary_name(name))
            if any(re.fullmatch(r"norm\d", sibling) for sibling in siblings):  # as in DenseNet
                guess = re.sub(r"^bn(?=\d)", "norm", guess)
            # Where each convolution has a BatchNorm before it, the one after it has the next number.
            candidates = guess, re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), guess)
            guess = next((each for each in candidates if each not in siblings), f"{step}_bn")
        siblings.add(guess)
        return guess

    def _usual_places(self) -> set[int]:
        """The ids of the convolutions that are neither a network's last, nor part of a gate on pooled features."""
        nodes, pooled, before_layers = in_execution_order(self.nodes), set[str](), set[str]()
        computed = {value.name for value in self.graph.input} - self.weights.keys()
        for node in nodes:
            if (sources := computed.intersection(node.input)) and node.op_type != "Shape":
                computed.update(node.output)
                pooled.update(node.output if node.op_type in _POOLS or sources <= pooled else ())
        for node in reversed(nodes):
            is_layer = self._end_of(node) or (node.op_type == "MatMul" and node.input[1] in self.weights)
            if is_layer or node.op_type in _RECTIFIERS or before_layers.intersection(node.output):
                before_layers.update(node.input if node.op_type != "Shape" else ())
        convolutions = [node for node in nodes if node.op_type in _CONVOLUTIONS]
        return {id(node) for node in convolutions if node.output[0] in before_layers and node.input[0] not in pooled}

    def _add_tensors(self, norm: _Norm, layer: NodeProto) -> list[str]:
        kernel = self.weights[layer.input[1]]
        settings = {attribute.name: attribute.i for attribute in layer.attribute}
        is_transposed = layer.op_type == "ConvTranspose" or (layer.op_type == "Gemm" and not settings.get("transB"))
        channels = kernel.dims[1] * settings.get("group", 1) if is_transposed else kernel.dims[0]
        names = []
        for attribute, value in zip(_STATE, (1, 0, 0, 1 - np.float32(norm.eps))):
            # Without a path, the layer is named after its node's scope, which the weights' names may yet complete.
            name = f"{norm.path}.{attribute}" if norm.path else f"onnx::BatchNormalization_{len(self.names)}"
            array = np.full(channels, value, helper.tensor_dtype_to_np_dtype(kernel.data_type))
            tensor: TensorProto = numpy_helper.from_array(array, self.claim(name))
            tensor.doc_string = RESTORED
            self.graph.initializer.append(tensor)
            names.append(tensor.name)
        return names

    def _node(self, norm: _Norm, tensors: list[str], layer: NodeProto, end: NodeProto) -> NodeProto:
        """The BatchNorm's node, which takes over the name of `end`'s result."""
        result, end.output[0] = end.output[0], self.claim(f"{end.output[0]}_unnormalized")
        scope = "/".join([*layer.name.split("/")[:-2], norm.step, ""]) if norm.step else ""
        name = f"{scope}BatchNormalization" + ("" if scope else f"_{len(self.names)}")
        inputs, momentum = [end.output[0], *tensors], 1 - norm.momentum  # ONNX's weighs the old statistics
        node = helper.make_node(
            "BatchNormalization", inputs, [result], name, RESTORED, epsilon=norm.eps, momentum=momentum
        )
        if metadata(layer.metadata_props, SCOPES):
            node.metadata_props.extend(layer.metadata_props)
            rank = max(len(self.weights[layer.input[1]].dims) - 2, 1)
            _move_to_module(node, norm.path, f"BatchNorm{rank}d")
            if layer.input[1].endswith(".weight"):
                _move_to_module(layer, layer.input[1].removesuffix(".weight"), layer.op_type)
        return node


def _next_number(step: str, by: int = 1) -> str:
    """The step of a later child of the same list, as `layers.4` is for `layers.3`. Nothing for a named child."""
    stem, dot, number = step.rpartition(".")
    return f"{stem}{dot}{int(number) + by}" if number.isdecimal() else ""


def _customary_name(convolution: str) -> str:
    if convolution == "convolution":  # as transformers has them
        return "normalization"
    plain = re.fullmatch(r"(_?)conv(\d*)", convolution)
    return f"{plain[1]}bn{plain[2]}" if plain else f"{convolution.removesuffix('_conv')}_bn"


def _move_to_module(node: NodeProto, path: str, class_name: str) -> None:
    """Make the dynamo exporter's record say that the module at `path` ran the node."""
    scopes, classes = (quoted(metadata(node.metadata_props, key)) for key in (SCOPES, CLASSES))
    if scopes[-2:-1] != [path]:
        calls = [
            (scope, kind) for scope, kind in zip(scopes[:-1], classes) if path.startswith(f"{scope}.") or not scope
        ]
        columns = dict(zip((SCOPES, CLASSES), zip(*calls, (path, class_name), (node.op_type, node.op_type))))
        for entry in (entry for entry in node.metadata_props if entry.key in columns):
            entry.value = str(list(columns[entry.key]))
