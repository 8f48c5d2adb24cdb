"""Blobs and packs that are missing or cut short cost only their items."""

import os
import shutil
import weakref
from pathlib import Path

import pytest
from faults import kit
from support import note, posix_only

import flexiq_mp as fq
from flexiq_mp._model.payloads import Payload
from flexiq_mp._platform.blobs import Blob
from flexiq_mp._store import blocks, runs
from flexiq_mp._store.database import Store

PACKED, LARGE = 300_000, 1 << 20
JOB = {"store": "job.db", "run_id": "job", "workers": 1}
each_size = pytest.mark.parametrize("size", [PACKED, LARGE], ids=["packs", "blobs"])


def filled(size):
    note("ran", size)
    return b"x" * size


def measured(data):
    note("ran", len(data))
    return len(data)


def ran():
    """What ran since the last look."""
    found = kit.numbers("ran")
    Path("ran").unlink(missing_ok=True)
    return found


def lose_all():
    shutil.rmtree("job.db-blobs")


def cut_all():
    for path in Path().glob("job.db-blobs/*/*"):
        os.truncate(path, 100)


def lose(step, role):
    """Delete the first file that holds a step's items (0) or results (1)."""
    (name,), *_ = kit.sql(
        "job.db",
        "SELECT blob FROM nodes JOIN spans ON node = nodes.key JOIN parcels ON parcel = parcels.key"
        f" WHERE name = '{step}' AND role = {role} AND blob IS NOT NULL ORDER BY start",
    )
    os.remove(f"job.db-blobs/{name}")


@each_size
@pytest.mark.parametrize("damage", [lose_all, cut_all])
def test_lost_results_fail_for_a_reader_and_are_computed_again(damage, size):
    fq.map(filled, [1], **JOB)
    expected = fq.map(filled, [1, size], on_change="keep", **JOB)
    ran(), damage()
    with fq.Executor("job.db", workers=1) as executor:
        kept, failure = executor.run("job").result(on_error="collect")
        assert (kept, failure.item, type(failure.exception)) == (b"x", size, fq.StoreError)
        assert "job.db-blobs" in str(failure.exception)
        assert executor.run("job").retry().result() == expected and ran() == [size]
    damage()
    assert fq.map(filled, [1, size], **JOB) == expected and ran() == [size]
    assert fq.map(filled, [1, size], **JOB) == expected and ran() == []


@each_size
def test_lost_items_are_stored_anew_and_never_get_an_old_result(size):
    fq.map(measured, [b"x"], **JOB)
    fq.map(measured, [b"x", bytes(size)], on_change="keep", **JOB)
    ran(), lose_all()
    for expected in ([size + 1], []):
        assert fq.map(measured, iter([b"x", bytes(size + 1)]), **JOB) == [1, size + 1]
        assert ran() == expected


def test_a_blob_of_format_1_is_checked_without_a_recorded_size():
    expected = fq.map(filled, [LARGE], **JOB)
    kit.sql("job.db", "UPDATE parcels SET size = NULL")
    assert fq.map(filled, [LARGE], **JOB) == expected and ran() == [LARGE]
    cut_all()
    assert fq.map(filled, [LARGE], **JOB) == expected and ran() == [LARGE]


def test_a_call_that_does_not_match_replaces_no_lost_item():
    fq.map(len, [bytes(LARGE)], **JOB)
    lose_all()
    before = kit.dump("job.db")
    with pytest.raises(fq.RunMismatchError):
        fq.map(len, [bytes(LARGE + 1), b"more"], **JOB, on_change="error")
    assert kit.dump("job.db") == before


def test_a_retry_without_the_call_fails_only_the_lost_items():
    def task(data):
        return os.path.getsize("later") + len(data)

    fq.map(task, iter([bytes(LARGE), bytes(LARGE + 1)]), on_error="collect", **JOB)
    lose("task", 0), Path("later").touch()
    with fq.Executor("job.db", workers=1) as executor:
        failure, result = executor.run("job").retry().result(on_error="collect")
    assert (type(failure.exception), result) == (fq.StoreError, LARGE + 1)


def test_lost_code_is_stored_anew_from_the_call():
    def task(x, table=bytes(LARGE)):
        note("ran", x)
        return x and os.path.getsize("later") + len(table)

    fq.map(task, [0, 1], on_error="collect", **JOB)
    ran(), lose_all(), Path("later").touch()
    with fq.Executor("job.db", workers=1) as executor:
        with pytest.raises(fq.FlexiqError, match="is missing"):
            executor.run("job").retry().result()
        assert executor.submit_map(task, [0, 1], run_id="job").result() == [0, LARGE]
    assert ran() == [1]


def test_a_large_exception_can_be_read_with_and_without_its_blob():
    def task(_):
        error = KeyError("k")
        error.data = bytes(LARGE)
        raise error

    fq.map(task, [0], on_error="collect", **JOB)
    with fq.Client("job.db") as client:
        assert len(client.run("job").failures()[0].exception.data) == LARGE
        lose_all()
        assert "KeyError" in str(client.run("job").failures()[0].exception)


def zero_content():
    """Do what a power cut may: keep each file's length and first bytes, and lose its "x"s."""
    for path in Path().glob("job.db-blobs/*/*"):
        path.write_bytes(path.read_bytes().replace(b"x" * 1024, bytes(1024)))


