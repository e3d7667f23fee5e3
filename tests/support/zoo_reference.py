"""onnxruntime's results on the zoo, and how far ours may be from them."""

from functools import lru_cache

import onnx

from tests.support import zoo
from tests.support.graphs import run_onnxruntime


def limit(name):
    """Quantised activations round, so one step can flip and spread."""
    return 5e-2 if name.endswith(("_int8", "_qdq")) else 1e-2 if name.endswith("_fp16") else 1e-3


@lru_cache(maxsize=2)
def expected(name, variant):
    model = zoo.build(name)
    if name == "smollm2_q4_cache":
        # At accuracy level 4 onnxruntime rounds activations to int8.
        model = onnx.load(model)
        for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return run_onnxruntime(model, zoo.feeds(name, variant))
