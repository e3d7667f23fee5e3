"""Checks an export against the module that it was made from, at the example's sizes and at others.

An exporter follows one run. Where the module's code turns a size into a Python number, the graph holds for that size
alone, and nothing in it would say so.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onnx_mps.export.calls import Axis, CallArguments
from onnx_mps.export.tracing.stand_ins import HostCopy, Limits, PartTakesOneSize, Run
from onnx_mps.onnxruntime_internals import RealSession, quiet_options

# Of an output's norm: well above rounding, and far below a fault.
_TOLERANCES = {torch.bfloat16: 1e-1, torch.float16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-3}
_MOST_FLIPPED = 0.01  # the share of integers that may differ, since rounding can decide a tie
_BEYOND_ONNXRUNTIME = re.compile(
    "NOT_IMPLEMENTED|is not a registered function/op|Unsupported model IR version|is under development"
)

Session = Callable[[dict[str, Any]], list[Any]]


class SizeProbe(NamedTuple):
    """A run with the example's `axes` at another size."""

    axes: frozenset[Axis]
    run: Run


def groups_of(call: CallArguments, axes: Iterable[Axis]) -> list[frozenset[Axis]]:
    """The axes that may have to change together: those of one size and position, then those of one size."""
    narrow, wide, tensors = defaultdict(set), defaultdict(set), call.tensors
    for position, axis in axes:
        narrow[tensors[position].shape[axis], axis].add((position, axis))
        wide[tensors[position].shape[axis]].add((position, axis))
    return list(dict.fromkeys(map(frozenset, (*narrow.values(), *wide.values()))))


def probe_sizes(
    host: HostCopy, call: CallArguments, axes: Collection[Axis], limits: Limits
) -> tuple[list[SizeProbe], set[Axis]]:
    """Run the module at a smaller and a larger size of each open axis. Also gives the axes that a part fixes."""
    probes: list[SizeProbe] = []
    fixed: set[Axis] = set()
    for group in groups_of(call, axes):
        position, axis = min(group)
        size, is_narrow = call.tensors[position].shape[axis], len({axis for _, axis in group}) == 1
        try:
            for choices in ([1 if axis == 0 else size // 2], [size + 1, 2 * size]) if fixed.isdisjoint(group) else ():
                found = (probe(host, call, group, other, limits) for other in choices if 0 < other != size and size)
                probes += [first] if (first := next(filter(None, found), None)) else []
        except PartTakesOneSize:
            fixed |= group if is_narrow else set()
    return [each for each in probes if fixed.isdisjoint(each.axes)], fixed


def probe(
    host: HostCopy, call: CallArguments, axes: frozenset[Axis], size: int, limits: Limits = ()
) -> SizeProbe | None:
    """Run the module with these axes at another size. None if it does not take that size."""
    try:
        return SizeProbe(axes, host.run(call.resized(axes, size), limits))
    except PartTakesOneSize:
        raise
    except Exception:  # a user's code may refuse a size with any error
        return None


def disagreements(program: Any, example: Run, again: Run, probes: Sequence[SizeProbe]) -> Iterator[str]:
    """A sentence for each way in which the export differs from the module.

    `again` repeats the example, to tell what is random.
    """
    for each in probes:
        if [call.path for call in each.run.parts] != [call.path for call in example.parts]:
            yield f"it calls other parts {_at(each)}"
    run = _runner(program, example)
    is_random = [not agree(as_array(first), second) for first, second in zip(example.outputs, again.outputs)]
    for where, case in [("on the example", example), *((_at(each), each.run) for each in probes)]:
        try:
            results = run(case.inputs)
        except Exception as error:  # onnxruntime's errors share no base class
            yield f"its export fails {where}: {error}"
            continue
        if len(results) != len(case.outputs) or not all(map(agree, results, case.outputs, is_random)):
            yield f"its export computes something else {where}"


def _at(each: SizeProbe) -> str:
    return f"on inputs of shape {', '.join(str(list(tensor.shape)) for tensor in each.run.call.tensors)}"


def _runner(program: Any, example: Run) -> Callable[[list[Tensor]], list[np.ndarray]]:
    """A function that runs the export on a run's inputs.

    For types that onnxruntime lacks, the trace that it was translated from runs instead.
    """
    proto, tensors = program.model_proto, (*example.inputs, *example.outputs)
    is_unusual = any(tensor.dtype == torch.bfloat16 or tensor.is_complex() for tensor in tensors)
    if is_unusual or (session := open_session(proto.SerializeToString())) is None:
        traced = program.exported_program.module()
        return lambda inputs: [as_array(result) for result in traced([x.clone() for x in inputs])]
    return lambda inputs: session({port.name: x.numpy() for port, x in zip(proto.graph.input, inputs)})


def open_session(model: Path | bytes) -> Session | None:
    """A function that runs the model in onnxruntime. None if that lacks a kernel, an operator or a version."""
    options = quiet_options()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = RealSession(model, options)
    except Exception as error:  # onnxruntime's errors share no base class
        if _BEYOND_ONNXRUNTIME.search(str(error)):
            return None
        raise
    return lambda feeds: session.run(None, {name: x for name, x in feeds.items() if x is not None})


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def agree(got: np.ndarray, expected: Tensor, is_random: bool = False, tolerance: float = 0.0) -> bool:
    """Whether a result is the expected one, but for rounding. By default the tolerance follows from the type.

    Axes of size 1 are left aside: `squeeze()` drops a batch of one, which no graph of one rank can.
    """
    wanted = as_array(expected).squeeze()
    if (got := got.squeeze()).shape != wanted.shape or is_random or not wanted.size:
        return got.shape == wanted.shape
    if not expected.is_floating_point():
        return bool((got != wanted).mean() <= _MOST_FLIPPED)
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(np.float64), wanted[finite].astype(np.float64)
    noise = torch.finfo(expected.dtype).eps * np.sqrt(wanted.size)  # for a result that cancels to nothing
    tolerance = tolerance or _TOLERANCES[expected.dtype]
    return bool(np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted) + 16 * noise)
