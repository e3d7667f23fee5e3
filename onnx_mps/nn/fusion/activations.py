"""An activation layer, such as an `nn.ReLU`, becomes the last step of the chain before it.

That takes two calls, so that a layer which has to run by itself does so when it would anyway, and after the chain's
operands have been freed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from onnx_mps.lowering.fusable import ACTIVATION, PURE
from onnx_mps.lowering.layer_specs import LayerSpec
from onnx_mps.mps.kernels.generated.chain import Chain
from onnx_mps.mps.kernels.watching import is_plain_inference
from onnx_mps.nn.fusion.steps import build_chain, read_formula
from onnx_mps.nn.layers.dispatch import call_layer, is_watched


class Activation(NamedTuple):
    """A call of an activation layer. `chain` is what it computes for as long as the layer is as `spec` built it."""

    call: fx.Node
    spec: LayerSpec
    chain: Chain


def read_activation(call: fx.Node) -> Activation | None:
    """None unless the call is of an activation layer that a shader can compute."""
    if ACTIVATION not in call.meta:
        return None
    spec, arguments, keywords = call.meta[ACTIVATION]
    graph = fx.Graph()
    x = graph.placeholder("x")
    operator_call = graph.call_function(call.meta[PURE].function, (x, *arguments), keywords)
    operator_call.meta = call.meta
    formula = read_formula(operator_call)
    return Activation(call, spec, build_chain([x], [operator_call], {operator_call: formula})) if formula else None


def before_activation(plain: Callable[..., Tensor], activated: Callable[..., Tensor], spec: LayerSpec) -> Any:
    """A function of the layer and the arguments of `plain`. It gives a result, and whether that is activated already.

    activated: the same function for the chain with the layer's step.
    """
    built = vars(spec.kind(**dict(spec.arguments)))
    kind, settings = spec.kind, {name: built[name] for name in built.keys() - vars(nn.Module()).keys()}

    def chain_and_activation(layer: Any, *arguments: Any, types: Any = None) -> tuple[Tensor, bool]:
        is_ours = is_plain_inference(arguments[-1]) and type(layer) is kind and not is_watched(layer)
        if is_ours and settings.items() <= vars(layer).items():
            return activated(*arguments, types=types), True
        return plain(*arguments, types=types), False

    return chain_and_activation


def finish_activation(layer: Any, outcome: tuple[Tensor, bool]) -> Any:
    result, is_activated = outcome
    return result if is_activated else call_layer(layer, result)
