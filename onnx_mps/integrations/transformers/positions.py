"""Asks the original how it numbers the tokens of a padded row, which a graph's inputs do not show."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from onnx_mps.integrations.transformers.original import build_original, class_for_task
from onnx_mps.torch_internals import pytree

_LOOKUPS = (F.embedding, Tensor.index_select, Tensor.__getitem__)
_PRODUCTS = (F.linear, torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Numbering(NamedTuple):
    """What a model does if it is given no `position_ids`. One with relative positions, as Llama has, does neither.

    counts_padding: it adds a vector for each column's number, as GPT-2 does, so padding on the left moves the tokens.
    first: it numbers only the real tokens, from this number on, as OPT and RoBERTa do.
    """

    counts_padding: bool = False
    first: int | None = None


def find_numbering(config: PreTrainedConfig) -> Numbering:
    """Compare the rows that the original looks up by itself with those for positions that it is given."""
    try:
        backbone = build_original(class_for_task(config, [""]), config)  # type: ignore[arg-type]
    except Exception:  # there is no such class, or it needs settings that the folder does not have
        return Numbering()
    mask = torch.tensor([[0, 0, 1, 1]], device="cpu")
    given = {"input_ids": mask + (getattr(config, "pad_token_id", None) or 0), "attention_mask": mask}
    by_itself, at_two = _start(backbone, given), _start(backbone, given | {"position_ids": 0 * mask + 2})
    if by_itself.states is None or at_two.states is None or by_itself.states.equal(at_two.states):
        return Numbering()
    for own, other in zip(by_itself.rows, at_two.rows):
        if own.numel() == other.numel() == mask.numel() and not own.equal(other):
            padding, more_padding, first, second = (own - other + 2).tolist()  # a table may have an offset
            return Numbering(first=first) if padding == more_padding and first < second else Numbering(True)
    return Numbering()


def _start(backbone: Any, given: dict[str, Tensor]) -> _Start:
    with torch.no_grad(), suppress(Exception), _Start() as start:
        backbone(**{name: x.clone() for name, x in given.items()})
    return start


class _Start(TorchFunctionMode):
    """Runs a model with made-up weights, and stops it at its first product with one.

    rows: those that it has looked up in each table.
    states: the input of that product. The angles of a rotary embedding have no part in it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[Tensor] = []
        self.states: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        if function in _PRODUCTS and tensors[-1].ndim < 3:
            self.states = tensors[function is torch.addmm]
            raise StopIteration
        arguments, keywords = pytree.tree_map_only(Tensor, _ones_for_meta, (arguments, keywords or {}))
        result, rows = function(*arguments, **keywords), [x.flatten() for x in tensors if x.dtype == torch.long]
        if function in _LOOKUPS and len(rows) == 1 and result.is_floating_point():
            self.rows += rows
            columns = torch.arange(result.numel() // len(rows[0]), device="cpu")
            return torch.outer(rows[0], columns).sin().reshape(result.shape).to(result.dtype)
        return result


def _ones_for_meta(x: Tensor) -> Tensor:
    return torch.ones((), dtype=x.dtype, device="cpu").expand(x.shape) if x.is_meta else x
