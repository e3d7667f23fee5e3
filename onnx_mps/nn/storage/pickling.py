"""A block's state for pickle and copy: the kept graph, the block's place in it, its tensors and its children.

It holds no generated code. Stored modules must open in every later release, so these paths must stay:
`nn.module.empty_module`, `nn.block.empty_block`, `nn.kept.KeptGraph`, and the classes in `nn.containers`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from onnx_mps.errors import OnnxMpsError
from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.lowering.program import CONSTANT_PREFIX, Constant, Program
from onnx_mps.nn.replay.replayer import HISTORIES
from onnx_mps.nn.storage.tables import graph_of, table_of

if TYPE_CHECKING:
    from onnx_mps.nn.block import Block

FORMAT = 2

# Made again from the rest of the state.
_DERIVED = {
    "onnx_inputs", "onnx_outputs", "_onnx_program", "_onnx_code", "_onnx_unedited", "_onnx_bodies", "_onnx_host",
    "_graph", "_compiled_call_impl", HISTORIES,
}  # fmt: skip


def state_of(block: Block) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(block).items() if name not in _DERIVED}
    attributes["_buffers"] = {name: x for name, x in block._buffers.items() if not name.startswith(CONSTANT_PREFIX)}
    edited = _plain(block.onnx_program) if block.onnx_graph_edited else None
    return {"format": FORMAT, "attributes": attributes, "edited": edited}


def restore(block: Block, state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise OnnxMpsError(
            f"This module was saved in format {state['format']} by a newer onnx-mps. Upgrade to open it."
        )
    nn.Module.__setstate__(block, state["attributes"])
    if state["edited"]:
        block._onnx_install(_program(state["edited"]), edited=True)
    else:
        block._onnx_install(block._onnx_kept.lowered.programs[block._onnx_path])


def _plain(program: Program) -> dict[str, Any]:
    return {
        "graph": table_of(program.graph),
        "bodies": {number: table_of(body) for number, body in program.bodies.items()},
        # As arrays, so that torch.load's map_location leaves them on the host.
        "constants": {name: (to_numpy(each.tensor), each.wide) for name, each in program.constants.items()},
        "host": {name: to_numpy(x) if isinstance(x, Tensor) else x for name, x in vars(program.host).items()},
    }


def _program(plain: dict[str, Any]) -> Program:
    program = Program(
        graph_of(plain["graph"]),
        {number: graph_of(table) for number, table in plain["bodies"].items()},
        {name: Constant(from_numpy(array), wide) for name, (array, wide) in plain["constants"].items()},
    )
    vars(program.host).update({name: from_numpy(value) for name, value in plain["host"].items()})
    return program
