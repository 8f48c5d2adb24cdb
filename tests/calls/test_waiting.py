"""Requests that wait in the receiver: their order, their cost, and how they end."""

import gc
import os
import threading
import tracemalloc
from pathlib import Path

import pytest
from support import note, notes, wait_for_file, wait_until

import flexiq_mp as fq
from flexiq_mp._coordinator.loop import Coordinator
from flexiq_mp._scheduling import sizing


def hold(_):
    note("held")
    wait_for_file("go")


def log_row(row):
    note("order", row["name"])
    return row


def file_named(name):
    Path(f"{name}.csv").write_text(f"name,n\n{name},1\n")
    return f"{name}.csv", f"{name}-out.csv"


@pytest.fixture
def busy():
    """An executor whose one worker is held until the file "go" appears."""
    with fq.Executor("jobs.db", throttle=fq.Throttle(1, 1, 0)) as executor:
        executor.submit_map(hold, [0])
        wait_for_file("held")
        yield executor
        note("go")


def test_an_urgent_file_overtakes_many_that_wait(busy):
    runs = [busy.submit_csv(log_row, *file_named(f"slow{n}")) for n in range(40)]
    urgent = busy.submit_csv(log_row, *file_named("urgent"), priority=9)
    wait_until(lambda: urgent.status().steps["log_row"].fan_out_count)
    note("go")
    assert [run.result().rows_written for run in [*runs, urgent]] == [1] * 41
    assert notes("order")[0] == "urgent" and len(set(notes("order"))) == 41


def test_files_of_a_busy_queue_do_not_hold_up_another_queue():
    one = fq.Throttle(1, 1, 0)
    with fq.Executor(throttle=one, queues={"bulk": one}) as executor:
        executor.submit_map(hold, [0], queue="bulk")
        for n in range(40):
            executor.submit_csv(log_row, *file_named(f"bulk{n}"), queue="bulk")
        executor.submit_csv(log_row, *file_named("quick")).result()
        assert notes("order") == ["quick"]
        note("go")


def test_files_that_wait_are_not_open(busy):
    runs = [busy.submit_csv(log_row, *file_named(f"f{n}")) for n in range(100)]
    busy.stats()
    assert threading.active_count() < 50
    runs[-1].cancel()
    note("go")
    assert [run.wait().state for run in runs] == ["completed"] * 99 + ["cancelled"]
    assert not os.path.exists("f99-out.csv")


def test_a_request_that_waits_costs_under_a_kilobyte(busy):
    for n in range(50):
        busy.submit_map(abs, [n])
    gc.collect()
    tracemalloc.start()
    try:
        for n in range(300):
            busy.submit_map(abs, [n])
        assert busy.stats().buffered_requests >= 349
        gc.collect()
        size = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert size / 300 < 1000


def test_a_request_that_waits_can_be_cancelled_from_elsewhere_and_retried(busy):
    runs = [busy.submit_map(abs, [-n], run_id=str(n)) for n in range(30)]
    with fq.Client("jobs.db") as client:
        client.run("29").cancel()
    assert runs[29].wait().state == "cancelled"
    note("go")
    assert [run.result() for run in [*runs[:29], runs[29].retry()]] == [[n] for n in range(30)]


def test_a_request_that_waited_gives_instances_of_the_callers_class(busy):
    class Point:
        pass

    runs = [busy.submit_map(lambda _: Point(), [0]) for _ in range(20)]
    note("go")
    assert all(type(run.result()[0]) is Point for run in runs)


def test_rows_that_come_while_the_slots_are_saturated_run_once_a_batch_ends(monkeypatch):
    def quick_then_held(x):
        if x:
            hold(x)

    def send_and_release(coordinator, command, session):
        wait_until(lambda: coordinator._reactor._is_waiting and not coordinator._reactor._posted)
        saturated.append(coordinator._engine.is_saturated)
        send(coordinator, command, session)
        note("go")

    saturated, send = [], Coordinator.send_when_needed
    monkeypatch.setattr(Coordinator, "send_when_needed", send_and_release)
    monkeypatch.setattr(sizing, "_MIN_PATIENCE_SECONDS", 600)  # No batch is taken back,
    monkeypatch.setattr(sizing.BatchSizer, "is_quick", lambda *_: True)  # and one always follows.
    Path("in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(5_000)))
    with fq.Executor(workers=1) as executor:
        other = executor.submit_map(quick_then_held, range(40), priority=-1)
        wait_for_file("held")
        fq.map_csv(dict, "in.csv", "out.csv", executor=executor)
        assert other.result() == [None] * 40
    assert saturated[0]
    assert Path("out.csv").read_text() == Path("in.csv").read_text()
