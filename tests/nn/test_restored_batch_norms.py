"""A BatchNorm that an exporter has folded away comes back for training, and is folded away again by saving."""

import copy
import io
import os
import pickle
import sys
from collections import OrderedDict
from functools import cache

import onnx
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import fuse_conv_bn_eval
from torch.testing import assert_close

import onnx_mps
from onnx_mps.nn.layers.batch_norms.identity import is_identity
from tests.support.graphs import run_onnxruntime
from tests.support.text_graphs import normal, parsed

X = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class NormAct(nn.BatchNorm2d):
    """Holds its activation, as timm's do."""

    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv_dw, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), NormAct(4)
        self.conv_pwl, self.bn3 = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.bn3(self.conv_pwl(self.bn2(self.conv_dw(self.bn1(self.conv1(x)).relu()))))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, eps=1e-3), nn.ReLU())
        self.units, self.fc = nn.Sequential(Unit(), Unit()), nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(self.units(self.stem(x)).mean((2, 3)))


def export(model, dynamo=False):
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10
    model.train()(X)
    if dynamo:
        return torch.onnx.export(model.eval(), (X,), input_names=["x"], verbose=False).model_proto.SerializeToString()
    axes = {"x": {0: "batch"}}
    torch.onnx.export(model.eval(), (X,), file := io.BytesIO(), dynamo=False, input_names=["x"], dynamic_axes=axes)
    return file.getvalue()


@cache
def network(dynamo=False):
    torch.manual_seed(0)
    return (model := Network()), export(model, dynamo)


def loaded(dynamo=False, **options):
    return onnx_mps.load(network(dynamo)[1], **options)


def norms(model):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)}


def train(model, optimizer=None, x=X):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        (model.train()(x + step) - 1).square().mean().backward()
        optimizer.step()
    return model.eval()


def assert_saves(module, path, **options):
    file = onnx.load(onnx_mps.save_onnx(module, path, **options))
    assert_close(torch.tensor(run_onnxruntime(file, {"x": X.numpy()})[0]), module(X), atol=1e-4, rtol=1e-4)
    return file


@exporters
def test_they_come_back_under_the_originals_names_as_the_identity(dynamo):
    original, module = network(dynamo)[0], loaded(dynamo)
    assert list(norms(module)) == list(norms(original))
    assert all(isinstance(layer, nn.BatchNorm2d) for layer in norms(module).values())
    assert module.stem[1].eps == (1e-3 if dynamo else 1e-5)
    assert_close(module(X), original(X))
    assert_close(module.stem[1](features := module.stem[0](X)), features)
    assert not norms(loaded(dynamo, batch_norms=False)) and not norms(loaded(dynamo, trainable=False))


@exporters
def test_the_first_training_batch_gives_statistics_and_changes_no_result(dynamo, device):
    module, x = loaded(dynamo).to(device), X.to(device)
    before = module(x)
    assert_close(module.train()(x), before, atol=1e-4, rtol=1e-4)
    assert_close(module.eval()(2 * x).cpu(), network(dynamo)[0](2 * X), atol=1e-4, rtol=1e-4)
    assert type(module.stem[1]) is nn.BatchNorm2d
    assert_close(module.stem[1].running_mean, module.stem[0](x).mean((0, 2, 3)))
    assert all(layer.num_batches_tracked == 1 for layer in norms(module).values())


