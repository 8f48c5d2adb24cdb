import csv
import io
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flexiq_mp._formats.csv.adapter import RowTask
from flexiq_mp._formats.csv.cutting import RecordCutter
from flexiq_mp._formats.csv.formatting import format_line, join_cells
from flexiq_mp._formats.csv.outputs import encode_options
from flexiq_mp._formats.csv.rows import CsvRows, Layout, cell_splitter
from flexiq_mp._formats.csv.syntax import CELL_END, Syntax, TidyRecords

quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
pieces = st.sampled_from(['"', '"', '""', ",", ",", ',"', " ", "\t", "\n", "\r", "\r\n", "a", "é"])
texts = st.lists(pieces, max_size=30).map("".join)


@pytest.fixture
def numbered_cells(cut_at, records_of):
    def numbered_cells(path, cut_size, trim, by_ranges=False):
        """Each record's line and cells, and the error that ended them."""
        cut_at(cut_size, by_ranges)
        reader, found, error = records_of(path, delimiter=",", header=["a"], trim=trim)
        split = cell_splitter(reader.layout)
        return [(line, split(record)) for line, record in found], error

    return numbered_cells


@quick
@given(texts, st.integers(1, 12), st.booleans(), st.booleans())
def test_any_cut_size_gives_the_rows_of_one_piece(
    save, numbered_cells, text, size, trim, by_ranges
):
    path = save(text)
    assert numbered_cells(path, size, trim, by_ranges) == numbered_cells(path, 10_000, trim)


@quick
@given(st.lists(st.lists(texts, min_size=1, max_size=3), max_size=4), st.integers(1, 12))
def test_untrimmed_cells_and_lines_are_those_of_the_csv_module(
    save, numbered_cells, rows, cut_size
):
    text = "".join(map(written_by_csv, rows))
    reader = csv.reader(io.StringIO(text, newline=""))
    expected, line = [], 1
    for cells in reader:
        expected.append((line, cells))
        line = reader.line_num + 1
    assert numbered_cells(save(text), cut_size, trim=False) == (expected, None)


@quick
@given(st.lists(st.tuples(texts, st.sampled_from(["", " ", "\t "])), min_size=2, max_size=4))
def test_trimming_leaves_quoted_cells_exact(save, numbered_cells, cells):
    record = ",".join(pad + '"' + text.replace('"', '""') + '"' + pad for text, pad in cells)
    assert numbered_cells(save(record), 7, trim=True) == ([(1, [text for text, _ in cells])], None)


@quick
@given(texts, st.booleans(), st.sampled_from([{}, {"more": "x,y"}]))
def test_a_row_passed_through_is_written_as_the_csv_module_would(
    save, records_of, text, trim, added
):
    path = save(text + '\n"\n')
    reader, found, _ = records_of(path, keeps_blanks=False, delimiter=",", header=["a"], trim=trim)
    for _, record in found[:1]:
        cells = cell_splitter(reader.layout)(record)
        layout = Layout(delimiter=",", trim=trim, columns=[f"c{n}" for n in range(len(cells))])
        style = {"delimiter": ",", "columns": None, "escape_formulas": True}
        lines = lines_of(RowTask(lambda row: row | added, style), CsvRows(layout, [record]))
        assert lines == {written_by_csv([*cells, *added.values()])}


def lines_of(task, rows):
    """What becomes of one row, before and after the task has learned its results' keys."""
    prepared = (task.prepare(rows) for _ in range(2))
    return {call(row)[1].decode() for (row,), call in prepared}


@quick
@given(st.lists(texts | st.none() | st.integers() | st.floats(), min_size=1, max_size=4))
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_lines_are_those_of_the_csv_module(delimiter, values):
    assert format_line(values, delimiter, escape=False) == (written_by_csv(values, delimiter), 0)


@settings(quick, max_examples=400)
@given(st.lists(st.lists(texts, min_size=1, max_size=3), max_size=3), texts, st.booleans())
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_splitting_records_together_changes_no_cell(delimiter, rows, more, trim):
    syntax = Syntax(delimiter, trim)
    text = "".join(written_by_csv(row, delimiter) for row in rows) + more
    records, _ = RecordCutter(delimiter, trim).cut(text)
    cells = list(map(syntax.cell_splitter(), records))
    assert list(syntax.split_all(records)) == cells
    if (tidy := TidyRecords.of(records, delimiter)) and (written := tidy.written()):
        assert [join_cells(each, delimiter) for each in cells] == records
        texts = [[join_cells([cell], delimiter) for cell in each] for each in cells]
        assert [each.split(CELL_END) for each in written] == texts


@pytest.mark.parametrize("delimiter", [",", CELL_END])
@pytest.mark.parametrize("cells", [["a\0b", "c"], [f"a{CELL_END}b", "c"], ["a", f'"{CELL_END}']])
def test_control_characters_in_cells_end_none(delimiter, cells):
    records = [join_cells(cells, delimiter), join_cells(["x", "y"], delimiter)]
    assert list(Syntax(delimiter, True).split_all(records)) == [cells, ["x", "y"]]


def test_no_kind_of_space_escapes_trimming():
    for space in filter(str.isspace, map(chr, range(sys.maxunicode + 1))):
        if space not in "\r\n":
            assert list(Syntax(",", True).split_all([f"a{space},b"])) == [["a", "b"]]


def written_by_csv(values, delimiter=","):
    """The line that the csv module writes, but with quotes around padded values too."""
    cells = []
    for value in values:
        is_padded = isinstance(value, str) and value != value.strip()
        buffer = io.StringIO()
        quoting = csv.QUOTE_ALL if is_padded else csv.QUOTE_MINIMAL
        csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerow([value, "x"])
        cells.append(buffer.getvalue().rpartition(delimiter)[0])
    return (delimiter.join(cells) or '""') + "\n"


@given(
    st.lists(texts, min_size=1, max_size=3).filter(any),
    st.dictionaries(st.integers(0, 4), texts | st.sampled_from(["=1", "-A1", None, True, -1e-9])),
    st.sampled_from([0, 40]),
)
def test_a_row_with_changed_cells_is_written_as_any_other(cells, changes, extra_width):
    cells = cells + ["x"] * extra_width  # Wide rows have code of their own.
    changes = {at + extra_width * (at > 2): value for at, value in changes.items()}
    layout = Layout(delimiter=",", trim=True, columns=[str(n) for n in range(len(cells))])
    changes = {str(position): value for position, value in changes.items()}
    task = RowTask(lambda row: row | changes, encode_options(",", None, True))
    lines = lines_of(task, CsvRows(layout, [join_cells(cells, ",")]))
    values = (dict(zip(layout["columns"], cells, strict=True)) | changes).values()
    assert lines == {format_line(values, ",", escape=True)[0]}
