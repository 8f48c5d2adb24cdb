"""Files of rows in every text format, with workers that cut the files themselves."""

import csv
import gzip
import json
import operator
import os
import random
from pathlib import Path

import pytest
from support import KILLED, note, notes, posix_only, run_script, wait_for_file

import flexiq_mp as fq
from flexiq_mp._formats.files import ranges, text_reader
from flexiq_mp._formats.jsonl import rows as json_rows
from flexiq_mp._formats.rows.source import RowSource
from flexiq_mp._model.records import INPUT_FORM

SUFFIXES = ["csv", "jsonl"]
NOTES = ["plain", "a, b", 'a "b"', "two\nlines", '",\n"', "é\r\n"]


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(text_reader, "RANGE_SIZE", 2_000)


def table(count, start=0):
    return [{"id": str(n), "note": NOTES[n % 6]} for n in range(start, start + count)]


def write(path, rows):
    opener = gzip.open if path.endswith(".gz") else open
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        if ".jsonl" in path:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if ".tsv" in path else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize("source", ["in.csv", "in.tsv", "in.jsonl", "in.jsonl.gz"])
def test_every_pairing_keeps_the_rows(source):
    write(source, rows := table(1_000))
    for target in "out.csv", "out.tsv.gz", "out.ndjson":
        assert fq.map_rows(dict, source, target) == fq.RowsReport(1_000, 1_000)
        assert list(fq.rows(target)) == rows


@pytest.mark.parametrize("mark", ",\t")
def test_workers_cut_any_text_as_the_caller_does(mark, monkeypatch, capfd):
    dice = random.Random(mark)
    cells = ["a", "", '"q"', '"x\ny"', '"\n"', f'"{mark}\r\n"""', '5"', '"stray', '"a" b', ' "p" ']
    for _ in range(4):
        some = dice.sample(cells, 5)
        lines = [mark.join(dice.choices(some, k=dice.randint(1, 3))) for _ in range(1_500)]
        text = f"a{mark}b\n" + f"1{mark}2\n" * 300 + "\n".join(lines) + "\n"
        Path("in.txt").write_bytes(text.encode())
        found = []
        for min_ranges, workers in (1 << 40, 0), (0, 2):
            monkeypatch.setattr(text_reader, "MIN_RANGES", min_ranges)
            report = fq.map_csv(dict, "in.txt", "o.csv", on_error="collect", workers=workers)
            files = Path("o.csv").read_bytes(), Path("o.rejects.csv").read_bytes()
            found.append((report, files, capfd.readouterr().err))
        assert found[0] == found[1]


def test_scans_pass_the_throttle_and_leave_the_workers_as_they_were(monkeypatch):
    def refuse(*_):
        raise AssertionError("the caller read a range")

    monkeypatch.setattr(ranges.PlainFile, "text", refuse)
    monkeypatch.setattr("flexiq_mp._runs.scanning._PATIENCE_SECONDS", 30)

    def count_rows(row):
        os.environ["ROWS"] = str(int(os.environ.get("ROWS", 0)) + 1)
        return int(os.environ["ROWS"])

    rows = fq.rows(write("in.jsonl", table(2_000)))
    with fq.Executor(workers=1, throttle=fq.Throttle(1, 1, 100), initializer=int) as executor:
        assert fq.map(count_rows, rows, executor=executor) == list(range(1, 2_001))
        assert [parent.completed for parent in executor.stats().parents] == [2_000]


def test_reading_does_not_wait_for_busy_workers(monkeypatch):
    monkeypatch.setattr("flexiq_mp._runs.scanning._PATIENCE_SECONDS", 0.05)
    with fq.Executor(workers=1) as executor:
        executor.submit_map(lambda _: note("busy") and wait_for_file("go"), [0])
        wait_for_file("busy")
        run = executor.submit_map(dict, fq.rows(write("in.csv", table(2_000))))
        note("go")
        assert run.result() == table(2_000)


@pytest.mark.parametrize("on_error", ["skip", "collect"])
@pytest.mark.parametrize("target", ["out.csv", "out.jsonl", "out.parquet"])
def test_frequent_failures_leave_no_row_and_are_rejected_in_order(target, on_error):
    def fussy(row):
        if (number := int(row["id"])) % 7 in (3, 4):
            raise ValueError(number)
        return {**row, "id": number} if number % 11 else None

    good = [n for n in range(3_000) if n % 7 not in (3, 4)]
    report = fq.map_rows(fussy, write("in.csv", table(3_000)), target, on_error=on_error)
    assert [int(row["id"]) for row in fq.rows(target)] == [n for n in good if n % 11]
    assert report.rows_written == len([n for n in good if n % 11])
    failed = sorted(set(range(3_000)).difference(good))
    assert report.rows_rejected == len(failed)
    if on_error == "collect":
        assert [int(row["id"]) for row in fq.rows(report.rejects)] == failed
    else:
        assert [each.index for each in fq.last_run().failures()] == failed


