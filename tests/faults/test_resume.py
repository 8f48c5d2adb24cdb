"""The same run_id is the same run, unless its code or its items have changed."""

import os
import random
import re
from pathlib import Path

import pytest
from faults import kit
from support import note, notes, run_script, wait_for_file

import flexiq_mp as fq

STORE = ".flexiq_mp/store.db"


def ran():
    """The items that ran since the last look."""
    found = kit.numbers("ran")
    Path("ran").unlink(missing_ok=True)
    return found


def logged_cube(x):
    return kit.logged_square(x) * x


def squares(items, fn=kit.logged_square, **options):
    return fq.map(fn, items, run_id="job", **options)


def test_where_a_run_is_stored(monkeypatch):
    fq.map(bytes, [2 << 20])
    assert os.listdir() == []
    fq.map(abs, [1], run_id="a")
    monkeypatch.setenv("FLEXIQ_MP_STORE", "named.db")
    fq.map(abs, [1], run_id="b")
    fq.map(abs, [1], run_id="c", store=Path("given.db"))
    with fq.Executor(workers=1) as executor:
        executor.submit_map(abs, [1], run_id="d")
    ids = [kit.sql(path, "SELECT id FROM runs") for path in (STORE, "named.db", "given.db")]
    assert ids == [[("a",)], [("b",), ("d",)], [("c",)]]


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("call", [fq.map, fq.imap])
def test_only_items_without_a_result_run_again(call, form, capsys):
    def task(x):
        return kit.logged_square(x) // (x % 500 != 7 or os.path.exists("mended"))

    results = list(call(task, form(range(1_200)), run_id="job", on_error="collect"))
    assert [each.index for each in results if isinstance(each, fq.Failure)] == [7, 507, 1_007]
    assert len(ran()) == 1_200 and capsys.readouterr().err == ""
    Path("mended").touch()
    for again, reused in ([7, 507, 1_007], "1,197"), ([], "1,200"):
        assert list(call(task, form(range(1_200)), run_id="job")) == [x * x for x in range(1_200)]
        (line,) = capsys.readouterr().err.splitlines()
        assert ran() == again and reused in line


def test_without_an_id_one_line_says_how_to_resume(capsys):
    def task(x):
        return kit.logged_square(x) // (x < 2 or os.path.exists("mended"))

    fq.map(task, range(3), store="job.db", on_error="collect")
    Path("mended").touch()
    fq.map(abs, range(3), store="job.db")
    assert capsys.readouterr().err == ""
    fq.map(task, range(3), store="job.db")
    (line,) = capsys.readouterr().err.splitlines()
    assert ran() == [0, 0, 1, 1, 2, 2]
    run_id = re.search("run_id='(.*)'", line)[1]
    assert fq.map(task, range(3), store="job.db", run_id=run_id) == [0, 1, 4]
    assert ran() == [2]


OLD = list(range(300))
CHANGES = {
    "changed": ([*OLD[:150], -1, *OLD[151:]], [-1], "item 150"),
    "retyped": ([0, True, *OLD[2:]], None, "item 1 "),
    "added": ([*OLD, -1, -2], [-2, -1], "more"),
    "missing": (OLD[:123], [], "123"),
    "emptied": ([], [], "not 0"),
    "all at once": ([-1, *OLD[1:200], -2], [-2, -1], "300 items|item 0"),
}


def logged_repr(x):
    note("ran", int(x))
    return repr(x)


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(("items", "fresh", "told"), CHANGES.values(), ids=CHANGES)
def test_other_items_are_refused_or_kept_apart(items, fresh, told, form):
    squares(form(OLD), logged_repr)
    before = ran(), kit.dump(STORE)
    with pytest.raises(fq.RunMismatchError, match=f"({told}).*'restart'.*'keep'"):
        squares(form(items), logged_repr, on_change="error")
    assert (ran(), kit.dump(STORE)) == ([], before[1])
    assert squares(form(items), logged_repr, on_change="keep") == list(map(repr, items))
    assert ran() == ([1] if fresh is None else fresh)
    assert squares(form(items), logged_repr) == list(map(repr, items)) and ran() == []
    assert squares(form(OLD), logged_repr, on_change="restart") == list(map(repr, OLD))
    assert ran() == OLD and kit.is_intact(STORE)


