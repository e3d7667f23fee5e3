"""An index out of range, as a Mac treats it: the operator returns normally, and the next wait raises."""

from typing import Any

import torch
from torch import Tensor

from onnx_mps.testing.device import stream

# These take the data, an axis and indices, which may not be negative. The value starts the kernel's message.
ALONG_AXIS = {"gather": "gather: ", "scatter": "scatter: ", "scatter_add": "scatter: ", "scatter_reduce": "scatter: ",
              "index_select": "", "index_add": ""}  # fmt: skip
SUBSCRIPTS = {"index", "_index_put_impl"}


def clamp_bad_indices(operator: str, args: list[Any]) -> None:
    """Report the first bad index among the CPU arguments, and put valid ones in their place."""
    operator = operator.removesuffix("_")
    if operator in ALONG_AXIS:
        data, axis, indices = args[:3]
        size = data.shape[axis] if data.dim() else 1
        args[2] = _clamped(indices, 0, size, ALONG_AXIS[operator] + "index {} is out of bounds for dimension with")
    elif operator in SUBSCRIPTS:
        data, axis, subscripts = args[0], 0, []
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and axis < data.dim():
                size = data.shape[axis]
                indices = _clamped(indices, -size, size, f"index {{}} is out of bounds for dimension {axis} with")
            subscripts.append(indices)
            axis += indices.dim() if is_mask else 1
        args[1] = subscripts


def _clamped(indices: Tensor, lowest: int, size: int, complaint: str) -> Tensor:
    if size == 0 or indices.numel() == 0 or indices.is_floating_point():
        return indices  # torch refuses these on the host
    valid = indices.clamp(lowest, size - 1)
    if torch.equal(valid, indices):
        return indices
    stream.report(f"{complaint.format(indices[valid != indices][0].item())} size {size}")
    return valid
