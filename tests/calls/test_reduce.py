import dataclasses
import datetime as dt
import functools
import math
import operator
import os
import random
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from support import KILLED, kill, note, notes, run_script

import flexiq_mp as fq
from flexiq_mp._ipc.messages import BatchReport
from flexiq_mp._model import fold_tree
from flexiq_mp._model.fold_tree import FIRST_RANGE, RANGE
from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._pool.in_flight import InFlightBatch
from flexiq_mp._pool.protocol import Batch
from flexiq_mp._scheduling import sizing
from flexiq_mp._store import totals
from flexiq_mp._worker import folding

MANY = FIRST_RANGE + 9 * RANGE + 5  # so that totals are merged on two levels


def same(value):
    return value


def span_of(index):
    return index, index + 1


def join(left, right):
    """Fails unless each index comes once, and in order."""
    if left and right and left[1] != right[0]:
        raise AssertionError((left, right))
    return (left[0], right[1]) if left and right else left or right


def add_all(counts, more):
    counts.update(more)
    return counts


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("count", [1, 7, FIRST_RANGE, FIRST_RANGE + 1, MANY])
def test_each_value_is_folded_once_and_in_order(workers, count):
    assert fq.reduce(span_of, range(count), join, merge=join, workers=workers) == (0, count)
    lazy = iter(range(count))
    assert fq.reduce(span_of, lazy, join, merge=join, initial=(), workers=workers) == (0, count)


def test_a_word_count_whose_values_and_totals_differ_in_kind():
    texts = [f"w{n % 7} w{n % 100} all" for n in range(40_000)]
    expected = Counter(word for text in texts for word in text.split())
    initial = Counter()
    assert fq.reduce(str.split, texts, add_all, merge=add_all, initial=initial) == expected
    assert not initial


@pytest.mark.parametrize(
    ("combine", "initial"),
    [
        (operator.add, 10),
        (operator.mul, 3),
        (operator.or_, 1 << 20),
        (operator.and_, 7),
        (min, -1),
        (max, 0),
    ],
)
def test_an_operator_needs_no_merge_and_takes_initial_once(combine, initial):
    values = [1] * 20_000 + [3]
    assert fq.reduce(same, values, combine, initial=initial) == functools.reduce(
        combine, values, initial
    )
    assert fq.reduce(same, [], combine, initial=initial) == initial


def test_initial_gives_every_range_its_type():
    import numpy as np

    def pixel(_):
        return np.ones(2, np.uint8)

    for start in (0, 5):
        initial = np.full(2, start, np.int64)
        total = fq.reduce(pixel, range(2_000), operator.add, initial=initial, workers=0)
        assert total.tolist() == [2_000 + start] * 2
    assert fq.reduce(np.bool_, [1] * 2_000, operator.add, initial=1, workers=0) == 2_001
    assert fq.reduce(str, range(2_000), operator.add, initial="#").count("#") == 1


def test_a_sum_of_floats_depends_on_no_timing_or_option():
    chance = random.Random(1)
    values = [chance.uniform(-1, 1) * 10 ** chance.randrange(12) for _ in range(MANY)]
    workflow = fq.Workflow("sum").step("values", same, args=(values,))
    with fq.Executor(workers=0) as executor:
        run = executor.submit_workflow(workflow.reduce("total", operator.add, after="values"))
        sums = {run.result()}
    sums.add(fq.reduce(same, values, operator.add))
    sums.add(fq.reduce(same, iter(values), operator.add, workers=0))
    sums.add(fq.reduce(same, values, operator.add, batch_size=1_000))  # folded by later tasks
    assert len(sums) == 1 and sums.pop() == pytest.approx(sum(values))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"combine": add_all}, "needs merge="),
        ({"combine": add_all, "merge": add_all, "initial": Counter(a=1)}, "not neutral"),
        ({"combine": operator.add, "merge": operator.add, "initial": 10}, "not neutral"),
        ({"combine": 3}, "combine must be callable"),
        ({"combine": max, "on_error": "collect"}, "'skip'"),
        ({"combine": max}, "nothing to reduce"),
    ],
)
def test_what_cannot_give_the_loops_answer_is_refused(options, said):
    with pytest.raises(fq.OptionError, match=said):
        fq.reduce(same, [], **options)


