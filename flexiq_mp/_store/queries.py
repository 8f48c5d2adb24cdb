"""Reads runs and nodes."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.payloads import ErrorRecord, Payload
from flexiq_mp._model.records import (
    AttemptCounts,
    NodeKind,
    NodePlan,
    NodeProgress,
    NodeRecord,
    Role,
    RunKind,
    RunRecord,
)
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp._store import blocks, kept, totals, values
from flexiq_mp._store.transaction import Transaction, error_from_json
from flexiq_mp.errors import UnknownRunError

NODE_COLUMNS = (
    "nodes.key, plan, nodes.state, total, sealed, completed, failed, attempts, nodes.error, parts,"
    " released, running"
)


@functools.lru_cache(64)
def plan_to_json(plan: NodePlan) -> str:
    defaults = asdict(TaskOptions())
    given = {name: each for name, each in asdict(plan.options).items() if each != defaults[name]}
    return json.dumps({**plan._asdict(), "options": given})


@functools.lru_cache(4096)
def plan_from_json(text: str) -> NodePlan:
    fields = json.loads(text)
    return NodePlan(
        fields["name"],
        NodeKind(fields["kind"]),
        TaskOptions(**fields["options"]),
        tuple(fields["after"]),
        fields["condition"],
        tuple(fields["inputs"]),
        fields["max_children"],
        fields.get("flatten", False),
        fields.get("on_error", "raise"),
        fields.get("has_kwargs", False),
        fields.get("folds", False),
    )


def find(tx: Transaction, run_id: str) -> int | None:
    """Return the key of the run with this id, or None."""
    key: int | None = tx.value("SELECT key FROM runs WHERE id = ?", run_id)
    return key


def listing(tx: Transaction) -> list[tuple[int, str, str]]:
    """Return the key, id and kind of every run, oldest first."""
    return tx.rows("SELECT key, id, kind FROM runs ORDER BY key")


def run_columns(tx: Transaction, run: int, columns: str) -> Any:
    """Return these columns of a run's rows in `runs` and `recipes`."""
    row = tx.row(f"SELECT {columns} FROM runs JOIN recipes ON run = key WHERE key = ?", run)
    if row is None:
        raise run_is_gone()
    return row


def run_is_gone() -> UnknownRunError:
    return UnknownRunError("the run is no longer in the store")


def load_summary(tx: Transaction, run: int, *, with_settings: bool = True) -> RunRecord:
    """Load a run and its nodes' counts, at a cost that does not grow with their items."""
    run_id, kind, name, state, settings = run_columns(tx, run, "id, kind, name, state, settings")
    rows = tx.rows(f"SELECT {NODE_COLUMNS} FROM nodes WHERE run = ? ORDER BY position", run)
    nodes = [node_record(*row) for row in rows]
    parsed = json.loads(settings) if with_settings else {}
    return RunRecord(run, run_id, RunKind(kind), name, RunState(state), parsed, nodes)


def node_record(key: int, plan: str, *progress: Any) -> NodeRecord:
    """Make a record of a row of `NODE_COLUMNS`."""
    return NodeRecord(key, plan_from_json(plan), _progress(*progress))


def record(tx: Transaction, run: int, *, with_settings: bool = True) -> RunRecord:
    """Load all that a tracker is built from: the summary, and the state of each item."""
    found = load_summary(tx, run, with_settings=with_settings)
    nodes = [_with_items(tx, node) for node in found.nodes]
    if found.kind is RunKind.WORKFLOW and (unchecked := kept.to_check(tx, run)):
        nodes = [node._replace(needs_check=node.key in unchecked) for node in nodes]
    return found._replace(nodes=nodes)


def plan_of(tx: Transaction, node: int) -> NodePlan:
    return plan_from_json(tx.value("SELECT plan FROM nodes WHERE key = ?", node))


def is_indexed(tx: Transaction, node: int) -> bool:
    """Tell whether a node's results depend on their indices, by random streams or as totals."""
    plan = plan_of(tx, node)
    is_found = tx.row("SELECT 1 FROM indexed_nodes WHERE node = ?", node) is not None
    return is_found or plan.options.seed is not None or bool(totals.results_of(tx, node))


def map_progress(tx: Transaction, run: int) -> tuple[int, list[tuple[int, int]], bool, NodePlan]:
    """Return a map's node, the items that have a result, whether all are stored, and its plan."""
    node, is_sealed, completed, plan = tx.row(
        "SELECT key, sealed, completed, plan FROM nodes WHERE run = ? AND position = 0", run
    )
    return node, _result_spans(tx, node) if completed else [], bool(is_sealed), plan_from_json(plan)


def fingerprint(tx: Transaction, run: int) -> dict[str, Mapping[str, str]]:
    return dict(json.loads(run_columns(tx, run, "fingerprint")[0]))


def load_final_error(tx: Transaction, run: int) -> tuple[ErrorRecord | None, Any]:
    """Return the error that stopped a run, and the summary that its driver left."""
    error, summary = run_columns(tx, run, "error, summary")
    return error_from_json(error), summary and json.loads(summary)


