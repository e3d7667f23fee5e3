"""Tries an edited file in onnxruntime against its module, before the file takes its place.

A graph in which only the values of weights changed is the one that was loaded, and needs no trial.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, ValueInfoProto
from torch import Tensor, nn

from onnx_mps.analysis.kinds import HALVES
from onnx_mps.errors import InputError
from onnx_mps.export.calls import CallArguments, evaluating, tensors_in
from onnx_mps.export.pieces import Request
from onnx_mps.export.ports import part_arguments
from onnx_mps.export.refusal import brief, refusal
from onnx_mps.export.shapes import dimensions, infer_as_declared, needed_sizes, size_at
from onnx_mps.export.tracing.probes import Session, agree, open_session
from onnx_mps.export.tracing.stand_ins import HostCopy
from onnx_mps.export.unwrapping import loaded_from, unwrapped
from onnx_mps.importer.protos import all_nodes, stored_tensors
from onnx_mps.ir import Graph
from onnx_mps.ir.operators import find
from onnx_mps.nn.calling import Port
from onnx_mps.nn.made_up.inputs import InputMaker, Style
from onnx_mps.torch_internals import pytree

# Of an output's norm. A whole model on a GPU, with its shorter products, stays well below it.
_TOLERANCE = 1e-2
# The last bit of a score decides the order of what these return.
_RANKING = ("TopK", "NonMaxSuppression")
_MOST_ROWS = 100  # of a ranked result that are looked for
_NEWEST = 1 << 30

Feeds = dict[str, Any]


def input_ports(graph: Graph) -> list[Port]:
    """The graph's inputs, with a number for each open axis that a layer's weights fix."""
    infer_as_declared(graph)
    needed = {size_at(x.shape, axis): size for node in graph.walk() for x, axis, size in needed_sizes(node)}
    ports = []
    for value in graph.inputs:
        port = Port.read(value.declared or ValueInfoProto(), value.facts)._replace(name=value.name)
        if port.shape and value.shape:
            sizes = zip(port.shape, value.shape)
            port = port._replace(shape=tuple(n if isinstance(n, int) else needed.get(size, n) for n, size in sizes))
        ports.append(port)
    return ports


def try_file(request: Request, ports: Sequence[Port], skeleton: ModelProto, path: Path) -> None:
    """Refuse the file at `path` unless it runs, and gives what the module does. `skeleton` is its graph."""
    try:
        session = open_session(path)
    except Exception as error:  # onnxruntime's errors share no base class
        raise refusal(f"onnxruntime rejects the edited graph: {brief(error)}") from error
    if session is None:
        return
    module = unwrapped(request.module, "")
    if request.example:
        attempts = [iter([_given_case(module, request.example, ports, skeleton)])]
    else:
        attempts = _made_up_cases(ports, skeleton)
    with evaluating(module):
        for cases in attempts:
            feeds, expected, found = _first_that_runs(module, session, cases, is_made_up=not request.example)
            if len(found) != len(expected):  # maps and strings have no counterpart among tensors
                continue
            if _is_reproducible(module, skeleton):
                _compare_values(skeleton, path, feeds, expected, found)
            else:
                _compare_fixed_sizes(skeleton, expected, found)


def _given_case(
    module: nn.Module, example: CallArguments, ports: Sequence[Port], skeleton: ModelProto
) -> tuple[CallArguments, Feeds]:
    """The example for the module and for the file. A loaded model also takes sizes that its file does not."""
    if not loaded_from(module):
        arguments: Sequence[Any] = example.tensors
    else:
        example = CallArguments(tuple(map(_at_declared_sizes, part_arguments(module, example, ""), ports)), {})
        arguments = example.args
    maker = InputMaker(ports, skeleton.graph, arguments, {}, 0)
    return example, next(maker.candidates(Style()))


def _at_declared_sizes(argument: Any, port: Port) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    call = CallArguments.of(argument)
    for axis, (size, declared) in enumerate(zip(argument.shape, port.shape or ())):
        if isinstance(declared, int) and 0 < size != declared:
            call = call.resized([(0, axis)], declared)
    return call.args[0]


def _made_up_cases(ports: Sequence[Port], skeleton: ModelProto) -> list[Iterator[tuple[CallArguments, Feeds]]]:
    """For each way through the graph, inputs to try in turn. A batch of two comes first, since one hides mistakes."""
    first_axes = {port.shape[0] for port in ports if port.shape}
    pairs = {name: 2 for name in first_axes if isinstance(name, str) and name != "?"}
    try:
        makers = [InputMaker(ports, skeleton.graph, None, dims, 0) for dims in (pairs, {})]
    except InputError as error:
        raise _ask_for_inputs(brief(error)) from error

    def cases(style: Style) -> Iterator[tuple[CallArguments, Feeds]]:
        return (
            (CallArguments.of(list(feeds.values())), feeds) for maker in makers for feeds in maker.candidates(style)
        )

    return [cases(style) for style in makers[0].styles()]


def _first_that_runs(
    module: nn.Module, session: Session, cases: Iterator[tuple[CallArguments, Feeds]], is_made_up: bool
) -> tuple[Feeds, list[Tensor], list[np.ndarray]]:
    """The first inputs that both the module and the file take, with the results of each."""
    module_failures, file_failures = [], []
    for call, feeds in cases:
        try:
            expected = _run_module(module, call)
        except Exception as error:  # a user's layer may raise anything
            module_failures.append(f"the module fails: {brief(error)}")
            continue
        try:
            return feeds, expected, _numbers_in(session(feeds))
        except Exception as error:
            file_failures.append(f"the edited graph fails: {brief(error)}")
    failure = (file_failures or module_failures)[0]
    raise _ask_for_inputs(failure) if is_made_up else refusal(f"on the example inputs, {failure}")


def _ask_for_inputs(cause: str) -> Exception:
    advice = "If the module does work on real inputs, pass those as example_inputs=..."
    return refusal(f"its graph was edited, and on made-up inputs {cause}. {advice}")


def _run_module(module: nn.Module, call: CallArguments) -> list[Tensor]:
    result = call.moved_to(module).run(module) if loaded_from(module) else HostCopy(module, ()).run(call).result
    return [tensor.cpu() for tensor in tensors_in(result)]


def _numbers_in(results: list[Any]) -> list[np.ndarray]:
    return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, np.ndarray) and leaf.dtype != object]


def _is_reproducible(module: nn.Module, skeleton: ModelProto) -> bool:
    """Whether two correct runtimes give the same numbers: nothing is drawn, rounded or in half precision."""
    if any(weight.is_floating_point() and weight.element_size() < 4 for weight in module.parameters()):
        return False
    if any(tensor.data_type in HALVES for tensor in stored_tensors(skeleton)):
        return False
    for node in all_nodes(skeleton):
        operator, numbers = find(node.domain, node.op_type, _NEWEST), {each.name: each.i for each in node.attribute}
        is_training = numbers.get("training_mode") or (node.op_type == "Dropout" and len(node.input) > 2)
        is_narrow = numbers.get("accuracy_level", 0) > 1 or numbers.get("to") in HALVES
        if is_training or is_narrow or (operator and (operator.random or operator.rounds)):
            return False
    return True


def _compare_fixed_sizes(skeleton: ModelProto, expected: list[Tensor], found: list[np.ndarray]) -> None:
    """Refuse a result whose fixed axes differ from the module's. Open ones may follow from values."""
    for info, ours, theirs in zip(skeleton.graph.output, expected, found):
        sizes = zip(dimensions(info), ours.shape, theirs.shape)
        if any(declared.dim_value > 0 and first != second for declared, first, second in sizes):
            raise refusal(f"the edited graph gives {info.name!r} shape {list(theirs.shape)}, not {list(ours.shape)}")


