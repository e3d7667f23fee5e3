"""What a node's operator is: its function, signature and properties, and the table in which nodes look them up."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args, get_origin

from onnx_mps.ir.facts import Shapes


class Form(enum.Enum):
    """How an input reaches an operator's function."""

    TENSOR = enum.auto()
    LIST = enum.auto()
    NUMBER = enum.auto()
    HOST_TENSOR = enum.auto()
    OPERAND = enum.auto()
    TENSOR_OR_NUMBER = enum.auto()
    PACKED = enum.auto()


READ_ON_HOST = (Form.LIST, Form.NUMBER, Form.HOST_TENSOR)
# Keyword-only parameters that the translator fills in.
CONTEXT = {
    "device": "torch.device: where to create a result that no input tensor locates",
    "torch_types": "Mapping[int, torch.dtype]: the dtype that holds each ONNX type now; follows `.half()`",
    "input_types": "tuple[int | None, ...]: the ONNX type of each input, None if absent or unknown",
    "wanted": "tuple[bool, ...]: one entry per output that the node lists, false where nothing reads it",
    "opset": "int: the version of the operator's domain that the node is under",
    "training": "bool: whether the module is in training mode",
    "graph": "adds nodes: the function runs once at load, on values, and its nodes replace this one (see `ops.ml`)",
}

# Starts the domain of an operator that a user registered, so that no pass takes it for the built-in one.
CUSTOM = "custom:"

# How an operator treats the axes of its operands. `sizes/` has the rules that follow from each.
AxisRule = Literal[
    "broadcast",  # the operands are broadcast against each other
    "matmul",  # they are multiplied as matrices, and a third is added
    "along",  # it works along the axis that its `axis` names, and leaves the others alone
    "trailing",  # the same for that axis and all later ones
    "reduce",  # the same for the axes that its `axes` names
    "rows",  # the same for the last axis
    "matrices",  # the same for the last two
    "batched",  # the operands and the results start with the batch
    "windows",  # batched, and each other axis of the result follows from the same axis of the operand
    "pool",  # windows without weights
    "resampled",  # batched, and another input gives the result's sizes
    "table",  # an operator of ai.onnx.ml, which takes a row for each sample
    # These describe one operator, with its variants.
    "affine_grid", "concat", "dynamic_scale", "einsum", "expand", "flatten", "fourier", "gather", "gather_elements",
    "gather_nd", "integer_product", "measure", "one_hot", "packed_attention", "pad", "quantize", "recurrent", "reshape",
    "resize", "rotary", "scatter_elements", "scatter_nd", "slice", "softmax", "split", "squeeze", "standardize", "tile",
    "top_k", "transpose", "unpool", "unsqueeze",
]  # fmt: skip

Attributes = Mapping[str, Any]
# From one fact per input (None if absent or unknown) and the attributes, the same fact per output.
FactRule = Callable[[Sequence[int | None], Attributes], Sequence[int | None]]
# From a node and its inputs' shapes (None if absent or unknown), the shapes of its leading outputs.
ShapeRule = Callable[..., Shapes]


@dataclass(frozen=True)
class FormalParameter:
    name: str
    form: Form
    default: Any
    choices: tuple[Any, ...]
    optional: bool

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty


@dataclass(frozen=True)
class OperatorSignature:
    inputs: tuple[FormalParameter, ...]
    variadic: FormalParameter | None
    attributes: dict[str, FormalParameter]
    context: tuple[str, ...]
    any_attribute: bool

    def input_at(self, index: int) -> FormalParameter | None:
        return self.inputs[index] if index < len(self.inputs) else self.variadic


