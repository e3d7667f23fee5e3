"""Results that a graph computes on its way and has no output for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from onnx_mps.integrations.transformers.dry_runs import OutputSource, Passage, first_tensor
from onnx_mps.integrations.transformers.original import is_stock
from onnx_mps.nn.containers import Group, Part
from onnx_mps.nn.module import OnnxModule

# By path, the inputs and the result of each call of a module.
Calls = defaultdict[str, list[tuple[Any, Any]]]


@contextmanager
def recording(modules: Mapping[str, nn.Module]) -> Iterator[Calls]:
    """Record the calls that a graph makes of these modules in this context."""
    calls: Calls = defaultdict(list)

    def note(path: str, module: nn.Module, inputs: Any, result: Any) -> None:
        calls[path].append((inputs, result))

    with ExitStack() as stack:
        for path, module in modules.items():
            if (called := called_module(module)) is not None:
                stack.enter_context(called.register_forward_hook(partial(note, path)))
        yield calls


def called_module(module: Any) -> nn.Module | None:
    """The module whose hooks run when the graph passes `module`, if there is one."""
    if hasattr(module, "_onnx_shell"):
        module = next(reversed(module._onnx_shell.hidden), None)
    return None if isinstance(module, Group | OnnxModule) else module


class Taps:
    """Reads the fields of the original's output off a graph's layers, with hooks that last for one call.

    shell: the module whose output it is, from which the sources' paths start.
    """

    def __init__(self, shell: nn.Module, sources: Mapping[str, OutputSource | list[OutputSource]]) -> None:
        self._shell, self._sources = shell, sources
        self._modules: dict[str, nn.Module] = {}
        present = dict(shell.named_modules(remove_duplicate=False))
        for source in sources.values():
            for each in source if isinstance(source, list) else [source]:
                self._modules |= {place.path: present[place.path] for place in each.passages if place.path in present}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with recording(self._modules | {"": self._shell}) as self._calls:
            yield

    def results(self) -> dict[str, Any]:
        """The fields that were found whole."""
        results: dict[str, Any] = {}
        for name, source in self._sources.items():
            if not isinstance(source, list):
                results[name] = self._find(source)
                if results[name] is None:
                    results[name] = self._among_results(source)
            else:
                found = tuple(map(self._find, source))
                results[name] = None if any(x is None for x in found) else found
        return {name: result for name, result in results.items() if result is not None}

    def _find(self, source: OutputSource) -> Tensor | None:
        """The tensor at the surest of its places. Among those, later ones are behind any dropout."""

        def doubt(place: Passage) -> int:
            module = self._modules[place.path]
            if isinstance(module, Part) or hasattr(module, "_onnx_shell"):
                return 1  # a block has several inputs and results
            # Our layer may be only the core of the original's, as Gemma's embedding is without its scale.
            return 2 if place.is_result and not is_stock(place.module) else 0

        places = [place for place in reversed(source.passages) if place.call < len(self._calls[place.path])]
        for place in sorted(places, key=doubt):
            tensor = first_tensor(self._calls[place.path][place.call][place.is_result])
            if tensor is not None and tensor.ndim == len(source.shape):
                return tensor
        return None

    def _among_results(self, source: OutputSource) -> Tensor | None:
        """The one result of the shell's own block that has the rank and the width."""
        returned = [result for _, result in self._calls[""]]
        results = [x for result in returned for x in (result if isinstance(result, tuple) else [result])]
        alike = [x for x in results if isinstance(x, Tensor) and x.ndim == 2 and x.shape[1:] == source.shape[1:]]
        return alike[0] if len(alike) == 1 else None
