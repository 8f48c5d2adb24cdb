"""Keeps sets of indices as ranges."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

Span = tuple[int, int]


def count_in(spans: Iterable[tuple[Any, ...]]) -> int:
    """Count the indices in spans, or in blocks and other tuples that begin as a span does."""
    count: int = sum([span[1] - span[0] for span in spans])
    return count


class Groups(NamedTuple):
    """The groups of items that a function with a `batch_size` gets, one in each call.

    A group ends at each multiple of `size`, and at each of the sorted `cuts` that failures made.
    """

    size: int
    cuts: Sequence[int] = ()

    def around(self, index: int) -> Span:
        start, at = index - index % self.size, bisect_right(self.cuts, index)
        return (
            max(start, self.cuts[at - 1]) if at else start,
            min([start + self.size, *self.cuts[at : at + 1]]),
        )

    def end_near(self, start: int, wanted: int) -> int:
        """Return the last end of a group up to `wanted`, or else the first one after `start`."""
        return max(self.around(wanted)[0], self.around(start)[1])

    def within(self, start: int, stop: int) -> Groups:
        cuts = self.cuts
        return Groups(self.size, cuts[bisect_right(cuts, start) : bisect_left(cuts, stop)])


class IndexSet:
    """A set of integers whose cost grows with its number of ranges, not of members.

    `len` counts members, and iteration yields the ranges as `(start, stop)`.
    """

    __slots__ = ("_edges", "_size")

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []  # start, stop, start, stop, ... in rising order
        self._size = 0
        for start, stop in spans:
            self.add(start, stop)

    @classmethod
    def of(cls, indices: Iterable[int]) -> IndexSet:
        return cls((index, index + 1) for index in indices)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, index: int) -> bool:
        return bisect_right(self._edges, index) % 2 == 1

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    @property
    def first(self) -> Span:
        return self._edges[0], self._edges[1]

    @property
    def bounds(self) -> Span:
        return self._edges[0], self._edges[-1]

    def leading(self, most: int) -> Iterator[Span]:
        """Yield the ranges of the first `most` members."""
        edges = iter(self._edges)
        for start, stop in zip(edges, edges, strict=True):
            if most <= 0:
                return
            yield start, min(stop, start + most)
            most -= stop - start

    def add(self, start: int, stop: int) -> None:
        edges = self._edges
        if start < stop and (not edges or start >= edges[-1]):  # the usual case, made quick
            self._size += stop - start
            if edges and start == edges[-1]:
                edges[-1] = stop
            else:
                edges += start, stop
        else:
            self._set(start, stop, member=True)

    def remove(self, start: int, stop: int) -> None:
        self._set(start, stop, member=False)

    def around(self, index: int) -> Span:
        """Return the range that holds the member `index`."""
        at = bisect_right(self._edges, index)
        return self._edges[at - 1], self._edges[at]

    def within(self, start: int, stop: int) -> list[Span]:
        """List the ranges of members from `start` to `stop`."""
        return self._runs(start, stop, member=True)

    def gaps(self, start: int, stop: int) -> list[Span]:
        """List the ranges that are missing from `start` to `stop`."""
        return self._runs(start, stop, member=False)

    def _runs(self, start: int, stop: int, *, member: bool) -> list[Span]:
        if start >= stop:
            return []
        low = bisect_right(self._edges, start)
        if low == len(self._edges) or stop <= self._edges[low]:
            return [(start, stop)] if low % 2 == member else []
        cuts = [start, *self._edges[low : bisect_left(self._edges, stop)], stop]
        first = 0 if low % 2 == member else 1
        return list(zip(cuts[first::2], cuts[first + 1 :: 2], strict=False))

    def _set(self, start: int, stop: int, *, member: bool) -> None:
        changed = 0
        for low, high in self._runs(start, stop, member=not member):
            changed += high - low
        if not changed:
            return
        self._size += changed if member else -changed
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, stop)
        self._edges[low:high] = [start] * (low % 2 != member) + [stop] * (high % 2 != member)
