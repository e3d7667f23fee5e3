"""The parity check from start to verdict."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from onnx_mps.api import load
from onnx_mps.errors import InputError
from onnx_mps.export import current_model
from onnx_mps.importer.files import ModelSource
from onnx_mps.lowering.program import PATH, origins_of
from onnx_mps.mps.devices import choose_device
from onnx_mps.nn.made_up.inputs import BOLDER_STYLES, InputMaker, Style
from onnx_mps.nn.module import OnnxModule, unwrap
from onnx_mps.tools.parity.branches import Coverage
from onnx_mps.tools.parity.reference import Reference, ReferenceFailure
from onnx_mps.tools.parity.report import OutputCheck, ParityReport
from onnx_mps.tools.parity.stored import draft_of_file
from onnx_mps.tools.parity.verdict import Judge, Sample, split_batch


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

    inputs: a dict by name, a sequence in the graph's order, or one value. A number fills a whole input, and seeded
        values are made up for those that are left out.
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
        # A model from `from_pretrained` is no wrapper that saving sees through, and its adapters are in the module.
        saved = module if hasattr(model, "onnx_module") else model
        draft = current_model(saved) if reference is None else draft_of_file(reference)
        module = module if target == module.device else copy.deepcopy(module).to(target)
    else:
        target = choose_device(device)
        module, draft = load(model).to(target), draft_of_file(model if reference is None else reference)
    theirs = Reference.of(draft)
    for name in set(module.output_names).difference(theirs.values, theirs.outputs):
        raise InputError(f"The reference has no value named {name!r}, which is an output of the model.")
    maker = InputMaker.of(module, theirs.graph, inputs, dims or {}, seed)
    # TF32 is a shortcut of NVIDIA's convolutions, and would hide small faults.
    with _as_in_the_file(module, theirs), torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        return _Trials(Judge(module, theirs, tolerance, progress), maker).run()


@contextmanager
def _as_in_the_file(module: OnnxModule, reference: Reference) -> Iterator[None]:
    """Put the module in the file's modes for a while.

    That is eval mode, except for a BatchNorm that the file runs on the batch's statistics. Its own are put back
    afterwards.
    """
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


class _Trials:
    """Tries sets of inputs until one shows a disagreement, or there is nothing more that made-up ones can reach."""

    def __init__(self, judge: Judge, maker: InputMaker) -> None:
        self.judge, self.maker, self.coverage = judge, maker, Coverage(judge.module)
        self.report = ParityReport(str(judge.module.device), judge.tolerance, made_up=maker.made_up)

    def run(self) -> ParityReport:
        report = self.report
        first, *others = self.maker.styles()
        try:
            self.judge.reference.load(self.judge.wanted)
            self._try(first)
        except ReferenceFailure as failure:
            report.unchecked = str(failure)
            return report
        for style in (*others, *BOLDER_STYLES):
            is_needed = style in others or (report.made_up and any(output.unchecked for output in report.outputs))
            if report.ok and is_needed:
                with suppress(ReferenceFailure):  # then what it would have tested is reported as untested
                    self._try(style)
        if report.ok:
            report.never_ran = self.coverage.never_ran()
            report.unchecked = self._why_unchecked()
        if report.status == "rounding":
            report.notes.insert(
                0, "Every node agrees when it is fed onnxruntime's inputs; the model amplifies rounding."
            )
        return report

    def _try(self, style: Style) -> None:
        report = self.report
        feeds, runs = self._run_reference(style)
        report.trials.append({name: getattr(value, "shape", None) for name, value in feeds.items()})
        if len(runs) == 1:
            verdict = self.judge.judge(*runs[0], made_up=bool(report.made_up))
        else:
            verdict = self.judge.judge_batch(feeds, runs)
        if all(output.ok for output in verdict.outputs):
            self.coverage.add_run(feeds)
            report.inputs = report.inputs or feeds
            earlier = report.outputs or verdict.outputs
            report.outputs = [max(pair, key=_telling) for pair in zip(earlier, verdict.outputs)]
            report.steps = report.steps or verdict.steps
            report.notes += [note for note in verdict.notes if note not in report.notes]
        else:
            report.inputs, report.outputs, report.steps, report.notes = (
                feeds,
                verdict.outputs,
                verdict.steps,
                verdict.notes,
            )
            report.first_divergence, report.make_case = verdict.divergence, verdict.make_case

    def _run_reference(self, style: Style) -> tuple[dict[str, Any], list[Sample]]:
        """The first inputs that onnxruntime accepts, and its run on them, or its runs on each of their samples."""
        self.judge.progress("running onnxruntime")
        failures = []
        for feeds in self.maker.candidates(style):
            try:
                parts = split_batch(self.judge.module, feeds) or [feeds]
                return feeds, [(part, self.judge.reference.run(self.judge.wanted, part)) for part in parts]
            except ReferenceFailure as failure:
                failures.append(str(failure))
        raise ReferenceFailure(f"{self.maker.ask_for_inputs()} {failures[0]}" if self.maker.made_up else failures[0])

    def _why_unchecked(self) -> str | None:
        outputs = self.report.outputs
        if not any(output.compared for output in outputs):
            return "every output is random, so only shapes and dtypes were compared, and they agree"
        if blank := next((output for output in outputs if output.unchecked), None):
            return f"output {blank.name!r} {blank.unchecked}, so nothing can be said of it. Pass other inputs."
        return None


def _telling(output: OutputCheck) -> tuple[bool, bool, float]:
    """The key by which an output's results on several inputs rank.

    The report keeps the worst of those that tested it.
    """
    return not output.unchecked, bool(output.allowance), output.error
