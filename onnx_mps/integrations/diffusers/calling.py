"""Calls a graph with the arguments of the diffusers method that it was exported from."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from onnx_mps.errors import InputError
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.nn.calling import Port
from onnx_mps.nn.module import OnnxModule


class GraphCall:
    """A graph in the place of a method. Its inputs have the names of the method's parameters, or their order."""

    def __init__(self, module: OnnxModule, method: Callable[..., Any]) -> None:
        self.module = module
        parameters = list(inspect.signature(method).parameters.values())[1:]
        names = [each.name for each in parameters]
        required = [each.name for each in parameters if each.default is each.empty or each.name == names[0]]
        self.main, unnamed = names[0], [name for name in required if name not in module.input_names]
        # The first of a decoder is `z` in diffusers, and `latent_sample` in files.
        renamed = dict(zip((name for name in module.input_names if name not in names), unnamed))
        self.ports = {renamed.get(port.name, port.name): port for port in module.onnx_inputs}
        self._last_call: list[tuple[torch.Size, torch.dtype]] | None = None

    def example(self) -> tuple[Tensor, ...] | None:
        """Inputs that are shaped like those of the last call, for `save_onnx`."""
        if self._last_call is None:
            return None
        return tuple(torch.ones(shape, dtype=dtype, device=self.module.device) for shape, dtype in self._last_call)

    def __call__(self, arguments: Mapping[str, Any]) -> Tensor:
        given = _flattened(arguments)
        for name in given.keys() - self.ports.keys():
            if not (name.endswith("attention_mask") and (given[name] == 1).all()):
                raise InputError(f"This file has no input for {name!r}. It takes {', '.join(map(repr, self.ports))}.")
        if missing := [name for name in self.ports if name not in given]:
            raise InputError(f"This file needs {missing[0]!r}, which was not given.")
        if "timestep" not in self.ports:
            return self._run(given)

        port, batch = self.ports["timestep"], len(given[self.main])
        steps = _timesteps(given["timestep"], port)
        if port.shape != () and (port.shape != (1,) or (self.ports[self.main].shape or (None,))[0] == 1):
            return self._run(given | {"timestep": steps.expand(batch)})
        if len(steps) == 1 or steps.stride(0) == 0:
            return self._run(given | {"timestep": steps[0].reshape(port.shape)})
        if len(steps) != batch:
            raise InputError(f"Got {len(steps)} timesteps for a batch of {batch}.")
        # Training draws a timestep for each sample, and this file cannot be made to take more than one.
        samples = (
            {name: x[i : i + 1] if x.shape[:1] == (batch,) else x for name, x in given.items() if name != "timestep"}
            for i in range(batch)
        )
        return torch.cat([self._run(x | {"timestep": step.reshape(port.shape)}) for x, step in zip(samples, steps)])

    def _run(self, given: Mapping[str, Any]) -> Tensor:
        inputs = [_of_ports_kind(torch.as_tensor(given[name]), port) for name, port in self.ports.items()]
        result = self.module(*inputs)
        self._last_call = [(x.shape, x.dtype) for x in inputs]
        return result


def _flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are not None. The items of one such as `added_cond_kwargs` are inputs of their own."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        flat |= _flattened(value) if isinstance(value, Mapping) else {} if value is None else {name: value}
    return flat


def _timesteps(given: Tensor | float, port: Port) -> Tensor:
    """A scheduler's timestep, or one for each sample, as a vector."""
    steps = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    takes_integers = port.onnx_type is not None and not TORCH_TYPES[port.onnx_type].is_floating_point
    if takes_integers and steps.is_floating_point() and (steps != steps.round()).any():
        raise InputError(
            f"This file takes whole timesteps, but got {steps.flatten().tolist()}. Use a scheduler that gives those, "
            'as most do with timestep_spacing="leading" or "trailing", or export the model with a float timestep.'
        )
    return steps.reshape(-1)


def _of_ports_kind(x: Tensor, port: Port) -> Tensor:
    """A tensor as the kind of number that the graph's input takes.

    Pipelines pass timesteps, masks and sizes as floats or as integers, and the original converts them.
    """
    expected = TORCH_TYPES.get(port.onnx_type or 0, x.dtype)
    is_alike = x.is_floating_point() == expected.is_floating_point and (x.dtype == torch.bool) == (
        expected == torch.bool
    )
    return x if is_alike else x.to(expected)
