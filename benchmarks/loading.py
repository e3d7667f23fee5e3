"""Time and memory of `load`, each measured in a fresh process.

    python -m benchmarks.loading

Memory is the resident set as Linux reports it, above its level after the imports and a tiny first load.
"""

import gc
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

import onnx_mps
from tests.support import zoo
from tests.support.graphs import make_model

REPEATS = 5


def seconds(work) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def resident(field: str = "VmRSS") -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def chain(nodes: int) -> bytes:
    """Blocks of a linear layer, an activation and a reshape by a computed shape."""
    steps, weights, rng = [], {}, np.random.default_rng(0)
    for i in range(nodes // 5):
        weights |= {f"l{i}.weight": rng.standard_normal((8, 8), "f"), f"l{i}.bias": rng.standard_normal(8, "f")}
        steps += [
            helper.make_node("MatMul", [f"x{i}", f"l{i}.weight"], [f"m{i}"]),
            helper.make_node("Add", [f"m{i}", f"l{i}.bias"], [f"a{i}"]),
            helper.make_node("Tanh", [f"a{i}"], [f"t{i}"]),
            helper.make_node("Shape", [f"x{i}"], [f"s{i}"]),
            helper.make_node("Reshape", [f"t{i}", f"s{i}"], [f"x{i + 1}"]),
        ]
    return make_model(steps, {"x0": np.zeros((1, 8), "f")}, [f"x{nodes // 5}"], weights).SerializeToString()


# Steps from `x` to `y` of shape [1, 8, 8], in ONNX's text format. `first` is the input, and `w` a weight of the step.
KINDS = {
    "Sin": "y = Sin(x)",
    "Sin of a weighted sum": "a = Add(x, w)  y = Cos(a)",
    "epsilon and Log": "a = Add(x, tiny)  y = Log(a)",
    "residual": "a = Relu(x)  y = Add(a, first)",
    "scale": "y = Mul(x, three)",
    "Transpose": "y = Transpose<perm=[0,2,1]>(x)",
    "Reshape": "a = Reshape(x, flat)  b = Tanh(a)  y = Reshape(b, shape)",
    "Slice and Concat": "a = Slice(x, zero, one, one)  b = Slice(x, one, end, one)  y = Concat<axis=1>(b, a)",
    "Gather": "y = Gather<axis=1>(x, order)",
    "Cast": "a = Cast<to=7>(x)  y = Cast<to=1>(a)",
    "Where": "a = Less(x, first)  y = Where(a, x, w)",
    "mean": "a = ReduceMean(x, zero)  y = Sub(x, a)",
    "Conv": "a = Conv(x, filters)  y = Relu(a)",
    "attention": "a = Transpose<perm=[0,2,1]>(x)  b = MatMul(x, a)  c = Softmax(b)  y = MatMul(c, x)",
    "LayerNormalization": "a = MatMul(x, w)  y = LayerNormalization(a, gain)",
    "quantisation": "a = QuantizeLinear(x, three)  y = DequantizeLinear(a, three)",
    "Loop": "y = Loop(count, flag, x)<body = l(int64 i, bool go, float[1,8,8] a) => (go, b) { b = Neg(a) }>",
    "BatchNormalization": "a = Conv(x, filters)  y = BatchNormalization(a, ones, ones, ones, ones)",
    "pooling": "a = MaxPool<kernel_shape=[3], pads=[1,1]>(x)  y = AveragePool<kernel_shape=[1]>(a)",
    "Pad and Conv": "a = Pad(x, none)  y = Conv(a, filters)",
    "Resize": 'y = Resize(x, "", "", shape)',
    "Split": "a, b = Split<axis=1, num_outputs=2>(x)  y = Concat<axis=1>(b, a)",
    "growing Concat": "y = Concat<axis=1>(x, first)",
    "sizes": "a = Shape(x)  b = Mul(a, one)  y = Expand(x, b)",
    "Identity": "y = Identity(x)",
    "Dropout": "y = Dropout(x)",
    "one shared weight": "y = MatMul(x, shared)",
    "folded constants": "a = Exp(ones)  y = Mul(x, a)",
    "GELU": "a = Div(x, three)  b = Erf(a)  c = Add(b, three)  y = Mul(x, c)",
    "Einsum": 'y = Einsum<equation="bij,jk->bik">(x, w)',
    "TopK": "y, a = TopK(x, end)",
    "ScatterND": "y = ScatterND(x, place, x)",
    "Squeeze": "a = Squeeze(x, zero)  y = Unsqueeze(a, zero)",
    "GRU": "a = GRU<hidden_size=8>(x, gates, gates)  y = Squeeze(a, one)",
    "random": "a = RandomNormalLike(x)  y = Add(x, a)",
    "NonZero": "a = NonZero(x)  b = Size(a)  c = Cast<to=1>(b)  y = Add(x, c)",
    "If": "y = If(flag)<then_branch = t() => (b) { b = Neg(x) }, else_branch = e() => (c) { c = Abs(x) }>",
}


def chain_of(kind: str, nodes: int) -> bytes:
    """A chain of about so many nodes, which repeats one of `KINDS`."""
    step, rng = KINDS[kind], np.random.default_rng(0)
    count = nodes // len(re.findall(r"\w = [A-Z]", step))
    stored = {"tiny": np.float32(1e-10), "three": np.float32(3), "flat": [1, 64], "shape": [1, 8, 8], "zero": [0]}
    stored |= {"one": [1], "end": [8], "order": rng.permutation(8), "count": 2, "none": [0] * 6, "place": [[0]]}
    stored |= {"ones": np.ones(8, "f"), "shared": rng.standard_normal((8, 8), "f"), "gates": np.ones((1, 24, 8), "f")}
    lines = []
    for i in range(count):
        own = {
            name: shape for name, shape in (("w", (8, 8)), ("filters", (8, 8, 1)), ("gain", (8,))) if f"{name})" in step
        }
        stored |= {f"{name}{i}": rng.standard_normal(shape, "f") for name, shape in own.items()}
        lines.append(re.sub(r"\by\b", f"x{i + 1}", re.sub(r"\b([xabcw]|filters|gain)\b", rf"\g<1>{i}", step)))
    body = "  ".join(lines).replace("first", "x0")
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} g(float[1,8,8] x0, bool flag) => (x{count}) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    return model.SerializeToString()


