"""Whether something in torch is following the calls, and so would miss a shader that is launched directly.

These questions are asked before every launch. torch's public wrappers around them cost as much as the launch does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from onnx_mps.torch_internals import are_transforms_active, dispatch_mode_count, is_forward_ad_active, is_jit_tracing


def is_watched(arguments: Sequence[Any]) -> bool:
    """Whether a compiler, a tracer, a transform, a mode or a subclass of Tensor follows a call with these arguments."""
    return bool(
        is_compiling()
        or has_torch_function(arguments)
        or are_transforms_active()
        or dispatch_mode_count()
        or is_jit_tracing()
        or is_forward_ad_active()
    )


def is_transformed() -> bool:
    """Whether this runs inside `torch.vmap`, `torch.func.grad` or forward-mode AD.

    Only torch's own operators can serve those.
    """
    return are_transforms_active() or is_forward_ad_active()
