"""A save succeeds only if the file runs and gives what the module does. A refused one leaves every file as it was."""

import gc
import weakref
from unittest import mock

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from onnx_mps import SaveError, save_onnx
from onnx_mps.export.editing import weights
from tests.support.export_models import assert_file_agrees, inputs, loaded
from tests.support.nn_models import export


class Net(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def load_from(path, original, x):
    path.write_bytes(export(original.eval(), (x,), "torchscript", [()]))
    return onnx_mps.load(path)


def assert_refused(module, path, cause, **options):
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    with pytest.raises(SaveError, match=cause):
        save_onnx(module, path, overwrite=True, **options)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_kernel_of_another_size_is_saved(kind, path):
    x = torch.randn(1, 2, 9, 9)
    module = load_from(path, nn.Sequential(kind(2, 4, 3), nn.ReLU()), x)
    module[0].weight = nn.Parameter(F.pad(module[0].weight, (1, 1, 1, 1), value=0.5))
    assert_file_agrees(module, save_onnx(module, path, overwrite=True), (x,))


@pytest.mark.parametrize("with_example", [False, True])
def test_a_head_that_the_rest_of_the_graph_cannot_follow_is_refused(with_example, path):
    x, table = torch.randn(2, 4), torch.tensor([5, 0, 3])
    module = load_from(path, Net(lambda m, x: m.head(x)[:, table], head=nn.Linear(4, 6)), x)
    module.head = nn.Linear(4, 2)
    assert_refused(module, path, "fails", example_inputs=x if with_example else None)


@pytest.mark.parametrize("is_open", [False, True])
def test_a_head_of_another_width_ahead_of_a_baked_reshape_is_right_or_refused(is_open, path):
    x, original = torch.randn(2, 4), Net(lambda m, x: m.head(x).reshape(-1, 2, 3).softmax(-1), head=nn.Linear(4, 6))
    path.write_bytes(before := export(original.eval(), (x,), "torchscript", [(0,) if is_open else ()]))
    module = onnx_mps.load(path)
    module.head = nn.Linear(4, 10)
    try:
        save_onnx(module, path, overwrite=True)
    except SaveError:
        assert path.read_bytes() == before
    else:
        assert_file_agrees(module, path, (x,))


def test_a_head_for_larger_images_is_tried_where_their_size_is_open(path):
    original = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(8, 3)).eval()
    module = onnx_mps.load(export(original, (torch.randn(2, 1, 2, 2),), "torchscript", [(0, 2, 3)]))
    module[2], x = nn.Linear(18, 3), torch.randn(2, 1, 3, 3)
    assert_refused(module, path, "'/2/Gemm'.*18", example_inputs=x[:, :, :2])
    assert_file_agrees(module, save_onnx(module, path, example_inputs=x), (x,))


def test_an_upsample_that_recomputes_its_factor_is_new_code(path):
    x = torch.randn(1, 2, 5, 5)
    module = load_from(path, nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=2)), x)
    module[1].recompute_scale_factor = True
    assert_refused(module, path, "recompute_scale_factor=True")


def test_a_bias_that_is_a_plain_attribute_is_saved(path):
    module = loaded("network")
    del module.fc.bias
    module.fc.bias = torch.arange(5.0)
    assert_file_agrees(module, save_onnx(module, path), inputs("network"))


def test_a_wrong_edit_is_caught_by_its_values(path):
    module = loaded("network")
    module.fc = nn.Linear(module.fc.in_features, 3)
    path.write_bytes(b"old")
    with mock.patch("onnx_mps.export.editing.weights._converted", lambda path, weight, *_: 2 * weight):
        assert_refused(module, path, "other values")


