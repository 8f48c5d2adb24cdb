"""What each `on_change` does with each kind of change."""

import os
import random
import subprocess
import sys
import time
from collections import defaultdict, deque
from pathlib import Path

import pytest
from faults import kit
from support import run_script

import flexiq_mp as fq
from flexiq_mp._pickling import block_writer

STORED = {"store": "jobs.db", "run_id": "job"}


def stamp(item):
    """Differs on every call, so that a result shows whether it was reused, and which one it is."""
    return os.urandom(6).hex()


def stamps(items, **options):
    return fq.map(stamp, items, **STORED, **options)


def text_and_stamp(path):
    text = Path(path).read_text()
    if text == "bad":
        raise ValueError(path)
    return text, stamp(path)


def write(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)
    return [Path(name) for name in texts]


def mixed(n):
    import numpy as np

    return [n, str(n), (n, float("nan")), np.arange(n), "x" * 5000 + str(n)][n % 5]


KINDS = {
    "numbers": lambda n: n,
    "dicts": lambda n: {"id": n, "tags": ["a", n / 2]},
    "mixed": mixed,
}


@pytest.mark.parametrize("kind", KINDS)
def test_equal_items_are_matched_first_with_first(kind, monkeypatch):
    from flexiq_mp._runs import matching

    monkeypatch.setattr(block_writer, "MAX_VALUES", 8)
    monkeypatch.setattr(block_writer, "_SMALL_COUNT", 2)
    monkeypatch.setattr(matching, "_MAX_SKIPPED", 30)
    chance, kept = random.Random(kind), defaultdict(deque)
    numbers, seen = [chance.randrange(60) for _ in range(80)], set()
    for turn in range(30):
        items = map(KINDS[kind], numbers)
        results = stamps(list(items), workers=0) if turn % 3 else stamps(items, workers=0)
        for number, result in zip(numbers, results, strict=True):
            assert result == kept[number].popleft() if kept[number] else result not in seen
        for number, result in reversed(list(zip(numbers, results, strict=True))):
            kept[number].appendleft(result)
        seen.update(results)
        for _ in range(chance.choice([1, 1, 2, 9])):
            at, size = chance.randrange(len(numbers)), chance.choice([0, 1, 1, 12])
            numbers[at : at + size] = [
                chance.randrange(120) for _ in range(chance.choice([0, 1, 9]))
            ]
        numbers = numbers or [0]
        if turn % 10 == 9:
            chance.shuffle(numbers)


def test_items_that_are_only_equal_do_not_match():
    import numpy as np

    items = [1, 1.0, True, "1", b"1", bytearray(b"1"), (1,), [1], np.int64(1), 0.0, -0.0]
    assert fq.map(repr, items[:1], **STORED) == ["1"]
    for order in (items[:0:-1], items):
        assert fq.map(repr, order, **STORED) == [*map(repr, order)]


def test_trying_five_items_destroys_nothing_until_a_prune(capsys):
    first = stamps(range(100))
    assert stamps(range(40, 45)) == first[40:45]
    assert stamps(range(-1, 100))[1:] == first
    assert "reusing 100 results; running 1 new item\n" in capsys.readouterr().err
    between = time.time()
    assert stamps(range(5)) == first[:5]
    with fq.Client("jobs.db") as client:
        assert client.prune(older_than=3600) == []
        assert stamps(range(6)) == first[:6]
        kit.sql("jobs.db", "UPDATE runs SET finished_at = finished_at + 3600")
        assert client.prune(older_than=(time.time() - between) / 2) == []
    again = stamps(range(100))
    assert again[:6] == first[:6] and set(again[6:]).isdisjoint(first)


def test_an_endless_input_finds_kept_results_as_it_goes():
    first = stamps(range(500, 520))
    results = fq.imap(stamp, iter(range(10**12)), **STORED)
    assert [next(results) for _ in range(520)][500:] == first
    results.close()


def test_the_notice_counts_new_and_changed_items(capsys):
    fq.map(text_and_stamp, write(a="1", b="2", c="3", d="4"), **STORED)
    os.remove("d")
    assert len(fq.map(text_and_stamp, [*write(e="5", b="22"), Path("c"), Path("d")], **STORED)) == 4
    assert capsys.readouterr().err == (
        "flexiq-mp: run 'job': reusing 2 results; running 1 new item, and 1 whose file changed\n"
        "flexiq-mp: run 'job': keeping the results of 1 item whose files have gone\n"
    )


