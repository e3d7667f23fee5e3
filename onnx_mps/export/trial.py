"""Tries an edited file against its module, before the file takes its place.

A graph in which only the values of weights changed is the one that was loaded, and needs no trial.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import ModelProto, ValueInfoProto
from torch import Tensor, nn

from onnx_mps.analysis.kinds import HALVES
from onnx_mps.api import load
from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.export.calls import CallArguments, evaluating, tensors_in
from onnx_mps.export.pieces import Request
from onnx_mps.export.ports import part_arguments
from onnx_mps.export.refusal import brief, refusal
from onnx_mps.export.shapes import dimensions, infer_as_declared, needed_sizes, size_at
from onnx_mps.export.tracing.probes import Session, agree, as_array, open_session
from onnx_mps.export.tracing.stand_ins import HostCopy
from onnx_mps.export.unwrapping import loaded_from, unwrapped
from onnx_mps.importer.protos import all_nodes, stored_tensors
from onnx_mps.ir import Graph
from onnx_mps.ir.operators import find
from onnx_mps.nn.calling import Port
from onnx_mps.nn.made_up.inputs import InputMaker, Style
from onnx_mps.nn.module import OnnxModule
from onnx_mps.torch_internals import pytree

# Of an output's norm. A whole model on a GPU, with its shorter products, stays well below it.
_TOLERANCE = 1e-2
_ROUNDED_TOLERANCE = 5e-2  # for half precision, and for rounded activations, where one flipped step spreads
_SPREAD_MARGIN = 10  # how much further than the file's own spread a result may be off
# The last bit of a score decides the order of what these return.
_RANKING = ("TopK", "NonMaxSuppression")
_MOST_ROWS = 100  # of a ranked result that are looked for
_NEWEST = 1 << 30

Feeds = dict[str, Any]
Cases = Iterator[tuple[CallArguments, Feeds]]


class _Trial(NamedTuple):
    """One run's inputs, the module's results, and onnxruntime's unless that cannot run the file."""

    feeds: Feeds
    expected: list[Tensor]
    found: list[np.ndarray] | None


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
    module = unwrapped(request.module, "")
    if request.example:
        attempts: list[Cases] = [iter([_given_case(module, request.example, ports, skeleton)])]
    else:
        attempts = _made_up_cases(ports, skeleton)
    with evaluating(module):
        trials = [_first_that_runs(module, session, cases, is_made_up=not request.example) for cases in attempts]
    del session  # to make room for the file's weights in a module
    for trial in trials:
        _compare(module, skeleton, path, trial)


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


def _made_up_cases(ports: Sequence[Port], skeleton: ModelProto) -> list[Cases]:
    """For each way through the graph, inputs to try in turn. A batch of two comes first, since one hides mistakes."""
    first_axes = {port.shape[0] for port in ports if port.shape}
    pairs = {name: 2 for name in first_axes if isinstance(name, str) and name != "?"}
    try:
        makers = [InputMaker(ports, skeleton.graph, None, dims, 0) for dims in (pairs, {})]
    except InputError as error:
        raise _ask_for_inputs(brief(error)) from error

    def cases(style: Style) -> Cases:
        return (
            (CallArguments.of(list(feeds.values())), feeds) for maker in makers for feeds in maker.candidates(style)
        )

    return [cases(style) for style in makers[0].styles()]


def _first_that_runs(module: nn.Module, session: Session | None, cases: Cases, is_made_up: bool) -> _Trial:
    """The first inputs that both the module and the file take, with the results of each."""
    module_failures, file_failures = [], []
    for call, feeds in cases:
        try:
            expected = _run_module(module, call)
        except Exception as error:  # a user's layer may raise anything
            module_failures.append(f"the module fails: {brief(error)}")
            continue
        try:
            return _Trial(feeds, expected, _numbers_in(session(feeds)) if session else None)
        except Exception as error:
            file_failures.append(f"the edited graph fails: {brief(error)}")
    failure = (file_failures or module_failures)[0]
    raise _ask_for_inputs(failure) if is_made_up else refusal(f"on the example inputs, {failure}")


def _ask_for_inputs(cause: str) -> Exception:
    advice = "If the module does work on real inputs, pass those as example_inputs=..."
    return refusal(f"its graph was edited, and on made-up inputs {cause}. {advice}")


def _run_module(module: nn.Module, call: CallArguments) -> list[Tensor]:
    with _seeded(_device_of(module)):
        result = call.moved_to(module).run(module) if loaded_from(module) else HostCopy(module, ()).run(call).result
    return [tensor.cpu() for tensor in tensors_in(result)]


def _device_of(module: nn.Module) -> torch.device:
    """Where the trial runs a module. One of the user's own runs as a copy on the host."""
    stored = (*module.parameters(), *module.buffers()) if loaded_from(module) else ()
    return next((tensor.device for tensor in stored if not tensor.is_cpu), torch.device("cpu"))


@contextmanager
def _seeded(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Draw the same random numbers every time, and leave the caller's generators as they were."""
    on_host = device.type == "cpu"
    with torch.random.fork_rng([] if on_host else [device], device_type=device.type if not on_host else "cuda"):
        torch.default_generator.manual_seed(seed)
        if not on_host:
            torch.get_device_module(device).manual_seed(seed)
        yield


def _numbers_in(results: list[Any]) -> list[np.ndarray]:
    return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, np.ndarray) and leaf.dtype != object]


