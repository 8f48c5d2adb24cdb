"""The throttle of one queue: requests wait in its receiver, which offers them to its parents."""

from __future__ import annotations

import heapq
import random
import zlib
from bisect import bisect_left, bisect_right, insort
from collections import deque
from typing import Any, NamedTuple

from flexiq_mp._model.options import TaskOptions, Throttle
from flexiq_mp._model.ranges import Groups, IndexSet, Span, count_in
from flexiq_mp._scheduling.backlog import Backlog, Rank
from flexiq_mp._scheduling.memory import Demand
from flexiq_mp._scheduling.sizing import BatchSizer

# Each range that a batch hands back has a cost, and so has each block that lies in a gap.
_MAX_RANGES, _MAX_GAP = 256, 4_096


class Request:
    """The tasks of one node that are ready to run. `owner` is whatever finds the node again."""

    def __init__(self, owner: Any, options: TaskOptions, partition_key: str | None) -> None:
        self.owner = owner
        self.queue = options.queue
        self.priority = options.priority
        self.partition_key = partition_key
        self.sizer = BatchSizer()
        self.demand = Demand(options)
        self.waiting = IndexSet()  # in the receiver's buffer
        self.rank: Rank | None = None  # its place there, if it has one
        self.divisible = False
        self.closed = False
        self.folds = False  # A worker that gets a whole range of it folds the results.
        self.allows_gaps = False  # A batch may pass over items that are not in it.
        self.to_come = 0  # about how many more items are being read
        self.block_ends: list[int] = []  # of the items that have come since it was loaded
        self._cuts: list[int] = []
        self.groups = Groups(options.batch_size, self._cuts) if options.batch_size else None
        # Each chunk has its own age, or an endless input would starve every later request.
        self._ages: deque[tuple[int, int]] = deque()

    def note_items(self, stop: int, age: int) -> None:
        if not self._ages or stop > self._ages[-1][0]:
            self._ages.append((stop, age))

    def cut_groups_at(self, *indices: int) -> None:
        """Make a group start at each of these items from now on."""
        for index in indices if self.groups else ():
            insort(self._cuts, index)

    def size_to_block_end(self, start: int, size: int) -> int:
        """Round a batch's size to whole blocks, or up to the end of one that it nearly ends."""
        ends = self.block_ends
        del ends[: bisect_right(ends, start)]
        count = bisect_right(ends, start + min(size + size // 4, self.sizer.max_items))
        return ends[count - 1] - start if count and not (self.groups or self.folds) else size

    def first_of(self, items: IndexSet, most: int) -> Span:
        """Return the first `most` of these items, or the whole groups that come nearest to that."""
        start, stop = items.first
        if start + most >= stop:
            return start, stop
        end = self.groups.end_near(start, start + most) if self.groups else start + most
        return start, min(stop, end)

    def restore_age(self, stop: int, age: int) -> None:
        """Give the items before `stop` the age that they had before they were taken out."""
        if age < self._ages[0][1]:
            self._ages.appendleft((stop, age))

    def current_rank(self) -> Rank | None:
        if not self.waiting:
            return None
        while len(self._ages) > 1 and self._ages[0][0] <= self.waiting.first[0]:
            self._ages.popleft()
        return -self.priority, self._ages[0][1]


class Piece(NamedTuple):
    """The part of a request that a parent has queued."""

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
        _, request, items = self.pieces[0]
        start, stop = request.first_of(items, most)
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
            self.unassigned -= count_in(found)
        return found


class Receiver:
    """Buffers any number of requests, and offers each to the parents until one accepts it."""

    def __init__(self, queue: str, throttle: Throttle, chance: random.Random) -> None:
        self.throttle = throttle
        self.has_queues = throttle.max_buffered_tasks is not None
        self.parents = [
            Parent(queue, throttle.concurrency_per_parent or 1, throttle.max_buffered_tasks)
            for _ in range(throttle.parents)
        ]
        self.buffered = 0
        self.rejections = 0
        self.needs_offer = False  # a request came, or room appeared
        self._chance = chance
        # One line for each parent's tied requests, and under None the one for all others.
        self._lines: dict[Parent | None, list[tuple[Rank, Request]]] = {
            parent: [] for parent in (None, *self.parents)
        }
        # The same for the runs that are not loaded yet.
        self.backlogs: dict[Parent | None, Backlog] = {}

    def backlog_for(self, partition_key: str | None) -> Backlog:
        return self.backlogs.setdefault(self._tied_parent(partition_key), Backlog())

    def is_near_front(self, parent: Parent | None, rank: Rank, places: int) -> bool:
        """Whether fewer than `places` requests in one line are ahead of this rank."""
        ahead = {each for at, each in self._lines[parent] if at == each.rank and at < rank}
        return len(ahead) < places

    def line_of(self, parent: Parent | None) -> list[Request]:
        """The buffered requests that are tied to this parent, or to none, roughly in order."""
        return list(dict.fromkeys(each for at, each in self._lines[parent] if at == each.rank))

    def resize(self, slots: int) -> None:
        if self.throttle.concurrency_per_parent is None:
            for parent in self.parents:
                parent.concurrency = max(1, -(-slots // len(self.parents)))
            self.needs_offer = True

    def add(self, request: Request, span: Span) -> None:
        request.waiting.add(*span)
        self._enqueue(request)

    def take(self, request: Request, most: int) -> Span:
        start, stop = request.first_of(request.waiting, most)
        request.waiting.remove(start, stop)
        self._enqueue(request)
        return start, stop

    def take_scattered(self, request: Request, most: int) -> list[Span]:
        """Take up to `most` items, from as many ranges as one batch may have."""
        spans: list[Span] = []
        for span in request.waiting.leading(most):
            if len(spans) == _MAX_RANGES or (spans and span[0] - spans[-1][1] > _MAX_GAP):
                break
            spans.append(span)
        request.waiting.remove(spans[0][0], spans[-1][1])
        self._enqueue(request)
        return spans

    def withdraw(self, request: Request, start: int, stop: int) -> list[Span]:
        found = request.waiting.within(start, stop)
        request.waiting.remove(start, stop)
        self._enqueue(request)
        for parent in self.parents:
            found += parent.withdraw(request, start, stop)
        return found

    def next_for(self, parent: Parent) -> tuple[Rank, Request] | None:
        """The first buffered request that `parent` may take."""
        free, tied = self._head(None), self._head(parent)
        return min(free, tied) if free and tied else free or tied

    def offer(self) -> None:
        """Offer requests in order. One that is rejected keeps later ones from its parents."""
        if not (self.has_queues and self.needs_offer):
            return
        parents = list(self.parents)
        while heads := [head for head in map(self.next_for, parents) if head]:
            rank, request = min(heads)
            tied = self._tied_parent(request.partition_key)
            choices = [tied] if tied else self._chance.sample(parents, len(parents))
            if not any(self._offer_to(parent, request, rank) for parent in choices):
                parents = [parent for parent in parents if parent not in choices]
        self.needs_offer = False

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

    def _enqueue(self, request: Request) -> None:
        self.needs_offer = True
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
