import gzip
import json
import os
import pickle
import sys
from contextlib import closing

import pytest

from flexiq_mp._formats.csv.reading import CsvReader
from flexiq_mp._formats.csv.rows import CsvRows
from flexiq_mp._formats.files import text_reader
from flexiq_mp._formats.files.contracts import scan_here
from flexiq_mp.errors import CsvError, OptionError

PEOPLE = [{"name": "Ann", "age": "07"}, {"name": "Bo", "age": "31"}]


@pytest.mark.parametrize(
    "text",
    [
        "name,age\nAnn,07\nBo,31",
        "\ufeffname;age\r\nAnn;07\r\nBo;31\r\n",
        "name\tage\rAnn\t07\rBo\t31\r",
        "name|age\r\r\nAnn|07\r\r\nBo|31\r\r\n",
        "sep=:\nname:age\nAnn:07\nBo:31\n",
        ' name , "age" \n "Ann" , 07\nBo ,31 \n',
        "\n,\nname,age\n\nAnn,07\n , \nBo,31\n,\n",
        "name,age,,\nAnn,07,,\nBo,31,,\n",
        "name,age\nAnn,07,\nBo,31,\n",
        "Staff\nname,age\nAnn,07\nBo,31\n",
        "Staff;\n;\nname;age\nAnn;07\nBo;31\n",
        "Staff, by age\nname;age\nAnn;07\nBo;31\n",
        "Staff, by age\n\nname,age\nAnn,07\nBo,31\n",
        "# Made on Monday, late\n# Source: payroll\nname,age\nAnn,07\nBo,31\n",
    ],
)
def test_one_table_saved_in_many_ways(read, text):
    assert read(text) == PEOPLE


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("a, in kg;b\n1,5;2\n", [{"a, in kg": "1,5", "b": "2"}]),
        (
            "id,tags\n1,a|b|c\n2,d|e|f\n",
            [{"id": "1", "tags": "a|b|c"}, {"id": "2", "tags": "d|e|f"}],
        ),
        ("kg\n1,5\n2,5\n3\n", [{"kg": "1,5"}, {"kg": "2,5"}, {"kg": "3"}]),
        ("who\nAnn\nLee, Bo\nCy\n", [{"who": "Ann"}, {"who": "Lee, Bo"}, {"who": "Cy"}]),
        ("who\n\nAnn\nBo\n", [{"who": "Ann"}, {"who": "Bo"}]),
        ("Weights\n\nkg\n1\n2\n", [{"kg": "1"}, {"kg": "2"}]),
        (
            'a,b\n5" disk,x\n3" disk,"y\nz"\n',
            [{"a": '5" disk', "b": "x"}, {"a": '3" disk', "b": "y\nz"}],
        ),
        ("a,b,c\n1\n", [{"a": "1", "b": "", "c": ""}]),
        ("a,a,,a_2\n1,2,3,4\n", [{"a": "1", "a_3": "2", "column_3": "3", "a_2": "4"}]),
        (",a\n0,1\n", [{"column_1": "0", "a": "1"}]),
        ("a,b,\n1,2,x\n", [{"a": "1", "b": "2", "column_3": "x"}]),
        ("Sales\nland,2023\nPeru,5\n", [{"land": "Peru", "2023": "5"}]),
    ],
)
def test_rows(read, text, rows):
    assert read(text) == rows


def test_a_preamble_is_skipped_with_a_notice(save):
    text = "Account,Main\nBalance,6.66\n\nHistory\ndate,what,sum\n1/2/2024,tea,3\n"
    with closing(CsvReader(str(save(text)))) as reader:
        assert json.loads(json.dumps(reader.layout))["columns"] == ["date", "what", "sum"]
        assert reader.notices == [f"{reader.name}: skipped 3 title lines; the header is line 5."]
        assert [piece.line for piece in reader.pieces(scan_here)] == [6]
        assert reader.fraction_read() == 1


def test_notes_below_a_short_table_do_not_hide_it(read):
    assert read("Staff\nname,age\nAnn,07\n\nNotes\nFirst\nSecond\n")[0] == PEOPLE[0]


