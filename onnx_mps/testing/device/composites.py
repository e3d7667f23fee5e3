"""Operators that are one kernel on a Mac, but that other builds of torch take apart before any kernel sees them."""

from typing import Any

import torch
from torch import Tensor

from onnx_mps.testing.device.call import Call
from onnx_mps.testing.device.rules import enforce

aten = torch.ops.aten


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_traced(x):
        enforce("linear", Call(aten.linear.default, (x, weight, bias), {}, [x, weight]))
        # A Mac's kernel meets neither the rules for empty products nor those for bmm.
        if x.numel() == 0 and weight.dim() == 2:
            product = (x.unsqueeze(-2) * weight).sum(-1)
            return product if bias is None else product + bias
        if x.dim() > 2:
            x = x.contiguous()
    return aten.linear.default._op_dk(torch.DispatchKey.CompositeImplicitAutograd, x, weight, bias)


def attention(*args: Any, **kwargs: Any) -> Tensor:
    """One fused kernel for inference, plain operators for gradients or dropout, as on a Mac."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    call = Call(aten.scaled_dot_product_attention.default, args, kwargs, tensors)
    enforce("scaled_dot_product_attention", call)
    if not call.query.dtype == call.key.dtype == call.value.dtype:
        raise RuntimeError("virtual mps: query, key and value must have the same dtype")
    if not (call.dropout_p or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))):
        return aten._scaled_dot_product_attention_math_for_mps(*args, **kwargs)[0]
    mask = call.attn_mask
    if mask is not None and mask.dtype == torch.bool:
        bias = torch.zeros_like(mask, dtype=call.x.dtype).masked_fill(~mask, -torch.inf)
        args = (*args[:3], bias, *args[4:])
    return aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def _is_traced(x: Tensor) -> bool:
    """Looking at a traced tensor's sizes would fix them in the trace."""
    return type(x) not in (Tensor, torch.nn.Parameter)
