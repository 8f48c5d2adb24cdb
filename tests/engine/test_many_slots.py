"""What keeps the coordinator's work small when it has many slots."""

import pytest
from engine.simulation import Simulation, block_of

from flexiq_mp import Throttle
from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.records import ItemChunk, NodeKind, NodePlan, RunKind
from flexiq_mp._store import blocks
from flexiq_mp._store.database import Store


def started(slots, items=30_000):
    """A map of 10 ms items in one block, whose first items have been measured."""
    sim = Simulation(Store(), {"default": Throttle()}, slots=slots, seed=0)
    feed = ItemChunk([block_of(0, [0] * items)], last=True)
    sim.submit("r", RunKind.MAP, [NodePlan("f", NodeKind.MAP, TaskOptions())], [feed])
    sim.turn()
    for slot in range(slots):
        finish(sim, slot)
    sim.turn()
    return sim


def finish(sim, slot):
    held = sim.pool.held[slot][0]
    count = held.stop - held.start
    sim.report(slot, ["ok"] * count, lambda _, at: at, final=True, seconds=count * 0.0099)


@pytest.mark.parametrize(("slots", "size"), [(2, 6), (32, 6), (64, 9), (128, 19), (256, 20)])
def test_batches_grow_with_the_slots_up_to_a_limit(slots, size):
    last = started(slots).pool.sent[-1]
    assert last.stop - last.start == size


def test_a_block_is_read_once_for_all_its_batches_and_then_let_go(monkeypatch):
    reads, read = [], blocks.blocks
    monkeypatch.setattr(blocks, "blocks", lambda *args: reads.append(args) or read(*args))
    sim = started(4, items=200)
    (run,) = sim.engine.runs.values()
    while sim.pool.busy:
        finish(sim, sim.pool.busy[0])
        sim.turn()
    assert len(sim.pool.sent) > 30 and not run.open_blocks
    assert len(reads) == 2  # It was also let go when all the first batches had ended.


@pytest.mark.parametrize(
    ("slots", "batches", "pauses"), [(16, 1, True), (16, 2, False), (2, 1, False)]
)
def test_the_coordinator_pauses_only_with_many_slots_of_which_none_was_idle(slots, batches, pauses):
    sim = started(slots)
    for _ in range(batches):
        finish(sim, 0)
    sim.engine.turn()
    assert (0 < sim.engine.pause < 0.004) if pauses else not sim.engine.pause