def test_other_code_is_refused_kept_apart_or_restarted():
    squares([2, "3"], lambda x: x + 1, on_error="collect")
    before = kit.dump(STORE)
    with pytest.raises(fq.RunMismatchError):
        squares([2, "3"], lambda x: x * 2)
    assert kit.dump(STORE) == before
    assert squares([2, "3"], lambda x: x * 2, on_change="keep") == [3, "33"]
    assert squares([2, "3"], lambda x: x * 2, on_change="restart") == [3, "33"]
    assert squares([2, "3"], lambda x: x * 3, on_change="restart") == [6, "333"]


def test_a_large_item_that_changed_in_one_byte_is_noticed():
    item = bytearray(2 << 20)
    assert squares([item], sum) == squares([item], sum) == [0]
    item[1 << 20] = 5
    with pytest.raises(fq.RunMismatchError, match="item 0"):
        squares([item], sum, on_change="error")
    assert squares([item], sum) == [5] and not kit.stray_blobs(STORE)


def test_seed_initargs_and_the_kind_of_call_count_and_other_options_do_not():
    def call(initargs=(1,), how=fq.map, **options):
        with fq.Executor(workers=1, initializer=abs, initargs=initargs) as executor:
            return how(repr, [(1,)], run_id="job", executor=executor, **options)

    assert call(seed=1) == call(seed=1, max_retries=2, task_timeout=9, priority=1, queue="q")
    with pytest.raises(fq.RunMismatchError, match="seed"):
        call(seed=2)
    with pytest.raises(fq.RunMismatchError, match="initargs"):
        call((2,), seed=1)
    with pytest.raises(fq.RunMismatchError, match="starmap"):
        call(how=fq.starmap, seed=1)


def test_seeded_results_are_the_same_after_a_crash_a_retry_and_a_resume():
    def draw(x):
        import random

        value = random.random()
        if x == 3 and kit.is_first_time("crashed"):
            os._exit(1)
        return value / (x != 5 or note("tries") > 2)

    squares(range(9), draw, seed=1, max_retries=1, on_error="collect")
    assert squares(range(9), draw, seed=1) == fq.map(draw, range(9), seed=1, workers=0)


def test_an_endless_input_resumes_where_its_consumer_stopped():
    def first(count, start=0, **options):
        stream = fq.imap(kit.logged_square, range(start, 10**30), run_id="job", **options)
        return [x for x, _ in zip(stream, range(count), strict=False)]

    assert first(100) == [x * x for x in range(100)]
    count = max(ran()) + 3_000  # beyond whatever the first call has run ahead
    assert first(count) == [x * x for x in range(count)] and min(ran()) >= 100
    with pytest.raises(fq.RunMismatchError, match="item 0"):
        first(1, start=1, on_change="error")
    with fq.Client() as client, pytest.raises(fq.FlexiqError, match="run the script again"):
        client.run("job").retry()


SCRIPT = """
import dataclasses
from support import note, run_script, wait_for_file
import flexiq_mp as fq
import mine

RATE = 2

@dataclasses.dataclass
class Item:
    tags: set
    def size(self): return len(self.tags)

def helper(x): return x + 1

def task(item):
    note("ran", 0)
    return mine.scale(helper(item.size())) * RATE + ("a" in {"a", "b", "c"})

print(*fq.map(task, [Item({"p", "q", "r", "s"})], run_id="job", workers=1))
"""
MODULE = "def scale(x): return x * 10"


def test_only_a_change_of_meaning_in_a_script_or_its_module_counts():
    def start(script, module, seed="1", code=0):
        Path("mine.py").write_text(module)
        env = {"PYTHONHASHSEED": seed, "PYTHONDONTWRITEBYTECODE": "1"}
        return run_script(script, env=env, code=code)

    assert start(SCRIPT, MODULE)[0] == "101\n"
    moved = "# A note.\n\n" + SCRIPT.replace("    return mine", "    # Why.\n    return mine")
    assert start(moved, f"# A note.\n{MODULE}", seed="2")[0] == "101\n"
    edits = {"helper": ("x + 1", "x + 2"), "RATE": ("RATE = 2", "RATE = 3")}
    edits |= {"scale": ("x * 10", "x * 11"), "Item": ("len(self.tags)", "0")}
    for name, edit in edits.items():
        _, err = start(SCRIPT.replace(*edit), MODULE.replace(*edit), code=1)
        assert re.search(f"RunMismatchError.*{name}", err)
    assert len(notes("ran")) == 1


