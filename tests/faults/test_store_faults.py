"""Stores that are contended, full, read-only, foreign, on a network, or in plain sight."""

import contextlib
import errno
import os
import shutil
import sqlite3
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from faults import kit
from support import (
    IS_WINDOWS,
    KILLED,
    not_under_wine,
    note,
    notes,
    posix_only,
    run_script,
    wait_for_file,
)

import flexiq_mp as fq


def test_eight_processes_open_new_stores_at_once():
    source = """
        import sys
        from faults import kit
        from support import note
        import flexiq_mp as fq

        for name in "abc":
            note(f"ready-{name}", 0)
            kit.wait_for_numbers(f"ready-{name}", 8)
            fq.map(abs, range(50), store=f"{name}/job.db", run_id=sys.argv[1], workers=0)
    """
    with ThreadPoolExecutor(8) as threads:
        outputs = threads.map(lambda n: run_script(source, n, name=f"s{n}.py"), range(8))
        assert list(outputs) == [("", "")] * 8
    for name in "abc":
        assert kit.completed(f"{name}/job.db") == 400 and kit.is_intact(f"{name}/job.db")


def test_a_long_transaction_elsewhere_only_delays_a_run():
    with fq.Executor("job.db", workers=1) as executor, ThreadPoolExecutor() as threads:
        first = executor.submit_map(wait_for_file, ["go"])
        with contextlib.closing(sqlite3.connect("job.db")) as holder:
            holder.execute("BEGIN IMMEDIATE")
            Path("go").touch()
            second = threads.submit(executor.submit_map, abs, [-1])
            with pytest.raises(TimeoutError):
                first.wait(timeout=0.5)
        assert (first.result(), second.result().result()) == ([None], [1])


FILLING = """
    import os, sys
    from faults.full_disk import limit_file_size
    from support import note
    import flexiq_mp as fq

    size, room = map(int, sys.argv[1:])

    def unwritable_here(folder, mode=0):
        return os.open(os.devnull, os.O_RDONLY) if folder == os.getcwd() else None

    def task(x):
        if "FULL" in os.environ:  # The worker's own writes to the store's disk fail too.
            sys.modules["flexiq_mp._platform"].linkable_file = unwritable_here
        note("ran", x)
        return bytes([x]) * (size if x > 5 else 1)

    fq.map(abs, [0], workers=1)  # A worker from before the limit, so that only the store is full.
    if room:
        os.environ["FULL"] = "1"
        limit_file_size(room)
    results = fq.imap(task, range(40), run_id="job", store="job.db", workers=1)
    try:
        for x, result in enumerate(results):
            assert result == bytes([x]) * (size if x > 5 else 1)
            note("seen", x)
    except fq.StoreError as error:
        sys.exit(str(error))
"""


@pytest.mark.parametrize(
    ("size", "room"),
    [(7_000, 300_000), (300_000, 1 << 20), (2 << 20, 1 << 20)],
    ids=["rows", "packs", "blobs"],
)
def test_a_full_disk_gives_a_clear_error_and_the_run_resumes(size, room):
    _, err = run_script(FILLING, size, room, code=1)
    assert "job.db" in err and "Traceback" not in err
    assert kit.is_intact("job.db") and not kit.stray_blobs("job.db")
    seen = set(notes("seen"))
    os.remove("ran")
    run_script(FILLING, size, 0)
    assert notes("seen")[-1] == "39" and seen.isdisjoint(notes("ran"))


@pytest.mark.parametrize("size", [100, 300_000, 2 << 20], ids=["rows", "packs", "blobs"])
def test_a_disk_that_is_too_full_to_start_gives_a_clear_error(size):
    source = f"""
        from faults.full_disk import limit_file_size
        import flexiq_mp as fq

        limit_file_size(20_000)
        try:
            fq.map(len, [bytes({size})], store="job.db", run_id="job")
        except fq.FlexiqError as error:
            print("refused")
        limit_file_size(None)
        print(*fq.map(len, [bytes({size})], store="job.db", run_id="job"))
    """
    assert run_script(source)[0] == f"refused\n{size}\n"


@pytest.mark.parametrize("make", ["bytes", "bytearray"])
def test_a_result_that_the_temporary_disk_has_no_room_for_says_so(make):
    source = f"""
        from faults.full_disk import limit_file_size
        import flexiq_mp as fq

        def task(size):
            limit_file_size(1 << 20)
            return {make}(size)

        first, failure, last = fq.map(task, [1, 4 << 20, 1], workers=1, on_error="collect")
        print(len(first), len(last), failure.exception)
    """
    out, _ = run_script(source)
    assert (
        out.startswith("1 1 ") and os.strerror(errno.ENOSPC if IS_WINDOWS else errno.EFBIG) in out
    )


