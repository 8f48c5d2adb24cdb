"""Several iterables, kwargs, mappings, skipping, initializers, generators and coroutines."""

import asyncio
import collections
import functools
import itertools
import operator
import os
import random
import time
from pathlib import Path

import pytest
from support import note, notes, run_script, wait_until

import flexiq_mp as fq
from flexiq_mp._platform import usable_cpus
from flexiq_mp._pool.local import worker_count

both_pools = pytest.mark.parametrize("workers", [None, 0])


@pytest.fixture
def executor():
    with fq.Executor(workers=1) as executor:
        yield executor


# Several iterables.


@both_pools
@pytest.mark.parametrize("form", [list, iter])
def test_several_iterables_end_with_the_shortest(workers, form):
    xs, ys = list(range(5_000)), range(1, 6_000)
    expected = list(map(operator.sub, xs, ys))
    assert fq.map(operator.sub, form(xs), ys, workers=workers) == expected
    assert list(fq.imap(operator.sub, xs, form(ys), workers=workers)) == expected
    assert fq.map(operator.sub, form([]), ys, workers=workers) == []


def test_several_iterables_may_be_huge_or_endless():
    for first in (range(10**12), range(10**30), itertools.count()):
        results = fq.imap(operator.mul, first, range(10**12))
        assert list(itertools.islice(results, 3)) == [0, 1, 4]
        results.close()


def test_a_failure_of_several_iterables_has_all_its_arguments():
    _, failure = fq.map(operator.floordiv, [4, 5], [2, 0], on_error="collect")
    assert failure.item == (5, 0)
    assert fq.last_run().retry(lambda a, b: -a).result() == [2, -5]


def test_a_rerun_matches_several_iterables_by_their_tuples():
    def add(a, b):
        note("ran", a)
        return a + b

    assert fq.map(add, [1, 2], [10, 20], run_id="sums") == [11, 22]
    assert fq.map(add, iter([2, 1]), [20, 30], run_id="sums") == [22, 31]
    assert sorted(notes("ran")) == ["1", "1", "2"]


# kwargs and mappings.


@both_pools
def test_kwargs_reach_every_kind_of_call(workers):
    options = {"kwargs": {"mod": 7}, "workers": workers}
    assert fq.map(pow, [2, 3], [5, 2], **options) == [4, 2]
    assert fq.starmap(pow, [(2, 5), {"exp": 2, "base": 3}], **options) == [4, 2]
    assert list(fq.imap(int, ["11"], kwargs={"base": 2}, workers=workers)) == [3]
    Path("in.csv").write_text("n\n2\n")
    fq.map_csv(lambda row, mod: {"n": row["n"] * mod}, "in.csv", "out.csv", **options)
    assert Path("out.csv").read_text() == "n\n2222222\n"


def test_submissions_take_iterables_and_kwargs(executor):
    assert executor.submit_map(pow, [2, 3], [5, 2], kwargs={"mod": 7}).result() == [4, 2]
    Path("in.csv").write_text("n\n2\n")
    executor.submit_csv(dict, "in.csv", "out.csv", kwargs={"m": 3}).result()
    assert Path("out.csv").read_text() == "n,m\n2,3\n"


def test_kwargs_are_unpickled_once_in_each_worker():
    class Model:
        def __reduce__(self):
            return note, (os.path.abspath("loads"),)

    fq.map(lambda n, model: n, range(2_000), kwargs={"model": Model()})
    assert 1 <= len(notes("loads")) <= usable_cpus()


@both_pools
def test_a_generator_in_kwargs_gives_each_item_its_own_draws(workers):
    def draws(workers):
        kwargs = {"rng": random.Random(1)}
        return fq.map(lambda n, rng: rng.random(), range(20), kwargs=kwargs, workers=workers)

    assert len(set(draws(workers))) == 20
    assert draws(workers) == draws(None)


@pytest.mark.parametrize("changed", [{"scale": 3}, {"scale": 2, "shift": 1}, {}])
def test_other_kwargs_are_a_change_of_code(changed):
    def scaled(n, scale=1, shift=0):
        note("ran")
        return n * scale + shift

    for _ in range(2):
        assert fq.map(scaled, [1], kwargs={"scale": 2}, run_id="job") == [2]
    assert len(notes("ran")) == 1
    with pytest.raises(fq.RunMismatchError, match=r"kwargs\['s"):
        fq.map(scaled, [1], kwargs=changed, run_id="job")
    again = fq.map(scaled, [1], kwargs=changed, run_id="job", on_change="restart")
    assert again == [scaled(1, **changed)]


