"""What every pool owes its executor. Each test runs on the local pool and on Dask."""

import dataclasses
import itertools
import logging
import operator
import os
import random
import sys
import time
from pathlib import Path

import pytest
from support import kill, note, notes, wait_for_file, wait_until

import flexiq_mp as fq


def test_results_come_in_order_from_both_slots(new_executor, tmp_path):
    def square(x):
        if x == 0:  # Or one worker could finish all before the other has started.
            wait_for_file(tmp_path / "last")
        elif x == 19_999:
            note(tmp_path / "last")
        return x * x, os.getpid()

    with new_executor() as executor:
        pairs = fq.map(square, list(range(20_000)), executor=executor)
    assert [square for square, _ in pairs] == [x * x for x in range(20_000)]
    assert len({pid for _, pid in pairs} - {os.getpid()}) == 2


def test_flattened_values_kwargs_and_a_crashed_child_reach_the_next_fan_out(new_executor):
    def name_of(value, unit):
        return value.name if isinstance(value, fq.Failure) else len(value) // len(unit)

    workflow = (
        fq.Workflow("w")
        .step("sizes", list, args=([1, 0, 2],))
        .step("unit", bytes, args=(1 << 20,))
        .fan_out(
            "data",
            lambda n: [bytes(n << 20)] * n if n else kill(),
            after="sizes",
            flatten=True,
            on_error="collect",
        )
        .fan_out("name", name_of, after="data", kwargs={"unit": fq.result_of("unit")})
    )
    with new_executor() as executor:
        assert executor.submit_workflow(workflow).result() == [1, "data[1]", 2, 2]


def test_large_arrays_go_out_and_back_and_may_be_changed(new_executor):
    import numpy as np

    captured = np.arange(1 << 20)

    def add(array):
        array += captured
        return array

    arrays = [np.full(1 << 20, n) for n in range(3)]
    with new_executor() as executor:
        results = fq.map(add, arrays, executor=executor)
    assert all((result == captured + n).all() for n, result in enumerate(results))
    assert [array[-1] for array in arrays] == [0, 1, 2]