def _compare_values(
    skeleton: ModelProto, path: Path, feeds: Feeds, expected: list[Tensor], found: list[np.ndarray]
) -> None:
    """Refuse a result that differs from the module's, unless onnxruntime is not sure of it either."""
    is_ranked = any(node.op_type in _RANKING for node in all_nodes(skeleton))

    def is_close(got: np.ndarray, wanted: Tensor, tolerance: float, least_shared: float) -> bool:
        return _shared_rows(got, wanted) >= least_shared if is_ranked else agree(got, wanted, tolerance=tolerance)

    differing = [index for index, pair in enumerate(zip(found, expected)) if not is_close(*pair, _TOLERANCE, 0.5)]
    if not differing or (session := open_session(path, optimized=True)) is None:
        return
    # An output that magnifies rounding errors, as a waveform does, also differs between two runs of onnxruntime.
    again = _numbers_in(session(feeds))
    for index in differing:
        if is_close(again[index], torch.from_numpy(found[index]), _TOLERANCE / 10, 0.95):
            raise refusal(f"the edited graph gives other values than the module for output {index}")


def _shared_rows(got: np.ndarray, expected: Tensor) -> float:
    """The share of the expected rows, such as a detector's boxes, that the result has in any order."""
    if not got.size or not expected.numel():
        return float(got.size == expected.numel())
    # A matrix may be a batch of lists of scores, so its elements count one by one.
    width = expected.shape[-1] if expected.dim() > 2 and got.shape[-1:] == expected.shape[-1:] else 1
    rows, wanted = got.reshape(-1, width).astype(float), expected.reshape(-1, width).double().numpy()
    sample = wanted[:: len(wanted) // _MOST_ROWS + 1]
    return float(np.mean([np.isclose(rows, row, _TOLERANCE, 1e-3, equal_nan=True).all(1).any() for row in sample]))
