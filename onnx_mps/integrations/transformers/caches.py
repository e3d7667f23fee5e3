"""Moves keys and values between transformers' cache object and a graph's inputs and outputs, without copying."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from onnx_mps.errors import InputError, UnsupportedError
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.nn.calling import Port

_PAST_KEY = re.compile(r"past_key_values\.(\d+)\.(decoder\.|encoder\.)?key")


class _Layer(NamedTuple):
    """The names of one layer's keys and values in the graph, and what an empty cache is for each."""

    past: tuple[str, str]
    present: tuple[str, str]
    empty: tuple[tuple[int, int, torch.dtype], ...]  # heads, their size, and the type


class CachePorts:
    """The inputs and outputs of a graph that are its cache. False if it has none."""

    def __init__(self, inputs: Mapping[str, Port], outputs: Sequence[str], config: PreTrainedConfig) -> None:
        self.own: list[_Layer] = []  # self-attention
        self.cross: list[_Layer] = []  # attention to the encoder
        for match in sorted(filter(None, map(_PAST_KEY.fullmatch, inputs)), key=lambda match: int(match[1])):
            past = (match[0], match[0].removesuffix("key") + "value")
            present = (past[0].replace("past_key_values", "present"), past[1].replace("past_key_values", "present"))
            if past[1] not in inputs or not set(present) <= set(outputs):
                raise UnsupportedError([f"the cache's input {past[0]!r} lacks its values or its outputs {present}"])
            layer = _Layer(past, present, tuple(_empty(inputs[name], config) for name in past))
            (self.cross if match[2] == "encoder." else self.own).append(layer)

    def __bool__(self) -> bool:
        return bool(self.own)

    def new_cache(self) -> Cache:
        return EncoderDecoderCache(DynamicCache(), DynamicCache()) if self.cross else DynamicCache()

    def read(self, cache: Cache | None, batch: int, device: torch.device) -> dict[str, Tensor]:
        """The graph's inputs. Before the first step they have no rows."""
        if cache is None or not cache.get_seq_length():
            sizes = {name: size for layer in self.own + self.cross for name, size in zip(layer.past, layer.empty)}
            empty = {
                (heads, width, dtype): torch.empty(batch, heads, 0, width, dtype=dtype, device=device)
                for heads, width, dtype in set(sizes.values())
            }
            return {name: empty[size] for name, size in sizes.items()}
        feeds = {}
        for layers, part in self._parts(cache):
            if len(part.layers) != len(layers) or any(type(layer) is not DynamicLayer for layer in part.layers):
                raise InputError(f"The cache must have {len(layers)} layers that each keep all their keys and values.")
            for ports, layer in zip(layers, part.layers):
                feeds[ports.past[0]], feeds[ports.past[1]] = layer.keys, layer.values
        return feeds

    def write(self, cache: Cache, results: Mapping[str, Tensor]) -> None:
        """Store the graph's outputs. Only the first step's results for the encoder mean anything."""
        parts = self._parts(cache)
        if cache.get_seq_length():
            del parts[1:]
        else:
            # transformers makes some layers drop what leaves a sliding window, but a graph expects every position.
            for layers, part in parts:
                part.layers[:] = [DynamicLayer() for _ in layers]
            if self.cross:
                cache.is_updated = dict.fromkeys(range(len(self.cross)), True)
        for layers, part in parts:
            for ports, layer in zip(layers, part.layers):
                layer.keys, layer.values = results[ports.present[0]], results[ports.present[1]]
                if not layer.is_initialized:
                    layer.is_initialized, layer.device = True, layer.keys.device

    def _parts(self, cache: Cache) -> list[tuple[list[_Layer], DynamicCache]]:
        parts = [(self.own, cache)]
        if isinstance(cache, EncoderDecoderCache):
            parts = [(self.own, cache.self_attention_cache), (self.cross, cache.cross_attention_cache)]
        elif self.cross:
            raise InputError(f"An encoder-decoder's cache must be an EncoderDecoderCache, not {type(cache).__name__}.")
        for _, part in parts:
            if not isinstance(part, DynamicCache) or part.offloading:
                raise InputError("The graph grows its own cache, so only a DynamicCache without offloading will do.")
        return parts


def _empty(port: Port, config: PreTrainedConfig) -> tuple[int, int, torch.dtype]:
    """Some exporters leave the number of heads, or their size, to the configuration."""
    if port.shape is None or len(port.shape) != 4 or isinstance(port.shape[2], int):
        raise UnsupportedError(
            [f"the cache's input {port.name!r} is {port.description}, not [batch, heads, any length, head size]"]
        )
    _, heads, _, width = port.shape
    if not isinstance(heads, int):
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if not isinstance(width, int):
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return heads, width, TORCH_TYPES[port.onnx_type or 1]
