"""Gives the tree the containers of the original: chains, lists, their numbering, and children in running order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from torch import fx, nn

from onnx_mps.lowering import program
from onnx_mps.lowering.layer_specs import LayerSpec
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.scopes import ancestors
from onnx_mps.lowering.tree import Entry, Tree, join
from onnx_mps.ops import runtime

LOOP = "onnx_loop"  # in the `meta` of the calls of a list's members: the list's path, from the caller

_IDENTITY = LayerSpec(nn.Identity, (), ())
_MOST_GAPS = 64  # a file can give a child any number


def arrange(tree: Tree, scopes: set[str], classes: Mapping[str, str]) -> None:
    """Mark the tree's chains and lists, fill the gaps in their numbers, and sort children in running order.

    `scopes` are the paths of all modules that the file shows, whether or not anything is left of them.
    """
    for path in scopes:
        parent, _, name = path.rpartition(".")
        if (entry := tree.find(parent)) and name not in entry.children and (entry.program or not entry.layer):
            entry.absent.add(name)
    assert tree.root.program
    _sort_children(tree)
    around_scopes = {outer for path in scopes for outer in ancestors(path)}
    for path, entry in list(tree.root.walk()):
        entry.original_class = classes.get(path, "").rpartition(".")[2]
        entry.is_chain = _seems_sequential(entry, classes.get(path)) and _is_chain(entry, not path)
        entry.was_never_called = path not in scopes and path in around_scopes
        if entry.is_numbered:
            _fill_gaps(entry, path)
    for _, entry in tree.root.walk():
        if entry.program:
            _find_loops(entry, entry.program)


def _sort_children(tree: Tree) -> None:
    first_use: dict[Entry, int] = {}
    for node in tree.root.program.nodes() if tree.root.program else ():
        entry: Entry | None = tree.root
        for step in node.meta[program.PATH].split(".") if program.PATH in node.meta else ():
            if entry := entry and entry.children.get(step):
                first_use.setdefault(entry, len(first_use))
    for _, entry in tree.root.walk():
        children = entry.children.items()
        entry.children = dict(sorted(children, key=lambda child: first_use.get(child[1], len(first_use))))


def _seems_sequential(entry: Entry, original_class: str | None) -> bool:
    """Whether the original's module was probably an `nn.Sequential`.

    An index must mean what it does in the original, so a chain with named children must have them all.
    """
    if entry.is_numbered:
        return True
    if original_class is not None:
        return original_class == "torch.nn.modules.container.Sequential" and not entry.absent
    # Children that count up, as `encoder_layer_0` and `encoder_layer_1` do, and hold more than one layer each.
    counted = [re.fullmatch(r"(.*?)(\d+)", name) for name, child in entry.children.items() if child.program]
    if not counted or len(counted) != len(entry.children) or not all(counted) or entry.absent:
        return False
    stems, numbers = {match[1] for match in counted if match}, [int(match[2]) for match in counted if match]
    return len(stems) == 1 and numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _is_chain(entry: Entry, is_root: bool) -> bool:
    if entry.program is None or entry.layer or entry.weights:
        return False
    graph = entry.program.graph
    inputs, calls = graph.find_nodes(op="placeholder"), graph.find_nodes(op="call_module")
    names = sorted(entry.children, key=int) if entry.is_numbered else list(entry.children)
    if len(inputs) != 1 or not calls or [node.target for node in calls] != names or len(calls[0].args) != 1:
        return False
    # The model itself first moves its input to its device.
    first = calls[0].args[0]
    is_moved = is_root and isinstance(first, fx.Node) and first.target is runtime.move
    is_passed_on = all(node.args == (before,) for before, node in pairwise([*calls, graph.output_node()]))
    return is_passed_on and (first is inputs[0] or is_moved)


def _fill_gaps(entry: Entry, path: str) -> None:
    """Fill the numbers of children that the exporter dropped: in a chain with an Identity, in a list with a group."""
    count = max(int(name) for name in (*entry.children, *entry.absent) if name.isdigit()) + 1
    names = [str(number) for number in range(count)] if count <= 2 * len(entry.children) + _MOST_GAPS else []
    if not set(names) >= set(entry.children):
        entry.children = dict(sorted(entry.children.items(), key=lambda child: int(child[0])))
        return
    entry.children = {name: entry.children.get(name) or Entry(_IDENTITY if entry.is_chain else None) for name in names}
    entry.absent -= set(names)
    if entry.is_chain and entry.program:
        _call_every_child(entry.program, names, path)


def _call_every_child(chain: Program, names: list[str], path: str) -> None:
    calls = chain.graph.find_nodes(op="call_module")
    (last,) = calls[0].all_input_nodes
    present = {node.target: node for node in calls}
    value = calls[0].meta[program.READS][:1]
    for name in names:
        if name not in present:
            (reader,) = last.users
            with chain.graph.inserting_after(last):
                present[name] = chain.graph.create_node("call_module", name, (last,), name="layer")
            present[name].meta = {program.PATH: join(path, name), program.READS: value, program.GIVES: value}
            reader.replace_input_with(last, present[name])
        last, value = present[name], present[name].meta[program.GIVES]


def _find_loops(caller: Entry, code: Program) -> None:
    """Mark as loops the lists whose members each take the last one's result, and the same further arguments."""
    for path, entry in _lists(caller):
        calls = [
            node for node in code.own_nodes() if node.op != "placeholder" and str(node.target).startswith(f"{path}.")
        ]
        if [(node.op, node.target) for node in calls] != [("call_module", f"{path}.{n}") for n in entry.children]:
            continue
        is_loop = all(
            node.args == (before, *before.args[1:]) and before.next is node and len(before.users) == 1
            for before, node in pairwise(calls)
        )
        if is_loop and calls[0].args and not entry.weights:
            entry.is_looped = True
            for node in calls:
                node.meta[LOOP] = path


def _lists(entry: Entry, path: str = "") -> Iterator[tuple[str, Entry]]:
    """The numbered groups whose members the entry's program calls."""
    for name, child in entry.children.items():
        if child.program is None and child.layer is None:
            yield from [(join(path, name), child)] if child.is_numbered else []
            yield from _lists(child, join(path, name))