def _is_random(skeleton: ModelProto) -> bool:
    """Whether the graph draws random numbers, or has a layer that it runs in training mode."""
    for node in all_nodes(skeleton):
        operator = find(node.domain, node.op_type, _NEWEST)
        is_training = any(each.name == "training_mode" and each.i for each in node.attribute)
        if is_training or (len(node.input) > 2 if node.op_type == "Dropout" else operator and operator.random):
            return True
    return False


def _is_rounded(skeleton: ModelProto) -> bool:
    """Whether the graph rounds activations, to integers or to half precision."""
    for node in all_nodes(skeleton):
        operator, numbers = find(node.domain, node.op_type, _NEWEST), {each.name: each.i for each in node.attribute}
        if numbers.get("accuracy_level", 0) > 1 or numbers.get("to") in HALVES or (operator and operator.rounds):
            return True
    return any(tensor.data_type in HALVES for tensor in stored_tensors(skeleton))


def _compare(module: nn.Module, skeleton: ModelProto, path: Path, trial: _Trial) -> None:
    """Refuse a file whose results differ from the module's by more than rounding explains.

    onnxruntime draws and rounds in its own way. Where that may be the cause, the file is loaded and compared instead.
    """
    feeds, expected, found = trial
    dtypes = {torch.float32, *(weight.dtype for weight in module.parameters() if weight.is_floating_point())}
    last_bit = max(torch.finfo(dtype).eps for dtype in dtypes)
    is_rounded, is_random = _is_rounded(skeleton) or last_bit > torch.finfo(torch.float32).eps, _is_random(skeleton)
    is_ranked = any(node.op_type in _RANKING for node in all_nodes(skeleton))
    tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE

    def is_close(got: np.ndarray, wanted: Tensor, spread: float = 0.0) -> bool:
        limit = max(tolerance, _SPREAD_MARGIN * spread)
        return _shared_rows(got, wanted, limit) >= 0.5 if is_ranked else agree(got, wanted, tolerance=limit)

    # Maps and strings have no counterpart among tensors.
    if found is not None and (len(found) != len(expected) or all(map(is_close, found, expected))):
        return
    reloaded = load(path, batch_norms=False, optimize=False).eval().to(_device_of(module) if is_random else "cpu")
    own = _run_reloaded(reloaded, feeds)
    if len(own) != len(expected):
        return
    if found is None or is_rounded or is_random:
        _compare_fixed_sizes(skeleton, expected, found or [])
        found = own
    if all(map(is_close, found, expected)):
        return
    # An output that magnifies rounding errors, as a waveform does, also moves with the last bit of the weights.
    generator = torch.Generator().manual_seed(0)
    for weight in reloaded.parameters():
        weight.mul_(1 + last_bit * torch.randn(weight.shape, generator=generator).sign().to(weight))
    # The export of new code may draw its numbers in another way than that code does.
    moved = _run_reloaded(reloaded, feeds, seed=int(_has_new_code(module)))
    for index, (got, wanted, before, after) in enumerate(zip(found, expected, own, moved)):
        if before.shape == after.shape and not is_close(got, wanted, _relative_difference(after, before)):
            raise refusal(f"the edited graph gives other values than the module for output {index}")


def _has_new_code(module: nn.Module) -> bool:
    return any(not type(each).__module__.startswith(("torch.", "onnx_mps.", "peft.")) for each in module.modules())


def _run_reloaded(reloaded: OnnxModule, feeds: Feeds, seed: int = 0) -> list[np.ndarray]:
    try:
        with _seeded(reloaded.device, seed):
            return [as_array(result.cpu()) for result in tensors_in(reloaded(**feeds))]
    except OnnxMpsError as error:
        raise refusal(f"the edited graph fails: {brief(error)}") from error


def _relative_difference(first: np.ndarray, second: np.ndarray) -> float:
    finite = np.isfinite(first) & np.isfinite(second)
    first, second = first[finite].astype(float), second[finite].astype(float)
    return float(np.linalg.norm(first - second) / (np.linalg.norm(second) or 1))


def _compare_fixed_sizes(skeleton: ModelProto, expected: list[Tensor], found: list[np.ndarray]) -> None:
    """Refuse a result whose fixed axes differ from the module's. Open ones may follow from values."""
    for info, ours, theirs in zip(skeleton.graph.output, expected, found):
        sizes = zip(dimensions(info), ours.shape, theirs.shape)
        if any(declared.dim_value > 0 and first != second for declared, first, second in sizes):
            raise refusal(f"the edited graph gives {info.name!r} shape {list(theirs.shape)}, not {list(ours.shape)}")


def _shared_rows(got: np.ndarray, expected: Tensor, tolerance: float) -> float:
    """The share of the expected rows, such as a detector's boxes, that the result has in any order."""
    if not got.size or not expected.numel():
        return float(got.size == expected.numel())
    # A matrix may be a batch of lists of scores, so its elements count one by one.
    width = expected.shape[-1] if expected.dim() > 2 and got.shape[-1:] == expected.shape[-1:] else 1
    rows, wanted = got.reshape(-1, width).astype(float), expected.reshape(-1, width).double().numpy()
    sample = wanted[:: len(wanted) // _MOST_ROWS + 1]
    return float(np.mean([np.isclose(rows, row, tolerance, 1e-3, equal_nan=True).all(1).any() for row in sample]))
