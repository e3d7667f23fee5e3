"""A run of elementwise calls with the layers around it, and the one function that computes it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import fx, nn

from onnx_mps.lowering.fusable import BATCH_NORMS, CONVOLUTIONS, LAYER_CLASS
from onnx_mps.mps.kernels.generated.chain import Chain, Layer
from onnx_mps.mps.kernels.generated.convolution import fuse_convolution
from onnx_mps.mps.kernels.generated.normalization import fuse_norm
from onnx_mps.mps.kernels.generated.pointwise import fuse_pointwise
from onnx_mps.nn.fusion.activations import Activation, before_activation
from onnx_mps.nn.fusion.batch_norms import fuse_batch_norm
from onnx_mps.nn.fusion.biases import ADD_BIAS, after_linear
from onnx_mps.nn.fusion.steps import CONVERSIONS
from onnx_mps.nn.layers.dispatch import call_layer, weights_of

# Equal runs get one function, by which `reuse` and the comparison of code know them.
_FUNCTIONS: WeakValueDictionary[tuple[Any, ...], Callable[..., Any]] = WeakValueDictionary()


class Run(NamedTuple):
    """The nodes that one fused call replaces.

    first: the call of a convolution, BatchNorm or Linear, whose result is the chain's first operand.
    operands: the chain's other operands.
    norm, activation: the layer that is called on the chain's result. A run has at most one of them.
    """

    first: fx.Node | None
    calls: list[fx.Node]
    operands: list[fx.Node]
    norm: fx.Node | None = None
    activation: Activation | None = None

    @property
    def first_class(self) -> type[nn.Module] | None:
        return self.first.meta[LAYER_CLASS] if self.first else None

    @property
    def keeps_result(self) -> bool:
        """Whether anything but the norm reads the chain's result."""
        return self.norm is not None and len(self.calls[-1].users) > 1

    @property
    def is_worthwhile(self) -> bool:
        steps = sum(call.target not in CONVERSIONS for call in self.calls) + bool(self.activation)
        if self.norm or self.first_class in CONVOLUTIONS or steps > 1:
            return True
        if self.first_class is nn.Linear:
            return self.calls[0].target not in CONVERSIONS
        return self.first is not None and steps > 0


def fused_function(run: Run, chain: Chain) -> Callable[..., Any]:
    """It takes any activation layer, any first layer and its input, any norm layer, and then the operands."""
    spec = run.activation.spec if run.activation else None
    norm_class = run.norm.meta[LAYER_CLASS] if run.norm else None
    arguments = repr([(step.arguments, step.keywords) for step in chain.steps])
    key = chain.structure, arguments, run.first_class, norm_class, run.keeps_result, spec
    if (function := _FUNCTIONS.get(key)) is None:
        function = _without_activation(run, chain)
        if run.activation:
            activated = _without_activation(run, run.activation.chain.after(chain))
            function = before_activation(function, activated, run.activation.spec)
        _FUNCTIONS[key] = function
    return function


def _without_activation(run: Run, chain: Chain) -> Callable[..., Any]:
    if run.first and run.first_class in CONVOLUTIONS:
        return fuse_convolution(chain, _layer(run.first))
    if run.first_class in BATCH_NORMS:
        return fuse_batch_norm(chain)

    def fuse(chain: Chain) -> Callable[..., Any]:
        return fuse_norm(chain, _layer(run.norm), run.keeps_result) if run.norm else fuse_pointwise(chain)

    return after_linear(fuse(chain), fuse(chain.after(ADD_BIAS)), run.norm is not None) if run.first else fuse(chain)


def _layer(call: fx.Node) -> Layer:
    kind = call.meta[LAYER_CLASS]
    return Layer(kind, partial(weights_of, kind), call_layer)
