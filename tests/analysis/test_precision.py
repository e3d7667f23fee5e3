"""Half precision narrows activations and weights, never positions or constants that it cannot hold."""

import copy
import difflib
import functools
import inspect
import itertools
import pickle

import numpy as np
import pytest
import torch
from onnx import parser

import onnx_mps
from tests.support import zoo
from tests.support.nn_models import EXPORTERS, export
from tests.support.originals import Encoder

HALVES = [torch.float16, torch.bfloat16]


def loaded(body, inputs="float[N] x", **options):
    return onnx_mps.load(
        parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g({inputs}) => (y) {{ {body} }}'), **options
    )


def run_in(module, dtype, autocast, device, *given):
    module = module.to(device, None if autocast else dtype)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=autocast):
        return module(*given).float().cpu()


def number(name, value):
    return f"{name} = Constant<value_float={value:e}>()"


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("body", "x"),
    [
        (f"{number('k', 1e5)} y = Div(x, k)", [1000, 50000]),
        (f"{number('k', -1e6)} y = Div(x, k)", [1000, 50000]),
        (f"{number('k', 1e5)} y = Mul(x, k)", [0.01, -0.5]),
        (f"{number('k', 1e-10)} s = Add(x, k)  y = Log(s)", [0, 2]),
        (f"{number('k', 1e-12)} s = Max(x, k)  y = Div(x, s)", [0, 2]),
        (f"{number('k', 1e-9)} s = Clip(x, k)  y = Div(x, s)", [0, 2]),
        (f"{number('k', 1e-10)} q = Mul(x, x)  s = Add(q, k)  r = Sqrt(s)  y = Div(x, r)", [0, 2]),
        ("k = Constant<value=float[2]{1e5, 1e-9}>()  s = Mul(x, k)  y = Div(s, k)", [3, 2]),
        (f"{number('k', 1000)} a = Mul(x, k)  y = Sin(a)", [0.9871, 0.1234]),
        ("i = Cast<to=7>(x)  k = Constant<value_int=10>()  m = Mod(i, k)  y = Cast<to=1>(m)", [999, 2051]),
    ],
)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("trainable", [True, False])
def test_constants_and_angles_survive(body, x, dtype, trainable, device):
    module, x = loaded(body, trainable=trainable).to(device), torch.tensor(x, dtype=torch.float32)
    expected = module(x)
    result = module.to(dtype)(x)
    assert result.dtype == dtype
    torch.testing.assert_close(result.float(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), result, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_float_brings_constants_back_exactly(dtype, device):
    module = loaded("k = Constant<value=float[3]{0.1, 0.5, 1234.567}>()  y = Sub(k, x)")
    x = torch.zeros(3)
    expected = module(x)
    assert torch.equal(module.to(device).to(dtype).float()(x).cpu(), expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("autocast", [False, True])
def test_positions_are_counted_exactly(dtype, autocast, device):
    body = """f = Cast<to=1>(p)  k = Constant<value=float[1,2]{1, 0.01}>()  a = MatMul(f, k)  s = Sin(a)
              y = Mul(s, x)"""
    positions, x = torch.arange(4090, 4096)[:, None], torch.ones(2)
    result = run_in(loaded(body, "int64[N,1] p, float[2] x"), dtype, autocast, device, positions, x)
    expected = (positions * torch.tensor([1, 0.01])).sin()
    torch.testing.assert_close(result, expected, rtol=0, atol=torch.finfo(dtype).eps)


@functools.cache
def llama(exporter):
    torch.manual_seed(0)
    model = Encoder(
        "llama", layers=1, num_attention_heads=2, use_cache=False, max_position_embeddings=4096, initializer_range=0.2
    ).eval()
    ids = torch.randint(60, (2, 9))
    return model, export(model, (ids, torch.ones_like(ids)), exporter, [(0, 1), (0, 1)])


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.long
def test_a_decoder_errs_at_most_twice_as_much_as_its_original(exporter, dtype, autocast):
    model, file = llama(exporter)
    ids = torch.randint(60, (1, 4096), generator=torch.Generator().manual_seed(0))
    given = ids, torch.ones_like(ids)
    exact, narrowed = model(*given).detach(), copy.deepcopy(model)
    # As `from_pretrained(dtype=...)` gives it: only the weights are narrowed, and not the rotary frequencies.
    for parameter in () if autocast else narrowed.parameters():
        parameter.data = parameter.data.to(dtype)
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=autocast):
        theirs = narrowed(*given).float()
    ours = run_in(onnx_mps.load(file), dtype, autocast, "cpu", *given)
    assert np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs - exact)


@pytest.mark.download
def test_smollm2_errs_at_most_twice_as_much_as_in_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = zoo.torch_model(name).eval()
    model.model.config._attn_implementation = "eager"
    ids = AutoTokenizer.from_pretrained(name)(inspect.getdoc(difflib.SequenceMatcher), return_tensors="pt").input_ids
    given, example = (ids[:, :600], torch.ones(1, 600, dtype=torch.int64)), ids[:, :16].reshape(2, 8)
    file = export(model, (example, torch.ones_like(example)), "torchscript", [(0, 1), (0, 1)])
    exact = model(*given).detach()
    for dtype, autocast in itertools.product(HALVES, (False, True)):
        original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32 if autocast else dtype)
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=autocast):
            results = run_in(onnx_mps.load(file), dtype, autocast, "cpu", *given), original(*given).logits.float()
        ours, theirs = (float((result - exact).norm() / exact.norm()) for result in results)
        print(f"{dtype} {autocast=}: ours {ours:.4f}, transformers {theirs:.4f}")
        assert ours <= 2 * theirs


class _Step(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    "steps",
    [
        [lambda x: x * x + 2e-8, lambda x: x.log() * 4.34],
        [lambda x: x.clamp(min=1e-10), lambda x: x.t() * 2, lambda x: x.t().log10()],
        [lambda x: x * x + 2e-8, lambda x: x * 2, lambda x: 1e-4 / x],
        [lambda x: x + 2e-8, lambda x: x[:, :1].sum(-1, keepdim=True).pow(-0.25)],
        [lambda x: (x + 1) * 1e5, lambda x: x.log()],
        [lambda x: torch.nn.functional.max_pool1d(x[None] + 2e-8, 2)[0], lambda x: x.log()],
        [lambda x: (x + 1).clamp(1e-7, 1 - 1e-7), lambda x: (x / (1 - x)).log()],
    ],
)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_fragile_value_survives_the_end_of_its_block(steps, exporter, device):
    original, x = torch.nn.Sequential(*map(_Step, steps)), torch.tensor([[0.0, 0.5, 2.0]])
    result = onnx_mps.load(export(original, (x,), exporter, [()])).to(device).half()(x)
    assert result.dtype == torch.float16
    torch.testing.assert_close(result.float().cpu(), original(x), rtol=2e-3, atol=2e-3)
