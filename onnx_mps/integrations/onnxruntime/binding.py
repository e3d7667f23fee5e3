"""onnxruntime's `IOBinding`: inputs and outputs that are named once and serve many runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from onnx_mps.errors import InputError
from onnx_mps.integrations.onnxruntime.values import DeviceValue, turn_on
from onnx_mps.mps.devices import choose_device, synchronize
from onnx_mps.onnxruntime_internals import UncompiledBinding

if TYPE_CHECKING:
    from onnx_mps.integrations.onnxruntime.session import InferenceSession


class DeviceBinding(UncompiledBinding):
    """The inputs and outputs that are bound to one of our sessions.

    Values are held by reference, so a run sees what was last written into them. A tensor may stand for a value.
    """

    def __init__(self, session: InferenceSession) -> None:
        UncompiledBinding.__init__(self, session)
        self.inputs: dict[str, Any] = {}
        # For each output, the value to write it into, or the name of the device on which to leave it.
        self.targets: dict[str, Any] = {}
        self._outputs: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.inputs[name] = DeviceValue.at_address(buffer_ptr, shape, element_type, device_type)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self.targets[name] = device_type
        elif element_type is None or shape is None:
            raise InputError(f"The buffer for output {name!r} needs its `element_type` and `shape`.")
        else:
            self.targets[name] = DeviceValue.at_address(buffer_ptr, shape, element_type, device_type)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.targets[name] = ortvalue

    def deliver(self, results: Sequence[DeviceValue]) -> None:
        """Take the results of a run, one for each bound output."""
        self._outputs = [_delivered(*pair) for pair in zip(results, self.targets.values(), strict=True)]

    def get_outputs(self) -> list[Any]:
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [output.numpy().copy() for output in self._outputs]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.targets.clear()
        self._outputs = []

    def synchronize_inputs(self) -> None:
        """Return at once, since copies to the device are queued ahead of the run that reads them."""

    def synchronize_outputs(self) -> None:
        for device in {output.device_name() for output in self._outputs}:
            with turn_on(device):
                synchronize(choose_device(device))


def _delivered(result: DeviceValue, target: Any) -> Any:
    if isinstance(target, str):
        return result.on(target)
    if isinstance(target, Tensor):
        target = DeviceValue(target, result.onnx_type)
    if target.shape() != result.shape() or target.element_type() != result.element_type():
        raise InputError(
            f"An output is {result.data_type()} {result.shape()}, "
            f"but the buffer that is bound to it is {target.data_type()} {target.shape()}."
        )
    target.update_inplace(result if isinstance(target, DeviceValue) else result.numpy())
    return target
