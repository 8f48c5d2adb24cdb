"""Workers that outlive a call: what they notice, and when they leave."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults import kit
from support import not_under_wine, note, notes, run_script, wait_for_file, wait_until

import flexiq_mp as fq


def test_the_second_call_uses_what_was_redefined():
    source = """
        import flexiq_mp as fq

        def show():
            print(*fq.map(task, [1], workers=1), end=" ")

        class Model:
            weight = 1
        offset = 0
        def task(x): return x * Model.weight + offset
        show()
        offset = 10
        show()
        Model.weight = 2
        show()
        class Model:
            weight = 3
        show()
        def task(x): return -x
        show()
    """
    assert run_script(source)[0] == "1 11 12 13 -1 "


def test_the_next_call_sees_an_edited_module_and_another_of_the_same_name():
    source = """
        import importlib, os, sys
        from pathlib import Path
        import flexiq_mp as fq

        Path("mine.py").write_text("def task(x): return 1")
        import mine
        print(*fq.map(mine.task, [0], workers=1), end=" ")
        Path("mine.py").write_text("def task(x): return 22")
        importlib.reload(mine)
        print(*fq.map(mine.task, [0], workers=1), end=" ")
        os.mkdir("other")
        Path("other/mine.py").write_text("def task(x): return 333")
        sys.path.insert(0, os.path.abspath("other"))
        importlib.reload(mine)
        print(*fq.map(mine.task, [0], workers=1))
    """
    assert run_script(source)[0] == "1 22 333\n"


def test_the_next_call_sees_the_directory_and_the_environment(monkeypatch):
    def look(_):
        seen = os.getcwd(), os.environ.get("FAULT_COLOUR")
        os.chdir("/")
        return seen

    for colour in ("red", "blue", None, None):
        os.makedirs(str(colour))
        monkeypatch.chdir(str(colour))
        monkeypatch.setenv("FAULT_COLOUR", str(colour))
        if colour is None:
            monkeypatch.delenv("FAULT_COLOUR")
        assert fq.map(look, [0]) == [(os.getcwd(), colour)]


def test_runs_from_two_directories_share_a_worker(monkeypatch):
    runs = {}
    with fq.Executor(workers=1) as executor:
        for name in ("a", "b"):
            os.mkdir(name)
            monkeypatch.chdir(name)
            runs[os.getcwd()] = executor.submit_map(lambda _: os.getcwd(), range(5_000))
    assert all(set(run.result()) == {directory} for directory, run in runs.items())


@pytest.mark.parametrize("ordered", [True, False])
def test_read_ahead_is_bounded_for_a_consumer_that_stalls(ordered):
    taken = itertools.count()
    stream = fq.imap(lambda _: bytes(1 << 20), taken, ordered=ordered, workers=2)
    for _ in range(20):
        next(stream)
    fq.map(abs, range(100), workers=2)  # It queues behind all that was read ahead.
    next(stream)
    assert next(taken) < 200
    stream.close()


def test_read_ahead_is_bounded_behind_one_slow_item():
    taken = itertools.count()
    stream = fq.imap(lambda x: time.sleep(0.5) if x == 0 else bytes(10_000), taken, workers=2)
    next(stream)
    assert next(taken) < 10_000
    stream.close()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_leaving_an_imap_stops_its_work(how):
    def task(x):
        if x:
            note("pids", os.getpid())
            kit.hold_the_gil()

    stream = fq.imap(task, itertools.count())
    next(stream)
    pids = kit.wait_for_numbers("pids", 1)
    if how == "close":
        stream.close()
    del stream
    kit.wait_until_gone(pids)
    assert fq.map(abs, [-1]) == [1]


@pytest.mark.parametrize("workers", [1, 2])
def test_one_imap_feeds_another(workers):
    with fq.Executor(workers=workers) as executor:
        stream = itertools.count()
        for _ in range(3):
            stream = fq.imap(lambda x: x + 1, stream, executor=executor)
        assert list(itertools.islice(stream, 20_000)) == list(range(3, 20_003))
        stream.close()


@pytest.mark.parametrize("store", [None, "job.db"])
def test_several_threads_call_at_once(store):
    def call(n):
        return fq.map(lambda x: x * n, range(300), store=store) == [x * n for x in range(300)]

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(call, range(32)))


def test_a_worker_leaves_after_max_tasks_per_child():
    with fq.Executor(workers=2, max_tasks_per_child=3) as executor:
        run = executor.submit_map(lambda _: os.getpid(), range(14))
        pids = run.result()
        assert run.status().node("<lambda>").attempts == 14
    assert max(map(pids.count, pids)) == 3


def test_a_worker_leaves_between_items_when_over_max_worker_memory():
    import psutil

    def leak(x):
        kit.__dict__.setdefault("leaked", []).append(b"x" * (40 << 20))
        note("ran", x)
        return psutil.Process().memory_info().rss

    with fq.Executor(workers=1, max_worker_memory=100 << 20) as executor:
        assert max(fq.map(leak, range(8), executor=executor)) < 150 << 20
    assert kit.numbers("ran") == list(range(8))


def test_a_worker_with_a_lingering_thread_does_not_hold_up_shutdown():
    def task(_):
        threading.Thread(target=time.sleep, args=(600,)).start()
        return os.getpid()

    with fq.Executor(workers=1) as executor:
        (pid,) = fq.map(task, [0], executor=executor)
    assert kit.is_gone(pid)


def test_idle_workers_leave_and_come_back():
    source = """
        import os
        from faults import kit
        import flexiq_mp as fq
        from flexiq_mp._runs import default

        default.IDLE_SECONDS = 0.1
        for _ in range(2):
            kit.wait_until_gone(fq.map(lambda _: os.getpid(), range(4)))
        print("left twice")
    """
    assert run_script(source) == ("left twice\n", "")


def test_a_dropped_executor_finishes_its_runs_and_lets_its_workers_go():
    run = fq.Executor(workers=1).submit_map(lambda _: os.getpid(), [0])
    kit.wait_until_gone(run.result())


def test_a_coordinator_that_dies_gives_every_waiter_the_error():
    def stick(_):
        note("pids", os.getpid())
        wait_for_file("go")

    executor = fq.Executor("job.db", workers=3)
    run = executor.submit_map(stick, [0], run_id="job")
    waits = [
        run.result,
        lambda: fq.map(stick, [0], executor=executor),
        lambda: list(fq.imap(stick, [0], executor=executor)),
    ]
    with ThreadPoolExecutor(3) as threads:
        waiters = [threads.submit(wait) for wait in waits]
        pids = kit.wait_for_numbers("pids", 3)
        executor._runtime.coordinator._reactor.post(lambda: 1 / 0)
        errors = [waiter.exception(timeout=30) for waiter in waiters]
    assert all(isinstance(error, fq.FlexiqError) for error in errors)
    assert all("ZeroDivisionError" in str(error) for error in errors)
    with pytest.raises(fq.FlexiqError, match="ZeroDivisionError"):
        executor.submit_map(abs, [0])
    executor.shutdown()
    assert all(map(kit.is_gone, pids))
    Path("go").touch()
    assert fq.map(stick, [0], store="job.db", run_id="job") == [None]
    assert len(notes("pids")) == 4


def test_the_shared_pool_recovers_from_a_dead_coordinator():
    from flexiq_mp._runs.default import default_manager

    coordinator = default_manager(None).runtime.coordinator
    coordinator._reactor.post(lambda: 1 / 0)
    wait_until(lambda: not coordinator.is_running)
    assert fq.map(abs, [-1]) == [1]


@not_under_wine("Wine does not count handles")
def test_faults_leak_no_descriptor_and_no_thread():
    source = """
        import contextlib, gc, os, threading
        from support import count_open_files, wait_until
        import flexiq_mp as fq

        def misbehave():
            with contextlib.suppress(fq.WorkerCrashedError):
                fq.map(os._exit, [1], workers=1)
            with contextlib.suppress(ValueError):
                fq.map(int, iter([b"x" * (1 << 20)] * 3), store="job.db", workers=1)
            next(fq.imap(bytes, iter([1 << 20] * 9), workers=1))
            with fq.Executor("other.db", workers=1) as executor:
                executor.submit_map(bytes, [1 << 20]).result()
            fq.map(abs, [0], workers=1)

        def usage():
            gc.collect()
            return count_open_files() + threading.active_count()

        misbehave()
        before = usage()
        for _ in range(3):
            misbehave()
        print(wait_until(lambda: usage() <= before, 5))
    """
    assert run_script(source)[0] == "True\n"
