"""Seeded random graphs that mix data, weights and shape arithmetic, held against onnxruntime at two shapes."""

import numpy as np
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import onnx_mps
from tests.support.graphs import assert_same, make_model, run_onnxruntime

REJECTED = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
    ValueError,
)
SHAPES = [(2, 3, 4), (1, 5, 4)]


class Grower:
    """Proposes nodes at random, and keeps those that onnxruntime runs at both shapes."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.feeds = [{"x": self.rng.standard_normal(shape, np.float32)} for shape in SHAPES]
        self.nodes, self.weights, self.values = [], {}, {"x": self.feeds[0]["x"]}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def stored(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def value(self, kind):
        names = [name for name, array in self.values.items() if array.dtype.kind == kind]
        if names and self.rng.random() < 0.8:
            return self.pick(names[-4:] + names)
        shape = self.pick([(), (), (1,), (1, 1), (4,), (3,)])
        numbers = self.rng.integers(-2, 4, shape)
        return self.stored({"i": numbers, "b": numbers > 0, "f": np.float32(numbers * self.pick([1, 0.37]))}[kind])

    def proposal(self):
        kind, axis = self.pick("fi"), int(self.rng.integers(-2, 2))
        a, b, ints = self.value(kind), self.value(kind), lambda *items: self.stored(np.array(items))
        return self.pick(
            [
                lambda: ("Shape", [a], self.pick([{}, {}, {"start": axis}])),
                lambda: ("Size", [a], {}),
                lambda: (
                    self.pick(["Add", "Sub", "Mul", "Min", "Max", "Less", "Equal"][: 7 if kind == "i" else 5]),
                    [a, b],
                    {},
                ),
                lambda: ("Div", [a, self.stored(np.array(self.pick([-2, 1, 3]), "f" if kind == "f" else "i8"))], {}),
                lambda: (self.pick(["Neg", "Abs", "Identity", "Transpose", "Squeeze"]), [a], {}),
                lambda: ("Cast", [self.value(self.pick("ib"))], {"to": self.pick([1, 7, 9])}),
                lambda: ("Where", [self.value("b"), a, b], {}),
                lambda: (
                    "Gather",
                    [a, self.pick([self.value("i"), self.stored(axis)])],
                    {"axis": self.pick([0, axis])},
                ),
                lambda: ("Concat", [a, b], {"axis": self.pick([0, axis])}),
                lambda: ("Unsqueeze", [a, ints(axis)], {}),
                lambda: ("Slice", [a, ints(axis), self.pick([ints(9), self.value("i")])], {}),
                lambda: (
                    self.pick(["Reshape", "Expand"]),
                    [a, self.pick([self.value("i"), ints(-1), ints(0, -1)])],
                    {},
                ),
                lambda: ("ConstantOfShape", [self.value("i")], {}),
                lambda: ("Range", [self.stored(0), self.value("i"), self.stored(1)], {}),
                lambda: (
                    self.pick(["ReduceSum", "ReduceProd"][: 1 + (kind == "i")]),
                    [a, ints(axis)],
                    {"keepdims": axis % 2},
                ),
                lambda: ("MatMul", [self.value("f"), self.stored(self.rng.standard_normal((4, 4), np.float32))], {}),
                lambda: ("Softmax", [self.value("f")], {"axis": axis}),
            ]
        )()

    def model(self, nodes, outputs):
        return make_model(nodes, self.feeds[0], outputs, self.weights, opset=18)

    def grow(self):
        op, inputs, attributes = self.proposal()
        node = helper.make_node(op, inputs, [name := f"v{len(self.nodes)}"], **attributes)
        try:
            first, second = (run_onnxruntime(self.model([*self.nodes, node], [name]), feeds)[0] for feeds in self.feeds)
        except REJECTED:
            return
        # Small values keep later shapes small.
        if all(0 < x.size < 500 and x.ndim < 6 and abs(x.astype(float)).max() < 25 for x in (first, second)):
            self.nodes.append(node)
            self.values[name] = first


def scatter_over_scopes(model, rng):
    """Names as an exporter might give them, but with scopes that are entered and left at random."""
    stack = []
    for node in model.graph.node:
        if rng.random() < 0.5:
            stack = stack[: rng.integers(len(stack) + 1)]
            stack += rng.choice(["a", "a_1", "b", "0", "1", "layers.0", "layers.1"], rng.integers(3)).tolist()
        node.name = "/".join(["", *stack, node.output[0]]) if rng.random() < 0.9 else ""


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_agree(seed, accelerator):
    grower = Grower(seed)
    while len(grower.nodes) < 25:
        grower.grow()
    read = {name for node in grower.nodes for name in node.input}
    model = grower.model(grower.nodes, [name for name in grower.values if name not in read])
    if seed % 5:
        scatter_over_scopes(model, grower.rng)
    for device, options in (("cpu", {"optimize": False}), (accelerator, {}), (accelerator, {"trainable": False})):
        module = onnx_mps.load(model, **options).to(device)
        for feeds in grower.feeds:
            assert_same(module.run_numpy(feeds), run_onnxruntime(model, feeds))
