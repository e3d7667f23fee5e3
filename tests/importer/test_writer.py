"""A graph is written back as it was read, and edits come out as a valid file."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnx_mps.analysis.builder import rewrite
from onnx_mps.importer.files import open_model
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.tensors import tensor_data
from onnx_mps.importer.writer import raw_bytes, rewrite_file, write
from onnx_mps.ir import Data
from tests.support.graphs import assert_same, run_onnxruntime

MODEL = """
<ir_version: 10, opset_import: ["" : 14, "local" : 1], producer_name: "someone", doc_string: "about the model">
main (float[batch, 4] x, bool flag, float[4] bias) => (float[batch, 4] y, float[batch, 4] x)
    <float[4] bias = {1, 2, 3, 4}, float[1] unread = {7}, float[batch, 4] h> {
    [first] h = local.Scaled <by = 2.0> (x)
    [limit] top = Constant <value_float = 1.5> ()
    [clip] c = Clip (h, , top)
    [dead] unused = Neg (c)
    [drop] d, "" = Dropout (c)
    [choice] y = If (flag) <
        then_branch = left () => (float[batch, 4] r) <float[1] w = {3}> { r = Mul (d, w) },
        else_branch = right () => (float[batch, 4] r) { r = Add (d, bias) }
    >
}
<domain: "local", opset_import: ["" : 14]>
Scaled <by> (a) => (b) {
    k = Constant <value_float: float = @by> ()
    gain = Constant <value = float[4] {1, -1, 2, -2}> ()
    s = Mul (a, k)
    b = Mul (s, gain)
}
"""
FEEDS = {"x": np.random.default_rng(0).standard_normal((3, 4), np.float32), "flag": np.array(True)}


@pytest.fixture
def original():
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[2].doc_string = "about the node"
    for holder in (model, model.graph, model.graph.node[2], model.graph.initializer[0], model.graph.value_info[0]):
        holder.metadata_props.add(key="note", value="kept")
    return model


def written(model):
    proto, pending = write(model)
    for tensor, leaf in pending:
        tensor.raw_data = raw_bytes(leaf.data).tobytes()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def test_an_unedited_model_is_written_as_it_was(original):
    assert written(import_model(open_model(original))) == original


def test_inlined_functions_are_written_as_their_nodes(original):
    proto = written(import_model(open_model(original), inline=True))
    assert not proto.functions
    assert_same(run_onnxruntime(proto, FEEDS), run_onnxruntime(original, FEEDS))


def test_new_contents_reach_subgraphs_and_functions(original):
    model = import_model(open_model(original))
    for leaf in model.stored:
        leaf.data = Data.of(np.ones(leaf.shape, np.float32))
    assert_same(run_onnxruntime(written(model), FEEDS)[:1], [np.minimum(2 * FEEDS["x"], np.float32(1.5))])


def test_outputs_keep_their_names_when_other_values_give_them(original):
    def visit(node, editor):
        if node.op == "If":
            editor.forward(model.graph.inputs[0])

    rewrite((model := import_model(open_model(original))).graph, visit)
    proto = written(model)
    assert proto.graph.output == original.graph.output
    assert [tensor.name for tensor in proto.graph.initializer] == ["unread"]
    assert_same(run_onnxruntime(proto, FEEDS), [FEEDS["x"]] * 2)


def test_an_added_node_takes_the_metadata_of_its_origin(original):
    def visit(node, editor):
        if node.op == "Clip":
            editor.become("Abs", editor.add("Relu", node.inputs[0]))

    rewrite((model := import_model(open_model(original))).graph, visit)
    added = [node for node in written(model).graph.node if node.op_type in ("Relu", "Abs")]
    assert [(node.name, node.metadata_props[0].value) for node in added] == [("clip", "kept"), ("clip_1", "kept")]


def test_rewriting_a_file_reads_big_tensors_only_when_they_are_needed():
    big, reads = np.arange(4096, dtype=np.float32), []
    port = helper.make_tensor_value_info("y", 1, [4096])
    weights = [numpy_helper.from_array(big, name) for name in "ab"]
    file = open_model(
        helper.make_model(helper.make_graph([helper.make_node("Add", "ab", "y")], "g", [], [port], weights))
    )
    model = import_model(file)
    old = model.stored[1].data
    model.stored[1].data = Data(old.onnx_type, old.shape, lambda: reads.append(1) or -old.read())
    rewrite_file(file, model)
    assert not reads
    assert file.proto.ByteSize() < 1000
    assert_same([tensor_data(tensor, file).array for tensor in file.proto.graph.initializer], [big, -big])
