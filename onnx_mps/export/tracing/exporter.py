"""Exports a user's module with PyTorch's exporter, and checks the result before anything is built on it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from onnx_mps.export.calls import Axis, CallArguments
from onnx_mps.export.refusal import brief, label, refusal
from onnx_mps.export.shapes import declare
from onnx_mps.export.tracing.probes import SizeProbe, disagreements, groups_of, probe
from onnx_mps.export.tracing.stand_ins import Harness, HostCopy, Run
from onnx_mps.importer.files import open_model
from onnx_mps.importer.importer import import_model
from onnx_mps.ir import Role
from onnx_mps.ir.editing import prune
from onnx_mps.ir.graph import Model
from onnx_mps.nn.exporting import quiet_exporter
from onnx_mps.passes.fold import fold_constants
from onnx_mps.torch_internals import conditions_of_trace, forget_recurrent_traces, pytree

HARNESSED = "module"  # the path of the user's module in what is exported

# The exporter's operators are written for the first, and with the second it has Gelu. `importer.opsets` does the rest.
DEFAULT_OPSET, _LATER_OPSET = 18, 20
_LARGEST_PROBE = 4096
_LARGEST_AXIS = 2**31 - 1  # torch compares sizes with this for its own ends

Bounds = tuple[float, float]


def export_run(
    host: HostCopy,
    run: Run,
    open_axes: Collection[Axis],
    probes: Sequence[SizeProbe],
    opset: int,
    path: str,
    hides: bool,
) -> Model:
    """The graph from the run's inputs to its outputs, for any size of the `open_axes` of those inputs.

    hides: the arguments that are not tensors change from call to call, so the module may only pass them on.
    """
    inputs = [tensor.clone() for tensor in run.inputs]
    if any(not inputs[position].shape[axis] for position, axis in open_axes):
        raise refusal(f"{label(path)} meets an empty tensor on the example inputs; choose others")
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis in range(tensor.dim()) if (position, axis) in open_axes}
        for position, tensor in enumerate(inputs)
    ]
    hidden = pytree.tree_map(lambda leaf: leaf if isinstance(leaf, Tensor) else _Hidden(), run.call)
    forget_recurrent_traces()
    try:
        with quiet_exporter():
            # Without the optimiser, which would fold, merge and rename the weights.
            program = torch.onnx.export(
                Harness(host, run._replace(call=hidden) if hides else run).eval(),
                (inputs,),
                dynamic_shapes=(dynamic,),
                opset_version=_LATER_OPSET if opset >= _LATER_OPSET else DEFAULT_OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise refusal(f"PyTorch cannot export {label(path)}: {brief(error.__cause__ or error)}") from error
    assert program
    bounds = _bounds(program.exported_program)
    for position, axis in sorted(axis for each in probes for axis in each.axes):
        if bounds[position][axis][0] == bounds[position][axis][1]:
            raise refusal(
                f"{label(path)} runs at other sizes of axis {axis} of its input, but its code takes that size for a "
                "constant, as `len(x)`, `int(x.shape[0])` or a loop over the axis does"
            )
    if _fixes_a_result(bounds, host, run, open_axes):
        raise refusal(f"{label(path)} takes a size of a loaded model's result for a constant, as a loop over it does")
    probes = list(probes)
    special = _special_sizes(program.exported_program, run, open_axes)
    for group, size in dict.fromkeys([*_past_the_bounds(bounds, run, open_axes), *special]):
        if size <= _LARGEST_PROBE:
            probes += filter(None, [probe(host, run.call, group, size)])
        elif _takes_size(host, run, open_axes, group, size):
            raise refusal(f"{label(path)} cannot be exported: its code goes another way for an axis of size {size}")
    if problem := next(disagreements(program, run, host.run(run.call), probes), None):
        raise refusal(f"{label(path)} cannot be exported: {problem}")

    model = import_model(open_model(program.model_proto), inline=True)
    for leaf in model.graph.leaves():
        if leaf.data and leaf.name.startswith(f"{HARNESSED}."):
            leaf.data.role = Role.LEARNED  # so that it is not folded
    fold_constants(model.graph)
    prune(model.graph)
    for value in (*model.graph.leaves(), *(y for n in model.graph.walk() for y in n.outputs)):
        value.declared = None
    for value, axes in zip(model.graph.inputs, bounds):
        value.declared = declare(value.name, value.dtype, [int(low) if low == high else None for low, high in axes])
    return model


class _Hidden:
    """A size that the loaded model computes as it runs, and that an export must not take for a constant."""


def _bounds(program: Any) -> list[list[Bounds]]:
    """For each axis of each input, the least and the greatest size for which the trace holds."""

    def bounds(size: int | torch.SymInt) -> Bounds:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size), int(size)
        known = program.range_constraints.get(size.node.expr)
        return (0, math.inf) if known is None else (float(known.lower), float(known.upper))

    return [[bounds(size) for size in shape] for shape in _traced_shapes(program)]


def _traced_shapes(program: Any) -> list[Sequence[Any]]:
    names = program.graph_signature.user_inputs
    return [node.meta["val"].shape for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _fixes_a_result(bounds: list[list[Bounds]], host: HostCopy, run: Run, axes: Collection[Axis]) -> bool:
    """Whether the trace took an open size of a loaded part's result for a constant.

    A size such as a detector's number of boxes follows from the data, so no probe of the inputs need change it.
    """
    supplied, count = CallArguments(tuple(run.inputs), {}), len(run.call.tensors)
    fixed = [(at, axis) for at, axis in axes if at >= count and 1 < bounds[at][axis][0] == bounds[at][axis][1]]
    for group in groups_of(supplied, fixed):
        position, axis = min(group)
        with suppress(Exception):  # if the module needs that size too, the export is right
            Harness(host, run)(supplied.resized(group, run.inputs[position].shape[axis] + 1).tensors)
            return True
    return False


def _past_the_bounds(
    bounds: list[list[Bounds]], run: Run, axes: Collection[Axis]
) -> Iterator[tuple[frozenset[Axis], int]]:
    """The sizes just outside those for which the trace holds. Code such as `if x.shape[1] > 100` leaves such bounds."""
    for group in groups_of(run.call, [axis for axis in axes if axis[0] < len(run.call.tensors)]):
        position, axis = min(group)
        least, greatest = bounds[position][axis]
        if least < greatest:
            yield from ((group, int(size)) for size in (least - 1, greatest + 1) if 1 < size < _LARGEST_AXIS)


def _special_sizes(program: Any, run: Run, axes: Collection[Axis]) -> Iterator[tuple[frozenset[Axis], int]]:
    """The sizes that break a condition of the trace other than a bound, as `if x.shape[1] % 8 == 0` leaves one."""
    shapes = _traced_shapes(program)
    sizes = {(at, axis): shapes[at][axis].node for at, axis in axes if isinstance(shapes[at][axis], torch.SymInt)}
    traced = {size.expr: size.hint for size in sizes.values()}
    for group in groups_of(run.call, [axis for axis in sizes if axis[0] < len(run.call.tensors)]):
        first = sizes[min(group)]
        symbols = [symbol for symbol, hint in traced.items() if hint == first.hint]
        for condition in conditions_of_trace(first):
            for number in sorted(
                int(atom) for atom in condition.atoms() if atom.is_Integer and 1 < atom < _LARGEST_AXIS
            ):
                holds = condition.subs(traced | dict.fromkeys(symbols, number))
                if not holds.free_symbols and not holds:
                    yield group, number


def _takes_size(host: HostCopy, run: Run, open_axes: Collection[Axis], group: frozenset[Axis], size: int) -> bool:
    """Whether the module's own code accepts a size that is too large to run. It is traced, which computes nothing."""
    inputs = run.inputs
    position, axis = min(group)
    old_size, count = inputs[position].shape[axis], len(run.call.tensors)
    # What the loaded parts return grows with the inputs.
    following = [(at, axis) for at, axis in open_axes if at >= count and inputs[at].shape[axis] == old_size]
    for at, axis in (*group, *following):
        sizes = [size if each == axis else -1 for each in range(inputs[at].dim())]
        inputs[at] = inputs[at].narrow(axis, 0, 1).expand(sizes)
    try:
        with quiet_exporter():
            torch.export.export(Harness(host, run), (inputs,))
    except Exception:  # a user's code may refuse a size with any error
        return False
    return True
