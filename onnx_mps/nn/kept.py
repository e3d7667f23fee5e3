"""The graph that a module keeps of its file. It can be lowered again and written back, after the file is gone."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto
from torch import Tensor, nn

from onnx_mps.analysis.support import require_support
from onnx_mps.errors import OnnxMpsError
from onnx_mps.importer.converters import restore_converted
from onnx_mps.importer.defaults import forget_default_sizes
from onnx_mps.importer.files import ByteRange, ModelFile
from onnx_mps.importer.importer import import_graph
from onnx_mps.importer.naming import restore_names
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.scopes import exported_modules
from onnx_mps.importer.tensors import byte_count, tensor_bytes
from onnx_mps.ir import Binding, Graph, Role
from onnx_mps.lowering.dropouts import DropoutCall, DropoutInserter
from onnx_mps.lowering.lower import lower
from onnx_mps.lowering.options import Options
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.tree import Tree
from onnx_mps.nn.calling import Port, is_setting
from onnx_mps.nn.defaults import Default, defaults_of
from onnx_mps.nn.layers.scaled import take_scale
from onnx_mps.passes.pipeline import run_passes
from onnx_mps.sizes.batch.opening import vouch_for
from onnx_mps.sizes.rules import SizeRules

_PAYLOAD_FIELDS = (
    "raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data", "external_data",
    "data_location",
)  # fmt: skip
# The attributes of stock layers that decide their results and that the file's nodes fix.
_SETTINGS = (
    "kernel_size", "stride", "padding", "padding_mode", "output_padding", "dilation", "groups", "eps", "num_groups",
    "max_norm", "p", "approximate", "negative_slope", "alpha", "min_val", "max_val", "beta", "threshold", "dim",
    "start_dim", "end_dim", "output_size", "ceil_mode", "count_include_pad", "divisor_override", "return_indices",
    "size", "scale_factor", "mode", "align_corners", "input_size", "hidden_size", "num_layers", "bias", "batch_first",
    "bidirectional", "proj_size", "recompute_scale_factor", "embed_scale",
)  # fmt: skip


class LoadedLayer(NamedTuple):
    """A layer as it was loaded. `kind` is the name of its class."""

    kind: str
    settings: dict[str, Any]
    training: bool


class Lowered(NamedTuple):
    """What lowering gives, apart from the weights: by path each block's program, and the model's interface."""

    programs: dict[str, Program]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sizes: SizeRules
    defaults: dict[str, Default]


@dataclass(eq=False)
class KeptGraph:
    """The graph of a module's file, without the weights. It never changes, so all blocks and their copies share it.

    A stored tensor's *site* is its position among those of the file; see `stored_tensors`.

    roles: by site, the name of the tensor's `Role`, since telling them needs the weights' values.
    converted: for each node that an onnx2torch converter serves, the inputs that its module takes.
    skeleton: the serialised model, without the bytes of the tensors in `bindings` and `kept`.
    bindings: each weight's path in the module, and its place in the file. A shared weight has several paths.
    kept: by site, the raw bytes of the big tensors that are not weights of the module.
    consulted: by site, the file's raw bytes of the few weights that a pass looked at.
    shapes, layers: by path, what the module was loaded with, to tell what has changed since.
    dropouts: the calls that `from_pretrained` has added to the code.
    """

    options: Options
    roles: dict[int, str]
    converted: dict[str, list[int | None]]
    skeleton: bytes = b""
    bindings: tuple[tuple[str, Binding], ...] = ()
    kept: dict[int, np.ndarray] = field(default_factory=dict)
    consulted: dict[int, np.ndarray] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    layers: dict[str, LoadedLayer] = field(default_factory=dict)
    dropouts: tuple[DropoutCall, ...] = ()

    run_passes = staticmethod(run_passes)

    def file(self) -> ModelFile:
        """The model's file, rebuilt without its weights.

        Reading one from it raises an error, as the module has those.
        """
        file = ModelFile(proto=ModelProto.FromString(self.skeleton))
        at_hand, tensors = self.consulted | self.kept, stored_tensors(file.proto)
        for site in {binding.site for _, binding in self.bindings} | set(at_hand):
            opener = partial(_open_bytes, at_hand.get(site), tensors[site].name)
            tensors[site].MergeFrom(file.stand_in(ByteRange(opener, 0, byte_count(tensors[site]))))
        return file

    def graph(self, file: ModelFile | None = None) -> Graph:
        """The file's graph before any pass, with the roles of its tensors."""
        file = file or self.file()
        graph = import_graph(file, self.options.float64 == "narrow")
        restore_converted(graph, self.converted)
        self.restore_roles(graph)
        if self.options.format > 1:
            restore_names(graph, file.proto)
        return graph

    def restore_roles(self, graph: Graph) -> None:
        for data in (leaf.data for leaf in graph.leaves() if leaf.data and leaf.data.bindings):
            data.role = Role[self.roles.get(data.bindings[0].site, Role.CONSTANT.name)]

    def lower(self, file: ModelFile, graph: Graph) -> Tree:
        inputs = _ports(file.proto.graph, graph)[0]
        settings = [value for value, port in zip(graph.inputs, inputs) if is_setting(port)]
        defaults = defaults_of(graph, file.proto)
        forget_default_sizes(graph, file.proto)
        vouch_for(graph, self.options.dynamic_axes)
        tree = lower(graph, self.options, exported_modules(file.proto), settings, self.run_passes)
        programs = {path: entry.program for path, entry in tree.root.walk() if entry.program}
        self.lowered = Lowered(programs, *_ports(file.proto.graph, graph), tree.size_rules, defaults)
        return tree

    @cached_property
    def lowered(self) -> Lowered:
        """The programs and the interface. A pickle does not hold them, so a stored module gains later rewrites."""
        file = self.file()
        graph = self.graph(file)
        require_support(graph)
        self.lower(file, graph)
        for path in (path for path, layer in self.layers.items() if "embed_scale" in layer.settings):
            take_scale(self.lowered.programs, path)
        if self.dropouts:
            inserter = DropoutInserter(self.lowered.programs)
            for call in self.dropouts:
                inserter.insert(call)
        return self.lowered

    def __deepcopy__(self, memo: dict[int, Any]) -> KeptGraph:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The state in built-in types and arrays."""
        return {name: value for name, value in vars(self).items() if name != "lowered"} | {
            "options": asdict(self.options),
            "bindings": [(path, tuple(binding)) for path, binding in self.bindings],
            "layers": {path: tuple(layer) for path, layer in self.layers.items()},
            "dropouts": [tuple(call) for call in self.dropouts],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" not in state["options"]:
            from onnx_mps.compat.format2 import upgrade_kept_graph  # it builds on this package

            upgrade_kept_graph(self, state)
        vars(self).update(state)
        self.options = Options(**state["options"])
        self.bindings = tuple((path, Binding(*binding)) for path, binding in state["bindings"])
        self.layers = {path: LoadedLayer(*layer) for path, layer in state["layers"].items()}
        self.dropouts = tuple(DropoutCall(*call) for call in state.get("dropouts", ()))

    def keep(self, file: ModelFile, tree: Tree, module: nn.Module, consulted: set[int]) -> None:
        """Take what the module does not hold from `file`, whose tensors this empties."""
        self.bindings = tuple(tree.bindings)
        overwrites = {site: new for value in tree.paths if value.data for site, new in value.data.overwrites.items()}
        self.kept = {site: array.reshape(-1).view(np.uint8) for site, array in overwrites.items()}
        weights = {binding.site for _, binding in self.bindings}
        for site, tensor in enumerate(stored_tensors(file.proto)):
            if site in weights and site in consulted:
                self.consulted[site] = tensor_bytes(tensor, file).numpy()
            elif site not in weights and site not in self.kept and tensor.data_location == TensorProto.EXTERNAL:
                self.kept[site] = tensor_bytes(tensor, file).numpy()
            for name in _PAYLOAD_FIELDS if site in weights or site in self.kept else ():
                tensor.ClearField(name)
        self.skeleton = file.proto.SerializeToString()
        state = module.state_dict(keep_vars=True)
        self.shapes = {path: tuple(state[path].shape) for path, _ in self.bindings}
        self.layers = {
            path: LoadedLayer(entry.layer.kind.__name__, settings_of(module.get_submodule(path)), entry.layer.training)
            for path, entry in tree.root.walk()
            if entry.layer
        }


def settings_of(layer: nn.Module) -> dict[str, Any]:
    """The settings of a layer that decide its results.

    They include its constants, such as a quantised layer's lone scale, which are not saved as weights are.
    """
    constants = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set if name[:1] != "_"}
    settings = {name: x.tolist() for name, x in constants.items() if x is not None and x.numel() == 1}
    return settings | {name: vars(layer)[name] for name in _SETTINGS if name in vars(layer)}


def roles_of(graph: Graph) -> dict[int, str]:
    stored = (leaf.data for leaf in graph.leaves() if leaf.data and not leaf.is_constant)
    return {binding.site: data.role.name for data in stored for binding in data.bindings}


@contextmanager
def weights_consulted(graph: Graph) -> Iterator[set[int]]:
    """Collect the sites of the weights that are read in this context, since lowering again needs their values."""
    sites: set[int] = set()
    reads: list[int] = []

    def noting(read: Callable[[], Tensor], site: int) -> Tensor:
        reads.append(site)
        return read()

    for data in (leaf.data for leaf in graph.leaves() if leaf.data and leaf.data.bindings and not leaf.is_constant):
        data.read, data.known_array = partial(noting, data.read, data.bindings[0].site), None
    yield sites
    sites.update(reads)


def _open_bytes(contents: np.ndarray | None, name: str) -> BinaryIO:
    if contents is None:
        raise OnnxMpsError(f"The kept graph does not hold the values of the weight {name!r}; its module does.")
    return io.BytesIO(contents.tobytes())


def _ports(proto: GraphProto, graph: Graph) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    declared = {info.name: info for info in proto.input}
    inputs = tuple(Port.read(declared[value.name], value.facts) for value in graph.inputs)
    return inputs, tuple(Port.read(info, value.facts) for info, value in zip(proto.output, graph.outputs))
