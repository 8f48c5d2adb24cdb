import itertools

import pytest
from support import note, notes, wait_for_file, wait_until

import flexiq_mp as fq


@pytest.fixture
def executor():
    with fq.Executor("runs.db", workers=2) as executor:
        yield executor


def fan(produce, child=lambda x: x * x, combine=sum, condition="on_success", **options):
    return (
        fq.Workflow("batch")
        .step("seed", produce)
        .fan_out("square", child, after="seed", **options)
        .fan_in("sum", combine, after="square", condition=condition)
    )


def states(status):
    return {name: step.state for name, step in status.steps.items()}


@pytest.mark.parametrize("workers", [0, 2])
def test_fan_out_fan_in_and_conditions(workers):
    workflow = (
        fan(lambda: [1, 2, 3, 4])
        .step("notify", "{} {n[0]}".format, args=("done",), kwargs={"n": [fq.result_of("sum")]})
        .step("alert", print, after="square", condition="on_failure")
        .step("page", print, after="alert")
    )
    with fq.Executor(workers=workers) as executor:
        run = executor.submit_workflow(workflow)
    status = run.wait(timeout=30)
    assert (status.state, status.failed_step) == ("completed", None)
    assert status.node("square").fan_out_count == status.node("square").completed == 4
    assert status.node("square[0]").state == "completed"
    assert status.node("alert").state == status.node("page").state == "skipped"
    assert [run.result(n) for n in ("square", "square[2]", "sum")] == [[1, 4, 9, 16], 9, 30]
    assert run.result() == "done 30"
    with pytest.raises(fq.NotRunError, match="skipped"):
        run.result("alert")
    for unknown in ("square[4]", "nothing", "sum[0]"):
        with pytest.raises(fq.UnknownRunError):
            status.node(unknown)


def test_list_like_producers_and_chained_fan_outs(executor):
    import numpy as np

    producers = [
        lambda: (1, 2),
        lambda: range(1, 3),
        lambda: np.array([1, 2]),
        lambda: iter([1, 2]),
    ]
    for produce in producers:
        run = executor.submit_workflow(fan(produce).fan_out("again", str, after="square"))
        assert (list(run.result("seed")), run.result("sum"), run.result()) == (
            [1, 2],
            5,
            ["1", "4"],
        )


def test_an_empty_fan_out_completes_and_the_fan_in_gets_an_empty_list(executor):
    run = executor.submit_workflow(fan(list, combine=repr))
    assert run.result() == "[]"
    assert run.status().node("square").fan_out_count == 0


def test_a_result_that_is_no_list_fails_the_fan_out(executor):
    import pandas as pd

    for value in ("ab", b"ab", {1: 2}, {1}, 3, None, pd.DataFrame({"a": [1]})):
        run = executor.submit_workflow(fan(lambda value=value: value))
        assert states(run.wait()) == {"seed": "completed", "square": "failed", "sum": "skipped"}
        with pytest.raises(fq.WorkflowError, match=type(value).__name__):
            run.result()
    assert run.retry(lambda: [2], node="seed").result() == 4


def test_the_cap_stops_a_fan_out_before_any_child_runs(executor):
    for produce in (lambda: ["ran"] * 10_001, lambda: itertools.repeat("ran")):
        status = executor.submit_workflow(fan(produce, note)).wait()
        assert status.failed_step == "square"
        assert "max_children=10000" in status.node("square").error
    assert not notes("ran")
    assert executor.submit_workflow(fan(lambda: [1] * 10_000)).result() == 10_000
    lifted = fan(lambda: range(50_000), combine=list, max_children=None)
    assert executor.submit_workflow(lifted).result() == [x * x for x in range(50_000)]


def test_a_dead_letter_lets_its_siblings_settle(executor):
    workflow = (
        fan(lambda: [2, 0, 1], lambda x: 2 // x, max_retries=2)
        .step("after", print, after="sum")
        .step(
            "alert",
            lambda result: type(result).__name__,
            args=(fq.result_of("sum"),),
            condition="on_failure",
        )
        .fan_in(
            "partial",
            lambda rs: [getattr(r, "item", r) for r in rs],
            after="square",
            condition="always",
        )
    )
    run = executor.submit_workflow(workflow)
    status = run.wait()
    assert (status.state, status.failed_step) == ("failed", "square")
    assert (status.node("square").completed, status.node("square").failed) == (2, 1)
    assert (status.node("square[1]").state, status.node("square[1]").attempts) == ("failed", 3)
    assert status.node("sum").state == status.node("after").state == "skipped"
    assert (run.result("alert"), run.result("partial")) == ("Failure", [1, 0, 2])
    assert [(each.name, each.item) for each in run.failures()] == [("square[1]", 0)]
    assert run.result("square[2]") == 2
    for node in (None, "sum", "square", "square[1]"):
        with pytest.raises(ZeroDivisionError):
            run.result(node)

    assert run.retry(lambda x: 100).wait().state == "completed"
    assert (run.result("sum"), run.result("partial")) == (103, [1, 100, 2])
    assert run.status().node("alert").state == "skipped"
    assert status.node("square[1]").state == "failed", "a snapshot is frozen"


def test_independent_branches_run_side_by_side(executor):
    def meet(mine, theirs):
        note(mine)
        wait_for_file(theirs)

    workflow = fq.Workflow("w").step("a", meet, args=("a", "b")).step("b", meet, args=("b", "a"))
    assert executor.submit_workflow(workflow).wait().state == "completed"


def test_a_running_child_shows_and_wait_times_out(executor):
    run = executor.submit_workflow(fan(lambda: ["go"], wait_for_file, len))
    status = wait_until(lambda: (s := run.status()).node("square").state == "running" and s)
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.01)
    note("go")
    assert run.result() == 1
    assert (status.state, status.node("square[0]").state) == ("running", "running")


def test_a_long_chain_is_skipped_without_recursion(executor):
    workflow = fq.Workflow("w").step("s0", lambda: 1 / 0)
    for number in range(1, 1500):
        workflow.step(f"s{number}", print, after=f"s{number - 1}")
    assert executor.submit_workflow(workflow).wait().node("s1499").state == "skipped"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: w.step("a", print), "already has a step 'a'"),
        (lambda w: w.step("x[0]", print), "kept for the names of children"),
        (lambda w: w.step("x", print, after="nope"), "'nope'"),
        (lambda w: w.step("x", print, args=(fq.result_of("nope"),)), "'nope'"),
        (lambda w: w.step("x", print, args="text"), "args must be a tuple"),
        (lambda w: w.step("x", 3), "callable"),
        (lambda w: w.step("x", print, condition="maybe"), "condition"),
        (lambda w: w.fan_out("x", print), "exactly one"),
        (lambda w: w.fan_out("x", print, after=["a", "b"]), "exactly one"),
        (lambda w: w.fan_in("x", print, after="a"), "must follow a fan-out"),
    ],
)
def test_the_builder_refuses(build, message):
    with pytest.raises(fq.WorkflowError, match=message):
        build(fq.Workflow("w").step("a", print).step("b", print))


def test_names_stay_text_in_mermaid():
    text = fan(list).step('"] --> <b>`x`', print, after="sum", condition="always").to_mermaid()
    assert "n0 --> n1" in text and "n2 -. always .-> n3" in text
    assert 'n3["#34;#93; --#62; #60;b#62;#96;x#96;"]' in text
