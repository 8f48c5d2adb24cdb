"""Finds the items whose values a `reduce`'s `combine` rejects, for a retry with a fixed function.

A fold stops at its first such value. So the stored values are folded again here, which finds them
all, and spares the items whose values are good.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.payloads import Block
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import NodeRecord, Role, RunRecord
from flexiq_mp._store import blocks, changes, kept, queries, totals
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction
from flexiq_mp._worker.folding import IN_COMBINE, Fold, read_total
from flexiq_mp.errors import NotRunError


def find(session: RunSession, record: RunRecord, node: NodeRecord, live_fold: Any) -> list[int]:
    """Return the items of `node` that gave a value on which a `combine` fails, in order."""
    store, found = session.claim.store, set[int]()
    for each in record.nodes:
        plan = each.plan
        if plan.folds and (plan.source or plan.name) == node.plan.name and _failed(store, each):
            if not node.plan.kind.has_children:
                return [0]
            name = plan.name if plan.source else FOLD
            code = store.read(queries.function, record.key, name)
            found.update(
                _rejected(session, node, Fold.of(live_fold or session.serializer.load(code)))
            )
    return sorted(found)


def forget(tx: Transaction, run: int, node: int, indices: list[int]) -> None:
    """Forget these results of a `reduce` call. Its totals stay, as their values may have gone."""
    for index in indices:
        if not blocks.spans(tx, node, Role.ITEMS, index, index + 1):
            raise NotRunError(
                f"item {index:,} must run again, since combine rejected its value, but a call"
                " without a store keeps only its latest items: make the call again"
            )
        changes.cut_out_results(tx, node, index, index + 1)
    tx.run("UPDATE nodes SET completed = completed - ? WHERE key = ?", len(indices), node)


def _failed(store: Store, node: NodeRecord) -> bool:
    """Tell whether `combine` raised. One that crashed or hung must not run in this process."""
    letters = store.read(blocks.dead_letters, node.key, 0, 1) if node.plan.source else []
    error = letters[0].error if letters else node.progress.error
    return error is not None and IN_COMBINE in error.traceback


def _rejected(session: RunSession, node: NodeRecord, fold: Fold) -> Iterator[int]:
    total = fold.start_of(0)
    first = None  # the item whose value is the total so far, which nothing has tested
    for block in _stored_blocks(session.claim.store, node):
        if block.payload.is_total:
            total, first = read_total(session.serializer, block), None
            continue
        results, broken = session.serializer.unpack(block)
        for index, result in enumerate(results, block.start):
            for value in () if index in broken else result if node.plan.flatten else [result]:
                if not total:
                    total, first = (copy.deepcopy(value),), index
                    continue
                try:
                    total = (fold.combine(total[0], value),)
                except Exception:
                    yield index
                    if first is not None:
                        yield first
                        total = ()
                first = None


def _stored_blocks(store: Store, node: NodeRecord) -> Iterator[Block]:
    """Yield a node's totals, and the results that they do not cover, in order."""
    folded = store.read(blocks.spans, node.key, Role.TOTALS)
    results = store.read(blocks.spans, node.key, Role.RESULTS)
    results = kept.without(results, IndexSet(span[:2] for span in folded))
    parcels = {span.parcel for span in folded}.union(store.read(totals.results_of, node.key))
    for start, stop, origin, parcel in sorted([*folded, *results]):
        payload = store.read(Transaction.get, parcel)
        if not payload.lost:
            yield Block(start, stop, origin, payload._replace(is_total=parcel in parcels))
