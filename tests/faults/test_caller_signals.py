"""Callers that are killed, interrupted, suspended or forked, or that just leave."""

import os
import time
from pathlib import Path

import pytest
from faults import kit
from support import (
    INTERRUPTED,
    INTERRUPTIBLE,
    interrupt,
    kill,
    notes,
    posix_only,
    posix_signal,
    run_script,
    send_signal,
    suspend,
    unsuspend,
    wait_for_file,
)

import flexiq_mp as fq

BUSY = """
    import os, sys, time
    from faults import kit
    from support import note, start_sleeper
    import flexiq_mp as fq

    def task(item):
        if not item:
            return bytes(4 << 20)
        note("pids", start_sleeper().pid)
        note("pids", os.getpid())
        kit.hold_the_gil()

    results = fq.imap(task, [b"", bytes(4 << 20), bytes(4 << 20)], workers=2)
    next(results)
    if "fork" in sys.argv and os.fork() == 0:
        note("fork", os.getpid())
        time.sleep(600)
    note("ready")
    list(results)
"""


@pytest.mark.parametrize("name", ["SIGKILL", posix_signal("SIGTERM"), posix_signal("SIGHUP")])
def test_a_killed_caller_leaves_no_process_and_no_file(name):
    os.mkdir("temp")
    with kit.running(BUSY, env={"TMPDIR": os.path.abspath("temp")}) as caller:
        pids = kit.wait_for_numbers("pids", 4)
        wait_for_file("ready")
        send_signal(caller.pid, name)
        kit.wait_until_gone(pids, timeout=2)
    assert os.listdir("temp") == []
    assert sorted(os.listdir()) == ["pids", "ready", "script.py", "temp"]


@posix_only("Windows has no fork")
def test_a_forked_child_does_not_keep_a_killed_callers_workers_alive():
    with kit.running(BUSY, "fork") as caller:
        (child,) = kit.wait_for_numbers("fork", 1)
        try:
            pids = kit.wait_for_numbers("pids", 4)
            caller.kill()
            kit.wait_until_gone(pids, timeout=2)
        finally:
            kill(child)


STUCK = """
    import os, signal, sys
    from faults import kit
    from support import note
    import flexiq_mp as fq

    signal.signal(signal.SIGINT, signal.default_int_handler)

    def task(x):
        if x >= 10 and not os.path.exists("mended"):
            note("pids", os.getpid())
            kit.hold_the_gil()
        return kit.logged_square(x)

    if sys.argv[1] == "executor":
        with fq.Executor("job.db", workers=1) as executor:
            run = executor.submit_map(task, range(12), run_id="job")
        print(sum(run.result()))
    else:
        call = getattr(fq, sys.argv[1])
        print(sum(call(task, range(12), run_id="job", store="job.db", workers=1)))
"""


@pytest.mark.parametrize("form", ["map", "imap", "executor"])
def test_ctrl_c_stops_saves_and_charges_nothing(form):
    with kit.running(STUCK, form, **INTERRUPTIBLE) as caller:
        pids = kit.wait_for_numbers("pids", 1)
        interrupt(caller.pid)
        _, err = caller.communicate(timeout=3)
    assert caller.returncode == INTERRUPTED
    assert err.count("Traceback") == 1 and err.rstrip().endswith("KeyboardInterrupt")
    assert all(map(kit.is_gone, pids))
    with fq.Client("job.db") as client:
        status = client.run("job").status()
    node = status.node("task")
    assert (status.state, node.failed, node.attempts) == ("interrupted", 0, node.completed)
    Path("mended").touch()
    os.remove("ran")
    assert run_script(STUCK, form)[0] == "506\n"
    assert len(notes("ran")) == 12 - node.completed


def test_ctrl_c_is_heard_while_another_process_holds_the_store():
    source = "import sqlite3, time\nc = sqlite3.connect('job.db')\nc.execute('BEGIN IMMEDIATE')\n"
    source += "open('held', 'w').close()\ntime.sleep(600)"
    with kit.running(STUCK, "map", **INTERRUPTIBLE) as caller:
        pids = kit.wait_for_numbers("pids", 1)
        with kit.running(source, name="holder.py"):
            wait_for_file("held")
            interrupt(caller.pid)
            kit.wait_until_gone([*pids, caller.pid], timeout=4)
    assert kit.is_intact("job.db")


def test_after_ctrl_c_last_run_finishes_the_job():
    source = """
        import signal, time
        from faults import kit
        import flexiq_mp as fq

        signal.signal(signal.SIGINT, signal.default_int_handler)

        def task(x):
            if x == 10 and kit.is_first_time("once"):
                time.sleep(600)
            return kit.logged_square(x)

        try:
            fq.map(task, range(12), workers=1)
        except KeyboardInterrupt:
            print(fq.last_run().status().state, sum(fq.last_run().retry().result()))
    """
    with kit.running(source, **INTERRUPTIBLE) as caller:
        wait_for_file("once")
        interrupt(caller.pid)
        assert (*caller.communicate(timeout=30), caller.wait()) == ("interrupted 506\n", "", 0)
    assert kit.numbers("ran") == list(range(12))


