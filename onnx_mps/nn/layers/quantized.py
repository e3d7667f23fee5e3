"""Linear, Conv and Embedding layers whose weights stay packed as the file stores them.

Each is a subclass of its stock layer, because that is how peft and other tools find layers. It takes and gives floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from onnx_mps.errors import OnnxMpsError
from onnx_mps.nn.layers.read_only import ReadOnlyTensor, refuse_change
from onnx_mps.ops.helpers.quantized_products import Product, Window, float_weight, quantized_product
from onnx_mps.ops.helpers.quantized_weights import WeightFormat, as_stored
from onnx_mps.ops.internal.quantized import quantized_rows
from onnx_mps.ops.standard.integer_codes import real_values

# A buffer's name, values, shape and dtype.
ConstantSpec = tuple[str, tuple[float, ...], tuple[int, ...], torch.dtype]

_BUFFERS = (
    "weight_quantized", "weight_scale", "weight_zero_point", "weight_groups",
    "bias_quantized", "bias_quantized_scale", "bias_quantized_zero_point",
)  # fmt: skip
_EXACT = ("weight_scale", "weight_zero_point", "bias_quantized_scale")
DEVICE_MARKER = "device_marker"


class QuantizedLayer(nn.Module):
    """The base of the layers whose weights stay packed.

    The file's tensors are buffers: `weight_quantized`, `weight_scale`, `weight_zero_point`, and for a quantised bias
    `bias_quantized` and so on. A float bias is a Parameter. `weight` reads as the float tensor that they stand for.

    product: the weights' format, and how the layer rounds its input.
    constants: the tensors that belong to the program, such as a lone scale, and so stay out of the `state_dict`.
    compute_dtype: of `weight`. It follows `.half()`, which leaves the scales exact.
    The other arguments are those of the stock layer, whose class is `float_class`.
    """

    float_class: ClassVar[type[nn.Module]]

    def __new__(cls, *arguments: Any, **settings: Any) -> Any:
        # peft makes the adapters of a convolution by calling the layer's own class with the stock arguments.
        if (arguments or settings) and "product" not in settings:
            return cls.float_class(*arguments, **settings)
        return super().__new__(cls)

    def __init__(
        self, *, product: Product, compute_dtype: torch.dtype, constants: Sequence[ConstantSpec] = (), **settings: Any
    ) -> None:
        super().__init__(**settings | {"device": "meta"})
        self._parameters.clear()
        self.product, self.compute_dtype = product, compute_dtype
        for name in _BUFFERS:
            self.register_buffer(name, None)
        for name, values, shape, dtype in constants:
            self.register_buffer(name, torch.tensor(values, dtype=dtype, device="cpu").reshape(shape), persistent=False)
        if "bias" not in self._buffers:
            self.register_parameter("bias", None)

    def __getattr__(self, name: str) -> Any:
        if self._is_computed(name):
            codes, is_weight = self._buffers[f"{name}_quantized"], name == "weight"
            assert codes is not None
            shape = self.product.format.layer_shape if is_weight else codes.shape
            compute = self._float_weight if is_weight else self._float_bias
            return ReadOnlyTensor(compute, shape, self.compute_dtype, codes.device)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_computed(name):
            refuse_change()
        super().__setattr__(name, value)

    def _is_computed(self, name: str) -> bool:
        return name in ("weight", "bias") and vars(self).get("_buffers", {}).get(f"{name}_quantized") is not None

    def _float_weight(self) -> Tensor:
        stored = self.weight_quantized, self.weight_scale, self.weight_zero_point, self.weight_groups
        like = self.weight_scale.new_empty(0, dtype=self.compute_dtype)
        return float_weight(self.product.format, like, *stored).contiguous()

    def _float_bias(self) -> Tensor:
        scale = self.bias_quantized_scale
        if scale is None:
            scale = self.weight_scale.float() * self.product.input_scale
        return real_values(self.bias_quantized, scale, self.bias_quantized_zero_point).to(self.compute_dtype)

    @property
    def is_linear_with_float_bias(self) -> bool:
        """Whether it computes as a float layer with its unpacked weight would. Some layers round their input."""
        return not self.product.rounds_input and self._buffers["bias_quantized"] is None

    def stored_names(self) -> tuple[str, ...]:
        """The attributes that hold what `quantized_product` takes after the input."""
        bias = "bias" if self._buffers["bias_quantized"] is None else "bias_quantized"
        return *_BUFFERS[:3], bias, "bias_quantized_scale", "bias_quantized_zero_point", "weight_groups"

    def _stored(self) -> list[Any]:
        stored = self._buffers
        return [stored[name] if name in stored else getattr(self, name) for name in self.stored_names()]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the layer's tensors.

        Scales may widen but never narrow, since they are often far below float16's range.
        """
        scales = [self._buffers[name] for name in _EXACT]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype == tensor.dtype or not any(tensor is scale for scale in scales):
                return converted
            return tensor.to(converted.device, torch.promote_types(tensor.dtype, converted.dtype))

        self.compute_dtype = fn(self.weight_scale.new_zeros(1, dtype=self.compute_dtype)).dtype
        return super()._apply(convert, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + DEVICE_MARKER, None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if DEVICE_MARKER in self._parameters:
            state_dict = {prefix + DEVICE_MARKER: self._parameters[DEVICE_MARKER], **state_dict}
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        rounding = ", input=dynamic uint8" if self.product.dynamic else ""
        return f"{super().extra_repr()}, weight={self.product.format.describe()}{rounding}"


class QuantizedLinear(QuantizedLayer, nn.Linear):
    float_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return quantized_product(self.product, input, *self._stored())


class QuantizedConv(QuantizedLayer):
    """The base of the convolutions. Their geometry is read at each call, so that it can be changed as usual."""

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            raise OnnxMpsError("A quantised convolution pads with zeros only, by a number of places for each axis.")
        if input.dim() == len(self.product.format.shape) - 1:  # one sample, without a batch axis
            return self.forward(input[None])[0]
        return quantized_product(self.windowed_product(), input, *self._stored())

    def windowed_product(self) -> Product:
        """The layer's product, with the geometry that the layer has now."""
        output_padding = self.output_padding if self.transposed else None
        return self.product._replace(
            window=Window(self.stride, self.padding, self.dilation, self.groups, output_padding)
        )


class QuantizedConv1d(QuantizedConv, nn.Conv1d):
    float_class = nn.Conv1d


class QuantizedConv2d(QuantizedConv, nn.Conv2d):
    float_class = nn.Conv2d


class QuantizedConv3d(QuantizedConv, nn.Conv3d):
    float_class = nn.Conv3d


class QuantizedConvTranspose1d(QuantizedConv, nn.ConvTranspose1d):  # type: ignore[misc]
    float_class = nn.ConvTranspose1d


class QuantizedConvTranspose2d(QuantizedConv, nn.ConvTranspose2d):  # type: ignore[misc]
    float_class = nn.ConvTranspose2d


class QuantizedConvTranspose3d(QuantizedConv, nn.ConvTranspose3d):  # type: ignore[misc]
    float_class = nn.ConvTranspose3d


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):
    float_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        if self.max_norm is not None:
            refuse_change()
        stored: dict[str, Any] = self._buffers
        format: WeightFormat = self.product.format
        codes, scale, zero_point = stored["weight_quantized"], stored["weight_scale"], stored["weight_zero_point"]
        if zero_point is not None:
            zero_point = as_stored(zero_point, tuple(scale.shape), format.onnx_type)
        codes = as_stored(codes, format.shape, format.onnx_type)
        return quantized_rows(format, input, codes, scale, zero_point, self.compute_dtype)


def mark_device(model: nn.Module) -> None:
    """Give a model that is quantised throughout one empty, frozen Parameter, which stays out of the `state_dict`.

    peft, like much other code, finds a model's device by `next(model.parameters())`.
    """
    if next(model.parameters(), None) is None:
        for layer in model.modules():
            if isinstance(layer, QuantizedLayer):
                marker = torch.empty(0, dtype=layer.compute_dtype, device="cpu")
                layer.register_parameter(DEVICE_MARKER, nn.Parameter(marker, requires_grad=False))
                return


# By the stock class.
QUANTIZED_CLASSES: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Linear: QuantizedLinear,
    nn.Embedding: QuantizedEmbedding,
    **{kind.float_class: kind for kind in QuantizedConv.__subclasses__()},
}
