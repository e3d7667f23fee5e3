"""Moves keys, values and other state between transformers' cache object and a graph, without copying."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from onnx import GraphProto
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer

from onnx_mps.errors import InputError, UnsupportedError
from onnx_mps.importer.protos import walk
from onnx_mps.integrations.transformers.padding import spread
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.nn.calling import Port

_PAST_KEY = re.compile(r"past_key_values\.(\d+)\.(decoder\.|encoder\.)?key")
_PAST = re.compile(r"^past(_key_values)?")
_SPARE_ROWS = 128


class AttentionNodes(NamedTuple):
    """What a graph's GroupQueryAttention nodes expect of their caller.

    counts_tokens: they learn each row's length by summing the mask, and so cannot skip padding. See `padding`.
    windows: by the name of a past input, the least rows of a cache that is a buffer for a sliding window.
    """

    counts_tokens: bool
    windows: dict[str, int]

    @classmethod
    def of(cls, graph: GraphProto) -> AttentionNodes:
        counts_tokens, windows = False, dict[str, int]()
        sums: set[str] = set()  # and what is computed from them
        for node in walk(graph.node):
            if node.op_type == "GroupQueryAttention":
                counts_tokens |= not sums.isdisjoint(node.input[5:6])
                attributes = {attribute.name: attribute.i for attribute in node.attribute}
                if attributes.get("sliding_window_cache"):
                    windows |= dict.fromkeys(node.input[3:4], attributes.get("local_window_size", 1))
            elif node.op_type == "ReduceSum" or not sums.isdisjoint(node.input):
                sums.update(node.output)
        return cls(counts_tokens, windows)


class _Layer(NamedTuple):  # pickles name it
    """The names of one layer's keys and values in the graph, and what an empty cache is for each."""

    past: tuple[str, str]
    present: tuple[str, str]
    empty: tuple[tuple[int, int, torch.dtype], ...]  # heads, their size, and the type
    window: int  # 0 unless the graph expects a buffer of at least that many rows


class _State(NamedTuple):
    """The names of a convolution's or a recurrence's state in the graph, and its sizes behind the batch."""

    past: str
    present: str
    sizes: tuple[int, ...]
    dtype: torch.dtype