def flow(count=3, child=kit.logged_square, combine=sum):
    return (
        fq.Workflow("flow")
        .step("seed", range, args=(count,))
        .fan_out("child", child, after="seed")
        .fan_in("total", combine, after="child")
    )


@pytest.fixture
def submit():
    with fq.Executor(STORE, workers=1) as executor:
        yield lambda flow, **options: executor.submit_workflow(flow, run_id="job", **options)


def test_a_changed_workflow_is_refused_and_nothing_is_altered(submit):
    assert submit(flow()).result() == submit(flow()).result() == 5
    before = kit.dump(STORE)
    for changed, told in [
        (flow(combine=max), "total"),
        (flow().step("extra", int), "extra"),
        (fq.Workflow("flow").step("seed", range, args=(3,)), "child"),
    ]:
        with pytest.raises(fq.RunMismatchError, match=told):
            submit(changed)
    with pytest.raises(fq.RunMismatchError, match="seed"):
        submit(flow(count=4), on_change="error")
    with pytest.raises(fq.RunMismatchError, match="workflow"):
        squares([1])
    assert kit.dump(STORE) == before and ran() == [0, 1, 2]


def test_a_changed_workflow_keeps_only_what_still_fits(submit):
    submit(flow()).wait()
    ran()
    longer = flow(child=logged_cube).step("text", str, args=(fq.result_of("total"),))
    assert submit(longer, on_change="keep").result() == "5" and ran() == []
    assert submit(flow(count=4), on_change="keep").result() == 14 and 3 in ran()
    assert submit(flow(count=2), on_change="keep").result() == 1 and ran() == []
    assert submit(flow(3, logged_cube), on_change="restart").result() == 9 and ran() == [0, 1, 2]
    assert squares([5], on_change="restart") == [25] and kit.is_intact(STORE)


def test_a_mended_step_finishes_a_workflow_and_becomes_the_runs_code(submit):
    run = submit(flow(child=lambda x: kit.logged_square(x) // (x != 1)))
    assert run.wait().failed_step == "child"
    (failure,) = run.failures()
    assert (failure.index, failure.item, failure.attempts) == (1, 1, 1)
    assert "ZeroDivisionError" in failure.traceback and ran() == [0, 1, 2]
    assert run.retry(kit.logged_square).result() == 5 and run.failures() == []
    assert submit(flow()).result() == 5 and ran() == [1]


def test_last_run_is_the_latest_call_that_failed_and_can_be_mended():
    with pytest.raises(ValueError):
        squares(["1", "x", "3"], int)
    run = fq.last_run()
    fq.map(abs, [1])
    assert fq.last_run() is run and run.id == "job"
    assert run.retry(lambda text: int(text, 36)).result() == [1, 33, 3]
    with pytest.raises(fq.RunMismatchError):
        squares(["1", "x", "3"], int)


@pytest.mark.parametrize("seed", [2, None])
def test_keep_gives_a_new_seed_no_old_number(seed):
    def draw(_):
        return random.random()

    old = fq.map(draw, range(3), seed=1, run_id="job")
    new = fq.map(draw, range(3), seed=seed, run_id="job", on_change="keep")
    assert set(old).isdisjoint(new) and fq.map(draw, range(3), seed=seed, run_id="job") == new


def test_an_inputs_error_keeps_its_type_in_another_process():
    source = """
        import flexiq_mp as fq

        class Gone(KeyError):
            pass

        def items():
            yield 1
            raise Gone("page", 2)

        fq.map(abs, items(), store="job.db", run_id="job")
    """
    run_script(source, code=1)
    with fq.Client("job.db") as client, pytest.raises(KeyError) as caught:
        client.run("job").result()
    assert (type(caught.value).__name__, caught.value.args) == ("Gone", ("page", 2))


@pytest.mark.parametrize("method", ["__str__", "__bool__"])
def test_an_inputs_faulty_exception_reaches_no_other_run(method):
    faulty = type("Faulty", (Exception,), {method: lambda self: 404})

    def items():
        yield 1
        raise faulty

    with fq.Executor(workers=2) as executor:
        other = executor.submit_map(wait_for_file, ["go"])
        try:
            fq.map(abs, items(), executor=executor)
        except faulty:
            Path("go").touch()
        assert other.result() == [None]
