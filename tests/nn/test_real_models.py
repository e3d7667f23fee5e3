"""Fine-tuning and saving the zoo's models."""

import copy

import numpy as np
import onnx
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from onnx_mps.importer.protos import stored_tensors
from tests.support import zoo
from tests.support.graphs import run_onnxruntime
from tests.support.nn_models import assert_close

pytestmark = pytest.mark.download

QUANTISED = [name for name in zoo.ZOO if any(mark in name for mark in ("_int8", "_q4", "_qdq"))]
FLOAT_MODELS = [name for name in zoo.ZOO if name not in QUANTISED]
# What they give is rounded to a number of frames, so no gradient of the sound reaches them.
DURATION_PREDICTORS = ("dp.", "encoder.predictor.lstm", "encoder.predictor.duration_proj")
ORIGINALS = {
    "unet": "unet",
    "resnet18_bn": "resnet18",
    "distilbert": "distilbert/distilbert-base-uncased",
    "whisper_enc_dynamo": "openai/whisper-tiny",
}


def tensors(name, variant=0):
    return [torch.from_numpy(array) for array in zoo.feeds(name, variant).values()]


def loss_of(results):
    results = results if isinstance(results, tuple) else (results,)
    return sum((y.float() * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).mean() for y in results)


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def assert_saved_alike(module, name, path):
    onnx_mps.save_onnx(module, path)
    for feeds in (zoo.feeds(name, 0), zoo.feeds(name, 1)):
        assert relative_error(module.run_numpy(feeds)[0], run_onnxruntime(path, feeds)[0]) < 1e-4


@pytest.mark.quick
def test_minilm_is_the_hugging_face_model():
    from transformers import AutoModel

    module = onnx_mps.load(zoo.build("minilm"))
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    assert type(module.get_submodule("encoder.layer.5.attention.self.query")) is nn.Linear
    torch.testing.assert_close(dict(module.state_dict()), dict(model.state_dict()))
    for result in (module(*tensors("minilm")), model(*tensors("minilm")).last_hidden_state):
        # The file does not say which row is the padding's, so that row must not matter.
        loss_of(result * tensors("minilm")[1][..., None]).backward()
    for path, parameter in model.named_parameters():
        assert_close(module.get_parameter(path).grad, parameter.grad, 1e-5)


@pytest.mark.parametrize("name", [name for name in FLOAT_MODELS if name.startswith(tuple(ORIGINALS))])
def test_exports_have_the_state_of_their_originals(name):
    model = zoo.torch_model(next(kind for stem, kind in ORIGINALS.items() if name.startswith(stem)))
    ours, theirs = onnx_mps.load(zoo.build(name)).state_dict(), model.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours if not key.endswith("num_batches_tracked"))


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_nearly_all_weights_get_a_finite_gradient(name, accelerator):
    module = onnx_mps.load(zoo.build(name)).to(accelerator)
    for variant in (0, 1) if name == "silero_vad" else (0,):  # it has a set of weights for each sample rate
        loss_of(module(**zoo.feeds(name, variant))).backward()
    trained = sum(p.numel() for p in module.parameters() if p.grad is not None and p.grad.isfinite().all())
    skeleton = onnx.ModelProto.FromString(module.onnx_source.skeleton)
    floats = [t for t in stored_tensors(skeleton) if t.data_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)]
    stored = sum(np.prod(tensor.dims) for tensor in floats)
    stored -= sum(buffer.numel() for path, buffer in module.named_buffers() if "running_" in path)
    stored -= 258 * 256 + 130 * 128 if name == "silero_vad" else 0  # its Fourier bases
    stored -= 50257 * 768 if name == "distilgpt2_ts" else 0  # the second copy of its tied matrix
    stored -= sum(p.numel() for path, p in module.named_parameters() if path.startswith(DURATION_PREDICTORS))
    assert 0.98 * stored <= trained <= stored


@pytest.mark.parametrize("name", zoo.ZOO)
def test_an_untouched_model_is_saved_with_the_same_tensors(name, path):
    def contents(file):
        model = onnx.load(file)
        return model.graph.input, {hash(onnx.numpy_helper.to_array(t).tobytes()) for t in stored_tensors(model)}

    onnx_mps.save_onnx(onnx_mps.load(zoo.build(name)), path)
    assert contents(path) == contents(zoo.build(name))
    path.unlink()


@pytest.mark.quick
@pytest.mark.parametrize(("name", "rate"), [("minilm", 1e-4), ("resnet18_bn", 1e-3)])
def test_adamw_lowers_the_loss_and_the_result_is_saved(name, rate, accelerator, path):
    module = onnx_mps.load(zoo.build(name))
    if name == "resnet18_bn":
        torch.manual_seed(0)
        module.fc = nn.Linear(512, 10)
    optimizer, losses = torch.optim.AdamW(module.to(accelerator).train().parameters(), lr=rate), []
    for _ in range(4):
        optimizer.zero_grad()
        scores = module(*tensors(name, 1))
        losses.append(F.cross_entropy(scores.flatten(0, -2)[:3], torch.arange(3, device=accelerator)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert_saved_alike(module.eval(), name, path)


@pytest.mark.parametrize("name", ["minilm", "minilm_fused", "distilbert_dynamo"])
def test_lora_changes_the_result_and_is_saved(name, accelerator, path):
    module = onnx_mps.load(zoo.build(name)).to(accelerator)
    before = module.run_numpy(zoo.feeds(name))[0]
    config = peft.LoraConfig(target_modules=r".*(query|value|q_lin|v_lin|qkv)", init_lora_weights=False)
    tuned = peft.get_peft_model(module, config)
    assert relative_error(tuned.run_numpy(zoo.feeds(name))[0], before) > 1e-2
    assert_saved_alike(tuned, name, path)


@pytest.mark.parametrize("name", ["minilm", "distilgpt2_dynamo", "resnet18_bn", "unet_ts", "ppocr_cls", "silero_vad"])
def test_half_precision_stays_close(name, accelerator):
    module, feeds = onnx_mps.load(zoo.build(name)).to(accelerator), zoo.feeds(name)
    expected = module.run_numpy(feeds)[0]
    for dtype, limit in ((torch.float16, 2e-2), (torch.bfloat16, 1e-1)):
        with torch.autocast(accelerator, dtype):
            mixed = module.run_numpy(feeds)[0]
        for result in (mixed, copy.deepcopy(module).to(dtype).run_numpy(feeds)[0]):
            assert relative_error(result.astype(np.float32), expected) < limit


@pytest.mark.parametrize("name", ["minilm", "resnet18_bn", "unet_dynamo", "distilgpt2_ts", "yolov8_nudenet"])
def test_compile_and_export_follow_a_second_shape(name):
    torch.compiler.reset()
    # Variant 1 is traced, because torch fixes a batch of one.
    module, first, second = onnx_mps.load(zoo.build(name)), tensors(name, 1), tensors(name, 0)
    shapes = [
        {axis: torch.export.Dim.AUTO for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]}
        for a, b in zip(first, second)
    ]
    program = torch.export.export(module, tuple(first), dynamic_shapes=shapes).module()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(*first)
        for each in (program, compiled):
            assert relative_error(each(*second).numpy(), module(*second).numpy()) < 1e-5
