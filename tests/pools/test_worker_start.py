"""What a task finds in a worker that has just started."""

import subprocess
import threading

import pytest
from support import note, notes, run_script, wait_for_file, wait_until

import flexiq_mp as fq
from flexiq_mp._pool import local, reactor, supervisor

SLOW_IMPORTS = "asyncio cloudpickle dataclasses hashlib inspect numpy psutil sqlite3 subprocess"


def test_a_fresh_worker_has_imported_nothing_slow():
    out, _ = run_script("""
        import sys
        import flexiq_mp as fq

        def imported(_):
            return list(sys.modules)

        print(*fq.map(imported, [0], workers=1)[0])
    """)
    modules = set(out.split())
    assert "flexiq_mp._worker.main" in modules
    assert not modules & {*SLOW_IMPORTS.split(), "flexiq_mp._pool", "flexiq_mp._api"}


def test_a_task_that_waits_for_all_other_threads_finds_none_of_ours():
    out, _ = run_script("""
        import threading
        import flexiq_mp as fq

        print(fq.map(lambda _: threading.active_count(), [0], workers=1))
    """)
    assert out == "[1]\n"


def test_a_plain_call_imports_nothing_that_only_stored_runs_need():
    out, _ = run_script("""
        import gc, sys
        import flexiq_mp as fq

        print(*fq.map(lambda _: gc.isenabled(), [0], workers=1), gc.isenabled())
        print({"flexiq_mp._api.run", "flexiq_mp._fingerprint.values"} & set(sys.modules))
    """)
    assert out == "True True\nset()\n"


def test_workers_start_in_separate_turns(monkeypatch):
    def meet(index):
        note("running", index)
        wait_until(lambda: len(notes("running")) == 3)
        return index

    events, turn, start = [], reactor.Reactor.turn, supervisor.Supervisor._start
    monkeypatch.setattr(local, "_MAX_STARTS_PER_TURN", 1)
    monkeypatch.setattr(reactor.Reactor, "turn", lambda self: events.append("t") or turn(self))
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
    with fq.Executor(workers=2) as executor:
        with monkeypatch.context() as patch:
            patch.setattr(subprocess.Popen, "wait", die_slowly)
            patch.setattr(subprocess.Popen, "poll", lambda self: None)
            hung = executor.submit_map(wait_for_file, ["never"], task_timeout=0.1)
            assert is_dying.wait(30)
            assert executor.submit(abs, -1).result(30) == 1 and hung.status().state == "running"
        with pytest.raises(fq.TaskTimeoutError):
            hung.result()
