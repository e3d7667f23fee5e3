from contextlib import contextmanager

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

W = np.full(16, 2, np.float32)


def doubler():
    """y = x * w, where w is an input whose default is 2."""
    text = "g(float[N,16] x, float[16] w) => (float[N,16] y) { y = Mul(x, w) }"
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model.SerializeToString()


@contextmanager
def with_adapter(folder):
    """Run options under which w is -2."""
    weights, adapter, options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    negated = onnxruntime.OrtValue.ortvalue_from_numpy(-W)
    weights.set_parameters({"w": negated})
    weights.export_adapter(path := str(folder / "negate.onnx_adapter"))
    adapter.Load(path)
    options.add_active_adapter(adapter)
    yield options
