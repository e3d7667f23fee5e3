"""What training a quantised module needs: a warning that its codes do not learn, and float copies of layers."""

from __future__ import annotations

import warnings
import weakref

from torch import Tensor, nn

from onnx_mps.nn.layers.quantized import QuantizedLayer


def warn_when_training_starts(model: nn.Module) -> None:
    """Have the first gradient of a bias or a norm say that the quantised weights get none.

    Adapters freeze those Parameters, and so does whoever trains only a new head, so neither is warned.
    """
    if not any(isinstance(layer, QuantizedLayer) for layer in model.modules()):
        return
    reference = weakref.ref(model)  # with a cycle, a dropped model's weights would linger

    def warn(_: Tensor) -> None:
        for handle in handles:
            handle.remove()
        layers = list(held.modules()) if (held := reference()) is not None else []
        count = sum(isinstance(layer, QuantizedLayer) for layer in layers)
        if count and not any(type(layer).__module__.startswith("peft.") for layer in layers):
            warnings.warn(
                f"The weights of this model's {count} quantised layers do not train: an optimizer changes only biases, "
                "norms and float layers. To tune the quantised layers, add LoRA adapters with peft, or load the file "
                "with dequantize=True.",
                stacklevel=1,
            )

    small = [layer for layer in model.modules() if isinstance(layer, QuantizedLayer) or "Norm" in type(layer).__name__]
    weights = [weight for layer in small for weight in layer.parameters(recurse=False) if weight.requires_grad]
    handles = [weight.register_post_accumulate_grad_hook(warn) for weight in weights]


def make_copies_trainable(wrapper: nn.Module) -> None:
    """If `wrapper` is peft's for `modules_to_save`, give its copies float layers in place of quantised ones."""
    if type(copies := wrapper._modules.get("modules_to_save")) is nn.ModuleDict:
        wrapper._modules["modules_to_save"] = FloatCopies(dict(copies.items()))


class FloatCopies(nn.ModuleDict):
    """peft's copies of a module, by adapter. Those of later adapters are made trainable too."""

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module and in_floats(module))


def in_floats(module: nn.Module) -> nn.Module:
    """A float layer for a quantised one. Any other module is returned, with such layers in place of its own."""
    if not isinstance(module, QuantizedLayer):
        for name, child in module._modules.items():
            module._modules[name] = child and in_floats(child)
        return module
    stored = {"weight": module.weight, "bias": getattr(module, "bias", None)}
    layer = object.__new__(module.float_class)
    nn.Module.__init__(layer)
    # The settings that both classes have, such as the sizes.
    private = ("_reversed_padding_repeated_twice", "_onnx_transposed")
    vars(layer).update({name: x for name, x in vars(module).items() if name[0] != "_" or name in private})
    for name, tensor in stored.items():
        layer.register_parameter(name, None if tensor is None else nn.Parameter(tensor.detach().clone()))
    return layer
