import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import (
    INTERRUPTIBLE,
    KILLED,
    note,
    notes,
    posix_signal,
    run_script,
    send_signal,
    wait_for_file,
    wait_until,
)

import flexiq_mp as fq

STORE = ("--store", "jobs.db")


@pytest.fixture
def client():
    with fq.Client("jobs.db") as client:
        yield client


def gated(gate):
    """By value, since workers cannot import a test module."""

    def task(item):
        note("calls", item)
        wait_for_file(gate)
        return item

    return task


def test_a_later_worker_elsewhere_runs_a_workflow(cli, inline, write):
    steps = """
        from support import note, wait_for_file

        def square(n):
            if n == 1:
                note("holding")
                wait_for_file("go")
            return n * n
    """
    write("steps.py", steps)
    run_script("""
        import flexiq_mp as fq, steps
        flow = fq.Workflow("batch").step("seed", range, args=(1, 5))
        flow = flow.fan_out("square", steps.square, after="seed").fan_in("sum", sum, after="square")
        fq.Client("jobs.db").submit_workflow(flow, run_id="flow")
    """)
    assert inline.json("status", "flow", *STORE)["state"] == "pending"
    os.mkdir("elsewhere")
    worker = cli.start("worker", "--store", "../jobs.db", "--drain", cwd="elsewhere")
    wait_for_file("holding")
    assert inline.json("status", "flow", "square[0]", *STORE)["state"] == "running"
    write("go", "")
    assert "run 'flow' completed" in cli.finish(worker)[1]
    assert fq.Client("jobs.db").run("flow").result() == 30


@pytest.mark.parametrize("name", ["SIGKILL", posix_signal("SIGTERM"), "SIGINT"])
def test_held_requests_outlive_their_worker(cli, write, client, name):
    runs = [client.submit_map(gated("go"), [n]) for n in range(12)]
    throttle = ("--concurrency-per-parent", 1, "--max-buffered-tasks", 1)
    first = cli.start("worker", *STORE, *throttle, **INTERRUPTIBLE)
    wait_for_file("calls")
    second = cli.start("worker", *STORE, *throttle, "--drain")
    wait_until(lambda: len(notes("calls")) == 2)  # The two share the line.
    send_signal(first.pid, name)
    _, err = cli.finish(first, KILLED if name == "SIGKILL" else 130)
    assert "Traceback" not in err
    write("go", "")
    cli.finish(second)
    assert [run.result() for run in runs] == [[n] for n in range(12)]
    assert sorted(map(int, notes("calls"))) == [0, *range(12)]
    assert runs[0].status().node("task[0]").attempts == 1


def test_requests_start_by_priority_and_then_by_age(cli, client):
    for n in range(40):
        client.submit_map(gated("."), [n], priority=int(n >= 37))
    cli("worker", *STORE, "--drain", "--workers", 1)
    assert notes("calls") == [str(n) for n in (37, 38, 39, *range(37))]


def test_a_request_overtakes_a_line_that_waits_for_one_parent(cli, write, client):
    waiting = [client.submit_map(gated("go"), [n], partition_key="a") for n in range(30)]
    worker = cli.start("worker", *STORE, "--parents", 2, "--concurrency-per-parent", 1, "--drain")
    assert client.submit_map(abs, [-1]).result() == [1]
    write("go", "")
    cli.finish(worker)
    assert all(run.status().state == "completed" for run in waiting)


def test_a_run_that_is_cancelled_in_the_line_stays_cancelled(cli, write, client):
    runs = [client.submit_map(gated("go"), [n]) for n in range(8)]
    worker = cli.start("worker", *STORE, "--drain", "--workers", 1)
    wait_for_file("calls")
    runs[7].cancel()
    client.delete_run(runs[6].id)
    write("go", "")
    cli.finish(worker)
    assert runs[7].status().state == "cancelled" and notes("calls") == list("012345")


def test_a_worker_outlives_bad_runs(cli, write, client):
    write("gone/lost.py", "def f(n): return n")
    write("left.py", "def f(n): return n")
    run_script("""
        import os, sys, flexiq_mp as fq, left
        client = fq.Client("jobs.db")
        client.submit_map(left.f, [1], run_id="no module")
        client.submit_csv(dict, "gone.csv", "out.csv", run_id="no file")
        client.submit_map(bytes, [bytes(9 << 20)], run_id="no blob")
        client.submit_map(abs, [1], run_id="no settings")
        os.chdir("gone")
        client.submit_map(abs, [1], run_id="no directory")
    """)
    os.remove("left.py")
    shutil.rmtree("gone")
    shutil.rmtree("jobs.db-blobs")
    with closing(sqlite3.connect("jobs.db")) as database, database:
        database.execute("UPDATE recipes SET settings = '{' WHERE run = 4")
    good = client.submit_map(abs, [-1])
    _, err = cli("worker", *STORE, "--drain", code=1)
    for name in ("file", "blob", "settings", "directory"):
        assert f"run 'no {name}' failed: " in err
    assert good.result() == client.run("no module").result() == [1]  # Its source was stored.


def test_a_worker_runs_no_code_of_the_users_itself(cli, write):
    write("in.csv", "id\n1\n")
    run_script("""
        import os, flexiq_mp as fq
        from support import note

        class Bad(Exception):
            def __reduce__(self):
                return revive, ()

        def revive():
            note("loaded in", os.getpid())
            return Bad("no good")

        def refuse(row):
            raise Bad("no good")

        client = fq.Client("jobs.db")
        client.submit_csv(refuse, "in.csv", "collected.csv", on_error="collect")
        client.submit_csv(refuse, "in.csv", "raised.csv")
    """)
    worker = cli.start("worker", *STORE, "--drain")
    cli.finish(worker, 1)
    assert Path("collected.rejects.csv").read_text() == "id,line,error\n1,2,Bad: no good\n"
    assert str(worker.pid) not in notes("loaded in")
