"""A fan-out's `flatten`, `kwargs` and `on_error`."""

import functools
import os
import random
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from support import notes

import flexiq_mp as fq


@pytest.fixture
def pool():
    with fq.Executor(workers=2) as executor:
        yield executor


@pytest.fixture
def durable():
    with fq.Executor("runs.db", workers=0) as executor:
        yield executor


@pytest.fixture(params=["pool", "durable"])
def executor(request):
    return request.getfixturevalue(request.param)


def over(items):
    return fq.Workflow("w").step("items", list, args=(items,))


def note(name, value=""):
    """Unlike the usual one, this reads no file, which would count as an input."""
    with open(name, "a", encoding="utf-8") as file:
        file.write(f"{value}\n")


def ran(name):
    """What has been noted since the last call."""
    found = sorted(notes(name))
    Path(name).unlink(missing_ok=True)
    return found


def count(table):
    with closing(sqlite3.connect("runs.db")) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def records(size):
    return [{"of": size, "at": at} for at in range(size)]


def test_flatten_gives_the_next_fan_out_each_value_in_order(executor):
    def reused_record(size):
        record = {"of": size}
        for record["at"] in range(size):
            yield record

    async def awaited_records(size):
        for record in records(size):
            yield record

    sizes = [0, 2, 1, 200, 0, 3, 17_000, 1, *[1, 2, 0] * 100]
    expected = [record for size in sizes for record in records(size)]
    for parse in (records, reused_record, awaited_records, lambda size: iter(records(size))):
        workflow = over(sizes).fan_out("records", parse, after="items", flatten=True)
        workflow.fan_in("count", len, after="records")
        workflow.fan_out("at", lambda record: record["at"], after="records", max_children=None)
        run = executor.submit_workflow(workflow)
        assert run.result() == [record["at"] for record in expected]
        assert (run.result("records"), run.result("count")) == (expected, len(expected))
    assert (run.result("records[0]"), run.result("records[3]")) == ([], records(200))
    assert dict(run.completed("records")) == {size: records(size) for size in sizes}
    assert [step.fan_out_count for step in run.status().steps.values()][1::2] == [
        308,
        len(expected),
    ]


def test_flatten_takes_large_values_and_nests(executor):
    workflow = (
        over([1, 0, 2])
        .fan_out("large", lambda n: [bytearray(b"%d" % n * 10**6)] * n, after="items", flatten=True)
        .fan_out("ends", lambda data: (data[0], len(data)), after="large", flatten=True)
        .fan_out("none", lambda _: range(0), after="ends", flatten=True)
        .fan_out("never", print, after="none")
    )
    run = executor.submit_workflow(workflow)
    assert (run.result(), run.result("ends")) == ([], [49, 10**6, 50, 10**6, 50, 10**6])


def test_a_wrong_shape_fails_its_child_alone(executor):
    def broken_off():
        yield 1
        raise KeyError

    makers = [
        *[lambda value=value: value for value in ("ab", b"ab", {1: 2}, {1}, 3, None)],
        lambda: type("Frame", (list,), {"columns": ()})(),
        broken_off,
        lambda: [1, threading.Lock()],
        lambda: [*range(500), threading.Lock()],
        lambda: ["good"],
    ]
    workflow = over(range(len(makers))).fan_out(
        "made", lambda at: makers[at](), after="items", flatten=True, on_error="skip"
    )
    run = executor.submit_workflow(workflow)
    assert run.result() == ["good"]
    errors = [each.exception for each in run.failures()]
    assert [*map(type, errors)] == [fq.WorkflowError] * 7 + [KeyError] + [fq.SerializationError] * 2
    assert "flatten=True" in str(errors[0]) and "type str" in str(errors[0])


def test_the_cap_counts_flattened_values(executor):
    workflow = over([5_000, 5_001]).fan_out("values", range, after="items", flatten=True)
    status = executor.submit_workflow(workflow.fan_out("next", abs, after="values")).wait()
    assert status.failed_step == "next" and "max_children=10000" in status.error


