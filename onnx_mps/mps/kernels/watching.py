"""Whether something in torch is following the calls, and so would miss a shader that is launched directly.

These questions are asked before every launch. torch's public wrappers around them cost as much as the launch does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._C import (
    _are_functorch_transforms_active,
    _get_function_stack_at,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_autocast_enabled,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, has_torch_function


class Recording(TorchFunctionMode):
    """The base of our own recorder. Launches are shown to it, so it is the one mode that changes no path."""


def is_recording() -> bool:
    return _len_torch_function_stack() == 1 and isinstance(_get_function_stack_at(0), Recording)


def is_watched(arguments: Sequence[Any]) -> bool:
    """Under a compiler, a tracer, a transform or a mode, or with a subclass of Tensor among the arguments."""
    return bool(
        is_compiling()
        or (has_torch_function(arguments) and not is_recording())
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_autocasting() -> bool:
    """On any device. In torch 2.14 the first answer leaves mps out."""
    return _is_any_autocast_enabled() or is_autocast_enabled("mps")


def is_plain_inference(x: Any) -> bool:
    """On mps, without gradients, autocast or anything watching: where a shader may stand in for a layer."""
    return not is_grad_enabled() and x.is_mps and not (is_watched((x,)) or is_autocasting())


def is_transformed() -> bool:
    """Inside `torch.vmap`, `torch.func.grad` or forward-mode AD, which only torch's own operators can serve."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0
