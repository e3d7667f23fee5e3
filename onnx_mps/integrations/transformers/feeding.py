"""Calls a graph with transformers' arguments: supplies the inputs that the caller left out, and keeps the cache."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.attention_nodes import AttentionNodes
from onnx_mps.integrations.transformers.caches import CachePorts
from onnx_mps.integrations.transformers.padding import Packing
from onnx_mps.integrations.transformers.split_decoders import SWITCH
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.nn.module import OnnxModule

PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
# Their old exports number the positions themselves, padding included, and learn a vector for each.
_LEARNED_POSITIONS = ("gpt2", "gpt_neo", "gpt_bigcode")


class Feeder:
    """What a module's inputs and outputs mean. It holds no tensors and not the module.

    names: the usual name of each input or output that the graph calls otherwise.
    """

    def __init__(
        self, module: OnnxModule, config: PreTrainedConfig, names: Mapping[str, str], attention: AttentionNodes
    ) -> None:
        self.inputs = {names.get(port.name, port.name): port for port in module.onnx_inputs}
        self.outputs = {names.get(port.name, port.name): port for port in module.onnx_outputs}
        windows = {names.get(name, name): rows for name, rows in attention.windows.items()}
        self.cache = CachePorts(self.inputs, list(self.outputs), config.get_text_config(decoder=True), windows)
        self.results = [name for name in self.outputs if not name.startswith("present.")]
        self.counts_tokens = attention.counts_tokens
        self.model_type = config.model_type
        logits = self.outputs.get("logits")
        self.gives_only_last_logits = bool(self.cache and logits and (logits.shape or ())[1:-1] == (1,))
        self._last_call: list[tuple[torch.Size, torch.dtype] | None] | None = None

    @property
    def needs_positions(self) -> bool:
        """Whether positions matter: a graph either takes them, or would be wrong if they were not the usual ones."""
        return "position_ids" in self.inputs or self.model_type in _LEARNED_POSITIONS

    def example(self, device: torch.device) -> tuple[Tensor | None, ...] | None:
        """Made-up inputs for the graph, with which `save_onnx` exports layers that the user has put in.

        They are shaped like those of the last call without a past. Before any call, only text can be made up.
        """
        if self._last_call is None:
            if "input_ids" not in self.inputs or "encoder_hidden_states" in self.inputs:
                return None
            feeds = {"input_ids": torch.ones(2, 3, dtype=torch.long, device=device)}
            self._supply(feeds, feeds["input_ids"], 0)
            feeds["num_logits_to_keep"] = torch.tensor(0, device="cpu")
            return tuple(map((feeds | self.cache.read(None, 2, 3, device)).get, self.inputs))
        return tuple(
            form and torch.full(form[0], name not in (SWITCH, "token_type_ids"), dtype=form[1], device=device)
            for name, form in zip(self.inputs, self._last_call)
        )

    def run(
        self,
        module: OnnxModule,
        given: Mapping[str, Any],
        cache: Cache | None = None,
        *,
        is_causal: bool = False,
        logits_to_keep: int | Tensor = 0,
    ) -> dict[str, Tensor]:
        """The graph's outputs by name, without the cache's: those go into `cache`. None in `given` is left out."""
        feeds = {name: value for name, value in given.items() if value is not None}
        tokens: Any = feeds.get("input_ids", feeds.get("inputs_embeds"))
        if cache is not None and not self.cache:
            raise InputError("This file was exported without a cache. Pass use_cache=False and no cache.")
        past = 0 if cache is None else cache.get_seq_length()
        for name in feeds.keys() - self.inputs.keys() - {"attention_mask"}:
            self._refuse_unless_redundant(name, feeds.pop(name), given.get("attention_mask"), past)
        if "attention_mask" in feeds and "attention_mask" not in self.inputs:
            _refuse_padding(feeds.pop("attention_mask"), is_causal)

        packing = None
        if isinstance(tokens, Tensor) and tokens.ndim >= 2:
            is_padded = "attention_mask" in feeds
            self._supply(feeds, tokens, past)
            if self.counts_tokens and is_padded:
                packing = Packing(feeds["attention_mask"], tokens.shape[1])
                feeds |= {name: packing.pack(feeds[name]) for name in PER_TOKEN if name in feeds}
                feeds["attention_mask"] = packing.mask
                if "position_ids" in feeds and given.get("position_ids") is None:
                    feeds["position_ids"] = packing.positions()
            feeds |= self.cache.read(cache, len(tokens), tokens.shape[1], module.device)
        if "num_logits_to_keep" in self.inputs:
            is_simple = packing is None and isinstance(logits_to_keep, int)
            feeds["num_logits_to_keep"] = torch.tensor(logits_to_keep if is_simple else 0, device="cpu")

        arguments = [feeds.get(name) for name in self.inputs]
        returned = module(*arguments)
        if not past:
            self._last_call = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in arguments]
        outputs = dict(zip(self.outputs, [returned] if len(self.outputs) == 1 else returned))
        results = {name: outputs[name] for name in self.results}
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if packing is not None and not self.gives_only_last_logits:
            results = {
                name: _unpacked(packing, given["attention_mask"], tokens, result, kept if name == "logits" else None)
                for name, result in results.items()
            }
        elif is_causal and "logits" in results:
            results["logits"] = results["logits"][:, kept]
        if cache is not None:
            self.cache.write(cache, outputs, past + tokens.shape[1])
        return results

    def _supply(self, feeds: dict[str, Any], tokens: Tensor, past: int) -> None:
        """Add transformers' defaults for the inputs that were left out."""
        shape = tokens.shape if "input_ids" in feeds else tokens.shape[:-1]
        length, device, mask = shape[-1], tokens.device, feeds.get("attention_mask")
        if mask is not None and self.cache and mask.shape != (shape[0], past + length):
            raise InputError(
                f"attention_mask must cover the {past} cached and {length} new tokens, so its shape must be "
                f"{[shape[0], past + length]}, not {list(mask.shape)}."
            )
        if port := self.inputs.get("attention_mask"):
            # transformers takes a mask of any type, and peft passes floats.
            dtype, full = TORCH_TYPES[port.onnx_type or TensorProto.INT64], (*shape[:-1], past + length)
            feeds["attention_mask"] = torch.ones(full, dtype=dtype, device=device) if mask is None else mask.to(dtype)
        if "position_ids" in self.inputs:
            if "position_ids" in feeds:
                positions = feeds["position_ids"]
            elif mask is not None and self.model_type == "opt":  # which alone skips padding by default
                positions = (mask.long().cumsum(-1) * mask.long() - 1)[:, -length:]
            else:
                positions = torch.arange(past, past + length, device=device)
            feeds["position_ids"] = positions.expand(shape) if positions.ndim <= len(shape) else positions
        if "token_type_ids" in self.inputs and "token_type_ids" not in feeds:
            feeds["token_type_ids"] = torch.zeros(shape, dtype=torch.long, device=device)
        if "encoder_attention_mask" in self.inputs and "encoder_attention_mask" not in feeds:
            encoded = feeds["encoder_hidden_states"].shape[:2]
            feeds["encoder_attention_mask"] = torch.ones(encoded, dtype=torch.long, device=device)
        if "cache_position" in self.inputs:
            feeds["cache_position"] = torch.arange(past, past + length, device=device)
        if SWITCH in self.inputs:
            feeds[SWITCH] = torch.tensor([past > 0], device="cpu")

    def _refuse_unless_redundant(self, name: str, value: Any, mask: Tensor | None, past: int) -> None:
        """An argument that the graph has no input for may be dropped only if the graph assumes the same."""
        if name == "token_type_ids" and (self.model_type == "distilbert" or not value.any()):
            return
        if name == "pixel_mask" and value.all():
            return
        if name == "position_ids":
            length = value.shape[-1]
            if (value == torch.arange(past, past + length, device=value.device)).all():
                return
            if mask is not None and self.model_type in _LEARNED_POSITIONS:
                raise InputError(
                    "This file has no input position_ids and counts padding as positions, so it cannot run a batch "
                    "that is padded on the left. Pass the prompts one by one, or export it with a newer optimum."
                )
            if mask is not None and ((value == mask.cumsum(-1)[:, -length:] - 1) | (mask[:, -length:] == 0)).all():
                return
        names = ", ".join(repr(name) for name in self.inputs if not name.startswith("past_key_values."))
        raise InputError(f"This file has no input for {name!r}. It takes {names}.")


def _refuse_padding(mask: Tensor, is_causal: bool) -> None:
    """Without a mask a decoder can still run padding on the right, which no real token looks at."""
    if not (mask[:, 1:].long() <= mask[:, :-1].long() if is_causal else mask).all():
        where = " on the left" if is_causal else ""
        raise InputError(f"This file has no input for an attention mask, so it cannot run a batch padded{where}.")


def _unpacked(packing: Packing, mask: Tensor, tokens: Any, result: Tensor, kept: slice | Tensor | None) -> Tensor:
    length = tokens.shape[1]
    if result.ndim == 3 and result.shape[1] == length:
        return packing.unpack(result) if kept is None else packing.unpack(result, kept)
    if not mask[:, -length:].all():
        raise InputError("This file does not give a result for each token, so it cannot run a padded batch.")
    return result
