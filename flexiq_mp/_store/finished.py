"""Reads what has finished so far in a run that may still be going."""

from __future__ import annotations

from collections import defaultdict

from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import NodeProgress, NodeRecord, Role
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp._store import blocks, queries
from flexiq_mp._store.blocks import TOUCHING
from flexiq_mp._store.transaction import Transaction

_PAGE_BYTES = 1 << 20

SpansByParcel = dict[int, list[tuple[int, int, int]]]  # each span's start, stop and origin


def has_settled(tx: Transaction, run: int, step: str, index: int | None) -> bool:
    """Tell whether a step, or its child `index`, has an outcome that the run will not replace."""
    record = queries.load_summary(tx, run, with_settings=False)
    # A retry that has not started yet is about to clear the failures.
    failures_stand = record.state is RunState.RUNNING

    def is_final(progress: NodeProgress) -> bool:
        if progress.state is NodeState.COMPLETED:  # unless results were lost, and are to be redone
            return progress.completed + progress.failed >= progress.total
        return failures_stand and progress.state.is_final

    node = next(each for each in record.nodes if each.plan.name == step)
    above = set(node.plan.after)
    for each in reversed(record.nodes):
        if each.plan.name in above:
            if not is_final(each.progress):
                return False
            above.update(each.plan.after)
    if index is None or is_final(node.progress):
        return is_final(node.progress)
    if index >= node.progress.total:
        return node.progress.sealed
    if tx.value(f"SELECT 1 FROM spans WHERE {TOUCHING}", node.key, Role.RESULTS, index, index + 1):
        return True
    return failures_stand and bool(blocks.dead_letters(tx, node.key, index, index + 1))


def next_page(
    tx: Transaction, node: NodeRecord, seen: IndexSet, start: int
) -> tuple[list[Block], SpansByParcel]:
    """Find the first results from `start` on that are not `seen`, and load a page of their items.

    The results are left in the store, as a few items may have very large ones.
    """
    for low, high in seen.gaps(start, node.progress.total):
        first = tx.value(
            f"SELECT max(start, ?3) FROM spans WHERE {TOUCHING} ORDER BY start LIMIT 1",
            node.key,
            Role.RESULTS,
            low,
            high,
        )
        if first is not None:
            break
    else:
        return [], {}
    items = blocks.blocks(tx, node.key, Role.ITEMS, first, node.progress.total, _PAGE_BYTES)
    spans: SpansByParcel = defaultdict(list)
    for low, high in seen.gaps(first, items[-1].stop if items else first + 1):
        for parcel, *span in tx.rows(
            f"SELECT parcel, max(start, ?3), min(stop, ?4), origin FROM spans WHERE {TOUCHING}",
            node.key,
            Role.RESULTS,
            low,
            high,
        ):
            spans[parcel].append(tuple(span))
    return items, spans


def parcel(tx: Transaction, key: int) -> Payload | None:
    """Load a payload, or return None if it has been dropped since its key was read."""
    return tx.get(key) if tx.value("SELECT 1 FROM parcels WHERE key = ?", key) else None
