"""`.to()`, `.half()` and their kin, for a tree of our modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.lowering.program import Constant
from onnx_mps.nn.layers.batch_norms.identity import keeping_identities

# An attribute of a module: by name, its tensors that do not follow the model, each `ON_HOST` or `WIDE`.
PINS = "_onnx_pins"
ON_HOST = "host"  # float64, which Metal cannot hold
WIDE = "wide"  # a quantisation scale, which is often far below float16's range


def apply_to_tree(root: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """Convert a tree's tensors, as `nn.Module._apply` does.

    Here float64 stays on the host, shared tensors stay shared, and constants and scales stay exact.
    """
    if isinstance(function, _Conversion):  # an outer module has prepared it
        nn.Module._apply(root, function, recurse)
        return
    modules = list(root.modules()) if recurse else [root]
    with keeping_identities(modules):
        _convert(root, modules, function, recurse)


def _convert(root: nn.Module, modules: list[nn.Module], function: Callable[[Tensor], Tensor], recurse: bool) -> None:
    holders: dict[int, list[tuple[dict[str, Any], str]]] = defaultdict(list)
    for module in modules:
        for table in (module._parameters, module._buffers):
            for name in (name for name, tensor in table.items() if tensor is not None):
                holders[id(table[name])].append((table, name))
    nn.Module._apply(root, _Conversion(function, modules), recurse)
    for (table, name), *others in holders.values():
        for other_table, other_name in others:
            other_table[other_name] = table[name]


class _Conversion:
    """One conversion of a tree's tensors.

    It holds ids and not tensors, so that each old tensor is freed as soon as it is converted.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], modules: list[nn.Module]) -> None:
        self.function = function
        self.pins: dict[int, str] = {}
        self.variances: set[int] = set()
        self.constants: dict[int, Constant] = {}
        self.converted_constants: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}
        for module in modules:
            tensors: dict[str, Any] = module._parameters | module._buffers
            for name, pin in vars(module).get(PINS, {}).items():
                if (tensor := tensors.get(name)) is not None:
                    self.pins |= {id(each): pin for each in (tensor, tensor.grad if tensor.is_leaf else None)}
            self.variances.add(id(tensors.get("running_var")))
            if own := vars(module).get("_onnx_program"):
                self.constants |= {id(tensors[name]): constant for name, constant in own.constants.items()}

    def __call__(self, tensor: Tensor) -> Tensor:
        key = id(tensor)
        if key in self.constants:
            return self._constant(tensor, self.constants[key])
        if self.pins.get(key) == ON_HOST and tensor.dtype == torch.float64:
            return tensor
        converted = self.function(tensor)
        if converted.element_size() >= tensor.element_size():
            return converted
        stays_wide = self.pins.get(key) == WIDE or (key in self.variances and _overflows(converted))
        return tensor.to(converted.device) if stays_wide else converted

    def _constant(self, tensor: Tensor, constant: Constant) -> Tensor:
        """Convert a constant. The blocks of this tree get one tensor between them, which no copy of the model holds."""
        sample = self.function(tensor.new_empty(1))
        place = sample.device, _held_as(constant, sample.dtype)
        if (key := (id(constant), *place)) not in self.converted_constants:
            stays = place == (tensor.device, tensor.dtype)
            self.converted_constants[key] = tensor if stays else _made(constant, *place, copy=True)
        return self.converted_constants[key]


def constant_as(constant: Constant, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A constant's tensor on this device and in this dtype, which blocks share as they are built."""
    place = device, _held_as(constant, dtype)
    if (converted := constant.in_use.get(place)) is None:
        constant.in_use[place] = converted = _made(constant, *place, copy=False)
    return converted


def _held_as(constant: Constant, dtype: torch.dtype) -> torch.dtype:
    own = constant.tensor.dtype
    follows = own.is_floating_point and dtype.is_floating_point and not (constant.wide and dtype.itemsize < 4)
    return dtype if follows else own


def _made(constant: Constant, device: torch.device, dtype: torch.dtype, *, copy: bool) -> Tensor:
    """A constant's tensor, made from the file's own numbers so that `.float()` brings those back.

    A mask stays finite.
    """
    tensor = constant.tensor
    with torch.inference_mode(False):  # the module may yet be trained
        if dtype != tensor.dtype and (limits := torch.finfo(dtype)).max < torch.finfo(tensor.dtype).max:
            tensor = torch.where(tensor.isfinite(), tensor.float().clamp(limits.min, limits.max), tensor)
        return tensor.to(dtype).to(device, copy=copy)


def _overflows(variance: Tensor) -> bool:
    """Whether a variance has become infinite. As a square, it leaves float16's range long before the values do."""
    return not variance.is_meta and bool(variance.isinf().any())
