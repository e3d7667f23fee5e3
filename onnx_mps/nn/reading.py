"""Reads children, weights and peft's adapters off modules for a trace, and has its guard note each of them."""

from __future__ import annotations

from typing import Any

from torch import nn

from onnx_mps.compiler.graph import Weight
from onnx_mps.compiler.guard import Guard
from onnx_mps.compiler.rules.products import Adapter, Projection
from onnx_mps.nn.layers.dispatch import has_own_forward, is_hooked, unwrapped
from onnx_mps.nn.layers.quantized import QuantizedLinear


class Untraceable(Exception):
    """The block runs code that the compiler does not know."""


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
        return self._guard.weight(table, name)

    def stored(self, layer: Any) -> tuple[Any, ...]:
        """The tensors of a quantised layer."""
        return tuple(self.weight(layer, name) for name in layer.stored_names())

    def projection(self, layer: Any) -> Projection:
        if type(layer) is QuantizedLinear:
            return Projection(self.stored(layer), layer.product)
        return Projection((self.weight(layer, "weight"), self.weight(layer, "bias")))

    def lora(self, layer: Any) -> tuple[Projection, Weight | None]:
        """A LoRA layer of peft with at most one adapter at work, and if that is DoRA, the lengths of its rows."""
        base, names = self._unhooked(layer.base_layer, nn.Linear, QuantizedLinear), []
        if layer.disable_adapters and layer.merged:
            raise Untraceable
        if not (layer.disable_adapters or layer.merged):
            names = [name for name in layer.active_adapters if self._guard.child(self.child(layer, "lora_A"), name)]
        if not names:
            return self.projection(base), None
        name, *others = names
        if others or not getattr(layer, "cast_input_dtype_enabled", True):
            raise Untraceable
        lengths = self._lengths(layer, name) if name in layer.lora_variant else None
        return self.projection(base)._replace(adapter=self._adapter(layer, name)), lengths

    def _adapter(self, layer: Any, name: str) -> Adapter:
        down, up = (self._unhooked(self._member(layer, table, name), nn.Linear) for table in ("lora_A", "lora_B"))
        dropout = self._unhooked(self._member(layer, "lora_dropout", name), nn.Dropout, nn.Identity)
        p, scale = getattr(dropout, "p", 0.0) * dropout.training, layer.scaling[name]
        has_bias = self.weight(down, "bias") or self.weight(up, "bias")
        if has_bias or p >= 1 or getattr(dropout, "inplace", False) or not isinstance(scale, int | float):
            raise Untraceable
        return Adapter(self.weight(down, "weight"), self.weight(up, "weight"), scale, p)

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
    return _is_pefts(kind, "layer.Linear")


def _is_pefts(kind: type, name: str) -> bool:
    """Whether this is a class of peft's LoRA. peft may not be installed, so its name has to do."""
    return f"{kind.__module__}.{kind.__name__}" == f"peft.tuners.lora.{name}"
