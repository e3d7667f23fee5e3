"""Results belong to the caller."""

from itertools import combinations

import numpy as np
import pytest
import torch
from onnx import numpy_helper, parser

import onnx_mps

FEEDS = {"x": np.float32([1, -2, 3]), "c": np.array(True)}
BRANCHES = "then_branch = a() => (float[3] u) {{ u = {} }}, else_branch = b() => (float[3] v) {{ v = Neg(x) }}"


def model_of(body):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g(float[N] x, bool c) => (y, z) {{ {body} }}')
    model.graph.initializer.append(numpy_helper.from_array(np.arange(100, dtype="f") + 0.25, "table"))
    return model


@pytest.mark.parametrize(
    "body",
    [
        f"y = If(c)<{BRANCHES.format('Constant<value=float[3]{0,0,0}>()')}>  z = Neg(x)",
        f"h = Abs(x)  y = If(c)<{BRANCHES.format('Identity(h)')}>  z = Identity(h)",
        "s = Shape(x)  y = ConstantOfShape(s)  z = ConstantOfShape(s)",
        "y = Shape(x)  z = Shape(x)",
        "y = Tanh(x)  z = Tanh(x)",
        "y = Tanh(x)  z = Transpose(y)",
        "y = Tanh(x)  z = Dropout(y)",
        "y = Tanh(x)  z = ReduceSum<noop_with_empty_axes=1>(y)",
        "y = Dropout(table)  z = Sum(table)",
        "s = Shape(x)  o = Sub(s, s)  y = Slice(table, o, s)  z = Clip(y)",
        "s = Shape(x)  t = Concat<axis=0>(s, s)  h = ConstantOfShape(s)  y = Expand(h, t)  z = Neg(x)",
        "s = Shape(x)  t = Concat<axis=0>(s, s)  h = Tanh(x)  e = Expand(h, t)  y = Transpose(e)  z = Neg(x)",
        "h = Tanh(x)  y = SequenceConstruct(h, h, table)  z = Identity(h)",
    ],
)
@pytest.mark.parametrize("trainable", [True, False])
def test_changing_a_result_changes_nothing_else(body, trainable, device):
    module = onnx_mps.load(model_of(body), trainable=trainable).to(device)

    @torch.no_grad()
    def results():
        return [item for result in module(**FEEDS) for item in (result if isinstance(result, list) else [result])]

    expected, changed = [result.clone() for result in results()], results()
    assert not any(a.untyped_storage() is b.untyped_storage() for a, b in combinations(changed, 2))
    for result in changed:
        result += 100
    torch.testing.assert_close(results(), expected)


def test_two_blocks_that_share_their_work_do_not_share_their_results():
    model = model_of("y = Neg(x)  z = Neg(x)")
    model.graph.node[0].name, model.graph.node[1].name = "/first/Neg", "/second/Neg"
    assert not np.shares_memory(*onnx_mps.load(model).run_numpy(FEEDS))


def test_results_that_are_apart_are_not_copied(counts):
    module = onnx_mps.load(model_of("y = Tanh(x)  z = ReduceSum(y)")).to("mps")
    x = torch.ones(3, device="mps")
    counts.clear()
    module(x)
    assert counts.launches.total() == 2