@not_under_wine("Wine lets root write to a read-only file")
@pytest.mark.parametrize("locked", ["everything", "job.db", "job.db-owners"])
def test_a_read_only_store_gives_a_clear_error_and_stays_intact(locked):
    source = """
        import glob, os, sys
        import flexiq_mp as fq

        os.chdir(sys.argv[1])
        call = lambda run_id: fq.map(abs, [-1], store="job.db", run_id=run_id, workers=0)
        call("job"), call("job")  # This imports all that is needed while it can be read.
        paths = [".", *glob.glob("*")]
        if os.name == "posix" and os.geteuid() == 0:
            [os.chown(path, 65534, -1) for path in paths]
            os.seteuid(65534)
        for path in paths if sys.argv[2] == "everything" else [sys.argv[2]]:
            os.chmod(path, 0o500)
        for run_id in ("job", "other"):
            try:
                call(run_id)
            except fq.StoreError as error:
                print("job.db" in str(error))
        [os.chmod(path, 0o700) for path in [".", *glob.glob("*")]]
        print(call("other"))
    """
    with tempfile.TemporaryDirectory() as folder:  # Another user could not enter pytest's.
        assert run_script(source, folder, locked)[0] == "True\nTrue\n[1]\n"
        assert kit.is_intact(f"{folder}/job.db")


def _newer_format(path):
    fq.map(abs, [1], store=path, workers=0)
    kit.sql(path, "PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: kit.sql(path, "CREATE TABLE runs (x)"), "another program"),
        (lambda path: kit.sql(path, "PRAGMA application_id = 7"), "another program"),
        (lambda path: Path(path).write_text("a,b\n" * 1_000), "not a database"),
        (lambda path: Path(path).write_text("\n"), "not a database"),
        (_newer_format, "format 99"),
    ],
)
def test_a_file_that_is_not_ours_is_refused_and_left_untouched(make, reason):
    def look():
        return {path: (path.read_bytes(), path.stat().st_mode) for path in Path().iterdir()}

    make("job.db")
    before = look()
    for use in (fq.Client, fq.Executor, lambda path: fq.map(abs, [1], store=path)):
        with pytest.raises(fq.StoreError, match=reason):
            use("job.db")
    assert look() == before


@pytest.mark.parametrize(
    "path",
    [
        "folder",
        pytest.param("pipe", marks=posix_only("Windows has no FIFOs")),
        "file/job.db",
        "file/below/job.db",
    ],
)
def test_a_path_that_cannot_be_a_store_is_refused(path):
    os.mkdir("folder"), Path("file").touch()
    if path == "pipe":
        os.mkfifo(path)
    named = path.replace("/", r"[/\\]")
    with pytest.raises(fq.StoreError, match=named):
        fq.map(abs, [1], store=path)
    with pytest.raises(fq.StoreError, match=named):
        fq.Executor(path)
    with pytest.raises(fq.StoreError, match=named):
        fq.Client(path).submit_map(abs, [1])


@posix_only("Windows has no read-only folders")
def test_an_executor_refuses_a_new_store_in_a_read_only_folder(monkeypatch):
    os.mkdir("locked", 0o500)
    if os.geteuid() == 0:  # Root may write anywhere.
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & 0o200)
    with pytest.raises(fq.StoreError, match="locked is read-only"):
        fq.Executor("locked/new/job.db")
    fq.Executor("open/new/job.db").shutdown()
    assert os.listdir() == ["locked"]


