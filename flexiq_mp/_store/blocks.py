"""Reads items, results and dead letters, still pickled."""

from __future__ import annotations

import sys

from flexiq_mp._model.payloads import Block, DeadLetter, ErrorRecord, NodeResults, Payload
from flexiq_mp._model.records import NodeRecord, Role, StoredSpan
from flexiq_mp._store.transaction import Transaction

# The spans of node ?1 and role ?2 that touch the items ?3 to ?4, found without a scan.
TOUCHING = (
    "node = ?1 AND role = ?2 AND start < ?4 AND stop > ?3 AND start >= coalesce("
    "(SELECT max(start) FROM spans WHERE node = ?1 AND role = ?2 AND start <= ?3), 0)"
)


def blocks(
    tx: Transaction, node: int, role: Role, start: int, stop: int, budget: int = sys.maxsize
) -> list[Block]:
    """Load the blocks that touch a range, in order, until they hold `budget` bytes."""
    found: list[Block] = []
    loaded: dict[int, Payload] = {}
    cursor = tx.execute(
        f"SELECT start, stop, origin, parcel FROM spans WHERE {TOUCHING} ORDER BY start",
        node,
        int(role),
        start,
        stop,
    )
    try:
        for low, high, origin, key in cursor:
            if key not in loaded:
                if budget <= 0:
                    break
                loaded[key] = tx.get(key)
                budget -= loaded[key].size
            found.append(Block(low, high, origin, loaded[key]))
    finally:
        cursor.close()
    return found


def spans(
    tx: Transaction, node: int, role: Role, start: int = 0, stop: int = sys.maxsize, limit: int = -1
) -> list[StoredSpan]:
    """Return up to `limit` spans that touch a range, in order, without loading their payloads."""
    rows = tx.rows(
        f"SELECT start, stop, origin, parcel FROM spans WHERE {TOUCHING} ORDER BY start LIMIT ?5",
        node,
        int(role),
        start,
        stop,
        limit,
    )
    return list(map(StoredSpan._make, rows))


def item_block(tx: Transaction, node: int, index: int) -> Block | None:
    return next(iter(blocks(tx, node, Role.ITEMS, index, index + 1)), None)


def dead_letters(
    tx: Transaction, node: int, start: int, stop: int, limit: int = -1
) -> list[DeadLetter]:
    rows = tx.rows(
        "SELECT item, attempt, type, message, traceback, parcel FROM failures"
        " WHERE node = ? AND item >= ? AND item < ? AND retry_at IS NULL AND cleared IS NULL"
        " ORDER BY item LIMIT ?",
        node,
        start,
        stop,
        limit,
    )
    return [
        DeadLetter(item, ErrorRecord(kind, message, trace, payload and tx.get(payload)), attempt)
        for item, attempt, kind, message, trace, payload in rows
    ]


def dead_indices(tx: Transaction, node: int) -> list[int]:
    rows = tx.rows(
        "SELECT item FROM failures WHERE node = ? AND retry_at IS NULL AND cleared IS NULL"
        " ORDER BY item",
        node,
    )
    return [item for (item,) in rows]


def items_at(tx: Transaction, node: int, ranges: list[tuple[int, int]]) -> list[Block]:
    """Load the blocks that hold these items, each once."""
    found: list[Block] = []
    for start, stop in ranges:
        start = max(start, found[-1].stop if found else 0)
        if start < stop:
            found += blocks(tx, node, Role.ITEMS, start, stop)
    return found


def outcomes(tx: Transaction, node: NodeRecord, only: int | None = None) -> NodeResults:
    """Load all that is recorded of a node, or `only` of one child."""
    plan, progress = node.plan, node.progress
    is_expanded = progress.sealed or not plan.after
    has_children = plan.kind.has_children and is_expanded
    start, stop = (0, progress.total if has_children else 1) if only is None else (only, only + 1)
    results = blocks(tx, node.key, Role.RESULTS, start, stop)
    intact = [block for block in results if not block.payload.lost]
    gap_starts = [start, *(block.stop for block in intact)]
    gap_stops = [*(block.start for block in intact), stop]
    items = items_at(tx, node.key, list(zip(gap_starts, gap_stops, strict=True)))
    unfinished = progress.error if not progress.failed else None
    reason = f"{plan.name!r} has no result here: it is {progress.state}"
    return NodeResults(
        plan.name,
        has_children,
        start,
        stop,
        results,
        dead_letters(tx, node.key, start, stop),
        items,
        unfinished or ErrorRecord("NotRunError", reason),
        progress.released if only is None else (),
        plan.flatten,
        plan.on_error,
    )


def line_anchor(tx: Transaction, node: int, item: int) -> tuple[int, int]:
    """Return the last item up to `item` whose line in the source is recorded, and that line."""
    row: tuple[int, int] = tx.row(
        "SELECT start, line FROM spans WHERE node = ? AND role = ? AND start <= ?"
        " AND line IS NOT NULL ORDER BY start DESC LIMIT 1",
        node,
        Role.ITEMS,
        item,
    )
    return row
