"""What cannot take effect is refused, never ignored."""

import pickle

import numpy as np
import pytest
import torch
import torchinfo
from onnx import helper
from torch import nn

import onnx_mps
from tests.support.graphs import assert_matches_onnxruntime, make_model
from tests.support.originals import arguments, pair

X = {"x": np.random.default_rng(0).standard_normal((2, 4), np.float32)}


def named(*rows, weights=()):
    """Each row is a node's name, its inputs and its output. The operator is the name's last step."""
    nodes = [helper.make_node(name.rpartition("/")[2], reads.split(), [gives], name) for name, reads, gives in rows]
    stored = {name: np.random.default_rng(len(name)).standard_normal((4, 4), np.float32) for name in weights}
    return make_model(nodes, X, [rows[-1][2]], stored)


def entangled():
    """The parent works on a value from the middle of `block`, which then goes on with the result."""
    rows = [("/block/fc/MatMul", "x block.fc.weight", "a"), ("/Tanh", "a", "b"), ("/block/Add", "a b", "y")]
    return named(*rows, weights=["block.fc.weight"])


REFUSED = [
    lambda parent, name: getattr(parent, name)(torch.ones(2, 4)),
    lambda parent, name: getattr(parent, name).register_forward_hook(print),
    lambda parent, name: getattr(parent, name).register_forward_pre_hook(print),
    lambda parent, name: getattr(parent, name).register_full_backward_hook(print),
    lambda parent, name: getattr(parent, name).register_full_backward_pre_hook(print),
    lambda parent, name: setattr(getattr(parent, name), "forward", print),
    lambda parent, name: setattr(parent, name, nn.Identity()),
    lambda parent, name: parent.add_module(name, nn.Identity()),
    lambda parent, name: parent.set_submodule(name, nn.Identity()),
]


@pytest.mark.parametrize("action", REFUSED)
def test_a_scope_that_is_no_function_refuses(action):
    with pytest.raises(onnx_mps.OnnxMpsError, match="no call of it"):
        action(onnx_mps.load(entangled()), "block")


def test_the_layers_of_such_a_scope_still_run(device):
    assert_matches_onnxruntime(entangled(), X, device)
    module = onnx_mps.load(entangled())
    module.block.fc = nn.Identity()
    torch.testing.assert_close(module(X["x"]), torch.tensor(X["x"] + np.tanh(X["x"])))


@pytest.mark.parametrize("action", REFUSED[:-1])
@pytest.mark.parametrize("name", ["layer1", "relu"])
def test_the_blocks_of_a_frozen_module_refuse(action, name):
    with pytest.raises(onnx_mps.OnnxMpsError, match="trainable=False"):
        action(pair("resnet", trainable=False)[0], name)


def test_a_frozen_list_keeps_its_numbers_and_its_length():
    module = pair("vgg", trainable=False)[0]
    assert [isinstance(child, nn.Conv2d) for child in module[0][:5]] == [True, False, True, False, False]
    for action in (lambda: module[0].append(nn.ReLU()), lambda: module[0].pop(0), module.gradient_checkpointing_enable):
        with pytest.raises(onnx_mps.OnnxMpsError):
            action()


def test_a_folded_child_cannot_be_replaced():
    with pytest.raises(onnx_mps.OnnxMpsError, match="'bn1' is no module here"):
        pair("resnet", "dynamo", batch_norms=False)[0].bn1 = nn.GroupNorm(1, 64)


def test_a_child_that_nothing_calls_is_pointed_out():
    with pytest.warns(UserWarning, match="'dropout' is a new child"):
        pair("resnet")[0].dropout = nn.Dropout()


def test_a_block_says_how_many_inputs_it_takes():
    with pytest.raises(onnx_mps.InputError, match=r"'model.encoder.layer.0' takes 2 inputs, but got 1"):
        pair("bert")[0].model.encoder.layer[0](torch.ones(1, 3, 32))


def test_a_failure_inside_a_chain_names_its_node():
    module = pair("vgg")[0]
    module[0][2] = nn.Conv2d(4, 7, 1)
    with pytest.raises(onnx_mps.ExecutionError, match=r"/0/0\.5/Conv.*float32\[3, 7, 16, 16\]"):
        module(*arguments("vgg"))


@pytest.mark.parametrize("name", ["graph", "code", "meta", "gradient_checkpointing_enable", "block-0", "it's"])
def test_no_name_of_ours_renames_or_hides_a_child(name):
    kept = name.replace("'", "_")
    at_root = "gradient_checkpointing_enable"
    path = f"{at_root}.{name}"
    rows = [(f"/{at_root}/{name}/MatMul", "x w", "a"), (f"/{at_root}/Tanh", "a", "y")]
    model = named(*rows, weights=["w"])
    model.graph.initializer[0].name = model.graph.node[0].input[1] = f"{path}.weight"
    module = pickle.loads(pickle.dumps(onnx_mps.load(model)))
    assert list(module.state_dict()) == [f"{at_root}.{kept}.weight"]
    assert type(module.get_submodule(f"{at_root}.{kept}")) is nn.Linear
    setattr(getattr(module, at_root), kept, nn.Identity())
    torch.testing.assert_close(module(X["x"]), torch.tensor(np.tanh(X["x"])))


def test_scopes_in_tensorflows_style_are_blocks_too():
    rows = [
        (f"StatefulPartitionedCall/net/{block}/{rest}", reads, gives)
        for block, rest, reads, gives in [
            ("first", "dense/MatMul", "x net/first/dense/kernel", "a"),
            ("first", "activation/Relu", "a", "b"),
            ("second", "dense_1/MatMul", "b net/second/dense_1/kernel", "c"),
            ("second", "add/Add", "c b", "y"),
        ]
    ]
    module = onnx_mps.load(named(*rows, weights=["net/first/dense/kernel", "net/second/dense_1/kernel"]))
    assert type(module.net.first.activation) is nn.ReLU
    torch.testing.assert_close(module.net.second(module.net.first(torch.tensor(X["x"]))), module(X["x"]))


def test_a_list_takes_hooks_as_the_originals_does_but_keeps_its_length():
    rows = [("/heads.0/Tanh", "x", "a"), ("/heads.1/Relu", "x", "b"), ("/Add", "a b", "y")]
    module = onnx_mps.load(named(*rows))
    assert isinstance(module.heads, nn.ModuleList)
    assert len(torchinfo.summary(module, input_data=torch.ones(2, 4), verbose=0).summary_list) == 4
    with pytest.raises(onnx_mps.OnnxMpsError, match="by its number"):
        module.heads.append(nn.ReLU())
