"""Layers and blocks that were replaced are exported and spliced in, and the rest of the file stays."""

import copy
from itertools import cycle

import onnx
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import onnx_mps
from onnx_mps import SaveError, save_onnx
from tests.support.export_models import WIDTH, assert_file_agrees, declared, exported, inputs, loaded, save_and_compare
from tests.support.nn_models import EXPORTERS, export, perturbed


def head():
    return nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 3))


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *inputs):
        return checkpoint(self.block, *inputs, use_reentrant=False)


class Adapted(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.adapter = block, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, *others):
        y = self.block(x, *others)
        return y + self.adapter(y).tanh()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("exporter", "options"), [("torchscript", {"opset_version": 11}), ("dynamo", {})])
def test_a_head_of_several_layers(exporter, options, device, path):
    module, before = (
        loaded("network", exporter, **options),
        onnx.load_from_string(exported("network", exporter, **options)),
    )
    module.fc = head()
    module.to(device).train()
    state, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    save_onnx(module, path, example_inputs=inputs("network")[0])
    assert all(inner.training for inner in module.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    assert_file_agrees(module, path, inputs("network", 0), inputs("network", 1))
    after = onnx.load(path)
    assert (after.opset_import, after.graph.input) == (before.opset_import, before.graph.input)
    assert [node for node in before.graph.node if node not in after.graph.node] == [before.graph.node[-1]]
    assert declared(after.graph.output[0]) == [declared(before.graph.output[0])[0], 3]
    assert __file__.encode() not in after.graph.node[-1].SerializeToString()
    again = onnx_mps.load(path)
    torch.testing.assert_close(again.state_dict(), module.cpu().state_dict())
    assert [type(layer) for layer in again.fc[1:]] == [type(layer) for layer in module.fc[1:]]


def test_a_file_that_lists_every_initializer_lists_the_new_ones(path):
    old = onnx.load_from_string(exported("network", "torchscript", opset_version=8))
    module = onnx_mps.load(old)
    module.fc = nn.Sequential(nn.Linear(WIDTH, 6), nn.ReLU(), nn.Linear(6, 3))
    after = save_and_compare(module, "network", path)
    assert (after.ir_version, after.opset_import) == (3, old.opset_import)


def test_without_example_inputs_the_error_asks_for_them(path):
    module = loaded("network")
    module.fc = head()
    with pytest.raises(SaveError, match=r"(?s)'fc' is a .*Sequential.*example_inputs"):
        save_onnx(module, path)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.long
def test_the_weights_of_a_skipped_block_leave_the_file(exporter, path):
    module = loaded("network", exporter)
    module.stage[1] = nn.Identity()
    stored = [tensor.name for tensor in save_and_compare(module, "network", path).graph.initializer]
    assert "stage.0.conv1.weight" in stored
    assert not [name for name in stored if name.startswith("stage.1")]


def share_one_activation(model):
    model.stage[0].relu = model.stage[1].relu = model.stem[2] = nn.SiLU()


def swap_blocks(model):
    model.stage[0], model.stage[1] = model.stage[1], model.stage[0]


def wrap_and_edit_inside(model):
    model.stage[0].conv2 = nn.Conv2d(WIDTH, WIDTH, 3, padding=2, dilation=2)
    model.stage = Checkpointed(model.stage)


def cut_off_the_head(model):
    model.pool = model.flatten = model.fc = nn.Identity()


def widen_the_features(model):
    model.stage.append(nn.Conv2d(WIDTH, 11, 1))
    model.fc = nn.Linear(11, 2)


NETWORK_EDITS = {
    "activation called twice": lambda m: setattr(m.stage[0], "relu", nn.GELU()),
    "activation in place": lambda m: setattr(m.stage[0], "relu", nn.LeakyReLU(0.2, inplace=True)),
    "one activation everywhere": share_one_activation,
    "stride": lambda m: setattr(m.stem[0], "stride", (2, 2)),
    "padding mode": lambda m: setattr(m.stage[0].conv1, "padding_mode", "reflect"),
    "pool's setting": lambda m: setattr(m.stem[3], "ceil_mode", True),
    "folded layer put back": lambda m: m.stem.__setitem__(1, nn.GroupNorm(2, WIDTH)),
    "deleted from a chain": lambda m: m.stage.__delitem__(0),
    "appended to a chain": widen_the_features,
    "swapped blocks": swap_blocks,
    "wrapped and edited": wrap_and_edit_inside,
    "other rank": cut_off_the_head,
    "integer result": lambda m: setattr(m, "fc", nn.Sequential(m.fc, Function(lambda x: x.argmax(1)))),
}


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(("edit", "exporter"), list(zip(NETWORK_EDITS, cycle(EXPORTERS))))
def test_edits_of_a_network(edit, exporter, path):
    NETWORK_EDITS[edit](module := loaded("network", exporter))
    save_and_compare(module, "network", path)


ENCODER_EDITS = {
    "checkpointed": lambda m: m.layers.__setitem__(1, Checkpointed(m.layers[1])),
    "adapter": lambda m: m.layers.__setitem__(0, Adapted(m.layers[0])),
    "skipped": lambda m: m.layers.__setitem__(0, Function(lambda x, mask: x)),
    "new attention": lambda m: setattr(
        m.layers[1], "attention", Function(lambda x, mask: x.cumsum(1) * mask[:, 0].mT.exp())
    ),
    "epsilon": lambda m: setattr(m.layers[2].norm, "eps", 0.5),
    "pooling head": lambda m: setattr(m, "head", nn.Sequential(Function(lambda x: x.mean(1)), head())),
}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("edit", "exporter"), list(zip(ENCODER_EDITS, cycle(EXPORTERS[::-1]))))
@pytest.mark.long
def test_edits_of_a_transformer(edit, exporter, path):
    ENCODER_EDITS[edit](module := loaded("encoder", exporter))
    save_and_compare(module, "encoder", path)


