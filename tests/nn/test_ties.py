"""An embedding and an output matrix that a file stores twice are one Parameter, for as long as they are equal."""

import copy
import pickle

import numpy as np
import pytest
import torch

import onnx_mps
from tests.nn.stored.models import written
from tests.support.graphs import assert_same, run_onnxruntime

TABLE = np.random.default_rng(0).standard_normal((6, 4), np.float32)
FEEDS = {"ids": np.array([1, 5])}


def model(table=TABLE, matrix=TABLE.T):
    text = (
        'g(int64[N] ids) => (float[N,6] y) { h = Gather("embed.weight", ids)  ["/head/MatMul"] y = MatMul(h, val_1) }'
    )
    return onnx_mps.load(written(text, embed__weight=table, val_1=matrix))


def test_the_tie_survives_moves_copies_and_its_own_state(device):
    module = model().to(device).half()
    module.load_state_dict({key: value.clone() for key, value in module.state_dict().items()})
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module.cpu()))):
        assert each.head.weight is each.embed.weight


@pytest.mark.parametrize(
    ("table", "matrix"), [(TABLE, np.nextafter(TABLE.T, 9)), (0 * TABLE**2, 0 * TABLE.T**2)], ids=["one bit", "zeros"]
)
def test_other_matrices_stay_apart(table, matrix):
    assert len(list(model(table, matrix).parameters())) == 2


@pytest.mark.parametrize("factor", [1, -1], ids=["equal", "different"])
def test_both_copies_are_saved(factor, path):
    module, weight = model(), torch.from_numpy(TABLE * 2)
    module.load_state_dict({"embed.weight": weight, "head.weight": weight * factor})
    assert torch.equal(module.embed.weight, module.head.weight * factor)
    onnx_mps.save_onnx(module, path)
    assert_same(module.run_numpy(FEEDS), run_onnxruntime(path, FEEDS))
    assert len(list(onnx_mps.load(path).parameters())) == len(list(module.parameters())) == (1 if factor == 1 else 2)
