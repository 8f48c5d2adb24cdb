"""Draws steps as boxes in columns, or lists them when there are too many to draw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from flexiq_mp._display.html import markup
from flexiq_mp._display.html.markup import GREEN, GREY, RED, STATE_COLOURS, escaped
from flexiq_mp._display.text import pluralize
from flexiq_mp._model.records import NodeKind
from flexiq_mp._model.states import NodeState
from flexiq_mp._model.status import NodeStatus

_MAX_DRAWN, _MAX_LISTED = 30, 12
_WIDTH, _HEIGHT, _COLUMN_GAP, _ROW_GAP, _MARGIN = 178, 68, 36, 14, 5
_URGENCY = {NodeState.FAILED: 0, NodeState.RUNNING: 1}


class _Place(NamedTuple):
    """A slot in a column: a step's box, or a gap through which its arrows pass a later column."""

    step: str
    column: int


def graph(steps: Sequence[NodeStatus], *, has_run: bool) -> str:
    """Draw the steps, each of which must come after its predecessors."""
    if len(steps) > _MAX_DRAWN:
        return _listing(steps, has_run)
    if not steps:
        return ""
    columns: dict[str, int] = {}
    for step in steps:
        columns[step.name] = max((columns[name] + 1 for name in step.after), default=0)
    boxes = {step.name: _Place(step.name, columns[step.name]) for step in steps}
    routes = [
        (step, [*(_Place(name, at) for at in range(columns[name], box.column)), box])
        for step, box in zip(steps, boxes.values(), strict=True)
        for name in step.after
    ]
    middles = _arrange(list(boxes.values()), [route for _, route in routes])
    shapes = [_arrows(routes, middles)]
    shapes += [_box(step, boxes[step.name], middles, has_run) for step in steps]
    width = _left(max(columns.values())) + _WIDTH + _MARGIN
    height = max(middles[p] + _HEIGHT / 2 * (p in boxes.values()) for p in middles) + _MARGIN
    return markup.drawing(width, height, "The steps", "".join(shapes))


def _arrange(boxes: list[_Place], routes: list[list[_Place]]) -> dict[_Place, float]:
    """Give each place a vertical position, level with its predecessors if there is room."""
    sources: dict[_Place, list[_Place]] = {box: [] for box in boxes}
    for route in routes:
        for before, place in pairwise(route):
            sources.setdefault(place, []).append(before)
    middles: dict[_Place, float] = {}
    for column in range(max(box.column for box in boxes) + 1):
        preferred = {
            place: fmean([middles[source] for source in before] or [0])
            for place, before in sources.items()
            if place.column == column
        }
        top: float = _MARGIN
        for place in sorted(preferred, key=preferred.__getitem__):
            half = _HEIGHT / 2 if place in boxes else 0
            middles[place] = max(top + half, preferred[place])
            top = middles[place] + half + _ROW_GAP
    return middles


def _left(column: int) -> int:
    return _MARGIN + column * (_WIDTH + _COLUMN_GAP)


def _arrows(routes: list[tuple[NodeStatus, list[_Place]]], middles: dict[_Place, float]) -> str:
    """Draw the arrows, dashed for conditional steps. A piece that routes share is drawn once."""
    is_solid: dict[str, bool] = {}
    for step, route in routes:
        pieces = [f"M{_left(p.column)} {middles[p]:.0f}h{_WIDTH}" for p in route[1:-1]]
        for before, place in pairwise(route):
            x, bend = _left(place.column), _left(place.column) - _COLUMN_GAP // 2
            y0, y1 = round(middles[before]), round(middles[place])
            pieces.append(f"M{x - _COLUMN_GAP} {y0}C{bend} {y0} {bend - 6} {y1} {x - 6} {y1}h6")
        for piece in pieces:
            is_solid[piece] = is_solid.get(piece, False) or step.condition == "on_success"
        is_solid[f"M{_left(route[-1].column) - 7} {middles[route[-1]] - 4:.0f}l6 4l-6 4"] = True
    solid, dashed = ("".join(p for p in is_solid if is_solid[p] is v) for v in (True, False))
    return (
        f'<g fill="none" stroke="{GREY}" stroke-width="1.4"><path d="{solid}"/>'
        f'<path d="{dashed}" stroke-dasharray="4 3"/></g>'
    )


