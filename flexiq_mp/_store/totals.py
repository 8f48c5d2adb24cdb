"""Stores the totals of a `reduce`.

A fold task's total is a span of the role TOTALS. A worker that folds the items as it runs them
gives one total as the *result* of them all, and `total_parcels` lists those. Such a result holds
only whole, and at the indices that it came from.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable

from flexiq_mp._model.payloads import Block
from flexiq_mp._model.ranges import IndexSet, Span
from flexiq_mp._model.records import Role
from flexiq_mp._store import blocks
from flexiq_mp._store.transaction import Transaction


def note_result(tx: Transaction, node: int, parcel: int, span: Span) -> None:
    tx.run("INSERT INTO total_parcels VALUES (?, ?, ?, ?)", parcel, node, *span)


def results_of(
    tx: Transaction, node: int, start: int = 0, stop: int = sys.maxsize
) -> dict[int, Span]:
    """Return, by parcel, the items that each total among a node's results stands for."""
    rows = tx.rows(
        "SELECT parcel, start, stop FROM total_parcels WHERE node = ? AND start >= ? AND start < ?",
        node,
        start,
        stop,
    )
    return {parcel: (low, high) for parcel, low, high in rows}


def inputs(
    tx: Transaction, node: int, role: Role, span: Span, budget: int
) -> tuple[list[Block], int]:
    """Load the totals in a span, and the values of `role` that they do not cover, in order.

    It stops once the values exceed `budget` bytes and four times the totals, and says where.
    """
    found = list(_as_totals(blocks.blocks(tx, node, Role.TOTALS, *span)))
    budget, stop = max(budget, 4 * sum(block.payload.size for block in found)), span[1]
    folded = results_of(tx, node, *span)
    for low, high in IndexSet(block[:2] for block in found).gaps(*span):
        rows = blocks.spans(tx, node, role, low, high) if folded else []
        starts = {row.start for row in rows if row.parcel in folded}
        values = blocks.blocks(tx, node, role, low, high, budget)
        found += _as_totals(block for block in values if block.start in starts)
        found += [
            Block(max(low, block.start), min(high, block.stop), block.origin, block.payload)
            for block in values
            if block.start not in starts
        ]
        payloads = {id(block.payload): block.payload for block in values}
        if sum(payload.size for payload in payloads.values()) >= budget:
            stop = min(high, values[-1].stop)
    return sorted(found, key=lambda block: block.start), stop


def drop(tx: Transaction, node: int, start: int = 0, stop: int = sys.maxsize) -> None:
    """Drop the fold tasks' totals that start in a span."""
    tx.run(
        "DELETE FROM spans WHERE node = ? AND role = ? AND start >= ? AND start < ?",
        node,
        Role.TOTALS,
        start,
        stop,
    )


def drop_outdated(tx: Transaction, node: int) -> None:
    """After a change to a node's results, drop its totals but for the results that are whole."""
    drop(tx, node)
    tx.run(
        "DELETE FROM spans WHERE node = ?1 AND role = ?2 AND parcel IN"
        " (SELECT parcel FROM total_parcels WHERE node = ?1) AND (start, stop) <>"
        " (SELECT start, stop FROM total_parcels WHERE parcel = spans.parcel)",
        node,
        Role.RESULTS,
    )


def drop_results(tx: Transaction, node: int) -> None:
    """Drop the results that are totals, also those that a rerun has set aside."""
    tx.run(
        "DELETE FROM spans WHERE node = ?1 AND parcel IN"
        " (SELECT parcel FROM total_parcels WHERE node = ?1)",
        node,
    )


def whole(tx: Transaction, node: int) -> list[Block]:
    """Load the one total of a node that is folded to its end. Without values there is none."""
    return list(_as_totals(blocks.blocks(tx, node, Role.TOTALS, 0, 1)))


def _as_totals(found: Iterable[Block]) -> Iterable[Block]:
    return (block._replace(payload=block.payload._replace(is_total=True)) for block in found)