@dataclass(frozen=True)
class Operator:
    """One meaning of an operator, from version `since` of its domain until the next registered meaning.

    outputs: how many the function gives. With 1 it returns the value; otherwise a tuple or list, which may hold
        None, or end early, where `wanted` is false. None means any number.
    weights: the inputs that hold learned tensors when the file stores them.
    random: the result differs between calls, so it is never folded or shared.
    waits: why the function waits for the device, if it does.
    shader: the Metal kernel that it can launch.
    torch_suffices: from the call's arguments and keywords, whether it normally does without that kernel.
    refuse: from the attributes and input types, the cause why a node cannot be computed exactly, or None.
    types, ranks: inference for operators that have no ONNX schema. By default all outputs have the type of the
        first input and an unknown rank.
    shapes: the sizes of its results, where the schema or `ranks` tells too little; see `ops/helpers/shapes.py`.

    What the operator is, for the passes that treat a whole family alike:

    axes: how it treats axes; `elementwise` implies "broadcast". Without one, a batch is run sample by sample.
    operands: the inputs that `axes` is about. By default the first, or all that the rule combines.
    shared: the inputs that start with the batch if they have this rank, unless all samples share them.
    elementwise: each element of the result depends only on the inputs' elements at its place, after broadcasting.
    expression: that dependence in the Metal language, over the function's parameters as floats. It implies
        `elementwise`. A variadic operator combines `a` and `b`. It may call the functions of
        `mps/kernels/generated/formulas.h`, and LARGEST is the result's largest finite number. Where the formula
        depends on an attribute or on an omitted input, this is a function of the arguments by name.
    moves: the inputs whose elements it only selects, repeats or rearranges.
    view: the result can share the first input's memory. It implies that this input is moved.
    reduces: it combines the elements along some axes, so the result is no larger than the input.
    grows: the result's size comes from an input's value, not from its size.
    quantized: it reads or writes quantised numbers. `scales` and `rounds` imply it.
    scales: the inputs that hold the step between two quantised numbers.
    rounds: its result depends on activations that are rounded to such steps, by it or just before it.
    """

    function: Callable[..., Any]
    name: str
    domain: str = ""
    since: int = 1
    outputs: int | None = 1
    weights: tuple[str, ...] = ()
    random: bool = False
    waits: str | None = None
    shader: str | None = None
    torch_suffices: Callable[[Sequence[Any], Attributes], bool] | None = None
    refuse: Callable[[Attributes, Sequence[int | None]], str | None] | None = None
    types: FactRule | None = None
    ranks: FactRule | None = None
    shapes: ShapeRule | None = None
    axes: AxisRule | None = None
    operands: tuple[str, ...] = ()
    shared: Mapping[str, int] = field(default_factory=dict, hash=False)
    elementwise: bool = False
    expression: str | Callable[[Attributes], str] | None = None
    moves: tuple[str, ...] = ()
    view: bool = False
    reduces: bool = False
    grows: bool = False
    quantized: bool = False
    scales: tuple[str, ...] = ()
    rounds: bool = False

    def __post_init__(self) -> None:
        is_elementwise = self.elementwise or self.expression is not None
        implied = {
            "elementwise": is_elementwise,
            "axes": self.axes or ("broadcast" if is_elementwise else None),
            "moves": self.moves or ((self.signature.inputs[0].name,) if self.view else ()),
            "quantized": self.quantized or self.rounds or bool(self.scales),
        }
        for name, value in implied.items():
            object.__setattr__(self, name, value)

    @cached_property
    def signature(self) -> OperatorSignature:
        return _read_signature(self.function)


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    if get_origin(hint) is not Literal:
        for argument in get_args(hint):
            yield from _parts(argument)


def _read_signature(function: Callable[..., Any]) -> OperatorSignature:
    inputs, variadic, attributes, context, any_attribute = [], None, {}, [], False
    for name, formal in inspect.signature(function, eval_str=True).parameters.items():
        parts = list(_parts(formal.annotation))
        form = next((part for part in parts if isinstance(part, Form)), Form.TENSOR)
        choices = tuple(choice for part in parts if get_origin(part) is Literal for choice in get_args(part))
        parameter = FormalParameter(
            name, form, formal.default, choices, type(None) in parts or formal.annotation is formal.empty
        )
        if formal.kind is formal.VAR_POSITIONAL:
            variadic = parameter
        elif formal.kind is formal.VAR_KEYWORD:
            any_attribute = True
        elif formal.kind is not formal.KEYWORD_ONLY:
            inputs.append(parameter)
        elif name in CONTEXT:
            context.append(name)
        else:
            attributes[name] = parameter
    return OperatorSignature(tuple(inputs), variadic, attributes, tuple(context), any_attribute)


# By domain and name, each meaning by its first version, the latest first.
_TABLE: dict[tuple[str, str], dict[int, Operator]] = {}


def add(operator: Operator) -> None:
    key = operator.domain, operator.name
    _TABLE[key] = dict(sorted((_TABLE.get(key, {}) | {operator.since: operator}).items(), reverse=True))


def find(domain: str, name: str, version: int) -> Operator | None:
    """The operator as it is defined at `version` of its domain, or None."""
    for since, operator in _TABLE.get((domain, name), {}).items():
        if since <= version:
            return operator
    return None


def operators() -> list[Operator]:
    """All built-in operators."""
    built_in = [meanings for (domain, _), meanings in sorted(_TABLE.items()) if not domain.startswith(CUSTOM)]
    return [meanings[since] for meanings in built_in for since in sorted(meanings)]
