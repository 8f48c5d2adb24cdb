"""The commands that only read a store."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

import flexiq_mp as fq
from flexiq_mp._display.text import duration, escape_controls, print_notice, shortened
from flexiq_mp.cli.messages import errors_of, headline, show
from flexiq_mp.cli.options import is_unused, open_client, run_argument, store_option

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_LONGEST_CELL = 100
_RUN_FIELDS = ("id", "name", "kind", "state", "failed_step", "error", "created_at", "finished_at")


@click.command()
@store_option
@json_option
def runs(store: str | None, as_json: bool) -> None:
    """List the runs in a store, the oldest first."""
    found: list[fq.RunStatus] = []
    if not is_unused(store):
        with open_client(store) as client:
            found = client.statuses()
    if as_json:
        _show_json([_run_fields(each) for each in found])
    elif found:
        _show_table("RUN KIND NAME STATE DONE FAILED CREATED", [*map(_run_row, found)])
    else:
        print_notice("there are no runs")


@click.command()
@run_argument
@click.argument("node", required=False)
@store_option
@json_option
def status(run_id: str, node: str | None, store: str | None, as_json: bool) -> None:
    """Show a run's state, or that of one step or child.

    NODE is a step's name, or a child such as 'square[2]'.
    """
    with open_client(store) as client:
        run = client.run(run_id)
        found, seconds = run.status(), run.durations()
        nodes = list(found.steps.values()) if node is None else [found.node(node)]
    if as_json and node is None:
        _show_json(
            _run_fields(found)
            | {
                "steps": {
                    each.name: asdict(each) | {"seconds": seconds.get(each.name)} for each in nodes
                }
            }
        )
    elif as_json:
        _show_json(asdict(nodes[0]) | {"seconds": seconds.get(nodes[0].name)})
    else:
        if node is None:
            show(headline(found.id, found.state, found.error))
        _show_table(
            "NODE STATE DONE FAILED ATTEMPTS TOOK ERROR",
            [_node_row(each, seconds.get(each.name)) for each in nodes],
        )


@click.command()
@run_argument
@store_option
@json_option
def failures(run_id: str, store: str | None, as_json: bool) -> None:
    """Show what failed in a run, with tracebacks.

    Loading the failed items runs code from the store, so use it only on a store that you trust.
    """

    with open_client(store) as client:
        reports = errors_of(client.run(run_id))
    if as_json:
        _show_json([asdict(each) for each in reports])
    elif reports:
        show("\n\n".join(map(str, reports)))
    else:
        print_notice(f"nothing has failed in run {run_id!r}")


@click.command()
@run_argument
@click.option("-o", "--output", default="-", metavar="PATH", help="Default: stdout.")
@store_option
def report(run_id: str, output: str, store: str | None) -> None:
    """Write a run's graph, failures and timeline as one HTML page."""
    with open_client(store) as client:
        client.run(run_id).write_report(output)


def _counts(node: fq.NodeStatus) -> tuple[int, int, int]:
    """Its tasks, and how many have completed and failed. A plain step is one task."""
    if node.fan_out_count is None:
        return node.kind != "fan_out", node.state == "completed", node.state == "failed"
    return node.fan_out_count, node.completed or 0, node.failed or 0


def _totals(run: fq.RunStatus) -> list[int]:
    return [sum(column) for column in zip(*map(_counts, run.steps.values()), strict=True)]


def _run_fields(run: fq.RunStatus) -> dict[str, Any]:
    counts = dict(zip(("tasks", "completed", "failed"), _totals(run), strict=True))
    return {name: getattr(run, name) for name in _RUN_FIELDS} | counts


def _count_cells(tasks: int, completed: int, failed: int) -> list[str]:
    return [f"{completed:,}/{tasks:,}", f"{failed:,}"]


def _run_row(run: fq.RunStatus) -> list[str]:
    created = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.created_at))
    name = shortened(run.name, _LONGEST_CELL)
    return [run.id, run.kind, name, run.state, *_count_cells(*_totals(run)), created]


def _node_row(node: fq.NodeStatus, seconds: float | None) -> list[str]:
    error = shortened(node.error or "", _LONGEST_CELL)
    return [
        node.name,
        node.state,
        *_count_cells(*_counts(node)),
        f"{node.attempts:,}",
        "" if seconds is None else duration(seconds),
        error,
    ]


def _show_table(header: str, rows: Sequence[Sequence[str]]) -> None:
    lines = [header.split(), *([*map(escape_controls, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    show("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _show_json(value: object) -> None:
    import json

    click.echo(json.dumps(value, indent=2))