def code(tx: Transaction, run: int, kind: str, name: str | None = None) -> dict[str, Payload]:
    """Load a run's pickled code of one kind, by name. With `name`, load only that."""
    rows = tx.rows(
        "SELECT name, parcel FROM code WHERE run = ? AND kind = ?"
        + (" AND name = ?" if name else ""),
        run,
        kind,
        *filter(None, [name]),
    )
    return {name: tx.get(payload) for name, payload in rows}


def function(tx: Transaction, run: int, step: str) -> Payload:
    return code(tx, run, "function", step)[step]


def shared_code(tx: Transaction, run: int) -> dict[str, dict[str, Payload]]:
    """Load a run's initializer and definitions, by kind and name."""
    found: dict[str, dict[str, Payload]] = {"initializer": {}, "definition": {}}
    rows = tx.rows("SELECT kind, name, parcel FROM code WHERE run = ? AND kind <> 'function'", run)
    for kind, name, parcel in rows:
        found[kind][name] = tx.get(parcel)
    return found


def size(tx: Transaction) -> int:
    """Return the bytes of all the store's payloads."""
    return int(tx.value("SELECT total(size) + total(length(data)) FROM parcels"))


def durations(tx: Transaction, run: int) -> dict[str, float]:
    """Return the seconds from each step's first recorded batch to its last, if it has any."""
    rows = tx.rows(
        "SELECT name, max(started + seconds) - min(started) FROM nodes JOIN ("
        " SELECT node, started, seconds FROM spans"
        " WHERE node IN (SELECT key FROM nodes WHERE run = ?1)"
        " UNION ALL SELECT node, started, seconds FROM failures"
        " WHERE node IN (SELECT key FROM nodes WHERE run = ?1)"
        ") ON node = key WHERE started IS NOT NULL GROUP BY key ORDER BY position",
        run,
    )
    return dict(rows)


def to_cancel(tx: Transaction) -> list[int]:
    """Return the runs that someone has asked to cancel."""
    return [key for (key,) in tx.rows("SELECT key FROM runs WHERE cancel_requested")]


def to_serve(tx: Transaction, only: int | None = None) -> list[int]:
    """Return the unfinished runs that are queued for `flexiq-mp worker`."""
    rows = tx.rows(
        "SELECT key FROM runs WHERE served AND state IN ('pending', 'running', 'interrupted')"
        + ("" if only is None else f" AND key = {only:d}")
    )
    return [key for (key,) in rows]


def unfinished_named(tx: Transaction, name: str) -> list[tuple[int, str]]:
    """Return the key and id of the latest few unfinished runs with this name."""
    return tx.rows(
        "SELECT key, id FROM runs WHERE name = ? AND state <> 'completed' AND NOT served"
        " ORDER BY key DESC LIMIT 3",
        name,
    )


def _progress(*row: Any) -> NodeProgress:
    state, total, sealed, completed, failed, attempts, error, parts, released, running = row
    return NodeProgress(
        NodeState(state),
        total,
        bool(sealed),
        completed,
        failed,
        attempts,
        error_from_json(error),
        parts,
        _spans_from_json(released),
        _spans_from_json(running),
    )


def _spans_from_json(text: str) -> list[tuple[int, int]]:
    return [] if text == "[]" else [(start, stop) for start, stop in json.loads(text)]


def _result_spans(tx: Transaction, node: int) -> list[tuple[int, int]]:
    return tx.rows("SELECT start, stop FROM spans WHERE node = ? AND role = ?", node, Role.RESULTS)


def _with_items(tx: Transaction, node: NodeRecord) -> NodeRecord:
    """Add to a node which items are done, which are dead letters, and the others' attempts."""
    if node.plan.flatten:  # Counted anew, since reruns and repairs take results away.
        count = values.count_flattened(tx, blocks.spans(tx, node.key, Role.RESULTS))
        node = node._replace(progress=node.progress._replace(parts=count))
    if node.plan.folds:
        last = "SELECT max(stop) FROM spans WHERE node = ? AND role = ?"
        node = node._replace(
            totals=[span[:2] for span in blocks.spans(tx, node.key, Role.TOTALS)],
            values_to_fold=(node.plan.source and tx.value(last, node.key, Role.ITEMS)) or 0,
        )
    if not node.progress.attempts:
        return node
    failed = tx.rows(
        "SELECT item, count(*) > count(retry_at), sum(NOT crashed), sum(crashed), max(retry_at)"
        " FROM failures WHERE node = ? AND cleared IS NULL GROUP BY item",
        node.key,
    )
    dead = [item for item, is_dead, *_ in failed if is_dead]
    attempt_counts = {
        item: AttemptCounts(*counts) for item, is_dead, *counts in failed if not is_dead
    }
    return node._replace(done=_result_spans(tx, node.key), dead=dead, attempt_counts=attempt_counts)