def test_a_stale_result_is_never_given_and_stays_until_it_is_replaced():
    paths = write(a="1", b="2")
    first = fq.map(text_and_stamp, paths, **STORED)
    write(b="bad")
    with pytest.raises(fq.RunMismatchError, match=r"a file of text_and_stamp\[1\] changed"):
        fq.map(text_and_stamp, paths, **STORED, on_change="error")
    with pytest.raises(ValueError, match="b"):
        fq.map(text_and_stamp, paths, **STORED)
    with fq.Client("jobs.db") as client:
        assert type(client.run("job").result(on_error="collect")[1]) is fq.Failure
    assert fq.map(text_and_stamp, paths, **STORED, on_change="keep") == first
    write(b="fixed")
    kept, replaced = fq.map(text_and_stamp, paths, **STORED)
    assert kept == first[0] and replaced[0] == "fixed"
    write(b="again")
    assert fq.map(text_and_stamp, paths, **STORED, on_change="restart")[0] != kept


def test_an_item_that_returns_runs_again_if_it_wrote_a_file():
    def save(n):
        return Path(f"out-{n}").write_text("x") if n % 2 else 0, stamp(n)

    first = fq.map(save, range(4), **STORED)
    assert fq.map(save, [3, 2, 1, 0], **STORED) == first[::-1]
    fq.map(save, [9], **STORED)
    again = fq.map(save, range(4), **STORED)
    assert [old == new for old, new in zip(first, again, strict=True)] == [True, False] * 2


@pytest.mark.parametrize("change", ["code", "seed", "shared file"])
def test_an_update_refuses_other_changes_and_alters_nothing(change):
    def task(n):
        return Path("config").read_text(), stamp(n)

    write(config="one")
    first, before = fq.map(task, [1, 2], **STORED), kit.dump("jobs.db")
    fn = (lambda n: task(n)) if change == "code" else task
    options = {**STORED, "seed": 1 if change == "seed" else None}
    if change == "shared file":
        write(config="other")
    with pytest.raises(
        fq.RunMismatchError, match={"code": "function", "seed": "seed"}.get(change, "config")
    ):
        fq.map(fn, [0, 1, 2], **options)
    assert kit.dump("jobs.db") == before
    kept = fq.map(fn, [0, 1, 2], **options, on_change="keep")
    assert (kept[1:] == first) == (change != "seed")
    assert fq.map(fn, [0, 1, 2], **options) == kept


def test_a_changed_class_is_seen_among_items_that_moved():
    script = """
        import flexiq_mp as fq
        class Box:
            def size(self): return {}
        try:
            print(fq.map(lambda x: x and x.size(), [0] * {} + [Box()], run_id="job")[-1])
        except fq.RunMismatchError as error:
            print(error)
    """
    assert run_script(script.format(1, 1))[0] == "1\n"
    assert "Box changed" in run_script(script.format(2, 70_000))[0]


@pytest.mark.parametrize("source", ["seed", "captured", "initializer"])
def test_the_index_is_part_of_an_item_whose_stream_depends_on_it(source):
    out, _ = run_script(f"""
        import random
        import flexiq_mp as fq
        def start():
            global generator
            generator = random.Random(0)
        generator = {{"seed": random, "captured": random.Random(0)}}.get({source!r})
        def draws(items, store):
            initializer = start if generator is None else None
            with fq.Executor(store, workers=1, initializer=initializer) as executor:
                seed = 1 if generator is random else None
                options = dict(seed=seed, run_id="job", executor=executor)
                return fq.map(lambda _: generator.random(), items, **options)
        draws(list("abc"), "jobs.db")
        print(draws(list("xbac"), "jobs.db") == draws(list("xbac"), "fresh.db"))
    """)
    assert out == "True\n"


def test_rows_match_only_under_the_same_header():
    def run(text):
        Path("in.csv").write_text(text)
        return list(fq.imap_csv(lambda row: (dict(row), stamp(row)), "in.csv", **STORED))

    first = run("a,b\n1,2\n3,4\n")
    assert [row for row, _ in run("b,a\n1,2\n")] == [{"b": "1", "a": "2"}]
    assert run("a,b\n5,6\n3,4\n1,2\n")[1:] == first[::-1]


