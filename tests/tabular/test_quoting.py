"""Stray quotes, against a parser that has the whole text and goes one cell at a time."""

import gzip
import os
import random
import re
import sys
import threading

import pytest

from flexiq_mp._formats.csv.syntax import Syntax
from flexiq_mp._formats.files import text_reader

EXAMPLES = 120
LINE_END = re.compile(r"\r\n?|\n")


def skip_spaces(text, at, delimiter):
    while text[at].isspace() and text[at] not in delimiter + "\r\n":
        at += 1
    return at


def quoted_cell(text, at, delimiter, trim):
    """The value and the end of the cell whose quote is at `at`, or why it is not a quoted cell."""
    value, at = "", at + 1
    while at < len(text):
        if text[at : at + 2] == '""':
            value, at = value + '"', at + 2
        elif text[at] != '"':
            value, at = value + text[at], at + 1
        elif text[end := skip_spaces(text, at + 1, delimiter)] in delimiter + "\r\n":
            return value + ("" if trim else text[at + 1 : end]), end
        else:
            return "goes on"
    return "never closed"


def reference(text, delimiter, trim):
    """Each record's line and cells, and the line of the first stray quote. None if cut off."""
    ends_in_line = not text.endswith(("\r", "\n"))
    text += "\n" * ends_in_line
    records, cells, at, start, first_closed, stray = [], [], 0, 0, None, None
    while at < len(text):
        opening = skip_spaces(text, at, delimiter) if trim else at
        cell = None
        if text[opening] == '"' and not (delimiter == "\t" and first_closed is False):
            cell = quoted_cell(text, opening, delimiter, trim)
            if first_closed is None:
                first_closed = isinstance(cell, tuple)
            if cell == "never closed" and first_closed and ends_in_line:
                return None
            if isinstance(cell, str):
                cell, stray = None, stray or len(LINE_END.findall(text[:at])) + 1
        if cell is None:
            end = next(n for n in range(at, len(text)) if text[n] in delimiter + "\r\n")
            cell = text[at:end].strip() if trim else text[at:end], end
        cells.append(cell[0])
        if line_end := LINE_END.match(text, cell[1]):
            records.append((len(LINE_END.findall(text[:start])) + 1, cells))
            cells, at, start = [], line_end.end(), line_end.end()
        else:
            at = cell[1] + 1
    return records, stray


def parsed(reader, records, error):
    if error:
        assert "cut off" in error
        return None
    syntax = Syntax(reader.layout["delimiter"], reader.layout["trim"])
    all_cells = syntax.split_all([record for _, record in records])
    found = [(line, cells) for (line, _), cells in zip(records, all_cells, strict=True)]
    strays = re.findall(r"line (\d+) has a cell that starts", " ".join(reader.notices))
    assert len(strays) < 2
    return found, int(strays[0]) if strays else None


def through_pipe(data, read, monkeypatch, piece_size):
    def feed():
        with open(write_end, "wb", buffering=0) as pipe:
            for at in range(0, len(data), piece_size):
                pipe.write(data[at : at + piece_size])

    read_end, write_end = os.pipe()
    feeder = threading.Thread(target=feed)
    feeder.start()
    with open(read_end) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        try:
            return read("-")
        finally:
            feeder.join()


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("way", ["file", "ranges", "gzip", "pipe"])
def test_any_cut_gives_the_reference_parsers_cells(
    save, cut_at, records_of, monkeypatch, delimiter, way
):
    dice = random.Random(delimiter + way)
    mark = delimiter
    pieces = ['"', '""', mark, mark, mark + '"', '"' + mark, '"\n', f'{mark}"q"{mark}']
    pieces += [" ", " ", "\xa0", "\n", "\n", "\r", "\r\n", "a", "é"]
    for _ in range(EXAMPLES):
        text = f'x{mark}5" y\n' * dice.choice([0, 1, 9])
        text += "".join(dice.choices(pieces, k=dice.randint(1, 25)))
        trim, size = dice.random() < 0.6, dice.choice([1, 2, 3, 5, 8, 13, 1000])

        cut_at(size, by_ranges=way == "ranges")

        def read(path, trim=trim):
            return parsed(*records_of(path, delimiter=delimiter, header=["a"], trim=trim))

        if way == "pipe":
            found = through_pipe(text.encode(), read, monkeypatch, dice.randint(1, 40))
        elif way == "gzip":
            found = read(save(gzip.compress(text.encode()), "in.gz"))
        else:
            found = read(save(text))
        assert found == reference(text, delimiter, trim), (text, trim, size)


@pytest.mark.parametrize(
    ("late", "texts"),
    [
        (['"Stop, she said.', '"Yes"', 'size 5"'], ['"Stop, she said.', '"Yes"', 'size 5"']),
        (['"Never closed', "b"], ['"Never closed', "b"]),
        (['"a\tb"', '"Old" Mill', '"Yes"'], ["a\tb", '"Old" Mill', "Yes"]),
    ],
)
def test_the_first_quote_decides_however_late(read, late, texts):
    cells = ["x" * 200] * 2_000 + late
    rows = read("id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells)))
    assert [row["text"] for row in rows[2_000:]] == texts


@pytest.mark.parametrize("mark", ["\t", ","])
def test_a_stray_quote_is_text_also_if_the_rest_exceeds_a_record(read, monkeypatch, mark):
    monkeypatch.setattr(text_reader, "MAX_RECORD_SIZE", 250_000)
    rows = read(f'a{mark}b\n1{mark}"x\n' + f"2{mark}{'y' * 100}\n" * 9_000)
    assert (len(rows), rows[0]["b"]) == (9_001, '"x')


@pytest.mark.parametrize("count", [2, 200])
def test_a_stray_quote_in_the_header(read, count):
    assert read('"id\ttext\n' + "1\tx\n" * count) == [{'"id': "1", "text": "x"}] * count
    assert read('id;"text\n' + "1;x\n" * count) == [{"id": "1", '"text': "x"}] * count


def test_a_delimiter_inside_quotes_is_not_taken_for_the_files(read):
    assert read('Staff, all\n"a,b";"c"\n"d,e";"f"\n') == [{"a,b": "d,e", "c": "f"}]