def test_a_suspended_caller_reads_results_before_it_judges_timeouts():
    source = """
        import os
        from support import note, wait_for_file
        import flexiq_mp as fq

        def task(x):
            note("started", x)
            wait_for_file("go")
            if x == 1:
                print("more than a pipe holds\\n" * 10_000, flush=True)
            return bytes(100_000)

        results = fq.map(task, range(6), task_timeout=0.6, workers=2)
        note("sizes", sum(map(len, results)))
    """
    with kit.running(source) as caller:
        kit.wait_for_numbers("started", 2)
        suspend(caller.pid)
        Path("go").touch()
        time.sleep(0.9)  # The suspension itself, which has to outlast the timeout.
        unsuspend(caller.pid)
        _, err = caller.communicate(timeout=30)
    assert notes("sizes") == ["600000"], err


@posix_only("Windows has no fork")
def test_both_sides_of_a_fork_go_on_working():
    source = """
        import os, sys
        import flexiq_mp as fq

        with fq.Executor("job.db", workers=1) as executor:
            stream = fq.imap(abs, range(10_000), run_id="stream", executor=executor)
            first = [next(stream), *fq.map(abs, [-1])]
            if os.fork() == 0:
                assert fq.map(abs, [-2]) == [2]
                assert fq.map(abs, [-3], store="job.db", run_id="child") == [3]
                try:
                    executor.submit_map(abs, [1])
                except fq.ExecutorClosedError:
                    sys.exit(0)
                sys.exit(1)
            print(os.wait()[1], first, sum(stream), executor.run("child").result())
        print(fq.map(abs, [-4]))
    """
    out, err = run_script(source, env={"PYTHONWARNINGS": "ignore"})
    assert (out, err) == ("0 [0, 1] 49995000 [3]\n[4]\n", "")
    assert kit.is_intact("job.db")


@posix_only("Windows has no fork")
@pytest.mark.parametrize("wait", ["run.result()", "next(stream)"])
def test_a_forked_child_that_waits_for_its_parents_run_does_not_hang(wait):
    source = f"""
        import contextlib, os, signal
        from support import note, wait_for_file
        import flexiq_mp as fq

        with fq.Executor("job.db", workers=1) as executor:
            stream = fq.imap(wait_for_file, [".", "go"], executor=executor)
            next(stream)
            run = executor.submit_map(wait_for_file, ["go"])
            if os.fork() == 0:
                signal.alarm(3)
                note("go")
                with contextlib.suppress(fq.FlexiqError):
                    {wait}
                os._exit(0)
            print(os.wait()[1], list(stream))
    """
    assert run_script(source)[0] == "0 [None]\n"


@posix_only("Windows has no fork")
def test_threads_that_fork_beside_a_running_map_do_not_deadlock():
    source = """
        import faulthandler, os, sys, threading
        import flexiq_mp as fq

        faulthandler.dump_traceback_later(20, exit=True)
        sys.setswitchinterval(1e-6)

        def fork():
            for _ in range(25):
                os.waitpid(os.fork() or os._exit(0), 0)

        threads = [threading.Thread(target=fork) for _ in range(3)]
        fq.map(abs, [0])
        [thread.start() for thread in threads]
        while any(thread.is_alive() for thread in threads):
            assert fq.map(abs, range(500), store="job.db") == list(range(500))
    """
    assert run_script(source, env={"PYTHONWARNINGS": "ignore"})[1] == ""
    assert kit.is_intact("job.db")


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("os._exit(3)", 3), ("1 / 0", 1)])
def test_a_caller_that_exits_without_shutting_down_leaves_nothing(ending, code):
    source = f"""
        import itertools, os
        from faults import kit
        from support import note
        import flexiq_mp as fq

        stream = fq.imap(abs, itertools.count(), workers=1)
        next(stream)
        executor = fq.Executor("job.db", workers=1)
        stick = lambda _: note("pids", os.getpid()) and kit.hold_the_gil()
        executor.submit_map(stick, [0], run_id="job")
        kit.wait_for_numbers("pids", 1)
        {ending}
    """
    _, err = run_script(source, code=code, env={"PYTHONDEVMODE": "1"})
    assert err.count("Traceback") == (code == 1) and "Warning" not in err, err
    kit.wait_until_gone(kit.numbers("pids"), timeout=2)
    with fq.Client("job.db") as client:
        assert client.run("job").status().state == "interrupted"


@pytest.mark.parametrize(
    "setup",
    [
        "os.closerange(0, 3)",
        pytest.param(
            "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
            marks=posix_only("Windows has no SIGCHLD"),
        ),
    ],
)
def test_a_caller_that_is_set_up_as_a_daemon_works(setup):
    source = f"""
        import os, signal
        from faults import kit
        from support import note
        import flexiq_mp as fq

        {setup}
        task = lambda x: os._exit(1) if kit.is_first_time("once") else print("hello") or x
        note("sum", sum(fq.map(task, range(5))))
    """
    run_script(source)
    assert notes("sum") == ["10"]
