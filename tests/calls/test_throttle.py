import itertools
import time

import pytest
from support import note, notes, wait_for_file, wait_until

import flexiq_mp as fq


def held_until_go(name):
    started = time.monotonic()
    note("started", name)
    wait_for_file("go")
    return started, time.monotonic()


def peak(spans):
    edges = sorted([(start, 1) for start, _ in spans] + [(stop, -1) for _, stop in spans])
    return max(itertools.accumulate(step for _, step in edges))


def test_a_flood_peaks_at_exactly_six_and_all_of_it_finishes():
    with fq.Executor("flood.db", throttle=fq.Throttle(2, 3, 10)) as executor:
        runs = [executor.submit_map(held_until_go, range(1 + n % 17)) for n in range(60)]
        wait_until(lambda: len(notes("started")) == 6)
        stats = executor.stats()
        assert [parent.running for parent in stats.parents] == [3, 3]
        assert stats.workers == 6 and stats.rejections > 0 and stats.buffered_requests > 40
        note("go")
        while executor.stats().buffered_requests:
            assert all(p.running <= 3 and p.queued <= 10 for p in executor.stats().parents)
        spans = [span for run in runs for span in run.result()]
        assert sum(parent.completed for parent in executor.stats().parents) == len(spans)
    assert len(spans) == len(notes("started")) == sum(1 + n % 17 for n in range(60))
    assert peak(spans) == 6


def test_a_partition_key_is_limited_to_one_parent():
    with fq.Executor(throttle=fq.Throttle(2, 2, 4)) as executor:
        runs = [executor.submit_map(held_until_go, range(3), partition_key="k") for _ in range(4)]
        wait_until(lambda: len(notes("started")) == 2)
        assert sorted(parent.running for parent in executor.stats().parents) == [0, 2]
        note("go")
    assert peak([span for run in runs for span in run.result()]) == 2


def test_an_unbuffered_request_is_rejected_without_a_trace():
    with fq.Executor("t.db", throttle=fq.Throttle(1, 1, 3)) as executor:
        first = executor.submit_map(held_until_go, range(3), buffer=False)
        with pytest.raises(fq.RequestRejectedError):
            executor.submit_map(held_until_go, range(2), buffer=False, run_id="second")
        third = executor.submit_map(held_until_go, range(1), buffer=False)
        assert [run.id for run in executor.runs()] == [first.id, third.id]
        note("go")
    with fq.Executor(workers=1) as executor, pytest.raises(fq.OptionError, match="max_buffered"):
        executor.submit_map(print, [1], buffer=False)


@pytest.mark.parametrize("queued", [None, 0, 10])
def test_higher_priority_starts_first_and_equals_in_order(queued):
    with fq.Executor(throttle=fq.Throttle(1, 1, queued)) as executor:
        executor.submit_map(held_until_go, ["blocker"])
        wait_until(lambda: notes("started"))
        for name, priority in [("low", -1), ("a", 0), ("high", 5), ("b", 0)]:
            executor.submit_map(held_until_go, [name, name], priority=priority)
        executor.stats()  # All four have been heard by now.
        note("go")
    assert notes("started") == ["blocker", "high", "high", "a", "a", "b", "b", "low", "low"]


def test_a_queue_has_its_own_parents():
    with fq.Executor(throttle=fq.Throttle(1, 1), queues={"bulk": fq.Throttle(1, 2)}) as executor:
        executor.submit_map(held_until_go, range(9), queue="bulk")
        assert executor.submit_map(abs, [-1], queue="any other").result() == [1]
        stats = executor.stats()
        assert stats.workers == 3
        assert [(p.queue, p.running) for p in stats.parents] == [("default", 0), ("bulk", 2)]
        note("go")


def test_workers_caps_the_pool():
    with fq.Executor(workers=1, throttle=fq.Throttle(2, 3, 10)) as executor:
        assert executor.submit_map(abs, range(100)).result() == list(range(100))
        assert executor.stats().workers == 1


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: fq.Executor(4), r"Executor\(workers=4\)"),
        (lambda: fq.Executor(max_workers=0), "max_workers"),
        (lambda: fq.Executor(throttle=3), "Throttle"),
        (lambda: fq.Executor(queues={"bulk": 3}), "bulk"),
        (lambda: fq.Executor(max_tasks_per_child=0), "max_tasks_per_child"),
        (lambda: fq.Executor(initializer=3), "initializer"),
        (lambda: fq.Throttle(0), "parents"),
        (lambda: fq.Throttle(1, 1, -1), "max_buffered_tasks"),
    ],
)
def test_a_bad_executor_option_is_named(make, named):
    with pytest.raises(fq.OptionError, match=named):
        make()
