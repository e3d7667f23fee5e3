"""External data in huggingface_hub's cache, where a model's files are links to blobs."""

import hashlib

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import onnx_mps
from tests.support.graphs import make_model

X, WEIGHT = np.ones((1, 4), np.float32), np.arange(16, dtype=np.float32).reshape(4, 4)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def model_bytes(location):
    """`x @ w + b`, with `w` in the file at `location`, and an input `b` that has a default."""
    nodes = [helper.make_node("MatMul", ["x", "w"], ["product"]), helper.make_node("Add", ["product", "b"], ["y"])]
    model = make_model(nodes, {"x": X, "b": X}, ["y"], {"w": WEIGHT, "b": 0 * X})
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def cached(cache, name, content, is_shared, repository="models--someone--tiny"):
    """Store a file as huggingface_hub does, and give its path in the snapshot."""
    digest = hashlib.sha256(content).hexdigest()
    blob = cache / repository / "blobs" / digest
    if is_shared:
        write(cache / "blobs/.huggingface-shared-blobs", b"1\n")
        link(blob, write(cache / "blobs" / digest[:2] / digest, content))
    else:
        write(blob, content)
    return link(cache / repository / "snapshots/main/onnx" / name, blob)


@pytest.mark.parametrize("data_is_shared", [False, True])
@pytest.mark.parametrize("graph_is_shared", [False, True])
def test_data_opens_wherever_the_cache_keeps_it(tmp_path, graph_is_shared, data_is_shared):
    path = cached(tmp_path, "model.onnx", model_bytes("model.onnx_data"), graph_is_shared)
    cached(tmp_path, "model.onnx_data", WEIGHT.tobytes(), data_is_shared)
    assert onnx_mps.load(path)(torch.from_numpy(X)).tolist() == (X @ WEIGHT).tolist()
    assert onnx_mps.InferenceSession(path).run(None, {"x": X, "b": X})[0].tolist() == (X @ WEIGHT + 1).tolist()


@pytest.mark.parametrize(
    "location", ["{blob}", "../../../../models--other--private/snapshots/main/onnx/data", "to_blob", "to_outside"]
)
def test_a_path_that_leaves_the_model_is_refused(tmp_path, location):
    cache = tmp_path / "hub"
    blob = cached(cache, "data", WEIGHT.tobytes(), True, "models--other--private").resolve()
    path = cached(cache, "model.onnx", model_bytes(location.format(blob=blob)), True)
    link(path.with_name("to_outside"), write(tmp_path / "blobs/secret", WEIGHT.tobytes()))
    link(path.with_name("to_blob"), cached(tmp_path / "another hub", "data", WEIGHT.tobytes(), True).resolve())
    with pytest.raises(onnx_mps.ModelFileError, match="outside the model's folder"):
        onnx_mps.load(path)