class StateLayer(DynamicLayer):
    """The last layer of a hybrid decoder's cache, which has the states of all its convolutions and recurrences."""

    is_croppable = False

    def __init__(self, states: dict[str, Tensor], length: int) -> None:
        super().__init__()
        self.states, self.length = states, length

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        self.states, self.length = {}, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise InputError("This decoder has a state that sums up its tokens, so its cache cannot go back.")

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_rows(lambda state: state.index_select(0, beam_idx.to(state.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_rows(lambda state: state.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_rows(lambda state: state[indices])

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        self.states = {name: change(state) for name, state in self.states.items()}


class BufferLayer(DynamicLayer):
    """A layer whose tensors have more rows than tokens.

    A graph drops old tokens from such a buffer once it is full. We enlarge it before then, so that going back a few
    tokens stays possible, as it is in every other layer.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def get_seq_length(self) -> int:
        return self.length if self.is_initialized else 0

    def crop(self, tokens_to_remove: int) -> None:
        self.length -= abs(tokens_to_remove)


class CachePorts:
    """The inputs and outputs of a graph that are its cache. False if it has none."""

    def __init__(
        self,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        config: PreTrainedConfig,
        windows: Mapping[str, int],
    ) -> None:
        self.own: list[_Layer] = []  # self-attention
        self.cross: list[_Layer] = []  # attention to the encoder
        for match in sorted(filter(None, map(_PAST_KEY.fullmatch, inputs)), key=lambda match: int(match[1])):
            past = (match[0], match[0].removesuffix("key") + "value")
            present = (past[0].replace("past_key_values", "present"), past[1].replace("past_key_values", "present"))
            if past[1] not in inputs or not set(present) <= set(outputs):
                raise UnsupportedError([f"the cache's input {past[0]!r} lacks its values or its outputs {present}"])
            layer = _Layer(
                past, present, tuple(_empty_size(inputs[name], config) for name in past), windows.get(past[0], 0)
            )
            (self.cross if match[2] == "encoder." else self.own).append(layer)
        self._windowed = [layer for layer in self.own if layer.window]
        self.states: list[_State] = []
        for name in sorted(inputs.keys() - self.inputs):
            if name.startswith("past") and (output := outputs.get(_PAST.sub("present", name))):
                self.states.append(_State(name, _PAST.sub("present", name), *_state_size(inputs[name], output)))

    def __bool__(self) -> bool:
        return bool(self.own or self.states)

    @property
    def inputs(self) -> set[str]:
        return {name for layer in self.own + self.cross for name in layer.past} | {each.past for each in self.states}

    def new_cache(self) -> Cache:
        return EncoderDecoderCache(DynamicCache(), DynamicCache()) if self.cross else DynamicCache()

    def lacks_encoder(self, cache: Any) -> bool:
        """Whether the cache has tokens, but not the encoder's keys and values."""
        is_pair = self.cross and isinstance(cache, EncoderDecoderCache)
        return bool(is_pair and cache.get_seq_length() and not cache.cross_attention_cache.get_seq_length())

    def read(self, cache: Cache | None, batch: int, new_tokens: int, device: torch.device) -> dict[str, Tensor]:
        """The graph's inputs for a step."""
        past = 0 if cache is None else int(cache.get_seq_length())
        feeds = self._stored(cache) if cache is not None and past else self._empty(batch, device)
        for layer in self._windowed:
            rows = max(past + new_tokens, layer.window)
            for name in layer.past:
                if (held := feeds[name].shape[2]) < rows:
                    feeds[name] = pad_constant(feeds[name], (0, 0), (rows + _SPARE_ROWS - held, 0))
        return feeds

    def _empty(self, batch: int, device: torch.device) -> dict[str, Tensor]:
        sizes = {name: size for layer in self.own + self.cross for name, size in zip(layer.past, layer.empty)}
        empty = {
            (heads, width, dtype): torch.empty(batch, heads, 0, width, dtype=dtype, device=device)
            for heads, width, dtype in set(sizes.values())
        }
        states = {each.past: torch.zeros(batch, *each.sizes, dtype=each.dtype, device=device) for each in self.states}
        return {name: empty[size] for name, size in sizes.items()} | states

    def _stored(self, cache: Cache) -> dict[str, Tensor]:
        feeds: dict[str, Any] = {}
        for layers, part in self._parts(cache):
            held = part.layers
            if self.states and layers is self.own:
                if not isinstance(held[-1], StateLayer):
                    raise InputError("This decoder can only go on from a cache that it has filled itself.")
                feeds |= held[-1].states
                held = held[:-1]
            if len(held) != len(layers) or any(type(layer) not in (DynamicLayer, BufferLayer) for layer in held):
                raise InputError(f"The cache must have {len(layers)} layers that each keep all their keys and values.")
            for ports, layer in zip(layers, part.layers):
                feeds[ports.past[0]], feeds[ports.past[1]] = layer.keys, layer.values
        return feeds

    def write(self, cache: Cache, results: Mapping[str, Tensor], length: int) -> None:
        """Store the graph's outputs, which hold `length` tokens. Those for the encoder count only at the first step."""
        parts = self._parts(cache)
        if cache.get_seq_length():
            del parts[1:]
        else:
            # transformers makes some layers drop what leaves a sliding window, but a graph expects every position.
            for layers, part in parts:
                part.layers[:] = [DynamicLayer() for _ in layers]
            if isinstance(cache, EncoderDecoderCache):
                cache.is_updated = dict.fromkeys(range(len(self.cross)), True)
        for layers, part in parts:
            for index, (ports, layer) in enumerate(zip(layers, part.layers)):
                if ports.window:
                    part.layers[index] = layer = BufferLayer(length)
                layer.keys, layer.values = results[ports.present[0]], results[ports.present[1]]
                if not layer.is_initialized:
                    layer.is_initialized, layer.device = True, layer.keys.device
        if self.states:
            states = {each.past: results[each.present] for each in self.states}
            parts[0][1].layers[len(self.own) :] = [StateLayer(states, length)]

    def write_rows(self, cache: Cache, rows: Sequence[Cache], columns: Sequence[Tensor], length: int) -> None:
        """Fill an empty cache from those of single rows, whose tokens go to their `columns`."""
        stored = [self._stored(row) for row in rows]
        results = {each.present: torch.cat([row[each.past] for row in stored]) for each in self.states}
        for layer in self.own:
            for past, present in zip(layer.past, layer.present):
                results[present] = spread([row[past] for row in stored], columns, 2, length)
        self.write(cache, results, length)

    def _parts(self, cache: Cache) -> list[tuple[list[_Layer], Any]]:
        parts = [(self.own, cache)]
        if isinstance(cache, EncoderDecoderCache):
            parts = [(self.own, cache.self_attention_cache), (self.cross, cache.cross_attention_cache)]
        elif self.cross:
            raise InputError(f"An encoder-decoder's cache must be an EncoderDecoderCache, not {type(cache).__name__}.")
        for _, part in parts:
            if not isinstance(part, DynamicCache) or part.offloading:
                raise InputError("The graph grows its own cache, so only a DynamicCache without offloading will do.")
        return parts


def _state_size(past: Port, present: Port) -> tuple[tuple[int, ...], torch.dtype]:
    """A state's sizes behind the batch, and its dtype. They never change, and its input or output declares them."""
    declared = zip((past.shape or ())[1:], (present.shape or past.shape or ())[1:])
    sizes = tuple(size for pair in declared for size in [each for each in pair if isinstance(each, int)][:1])
    if not past.shape or len(sizes) != len(past.shape) - 1:
        raise UnsupportedError([f"the state {past.name!r} is {past.description}, which does not give its sizes"])
    return sizes, TORCH_TYPES[past.onnx_type or 1]


def _empty_size(port: Port, config: PreTrainedConfig) -> tuple[int, int, torch.dtype]:
    """The heads, head size and dtype of an empty cache. Some exporters leave the first two to the configuration."""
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
