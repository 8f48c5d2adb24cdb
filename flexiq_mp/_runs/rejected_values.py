"""Finds the items whose values a `reduce`'s `combine` rejects, for a retry with a fixed function.

A fold stops at its first such value. So the stored values are folded again here, which finds them
all, and spares the items whose values are good.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._model.fold_tree import FOLD, subtree_at
from flexiq_mp._model.payloads import Block
from flexiq_mp._model.ranges import IndexSet, Span
from flexiq_mp._model.records import NodeRecord, Role, RunRecord
from flexiq_mp._store import blocks, changes, kept, queries, totals
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction
from flexiq_mp._worker.folding import IN_COMBINE, IN_MERGE, Fold, Total, read_total
from flexiq_mp.errors import NotRunError


def find(session: RunSession, record: RunRecord, node: NodeRecord, live_fold: Any) -> list[int]:
    """Return the items of `node` that gave a value on which a fold fails, in order."""
    store, found = session.claim.store, set[int]()
    for each in record.nodes:
        plan = each.plan
        if plan.folds and (plan.source or plan.name) == node.plan.name and _failed(store, each):
            if not node.plan.kind.has_children:
                return [0]
            name = plan.name if plan.source else FOLD
            code = store.read(queries.function, record.key, name)
            fold = Fold.of(live_fold or session.serializer.load(code))
            for span in _rejected(session, node, fold, by_index=not plan.source):
                found.update(range(*span))
    # A total also spans the skipped items among its own.
    done = IndexSet(span[:2] for span in store.read(blocks.spans, node.key, Role.RESULTS))
    return sorted(filter(done.__contains__, found))


def forget(tx: Transaction, run: int, node: int, indices: list[int]) -> None:
    """Forget these results of a `reduce` call. Other totals stay: their values may have gone."""
    for index in indices:
        if not blocks.spans(tx, node, Role.ITEMS, index, index + 1):
            raise NotRunError(
                f"item {index:,} must run again, since combine rejected its value, but a call"
                " without a store keeps only its latest items: make the call again"
            )
        changes.cut_out_results(tx, node, index, index + 1)
        totals.drop(tx, node, index, index + 1)
    tx.run("UPDATE nodes SET completed = completed - ? WHERE key = ?", len(indices), node)


def _failed(store: Store, node: NodeRecord) -> bool:
    """Tell whether `combine` or `merge` raised. One that crashed or hung must not run here."""
    letters = store.read(blocks.dead_letters, node.key, 0, 1) if node.plan.source else []
    error = letters[0].error if letters else node.progress.error
    return error is not None and any(note in error.traceback for note in (IN_COMBINE, IN_MERGE))


class _Trial:
    """A total that notes the items whose values it cannot take.

    The fault may be the total's own: if it is one value that nothing has tested, or if it refuses
    as many values as it holds and those are fit to be totals. Its items then count as rejected too.
    """

    def __init__(self, new_total: Callable[[], Total], rejected: list[Span]) -> None:
        self._new_total, self._rejected = new_total, rejected
        self.total, self._items = new_total(), list[Span]()
        self._has_initial = bool(self.total)
        self._held = self._opposed = 0

    def add(self, items: list[Span], join: Callable[[Total, Any], Total], part: Any) -> None:
        count = sum(stop - start for start, stop in items)
        try:
            self.total = join(self.total, part)
        except Exception:
            self._rejected += items
            if self._held == 1 and not self._has_initial:
                self._rejected += self._items
                self.total, self._items, self._held = (), [], 0
                return
            with contextlib.suppress(Exception):
                join(join(self._new_total(), copy.deepcopy(part)), part)
                self._opposed += count
        else:
            self._items += items
            self._held += count

    def end(self) -> list[Span]:
        """Return the items that the total holds."""
        if self._opposed >= self._held:
            self._rejected += self._items
        return [*IndexSet(self._items)]


def _rejected(session: RunSession, node: NodeRecord, fold: Fold, *, by_index: bool) -> list[Span]:
    """Fold each range as a worker does, and merge their totals."""
    rejected: list[Span] = []
    start, stop = subtree_at(0)

    def combined(total: Total, value: Any) -> Total:
        if not total:
            return fold.begun_with(start, value)
        return (fold.combine_for(start, total[-1], [])(total[-1], value),)

    def merged(left: Total, right: Total) -> Total:
        return fold.merged(0, left, right) if left and right else left or right

    def new_total() -> Total:
        return fold.start_of(start)

    whole, part = _Trial(tuple, rejected), _Trial(new_total, rejected)
    for number, (items, value, is_total) in enumerate(_stored_values(session, node)):
        if (place := items[0] if by_index else number) >= stop:
            whole.add(part.end(), merged, part.total)
            start, stop = subtree_at(place)
            part = _Trial(new_total, rejected)
        part.add([items], (lambda _, total: total) if is_total else combined, value)
    whole.add(part.end(), merged, part.total)
    whole.end()
    return rejected


def _stored_values(session: RunSession, node: NodeRecord) -> Iterator[tuple[Span, Any, bool]]:
    """Yield each stored value or total, with its items and whether it is a total."""
    for block in _stored_blocks(session.claim.store, node):
        if block.payload.is_total:
            yield (block.start, block.stop), read_total(session.serializer, block), True
            continue
        results, broken = session.serializer.unpack(block)
        for index, result in enumerate(results, block.start):
            for value in () if index in broken else result if node.plan.flatten else [result]:
                yield (index, index + 1), value, False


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
