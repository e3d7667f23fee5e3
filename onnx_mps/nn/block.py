"""A block: a module of the original model, with the code that the file has for it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, cast

from onnx import TensorProto
from torch import Tensor, fx, nn

from onnx_mps.errors import OnnxMpsError
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.lowering.program import ANCHORS, Program, anchors
from onnx_mps.mps.workarounds.threads import using_device
from onnx_mps.nn import compiling, pickling
from onnx_mps.nn.checkpointing import run_checkpointed
from onnx_mps.nn.code import Code
from onnx_mps.nn.containers import Numbered, Part
from onnx_mps.nn.conversion import constant_as
from onnx_mps.nn.exporting import is_exported_from_mps, run_on_host
from onnx_mps.nn.failures import explain
from onnx_mps.nn.layers.dispatch import run_as

if TYPE_CHECKING:
    from onnx_mps.nn.kept import KeptGraph

_ANCHOR = ANCHORS[TensorProto.FLOAT]
_CODES_BY_DTYPE = {TORCH_TYPES[code]: code for code in ANCHORS}


class Block(Part, fx.GraphModule):
    """A module that runs an fx graph. It takes its main input first, and finds all else among its own children.

    _onnx_kept, _onnx_path: the graph that it was lowered from, and its place there, which give its code again.
    _onnx_program: shared with its copies until `graph` is read, since a user may then edit it.
    _onnx_unedited: the code that it was lowered to.
    _onnx_compiled: what stands in for its code on mps. With None it always runs plain.
    """

    _onnx_kept: KeptGraph
    _onnx_path: str
    _onnx_program: Program
    _onnx_code: Code
    _onnx_unedited: Code | None
    _onnx_original_class = ""
    _onnx_checkpointed = False
    _onnx_is_traceable = True
    _onnx_compiled: compiling.Compilations | None
    _onnx_traits: Traits
    _lineno_map = None  # torch.compile asks a GraphModule for it

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Make a block without the class of its own that a GraphModule would get.

        Sharing a class lets torch.compile reuse a block's graph.
        """
        return object.__new__(cls)

    def __init__(self) -> None:
        """An empty block, for `load` and unpickling to fill."""
        # As a plain Block, since its own class may hide attributes that GraphModule sets.
        kind, self.__class__ = type(self), Block
        fx.GraphModule.__init__(self, nn.Module(), fx.Graph(), "Block")
        self.__class__ = kind
        del self._graph

    def forward(self, *inputs: Any) -> Any:
        if is_exported_from_mps(self, inputs):
            return run_on_host(self, Block.forward, inputs)
        try:
            with using_device(getattr(self._onnx_on_device(inputs), "is_mps", False)):
                if self._onnx_checkpointed:
                    return run_checkpointed(self, Block._onnx_run_code, self._onnx_code, *inputs)
                return self._onnx_run_code(self._onnx_code, *inputs)
        except Exception as error:
            if explained := explain(error, self, inputs):
                raise explained from error
            raise

    def _onnx_on_device(self, inputs: tuple[Any, ...]) -> Any:
        """A tensor that shows where the block runs. A whole model may be given its inputs on the host."""
        return self._buffers.get(_ANCHOR, inputs[0] if inputs else None)

    def _onnx_run_code(self, code: Code, *inputs: Any) -> Any:
        return compiling.run(self, code.graph, code.run, self._onnx_on_device(inputs), *inputs)

    def _onnx_run_subgraph(self, number: int, *arguments: Any) -> tuple[Any, ...]:
        return self._onnx_run_code(self._onnx_bodies[number], *arguments)

    def _onnx_check_addition(self, name: str) -> None:
        """Warn of a new child, unless the code calls it. So a child that was deleted may be put back."""
        read = (str(node.target) for node in self._onnx_program.own_nodes() if node.op in ("call_module", "get_attr"))
        if name not in (path.partition(".")[0] for path in read):
            super()._onnx_check_addition(name)

    def _onnx_layer(self, input: Tensor) -> Tensor:
        return run_as(getattr(nn, self._onnx_traits.layer), self, input)

    def _onnx_install(self, program: Program, edited: bool = False) -> None:
        """Take on a program, with its constants on the block's device and in its float types."""
        self._onnx_program, self._onnx_host = program, program.host
        if program.code is None:
            program.code = Code(program.graph)
        self._onnx_code = cast(Code, program.code)
        self._onnx_bodies = {number: Code(body) for number, body in program.bodies.items()}
        self._onnx_compiled = compiling.Compilations() if self._onnx_kept.options.optimize else None
        self._onnx_unedited = None if edited else self._onnx_code
        reads_anchors = any(node.op == "get_attr" and node.target in ANCHORS.values() for node in program.own_nodes())
        needs_anchors = reads_anchors or program.constants or not self._onnx_path
        if needs_anchors and self._buffers.keys().isdisjoint(ANCHORS.values()):
            self._buffers.update(anchors())
        for name, constant in program.constants.items():
            # A constant that is no float takes only the anchor's device.
            anchor = self.get_buffer(ANCHORS[_CODES_BY_DTYPE.get(constant.tensor.dtype, TensorProto.FLOAT)])
            dtype = anchor.dtype if constant.tensor.dtype in _CODES_BY_DTYPE else constant.tensor.dtype
            self._buffers[name] = constant_as(constant, anchor.device, dtype)
        self._non_persistent_buffers_set |= self._buffers.keys() & {*ANCHORS.values(), *program.constants}

    @property
    def onnx_program(self) -> Program:
        return self._onnx_program

    @property
    def onnx_graph_edited(self) -> bool:
        """Whether the fx graph is no longer the one that the file was lowered to."""
        if self._onnx_unedited is None:
            return True
        return "_graph" in vars(self) and not Code(self._graph).computes_as(self._onnx_unedited)

    # torch.fx's interface.

    @property
    def graph(self) -> fx.Graph:
        if "_graph" not in vars(self):
            self._onnx_own(_copy_of(self._onnx_program.graph))
        return self._graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        self._graph = graph
        if "_onnx_program" in vars(self):
            self._onnx_own(graph)
            self.recompile()

    def _onnx_own(self, graph: fx.Graph) -> None:
        # Without this cycle, dropping the module frees its weights at once.
        graph.owning_module = cast(fx.GraphModule, weakref.proxy(self))
        self._graph, self._onnx_program = graph, replace(self._onnx_program, graph=graph, code=None)

    @property
    def code(self) -> str:
        """The source of the plain path, as tracebacks and pdb show it."""
        return self._onnx_code.source

    def recompile(self) -> Any:
        if "_graph" in vars(self):
            self._onnx_code = Code(_copy_of(self._graph))  # further edits wait for the next `recompile`
        return self._onnx_program.graph.python_code("self")

    def to_folder(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OnnxMpsError(
            "to_folder would write code that cannot run apart from onnx_mps. Use onnx_mps.save_onnx(module, path), or "
            "torch.save(module, path)."
        )

    # Copies and pickles.

    # A wrapper that passes unknown attributes on, as peft's do, would hand out such a method, and its copy would be the
    # bare block. Without one, `deepcopy` goes by `__reduce__`.
    __deepcopy__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        state = pickling.state_of(self)
        if "_onnx_traits" not in vars(type(self)):  # torch makes such a subclass when it parametrizes a weight
            return _empty_of, (type(self),), state
        return _Maker(type(self), self._onnx_empty_maker()), (tuple(self._onnx_traits),), state

    def _onnx_empty_maker(self) -> Callable[[tuple[Any, ...]], Block]:
        """The function that makes an empty block of this kind from its traits."""
        return empty_block

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, state)

    def __copy__(self) -> Block:
        duplicate, state = _empty_of(type(self)), pickling.state_of(self)
        attributes = {
            name: copy.copy(value) if isinstance(value, dict | set) else value
            for name, value in state["attributes"].items()
        }
        pickling.restore(duplicate, state | {"attributes": attributes})
        return duplicate

    def _get_name(self) -> str:
        return self._onnx_original_class or f"{self._onnx_traits.layer}Block"

    __str__ = nn.Module.__repr__


