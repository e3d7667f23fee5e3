"""The module that `load` returns."""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import torch
from onnx import TensorProto
from torch import Tensor, fx, nn

from onnx_mps.ir.arrays import to_numpy
from onnx_mps.lowering.program import ANCHORS, CONSTANT_PREFIX, Code, HostConstants, Program
from onnx_mps.mps.workarounds.threads import using_device
from onnx_mps.nn import display
from onnx_mps.nn.calling import Port, bind_inputs
from onnx_mps.nn.failures import explain
from onnx_mps.nn.kept import Source
from onnx_mps.nn.layers.stock import check_replacement
from onnx_mps.nn.storage import pickling
from onnx_mps.text import attribute_name, unique

_NOT_FOR_PARAMETERS = ("self", "extra_inputs", "named_inputs", "print")


class OnnxModule(fx.GraphModule):
    """An ONNX model as a PyTorch module. Call it with its inputs in the graph's order, or by their ONNX names."""

    onnx_inputs: tuple[Port, ...]
    onnx_outputs: tuple[Port, ...]
    onnx_source: Source
    _onnx_host: HostConstants
    _onnx_host_weights: Sequence[str]

    def __init__(self) -> None:
        """An empty module, for `load` and unpickling to fill."""
        super().__init__(nn.Module(), fx.Graph(), "OnnxModule")

    def __setattr__(self, name: str, value: Any) -> None:
        check_replacement(self, name, value)
        super().__setattr__(name, value)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.onnx_inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.onnx_outputs]

    @property
    def device(self) -> torch.device:
        return self.get_buffer(ANCHORS[TensorProto.FLOAT]).device

    @property
    def onnx_program(self) -> Program:
        return Program(self.graph, [body.graph for body in self._onnx_bodies], self._onnx_host)

    @property
    def onnx_graph_edited(self) -> bool:
        """Whether the fx graph is no longer the one that the file was translated to."""
        return self.graph.python_code("self").src != self._onnx_translation

    def install(self, program: Program, edited: bool = False) -> None:
        self._onnx_host = program.host
        self._onnx_bodies = [Code(body) for body in program.bodies]
        self.graph = program.graph
        self._onnx_translation = None if edited else self._onnx_code.source

    def recompile(self) -> Any:
        """Unlike `GraphModule`'s, keeps no copy of the source for ever, and checks the arguments before the code."""
        # Without this cycle, dropping the module frees its weights at once.
        self.graph.owning_module = cast(fx.GraphModule, weakref.proxy(self))
        if "onnx_inputs" not in self.__dict__:
            return None
        self._onnx_code = Code(self.graph)
        self._code, self._lineno_map, self._prologue_start = self._onnx_code.source, None, 0
        # Every GraphModule has a class of its own.
        type(self).forward = _make_forward(self.input_names)
        if "self" in self.input_names:
            type(self).__call__ = _call_with_input_named_self  # type: ignore[method-assign]
        return self._onnx_code.python

    def _onnx_run(self, given: Sequence[Any], extra: Sequence[Any], named: Mapping[str, Any]) -> Any:
        inputs = bind_inputs(self.onnx_inputs, given, extra, named, self._onnx_code.unread_inputs)
        try:
            with using_device(self.device.type == "mps"):
                return self._onnx_code.function(self, *inputs)
        except Exception as error:
            if explained := explain(error, [self._onnx_code, *self._onnx_bodies]):
                raise explained from error
            raise

    def run_subgraph(self, number: int, *arguments: Any) -> tuple[Any, ...]:
        return self._onnx_bodies[number].function(self, *arguments)

    def run_numpy(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Inputs by name to a list of NumPy outputs, without gradients."""
        with torch.no_grad():
            results = self(**feeds)
        results = [results] if len(self.onnx_outputs) == 1 else results
        return [to_numpy(result, port.onnx_type) for result, port in zip(results, self.onnx_outputs)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin: float64 stays on the host, shared weights shared, masks finite and scales exact."""
        tensors = dict(self.named_parameters(remove_duplicate=False)) | dict(self.named_buffers(remove_duplicate=False))
        pinned = [tensors[path] for path in self._onnx_host_weights if path in tensors]
        unmoved = {id(tensor) for weight in pinned for tensor in (weight, weight.grad)}
        constants = {id(tensor) for path, tensor in tensors.items() if path.startswith(CONSTANT_PREFIX)}
        scales = [tensors.get(path) for path in self.onnx_program.quantization_scales()]
        never_narrowed = {id(scale) for scale in scales if not isinstance(scale, nn.Parameter)}
        variances = {id(tensor) for path, tensor in tensors.items() if path.endswith(".running_var")}
        paths = defaultdict(list)
        for path, tensor in tensors.items():
            paths[id(tensor)].append(path)
        del tensors, scales  # or each old buffer would outlive its conversion

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in unmoved:
                return tensor
            converted = fn(tensor)
            narrows = converted.element_size() < tensor.element_size()
            if narrows and (id(tensor) in never_narrowed or (id(tensor) in variances and _overflows(converted))):
                return tensor.to(converted.device)
            return _saturated(tensor, converted) if id(tensor) in constants else converted

        super()._apply(convert, recurse)
        for first, *others in paths.values():
            for path in others:
                setattr(*self._owner_and_name(path), getattr(*self._owner_and_name(first)))
        return self

    def _owner_and_name(self, path: str) -> tuple[nn.Module, str]:
        owner, _, name = path.rpartition(".")
        return self.get_submodule(owner), name

    def __reduce__(self) -> tuple[Any, ...]:
        return empty_module, (), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> OnnxModule:
        memo[id(self)] = duplicate = empty_module()
        state = self.__getstate__()
        duplicate.__setstate__(state | {"attributes": copy.deepcopy(state["attributes"], memo)})
        return duplicate

    def __copy__(self) -> OnnxModule:
        duplicate, state = empty_module(), self.__getstate__()
        attributes = {
            name: copy.copy(value) if isinstance(value, dict | set) else value
            for name, value in state["attributes"].items()
        }
        duplicate.__setstate__(state | {"attributes": attributes})
        return duplicate

    def __repr__(self) -> str:
        return display.as_text(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return display.as_html(self)


def empty_module() -> OnnxModule:
    return OnnxModule()


def is_reserved(name: str) -> bool:
    """Whether a child of this name would hide something of the module's own."""
    return name.startswith(("onnx_", "_onnx_")) or name in _GRAPH_MODULE_ATTRIBUTES or hasattr(OnnxModule, name)


_GRAPH_MODULE_ATTRIBUTES = {*vars(OnnxModule()), "_code", "_lineno_map", "_prologue_start"}


def _overflows(variance: Tensor) -> bool:
    """A variance is a square, so it leaves float16's range long before the values do."""
    return not variance.is_meta and bool(variance.isinf().any())


def _saturated(old: Tensor, new: Tensor) -> Tensor:
    if new.dtype == old.dtype or not (old.is_floating_point() and new.is_floating_point()):
        return new
    limits = torch.finfo(new.dtype)
    return torch.where(old.isfinite().to(new.device), new.clamp(limits.min, limits.max), new)


def _parameter_names(names: Sequence[str]) -> list[str]:
    """Each input's own name where Python allows it; otherwise a near one that is no other input's."""
    parameters: list[str] = []
    for name in names:
        near = attribute_name(name if name[:1].isalpha() else f"input_{name}")
        taken = {*_NOT_FOR_PARAMETERS, *parameters, *names} - (
            {name} if name not in (*_NOT_FOR_PARAMETERS, *parameters) else set()
        )
        parameters.append(unique(near, taken.__contains__))
    return parameters


def _make_forward(names: Sequence[str]) -> Callable[..., Any]:
    """A real signature, for torch.export and trainers; and its own code object, which torch.compile caches on."""
    parameters = _parameter_names(names)
    source = (
        f"def forward(self, {''.join(f'{name}=None, ' for name in parameters)}*extra_inputs, **named_inputs):\n"
        f"    return self._onnx_run([{', '.join(parameters)}], extra_inputs, named_inputs)"
    )
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<onnx_mps forward>", "exec"), namespace)
    return namespace["forward"]


def _call_with_input_named_self(module: OnnxModule, /, *inputs: Any, **named: Any) -> Any:
    parameter = _parameter_names(module.input_names)[module.input_names.index("self")]
    return nn.Module.__call__(
        module, *inputs, **{parameter if name == "self" else name: x for name, x in named.items()}
    )