def test_misfits_and_exceptions_are_rejected_in_the_order_of_their_rows():
    def convert(row):
        number = int(row["id"])
        return {"share": "n/a" if number % 5 == 4 else 1 / (number % 3 - 1)}

    report = fq.map_rows(convert, write("in.csv", table(900)), "out.parquet", on_error="collect")
    failed = [n for n in range(900) if n % 5 == 4 or n % 3 == 1]
    assert [int(row["id"]) for row in fq.rows(report.rejects)] == failed
    assert len(list(fq.rows("out.parquet"))) == report.rows_written == 900 - len(failed)


def test_a_pattern_gives_its_files_in_order_and_rejects_name_them():
    os.mkdir("in[1]")
    os.chdir("in[1]")
    write("b.jsonl", [{"id": 0, "line": "x"}, {"id": 4}])
    write("a.csv", [{"id": "2", "note": "two\nlines"}, {"id": "0", "note": "zero"}])
    with fq.Executor(workers=1) as executor:
        run = executor.submit_rows(
            lambda row: {"n": 4 // int(row["id"])}, "?.*", "out.tsv", on_error="collect"
        )
        assert run.result() == fq.RowsReport(4, 2, 2)
        places = [os.path.basename(failure.place) for failure in run.failures()]
    assert places == ["a.csv, line 4", "b.jsonl, line 1"]
    assert Path("out.tsv").read_bytes() == b"n\n2\n1\n"
    first, second = fq.rows("out.rejects.tsv")
    assert (first["note"], first["line"], second["line"], second["line_2"]) == (
        "zero",
        "4",
        "x",
        "1",
    )
    assert second["file"].endswith("b.jsonl")


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        ("none*.csv", "o.csv", {}, "No file matches"),
        (["in.csv", "none.csv"], "o.csv", {}, "none.csv: there is no such file"),
        ([], "o.csv", {}, "empty list"),
        ("in.txt", "o.csv", {}, "format="),
        (".", "o.csv", {}, "is a folder"),
        ("in.jsonl", "o.csv", {"format": "csv"}, "is JSON, not CSV"),
        ("in.csv", "o.csv", {"format": "xml"}, "format must be"),
        ("in.csv", "o.csv", {"target_format": "jsonl"}, "would be JSON Lines, not .csv"),
        ("in.jsonl", "o.json", {}, "would be JSON Lines, not .json"),
        ("in.jsonl", "o.csv", {"delimiter": ";"}, "delimiter does not apply to JSON Lines"),
        ("in.csv", "o.jsonl", {"columns": ["id"]}, "columns does not apply"),
        ("in.csv", "o.csv", {"usecols": ["ID", "x"]}, "no column 'x'; it has 'id', 'note'"),
        ("in.[cj]*", "in.jsonl", {}, "is one of the sources"),
    ],
)
def test_mistakes_are_named_before_any_row_runs(source, target, options, message):
    names = [write(name, table(2)) for name in ("in.csv", "in.jsonl", "in.txt")]
    with pytest.raises(fq.FlexiqError, match=message):
        fq.map_rows(lambda row: note("ran"), source, target, workers=0, **options)
    assert sorted(os.listdir()) == names


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("name\nLee, Ann\n", {"name": "Lee, Ann"}),
        ("a,b,c\td\n1,2,3\t4\n", {"a,b,c": "1,2,3", "d": "4"}),
        ("a,b\n1,2\n", {"a": "1", "b": "2"}),
    ],
)
def test_a_tsv_file_has_tabs_unless_its_header_has_another_delimiter(text, row):
    Path("in.tsv").write_text(text, encoding="utf-8")
    assert list(fq.rows("in.tsv")) == [row]


@posix_only("Windows resolves .. before links")
def test_a_path_may_go_up_from_a_link():
    os.makedirs("data/inner")
    os.symlink("data/inner", "link")
    write("data/in.csv", table(1_000))
    fq.map_rows(list, "link/../in.csv", "data/out.parquet", batch_size=300, workers=0)
    assert list(fq.rows("link/../out.parquet")) == table(1_000)
    with fq.Executor(workers=0) as executor:
        executor.submit_rows(dict, "link/../in.csv", "link/../copy.csv").result()
    assert list(fq.rows("data/copy.csv")) == table(1_000)


