"""Blocks of middling size, which a store appends to files beside the database."""

import errno
import itertools
import os
import threading
from pathlib import Path

import pytest
from faults import kit
from support import IS_WINDOWS, wait_until

import flexiq_mp as fq
from flexiq_mp._store import blob_store

SIZE = 300_000
pytestmark = pytest.mark.usefixtures("without_links")


def filled(byte):
    return bytes([byte]) * SIZE


def job(items, **options):
    results = fq.map(filled, items, store="job.db", run_id="job", workers=1, **options)
    assert results == list(map(filled, items))


def packs():
    return sorted(Path().glob("job.db-blobs/*/pack*"))


def test_a_run_of_small_values_leaves_one_file():
    assert fq.map(abs, list(range(10_000)), store="job.db") == list(range(10_000))
    assert not os.path.exists("job.db-blobs")


def test_a_later_call_appends_to_the_same_pack():
    job([1, 2])
    job([1, 2, 3], on_change="keep")
    job([1, 2, 3])
    assert len(packs()) == 1 and os.path.getsize("job.db") < SIZE


def test_a_pack_goes_with_its_last_payload_and_not_before(monkeypatch):
    monkeypatch.setattr(blob_store, "_MAX_PACK_SIZE", SIZE + 1_000)
    for count in range(1, 5):
        job(list(range(count)), on_change="keep")
    first, second = packs()
    for items, left in ([9, 1, 2, 3], [first, second]), ([9, 8, 2, 3], [second]):
        job(items)
        kit.sql("job.db", "UPDATE generations SET used_at = 0")
        with fq.Client("job.db") as client:
            client.prune(older_than=3600)
        assert packs()[: len(left)] == left
    assert packs()[0] == second and not kit.stray_blobs("job.db")
    job([9, 8, 2, 3])


def test_bytes_of_a_commit_that_never_came_do_no_harm():
    job([1])
    with packs()[0].open("ab") as pack:
        pack.write(b"half a payload")
    job([1, 2], on_change="keep")
    job([1, 2])


def test_a_new_result_never_takes_the_place_of_a_lost_one():
    job([1, 2])
    (pack,) = packs()
    os.truncate(pack, pack.stat().st_size // 2)
    with fq.Executor("job.db", workers=1) as executor:
        run = executor.submit_map(filled, [1, 2, 3], run_id="job", on_change="keep")
        assert run.result() == list(map(filled, [1, 2, 3]))


@pytest.fixture
def without_wal(monkeypatch):
    monkeypatch.setattr("flexiq_mp._platform.is_on_network", lambda path: True)


def test_new_files_are_on_disk_before_the_wal_is_merged(monkeypatch):
    synced = set()

    def fsync(descriptor):
        if os.path.exists("job.db-wal"):
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    assert fq.map(filled, [1], store="job.db") == [filled(1)]
    assert fq.map(len, [bytes(1 << 20)], store="job.db") == [1 << 20]
    needed = [Path(), Path("job.db-blobs"), *Path("job.db-blobs").rglob("*")]
    assert len(needed) == 6
    needed = filter(Path.is_file, needed) if IS_WINDOWS else needed  # It syncs no folder.
    assert {path.stat().st_ino for path in needed} <= synced


def test_a_stuck_sync_holds_no_result_back_and_its_error_ends_the_run(monkeypatch):
    is_stuck, may_fail = threading.Event(), threading.Event()

    def fsync(descriptor):
        is_stuck.set()
        assert may_fail.wait(30)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    results = fq.imap(filled, itertools.repeat(1), store="job.db", workers=1)
    while not is_stuck.is_set():
        next(results)
    assert list(itertools.islice(results, 60)) == [filled(1)] * 60
    may_fail.set()
    with pytest.raises(fq.StoreError, match="Input/output error"):
        sum(map(len, itertools.islice(results, 1_000)))


def test_without_a_wal_a_pack_is_on_disk_before_its_commit(monkeypatch, without_wal):
    named_at_sync = {}

    def fsync(descriptor):
        named = kit.sql("job.db", "SELECT count(*) FROM parcels WHERE data IS NULL")
        named_at_sync[os.fstat(descriptor).st_ino] = named

    monkeypatch.setattr(os, "fsync", fsync)
    job([1])
    (pack,) = packs()
    folders = [] if IS_WINDOWS else [pack.parent, pack.parent.parent, Path()]  # It syncs none.
    needed = [pack, *folders]
    assert [named_at_sync.get(path.stat().st_ino) for path in needed] == [[(0,)]] * len(needed)


def test_a_throw_away_store_spills_what_its_memory_does_not_hold():
    with fq.Executor(workers=1) as executor:
        run = executor.submit_map(filled, range(200))
        assert run.result() == list(map(filled, range(200)))
        loose = executor._manager_for(None).store._blob_store
        assert 0 < sum(map(len, loose._blocks.values())) <= blob_store._MAX_IN_MEMORY
        executor.delete_run(run.id)
        assert not loose._blocks and loose._room == blob_store._MAX_IN_MEMORY


def test_a_commit_that_fails_gives_its_room_back(monkeypatch, without_wal):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    job([1])
    before = packs()[0].read_bytes()
    with monkeypatch.context() as patch, pytest.raises(fq.StoreError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        job([1, 2], on_change="keep")
    assert packs()[0].read_bytes() == before
    job([1, 2])
    assert len(packs()) == 1


def test_commits_that_only_name_packs_are_checkpointed_too():
    fq.map(abs, [1], store="job.db", workers=0)
    with fq.Executor("job.db", workers=1, throttle=fq.Throttle(1, 1, 1)) as executor:
        before = os.path.getsize("job.db")
        executor.submit_map(filled, [1] * 200).wait()
        wait_until(lambda: os.path.getsize("job.db") > before, timeout=5)


@pytest.mark.parametrize("drop", ["restart", "delete_run"])
def test_a_pack_is_deleted_only_after_the_commit_that_drops_it_is_on_disk(monkeypatch, drop):
    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), os.stat("job.db-wal")):
            named = kit.sql("job.db", f"SELECT 1 FROM parcels WHERE blob LIKE '%{pack.name}'")
            at_sync.append((pack.exists(), bool(named)))

    job([1])
    (pack,), at_sync = packs(), []
    monkeypatch.setattr(os, "fsync", fsync)
    if drop == "restart":
        job([2], on_change="restart")
    else:
        with fq.Client("job.db") as client:
            client.delete_run("job")
    assert (True, False) in at_sync and not pack.exists()
