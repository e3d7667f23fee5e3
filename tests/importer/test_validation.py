"""A damaged file loads, if the damage left a valid model, or raises an error of ours."""

import random

import numpy as np
import onnx
import pytest
from onnx import parser

import onnx_mps
from onnx_mps.tools.selftest.sweep import SWEEP
from tests.support import damage

BLOCKS = """g(float[1,2,4] x, bool c) => (y) <
    float[2,2,3] w = {1,2,3,4,5,6,7,8,9,1,2,3}, float[2] b = {1,2}, int64[2] s = {-1,2}, float[2,2] m = {1,2,3,4},
    int64 n = {2}> {
    a = Conv<pads = [1,1], strides = [1]>(x, w, b)
    d = BatchNormalization(a, b, b, b, b)
    r = Reshape(d, s)
    e = Gemm<transB = 1>(r, m, b)
    t = Transpose<perm = [1,0]>(e)
    q = MatMul(e, t)
    p = Softmax<axis = -1>(q)
    v = MatMul(p, e)
    l = Loop(n, c, v) <body = body(int64 i, bool go, float[] u) => (go, z) { z = Relu(u) }>
    y = If(c) <then_branch = a() => (h) { h = Cast<to = 1>(l) }, else_branch = b() => (k) { k = Neg(l) }>
}"""


def model_of(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> {text}')


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.long
def test_damage_never_raises_a_foreign_error(seed):
    rng, refused = random.Random(seed), 0
    single_nodes = [case.build()[0] for case in SWEEP[seed::4]]
    small = [model.SerializeToString() for model in single_nodes if model.ByteSize() < 20_000]
    for _ in range(150):
        contents = rng.choice([model_of(BLOCKS).SerializeToString(), rng.choice(small)])
        try:
            onnx_mps.load(rng.choice(damage.KINDS)(contents, rng), trainable=rng.random() < 0.5)
        except (onnx_mps.ModelFileError, onnx_mps.UnsupportedError):
            refused += 1
    assert 30 < refused < 150


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("Softmax<axis = [1]>(x)", "'axis' is of type INTS, not INT"),
        ('com.microsoft.QuickGelu<alpha = "big">(x)', "'alpha' is of type STRING, not FLOAT"),
        ("Cast(x)", "lacks the attribute 'to'"),
        ("Cast<to = 99>(x)", "no element type"),
        ("Add(x)", "lacks its input 'B'"),
        ("Div(x, x, x)", "at most 2"),
        ("Transpose<perm = [0,0,1]>(x)", "no permutation"),
        ("MaxPool<kernel_shape = [2], strides = [0]>(x)", "strides is"),
        ("MaxPool<kernel_shape = [2], pads = [0,0,0,0]>(x)", "different numbers of axes"),
        ("Conv<strides = [1,1]>(x, w)", "do not fit a kernel"),
        ("Reshape(x, w)", "'w' holds float32"),
        ("Loop(n) <body = b(int64 i) => (i) {}>", "does not fit the node"),
    ],
)
def test_a_malformed_node_is_named(node, complaint):
    model = model_of(f"g(float[1,1,2] x) => (y) <float[1,1,1] w = {{1}}, int64 n = {{1}}> {{ y = {node} }}")
    with pytest.raises(onnx_mps.ModelFileError, match=f"gives 'y' is malformed: .*{complaint}"):
        onnx_mps.load(model)


def test_an_attribute_must_hold_a_value_of_its_type():
    model = model_of("g(float[2,2] x) => (y) { y = Softmax<axis = 1>(x) }")
    model.graph.node[0].attribute[0].type = onnx.AttributeProto.INTS
    with pytest.raises(onnx_mps.ModelFileError, match="does not hold a value of its type"):
        onnx_mps.load(model)


def test_names_that_are_not_utf8_load():
    contents = model_of("g(float[1] x) => (y) { [cafe] cafe = Neg(x)  y = Neg(cafe) }").SerializeToString()
    assert onnx_mps.load(contents.replace(b"cafe", b"caf\xe9"))(np.float32([2])).item() == 2
