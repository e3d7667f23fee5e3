"""The verdict on one set of inputs."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from onnx_mps.ir.arrays import to_numpy
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.lowering.program import ANCHORS
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.sizes import join_samples
from onnx_mps.tools.parity import tolerances
from onnx_mps.tools.parity.allowance import fixed_allowance, measured_allowances
from onnx_mps.tools.parity.comparison import NOISE, Difference, Measure, compare, is_float
from onnx_mps.tools.parity.intermediates import Intermediates
from onnx_mps.tools.parity.locating import run_with_draws, trace, value_sizes
from onnx_mps.tools.parity.reference import Reference, ReferenceFailure
from onnx_mps.tools.parity.report import Divergence, OutputCheck, ParityReport
from onnx_mps.tools.parity.tolerances import NodeComparison

_OUTSIDE = "Every node agrees, so the difference comes from outside the graph, such as a hook."
_FUSED = (
    "Run one node at a time, the model agrees. So the cause is a kernel that runs several nodes in one launch, "
    "or a hook that does not act alike on every call."
)


class Judge:
    """Compares a module's outputs with the reference's, and goes node by node where they leave a doubt.

    wanted: the names of the reference's values that a verdict needs.
    """

    def __init__(
        self, module: OnnxModule, reference: Reference, tolerance: float | None, progress: Callable[[str], object]
    ) -> None:
        self.module, self.reference, self.progress, self._given_tolerance = module, reference, progress, tolerance
        self.wanted = [*module.output_names, *reference.drawn]
        self._dtype = tolerances.float_type(reference.model, module)
        self._float_tolerance = tolerances.BY_DTYPE[self._dtype]
        is_quantized = tolerances.rounds_activations(reference.model)
        usual = tolerances.QUANTIZED if is_quantized else self._float_tolerance
        self.tolerance = usual if tolerance is None else tolerance
        self._measure = Measure(lenient=usual > tolerances.FLOAT32, codes=is_quantized)
        # A quantised model's tolerance is wide enough to hide a fault, so beyond float32's the nodes are compared too.
        # In half precision a node may be far off and yet right, so there the outputs have to decide.
        looks_closer = is_quantized and tolerance is None and self._float_tolerance <= tolerances.FLOAT32
        self._beyond_doubt = tolerances.FLOAT32 if looks_closer else self.tolerance

    def judge(self, feeds: dict[str, Any], made_up: list[str]) -> ParityReport:
        """The report on one set of inputs. Raises `ReferenceFailure` if onnxruntime does not take them."""
        self.progress("running onnxruntime")
        if samples := _split_batch(self.module, feeds):
            report = self._judge_batch(feeds, samples)
        else:
            report = self._judge_run(feeds, self.reference.run(self.wanted, feeds), bool(made_up))
        shapes = {name: getattr(value, "shape", None) for name, value in feeds.items()}
        return replace(report, inputs=feeds, made_up=made_up, trials=[shapes])

    def blank_report(self) -> ParityReport:
        return ParityReport(str(self.module.device), self.tolerance)

    def _judge_run(self, feeds: Mapping[str, Any], theirs: Mapping[str, Any], made_up: bool) -> ParityReport:
        self.progress(f"running on {self.module.device}")
        draws = {name: theirs[name] for name in self.reference.drawn}
        ours = dict(zip(self.module.output_names, run_with_draws(self.module, feeds, draws)))
        differences = self._differences(ours, theirs)
        doubtful = {name: found for name, found in differences.items() if not found.within(self._beyond_doubt)}
        report = self.blank_report()
        passed = self._look_closer(report, feeds, ours, theirs, doubtful) if doubtful else {}
        for name in self.module.output_names:
            found, is_ok = differences[name], name not in doubtful or name in passed
            compared = name not in self.reference.inherit_chance
            check = OutputCheck(name, found.error, found.largest, found.flaw, is_ok, compared, found.worst)
            blank = _blank(theirs[name], made_up, name in doubtful, len(ours) == 1) if is_ok and compared else None
            report.outputs.append(check._replace(allowance=None if blank else passed.get(name), unchecked=blank))
        if draws:
            report.notes.append("Random operators were given onnxruntime's numbers.")
        return report

    def _judge_batch(self, feeds: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> ParityReport:
        """Judge a batch for a file that takes one sample.

        Each sample is judged alone, where a fault can be located, and then all at once.
        """
        results = [self.reference.run(self.wanted, sample) for sample in samples]
        alone = [self._judge_run(sample, theirs, made_up=False) for sample, theirs in zip(samples, results)]
        if failed := [each for each in alone if not each.ok]:
            return failed[0]
        ours = dict(zip(self.module.output_names, self.module.run_numpy(feeds)))
        differences, report = self._differences(ours, _join_results(self.module, results)), self.blank_report()
        report.notes.append("The file takes one sample, so onnxruntime's results on each were joined.")
        for checks in zip(*(each.outputs for each in alone)):
            first, found = checks[0], differences[checks[0].name]
            check = OutputCheck(first.name, found.error, found.largest, found.flaw, True, first.compared, found.worst)
            if found.within(self.tolerance):
                report.outputs.append(check._replace(unchecked=first.unchecked))
            elif self.reference.drawn or any(each.allowance for each in checks):
                report.outputs.append(check._replace(unchecked="can be judged only one sample at a time"))
            else:
                report.outputs.append(check._replace(ok=False))
                report.notes[1:] = ["Each sample agrees on its own, so the fault lies in running them as a batch."]
        return report

    def _differences(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Difference]:
        return {
            name: self._wrong_dtype(value, theirs[name])
            or compare(value, theirs[name], self._measure._replace(values=name not in self.reference.inherit_chance))
            for name, value in ours.items()
        }

    def _wrong_dtype(self, ours: Any, theirs: Any) -> Difference | None:
        """The flaw of an output with the wrong dtype, or None.

        After `.half()` or `.float()`, or under autocast, the floats of the file are rightly of another type.
        """
        if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)) or ours.dtype == theirs.dtype:
            return None
        code = helper.np_dtype_to_tensor_dtype(theirs.dtype)
        if code in CONVERTIBLE_FLOATS:
            anchor = self.module.get_buffer(ANCHORS[code])
            if ours.dtype in (to_numpy(anchor).dtype, to_numpy(anchor.cpu().to(self._dtype)).dtype):
                return None
        narrowed = theirs.dtype == np.float64 and all(port.onnx_type != code for port in self.module.onnx_outputs)
        return None if narrowed else Difference(math.inf, math.inf, f"dtype {ours.dtype} instead of {theirs.dtype}")

    def _look_closer(
        self,
        report: ParityReport,
        feeds: Mapping[str, Any],
        ours: Mapping[str, Any],
        theirs: Mapping[str, Any],
        doubtful: Mapping[str, Difference],
    ) -> dict[str, str | None]:
        """Compare node by node, and add the findings to the report.

        Gives the doubtful outputs that pass, each with the allowance that it needs.
        """
        self.progress("comparing node by node")
        draws = {name: theirs[name] for name in self.reference.drawn}
        values = Intermediates(self.reference, feeds, value_sizes(self.module, feeds, draws))
        passed: dict[str, str | None] = {name: None for name, found in doubtful.items() if found.within(self.tolerance)}
        try:
            traced = trace(self.module, values, self._given_tolerance)
        except ReferenceFailure as failure:
            report.notes.append(f"The nodes could not be compared: {failure}")
            return passed
        report.steps, device = list(traced.steps), report.device
        if step := next((step for step in traced.steps if step.at_fault), None):
            report.first_divergence = Divergence.of(step, self._on_cpu(step, values), device)
            report.case_writer = traced.steps[step]
            return {}
        if traced.outputs is not None:
            # Once every node has given the reference's value, the outputs are the reference's unless something meddles.
            if not self._are_within(traced.outputs, theirs, self._float_tolerance):
                report.notes.append(_OUTSIDE)
                return {}
            failed = {name: found for name, found in doubtful.items() if name not in passed}
            passed |= self._allowances(failed, report.steps, feeds, ours, theirs)
        if passed.keys() == doubtful.keys():
            return passed
        if traced.free_outputs is not None and self._are_within(traced.free_outputs, theirs, self.tolerance):
            report.notes.append(_FUSED)
        elif step := next((step for step in traced.steps if not step.inherited.within(self.tolerance)), None):
            report.first_divergence, report.case_writer = Divergence.of(step, None, device), traced.steps[step]
        else:
            report.notes.append("Every node agrees, but their errors add up to more than onnxruntime's rounding does.")
        return passed

    def _on_cpu(self, fault: NodeComparison, values: Intermediates) -> bool:
        if self.module.device.type == "cpu":
            return True
        self.progress("repeating on the CPU")
        steps = trace(copy.deepcopy(self.module).cpu(), values, self._given_tolerance).steps
        return any(step.at_fault for step in steps if step.value == fault.value)

    def _are_within(self, outputs: Sequence[Any], theirs: Mapping[str, Any], tolerance: float) -> bool:
        differences = self._differences(dict(zip(self.module.output_names, outputs)), theirs)
        return all(found.within(tolerance) for found in differences.values())

    def _allowances(
        self,
        failed: Mapping[str, Difference],
        steps: Sequence[NodeComparison],
        feeds: Mapping[str, Any],
        ours: Mapping[str, Any],
        theirs: Mapping[str, Any],
    ) -> dict[str, str]:
        """For each failed output that rounding explains, the reason.

        A tolerance that the user set is never exceeded, though an integer may still round the other way.
        """
        is_fixed = self._given_tolerance is not None
        allowed = {
            name: reason
            for name, found in failed.items()
            if (found.is_one_step or not is_fixed) and (reason := fixed_allowance(found, steps))
        }
        rest = {name: ours[name] for name in failed if name not in allowed}
        if rest and not is_fixed:
            self.progress("measuring onnxruntime's own rounding")
            allowed |= measured_allowances(self.reference, feeds, rest, theirs, self._measure, self._dtype)
        return allowed


def _blank(theirs: Any, made_up: bool, is_doubtful: bool, is_only_output: bool) -> str | None:
    """The reason why an output of the reference could not show a fault, such as being all zeros, or None."""
    arrays = [x for x in (theirs if isinstance(theirs, list) else [theirs]) if isinstance(x, np.ndarray) and x.size]
    if arrays and all(is_float(x) and np.isnan(x).all() for x in arrays):
        return "is all NaN, in onnxruntime too"
    if not made_up or not isinstance(theirs, np.ndarray | list):
        return None
    if not arrays:
        return None if isinstance(theirs, list) and theirs and isinstance(theirs[0], dict) else "is left empty"
    if arrays[0].dtype.kind in "OSU" or (arrays[0].size == 1 and not is_float(arrays[0]) and not is_only_output):
        return None  # class 0 beside its probabilities is a result like any other
    # Tiny values count as tested where they agree in proportion.
    zero = NOISE if is_doubtful else 0
    return "is left at zero" if all(abs(x.astype(complex)).max() <= zero for x in arrays) else None


def _split_batch(module: OnnxModule, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inputs of each sample, if these are a batch for a file that was exported for one sample."""
    batch = module.onnx_sizes.batch
    if batch is None or batch.size != 1 or batch.is_paired:
        return []
    axes = {module.input_names[position]: axis for position, axis in batch.axes.items()}
    grown = {name: axis for name, axis in axes.items() if feeds[name] is not None and feeds[name].shape[axis] > 1}
    counts = {feeds[name].shape[axis] for name, axis in grown.items()}
    if len(counts) != 1:
        return []
    return [
        {**feeds, **{name: feeds[name].take([number], axis) for name, axis in grown.items()}}
        for number in range(counts.pop())
    ]


def _join_results(module: OnnxModule, results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    assert module.onnx_sizes.batch is not None
    joins = zip(module.onnx_outputs, module.output_names, module.onnx_sizes.batch.joins)
    reason = "The file takes one sample"
    return {name: join_samples([result[name] for result in results], join, port, reason) for port, name, join in joins}
