import bz2
import csv
import enum
import gzip
import json
import lzma
import os
import random
from contextlib import closing

import pytest
from support import IS_WINDOWS, KILLED, posix_only, run_script

import flexiq_mp as fq
from flexiq_mp import CsvReport
from flexiq_mp._formats.csv.adapter import RowTask
from flexiq_mp._formats.csv.formatting import format_line
from flexiq_mp._formats.csv.formulas import is_formula
from flexiq_mp._formats.csv.outputs import RowMeta, decode_meta, encode_meta, encode_options
from flexiq_mp._formats.csv.rows import CsvRows
from flexiq_mp._formats.csv.writing import CsvWriter
from flexiq_mp._formats.files.output import Target
from flexiq_mp.errors import CsvError, OptionError


def rows_in(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def outputs(records, delimiter=","):
    """What a worker makes of these records of two cells, if the function changes nothing."""
    layout = {"delimiter": delimiter, "trim": True, "columns": ["a", "b"]}
    task = RowTask(dict, encode_options(delimiter, None, True))
    arguments, call = task.prepare(CsvRows(layout, records))
    return list(map(call, arguments))


def returning(*results):
    """A function, and a file whose rows make it return these."""
    text = "n\n" + "".join(f"{n}\n" for n in range(len(results)))
    return (lambda row: results[int(row["n"])]), text


def test_counts(convert, tmp_path):
    report = convert(lambda row: row | {"c": 1 / int(row["a"])}, "a,b\n1,x\n\n0,y\n2\n")
    assert report == CsvReport(3, 2, 1, 1, 1)
    assert (tmp_path / "out.csv").read_text() == "a,b,c\n1,x,1.0\n2,,0.5\n"
    assert repr(CsvReport(3, 0)) == "CsvReport(rows_read=3, rows_written=0)"


def test_results_are_fitted_to_the_first_keys(convert, tmp_path):
    results = [
        None,
        {},
        [{"a": 1}, {"b": None}],
        {"b": 'x,"\n', "a": ""},
        {"c": 1},
        {"b": ""},
        [{"b": 2}, {"b": 3}],
    ]
    assert convert(*returning(*results)) == CsvReport(7, 6, 1)
    assert rows_in(tmp_path / "out.csv") == [
        ["a", "b"], ["1", ""], ["", ""], ["", 'x,"\n'], ["", ""], ["", "2"], ["", "3"],
    ]  # fmt: skip
    (_, (cell, line, error)) = rows_in(tmp_path / "out.rejects.csv")
    assert (cell, line) == ("4", "6")
    assert "the result has 'c', but the output's columns are 'a', 'b'" in error


def test_given_columns_and_tabs(convert, tmp_path):
    report = convert(*returning({"a": "x,y"}, {"z": 1}), "out.tsv", columns=["b", "a"])
    assert (tmp_path / "out.tsv").read_text() == "b\ta\n\tx,y\n"
    assert report.rows_rejected == 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (5, "a dict, a list of dicts or None, not int"),
        (["x"], "not a list holding str"),
        ({1: "", "1": "x"}, "two columns one name"),
        ({"a": "\ud800"}, "UnicodeEncodeError"),
        ({"\ud800": "a"}, "UnicodeEncodeError"),
    ],
)
def test_a_bad_result_fails_as_its_row(convert, tmp_path, result, message):
    convert(*returning(result, result, {"a": 1}))
    assert [message in row[2] for row in rows_in(tmp_path / "out.rejects.csv")[1:]] == [True] * 2
    assert rows_in(tmp_path / "out.csv") == [["a"], ["1"]]


def test_unusual_values(convert, tmp_path):
    class Unknown:
        def __eq__(self, other):
            raise TypeError

        def __str__(self):
            return "?"

    colour = enum.Enum("Colour", {"RED": "red"}, type=str)
    convert(*returning({"n": Unknown()}, {"n": colour.RED}, {"n": ""}))
    assert (tmp_path / "out.csv").read_text() == 'n\n?\nred\n""\n'


@pytest.mark.parametrize(
    "text",
    [
        *["=1+1", "\t=A1", "\r=A1", "\n+A1", "\0=A1", "@SUM(A1)", "-2+log10(5)", '+T ("x")'],
        *["+cmd|' /C calc'!A0", "-[b.xlsx]S!A1", "+SUM (A1:A9)", "- sum (a1:a9)", "@SUM (1,2)"],
        *["+A1&B1", "-A1", "+$A$1", "- A1 * rate", "@A1+1", "-2+3", "+1*2", '+"a"&"b"', "+NOW ()"],
        *["\uff1d1+1", "\uff0bA1", "\uff0d2+3", "\uff20SUM\uff08A1\uff09", '=1+2";=1+2'],
    ],
)
def test_formulas_are_escaped(text):
    line, count = format_line([text], ",", escape=True)
    assert (next(csv.reader([line])), count) == (["'" + text], 1)


