import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnx_mps
from onnx_mps.errors import ExecutionError, UnsupportedError
from tests.support.graphs import node_model

reference = pytest.importorskip("onnx.reference.ops.op_dequantize_packed", reason="the operator came with onnx 1.24")


def packed_model(name, blocks=6, **attributes):
    elements, size = reference.GGUF_BLOCK_SIZES[reference.GGUF_FORMATS[name]]
    payload = np.random.default_rng(size).integers(256, size=blocks * size, dtype=np.uint8)
    attributes = {"format": name, "shape": [2, blocks // 2 * elements]} | attributes
    return node_model("DequantizePacked", [payload], opset=29, **attributes)


def assert_matches_reference(model, feeds, device):
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    (ours,) = onnx_mps.load(model).to(device).run_numpy(feeds)
    np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize("name", reference.GGUF_FORMATS)
def test_every_format_decodes_exactly(name, device):
    assert_matches_reference(*packed_model(name, blocks=64 if "fp4" in name else 6), device)


@pytest.mark.parametrize("output_dtype", [TensorProto.FLOAT16, TensorProto.DOUBLE])
def test_output_dtype(output_dtype, device):
    assert_matches_reference(*packed_model("gguf:q4_k", output_dtype=output_dtype), device)


def test_a_payload_of_the_wrong_length_is_named():
    model, feeds = packed_model("gguf:q4_0", shape=[64])
    with pytest.raises(ExecutionError, match="takes 36 bytes"):
        onnx_mps.load(model).run_numpy(feeds)


@pytest.mark.parametrize(("attributes", "cause"), [({"format": "gguf:q9"}, "unknown"), ({"shape": [3, 5]}, "whole")])
def test_what_cannot_be_decoded_is_refused(attributes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        onnx_mps.load(packed_model("gguf:q4_0", **attributes)[0])
