import io
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import onnx_mps
from tests.support.graphs import make_model, node_model

X = np.ones((2, 3), np.float32)
WEIGHT = np.arange(6000, dtype=np.float32).reshape(3, 2000)
GOOD = node_model("MatMul", [X, WEIGHT], stored=[1])[0].SerializeToString()


def checkpoint():
    torch.save({"w": torch.ones(2)}, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (GOOD[:5000], "truncated"),
        (GOOD[:-3], "truncated"),
        (GOOD[:2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"\x14\0\0\0ORTM" + bytes(50), r"\.ort format"),
        (checkpoint(), "PyTorch checkpoint"),
        (b'\x02\0\0\0\0\0\0\0{"a', "safetensors"),
        (b"just some words", "not an ONNX model"),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_model_says_what_it_is(contents, cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(contents)
    for source in (tmp_path / "m.onnx", contents):
        with pytest.raises(onnx_mps.ModelFileError, match=cause):
            onnx_mps.load(source)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(onnx_mps.ModelFileError, match="does not exist"):
        onnx_mps.load(tmp_path / "absent.onnx")
    with pytest.raises(onnx_mps.ModelFileError, match="directory"):
        onnx_mps.load(tmp_path)


def test_a_file_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~model.onnx").write_bytes(GOOD)
    assert onnx_mps.load("~model.onnx").input_names == ["x0"]


def with_external_data(folder, location="m.data"):
    model = onnx.load_from_string(GOOD)
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location, offset=8, length=WEIGHT.nbytes)
    tensor.ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx", bytes(8) + WEIGHT.tobytes()


def test_missing_and_short_external_data(tmp_path):
    path, data = with_external_data(tmp_path)
    with pytest.raises(onnx_mps.ModelFileError, match=r"'m\.data'.*missing"):
        onnx_mps.load(path)
    (tmp_path / "m.data").write_bytes(data[:-1])
    with pytest.raises(onnx_mps.ModelFileError, match=r"'m\.data' is too short"):
        onnx_mps.load(path)
    (tmp_path / "m.data").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(onnx_mps.ModelFileError, match=r"'m\.data' is a Git LFS pointer"):
        onnx_mps.load(path)
    with pytest.raises(onnx_mps.ModelFileError, match="Pass the model's path"):
        onnx_mps.load(path.read_bytes())


def test_a_hugging_face_cache_simply_loads(tmp_path):
    blob, data = with_external_data(tmp_path / "blobs")
    (tmp_path / "blobs" / "9f3a").write_bytes(data)
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(os.path.relpath(blob, snapshot))
    (snapshot / "m.data").symlink_to("../../blobs/9f3a")
    assert onnx_mps.load(snapshot / "model.onnx")(X).tolist() == (X @ WEIGHT).tolist()


@pytest.mark.parametrize("location", ["../other.data", "{outside}", "link.data"])
def test_a_data_path_out_of_the_folder_is_refused(location, tmp_path):
    outside = tmp_path / "other.data"
    path, data = with_external_data(tmp_path / "model", location.format(outside=outside))
    outside.write_bytes(data)
    (path.parent / "link.data").symlink_to(outside)
    with pytest.raises(onnx_mps.ModelFileError, match="outside the model's folder"):
        onnx_mps.load(path)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([("Add", ["x", "b"], ["y"]), ("Relu", ["y"], ["b"])], "cycle"),
        ([("Add", ["x", "y"], ["y"])], "cycle"),
        ([("Add", ["x", "ghost"], ["y"])], "'ghost', which is undefined"),
        ([("Relu", ["x"], ["z"])], "'y', which is undefined"),
        ([("Relu", ["x"], ["y"]), ("Neg", ["x"], ["y"])], "defined twice"),
    ],
)
def test_a_malformed_graph(nodes, cause):
    with pytest.raises(onnx_mps.ModelFileError, match=cause):
        onnx_mps.load(make_model([helper.make_node(*node) for node in nodes], {"x": X}, ["y"]))


def test_everything_unsupported_is_in_one_error():
    nodes = [
        helper.make_node("Relu", ["x"], ["a"], name="first", domain="acme"),
        helper.make_node("Frobnicate", ["a"], ["b"], name="second"),
        helper.make_node("Relu", ["b"], ["c"], name="third", colour=3),
        helper.make_node("Pad", ["c", "pads"], ["y"], name="fourth", mode="fancy"),
    ]
    with pytest.raises(onnx_mps.UnsupportedError) as failure:
        onnx_mps.load(make_model(nodes, {"x": X}, ["y"], {"pads": [0, 0, 0, 0]}))
    expected = [("acme.Relu", "first"), ("Frobnicate", "second"), ("colour", "third"), ("fancy", "fourth")]
    assert len(failure.value.problems) == len(expected)
    for problem, words in zip(failure.value.problems, expected):
        assert all(word in problem for word in words)


