"""The parity check from start to verdict."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch import nn

from onnx_mps.api import load
from onnx_mps.errors import InputError
from onnx_mps.export import current_model
from onnx_mps.importer.files import ModelSource
from onnx_mps.ir.arrays import to_numpy
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.lowering.program import ANCHORS, PATH, origins_of
from onnx_mps.mps.devices import choose_device
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.wrappers import unwrap
from onnx_mps.tools.parity import tolerances
from onnx_mps.tools.parity.allowance import excuse
from onnx_mps.tools.parity.comparison import Difference, compare, is_float
from onnx_mps.tools.parity.extract import extract_case
from onnx_mps.tools.parity.inputs import as_feeds, ask_for_inputs, made_up_inputs
from onnx_mps.tools.parity.locating import run_with_draws, trace, value_sizes
from onnx_mps.tools.parity.reference import Intermediates, Reference, ReferenceFailure, Session, draft_of_file
from onnx_mps.tools.parity.report import Divergence, OutputCheck, ParityReport


def check_parity(
    model: ModelSource | nn.Module,
    inputs: Any = None,
    *,
    device: str | torch.device | None = None,
    reference: ModelSource | None = None,
    tolerance: float | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    progress: Callable[[str], object] = lambda stage: None,
) -> ParityReport:
    """Compare a model with onnxruntime's CPU provider. A module is left as it is.

    inputs: a dict by name, a sequence in the graph's order, or one value. By default seeded ones are made up.
    device: by default the module's own, or for a file the best one present.
    reference: the ONNX model that onnxruntime runs; by default the module's graph with its current weights.
    tolerance: the relative error allowed; by default it follows the dtype and quantisation.
    dims: sizes for named dimensions of made-up inputs.
    progress: called with the name of each stage.
    """
    progress("loading")
    if isinstance(model, nn.Module):
        module = unwrap(model)
        target = module.device if device is None else choose_device(device)
        draft = current_model(model) if reference is None else draft_of_file(reference)
        module = module if target == module.device else copy.deepcopy(module).to(target)
    else:
        target = choose_device(device)
        module, draft = load(model).to(target), draft_of_file(model if reference is None else reference)
    check = _Check(module, Reference(draft), tolerance, progress)
    # TF32 is a shortcut of NVIDIA's convolutions, and would hide small faults.
    with (
        _as_in_the_file(module, check.reference),
        torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False),
    ):
        return check.run(inputs, dims or {}, seed)


@contextmanager
def _as_in_the_file(module: OnnxModule, reference: Reference) -> Iterator[None]:
    """Eval mode, but for a BatchNorm that the file runs on the batch's statistics, whose own are then put back."""
    modes = {layer: layer.training for layer in module.modules()}
    on_batch = {
        node.output[0] for node in reference.graph.node if node.op_type == "BatchNormalization" and len(node.output) > 1
    }
    calls = [node for node in module.onnx_program.nodes() if node.op == "call_module" and origins_of(node)]
    layers = [module.get_submodule(node.meta[PATH]) for node in calls if origins_of(node)[0].output in on_batch]
    statistics = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
    module.eval()
    for layer in layers:
        layer.train()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training
        for buffer, before in statistics:
            buffer.copy_(before)


