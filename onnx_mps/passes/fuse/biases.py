"""A bias that follows a product with block-quantised weights goes into its kernel."""

from __future__ import annotations

from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import Match, anything, op, rule
from onnx_mps.passes.weights import static_shape

_BIAS_POSITION = 5
_PRODUCT = op("com.microsoft.MatMulNBits").where(lambda value: value.only_user)


@rule(_PRODUCT + anything("bias").where(lambda value: value.data), crosses_modules=True)
def quantized_bias(match: Match, editor: Editor) -> bool:
    product, bias = match.nodes[1], match.names["bias"]
    if product.input(_BIAS_POSITION) or static_shape(bias) != (product.attributes["N"],):
        return False
    editor.become(product.kind, *map(product.input, range(_BIAS_POSITION)), bias, **product.attributes)
    return True


RULES = (quantized_bias,)