@pytest.mark.parametrize(("opset", "cause"), [(999, "opset 999 is newer"), (6, "opset 6 is older")])
def test_an_opset_out_of_range(opset, cause):
    with pytest.raises(onnx_mps.UnsupportedError, match=cause):
        onnx_mps.load(node_model("Add", [X, X], opset=opset)[0])


def chain_of_functions(depth, calls, recursive=False):
    opsets, functions = [helper.make_opsetid("", 21), helper.make_opsetid("f", 1)], []
    for level in range(depth):
        op, domain = (f"F{(level + 1) % depth}", "f") if recursive or level + 1 < depth else ("Neg", "")
        body = [helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)]
        functions.append(helper.make_function("f", f"F{level}", ["v0"], [f"v{calls}"], body, opsets))
    model = make_model([helper.make_node("F0", ["x"], ["y"], domain="f")], {"x": X}, ["y"])
    model.functions.extend(functions)
    return model


def nested_ifs(depth):
    """Serialised by hand, since protobuf refuses to build so deep a message."""

    def field(number, body):
        return onnx.TensorProto(raw_data=body).SerializeToString().replace(b"J", bytes([number << 3 | 2]), 1)

    result = onnx.GraphProto(output=[onnx.ValueInfoProto(name="y")]).SerializeToString()
    graph = leaf = result + field(1, helper.make_node("Neg", ["x"], ["y"]).SerializeToString())
    for _ in range(depth):
        node = helper.make_node("If", ["c"], ["y"]).SerializeToString()
        for name, branch in (("then_branch", graph), ("else_branch", leaf)):
            node += field(5, onnx.AttributeProto(name=name, type="GRAPH").SerializeToString() + field(6, branch))
        graph = result + field(1, node)
    return make_model([], {"x": X, "c": np.array(True)}, []).SerializeToString() + field(7, graph)


def test_nesting_that_real_files_need_loads():
    assert onnx_mps.load(chain_of_functions(40, 1))(X).tolist() == (-X).tolist()
    assert onnx_mps.load(nested_ifs(25))(X, True).tolist() == (-X).tolist()


def greedy_models():
    huge = np.array([100_000, 100_000])
    fill = helper.make_node("ConstantOfShape", ["huge"], ["big"])
    use = helper.make_node("Add", ["x", "big"], ["y"])
    yield "loads", make_model([fill, use], {"x": X}, ["y"], {"huge": huge})
    for op in ("Expand", "Tile"):
        yield (
            "loads",
            make_model(
                [helper.make_node(op, ["one", "huge"], ["big"]), use], {"x": X}, ["y"], {"huge": huge, "one": X[:1, :1]}
            ),
        )
    bounds = {name: np.float32(value) for name, value in zip("abc", (0, 1e10, 1))}
    yield "loads", make_model([helper.make_node("Range", list("abc"), ["big"]), use], {"x": X}, ["y"], bounds)
    doubling = [helper.make_node("Concat", [f"c{i}"] * 2, [f"c{i + 1}"], axis=0) for i in range(40)]
    yield "loads", make_model(doubling, {}, ["c40"], {"c0": [1]})
    many = [helper.make_node("Expand", [f"n{i}", "size"], [f"e{i}"]) for i in range(2000)]
    numbers = {f"n{i}": np.float32(i) for i in range(2000)}
    yield "loads", make_model(many, {}, [f"e{i}" for i in range(2000)], numbers | {"size": [4_000_000]})
    model = make_model([use], {"x": X}, ["y"])
    model.graph.initializer.append(TensorProto(name="big", data_type=TensorProto.FLOAT, dims=huge, raw_data=bytes(4)))
    yield "does not have the size", model
    model = make_model([use], {"x": X}, ["y"])
    parts = numpy_helper.from_array(X[0, :1], "big"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, huge.tolist()))
    yield "too large", model
    yield "limit", chain_of_functions(40, 2)
    yield "limit", chain_of_functions(3000, 1)
    yield "recursive", chain_of_functions(3, 1, recursive=True)
    yield "nested too deeply", nested_ifs(40)
    yield "nested too deeply", nested_ifs(2000)


CAPPED_LOADS = """
import resource, sys, onnx_mps
load = onnx_mps.load
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        print("loads" if load(path) else "")
    except onnx_mps.OnnxMpsError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
@pytest.mark.long
def test_a_tiny_file_cannot_ask_for_much_memory_or_time(tmp_path):
    outcomes, models = zip(*greedy_models())
    paths = [tmp_path / f"{index}.onnx" for index in range(len(models))]
    for path, model in zip(paths, models):
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run([sys.executable, "-c", CAPPED_LOADS, *paths], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    for expected, line in zip(outcomes, run.stdout.splitlines(), strict=True):
        assert expected in line
