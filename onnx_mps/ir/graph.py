"""Values, nodes and graphs, with exact use counts."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import FunctionProto, ModelProto, ValueInfoProto

from onnx_mps.ir.data import Data, Role
from onnx_mps.ir.facts import UNKNOWN, Facts, Shape
from onnx_mps.ir.operators import READ_ON_HOST, AxisRule, Form, FormalParameter, Operator, find
from onnx_mps.ir.sources import GraphSource, LeafSource, NodeSource
from onnx_mps.text import printable

INTERNAL = "onnx_mps"  # the domain of the operators that passes introduce
COMPUTED = object()  # an argument that is known only at run time


class Origin(NamedTuple):
    """A node of the file. `output` is its first output's name, which identifies it where it has no name."""

    name: str
    op: str
    output: str

    def __str__(self) -> str:
        op = printable(self.op)
        return f"node {self.name!r} ({op})" if self.name else f"the {op} node that gives {self.output!r}"


class Value:
    """A graph input, a node's output, or, with `data`, a leaf that every graph of the model can read.

    users: the nodes that read it and the graphs that return it, each with how often.
    declared: the type that the file gives it, which is written back but never relied on.
    """

    __slots__ = ("data", "declared", "facts", "name", "producer", "source", "users")

    def __init__(self, name: str, facts: Facts = UNKNOWN, data: Data | None = None) -> None:
        self.name = name
        self.facts = facts if data is None else Facts(data.onnx_type, data.shape)
        self.data = data
        self.producer: Node | None = None
        self.users: dict[Node | Graph, int] = {}
        self.declared: ValueInfoProto | None = None
        self.source: LeafSource | None = None

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    @property
    def dtype(self) -> int | None:
        return self.facts.dtype

    @property
    def shape(self) -> Shape | None:
        return self.facts.shape

    @property
    def rank(self) -> int | None:
        return None if self.facts.shape is None else len(self.facts.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None and self.data.role is Role.CONSTANT

    @property
    def is_learned(self) -> bool:
        return self.data is not None and self.data.role is Role.LEARNED

    @property
    def constant(self) -> np.ndarray | None:
        """The contents, unless they are a weight's or depend on the inputs."""
        return self.data.array if self.data is not None and self.data.role is Role.CONSTANT else None

    @property
    def readers(self) -> list[Node]:
        """The users that are nodes."""
        return [user for user in self.users if isinstance(user, Node)]

    @property
    def only_user(self) -> Node | None:
        user = next(iter(self.users)) if len(self.users) == 1 else None
        return user if isinstance(user, Node) else None

    @property
    def only_reader(self) -> Node | None:
        """The one user, apart from the nodes that only take the value's shape."""
        users = [user for user in self.users if not (isinstance(user, Node) and user.kind == "Shape")]
        return users[0] if len(users) == 1 and isinstance(users[0], Node) else None

    @property
    def operands(self) -> list[Value]:
        """The present inputs of the value's producer, if it has one."""
        return self.producer.present_inputs if self.producer else []

    def behind(self, kinds: Collection[str]) -> Value:
        """The value that this one is made of by any number of these operators, each from its first input."""
        value = self
        while value.producer and value.producer.kind in kinds:
            value = value.operands[0]
        return value

    def add_user(self, user: Node | Graph) -> None:
        self.users[user] = self.users.get(user, 0) + 1


class Node:
    """One application of an operator.

    Attributes are numbers, strings, tuples of them, `Data` for tensors, or a TypeProto.

    origins: the file's nodes that this one stands for, the one that gives its result first.
    scope: the dotted path of the module that the exporter says it came from. Names are made from it.
    stack: the modules that were running, outermost first, by path: `("layer1", "layer1.0", "layer1.0.conv1")`.
        Each becomes a block that users call and hook, so a rewrite for speed stays within one stack. It is empty
        for every node of a module that is lowered flat.
    """

    __slots__ = (
        "attributes", "domain", "inputs", "op", "opset", "origins", "outputs", "removed", "scope", "source", "stack",
        "subgraphs",
    )  # fmt: skip

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attributes: dict[str, Any],
        domain: str,
        opset: int,
        origins: Sequence[Origin],
        scope: str = "",
    ) -> None:
        self.op, self.domain, self.opset = op, domain, opset
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.attributes = attributes
        self.subgraphs: dict[str, Graph] = {}
        self.origins, self.scope = list(origins), scope
        self.stack: tuple[str, ...] = ()
        self.source: NodeSource | None = None
        self.removed = False
        for value in self.inputs:
            if value is not None:
                value.add_user(self)
        for value in self.outputs:
            value.producer = self

    def __repr__(self) -> str:
        return f"{self.outputs} = {self.kind}({self.inputs}, {self.attributes})"

    @property
    def kind(self) -> str:
        """The operator's name, qualified outside the standard domain: `acme.Relu` is not `Relu`."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def operator(self) -> Operator | None:
        return find(self.domain, self.op, self.opset)

    @property
    def axis_rule(self) -> AxisRule | None:
        return operator.axes if (operator := self.operator) else None

    @property
    def operand_positions(self) -> list[int]:
        """The positions of the present inputs that `axis_rule` is about."""
        if (operator := self.operator) is None:
            return []
        if operator.operands:
            # Quantised operands of any number come in threes: the codes, their scale and their zero point.
            is_variadic = operator.axes == "concat" and operator.quantized
            positions = self.positions(operator.operands)
            return [position for position in positions if not is_variadic or (position - positions[0]) % 3 == 0]
        takes_all = operator.elementwise or operator.axes in ("concat", "einsum")
        count = None if takes_all else 2 if operator.axes == "matmul" else 1
        return [position for position, value in enumerate(self.inputs[:count]) if value]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def present_inputs(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def input_types(self) -> list[int | None]:
        return [value.dtype if value else None for value in self.inputs]

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def formal(self, index: int) -> FormalParameter | None:
        """The parameter of the operator's function that an input fills."""
        return operator.signature.input_at(index) if (operator := self.operator) else None

    def positions(self, names: Collection[str]) -> list[int]:
        """The positions of the present inputs that fill the named parameters."""
        formals = ((index, self.formal(index)) for index, value in enumerate(self.inputs) if value)
        return [index for index, formal in formals if formal and formal.name in names]

    @property
    def input_forms(self) -> list[Form]:
        return [formal.form if formal else Form.TENSOR for formal in map(self.formal, range(len(self.inputs)))]

    @property
    def host_inputs(self) -> list[Value]:
        """The inputs that the operator reads on the host, such as sizes and axes."""
        return [value for value, form in zip(self.inputs, self.input_forms) if value and form in READ_ON_HOST]

    def argument(self, name: str, index: int, default: Any = None) -> Any:
        """A setting that old opsets give as an attribute, and new ones as input `index`.

        An input that is not constant gives `COMPUTED`.
        """
        value = self.input(index)
        if value is None:
            return self.attributes.get(name, default)
        return COMPUTED if value.constant is None else value.constant.tolist()


