"""What onnxruntime's session and run options ask for.

Most of them tune onnxruntime's internals and mean nothing here. Those that matter are write-only in Python, and may
have been set before this package was imported, so they are found by trying them on a model of one node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper
from onnxruntime import OrtValue

from onnx_mps.errors import InputError, UnsupportedError
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.onnxruntime_internals import RealSession, SessionOptions, copy_of_options, quiet_options

_ONE = np.ones(1, np.float32)
_PROBE_INPUT = "onnx_mps.probe"
_NAMES_SHOWN = 3


def probe_model(inputs: Sequence[ValueInfoProto] = ()) -> bytes:
    """A model of one Identity node, to try options on. `inputs` are declared beside its own, and never read."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in (_PROBE_INPUT, "onnx_mps.result"))
    graph = helper.make_graph([helper.make_node("Identity", [x.name], [y.name])], "probe", [x, *inputs], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8).SerializeToString()


def read_session_options(options: Any, model: ModelProto) -> dict[str, list[Any]]:
    """The shapes of the inputs that the options fix, by name. Raises if the options change the model's weights."""
    if not isinstance(options, SessionOptions):
        return {}
    probe = probe_model(_open_inputs(model.graph))
    if problems := list(_replaced_weights(copy_of_options(options, probe), model)):
        raise UnsupportedError(problems)
    try:
        return RealSession(probe, copy_of_options(options, probe)).input_shapes
    except Exception as error:
        raise UnsupportedError([f"the session options cannot be honoured: {error}"]) from error


def files_asked_for(options: Any) -> list[str]:
    """The options that ask for a file which only onnxruntime can write."""
    return [name for name in ("enable_profiling", "optimized_model_filepath") if getattr(options, name, None)]


def _open_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs with a named size, which `add_free_dimension_override_by_name` and its kin can fix."""
    inputs = []
    for declared in graph.input:
        shape = declared.type.tensor_type.shape
        if any(size.dim_param or size.denotation for size in shape.dim):
            inputs.append(helper.make_tensor_value_info(declared.name, TensorProto.FLOAT, None))
            inputs[-1].type.tensor_type.shape.CopyFrom(shape)
    return inputs


def _replaced_weights(scratch: Any, model: ModelProto) -> Iterator[str]:
    """A message for each way in which the options replace the model's weights.

    Adding a name twice is an error, which shows that the user added it first. `scratch` is spoilt.
    """
    value, tensors = OrtValue.ortvalue_from_numpy(_ONE), stored_tensors(model)
    # onnxruntime stores a Constant node's tensor under the name of the node's output.
    constants = {node.output[0] for node in model.graph.node if node.op_type == "Constant"}
    names = {tensor.name for tensor in tensors if tensor.name} | constants
    files = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    attempts: dict[str, tuple[set[str], Callable[[str], object]]] = {
        "add_initializer": (names, lambda name: scratch.add_initializer(name, value)),
        "add_external_initializers": (names, lambda name: scratch.add_external_initializers([name], [value])),
        "add_external_initializers_from_files_in_memory": (
            files,
            lambda name: scratch.add_external_initializers_from_files_in_memory([name], [_ONE], [_ONE.nbytes]),
        ),
    }
    for method, (candidates, add) in attempts.items():
        if taken := [name for name in sorted(candidates) if _fails(partial(add, name))]:
            listed = ", ".join(map(repr, taken[:_NAMES_SHOWN])) + ", ..." * (len(taken) > _NAMES_SHOWN)
            yield f"the session options replace {listed} through {method}; save those weights into the model instead"


def _fails(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except Exception:
        return True
    return False


@cache
def _probe_session() -> RealSession:
    options = quiet_options()
    options.intra_op_num_threads = 1
    return RealSession(probe_model(), options)


def check_run_options(options: Any) -> None:
    """Raises if the options stop the run, or hold an adapter."""
    if not hasattr(options, "add_active_adapter"):
        return
    if options.terminate:
        raise InputError("The run options have `terminate` set.")
    try:
        _probe_session().run(None, {_PROBE_INPUT: _ONE}, options)
    except Exception as error:
        # An adapter's tensors are fed as further inputs, which the probe lacks.
        if "input name" in str(error).lower():
            raise UnsupportedError(
                ["the run options hold an adapter (add_active_adapter); feed its tensors by name instead"]
            ) from error
