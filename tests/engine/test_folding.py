"""A reduce's map under random chunks, batches, failures and restarts."""

import random

from engine.simulation import (
    Simulation,
    block_of,
    expected_total,
    folded,
    small_fold_tree,
    total_in,
)

from flexiq_mp import Throttle
from flexiq_mp._coordinator.commands import AddItems
from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.records import ItemChunk, NodeKind, NodePlan, Role, RunKind
from flexiq_mp._scheduling import folding, sizing
from flexiq_mp._store import blocks, queries, totals
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.database import Store


class Trial:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.count, self.given, self.is_sealed = chance.randrange(60), 0, False
        self.skips = chance.random() < 0.5
        self.store, self.slots = Store(), chance.randint(1, 4)
        on_error = "skip" if self.skips else "raise"
        plan = NodePlan("map", NodeKind.MAP, TaskOptions(), on_error=on_error, folds=True)
        self.sim = self.new_simulation()
        self.session = self.sim.submit("r", RunKind.REDUCE, [plan])
        self.key = self.session.claim.run
        self.succeeded = []

    def new_simulation(self):
        return Simulation(self.store, {"default": Throttle()}, self.slots, 0)

    def feed(self):
        stop = min(self.count, self.given + self.chance.randint(0, 9))
        new = [block_of(self.given, [*range(self.given, stop)])] if stop > self.given else []
        self.given, self.is_sealed = stop, stop == self.count and self.chance.random() < 0.5
        chunk = ItemChunk(new, self.is_sealed, more_follows=self.chance.random() < 0.5)
        self.sim.engine.execute(AddItems(chunk), self.session)

    def report(self):
        slot = self.chance.choice(self.sim.pool.busy)
        batch = self.sim.pool.held[slot][0].batch
        verdicts = ["ok"] * self.chance.choice([0, 1, 2, 9, 9, 9])
        if self.chance.random() < 0.1:
            verdicts.append(self.chance.choice(["error", "crash"]))
        is_fold = batch.task.kind == "fold"
        result_of = (lambda batch, _: folded(batch)) if is_fold else (lambda _, index: index)
        _, outcome = self.sim.report(slot, verdicts, result_of, final=True, seconds=1e-6)
        for block in () if is_fold else outcome.results:
            self.succeeded += range(block.start, block.stop)

    def restart(self, *, retries):
        self.session.claim.release()
        self.sim, claim = self.new_simulation(), Claim(self.store)
        claim.take(self.key)
        self.session = self.sim.load(claim, retries)

    def run_to_an_end(self):
        for _ in range(10_000):
            self.sim.turn()
            if self.session.has_ended:
                return self.store.read(queries.load_summary, self.key)
            steps = [self.report] * bool(self.sim.pool.busy) + [self.feed] * (not self.is_sealed)
            assert steps, "it is stuck"
            if self.chance.random() < 0.03:
                self.restart(retries=self.chance.random() < 0.5)
            else:
                self.chance.choice(steps)()
        raise AssertionError("it goes on for ever")


def test_the_total_is_the_fold_trees_whatever_happens(monkeypatch):
    small_fold_tree(monkeypatch)
    for seed in range(60):
        trial = Trial(seed)
        while True:
            record = trial.run_to_an_end()
            node = record.nodes[0]
            assert len(trial.succeeded) == len(set(trial.succeeded)), seed
            if record.state == "completed":
                total = total_in(trial.store.read(totals.whole, node.key))
                assert total == expected_total({n: n for n in trial.succeeded}), seed
                if not node.progress.failed:
                    break
            trial.restart(retries=True)
        assert sorted(trial.succeeded) == list(range(trial.count)), seed
        assert len(trial.store.read(blocks.spans, node.key, Role.TOTALS)) <= 1, seed
        assert trial.skips or not trial.store.read(blocks.spans, node.key, Role.RESULTS), seed


def test_items_wait_while_combine_is_behind_and_go_on_after_it(monkeypatch):
    monkeypatch.setattr(folding, "TASK_BYTES", 8)
    monkeypatch.setattr(sizing, "_UNFOLDED_BYTES_PER_SLOT", 40)
    store, count = Store(), 300
    sim = Simulation(store, {"default": Throttle()}, 3, 0)
    plan = NodePlan("map", NodeKind.MAP, TaskOptions(), folds=True)
    items = ItemChunk([block_of(0, [*range(count)])], True)
    session = sim.submit("r", RunKind.REDUCE, [plan], [items])
    ran = most_unfolded = reached = 0
    while sim.turn() or not session.has_ended:
        batches = {slot: sim.pool.held[slot][0].batch for slot in sim.pool.busy}
        # A fold task ends only when no item is left running.
        slot = min(batches, key=lambda at: (batches[at].task.kind == "fold", batches[at].start))
        if batches[slot].task.kind == "fold":
            sim.report(slot, ["ok"], lambda batch, _: folded(batch), final=True, seconds=1)
            reached = batches[slot].inputs[0].stop
        else:
            sim.report(slot, ["ok"], lambda _, index: index, final=True, seconds=1)
            ran += 1
        most_unfolded = max(most_unfolded, ran - reached)
    assert ran == count and most_unfolded < 50
    node = store.read(queries.load_summary, session.claim.run).nodes[0]
    assert total_in(store.read(totals.whole, node.key)) == [*range(count)]
