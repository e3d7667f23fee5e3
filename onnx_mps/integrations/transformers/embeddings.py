"""Makes a caller's `inputs_embeds` mean what they do in the original.

A graph that takes ids gets them in place of its embedding layer's result. The original may take them at a later point:
Marian's encoder scales only the rows that it has looked up itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.dry_runs import DryRun

_PRODUCTS = ("linear", "addmm", "conv1d")
# While it is set, `inputs_embeds` are those that `generate` has made with the folder's graph for the embedding.
_ARE_OWN = ContextVar("are_own", default=False)


@contextmanager
def generating(model: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """The context of a call of `generate` with these options."""
    runner = model._onnx_runner
    if runner.scales_embeddings and "embedding" in runner.feeders and options.get("inputs_embeds") is not None:
        _refuse_embeddings(model)
    token = _ARE_OWN.set(True)
    try:
        yield
    finally:
        _ARE_OWN.reset(token)


def adapt_embeddings(model: Any, given: dict[str, Any]) -> None:
    """Take out of the given embeddings the factor that the graph will apply and the original would not."""
    runner, has_two_parts = model._onnx_runner, {"encoder", "model"} <= set(model._onnx_shell.parts)
    # An encoder-decoder hands `inputs_embeds` to its encoder, which comes here itself.
    name = "decoder_inputs_embeds" if has_two_parts else "inputs_embeds"
    if given.get(name) is None:
        return
    shell = model.get_decoder() if has_two_parts else model
    if "inputs_embeds" in runner.feeder_under(shell._onnx_shell).inputs:
        factor = None if runner.scales_embeddings and not _ARE_OWN.get() else 1.0
    else:
        if (key := ("embedding factor", shell._onnx_shell.path)) not in runner._answers:
            runner._answers[key] = _factor_for_ids(runner._original(shell), given[name], runner.scales_embeddings)
        factor = runner._answers[key]
    if factor is None:
        _refuse_embeddings(model)
    given[name] = given[name] if factor == 1 else given[name] / factor


def _refuse_embeddings(model: nn.Module) -> None:
    raise InputError(
        f"inputs_embeds is not available, because {type(model).__name__} scales its token embeddings, and the file "
        "does that at another place than the original. Pass input_ids, and use LoRA in place of prompt tuning."
    )


def _factor_for_ids(original: Any, embeddings: Tensor, is_scaled: bool) -> float | None:
    """By how much more the original scales the rows that it looks up than those that it is given. None if unknown.

    is_scaled: the graph has a scale behind its embedding layer.
    """
    unknown = None if is_scaled else 1.0
    try:
        layer = original.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return unknown
    if is_scaled and type(layer) is not nn.Embedding:  # the original's layer scales, and ours does not
        return None
    ids = torch.empty(embeddings.shape[:-1], dtype=torch.long, device="meta")
    runs = [DryRun(original, given, until=_PRODUCTS) for given in ({"input_ids": ids}, {"inputs_embeds": embeddings})]
    rows = [each.tensor for each in runs[0].passages if each.module is layer and each.is_result]
    if not rows or not all(isinstance(run.error, StopIteration) for run in runs):
        return unknown
    looked_up, given = _factors(runs[0], rows), _factors(runs[1], [runs[1].given["inputs_embeds"]])
    if looked_up == given:
        return 1.0
    return looked_up[0] if looked_up and looked_up[1:] == given else None


def _factors(run: DryRun, rows: list[Any]) -> list[float | None]:
    """What the run scales these tensors by, in turn. None is for a tensor."""
    factors, watched = [], set(map(id, rows))
    for name, arguments, _, result, _ in run.operations:
        if arguments and id(arguments[0]) in watched:
            if name in ("mul", "rmul", "div", "truediv"):
                factors.append(arguments[1] if "mul" in name and isinstance(arguments[1], int | float) else None)
            if name in ("mul", "rmul", "div", "truediv", "to", "masked_fill", "dropout"):
                watched.add(id(result))
    return factors
