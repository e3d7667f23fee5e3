"""The common tensor operators trace with dynamic sizes, also as their shape arguments."""

import pytest
import torch

from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ops.standard import (
    activations,
    arithmetic,
    binary,
    creation,
    gather,
    matmul,
    movement,
    reductions,
    shape,
)
from tests.support.layer_checks import Layer, random_tensors

ON_CPU = {"device": torch.device("cpu"), "torch_types": TORCH_TYPES}
LARGEST = 2**63 - 1
LOWEST = torch.tensor([torch.finfo(torch.float32).min])


def positions(x):
    return creation.range_(0, x.shape[1], 1, input_types=(7, 7, 7), **ON_CPU)


FUNCTIONS = {
    "reshape": lambda x: shape.reshape(x, [0, x.shape[1], 2, -1]),
    "flatten": lambda x: shape.flatten(x, axis=2),
    "squeeze": lambda x: shape.squeeze(shape.unsqueeze(x, [0, -1]), [0]),
    "expand": lambda x: shape.expand(x[:, :1], [2, x.shape[0], x.shape[1], 1]),
    "slice": lambda x: movement.slice_(x, [1, 0], [LARGEST, x.shape[1] - 1], [0, 1]),
    "slice backwards": lambda x: movement.slice_(x, [-1], [-LARGEST], [1], [-1]),
    "split": lambda x: movement.split(x, [1, x.shape[1] - 1], axis=1, wanted=(True, True))[1],
    "tile": lambda x: movement.tile(x, [1, 2, x.shape[0]]),
    "gather": lambda x: gather.gather(x, positions(x), axis=1),
    "gather last": lambda x: gather.gather(x, x.shape[1] - 1, axis=1),
    "fill": lambda x: creation.constant_of_shape(x.shape, value=LOWEST, **ON_CPU),
    "float range": lambda x: creation.range_(0.0, torch.sym_float(x.shape[1]), 1.0, input_types=(1, 1, 1), **ON_CPU),
    "arithmetic": lambda x: arithmetic.div(binary.add(positions(x), x.shape[0]), 2),
    "bounds": lambda x: arithmetic.clip(positions(x), 1, x.shape[0]),
    "where": lambda x: binary.where(binary.less(positions(x), x.shape[0]), positions(x), x.shape[1]),
    "softmax": lambda x: activations.flat_softmax(x, axis=1),
    "mean": lambda x: reductions.reduce_mean(x, [0, -2]),
    "running sum": lambda x: reductions.cum_sum(x, 1),
    "product": lambda x: matmul.mat_mul(x, shape.transpose(x, perm=[0, 2, 1])),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_export_serves_other_sizes(name):
    example, other = random_tensors((4, 5, 6), (7, 9, 6))
    dynamic = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    program = torch.export.export(Layer(FUNCTIONS[name]), (example,), dynamic_shapes=(dynamic,))
    torch.testing.assert_close(program.module()(other), FUNCTIONS[name](other))
