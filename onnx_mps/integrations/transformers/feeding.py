"""Calls a graph with transformers' arguments: supplies the inputs that the caller left out, and keeps the cache."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.caches import AttentionNodes, CachePorts
from onnx_mps.integrations.transformers.padding import PER_TOKEN, Packing, ends_with_padding
from onnx_mps.integrations.transformers.partial_runs import Head, find_head, without_inputs
from onnx_mps.integrations.transformers.positions import Numbering, find_numbering
from onnx_mps.integrations.transformers.split_decoders import SWITCH
from onnx_mps.integrations.transformers.taps import Taps
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.nn.module import OnnxModule

_EMBEDDINGS = ("word_embeddings", "embed_tokens", "wte", "shared", "embed_in", "tok_embeddings", "embed")
_SUPPLIED = (SWITCH, "cache_position", "num_logits_to_keep", "encoder_hidden_states", "encoder_attention_mask")
_NUMBERED = re.compile(r"(\w+)\.\d+")


class Feeder:
    """Calls one graph's module, and knows what its inputs and outputs mean.

    names: the usual name of each input or output that the graph calls otherwise.
    """

    def __init__(
        self, module: OnnxModule, config: PreTrainedConfig, names: Mapping[str, str], attention: AttentionNodes
    ) -> None:
        self.module = module
        self.inputs = {names.get(port.name, port.name): port for port in module.onnx_inputs}
        self.outputs = {names.get(port.name, port.name): port for port in module.onnx_outputs}
        windows = {names.get(name, name): rows for name, rows in attention.windows.items()}
        self.cache = CachePorts(self.inputs, self.outputs, config.get_text_config(decoder=True), windows)
        self.results = [name for name in self.outputs if not name.startswith("present")]
        self.counts_tokens = attention.counts_tokens
        self.config = config
        logits = self.outputs.get("logits")
        self.gives_only_last_logits = bool(self.cache and logits and (logits.shape or ())[1:-1] == (1,))
        self._last_call: list[tuple[torch.Size, torch.dtype] | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("_head", "_without_inputs", "_numbering")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    @property
    def user_inputs(self) -> list[str]:
        """The inputs that a caller may pass by their names."""
        return [name for name in self.inputs if name not in _SUPPLIED and name not in self.cache.inputs]

    @property
    def needs_positions(self) -> bool:
        """Whether positions matter: a graph either takes them, or would be wrong if they were not the usual ones."""
        return "position_ids" in self.inputs or self._numbering.counts_padding

    @cached_property
    def _numbering(self) -> Numbering:
        return find_numbering(self.config.get_text_config(decoder=True))

    @property
    def has_positions_in_space(self) -> bool:
        """Whether a decoder takes a time, a row and a column for each token."""
        return bool(self.cache and (port := self.inputs.get("position_ids")) and len(port.shape or ()) == 3)

    def gives(self, kind: str) -> bool:
        return any(kind in name for name in self.results)

    def embedding_path(self) -> str:
        """The path of the token embedding in the graph's module, by its usual names, or else by its size."""
        modules = self.module.named_modules()
        layers = {path.rpartition(".")[2]: path for path, layer in modules if hasattr(layer, "weight")}
        if found := next((layers[name] for name in _EMBEDDINGS if name in layers), None):
            return found
        words = getattr(self.config.get_text_config(decoder=True), "vocab_size", None)
        tables = {path: layer for path, layer in self.module.named_modules() if isinstance(layer, nn.Embedding)}
        if len(found_by_size := [path for path, table in tables.items() if table.num_embeddings == words]) == 1:
            return found_by_size[0]
        raise NotImplementedError("No layer of this file is known to be its token embedding.")

    def head(self) -> Head | None:
        """A language model's head, if the rest can run without it and nothing would miss the whole module's call."""
        module = self.module
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module) or module.onnx_graph_edited:
            return None
        return self._head if self._head and self._head.is_current() else None

    @cached_property
    def _head(self) -> Head | None:
        return find_head(self.module, list(self.outputs).index("logits"))

    @cached_property
    def _without_inputs(self) -> Callable[[tuple[int, ...]], OnnxModule]:
        return cache(partial(without_inputs, self.module))

    def example(self, with_past: bool = False) -> tuple[Tensor | None, ...] | None:
        """Made-up inputs for the graph, with which `save_onnx` exports layers that the user has put in.

        They are shaped like those of the last call without a past. Before any call, only text can be made up.

        with_past: give a decoder a cache that is not empty, as the exporter needs for a model around it.
        """
        device = self.module.device
        if with_past and self.cache:
            batch = 1 if self.counts_tokens else 2  # onnxruntime continues no larger batch by several tokens
            ids, cache = torch.ones(batch, 5, dtype=torch.long, device=device), self.cache.new_cache()
            with torch.no_grad():
                self.run({"input_ids": ids}, cache=cache)
            self._supply(feeds := {"input_ids": ids[:, :3]}, ids[:, :3], 5)
            return tuple(map((feeds | self.cache.read(cache, batch, 3, device)).get, self.inputs))
        if self._last_call is None:
            if "input_ids" not in self.inputs or not set(self.user_inputs) <= {*PER_TOKEN, "attention_mask"}:
                return None
            if "encoder_hidden_states" in self.inputs:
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
        given: Mapping[str, Any],
        *,
        cache: Cache | None = None,
        is_causal: bool = False,
        logits_to_keep: int | Tensor = 0,
        body: OnnxModule | None = None,
        taps: Taps | None = None,
        may_skip: bool = False,
    ) -> dict[str, Any]:
        """Call the graph, and give its outputs by name. Those of the cache go into `cache` instead.

        Outputs such as `attentions.0` and `attentions.1` are gathered in a tuple.

        body: runs in place of the module; see `Head`.
        taps: gives further results.
        may_skip: if inputs are missing, run what does not need them.
        """
        feeds, module = dict(given), self.module if body is None else body
        if "inputs_embeds" in feeds and "inputs_embeds" not in self.inputs:
            with self._looking_up(feeds):
                options = {"is_causal": is_causal, "logits_to_keep": logits_to_keep, "body": body, "taps": taps}
                return self.run(feeds, cache=cache, **options)  # type: ignore[arg-type]
        tokens: Any = feeds.get("input_ids", feeds.get("inputs_embeds"))
        if cache is not None and not self.cache:
            raise InputError("This file was exported without a cache. Pass use_cache=False and no cache.")
        past = 0 if cache is None else int(cache.get_seq_length())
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
                feeds |= packing.packed(feeds, "position_ids" in given)
            feeds |= self.cache.read(cache, tokens.shape[0], tokens.shape[1], module.device)
        elif feeds:
            self._supply_masks(feeds)
        if "num_logits_to_keep" in self.inputs:
            is_simple = packing is None and isinstance(logits_to_keep, int)
            feeds["num_logits_to_keep"] = torch.tensor(logits_to_keep if is_simple else 0, device="cpu")

        arguments = [feeds.get(name) for name in self.inputs]
        if may_skip and feeds and (missing := tuple(index for index, x in enumerate(arguments) if x is None)):
            module = self._without_inputs(missing)
        elif not past:
            self._last_call = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in arguments]
        if taps is None:
            returned = module(*arguments)
        else:
            with taps.listening():
                returned = module(*arguments)
        outputs = dict(zip(self.outputs, [returned] if len(self.outputs) == 1 else returned))
        results = (taps.results() if taps else {}) | _gathered({name: outputs[name] for name in self.results})
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if packing is not None:
            for name in results.keys() - ({"logits"} if self.gives_only_last_logits else set()):
                results[name] = packing.unpacked(results[name], kept if name == "logits" else slice(None))
        elif is_causal and "logits" in results and not (isinstance(kept, slice) and not logits_to_keep):
            results["logits"] = results["logits"][:, kept]
        if cache is not None:
            self.cache.write(cache, outputs, past + tokens.shape[1])
        return results

    @contextmanager
    def _looking_up(self, feeds: dict[str, Any]) -> Iterator[None]:
        """Feed a graph that only takes ids with row numbers, which its embedding looks up in `inputs_embeds`."""
        embeddings = feeds.pop("inputs_embeds")
        if "input_ids" in feeds:
            raise InputError("Pass either input_ids or inputs_embeds, not both.")
        try:
            layer = self.module.get_submodule(self.embedding_path())
        except NotImplementedError:
            raise InputError(
                "inputs_embeds is not available, because the file's token embedding is no layer."
            ) from None
        # Some graphs look for padding among the ids, so the numbers start behind its id.
        first = max(getattr(self.config, "pad_token_id", None) or 0, getattr(layer, "padding_idx", None) or 0) + 1
        rows = torch.arange(first, first + embeddings.shape[:-1].numel(), device=embeddings.device)
        feeds["input_ids"] = rows.view(embeddings.shape[:-1])
        looked_up: list[Tensor] = []

        def hold_ids(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            looked_up.append(embeddings.flatten(0, -2).to(inputs[0].device)[inputs[0] - first])
            return torch.zeros_like(inputs[0])

        with layer.register_forward_pre_hook(hold_ids), layer.register_forward_hook(lambda *_: looked_up[-1]):
            yield
        if not looked_up:
            raise InputError("inputs_embeds is not available in a model loaded with trainable=False.")

    def _supply_masks(self, feeds: dict[str, Any]) -> None:
        """Give the masks of images and sounds the graph's types, and make those that were left out."""
        main = next((feeds[name] for name in self.inputs if name in feeds and not name.endswith("mask")), None)
        for name, port in self.inputs.items():
            if name.endswith("mask") and port.onnx_type and port.shape and isinstance(main, Tensor):
                is_image = name.startswith("pixel") and main.ndim > 3
                if name in feeds:
                    feeds[name] = feeds[name].to(TORCH_TYPES[port.onnx_type])
                elif is_image or (main.ndim == 2 and "input_ids" not in self.inputs):
                    usual = (*main.shape[:-3], *main.shape[-2:]) if is_image else main.shape
                    sizes = [
                        own if axis and isinstance(own, int) else size
                        for axis, (own, size) in enumerate(zip(port.shape, usual))
                    ]
                    feeds[name] = torch.ones(sizes, dtype=TORCH_TYPES[port.onnx_type], device=main.device)

    def _supply(self, feeds: dict[str, Any], tokens: Tensor, past: int) -> None:
        """Add transformers' defaults for the inputs that were left out."""
        shape = tokens.shape if "input_ids" in feeds else tokens.shape[:-1]
        length, device, mask = shape[-1], tokens.device, feeds.get("attention_mask")
        if mask is not None and self.cache and mask.shape != (shape[0], past + length):
            raise InputError(
                f"attention_mask must cover the {past} cached and {length} new tokens, so its shape must be "
                f"{[shape[0], past + length]}, not {list(mask.shape)}."
            )
        self._supply_mask(feeds, "attention_mask", (*shape[:-1], past + length), device)
        if "position_ids" in self.inputs:
            if "position_ids" in feeds:
                positions = feeds["position_ids"]
            elif (first := self._numbering.first) is not None:
                real = tokens.new_ones(*shape[:-1], past + length, dtype=torch.long) if mask is None else mask.long()
                positions = (real.cumsum(-1) * real + first - 1)[..., -length:]
            else:
                positions = torch.arange(past, past + length, device=device)
            if self.has_positions_in_space:  # transformers puts the text's own positions before the three
                feeds["position_ids"] = (positions[-3:] if positions.ndim == 3 else positions).expand(3, *shape)
            else:
                feeds["position_ids"] = positions.expand(shape) if positions.ndim <= len(shape) else positions
        if "token_type_ids" in self.inputs and "token_type_ids" not in feeds:
            feeds["token_type_ids"] = torch.zeros(shape, dtype=torch.long, device=device)
        if "encoder_hidden_states" in feeds:
            self._supply_mask(feeds, "encoder_attention_mask", feeds["encoder_hidden_states"].shape[:2], device)
        if "cache_position" in self.inputs:
            feeds["cache_position"] = torch.arange(past, past + length, device=device)
        if SWITCH in self.inputs:
            feeds[SWITCH] = torch.tensor([past > 0], device="cpu")

    def _supply_mask(self, feeds: dict[str, Any], name: str, shape: tuple[int, ...], device: torch.device) -> None:
        """Make a mask that was left out, or give it the graph's type. peft passes floats."""
        if port := self.inputs.get(name):
            dtype, mask = TORCH_TYPES[port.onnx_type or TensorProto.INT64], feeds.get(name)
            feeds[name] = torch.ones(shape, dtype=dtype, device=device) if mask is None else mask.to(dtype)

    def _refuse_unless_redundant(self, name: str, value: Any, mask: Tensor | None, past: int) -> None:
        """Refuse an argument that the graph has no input for, unless the graph assumes that very value."""
        if (name == "token_type_ids" and not value.any()) or (name == "interpolate_pos_encoding" and not value):
            return
        if name.endswith("_mask"):
            if value.all():
                return
            raise InputError(f"This file has no input for {name!r}, so it cannot run a batch that is padded.")
        if name == "position_ids":
            length = value.shape[-1]
            if (value == torch.arange(past, past + length, device=value.device)).all():
                return
            if mask is not None and self._numbering.counts_padding:
                raise InputError(
                    "This file has no input position_ids and counts padding as positions, so it cannot run a batch "
                    "that is padded on the left. Pass the prompts one by one, or export it with a newer optimum."
                )
            if mask is not None and ((value == mask.cumsum(-1)[:, -length:] - 1) | (mask[:, -length:] == 0)).all():
                return
        names = ", ".join(repr(name) for name in self.user_inputs)
        raise InputError(f"This file has no input for {name!r}. It takes {names}.")


def _gathered(results: Mapping[str, Any]) -> dict[str, Any]:
    gathered: dict[str, Any] = {}
    for name, result in results.items():
        if "." in name and (numbered := _NUMBERED.fullmatch(name)):
            gathered[numbered[1]] = (*gathered.get(numbered[1], ()), result)
        elif result is not None:
            gathered[name] = result
    return gathered


def _refuse_padding(mask: Tensor, is_causal: bool) -> None:
    """Refuse padding for a graph without a mask. A decoder can still run it on the right, where no real token looks."""
    if not (ends_with_padding(mask) if is_causal else mask.all()):
        where = " on the left" if is_causal else ""
        raise InputError(f"This file has no input for an attention mask, so it cannot run a batch padded{where}.")
