"""Dask workers and schedulers that come and go."""

import time

import pytest
from support import kill, note, notes, parent_pid, suspend, unsuspend, wait_for_file, wait_until

import flexiq_mp as fq
from flexiq_mp._ipc.messages import TaskSpec
from flexiq_mp._model.payloads import Payload


def test_a_run_waits_for_workers_uses_new_ones_and_outlives_a_killed_one(farm, tmp_path, capsys):
    started, go = tmp_path / "started", tmp_path / "go"

    def work(x):
        if x >= 50:
            note(started, parent_pid())
            wait_for_file(go)
        return x

    with fq.Executor(pool=farm.new_pool()) as executor:
        run = executor.submit_map(work, range(100))
        wait_until(lambda: "has no workers; waiting" in capsys.readouterr().err)
        first = farm.add()
        wait_until(lambda: notes(started))
        second = farm.add()
        wait_until(lambda: str(second.pid) in notes(started))
        assert executor.stats().workers == 2
        first.kill()
        wait_until(lambda: executor.stats().workers == 1)
        go.touch()
        assert run.result() == list(range(100))
        assert run.status().node("work").attempts == 100


def test_a_frozen_machine_does_not_hold_up_a_cancel_and_serves_again_later(farm, tmp_path):
    machine = farm.add()
    with fq.Executor(pool=farm.new_pool()) as executor:
        run = executor.submit_map(lambda path: note(path) and time.sleep(60), [tmp_path / "ran"])
        wait_until(lambda: notes(tmp_path / "ran"))
        suspend(machine.pid)
        try:
            run.cancel()
            wait_until(lambda: not executor.stats().parents[0].running)
        finally:
            unsuspend(machine.pid)
        assert run.wait(30).state == "cancelled"
        assert fq.map(abs, [-1], executor=executor) == [1]


def test_an_item_that_kills_machines_ends_and_no_other_does(farm, tmp_path):
    def work(pair):
        if len(pair) != 2 or pair[0] % 2:
            note(tmp_path / "split", pair[0])
        if 150 in pair:
            kill(parent_pid())
            time.sleep(60)
        return pair

    for _ in range(6):
        farm.add(threads=2)
    with fq.Executor(pool=farm.new_pool()) as executor:
        results = fq.map(work, range(400), executor=executor, on_error="collect", batch_size=2)
    assert set(notes(tmp_path / "split")) == {"150", "151"}
    failure = results.pop(150)
    assert results == [x for x in range(400) if x != 150]
    assert isinstance(failure.exception, fq.WorkerCrashedError)
    assert "Dask workers were lost" in str(failure.exception)


def test_batches_are_cut_around_items_and_groups_that_were_lost_twice():
    from flexiq_mp._model.ranges import Groups
    from flexiq_mp._pool.dask.remote_worker import PoisonDetector
    from flexiq_mp._pool.protocol import Batch

    task, suspects = TaskSpec(1, 1, "step", "map", Payload(b"")), PoisonDetector()

    def stops(*starts, task=task, groups=None):
        batches = [Batch(None, task, start, 100, (), (), 0, groups=groups) for start in starts]
        return [suspects.safe_stop(batch) for batch in batches]

    suspects.note_loss(task, 10, 30)
    assert stops(0) == [100]
    suspects.note_loss(task, 20, 40)
    assert stops(0, 20, 29, 30) == [20, 21, 30, 100]
    assert stops(0, 16, 24, 32, groups=Groups(8)) == [16, 24, 32, 100]
    assert stops(20, task=task._replace(key=2)) == [100]
    suspects.note_loss(task, 25, 26)
    assert [at for at in range(100) if suspects.is_suspect(task, at)] == [25]
    suspects.confirm(task, 25)
    assert stops(0, 25, 26) == [25, 26, 100]


def test_a_lost_scheduler_is_an_error_and_the_run_resumes_locally(farm, tmp_path):
    import dask

    ran, go = tmp_path / "ran", tmp_path / "go"

    def work(x):
        note(ran, x)
        if x == 5:
            wait_for_file(go)
        return x

    farm.add()
    with fq.Executor("job.db", pool=farm.new_pool()) as executor:
        run = executor.submit_map(work, range(10), run_id="job")
        wait_until(lambda: run.status().node("work").completed == 5)
        farm.client.sync(farm.client.cluster.scheduler.close)
        with pytest.raises(fq.PoolError, match="lost the Dask scheduler at tcp://127"):
            run.result()
        assert run.status().state == "interrupted"
        with pytest.raises(fq.PoolError):
            executor.submit_map(abs, [1])
    with dask.config.set({"distributed.comm.timeouts.connect": "10ms"}):
        farm.client.cluster.close()  # It would try to reach its scheduler for 30 s.
    go.touch()
    assert fq.map(work, range(10), store="job.db", run_id="job", workers=1) == list(range(10))
    assert [notes(ran).count(str(x)) for x in range(5)] == [1] * 5


def test_a_client_that_is_closed_ends_the_runs(farm):
    with fq.Executor(pool=farm.new_pool()) as executor:
        run = executor.submit_map(abs, [1])
        farm.client.close()
        with pytest.raises(fq.PoolError, match="has been closed"):
            run.result()
    with pytest.raises(fq.PoolError, match="client is closed"):
        fq.Executor(pool=farm.new_pool())