def model_ending_in(ending):
    source = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "trial": 1]>
        g (float[B, 2] x) => (float[B, 3] y)
        <float[2, 3] w = {{1.5, 2, 3, 4, 5, 6}}, float step = {{0.03}}, int8 zero = {{0}}, bool yes = {{1}}> {{
            h = MatMul(x, w)
            {ending}
        }}""")
    source.graph.initializer[0].name = source.graph.node[0].input[1] = "fc.weight"
    onnx_mps.register_op("Twice", domain="trial")(lambda x: 2 * x)
    return source


@pytest.mark.parametrize(
    ("ending", "dtype"),
    [
        ("y = Tanh(h)", torch.float16),
        ("y = Tanh(h)", torch.bfloat16),
        ("n = Cast<to = 10>(h) y = Cast<to = 1>(n)", torch.float32),
        ("q = QuantizeLinear(h, step, zero) y = DequantizeLinear(q, step, zero)", torch.float32),
        ("n = RandomNormalLike(h) y = Add(h, n)", torch.float32),
        ("y = Dropout(h, step, yes)", torch.float32),
        ("y = trial.Twice(h)", torch.float32),
    ],
)
def test_values_are_compared_also_where_onnxruntime_gives_others_or_none(ending, dtype, device, path):
    torch.manual_seed(0)
    module = onnx_mps.load(model_ending_in(ending))
    module.fc = nn.Linear(2, 5)
    module.to(device, dtype)
    states = torch.get_rng_state(), torch.get_device_module(device).get_rng_state() if device != "cpu" else None
    save_onnx(module, path)
    assert torch.equal(states[0], torch.get_rng_state())
    assert device == "cpu" or torch.equal(states[1], torch.get_device_module(device).get_rng_state())
    assert onnx_mps.load(path)(torch.ones(1, 2)).shape == (1, 5)

    converted = weights._converted
    with mock.patch.object(weights, "_converted", lambda path, weight, *rest: converted(path, -weight, *rest)):
        assert_refused(module, path, "other values")


def test_a_wrong_edit_is_caught_behind_a_ranking(path):
    x = torch.randn(1, 9, 4)
    module = load_from(path, Net(lambda m, x: m.fc(x).topk(3, 1).values, fc=nn.Linear(4, 4)), x)
    module.fc = nn.Linear(4, 6)
    assert_file_agrees(module, save_onnx(module, path, overwrite=True), (x,))
    with mock.patch("onnx_mps.export.editing.weights._converted", lambda path, weight, *_: 2 * weight):
        assert_refused(module, path, "other values")


def test_an_activation_in_place_is_saved_unless_its_input_is_read_again(path):
    x = torch.randn(2, 4)
    layers = {"first": nn.Linear(4, 4), "early": nn.ReLU(), "late": nn.ReLU(), "second": nn.Linear(4, 4)}
    module = load_from(path, Net(lambda m, x: m.late(m.second(m.early(h := m.first(x))) + h), **layers), x)
    module.late.inplace = True
    assert_file_agrees(module, save_onnx(module, path, overwrite=True), (x,))
    module.early.inplace = True
    assert_refused(module, path, "'early' changes its input in place")


def test_an_overwritten_constant_is_refused(device, path):
    x, mask = torch.randn(2, 40), (torch.arange(40) % 2).float()
    module = load_from(path, Net(lambda m, x: m.fc(x * mask), fc=nn.Linear(40, 4)), x).to(device)
    (constant,) = (buffer for buffer in module.buffers() if buffer.numel() == 40)
    constant.add_(1)
    assert_refused(module, path, "other values")


def test_an_example_of_another_size_than_the_files_will_do(path):
    module = loaded("network", is_open=False)
    module.fc = nn.Linear(module.fc.in_features, 3)
    assert_file_agrees(module, save_onnx(module, path, example_inputs=inputs("network", 1)), inputs("network"))


@pytest.mark.parametrize("register", ["register_module_forward_hook", "register_module_forward_pre_hook"])
def test_a_hook_on_all_modules_is_refused(register, path):
    with getattr(nn.modules.module, register)(lambda *_: None):
        assert_refused(loaded("network"), path, "hook is registered for all modules")


@pytest.mark.parametrize(
    ("kind", "name"), [(nn.Linear, "forward"), (nn.Conv2d, "_conv_forward"), (nn.ReLU, "__call__")]
)
def test_a_method_that_is_patched_on_a_layers_class_is_refused(kind, name, path):
    module, method = loaded("network"), getattr(kind, name)
    with mock.patch.object(kind, name, lambda *arguments: 2 * method(*arguments)):
        assert_refused(module, path, f"{name} of the class {kind.__name__} was replaced")


def test_code_that_goes_another_way_only_for_very_long_inputs_is_refused(path):
    module = Net(lambda m, x: m.fc(x) if x.shape[0] < 50_000 else -m.fc(x), fc=nn.Linear(4, 4))
    assert_refused(module, path, "another way for an axis of size 50000", example_inputs=torch.randn(3, 4))


@pytest.mark.parametrize("is_special", [lambda n: n == 11, lambda n: n % 8 == 0], ids=["one size", "multiples"])
def test_code_that_goes_another_way_for_special_sizes_is_refused(is_special, path):
    module = Net(lambda m, x: -x if is_special(x.shape[0]) else x.relu())
    assert_refused(module, path, "computes something else", example_inputs=torch.randn(3, 4))


def test_a_long_table_of_positions_is_no_other_way(path):
    module = Net(lambda m, x: x + m.places.weight[: x.shape[0]], places=nn.Embedding(5000, 4))
    assert_file_agrees(module, save_onnx(module, path, example_inputs=torch.randn(3, 4)), (torch.randn(7, 4),))


def test_new_code_is_checked_in_a_type_that_onnxruntime_lacks(path):
    module = Net(lambda m, x: x.abs() if x.shape[0] < 20 else x * 2)
    assert_refused(module, path, "cannot be exported", example_inputs=torch.randn(3, 4, dtype=torch.complex64))


@pytest.mark.parametrize("head", [None, nn.Linear(8, 3), nn.Sequential(nn.Linear(8, 3))], ids=["same", "wider", "new"])
def test_saving_keeps_no_weight_alive(head, device, path):
    module = loaded("network")
    module.fc = head or module.fc
    weight = weakref.ref(module.to(device).stem[0].weight)
    gc.disable()
    try:
        save_onnx(module, path, example_inputs=inputs("network") if isinstance(head, nn.Sequential) else None)
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_to_folder_is_refused(tmp_path):
    module = loaded("network")
    for each in (module, module.stage[0]):
        with pytest.raises(onnx_mps.OnnxMpsError, match="save_onnx"):
            each.to_folder(tmp_path / "package")
    assert not list(tmp_path.iterdir())
