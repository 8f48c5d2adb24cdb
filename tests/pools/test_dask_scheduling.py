"""What follows from a Dask task's holding each slot."""

import time

import pytest
from support import note, notes, wait_for_file, wait_until

import flexiq_mp as fq

DASK = "flexiq_mp._pool.dask"  # not imported here, as workers would import Dask with this module


def waiting_for(go):
    def work(x):
        note(go.with_name("started"), x)
        wait_for_file(go)
        return x

    return work


def cut_connections(worker):
    for comm in list(worker._comms):
        comm.abort()


def test_an_adaptive_cluster_grows_with_the_work_and_shrinks_to_nothing(workers, tmp_path):
    cluster = workers.client.cluster
    adaptive = cluster.adapt(minimum=0, maximum=3, interval="50ms", target_duration="1s")
    try:
        with fq.Executor(pool=workers.new_pool()) as executor:
            run = executor.submit_map(waiting_for(tmp_path / "go"), range(20))
            wait_until(lambda: len(notes(tmp_path / "started")) == 3)
            (tmp_path / "go").touch()
            assert run.result() == list(range(20))
            wait_until(lambda: not cluster.workers and not workers.scheduler.tasks)
            assert fq.map(abs, [-1], executor=executor) == [1]
        wait_until(lambda: not cluster.workers)
    finally:
        adaptive.stop()


def test_waiting_work_asks_for_no_more_workers_than_it_could_use(workers, tmp_path):
    workers.add()
    throttle = fq.Throttle(parents=1, concurrency_per_parent=3)
    with fq.Executor(pool=workers.new_pool(), throttle=throttle) as executor:
        run = executor.submit_map(waiting_for(tmp_path / "go"), range(100))
        wait_until(lambda: workers.scheduler.adaptive_target("1ms") == 3)
        assert len(workers.held()) == 1
        run.cancel()
        wait_until(lambda: not workers.scheduler.tasks)


def test_an_item_outlives_five_retirements(workers, tmp_path):
    with fq.Executor(pool=workers.new_pool()) as executor:
        run = executor.submit_map(waiting_for(tmp_path / "go"), [7])
        for count in range(1, 6):
            worker = workers.add()
            wait_until(lambda count=count: len(notes(tmp_path / "started")) == count)
            if count % 2:
                workers.client.sync(worker.close_gracefully)  # as at the end of its `lifetime`
            else:
                assert workers.client.retire_workers([worker.address])
        (tmp_path / "go").touch()
        workers.add()
        assert run.result() == [7]
        assert run.status().node("work").attempts == 1


def test_a_slot_whose_task_is_cancelled_is_replaced_at_no_cost(workers, tmp_path):
    import distributed

    workers.add()
    with fq.Executor(pool=workers.new_pool()) as executor:
        run = executor.submit_map(waiting_for(tmp_path / "go"), [7])
        wait_until(lambda: notes(tmp_path / "started"))
        client = workers.client
        client.cancel([distributed.Future(key, client) for key in list(workers.scheduler.tasks)])
        wait_until(lambda: len(notes(tmp_path / "started")) == 2)
        (tmp_path / "go").touch()
        assert (run.result(), run.status().node("work").attempts) == ([7], 1)


@pytest.mark.parametrize("options", [{"resources": {"GPU": 0.5}}, {"workers": "special"}])
def test_slots_are_only_where_the_options_allow(workers, tmp_path, capsys, options):
    workers.add(threads=2)
    with fq.Executor(pool=workers.new_pool(**options)) as executor:
        run = executor.submit_map(waiting_for(tmp_path / "go"), range(6))
        wait_until(lambda: "has no worker that fits the pool; waiting" in capsys.readouterr().err)
        threads = 2 if "workers" in options else 4
        special = workers.add(threads, name="special", resources={"GPU": 1})
        wait_until(lambda: len(notes(tmp_path / "started")) == 2)
        assert workers.held() == [special.address] * 2
        wait_until(lambda: executor.stats().workers == 2)  # once the new worker is counted
        (tmp_path / "go").touch()
        assert run.result() == list(range(6))


@pytest.mark.parametrize(("priority", "order"), [(1, ["ours", "other"]), (-1, ["other", "ours"])])
def test_priority_decides_who_gets_a_thread_that_is_in_use(workers, tmp_path, priority, order):
    worker, client, log = workers.add(), workers.client, tmp_path / "log"
    blocker = client.submit(wait_for_file, tmp_path / "go")
    wait_until(lambda: worker.state.executing)
    with fq.Executor(pool=workers.new_pool(priority=priority)) as executor:
        other = client.submit(note, log, "other")
        run = executor.submit_map(lambda name: note(log, name), ["ours"])
        wait_until(lambda: len(worker.state.ready) == 2)
        assert not notes(log)
        (tmp_path / "go").touch()
        run.result()
        client.gather([blocker, other])
    assert notes(log) == order


