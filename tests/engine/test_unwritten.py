"""A small temporary run, which stays in memory until something reads its store."""

import pytest
from support import note, notes, wait_for_file, wait_until

import flexiq_mp as fq
from flexiq_mp._model import records
from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._model.records import ItemChunk, NodeKind, NodePlan, Role, RunKind, RunSpec
from flexiq_mp._model.states import RunState
from flexiq_mp._runs.default import default_manager
from flexiq_mp._store import blocks, queries
from flexiq_mp._store.claims import Claim, DiscardedRuns
from flexiq_mp._store.database import Store

ITEMS = [Block(0, 2, 0, Payload(b"first")), Block(2, 5, 2, Payload(b"second"))]
RESULTS = [Block(0, 2, 0, Payload(b"results"))]


def create(store, run_id="a", items=ITEMS, last=True):
    plan = NodePlan("f", NodeKind.MAP, TaskOptions(max_retries=2))
    code = {"f": Payload(b"f")}, {"id": Payload(b"setup")}, {"world:0": Payload(b"world")}
    spec = RunSpec(run_id, RunKind.MAP, "f", {"cwd": "/"}, [plan], *code, {})
    claim = Claim(store)
    chunk = ItemChunk(items, last, {"Point": Payload(b"class")})
    claim.create(spec, [chunk], served=False, is_brief=True)
    return claim


def test_a_reader_finds_what_the_run_said_of_itself_and_its_changes():
    store = Store()
    first, second = create(store), create(store, "b")
    held, other = store.unwritten[first.run], store.unwritten[second.run]
    added = records.BlocksAdded(other.node, Role.RESULTS, RESULTS)
    assert store.hold_changes(second.run, [added, records.RunChanged(RunState.RUNNING)])

    assert [row[1] for row in store.read(queries.listing)] == ["a", "b"]
    stored = store.read(queries.record, first.run)
    (node,) = stored.nodes
    progress = node.progress._replace(released=(), running=())
    assert stored._replace(nodes=[node._replace(progress=progress)]) == held.record()
    assert store.read(queries.shared_code, first.run) == held.shared_code()
    for span in (0, 5), (1, 2), (2, 3), (1, 3):
        assert store.read(blocks.blocks, held.node, Role.ITEMS, *span) == held.item_blocks(*span)
    assert store.read(blocks.blocks, other.node, Role.RESULTS, 0, 5) == RESULTS
    assert store.read(queries.load_summary, second.run).state is RunState.RUNNING
    assert not store.hold_changes(second.run, [added])


def test_only_a_small_whole_run_of_a_temporary_store_is_held():
    durable, store, large = Store("job.db"), Store(), [Block(0, 1, 0, Payload(bytes(100_000)))]
    create(durable)
    assert not durable.unwritten
    durable.close()
    for number, options in enumerate([{"last": False}, {"items": large}, {"items": []}]):
        create(store, str(number), **options)
        assert not store.unwritten
    run = create(store).run
    assert not store.hold_changes(run, [records.RunChanged(RunState.COMPLETED)])
    assert not store.hold_changes(run, [records.BlocksAdded(0, Role.RESULTS, large)])


@pytest.mark.parametrize("is_read", [False, True])
def test_a_run_that_is_interrupted_after_its_commit_is_neither_doubled_nor_left(is_read):
    store = Store()
    claim = create(store)
    held = store.unwritten.pop(claim.run)
    store.write(held.write)
    store.unwritten[claim.run] = held
    assert not store.hold_changes(claim.run, [records.RunChanged(RunState.RUNNING)])
    if is_read:
        assert len(store.read(queries.listing)) == 1
    claim.release()
    discarded = DiscardedRuns(store, ())
    discarded.add(claim.run)
    assert not discarded.delete_ended()
    assert store.read(queries.listing) == []


def test_a_call_goes_on_when_its_store_is_read_meanwhile():
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path

    def negate(number):
        note("started", number)
        wait_for_file("go")
        return -number

    def stored():
        return [row for row in store.read(queries.listing) if row[1].startswith("negate")]

    store = default_manager(None).store
    with ThreadPoolExecutor() as threads:
        call = threads.submit(fq.map, negate, [1, 2, 3, 4])
        wait_until(lambda: notes("started"))
        found = stored()
        Path("go").touch()
        assert (len(found), call.result()) == (1, [-1, -2, -3, -4])
    wait_until(lambda: not stored())
