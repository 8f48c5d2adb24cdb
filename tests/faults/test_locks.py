"""A caller may open its own store's files, which drops all its POSIX locks on them."""

import os
from pathlib import Path

import pytest
from faults import kit
from support import KILLED, posix_only, run_script, wait_for_file

import flexiq_mp as fq
from flexiq_mp._platform import locks
from flexiq_mp._store import queries
from flexiq_mp._store.database import Store

STATE = "import flexiq_mp as fq; print(fq.Client('store/job.db').run('job').status().state)"
never_loses_locks = posix_only("on Windows, closing a file drops no other lock on it")


@pytest.mark.parametrize("has_ofd_locks", [True, pytest.param(False, marks=never_loses_locks)])
def test_a_copy_of_the_store_costs_neither_the_claim_nor_a_result(has_ofd_locks):
    source = f"""
        import time
        from faults import kit
        from support import kill, run_script
        import flexiq_mp as fq
        from flexiq_mp._platform import locks

        locks.HAS_OFD_LOCKS &= {has_ofd_locks}
        items = iter(range(100_000))
        for seen in fq.imap(abs, items, store="store/job.db", run_id="job", workers=1):
            if seen == 0:
                kit.copy_folder("store", "backup")
                time.sleep(0 if locks.HAS_OFD_LOCKS else 0.3)
                print(run_script({STATE!r}, name="state.py")[0], end="", flush=True)
            if seen == 50_000:
                kill()
    """
    assert run_script(source, code=KILLED)[0] == "running\n"
    assert kit.completed("store/job.db") > 50_000 and kit.is_intact("store/job.db")


@never_loses_locks
def test_without_ofd_locks_a_deleted_wal_is_an_error(monkeypatch):
    monkeypatch.setattr(locks, "HAS_OFD_LOCKS", False)
    fq.map(abs, [1], store="store/job.db", run_id="job")
    with fq.Client("store/job.db") as client:
        kit.copy_folder("store", "backup")
        run_script(STATE)
        with pytest.raises(fq.StoreError, match="wal was removed"):
            client.submit_map(abs, [1])
    assert fq.map(abs, [1], store="store/job.db", run_id="job") == [1]


@pytest.mark.skipif(not locks.HAS_OFD_LOCKS, reason="needs OFD locks")
def test_a_copy_in_the_middle_of_a_write_lets_no_other_writer_in():
    source = """
        from flexiq_mp._store.database import Store
        Store("store/job.db").write_unless(lambda: True, print)
    """

    def write(tx):
        tx.run("UPDATE store SET token = token")
        kit.copy_folder("store", "backup")
        return run_script(source, code=1)[1]

    store = Store("store/job.db")
    assert "database is locked" in store.write(write)
    store.close()


def test_the_wal_stays_until_the_last_connection_of_the_process_closes():
    fq.map(abs, [1], store="store/job.db", run_id="job")
    first, second = Store("store/job.db"), Store("store/job.db")
    first.close()
    run_script(STATE)
    assert os.path.exists("store/job.db-wal") and second.read(queries.find, "job")
    second.close()
    assert sorted(os.listdir("store")) == ["job.db", "job.db-owners"]


@posix_only("Windows has no fork")
def test_a_forked_child_neither_drops_a_claim_nor_keeps_a_dead_parents():
    source = """
        import os, sys
        from support import note, wait_for_file
        import flexiq_mp as fq

        executor = fq.Executor("store/job.db", workers=1)
        executor.submit_map(wait_for_file, ["never"], run_id="job")
        if os.fork() == 0:
            note("child", os.getpid())
            wait_for_file("go")
            os._exit(0)
        wait_for_file("never")
    """
    with kit.running(source) as parent:
        wait_for_file("child")
        with fq.Client("store/job.db") as client:
            assert client.run("job").status().state in ("pending", "running")
            parent.kill(), parent.wait()
            assert client.run("job").status().state == "interrupted"
        Path("go").touch()


def test_a_store_that_is_open_at_exit_closes_quietly():
    source = """
        import psutil
        import flexiq_mp as fq

        fq.map(lambda x: 1 / (x % 2), range(600), on_error="collect", store="job.db", run_id="job")
        print(len(fq.last_run().retry(abs).result()))
    """
    assert run_script(source) == ("600\n", "")
    assert not os.path.exists("job.db-wal")
