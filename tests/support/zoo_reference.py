"""onnxruntime's results on the zoo, and how far ours may be from them."""

from functools import lru_cache

from tests.support import zoo
from tests.support.graphs import run_onnxruntime


def limit(name):
    """Quantised activations round, so one step can flip and spread."""
    return 5e-2 if name.endswith(("_int8", "_qdq")) else 1e-2 if name.endswith("_fp16") else 1e-3


@lru_cache(maxsize=2)
def expected(name, variant):
    return run_onnxruntime(zoo.build(name), zoo.feeds(name, variant))
