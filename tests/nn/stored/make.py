"""Writes the fixtures of the current pickle format: `python -m tests.nn.stored.make`.

Later releases must open what earlier ones stored, so add a folder for a new format and never rewrite an old one.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import onnx_mps
from onnx_mps.nn.storage.pickling import FORMAT
from tests.graphs import make_model

node = helper.make_node
rng = np.random.default_rng(0)


def values(*shape):
    return rng.standard_normal(shape, np.float32)


def branch(name, *nodes):
    return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(nodes[-1].output[0], 1, None)])


def model():
    """Named and nameless layers, a loose weight, shape arithmetic, a subgraph, and constants on both sides."""
    head = node("Constant", [], ["head.weight"], value=numpy_helper.from_array(values(4, 4)))
    nodes = [
        node("Conv", ["x", "stem.0.weight", "stem.0.bias"], ["a"], pads=[1] * 4),
        node("BatchNormalization", ["a", "stem.1.weight", "stem.1.bias", "stem.1.mean", "stem.1.var"], ["b"]),
        node("PRelu", ["b", "act.weight"], ["c"]),
        node("ConvTranspose", ["c", "17"], ["d"]),
        node("InstanceNormalization", ["d", "norm.weight", "norm.bias"], ["e"]),
        node("Shape", ["x"], ["batch"], end=1),
        node("Concat", ["batch", "tail"], ["shape"], axis=0),
        node("Reshape", ["e", "shape"], ["f"]),
        node("Gather", ["words.weight", "ids"], ["g"]),
        node("Sum", ["f", "g", "mask"], ["h"]),
        node("LayerNormalization", ["h", "final.weight", "final.bias"], ["i"]),
        node("Mul", ["i", "gamma"], ["j"]),
        node(
            "If",
            ["flag"],
            ["y"],
            then_branch=branch(
                "then",
                head,
                node("Einsum", ["j"], ["k"], equation="bij->bj"),
                node("Gemm", ["k", "head.weight"], ["l"]),
            ),
            else_branch=branch("else", node("Einsum", ["j"], ["m"], equation="bij->bi")),
        ),
        node("Cast", ["y"], ["wide"], to=onnx.TensorProto.DOUBLE),
        node("Pow", ["wide", "powers"], ["z"]),
    ]
    weights = {f"{layer}.{name}": values(4) for layer in ("stem.1", "norm", "final") for name in ("weight", "bias")}
    weights |= {
        "stem.0.weight": values(4, 3, 3, 3),
        "stem.0.bias": values(4),
        "stem.1.mean": values(4),
        "stem.1.var": values(4) ** 2,
        "act.weight": values(4, 1, 1),
        "17": values(4, 4, 2, 2),
        "words.weight": values(9, 4),
        "gamma": values(4),
        "tail": [-1, 4],
        "mask": np.float32([0, 0, 1, 1]),
        "powers": np.float64([[[1]], [[2]]]),
    }
    feeds = {"x": values(2, 3, 4, 4), "ids": np.array([[1], [2]]), "flag": np.array(True)}
    return make_model(nodes, feeds, ["y", "z"], weights)


if __name__ == "__main__":
    (folder := Path(__file__).parent / f"format-{FORMAT}").mkdir()
    onnx.save(model(), folder / "model.onnx")
    module = onnx_mps.load(folder / "model.onnx")
    torch.save(module, folder / "module.pt")
    shapes = {key: list(tensor.shape) for key, tensor in module.state_dict().items()}
    (folder / "state.json").write_text(json.dumps(shapes) + "\n")
