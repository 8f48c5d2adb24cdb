"""Delays and timeouts, when the wall clock is stepped or the whole job is paused."""

import time
from functools import partial
from pathlib import Path

import pytest
from faults import kit
from support import note, notes, run_script, suspend, unsuspend, wait_for_file, wait_until

import flexiq_mp as fq
from flexiq_mp._pool import local
from flexiq_mp._pool.supervisor import Stopwatch, Supervisor, tick_for


@pytest.mark.parametrize("step", [-3_600, 3_600])
def test_a_retry_delay_survives_a_step_of_the_wall_clock(step):
    source = f"""
        import time
        real, step = time.time, 0
        time.time = lambda: real() + step

        from support import note, notes, wait_until
        import flexiq_mp as fq

        def task(_):
            return 1 / (note("attempts", time.monotonic()) - 1)

        with fq.Executor(workers=1) as executor:
            run = executor.submit_map(task, [0], max_retries=1, retry_delay=0.5)
            wait_until(lambda: run.status().node("task").attempts)
            step = {step}
            executor.stats()  # The coordinator takes a turn.
            assert run.result() == [1]
    """
    run_script(source)
    first, second = map(float, notes("attempts"))
    assert second - first >= 0.5


def test_a_stored_retry_waits_no_longer_than_its_delay():
    def task(_):
        return 1 / (note("attempts") - 1)

    with fq.Executor("job.db", workers=1) as executor:
        run = executor.submit_map(task, [0], max_retries=1, retry_delay=0.3)
        wait_until(lambda: run.status().node("task").attempts)
        run.cancel()
        kit.sql("job.db", "UPDATE failures SET retry_at = retry_at + 3600")
        assert run.retry().wait(timeout=30).state == "completed"


def test_a_pause_of_the_whole_job_times_no_item_out():
    source = """
        import os, time
        from support import note, wait_for_file
        import flexiq_mp as fq

        def task(_):
            note("worker", os.getpid())
            wait_for_file("go")
            time.sleep(0.05)
            return "done"

        print(*fq.map(task, [0], task_timeout=1, workers=1))
    """
    with kit.running(source) as caller:
        pids = [caller.pid, *kit.wait_for_numbers("worker", 1)]
        for pid in pids:
            suspend(pid)
        time.sleep(1.1)
        Path("go").touch()
        for pid in reversed(pids):
            unsuspend(pid)
        assert caller.communicate(timeout=30) == ("done\n", "")


def test_a_stopwatch_counts_the_time_around_pauses():
    watch, tick = Stopwatch(), tick_for(10)
    looks = [100 + tick, 100 + 2 * tick, 5_000, 5_000 + tick]
    assert [(10 - watch.time_left(100, now, 10)) / tick for now in looks] == [1, 2, 4, 5]
    assert watch.time_left(5_001, 5_001 + tick, 10) == 10 - tick


def test_an_hour_that_passes_between_two_checks_does_not_time_an_item_out(monkeypatch):
    def clock():
        readings.append(time.monotonic() + pause)
        return readings[-1]

    def task(_):
        note("started")
        wait_for_file("go")

    readings, pause = [], 0
    monkeypatch.setattr(local, "Supervisor", partial(Supervisor, clock=clock))
    with fq.Executor(workers=1) as executor:
        run = executor.submit_map(task, [0], task_timeout=60)
        wait_until(lambda: notes("started"))
        pause, before = 3_600, len(readings)
        wait_until(lambda: len(readings) > before + 5)
        Path("go").touch()
        assert run.result() == [None]
