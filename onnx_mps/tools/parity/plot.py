"""The error along the graph, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_mps.tools.parity.steps import NodeComparison
from onnx_mps.tools.reports import escaped

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 700, 28, 208
_LOWEST, _HIGHEST = -8, 1  # powers of ten; errors beyond them sit on the edge
_INHERITED, _OWN, _FAULT = "#3b7dd8", "#8a8a8a", "#d64040"


def _height(error: float) -> float:
    power = min(max(math.log10(error) if error else _LOWEST, _LOWEST), _HIGHEST)
    return round(_BOTTOM - (power - _LOWEST) / (_HIGHEST - _LOWEST) * (_BOTTOM - _TOP), 1)


def _text(x: float, y: float, text: str, colour: str = "currentColor", anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}" font-size="12">{text}</text>'


def _level(error: float, style: str) -> str:
    return f'<path d="M{_LEFT} {_height(error)}H{_RIGHT}" stroke="currentColor" {style}/>'


def error_plot(steps: Sequence[NodeComparison], tolerance: float) -> str:
    places = [round(_LEFT + (index + 0.5) / len(steps) * (_RIGHT - _LEFT), 1) for index in range(len(steps))]
    parts = [
        _level(10.0**power, 'opacity=".15"') + _text(_LEFT - 6, _height(10.0**power) + 4, f"1e{power}", anchor="end")
        for power in range(_LOWEST, _HIGHEST + 1, 2)
    ]
    parts += [_level(tolerance, 'stroke-dasharray="5 4"'), _text(_LEFT + 4, _height(tolerance) - 4, "tolerance")]
    points = " ".join(f"{x},{_height(step.inherited.error)}" for x, step in zip(places, steps))
    parts.append(f'<polyline points="{points}" fill="none" stroke="{_INHERITED}" stroke-width="1.5"/>')
    for x, step in zip(places, steps):
        look = f'r="4" fill="{_FAULT}"' if step.at_fault else f'r="2" fill="{_OWN}"'
        title = escaped(f"{step.nodes[0] if step.nodes else step.value}: {step.own.error:.1e}")
        parts.append(f'<circle cx="{x}" cy="{_height(step.own.error)}" {look}><title>{title}</title></circle>')
    legend = [("— error so far", _INHERITED), ("• the node's own error", _OWN), ("● at fault", _FAULT)]
    parts += [_text(_LEFT + 160 * index, 14, *entry) for index, entry in enumerate(legend)]
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 20, f"{len(steps)} steps in execution order", anchor="middle"))
    return f'<svg viewBox="0 0 710 236" style="max-width:710px;width:100%" role="img">{"".join(parts)}</svg>'
