"""A model's time on each device of this machine, beside onnxruntime's, or that of a training step."""

from __future__ import annotations

import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor, fx, nn

from onnx_mps.api import load
from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.ir.arrays import from_numpy
from onnx_mps.ir.dtypes import HOST_ONLY
from onnx_mps.lowering.program import PLACE, origins_of
from onnx_mps.mps.devices import choose_device, present_devices, synchronize
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.stepping import run_stepwise
from onnx_mps.onnxruntime_internals import CPU, RealSession, real_providers
from onnx_mps.ops import runtime
from onnx_mps.tools.parity import ParityReport, check_parity
from onnx_mps.tools.parity.comparison import compare
from onnx_mps.tools.reports import Grid, Line, Markup, Report
from onnx_mps.torch_internals import pytree

_COREML = "CoreMLExecutionProvider"
# By default onnxruntime uses CoreML's deprecated NeuralNetwork format.
_COREML_OPTIONS = {"ModelFormat": "MLProgram"}
_SLOWEST_SHOWN = 8
_PROFILED_PASSES = 3

# Gets the stage's name, the steps done in it and its total, if it has steps.
Progress = Callable[[str, int, int | None], object]


class Timing(NamedTuple):
    """One runner's milliseconds for a pass: the median and the quartiles.

    `note` is the parity, or why there is no time.
    """

    runner: str
    median_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    note: str = ""


class NodeTime(NamedTuple):
    node: str
    op: str
    ms: float


@dataclass(repr=False)
class BenchReport(Report):
    runs: int
    training: str = ""
    parity: list[ParityReport] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    slowest: list[NodeTime] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            "machine": platform.platform(),
            "versions": {"torch": str(torch.__version__), "onnxruntime": onnxruntime.__version__},
            "runs": self.runs,
            "training": self.training,
            "parity": [report.to_dict() for report in self.parity],
            "timings": [timing._asdict() for timing in self.timings],
            "slowest_nodes": [node._asdict() for node in self.slowest],
        }

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        for report in self.parity:
            yield from report.blocks() if not report.ok else ()
        if not self.timings:
            return
        inputs = self.parity[0].inputs
        shapes = [f"{name} {list(getattr(value, 'shape', ()))}" for name, value in inputs.items()]
        yield Line(f"{self.runs} {self.training or 'runs'} on {', '.join(shapes[:4])}{', ...' * (len(shapes) > 4)}")
        rows = [
            (runner, *(("", "") if median is None else (f"{median:.2f}", f"{low:.2f} to {high:.2f}")), note)
            for runner, median, low, high, note in self.timings
        ]
        yield Grid(("runner", "median ms", "quartiles", "notes" if self.training else "parity"), rows)
        if self.slowest:
            yield Line(f"Slowest nodes on {self.parity[0].device}, each synchronised on its own:")
            yield Grid(("node", "operator", "ms"), [(node, op, f"{ms:.3f}") for node, op, ms in self.slowest])


