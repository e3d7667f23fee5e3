"""What every float operator owes beyond its values: no waits, gradients, half precision, export, true rules."""

import numpy as np
import pytest
import torch
from onnx.helper import np_dtype_to_tensor_dtype

import onnx_mps
from onnx_mps.ir.operators import find
from tests.support.contrib_checks import DOMAIN, codes, contrib_model, floats, tensors_of

RNG = np.random.default_rng(0)
N = 3
X, ROW, IMAGE = (N, 4, 16), (16,), (N, 4, 4, 6)
LENGTHS, IDS = np.array([4, 2, 3], np.int32), RNG.integers(0, 4, (N, 4), np.int32)
SCALE, ZERO = np.array([0.01], np.float32), np.zeros(1, np.int8)
ANGLES = (9, 4)
HEADS = {"num_heads": 2}
GROUPED = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
DECODER = [(N, 1, 32), None, None, (N, 1, 3, 8), (N, 1, 3, 8), LENGTHS - 1, np.int32(4), ANGLES, ANGLES]
# Inputs whose first axis is N are fed, and the others stored.
CASES = [
    ("Attention", [X, (16, 48), (48,), LENGTHS], HEADS | {"unidirectional": 1, "do_rotary": 1, "outputs": 2}),
    ("BiasAdd", [X, ROW, X], {}),
    ("BiasGelu", [X, ROW], {}),
    ("BiasSoftmax", [X, ROW], {"axis": 2, "is_inner_broadcast": 0}),
    ("BiasSplitGelu", [X, ROW], {}),
    ("DynamicQuantizeMatMul", [X, codes(RNG, np.int8, 16, 5), SCALE, ZERO, (5,)], {}),
    ("EmbedLayerNormalization", [IDS, IDS, *[(4, 16)] * 3, ROW, ROW, IDS % 2], {"outputs": 3}),
    ("FusedConv", [IMAGE, (5, 4, 2, 2), (5,)], {"activation": "Clip", "activation_params": [0.0, 3e38]}),
    ("FusedGemm", [(N, 16), (16, 5), (5,)], {"activation": "Selu"}),
    ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.25}),
    ("GatedRMSNorm", [X, (8,), X], {}),
    ("GroupNorm", [IMAGE, (6,), (6,)], {"groups": 2, "activation": 1}),
    ("GroupQueryAttention", DECODER, GROUPED),
    ("GroupQueryAttention", [*DECODER, None, (N, 2, 1, 4), (2,)], GROUPED | {"softcap": 3.0}),
    ("GroupQueryAttention", DECODER, GROUPED | {"sliding_window_cache": 1, "local_window_size": 2}),
    ("MatMulBnb4", [X, codes(RNG, np.uint8, 40), (5,)], {"K": 16, "N": 5, "block_size": 16, "quant_type": 1}),
    ("MultiHeadAttention", [X, X, X, (48,), IDS % 2, (N, 2, 4, 4)], HEADS | {"outputs": 4}),
    ("NhwcConv", [IMAGE, (5, 2, 2, 6), (5,)], {}),
    ("QuickGelu", [X], {}),
    ("RotaryEmbedding", [X, IDS.astype(np.int64), ANGLES, ANGLES], {}),
    ("SimplifiedLayerNormalization", [X, ROW], {"domain": ""}),
    ("SkipGroupNorm", [IMAGE, (6,), (6,), (N, 6), (6,)], {"groups": 2, "activation": 1, "outputs": 2}),
    ("SkipLayerNormalization", [X, X, ROW, ROW, ROW], {}),
    ("SkipSimplifiedLayerNormalization", [X, X, ROW], {}),
]
every_case = pytest.mark.parametrize(("name", "shapes", "details"), CASES, ids=[case[0] for case in CASES])


def build(name, shapes, details):
    rng = np.random.default_rng(0)
    inputs = [floats(rng, *shape) / 2 if isinstance(shape, tuple) else shape for shape in shapes]
    stored = [i for i, array in enumerate(inputs) if array is not None and array.shape[:1] != (N,)]
    model, feeds = contrib_model(name, inputs, stored=stored, **details)
    return onnx_mps.load(model), feeds, inputs


def results_of(module, tensors):
    results = module(*tensors)
    return [results] if isinstance(results, torch.Tensor) else list(results)


@every_case
def test_no_waits_or_uploads(name, shapes, details, counts):
    module, feeds, _ = build(name, shapes, details)
    module, tensors = module.to("mps"), tensors_of(feeds, "mps")
    module(*tensors)
    counts.clear()
    module(*tensors)
    assert counts.launches and not counts.waits and not counts.uploads


@every_case
def test_gradients_equal_the_cpus(name, shapes, details, accelerator):
    (module, feeds, _), found = build(name, shapes, details), []
    for device in ("cpu", accelerator):
        tensors = [t.requires_grad_(t.is_floating_point()) for t in tensors_of(feeds, device)]
        y = results_of(module.to(device), tensors)[0]
        sources = [t for t in (*tensors, *module.parameters()) if t.requires_grad]
        found.append([gradient.cpu() for gradient in torch.autograd.grad(y.sin().sum(), sources)])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in found[0])
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


@every_case
def test_half_precision_and_autocast(name, shapes, details, device):
    module, feeds, _ = build(name, shapes, details)
    tensors = tensors_of(feeds, device)
    expected = results_of(module.to(device), tensors)[0]
    with torch.autocast(device):
        mixed = results_of(module, tensors)[0]
    half = results_of(module.half(), [t.half() if t.is_floating_point() else t for t in tensors])[0]
    assert half.dtype == torch.float16
    assert (half - expected).norm() < 0.01 * expected.norm()
    assert (mixed - expected).norm() < 0.03 * expected.norm()


@pytest.mark.sweep(every=3)
@every_case
def test_an_export_serves_another_batch(name, shapes, details):
    module, feeds, _ = build(name, shapes, details)
    tensors = tensors_of(feeds, "cpu")
    batch = torch.export.Dim("batch", min=2, max=64)
    sizes = torch.export.ShapesCollection()
    for tensor in tensors:
        sizes[tensor] = {0: batch}
    program = torch.export.export(module, tuple(tensors), dynamic_shapes=sizes)
    fewer = [tensor[:2] for tensor in tensors]
    torch.testing.assert_close(results_of(program.module(), fewer), results_of(module, fewer))


@every_case
def test_rules_tell_the_types_and_ranks(name, shapes, details):
    module, feeds, inputs = build(name, shapes, details)
    operator, results = find(details.get("domain", DOMAIN), name, 1), module.run_numpy(feeds)
    types = [None if x is None else np_dtype_to_tensor_dtype(x.dtype) for x in inputs]
    told = operator.types(types, details) if operator.types else types[:1] * len(results)
    assert list(told)[: len(results)] == [np_dtype_to_tensor_dtype(y.dtype) for y in results]
    ranks = operator.ranks([None if x is None else x.ndim for x in inputs], details)
    assert list(ranks)[: len(results)] == [y.ndim for y in results]


@every_case
def test_empty_batch(name, shapes, details, device):
    module, feeds, _ = build(name, shapes, details)
    full = module.run_numpy(feeds)
    empty = module.to(device).run_numpy({key: array[:0] for key, array in feeds.items()})
    assert empty[0].shape == (0, *full[0].shape[1:])