def test_a_kept_result_that_is_damaged_runs_again():
    first = stamps(range(4), workers=0)
    stamps([9])
    kit.sql(
        "jobs.db",
        "UPDATE parcels SET checksum = 1 WHERE key IN (SELECT parcel FROM spans WHERE role = 4)",
    )
    assert set(stamps(range(4))).isdisjoint(first)


def count_lines(name):
    print("count")
    return len(Path(name).read_text().splitlines())


def copy_upper():
    print("copy")
    Path("upper").write_text(Path("a").read_text().upper())


def submitted(workflow, capsys, **options):
    with fq.Executor("jobs.db", workers=1) as executor:
        result = executor.submit_workflow(workflow, run_id="job", **options).result()
    return result, capsys.readouterr().out.split()


def test_a_rerun_stops_where_a_result_comes_out_the_same(capsys):
    def flow(name):
        return (
            fq.Workflow("lines")
            .step("count", count_lines, args=(name,))
            .step("twice", lambda n: print("twice") or 2 * n, args=(fq.result_of("count"),))
        )

    write(a="x\n", b="1\n2\n")
    assert submitted(flow("a"), capsys) == (2, ["count", "twice"])
    assert submitted(flow("a"), capsys) == (2, [])
    write(a="other\n")
    assert submitted(flow("a"), capsys, on_change="keep") == (2, [])
    assert submitted(flow("a"), capsys) == (2, ["count"])
    assert submitted(flow("b"), capsys) == (4, ["count", "twice"])


def test_what_an_earlier_step_rewrote_counts(capsys):
    workflow = (
        fq.Workflow("copy")
        .step("copy", copy_upper)
        .step("numbers", lambda: [1, 2], after="copy")
        .fan_out("repeat", lambda n: Path("upper").read_text() * n, after="numbers")
        .fan_in("all", lambda texts: [*texts, Path("upper").read_text()], after="repeat")
    )
    write(a="x")
    assert submitted(workflow, capsys) == (["X", "XX", "X"], ["copy"])
    write(a="yz")
    assert submitted(workflow, capsys) == (["YZ", "YZYZ", "YZ"], ["copy"])
    assert submitted(workflow, capsys) == (["YZ", "YZYZ", "YZ"], [])


def test_a_failed_update_keeps_the_children_for_a_retry(capsys):
    workflow = (
        fq.Workflow("words")
        .step("words", lambda: text_and_stamp("a")[0].split())
        .fan_out("stamp", stamp, after="words")
    )
    write(a="x y")
    first, _ = submitted(workflow, capsys)
    write(a="bad")
    with pytest.raises(ValueError, match="a"):
        submitted(workflow, capsys)
    write(a="y z x")
    with fq.Executor("jobs.db", workers=1) as executor:
        run = executor.run("job")
        assert run.status().node("stamp").state == "skipped"
        assert run.retry().result()[::2] == first[::-1]


def test_a_worker_matches_children_without_loading_their_code():
    Path("shapes.py").write_text(
        "import dataclasses, os, sys\n"
        "assert 'worker' not in sys.argv[1:2] or 'flexiq_mp.cli' not in sys.modules\n"
        "@dataclasses.dataclass\nclass Box:\n    size: int\n"
        "def boxes(): return [Box(int(n)) for n in open('sizes').read().split()]\n"
        "def stamp(box): return box.size, os.urandom(6).hex()\n"
    )
    submit = """
        import flexiq_mp as fq, shapes
        workflow = fq.Workflow("boxes").step("boxes", shapes.boxes)
        workflow.fan_out("stamp", shapes.stamp, after="boxes")
        fq.Client("jobs.db").submit_workflow(workflow, run_id="job")
    """

    def served(sizes):
        write(sizes=sizes)
        run_script(submit)
        subprocess.run(
            [sys.executable, "-m", "flexiq_mp", "worker", "--store", "jobs.db", "--drain"],
            check=True,
        )
        with fq.Client("jobs.db") as client:
            return client.run("job").result()

    first = served("1 2")
    new, *kept = served("3 2 1")
    assert new[0] == 3 and kept == first[::-1]