def _box(step: NodeStatus, place: _Place, middles: dict[_Place, float], has_run: bool) -> str:
    colour = STATE_COLOURS[step.state]
    first, second = _captions(step, has_run)
    outline = f'stroke="{colour}"' + ' stroke-dasharray="4 3"' * (step.state is NodeState.SKIPPED)
    drop = 0 if second else 8
    parts = [
        f"<title>{escaped(step.name)}{escaped(f': {step.error}') if step.error else ''}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{colour}1f" {outline}/>',
        f'<text x="10" y="{19 + drop}" font-size="13" font-weight="600">'
        f"{escaped(step.name, 20)}</text>",
        f'<text x="10" y="{35 + drop}" font-size="11" opacity=".75">{first}</text>',
        f'<text x="10" y="51" font-size="11">{second}</text>',
        _meter(step),
    ]
    if NodeKind(step.kind).has_children:  # A second card, behind the first.
        corner = f"M8 -4H{_WIDTH - 4}q8 0 8 8V{_HEIGHT - 8}"
        parts.append(f'<path d="{corner}" fill="none" opacity=".55" {outline}/>')
    x, y = _left(place.column), middles[place] - _HEIGHT / 2
    return f'<g transform="translate({x} {y:.0f})">{"".join(parts)}</g>'


def _captions(step: NodeStatus, has_run: bool) -> tuple[str, str]:
    """Give the two lines of text below a step's name."""
    kind = str(step.kind).replace("_", "-")
    condition = "" if step.condition == "on_success" else step.condition.replace("_", " ")
    if not has_run:
        return kind, condition
    first = f"{kind} · {step.state}"
    if step.fan_out_count is None:
        attempts = pluralize(step.attempts, "attempt") if step.attempts > 1 else ""
        return first, " · ".join(filter(None, [condition, attempts]))
    if step.failed:
        first = f"{kind if step.state is NodeState.FAILED else step.state} · {step.failed:,} failed"
    counts = f"{step.completed:,} of {step.fan_out_count:,}"
    return first, counts if step.fan_out_count >= 10**6 else f"{counts} done"


def _meter(step: NodeStatus) -> str:
    """Draw a fan-out's bar of completed and failed items."""
    if not step.fan_out_count:
        return ""
    full = _WIDTH - 20
    # Even one failure in a million gets a mark that can be seen.
    failed = max(3, full * step.failed / step.fan_out_count) if step.failed else 0
    done = min(full - failed, full * (step.completed or 0) / step.fan_out_count)
    return "".join(
        f'<rect x="{10 + x:.1f}" y="57" width="{width:.1f}" height="4" fill="{colour}"/>'
        for x, width, colour in ((0, full, f"{GREY}55"), (0, done, GREEN), (done, failed, RED))
    )


def _listing(steps: Sequence[NodeStatus], has_run: bool) -> str:
    """List the steps as text, failed and running ones first."""
    states = Counter(step.state for step in steps) if has_run else {}
    lines = [" ".join(markup.badge(state, count) for state, count in states.items())]
    for step in sorted(steps, key=lambda step: _URGENCY.get(step.state, 2))[:_MAX_LISTED]:
        after = f"after {escaped(', '.join(step.after), 50)}" if step.after else ""
        details = " · ".join(filter(None, [*_captions(step, has_run), after]))
        dot = f'<span style="color:{STATE_COLOURS[step.state]}">●</span>'
        lines.append(f"{dot} <b>{escaped(step.name, 50)}</b> &ensp;{markup.faint(details)}")
    lines.append(markup.faint(f"and {len(steps) - _MAX_LISTED:,} more steps"))
    return "".join(f'<div style="margin:3px 0">{line}</div>' for line in lines)
