"""Real models as onnxruntime's optimisers, quantisers and model builder write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from onnxruntime import quantization

import onnx_mps
from onnx_mps.tools.parity.exact import make_products_exact
from tests.support import zoo
from tests.support.contrib_checks import DOMAIN, cosine, floats
from tests.support.graphs import make_model, run_onnxruntime
from tests.support.zoo_reference import assert_within_rounding, relative_error

pytestmark = pytest.mark.download


def optimise(source, target, name=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])


def quantise_dynamically(source, target, name):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, per_channel=True, reduce_range=True, extra_options=extra)


def quantise_statically(source, target, name):
    batches = iter([zoo.feeds(name, 0), zoo.feeds(name, 1)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    form, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, Reader(), form, activation_type=unsigned, per_channel=True, reduce_range=True
    )


@pytest.mark.parametrize(
    ("name", "tool", "written", "limit"),
    [
        ("resnet18_ts", optimise, "FusedConv", 1e-3),
        ("minilm", optimise, "BiasGelu", 1e-3),
        ("minilm_int8", optimise, "DynamicQuantizeMatMul", 5e-2),
        ("resnet18_qdq", optimise, "QGemm", 5e-2),
        ("resnet18_ts", quantise_statically, "QGemm", 5e-2),
    ],
)
def test_what_the_tools_write(name, tool, written, limit, accelerator, tmp_path):
    path = tmp_path / "model.onnx"
    tool(zoo.build(name), path, name)
    assert written in {node.op_type for node in onnx.load(path).graph.node}
    module, feeds = onnx_mps.load(path), zoo.feeds(name)
    expected = run_onnxruntime(path, feeds)
    for device in ("cpu", accelerator):
        results = module.to(device).run_numpy(feeds)
        if limit > 1e-3:
            assert_within_rounding(results, path, feeds, device, limit)
        else:
            assert max(map(relative_error, results, expected)) <= limit


def test_decoder_generates_onnxruntimes_tokens(counts):
    path, feeds = zoo.build("smollm2_q4_cache"), zoo.feeds("smollm2_q4_cache")
    model = onnx.load(path)
    make_products_exact(model)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    pasts = [output.name.replace("present", "past_key_values") for output in model.graph.output[1:]]

    def generate(step, inputs, ones):
        for length in range(inputs["input_ids"].shape[1], inputs["input_ids"].shape[1] + 32):
            logits, *cache = step(inputs | {"attention_mask": ones[:, :length]})
            inputs = {"input_ids": logits[:, -1:].argmax(-1), **dict(zip(pasts, cache))}
            yield inputs["input_ids"]

    ones = np.ones((1, 64), np.int64)
    expected = np.concatenate(list(generate(lambda inputs: session.run(None, inputs), feeds, ones)), 1)
    module = onnx_mps.load(path).to("mps")
    tensors = {name: torch.from_numpy(array).to("mps") for name, array in feeds.items()}
    with torch.no_grad():
        steps = generate(lambda inputs: module(**inputs), tensors, torch.from_numpy(ones).to("mps"))
        tokens = [next(steps), next(steps)]  # the shaders check themselves at first use
        counts.clear()
        tokens += steps
    if counts:
        assert not counts.waits and not counts.uploads
    np.testing.assert_array_equal(torch.cat(tokens, 1).cpu(), expected)


def values_in_onnxruntime(model, feeds, names):
    """The model's own outputs come back too."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    missing = set(names) - set(feeds) - {output.name for output in model.graph.output}
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(missing))
    return feeds | dict(zip((output.name for output in probe.graph.output), run_onnxruntime(probe, feeds)))


def assert_agrees_node_by_node(model, model_feeds, device):
    """For models in which one flipped rounding spreads to 10%: each node gets onnxruntime's inputs."""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    kinds = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")
    nodes = [node for node in model.graph.node if node.domain == DOMAIN]
    nodes += [node for kind in kinds for node in [node for node in model.graph.node if node.op_type == kind][::8]]
    names = {name for node in nodes for name in (*node.input, *node.output) if name and name not in weights}
    values = values_in_onnxruntime(model, model_feeds, names)
    for node in nodes:
        feeds, stored = ({name: known[name] for name in node.input if name in known} for known in (values, weights))
        outputs = list(filter(None, node.output))
        results = onnx_mps.load(make_model([node], feeds, outputs, stored)).to(device).run_numpy(feeds)
        limit = 0 if node.op_type in kinds else 5e-2 if node.op_type == "DynamicQuantizeLSTM" else 1e-5
        assert all(relative_error(ours, values[name]) <= limit for ours, name in zip(results, outputs)), node.name


def test_fused_then_quantised_model_node_by_node(accelerator, tmp_path):
    quantise_dynamically(zoo.build("minilm_fused"), tmp_path / "model.onnx", "minilm_fused")
    model = onnx.load(tmp_path / "model.onnx")
    assert {"QAttention", "QEmbedLayerNormalization"} <= {node.op_type for node in model.graph.node}
    assert_agrees_node_by_node(model, zoo.feeds("minilm_fused"), accelerator)


def test_kokoro_int8_node_by_node(accelerator):
    assert_agrees_node_by_node(onnx.load(zoo.build("kokoro_int8")), zoo.feeds("kokoro_int8"), accelerator)


@pytest.mark.parametrize("variant", [0, 1])
def test_kokoro_int8_sounds_alike_after_the_same_text_encoding(variant, accelerator):
    """Its BERT is the chaotic part: onnxruntime's own audio changes length when a weight there moves by one bit."""
    model = onnx.load(zoo.build("kokoro_int8"))
    last_layer = [node for node in model.graph.node if node.op_type == "SkipLayerNormalization"][-1]
    encoding = last_layer.output[0]
    values = values_in_onnxruntime(model, zoo.feeds("kokoro_int8", variant), [encoding])
    model.graph.node.remove(last_layer)
    model.graph.initializer.append(numpy_helper.from_array(values[encoding], encoding))
    (ours,) = onnx_mps.load(model).to(accelerator).run_numpy(zoo.feeds("kokoro_int8", variant))
    theirs = values[model.graph.output[0].name]
    assert ours.shape == theirs.shape
    loudness = [wave.reshape(-1, 600).std(1) for wave in (ours, theirs)]
    assert np.corrcoef(*loudness)[0, 1] > 0.9


def gradient(name, feeds, accelerator, of):
    module = onnx_mps.load(zoo.build(name)).to(accelerator)
    inputs = {key: torch.from_numpy(x).to(accelerator).requires_grad_(x.dtype.kind == "f") for key, x in feeds.items()}
    y = module(**inputs)
    direction = torch.from_numpy(floats(np.random.default_rng(0), *y.shape)).to(accelerator)
    return torch.autograd.grad(y, (inputs | dict(module.named_parameters()))[of], direction)[0]


@pytest.mark.parametrize(
    ("quantised", "original", "of", "agreement"),
    [("minilm_int8", "minilm", "embeddings.LayerNorm.weight", 0.8), ("resnet18_qdq", "resnet18_ts", "x", 0.2)],
)
def test_gradients_point_like_the_float_models(quantised, original, of, agreement, accelerator):
    """Chance gives 0.05 or less. The ResNet's 7-bit weights alone, with float activations, bring it down to 0.35."""
    ours, expected = (gradient(name, zoo.feeds(quantised), accelerator, of) for name in (quantised, original))
    assert cosine(ours, expected) > agreement
    assert 0.5 < ours.norm() / expected.norm() < 2
