import gc
import itertools
import os
import random
import threading
import time

import pytest
from support import note, notes, run_script, wait_for_file, wait_until

import flexiq_mp as fq


def square(x):
    return x * x


def fail_on_three(x):
    if x == 3:
        raise ValueError("three")
    return x


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [0, 1, 7, 150_000])
@pytest.mark.parametrize("form", [list, iter, lambda items: items])
def test_results_come_in_item_order(workers, size, form):
    expected = [x * x for x in range(size)]
    assert fq.map(square, form(range(size)), workers=workers) == expected
    assert list(fq.imap(square, form(range(size)), workers=workers)) == expected
    assert sorted(fq.imap(square, form(range(size)), ordered=False, workers=workers)) == expected


def test_starmap_lambdas_and_closures():
    offset = 10
    assert fq.starmap(lambda a, b: a * b + offset, [(1, 2), [3, 4]]) == [12, 22]


def test_a_script_needs_no_main_guard():
    out, err = run_script("""
        import dataclasses
        import flexiq_mp as fq

        @dataclasses.dataclass
        class Point:
            x: int

        print("top level")
        assert fq.map(lambda p: Point(p.x + 1), [Point(1), Point(2)]) == [Point(2), Point(3)]
    """)
    assert (out, err) == ("top level\n", "")


def test_the_pool_stays_warm():
    def pid_once_both_run(name):
        note(name)
        wait_until(lambda: len(notes(name)) == 2)
        return os.getpid()

    first = set(fq.map(pid_once_both_run, ["a", "a"], workers=2))
    assert len(first) == 2 and os.getpid() not in first
    assert set(fq.map(pid_once_both_run, ["b", "b"], workers=2)) == first


@pytest.mark.parametrize("workers", [0, 2])
def test_the_items_own_exception_is_raised_with_its_place(workers):
    with pytest.raises(ValueError, match="three") as caught:
        fq.map(fail_on_three, range(10), workers=workers)
    assert "fail_on_three[3], on the item 3" in caught.value.__notes__[-1]
    assert 'raise ValueError("three")' in str(caught.value.__cause__)