@pytest.mark.parametrize(
    "text",
    [
        *[
            "-5",
            "-1e5",
            "-1E+5",
            "-5%",
            "-$5.20",
            "-1+2j",
            "-inf",
            "\uff0d5",
            "-05:00",
            "+/-5",
            "-",
        ],
        *["+1 (555) 010-0199", "+44(0)20", "+1-555-010-0199 x12", "+49 30/1234", "+1.555.0100"],
        *[
            "@ann",
            "@bob1",
            "@ann hi!",
            "@ann (admin)",
            "- tea (hot)",
            "a=b",
            "--force",
            "+1 agreed",
        ],
        *["- vitamin (B12)", "- Q1 & Q2 results", "-rock&roll", "+ more"],
    ],
)
def test_numbers_phones_and_handles_are_not(text):
    assert format_line([text], ",", escape=True) == (text + "\n", 0)


@pytest.mark.parametrize("mark", ",\t")
def test_no_shortcut_lets_a_formula_through(mark):
    dice = random.Random(mark)
    pieces = [*'--++@*& \t\n\0,;"%/.', "\uff0b", "1", "1", "A1", "A1", "x"]
    for _ in range(1_000):
        cells = ["".join(dice.choices(pieces, k=dice.randint(1, 4))) for _ in range(2)]
        record = format_line(cells, mark, escape=False)[0][:-1]
        written = outputs([record], mark)[0][1].decode()
        expected = ["'" + cell if is_formula(cell) else cell for cell in cells]
        assert next(csv.reader([written], delimiter=mark)) == expected


def test_a_formula_after_another_separator_stays_inside_its_cell():
    assert format_line(["a;=1+1", "b;-5", None], ",", escape=True) == ('"a;=1+1",b;-5,\n', 0)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_output_reads_back_as_it_was_written(convert, read, tmp_path, name):
    dice = random.Random(name)
    pieces = [*'"",;|\t\n\r#  ', "\xa0", "a", "b", "1", "# "]

    def text():
        return "".join(dice.choices(pieces, k=dice.randint(0, 4)))

    for _ in range(60):
        keys = [f"{text()}{letter}{text()}" for letter in "xyz"[: dice.randint(1, 3)]]
        rows = [{key: text() for key in keys} | {keys[-1]: text() + "v"} for _ in range(3)]
        convert(*returning(*rows), name)
        assert read((tmp_path / name).read_bytes(), "back") == rows


def test_outputs_of_the_first_release_are_written_by_todays_rules(save, tmp_path):
    old = json.dumps([["a", "b"], 1, 2, 0, 0, 1]), b' x ,+A1\n\'=1,"y,""\n"\n'
    nothing = json.dumps([[], 0, 0, 1, 0, 0]), b""
    with closing(Target("out.csv")) as target:
        writer = CsvWriter(target, encode_options(",", None, True))
        writer.write([old, nothing, *outputs(["1,2"])])
        target.commit()
    assert (writer.rows_written, writer.cells_escaped) == (3, 2)
    assert (tmp_path / "out.csv").read_text() == 'a,b\n" x ",\'+A1\n\'=1,"y,""\n"\n1,2\n'


@pytest.mark.parametrize(("suffix", "library"), [(".bz2", bz2), (".XZ", lzma)])
def test_other_compressions_both_ways(convert, read, tmp_path, suffix, library):
    convert(dict, "a,b\n1,2\n", name := "out.tsv" + suffix)
    data = (tmp_path / name).read_bytes()
    assert library.decompress(data) == b"a\tb\n1\t2\n"
    assert read(data, name) == [{"a": "1", "b": "2"}]
    for damaged in (data[:-9], b"a,b\n1,2\n" * 9):
        with pytest.raises(CsvError, match="Cannot read"):
            read(damaged, name)
    with pytest.raises(CsvError, match="is compressed"):
        read(data, "plain.csv")


@pytest.mark.parametrize("name", ["b.xlsx", "b.JSON", "b.json.gz", "b.csv.zst", "b.csv.gz.gz"])
def test_another_formats_name_is_refused(convert, tmp_path, name):
    for options in ({"target": name}, {"rejects": tmp_path / name}):
        with pytest.raises(CsvError, match="would be CSV, not"):
            convert(dict, "a,b\n1,2\n", **options)
    assert os.listdir(tmp_path) == ["in.csv"]


