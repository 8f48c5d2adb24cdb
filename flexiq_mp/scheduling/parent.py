"""A parent: a number of slots, and a bounded queue in front of them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from flexiq_mp.scheduling.ranges import IndexSet, Span
from flexiq_mp.scheduling.request import Rank, Request


class Piece(NamedTuple):
    rank: Rank
    request: Request
    items: IndexSet


def _priority(piece: Piece) -> int:
    return piece.rank[0]


class Parent:
    """Holds at most `concurrency + max_queued` items, counting those in its slots.

    Without `max_queued` it has no queue, and takes each batch from the receiver as it is due.
    """

    def __init__(self, queue: str, concurrency: int, max_queued: int | None) -> None:
        self.queue = queue
        self.concurrency = concurrency
        self.max_queued = max_queued
        self.pieces: list[Piece] = []  # by priority, then first in, first out
        self.unassigned = 0  # the items in `pieces`
        self.assigned = 0  # the items in slots
        self.running = 0  # the slots in use
        self.completed = 0

    @property
    def capacity(self) -> int:
        return self.concurrency + (self.max_queued or 0)

    @property
    def room(self) -> int:
        return self.capacity - self.unassigned - self.assigned

    @property
    def queued(self) -> int:
        return max(0, self.unassigned + self.assigned - self.concurrency)

    def accept(self, request: Request, rank: Rank, span: Span, *, first: bool = False) -> None:
        """Queue items last among their priority, or `first` if they had their turn already."""
        at = (bisect_left if first else bisect_right)(self.pieces, rank[0], key=_priority)
        neighbour = at if first else at - 1
        if 0 <= neighbour < len(self.pieces) and self.pieces[neighbour].request is request:
            self.pieces[neighbour].items.add(*span)
        else:
            self.pieces.insert(at, Piece(rank, request, IndexSet([span])))
        self.unassigned += span[1] - span[0]

    def take(self, most: int) -> Span:
        items = self.pieces[0].items
        start, stop = items.first
        stop = min(stop, start + most)
        items.remove(start, stop)
        if not items:
            del self.pieces[0]
        self.unassigned -= stop - start
        return start, stop

    def withdraw(self, request: Request, start: int, stop: int) -> list[Span]:
        found = []
        for piece in self.pieces:
            if piece.request is request:
                found += piece.items.within(start, stop)
                piece.items.remove(start, stop)
        if found:
            self.pieces = [piece for piece in self.pieces if piece.items]
            self.unassigned -= sum(high - low for low, high in found)
        return found
