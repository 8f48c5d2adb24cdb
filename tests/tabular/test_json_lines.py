"""JSON Lines in one process, against the `json` module."""

import dataclasses
import datetime
import enum
import gzip
import json
import math
import pathlib
import random
import struct
import sys
import uuid
from decimal import Decimal

import numpy as np
import pytest

import flexiq_mp as fq
from flexiq_mp._formats.files import text_reader
from flexiq_mp._formats.jsonl.rows import MAX_DEPTH


def random_value(dice, depth=0):
    kind = dice.randrange(8 if depth < 3 else 6)
    if kind == 0:
        return dice.choice([None, True, False, math.nan, math.inf, -math.inf, -0.0, 1e16, 5e-324])
    if kind == 1:
        return dice.choice([1, -1]) * (2 ** dice.choice([53, 63, 64, 200]) + dice.randint(-2, 2))
    if kind == 2:
        return dice.randint(-(10 ** dice.randint(0, 25)), 10 ** dice.randint(0, 25))
    if kind == 3:
        return struct.unpack("d", dice.randbytes(8))[0]
    if kind < 6:
        return random_text(dice)
    return [random_value(dice, depth + 1)] * 2 if kind == 6 else random_row(dice, depth + 1)


def random_text(dice):
    pieces = [*'a"\\\n\r\0 {é\u2028\x85😀', "null", "\ud800 ", " \udc00"]
    return "".join(dice.choices(pieces, k=dice.randint(0, 3)))


def random_row(dice, depth=0):
    return {random_text(dice): random_value(dice, depth) for _ in range(dice.randint(1, 3))}


def objects_in(path):
    return [json.loads(line) for line in pathlib.Path(path).read_bytes().splitlines()]


def copy(source, target="out.jsonl", fn=dict, **options):
    return fq.map_rows(fn, source, target, on_error="collect", workers=0, **options)


def test_values_are_read_and_written_as_by_the_json_module(save):
    dice = random.Random(1)
    rows = [random_row(dice) for _ in range(1_500)]
    path = save("".join(json.dumps(row) + "\n" for row in rows), "in.jsonl")
    assert repr(list(fq.rows(path))) == repr(rows)
    assert copy(path) == fq.RowsReport(1_500, 1_500)
    assert repr(objects_in("out.jsonl")) == repr(rows)


def test_unusual_spellings_are_read_as_by_the_json_module(save):
    lines = ['{"a":1,"b":2,"a":3}', '{"a":1e999}', '{"a":-0,"b":1E5}', ' {"\\u0061":1.10}\t', "{}"]
    path = save("\n".join(lines), "in.json")
    assert repr(list(fq.rows(path))) == repr(list(map(json.loads, lines)))


@pytest.mark.parametrize("way", ["turns", "ranges", "gzip"])
def test_rows_and_lines_do_not_depend_on_the_cut(save, cut_at, way):
    dice = random.Random(way)
    for _ in range(60):
        lines = dice.choices(['{"é":"😀\u2028"}', '{"n":1}', ' {"n":[]}', "", " \t"], k=12)
        text = "".join(line + dice.choice(["\n", "\n", "\r\n", " \r"]) for line in lines)
        data = (dice.choice(["", "\ufeff"]) + text.replace(" \r\n", " \n\n") + "{bad").encode()
        path = save(gzip.compress(data), "a.jsonl.gz") if way == "gzip" else save(data, "a.jsonl")
        cut_at(dice.choice([1, 2, 3, 7, 20, 50]), by_ranges=way == "ranges")
        found = []
        with pytest.raises(fq.RowsError, match=r"a\.jsonl\S*, line 13: the line is not valid JSON"):
            found += fq.rows(path)
        assert found == [json.loads(line) for line in lines if line.strip()]


