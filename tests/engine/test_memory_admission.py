"""Admission by memory: the real dispatcher, on a simulated machine whose kernel kills."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from flexiq_mp._model.memory import MemoryReading
from flexiq_mp._model.options import DEFAULT_QUEUE, PER_ITEM, TaskOptions, Throttle
from flexiq_mp._scheduling.dispatcher import Dispatcher
from flexiq_mp._scheduling.throttle import Request

MB = 1_000_000
WORKER, SMALL, LIMIT = 10 * MB, 2 * MB, 1_000 * MB
TICK = 0.02
SEEDS = range(4)
THROTTLES = [Throttle(), Throttle(2, 2, 6)]


@dataclass
class Running:
    index: int
    size: int
    began: float
    seconds: float


class Machine:
    """An item takes its memory over the first half of its time. The largest worker is killed."""

    def __init__(self, seed, slots=4, throttle=THROTTLES[0]):
        self.chance = random.Random(seed)
        self.dispatcher = Dispatcher({DEFAULT_QUEUE: throttle}, self.chance)
        self.slots = list(range(slots))
        self.now = 100.0
        self.running = {}  # by slot
        self.kept = {}  # by slot: the private bytes of its worker between items
        self.left = self.readings = 0
        self.starts = []  # the request and index of each, and the sizes of all that then ran
        self.done, self.kills, self.charged = Counter(), Counter(), Counter()

    def submit(self, sizes, memory=None, seconds=0.3, priority=0):
        request = Request((sizes, seconds), TaskOptions(memory=memory, priority=priority), None)
        for start in range(0, len(sizes), 5):
            self.dispatcher.add(request, (start, min(start + 5, len(sizes))))
        self.left += len(sizes)
        return request

    def private(self):
        taken = {
            slot: int(each.size * min(1, 2 * (self.now - each.began) / each.seconds))
            for slot, each in self.running.items()
        }
        return {slot: kept + taken.get(slot, 0) for slot, kept in self.kept.items()}

    def run(self):
        while self.left:
            self.tick()
            assert self.now < 400, "the items do not finish"
        assert set(self.done.values()) <= {1}
        return self

    def tick(self):
        memory, private = self.dispatcher.memory, self.private()
        if (due := memory.next_reading) is not None and due <= self.now:
            self.readings += 1
            memory.observe(MemoryReading(LIMIT - sum(private.values()), private), self.now)
        for batch in self.dispatcher.plan(self.slots, self.now):
            if batch.reservation.stops_idle_workers:
                self.kept = {at: n for at, n in self.kept.items() if at in self.dispatcher.busy}
        for slot in list(self.dispatcher.busy):
            self._start_next(slot)
        self.now += TICK
        while sum((private := self.private()).values()) > LIMIT:
            self._kill(max(self.running, key=private.get))
        for slot, item in list(self.running.items()):
            if self.now >= item.began + item.seconds:
                self._finish(slot)

    def _start_next(self, slot):
        batch = self.dispatcher.busy[slot][0]
        if slot in self.running:
            return
        (sizes, seconds), allowance = batch.request.owner, batch.reservation.allowance
        size = sizes[batch.start]
        self.kept.setdefault(slot, WORKER)
        is_covered = not allowance or (
            allowance.covers_first and batch.start == batch.reservation.index
        )
        if not is_covered and size > allowance.size:
            batch.request.demand.asked[batch.start] = size
            self._end(batch)
            return
        seconds *= self.chance.uniform(0.7, 1.3)
        self.running[slot] = Running(batch.start, size, self.now, seconds)
        self.starts.append((batch.request, batch.start, [n.size for n in self.running.values()]))

    def _finish(self, slot):
        batch, item = self.dispatcher.busy[slot][0], self.running.pop(slot)
        self.done[batch.request, item.index] += 1
        self.left -= 1
        batch.request.sizer.observe(1, item.seconds, 1)
        self.dispatcher.account(batch, 1, 1, [])
        if batch.start == batch.stop:
            self._end(batch)

    def _kill(self, slot):
        batch, *followers = self.dispatcher.busy[slot]
        item = self.running.pop(slot)
        del self.kept[slot]
        self.kills[item.index] += 1
        self.dispatcher.memory.note_kill(batch.reservation, (item.index, item.index + 1))
        if batch.reservation.is_alone:
            assert not self.running
            self.charged[item.index] += 1
            if self.charged[item.index] == 3:
                self.left -= 1
                self.dispatcher.account(batch, 1, 0, [])
        for each in (batch, *followers):
            self._end(each)

    def _end(self, batch):
        rest = [(batch.start, batch.stop)] if batch.start < batch.stop else []
        self.dispatcher.account(batch, 0, 0, rest)
        self.dispatcher.finish(batch)

    def widths(self, size):
        """For each start of an item of this size, how many items then ran."""
        return [len(all_) for request, at, all_ in self.starts if request.owner[0][at] == size]

    def position(self, request, index):
        return [start[:2] for start in self.starts].index((request, index))


def mixed(seed, large=600 * MB):
    sizes = [large] * 8 + [SMALL] * 72
    random.Random(seed).shuffle(sizes)
    return sizes


@pytest.mark.parametrize("throttle", THROTTLES)
@pytest.mark.parametrize("seed", SEEDS)
def test_mixed_items_finish_with_no_option_and_small_ones_use_all_workers(seed, throttle):
    machine = Machine(seed, throttle=throttle)
    machine.submit([600 * MB] * 4 + mixed(seed))
    machine.run()
    assert len(machine.done) == 84 and not machine.charged
    assert set(machine.kills.values()) == {1}
    assert machine.widths(SMALL).count(4) > 72 / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_large_items_are_learned_from_their_peaks(seed):
    machine = Machine(seed)
    machine.submit([machine.chance.randrange(330 * MB, 400 * MB) for _ in range(30)])
    machine.run()
    assert not machine.charged and max(machine.kills) < 4
    assert Counter(len(all_) for *_, all_ in machine.starts[8:]).most_common(1)[0][0] == 2


def test_a_first_item_that_is_still_running_tells_the_size_of_the_next():
    machine = Machine(0)
    request = machine.submit([600 * MB], seconds=2)
    for _ in range(70):
        machine.tick()
    request.owner[0].append(600 * MB)
    machine.dispatcher.add(request, (1, 2))
    machine.left += 1
    assert not machine.run().kills


@pytest.mark.parametrize("throttle", THROTTLES)
@pytest.mark.parametrize("seconds", [0.3, 0.04], ids=["slow", "sent ahead"])
@pytest.mark.parametrize("seed", SEEDS)
def test_declared_items_are_never_killed(seed, seconds, throttle):
    machine = Machine(seed, throttle=throttle)
    machine.submit(mixed(seed), PER_ITEM, seconds)
    machine.submit([400 * MB] * 10, 400 * MB, seconds)
    machine.submit(mixed(seed, 250 * MB), PER_ITEM, seconds)
    machine.run()
    assert len(machine.done) == 170 and not machine.kills
    assert max(machine.widths(SMALL)) == 4


def test_as_many_declared_items_run_as_fit():
    machine = Machine(0)
    machine.submit([260 * MB] * 30, 260 * MB)
    assert set(machine.run().widths(260 * MB)[2:]) <= {2, 3}
    assert machine.widths(260 * MB).count(3) > 20


@pytest.mark.parametrize("seed", SEEDS)
def test_small_items_overtake_large_ones_that_wait_for_each_other(seed):
    machine = Machine(seed)
    request = machine.submit([600 * MB] * 10 + [SMALL] * 20, PER_ITEM)
    machine.run()
    assert machine.position(request, 29) < machine.position(request, 9)
    large = [at for _, at, _ in machine.starts if at < 10]
    assert large == sorted(large) and not machine.kills


@pytest.mark.parametrize("size", [700 * MB, 950 * MB], ids=["beside others", "beyond the spare"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_large_item_is_not_starved_by_later_ones(seed, size):
    machine = Machine(seed)
    machine.submit([150 * MB] * 4, 150 * MB)
    large = machine.submit([size], size)
    machine.submit([150 * MB] * 30, 150 * MB)
    assert machine.run().position(large, 0) <= 6 and not machine.kills


def test_only_kills_while_alone_count_and_the_other_items_finish():
    machine = Machine(0)
    machine.submit([SMALL] * 5 + [2 * LIMIT] + [SMALL] * 20)
    machine.run()
    assert (machine.kills, machine.charged, len(machine.done)) == ({5: 4}, {5: 3}, 25)


def test_idle_workers_give_their_memory_to_an_item_that_needs_it():
    machine = Machine(0)
    machine.kept = dict.fromkeys(machine.slots, 200 * MB)
    machine.submit([700 * MB])
    assert len(machine.run().done) == 1 and not machine.charged


def test_workers_that_fill_the_memory_by_themselves_still_all_run_small_items():
    machine = Machine(0)
    machine.kept = dict.fromkeys(machine.slots, 240 * MB)
    machine.submit([SMALL] * 40)
    assert machine.run().widths(SMALL)[3:].count(4) > 30


def test_short_calls_take_no_reading_and_many_workers_take_few():
    machine = Machine(0, slots=128)
    machine.submit([0] * 60)
    machine.run()
    machine.readings = 0
    for _ in range(50):
        machine.submit([0], seconds=TICK / 2)
        machine.run()
    assert machine.readings == 0
    began = machine.now
    machine.submit([0] * 90, seconds=1)
    assert machine.run().readings <= 1 + (machine.now - began) / 0.1
