"""The input axes that the constants of a Reshape's target are tied to."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_mps.analysis.sizes import product, quotient
from onnx_mps.ir import Node
from onnx_mps.ir.facts import Shape
from onnx_mps.sizes.dependence import Axes, Dependence, union
from onnx_mps.sizes.example import Example


def tied_by_reshape(node: Node, example: Example, dependence: Dependence) -> Iterator[Axes]:
    """An axis of the source stays open if it is copied, if a size of the target is computed from it, or if -1 takes it.

    So `[1, C, H, W]` to `[1, C, -1]` leaves H and W open, and to `[-1, 49 * C]` it does not: there another H would only
    change the number of rows.
    """
    source, target = node.present_inputs[0], node.input(1)
    before, after = example.shape(source), example.shape(node.output)
    sizes, moving = example.listed(target), dependence.of_items(target) if target else None
    if target is None or before is None or after is None or sizes is None or moving is None:
        return
    computed = [axes for axes in moving if axes is not None]
    if computed and not dependence.is_measure(target):
        return  # the caller or the data decides the sizes
    for axis, axes in enumerate(dependence.of_axes(source)):
        is_copied = sizes[axis : axis + 1] == [0] and not node.attributes.get("allowzero")
        if not is_copied and not (-1 in sizes and _takes_axis(before, axis, after, sizes.index(-1))):
            yield axes - dependence.with_twins(union(computed))


def _takes_axis(before: Shape, axis: int, after: Shape, rest: int) -> bool:
    """Whether the target's axis `rest` holds the outermost part of the source's `axis`, as when audio is framed."""
    starts_within = quotient(product(before[:axis]), product(after[:rest])) is not None
    inner, later = product(before[axis:]), product(after[rest + 1 :])
    # With sizes that are not known to be equal, the other end may show it.
    if not starts_within and quotient(product(before), product(after)) is None:
        starts_within = rest == len(after) - 1 or product(before[axis + 1 :]) == later
    if before[axis] == 1:
        return starts_within and quotient(inner, later) is not None
    return starts_within and quotient(later, inner) is None