def test_a_bad_line_fails_alone(save):
    def nested(depth):
        return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    bad = {
        b"[1]": "is an array, not a JSON object",
        b"null": "is null",
        b'{"a":1': "not valid JSON",
        b'{"a":1}{"a":2}': "Extra data at character 8",
        b'{"a":"\xff"}': "bytes that are not text",
        b'{"a":' + b"9" * 5_000 + b"}": "digits",
        nested(MAX_DEPTH + 1): "nested more than 256",
        nested(100_000): "nested more than 256",
    }
    path = save(b"".join(line + b"\n\n" + nested(MAX_DEPTH) + b"\n" for line in bad), "in.jsonl")
    assert copy(path) == fq.RowsReport(16, 8, rows_rejected=8, rows_blank=8)
    for n, (row, (line, reason)) in enumerate(
        zip(objects_in("out.rejects.jsonl"), bad.items(), strict=True)
    ):
        assert row["line"] == 3 * n + 1 and reason in row["error"]
        assert row["text"].encode(errors="surrogateescape") == line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a":1},{"a":2}]', "one JSON array"),
        ('\n[\n{"a":1},\n{"a":2}\n]\n', "one JSON array"),
        ("[]\n", "one JSON array"),
        ('{\n  "a": 1\n}\n', "spread over several lines"),
        ('{"a":1}\n'.encode("utf-16"), "encoding="),
        (gzip.compress(b"{}", mtime=0), "is compressed"),
        (b"PAR1\x15", "is Parquet, not JSON Lines"),
        ('{"a":1}\n{"a":"' + "x" * 2_000, "line 2: the record is longer"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_file_is_refused_and_the_target_stays(save, monkeypatch, content, message):
    monkeypatch.setattr(text_reader, "MAX_RECORD_SIZE", 1_000)
    target = save("old", "out.jsonl")
    with pytest.raises(fq.RowsError, match=message):
        copy(save(content, "in.jsonl"))
    assert target.read_bytes() == b"old"


def test_what_functions_return(save):
    point = dataclasses.make_dataclass("Point", ["x"])
    written = [
        (datetime.date(2024, 2, 29), '"2024-02-29"'),
        (datetime.datetime(2024, 1, 2, 3, 4, 5, 6), '"2024-01-02T03:04:05.000006"'),
        (Decimal("0.10000000000000000000001"), "0.10000000000000000000001"),
        ((np.int64(2**62), np.float32(0.5), np.bool_(True)), "[4611686018427387904,0.5,true]"),
        (np.array([[1.5, np.nan]]), "[[1.5,NaN]]"),
        (np.float64("-inf"), "-Infinity"),
        (np.datetime64("2024-01-02T03:04:05.000000006"), '"2024-01-02T03:04:05.000000006"'),
        (np.str_("é"), '"é"'),
        ({1: None, None: 2, False: 3}, '{"1":null,"null":2,"false":3}'),
        (point(math.nan), '{"x":NaN}'),
        (enum.Enum("Colour", {"RED": "red"}).RED, '"red"'),
        (uuid.UUID(int=0), '"00000000-0000-0000-0000-000000000000"'),
        (pathlib.PurePosixPath("a/b"), '"a/b"'),
    ]
    loop = []
    loop.append(loop)
    values = [value for value, _ in written] + [object(), 1j, np.timedelta64(1), {(1,): 1}, loop]
    path = save("".join(f'{{"n":{n}}}\n' for n in range(len(values))), "in.jsonl")
    assert copy(path, fn=lambda row: {"v": values[row["n"]]}).rows_rejected == 5
    lines = pathlib.Path("out.jsonl").read_text(encoding="utf-8").splitlines()
    assert lines == [f'{{"v":{text}}}' for _, text in written]
    assert all(row["error"].startswith("RowsError") for row in objects_in("out.rejects.jsonl"))


def test_a_missing_extra_is_named(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    for source, target in (save("{}", "in.jsonl"), "out.csv"), (save("a\n1\n"), "out.jsonl"):
        with pytest.raises(fq.MissingExtraError, match=r"flexiq-mp\[jsonl\]"):
            copy(source, target)
