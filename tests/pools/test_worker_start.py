"""What a task finds in a worker that has just started."""

import subprocess
import threading

import pytest
from support import IS_WINDOWS, note, notes, run_script, wait_for_file, wait_until

import flexiq_mp as fq
from flexiq_mp._platform import USES_LINUX_CALLS, spawn
from flexiq_mp._pool import local, reactor, supervisor

SLOW_IMPORTS = "asyncio cloudpickle email hashlib logging numpy pathlib psutil socket sqlite3"
ONLY_FOR_CALLERS = "dataclasses inspect json random subprocess flexiq_mp._api flexiq_mp._pool"
NOT_FOR_PLAIN_CALLS = (
    "_api.run _fingerprint.values _model.status _model.workflow _store.format _worker.task"
)
# Without `/proc`, psutil reads the memory of a worker whose batch has run for a while.
NEEDED_BY_SYSTEM = set() if USES_LINUX_CALLS else {"psutil", "socket", "random"}


def test_a_plain_call_and_its_worker_import_nothing_slow():
    out, _ = run_script("""
        import sys, time, traceback
        at_start = set(sys.modules)  # What these and a `.pth` file import is not our choice.
        import flexiq_mp as fq

        def imported(seconds):
            time.sleep(seconds)  # A longer item has its memory read, which must be covered too.
            return sys.modules.keys() - at_start

        print(*fq.map(imported, [0.3], workers=1)[0])
        print(*imported(0))
    """)
    worker, caller = (set(line.split()) - NEEDED_BY_SYSTEM for line in out.splitlines())
    assert "flexiq_mp._worker.main" in worker and "flexiq_mp._runs.manager" in caller
    slow = SLOW_IMPORTS.split()
    assert not worker & {*slow, *ONLY_FOR_CALLERS.split()}
    assert not caller & {*slow, *(f"flexiq_mp.{name}" for name in NOT_FOR_PLAIN_CALLS.split())}


def test_a_task_that_waits_for_all_other_threads_finds_none_of_ours():
    out, _ = run_script("""
        import threading
        import flexiq_mp as fq

        print(fq.map(lambda _: threading.active_count(), [0], workers=1))
    """)
    assert out == "[1]\n"


def test_the_collector_is_on_in_the_caller_and_in_workers():
    out, _ = run_script("""
        import gc
        import flexiq_mp as fq

        print(*fq.map(lambda _: gc.isenabled(), [0], workers=1), gc.isenabled())
    """)
    assert out == "True True\n"


def test_the_first_workers_start_before_the_engine_loads_and_end_if_it_does_not():
    out, _ = run_script("""
        import sys
        import psutil
        import flexiq_mp as fq

        def count():
            return len(psutil.Process().children())

        class Interrupter:
            def find_spec(self, name, *_):
                if name == "flexiq_mp._coordinator":
                    print(count())
                    raise KeyboardInterrupt

        sys.meta_path.insert(0, Interrupter())
        try:
            fq.map(abs, [-1, -2], workers=3)
        except KeyboardInterrupt:
            del sys.meta_path[0]
            print(count(), fq.map(abs, [-1, -2], workers=3), count())
    """)
    assert out == "2\n0 [1, 2] 2\n"


def test_logging_follows_the_caller_whichever_process_imports_it_first():
    _, err = run_script("""
        import sys
        import flexiq_mp as fq

        def log(text):
            import logging

            logging.getLogger("job").info("info %s", text)
            logging.getLogger("job").warning("warning %s", text)

        fq.map(log, ["first"], workers=1)
        import logging

        logging.basicConfig(level=logging.INFO, format="caller: %(message)s")
        fq.map(abs, [0], workers=2)
        fq.map(log, ["second"], workers=2)
    """)
    assert err.splitlines() == ["warning first", "caller: info second", "caller: warning second"]


def test_workers_start_in_separate_turns(monkeypatch):
    def meet(index):
        note("running", index)
        wait_until(lambda: len(notes("running")) == 3)
        return index

    events, turn, start = [], reactor.Reactor.turn, supervisor.Supervisor._start
    monkeypatch.setattr(local, "_MAX_STARTS_PER_TURN", 1)
    monkeypatch.setattr(reactor.Reactor, "turn", lambda *args: events.append("t") or turn(*args))
    monkeypatch.setattr(supervisor.Supervisor, "_start", lambda s: events.append("s") or start(s))
    with fq.Executor(workers=3) as executor:
        assert executor.submit_map(meet, range(3)).result() == [0, 1, 2]
    assert events.count("s") == 3 and "ss" not in "".join(events)


def test_a_run_can_be_cancelled_while_its_workers_wait_to_start(monkeypatch):
    with fq.Executor(workers=2) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(local, "_MAX_STARTS_PER_TURN", 0)
            run = executor.submit_map(abs, [-1, -2])
            wait_until(lambda: run.status().state == "running")
            run.cancel()
        assert run.status().state == "cancelled" and run.retry().result() == [1, 2]


def test_a_worker_that_is_slow_to_die_holds_up_no_other(monkeypatch):
    def die_slowly(self, timeout=None):
        is_dying.set()
        raise subprocess.TimeoutExpired("worker", timeout)

    is_dying = threading.Event()
    process_class = spawn._Process if IS_WINDOWS else subprocess.Popen
    with fq.Executor(workers=2) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(process_class, "wait", die_slowly)
            patch.setattr(process_class, "poll", lambda self: None)
            hung = executor.submit_map(wait_for_file, ["never"], task_timeout=0.1)
            assert is_dying.wait(30)
            assert executor.submit(abs, -1).result(30) == 1 and hung.status().state == "running"
        with pytest.raises(fq.TaskTimeoutError):
            hung.result()
