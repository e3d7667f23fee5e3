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


def test_a_layer_that_a_list_holds_twice_trains_as_one(path):
    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.ModuleList([torch.nn.Linear(4, 4)] * 2)

        def forward(self, x):
            return self.heads[1](self.heads[0](x).tanh())

    original, x = Heads(), torch.rand(2, 3, 4)
    torch.onnx.export(original, (x,), path, dynamo=False)
    module = onnx_mps.load(path)
    for each in (original, module):
        each(x).sum().backward()
    torch.testing.assert_close(*({key: p.grad for key, p in each.named_parameters()} for each in (module, original)))


class Forms(torch.nn.Module):
    """It reads `p` in several forms, and `halves` in two parts."""

    def __init__(self, formula):
        super().__init__()
        self.formula, self.p, self.halves = formula, *(torch.nn.Parameter(torch.rand(size) + 0.5) for size in (4, 8))

    def forward(self, x):
        return self.formula(x * self.halves[:4] + self.halves[4:], self.p)


def exported_with(formula):
    original, x = Forms(formula).eval(), torch.rand(2, 4)
    return original, x, torch.onnx.export(original, (x,), verbose=False).model_proto


@pytest.mark.long
def test_the_forms_of_one_parameter_train_as_one(device, path):
    original, x, file = exported_with(lambda x, p: (x / (-p).exp() + p) * (1 - p) + x ** (1 / p) + x / p.exp()[None])
    module = onnx_mps.load(file).to(device)
    for each in (original, module):
        each(x).sum().backward()
    torch.testing.assert_close(module.p.grad.cpu(), original.p.grad)
    module.p.data.mul_(2)
    torch.testing.assert_close(onnx_mps.load(onnx_mps.save_onnx(module, path))(x), module(x).cpu())
    assert "p_folded" in onnx_mps.load(file, roles={"p*": "parameter"}).state_dict()


@pytest.mark.long
def test_forms_that_cannot_be_joined_do_not_train_apart_unasked(accelerator):
    _, x, file = exported_with(lambda x, p: x / (2 * p).exp() + p)
    for copied in (lambda module: module, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
        with pytest.raises(onnx_mps.OnnxMpsError, match=r"'p' as .*'p_folded'"):
            copied(onnx_mps.load(file)).to(accelerator)(x).sum().backward()
    thawed = copy.deepcopy(onnx_mps.load(file).requires_grad_(False)).requires_grad_()
    with pytest.raises(onnx_mps.OnnxMpsError, match="train apart"):
        thawed(x).sum().backward()

    for role, count in (("buffer", 2), ("parameter", 4)):
        module = onnx_mps.load(file, roles={"p*": role})
        module(x).sum().backward()
        assert sum(weight.grad is not None for weight in module.parameters()) == count
