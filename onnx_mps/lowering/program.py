"""A program: the fx code of the model or of one of its blocks, apart from the weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch
from onnx import TensorProto
from torch import Tensor, fx

from onnx_mps.ir import Origin
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, TORCH_TYPES

# One buffer per float type, from which the code reads the module's device and what `.half()` made of that type.
ANCHORS = {code: f"_onnx_{TensorProto.DataType.Name(code).lower()}" for code in CONVERTIBLE_FLOATS}
CONSTANT_PREFIX = "_onnx_constant_"
HOST_CONSTANTS = "_onnx_host"
OWN_LAYER = "_onnx_layer"  # what a norm that is also a block calls, to normalise
RUN_SUBGRAPH = "_onnx_run_subgraph"

# Keys of an fx node's `meta`.
ORIGINS = "onnx_origins"  # the file's nodes that it works for, as `Origin`s
VALUE = "onnx_value"  # the name of the file's value that it gives
OPERATOR = "onnx_operator"  # (domain, name, since) of the registered operator that it calls
PLACE = "onnx_place"  # "device", "host", "read" (device to host) or "write" (host to device)
REASON = "onnx_reason"  # why it is on the host, or crosses
PATH = "onnx_path"  # from the root, the path of the module that it calls or of the weight that it reads
READS = "onnx_reads"  # for a module's call, the file's name of each argument, empty where it has none
GIVES = "onnx_gives"  # likewise of each result
USED = "onnx_used"  # where the file has only some of the results, their positions among all
CALLEE = "onnx_callee"  # for a block's call, the block's `Program`, with the names and origins of this very call
BODIES = "onnx_bodies"  # for control flow, the numbers of its subgraphs
REUSED = "onnx_reused"  # another block may compute the same, which a trace of both then does once
NO_AUTOCAST = "onnx_no_autocast"  # it keeps float32 under autocast


def anchors() -> dict[str, Tensor]:
    return {name: torch.zeros(1, dtype=TORCH_TYPES[code], device="cpu") for code, name in ANCHORS.items()}


def origins_of(node: fx.Node) -> tuple[Origin, ...]:
    return node.meta.get(ORIGINS, ())


def is_weight(node: fx.Node) -> bool:
    return node.op == "get_attr" and PATH in node.meta


class HostConstants:
    """The constants that stay on the host. Not a module, so that `.to()` and `.half()` leave them alone."""


@dataclass(eq=False)
class Constant:
    """A constant for the device, as the file has it. With `wide`, half precision never narrows it.

    in_use: by device and dtype, the copies that blocks were built with, so that all get the same one.
    """

    tensor: Tensor
    wide: bool = False
    in_use: WeakValueDictionary[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=WeakValueDictionary)


@dataclass(eq=False)
class Program:
    """The fx code of one module, with its constants. Paths in its graphs are relative to that module.

    bodies: the subgraphs of its control flow, by number.
    constants: by name, those that the module must hold as buffers.
    code: the graph compiled, for all the modules that run it.
    """

    graph: fx.Graph
    bodies: dict[int, fx.Graph] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    host: HostConstants = field(default_factory=HostConstants)
    code: object = None

    def own_nodes(self) -> Iterator[fx.Node]:
        """The nodes of the main graph, then those of the bodies."""
        return (node for graph in (self.graph, *self.bodies.values()) for node in graph.nodes)

    def nodes(self) -> Iterator[fx.Node]:
        """The program's own nodes, with each call of a block followed by that block's nodes."""
        for node in self.own_nodes():
            yield node
            if CALLEE in node.meta:
                yield from node.meta[CALLEE].nodes()
