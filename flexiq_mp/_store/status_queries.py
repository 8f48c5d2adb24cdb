"""Builds the status of a run, and of its children on demand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.records import NodeRecord, Role, RunKind, RunRecord
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp._model.status import NodeStatus, RunStatus
from flexiq_mp._store import queries
from flexiq_mp._store.blocks import TOUCHING
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction, error_from_json
from flexiq_mp.errors import UnknownRunError

_STATUS_QUERY = (
    "SELECT runs.key, id, kind, runs.name, runs.state, owner_pid, created_at, finished_at,"
    " runs.error, (SELECT seq FROM sqlite_sequence WHERE name = 'parcels'),"
    " (SELECT seq FROM sqlite_sequence WHERE name = 'failures'),"
    f" round, {queries.NODE_COLUMNS}"
    " FROM runs JOIN nodes ON run = runs.key {} ORDER BY runs.key, position"
)


class _StatusRows(NamedTuple):
    """A run's rows at one moment.

    A child's status is read later, on demand. The last three fields let that query ignore what was
    written since.
    """

    run: RunRecord
    has_had_owner: bool
    created_at: float
    finished_at: float | None
    error: ErrorRecord | None
    last_payload: int
    last_failure: int
    rounds: Mapping[int, int]


def status(store: Store, run: int) -> RunStatus:
    """Read the status of a run. One that is unfinished and has lost its owner is interrupted."""
    return _status_of(store, store.read(_read_rows, run))


def statuses(store: Store) -> list[RunStatus]:
    """Read the status of every run, the oldest first."""
    found = []
    for _, rows in groupby(store.read(Transaction.rows, _STATUS_QUERY.format("")), itemgetter(0)):
        with suppress(UnknownRunError):  # It had no owner, and was deleted meanwhile.
            found.append(_status_of(store, _parsed(list(rows))))
    return found


def _status_of(store: Store, rows: _StatusRows) -> RunStatus:
    state = rows.run.state
    if _is_abandoned(store, rows):
        rows = store.read(_read_rows, rows.run.key)  # The owner may have finished meanwhile.
        state = RunState.INTERRUPTED if _is_abandoned(store, rows) else rows.run.state
    nodes = {node.plan.name: _without_stale_running(node, state) for node in rows.run.nodes}
    failed = [node for node in nodes.values() if node.progress.state is NodeState.FAILED]
    error = rows.error or (failed[0].progress.error if failed else None)
    return RunStatus(
        rows.run.id,
        rows.run.name,
        str(rows.run.kind),
        state,
        failed[0].plan.name if failed else None,
        str(error) if error else None,
        rows.created_at,
        rows.finished_at if rows.run.state.is_final else None,
        MappingProxyType({name: _step_status(node) for name, node in nodes.items()}),
        lambda step, index: store.read(_child_status, rows, nodes[step], index),
    )


def _is_abandoned(store: Store, rows: _StatusRows) -> bool:
    is_open = rows.has_had_owner and not rows.run.state.is_final
    return is_open and not store.owners.is_owned(rows.run.key)


def _read_rows(tx: Transaction, run: int) -> _StatusRows:
    rows = tx.rows(_STATUS_QUERY.format("WHERE runs.key = ?"), run)
    if not rows:
        raise queries.run_is_gone()
    return _parsed(rows)


def _parsed(rows: Sequence[Any]) -> _StatusRows:
    """Make a record of one run's rows of `_STATUS_QUERY`."""
    run, run_id, kind, name, state, owner, created_at, finished_at, error = rows[0][:9]
    parcel, failure = rows[0][9:11]
    nodes = [queries.node_record(*row[12:]) for row in rows]
    return _StatusRows(
        RunRecord(run, run_id, RunKind(kind), name, RunState(state), {}, nodes),
        owner is not None,
        created_at,
        finished_at,
        error_from_json(error),
        parcel or 0,
        failure or 0,
        {node.key: row[11] for node, row in zip(nodes, rows, strict=True)},
    )


def _without_stale_running(node: NodeRecord, run_state: RunState) -> NodeRecord:
    """Clear "running" from a node of a run that has ended, whatever its owner wrote last."""
    progress = node.progress
    if not run_state.is_final or not (progress.running or progress.state is NodeState.RUNNING):
        return node
    state = progress.state if progress.state.is_final else NodeState.PENDING
    return node._replace(progress=progress._replace(state=state, running=()))


def _step_status(node: NodeRecord) -> NodeStatus:
    plan, progress = node.plan, node.progress
    is_counted = plan.kind.has_children and (progress.sealed or not plan.after)
    total, completed, failed = (
        (progress.total, progress.completed, progress.failed) if is_counted else (None, None, None)
    )
    attempts = progress.attempts + (bool(progress.running) and not plan.kind.has_children)
    error = str(progress.error) if progress.error else None
    return NodeStatus(
        plan.name,
        progress.state,
        attempts,
        error,
        total,
        completed,
        failed,
        plan.kind,
        plan.after,
        plan.condition,
    )


def _child_status(tx: Transaction, rows: _StatusRows, node: NodeRecord, index: int) -> NodeStatus:
    """Read the status that one item of a map or fan-out had when `rows` was read."""
    name, progress = f"{node.plan.name}[{index}]", node.progress
    failures = tx.rows(
        "SELECT retry_at IS NULL, type, message FROM failures WHERE node = ? AND item = ?"
        " AND key <= ? AND (cleared IS NULL OR cleared > ?) ORDER BY key",
        node.key,
        index,
        rows.last_failure,
        rows.rounds[node.key],
    )
    error, is_dead = None, False
    if failures:
        is_dead, type_name, message = failures[-1]
        error = str(ErrorRecord(type_name, message))
    if is_dead:
        return NodeStatus(name, NodeState.FAILED, len(failures), error)
    has_result = tx.value(
        f"SELECT 1 FROM spans WHERE {TOUCHING} AND +parcel <= ?5",
        node.key,
        Role.RESULTS,
        index,
        index + 1,
        rows.last_payload,
    )
    is_done = progress.state is NodeState.COMPLETED or _contains(progress.released, index)
    if has_result or is_done:
        return NodeStatus(name, NodeState.COMPLETED, len(failures) + 1)
    if _contains(progress.running, index):
        return NodeStatus(name, NodeState.RUNNING, len(failures) + 1, error)
    state = NodeState.CANCELLED if progress.state.is_final else NodeState.PENDING
    return NodeStatus(name, state, len(failures), error)


def _contains(spans: Sequence[tuple[int, int]], index: int) -> bool:
    return any(start <= index < stop for start, stop in spans)