def load_time(name: str) -> str:
    path = zoo.build(name)
    pairs = [
        (seconds(lambda: onnx_mps.load(path)), seconds(lambda: onnxruntime.InferenceSession(path)))
        for _ in range(REPEATS)
    ]
    ours, theirs = map(statistics.median, zip(*pairs))
    return f"{ours:.2f} s (first: {pairs[0][0]:.2f} s), onnxruntime {theirs:.2f} s: {ours / theirs:.1f}x"


def scaling(_: str) -> str:
    small, large = (
        statistics.median(seconds(lambda model=model: onnx_mps.load(model)) for _ in range(3))
        for model in (chain(5_000), chain(50_000))
    )
    return f"{large:.1f} s against {small:.2f} s: {large / small:.1f}x"


def scaling_by_kind(kind: str) -> str:
    small, large = (seconds(partial(onnx_mps.load, chain_of(kind, nodes))) for nodes in (800, 8_000))
    return f"8,000 nodes {large:.1f} s, 800 nodes {small:.2f} s: {large / small:.1f}x"


def load_memory(path: str) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident()
    module = onnx_mps.load(path)
    gc.collect()
    weights = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    return f"peak {(resident('VmHWM') - before) / weights:.2f}x, loaded {(resident() - before) / weights:.2f}x"


def growth(name: str) -> str:
    """From the fifth load to the 55th, and from the 100th pass to the 1,100th."""
    path, rng = zoo.build(name), np.random.default_rng(0)

    def grown(work, warm_up: int, count: int) -> float:
        levels = []
        for repeats in (warm_up, count):
            for _ in range(repeats):
                work()
            gc.collect()
            levels.append(resident())
        return (levels[1] - levels[0]) / 1e6

    loads = grown(lambda: onnx_mps.load(path), 5, 50)
    module = onnx_mps.load(path)
    with torch.no_grad():
        passes = grown(lambda: module(*[np.ones(tuple(rng.integers(1, (4, 48))), np.int64)] * 3), 100, 1000)
    return f"50 loads {loads:+.1f} MB, 1,000 passes at varying shapes {passes:+.1f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(load_time, name, name) for name in ("minilm", "piper", "distilgpt2_ts")]
        jobs += [(scaling, "", "50,000 nodes against 5,000"), (growth, "minilm", "minilm")]
        jobs += [(scaling_by_kind, kind, kind) for kind in KINDS]
        for name in ("minilm", "distilgpt2_ts"):
            external = Path(folder, f"{name}.onnx")
            onnx.save(onnx.load(zoo.build(name)), external, save_as_external_data=True, location=f"{name}.data")
            jobs += [(load_memory, zoo.build(name), f"{name}, embedded"), (load_memory, external, f"{name}, external")]
        for job, argument, label in jobs:
            print(f"{job.__name__:17}{label:28}", end="", flush=True)
            subprocess.run([sys.executable, "-m", __spec__.name, job.__name__, argument], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        onnx_mps.load(chain(5))
        print(globals()[sys.argv[1]](sys.argv[2]))
    else:
        main()
