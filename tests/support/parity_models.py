import numpy as np
from onnx import numpy_helper, parser


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def graph(text, opset=18, **weights):
    """A model from ONNX's text format. In a weight's name, two underscores stand for a dot."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name.replace("__", ".")))
    return model


def scaled(factor):
    text = f"g(float[N,16] x) => (y) {{ h = MatMul(x, w)  k = Constant<value_float={factor}>()  y = Mul(h, k) }}"
    return graph(text, w=np.eye(16, 4, dtype="f"))
