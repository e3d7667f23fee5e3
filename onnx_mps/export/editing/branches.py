"""LoRA adapters on quantised layers, as small float branches beside the layers' own nodes.

Merging one would round most of it away, and dequantising the layer would make the file several times as large.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from onnx_mps.export.editing.call_sites import Boundaries, CallSite
from onnx_mps.export.editing.weights import new_weight
from onnx_mps.export.grafting import add_node, attach, detach
from onnx_mps.export.refusal import refusal
from onnx_mps.ir import Graph, Value


def add_branches(adapters: Mapping[str, Any], sites: Sequence[CallSite], boundaries: Boundaries) -> None:
    for site in (site for site in sites if site.path in adapters):
        layer = adapters[site.path]
        active = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.scaling]
        if not active:
            continue
        boundary = boundaries.find(site)
        if boundary is None or (x := boundary.arguments[0]) is None:
            raise refusal(f"the file has no float input and result of {site.path!r} for its adapter to join")
        (result,) = boundary.results
        branch, total = _Branch(boundary.graph, site, result.dtype or 0), detach(result)
        for name in active:
            total = add_node(boundary.graph, branch.node_name("Add"), "Add", total, branch.delta(layer, name, x))
        attach(boundary.graph, total, result)


class _Branch:
    """Builds the nodes of one layer's adapters.

    Its layers are siblings of the adapted one, such as `query_lora_A`, which then still loads as a layer.
    """

    def __init__(self, graph: Graph, site: CallSite, onnx_type: int) -> None:
        self.graph, self.path, self.onnx_type = graph, site.path, onnx_type
        *steps, last = site.path.split(".")
        self.name = last
        # The nodes' names place them in the module that calls the layer.
        scope = site.origin.name.rsplit("/", 2)[0] if site.origin and site.origin.name.count("/") > 1 else ""
        self.scope = scope or "".join(f"/{step}" for step in steps)

    def node_name(self, last: str) -> str:
        return f"{self.scope}/{last}"

    def delta(self, layer: Any, adapter: str, x: Value) -> Value:
        scale = layer.scaling[adapter]
        if adapter in layer.lora_embedding_A:
            table = self._weight("A", "weight", layer.lora_embedding_A[adapter].T)
            scale *= getattr(layer.get_base_layer(), "embed_scale", 1)
            matrix = self._weight("B", "weight", layer.lora_embedding_B[adapter].T * scale)
            return self._node("B", "MatMul", self._node("A", "Gather", table, x), matrix)
        return self._apply("B", layer.lora_B[adapter], self._apply("A", layer.lora_A[adapter], x, 1), scale)

    def _apply(self, part: str, layer: Any, x: Value, scale: float) -> Value:
        weight = layer.weight.float() * scale
        bias = None if layer.bias is None else self._weight(part, "bias", layer.bias.float() * scale)
        if isinstance(layer, nn.Linear):
            product = self._node(part, "MatMul", x, self._weight(part, "weight", weight.T))
            return product if bias is None else self._node(part, "Add", product, bias)
        window = {"strides": layer.stride, "pads": layer.padding * 2, "dilations": layer.dilation}
        inputs = [x, self._weight(part, "weight", weight), *filter(None, [bias])]
        return self._node(part, "Conv", *inputs, group=layer.groups, **window)

    def _node(self, part: str, op: str, *inputs: Value, **attributes: Any) -> Value:
        return add_node(self.graph, self.node_name(f"{self.name}_lora_{part}/{op}"), op, *inputs, **attributes)

    def _weight(self, part: str, attribute: str, tensor: Tensor) -> Value:
        return new_weight(f"{self.path}_lora_{part}.{attribute}", tensor, self.onnx_type)
