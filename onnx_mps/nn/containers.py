"""The modules that hold others and have no code of their own: chains, lists and groups."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.workarounds.threads import using_device
from onnx_mps.nn import compiling
from onnx_mps.nn.checkpointing import run_checkpointed
from onnx_mps.nn.code import call_in_turn
from onnx_mps.nn.conversion import apply_to_tree
from onnx_mps.nn.exporting import is_exported_from_mps, run_on_host
from onnx_mps.nn.layers.batch_norms.layer import hand_over
from onnx_mps.nn.layers.batch_norms.loading import let_adapters_lack_them
from onnx_mps.nn.layers.quantized_training import make_copies_trainable
from onnx_mps.nn.on_mps import moving

_FROZEN = "the model was loaded with trainable=False, which fuses it into one function"
_ENTANGLED = "the file shows no call of it with clear inputs and outputs"


class AbsentModuleError(OnnxMpsError, AttributeError):
    """The original had this child, and the loaded model has not."""


class Part(nn.Module):
    """The base of all our modules above the layers. It makes sure that no edit of their children is ignored.

    _onnx_absent: the children that the original had, and that were folded or fused away.
    _onnx_is_flat: it belongs to a model that was lowered as one function.
    """

    _onnx_absent: frozenset[str] = frozenset()
    _onnx_is_flat = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with moving(fn):
            apply_to_tree(self, fn, recurse)
        return self

    def __getattr__(self, name: str) -> Any:
        if name in self._onnx_absent:
            raise self._onnx_absence(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._onnx_check_edit(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._onnx_check_edit(name, module)
        super().add_module(name, module)

    def _onnx_absence(self, name: str) -> AbsentModuleError:
        cause = _FROZEN if self._onnx_is_flat else "it was folded or fused into the modules around it"
        return AbsentModuleError(f"The original's {name!r} is no module here: {cause}.")

    def _onnx_check_edit(self, name: str, new: object) -> None:
        if name in self._onnx_absent:
            raise self._onnx_absence(name)
        old = vars(self).get("_modules", {}).get(name)
        if isinstance(old, Group) and not _stands_in_for(new, old):
            inside = [f"{name}.{path}" for path, layer in old.named_modules() if not isinstance(layer, Group)]
            raise OnnxMpsError(
                f"{name!r} only groups its layers, since {old._onnx_cause}. A module in its place would never be "
                f"called. Replace the layers inside it one by one{f', such as {inside[-1]!r}' if inside else ''}."
            )
        # torch keeps the parametrizations of a weight in a child.
        if old is None and isinstance(new, nn.Module) and name != "parametrizations":
            self._onnx_check_addition(name)
        if isinstance(new, nn.Module):
            make_copies_trainable(new)
            let_adapters_lack_them(new)
            hand_over(old, new)

    def _onnx_check_addition(self, name: str) -> None:
        warnings.warn(f"{name!r} is a new child, so the model's own code will not call it.", stacklevel=4)


def _stands_in_for(new: object, group: Group) -> bool:
    """Whether the group's caller would reach in `new` just what it reaches now."""
    # peft's wrapper for `modules_to_save` hands out the layers of its copy.
    if getattr(new, "original_module", None) is group:
        return True
    return isinstance(new, Group | nn.ModuleList | nn.ModuleDict) and new._modules.keys() == group._modules.keys()


class Sequential(Part, nn.Sequential):
    """A chain of the original. It is torch's, except that it calls layers as the model's own code does."""

    _onnx_checkpointed = False
    _onnx_is_traceable = True
    _onnx_compiled: compiling.Compilations | None

    def __init__(self, *children: Any) -> None:
        super().__init__(*children)
        self._onnx_compiled = compiling.Compilations()

    def __getstate__(self) -> dict[str, Any]:
        """The state for pickle and copy. In place of the compiled code, it says only whether the chain compiles."""
        return super().__getstate__() | {"_onnx_compiled": self._onnx_compiled is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._onnx_compiled = compiling.Compilations() if state.get("_onnx_compiled", True) else None

    def forward(self, input: Any) -> Any:
        if is_exported_from_mps(self, (input,)):
            return run_on_host(self, Sequential.forward, (input,))
        with using_device(getattr(input, "is_mps", False)):
            if self._onnx_checkpointed:
                return run_checkpointed(self, Sequential._onnx_run, input)
            return self._onnx_run(input)

    def _onnx_run(self, input: Any) -> Any:
        return compiling.run(self, None, call_in_turn, input, input)

    def _onnx_check_addition(self, name: str) -> None:
        """Allow any new child, since a chain calls whatever children it has."""


class LayerList(Part, nn.ModuleList):
    """A list that the model runs from first to last, so that members can be removed and added."""

    def _onnx_check_addition(self, name: str) -> None:
        """Allow any new member, since the list's caller runs whatever members it has."""


def _hook_method(register: Callable[..., Any]) -> Any:
    def method(group: Group, *args: Any, **kwargs: Any) -> Any:
        return register(group, *args, **kwargs) if group._onnx_was_never_called else group._refuse()

    return method


class Group(Part):
    """A module of the original that only holds its children here. It refuses all that needs a call of it.

    _onnx_was_never_called: nor did the original call it. It then takes hooks, as the original's does, since tools put
        one on every module.
    """

    _onnx_was_never_called = False

    @property
    def _onnx_cause(self) -> str:
        return _FROZEN if self._onnx_is_flat else _ENTANGLED

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OnnxMpsError(
            f"This module only groups its layers and is never called, since {self._onnx_cause}. Use one of the "
            "modules inside it, or get any value of the graph with onnx_mps.load(path, outputs=[...])."
        )

    forward = compile = _refuse
    register_forward_hook = _hook_method(nn.Module.register_forward_hook)
    register_forward_pre_hook = _hook_method(nn.Module.register_forward_pre_hook)
    register_backward_hook = _hook_method(nn.Module.register_backward_hook)
    register_full_backward_hook = _hook_method(nn.Module.register_full_backward_hook)
    register_full_backward_pre_hook = _hook_method(nn.Module.register_full_backward_pre_hook)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            self._refuse()
        super().__setattr__(name, value)


class Numbered(Part):
    """Indexing and slicing for a module whose children are numbered, and whose caller runs each by its number."""

    _onnx_is_chain = False

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._modules[self._onnx_name_at(index)]
        children: Any = list(self._modules.items())[index]
        if self._onnx_is_chain:
            return Sequential(OrderedDict(children))
        part = GroupList()
        part._onnx_is_flat = self._onnx_is_flat
        part._modules.update((str(number), child) for number, (_, child) in enumerate(children))
        return part

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, self._onnx_name_at(index), module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    def _onnx_name_at(self, index: int) -> str:
        name = list(self._modules)[index] if index < 0 else str(index)
        if name not in self._modules:
            raise IndexError(f"There is no child {index}; the children are {', '.join(self._modules)}.")
        return name

    def _onnx_check_addition(self, name: str) -> None:
        if name.isdigit():
            self._refuse_resizing()
        super()._onnx_check_addition(name)

    def _refuse_resizing(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OnnxMpsError(
            "The model calls each of these children by its number, so none can be added or removed. "
            "Replace one instead, with nn.Identity() to skip it or nn.Sequential(old, new) to add to it."
        )

    __delitem__ = __iadd__ = append = extend = insert = pop = _refuse_resizing


class GroupList(Numbered, Group, nn.ModuleList):
    """A group whose children are numbered."""