@pytest.mark.parametrize("form", [str, Path])
def test_a_path_in_kwargs_is_a_shared_file(form):
    def call():
        kwargs = {"path": form("table")}
        return fq.map(lambda n, path: os.stat(path).st_size, [1], kwargs=kwargs, run_id="job")

    Path("table").write_text("a")
    assert call() == call() == [1]
    Path("table").write_text("ab")
    with pytest.raises(fq.RunMismatchError, match="table"):
        call()


@pytest.mark.parametrize("exists", [True, False])
def test_an_output_folder_in_kwargs_is_no_change(exists):
    def write(n, folder):
        folder.mkdir(exist_ok=True)
        (folder / str(n)).write_text("x")
        note("ran")

    if exists:
        os.mkdir("out")
    for count in (4, 4, 6, 6):
        fq.map(write, range(count), kwargs={"folder": Path("out")}, run_id="job")
    assert len(notes("ran")) == 6


@both_pools
@pytest.mark.parametrize("run_id", [None, "job"])
def test_a_retry_with_a_fixed_function_keeps_the_kwargs(workers, run_id):
    def fixed(n, top):
        return top // n if n else top

    options = {"kwargs": {"top": 12}, "workers": workers, "run_id": run_id}
    fq.map(lambda n, top: top // n, [3, 0], on_error="collect", **options)
    run = fq.last_run()
    with pytest.raises(fq.OptionError, match="top"):
        run.retry(lambda n: 0)
    assert run.retry(lambda n, top: top % n).wait().state == "failed"
    assert run.retry(fixed).result() == [4, 12]
    assert fq.map(fixed, [3, 0], **options) == [4, 12]


def test_starmap_takes_a_parameter_grid():
    from sklearn.model_selection import ParameterGrid

    grid = ParameterGrid({"b": [1, 2], "a": [10]})
    assert fq.starmap(lambda b, a: a - b, grid) == [9, 8]


def test_a_keyword_in_both_an_item_and_kwargs_fails_as_in_the_loop():
    with pytest.raises(TypeError, match="multiple values"):
        fq.starmap(lambda a: a, [{"a": 1}], kwargs={"a": 2})


@pytest.mark.parametrize("mapping", [dict, collections.UserDict, collections.OrderedDict])
def test_a_path_in_a_mapping_is_the_items_own_file(mapping):
    def size(path):
        note("ran", path)
        return os.stat(path).st_size

    Path("a").write_text("1")
    Path("b").write_text("1")
    items = [mapping(path="a"), mapping(path="b")]
    assert fq.starmap(size, items, run_id="job") == [1, 1]
    Path("b").write_text("12")
    assert fq.starmap(size, items, run_id="job") == [1, 2]
    assert sorted(notes("ran")) == ["a", "b", "b"]


# Skipping.


@both_pools
@pytest.mark.parametrize("call", [fq.map, fq.imap, functools.partial(fq.imap, ordered=False)])
def test_skipped_items_are_left_out_counted_and_kept(call, workers, capfd):
    results = call(lambda n: 12 // n, [0, 3, 0, 4], on_error="skip", workers=workers)
    assert sorted(results) == [3, 4]
    (line,) = capfd.readouterr().err.splitlines()
    assert "skipped 2 failed items" in line and "ZeroDivisionError" in line
    assert [(each.index, each.item) for each in fq.last_run().failures()] == [(0, 0), (2, 0)]
    assert fq.last_run().retry(lambda n: -1).result().count(-1) == 2


@pytest.mark.parametrize("taken", [500, None])
def test_the_retry_of_a_skipping_imap_gives_just_what_was_not_delivered(taken):
    results = fq.imap(lambda n: n + 0 // (n % 10), range(2_000), on_error="skip")
    delivered = list(itertools.islice(results, taken))
    results.close()
    assert sorted(delivered + fq.last_run().retry(abs).result()) == list(range(2_000))


def test_an_imap_that_is_closed_early_reports_what_it_skipped(capfd):
    results = fq.imap(lambda n: 1 // n, itertools.count(), on_error="skip")
    assert next(results) == 1
    results.close()
    assert "skipped 1 failed item " in capfd.readouterr().err
    assert [each.item for each in fq.last_run().failures()] == [0]


def test_a_rerun_tries_skipped_items_again_and_is_silent_without_any(capfd):
    def flaky(n):
        return n // (note(f"ran{n}") - n)

    assert fq.map(flaky, [0, 1], on_error="skip", run_id="job") == [0]
    capfd.readouterr()
    assert fq.map(flaky, [0, 1], on_error="skip", run_id="job") == [0, 1]
    assert "skipped" not in capfd.readouterr().err
    assert len(notes("ran0")) == 1


def test_a_runs_result_skips_failed_items_but_not_those_that_never_ran(executor):
    run = executor.submit_map(lambda n: 12 // n, [0, 3])
    assert run.result(on_error="skip") == [4]
    with pytest.raises(ZeroDivisionError):
        run.result("<lambda>[0]", on_error="skip")
    with fq.Client("jobs.db") as client:
        waiting = client.submit_map(abs, [1])
        waiting.cancel()
        with pytest.raises(fq.NotRunError):
            waiting.result(on_error="skip")


def test_skipped_rows_are_counted_and_leave_no_rejects(executor):
    def convert(row):
        return {"other" if row["n"] == "3" else "n": int(row["n"])}

    Path("in.csv").write_text("n\n1\nx\n3\n4\n")
    report = fq.map_csv(convert, "in.csv", "out.csv", on_error="skip")
    assert [each.item["n"] for each in fq.last_run().failures()] == ["x", "3"]
    submitted = executor.submit_csv(convert, "in.csv", "too.csv", on_error="skip").result()
    assert report == submitted == fq.CsvReport(rows_read=4, rows_written=2, rows_rejected=2)
    assert Path("out.csv").read_text() == Path("too.csv").read_text() == "n\n1\n4\n"
    assert sorted(os.listdir()) == ["in.csv", "out.csv", "too.csv"]
    assert list(fq.imap_csv(lambda row: int(row["n"]), "in.csv", on_error="skip")) == [1, 3, 4]
    with pytest.raises(fq.OptionError, match="writes no rejects"):
        fq.map_csv(convert, "in.csv", "out.csv", on_error="skip", rejects="bad.csv")


def test_the_command_skips_rows_and_counts_workers_back():
    Path("job.py").write_text("def convert(row):\n    return {'n': int(row['n'])}\n")
    for name in "ab":
        Path(f"{name}.csv").write_text("n\n1\nx\n")
    arguments = "csv job.py:convert a.csv b.csv -o out --on-error skip --workers -999"
    os.mkdir("out")
    _, err = run_script(
        "import runpy; runpy.run_module('flexiq_mp', None, '__main__')", *arguments.split()
    )
    assert "2 rejected," in err
    assert sorted(os.listdir("out")) == ["a.csv", "b.csv"]


# Initializers and workers.


def test_a_calls_initializer_reaches_its_tasks_and_no_others():
    run_script("""
        import asyncio, os
        import flexiq_mp as fq

        base = extra = None

        def first():
            global base
            base = 10

        async def own(value):
            global extra
            extra = (base or 0) + value
            os.environ["MARK"] = "set"

        def state(_):
            return base, extra, os.environ.get("MARK")

        warm = fq.map(lambda _: os.getpid(), [0], workers=1)
        assert fq.map(state, [0], initializer=own, initargs=[1], workers=1) == [(None, 1, "set")]
        assert fq.map(state, [0], workers=1) == [(None, None, None)]
        assert fq.map(lambda _: os.getpid(), [0], workers=1) == warm
        with fq.Executor(workers=1, initializer=first) as executor:
            run = executor.submit_map(state, [0], initializer=own, initargs=[2], run_id="job")
            plain = executor.submit_map(state, [0])
            assert run.result() == [(10, 12, "set")]
            assert plain.result() == [(10, None, None)]
            found = fq.map(state, [0], initializer=own, initargs=[3], executor=executor)
            assert found == [(10, 13, "set")]
        assert fq.map(state, [0], initializer=own, initargs=[4], workers=0) == [(None, 4, "set")]
    """)


def test_a_calls_workers_leave_and_a_retry_initializes_new_ones():
    import psutil

    def start():
        note("started", os.getpid())

    fq.map(lambda n: 1 // n, [1, 0, 1], initializer=start, workers=1, on_error="skip")
    (pid,) = notes("started")
    wait_until(lambda: not psutil.pid_exists(int(pid)))
    assert fq.last_run().retry(abs).result() == [1, 0, 1]
    assert len(notes("started")) == 2


def test_other_initargs_are_a_change_of_code():
    options = {"initializer": abs, "run_id": "job", "workers": 0}
    assert fq.map(abs, [1], initargs=[1], **options) == fq.map(abs, [1], initargs=[1], **options)
    with pytest.raises(fq.RunMismatchError, match="initargs"):
        fq.map(abs, [1], initargs=[2], **options)


def test_negative_workers_count_back():
    cpus = usable_cpus()
    assert [worker_count(n) for n in (-1, -2, -999)] == [cpus, max(1, cpus - 1), 1]
    assert fq.map(lambda _: os.getpid(), [0], workers=-1) != [os.getpid()]
    with fq.Executor(workers=-1) as executor:
        assert executor._max_workers == cpus


# Generators and coroutines.


def lazy_functions():
    """Functions that give `[n, n]`."""

    def generator(n, times=2):
        yield from [n] * times

    async def coroutine(n, times=2):
        await asyncio.sleep(0)
        return [n] * times

    async def async_generator(n, times=2):
        for _ in range(times):
            await asyncio.sleep(0)
            yield n

    class Client:
        async def __call__(self, n):
            return await coroutine(n)

        def each(self, n):
            yield from generator(n)

    @functools.wraps(coroutine)
    def decorated(n):
        return coroutine(n)

    plain = [generator, coroutine, async_generator]
    partials = [functools.partial(each, times=2) for each in plain]
    return [*plain, *partials, Client(), Client().each, decorated]


@both_pools
def test_generators_are_drained_and_coroutines_awaited(workers):
    Path("in.csv").write_text("n\n1\n")
    for fn in lazy_functions():
        assert fq.map(fn, [1, 2], workers=workers) == [[1, 1], [2, 2]]
        assert fq.map(lambda n, fn=fn: fn(n), [1], workers=workers) == [[1, 1]]
        fq.map_csv(fn, "in.csv", "out.csv", workers=workers)
        assert Path("out.csv").read_text() == "n\n1\n1\n"


def test_a_batch_is_awaited_and_gets_the_kwargs():
    async def scaled(numbers, scale):
        return [n * scale for n in numbers]

    for fn in (scaled, lambda numbers, scale: scaled(numbers, scale)):
        assert fq.map(fn, range(3), batch_size=2, kwargs={"scale": 2}) == [0, 2, 4]


def test_futures_and_steps_finish_their_results(executor):
    for fn in lazy_functions()[:3]:
        assert executor.submit(fn, 1).result() == [1, 1]
        workflow = fq.Workflow("w").step("a", fn, args=(1,)).fan_out("b", fn, after="a")
        run = executor.submit_workflow(workflow.fan_in("c", fn, after="b"))
        assert run.result() == [[[1, 1], [1, 1]]] * 2


def test_the_cap_stops_an_endless_async_producer(executor):
    async def endless():
        while True:
            yield 1

    workflow = fq.Workflow("w").step("a", endless).fan_out("b", abs, after="a", max_children=5)
    with pytest.raises(fq.WorkflowError, match="max_children=5"):
        executor.submit_workflow(workflow).result()


@both_pools
def test_a_worker_keeps_one_event_loop_in_spite_of_failures(workers):
    async def where(n):
        if n == 1:
            raise KeyError(n)
        loop = asyncio.get_running_loop()
        return os.getpid(), vars(loop).setdefault("mark", os.urandom(8))

    first, failure, *rest = fq.map(where, range(30), on_error="collect", workers=workers)
    assert len({first, *rest}) == len(dict([first, *rest]))
    assert type(failure.exception) is KeyError
    assert "in where" in failure.traceback and "base_events" not in failure.traceback


@both_pools
def test_async_tasks_run_inside_a_running_loop(workers):
    async def inner(n):
        await asyncio.sleep(0)
        return -n

    async def outer(n):
        results = fq.map(inner, [n], workers=0)
        return results, await inner(n)

    async def cell():
        before = asyncio.get_running_loop(), asyncio.current_task()
        results = fq.map(outer, [1, 2], workers=workers)
        await asyncio.sleep(0)
        assert (asyncio.get_running_loop(), asyncio.current_task()) == before
        return results

    assert asyncio.run(cell()) == [([-1], -1), ([-2], -2)]


def test_an_interrupted_coroutine_does_not_go_on_later():
    def press_ctrl_c():
        raise KeyboardInterrupt

    async def waits(_):
        asyncio.get_running_loop().call_soon(press_ctrl_c)
        try:
            await asyncio.sleep(600)
        finally:
            note("cleaned")

    with pytest.raises(KeyboardInterrupt):
        fq.map(waits, [0], workers=0)
    assert len(notes("cleaned")) == 1


def test_a_generator_runs_within_its_items_timeout_retries_and_seed():
    def draws(n):
        yield random.random()
        if note(f"attempts{n}") == 1 and n:
            time.sleep(600)

    results = fq.map(draws, [0, 1], seed=1, task_timeout=0.5, max_retries=1)
    assert results == fq.map(lambda _: [random.random()], [0, 1], seed=1)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_generators_file_is_its_items_own(is_wrapped):
    def lines(path):
        yield from Path(path).read_text().split()

    fn = (lambda path: lines(path)) if is_wrapped else lines
    Path("a").write_text("x")
    assert fq.map(fn, ["a"], run_id="job") == [["x"]]
    Path("a").write_text("x y")
    assert fq.map(fn, ["a"], run_id="job") == [["x", "y"]]


# Refusals.


@pytest.mark.parametrize(
    ("fn", "iterables", "options", "message"),
    [
        (lambda a, b: 0, [[1]], {}, r"<lambda>\(a, b\) cannot be called with an item.*starmap"),
        (lambda a: 0, [[1], [2]], {}, "each of 2 iterables: too many"),
        (lambda a, *, scale: 0, [[1]], {}, "missing.*'scale'"),
        (lambda a, scale: 0, [[1]], {"kwargs": {"sale": 1}}, "unexpected keyword argument 'sale'"),
        (lambda a: 0, [[1]], {"kwargs": {"a": 1}}, "multiple values"),
        (functools.partial(lambda a: 0, 1), [[1]], {}, "too many"),
        (pow, [[1], 2], {}, "items must be iterable, not int"),
        (abs, [[1]], {"kwargs": [1]}, "kwargs must be a dict"),
        (abs, [[1]], {"kwargs": {1: 1}}, "must be strings"),
        (abs, [[1]], {"initargs": [1]}, "without an initializer"),
        (abs, [[1]], {"initializer": 1}, "initializer must be callable"),
    ],
)
def test_a_wrong_shape_is_refused_at_the_call(fn, iterables, options, message):
    for call in (fq.map, fq.imap, fq.Client("jobs.db").submit_map):
        with pytest.raises(fq.OptionError, match=message):
            call(fn, *iterables, **options)


def test_a_decorator_that_changes_the_signature_is_not_refused():
    def add(a, b):
        return a + b

    @functools.wraps(add)
    def with_one(*args, **kwargs):
        return add(1, *args, **kwargs)

    assert fq.map(with_one, [1], workers=0) == [2]


def test_a_frame_is_refused_but_its_columns_and_groups_are_not():
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    class Subclass(pd.DataFrame):
        pass

    data = {"a": [1, 1]}
    frame, lazy, table = pd.DataFrame(data), pl.LazyFrame(data), pa.table(data)
    frames = [frame, Subclass(data), pl.DataFrame(data), lazy, lazy.group_by("a")]
    for items in [*frames, table, table.to_batches()[0], table.group_by("a")]:
        for call in (fq.map, fq.imap, fq.starmap, fq.Client("jobs.db").submit_map):
            with pytest.raises(fq.OptionError, match=r"fq\.apply"):
                call(print, items)
        with pytest.raises(fq.OptionError, match=r"fq\.apply"):
            fq.map(print, [1], items)
    assert fq.map(operator.add, frame["a"], frame.index, workers=0) == [1, 2]
    assert fq.starmap(lambda key, group: len(group), frame.groupby("a"), workers=0) == [2]
