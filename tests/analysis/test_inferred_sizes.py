"""Every size that inference claims is the size at run time."""

import random

import numpy as np
import pytest

import onnx_mps
from onnx_mps.analysis.inference import infer
from onnx_mps.api import read_graph
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.sizes import Broadcast, SizeProduct
from onnx_mps.lowering.options import Options
from tests.support import zoo
from tests.support.graphs import assert_matches_onnxruntime
from tests.support.node_cases import CASES, as_arrays, with_settings_stored
from tests.support.text_graphs import normal, parsed


def graph_of(source, outputs=None):
    return read_graph(source, outputs, Options())[1]


def meaning(size, known):
    """The number that a size stands for, or None if it has a symbol that is not in `known`."""
    if not isinstance(size, SizeProduct | Broadcast):
        return known.get(size) if isinstance(size, Symbol) else size
    parts = [meaning(part, known) for part in size.parts]
    if None in parts:
        return None
    return size.coefficient * int(np.prod(parts)) if isinstance(size, SizeProduct) else np.broadcast_shapes(*parts)[0]


def wrong_claims(graph, arrays, results, draw):
    """Infers with some of the inputs' sizes given and the others open."""
    known = {}
    for value, array in zip(graph.inputs, arrays):
        if value.shape is not None:
            shape = tuple(n if draw() else Symbol() for n in np.shape(array))
            value.facts = value.facts._replace(shape=shape)
            known |= dict(zip(shape, np.shape(array)))
    for node in graph.walk():
        infer(node)
    for value, result in zip(graph.outputs, results):
        if value.shape is None or not isinstance(result, np.ndarray | np.generic):
            continue
        claims = [meaning(size, known) for size in value.shape]
        claims = [known.setdefault(s, n) if c is None else c for s, c, n in zip(value.shape, claims, result.shape)]
        if tuple(claims) != result.shape or value.rank != result.ndim:
            yield f"{value.name}: inferred {value.shape} as {claims}, but it is {result.shape}"


@pytest.mark.long
def test_node_cases_with_their_sizes_opened():
    draw, wrong, checked = random.Random(0).random, set(), 0
    for name, case in CASES.items():
        if "_expanded" in name:  # long graphs of operators that have cases of their own
            continue
        arrays, results = map(as_arrays, case.data_sets[0])
        for model, inputs in ((case.model, arrays), with_settings_stored(case.model, arrays)):
            for chance in (0, 0.5, 1):
                claims = wrong_claims(graph_of(model), inputs, results, lambda chance=chance: draw() < chance)
                wrong.update(f"{name}: {claim}" for claim in claims)
        checked += 1
    assert checked > 1000
    assert not wrong, "\n".join(sorted(wrong))


def test_attention_of_rank_3_has_features():
    text = """g(float[2,3,8] q) => (o) { y = Attention<q_num_heads=2, kv_num_heads=2>(q, q, q)
              e = MatMul(q, k)  c = Concat<axis=2>(y, e)  z = Reshape(c, s)  o = Softmax(z) }"""
    assert_matches_onnxruntime(parsed(text, 23, k=normal(8, 8), s=[0, -1, 8]), {"q": normal(2, 3, 8)}, "cpu")


def test_einsum_broadcasts():
    text = """g(float[?,?] a, float[?,?] b) => (s, t) {
              y = Einsum<equation="ij,ij->ij">(a, b)  s = Shape(a)  t = Shape(y) }"""
    assert_matches_onnxruntime(parsed(text), {"a": normal(1, 3), "b": normal(4, 3)}, "cpu")


@pytest.mark.parametrize(
    ("target", "a", "b"),
    [
        ("s = Shape(b)", (2, 3), (0, 3)),
        ("r = Shape(b)  k = Constant<value_ints=[2, 0]>()  s = Sub(r, k)", (2, 3), (1, 3)),
    ],
)
def test_reshape_to_a_zero_or_minus_one_known_only_at_run_time(target, a, b):
    text = f"g(float[?,?] a, float[?,?] b) => (s, t) {{ {target}  y = Reshape(a, s)  t = Shape(y) }}"
    assert_matches_onnxruntime(parsed(text), {"a": normal(*a), "b": normal(*b)}, "cpu")


def test_a_batch_that_is_merged_and_split_again_is_the_same_symbol():
    text = """g(float[B,T,C] x, float[M,T,8] mask) => (y) {
              h = MatMul(x, w)  m = Add(h, mask)  again = Add(m, mask)  rows = Reshape(again, flat)
              q = com.microsoft.QuickGelu(rows)  s = Shape(m)  y = Reshape(q, s) }"""
    graph = graph_of(parsed(text, w=normal(8, 8), flat=[-1, 8]))
    assert graph.outputs[0].shape == graph.nodes[1].output.shape


@pytest.mark.download
@pytest.mark.parametrize("name", ["minilm_fused", "minilm_q4", "minilm_int8", "smollm2_q4_cache", "distilgpt2_ts"])
def test_every_value_of_a_real_model(name):
    path, feeds = zoo.build(name), zoo.feeds(name, 1)
    names = [value.name for node in graph_of(path).nodes for value in node.outputs if value.users and value.name]
    results = onnx_mps.load(path, outputs=names, optimize=False).run_numpy(feeds)
    graph = graph_of(path, names)
    assert not list(wrong_claims(graph, [feeds[value.name] for value in graph.inputs], results, lambda: False))