class Graph:
    """A list of nodes in execution order, with inputs and outputs. A subgraph reads outer values directly."""

    __slots__ = ("declared_shapes", "inputs", "nodes", "outputs", "source")

    def __init__(self, inputs: Iterable[Value], nodes: Iterable[Node], outputs: Iterable[Value]) -> None:
        self.inputs, self.nodes, self.outputs = list(inputs), list(nodes), list(outputs)
        self.declared_shapes: list[list[int]] = [[] for _ in self.outputs]
        self.source: GraphSource | None = None
        for value in self.outputs:
            value.add_user(self)

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs before the node that holds them."""
        for node in self.nodes:
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()
            yield node

    def graphs(self) -> list[Graph]:
        """This graph, and all those inside it."""
        return [self, *(subgraph for node in self.walk() for subgraph in node.subgraphs.values())]

    def leaves(self) -> list[Value]:
        found: dict[Value, None] = {}
        for node in self.walk():
            returned = [value for subgraph in node.subgraphs.values() for value in subgraph.outputs]
            found.update((value, None) for value in node.present_inputs + returned if value.data is not None)
        return list(found | {value: None for value in self.outputs if value.data is not None})


def produced_by(value: Value | None, *kinds: str) -> Node | None:
    """The node that gives the value, if it is of one of these kinds."""
    return value.producer if value and value.producer and value.producer.kind in kinds else None


@dataclass
class Model:
    """A graph, with all else that its file holds.

    header: gives the producer, doc string and metadata. Its graph and functions are not read.
    opsets: the version of each domain. The writer converts nodes of other versions.
    functions: those that the graph's nodes call.
    stored: every tensor of the file as a leaf, by site, those in functions and attributes included.
    """

    graph: Graph
    header: ModelProto
    opsets: dict[str, int]
    functions: list[FunctionProto] = field(default_factory=list)
    stored: list[Value] = field(default_factory=list)
