"""Workers that die, hang or cannot start."""

import ctypes
import os
import sys
import time
import traceback
from pathlib import Path

import pytest
from faults import kit
from support import (
    SEGFAULT,
    kill,
    note,
    posix_only,
    posix_signal,
    run_script,
    segfault,
    send_signal,
    start_sleeper,
    suspend,
    wait_for_file,
    wait_until,
)

import flexiq_mp as fq


def split(results):
    failures = {i: each for i, each in enumerate(results) if isinstance(each, fq.Failure)}
    return [each for i, each in enumerate(results) if i not in failures], failures


@pytest.mark.parametrize("name", ["SIGKILL", posix_signal("SIGTERM")])
def test_a_worker_killed_mid_item_charges_only_that_item(name):
    def task(x):
        if x == 20 and kit.is_first_time("once"):
            note("victim", os.getpid())
            kit.hold_the_gil()
        return x

    with fq.Executor(workers=2) as executor:
        run = executor.submit_map(task, range(50))
        send_signal(*kit.wait_for_numbers("victim", 1), name)
        assert run.result() == list(range(50))
        attempts = [run.status().node(f"task[{i}]").attempts for i in range(50)]
    assert attempts == [1] * 20 + [2] + [1] * 29


def test_a_worker_killed_while_idle_charges_nothing():
    with fq.Executor(workers=1) as executor:
        for _ in range(3):
            run = executor.submit_map(lambda _: os.getpid(), [0])
            kill(*run.result())
            assert run.status().node("<lambda>").attempts == 1


def test_a_worker_killed_with_a_large_order_half_read_charges_nothing():
    items = [os.urandom(20_000) for _ in range(500)] + [os.urandom(30 << 20)]
    with fq.Executor(workers=1) as executor:
        (pid,) = fq.map(lambda _: os.getpid(), [0], executor=executor)
        suspend(pid)
        run = executor.submit_map(len, items[::-1])
        wait_until(lambda: run.status().state == "running")
        kill(pid)
        assert run.result() == list(map(len, items[::-1]))
        assert run.status().node("len").attempts == len(items)


