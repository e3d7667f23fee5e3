"""The files that the stored modules were loaded from. Each function gives a model and its inputs."""

import io
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import numpy_helper, parser
from torch import nn


def values(*shape):
    return torch.randn(shape).numpy()


def written(text, **weights):
    opsets = '["": 21, "com.microsoft": 1, "ai.onnx.ml": 1, "acme": 1]'
    model = parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> {text}")
    arrays = {name.replace("__", "."): np.asarray(array) for name, array in weights.items()}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def exported(model, x, dynamo=False, **options):
    for vector in (tensor for tensor in model.state_dict().values() if tensor.ndim == 1 and tensor.is_floating_point()):
        vector += torch.rand_like(vector) / 4
    if dynamo:
        return torch.onnx.export(model.eval(), (x,), input_names=["x"], verbose=False).model_proto, {"x": x.numpy()}
    torch.onnx.export(model.eval(), (x,), file := io.BytesIO(), dynamo=False, input_names=["x"], **options)
    return onnx.load_from_string(file.getvalue()), {"x": x.numpy()}


class Trunk(nn.Module):
    """Iterates over a list with its own name, like YOLO. One child has a hyphen, and one a method's name."""

    def __init__(self):
        super().__init__()
        stage = OrderedDict({"block-0": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4), "act": nn.ReLU()})
        self.model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(stage), nn.Dropout(), nn.Conv2d(4, 4, 1))

    def forward(self, x):
        for layer in self.model:
            x = layer(x)
        return x


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.randn(1, 3, 6, 6))
        self.log_std = nn.Parameter(torch.randn(4))
        self.model, self.code, self.fc = Trunk(), nn.Linear(4, 4), nn.Linear(4, 5)

    def forward(self, x):
        return self.fc(self.code(self.model(x - self.center).mean((2, 3))) * self.log_std.exp())


class OffsetNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


class Block(nn.Module):
    """Gemma's norm, Swin's position bias, attention and a gated feed-forward layer."""

    def __init__(self):
        super().__init__()
        self.norm = OffsetNorm()
        self.q, self.k, self.v, self.gate, self.up = (nn.Linear(8, 8, bias=False) for _ in range(5))
        self.relative_position_bias_table = nn.Parameter(torch.randn(9, 2))
        index = torch.tensor([4, 3, 1, 0, 5, 4, 2, 1, 7, 6, 4, 3, 8, 7, 5, 4])
        self.register_buffer("relative_position_index", index)

    def forward(self, x):
        h = self.norm(x)
        q, k, v = (layer(h).view(2, 4, 2, 4).transpose(1, 2) for layer in (self.q, self.k, self.v))
        bias = self.relative_position_bias_table[self.relative_position_index].view(1, 4, 4, 2).permute(0, 3, 1, 2)
        x = x + ((q @ k.transpose(2, 3) / 2 + bias).softmax(-1) @ v).transpose(1, 2).reshape(2, 4, 8)
        return F.silu(self.gate(x)) * self.up(x)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.embed, self.block, self.head = nn.Embedding(11, 8), Block(), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.block(torch.cat([self.token.expand(2, -1, -1), self.embed(x)], 1)))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Head(nn.Module):
    """A norm that does more than normalise, one after a sum, and a group of layers."""

    def __init__(self):
        super().__init__()
        self.fc, self.channels, self.norm = nn.Linear(4, 4), ChannelNorm(3), nn.LayerNorm(4)
        self.classifier = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, x):
        return self.classifier(self.norm(x + self.channels(self.fc(x))))


def head():
    return exported(Head(), torch.randn(2, 3, 4))


def vision():
    return exported(Vision(), torch.randn(2, 3, 6, 6), do_constant_folding=False)


def folded_vision():
    return exported(Vision(), torch.randn(2, 3, 6, 6))


def text():
    return exported(Text(), torch.randint(11, (2, 3)))


def dynamo_text():
    return exported(Text(), torch.randint(11, (2, 3)), dynamo=True)


def fused():
    text = """g(float[N,3,8] x) => (float[N,3,8] y) {
        a = com.microsoft.Attention<num_heads=2>(x, "attention.weight", "attention.bias")
        m = MatMul(a, w)  b = com.microsoft.BiasGelu(m, "dense.bias")
        y = com.microsoft.SkipLayerNormalization(b, x, "norm.weight", "norm.bias") }"""
    weights = {name: values(8) for name in ("dense__bias", "norm__weight", "norm__bias")}
    model = written(text, attention__weight=values(8, 24) / 3, attention__bias=values(24), w=values(8, 8), **weights)
    return model, {"x": values(2, 3, 8)}


def _quantized(quantize):
    layers = OrderedDict(fc1=nn.Linear(32, 16), act=nn.ReLU(), fc2=nn.Linear(16, 8), norm=nn.LayerNorm(8))
    model, feeds = exported(nn.Sequential(layers), torch.randn(2, 3, 32))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        quantize(source, target := Path(folder, "quantized.onnx"), feeds)
        return onnx.load(target), feeds


def dynamic_int8():
    from onnxruntime.quantization import quantize_dynamic

    return _quantized(lambda source, target, feeds: quantize_dynamic(source, target))


def static_int8():
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Reader(CalibrationDataReader):
        def __init__(self, feeds):
            self.batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    return _quantized(lambda source, target, feeds: quantize_static(source, target, Reader(feeds), per_channel=True))


def four_bit():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    def quantize(source, target, feeds):
        quantizer = MatMulNBitsQuantizer(str(source), block_size=16, is_symmetric=False)
        quantizer.process()
        quantizer.model.save_model_to_file(str(target))

    return _quantized(quantize)