def test_a_higher_priority_keeps_its_thread_from_one_task_to_the_next(
    workers, tmp_path, monkeypatch
):
    monkeypatch.setattr(f"{DASK}.pool._HANDOVER_SECONDS", 1.0)  # enough on a busy machine
    worker, ours, started = workers.add(), workers.new_pool(priority=1), tmp_path / "started"
    with fq.Executor(pool=ours) as executor:
        run = executor.submit_map(waiting_for(tmp_path / "go"), range(2))
        wait_until(lambda: notes(started))
        other = workers.client.submit(note, started, "other")
        with monkeypatch.context() as briefly:
            briefly.setattr(f"{DASK}.pool._HOLD_SECONDS", 0.01)
            wait_until(lambda: worker.state.ready and not ours.slots())
        wait_until(lambda: executor.stats().buffered_requests)  # The second item is back in line.
        (tmp_path / "go").touch()
        run.result()
    other.result()
    assert notes(started) == ["0", "1", "other"]


def test_two_pools_take_turns_on_one_thread(workers, monkeypatch):
    monkeypatch.setattr(f"{DASK}.pool._HOLD_SECONDS", 0.1)
    workers.add()
    with (
        fq.Executor(pool=workers.new_pool()) as first,
        fq.Executor(pool=workers.new_pool()) as second,
    ):
        endless = first.submit_map(time.sleep, [0.02] * 10_000)
        wait_until(workers.held)
        assert fq.map(abs, [-1, -2], executor=second) == [1, 2]
        done = endless.status().node("sleep").completed
        wait_until(lambda: endless.status().node("sleep").completed > done)
        endless.cancel()


def test_a_task_that_was_ending_on_a_lost_worker_blocks_no_slot(workers, monkeypatch):
    from flexiq_mp._pool.dask import agent, protocol

    handle = agent.Agent._handle
    monkeypatch.setattr(f"{DASK}.pool._UNLISTED_SECONDS", 0)
    monkeypatch.setattr(
        agent.Agent,
        "_handle",
        lambda self, message: isinstance(message, protocol.Release) or handle(self, message),
    )
    lost, ours = workers.add(name="special"), workers.new_pool(workers="special")
    with fq.Executor(pool=ours) as executor:
        assert fq.map(abs, [-1], executor=executor) == [1]
        wait_until(lambda: not ours.slots())
        workers.client.retire_workers([lost.address], close_workers=False)
        workers.add(name="special")
        assert fq.map(abs, [-2], executor=executor) == [2]