def bench(
    path: Path,
    inputs: Any,
    devices: Sequence[str],
    dims: Mapping[str, int],
    runs: int,
    warm_up: int,
    progress: Progress,
    train: bool = False,
    lora: int | None = None,
) -> BenchReport:
    """Time a model on each device, after checking it there. Inputs are placed before the clock starts.

    train: time a training step of all weights in place of inference, or of LoRA adapters whose rank is `lora`.
    """
    trained = f"LoRA of rank {lora}" if lora else "all weights"
    report = BenchReport(runs, f"training steps of {trained}" if train or lora else "")
    targets = [choose_device(name) for name in devices or present_devices()]
    progress("loading", 0, None)
    module = load(path, trainable=bool(report.training))

    def timed(runner: str, work: Callable[[], object], note: str) -> Timing:
        times = []
        for index in range(warm_up + runs):
            progress(runner, index, warm_up + runs)
            times.append(_milliseconds(work))
        low, median, high = statistics.quantiles(times[warm_up:], n=4, method="inclusive")
        return Timing(runner, median, low, high, note)

    for device in targets:
        progress(f"checking parity on {device}", 0, None)
        report.parity.append(parity := check_parity(module.to(device), inputs, reference=path, dims=dims))
        if parity.made_up and not parity.outputs:
            return report  # nothing shows that the made-up inputs are valid
        inputs = parity.inputs
        placed = {name: from_numpy(value) for name, value in inputs.items()}
        for port in module.onnx_inputs:
            stays_on_host = port.onnx_type in HOST_ONLY or port.shape == ()
            placed[port.name] = runtime.move(placed[port.name], "cpu" if stays_on_host else device, None)
        runner = f"onnx-mps {device.type}"
        if report.training:
            progress(f"first step on {device}", 0, None)
            step = _training_step(_with_lora(load(path), lora).to(device) if lora else module, placed, device)
            timing = timed(runner, step, f"{parity.status}; first step {_milliseconds(step) / 1000:.1f} s")
            memory = f"; holds {torch.mps.driver_allocated_memory() / 1e6:.0f} MB" if device.type == "mps" else ""
            report.timings.append(timing._replace(note=timing.note + memory))
            continue
        report.timings.append(timed(runner, partial(_run, module, placed), parity.status))
        report.slowest = report.slowest or _slowest_nodes(module, placed)
    if report.training:
        return report
    feeds = {name: value for name, value in inputs.items() if value is not None}
    expected = None
    for provider, runner in ((CPU, "onnxruntime CPU"), (_COREML, "onnxruntime CoreML")):
        if provider not in real_providers():
            continue
        progress(f"preparing {runner}", 0, None)
        try:
            session = RealSession(path, None, provider, _COREML_OPTIONS if provider == _COREML else None)
            results = session.run(None, feeds)
            if provider == CPU:
                expected = results
            note = "" if provider == CPU else _parity_of_results(results, expected, report.parity[0].tolerance)
            report.timings.append(timed(runner, partial(session.run, None, feeds), note))
        except Exception as error:  # onnxruntime's errors share no base class
            report.timings.append(Timing(runner, note=f"failed: {error}"))
    return report


def _parity_of_results(results: list[Any], expected: list[Any] | None, tolerance: float) -> str:
    """Say whether a provider's results agree with the expected ones.

    CoreML may compute in half precision, or get a model wrong, so its time means little without this.
    """
    if expected is None:
        return "unchecked"
    difference = compare(results, expected)
    if difference.within(tolerance):
        return "agrees"
    return f"disagrees: {difference.flaw or f'relative error {difference.error:.1e}'}"


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def _run(module: OnnxModule, inputs: Mapping[str, Any]) -> None:
    with torch.no_grad():
        module(**inputs)
    synchronize(module.device)


def _with_lora(module: OnnxModule, rank: int) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise OnnxMpsError("LoRA needs peft: pip install peft") from None
    try:
        return peft.get_peft_model(module, peft.LoraConfig(r=rank, target_modules="all-linear"))
    except ValueError as error:
        raise InputError(f"peft cannot add LoRA to this model: {error}") from error


def _training_step(module: nn.Module, inputs: Mapping[str, Any], device: torch.device) -> Callable[[], None]:
    """A function that runs one training step: forward, backward and AdamW with a learning rate of zero.

    The loss is the mean square of the first output that has a gradient.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError("The model has no float weights to train. For a quantised one, pass --lora 8.")
    optimizer = torch.optim.AdamW(parameters, lr=0, fused=True)

    def step() -> None:
        learning = [x for x in pytree.tree_leaves(module(**inputs)) if isinstance(x, Tensor) and x.requires_grad]
        if not learning:
            raise InputError("No output of the model has a gradient, so there is no training step to time.")
        learning[0].float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        synchronize(device)

    return step


def _slowest_nodes(module: OnnxModule, inputs: Mapping[str, Any]) -> list[NodeTime]:
    times: dict[fx.Node, list[float]] = defaultdict(list)
    device = module.device

    def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        result = run()
        synchronize(device)
        if PLACE in node.meta and origins_of(node):
            times[node].append((time.perf_counter() - start) * 1000)
        return result

    for _ in range(_PROFILED_PASSES):
        run_stepwise(module, inputs, watch)
    nodes = []
    for node, each in times.items():
        origins = origins_of(node)
        ops = "+".join(dict.fromkeys(origin.op for origin in reversed(origins)))
        nodes.append(NodeTime(origins[0].name or origins[0].output, ops, statistics.median(each)))
    return sorted(nodes, key=lambda node: -node.ms)[:_SLOWEST_SHOWN]
