"""Writes the tracker's changes."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import zip_longest

from flexiq_mp._model import records
from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._model.records import BatchTiming, Change, NodeProgress, Role
from flexiq_mp._model.states import RunState
from flexiq_mp._store import blocks as stored
from flexiq_mp._store import file_notes, kept, totals, values
from flexiq_mp._store.blocks import TOUCHING
from flexiq_mp._store.transaction import Transaction, error_to_json

_NO_TIMING = None, None, None


def apply(tx: Transaction, run: int, changes: Iterable[Change]) -> None:
    """Write the changes of one run, in their order."""
    for change in changes:
        match change:
            case records.NodeChanged(node, progress):
                _save_progress(tx, node, progress)
            case records.BlocksAdded(node, role, blocks, timing):
                add_blocks(tx, run, node, role, blocks, timing)
            case records.AttemptFailed():
                _add_failure(tx, run, change)
            case records.ItemsAdded(node, chunk):
                add_chunk(tx, run, node, chunk)
            case records.Dropped():
                _drop(tx, change)
            case records.RunChanged():
                _save_run_state(tx, run, change)
            case records.Expanded(node, source):
                _expand(tx, run, node, source)
            case records.Checked(node, reuse):
                _add_reused(tx, node, reuse)
                kept.note_matched(tx, node)
            case records.TotalsReplaced(node, total, timing):
                totals.drop(tx, node, *total[:2] if total else ())
                add_blocks(tx, run, node, Role.TOTALS, [total] if total else [], timing)
            case records.FoundIndexed(node):
                tx.run("INSERT OR IGNORE INTO indexed_nodes VALUES (?)", node)
            case records.ResultInvalidated(node, at):
                cut_out_results(tx, node, at, at + 1)
            case records.FailedRequeued(node, wiped):
                if wiped:
                    reset(tx, node)
                else:
                    _requeue_failed(tx, node)


def add_chunk(tx: Transaction, run: int, node: int, chunk: records.ItemChunk) -> None:
    """Store a chunk of items, with the definitions and fingerprints that came with it."""
    add_blocks(tx, run, node, Role.ITEMS, chunk.blocks, lines=chunk.lines)
    save_code(tx, run, "definition", chunk.definitions)
    if chunk.reuse:
        _add_reused(tx, node, chunk.reuse)
    if chunk.fingerprint:
        known = json.loads(tx.value("SELECT fingerprint FROM recipes WHERE run = ?", run))
        merged = json.dumps({**known, **chunk.fingerprint})
        tx.run("UPDATE recipes SET fingerprint = ? WHERE run = ?", merged, run)


def _add_reused(tx: Transaction, node: int, reuse: records.Reuse) -> None:
    kept.add(tx, node, Role.RESULTS, reuse.results)
    kept.add(tx, node, Role.STALE, reuse.stale)
    if reuse.parts:
        kept.restore_parts(tx, node)


def add_blocks(
    tx: Transaction,
    run: int,
    node: int,
    role: Role,
    blocks: Sequence[Block],
    timing: BatchTiming | None = None,
    lines: Sequence[int] = (),
) -> None:
    """Store blocks of items, results or parts. A payload that several share is stored once."""
    payloads = {id(block.payload): block.payload for block in blocks}
    keys = dict(zip(payloads, tx.put_blocks(run, [*payloads.values()]), strict=True))
    for identity, payload in payloads.items():
        if payload.files:
            file_notes.save(tx, node, keys[identity], payload.files)
    rows = []
    for (start, stop, origin, payload), line in zip_longest(blocks, lines):
        key = keys[id(payload)]
        if payload.is_total:
            totals.note_result(tx, node, key, (start, stop))
        rows.append((node, int(role), start, stop, origin, key, line, *(timing or _NO_TIMING)))
        timing = None  # It belongs to the whole, and the first row carries it.
    tx.connection.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)


def save_code(
    tx: Transaction, run: int, kind: str, payloads: Mapping[str, Payload], *, is_new: bool = False
) -> None:
    """Store pickled code of one kind, in place of any with the same name."""
    for name, payload in payloads.items():
        if not is_new:
            tx.run("DELETE FROM code WHERE run = ? AND kind = ? AND name = ?", run, kind, name)
        tx.run("INSERT INTO code VALUES (?, ?, ?, ?)", run, kind, name, tx.put(run, payload))


def cut_out_results(tx: Transaction, node: int, start: int, stop: int) -> None:
    """Forget these items' results, and keep their neighbours'."""
    role = Role.RESULTS
    for low, high, *rest in tx.rows(
        "SELECT start, stop, origin, parcel, line, worker, started, seconds"
        f" FROM spans WHERE {TOUCHING}",
        node,
        role,
        start,
        stop,
    ):
        if stop < high:
            marks = ", ".join("?" * 10)
            tx.run(f"INSERT INTO spans VALUES ({marks})", node, role, stop, high, *rest)
        this = "node = ?1 AND role = ?2 AND start = ?3"
        if low < start:
            tx.run(f"UPDATE spans SET stop = ?4 WHERE {this}", node, role, low, start)
        else:
            tx.run(f"DELETE FROM spans WHERE {this}", node, role, low)


def forget_outcomes(tx: Transaction, node: int, spans: Sequence[tuple[int, int]]) -> None:
    """Forget the results and failures of these items, and reopen their node and run."""
    if not spans:
        return
    for start, stop in spans:
        cut_out_results(tx, node, start, stop)
        tx.run("DELETE FROM failures WHERE node = ? AND item >= ? AND item < ?", node, start, stop)
    recount(tx, node)


def mark_pending(tx: Transaction, run: int) -> None:
    tx.run("UPDATE runs SET state = 'pending' WHERE key = ?", run)


def recount(tx: Transaction, node: int) -> None:
    """Count a node's outcomes anew, and reopen it and its run."""
    totals.drop_outdated(tx, node)
    completed = tx.value(
        "SELECT coalesce(sum(stop - start), 0) FROM spans WHERE node = ? AND role = ?",
        node,
        Role.RESULTS,
    )
    attempts, failed = tx.row(
        "SELECT count(*), coalesce(sum(retry_at IS NULL AND cleared IS NULL), 0)"
        " FROM failures WHERE node = ?",
        node,
    )
    tx.run(
        "UPDATE nodes SET state = 'pending', completed = ?, failed = ?, attempts = ? WHERE key = ?",
        completed,
        failed,
        completed + attempts,
        node,
    )
    tx.run(
        "UPDATE runs SET state = 'pending' WHERE key = (SELECT run FROM nodes WHERE key = ?)", node
    )