def test_seeds_follow_the_flattened_index_and_shared_generators_do_not_repeat(pool, durable):
    def with_generator(size):
        return [random.Random(size)] * size

    workflow = (
        over([3, 0, 200, 2])
        .step("model", random.Random, args=(1,))
        .fan_out("generators", with_generator, after="items", flatten=True)
        .fan_out(
            "draws",
            lambda own, model: (own.random(), model.random(), random.random()),
            after="generators",
            kwargs={"model": fq.result_of("model")},
            seed=1,
        )
    )
    draws = pool.submit_workflow(workflow).result()
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [205] * 3
    assert draws == pool.submit_workflow(workflow).result()
    assert draws == durable.submit_workflow(workflow).result()


@pytest.mark.parametrize("flatten", [False, True])
def test_followers_see_tolerated_failures_left_out_or_in_place(executor, flatten, capsys):
    def describe(value):
        is_failure = isinstance(value, fq.Failure)
        return (value.name, value.item, type(value.exception)) if is_failure else value

    texts = ["x", "1", "2", "y" * 10**6, "z", "3", ""]
    parse = (lambda text: [int(text)] * 2) if flatten else int
    for on_error in ("skip", "collect"):
        expected = []
        for at, text in enumerate(texts):
            if text.isdigit():
                expected += [int(text)] * (1 + flatten)
            elif on_error == "collect":
                expected.append((f"number[{at}]", text, ValueError))
        workflow = (
            over(texts)
            .fan_out("number", parse, after="items", flatten=flatten, on_error=on_error)
            .step("alert", print, after="number", condition="on_failure")
            .fan_in("all", lambda values: [*map(describe, values)], after="number")
            .fan_out("each", describe, after="number")
        )
        run = executor.submit_workflow(workflow)
        assert run.result() == run.result("all") == [*map(describe, run.result("number"))]
        assert run.result("each") == expected
        assert "4 of the 7 children of 'number' failed" in capsys.readouterr().err
        assert describe(run.result("number", on_error="collect")[0])[1] == "x"
        assert [each.index for each in run.failures()] == [0, 3, 4, 6]
        status = run.status()
        assert (status.state, status.error, status.node("number").failed) == ("completed", None, 4)
        assert (status.node("number[0]").state, status.node("alert").state) == ("failed", "skipped")
        assert "completed · 4 failed" in run._repr_html_()
        with pytest.raises(ValueError, match="'z'"):
            run.result("number[4]")


