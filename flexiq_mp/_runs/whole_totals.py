"""Keeps a rerun of a `reduce` from reusing part of a total."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flexiq_mp._model.fold_tree import subtree_at
from flexiq_mp._model.ranges import Span
from flexiq_mp._model.records import ItemChunk, Reuse, StoredSpan, joined_chunks


class WholeTotals:
    """Holds chunks back while their items match a stored total, until it is known if all do.

    `totals` has the items of each such parcel. `begun` are matches from before the first chunk.
    """

    def __init__(self, totals: Mapping[int, Span], begun: Sequence[StoredSpan]) -> None:
        self._totals = totals
        self._matched = {span.parcel: span.stop - span.start for span in begun}
        self._chunks: list[ItemChunk] = []
        self._reuse = Reuse([], [])

    @property
    def is_holding(self) -> bool:
        return bool(self._chunks)

    def portion(self, position: int, most: int) -> int:
        return min(most, subtree_at(position)[1] - position)

    def add(self, chunk: ItemChunk, reuse: Reuse) -> ItemChunk:
        """Take a chunk with its matches, and return all that need not be held any longer."""
        self._chunks.append(chunk)
        results, stale = [*self._reuse.results], [*self._reuse.stale, *reuse.stale]
        stop, is_open = chunk.blocks[-1].stop if chunk.blocks else None, not chunk.blocks
        for span in reuse.results:
            if span.parcel not in self._totals:
                results.append(span)
                continue
            start, end = self._totals[span.parcel]
            count = self._matched.pop(span.parcel, 0) + span.stop - span.start
            if count == end - start:
                results.append(StoredSpan(start, end, start, span.parcel))
            elif count == span.stop - start:
                self._matched[span.parcel], is_open = count, span.stop == stop
        self._reuse = Reuse(results, stale)
        if is_open and not chunk.last:
            return ItemChunk()
        whole = joined_chunks(self._chunks)._replace(last=chunk.last, reuse=self._reuse)
        self._chunks, self._reuse = [], Reuse([], [])
        self._matched.clear()
        return whole
