"""Decides whether memory allows a batch to start. It is given readings, and takes none itself.

Each running batch has a *reservation*: the private bytes that its worker is expected to reach.
What a worker has yet to take of that is its *growth*. A batch starts if its growth fits in the
*spare* memory, which is most of the free memory less the growth of all others.

With 1,000 MB free, 900 are spare. A batch that needs 500 starts, and leaves 400, so a second one
waits. Once the first has taken 300, a reading finds 700 free and a growth of 200: 430 are spare.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flexiq_mp._model.memory import Allowance, MemoryReading
from flexiq_mp._model.options import PER_ITEM, TaskOptions
from flexiq_mp._model.ranges import IndexSet, Span

NEW_WORKER_BYTES = 12 << 20
_USABLE_SHARE = 0.9
_RECENT_PEAKS, _MEDIAN_OF = 8, 3
# Between two readings, a worker that takes 2 GB a second gets a tenth of the free memory.
_BYTES_PER_INTERVAL_SECOND = 20e9
_MIN_INTERVAL, _MAX_INTERVAL, _INTERVAL_PER_WORKER = 0.01, 0.1, 0.002


class Demand:
    """What is known of the memory that one node's items need."""

    __slots__ = ("_peaks", "alone", "asked", "declared", "is_per_item", "learned")

    def __init__(self, options: TaskOptions) -> None:
        self.declared = options.memory if isinstance(options.memory, int) else 0
        self.is_per_item = options.memory == PER_ITEM
        self.asked: dict[int, int] = {}  # by index: what the `memory` function said in a worker
        self.alone = IndexSet()  # the items that were killed for lack of memory
        self.learned = 0  # the likely peak of a worker's private bytes during the next item
        self._peaks: list[int] = []

    def learn(self, peak: int, items: int) -> None:
        """Take the peak of a batch that has ended, or 0 if it ended between two readings.

        The estimate is the highest recent peak that is near the median of the latest. So a few
        large items do not slow the small ones down, and each costs one uncounted kill at worst.
        """
        weight = 2 if items > 1 and 2 * peak < self.learned else 1  # All its items were small.
        self._peaks = peaks = (self._peaks + [peak] * weight)[-_RECENT_PEAKS:]
        if not self.is_per_item and (peak or self.learned):
            latest = sorted(peaks[-_MEDIAN_OF:])
            median = latest[len(latest) // 2]
            self.learned = max(each for each in peaks if each <= 2 * median)

    def learn_from_running(self, peak: int) -> None:
        """Take the peak so far of a running batch, which counts until the first one ends."""
        if not (self._peaks or self.is_per_item):
            self.learned = max(self.learned, peak)

    def max_batch(self, index: int, size: int) -> int:
        """Cut the size of a batch that starts at `index`, so that killed items stay apart."""
        killed = self.alone.within(index, index + size) if self.alone else ()
        return max(1, killed[0][0] - index) if killed else size


@dataclass(eq=False, slots=True)
class Reservation:
    """The memory that is set aside for one batch."""

    demand: Demand
    index: int  # of its first item
    slot: int
    base: int  # its worker's private bytes when it was admitted
    declared: int  # what it needs on top of those
    allowance: Allowance | None = None
    peak: int = 0
    is_alone: bool = False  # Nothing else may run beside it.
    has_overtaken: bool = False  # It started while an earlier item waited for memory.
    stops_idle_workers: bool = False  # They hold memory that it may need.

    @property
    def target(self) -> int:
        return max(self.base + self.declared, self.demand.learned)


class Admission:
    """Keeps the reservations of a pool's batches. Until a reading, memory has no limit.

    One batch may always run. The first item that does not fit in a turn is *held*. Later ones may
    overtake it only with memory that it will not need, so it starts once the earlier batches end.
    """

    def __init__(self) -> None:
        self._is_holding = False
        self.free: float = math.inf
        self._spare: float = math.inf
        self._private: dict[int, int] = {}
        self._reservations: dict[int, list[Reservation]] = {}  # by slot
        self._growth: dict[int, int] = {}  # by slot
        self._slot_count = 1
        self._now = 0.0
        self._interval = _MIN_INTERVAL
        self._read_at = -math.inf
        self._due_at = 0.0
        self._is_stale = False  # A batch has ended since the last reading.
        self._needs_reading = self._runs_alone = self._was_killed_alone = False
        self._room_to_overtake: float = math.inf

    @property
    def next_reading(self) -> float | None:
        """When a reading is due, if one is needed at all."""
        if self._is_holding and self._is_stale:
            return min(self._due_at, self._read_at + max(_MIN_INTERVAL, self._interval / 10))
        return self._due_at if self._reservations or self._needs_reading else None

    @property
    def is_surely_holding(self) -> bool:
        """Whether an item is held, and not just for want of a fresh reading."""
        return self._is_holding and not self._is_stale

    @property
    def may_overtake(self) -> bool:
        return self._room_to_overtake >= 0

    def expect(self, demand: Demand) -> None:
        """Note that items have come. Declared ones are not admitted by an old reading."""
        if demand.is_per_item or demand.declared:
            self._due_at = min(self._due_at, self._read_at + self._interval)
            self._needs_reading = True

    def observe(self, reading: MemoryReading, now: float) -> None:
        self.free, self._private = reading.free, dict(reading.private)
        for slot, (running, *_) in self._reservations.items():
            private = self._private.get(slot, 0)
            running.peak = max(running.peak, private)
            running.demand.learn_from_running(private)
            if private > NEW_WORKER_BYTES:
                running.base = min(running.base, private)
        self._growth = {slot: self._growth_of(slot) for slot in self._reservations}
        self._spare = _USABLE_SHARE * self.free - sum(self._growth.values())
        by_free = min(self.free / _BYTES_PER_INTERVAL_SECOND, _MAX_INTERVAL)
        self._interval = max(_MIN_INTERVAL, by_free, len(self._private) * _INTERVAL_PER_WORKER)
        self._read_at, self._due_at = now, now + self._interval
        self._is_stale = self._needs_reading = False

    def start_turn(self, slot_count: int, now: float) -> None:
        self._is_holding, self._room_to_overtake = False, math.inf
        self._slot_count, self._now = slot_count, now

    def admit(self, demand: Demand, index: int, idle: Sequence[int]) -> Reservation | None:
        """Reserve memory in an idle slot for a batch that starts at `index`, if it fits."""
        reservation = self._draft(demand, index, idle[0])
        growth = self._added_growth(reservation)
        if not self._fits(growth):  # A worker that has kept memory needs less of the free.
            reservation = self._draft(
                demand, index, max(idle, key=lambda at: self._private.get(at, 0))
            )
            growth = self._added_growth(reservation)
        if not self._reservations:
            if reservation.is_alone or growth > self._spare:
                reservation.stops_idle_workers = self._is_worth_stopping_others(reservation)
            if self._due_at < self._now:  # A short call is over before any reading.
                self._due_at = self._now + self._interval
        elif reservation.is_alone or self._runs_alone or not self._fits(growth):
            if not self._is_holding:
                self._hold(math.inf if reservation.is_alone or self._runs_alone else growth)
            return None
        return self._grant(reservation, growth)

    def admit_behind(self, demand: Demand, index: int, slot: int) -> Reservation | None:
        """Reserve memory for a batch that is to follow the one in a slot, if it fits."""
        reservation = self._draft(demand, index, slot)
        growth = self._added_growth(reservation)
        if self._is_holding or reservation.is_alone or self._runs_alone or not self._fits(growth):
            return None
        return self._grant(reservation, growth)

    def note_kill(self, reservation: Reservation, span: Span) -> None:
        """Have an item or a group run alone, since its worker was killed for lack of memory."""
        reservation.demand.alone.add(*span)
        self._was_killed_alone = reservation.is_alone
        self._due_at, self._needs_reading = 0.0, True

    def release(self, reservation: Reservation, items: int) -> None:
        """Give up the reservation of a batch that has ended with outcomes for so many items."""
        slot, demand = reservation.slot, reservation.demand
        self._reservations[slot].remove(reservation)
        self._spare += self._growth.pop(slot)
        if self._reservations[slot]:
            self._growth[slot] = self._growth_of(slot)
            self._spare -= self._growth[slot]
        else:
            del self._reservations[slot]
        if items:
            demand.learn(reservation.peak, items)
            demand.asked.pop(reservation.index, None)
        self._is_stale, self._runs_alone = True, False
        if reservation.declared > self.free / 16:  # or it would count as its worker's base
            self._due_at, self._needs_reading = 0.0, True

    def _draft(self, demand: Demand, index: int, slot: int) -> Reservation:
        running = self._reservations.get(slot)
        base = running[0].base if running else self._private.get(slot, NEW_WORKER_BYTES)
        reservation = Reservation(demand, index, slot, base, demand.declared)
        reservation.is_alone = index in demand.alone
        if demand.is_per_item and self.free < math.inf:
            # Small items run without asking first, as all slots together can afford this much.
            small = min(self.free / (8 * self._slot_count), self._spare, self._room_to_overtake)
            asked = demand.asked.get(index)
            reservation.declared = max(asked or 0, int(small), 0)
            reservation.allowance = Allowance(
                reservation.declared, asked is not None or reservation.is_alone
            )
        return reservation

    def _added_growth(self, reservation: Reservation) -> int:
        slot = reservation.slot
        return max(0, reservation.target - self._private.get(slot, 0) - self._growth.get(slot, 0))

    def _growth_of(self, slot: int) -> int:
        target = max(reservation.target for reservation in self._reservations[slot])
        return max(0, target - self._private.get(slot, 0))

    def _fits(self, growth: int) -> bool:
        return growth <= max(self._spare, 0) and growth <= self._room_to_overtake

    def _grant(self, reservation: Reservation, growth: int) -> Reservation:
        self._reservations.setdefault(reservation.slot, []).append(reservation)
        self._growth[reservation.slot] = self._growth.get(reservation.slot, 0) + growth
        self._spare -= growth
        self._room_to_overtake -= growth
        self._runs_alone = reservation.is_alone
        reservation.has_overtaken = self._is_holding
        return reservation

    def _hold(self, growth: float) -> None:
        """Hold an item, and work out what would be left beside it once the earlier batches end."""
        to_be_freed = sum(
            self._growth[slot] + max(0, self._private.get(slot, 0) - running.base) * _USABLE_SHARE
            for slot, (running, *_) in self._reservations.items()
            if not running.has_overtaken
        )
        self._is_holding = True
        self._room_to_overtake = self._spare + to_be_freed - growth if growth < math.inf else -1

    def _is_worth_stopping_others(self, reservation: Reservation) -> bool:
        others = sum(self._private.values()) - self._private.get(reservation.slot, 0)
        return others > self.free / 4 or (reservation.is_alone and self._was_killed_alone)
