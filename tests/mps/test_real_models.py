"""Real models run through the shaders, and not through their twins."""

import numpy as np
import pytest

import onnx_mps
from tests.support import zoo
from tests.support.graphs import run_onnxruntime

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("error::onnx_mps.ShaderFallbackWarning")]

# The relative error allowed, and the least launches for the second feeds. Generated shaders compute MiniLM's 13 norms,
# and unpack its weights on the way. A decoder's layer has four products, since those that read one input are joined.
MODELS = {
    "minilm_q4": (1e-3, {"strided_rows": 13}),
    "smollm2_q4_cache": (1e-3, {"matmul_nbits": 30 * 4 + 1, "decode_attention": 30, "dequantize_rows": 1}),
    "resnet18_qdq": (5e-2, {"dequantize_layer": 21}),
    "fasterrcnn_ts": (1e-3, {"nms": 2, "roi_align": 1}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_model_agrees_with_onnxruntime_through_the_shaders(name, counts):
    limit, shaders = MODELS[name]
    path = zoo.build(name)
    module = onnx_mps.load(path).to("mps")
    for variant in 0, 1:
        feeds = zoo.feeds(name, variant)
        counts.clear()
        for ours, theirs in zip(module.run_numpy(feeds), run_onnxruntime(path, feeds), strict=True):
            assert ours.shape == theirs.shape
            assert np.linalg.norm(ours - theirs) <= limit * np.linalg.norm(theirs)
    assert all(counts.launches[shader] >= launches for shader, launches in shaders.items()), counts.launches