@exporters
def test_from_then_on_they_train_as_stock_layers_with_an_earlier_optimizer(dynamo):
    module, twin = loaded(dynamo), Network()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    module.train()(X)
    for path, layer in twin.named_modules():
        if isinstance(layer, nn.Conv2d):
            layer.bias = nn.Parameter(torch.empty(4))
        elif isinstance(layer, nn.BatchNorm2d):
            layer.eps = module.get_submodule(path).eps
    twin.load_state_dict(module.state_dict())
    assert_close(train(module, optimizer).state_dict(), train(twin).state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("probe", [torch.zeros_like(X), torch.zeros_like(X[:1]), X[:1]], ids=["zeros", "zero", "one"])
def test_a_probe_leaves_no_trace(probe):
    module = loaded().train()
    (module(probe).sum() + module(probe).sum()).backward()
    assert_close(module(X), network()[0](X), atol=1e-3, rtol=1e-3)
    (unprobed := loaded()).train()(X)
    assert_close(module.state_dict(), unprobed.state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("goes_backward", [False, True])
def test_the_statistics_of_random_noise_give_way_to_those_of_pictures(goes_backward, device):
    module, pictures = loaded().to(device).train(), F.interpolate(X[..., :3, :3], 8, mode="bilinear").to(device)
    noise = 2 * torch.rand(32, 3, 8, 8, generator=torch.Generator().manual_seed(0)).to(device)
    for _ in range(1 if goes_backward else 3):
        result = module(noise)
    if goes_backward:
        result.sum().backward()
    assert type(module.stem[1]) is nn.BatchNorm2d
    unprobed = loaded().to(device).train()
    for batch in (pictures, 2 * pictures, noise, pictures):
        assert_close(module(batch), unprobed(batch), atol=1e-3, rtol=1e-3)
    assert_close(module.state_dict(), unprobed.state_dict(), atol=1e-3, rtol=1e-3)


def test_training_on_noise_stops_waiting_for_the_device(counts):
    module, x = loaded().to("mps").train(), X.to("mps")
    for _ in range(3):
        counts.clear()
        module(x).sum().backward()
    assert not counts.waits


@exporters
@pytest.mark.parametrize("source", [lambda module: module, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_moving_average_that_began_before_the_first_batch_stays_the_model(source, dynamo):
    module = source(loaded(dynamo))
    average = copy.deepcopy(module).eval()
    for _ in range(3):
        module.train()(X)
        for ours, theirs in zip(average.state_dict().values(), module.state_dict().values()):
            if ours.is_floating_point():
                ours.lerp_(theirs, 0.2)
    assert_close(average(X), module.eval()(X), atol=2e-3, rtol=2e-3)


def test_a_copy_that_has_followed_its_source_trains_as_a_fresh_one():
    twin = copy.deepcopy(module := loaded())
    train(module, x=2 * X)
    assert_close(twin(X), network()[0](X))
    assert_close(train(twin).state_dict(), train(loaded()).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("samples", [1, 2])
def test_all_have_started_after_two_steps_although_nothing_moves_and_the_signal_fades(samples):
    module = loaded().train()
    module.units[0].conv_dw.weight.data.zero_()
    for batch in X[: 2 * samples].chunk(2):
        module(batch).sum().backward()
    assert all(layer.num_batches_tracked >= 1 for layer in norms(module).values())


@pytest.mark.parametrize(("samples", "expected"), [(8, 0.1), (16, 0.25), (64, 0.5)])
def test_statistics_follow_faster_with_large_batches_unless_the_user_says_how_fast(samples, expected):
    module = loaded()
    module.units[0].bn1.momentum = 0.03
    module.train()(torch.randn(samples, 3, 8, 8))
    assert (module.stem[1].momentum, module.units[0].bn1.momentum) == (expected, 0.03)


@pytest.mark.slow
def test_they_train_on_the_device_as_on_the_cpu(accelerator):
    ours = train(loaded().to(accelerator), x=X.to(accelerator)).cpu()
    assert_close(ours.state_dict(), train(loaded()).state_dict(), atol=1e-3, rtol=1e-3)


@exporters
def test_saving_folds_them_away(dynamo, path):
    source, module = onnx.load_from_string(network(dynamo)[1]), loaded(dynamo)
    assert onnx.load(onnx_mps.save_onnx(module, path)).graph == source.graph
    saved = assert_saves(train(module), path, overwrite=True)
    assert list(saved.graph.node) == list(source.graph.node)
    assert norms(onnx_mps.load(path)).keys() == norms(module).keys()
    assert onnx_mps.check_parity(module, X).ok


def test_another_epsilon_is_saved(path):
    module = loaded()
    module.stem[1].eps = 0.5
    assert_saves(module, path)
    assert onnx_mps.check_parity(module, X).ok


def test_a_replaced_layer_beside_one_is_saved(path):
    module = train(loaded())
    module.units[0].conv1 = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh())
    module.units[1].bn1 = nn.Identity()
    assert_saves(module.eval(), path, example_inputs=X)


def test_the_dynamo_exporter_also_folds_into_other_layers(path):
    layers = [nn.ConvTranspose2d(3, 4, 2), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(600, 5), nn.BatchNorm1d(5, momentum=0.01))
    module = onnx_mps.load(export(model, dynamo=True))
    assert list(norms(module)) == ["1", "3", "6"] and module[6].momentum == 0.01
    assert "BatchNormalization" not in [node.op_type for node in assert_saves(train(module), path).graph.node]


@exporters
def test_a_layer_that_is_called_twice_has_one(dynamo, path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.bn = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

        def forward(self, x):
            return self.bn(self.conv(self.bn(self.conv(x)).tanh()))

    module = onnx_mps.load(export(Twice(), dynamo))
    assert list(norms(module)) == ["bn"]
    assert_saves(train(module), path)


def test_a_list_of_convolutions_keeps_its_length(path):
    class Lists(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList([nn.Conv2d(3, 3, 1) for _ in range(2)])
            self.bns = nn.ModuleList([nn.BatchNorm2d(3) for _ in range(2)])

        def forward(self, x):
            return self.bns[1](self.convs[1](self.bns[0](self.convs[0](x)).relu()))

    module = onnx_mps.load(export(Lists()))
    assert len(module.convs) == len(norms(module)) == 2
    assert_saves(train(module), path)


def test_a_dense_networks_are_named_after_those_that_the_file_has_kept():
    layers = {"norm1": nn.BatchNorm2d(3), "conv1": nn.Conv2d(3, 4, 1), "norm2": nn.BatchNorm2d(4)}
    assert list(norms(onnx_mps.load(export(nn.Sequential(OrderedDict(layers)))))) == ["norm1", "norm2"]


def test_a_dequantised_file_has_them_too(path, tmp_path):
    quantize_dynamic(onnx.load_from_string(network()[1]), tmp_path / "int8.onnx")
    module = onnx_mps.load(tmp_path / "int8.onnx", dequantize=True)
    assert norms(module).keys() == norms(network()[0]).keys()
    assert "BatchNormalization" not in [node.op_type for node in assert_saves(train(module), path).graph.node]


def test_the_option_adds_them_where_the_file_does_not_show_them(path):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            fused = fuse_conv_bn_eval(nn.Conv2d(3, 4, 3).eval(), nn.BatchNorm2d(4).eval())
            self.stem = nn.Sequential(OrderedDict(conv=fused, act=nn.SiLU()))
            self.gate, self.head = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1)

        def forward(self, x):
            x = self.stem(x)
            return self.head(x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()).sigmoid()

    file = export(Gated())
    assert not norms(onnx_mps.load(file))
    assert list(norms(module := onnx_mps.load(file, batch_norms=True))) == ["stem.bn"]
    assert list(assert_saves(train(module), path).graph.node) == list(onnx.load_from_string(file).graph.node)
    with pytest.raises(onnx_mps.InputError, match="trainable=False"):
        onnx_mps.load(file, batch_norms=True, trainable=False)


def test_the_option_finds_a_bias_outside_its_convolution(path):
    text = """g(float[N,3,8,8] x) => (float[N,2,8,8] y) <int64[4] shape = {1, 4, 1, 1}> {
        c = Conv(x, w_0)  b = Reshape(b_0, shape)  a = Add(c, b)  r = Relu(a)  y = Conv(r, w_1, b_1) }"""
    file = parsed(text, w_0=normal(4, 3, 1, 1), b_0=normal(4), w_1=normal(2, 4, 1, 1) / 4, b_1=normal(2))
    assert len(norms(module := onnx_mps.load(file, batch_norms=True))) == 1
    assert list(assert_saves(train(module), path).graph.node) == list(file.graph.node)


def test_a_frozen_network_stays_the_files():
    module = loaded().requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    assert_close(module.train()(X), network()[0](X))
    assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_they_take_statistics_in_a_module_of_the_users_and_under_a_hook():
    module = loaded()
    module.units[0].bn1.register_forward_hook(lambda *_: None)
    backbone = nn.Sequential(*module.stem, module.units)
    assert_close(backbone.eval()(X), backbone.train()(X), atol=1e-4, rtol=1e-4)


def test_they_take_statistics_after_conversion_to_sync_batch_norm():
    stem = nn.SyncBatchNorm.convert_sync_batchnorm(loaded().stem)
    assert_close(stem.eval()(X), stem.train()(X), atol=1e-4, rtol=1e-4)
    assert type(stem[1]) is nn.SyncBatchNorm and not stem[1]._forward_pre_hooks


def test_checkpointing_gives_the_same_gradients():
    plain, checkpointed = loaded(), loaded()
    checkpointed.gradient_checkpointing_enable()
    for module in (plain, checkpointed):
        module.train()(X).square().sum().backward()
    assert_close(*({key: p.grad for key, p in each.named_parameters()} for each in (plain, checkpointed)))


@pytest.mark.slow
def test_torch_compile_takes_the_first_batch_whole():
    module = loaded()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    compiled.train()(X).sum().backward()
    assert_close(module.eval()(X), network()[0](X), atol=1e-4, rtol=1e-4)
    assert module.stem[1].num_batches_tracked == 1


@pytest.mark.parametrize("is_old", [False, True])
def test_an_adapter_that_saves_a_block_opens_with_or_without_them(is_old, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["fc"], modules_to_save=["stem"])
    tuned = train(peft.get_peft_model(loaded(batch_norms=False if is_old else None), config))
    tuned.save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(loaded(), tmp_path, torch_device="cpu")(X), tuned(X))


def test_a_state_says_whether_they_have_their_statistics():
    module, fresh = loaded(), loaded()
    first = copy.deepcopy(module.state_dict())
    fresh.load_state_dict(train(module).state_dict())
    assert type(fresh.stem[1]) is nn.BatchNorm2d
    assert_close(fresh(X), module(X))
    module.load_state_dict(first)
    assert_close(module.train()(X), network()[0](X), atol=1e-4, rtol=1e-4)


@exporters
def test_the_originals_state_loads_strictly(dynamo):
    original, module = train(copy.deepcopy(network(dynamo)[0])), loaded(dynamo)
    module.stem[1].eps = 1e-3
    module.load_state_dict(original.state_dict())
    assert_close(module(X), original(X))


@exporters
def test_a_state_from_before_they_came_back_loads_strictly(dynamo):
    old, module = train(loaded(dynamo, batch_norms=False)), train(loaded(dynamo))
    module.load_state_dict(dict(old.state_dict()))
    assert_close(module(X), old(X))
    (unit := loaded(dynamo).units[0]).load_state_dict(old.units[0].state_dict())
    assert_close(unit(features := old.stem(X)), old.units[0](features))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_waits_for_its_own_statistics(duplicate):
    twin = duplicate(module := loaded())
    assert_close(twin.train()(X), network()[0](X), atol=1e-4, rtol=1e-4)
    assert (twin.units[0].bn2.num_batches_tracked, module.units[0].bn2.num_batches_tracked) == (1, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda module: module.stem[1].bias.data.add_(1),
        lambda module: [weight.data.mul_(0.9) for weight in module.parameters()],
        lambda module: module.state_dict()["units.0.bn2.running_mean"].data.add_(1),
        lambda module: setattr(module.stem[1], "eps", 1.0),
    ],
)
def test_no_edit_is_taken_for_the_identity(edit, device):
    module, x = loaded().to(device), X.to(device)
    assert all(map(is_identity, norms(module).values()))
    with torch.no_grad():
        before = module(x)
        edit(module)
        after = module(x)
    assert not torch.allclose(after, before)
    assert_close(after, module(x), atol=1e-4, rtol=1e-4)


def test_they_cost_no_launch_in_eval_mode(counts):
    def launches(module):
        x = X.to("mps")
        with torch.no_grad():
            module(x)
            counts.clear()
            module(x)
        return counts.launches.total()

    assert launches(loaded().to("mps")) == launches(loaded(batch_norms=False).to("mps"))


def train_on_rank(rank, file, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    module = DistributedDataParallel(onnx_mps.load(file))
    torch.save(dict(train(module, x=X[3 * rank :] * (1 + rank)).named_parameters()), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_ranks_of_distributed_training_agree(tmp_path):
    torch.multiprocessing.spawn(train_on_rank, (network()[1], tmp_path), nprocs=2)
    assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), rtol=0, atol=0)


@pytest.mark.slow
def test_an_export_learns_with_the_originals_recipe():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x, y = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(digits.target)

    def accuracy_after_training(model, labels):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.train().parameters(), 0.05, momentum=0.9)
        for batch in torch.randint(1400, (150, 32)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), labels[batch]).backward()
            optimizer.step()
        return (model.eval()(x[1400:]).argmax(1) == labels[1400:]).float().mean().item()

    torch.manual_seed(0)
    units = [(nn.Conv2d(n, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()) for n in (1, *[16] * 5)]
    original = nn.Sequential(*sum(units, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    accuracy_after_training(original, y)
    torch.onnx.export(original, (x[:2],), file := io.BytesIO(), dynamo=False)
    ours, theirs = (accuracy_after_training(each, (y + 3) % 10) for each in (onnx_mps.load(file.getvalue()), original))
    assert theirs > 0.8 and ours > theirs - 0.1
