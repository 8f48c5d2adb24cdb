"""Decides which items go to which pool slot."""

from __future__ import annotations

import heapq
import itertools
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flexiq_mp._model import fold_tree
from flexiq_mp._model.options import DEFAULT_QUEUE, SCAN_QUEUE, TaskOptions, Throttle
from flexiq_mp._model.ranges import IndexSet, Span, count_in
from flexiq_mp._scheduling.backlog import Backlog, Rank
from flexiq_mp._scheduling.memory import Admission, Reservation
from flexiq_mp._scheduling.throttle import Parent, Receiver, Request

if TYPE_CHECKING:
    from flexiq_mp._model.status import Stats

_MAX_PASSED_OVER = 64  # the ranges that a turn looks past, for items that fit in memory


@dataclass(eq=False, slots=True)
class Assignment:
    """A batch in a slot. The range shrinks as items are accounted for.

    If the range has gaps, as after a few edits to a long input, `scattered` has its items.
    """

    request: Request
    rank: Rank
    parent: Parent
    slot: int
    start: int
    stop: int
    reservation: Reservation
    is_trial: bool = False
    overran: bool = False
    scattered: IndexSet | None = None

    def spans(self) -> list[Span]:
        return [(self.start, self.stop)] if self.scattered is None else list(self.scattered)

    def remove(self, ran: int, returned: Sequence[Span]) -> Sequence[Span]:
        """Take out the `returned` ranges, and the first `ran` of the rest. Return the former."""
        if (items := self.scattered) is None:
            self.start, self.stop = self.start + ran, self.stop - count_in(returned)
            return returned
        spans = [part for span in returned for part in items.within(*span)]
        for span in returned:
            items.remove(*span)
        if ran:
            items.remove(self.start, max(items.leading(ran))[1])
        end = self.stop if ran else self.start  # `start` moves only if an item ran.
        self.start, self.stop = items.bounds if items else (end, end)
        return spans


