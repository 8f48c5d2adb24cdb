"""The real engine and a real store, with a pool and a clock that a test moves by hand."""

import json
import pickle
import random
from itertools import accumulate, pairwise

from flexiq_mp._coordinator import active_run
from flexiq_mp._coordinator.engine import Engine
from flexiq_mp._coordinator.session import RunConfig, RunSession
from flexiq_mp._model import fold_tree
from flexiq_mp._model.payloads import (
    Block,
    ErrorRecord,
    FailedAttempt,
    Payload,
    flattened_payload,
    value_offsets,
)
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import RunSpec
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._pool.protocol import BatchResult
from flexiq_mp._scheduling import folding, sizing
from flexiq_mp._scheduling.dispatcher import Dispatcher
from flexiq_mp._store.claims import Claim
from flexiq_mp._worker.folding import Fold, FoldTask


def block_of(start, values):
    return Block(start, start + len(values), start, Payload(json.dumps(values).encode()))


def flattened_block(start, children):
    """The results of children that each have a list of values, which lie in blocks of up to 3."""
    values = [value for child in children for value in child]
    offsets = [*accumulate(map(len, children), initial=0)]
    cut = [block_of(at, values[at : at + 3]) for at in range(0, len(values), 3)]
    return Block(start, start + len(children), start, flattened_payload(offsets, cut))


def _decoded(payload):
    if payload.values is not None:
        values = [*values_of(payload.values).values()]
        return [values[low:high] for low, high in pairwise(value_offsets(payload.data))]
    if payload.data.startswith(pickle.PROTO):  # The store has made these.
        return [f"failed {each.name}" for each in Serializer.caller().unpack_all(payload)[0]]
    return json.loads(payload.data)


def values_of(blocks):
    """By index. Fails if two blocks claim one."""
    found = {}
    for block in blocks:
        values = _decoded(block.payload)
        for index in range(block.start, block.stop):
            assert index not in found
            found[index] = values[index - block.origin]
    return found


class _JsonSerializer:
    def unpack(self, block, _=None):
        return _decoded(block.payload)[block.start - block.origin : block.stop - block.origin], {}


# Its totals show every step that made them: a range is a list, and a merge is {"merged": [a, b]}.
TRACING_FOLD = Fold(
    lambda total, value: [*total, value], lambda *two: {"merged": [*two]}, *[([],)] * 2
)


def small_fold_tree(monkeypatch):
    """Make a few values enough for many ranges, levels and tasks."""
    for name, value in {"FIRST_RANGE": 2, "RANGE": 3, "FAN_IN": 3}.items():
        monkeypatch.setattr(fold_tree, name, value)
    monkeypatch.setattr(folding, "_MIN_TOTALS_TO_MERGE", 2)
    monkeypatch.setattr(sizing, "MIN_FOLDED_ITEMS", 2)
    monkeypatch.setattr(sizing, "_UNFOLDED_BYTES_PER_SLOT", 1)
    for module in (folding, active_run):
        monkeypatch.setattr(module, "TASK_BYTES", 8)


def folded(batch):
    """What a worker makes of a fold task."""
    (given,) = batch.inputs
    task = FoldTask(TRACING_FOLD, _JsonSerializer(), given.results, None)
    return task.total(given.start, given.stop)


def expected_total(values):
    """The total of these values by index, by the definition of the fold tree."""
    totals = {0: []}
    for index, value in sorted(values.items()):
        totals.setdefault(fold_tree.subtree_at(index)[0], []).append(value)
    height = 0
    while len(totals) > 1:
        children, totals, height = totals, {}, height + 1
        for index, total in children.items():
            start = fold_tree.subtree_at(index, height)[0]
            totals[start] = {"merged": [totals[start], total]} if start in totals else total
    return totals[0]


def total_in(blocks):
    return _decoded(blocks[0].payload)[0][0] if blocks else []


class Held:
    def __init__(self, batch):
        self.batch, self.start, self.stop = batch, batch.start, batch.stop

    def indices(self):
        given = IndexSet(self.batch.spans or [(self.start, self.stop)])
        return [at for span in given.within(self.start, self.stop) for at in range(*span)]


class HandPool:
    round_trip = 0.0
    allows_gaps = True

    def __init__(self, size):
        self.held = {slot: [] for slot in range(size)}
        self.sent = []

    def slots(self):
        return list(self.held)

    def send(self, slot, batch):
        assert len(self.held[slot]) < 2
        self.held[slot].append(Held(batch))
        self.sent.append(batch)

    def stop(self, slot, batch):
        assert batch in [held.batch for held in self.held[slot]]

    def forget(self, job):
        assert all(held.batch.job is not job for each in self.held.values() for held in each)

    @property
    def busy(self):
        return [slot for slot, held in self.held.items() if held]


class Simulation:
    def __init__(self, store, throttles, slots, seed):
        self.now = 1000.0
        self.store = store
        self.pool = HandPool(slots)
        self.dispatcher = Dispatcher(throttles, random.Random(seed))
        self.dispatcher.resize(slots)
        self.commits = []  # those that wait to be made "on another thread"
        self.engine = Engine(
            self.pool,
            self.dispatcher,
            lambda: self.now,
            lambda: self.now,
            in_background=lambda *steps: self.commits.append(steps),
        )

    def submit(self, run_id, kind, plans, chunks=(), settings=None):
        functions = dict.fromkeys([fold_tree.FOLD, *(plan.name for plan in plans)], Payload(b""))
        claim = Claim(self.store)
        new = RunSpec(run_id, kind, run_id, settings or {}, plans, functions, {}, {}, {})
        claim.create(new, chunks, served=False)
        return self.load(claim)

    def load(self, claim, requeue_failed=False):
        session = RunSession(claim, None)
        session.config = RunConfig(None, requeue_failed)
        self.engine.load(session)
        return session

    def turn(self):
        self.engine.turn()
        while self.engine.has_work:
            self.engine.turn()

    def report(self, slot, verdicts, result_of, *, final, parts=None, seconds=0.001):
        """The head batch's next items end as "ok", "error" or "crash"."""
        held = self.pool.held[slot][0]
        results, faults = [], []
        for at, verdict in zip(held.indices(), verdicts, strict=False):
            if verdict == "ok":
                results.append(block_of(at, [result_of(held.batch, at)]))
            else:
                faults.append(
                    FailedAttempt(at, ErrorRecord("ValueError", "no"), verdict == "crash")
                )
            held.start = at + 1
        if results and held.batch.task.flatten:  # They share a payload, with gaps for failures.
            found, first = values_of(results), results[0].start
            whole = flattened_block(first, [found.get(at, []) for at in range(first, held.start)])
            results = [whole._replace(start=each.start, stop=each.stop) for each in results]
        if results and held.batch.is_folded:  # All of them, since the test gives no more verdicts.
            total = [[[*values_of(results).values()]]]
            payload = block_of(0, total).payload._replace(is_total=True)
            results = [Block(held.batch.start, results[-1].stop, held.batch.start, payload)]
        keep = held.start if final else min(held.start + 1, held.stop)
        returned = [(keep, held.stop)] if keep < held.stop else []
        held.stop = keep
        if final:
            del self.pool.held[slot][0]
        outcome = BatchResult(final, results, faults, returned, parts if results else None, seconds)
        self.engine.on_outcome(held.batch, outcome)
        return held.batch, outcome
