import pytest
from engine.simulation import Simulation, block_of

from flexiq_mp import Throttle
from flexiq_mp._coordinator.commands import AddItems
from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.records import ItemChunk, NodeKind, NodePlan, RunKind
from flexiq_mp._store.database import Store


def test_one_slot_starts_items_in_order_though_batches_are_cut_at_blocks():
    sim = Simulation(Store(), {"default": Throttle()}, slots=1, seed=0)
    feed = ItemChunk(
        [block_of(at, list(range(at, at + 70))) for at in range(0, 700, 70)], last=True
    )
    sim.submit("r", RunKind.MAP, [NodePlan("f", NodeKind.MAP, TaskOptions())], [feed])
    sim.turn()
    while sim.pool.busy:
        held = sim.pool.held[0][0]
        seconds = (held.stop - held.start) * 0.0004
        sim.report(0, ["ok"] * 700, lambda _, at: at, final=True, seconds=seconds)
        sim.turn()
    assert [at for batch in sim.pool.sent for at in range(batch.start, batch.stop)] == [*range(700)]


def fed(slots, chunk):
    """A map of 0.4 ms items, 150 to a batch, after each slot's first item."""
    sim = Simulation(Store(), {"default": Throttle()}, slots=slots, seed=0)
    session = sim.submit("r", RunKind.MAP, [NodePlan("f", NodeKind.MAP, TaskOptions())])
    sim.engine.execute(AddItems(chunk), session)
    sim.turn()
    for slot in range(slots):
        finish(sim, slot)
    return sim, session


def finish(sim, slot):
    held = sim.pool.held[slot][0]
    count = held.stop - held.start
    sim.report(slot, ["ok"] * count, lambda _, at: at, final=True, seconds=count * 0.000399)


@pytest.mark.parametrize(
    ("length", "stops"), [(70, [1, 140, 280]), (170, [1, 170, 340]), (400, [1, 151, 301])]
)
def test_a_batch_ends_with_a_block_if_one_ends_near_its_size(length, stops):
    blocks = [block_of(at, [0] * length) for at in range(0, 10 * length, length)]
    sim, _ = fed(1, ItemChunk(blocks, last=True))
    sim.turn()
    assert [batch.stop for batch in sim.pool.sent] == stops
    while sim.pool.busy:
        (request,) = next(iter(sim.engine.runs.values())).requests.values()
        finish(sim, 0)
        sim.turn()
    assert len(request.block_ends) <= 1


def test_items_to_come_keep_batches_full_until_the_last_chunk_unless_a_slot_is_idle():
    sim, session = fed(2, ItemChunk([block_of(0, [0] * 502)], to_come=10_000))
    sim.turn()
    assert [batch.size for batch in sim.pool.sent[2:5]] == [500 // 4, 150, 150]
    sim, session = fed(2, ItemChunk([block_of(0, [0] * 502)], to_come=10_000))
    sim.engine.execute(AddItems(ItemChunk(last=True)), session)
    sim.turn()
    assert [batch.size for batch in sim.pool.sent[2:5]] == [500 // 4, 375 // 4, 282 // 4]
