"""The plan of the module tree: where each layer, weight and block goes. `nn.building` makes the modules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from onnx_mps.analysis.kinds import scale_inputs
from onnx_mps.ir import Binding, Graph, Node, Value
from onnx_mps.lowering.layer_specs import LayerSpec, layer_spec
from onnx_mps.lowering.names import DEEPEST_PATH, default_stem, layer_paths, loose_weight_path
from onnx_mps.lowering.program import Program
from onnx_mps.sizes.rules import SizeRules
from onnx_mps.text import attribute_name

# A child of one of these names gets another. Names are `state_dict` keys, so never add to these lists: where a
# module gains an attribute, a child of that name takes precedence over it.
_RESERVED = frozenset(dir(nn.Module()))
_RESERVED_AT_ROOT = frozenset(
    """_code _graph add_submodule code delete_all_unused_submodules delete_submodule device graph input_names install
    meta onnx_converted onnx_graph_edited onnx_inputs onnx_outputs onnx_program onnx_source output_names
    print_readable recompile run_numpy run_subgraph shape_env to_folder""".split()  # noqa: SIM905
)


@dataclass(eq=False)
class Entry:
    """One module: a `layer`, a block with a `program`, or with neither, a group that only holds its children.

    A norm with both is a block that is also of the layer's class.

    weights: those that it holds beside its layers.
    absent: the children that the original had here, and that were fused or folded away.
    is_chain: its program only passes one value through its children, in order.
    is_looped: a list whose members its caller runs in turn, however many they are.
    was_never_called: the original only called what is inside it, as it does with an `nn.ModuleList`.
    """

    layer: LayerSpec | None = None
    program: Program | None = None
    children: dict[str, Entry] = field(default_factory=dict)
    weights: dict[str, Value] = field(default_factory=dict)
    absent: set[str] = field(default_factory=set)
    is_chain: bool = False
    is_looped: bool = False
    was_never_called: bool = False
    original_class: str = ""

    @property
    def is_numbered(self) -> bool:
        return bool(self.children) and all(name.isdigit() for name in self.children)

    def walk(self, path: str = "") -> Iterator[tuple[str, Entry]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.walk(join(path, name))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_under(path: str, ancestor: str) -> bool:
    return not ancestor or path.startswith(f"{ancestor}.")


class Tree:
    """The plan of a module tree. It starts with the layers and weights, and outlining adds the blocks.

    calls: for each node that is a layer, its path and the position of the input that it is called with.
    paths: for each weight, the first path under which it is registered.
    scales: the values that are quantisation scales.
    converted: the modules that onnx2torch's converters made.
    """

    def __init__(self, graph: Graph, keeps_hyphens: bool, format: int) -> None:
        self.root = Entry()
        self.size_rules = SizeRules()
        self.format = format  # of the stored data that the tree must fit
        self.calls: dict[Node, tuple[str, int]] = {}
        self.paths: dict[Value, str] = {}
        self.bindings: list[tuple[str, Binding]] = []
        self._keeps_hyphens = keeps_hyphens
        self._counts: Counter[str] = Counter()
        self.converted: list[nn.Module] = []
        nodes = list(graph.walk())
        self.scales = {value for node in nodes for value in scale_inputs(node)}
        self._add_layers(nodes)
        for value, node in _weights_read(nodes):
            if value not in self.paths:
                self._add_loose_weight(value, loose_weight_path(value, node))
        for value in graph.leaves():
            if not value.is_constant and value not in self.paths:
                self._add_loose_weight(value, value.name)

    def find(self, path: str) -> Entry | None:
        entry: Entry | None = self.root
        for step in path.split(".") if path else ():
            entry = entry and entry.children.get(step)
        return entry

    def add(self, path: str) -> Entry:
        """The entry at a path that `place` gave, made if need be."""
        entry = self.root
        for step in path.split(".") if path else ():
            entry = entry.children.setdefault(step, Entry())
        return entry

    def steps(self, wanted: str) -> list[str]:
        """A path's steps as attribute names. PyTorch's own may have a hyphen, as RegNet's `block1-0` does."""
        steps = [step for step in wanted.split(".", DEEPEST_PATH) if step]
        parts = [step.split("-") if self._keeps_hyphens else [step] for step in steps]
        names = ["-".join(map(attribute_name, part)) for part in parts]
        return [f"file{name}" if name.startswith("_onnx_") else name for name in names]

    def place(self, steps: list[str]) -> str:
        """The path of a module of the original. It may lead to a layer, or into one."""
        entry: Entry | None = self.root
        path = []
        for step in steps:
            while self._is_reserved(entry, step) or (entry and step in entry.weights):
                step += "_"
            entry = entry and entry.children.get(step)
            path.append(step)
        return ".".join(path)

    def can_be_block(self, path: str) -> bool:
        """Whether no layer or weight stands at the path, or on the way to it."""
        steps = path.split(".")
        entries = (self.find(".".join(steps[: depth + 1])) for depth in range(len(steps)))
        return self.place(steps) == path and not any(entry and entry.layer for entry in entries)

    def _add_layers(self, nodes: list[Node]) -> None:
        specs = {node: spec for node in nodes if (spec := layer_spec(node))}
        held = {value for spec in specs.values() for _, value in spec.weights}
        loose = [loose_weight_path(value, node) for value, node in _weights_read(nodes) if value not in held]
        built: dict[LayerSpec, str] = {}
        for node, wanted in layer_paths(specs, loose, self.format).items():
            spec = specs[node]
            if spec not in built or not spec.weights:
                built[spec] = self._add_layer(spec, wanted)
            self.calls[node] = built[spec], spec.operand

    def _add_layer(self, spec: LayerSpec, wanted: str) -> str:
        if not wanted:
            stem = default_stem(spec.kind.__name__)
            wanted = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
        parent, name, path = self._claim(wanted)
        parent.children[name] = Entry(spec)
        for attribute, value in spec.weights:
            self._record(value, f"{path}.{attribute}")
        return path

    def _add_loose_weight(self, value: Value, wanted: str) -> None:
        parent, name, path = self._claim(wanted)
        parent.weights[name] = value
        self._record(value, path)

    def _record(self, value: Value, path: str) -> None:
        self.paths.setdefault(value, path)
        self.bindings += [(path, binding) for binding in (value.data.bindings if value.data else ())]

    def _claim(self, wanted: str) -> tuple[Entry, str, str]:
        """A free place as near as possible to the path: its parent, its name there, and its whole path."""
        *steps, last = self.steps(wanted) or ["weight"]
        parent, path = self.root, []
        for step in steps:
            # Tools that swap a layer would drop its children, so no weight goes inside one.
            while self._is_taken(parent, step) and (step not in parent.children or parent.children[step].layer):
                step += "_"
            parent = parent.children.setdefault(step, Entry())
            path.append(step)
        name, key = last, ".".join([*path, last, ""])
        while self._is_taken(parent, name):
            self._counts[key] += 1
            name = f"{last}_{self._counts[key]}"
        return parent, name, ".".join([*path, name])

    def _is_taken(self, parent: Entry, name: str) -> bool:
        return name in parent.children or name in parent.weights or self._is_reserved(parent, name)

    def _is_reserved(self, parent: Entry | None, name: str) -> bool:
        return name in _RESERVED or (parent is self.root and name in _RESERVED_AT_ROOT)


def _weights_read(nodes: list[Node]) -> list[tuple[Value, Node]]:
    return [(value, node) for node in nodes for value in node.present_inputs if value.data and not value.is_constant]
