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


class Gaussian(torch.nn.Module):
    """It reads `log_std` in two forms, and `halves` in two parts."""

    def __init__(self):
        super().__init__()
        self.log_std, self.halves = (torch.nn.Parameter(torch.randn(size)) for size in (4, 8))

    def forward(self, x):
        return ((x - self.halves[:4]) / self.log_std.exp()) ** 2 * self.halves[4:] + self.log_std


def test_two_forms_of_one_parameter_do_not_train_apart_unasked(device):
    x = torch.randn(2, 4)
    file = torch.onnx.export(Gaussian().eval(), (x,), verbose=False).model_proto
    with pytest.raises(onnx_mps.OnnxMpsError, match=r"'log_std' as .*'log_std_folded'"):
        onnx_mps.load(file).to(device)(x).sum().backward()

    for role, count in (("buffer", 2), ("parameter", 4)):
        module = onnx_mps.load(file, roles={"log_std*": role}).to(device)
        module(x).sum().backward()
        assert sum(weight.grad is not None for weight in module.parameters()) == count