def test_classes_and_exceptions_keep_their_identity(new_executor):
    @dataclasses.dataclass
    class Point:
        x: int

    class OddError(Exception):
        pass

    def halve(point):
        if point.x % 2:
            raise OddError(point.x)
        return Point(point.x // 2)

    with new_executor() as executor:
        half, failure = fq.map(halve, [Point(4), Point(3)], executor=executor, on_error="collect")
    assert half == Point(2)
    assert type(failure.exception) is OddError
    assert "raise OddError(point.x)" in failure.traceback


def test_a_crash_and_a_timeout_are_charged_to_their_items_alone(new_executor):
    def work(x):
        if x == 300:
            kill()
        if x == 700:
            time.sleep(60)
        return x

    with new_executor() as executor:
        results = fq.map(work, range(1000), executor=executor, on_error="collect", task_timeout=0.5)
    failures = [each for each in results if isinstance(each, fq.Failure)]
    assert [(each.index, type(each.exception), each.attempts) for each in failures] == [
        (300, fq.WorkerCrashedError, 3),
        (700, fq.TaskTimeoutError, 1),
    ]


def test_all_other_results_arrive_while_one_long_item_runs(new_executor, tmp_path):
    def work(x):
        if x == 2500:
            wait_for_file(tmp_path / "go")
        return x

    with new_executor() as executor:
        results = fq.imap(work, list(range(5000)), executor=executor, ordered=False)
        early = set(itertools.islice(results, 4999))
        (tmp_path / "go").touch()
        assert (early, list(results)) == (set(range(5000)) - {2500}, [2500])


def test_seeds_give_the_same_numbers_as_on_the_calling_thread(new_executor):
    def draw(_):
        return random.random()

    with new_executor() as executor:
        drawn = fq.map(draw, range(50), executor=executor, seed=7)
    assert drawn == fq.map(draw, range(50), workers=0, seed=7)


def test_prints_and_log_records_reach_the_caller(new_executor, capsys, caplog):
    def talk(x):
        print("line", x)
        logging.getLogger("talk").info("record %d", x)

    with caplog.at_level(logging.INFO, "talk"), new_executor() as executor:
        fq.map(talk, range(3), executor=executor)
    assert sorted(capsys.readouterr().out.splitlines()) == ["line 0", "line 1", "line 2"]
    records = [each.getMessage() for each in caplog.records if each.name == "talk"]
    assert sorted(records) == ["record 0", "record 1", "record 2"]


def test_workers_are_initialized_and_recycled(new_executor):
    options = {"initializer": sys.setswitchinterval, "initargs": (0.25,), "max_tasks_per_child": 2}
    with new_executor(**options) as executor:
        pairs = fq.map(
            lambda _: (sys.getswitchinterval(), os.getpid()), range(6), executor=executor
        )
    assert {interval for interval, _ in pairs} == {0.25}
    assert len({pid for _, pid in pairs}) >= 3


def test_groups_totals_and_a_flattened_workflow(new_executor):
    workflow = (
        fq.Workflow("sum")
        .step("seed", lambda n: list(range(0, n, 2)), args=(500,))
        .fan_out("pair", lambda x: [x, x + 1], after="seed", flatten=True)
        .fan_out("square", lambda x: x * x, after="pair", memory=1_000_000)
        .fan_in("sum", sum, after="square")
    )
    with new_executor("job.db") as executor:
        assert executor.submit_workflow(workflow).result() == sum(x * x for x in range(500))
        sizes = fq.map(lambda xs: [len(xs)] * len(xs), range(100), batch_size=8, executor=executor)
        assert sizes == [8] * 96 + [4] * 4
        total = fq.reduce(abs, range(5000), operator.add, merge=operator.add, executor=executor)
        assert total == sum(range(5000))


def test_futures_and_csv_files(new_executor):
    Path("in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(500)))
    with new_executor() as executor:
        future = executor.submit(divmod, 7, 2)
        fq.map_csv(lambda row: {"m": int(row["n"]) * 2}, "in.csv", "out.csv", executor=executor)
        assert future.result() == (3, 1)
    assert Path("out.csv").read_text().split() == ["m", *map(str, range(0, 1000, 2))]


def test_cancelling_ends_the_running_items_and_the_pool_goes_on(new_executor, tmp_path):
    import psutil

    def hang(_):
        note(tmp_path / "pids", os.getpid())
        time.sleep(60)

    with new_executor() as executor:
        run = executor.submit_map(hang, range(10))
        wait_until(lambda: len(notes(tmp_path / "pids")) == 2)
        run.cancel()
        assert run.wait(30).state == "cancelled"
        assert not any(psutil.pid_exists(int(pid)) for pid in notes(tmp_path / "pids"))
        assert fq.map(abs, [-1], executor=executor) == [1]


def test_closing_on_an_exception_ends_the_workers_before_it_returns(new_executor, tmp_path):
    import psutil

    def hang(_):
        note(tmp_path / "pids", os.getpid())
        time.sleep(60)

    with pytest.raises(KeyError), new_executor() as executor:
        executor.submit_map(hang, [0])
        raise KeyError(wait_until(lambda: notes(tmp_path / "pids")))
    assert not psutil.pid_exists(int(notes(tmp_path / "pids")[0]))


def test_a_frames_rows_and_groups_fail_alone(new_executor):
    import pandas as pd

    frame = pd.DataFrame({"n": range(40_000), "word": ["ab", "c"] * 20_000})
    with new_executor("jobs.db") as executor:
        options = {"executor": executor, "on_error": "collect"}
        rows = fq.apply(lambda row: row["word"] * (1 // row["n"] + 1), frame, **options)
        assert [failure.place for failure in fq.last_run().failures()] == ["row 0"]
        assert rows.tolist()[1:] == ["cc", *frame["word"][2:]]
        groups = fq.apply(lambda x: 6 // int(x["n"].min()), frame.groupby("word"), **options)
        assert groups.to_dict() == {"ab": None, "c": 6}
