"""The receiver of one queue: it buffers requests and offers them to its parents."""

from __future__ import annotations

import heapq
import random
import zlib

from flexiq_mp.options import Throttle
from flexiq_mp.scheduling.parent import Parent
from flexiq_mp.scheduling.ranges import Span
from flexiq_mp.scheduling.request import Rank, Request


class Receiver:
    def __init__(self, queue: str, throttle: Throttle, chance: random.Random) -> None:
        self.throttle = throttle
        self.has_queues = throttle.max_buffered_tasks is not None
        self.parents = [
            Parent(queue, throttle.concurrency_per_parent or 1, throttle.max_buffered_tasks)
            for _ in range(throttle.parents)
        ]
        self.buffered = 0
        self.rejections = 0
        self.has_news = False  # a request came, or room appeared
        self._chance = chance
        # One line for each parent's tied requests, and under None the one for all others.
        self._lines: dict[Parent | None, list[tuple[Rank, Request]]] = {
            parent: [] for parent in (None, *self.parents)
        }

    def share_out(self, slots: int) -> None:
        if self.throttle.concurrency_per_parent is None:
            for parent in self.parents:
                parent.concurrency = max(1, -(-slots // len(self.parents)))
            self.has_news = True

    def add(self, request: Request, span: Span) -> None:
        request.waiting.add(*span)
        self._line_up(request)

    def take(self, request: Request, most: int) -> Span:
        start, stop = request.waiting.first
        stop = min(stop, start + most)
        request.waiting.remove(start, stop)
        self._line_up(request)
        return start, stop

    def withdraw(self, request: Request, start: int, stop: int) -> list[Span]:
        found = request.waiting.within(start, stop)
        request.waiting.remove(start, stop)
        self._line_up(request)
        for parent in self.parents:
            found += parent.withdraw(request, start, stop)
        return found

    def next_for(self, parent: Parent) -> tuple[Rank, Request] | None:
        """The first buffered request that `parent` may take."""
        free, tied = self._head(None), self._head(parent)
        return min(free, tied) if free and tied else free or tied

    def offer(self) -> None:
        """Offer requests in order. One that is rejected keeps later ones from its parents."""
        if not (self.has_queues and self.has_news):
            return
        parents = list(self.parents)
        while heads := [head for head in map(self.next_for, parents) if head]:
            rank, request = min(heads)
            tied = self._tied_parent(request.partition_key)
            choices = [tied] if tied else self._chance.sample(parents, len(parents))
            if not any(self._offer_to(parent, request, rank) for parent in choices):
                parents = [parent for parent in parents if parent not in choices]
        self.has_news = False

    def admits(self, tasks: int, priority: int, partition_key: str | None) -> bool:
        """Whether some parent would take a new request whole, right now."""
        self.offer()
        tied = self._tied_parent(partition_key)
        for parent in [tied] if tied else self.parents:
            ahead = self.next_for(parent)
            if tasks <= parent.room and (ahead is None or ahead[1].priority < priority):
                return True
        self.rejections += 1
        return False

    def _offer_to(self, parent: Parent, request: Request, rank: Rank) -> bool:
        tasks = len(request.waiting)
        request.divisible |= tasks > parent.capacity
        if parent.room < (1 if request.divisible else tasks):
            self.rejections += 1
            return False
        while parent.room > 0 and request.waiting:
            parent.accept(request, rank, self.take(request, parent.room))
        return True

    def _tied_parent(self, partition_key: str | None) -> Parent | None:
        if partition_key is None:
            return None
        # Not hash(), which differs between processes.
        digest = zlib.crc32(partition_key.encode(errors="surrogatepass"))
        return self.parents[digest % len(self.parents)]

    def _line_up(self, request: Request) -> None:
        self.has_news = True
        rank = request.current_rank()
        if rank == request.rank:
            return
        self.buffered += (rank is not None) - (request.rank is not None)
        request.rank = rank
        if rank is not None:
            heapq.heappush(self._lines[self._tied_parent(request.partition_key)], (rank, request))

    def _head(self, parent: Parent | None) -> tuple[Rank, Request] | None:
        line = self._lines[parent]
        while line and line[0][0] != line[0][1].rank:
            heapq.heappop(line)  # That request has moved or left since.
        return line[0] if line else None
