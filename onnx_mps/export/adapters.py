"""Sees through peft's wrappers. They exist only if the user has imported peft, so it is imported late."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.export.call_sites import loaded_from
from onnx_mps.export.refusal import label, refusal

_TOLERANCE = 1e-4


def is_from_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def without_peft(wrapper: Any, path: str) -> nn.Module | None:
    """The module that computes what the wrapper computes now."""
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(wrapper, PeftModel | PeftMixedModel):
        if any(config.is_prompt_learning for config in wrapper.peft_config.values()):
            raise refusal("a learned prompt is not a weight of the graph")
        return wrapper.base_model
    if isinstance(wrapper, BaseTuner):
        return wrapper.model
    if isinstance(wrapper, BaseTunerLayer) and loaded_from(wrapper.get_base_layer()):
        return None  # merging would round the adapter away in the quantised weights
    if isinstance(wrapper, BaseTunerLayer):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            return _merged(wrapper, path)
    if not isinstance(wrapper, ModulesToSaveWrapper | TrainableTokensWrapper):
        return None
    if wrapper.disable_adapters or not wrapper.active_adapters:
        return wrapper.original_module
    if isinstance(wrapper, TrainableTokensWrapper):
        return wrapper.token_adapter
    return dict(wrapper.modules_to_save).get(wrapper.active_adapters[0], wrapper.original_module)


def _merged(adapted: Any, path: str) -> nn.Module:
    """Merges a copy, and checks it: peft's merge is not exact for every method and mix of adapters."""
    if adapted.merged and not adapted.disable_adapters:
        return adapted.base_layer
    try:
        layer = copy.deepcopy(adapted).cpu().eval()
        if not any(weight.dtype == torch.float64 for weight in layer.parameters()):
            layer.float()
        probe = _probe(layer.get_base_layer())
        expected = layer(probe)  # which also unmerges a disabled adapter
        if not layer.disable_adapters:
            layer.merge()
        error = (layer.get_base_layer()(probe) - expected).norm()
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as cause:
        raise refusal(f"the adapter of {label(path)} cannot be merged: {cause}") from cause
    if error > _TOLERANCE * expected.norm():
        raise refusal(f"merging the adapters of {label(path)} changes its result")
    return layer.get_base_layer()


def _probe(layer: Any) -> Tensor:
    if isinstance(layer, nn.Embedding):
        return torch.arange(0, layer.num_embeddings, math.ceil(layer.num_embeddings / 64))
    if hasattr(layer, "kernel_size"):
        shape = [
            layer.in_channels,
            *(n * d + 2 * p for n, d, p in zip(layer.kernel_size, layer.dilation, layer.padding)),
        ]
    else:
        shape = [layer.weight.shape[1]] if isinstance(layer, nn.Linear) else list(layer.weight.shape)
    return torch.randn(2, *shape, dtype=layer.weight.dtype, generator=torch.Generator().manual_seed(0))