def _empty_of(kind: type[Block]) -> Block:
    block = object.__new__(kind)
    Block.__init__(block)
    return block


@dataclass
class _Maker:
    """Makes the empty block for a deep copy, which keeps its source's class. A pickle gets `function` in its place."""

    kind: type[Block]
    function: Callable[[tuple[Any, ...]], Block]

    def __call__(self, traits: tuple[Any, ...]) -> Block:
        return _empty_of(self.kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.function,)


def _copy_of(graph: fx.Graph) -> fx.Graph:
    duplicate = fx.Graph()
    duplicate.output(duplicate.graph_copy(graph, {}))
    return duplicate


class Traits(NamedTuple):
    """What sets a block's class apart.

    shadowing: its children and weights that are named like one of its attributes, which they hide.
    layer: the class in `torch.nn` that it extends, if it is a norm that does more than normalise.
    """

    is_numbered: bool = False
    shadowing: tuple[str, ...] = ()
    layer: str = ""


Block._onnx_traits = Traits()


def class_for(base: type[Block], traits: Traits) -> type[Block]:
    members: dict[str, Any] = {name: _child_property(name) for name in traits.shadowing}
    members |= {"_onnx_traits": traits, "__module__": base.__module__}
    if traits.layer:
        own = {"__init__": base.__init__, "forward": base.forward}
        return type(base.__name__, (getattr(nn, traits.layer), base), members | own)
    return type(base.__name__, (base, Numbered) if traits.is_numbered else (base,), members)


def _child_property(name: str) -> property:
    return property(lambda module: nn.Module.__getattr__(module, name))


@cache
def _block_class(traits: Traits) -> type[Block]:
    return Block if traits == Traits() else class_for(Block, traits)


def empty_block(traits: tuple[Any, ...]) -> Block:
    return _block_class(Traits(*traits))()
