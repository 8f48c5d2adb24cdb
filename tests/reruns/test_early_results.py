"""`Run.completed`, and `Run.result` of one node while the run goes on."""

import contextlib
import os
import sqlite3
import time
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest
from support import run_script

import flexiq_mp as fq


def gated(n):
    """Fail on 1, and hold 3 until the file `go` exists."""
    deadline = time.monotonic() + 20
    while n == 3 and not os.path.exists("go") and time.monotonic() < deadline:
        time.sleep(0.005)
    if n == 1 and not os.path.exists("fixed"):
        raise ValueError("one")
    return n * 10


def flow():
    return fq.Workflow("w").step("make", list, args=(range(4),)).fan_out("ten", gated, after="make")


@pytest.fixture(params=[None, "s.db"])
def executor(request):
    with fq.Executor(request.param, workers=2) as executor:
        yield executor
        Path("go").touch()


@pytest.mark.parametrize("is_workflow", [False, True])
def test_completed_gives_each_item_once_as_it_finishes(executor, is_workflow):
    run = executor.submit_workflow(flow()) if is_workflow else executor.submit_map(gated, range(4))
    pairs = run.completed()
    assert sorted(islice(pairs, 2)) == [(0, 0), (2, 20)]
    Path("go").touch()
    assert list(pairs) == [(3, 30)]
    assert sorted(run.completed()) == [(0, 0), (2, 20), (3, 30)]


def test_a_node_is_given_while_the_run_goes_on(executor):
    run = executor.submit_workflow(flow())
    assert run.result("ten[2]") == 20
    assert run.result("make", timeout=0) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="one"):
        run.result("ten[1]")
    assert run.result("ten[1]", on_error="collect").item == 1
    for node in (None, "ten", "ten[3]"):
        with pytest.raises(TimeoutError):
            run.result(node, timeout=0.01)
    for node in ("nine", "ten[4]"):
        with pytest.raises(fq.UnknownRunError):
            run.result(node)
    assert run.status().state == "running"
    Path("go").touch()
    run.wait()
    Path("fixed").touch()
    assert run.retry().result("ten[1]") == 10


def test_another_process_follows_the_run():
    with fq.Executor("s.db", workers=2) as executor:
        executor.submit_map(gated, range(4), run_id="r")
        out, _ = run_script("""
            import flexiq_mp as fq
            run = fq.Client("s.db").run("r")
            pairs = run.completed()
            print(run.result("gated[2]"), sorted([next(pairs), next(pairs)]), run.status().state)
            open("go", "w").close()
            print(list(pairs))
        """)
    assert out == "20 [(0, 0), (2, 20)] running\n[(3, 30)]\n"


def test_completed_follows_spans_that_share_parcels():
    fq.map(str, range(1000), store="s.db", run_id="r", workers=0)
    with contextlib.closing(sqlite3.connect("s.db")) as db, db:
        spans = db.execute("SELECT node, start, stop, origin, parcel FROM spans WHERE role = 1")
        rows = [  # the even items' results, in reverse
            (node, 999 - at, 1000 - at, 999 - at - (at - origin), parcel)
            for node, start, stop, origin, parcel in spans.fetchall()
            for at in range(start + start % 2, stop, 2)
        ]
        insert = "INSERT INTO spans (node, role, start, stop, origin, parcel) VALUES (?,99,?,?,?,?)"
        db.executemany(insert, rows)
        db.execute("DELETE FROM spans WHERE role = 1")
        db.execute("UPDATE spans SET role = 1 WHERE role = 99")
    pairs = sorted(fq.Client("s.db").run("r").completed())
    assert pairs == [(n, str(999 - n)) for n in range(1, 1000, 2)]


def test_completed_holds_little_at_a_time():
    items = [bytes([n]) * 200_000 for n in range(60)]
    with fq.Executor("s.db", workers=0) as executor:
        run = executor.submit_map(bytes, items)
        tracemalloc.start()
        try:
            firsts = [item[0] for item, result in run.completed() if item == result]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert sorted(firsts) == list(range(60))
    assert peak < 6_000_000


def test_completed_says_what_it_cannot_follow():
    Path("in.csv").write_text("a\n1\n")
    two = fq.Workflow("w").step("make", list, args=([-1],))
    two = two.fan_out("a", abs, after="make").fan_out("b", str, after="a")
    with fq.Executor(workers=0) as executor:
        with pytest.raises(fq.OptionError, match="file job"):
            executor.submit_csv(dict, "in.csv", "out.csv").completed()
        run = executor.submit_workflow(two)
        assert list(run.completed("b")) == [(1, "1")]
        for node in (None, "make", "a[0]"):
            with pytest.raises(fq.OptionError, match=r"\['a', 'b'\]"):
                run.completed(node)
        with pytest.raises(fq.UnknownRunError):
            run.completed("c")
