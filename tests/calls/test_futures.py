import concurrent.futures as cf
import gc
import multiprocessing
import os
import sys
import threading
import weakref

import pytest
from support import note, notes, run_script, wait_for_file, wait_until

import flexiq_mp as fq


class Box:
    pass


def block(name="started"):
    note(name)
    wait_for_file("go")
    return name


@pytest.fixture
def executor():
    with fq.Executor(max_workers=1) as executor:
        yield executor
        note("go")


@pytest.mark.parametrize("workers", [0, 2])
def test_submit_and_map(workers):
    with fq.Executor(workers=workers) as executor:
        assert isinstance(executor, cf.Executor)
        assert executor.submit(dict, {"a": 1}, fn=2, self=3).result() == {
            "a": 1,
            "fn": 2,
            "self": 3,
        }
        assert isinstance(executor.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        results = executor.map(divmod, [7, 8, 9, 1], iter([2, 3, 0]), chunksize=5)
        late = executor.map(abs, range(0, -50_000, -1))
    assert [next(results), next(results)] == [(3, 1), (2, 2)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert list(late) == list(range(50_000))
    for call in (lambda: executor.submit(abs, 1), lambda: executor.map(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            call()


def test_many_futures_share_one_run_and_few_commits(executor):
    executor.submit(abs, 0).result()
    store, statements = executor._closer.futures._manager.store, []
    store.read(lambda tx: tx.connection.set_trace_callback(statements.append))
    blocker = executor.submit(block)
    futures = [executor.submit(abs, -n) for n in range(20_000)]
    note("go")
    assert [future.result() for future in futures] == list(range(20_000))
    assert blocker.done()
    assert not any("INSERT INTO runs" in statement for statement in statements)
    assert sum(statement == "BEGIN IMMEDIATE" for statement in statements) < 2_000


def test_only_a_future_that_has_not_started_can_be_cancelled(executor):
    running, waiting, last = (executor.submit(block, name) for name in ("a", "b", "c"))
    called = []
    waiting.add_done_callback(called.append)
    wait_for_file("a")
    assert (running.running(), waiting.running()) == (True, False)
    assert (running.cancel(), waiting.cancel(), waiting.cancel()) == (False, True, True)
    assert called == [waiting] and cf.wait([waiting], timeout=0).done == {waiting}
    note("go")
    assert (running.result(), last.result(), notes("b")) == ("a", "c", [])


def test_shutdown_cancels_what_has_not_started(executor):
    futures = [executor.submit(block) for _ in range(5)]
    mapped = executor.map(block, ["mapped"] * 3)
    wait_for_file("started")
    executor.shutdown(wait=False, cancel_futures=True)
    assert [future.cancelled() for future in futures] == [False] + [True] * 4
    with pytest.raises(cf.CancelledError):
        next(mapped)
    note("go")
    assert futures[0].result() == "started"


def test_an_exception_leaving_the_block_stops_running_futures():
    with pytest.raises(KeyError), fq.Executor(workers=1) as executor:
        running, waiting = executor.submit(block), executor.submit(block)
        wait_for_file("started")
        raise KeyError
    assert isinstance(running.exception(0), fq.NotRunError) and waiting.cancelled()


def test_map_times_out_and_cancels_the_rest(executor):
    results = executor.map(block, ["a", "b"], timeout=0.2)
    with pytest.raises(TimeoutError):
        next(results)
    note("go")
    executor.shutdown()
    assert not notes("b")


def test_wait_as_completed_and_asyncio():
    import asyncio

    async def main():
        loop = asyncio.get_running_loop()
        return await asyncio.gather(*[loop.run_in_executor(executor, abs, -n) for n in range(9)])

    with fq.Executor(workers=2) as executor:
        slow, quick = executor.submit(block), executor.submit(abs, -1)
        assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED).done == {quick}
        assert asyncio.run(main()) == list(range(9))
        note("go")
        assert list(cf.as_completed([slow, quick]))[-1].done()


def test_a_callback_may_submit(executor):
    finished = cf.Future()

    def again(future):
        if future.result() == 50:
            finished.set_result(threading.current_thread().name)
        else:
            executor.submit(sum, [future.result(), 1]).add_done_callback(again)

    executor.submit(int).add_done_callback(again)
    assert finished.result(30) != "flexiq-mp", "not the coordinator's thread"


def test_nothing_delivered_is_kept(executor):
    argument, captured = Box(), Box()
    future = executor.submit(lambda a, c=captured: Box(), argument)
    references = [weakref.ref(each) for each in (argument, captured, future.result(), future)]
    del argument, captured, future
    wait_until(lambda: gc.collect() is None or not any(each() for each in references))


def test_arguments_and_captures_are_their_values_at_submit(executor):
    executor.submit(block)
    futures, grown = [], []
    for number in range(5):
        grown.append(number)
        futures.append(executor.submit(lambda values: (number, len(values)), grown))  # noqa: B023
    note("go")
    assert [future.result() for future in futures] == [(n, n + 1) for n in range(5)]


def test_what_cannot_be_pickled_or_kills_its_worker_fails_alone(executor):
    futures = [
        executor.submit(id, threading.Lock()),
        executor.submit(threading.Lock),
        executor.submit(os._exit, 1),
    ]
    errors = [type(future.exception()) for future in futures]
    assert errors == [fq.SerializationError, fq.SerializationError, fq.WorkerCrashedError]
    assert executor.submit(abs, -1).result() == 1


def test_large_captures_and_arguments(executor):
    import numpy as np

    for number in range(12):
        table = np.full(200_000, number)
        futures = [executor.submit(lambda a, t=table: a + t, np.ones(200_000)) for _ in range(2)]
        assert [future.result()[-1] for future in futures] == [number + 1] * 2


def test_redefinitions_take_effect_and_caches_last():
    run_script("""
        import functools, importlib, os, pathlib, sys
        import flexiq_mp as fq
        from support import note, notes, wait_for_file

        @functools.cache
        def model():
            return note("loads")

        class Settings:
            factor = 1

        def task():
            return model(), OFFSET, Settings.factor, os.environ.get("MODE")

        with fq.Executor(workers=1) as executor:
            executor.submit(wait_for_file, "go")
            futures = []
            for OFFSET in range(3):
                futures.append(executor.submit(task))
            note("go")
            assert [f.result() for f in futures] == [(1, n, 1, None) for n in range(3)]
            assert executor.submit(task).result() == (1, 2, 1, None)
            Settings.factor = 5
            assert executor.submit(task).result()[2] == 5
            os.environ["MODE"] = "new"
            assert executor.submit(task).result()[3] == "new"
            sys.dont_write_bytecode = True
            for text in ("old", "newer"):
                pathlib.Path("mine.py").write_text(f"def value(): return {text!r}")
                importlib.invalidate_caches()
                mine = importlib.reload(importlib.import_module("mine"))
                assert executor.submit(mine.value).result() == text
    """)


def test_a_program_waits_for_its_futures_before_it_exits():
    out, err = run_script("""
        import time
        import flexiq_mp as fq
        future = fq.Executor(workers=1).submit(time.sleep, 0.1)
        future.add_done_callback(lambda done: print(done.result()))
    """)
    assert (out, err) == ("None\n", "")


class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def test_objects_that_pickle_alike_stay_apart(executor):
    assert [f.result() for f in [executor.submit(Counter().add) for _ in range(5)]] == [1] * 5


def test_a_function_that_is_an_argument_has_its_own_globals():
    run_script("""
        import operator
        import flexiq_mp as fq

        def read():
            return K

        with fq.Executor(workers=1) as executor:
            futures = []
            for K in range(5):
                futures.append(executor.submit(operator.call, read))
                futures.append(executor.submit(sorted, [0, 4], key=lambda x: abs(x - K)))
        assert [f.result() for f in futures[::2]] == list(range(5))
        assert [f.result()[0] for f in futures[1::2]] == [0, 0, 0, 4, 4]
    """)


def test_a_callback_may_shut_the_executor_down(executor):
    first, second, waiting = (executor.submit(block, name) for name in "abc")
    first.add_done_callback(lambda _: executor.shutdown(cancel_futures=True))
    note("go")
    wait_until(waiting.done)
    executor.shutdown()
    assert first.result() == "a" and second.done()


def test_shutdown_also_cancels_what_a_worker_hands_back(executor):
    assert len([f.result() for f in [executor.submit(abs, n) for n in range(2000)]]) == 2000
    with executor._closer.futures._run._lock:  # so that they leave as one quick batch
        futures = [executor.submit(block) for _ in range(20)]
    wait_until(lambda: notes("started"))
    executor.shutdown(wait=False, cancel_futures=True)
    wait_until(lambda: all(future.cancelled() for future in futures[1:]))
    assert len(notes("started")) == 1


def test_a_callback_that_exits_leaves_no_future_waiting(executor):
    first, other = executor.submit(block), executor.submit(wait_for_file, "never")
    first.add_done_callback(lambda _: sys.exit())
    note("go")
    assert isinstance(other.exception(30), fq.NotRunError)
    assert executor.submit(abs, -1).result() == 1


def test_map_drops_each_result_that_it_has_yielded(executor):
    for box in executor.map(lambda _: Box(), range(50)):
        reference = weakref.ref(box)
        del box
        assert reference() is None


def test_the_options_of_a_process_pool_executor():
    with fq.Executor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as executor:
        assert executor.submit(abs, -1).result() == 1
    with pytest.raises(fq.OptionError, match="mp_context must be a multiprocessing context"):
        fq.Executor(mp_context="spawn")
    for count in (0, -1):
        with pytest.raises(ValueError, match="max_workers must be greater than 0"):
            fq.Executor(max_workers=count)


@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
def test_workers_can_be_ended_at_once(executor, method):
    import psutil

    pid = executor.submit(os.getpid).result()
    running = executor.submit(block)
    wait_for_file("started")
    waiting = [executor.submit(abs, -1) for _ in range(2000)]
    getattr(executor, method)()
    assert not psutil.pid_exists(pid)
    assert isinstance(running.exception(), fq.NotRunError)
    assert all(future.done() for future in waiting)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, -1)


def test_an_inline_initializer_is_pickled_only_for_a_stored_run():
    lock = threading.Lock()
    options = {"workers": 0, "initializer": lambda lock: lock.acquire(), "initargs": (lock,)}
    with pytest.raises(fq.SerializationError):
        fq.Executor("runs.db", **options)
    assert not lock.locked()
    with fq.Executor(**options) as executor:
        assert executor.submit(lock.locked).result()
        with pytest.raises(fq.SerializationError):
            executor.submit_map(abs, [1], run_id="kept")


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_child_of_multiprocessing_runs_script_code_and_waits_for_its_futures(method):
    run_script(
        """
        import dataclasses, multiprocessing, pickle, sys, time
        import flexiq_mp as fq
        from support import note

        @dataclasses.dataclass
        class Point:
            x: int

        def prepare():
            global STEP
            STEP = 2

        def move(point): return pickle.loads(pickle.dumps(Point(point.x + STEP)))

        def late():
            time.sleep(0.2)
            note("ran")

        def child():
            global executor
            executor = fq.Executor(workers=1, initializer=prepare)
            assert list(executor.map(move, [Point(1)])) == [Point(3)]
            executor.submit(late)

        if __name__ == "__main__":
            process = multiprocessing.get_context(sys.argv[1]).Process(target=child)
            process.start()
            process.join()
            sys.exit(process.exitcode)
        """,
        method,
    )
    assert os.path.exists("ran")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_that_is_false_is_raised(workers):
    class NoProblems(Exception):
        def __len__(self):
            return 0

    def fail():
        raise NoProblems

    with fq.Executor(workers=workers) as executor, pytest.raises(NoProblems):
        executor.submit(fail).result()


def test_a_script_that_keeps_its_executor_and_futures_exits_quietly():
    _, err = run_script("""
        import flexiq_mp as fq
        def square(x): return x * x
        executor = fq.Executor(workers=1)
        futures = [executor.submit(square, x) for x in range(100)]
        executor.shutdown()
    """)
    assert err == ""


def test_each_call_runs_in_the_directory_from_which_it_was_submitted(executor, tmp_path):
    folders, futures = [tmp_path / name for name in ("a", "b", "a/longer", "a")], []
    for folder in folders:
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        futures.append(executor.submit(os.getcwd))
    assert [future.result() for future in futures] == list(map(str, folders))


def test_a_future_has_all_that_its_base_class_needs_and_wakes_every_waiter(executor):
    future = executor.submit(block)
    assert vars(future).keys() >= vars(cf.Future()).keys()
    for timeout in (-1, 0, 0.01):
        with pytest.raises(TimeoutError):
            future.result(timeout)
    with cf.ThreadPoolExecutor(3) as threads:
        waits = [threads.submit(wait, 30) for wait in (future.result, future.exception)]
        waits.append(threads.submit(lambda: cf.wait([future]).done))
        wait_until(lambda: len(future._condition._sleepers) == 2 and future._waiters)
        note("go")
        assert [each.result() for each in waits] == ["started", None, {future}]