def test_a_runs_next_owner_does_not_trust_a_damaged_exception():
    def task(_):
        error = KeyError("k")
        error.data = b"x" * LARGE
        raise error

    fq.map(task, [0], on_error="collect", **JOB)
    zero_content()
    store = Store("job.db")
    try:
        ((run, node),) = kit.sql("job.db", "SELECT run, key FROM nodes")
        store.write(runs.note_owner, run)
        (letter,) = store.read_trusted(blocks.dead_letters, node, 0, 1)
    finally:
        store.close()
    assert "checksum" in letter.error.pickled.lost


def test_an_item_that_equals_a_damaged_one_does_not_get_its_result():
    assert fq.map(max, [b"x" * LARGE], **JOB) == [ord("x")]
    zero_content()
    assert fq.map(max, [bytes(LARGE)], **JOB) == [0]


@pytest.mark.parametrize("path", ["job.db", None])
def test_an_interrupted_transaction_leaves_no_file(path):
    def put(tx):
        tx.put(run, Payload(b"", blob))
        raise KeyboardInterrupt

    store, blob = Store(path), Blob.write([b"content"])
    run = store.write(
        lambda tx: tx.run(
            "INSERT INTO runs (id, kind, name, state, served, created_at, folder)"
            " VALUES ('a', 'map', 'f', 'pending', 0, 0, 'folder')"
        )
    )
    with pytest.raises(KeyboardInterrupt):
        store.write(put)
    reference, blob = weakref.ref(blob), None
    store.close()
    assert reference() is None and not [*Path().glob("job.db-blobs/*/*")]


def test_a_csv_job_gives_the_same_file_again():
    def task(row):
        return {"n": row["n"], "text": row["text"].upper()}

    rows = "".join(f"{n},{'x' * PACKED}\n" for n in range(4))
    Path("in.csv").write_text(f"n,text\n{rows}")
    with fq.Executor("job.db", workers=1) as executor:
        for run in (
            lambda: fq.map_csv(task, "in.csv", "out.csv", **JOB),
            lambda: fq.map_csv(task, "in.csv", "out.csv", **JOB),
            lambda: executor.run("job").retry().result(),
        ):
            run()
            assert Path("out.csv").read_text() == f"n,text\n{rows.upper()}"
            os.remove("out.csv"), lose_all()


def test_a_csv_jobs_failures_can_be_read_without_their_rows():
    Path("in.csv").write_text(f"n,text\n1,{'x' * PACKED}\n")
    fq.map_csv(lambda row: row["other"], "in.csv", "out.csv", on_error="collect", **JOB)
    lose_all()
    with fq.Client("job.db") as client:
        (failure,) = client.run("job").failures()
    assert (failure.index, type(failure.exception)) == (0, KeyError)


def grown(data):
    return filled(len(data) + 10)


def lose_all_and_die(index, data):
    if not os.path.exists("ready"):
        lose_all()
        os._exit(1)
    return data[index]


@posix_only("Windows cannot remove a mapped file")
def test_a_file_that_is_deleted_during_a_run_fails_only_that_run():
    """The next worker needs the function, whose file the coordinator has already looked up."""
    with fq.Executor("job.db", workers=1) as executor:
        options = {"kwargs": {"data": b"x" * LARGE}, "run_id": "job", "executor": executor}
        with pytest.raises(fq.WorkerStartError, match="was deleted"):
            fq.map(lose_all_and_die, range(3), on_error="collect", **options)
        Path("ready").touch()
        assert fq.map(lose_all_and_die, range(3), **options) == list(b"xxx")


def total(results):
    os.stat("ready")
    note("ran", 2)
    return sum(map(len, results))


FLOW = (
    fq.Workflow("flow")
    .step("seed", lambda: note("ran", 1) and [bytes(LARGE), bytes(LARGE + 1)])
    .fan_out("grow", grown, after="seed")
    .fan_in("total", total, after="grow")
)
CHILDREN = [LARGE + 10, LARGE + 11]


@pytest.mark.parametrize(
    ("is_finished", "losses", "again"),
    [
        (True, [("grow", 1)], CHILDREN[:1]),
        (True, [("seed", 1)], [1]),
        (True, [("grow", 0)], []),
        (True, [("grow", 0), ("grow", 1)], [1, 2, *CHILDREN]),
        (False, [("grow", 1)], [2, CHILDREN[0]]),
        (False, [("seed", 1)], [1, 2]),
    ],
)
def test_a_workflow_computes_again_only_what_it_must(is_finished, losses, again):
    with fq.Executor("job.db", workers=1) as executor:
        if is_finished:
            Path("ready").touch()
        run = executor.submit_workflow(FLOW, run_id="job")
        run.wait(), ran(), Path("ready").touch()
        for loss in losses:
            lose(*loss)
        run = executor.submit_workflow(FLOW, run_id="job") if is_finished else run.retry()
        assert run.result() == sum(CHILDREN) and ran() == again
        assert list(map(len, run.result("grow"))) == CHILDREN
        assert run.result("seed") == [bytes(LARGE), bytes(LARGE + 1)]
    assert kit.is_intact("job.db") and not kit.stray_blobs("job.db")
