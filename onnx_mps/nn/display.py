"""A module as a tree, in text and in HTML. Numbered blocks that are alike are shown once."""

from __future__ import annotations

import html
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from onnx_mps.nn.containers import Part
from onnx_mps.text import printable

if TYPE_CHECKING:
    from onnx_mps.nn.calling import Port
    from onnx_mps.nn.module import OnnxModule

_MOST_PORTS = 6
# Of one module's children, in HTML: how many are in view, and how many are there at all.
_CHILDREN_SHOWN, _MOST_CHILDREN = 12, 500
_LONGEST_TEXT = 200

# Colours derive from the text's own, so that they suit every theme.
_STYLE = """<style>
.onnx-mps{font:13px/1.6 ui-monospace,Menlo,Consolas,monospace;max-width:860px;padding:8px 14px;
border:1px solid #8886;border-radius:6px;overflow-wrap:anywhere}
.onnx-mps section{display:grid;grid-template-columns:9ch 1fr;margin-top:6px;padding-top:6px;border-top:1px solid #8884}
.onnx-mps summary,.onnx-mps .leaf{display:flex;gap:1ch}
.onnx-mps summary{cursor:pointer;list-style:none}
.onnx-mps summary::-webkit-details-marker{display:none}
.onnx-mps summary:hover{background:#8882}
.onnx-mps summary::before,.onnx-mps .leaf::before{content:"";flex:0 0 1ch}
.onnx-mps summary::before{content:"\\25B8"}
.onnx-mps details[open]>summary::before{content:"\\25BE"}
.onnx-mps details>div{margin-left:.5ch;padding-left:1.5ch;border-left:1px solid #8884}
.onnx-mps .dim{opacity:.7}
.onnx-mps .name{flex:0 0 auto;max-width:50%}
.onnx-mps .count{margin-left:auto;white-space:nowrap}
</style>"""


class _Member(NamedTuple):
    """A module or a loose weight. `repeats` says for how many siblings it stands."""

    name: str
    kind: str
    parameters: int
    children: tuple[_Member, ...] = ()
    repeats: int = 1

    @property
    def description(self) -> str:
        return f"{self.repeats} x {self.kind}" if self.repeats > 1 else self.kind


def as_text(module: OnnxModule) -> str:
    ports = [f"{title}: {', '.join(lines)}" for title, lines in _interface(module).items()]
    return _block("OnnxModule", [*ports, *map(_text, _children(module))])


def as_html(module: OnnxModule) -> str:
    parameters = _sized_parameters(module)
    total, trainable = _count(module), sum(p.numel() for p in parameters if p.requires_grad)
    dtypes = sorted({str(p.dtype).removeprefix("torch.") for p in parameters})
    facts = [f"{total:,} parameters", f"{trainable:,} trainable", *dtypes, str(module.device)]
    facts.append("training" if module.training else "eval")
    sections = {
        title: "".join(f"<div>{_escape(line)}</div>" for line in lines) for title, lines in _interface(module).items()
    }
    sections["layers"] = _rows(_children(module))
    body = "".join(
        f'<section><span class="dim">{title}</span><div>{contents or "none"}</div></section>'
        for title, contents in sections.items()
    )
    return f'{_STYLE}<div class="onnx-mps"><b>OnnxModule</b> <span class="dim">{" · ".join(facts)}</span>{body}</div>'


def _interface(module: OnnxModule) -> dict[str, list[str]]:
    loaded = module.onnx_source.shapes
    resized = any(
        not nn.parameter.is_lazy(weight) and weight.shape != loaded.get(path, weight.shape)
        for path, weight in module.named_parameters()
    )
    caveat = ["(before layers changed size)"] * resized
    return {"inputs": _ports(module.onnx_inputs), "outputs": _ports(module.onnx_outputs) + caveat}


def _ports(ports: Sequence[Port]) -> list[str]:
    shown = [f"{printable(port.name)} {port.description}" for port in ports[:_MOST_PORTS]]
    return shown + [f"and {len(ports) - _MOST_PORTS} more"] * (len(ports) > _MOST_PORTS)


def _sized_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The module's parameters, without those of a lazy layer, which have no size before its first call."""
    return [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in _sized_parameters(module))


def _children(module: nn.Module, with_weights: bool = True) -> tuple[_Member, ...]:
    entries = [_entry(name, child) for name, child in module._modules.items() if child is not None]
    if all(entry.name.isdigit() for entry in entries):
        entries = list(_collapsed(sorted(entries, key=lambda entry: int(entry.name))))
    for name, weight in (module._parameters | module._buffers).items() if with_weights else ():
        if weight is not None and name not in module._non_persistent_buffers_set:
            count = weight.numel() if name in module._parameters else 0
            entries.append(_Member(printable(name), f"{type(weight).__name__}{list(weight.shape)}", count))
    return tuple(entries)


def _entry(name: str, module: nn.Module) -> _Member:
    children = _children(module, isinstance(module, Part) and not hasattr(module, "eps"))
    settings = " ".join(module.extra_repr().split())
    kind = module._get_name() + (f"({settings})" if settings or not children else "")
    return _Member(printable(name), kind, _count(module), children)


def _collapsed(entries: Sequence[_Member]) -> Iterator[_Member]:
    """The entries, with each run of alike ones that are numbered in turn as one."""
    runs = itertools.groupby(enumerate(entries), lambda pair: (int(pair[1].name) - pair[0], pair[1][1:]))
    for _, run in runs:
        first, *others = (entry for _, entry in run)
        yield first._replace(name=f"{first.name}-{others[-1].name}", repeats=len(others) + 1) if others else first


def _block(head: str, lines: Sequence[str]) -> str:
    return f"{head}(\n{textwrap.indent(chr(10).join(lines), '  ')}\n)" if lines else head


def _text(entry: _Member) -> str:
    return _block(f"({entry.name}): {entry.description}", [_text(child) for child in entry.children])


def _escape(text: str) -> str:
    return html.escape(text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…")


def _rows(entries: Sequence[_Member]) -> str:
    shown, rest = entries[:_CHILDREN_SHOWN], entries[_CHILDREN_SHOWN:]
    rows = "".join(map(_row, shown))
    if rest:
        parameters = sum(entry.parameters * entry.repeats for entry in rest)
        rows += _row(_Member(f"and {len(rest):,} more", "", parameters), "".join(map(_row, rest[:_MOST_CHILDREN])))
    return rows


def _row(entry: _Member, inside: str = "") -> str:
    inside = inside or _rows(entry.children)
    count = f"{entry.parameters * entry.repeats:,}" if entry.parameters else ""
    line = (
        f'<span class="name">{_escape(entry.name)}</span><span class="dim">{_escape(entry.description)}</span>'
        f'<span class="count">{count}</span>'
    )
    if not inside:
        return f'<div class="leaf">{line}</div>'
    return f"<details><summary>{line}</summary><div>{inside}</div></details>"