def test_many_skipped_children_leave_the_others_in_order(pool):
    workflow = over(range(3_000)).fan_out(
        "kept", lambda n: [n, 1 // (n % 7)], after="items", on_error="skip"
    )
    workflow.fan_out("first", lambda pair: pair.pop(0), after="kept")
    assert pool.submit_workflow(workflow).result() == [n for n in range(3_000) if n % 7]


def test_batches_flatten_and_a_halved_one_gets_fresh_items(executor):
    def firsts(pairs):
        popped = [pair.pop(0) for pair in pairs]
        return [[n] * (n % 3) if n != 8 else None for n in popped if 1 / (n - 5)]

    workflow = over(range(20)).fan_out(
        "kept", lambda n: [n, 1 // (n % 4 - 3)], after="items", on_error="skip"
    )
    workflow.fan_out("first", firsts, after="kept", batch_size=6, flatten=True, on_error="skip")
    expected = [n for n in range(20) for _ in range(n % 3) if n % 4 != 3 and n not in (5, 8)]
    assert executor.submit_workflow(workflow).result() == expected


def pipeline(names, on_error="skip", factor=1):
    def parse(name):
        note("parsed", name)
        return map(int, Path(name).read_text().split())

    def score(value, factor, base):
        note("scored", getattr(value, "item", value))
        return 0 if isinstance(value, fq.Failure) else value * factor + base

    def total(scores):
        note("summed")
        return sum(scores)

    kwargs = {"factor": factor, "base": fq.result_of("base")}
    return (
        over(names)
        .step("base", lambda: len(Path("base").read_text().split()))
        .fan_out("values", parse, after="items", flatten=True, on_error=on_error)
        .fan_out("score", score, after="values", kwargs=kwargs)
        .fan_in("total", total, after="score")
    )


def write(**files):
    for name, text in files.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("on_error", ["skip", "collect"])
def test_a_retry_runs_followers_only_on_what_it_has_fixed(executor, on_error):
    write(a="1 2", b="x", c="3", base="")
    run = executor.submit_workflow(pipeline(["a", "b", "c"], on_error))
    assert run.result() == 6
    ran("parsed"), ran("scored"), ran("summed")
    assert run.retry().result() == 6
    assert (ran("parsed"), ran("scored"), ran("summed")) == (["b"], [], [])
    write(b="10 20")
    assert run.retry().result("values") == [1, 2, 10, 20, 3]
    assert (run.result(), run.failures()) == (36, [])
    assert (ran("parsed"), ran("scored"), len(ran("summed"))) == (["b"], ["10", "20"], 1)


def test_a_worker_serves_a_client_and_its_retry():
    def serve():
        with fq.Executor("runs.db", workers=1) as executor:
            executor.serve(drain=True)
        return run.result(), ran("scored")

    write(a="1 2", b="x", c="y", base="")
    with fq.Client("runs.db") as client:
        run = client.submit_workflow(pipeline(["a", "b", "c"], "collect"))
        assert serve() == (3, ["1", "2", "b", "c"])
        write(b="4", c="5")
        run.retry()
        assert serve() == (12, ["4", "5"])


def test_a_rerun_matches_flattened_values_by_content(durable):
    def rerun(names, **options):
        total = durable.submit_workflow(pipeline([*names], **options), run_id="r").result()
        return total, "".join(ran("parsed")), " ".join(ran("scored")), len(ran("summed"))

    write(a="1 2", b="3 4", c="5", d="x", base="")
    assert rerun("abc") == (15, "abc", "1 2 3 4 5", 1)
    assert rerun("abc") == (15, "", "", 0)
    write(a="6 1 2")
    assert rerun("cab") == (21, "a", "6", 1)
    write(b="3  4 ")
    assert rerun("cab") == (21, "b", "", 0)
    with pytest.raises(ValueError, match="'x'"):
        rerun("cabd", on_error="raise")
    assert rerun("cabd") == (21, "dd", "", 0)
    assert rerun("cabd", on_error="collect") == (21, "d", "d", 1)
    assert rerun("cabd") == (21, "d", "", 1)
    write(base=" ")
    assert rerun("ca") == (14, "", "", 1), "an equal value in kwargs changes nothing"
    write(base="one")
    assert rerun("ca") == (18, "", "1 2 5 6", 1)
    assert rerun("cab") == (27, "b", "3 4", 1), "scores from the old value do not come back"
    assert rerun("c", factor=2) == (11, "", "5", 1)
    durable.delete_run("r")
    assert count("parcels") == count("value_blocks") == 0


def test_children_keep_their_results_when_new_kwargs_fail(durable):
    def rerun(size):
        workflow = over([1, 2]).fan_out(
            "token", lambda n, size: os.urandom(size), after="items", kwargs={"size": size}
        )
        return durable.submit_workflow(workflow, run_id="r").result()

    first = rerun(8)
    with pytest.raises(ValueError, match="negative"):
        rerun(-1)
    assert (rerun(8), [*map(len, rerun(9))]) == (first, [9, 9])


def test_damaged_values_are_computed_again(durable):
    write(a="1 2", b="3", base="")
    assert durable.submit_workflow(pipeline(["a", "b"]), run_id="r").result() == 6
    with closing(sqlite3.connect("runs.db")) as connection, connection:
        connection.execute(
            "UPDATE parcels SET data = x'00' WHERE key = (SELECT min(parcel) FROM value_blocks)"
        )
    ran("parsed")
    with pytest.raises(fq.StoreError, match="checksum"):
        durable.run("r").result("values")
    run = durable.submit_workflow(pipeline(["a", "b"]), run_id="r")
    assert (run.result(), run.result("values"), ran("parsed")) == (6, [1, 2, 3], ["a"])


def test_kwargs_are_loaded_once_for_each_worker_and_survive_a_new_function(pool, tmp_path):
    class Model:
        def __init__(self, log):
            self.log = log

        def __setstate__(self, state):
            note(state["log"])

    workflow = (
        over(range(50))
        .step("model", Model, args=(str(tmp_path / "loads"),))
        .fan_out("twice", lambda n: 2 * n, after="items")
        .fan_out(
            "child",
            lambda n, model, more: more["all"][n] // n,
            after="items",
            kwargs={"model": fq.result_of("model"), "more": {"all": fq.result_of("twice")}},
        )
    )
    assert "n1 -- kwargs --> n3" in workflow.to_mermaid()
    run = pool.submit_workflow(workflow)
    assert run.wait().node("child").completed == 49 and len(notes("loads")) <= 2
    assert run.retry(lambda n, model, more: len(more["all"])).result() == [50] + [2] * 49


def test_paths_in_kwargs_are_shared_files(durable):
    def rerun(path, **options):
        workflow = over([1]).fan_out(
            "size", lambda n, path: path.stat().st_size, after="items", kwargs={"path": Path(path)}
        )
        return durable.submit_workflow(workflow, run_id="r", **options).result()

    write(a="x", b="xxx")
    assert rerun("a") == [1]
    write(a="xx")
    with pytest.raises(fq.RunMismatchError, match=r"the file .*a changed"):
        rerun("a")
    assert rerun("b") == [3]
    Path("a").unlink()
    assert rerun("b") == [3]


def test_a_reference_that_would_not_be_replaced_is_refused(durable):
    given = fq.result_of("items")
    for add in (
        lambda w: w.fan_out("x", functools.partial(max, given), after="items"),
        lambda w: w.fan_out("x", lambda n, a: given, after="items", kwargs={"a": given}),
        lambda w: w.fan_out("x", max, after="items", kwargs={"key": {given}}),
        lambda w: w.step("x", lambda: given),
        lambda w: w.step("x", print, args=(given, functools.partial(len, given))),
        lambda w: w.step("x", print, args=({given: 1},)),
    ):
        with pytest.raises(fq.WorkflowError, match=r"'x' has result_of\('items'\) where"):
            durable.submit_workflow(add(over([1])))
    inner = over([1]).step("size", len, args=(given,))
    assert durable.submit_workflow(over([]).step("x", lambda: len(inner.steps))).result() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"flatten": "yes"}, "flatten must be True or False"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"kwargs": {1: 2}}, "keys are strings"),
        ({"kwargs": {"a": fq.result_of("nope")}}, "'nope'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fq.FlexiqError, match=message):
        over([]).fan_out("x", print, after="items", **options)


def test_a_step_keeps_its_result_until_new_arguments_have_succeeded(durable):
    def rerun(text):
        workflow = fq.Workflow("w").step("a", lambda t: [int(t), note("ran")][:1], args=(text,))
        workflow.fan_out("b", lambda n: note("ran") or n, after="a")
        return durable.submit_workflow(workflow, run_id="r").result()

    assert rerun("1") == [1]
    with pytest.raises(ValueError, match="'x'"):
        rerun("x")
    assert (rerun("1"), len(ran("ran"))) == ([1], 2)
    assert (rerun("2"), len(ran("ran"))) == ([2], 2)
