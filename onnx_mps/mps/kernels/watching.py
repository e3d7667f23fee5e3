"""Whether something in torch is following the calls, and so would miss a shader that is launched directly.

These questions are asked before every launch. torch's public wrappers around them cost as much as the launch does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import is_grad_enabled
from torch._C import _get_function_stack_at, _len_torch_function_stack
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, has_torch_function

from onnx_mps.torch_internals import are_transforms_active, dispatch_mode_count, is_forward_ad_active, is_jit_tracing
from onnx_mps.torch_internals import is_autocasting as is_autocasting


class Recording(TorchFunctionMode):
    """The base of our own recorder. Launches are shown to it, so it is the one mode that changes no path."""


def is_recording() -> bool:
    return _len_torch_function_stack() == 1 and isinstance(_get_function_stack_at(0), Recording)


def is_watched(arguments: Sequence[Any]) -> bool:
    """Under a compiler, a tracer, a transform or a mode, or with a subclass of Tensor among the arguments."""
    return bool(
        is_compiling()
        or (has_torch_function(arguments) and not is_recording())
        or are_transforms_active()
        or dispatch_mode_count()
        or is_jit_tracing()
        or is_forward_ad_active()
    )


def is_plain_inference(x: Any) -> bool:
    """On mps, without gradients, autocast or anything watching: where a shader may stand in for a layer."""
    return not is_grad_enabled() and x.is_mps and not (is_watched((x,)) or is_autocasting())


def is_transformed() -> bool:
    """Inside `torch.vmap`, `torch.func.grad` or forward-mode AD, which only torch's own operators can serve."""
    return are_transforms_active() or is_forward_ad_active()