def reset(tx: Transaction, node: int) -> None:
    """Forget all of a node's items, results and failures, but not what a rerun has set aside."""
    tx.run("DELETE FROM spans WHERE node = ? AND role <= ?", node, Role.PARTS)
    if tx.value(
        "SELECT json_extract(plan, '$.kind') NOT IN ('step', 'fan_in', 'reduce')"
        " FROM nodes WHERE key = ?",
        node,
    ):
        kept.drop_stale(tx, node)  # They stand at the indices of items that are gone.
    tx.run("DELETE FROM failures WHERE node = ?", node)
    _save_progress(tx, node, NodeProgress())


def _requeue_failed(tx: Transaction, node: int) -> None:
    """Start a new round for a node, in which its dead letters no longer count."""
    tx.run("UPDATE nodes SET round = round + 1 WHERE key = ?", node)
    tx.run(
        "UPDATE failures SET cleared = (SELECT round FROM nodes WHERE key = ?1)"
        " WHERE node = ?1 AND cleared IS NULL AND item IN"
        " (SELECT item FROM failures WHERE node = ?1 AND cleared IS NULL AND retry_at IS NULL)",
        node,
    )


def _expand(tx: Transaction, run: int, node: int, source: records.NodeRecord) -> None:
    """Give a node its items, as rows that share the payloads of their source."""
    if source.plan.kind.has_children:
        items = values.spans(tx, source, partial(tx.put, run))
    else:
        items = stored.spans(tx, source.key, Role.PARTS)
    kept.add(tx, node, Role.ITEMS, items)


def _drop(tx: Transaction, change: records.Dropped) -> None:
    """Delete the blocks that touch the range `fresh` and lie wholly `within` another."""
    node, role, fresh, within = change
    tx.run(
        f"DELETE FROM spans WHERE {TOUCHING} AND +start >= ?5 AND stop <= ?6",
        node,
        role,
        *fresh,
        *within,
    )
    if role is Role.RESULTS:
        tx.run("DELETE FROM failures WHERE node = ? AND item >= ? AND item < ?", node, *fresh)


def _add_failure(tx: Transaction, run: int, change: records.AttemptFailed) -> None:
    node, (item, error, crashed), attempt, retry_at, timing = change
    payload = tx.put(run, error.pickled) if error.pickled else None
    tx.run(
        "INSERT INTO failures VALUES (NULL, ?, ?, ?, ?, ?, NULL, ?, ?, ?, ?, ?, ?, ?)",
        node,
        item,
        attempt,
        int(crashed),
        retry_at,
        error.type_name,
        error.message,
        error.traceback,
        payload,
        *(timing or _NO_TIMING),
    )


def _save_progress(tx: Transaction, node: int, progress: NodeProgress) -> None:
    state, total, sealed, completed, failed, attempts, error, parts, released, running = progress
    tx.run(
        "UPDATE nodes SET state = ?, total = ?, sealed = ?, completed = ?, failed = ?,"
        " attempts = ?, error = ?, parts = ?, released = ?, running = ? WHERE key = ?",
        str(state),
        total,
        int(sealed),
        completed,
        failed,
        attempts,
        error_to_json(error),
        parts,
        json.dumps(released) if released else "[]",
        json.dumps(running) if running else "[]",
        node,
    )


def _save_run_state(tx: Transaction, run: int, change: records.RunChanged) -> None:
    state, error, summary = change
    if state is RunState.COMPLETED:
        file_notes.absorb_journals(tx, run)
    tx.run(
        "UPDATE runs SET state = ?1, error = ?2, summary = ?3, finished_at = ?4,"
        " cancel_requested = cancel_requested AND ?4 IS NULL WHERE key = ?5",
        str(state),
        error_to_json(error),
        json.dumps(summary) if summary else None,
        time.time() if state.is_final else None,
        run,
    )