def test_each_target_has_rejects_of_its_own(convert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    targets = ["out.csv", "out.tsv", "out", "out.csv.gz", "out.tsv.csv", "out.txt", "-", "-"]
    paths = [convert(int, f"a,b\n{n},x\n", name).rejects for n, name in enumerate(targets)]
    assert [os.path.basename(path) for path in paths[:2]] == ["out.rejects.csv", "out.rejects.tsv"]
    for name in ("out.dat", "out.tsv.gz", "-"):
        convert(dict, "a,b\n1,2\n", name)
    for n, path in enumerate(paths):
        assert [row["a"] for row in fq.rows(path, format="csv")] == [str(n)]


def test_escapes_are_counted_and_optional(convert, tmp_path, capfd):
    convert(lambda row: row, "=a,b\n=1,=2\n")
    assert "before 3 cells" in capfd.readouterr().err
    assert (tmp_path / "out.csv").read_text() == "'=a,b\n'=1,'=2\n"
    convert(lambda row: row, "a,line\n=1,x\n=2,y,z\n=3,x", escape_formulas=False)
    assert (tmp_path / "out.csv").read_text() == "a,line\n=1,x\n=3,x\n"
    header, row = rows_in(tmp_path / "out.rejects.csv")
    assert (header, row[:3]) == (["a", "line", "line_2", "error"], ["'=2", "y", "3"])


def test_outputs_hold_only_builtin_values():
    assert {tuple(map(type, output)) for output in outputs(["1,2", "1", "=1,2"])} == {(str, bytes)}


def test_gzip_is_the_same_every_time(convert, tmp_path):
    convert(dict, "a,b\n1,2\n", "out.csv.gz")
    convert(dict, "a,b\n1,2\n", "other.csv.gz")
    data = (tmp_path / "out.csv.gz").read_bytes()
    assert gzip.decompress(data) == b"a,b\n1,2\n"
    assert data == (tmp_path / "other.csv.gz").read_bytes()
    assert data[4:8] == bytes(4)


def test_standard_output(convert, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    convert(dict, "a;b\n1;2\n", "-")
    assert capfd.readouterr().out == "a,b\n1,2\n"
    assert os.listdir(tmp_path) == ["in.csv"]


@posix_only("Windows has no permission bits, and its symbolic links need a privilege")
@pytest.mark.parametrize("can_link", [True, False])
def test_a_replaced_target_keeps_its_link_and_mode(convert, save, tmp_path, monkeypatch, can_link):
    if not can_link:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # which is refused
    real = save("old", "real.csv")
    real.chmod(0o640)
    (tmp_path / "out.csv").symlink_to(real)
    save("old", "out.rejects.csv")
    convert(dict, "a,b\n1,2\n")
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("a,b\n1,2\n", 0o640)
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "out.csv", "real.csv"]


def test_a_clean_run_replaces_the_target_and_old_rejects(convert, save, tmp_path):
    target, _ = save("old", "out.csv"), save("old", "out.rejects.csv")
    convert(dict, "a,b\n1,2\n")
    assert target.read_bytes() == b"a,b\n1,2\n"
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "out.csv"]


def test_a_failed_run_changes_nothing(convert, save, tmp_path):
    save("old", "out.csv")
    with pytest.raises(CsvError, match="never closed"):
        convert(dict, 'a,b\n"1",2\n1,2,3\n"')
    assert (tmp_path / "out.csv").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "out.csv"]


def test_a_killed_run_leaves_nothing(save, tmp_path):
    save("a,b\n1,2\n")
    script = """
import flexiq_mp as fq
from support import kill
fq.map_csv(lambda row: kill(), "in.csv", "out.csv", columns=["a" * 100_000], workers=0)
"""
    run_script(script, code=KILLED)
    assert sorted(os.listdir(tmp_path)) == ["in.csv", "script.py"]


def test_bad_targets_are_refused_at_the_start(save, tmp_path):
    source = save("a,b\n")
    (os.link if IS_WINDOWS else os.symlink)(source, tmp_path / "soft.csv")  # for lack of privilege
    (tmp_path / "hard.csv").hardlink_to(source)
    out = tmp_path / "out.csv"
    for path, rejects, message in [
        (source, None, "is the source"),
        (tmp_path / "soft.csv", None, "is the source"),
        (tmp_path / "hard.csv", None, "is the source"),
        (out, source, "is the source"),
        (out, out, "both"),
        (tmp_path, None, "names a folder"),
        (tmp_path / "no" / "out.csv", None, "there is no folder"),
        (out, tmp_path / "no" / "bad.csv", "there is no folder"),
    ]:
        with pytest.raises(CsvError, match=message):
            fq.map_csv(dict, source, path, rejects=rejects, on_error="collect")
    with pytest.raises(OptionError, match=r"^columns "):
        fq.map_csv(dict, source, out, columns="a")


def test_rejects_given_as_the_source_are_not_removed(save, tmp_path):
    source = save("a,b\n", "out.rejects.csv")
    fq.map_csv(dict, source, "out.csv", workers=0)
    assert source.exists()


def test_the_stored_forms_of_options_and_metadata_do_not_change():
    options = encode_options(",", None, True)
    assert repr(options) == "{'delimiter': ',', 'columns': None, 'escape_formulas': True}"
    meta = RowMeta(("a",), written=2, escaped=5, rules=6)
    assert encode_meta(meta) == '[["a"], 1, 2, 0, 0, 5, 6]'
    assert decode_meta('[["a"], 1, 2, 3, 4, 5, 6]') == meta
    assert decode_meta('[["a"], 1, 2, 3, 4, 5]') == meta._replace(rules=0)
