"""One live owner for each run, and what the next one finds after a SIGKILL."""

import os
import time
from pathlib import Path

import pytest
from faults import kit
from support import IS_WINDOWS, KILLED, notes, parent_pid, run_script, wait_for_file, wait_until

import flexiq_mp as fq

OWNER = """
    from faults import kit
    import flexiq_mp as fq

    print(fq.map(kit.square_or_wait, range(8), store="job.db", run_id="job", workers=1))
"""
SQUARES = [x * x for x in range(8)]


def resume():
    return fq.map(kit.square_or_wait, range(8), store="job.db", run_id="job")


@pytest.fixture
def owner():
    """A process whose run has five results, and waits in the sixth item."""
    with kit.running(OWNER) as process:
        wait_until(lambda: kit.completed("job.db") == 5 and notes("waiting"))
        yield process


@pytest.fixture
def client():
    with fq.Client("job.db") as client:
        yield client


def test_a_run_has_one_live_owner_and_its_store_may_have_more(owner, client):
    for intrude in (resume, client.run("job").retry, lambda: client.delete_run("job")):
        with pytest.raises(fq.RunBusyError, match=str(owner.pid)) as caught:
            intrude()
        assert caught.value.pid == owner.pid
    assert fq.map(abs, [-1], store="job.db", run_id="other") == [1]
    assert client.run("job").status().node("square_or_wait[5]").state == "running"
    Path("go").touch()
    assert client.run("job").result() == SQUARES
    assert owner.communicate(timeout=30) == (f"{SQUARES}\n", "")


def test_one_process_cannot_own_a_run_twice_under_any_name():
    alias = "JOB.DB" if IS_WINDOWS else "link.db"
    if not IS_WINDOWS:
        os.symlink("job.db", alias)
    with fq.Executor("job.db", workers=1) as executor:
        executor.submit_map(wait_for_file, ["go"], run_id="job")
        with pytest.raises(fq.RunBusyError) as caught:
            fq.map(wait_for_file, ["go"], store=alias, run_id="job")
        source = "import flexiq_mp as fq; print(fq.Client('job.db').run('job').status().state)"
        assert run_script(source)[0] == "running\n"  # The refusal did not drop the lock.
        Path("go").touch()
    assert caught.value.pid == os.getpid()


@pytest.mark.parametrize("is_pid_reused", [False, True])
def test_a_dead_owners_run_is_taken_over(owner, client, is_pid_reused):
    owner.kill()
    owner.wait()
    if is_pid_reused:
        kit.sql("job.db", f"UPDATE runs SET owner_pid = {parent_pid()}")
    status = client.run("job").wait(timeout=30)
    assert (status.state, status.node("square_or_wait[5]").state) == ("interrupted", "pending")
    Path("go").touch()
    assert resume() == SQUARES and kit.numbers("ran") == list(range(8))


def test_an_executor_in_another_directory_carries_a_run_on(owner, monkeypatch):
    owner.kill()
    owner.wait()
    Path("go").touch()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    with fq.Executor("../job.db", workers=1) as executor:
        assert executor.run("job").retry().result() == SQUARES
    assert kit.numbers("../ran") == list(range(8))


def test_a_cancel_from_another_process_stops_the_run_and_keeps_its_results(owner, client):
    run = client.run("job")
    run.cancel()
    assert run.status().state == "cancelled"
    assert run.result(on_error="collect")[:5] == SQUARES[:5]
    kit.wait_until_gone(kit.numbers("waiting"))
    assert "cancelled" in owner.communicate(timeout=30)[1].splitlines()[-1]
    Path("go").touch()
    assert resume() == SQUARES and kit.numbers("ran") == list(range(8))


def test_a_run_can_be_deleted_as_soon_as_cancel_returns(owner, client):
    client.run("job").cancel()
    client.delete_run("job")
    assert client.runs() == []


def test_a_dead_owners_run_can_be_cancelled(owner, client):
    owner.kill()
    owner.wait()
    client.run("job").cancel()
    assert client.run("job").status().state == "cancelled"


def test_attempt_counts_hold_across_a_kill_between_retries(client):
    source = """
        import sys
        from support import note
        import flexiq_mp as fq

        def task(_):
            raise ValueError(note("attempts"))

        options = {"max_retries": 2, "retry_delay": 0.3, "on_error": "collect"}
        print(fq.map(task, [0], store="job.db", run_id="job", **options)[0].attempts)
    """
    with kit.running(source):
        wait_until(lambda: notes("attempts"))  # The store is there by then.
        wait_until(lambda: kit.sql("job.db", "SELECT count(*) FROM failures") == [(2,)])
    assert run_script(source)[0] == "3\n" and len(notes("attempts")) == 3


def test_results_ahead_of_a_long_item_are_saved_within_a_second():
    source = """
        from faults import kit
        import flexiq_mp as fq

        task = lambda x: kit.square_or_wait(5) if x == 3_000 else x
        fq.map(task, range(3_001), store="job.db", run_id="job", workers=1)
    """
    with kit.running(source):
        wait_for_file("waiting")
        deadline = time.monotonic() + 1
        wait_until(lambda: kit.completed("job.db") == 3_000 or time.monotonic() > deadline)
    assert kit.completed("job.db") == 3_000


FLOW = """
    import sys
    from faults import kit
    from support import kill, note
    import flexiq_mp as fq
    from flexiq_mp._store import changes

    def die_after(change, wanted=lambda *_: True):
        apply = getattr(changes, change)
        def and_die(*args, **kwargs):
            apply(*args, **kwargs)
            if wanted(*args):
                kill()
        setattr(changes, change, and_die)

    if "during expansion" in sys.argv:
        die_after("_expand")
    if "before the fan-in" in sys.argv:
        die_after("_save_progress", lambda tx, node, now: now.completed == 200)
    if "at the end" in sys.argv:
        die_after("_save_run_state", lambda tx, run, change: change.state == "completed")

    flow = fq.Workflow("flow").step("seed", lambda: note("seeds") and range(200))
    flow = flow.fan_out("square", kit.logged_square, after="seed")
    flow = flow.fan_in("sum", lambda squares: note("sums") and sum(squares), after="square")
    with fq.Executor("job.db", workers=2) as executor:
        run = executor.submit_workflow(flow, run_id="job")
    print(run.result(), [step.attempts for step in run.status().steps.values()])
"""


@pytest.mark.parametrize(
    ("moment", "seeds", "sums"),
    [("during expansion", 2, 1), ("before the fan-in", 1, 1), ("at the end", 1, 2)],
)
def test_a_workflow_resumes_after_a_kill_inside_a_transaction(moment, seeds, sums):
    run_script(FLOW, moment, code=KILLED)
    assert run_script(FLOW)[0] == "2646700 [1, 200, 1]\n"
    assert (len(notes("seeds")), len(notes("sums"))) == (seeds, sums)
    assert kit.is_intact("job.db")


def test_a_workflow_whose_submitter_has_exited_expands_and_fans_in_once():
    run_script(FLOW.replace('Executor("job.db", workers=2)', 'Client("job.db")').split("print(")[0])
    assert notes("seeds") == []
    with fq.Executor("job.db", workers=2) as executor:
        assert executor.run("job").retry().result() == 2_646_700
    assert (len(notes("seeds")), len(notes("ran")), len(notes("sums"))) == (1, 200, 1)
