"""Runs a segment of a model: as it is written, or from a recording once the same kind of call keeps coming."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from onnx_mps.lowering.program import ANCHORS
from onnx_mps.mps.kernels.watching import is_autocasting, is_recording, is_watched
from onnx_mps.nn.replay.guard import Guard
from onnx_mps.nn.replay.recorder import Recorder

# An attribute of a model: the `_History` of each of its segments.
HISTORIES = "_onnx_histories"
# A recording costs several calls, so a kind of call must come this often to get one.
CALLS_BEFORE_RECORDING = 8
FIRST_REPLAYED_CALL = CALLS_BEFORE_RECORDING + 2
_MOST_RECORDINGS, _MOST_COUNTED = 32, 512
_ANCHOR = ANCHORS[TensorProto.FLOAT]
_SETTINGS = (int, bool, type(None), torch.Size, torch.dtype, torch.device)


class _Recording(NamedTuple):
    function: Callable[..., tuple[Any, ...]]
    weights: list[Tensor]


class _History:
    """What one module's segment has been called with.

    recordings: by the kind of call; None where it is not replayed.
    patience: the calls of one kind that it takes to record. It grows while recordings are lost before they pay.
    """

    def __init__(self) -> None:
        self.guard: Guard | None = None
        self.recordings: dict[Hashable, _Recording | None] = {}
        self.calls: Counter[Hashable] = Counter()
        self.patience, self.replays = CALLS_BEFORE_RECORDING, 0

    def is_due(self, kind: Hashable) -> bool:
        if len(self.calls) >= _MOST_COUNTED:
            self.calls.clear()
        self.calls[kind] += 1
        return self.calls[kind] > self.patience

    def check(self, module: nn.Module) -> bool:
        """Whether the module is as the recordings found it. If not, they are dropped."""
        if self.guard is None or self.guard.holds(module):
            return True
        self.forget()
        return False

    def forget(self) -> None:
        has_paid = self.replays > CALLS_BEFORE_RECORDING * len(self.recordings) > 0
        self.patience = CALLS_BEFORE_RECORDING if has_paid else 2 * self.patience
        self.guard, self.recordings, self.calls, self.replays = None, {}, Counter(), 0


class Replayer:
    """A function of a model and a segment's inputs. Copies of the model share it, so it keeps its state in the model.

    code: runs the segment. paths: the modules and tensors that it reads from the model.
    """

    def __init__(self, code: Any, paths: tuple[str, ...]) -> None:
        self.code, self.paths = code, paths

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Replayer) and self.code.computes_as(other.code)

    def __hash__(self) -> int:
        return hash(self.code.source)

    def __call__(self, module: Any, *inputs: Any) -> tuple[Any, ...]:
        run = self.code.function
        if is_watched(inputs) or not module._buffers[_ANCHOR].is_mps or is_recording():
            return run(module, *inputs)
        histories = vars(module).setdefault(HISTORIES, {})
        history = histories.get(run) or histories.setdefault(run, _History())
        kind = None if is_autocasting() or _has_any_global_hook() else _kind_of(inputs)
        if (recording := history.recordings.get(kind)) and history.check(module):
            history.replays += 1
            return recording.function(None, *[x for x in inputs if isinstance(x, Tensor)], *recording.weights)
        if kind is not None and kind not in history.recordings and history.is_due(kind) and history.check(module):
            return self._record(module, inputs, history, kind)
        results = run(module, *inputs)
        # To let go of layers that have been replaced. The device has its work by now, and is not kept waiting.
        history.check(module)
        return results

    def _record(self, module: nn.Module, inputs: Sequence[Any], history: _History, kind: Hashable) -> tuple[Any, ...]:
        guard = history.guard = history.guard or Guard(module, self.paths)
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not guard.is_replayable or len(history.recordings) >= _MOST_RECORDINGS or _overlap(tensors, guard.tensors):
            history.forget()
            return self.code.function(module, *inputs)
        with Recorder(tensors, guard.tensors) as recorder:
            results = self.code.function(module, *inputs)
        graph = recorder.finish(results)
        history.recordings[kind] = graph and _Recording(type(self.code)(graph).function, recorder.read)
        if not any(history.recordings.values()):  # every later call would check the guard for nothing
            history.forget()
        return results


def forget_recordings(module: nn.Module) -> None:
    """They hold the module's tensors, which must be free to go when it moves."""
    vars(module).pop(HISTORIES, None)


def _kind_of(inputs: Sequence[Any]) -> Hashable | None:
    """All that the segment's work depends on besides the module. None for inputs that are never replayed."""
    kind: list[Any] = [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *_attention_switches()]
    for x in inputs:
        if type(x) is Tensor and x.layout is torch.strided:
            # Shaders read 16 bytes at a time, and copy a tensor that starts in between.
            kind += x.shape, x.stride(), x.dtype, x.is_mps, x.requires_grad, x.storage_offset() % 16
        elif type(x) in _SETTINGS:
            kind.append(x)
        elif type(x) is dict and all(type(each) is torch.dtype for each in x.values()):
            kind.append(tuple(x.items()))
        else:
            return None
    return tuple(kind)


def _attention_switches() -> tuple[Any, ...]:
    """What `sdpa_kernel` sets. The kernel that it chooses decides the strides of attention's result."""
    flags = (
        torch._C._get_math_sdp_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
    )
    return *flags, *torch._C._get_sdp_priority_order()


def _overlap(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether an input shares its memory. A recording could then not tell which of the two a call has read."""
    storages = [x.untyped_storage() for x in inputs]
    distinct = set(map(id, storages))
    return len(distinct) < len(storages) or any(id(weight.untyped_storage()) in distinct for weight in weights)