@pytest.mark.parametrize("size", [20_000, 8 << 20])
def test_a_worker_killed_halfway_through_a_report_charges_nothing(size):
    def task(x):
        from flexiq_mp._ipc.connection import Connection

        def send_all_but_the_end(link):
            (header, *rest), blob = link._outgoing.pop()
            frame = b"".join(rest)
            link._outgoing.append(([header, frame[: len(frame) // 2]], blob))
            flush(link)
            kill()

        if kit.is_first_time("once"):
            flush, Connection.flush = Connection.flush, send_all_but_the_end
        return bytes([x]) * size

    with fq.Executor(workers=1) as executor:
        run = executor.submit_map(task, [7])
        assert run.result() == [bytes([7]) * size]
        assert run.status().node("task").attempts == 1


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (segfault, f"{SEGFAULT}.*in segfault"),
        (lambda: os._exit(9), "code 9"),
        (lambda: os._exit(0), "code 0"),
        (lambda: sys.exit(4), r"sys.exit\(4\)"),
    ],
    ids=["segfault", "exit 9", "exit 0", "sys.exit"],
)
def test_an_item_that_always_ends_its_worker_fails_alone(fault, reason):
    results = fq.map(lambda x: fault() if x == 3 else x, range(100), on_error="collect")
    good, failures = split(results)
    assert good == [x for x in range(100) if x != 3]
    with pytest.raises(fq.WorkerCrashedError, match=f"(?s){reason}"):
        raise failures[3].exception


def test_crashes_and_exceptions_draw_on_separate_attempts():
    def task(_):
        if (attempt := note("attempts")) in (1, 3):
            os._exit(1)
        return attempt if attempt == 4 else 1 / 0

    assert fq.map(task, [0], max_retries=1) == [4]


@posix_only("Windows has no fork")
@pytest.mark.parametrize("is_native", [False, True])
def test_a_death_is_noticed_though_a_forked_child_lives_on(is_native):
    def task(_):
        if kit.is_first_time("once"):
            if (child := ctypes.PyDLL(None).fork() if is_native else os.fork()) == 0:
                kit.hold_the_gil()
            note("child", child)
            os._exit(1)
        return "second"

    with fq.Executor(workers=1) as executor:
        run = executor.submit_map(task, [0])
        run.wait(timeout=5)
    assert run.result() == ["second"]
    kit.wait_until_gone(kit.numbers("child"))


@posix_only("Windows has no fork")
def test_a_tasks_forked_child_that_calls_sys_exit_just_exits():
    def task(x):
        if (child := os.fork()) == 0:
            sys.exit(x)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert fq.map(task, range(5)) == list(range(5))


def test_one_item_that_holds_the_gil_among_many_times_out_alone():
    results = fq.map(
        lambda x: kit.hold_the_gil() if x == 61_234 else x,
        range(100_000),
        task_timeout=0.5,
        on_error="collect",
    )
    good, failures = split(results)
    assert list(failures) == [61_234] and len(good) == 99_999
    assert isinstance(failures[61_234].exception, fq.TaskTimeoutError)


def test_an_items_clock_starts_when_it_does():
    with fq.Executor(workers=1, initializer=time.sleep, initargs=(0.6,)) as executor:
        assert fq.map(time.sleep, [0.1] * 6, task_timeout=0.5, executor=executor) == [None] * 6


def test_a_timeout_kills_what_the_item_started_and_is_retried():
    def task(_):
        if kit.is_first_time("once"):
            child = start_sleeper()
            note("child", child.pid)
            child.wait()
        return "second"

    assert fq.map(task, [0], task_timeout=0.5, max_retries=1) == ["second"]
    kit.wait_until_gone(kit.numbers("child"))


def test_a_raise_stops_only_its_own_calls_items():
    def task(x):
        if x == 0:
            note("slow", os.getpid())
            kit.hold_the_gil()
        kit.wait_for_numbers("slow", 1)
        raise KeyError(x)

    with fq.Executor(workers=3) as executor:
        other = executor.submit_map(wait_for_file, ["go"])
        with pytest.raises(KeyError):
            fq.map(task, [0, 1], executor=executor)
        kit.wait_until_gone(kit.numbers("slow"))
        Path("go").touch()
        assert other.wait().node("wait_for_file").attempts == 1
    assert fq.last_run().status().node("task[0]").attempts == 0


@pytest.mark.parametrize("on_error", ["raise", "collect"])
def test_workers_that_cannot_start_give_one_error(monkeypatch, on_error):
    Path("sitecustomize.py").write_text(
        "import os\nopen(f'start-{os.urandom(8).hex()}', 'w').close()\n"
        "os.write(2, b'libpython is missing\\n')\nos._exit(1)"
    )
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    with fq.Executor(workers=2) as executor:
        with pytest.raises(fq.WorkerStartError, match="libpython is missing"):
            fq.map(abs, range(1_000), executor=executor, on_error=on_error)
        assert 0 < len(list(Path().glob("start-*"))) < 10
        for name in ("executable", "_base_executable"):
            monkeypatch.setattr(sys, name, "/no/such/python")
        with pytest.raises(fq.WorkerStartError, match="/no/such/python"):
            fq.map(abs, range(1_000), executor=executor, on_error=on_error)
        monkeypatch.undo()
        assert fq.map(abs, [-1], executor=executor) == [1]


@pytest.mark.parametrize("form", ["map", "imap", "submit_map"])
def test_a_function_that_workers_cannot_load_gives_one_error(form):
    class Unloadable:
        def __call__(self, x):
            return x

        def __reduce__(self):
            return __import__, ("no_such_module",)

    with fq.Executor(workers=2) as executor, pytest.raises(fq.WorkerStartError) as caught:
        if form == "submit_map":
            run = executor.submit_map(Unloadable(), range(1_000))
            assert run.wait().state == "failed" and not run.failures()
            run.result()
        else:
            list(getattr(fq, form)(Unloadable(), range(1_000), executor=executor))
    shown = "".join(traceback.format_exception(caught.value))
    assert caught.match("no_such_module") and os.path.join("_worker", "main.py") in shown


@pytest.mark.parametrize(
    ("initializer", "reason"), [(lambda: 1 / 0, "ZeroDivisionError"), (segfault, SEGFAULT)]
)
def test_a_failing_initializer_gives_one_error(initializer, reason):
    executor = fq.Executor(workers=2, initializer=initializer)
    with executor, pytest.raises(fq.WorkerStartError, match=reason):
        fq.map(abs, range(1_000), executor=executor, on_error="collect")


def test_a_task_that_asks_for_input_gets_an_error():
    with pytest.raises(EOFError):
        fq.map(lambda _: input(), [0])


def test_native_threads_are_limited_unless_the_user_chose(monkeypatch):
    source = """
        import os
        import flexiq_mp as fq

        def limits(_):
            import psutil
            at_start = psutil.Process().environ()
            return at_start["OPENBLAS_NUM_THREADS"], at_start["OMP_NUM_THREADS"]

        print(*fq.map(limits, [0], workers=os.cpu_count())[0])
    """
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    assert run_script(source)[0] == "1 1\n"
    assert run_script(source, env={"OPENBLAS_NUM_THREADS": "3"})[0] == "3 1\n"


def test_random_streams_differ_between_workers():
    def draw(_):
        import random

        import numpy as np

        note("here", os.getpid())
        kit.wait_for_numbers("here", 2)
        return os.getpid(), random.random(), np.random.random()

    with fq.Executor(workers=2) as executor:
        first, second = fq.map(draw, range(2), executor=executor)
    assert all(a != b for a, b in zip(first, second, strict=True))
