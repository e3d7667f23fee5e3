"""Inputs for a check: the user's, and for the rest seeded ones, made up from their names and what reads them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from onnx import GraphProto, TensorProto, helper

from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.errors import InputError
from onnx_mps.importer.protos import walk
from onnx_mps.ir.arrays import to_numpy
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.facts import UNKNOWN
from onnx_mps.nn.calling import Port, bind_inputs
from onnx_mps.nn.made_up.shapes import Shape, cache_length, candidate_shapes, check_dims, has_cache
from onnx_mps.nn.module import OnnxModule
from onnx_mps.text import first_few

T = TypeVar("T")

# Operator: the position of each index input, and of the table that it indexes.
_LOOKUPS = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}
_KEEP_VALUES = VIEWS | {"Cast", "Identity"}


class Style(NamedTuple):
    """The kind of values that one set of made-up inputs has.

    other_way: caches are filled, and flags and rates have their other value, so that other branches run.
    texture: of float tensors. Faint noise suits most models; the others are for those that see nothing in it.
    """

    other_way: bool = False
    texture: Literal["faint", "strokes", "loud", "pixels"] = "faint"


BOLDER_STYLES = (Style(texture="strokes"), Style(texture="loud"), Style(texture="pixels"))


class InputMaker:
    """Completes the inputs that the user gave with made-up ones.

    inputs: a dict by name, a sequence in the graph's order, one value, or None. A number fills a whole input.
    made_up: the names of the inputs that were not given.
    """

    def __init__(
        self, ports: Sequence[Port], graph: GraphProto, inputs: Any, dims: Mapping[str, int], seed: int
    ) -> None:
        check_dims(ports, dims)
        given = _by_name(ports, inputs)
        self._ports, self._dims, self._seed = ports, dims, seed
        self._fills = {port.name: given.pop(port.name) for port in ports if _is_fill(given.get(port.name), port)}
        self._given = _as_feeds(ports, given)
        self._missing = [port for port in ports if port.name not in self._given and "optional" not in port.containers]
        self.made_up = [port.name for port in self._missing if port.name not in self._fills]
        for port in self._missing:
            if port.onnx_type is None or (port.shape is None and not port.containers) or "map" in port.containers:
                raise InputError(
                    f"The file does not declare the type and rank of input {port.name!r}. Pass a value for it."
                )
        self._tables = _table_sizes(graph) if self.made_up else {}
        self._has_branches = any(node.op_type == "If" for node in walk(graph.node))

    @classmethod
    def of(cls, module: OnnxModule, graph: GraphProto, inputs: Any, dims: Mapping[str, int], seed: int) -> InputMaker:
        """The maker for a loaded model. An input with a default value may be given, but is never made up."""
        given = _by_name(module.onnx_inputs, inputs)
        ports = [_with_fixed_sizes(port, graph) for port in module.onnx_inputs]
        ports += [default.port for name, default in module.onnx_source.lowered.defaults.items() if name in given]
        return cls(ports, graph, given, dims, seed)

    def styles(self) -> list[Style]:
        """The styles that every check of this model should try."""
        made_up = [port for port in self._missing if port.name in self.made_up]
        has_other_way = has_cache(made_up) or (self._has_branches and any(map(_is_switch, made_up)))
        return [Style(), Style(other_way=True)] if has_other_way else [Style()]

    def candidates(self, style: Style) -> Iterator[dict[str, Any]]:
        """Whole sets of inputs at different sizes, the likeliest first."""
        arrays = [(port, self._given.get(port.name)) for port in self._ports]
        given = [(port, value.shape) for port, value in arrays if isinstance(value, np.ndarray)]
        fill_cache = style.other_way or any(self._is_set(port) for port in self._ports if "cache" in port.name)
        for shapes in candidate_shapes(self._missing, given, self._dims, fill_cache and has_cache(self._missing)):
            every_shape = [*given, *zip(self._missing, shapes)]
            values = _Values(style, np.random.default_rng(self._seed), self._tables, every_shape)
            made = {
                port.name: values.make(port, shape, self._fills.get(port.name))
                for port, shape in zip(self._missing, shapes)
            }
            yield {port.name: None for port in self._ports} | self._given | made

    def first_that_runs(
        self, run: Callable[[dict[str, Any]], T], errors: tuple[type[Exception], ...], style: Style
    ) -> T:
        """What `run` gives on the first candidate for which it raises none of `errors`.

        If all fail, the first of those classes is raised, with a request for real inputs.
        """
        failures = []
        for feeds in self.candidates(style):
            try:
                return run(feeds)
            except errors as failure:
                failures.append(failure.with_traceback(None))
        raise errors[0](f"{self._ask_for_inputs()} {failures[0]}") if self.made_up else failures[0]

    def _is_set(self, port: Port) -> bool:
        return _is_switch(port) and bool(np.any(self._fills.get(port.name, self._given.get(port.name))))

    def _ask_for_inputs(self) -> str:
        """A message that asks for real values of the inputs whose made-up ones are most likely at fault."""
        unsure = [
            port.name
            for port in self._missing
            if port.onnx_type != TensorProto.FLOAT or not all(isinstance(size, int) for size in port.shape or ())
        ]
        names = [name for name in unsure if name in self.made_up] or self.made_up
        return f"Made-up inputs do not fit this model; pass real values for {first_few(list(map(repr, names)))}."


def _with_fixed_sizes(port: Port, graph: GraphProto) -> Port:
    """The input with the sizes that the graph fixes.

    Those win, since the graph may be another file, or have a new stem with other channels.
    """
    declared = next((Port.read(info, UNKNOWN).shape for info in graph.input if info.name == port.name), None)
    if declared is None or port.shape is None or len(declared) != len(port.shape):
        return port
    return port._replace(shape=tuple(new if isinstance(new, int) else old for old, new in zip(port.shape, declared)))


def _by_name(ports: Sequence[Port], inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return {name: value for name, value in inputs.items() if value is not None}
    listed = [] if inputs is None else list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) > len(ports):
        bind_inputs(ports, listed[: len(ports)], listed[len(ports) :], {})  # raises, with what the model takes
    return {port.name: value for port, value in zip(ports, listed) if value is not None}


def _is_fill(value: Any, port: Port) -> bool:
    """Whether it is one number that stands for a whole tensor."""
    if not isinstance(value, int | float) or port.onnx_type in (None, TensorProto.STRING):
        return False
    dtype = helper.tensor_dtype_to_np_dtype(port.onnx_type or 0)
    with np.errstate(invalid="ignore", over="ignore"):
        if dtype.kind in "iub" and np.array(value).astype(dtype) != value:
            raise InputError(f"Input {port.name!r} must be {port.description}, which cannot hold {value}.")
    return port.shape is not None and not port.containers


def _is_switch(port: Port) -> bool:
    is_single = port.shape is not None and all(size == 1 for size in port.shape)
    return is_single and port.onnx_type in (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)


def _as_feeds(ports: Sequence[Port], given: Mapping[str, Any]) -> dict[str, Any]:
    """The given inputs as NumPy values in their declared dtypes."""
    left_out = [index for index, port in enumerate(ports) if port.name not in given]
    values = bind_inputs(ports, [None] * len(ports), (), given, left_out)

    def declared(value: Any, port: Port) -> Any:
        if isinstance(value, list):
            return [declared(item, port) for item in value]
        if isinstance(value, torch.Tensor):
            value = value.cpu().to(dtype=TORCH_TYPES.get(port.onnx_type or 0))
        return to_numpy(value, port.onnx_type)

    return {port.name: declared(value, port) for port, value in zip(ports, values) if port.name in given}


class _Values:
    """Makes the values of one set of inputs. `tables` has, for each input that indexes a table, the table's rows."""

    def __init__(
        self, style: Style, rng: np.random.Generator, tables: Mapping[str, int], shapes: Sequence[tuple[Port, Shape]]
    ) -> None:
        self.style, self.rng, self.tables = style, rng, tables
        self.length = next((shape[-1] for _, shape in shapes if len(shape) > 1), 1)
        self.past = cache_length(shapes)

    def make(self, port: Port, shape: Shape, fill: float | None) -> Any:
        if port.onnx_type == TensorProto.STRING:
            array = np.asarray(self.rng.choice(["one", "two words", "Three"], shape)).astype(object)
        else:
            dtype = helper.tensor_dtype_to_np_dtype(port.onnx_type or 0)
            array = np.asarray(self._numbers(port, dtype, shape) if fill is None else fill).astype(dtype)
        array = np.broadcast_to(array, shape).copy()
        return [array] if port.containers else array

    def _numbers(self, port: Port, dtype: np.dtype, shape: Shape) -> Any:
        name, table, other_way = port.name.lower(), self.tables.get(port.name), self.style.other_way
        if "mask" in name:
            return 1
        if dtype.kind == "b":
            return other_way if _is_switch(port) else self.rng.integers(0, 2, shape)
        if dtype.kind not in "iu":
            # Scalars tend to be speeds, scales and temperatures.
            return self.rng.uniform(0.9, 1, shape) if len(shape) <= 1 else self._texture(shape)
        if "position" in name and shape:
            positions = self.past + np.arange(shape[-1])
            return positions % table if table else positions
        if table:
            return self.rng.integers(0, min(table, np.iinfo(dtype).max), shape)
        if re.fullmatch(r"sr|.*rate", name):
            return 8000 if other_way else 16000
        if "len" in name and len(shape) <= 1:
            return self.past if "past" in name else self.length
        if _is_switch(port):
            return int(not other_way)
        if dtype.itemsize == 1 and self.style.texture == "strokes" and len(shape) > 1:
            return self._strokes(shape) * 127
        return self.rng.integers(0, 128 if dtype.itemsize == 1 else 2, shape)

    def _texture(self, shape: Shape) -> np.ndarray:
        if self.style.texture == "strokes":
            return 2 * self._strokes(shape) - 1 + self.rng.normal(0, 0.02, shape)
        if self.style.texture == "pixels":
            return 200 * self._strokes(shape) + self.rng.uniform(0, 55, shape)
        return self.rng.standard_normal(shape, np.float32) * (0.25 if self.style.texture == "faint" else 4)

    def _strokes(self, shape: Shape) -> np.ndarray:
        """Ones, with bands of short dashes of zeros like lines of print."""
        channels_last = len(shape) > 2 and shape[-1] <= 4
        height, width = shape[-3:-1] if channels_last else shape[-2:]
        cells = self.rng.random((height // 3 + 1, width // 2 + 1)) < 0.5
        rows, columns = np.ogrid[:height, :width]
        ink = cells[rows // 3, columns // 2] & (rows % 32 >= 9) & (rows % 32 < 24) & (columns % 10 < 8)
        return 1.0 - (ink[..., None] if channels_last else ink)


def _table_sizes(graph: GraphProto) -> dict[str, int]:
    """For each value that indexes stored tables, the rows of the smallest."""
    nodes = list(walk(graph.node))
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    sources: dict[str, str] = {}
    sizes: dict[str, int] = {}
    for node in nodes:
        if node.op_type == "Constant":
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in ("DequantizeLinear", "Cast", "Identity") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type in _KEEP_VALUES and node.input:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
        for index, table in _LOOKUPS.get(node.op_type, {}).items():
            if max(index, table) < len(node.input) and (shape := shapes.get(node.input[table])):
                rows = shape[next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)]
                source = sources.get(node.input[index], node.input[index])
                sizes[source] = min(rows, sizes.get(source, rows))
    return sizes
