import numpy as np
import pytest
from onnx.helper import make_node
from torch import nn

import onnx_mps
from tests.support.contrib_checks import DOMAIN, contrib_model, floats, run
from tests.support.graphs import assert_same, make_model

IDS = np.array([[1, 0, 2], [2, 2, 1]], np.int32)
MASK = np.array([[1, 1, 0], [1, 1, 1]], np.int32)
ROWS, ROW = (2, 3, 8), (8,)
CASES = [
    ("Attention", [ROWS, (8, 24), (24,), MASK], (1, 2), {"num_heads": 2, "outputs": 2}, nn.Linear),
    ("BiasAdd", [ROWS, ROW, ROWS], (1,), {}, None),
    ("BiasGelu", [ROWS, ROW], (1,), {}, None),
    ("FastGelu", [ROWS, ROW], (1,), {}, None),
    ("EmbedLayerNormalization", [IDS, IDS, *[(4, 8)] * 3, ROW, ROW, MASK], range(2, 7), {"outputs": 3}, nn.Embedding),
    ("EmbedLayerNormalization", [IDS, None, (4, 8), (4, 8), None, ROW, ROW], range(2, 7), {"outputs": 2}, nn.LayerNorm),
    ("FusedConv", [(1, 3, 5, 5), (4, 3, 2, 2), (4,), (1, 4, 4, 4)], (1, 2), {"activation": "Relu"}, nn.Conv2d),
    ("FusedGemm", [(3, 8), (8, 8), ROW], (1, 2), {"activation": "Elu", "activation_alpha": 0.3}, nn.Linear),
    ("FusedMatMul", [ROWS, (5, 8)], (1,), {"transB": 1, "alpha": 0.5}, nn.Linear),
    ("FusedMatMul", [ROWS, (3, 5)], (1,), {"transA": 1}, None),
    ("GroupNorm", [(2, 3, 3, 8), ROW, ROW], (1, 2), {"groups": 2, "activation": 1}, nn.GroupNorm),
    ("GroupNorm", [(2, 8, 3, 3), ROW, ROW], (1, 2), {"groups": 2, "activation": 0, "channels_last": 0}, nn.GroupNorm),
    ("SkipLayerNormalization", [ROWS, ROWS, ROW, ROW, ROW], (2, 3, 4), {"epsilon": 0.1}, nn.LayerNorm),
    ("SkipLayerNormalization", [ROWS, ROWS, ROW], (2,), {"outputs": 4}, None),
    ("SkipSimplifiedLayerNormalization", [ROWS, ROWS, ROW, ROW], (2, 3), {}, nn.RMSNorm),
]


@pytest.mark.parametrize(("name", "shapes", "stored", "details", "layer"), CASES)
def test_stored_weights_give_layers_with_the_same_results(name, shapes, stored, details, layer, device):
    rng = np.random.default_rng(0)
    inputs = [floats(rng, *shape) if isinstance(shape, tuple) else shape for shape in shapes]
    model, feeds = contrib_model(name, inputs, stored=stored, **details)
    module = onnx_mps.load(model).to(device)
    assert_same(module.run_numpy(feeds), run(device, name, inputs, **details))
    assert len(list(module.parameters())) == sum(inputs[index] is not None for index in stored)
    assert layer is None or any(isinstance(child, layer) for child in module.modules())


@pytest.mark.parametrize("operands", [["product", "x"], ["x", "product"]])
def test_a_bias_rejoins_its_product(operands):
    rng = np.random.default_rng(0)
    weights = {"dense.weight": floats(rng, 8, 8)} | {
        n: floats(rng, 8) for n in ("norm.weight", "norm.bias", "dense.bias")
    }
    nodes = [
        make_node("MatMul", ["x", "dense.weight"], ["product"]),
        make_node("SkipLayerNormalization", [*operands, *list(weights)[1:]], ["y", "", "", "sum"], domain=DOMAIN),
    ]
    module = onnx_mps.load(make_model(nodes, {"x": floats(rng, *ROWS)}, ["y", "sum"], weights))
    assert set(module.state_dict()) == set(weights)
    assert module.dense.bias is not None
