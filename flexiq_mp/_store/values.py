"""Lists a node's *values*, which are what the steps after it get, as spans numbered from 0.

They are its results, except that a flattened child has any number of them, and that a dead letter
has none or, under `on_error="collect"`, a `Failure`. No value is read or copied for this.
"""

from __future__ import annotations

import functools
import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter

from flexiq_mp._model.payloads import Payload, value_offsets
from flexiq_mp._model.records import NodeRecord, Role, StoredSpan
from flexiq_mp._pickling.failures import pickle_failures
from flexiq_mp._store import blocks
from flexiq_mp._store.transaction import Transaction

# Takes a new payload of `Failure`s, and returns the key that spans are to have for it.
SavePayload = Callable[[Payload], int]
# The index of a child, and then values of it and of the next: a parcel, and offsets in it.
_Slice = tuple[int, int, int, int]

_MAX_CACHED_PARCELS = 256


def spans(tx: Transaction, node: NodeRecord, save: SavePayload, start: int = 0) -> list[StoredSpan]:
    """Return the spans of a settled node's values, numbered without gaps from `start`."""
    results = blocks.spans(tx, node.key, Role.RESULTS)
    slices: Iterable[_Slice] = (
        _flattened(tx, results)
        if node.plan.flatten
        else ((low, parcel, low - origin, high - origin) for low, high, origin, parcel in results)
    )
    if node.plan.on_error == "collect":
        slices = heapq.merge(slices, _failures(tx, node, save), key=itemgetter(0))
    found: list[StoredSpan] = []
    for _, parcel, low, high in slices:
        origin, stop = start - low, start + high - low
        if found and found[-1][2:] == (origin, parcel):
            start = found.pop().start
        found.append(StoredSpan(start, stop, origin, parcel))
        start = stop
    return found


def spans_of_all(
    tx: Transaction, nodes: Iterable[NodeRecord], save: SavePayload, start: int
) -> list[StoredSpan]:
    """Return the spans of several nodes' values, with one unused index after each node's."""
    found: list[StoredSpan] = []
    for node in nodes:
        own = spans(tx, node, save, start)
        start = 1 + (own[-1].stop if own else start)
        found += own
    return found


def count_flattened(tx: Transaction, results: Sequence[StoredSpan]) -> int:
    """Count the values of these flattened children."""
    return sum(high - low for _, _, low, high in _flattened(tx, results))


def _flattened(tx: Transaction, results: Sequence[StoredSpan]) -> Iterator[_Slice]:
    @functools.lru_cache(_MAX_CACHED_PARCELS)
    def layout_of(parcel: int) -> tuple[Sequence[int], list[tuple[int, int, int]]]:
        offsets = value_offsets(tx.value("SELECT data FROM parcels WHERE key = ?", parcel))
        return offsets, tx.value_blocks(parcel)

    for start, stop, origin, parcel in results:
        offsets, rows = layout_of(parcel)
        low, high = offsets[start - origin], offsets[stop - origin]
        at = bisect_right(rows, low, key=itemgetter(1))
        while low < high:
            first, last, key = rows[at]
            yield start, key, low - first, min(high, last) - first
            low, at = last, at + 1


def _failures(tx: Transaction, node: NodeRecord, save: SavePayload) -> list[_Slice]:
    """Save a `Failure` for each dead letter. Those whose items share a payload share one too."""
    by_parcel: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for at in blocks.dead_indices(tx, node.key):
        (item,) = blocks.spans(tx, node.key, Role.ITEMS, at, at + 1)
        by_parcel[item.parcel].append((at, at - item.origin))
    found = []
    for parcel, places in by_parcel.items():
        letters = [
            (blocks.dead_letters(tx, node.key, at, at + 1)[0], offset) for at, offset in places
        ]
        key = save(pickle_failures(node.plan.name, letters, tx.get(parcel)))
        found += [(at, key, number, number + 1) for number, (at, _) in enumerate(places)]
    return sorted(found)