LIST_EDITS = {
    "first two": lambda m: setattr(m, "layers", m.layers[:2]),
    "without the first": lambda m: m.layers.__delitem__(0),
    "one more": lambda m: m.layers.append(copy.deepcopy(m.layers[0])),
}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("edit", LIST_EDITS)
def test_a_list_of_layers_changes_its_length_without_an_example(edit, exporter, path):
    LIST_EDITS[edit](module := loaded("encoder", exporter))
    assert_file_agrees(module, save_onnx(module, path), inputs("encoder", 0), inputs("encoder", 1))
    again = onnx_mps.load(path)
    torch.testing.assert_close(again.state_dict(), module.state_dict())
    assert type(again.layers) is type(loaded("encoder", exporter).layers)


def test_gradient_checkpointing_leaves_the_file_as_it_is(tmp_path):
    module = loaded("encoder")
    plain = save_onnx(module, tmp_path / "plain.onnx").read_bytes()
    module.gradient_checkpointing_enable()
    assert save_onnx(module, tmp_path / "checkpointed.onnx").read_bytes() == plain


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_block_is_saved_on_its_own(exporter, path):
    block = copy.deepcopy(loaded("encoder", exporter).layers[1])
    calls = [
        (torch.randn(batch, length, WIDTH), torch.randn(batch, 1, 1, length)) for batch, length in ((1, 3), (2, 6))
    ]
    assert_file_agrees(block, save_onnx(block, path), *calls)
    torch.testing.assert_close(onnx_mps.load(path).state_dict(), block.state_dict())


def test_a_chain_needs_an_example_only_once_it_is_edited(tmp_path):
    stage, x = loaded("network").stage, torch.randn(2, WIDTH, 4, 3)
    assert_file_agrees(stage, save_onnx(stage, tmp_path / "stage.onnx"), (x,))
    stage.append(nn.Conv2d(WIDTH, 2, 1))
    with pytest.raises(SaveError, match="example_inputs"):
        save_onnx(stage, tmp_path / "longer.onnx")
    assert_file_agrees(stage, save_onnx(stage, tmp_path / "longer.onnx", example_inputs=x[:1]), (x,))


def test_a_fixed_size_stays_whatever_the_example(path):
    module = loaded("network", is_open=False)
    module.fc = head()
    save_onnx(module, path, example_inputs=inputs("network", 1))
    assert declared(onnx.load(path).graph.input[0]) == [1, 3, 10, 10]
    assert_file_agrees(module, path, inputs("network", 0))


def test_a_stem_for_other_channels_changes_the_declared_input(path):
    module, grey = loaded("network"), inputs("network", 1)[0][:, :1]
    module.stem[0] = nn.Sequential(Function(lambda x: x.repeat(1, 3, 1, 1)), module.stem[0])
    save_onnx(module, path, example_inputs=grey)
    assert declared(onnx.load(path).graph.input[0])[1] == 1
    assert_file_agrees(module, path, (grey,))


@pytest.mark.long
def test_a_module_in_half_precision_is_saved_in_the_files_type(device, path):
    module = loaded("network")
    module.fc = head()
    save_onnx(module.to(device, torch.float16), path, example_inputs=inputs("network")[0].half())
    assert {tensor.data_type for tensor in onnx.load(path).graph.initializer} == {onnx.TensorProto.FLOAT}
    assert_file_agrees(module.float(), path, inputs("network", 1))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x / len(x), "axis 0 of its input, but its code takes that size for a constant"),
        (lambda x: x if x.shape[0] < 50 else -x, r"computes something else on inputs of shape \[50, 8\]"),
        (lambda x: x if x.sum() > 0 else -x, "PyTorch cannot export 'fc'"),
        (lambda x: x @ x, "fails on the example inputs"),
    ],
)
def test_code_that_an_export_would_get_wrong_is_refused(function, cause, path):
    module = loaded("network")
    module.fc = Function(function)
    with pytest.raises(SaveError, match=cause):
        save_onnx(module, path, example_inputs=inputs("network"))
    assert not path.exists()


def test_a_norm_with_weights_that_the_files_lacks_is_exported(path):
    module = onnx_mps.load(export(nn.Sequential(nn.LayerNorm(4, bias=False)), (x := torch.randn(2, 4),), "dynamo"))
    setattr(module, "0", perturbed(nn.LayerNorm(4)))
    assert_file_agrees(module, save_onnx(module, path, example_inputs=x), (torch.randn(3, 4),))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def test_a_norm_that_is_a_block_is_replaced_whole(path):
    original = nn.Sequential(nn.Conv1d(4, 4, 1), perturbed(ChannelNorm(4)))
    module = onnx_mps.load(export(original, (x := torch.randn(2, 4, 3),), "torchscript"))
    module[1] = perturbed(nn.BatchNorm1d(4))
    assert_file_agrees(module, save_onnx(module, path, example_inputs=x), (torch.randn(3, 4, 3),))


def test_work_in_place_on_a_tensor_that_is_read_again_is_refused(path):
    module = loaded("network")
    module.stage[0].conv1 = nn.Hardtanh(-0.1, 0.1, inplace=True)
    with pytest.raises(SaveError, match=r"'stage\.0\.conv1' changes its input in place"):
        save_onnx(module, path, example_inputs=inputs("network"))
