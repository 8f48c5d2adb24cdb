"""Renders workflows, runs, failures and CSV reports as HTML."""

from __future__ import annotations

import reprlib
import time
import traceback
from collections.abc import Sequence
from typing import Any

from flexiq_mp._display.html import markup
from flexiq_mp._display.html.graph import graph
from flexiq_mp._display.html.markup import escaped, faint
from flexiq_mp._display.html.timeline import child_name, timeline
from flexiq_mp._display.text import duration, pluralize
from flexiq_mp._model.states import NodeState
from flexiq_mp._model.status import Failure, NodeStatus, RunStatus
from flexiq_mp._model.workflow import Workflow
from flexiq_mp._store.overview import ErrorGroup, Message, TimelineSegment

_MAX_STEP_ERRORS = 5
_CSV_COUNTS = ("read", "written", "rejected", "blank", "padded")


def html_of(value: object) -> str:
    """Render a `Workflow`, `RunStatus`, `Failure` or `CsvReport`."""
    match value:
        case Workflow():
            return _workflow_view(value)
        case RunStatus():
            return run_view(value)
        case Failure():
            return _failure_view(value)
    return _csv_view(value)


def run_view(
    status: RunStatus, errors: Sequence[ErrorGroup] = (), segments: Sequence[TimelineSegment] = ()
) -> str:
    """Render a run's graph, its failures and, given segments, its timeline."""
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(status.created_at))
    facts = [f"run {escaped(status.id, 60)}", f"started {began}"]
    if status.finished_at:
        facts.append(f"ended {duration(max(0, status.finished_at - status.created_at))} later")
    return markup.view(
        markup.title(status.name, markup.badge(status.state), faint(" · ".join(facts))),
        graph(list(status.steps.values()), has_run=True),
        _failures(status, errors),
        timeline(segments, status.steps),
    )


def _workflow_view(workflow: Workflow) -> str:
    steps = [
        NodeStatus(p.name, NodeState.PENDING, kind=p.kind, after=p.after, condition=p.condition)
        for p in (step.plan for step in workflow.steps.values())
    ]
    title = markup.title(workflow.name, faint(f"workflow of {pluralize(len(steps), 'step')}"))
    return markup.view(title, graph(steps, has_run=False))


def _failures(status: RunStatus, groups: Sequence[ErrorGroup]) -> str:
    """Render the dead letters grouped by error, then any other errors of the run."""
    blocks = [_group(group, status.steps[group.step], group is groups[0]) for group in groups]
    explained = {group.step for group in groups}
    failed = [step for step in status.steps.values() if step.state is NodeState.FAILED]
    others = [step for step in failed if step.name not in explained]
    for step in others[:_MAX_STEP_ERRORS]:
        blocks.append(markup.alarm(f"<b>{escaped(step.name)}</b>: {escaped(step.error or '')}"))
    if status.error and all(step.error != status.error for step in failed):
        blocks.append(markup.alarm(escaped(status.error, 500)))
    unlisted = sum(status.steps[name].failed or 0 for name in explained)
    unlisted -= sum(group.items for group in groups if status.steps[group.step].failed)
    if unlisted > 0:
        blocks.append(f"<div>{faint(f'and {unlisted:,} with other errors')}</div>")
    if unlisted_steps := len(others[_MAX_STEP_ERRORS:]):
        blocks.append(f"<div>{faint('and ' + pluralize(unlisted_steps, 'more failed step'))}</div>")
    return markup.heading("Failures") + "".join(blocks) if blocks else ""


def _group(group: ErrorGroup, step: NodeStatus, is_largest: bool) -> str:
    count = "" if step.fan_out_count is None else f"{pluralize(group.items, 'item')} of "
    lines = [f"<div><b>{escaped(group.type_name)}</b> in {count}{escaped(step.name)}</div>"]
    for message in group.messages:
        lines.append(_message(message, step, is_largest and message is group.messages[0]))
    if rest := group.items - sum(message.items for message in group.messages):
        lines.append(f"<div>{faint(f'and {rest:,} with other messages')}</div>")
    return markup.alarm(*lines)


def _message(message: Message, step: NodeStatus, is_open: bool) -> str:
    more = f" and {message.items - 1:,} more" if message.items > 1 else ""
    line = f"{escaped(message.text)} &ensp;{faint(child_name(step, message.first) + more)}"
    if not message.traceback:
        return f"<div>{line}</div>"
    return (
        f'<details{" open" * is_open}><summary style="display:list-item;cursor:pointer">{line}'
        f"</summary>{markup.traceback_block(message.traceback)}</details>"
    )


def _failure_view(failure: Failure) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 160
    error = traceback.TracebackException.from_exception(failure.exception, limit=0)
    lines = [
        f"<div><b>{escaped(type(failure.exception).__name__)}</b>: {escaped(str(error))}</div>"
    ]
    if failure.index is not None:
        item = f'<span style="{markup.MONOSPACE}">{escaped(short.repr(failure.item))}</span>'
        lines.append(f"<div>{faint('item')} {item}</div>")
    if failure.traceback:
        lines.append(markup.traceback_block(failure.traceback))
    attempts = faint(pluralize(failure.attempts, "attempt"))
    title = markup.title(failure.name, markup.badge("failed"), attempts)
    return markup.view(title, markup.alarm(*lines))


def _csv_view(report: Any) -> str:
    tiles = []
    for name in _CSV_COUNTS:
        count = getattr(report, f"rows_{name}")
        colour = markup.RED if name == "rejected" and count else markup.GREY
        tiles.append(
            f'<div style="padding:5px 14px;border:1px solid {colour};border-radius:6px;background:'
            f'{colour}1f"><b style="font-size:15px">{count:,}</b><br>{faint(f"rows {name}")}</div>'
        )
    return markup.view(f'<div style="display:flex;flex-wrap:wrap;gap:8px">{"".join(tiles)}</div>')
