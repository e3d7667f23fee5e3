"""Makes a caller's `inputs_embeds` mean what they do in the original.

A graph that takes ids gets them in place of its embedding layer's result. The original may take them at a later point:
Marian's encoder scales only the rows that it has looked up itself.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.original import dry_run


def adapt_embeddings(model: Any, given: dict[str, Any], are_own: bool) -> None:
    """Take out of the given embeddings the factor that the graph will apply and the original would not.

    are_own: `generate` has made them with the folder's graph for the embedding.
    """
    runner, has_two_parts = model._onnx_runner, {"encoder", "model"} <= set(model._onnx_shell.parts)
    # An encoder-decoder hands `inputs_embeds` to its encoder, which comes here itself.
    name = "decoder_inputs_embeds" if has_two_parts else "inputs_embeds"
    if given.get(name) is None:
        return
    shell = model.get_decoder() if has_two_parts else model
    if "inputs_embeds" in runner.feeder_under(shell._onnx_shell).inputs:
        factor = None if runner.scales_embeddings and not are_own else 1.0
    else:
        if (key := ("embedding factor", shell._onnx_shell.path)) not in runner._answers:
            runner._answers[key] = _factor_for_ids(runner._original(shell), given[name], runner.scales_embeddings)
        factor = runner._answers[key]
    if factor is None:
        refuse_embeddings(model)
    given[name] = given[name] if factor == 1 else given[name] / factor


def refuse_embeddings(model: nn.Module) -> None:
    raise InputError(
        f"inputs_embeds is not available, because {type(model).__name__} scales its token embeddings, and the file "
        "does that at another place than the original. Pass input_ids, and use LoRA in place of prompt tuning."
    )


def _factor_for_ids(original: Any, embeddings: Tensor, is_scaled: bool) -> float | None:
    """By how much more the original scales the rows that it looks up than those that it is given. None if unknown.

    is_scaled: the graph has a scale behind its embedding layer.
    """
    ids = torch.empty(embeddings.shape[:-1], dtype=torch.long, device="meta")
    rows, looked_up, given = torch.empty(embeddings.shape, device="meta"), _Factors(), _Factors()
    given.watched.append(rows)
    with suppress(Exception):  # what has been found before the code needs a tensor's values still holds
        layer = original.get_input_embeddings()
        if is_scaled and type(layer) is not nn.Embedding:  # the original's layer scales, and ours does not
            return None
        with layer.register_forward_hook(lambda *call: looked_up.watched.append(call[-1])), looked_up:
            dry_run(original, {"input_ids": ids})
    with suppress(Exception), given:
        dry_run(original, {"inputs_embeds": rows})
    if not (looked_up.is_complete and given.is_complete):
        return None if is_scaled else 1.0
    if looked_up.found == given.found:
        return 1.0
    return looked_up.found[0] if looked_up.found and looked_up.found[1:] == given.found else None


class _Factors(TorchFunctionMode):
    """Notes what the watched tensors are scaled by, up to the first product with a matrix. None is for a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: list[Tensor] = []
        self.found: list[float | None] = []
        self.is_complete = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        if self.watched and name in ("linear", "addmm", "conv1d"):
            self.is_complete = True
            raise StopIteration
        result = function(*arguments, **(keywords or {}))
        if arguments and any(arguments[0] is each for each in self.watched):
            if name in ("mul", "rmul", "div", "truediv"):
                self.found.append(arguments[1] if "mul" in name and isinstance(arguments[1], int | float) else None)
            if name in ("mul", "rmul", "div", "truediv", "to", "masked_fill"):
                self.watched.append(result)
        return result