@pytest.mark.parametrize("form", [list, iter])
def test_collect_puts_a_failure_in_each_failed_place(form):
    results = fq.map(lambda x: 1 // (x % 100), form(range(5000)), on_error="collect", max_retries=1)
    for index, result in enumerate(results):
        if index % 100:
            assert result == 1 // (index % 100)
        else:
            assert (result.index, result.item, result.attempts) == (index, index, 2)
            assert isinstance(result.exception, ZeroDivisionError)
            assert "ZeroDivisionError" in result.traceback
    assert fq.last_run().retry(lambda x: -1).result()[:3] == [-1, 1, 0]


def test_ordered_imap_yields_earlier_results_before_it_raises():
    def task(x):
        if x == 0:
            wait_for_file("failed")
        if x == 3:
            note("failed")
        return fail_on_three(x)

    seen = []
    with pytest.raises(ValueError, match="three"):
        seen.extend(fq.imap(task, range(10), workers=2))
    assert seen == [0, 1, 2]
    assert fq.last_run().retry(lambda x: x).result() == list(range(3, 10))


def test_imap_yields_earlier_results_before_its_input_raises():
    def items():
        yield from range(5)
        raise KeyError("input")

    seen = []
    with pytest.raises(KeyError, match="input"):
        seen.extend(fq.imap(square, items()))
    assert seen == [0, 1, 4, 9, 16]
    with pytest.raises(fq.FlexiqError, match="cut off"):
        fq.last_run().retry()


@pytest.mark.parametrize("form", [list, iter])
def test_a_mended_function_finishes_the_job_without_repeating(form):
    with pytest.raises(ValueError):
        fq.map(fail_on_three, form(range(400_000)), workers=1)
    results = fq.last_run().retry(lambda x: -x).result()
    assert results[:4] == [0, 1, 2, -3]
    assert list(map(abs, results)) == list(range(400_000))


def test_retries_wait_doubling_and_hold_no_slot():
    def task(x):
        if x == "flaky" and note("attempts", time.time()) < 3:
            raise OSError
        return time.time()

    flaky, other = fq.map(task, ["flaky", "other"], workers=1, max_retries=2, retry_delay=0.1)
    first, second, third = map(float, notes("attempts"))
    assert second - first >= 0.1 and third - second >= 0.2
    assert other < flaky


def test_a_dead_worker_costs_one_item():
    results = fq.map(lambda x: os._exit(9) if x == 500 else x, range(1000), on_error="collect")
    failure = results.pop(500)
    assert isinstance(failure.exception, fq.WorkerCrashedError) and failure.attempts == 3
    assert "code 9" in str(failure.exception)
    assert results == [x for x in range(1000) if x != 500]


def test_a_timeout_costs_one_item():
    def task(x):
        return time.sleep(60) if x == 500 else x

    results = fq.map(task, range(1000), on_error="collect", task_timeout=0.5)
    assert isinstance(results.pop(500).exception, fq.TaskTimeoutError)
    assert results == [x for x in range(1000) if x != 500]


def test_items_behind_a_long_one_are_handed_back():
    def task(x):
        if x == 5000:
            wait_for_file("next")  # which only another worker can make
        if x == 5001:
            note("next")
        return x

    assert fq.map(task, range(20_000), workers=2) == list(range(20_000))
    assert len(notes("next")) == 1


def test_results_before_a_long_item_are_delivered():
    def task(x):
        return wait_for_file("seen") if x == 5000 else x

    for result in fq.imap(task, range(6000), workers=1):
        if result == 4999:
            note("seen")


def test_a_slow_source_does_not_hold_back_its_items():
    def items():
        yield "first"
        wait_for_file("first")
        yield "second"

    assert fq.map(note, items()) == [1, 1]


def test_items_are_only_iterated_on_the_calling_thread():
    threads = set()
    items = (threads.add(threading.get_ident()) for _ in range(100_000))
    assert len(fq.map(str, items)) == 100_000
    assert threads == {threading.get_ident()}


def test_an_endless_imap_keeps_nothing_that_it_delivered():
    with fq.Executor(workers=2) as executor:
        results = fq.imap(str, itertools.count(), executor=executor)
        assert sum(1 for _ in itertools.islice(results, 2_000_000)) == 2_000_000
        store = executor._manager_for(None).store
        kept = "SELECT coalesce(sum(stop - start), 0) FROM spans"
        assert store.read(lambda tx: tx.value(kept)) < 1_000_000
        results.close()
        wait_until(lambda: not executor.runs())
        assert store.read(lambda tx: tx.value("SELECT count(*) FROM parcels")) == 0


def test_a_delivered_throw_away_run_is_freed_once_nobody_holds_it():
    with fq.Executor(workers=1) as executor:
        unread = executor.submit_map(square, [1]).id
        assert executor.submit_map(square, [2]).result() == [4]
        assert fq.map(square, [3], executor=executor) == [9]
        gc.collect()
        wait_until(lambda: [run.id for run in executor.runs()] == [unread])


def test_a_call_inside_a_task_runs_inline():
    def outer(n):
        return set(fq.map(lambda _: os.getpid(), range(n))) == {os.getpid()}

    assert fq.map(outer, [1, 5]) == [True, True]


def test_inline_calls_feed_each_other():
    inner = fq.imap(square, range(300), workers=0)
    assert list(fq.imap(str, inner, workers=0)) == [str(x * x) for x in range(300)]


def test_seeded_results_depend_on_nothing_but_seed_and_index():
    import numpy as np

    def draw(x):
        value = random.random(), np.random.random()
        if x == 2 and note("tries") == 1:
            raise OSError
        return value

    state = random.getstate()
    runs = [fq.map(draw, range(50), seed=7, max_retries=1, workers=count) for count in (2, 1, 0)]
    assert runs[0] == runs[1] == runs[2] != fq.map(draw, range(50), seed=8)
    assert len({value for pair in runs[0] for value in pair}) == 100
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_retries": -1}, "max_retries"),
        ({"max_retries": True}, "max_retries"),
        ({"retry_delay": "1"}, "retry_delay"),
        ({"task_timeout": 0}, "task_timeout"),
        ({"task_timeout": float("nan")}, "task_timeout"),
        ({"task_timeout": 1, "workers": 0}, "task_timeout"),
        ({"priority": 0.5}, "priority"),
        ({"queue": ""}, "queue"),
        ({"seed": "x"}, "seed"),
        ({"workers": 1.5}, "workers"),
        ({"on_error": "ignore"}, "on_error"),
        ({"on_change": "merge"}, "on_change"),
        ({"progress": 3}, "progress"),
        ({"total": -1}, "total"),
        ({"run_id": 5}, "run_id"),
        ({"store": 5}, "store"),
        ({"executor": "x"}, "executor"),
        ({"chunksize": 10}, "chunksize"),
    ],
)
def test_a_bad_option_is_refused_at_the_call(options, named):
    for call in (fq.map, fq.imap):
        with pytest.raises(fq.OptionError, match=named):
            call(square, [1], **options)


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(fq.OptionError, match="fn must be callable"):
        fq.imap([1], square)
    with pytest.raises(fq.OptionError, match="items must be iterable"):
        fq.imap(square, 5)


@pytest.mark.parametrize("last", [2**32 - 1, 2**32, 2**64 - 1, -1, -(2**63), 2**64, True, 0.5])
def test_many_integers_keep_their_values_and_types(last):
    items = [*range(20_000), last] * 3
    for results in (fq.map(lambda x: x, items), list(fq.imap(lambda x: x, items))):
        assert results == items and type(results) is list
        assert list(map(type, results)) == list(map(type, items))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_list_is_stored_whole_though_its_first_item_fails(workers):
    with pytest.raises(ZeroDivisionError):
        fq.map(
            lambda x: x * x // x,
            list(range(400_000)),
            store="job.db",
            run_id="job",
            workers=workers,
        )
    with fq.Executor("job.db") as executor:
        assert executor.run("job").retry(abs).result() == list(range(400_000))


def test_a_few_slow_items_run_at_the_same_time():
    def meet(index):
        note("arrived")
        return wait_until(lambda: len(notes("arrived")) == 3) and index

    assert fq.map(meet, range(3), workers=3) == [0, 1, 2]


def test_inline_calls_leave_no_thread():
    before = set(threading.enumerate())
    for _ in range(5):
        assert fq.map(abs, [-1], workers=0) == list(fq.imap(abs, [-1], workers=0)) == [1]
    wait_until(lambda: set(threading.enumerate()) <= before, timeout=10)
