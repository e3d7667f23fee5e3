"""Reading the names that exporters give to nodes and tensors."""

from __future__ import annotations

import re
from functools import lru_cache

FOLDED = "_folded"  # ends the name of a tensor that an exporter computed from the parameter of that name

# Steps that TensorFlow adds to the path of a layer or its variable.
_TENSORFLOW_NOISE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?|ReadVariableOp(_\d+)?|resource|read")
_GENERATED = re.compile(r"^onnx::|^_?v?(al)?_?\d+$|_output_\d+$|(?i:const)(ant)?(?![a-z])|\.tmp_\d|^input\.\d+$|^$")


def is_generated(name: str) -> bool:
    """Whether an exporter made the name up."""
    return bool(_GENERATED.search(name))


def is_folded_result(name: str) -> bool:
    """Whether a stored tensor has the name of an operator's result, which a simplifier has computed ahead."""
    return bool(re.search(r"/(?!Constant)[A-Z][A-Za-z]*(_\d+)?_output_\d+$", name))


@lru_cache(maxsize=1024)
def dotted_path(slashed: str) -> str:
    """The module path that a node's name stands for.

    `/layer1/layer1.0/conv1` is `layer1.0.conv1`: the TorchScript exporter repeats a container's name.
    """
    steps: list[str] = []
    for step in slashed.split("/"):
        if steps and step.startswith(steps[-1] + "."):
            steps.pop()
        if step and not _TENSORFLOW_NOISE.fullmatch(step):
            steps.append(step)
    return ".".join(steps)
