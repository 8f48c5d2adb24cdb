"""Large blocks that workers write on the store's disk, and that the caller only links."""

import os
import zlib
from pathlib import Path

import pytest
from faults import kit
from support import linux_only

import flexiq_mp as fq
from flexiq_mp._model.payloads import WithPayloads
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._platform import blobs
from flexiq_mp._store import blob_store
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction

pytestmark = linux_only("only Linux has linkable files")
SIZES = [200_000, 300_000, 3_000_000]


def text(size):
    return str(size)[0] * size


def mutable(size):
    return [bytearray(text(size), "ascii")]


def files():
    return sorted(Path().glob("job.db-blobs/*/*"))


@pytest.fixture
def no_copies():
    """Fail if this process copies, packs or checksums a large payload."""

    caller = os.getpid()

    def refuse(*_):
        raise AssertionError("the caller copied a payload")

    def crc32(data, value=0, real=zlib.crc32):
        assert len(data) < 100_000 or os.getpid() != caller  # The patch reaches workers too.
        return real(data, value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs.Blob, "save", refuse)
        patch.setattr(blobs.Blob, "__reduce__", refuse)
        patch.setattr(blob_store.FileBlobStore, "pack", refuse)
        patch.setattr(zlib, "crc32", crc32)
        yield patch


@pytest.mark.parametrize("task", [text, mutable])
def test_results_reach_the_store_without_a_copy(task, no_copies):
    for size in SIZES:
        assert fq.map(task, [size], store="job.db", run_id=f"r{size}") == [task(size)]
    assert len(files()) == len(SIZES) and not kit.stray_blobs("job.db")
    assert {path.stat().st_mode & 0o777 for path in files()} == {0o600}
    no_copies.undo()
    with fq.Client("job.db") as client:
        assert [client.run(f"r{size}").result() for size in SIZES] == [[task(s)] for s in SIZES]


def test_large_items_are_written_once(monkeypatch):
    monkeypatch.setattr(blobs.Blob, "write", None)
    monkeypatch.setattr(blobs.Blob, "save", None)
    assert fq.map(len, [text(1 << 20), text(2 << 20)], store="job.db") == [1 << 20, 2 << 20]
    assert len(files()) == 2


def test_a_task_makes_items_that_a_store_takes_without_a_copy(no_copies):
    def make_items(folder):
        made = list(Serializer.for_store(folder).blocks([text(300_000)], 0, snapshots=False))
        return WithPayloads("note", [block.payload for block in made])

    assert fq.map(len, [], store="job.db", run_id="job") == []
    store = Store("job.db")
    try:
        made, empty = fq.map(
            lambda folder: make_items(folder) if folder else WithPayloads(None, []),
            [store.blob_folder, ""],
        )
        assert (made.value, empty.value, empty.payloads) == ("note", None, [])
        ((key,),) = kit.sql("job.db", "SELECT key FROM runs")
        (parcel,) = store.write(Transaction.put_blocks, key, made.payloads)
        no_copies.undo()
        stored = store.read(Transaction.get, parcel)
        assert Serializer.caller().unpack_all(stored) == ([text(300_000)], {})
    finally:
        store.close()


@pytest.mark.parametrize("loss", ["name", "length", "content"])
def test_what_a_power_cut_takes_of_a_file_is_computed_again(loss):
    assert fq.map(text, [300_000], store="job.db", run_id="job") == [text(300_000)]
    (path,) = files()
    if loss == "name":
        path.unlink()
    else:
        path.write_bytes(bytes(path.stat().st_size if loss == "content" else 0))
    assert fq.map(text, [300_000], store="job.db", run_id="job") == [text(300_000)]
    assert len(files()) == 1 and files() != [path]


def test_results_that_cannot_be_linked_are_copied(monkeypatch):
    monkeypatch.setattr(blobs.Blob, "link", lambda self, path: False)
    run_twice()


def test_results_are_copied_when_the_caller_has_no_descriptor_to_spare(monkeypatch):
    monkeypatch.setattr(blobs, "_spare_descriptors", lambda: -1)
    run_twice()
    assert max(path.stat().st_size for path in files()) < sum(SIZES) + 10_000


def run_twice():
    assert fq.map(text, SIZES, store="job.db", run_id="job") == list(map(text, SIZES))
    before = files()
    assert fq.map(text, SIZES, store="job.db", run_id="job") == list(map(text, SIZES))
    assert files() == before


def test_a_result_that_was_written_but_never_reported_leaves_no_file():
    def crash_after_writing(size):
        if kit.is_first_time("crashed"):
            kept = Serializer.for_store(os.getcwd()).snapshot(mutable(size))
            os._exit(kept.payload.is_linkable)
        return text(size)

    assert fq.map(crash_after_writing, [300_000], store="job.db", max_retries=1) == [text(300_000)]
    assert len(files()) == 1
    assert {path.name for path in Path().iterdir() if "job.db" not in path.name} == {"crashed"}


def test_new_names_are_on_disk_when_the_store_closes(monkeypatch):
    synced = set()
    with fq.Executor("job.db", workers=1) as executor:
        executor.submit_map(text, [300_000]).wait()
        monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    assert files()[0].parent.stat().st_ino in synced
