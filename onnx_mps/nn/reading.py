"""Reads children, weights and peft's adapters off modules for a trace, and has its guard note each of them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from onnx_mps.compiler.graph import Weight
from onnx_mps.compiler.guard import Guard
from onnx_mps.compiler.rules.products import Adapter, Projection
from onnx_mps.nn.layers.dispatch import has_own_forward, is_hooked, unwrapped
from onnx_mps.nn.layers.quantized import QuantizedLinear


class Untraceable(Exception):
    """The block runs code that the compiler does not know."""


class LoraParts(NamedTuple):
    """The layers of one LoRA adapter in the order of their calls, its scale, and for DoRA the lengths of its rows."""

    dropout: Any
    down: Any
    up: Any
    scale: float
    lengths: Weight | None


class Reader:
    """Each method raises `Untraceable` if a module is not as the compiler knows it."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def child(self, module: nn.Module, path: str) -> Any:
        for step in path.split(".") if path else ():
            if (module := self._guard.child(module, step)) is None:  # type: ignore[assignment]
                raise Untraceable
        return module

    def unwrapped(self, module: nn.Module) -> Any:
        """The module, or the one that peft's wrapper for `modules_to_save` passes its calls on to."""
        if (inner := unwrapped(module)) is not module:
            self._guard.require(lambda: unwrapped(module) is inner)
        return inner

    def weight(self, module: nn.Module, name: str) -> Any:
        """A parameter or buffer, or None if its place is empty. Pruning and parametrisations compute theirs."""
        table = self._guard.attribute(module, "_parameters" if name in module._parameters else "_buffers")
        if name not in table:
            raise Untraceable
        weight = self._guard.weight(table, name)
        # A subclass, such as a quantiser's, has its own idea of what a layer does with it.
        if weight and type(table[name]) not in (nn.Parameter, Tensor):
            raise Untraceable
        return weight

    def stored(self, layer: Any) -> tuple[Any, ...]:
        """The tensors of a quantised layer."""
        return tuple(self.weight(layer, name) for name in layer.stored_names())

    def projection(self, layer: Any) -> Projection:
        if type(layer) is QuantizedLinear:
            return Projection(self.stored(layer), layer.product)
        return Projection((self.weight(layer, "weight"), self.weight(layer, "bias")))

    def adapters(self, layer: Any) -> list[LoraParts]:
        """The adapters that are at work in a LoRA layer of peft."""
        if (layer.disable_adapters and layer.merged) or not getattr(layer, "cast_input_dtype_enabled", True):
            raise Untraceable
        names = [] if layer.disable_adapters or layer.merged else layer.active_adapters
        return [self._parts(layer, name) for name in names if self._guard.child(self.child(layer, "lora_A"), name)]

    def adapted(self, layer: Any, parts: LoraParts) -> Projection:
        """A linear layer with one adapter that has no bias."""
        base = self._unhooked(layer.base_layer, nn.Linear, QuantizedLinear)
        rate = getattr(parts.dropout, "p", 0.0) * parts.dropout.training
        if rate >= 1 or getattr(parts.dropout, "inplace", False):
            raise Untraceable
        adapter = Adapter(self.weight(parts.down, "weight"), self.weight(parts.up, "weight"), parts.scale, rate)
        return self.projection(base)._replace(adapter=adapter)

    def _parts(self, layer: Any, name: str) -> LoraParts:
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d
        down, up = (self._unhooked(self._member(layer, table, name), *kinds) for table in ("lora_A", "lora_B"))
        dropout = self._unhooked(self._member(layer, "lora_dropout", name), nn.Dropout, nn.Identity)
        if not isinstance(scale := layer.scaling[name], int | float):
            raise Untraceable
        return LoraParts(dropout, down, up, scale, self._lengths(layer, name) if name in layer.lora_variant else None)

    def _lengths(self, layer: Any, name: str) -> Weight:
        base, vector = layer.base_layer, self._member(layer, "lora_magnitude_vector", name)
        is_dora = _is_pefts(type(layer.lora_variant[name]), "variants.DoraLinearVariant")
        if not (is_dora and _is_pefts(type(vector), "dora.DoraLinearLayer")) or layer.fan_in_fan_out:
            raise Untraceable
        if type(base) is QuantizedLinear and not base.is_linear_with_float_bias:
            raise Untraceable
        return self.weight(self._unhooked(vector, type(vector)), "weight")

    def _member(self, layer: nn.Module, table: str, adapter: str) -> Any:
        if (member := self._guard.child(self.child(layer, table), adapter)) is None:
            raise Untraceable
        return member

    def _unhooked(self, layer: nn.Module, *kinds: type[nn.Module]) -> Any:
        self._guard.watch(layer)
        if type(layer) not in kinds or is_hooked(layer) or not has_own_forward(type(layer)):
            raise Untraceable
        return layer


def is_lora(kind: type) -> bool:
    return any(_is_pefts(kind, f"layer.{name}") for name in ("Linear", "Conv1d", "Conv2d"))


def _is_pefts(kind: type, name: str) -> bool:
    """Whether this is a class of peft's LoRA. peft may not be installed, so its name has to do."""
    return f"{kind.__module__}.{kind.__name__}" == f"peft.tuners.lora.{name}"