def test_options(read):
    assert read('"junk\nname,age\nAnn,07\nBo,31', skip_rows=1) == PEOPLE
    assert read("Ann;07\nBo;31", header=["name", "age"]) == PEOPLE
    assert read("1,5;2,5", header=False) == [{"column_1": "1,5", "column_2": "2,5"}]
    assert read("a, b\n1 , 2", trim=False) == [{"a": "1 ", " b": " 2"}]
    assert read("a\tb\né\t2".encode("utf-16"), encoding="utf-16") == [{"a": "é", "b": "2"}]
    assert read(gzip.compress(b"name,age\nAnn,07\nBo,31"), "in.csv.gz") == PEOPLE


def test_cells_longer_than_the_sample(read):
    cell = "line, one\n" * 150_000
    assert read(f'a,b\n1,"{cell}"\n2,x') == [{"a": "1", "b": cell}, {"a": "2", "b": "x"}]
    assert read(f'1;"{cell}"', header=False) == [{"column_1": "1", "column_2": cell}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,2\n"x\ny","open\n3,4', r"in\.csv, line 4: a quote"),
        (b"a,b\n\xe9,2\n", r"in\.csv is not utf-8-sig text.*encoding="),
        (b"a,b\n" + b"1,2\n" * 5000 + b"\xe9,2\n", "encoding="),
        ("a,b\n1,2".encode("utf-16-le"), "encoding="),
        (b"PK\x03\x04rest", "workbook"),
        (b"\xd0\xcf\x11\xe0rest", "workbook"),
        ("who\nLee, Bo\nKim, Jo\n", "skip_rows=0"),
        ("Report\n1,2,3\n4,5,6\n", "skip_rows=1"),
        ("a,b;c\nd,e;f\n", "delimiter="),
        ("a,b\n1,2,3\n", "3 values for 2 columns; left over: '3'"),
        ("a,b\nx,y\nx,y,z\n", "3 values for 2 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_content_is_explained(read, content, message):
    with pytest.raises(CsvError, match=message):
        read(content)


def test_bad_files_are_explained(read, tmp_path, monkeypatch):
    with pytest.raises(CsvError, match=r"none\.csv: No such file"):
        CsvReader("none.csv")
    with pytest.raises(CsvError, match="is a folder"):
        CsvReader(str(tmp_path))
    with pytest.raises(CsvError, match=r"Cannot read .*cut\.gz"):
        read(gzip.compress(b"a,b\n1,2\n")[:-9], "cut.gz")
    monkeypatch.setattr(text_reader, "MAX_RECORD_SIZE", 300_000)
    with pytest.raises(CsvError, match="line 2: the record is longer than"):
        read('a,b\n1,"' + "x\n" * 1_000_000)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("delimiter", ";;"),
        ("delimiter", '"'),
        ("encoding", "hex"),
        ("encoding", None),
        ("skip_rows", -1),
        ("skip_rows", True),
        ("header", "a,b"),
        ("header", 0),
        ("header", ["a", "a"]),
        ("trim", "no"),
    ],
)
def test_bad_options_are_named(read, option, value):
    with pytest.raises(OptionError, match=f"^{option} "):
        read("a,b\n", **{option: value})


def test_a_slow_pipe_holds_nothing_back(monkeypatch):
    read_end, write_end = os.pipe()
    with open(read_end) as stdin, open(write_end, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write(b"a,b\n1,2\n")
        with closing(CsvReader("-")) as reader:
            records = (record for rows, _ in reader.pieces(scan_here) for record in rows.records)
            assert next(records) == "1,2"
            pipe.write(b'3,4\n"5\n",6\n7,')
            assert [next(records), next(records)] == ["3,4", '"5\n",6']
            pipe.close()
            assert list(records) == ["7,"]
            assert reader.fraction_read() is None


def test_a_row_is_a_dict_that_forgives_letter_case(read):
    (row,) = read("Name,NAME,Age\na,b,1")
    assert (row["NAME"], row["name"], row.get("age"), row.get("x", 5)) == ("b", "a", "1", 5)
    assert ("aGe" in row, "x" in row, 3 in row) == (True, False, False)
    with pytest.raises(KeyError, match="no column 'x'; the columns are 'Name', 'NAME', 'Age'"):
        row["x"]
    assert b"flexiq" not in pickle.dumps(row)
    assert pickle.loads(pickle.dumps(row)) == row


def test_any_record_has_a_row_to_show():
    rows = CsvRows({"delimiter": ",", "trim": True, "columns": ["a", "b"]}, ["1", "1,2,3"])
    assert list(rows) == [{"a": "1", "b": ""}, {"a": "1", "b": "2"}]