def test_a_loss_counts_although_dask_has_run_the_slots_task_again(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{DASK}.agent.Agent.revoke", lambda *_: None)  # as on a frozen machine
    monkeypatch.setattr(f"{DASK}.pool._UNLISTED_SECONDS", 60)
    monkeypatch.setattr(f"{DASK}.remote_worker._LOSSES_TO_BLAME", 1)
    frozen = workers.add()
    with fq.Executor(pool=workers.new_pool()) as executor:
        run = executor.submit_map(waiting_for(tmp_path / "go"), [7])
        wait_until(lambda: notes(tmp_path / "started"))
        [task] = frozen.state.executing
        workers.add()
        workers.client.retire_workers([frozen.address], close_workers=False)
        wait_until(lambda: task.key not in workers.scheduler.tasks)
        frozen.loop.add_callback(cut_connections, frozen)
        with pytest.raises(fq.WorkerCrashedError, match="Dask workers were lost"):
            run.result()


def test_an_incomplete_list_of_workers_is_not_believed(workers, monkeypatch):
    answers, ask = [{"workers": {}}], workers.client.scheduler_info
    monkeypatch.setattr(
        workers.client,
        "scheduler_info",
        lambda **options: answers.pop() if answers else ask(**options),
    )
    workers.add(name="special")
    with fq.Executor(pool=workers.new_pool(workers="special")) as executor:
        assert fq.map(abs, [-1], executor=executor) == [1]
    assert not answers


@pytest.fixture
def missed(monkeypatch):
    """Gets the call that would have told a pool of its first agent."""
    from flexiq_mp._pool.dask import cluster

    missed, tell = [], cluster.Cluster.on_announced
    monkeypatch.setattr(
        cluster.Cluster,
        "on_announced",
        lambda *args: tell(*args) if missed else missed.append(lambda: tell(*args)),
    )
    return missed


def test_an_agent_that_the_pool_has_missed_is_replaced(workers, missed, monkeypatch):
    monkeypatch.setattr(f"{DASK}.agent._MAX_UNGRANTED_SECONDS", 0.2)
    monkeypatch.setattr(f"{DASK}.agent._MAX_UNCONNECTED_SECONDS", 1.0)
    workers.add(threads=2)
    with fq.Executor(pool=workers.new_pool()) as executor:
        assert fq.map(abs, [-1, -2], executor=executor) == [1, 2]
    assert missed


def test_a_pool_that_closes_before_it_connects_leaves_nothing(workers, missed, monkeypatch):
    worker = workers.add()
    monkeypatch.setattr(f"{DASK}.agent._MAX_UNCONNECTED_SECONDS", 1.0)
    with fq.Executor(pool=workers.new_pool()) as executor:
        run = executor.submit_map(abs, [-1])
        wait_until(lambda: missed)
        run.cancel()
    wait_until(lambda: not workers.held() and not any("flexiq" in op for op in worker.handlers))


def test_a_relay_that_fails_is_an_error_only_while_its_worker_is_there(
    workers, missed, monkeypatch
):
    client, asked = workers.client, []

    def refuse(*args):
        asked.append(args)
        raise ModuleNotFoundError("No module named 'flexiq_mp'")

    monkeypatch.setattr(client, "direct_to_workers", False)
    monkeypatch.setattr(client, "run_on_scheduler", refuse)
    gone, ours = workers.add(), workers.new_pool()
    with fq.Executor(pool=ours) as executor:
        run = executor.submit_map(abs, [-1])
        wait_until(lambda: missed)
        client.sync(gone.close_gracefully)
        missed[0]()
        wait_until(lambda: asked and not ours._cluster._tasks)
        monkeypatch.setattr(f"{DASK}.agent._MAX_UNCONNECTED_SECONDS", 1.0)
        there = workers.add()
        with pytest.raises(fq.PoolError, match=f"{there.address}: ModuleNotFoundError"):
            run.result()


def test_other_tasks_get_their_turn_during_an_endless_run(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{DASK}.pool._HOLD_SECONDS", 0.5)
    worker = workers.add()

    def work(x):
        note(tmp_path / "running", "start")
        time.sleep(0.02)
        note(tmp_path / "running", "stop")

    def look(_):
        before = notes(tmp_path / "running")
        time.sleep(0.01)
        return before[-1], notes(tmp_path / "running") == before

    with fq.Executor(pool=workers.new_pool()) as executor:
        run = executor.submit_map(work, range(10_000))
        wait_until(lambda: notes(tmp_path / "running") and worker.state.executing)
        # So many that the scheduler queues them, and sends them only to a worker that has room.
        assert set(workers.client.gather(workers.client.map(look, range(8)))) == {("stop", True)}
        count = len(notes(tmp_path / "running"))
        wait_until(lambda: len(notes(tmp_path / "running")) > count)
        run.cancel()


def test_the_task_stream_names_the_functions(workers):
    import distributed
    from dask.utils import key_split

    def first_step(x):
        return x

    def second_step(x):
        time.sleep(0.05)

    workers.add()
    with (
        distributed.get_task_stream(workers.client) as stream,
        fq.Executor(pool=workers.new_pool()) as executor,
    ):
        fq.map(first_step, range(3), executor=executor)
        fq.map(second_step, range(20), executor=executor)
    assert {(key_split(each["key"]), each["status"]) for each in stream.data} == {
        ("first_step-flexiq", "OK"),
        ("second_step-flexiq", "OK"),
    }


def test_a_group_is_only_halved_when_it_takes_workers_with_it(workers, tmp_path):

    calls = tmp_path / "calls"

    def work(group):
        note(calls, f"{group[0]}-{group[-1]}")
        if 5 in group:
            time.sleep(60)
        return group

    def count_fatal_calls():
        return sum(call in ("4-7", "4-5", "5-5") for call in notes(calls))

    worker = workers.add()
    with fq.Executor(pool=workers.new_pool()) as executor:
        run = executor.submit_map(work, range(12), batch_size=4)
        # A loss counts only once the group was alone on the machine, so their number may vary.
        cuts = 0
        while not run.status().state.is_final:
            wait_until(lambda cuts=cuts: count_fatal_calls() > cuts or run.status().state.is_final)
            if count_fatal_calls() > cuts:
                cuts += 1
                worker.loop.add_callback(cut_connections, worker)  # To the pool, it has died.
        results = run.result(on_error="collect")
    assert isinstance(results.pop(5).exception, fq.WorkerCrashedError)
    assert results == [x for x in range(12) if x != 5]
    assert set(notes(calls)) == {"0-3", "4-7", "8-11", "4-5", "6-7", "4-4", "5-5"}


@pytest.mark.parametrize(
    "options",
    [
        {"resources": ["GPU"]},
        {"resources": {"GPU": 0}},
        {"priority": "high"},
        {"workers": []},
        {"workers": 4},
        {"allow_other_workers": True},
    ],
)
def test_a_bad_option_is_named(workers, options):
    with pytest.raises(fq.OptionError, match=next(iter(options))):
        workers.new_pool(**options)