def test_reading_options():
    Path("in.txt").write_text('"a,b,c\n"x,y",2\n', encoding="utf-8")
    rows = fq.rows("in.txt", format="csv", quoting=False, usecols=["B", '"a'])
    assert list(rows) == list(rows) == [{"b": 'y"', '"a': '"x'}]
    write("in.jsonl", [{"a": 1, "b": 2}, {"b": 3}])
    assert list(fq.rows("in.jsonl", usecols=["a"])) == [{"a": 1}, {}]
    fq.map_csv(dict, write("in.csv", table(1)), "o.txt", usecols=["id"], target_format="jsonl")
    assert Path("o.txt").read_bytes() == b'{"id":"0"}\n'


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_calls_and_producers_take_rows(suffix):
    def number(row):
        return int(row["id"])

    rows, total = fq.rows(write(f"in.{suffix}", table(2_000))), sum(range(2_000))
    assert fq.map(dict, rows) == list(fq.imap(dict, rows)) == table(2_000)
    assert fq.reduce(number, rows, operator.add) == total
    workflow = (
        fq.Workflow("sum")
        .step("rows", fq.rows, args=(f"*.{suffix}",))
        .fan_out("numbers", number, after="rows", max_children=None)
        .fan_in("total", sum, after="numbers")
    )
    with fq.Executor(workers=1) as executor:
        assert executor.submit_workflow(workflow, run_id="w").result() == total
        write(f"in.{suffix}", table(2_001))
        assert executor.submit_workflow(workflow, run_id="w").result() == total + 2_000


