"""The page of `clika profile --html`: a table of the steps beside a drawing of the fused graph. It has no scripts."""

from __future__ import annotations

import html
import itertools
import math
import string
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources

from clika_core._cli.console import duration
from clika_core._cli.steps import TimedStep, total_seconds
from clika_core._printable import printable

Point = tuple[float, float]

_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW, _MARGIN = 190, 38, 206, 60, 70
_BOX_CHARACTERS = 26
# One for each device, from a palette that most colour-blind readers tell apart.
_HUES = (205, 28, 160, 325)


def render_page(title: str, summary: str, steps: Sequence[TimedStep], sources: Mapping[int, set[int]]) -> str:
    hues = dict(zip(dict.fromkeys(step.device for step in steps), itertools.cycle(_HUES), strict=False))
    slowest, total = max((step.seconds for step in steps), default=0) or 1, total_seconds(steps) or 1
    # The square root keeps steps of middling cost apart from those that cost nothing.
    styles = {s.number: f"--hue:{hues[s.device]};--cost:{math.sqrt(s.seconds / slowest):.2f}" for s in steps}
    by_time = sorted(steps, key=lambda step: -step.seconds)
    template = resources.files(__package__).joinpath("data/profile.html").read_text("utf-8")
    return string.Template(template).substitute(
        title=_text(title),
        summary=_text(summary),
        legend="".join(f'<span style="--hue:{hue}"><i></i>{_text(device)}</span>' for device, hue in hues.items()),
        rows="\n".join(_row(step, styles[step.number], total, slowest) for step in by_time),
        graph=_drawing([step for step in steps if not step.nested], sources, styles, total),
    )


def _text(text: object) -> str:
    return html.escape(printable(text))


def _row(step: TimedStep, style: str, total: float, slowest: float) -> str:
    number = step.number if step.nested else f'<a href="#box{step.number}">{step.number}</a>'
    figures = [number, duration(step.seconds), f"{step.seconds / total:.1%}", *step.speeds()]
    kernel = step.kernel + (f" (nested, {step.calls} calls)" if step.nested else "")
    nodes = "".join(f"<li>{_text(op)} {_text(name)}</li>" for op, name in zip(step.operators, step.nodes, strict=True))
    return (
        f'<tr id="row{step.number}" style="{style}">{"".join(f"<td>{figure}</td>" for figure in figures)}'
        f'<td><div class="bar" style="width:{step.seconds / slowest:.1%}"></div></td>'
        f"<td><details><summary>{_text(kernel)} <small>{_text(_operators(step))}</small></summary>"
        f"<ul>{nodes}</ul></details></td></tr>"
    )


def _operators(step: TimedStep) -> str:
    text = " ".join(dict.fromkeys(step.operators)) or step.kernel
    return text if len(text) <= _BOX_CHARACTERS else f"{text[: _BOX_CHARACTERS - 1]}…"


def _drawing(
    steps: Sequence[TimedStep], sources: Mapping[int, set[int]], styles: Mapping[int, str], total: float
) -> str:
    places = _lay_out(sources)
    width = max((x for x, _ in places.values()), default=0) + _BOX_WIDTH + _MARGIN
    height = max((y for _, y in places.values()), default=0) + _ROW
    edges = [_edge(places[source], places[number]) for number in sources for source in sorted(sources[number])]
    boxes = [_box(step, places[step.number], styles[step.number], total) for step in steps]
    return "\n".join([f'<svg width="{width}" height="{height}">', *edges, *boxes, "</svg>"])


def _lay_out(sources: Mapping[int, set[int]]) -> dict[int, Point]:
    """The top left corner of each step's box: below its sources, and as near to its first reader as it can be."""
    rows: dict[int, int] = {}
    readers = defaultdict(list)
    for number, earlier in sources.items():
        rows[number] = max((rows[source] + 1 for source in earlier), default=0)
        for source in earlier:
            readers[source].append(number)
    for number in reversed(rows):
        rows[number] = min((rows[reader] - 1 for reader in readers[number]), default=rows[number])
    places: dict[int, Point] = {}
    taken: dict[int, int] = defaultdict(int)
    for number, row in rows.items():
        places[number] = _MARGIN + taken[row] * _COLUMN, 10 + row * _ROW
        taken[row] += 1
    return places


def _edge(source: Point, reader: Point) -> str:
    (x0, y0), (x1, y1) = source, reader
    if y1 - y0 > _ROW:
        # It passes other rows, so it swings out to the left of their boxes.
        y0, y1, swing = y0 + _BOX_HEIGHT / 2, y1 + _BOX_HEIGHT / 2, min(x0, x1) - min(15 + (y1 - y0) / 10, _MARGIN)
        return f'<path d="M{x0} {y0}C{swing} {y0} {swing} {y1} {x1} {y1}"/>'
    x0, x1, y0 = x0 + _BOX_WIDTH / 2, x1 + _BOX_WIDTH / 2, y0 + _BOX_HEIGHT
    return f'<path d="M{x0} {y0}C{x0} {y1} {x1} {y0} {x1} {y1}"/>'


def _box(step: TimedStep, place: Point, style: str, total: float) -> str:
    x, y = place
    tip = "\n".join(map(_text, [f"{step.kernel} on {step.device}", *step.nodes]))
    figures = f"{step.number} · {duration(step.seconds)} · {step.seconds / total:.1%}"
    return (
        f'<a id="box{step.number}" href="#row{step.number}" style="{style}"><title>{tip}</title>'
        f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5"/>'
        f'<text x="{x + 8}" y="{y + 16}">{_text(_operators(step))}</text>'
        f'<text x="{x + 8}" y="{y + 31}" class="figures">{figures}</text></a>'
    )