def subgraphs():
    """A branch with a copy of a bias, as optimum writes it; a loop; a recurrent layer; and float64 on the host."""
    text = """g(float[3,2,4] x, bool flag) => (float[3,2,4] y, double[3,2,4] z) {
        h = If(flag)<
          then_branch = a() => (float[3,2,4] u) {
            [Identity_7] "b.bias" = Identity("a.bias_merged_0")
            ["/a/MatMul"] p = MatMul(x, "onnx::MatMul_1")  ["/a/Add"] q = Add(p, "a.bias_merged_0")
            ["/b/MatMul"] r = MatMul(q, "onnx::MatMul_2")  ["/b/Add"] u = Add(r, "b.bias") },
          else_branch = b() => (float[3,2,4] v) { v = Neg(x) }>
        l = Loop(count, , h)<body = c(int64 i, bool go, float[3,2,4] s) => (bool on, float[3,2,4] t) {
            on = Identity(go)  m = MatMul(s, step)  t = Tanh(m) }>
        states = GRU<hidden_size=4>(l, w, r_)  y = Squeeze(states, axis)
        wide = Cast<to=11>(y)  z = Mul(wide, gain) }"""
    weights = {name: values(4, 4) / 2 for name in ("onnx::MatMul_1", "onnx::MatMul_2", "step")}
    weights |= {"a__bias_merged_0": values(4), "w": values(1, 12, 4), "r_": values(1, 12, 4)}
    model = written(text, count=2, axis=[1], gain=values(4).astype(np.float64), **weights)
    return model, {"x": values(3, 2, 4), "flag": np.array(True)}


def nameless():
    """Layers that are counted, with one that used to be left out; and an operator that `onnx.reference` used to run."""
    text = """g(float[N,4] x) => (float[N,1] y) {
        s = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(x)  k = Tanh(val_1)  a = MatMul(s, k)
        b = MatMul(a, val_2)  c = MatMul(b, val_3)  d = MatMul(c, val_4)  y = Add(d, val_5) }"""
    weights = {f"val_{n}": values(4, 4) for n in (1, 2, 3)}
    return written(text, val_4=values(4, 1), val_5=values(1, 1), **weights), {"x": values(2, 4)}


def custom():
    text = """g(float[N,4] x) => (float[N,4] y) {
        a = Gemm(x, "fc.weight", "fc.bias")  b = acme.StoredScale<factor=3.0>(a)  y = Tanh(b) }"""
    return written(text, fc__weight=values(4, 4) / 9, fc__bias=values(4) / 9), {"x": values(2, 4)}


def converted():
    text = """g(float[N,4] x) => (float[N,4] y) {
        a = Gemm(x, "fc.weight", "fc.bias")  b = acme.StoredShift(a, by)  y = Tanh(b) }"""
    return written(text, fc__weight=values(4, 4), fc__bias=values(4), by=values(4)), {"x": values(2, 4)}


class Speech(nn.Module):
    """Recurrent layers of both kinds, and a vector of scales that the exporter reshapes."""

    def __init__(self):
        super().__init__()
        self.conv, self.gamma = nn.Conv1d(4, 4, 1), nn.Parameter(torch.ones(4))
        self.lstm, self.gru = nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), nn.GRU(6, 5, batch_first=True)

    def forward(self, x):
        x = self.conv(x) * self.gamma.view(1, -1, 1)
        return self.gru(self.lstm(x.transpose(1, 2))[0])[0]


def speech():
    return exported(Speech(), torch.randn(2, 4, 3))


def dynamo_speech():
    return exported(Speech(), torch.randn(2, 4, 3), dynamo=True)


class Policy(nn.Module):
    """It reads a vector and a number in several forms each."""

    def __init__(self):
        super().__init__()
        self.log_std, self.share = nn.Parameter(torch.rand(4)), nn.Parameter(torch.tensor(0.3))
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        y = self.fc(x) / self.log_std.exp() + self.log_std + x * (-self.log_std).exp()
        return self.share * y + (1 - self.share) * x


def forms():
    return exported(nn.Sequential(Policy(), nn.Linear(4, 2)), torch.randn(2, 4), dynamo=True)


def held_twice():
    """A Linear that a list holds twice: the file has its bias once, and its matrix for each call."""
    text = """g(float[N,3,4] x) => (float[N,3,4] y) {
        ["/heads.0/MatMul"] a = MatMul(x, val_0)  ["/heads.0/Add"] b = Add("heads.0.bias", a)  c = Tanh(b)
        ["/heads.1/MatMul"] d = MatMul(c, val_1)  ["/heads.1/Add"] e = Add("heads.0.bias", d)
        ["/out/MatMul"] y = MatMul(e, val_2) }"""
    matrix = values(4, 4)
    return written(text, val_0=matrix, val_1=matrix, val_2=values(4, 4), heads__0__bias=values(4)), {
        "x": values(2, 3, 4)
    }


def genai():
    """A Llama of one layer, as onnxruntime-genai's model builder writes it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.support.genai import write_genai_folder

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=8, num_hidden_layers=1, max_position_embeddings=8, initializer_range=0.2, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        write_genai_folder(LlamaForCausalLM(config), Path(folder))
        model = onnx.load(Path(folder) / "model.onnx")
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 1  # so that onnxruntime does not round activations
    feeds = {"input_ids": np.array([[1, 5, 2]]), "attention_mask": np.ones((1, 3), np.int64)}
    return model, feeds | {f"past_key_values.0.{kind}": np.zeros((1, 1, 0, 16), "f") for kind in ("key", "value")}