def test_a_damaged_database_gives_an_error_and_no_wrong_answer():
    size = 300_000
    fq.map(bytes, [size], store="job.db", run_id="job")
    os.truncate("job.db", os.path.getsize("job.db") // 2)
    with pytest.raises(fq.FlexiqError):
        fq.map(bytes, [size], store="job.db", run_id="job")
    assert fq.map(abs, [-1]) == [1]


@pytest.mark.parametrize("kind", ["mapped drive"] if IS_WINDOWS else ["nfs4", "lustre"])
def test_a_store_on_a_network_works_without_wal(monkeypatch, kind):
    import psutil

    fq.map(abs, [-1], store="job.db", run_id="local")
    mounts = [("/", "ext4"), (os.getcwd(), kind)]
    mounts = [SimpleNamespace(mountpoint=point, fstype=name) for point, name in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    if IS_WINDOWS:
        monkeypatch.setattr("flexiq_mp._platform.windows.kernel32.GetDriveType", lambda root: 4)
    for path in ("job.db", "new.db"):
        with fq.Executor(path, workers=1) as executor, fq.Client(path) as client:
            executor.submit_map(abs, range(5_000), run_id="job")
            assert client.run("job").result() == list(range(5_000))
            assert not os.path.exists(f"{path}-wal")
        assert kit.sql(path, "PRAGMA journal_mode") == [("delete",)]


def test_the_store_and_its_blobs_are_private_and_hold_no_environment(monkeypatch):
    monkeypatch.setenv("FAULT_SECRET", "hunter2-hunter2")
    earlier = os.umask(0)
    try:
        with fq.Executor("new/job.db", workers=1) as executor:
            executor.submit_map(bytes, [2 << 20, 300_000]).wait()
            paths = [Path("new"), *Path("new").rglob("*")]
            if not IS_WINDOWS:  # There, files inherit their folder's access list.
                assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}
    finally:
        os.umask(earlier)
    assert list(Path("new").glob("job.db-blobs/*/*"))
    assert b"hunter2" not in Path("new/job.db").read_bytes()


def test_listing_and_status_unpickle_nothing():
    class Telltale(Exception):
        def __reduce__(self):
            return note, ("unpickled",)

    def task(x, captured=Telltale()):  # noqa: B008
        if x == "fail":
            raise ValueError(Telltale())
        return Telltale()

    with fq.Executor("job.db", workers=1) as executor:
        executor.submit_map(task, [Telltale(), "fail"])
    before = notes("unpickled")
    with fq.Client("job.db") as client:
        (run,) = client.runs()
        assert client.statuses()[0].failed_step == "task"
        assert "failed" in repr(run) and "ValueError" in run.wait().node("task[1]").error
        assert notes("unpickled") == before
        run.result(on_error="collect")
    assert len(notes("unpickled")) > len(before)


@pytest.mark.parametrize("size", [10_000, 1 << 20], ids=["packs", "blobs"])
def test_deleting_a_run_gives_the_disk_back(size):
    def used():
        return sum(path.stat().st_size for path in Path().rglob("*") if path.is_file())

    with fq.Executor("job.db", workers=1) as executor:
        executor.submit_map(abs, [-1], run_id="kept")
        executor.submit_map(os.urandom, [size] * (10_000_000 // size), run_id="big").wait()
        assert used() > 9_000_000
        executor.delete_run("big")
        assert used() < 1_000_000 and not list(Path().glob("job.db-blobs/*"))
        assert [run.result() for run in executor.runs()] == [[1]]
        with pytest.raises(fq.UnknownRunError):
            executor.run("big")


def test_a_kill_while_a_run_is_created_leaves_no_blob_for_good():
    source = """
        import os, sys
        from support import kill
        import flexiq_mp as fq
        from flexiq_mp._store import runs

        if sys.argv[1:]:
            add_items = runs.add_items
            runs.add_items = lambda *args: add_items(*args) or kill()
        print(*fq.map(len, [bytes(2 << 20)], store="job.db", run_id="job"))
    """
    run_script(source, "die before the commit", code=KILLED)
    assert run_script(source)[0] == f"{2 << 20}\n"
    with fq.Client("job.db") as client:
        client.delete_run("job")
    assert not kit.stray_blobs("job.db")


def test_a_store_works_where_a_removed_one_left_its_inodes():
    clients = []
    for number in range(10):
        assert fq.map(abs, [-1], store=f"{number}/job.db") == [1]
        shutil.rmtree(str(number))
        clients.append(fq.Client(f"unused-{number}/job.db"))
        clients[-1].submit_map(abs, [-1])
        clients[-1].close()
        shutil.rmtree(f"unused-{number}")


def test_a_kill_while_a_run_is_reopened_loses_no_blob():
    source = """
        import os, sys
        from support import kill
        import flexiq_mp as fq
        from flexiq_mp._store import runs

        table = bytes(2 << 20)
        if sys.argv[1:]:
            revise = runs.revise

            def revise_and_die_at_the_commit(tx, *args):
                die = lambda sql: sql == "COMMIT" and kill()
                tx.connection.set_trace_callback(die)
                revise(tx, *args)

            runs.revise = revise_and_die_at_the_commit
        task = lambda name: os.path.getsize(name) + len(table)
        fq.map(task, ["later"], store="job.db", run_id="job", on_error="collect")
    """
    run_script(source)
    run_script(source, "die", code=KILLED)
    Path("later").touch()
    with fq.Executor("job.db", workers=1) as executor:
        assert executor.run("job").retry().result() == [2 << 20]
