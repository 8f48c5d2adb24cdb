import os
import time
from pathlib import Path

import pytest
from support import kill, note, notes

import flexiq_mp as fq


def bounds(batch):
    return [(batch[0], len(batch))] * len(batch)


def expected_bounds(count, size):
    return [(at - at % size, min(size, count - at + at % size)) for at in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("count", "size"), [(0, 3), (5, 1), (10, 4), (3, 100), (70_001, 1_000)])
def test_bounds_are_multiples_of_the_size_whatever_the_input(workers, count, size):
    expected = expected_bounds(count, size)
    for form in (list, iter):
        assert fq.map(bounds, form(range(count)), batch_size=size, workers=workers) == expected
    assert list(fq.imap(bounds, range(count), batch_size=size, workers=workers)) == expected


def test_bounds_hold_for_slow_calls_slow_inputs_and_large_items():
    def slow_at_times(batch):
        time.sleep(0.06 * (batch[0][0] % 35 == 0))  # so that later groups are taken back
        return bounds([index for index, _ in batch])

    def items():
        for index in range(200):
            time.sleep(0.05 * (index == 10))
            yield index, bytes(500_000 * (20 < index < 40))

    assert fq.map(slow_at_times, items(), batch_size=7) == expected_bounds(200, 7)


def test_a_throttle_takes_a_group_whole():
    with fq.Executor(workers=2, throttle=fq.Throttle(2, 1, 2)) as executor:
        run = executor.submit_map(bounds, range(50), batch_size=8)
        assert run.result() == expected_bounds(50, 8)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failing_call_is_halved_and_its_halves_see_fresh_items(workers):
    def invert(batch):
        note("calls", len(batch))
        return [1 / item.pop() for item in batch]

    items = [[n - 5] for n in range(16)]
    results = fq.map(invert, items, batch_size=8, on_error="collect", workers=workers)
    failure = results.pop(5)
    assert results == [1 / (n - 5) for n in range(16) if n != 5]
    assert (failure.index, failure.attempts, type(failure.exception)) == (5, 1, ZeroDivisionError)
    assert sorted(map(int, notes("calls"))) == [1, 1, 2, 2, 4, 4, 8, 8]


def test_a_crash_or_a_timeout_costs_one_item():
    def risky(batch):
        if 2 in batch:
            kill()
        if 5 in batch:
            time.sleep(60)
        return batch

    results = fq.map(risky, range(8), batch_size=4, task_timeout=0.3, on_error="collect")
    assert [each for each in results if isinstance(each, int)] == [0, 1, 3, 4, 6, 7]
    assert (type(results[2].exception), results[2].attempts) == (fq.WorkerCrashedError, 3)
    assert (type(results[5].exception), results[5].attempts) == (fq.TaskTimeoutError, 1)


def test_failed_neighbours_are_retried_alone():
    def flaky(batch):
        if not all(os.path.exists(f"tried{n}") for n in batch if n < 2):
            if len(batch) == 1:
                Path(f"tried{batch[0]}").touch()
            raise OSError
        return bounds(batch)

    assert fq.map(flaky, range(4), batch_size=4, max_retries=1) == [(0, 1), (1, 1), (2, 2), (2, 2)]


def test_an_item_or_a_result_that_cannot_be_pickled_fails_alone():
    def echo(batch):
        return [(n for n in ()) if n == 3 else n for n in batch]

    results = fq.map(echo, [0, (n for n in ()), 2, 3], batch_size=4, on_error="collect")
    assert results[::2] == [0, 2]
    assert [type(each.exception) for each in results[1::2]] == [fq.SerializationError] * 2


@pytest.mark.parametrize(
    ("fn", "said"),
    [(lambda b: [sum(b)], "got 4 and returned 1"), (sum, "a int"), (lambda b: "abcd", "a str")],
)
def test_a_wrong_number_of_results_stops_the_call(fn, said):
    with pytest.raises(fq.OptionError, match=f"one result for each item.*{said}"):
        fq.map(fn, range(4), batch_size=4, on_error="collect")


def test_arrays_frames_and_generators_count_as_results():
    import numpy as np
    import pandas as pd

    def negate(batch):
        yield from (-n for n in batch)

    inline = {"batch_size": 2, "workers": 0}
    assert fq.map(np.negative, [1, 2, 3], **inline) == [-1, -2, -3]
    assert fq.map(negate, [1, 2, 3], **inline) == [-1, -2, -3]
    assert fq.map(lambda b: pd.DataFrame({"n": b}), [1, 2], **inline) == [{"n": 1}, {"n": 2}]


def test_starmap_gives_one_list_for_each_parameter():
    def add(a, b):
        return [x + y for x, y in zip(a, b, strict=True)]

    assert fq.starmap(add, [(1, 2), (3, 4), (5, 6)], batch_size=2) == [3, 7, 11]
    assert fq.starmap(add, [{"a": 1, "b": 2}, {"b": 3, "a": 4}], batch_size=2) == [3, 7]


def test_a_rerun_runs_only_new_items_and_those_whose_file_changed():
    def read(paths):
        for path in paths:
            note("ran", path.name)
        return [path.read_text() for path in paths]

    paths = [Path(f"{n}.txt") for n in range(6)]
    for path in paths:
        path.write_text(path.stem)
    fq.map(read, paths[1:], batch_size=4, run_id="files")
    paths[3].write_text("changed")
    assert fq.map(read, paths, batch_size=4, run_id="files") == [*"012", "changed", *"45"]
    assert sorted(notes("ran")[5:]) == ["0.txt", "3.txt"]


def test_the_results_before_an_error_in_the_input_are_given():
    def items():
        yield from range(5)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(fq.imap(list, items(), batch_size=2))
    assert results == [0, 1, 2, 3]


def test_a_fan_out_takes_a_batch_size_and_a_step_does_not():
    workflow = fq.Workflow("w").step("numbers", range, args=(10,))
    workflow.fan_out("bounds", bounds, after="numbers", batch_size=4)
    with fq.Executor(workers=0) as executor:
        assert executor.submit_workflow(workflow).result() == expected_bounds(10, 4)
    with pytest.raises(fq.WorkflowError, match="batch_size is for a fan-out"):
        workflow.step("one", int, batch_size=2)