def test_a_failed_map_names_the_line_and_a_retry_reads_the_rest():
    rows = fq.rows(write("in.jsonl", table(5_000)))
    with pytest.raises(ZeroDivisionError) as caught:
        list(fq.imap(lambda row: 1 / (int(row["id"]) - 1), rows, store="s.db"))
    assert "in.jsonl, line 2" in caught.value.__notes__[-1]
    assert fq.last_run().failures()[0].item == table(2)[1]
    results = fq.last_run().retry(lambda row: 1 / (int(row["id"]) - 1 or 1)).result()
    assert results == [1 / (n - 1 or 1) for n in range(5_000)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_batches_hold_no_blank_or_broken_row(suffix):
    def sizes(rows):
        return [{"id": row["id"], "size": len(rows)} for row in rows]

    with open(source := write(f"in.{suffix}", table(1_000)), "a", encoding="utf-8") as file:
        file.write("\n\n1,2,3\n")
    report = fq.map_rows(sizes, source, f"o.{suffix}", batch_size=100, on_error="skip")
    assert report == fq.RowsReport(1_001, 1_000, rows_rejected=1, rows_blank=2)
    found = [(int(row["id"]), int(row["size"])) for row in fq.rows(f"o.{suffix}")]
    assert found == [(n, 100) for n in range(1_000)]


def test_a_batch_parses_each_row_once(monkeypatch):
    decode, parsed = json_rows._decoder(), []
    monkeypatch.setattr(json_rows, "_decoder", lambda: lambda x: parsed.append(x) or decode(x))
    fq.map_rows(list, write("in.jsonl", table(10)), "out.csv", batch_size=4, workers=0)
    assert len(parsed) == 10 and list(fq.rows("out.csv")) == table(10)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_edited_row_reruns_one_row(suffix):
    def task(row):
        note("ran", row["id"])
        return {"share": 1 / (int(row["id"]) - 900), **row}

    def rerun():
        Path("ran").write_bytes(b"")
        fq.map_rows(task, source, "out.jsonl", run_id="r", on_error="collect")
        (rejected,) = fq.rows("out.rejects.jsonl")
        assert [row["note"] for row in fq.rows("out.jsonl")] == [
            row["note"] for row in rows if row["id"] != "900"
        ]
        return set(notes("ran")) - {"900"}, rejected["line"]

    source = write(f"in.{suffix}", rows := table(1_000))
    _, line = rerun()
    rows[500]["note"] += " and more"
    write(source, rows)
    assert rerun() == ({"500"}, line)
    rows.insert(0, {"id": "-1", "note": ""})
    write(source, rows)
    assert rerun() == ({"-1"}, line + 1)
    marker = b'{"id": "899"' if suffix == "jsonl" else b"899,"
    Path(source).write_bytes(Path(source).read_bytes().replace(marker, b"\n" + marker))
    assert rerun() == (set(), line + 2)


def test_rows_match_across_files_but_not_across_headers():
    def task(row):
        return note("ran") and dict(row)

    write("b.csv", [{"x": "1", "y": "2"}])
    fq.map(task, fq.rows("*.csv"), run_id="r")
    write("a.csv", [{"y": "1", "x": "2"}])
    assert fq.map(task, fq.rows("*.csv"), run_id="r") == [
        {"y": "1", "x": "2"},
        {"x": "1", "y": "2"},
    ]
    assert len(notes("ran")) == 2


def test_a_change_to_rows_that_were_never_read_is_an_error_on_request():
    def call():
        fq.map_rows(lambda row: 1 / 0, "in.csv", "o.csv", run_id="r", on_change="error", workers=0)

    write("in.csv", table(5_000))
    with pytest.raises(ZeroDivisionError):
        call()
    write("in.csv", table(5_001))
    with pytest.raises(fq.RunMismatchError, match="the input file changed"):
        call()


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl.gz"])
def test_a_file_that_changes_while_it_is_read_stops_the_job(name, monkeypatch):
    def task(row):
        if row["id"] == "0":
            with open(name, "ab") as file:
                file.write(b"\0")
        return row

    monkeypatch.setattr(text_reader, "CHUNK_SIZE", 2_000)
    with pytest.raises(fq.RowsError, match="changed while it was read"):
        fq.map_rows(task, write(name, table(5_000)), "out.csv", workers=0)
    assert not os.path.exists("out.csv")


JOB = """
    import os, sys
    import flexiq_mp as fq
    from flexiq_mp._formats.files import text_reader
    from support import kill, note, parent_pid, wait_until

    def task(row):
        number = int(row["id"])
        if number == 2_500 and os.environ.get("KILL"):
            wait_until(lambda: fq.Client().run("r").status().node("task[1]").state == "completed")
            kill(parent_pid())
            kill()
        if number == 1:
            note("second")
        return {"share": 1 / (number % 777), **row}

    text_reader.RANGE_SIZE = 5_000
    fq.map_rows(task, "in.jsonl", "cut.jsonl.gz", on_error="collect", run_id="r", workers=2)
"""


def test_a_killed_job_resumes_to_the_same_bytes():
    def task(row):
        return {"share": 1 / (int(row["id"]) % 777), **row}

    fq.map_rows(task, write("in.jsonl", table(3_000)), "whole.jsonl.gz", on_error="collect")
    run_script(JOB, env={"KILL": "1"}, code=KILLED)
    assert not os.path.exists("cut.jsonl.gz")
    run_script(JOB)
    assert len(notes("second")) == 1
    for ending in ".jsonl.gz", ".rejects.jsonl.gz":
        assert Path("cut" + ending).read_bytes() == Path("whole" + ending).read_bytes()


def test_a_run_of_format_1_keeps_its_blank_rows_as_items(monkeypatch):
    def task(row):
        note("ran", row["id"])
        assert row["id"] != "2" or os.path.exists("mended")
        return {"draw": random.random(), **row}

    def call(**options):
        return fq.map_csv(task, "in.csv", "out.csv", seed=1, run_id="r", workers=0, **options)

    def as_in_format_1(source, *args, **options):
        create(source, *args, **options)
        source.follow({INPUT_FORM: {"the header": "", **source._fingerprint[INPUT_FORM]}})

    Path("in.csv").write_bytes(b"id,x\n\n1,a\n,\n2\n")
    create = RowSource.__init__
    with monkeypatch.context() as patch:
        patch.setattr(RowSource, "__init__", as_in_format_1)
        call(on_error="collect")
    first = Path("out.csv").read_bytes()
    assert [(each.index, each.place) for each in fq.last_run().failures()] == [
        (3, "in.csv, line 5")
    ]
    note("mended")
    assert call(on_change="keep") == fq.CsvReport(2, 2, rows_blank=2, rows_padded=1)
    assert Path("out.csv").read_bytes().startswith(first) and notes("ran") == ["1", "2", "2"]


async def awaited(value):
    return value


@pytest.mark.parametrize("source", ["csv", "parquet"])
@pytest.mark.parametrize("target", ["csv", "jsonl", "parquet"])
def test_a_lambda_may_return_a_generator_or_a_coroutine(source, target):
    def fn(row):
        return (
            (row for _ in "ab")
            if row["n"] == "two"
            else awaited(row if row["n"] == "one" else None)
        )

    Path("rows.csv").write_text("n\none\ntwo\nnone\n")
    fq.map_rows(dict, "rows.csv", f"in.{source}", workers=0)
    fq.map_rows(fn, f"in.{source}", f"out.{target}", workers=0)
    assert [row["n"] for row in fq.rows(f"out.{target}")] == ["one", "two", "two"]
    assert list(fq.imap_csv(fn, "rows.csv", workers=0)) == [{"n": "one"}, [{"n": "two"}] * 2, None]