class _Check:
    def __init__(
        self, module: OnnxModule, reference: Reference, tolerance: float | None, progress: Callable[[str], object]
    ) -> None:
        self.module, self.reference, self.given_tolerance, self.progress = module, reference, tolerance, progress
        self.tolerance = tolerances.of_model(reference.draft.skeleton, module) if tolerance is None else tolerance
        self.report = ParityReport(str(module.device), self.tolerance)

    def run(self, inputs: Any, dims: Mapping[str, int], seed: int) -> ParityReport:
        report, reference, names = self.report, self.reference, self.module.output_names
        if missing := [name for name in names if name not in reference.values and name not in reference.outputs]:
            raise InputError(f"The reference has no value named {missing[0]!r}, which is an output of the model.")
        self.progress("running onnxruntime")
        try:
            theirs = self._run_reference(reference.session([*names, *reference.drawn]), inputs, dims, seed)
        except ReferenceFailure as failure:
            report.unchecked = str(failure)
            return report
        self.progress(f"running on {report.device}")
        report.outputs = self._compare_outputs(theirs)
        compared = [theirs[output.name] for output in report.outputs if output.compared]
        if not all(output.ok for output in report.outputs):
            self._locate(theirs)
        elif not compared:
            report.unchecked = "every output is random, so only shapes and dtypes were compared, and they agree"
        elif any(isinstance(x, np.ndarray) and is_float(x) and x.size and np.isnan(x).all() for x in compared):
            report.unchecked = "an output is all NaN, in onnxruntime too; check the weights, or pass other inputs"
        return report

    def _run_reference(self, session: Session, inputs: Any, dims: Mapping[str, int], seed: int) -> dict[str, Any]:
        ports, failures = self.module.onnx_inputs, []
        if inputs is not None:
            self.report.inputs = as_feeds(ports, inputs)
            return session.run(self.report.inputs)
        for feeds in made_up_inputs(ports, self.reference.graph, dims, seed):
            self.report.inputs = feeds
            try:
                return session.run(feeds)
            except ReferenceFailure as failure:
                failures.append(failure)
        raise ReferenceFailure(f"{ask_for_inputs(ports)} {failures[0]}")

    def _compare_outputs(self, theirs: Mapping[str, Any]) -> list[OutputCheck]:
        module, feeds = self.module, self.report.inputs
        if draws := {name: theirs[name] for name in self.reference.drawn}:
            self.report.notes.append("Random operators were given onnxruntime's numbers.")
            results = run_with_draws(module, feeds, draws)
            ours = [to_numpy(result, port.onnx_type) for result, port in zip(results, module.onnx_outputs)]
        else:
            ours = module.run_numpy(feeds)
        checks = []
        for port, result in zip(module.onnx_outputs, ours):
            expected, compared = theirs[port.name], port.name not in self.reference.inherit_chance
            difference = self._wrong_dtype(result, expected) or compare(
                result, expected, rounded=self.tolerance >= tolerances.QUANTIZED, values=compared
            )
            checks.append(OutputCheck(port.name, *difference, difference.within(self.tolerance), compared))
        return checks

    def _wrong_dtype(self, ours: Any, theirs: Any) -> Difference | None:
        """After `.half()` or `.float()`, the floats of the file are rightly of another type."""
        if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)) or ours.dtype == theirs.dtype:
            return None
        code = helper.np_dtype_to_tensor_dtype(theirs.dtype)
        if code in CONVERTIBLE_FLOATS and to_numpy(self.module.get_buffer(ANCHORS[code])).dtype == ours.dtype:
            return None
        narrowed = theirs.dtype == np.float64 and all(port.onnx_type != code for port in self.module.onnx_outputs)
        return None if narrowed else Difference(np.inf, np.inf, f"dtype {ours.dtype} instead of {theirs.dtype}")

    def _locate(self, outputs: Mapping[str, Any]) -> None:
        report, reference = self.report, self.reference
        self.progress("comparing node by node")
        sizes = value_sizes(self.module, report.inputs)
        theirs = Intermediates(
            reference, report.inputs, {name: n for name, n in sizes.items() if name in reference.values}
        )
        random = {*reference.drawn, *reference.inherit_chance}
        steps_on = partial(trace, feeds=report.inputs, theirs=theirs, random=random, tolerance=self.given_tolerance)
        try:
            report.steps = steps_on(self.module)
        except ReferenceFailure as failure:
            report.notes.append(f"The nodes could not be compared: {failure}")
            return
        step = next((step for step in report.steps if step.at_fault), None)
        on_cpu: bool | None = None
        if step is not None:
            self.progress("repeating on the CPU")
            cpu_steps = report.steps if report.device == "cpu" else steps_on(copy.deepcopy(self.module).cpu())
            on_cpu = any(other.at_fault for other in cpu_steps if other.value == step.value)
        elif self.given_tolerance is None and (note := excuse(self.module, reference, report, outputs)):
            report.notes.append(f"Every node agrees. {note}")
            report.outputs = [output._replace(ok=True) for output in report.outputs]
            return
        else:
            step = next((step for step in report.steps if not step.inherited.within(self.tolerance)), None)
        if step is None:
            report.notes.append("Every node agrees, so the difference comes from outside the graph, such as a hook.")
        else:
            report.first_divergence = Divergence.of(step, on_cpu, report.device)
            report.make_case = partial(extract_case, reference, report.inputs, step.value, list(theirs))
