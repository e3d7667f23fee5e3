"""Compares a module with onnxruntime's CPU provider, and finds the node where their results part.

This file chooses the sets of inputs. `verdict` judges each by the outputs. Where those leave a doubt, `locating` goes
node by node, and `allowance` tells whether rounding explains the difference.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from onnx_mps.api import load
from onnx_mps.errors import InputError
from onnx_mps.export.calls import evaluating
from onnx_mps.importer.files import ModelSource
from onnx_mps.lowering.program import PATH, origins_of
from onnx_mps.mps.devices import choose_device
from onnx_mps.nn.checkpointing import statistics_kept
from onnx_mps.nn.made_up.inputs import BOLDER_STYLES, InputMaker
from onnx_mps.nn.module import OnnxModule, unwrap
from onnx_mps.tools.parity.locating import never_ran
from onnx_mps.tools.parity.reference import Reference, ReferenceFailure
from onnx_mps.tools.parity.report import Divergence, OutputCheck, ParityReport
from onnx_mps.tools.parity.verdict import Judge

__all__ = ["Divergence", "ParityReport", "check_parity"]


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
        theirs = Reference.of_module(saved) if reference is None else Reference.of_file(reference)
        module = module if target == module.device else copy.deepcopy(module).to(target)
    else:
        target = choose_device(device)
        module, theirs = load(model).to(target), Reference.of_file(model if reference is None else reference)
    for name in set(module.output_names).difference(theirs.values, theirs.outputs):
        raise InputError(f"The reference has no value named {name!r}, which is an output of the model.")
    maker = InputMaker.of(module, theirs.graph, inputs, dims or {}, seed)
    # TF32 is a shortcut of NVIDIA's convolutions, and would hide small faults.
    with _as_in_the_file(module, theirs), torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        return _try_inputs(Judge(module, theirs, tolerance, progress), maker)


@contextmanager
def _as_in_the_file(module: OnnxModule, reference: Reference) -> Iterator[None]:
    """Put the module in the file's modes for a while.

    That is eval mode, except for a BatchNorm that the file runs on the batch's statistics. Its own are put back
    afterwards.
    """
    on_batch = {
        node.output[0] for node in reference.graph.node if node.op_type == "BatchNormalization" and len(node.output) > 1
    }
    calls = [node for node in module.onnx_program.nodes() if node.op == "call_module" and origins_of(node)]
    with evaluating(module):
        for node in calls:
            if origins_of(node)[0].output in on_batch:
                module.get_submodule(node.meta[PATH]).train()
        with statistics_kept(module):
            yield


def _try_inputs(judge: Judge, maker: InputMaker) -> ParityReport:
    """Try sets of inputs until one shows a disagreement, or there is nothing more that made-up ones can reach."""
    attempt = partial(maker.first_that_runs, partial(judge.judge, made_up=maker.made_up), (ReferenceFailure,))
    first, *others = maker.styles()
    try:
        judge.reference.load(judge.wanted)
        report = attempt(first)
    except ReferenceFailure as failure:
        inputs = {} if maker.made_up else next(maker.candidates(first))
        return replace(judge.blank_report(), inputs=inputs, made_up=maker.made_up, unchecked=str(failure))
    tried = [report.inputs]
    for style in (*others, *BOLDER_STYLES):
        is_needed = style in others or (report.made_up and any(output.unchecked for output in report.outputs))
        if report.ok and is_needed:
            with suppress(ReferenceFailure):  # then what it would have tested is reported as untested
                later = attempt(style)
                tried.append(later.inputs)
                report = _joined(report, later)
    if report.ok:
        report.never_ran, report.unchecked = never_ran(judge.module, tried), _why_unchecked(report.outputs)
    if report.status == "rounding":
        report.notes.insert(0, "Every node agrees when it is fed onnxruntime's inputs; the model amplifies rounding.")
    return report


def _joined(earlier: ParityReport, later: ParityReport) -> ParityReport:
    """One report on the inputs of both. A disagreement is reported alone."""
    trials = earlier.trials + later.trials
    if not later.ok:
        return replace(later, trials=trials)
    outputs = [max(pair, key=_telling) for pair in zip(earlier.outputs, later.outputs)]
    notes = list(dict.fromkeys(earlier.notes + later.notes))
    return replace(earlier, trials=trials, outputs=outputs, steps=earlier.steps or later.steps, notes=notes)


def _why_unchecked(outputs: list[OutputCheck]) -> str | None:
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