class Dispatcher:
    """Takes items from the queues' parents, and assigns them to slots in batches."""

    def __init__(self, throttles: Mapping[str, Throttle], chance: random.Random) -> None:
        self.receivers = {name: Receiver(name, each, chance) for name, each in throttles.items()}
        self.busy: dict[int, list[Assignment]] = {}  # by slot: the running one, and one ahead
        self.round_trip = 0.0
        self.capacity = 0  # the slots that the pool could get, if that is more than it has
        self.memory = Admission()
        self.held: Request | None = None  # the first that the last plan had no memory for
        self._held_parent: Parent | None = None
        self._chance = chance
        self.slot_count = 0
        self._ages = itertools.count()
        self._delayed: list[tuple[float, int, Request, Span]] = []
        # By key: the backlog of each run that is waiting in one, and of each with open files.
        self._deferred: dict[object, Backlog] = {}
        self._opened: dict[object, Backlog] = {}

    def defer(
        self, key: Any, open_files: Any, options: TaskOptions, partition_key: str | None
    ) -> None:
        """Put a run in a backlog. `take_due` gives back its key, and `open_files` if it has any."""
        backlog = self._deferred[key] = self.receiver_of(options.queue).backlog_for(partition_key)
        backlog.add((-options.priority, next(self._ages)), key, open_files)

    def is_deferred(self, key: object) -> bool:
        return key in self._deferred

    def take_due(self, may_load: Callable[[Any, int], bool]) -> tuple[int, Any, Any] | None:
        """The age, key and `open_files` of a run in a backlog that must be loaded now, if any.

        `may_load` gets its key, and how many loaded runs may be ahead of it.
        """
        places = 2 * max(1, self.slot_count)  # A turn gives each slot two batches at most.
        for receiver in self.receivers.values() if self._deferred else ():
            receiver.offer()
            for parent, backlog in receiver.backlogs.items():
                if (head := backlog.head()) is None:
                    continue
                priority, age, key, open_files = head
                if receiver.is_near_front(parent, (priority, age), places) and may_load(
                    key, places
                ):
                    backlog.pop(head)
                    del self._deferred[key]
                    if open_files:
                        self._opened[key] = backlog
                    return age, key, open_files
        return None

    def forget(self, key: object) -> None:
        """Drop what `defer` noted of a run that has ended."""
        if (backlog := self._deferred.pop(key, None)) is not None:
            backlog.forget(key, is_waiting=True)
        elif (backlog := self._opened.pop(key, None)) is not None:
            backlog.forget(key, is_waiting=False)

    def receiver_of(self, queue: str) -> Receiver:
        if queue == SCAN_QUEUE and queue not in self.receivers:
            self.receivers[queue] = Receiver(queue, Throttle(), self._chance)
            self.receivers[queue].resize(self.slot_count)
        return self.receivers.get(queue) or self.receivers[DEFAULT_QUEUE]

    def add(
        self, request: Request, span: Span, not_before: float = 0.0, age: int | None = None
    ) -> None:
        """Put items in line, behind all others of their priority unless they have an `age`."""
        age = next(self._ages) if age is None else age
        request.note_items(span[1], age)
        self.memory.expect(request.demand)
        if not_before:
            heapq.heappush(self._delayed, (not_before, age, request, span))
        else:
            self.receiver_of(request.queue).add(request, span)

    def withdraw(self, request: Request, start: int, stop: int) -> list[Span]:
        """Take out those of the items that wait for a slot, and say which they are."""
        return self.receiver_of(request.queue).withdraw(request, start, stop)

    def close(self, request: Request) -> None:
        request.closed = True
        self.withdraw(request, 0, sys.maxsize)

    def next_due(self) -> float | None:
        while self._delayed and self._delayed[0][2].closed:
            heapq.heappop(self._delayed)
        return self._delayed[0][0] if self._delayed else None

    def resize(self, slot_count: int) -> None:
        if slot_count != self.slot_count:
            self.slot_count = slot_count
            for receiver in self.receivers.values():
                receiver.resize(slot_count)

    def plan(self, slots: Sequence[int], now: float) -> list[Assignment]:
        """Fill the idle slots, in the order given, and then send ahead where that is safe."""
        self.resize(max(len(slots), self.capacity))
        while (due := self.next_due()) is not None and due <= now:
            _, _, request, span = heapq.heappop(self._delayed)
            self.add(request, span)
        for receiver in self.receivers.values():
            receiver.offer()
        self.memory.start_turn(len(slots), now)
        if not self._may_have_items():  # as in the last turns of every run
            self.held = self._held_parent = None
            return []
        made = self._fill([slot for slot in slots if slot not in self.busy])
        offered = set(slots)
        for slot, held in self.busy.items():
            if len(held) == 1 and slot in offered and self._may_follow(held[0]):
                rank, request, index = self._first_item(held[0].parent)
                if reservation := self.memory.admit_behind(request.demand, index, slot):
                    made.append(self._assign(held[0].parent, rank, request, reservation))
        return made

    def account(
        self, batch: Assignment, ran: int, completed: int, returned: Sequence[Span]
    ) -> None:
        """Note that `ran` items have an outcome, and put the `returned` ones back in line."""
        parent, request = batch.parent, batch.request
        receiver = self.receiver_of(parent.queue)
        receiver.needs_offer = True
        parent.completed += completed
        parent.assigned -= ran
        for span in batch.remove(ran, returned):
            parent.assigned -= span[1] - span[0]
            if not request.closed:
                self._put_back(parent, batch.rank, request, span)

    def finish(self, batch: Assignment) -> None:
        held = self.busy[batch.slot]
        held.remove(batch)
        self.memory.release(batch.reservation, batch.start - batch.reservation.index)
        if not held:
            del self.busy[batch.slot]
            batch.parent.running -= 1

    def stats(self) -> Stats:
        from flexiq_mp._model.status import ParentStats, Stats

        receivers = [each for name, each in self.receivers.items() if name != SCAN_QUEUE]
        return Stats(
            buffered_requests=sum(receiver.buffered for receiver in receivers)
            + len(self._deferred),
            rejections=sum(receiver.rejections for receiver in receivers),
            workers=self.slot_count,
            parents=tuple(
                ParentStats(parent.queue, parent.running, parent.queued, parent.completed)
                for receiver in receivers
                for parent in receiver.parents
            ),
        )

    def _may_have_items(self) -> bool:
        return any(each.buffered or each.has_queues for each in self.receivers.values())

    def _fill(self, idle: list[int]) -> list[Assignment]:
        """Assign the idle slots. Items that memory holds back keep their places in line."""
        made = []
        passed_over: list[tuple[Parent, Rank, Request, Span]] = []
        self.held = None
        if not idle:
            return []
        first, self._held_parent = self._held_parent, None
        while idle and (parent := self._next_parent(first)):
            first = None
            rank, request, index = self._first_item(parent)
            if reservation := self.memory.admit(request.demand, index, idle):
                idle.remove(reservation.slot)
                made.append(self._assign(parent, rank, request, reservation))
                continue
            if self.held is None:
                self.held, self._held_parent = request, parent
            if not self.memory.may_overtake or len(passed_over) == _MAX_PASSED_OVER:
                break
            size = 1 if request.demand.is_per_item else sys.maxsize
            passed_over.append((parent, rank, request, self._take(parent, request, size)))
        for parent, rank, request, span in reversed(passed_over):
            request.restore_age(span[1], rank[1])
            self._put_back(parent, rank, request, span)
        return made

    def _first_item(self, parent: Parent) -> tuple[Rank, Request, int]:
        head = self._next_of(parent)
        assert head is not None
        items = parent.pieces[0].items if parent.pieces else head[1].waiting
        return *head, items.first[0]

    def _take(self, parent: Parent, request: Request, size: int) -> Span:
        receiver = self.receivers[parent.queue]
        return parent.take(size) if receiver.has_queues else receiver.take(request, size)

    def _put_back(self, parent: Parent, rank: Rank, request: Request, span: Span) -> None:
        receiver = self.receivers[parent.queue]
        if receiver.has_queues:
            parent.accept(request, rank, span, first=True)
        else:
            receiver.add(request, span)

    def _next_of(self, parent: Parent) -> tuple[Rank, Request] | None:
        receiver = self.receivers[parent.queue]
        if not receiver.has_queues:
            return receiver.next_for(parent)
        return parent.pieces[0][:2] if parent.pieces else None

    def _next_parent(self, first: Parent | None = None) -> Parent | None:
        """Of the parents that are below their concurrency, the one with the foremost task.

        `first` goes before others of its priority, or their older tasks could take its memory.
        """
        ready = [
            ((head[0][0], -1) if parent is first else head[0], self._chance.random(), parent)
            for receiver in self.receivers.values()
            for parent in receiver.parents
            if parent.running < parent.concurrency and (head := self._next_of(parent))
        ]
        return min(ready, key=lambda entry: entry[:2])[2] if ready else None

    def _may_follow(self, running: Assignment) -> bool:
        # Only the same parent's tasks may follow, as they inherit its slot.
        head = self._next_of(running.parent)
        if head is None or running.overran or not running.request.sizer.is_quick(self.round_trip):
            return False
        # A whole range cannot be shared, so the last ones go to whichever slot is free first.
        waiting = head[1].waiting
        if head[1].folds and 0 < len(waiting) < 2 * self.slot_count * fold_tree.RANGE:
            start = waiting.first[0]
            if start == fold_tree.subtree_at(start)[0]:
                return False
        rival = self._next_parent()
        rival_head = self._next_of(rival) if rival else None
        return head[1].sizer.is_quick(self.round_trip) and not (
            rival_head and rival_head[0] < head[0]
        )

    def _assign(
        self, parent: Parent, rank: Rank, request: Request, reservation: Reservation
    ) -> Assignment:
        receiver, slot = self.receivers[parent.queue], reservation.slot
        waiting = len(request.waiting) + parent.unassigned
        slots = min(self.slot_count, parent.concurrency * len(receiver.parents))
        is_trial = bool(request.sizer.trial)
        is_needed_by_others = len(self.busy) + (slot not in self.busy) < slots
        to_share = waiting if is_needed_by_others else waiting + request.to_come
        size = request.sizer.size(to_share, slots, self.round_trip)
        size = request.size_to_block_end(reservation.index, size)
        if receiver.has_queues:
            # One batch must not hold all that the parent may, and leave its other slots idle.
            size = min(size, -(-parent.capacity // parent.concurrency))
        elif request.folds:
            size = request.sizer.size_to_fold(size, request.waiting.first[0], waiting, slots)
        if request.allows_gaps and not (receiver.has_queues or request.demand.alone):
            spans = receiver.take_scattered(request, size)
        else:
            spans = [self._take(parent, request, request.demand.max_batch(reservation.index, size))]
        start, stop = spans[0][0], spans[-1][1]
        batch = Assignment(request, rank, parent, slot, start, stop, reservation, is_trial)
        batch.scattered = IndexSet(spans) if spans[1:] else None
        parent.assigned += count_in(spans)
        parent.running += slot not in self.busy
        self.busy.setdefault(slot, []).append(batch)
        return batch