@pytest.mark.parametrize("bad", [5, FIRST_RANGE + RANGE + 5])
def test_a_failure_names_its_item_and_a_retry_goes_on(bad):
    def fragile(index):
        return span_of(index // (index != bad))

    with pytest.raises(ZeroDivisionError) as caught:
        fq.reduce(fragile, range(MANY), join, merge=join)
    assert f"on the item {bad}" in caught.value.__notes__[-1]
    assert fq.last_run().retry(span_of).result() == (0, MANY)
    with pytest.raises(TypeError) as caught:
        fq.reduce(lambda n: "text" if n == bad else n, range(MANY), operator.add)
    assert f"item {bad:,}'s 'text'" in "".join(caught.value.__notes__)


def test_skipped_items_are_left_out_and_a_retry_puts_them_in_their_places(capsys):
    def fragile(index):
        return [index // (index % 9_000 != 0)]

    total = fq.reduce(fragile, range(20_000), operator.add, on_error="skip")
    assert total == [n for n in range(20_000) if n % 9_000]
    assert "3 failed items" in capsys.readouterr().err
    run = fq.last_run()
    assert [failure.item for failure in run.failures()] == [0, 9_000, 18_000]
    assert run.retry(lambda index: [index]).result() == list(range(20_000))
    assert fq.reduce(fragile, [0], operator.add, initial=[1], on_error="skip") == [1]


def test_a_crash_or_an_error_inside_a_range_costs_one_attempt():
    def flaky(index):
        if index == 9_000 and note("crashes") == 1:
            kill()
        if index == 30_000 and note("errors") == 1:
            raise OSError
        return span_of(index)

    assert fq.reduce(flaky, range(MANY), join, merge=join, max_retries=1) == (0, MANY)


def test_large_values_are_folded_and_dropped_while_the_map_runs():
    def block(index):
        note("made")
        return bytes([index]) * 3_000_000

    def first_bytes(total, value):
        return [*total, (value[0], len(notes("made")))]

    total = fq.reduce(block, range(30), first_bytes, merge=operator.add, initial=[])
    assert [index for index, _ in total] == list(range(30))
    assert total[0][1] < 30


@pytest.mark.parametrize("form", [list, iter])
def test_a_rerun_reuses_the_ranges_that_are_unchanged(form, capsys):
    def call(items, **options):
        total = fq.reduce(same, form(items), operator.add, run_id="sum", workers=0, **options)
        assert total == sum(items)
        return capsys.readouterr().err

    items = list(range(MANY))
    call(items)
    assert f"reusing {MANY:,} finished" in call(items)
    items[FIRST_RANGE + 4 * RANGE + 9] = -1
    said = call(items)
    assert any(f"running {count:,} new" in said for count in (1, RANGE)), said
    assert "running 3 new" in call([*items, 1, 2, 3])
    call([7, *items])
    call(items[:50_000])
    with pytest.raises(fq.RunMismatchError, match="combine"):
        fq.reduce(same, items, max, run_id="sum")
    assert fq.reduce(same, items, max, run_id="sum", on_change="keep") == max(items)


def test_slow_items_are_matched_one_by_one_and_their_files_count():
    def read(path):
        note("ran", path)
        return path.read_text()

    paths = [Path(name) for name in "abcd"]
    for path in paths:
        path.write_text(path.name)
    assert fq.reduce(read, paths[1:], operator.add, run_id="text") == "bcd"
    paths[2].write_text("CC")
    assert fq.reduce(read, paths, operator.add, run_id="text") == "abCCd"
    assert sorted(notes("ran")[3:]) == ["a", "c"]
    assert fq.Client().run("text").result() == "abCCd"


def test_a_killed_call_resumes():
    script = f"""
        import os, sys
        import flexiq_mp as fq
        from support import kill, note

        os.environ["CALLER"] = str(os.getpid())

        def mark(index):
            if index % 10_000 == 0:
                note("ran", index)
            if index == 130_000 and note("kills") == 1:
                kill(int(os.environ["CALLER"]))
            return index

        print(fq.reduce(mark, range({MANY}), max, run_id="most", workers=1))
    """
    run_script(script, code=KILLED)
    assert run_script(script)[0].strip() == str(MANY - 1)
    assert notes("ran").count("20000") == 1


def pipeline(parse=range, combine=join, **options):
    workflow = fq.Workflow("spans").step("sizes", list, args=([20_000, 0, 5],))
    workflow.fan_out("records", parse, after="sizes", flatten=True, on_error="skip")
    return workflow.reduce("total", combine, after="records", **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_workflow_folds_flattened_values_and_goes_on_from_the_total(workers):
    workflow = pipeline(lambda size: [[n] for n in range(size + 0 // size)], operator.add)
    workflow.fan_out("double", lambda n: 2 * n, after="total", max_children=None)
    workflow.reduce("most", max, after="double")
    with fq.Executor(workers=workers) as executor:
        run = executor.submit_workflow(workflow)
        assert run.result("total") == [*range(20_000), *range(5)]
        assert run.result() == 39_998
        assert [failure.item for failure in run.failures()] == [0]
        assert run.status().steps["total"].kind == "reduce" and "total" in run._repr_html_()
        assert run.retry(lambda size: [[50_000]], node="records").result() == 100_000


def test_a_workflows_failed_combine_names_its_value_and_can_be_replaced():
    with fq.Executor(workers=0) as executor:
        run = executor.submit_workflow(pipeline(combine=lambda a, b: a + 1 // (b - 7), merge=max))
        with pytest.raises(ZeroDivisionError) as caught:
            run.result()
        assert "item 7's 7" in "".join(caught.value.__notes__)
        assert run.retry(max).result() == 19_999
        empty = fq.Workflow("none").step("nothing", list).reduce("most", max, after="nothing")
        with pytest.raises(fq.OptionError, match="nothing to reduce"):
            executor.submit_workflow(empty).result()
    with pytest.raises(fq.WorkflowError, match="needs merge="):
        pipeline()


def test_a_workflows_rerun_folds_only_if_the_values_differ():
    def noted(total, value):
        note("folded")
        return total + value

    def total_of(words):
        workflow = fq.Workflow("letters").step("words", list, args=(words,))
        workflow.fan_out("length", len, after="words")
        workflow.reduce("total", noted, after="length", merge=operator.add, initial=0)
        return executor.submit_workflow(workflow, run_id="letters").result()

    with fq.Executor("store.db", workers=0) as executor:
        assert [total_of(["a", "bb"]), total_of(["c", "bb"])] == [3, 3]
        assert len(notes("folded")) == 2
        assert total_of(["ccc", "bb"]) == 5


def test_an_initial_dict_does_not_overwrite_later_values():
    def entry(index):
        return {"first" if index == 0 else "last": index}

    total = fq.reduce(entry, range(2_000), operator.or_, initial={"first": None}, workers=0)
    assert total == {"first": 0, "last": 1_999}
    with pytest.raises(fq.OptionError, match="not neutral"):
        fq.reduce(entry, [0], add_all, merge=add_all, initial={"first": None})

    def add_counts(one, other):
        return {"last": one["last"] + other["last"]}

    sums = fq.reduce(entry, [1, 2], add_counts, merge=add_counts, initial={"last": 0}, workers=0)
    assert sums == {"last": 3}


def test_a_value_that_comes_many_times_is_not_changed_as_a_ranges_total():
    workflow = fq.Workflow("same").step("values", lambda: [Counter(), *[Counter("a")] * 1_030])
    workflow.reduce("total", add_all, after="values", merge=add_all)
    with fq.Executor(workers=0) as executor:
        assert executor.submit_workflow(workflow).result() == {"a": 1_030}


@pytest.mark.parametrize("count", [0, 3, FIRST_RANGE + 1_000])
def test_without_workers_combine_and_merge_are_not_pickled(count):
    lock, seen = threading.Lock(), []

    def add(total, value):
        with lock:
            seen.append(value)
        return total + value

    assert fq.reduce(same, range(count), add, merge=add, initial=0, workers=0) == sum(range(count))
    assert set(seen) >= set(range(count))


def test_a_rerun_on_rows_reuses_the_ranges_after_a_changed_row(capsys):
    def total_with(first):
        Path("ones.csv").write_text(f"n,text\n{first},x\n" + "1,some text\n" * 400_000)
        rows = fq.rows("ones.csv")
        return fq.reduce(lambda row: int(row["n"]), rows, operator.add, run_id="n", workers=1)

    assert [total_with(1), total_with(2)] == [400_001, 400_002]
    assert "reusing" in capsys.readouterr().err


def test_a_total_that_a_rerun_has_dropped_is_not_taken_for_an_empty_one():
    fq.reduce(same, [1, 2], operator.add, initial=0, run_id="sum", workers=0)
    run = fq.Client().run("sum")
    run._store.write(totals.drop, run._record().nodes[0].key)
    with pytest.raises(fq.NotRunError, match="total"):
        run.result()
    assert fq.reduce(same, [1, 2], operator.add, initial=0, run_id="sum", workers=0) == 3


def test_a_stored_total_says_that_items_were_left_out(capsys):
    fq.reduce(int, ["1", "x"], operator.add, on_error="skip", run_id="sum", workers=0)
    capsys.readouterr()
    assert fq.Client().run("sum").result() == 1
    assert "1 of the 2" in capsys.readouterr().err


@pytest.mark.parametrize("reader", ["python", "native", "declared"])
def test_a_workflows_rerun_folds_again_if_a_file_that_combine_uses_has_changed(reader):
    def copy(source):
        (shard := source.with_suffix(".out")).write_text(source.read_text())
        return shard if reader == "native" else (shard.name,)

    def add_size(total, shard):
        note("folded")
        if reader == "declared":
            fq.depends_on(shard[0])
        if reader == "python":
            return total + len(Path(shard[0]).read_text())
        return total + os.stat(shard if reader == "native" else shard[0]).st_size

    workflow = fq.Workflow("sizes").step("sources", list, args=([Path("a.in")],))
    workflow.fan_out("shard", copy, after="sources")
    workflow.reduce("total", add_size, after="shard", merge=operator.add, initial=0)
    with fq.Executor("store.db", workers=0) as executor:

        def total_after(name, text):
            Path(name).write_text(text)
            return executor.submit_workflow(workflow, run_id="sizes").result()

        assert [total_after("a.in", "x"), total_after("a.in", "xx")] == [1, 2]
        assert [total_after("a.out", "xxx"), total_after("other", "")] == [3, 3]
        os.remove("a.out")
        assert total_after("other", "") == 3
    assert len(notes("folded")) == 3


def test_a_replaced_combine_folds_all_the_values_and_takes_an_operators_merge():
    values = [*[1] * 2 * FIRST_RANGE, True, None]
    workflow = fq.Workflow("mixed").step("values", list, args=(values,))
    workflow.reduce("total", operator.add, after="values", initial=0)
    workflow.step("ones", list, args=([*[1] * 2 * FIRST_RANGE, 1.0],))
    workflow.reduce("bits", operator.or_, after="ones")
    with fq.Executor(workers=0) as executor:
        run = executor.submit_workflow(workflow)
        run.wait()
        run.retry(lambda total, value: total + 2 * bool(value), node="total")
        assert run.result("total") == 2 * (len(values) - 1)
        run.wait()
        assert run.retry(operator.add, node="bits").result("bits") == 2 * FIRST_RANGE + 1


def test_a_workflows_reduce_takes_no_seed():
    with pytest.raises(fq.WorkflowError, match="seed"):
        pipeline(combine=max, seed=1)


def test_a_total_that_went_past_a_hand_back_does_not_count():
    flight = InFlightBatch(Batch(None, None, 0, 10, [], [], 0.0), seq=1)
    assert flight.revoke(4, may_close=False).returned == [(4, 10)]
    total = Block(0, 5, 0, Payload(b"")._replace(is_total=True))
    outcome = flight.absorb(BatchReport(5, True, [total]))
    assert (outcome.results, outcome.returned) == ([], [(0, 4)])


def test_a_combine_that_gives_no_usable_total_is_named():
    with pytest.raises(fq.SerializationError, match="folding items 0 to 1 with combine"):
        fq.reduce(same, [1, 2], lambda *_: threading.Lock(), merge=max, workers=0)
    with pytest.raises(fq.WorkerCrashedError, match="folding items 0 to 1 with combine"):
        fq.reduce(same, [1, 2], lambda *_: sys.exit(3), merge=max, workers=0)
    with pytest.raises(TypeError) as caught:
        fq.reduce(same, [1, 2], list.append, merge=operator.add, initial=[], workers=0)
    assert "Does combine return it?" in "".join(caught.value.__notes__)


def test_a_rerun_matches_after_a_retry_with_a_fixed_function():
    import numpy as np

    def add(total, value):
        return total + int(np.int64(value))

    options = {"merge": operator.add, "initial": 0, "run_id": "sum", "workers": 0}
    with np.errstate(over="raise"):
        with pytest.raises(ZeroDivisionError):
            fq.reduce(lambda n: n + 0 // n, range(3), add, **options)
        assert fq.last_run().retry(same).result() == 3
        assert fq.reduce(same, range(3), add, **options) == 3


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {"batch_size": 1}, {"run_id": "r"}, {"on_error": "skip", "initial": 0}],
    ids=str,
)
def test_a_retry_runs_the_items_whose_values_combine_rejected(options):
    def for_each(fn):
        return (lambda batch: [*map(fn, batch)]) if "batch_size" in options else fn

    faulty = for_each(lambda n: None if n in (5, 9) else n)
    with pytest.raises(TypeError):
        fq.reduce(faulty, iter(range(20)), operator.add, **options)
    run = fq.last_run().retry(for_each(lambda n: 100 * n))
    assert run.result() == sum(range(20)) + 99 * (5 + 9)
    assert [step.completed for step in run.status().steps.values()] == [20]


@pytest.mark.parametrize("bad", [0, FIRST_RANGE + 5, FIRST_RANGE + RANGE + 5])
def test_a_rejected_value_can_be_replaced_wherever_it_is(bad):
    with pytest.raises(TypeError):
        fq.reduce(lambda n: None if n == bad else n, range(3 * RANGE), operator.add)
    assert fq.last_run().retry(same).result() == sum(range(3 * RANGE))


def test_a_retry_says_if_a_rejected_values_item_has_been_dropped(monkeypatch):
    monkeypatch.setattr("flexiq_mp._runs.read_ahead._MAX_HELD_BYTES", 0)
    # More than are read ahead, so the first ones are dropped before the fold can start.
    items = (bytes(1 << 20) for _ in range(40))
    with pytest.raises(TypeError):
        fq.reduce(lambda _: None, items, operator.add, initial=0, workers=0)
    with pytest.raises(fq.NotRunError, match="combine rejected its value"):
        fq.last_run().retry(len)


@pytest.mark.parametrize("run_id", [None, "r"])
def test_a_workflows_retry_runs_the_children_whose_values_combine_rejected(run_id):
    workflow = pipeline(lambda size: [size or None], operator.add, initial=0)
    workflow.fan_in("count", len, after="records")
    workflow.step("values", list, args=([1, None],)).reduce("most", max, after="values")
    with fq.Executor(workers=0) as executor:
        run = executor.submit_workflow(workflow, run_id=run_id)
        run.wait()
        assert run.retry(lambda _: [], node="records").result("total") == 20_005
        assert run.result("count") == 2
        assert run.retry(lambda _: [1, 2], node="values").result("most") == 2


@pytest.mark.parametrize("combine", [min, max])
@pytest.mark.parametrize("form", [same, lambda score: (score, "name")])
@pytest.mark.parametrize("gap", [1, 2 * RANGE + 1])
def test_a_nan_at_the_start_of_a_range_hides_no_values(combine, form, gap):
    scores = [0.0] * FIRST_RANGE + [float("nan")] * gap + [-1.0, 1.0] + [0.0] * RANGE
    expected = combine(map(form, scores))
    assert fq.reduce(form, scores, combine) == expected
    flow = fq.Workflow("best").step("scores", lambda: scores)
    flow = flow.fan_out("forms", form, after="scores", max_children=None)
    with fq.Executor() as executor:
        run = executor.submit_workflow(flow.reduce("best", combine, after="forms"))
        assert run.result() == expected


def test_a_nan_as_the_very_first_value_is_the_maximum_as_in_the_loop():
    assert str(fq.reduce(float, ["nan", *range(2 * FIRST_RANGE)], max)) == "nan"


@pytest.mark.parametrize("bad", [0, FIRST_RANGE, FIRST_RANGE + RANGE])
def test_a_bad_value_at_the_start_of_a_range_is_named(bad):
    with pytest.raises(TypeError) as caught:
        fq.reduce(lambda n: None if n == bad else n, range(3 * RANGE), operator.add)
    assert f"flexiq-mp: the total was item {bad:,}'s None" in caught.value.__notes__


def both_ways(values, combine, **options):
    """Return the total as the items' own worker folds it, and as later tasks do."""
    return [
        fq.reduce(same, values, combine, workers=0, **options, **way)
        for way in ({}, {"batch_size": 700})
    ]


def looped(values, combine, **options):
    return functools.reduce(combine, values, *options.values())


@pytest.mark.parametrize("place", [FIRST_RANGE, FIRST_RANGE + 7])
@pytest.mark.parametrize("options", [{}, {"initial": Counter()}, {"batch_size": 700}], ids=str)
def test_a_negative_count_is_refused_and_a_retry_can_replace_it(place, options):
    counts = [Counter(a=1)] * place + [Counter(a=-500)] + [Counter(a=1)] * 9
    with pytest.raises(fq.OptionError, match=r"count -500.*total\.update") as caught:
        fq.reduce(same, counts, operator.add, workers=0, **options)
    assert f"item {place:,}'s" in "".join(caught.value.__notes__)
    if "batch_size" in options:
        fixed = fq.last_run().retry(lambda batch: [+each for each in batch])
    else:
        fixed = fq.last_run().retry(operator.pos)
    assert fixed.result() == {"a": place + 9}
    assert both_ways(counts, add_all, merge=add_all) == [{"a": place - 491}] * 2


def test_a_merge_that_would_drop_counts_is_refused():
    counts = [Counter(a=1)] * FIRST_RANGE + [Counter(b=-1)]
    with pytest.raises(fq.OptionError, match=r"earlier\.update"):
        fq.reduce(same, counts, add_all, merge=operator.add, workers=0)


@pytest.mark.parametrize("combine", [operator.add, operator.or_])
@pytest.mark.parametrize("options", [{}, {"initial": Counter(b=0)}], ids=str)
def test_zero_counts_leave_the_keys_in_the_loops_order(combine, options):
    counts = [Counter(a=1)] * FIRST_RANGE + [Counter(b=0, c=1), Counter(b=1, d=0)]
    expected = [*looped(counts, combine, **options).items()]
    assert [[*each.items()] for each in both_ways(counts, combine, **options)] == [expected] * 2


@dataclasses.dataclass(order=True)
class Scored:
    score: float


def partly_ordered(kind, chance):
    score = float("nan") if chance.random() < 0.3 else chance.random()
    if kind == "set":
        return set(chance.sample(range(12), chance.randrange(1, 9)))
    return Scored(score) if kind == "record" else (chance.randrange(3), score)


@pytest.mark.parametrize("combine", [min, max])
@pytest.mark.parametrize("kind", ["set", "tuple", "record"])
def test_values_that_lack_an_order_give_the_loops_extreme(combine, kind, monkeypatch):
    for name, value in {"FIRST_RANGE": 2, "RANGE": 5, "FAN_IN": 3}.items():
        monkeypatch.setattr(fold_tree, name, value)
    monkeypatch.setattr(sizing, "MIN_FOLDED_ITEMS", 2)
    for seed in range(6):
        chance = random.Random(seed)
        values = [partly_ordered(kind, chance) for _ in range(90)]
        assert repr(both_ways(values, combine)) == repr([combine(values)] * 2)


def test_a_product_stays_in_range_if_the_loops_does():
    up, down = [2.0] * 1_000, [0.5] * 1_000
    for values in (
        [*up, *[1.0] * 24, *down, *down, *up, 3],
        [*down, *[1.0] * 24, *up, *up, *down],
        [1.0] * 1_024 + down * 40,
        [1.0] * 1_024 + [*up, 0.0, *up, *up],
    ):
        assert both_ways(values, operator.mul) == [math.prod(values)] * 2


def test_values_without_an_order_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(folding, "MAX_RIVALS", 10)
    with pytest.raises(fq.OptionError, match=r"neither less.*fq\.imap"):
        fq.reduce(lambda n: {n}, range(2_000), max, workers=0)
    assert both_ways([(1, "tie")] * 2_000, max) == [(1, "tie")] * 2


def test_steps_are_added_to_a_date_as_in_the_loop():
    from dateutil.relativedelta import relativedelta

    steps = [dt.timedelta(hours=n % 60 - 10) for n in range(2 * RANGE)]
    for start in (dt.date(2020, 1, 31), dt.datetime(2020, 1, 31)):
        assert both_ways(steps, operator.add, initial=start) == [sum(steps, start)] * 2
        with pytest.raises(fq.OptionError, match="relativedelta adds depends on the date"):
            both_ways([relativedelta(months=1)] * 1_030, operator.add, initial=start)


def test_an_initial_of_any_shape_gives_every_range_its_type():
    import numpy as np
    import pandas as pd

    flags = pd.Series([True, False])
    for initial, value, combine in [
        (pd.Series([5, 5]), flags, operator.add),
        (pd.DataFrame({"n": [0, 0]}), flags.to_frame("n"), operator.add),
        (np.array(5), np.uint8(200), operator.add),
        (0, np.True_, operator.add),
        (np.array(["a"]), np.array([""]), operator.add),
        ({"a": 0}, Counter(a=-1), operator.or_),
    ]:
        values = [value] * (FIRST_RANGE + 3)
        expected = repr(looped(values, combine, initial=initial))
        assert repr(fq.reduce(same, values, combine, initial=initial, workers=0)) == expected


@pytest.mark.parametrize("last", [[], [0]])
def test_numpy_bools_among_wider_values_need_an_initial(last):
    import numpy as np

    values = [0, *[np.True_] * 2_000, *last]
    with pytest.raises(fq.OptionError, match=r"bool values.*initial="):
        fq.reduce(same, values, operator.add, workers=0)
    assert both_ways(values, operator.add, initial=np.int64(0)) == [2_000] * 2


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"run_id": "r"}], ids=str)
@pytest.mark.parametrize(
    "bad",
    [range(2), range(FIRST_RANGE, FIRST_RANGE + 3), range(FIRST_RANGE + RANGE, 2 * RANGE)],
    ids=str,
)
def test_a_retry_replaces_bad_values_that_combine_with_each_other(bad, options):
    with pytest.raises(TypeError):
        fq.reduce(lambda n: "x" if n in bad else n, range(2 * RANGE), operator.add, **options)
    assert fq.last_run().retry(same).result() == sum(range(2 * RANGE))


def test_a_retry_spares_good_values_that_are_fewer_than_the_bad():
    with pytest.raises(TypeError):
        fq.reduce(same, [1, 2, None, None, None], operator.add, workers=0)
    assert fq.last_run().retry(lambda _: 10).result() == 33


@pytest.mark.parametrize("after", [1, 2, RANGE])
def test_a_retry_replaces_a_bad_value_that_is_a_total_by_itself(after):
    bad = FIRST_RANGE + RANGE

    def faulty(index):
        return None if index == bad else index + 0 // (index != bad + 1)

    with pytest.raises(TypeError):
        fq.reduce(faulty, range(bad + after), operator.add, on_error="skip")
    run = fq.last_run().retry(same)
    assert run.result() == sum(range(bad + after))
    assert [step.completed for step in run.status().steps.values()] == [bad + after]


def test_a_workflows_retry_replaces_a_value_that_only_merge_rejected():
    workflow = fq.Workflow("last").step("numbers", range, args=(FIRST_RANGE + 1,))
    workflow.fan_out("value", lambda n: n if n < FIRST_RANGE else None, after="numbers")
    with fq.Executor(workers=0) as executor:
        run = executor.submit_workflow(workflow.reduce("total", operator.add, after="value"))
        with pytest.raises(TypeError):
            run.result()
        assert run.retry(same, node="value").result() == sum(range(FIRST_RANGE + 1))
