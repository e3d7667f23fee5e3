import numpy as np
from onnx import helper

from tests.support.graphs import make_model

X = np.random.default_rng(0).standard_normal((4, 16), np.float32)


def stack(activation="Tanh", name=lambda text: text, gain=0.3):
    """Three linear layers with an activation after each, named as PyTorch's exporter does."""
    rng, nodes, weights = np.random.default_rng(1), [], {}
    for i in range(3):
        weights[f"fc{i}.weight"] = rng.standard_normal((16, 16), np.float32) * np.float32(gain)
        weights[f"fc{i}.bias"] = rng.standard_normal(16, np.float32)
        nodes += [
            helper.make_node("MatMul", [f"x{i}", f"fc{i}.weight"], [f"m{i}"], name=name(f"/fc{i}/MatMul")),
            helper.make_node("Add", [f"m{i}", f"fc{i}.bias"], [f"a{i}"], name=name(f"/fc{i}/Add")),
            helper.make_node(activation if i == 1 else "Relu", [f"a{i}"], [f"x{i + 1}"], name=name(f"/act{i}")),
        ]
    model = make_model(nodes, {}, [], weights)
    model.graph.input.append(helper.make_tensor_value_info("x0", 1, ["batch", 16]))
    model.graph.output.append(helper.make_tensor_value_info("x3", 1, ["batch", 16]))
    return model
