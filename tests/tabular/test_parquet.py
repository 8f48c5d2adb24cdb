import datetime as dt
import json
import os
import random
import sys
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import KILLED, note, notes, run_script, start_python, wait_for_file

import flexiq_mp as fq
from flexiq_mp._formats.files.output import Target
from flexiq_mp._formats.parquet import nanoseconds, reading, writing
from flexiq_mp._formats.parquet.outputs import Outputs, output_of
from flexiq_mp.errors import MissingExtraError, OptionError, RowsError

NS = 1_700_000_000_123_456_789
AUTUMN = 1_698_539_400  # 02:30 in Paris, which came again an hour later
STRICT = pa.struct([pa.field("a", pa.int8(), nullable=False), ("b", pa.list_(pa.float32()))])
SAMPLES = [
    (pa.bool_(), [True, False]),
    (pa.int8(), [-128, 5]),
    (pa.uint16(), [0, 65535]),
    (pa.uint64(), [2**64 - 1, 1]),
    (pa.int64(), [-(2**63), 2**53 + 1]),
    (pa.float16(), [np.float16(0.1), np.float16(2)]),
    (pa.float32(), [0.1, float("inf"), float("nan")]),
    (pa.float64(), [-0.0, 2.0, float("nan")]),
    (pa.string(), ["", "Zürich", "a\0b"]),
    (pa.large_string(), ["x" * 300, "1"]),
    (pa.string_view(), ["x" * 30, "1"]),
    (pa.binary(), [b"\xff", b""]),
    (pa.binary(2), [b"ab"]),
    (pa.decimal128(9, 2), [Decimal("1.50"), Decimal("-9999999.99")]),
    (pa.decimal256(50, 10), [Decimal("1e39")]),
    (pa.date32(), [dt.date(1, 1, 1), dt.date(9999, 12, 31)]),
    (pa.time32("ms"), [1, 86_399_999]),
    (pa.time64("ns"), [1, 1_000, 86_399_999_999_999]),
    (pa.timestamp("ms"), [-1, 2**42]),
    (pa.timestamp("ns"), [NS, -1, 0]),
    (pa.timestamp("ns", "Europe/Paris"), [NS, AUTUMN * 10**9 + 1, (AUTUMN + 3600) * 10**9 + 1]),
    (pa.timestamp("us", "Europe/Paris"), [AUTUMN * 10**6, (AUTUMN + 3600) * 10**6]),
    (pa.timestamp("us", "+05:30"), [0]),
    (pa.duration("ns"), [-1, NS]),
    (pa.duration("s"), [90]),
    (pa.dictionary(pa.int8(), pa.string()), ["b", "a"]),
    (pa.list_(pa.uint8()), [[], [1, None]]),
    (pa.large_list(pa.timestamp("ns", "UTC")), [[NS, None]]),
    (pa.list_(pa.dictionary(pa.int32(), pa.string())), [["b", "a"], []]),
    (pa.map_(pa.string(), pa.int32()), [[("k", 1), ("k", None)], []]),
    (pa.map_(pa.int8(), pa.time64("ns")), [[(1, 7)]]),
    (pa.struct([("at", pa.duration("ns")), ("n", pa.null())]), [{"at": 5}, {}]),
    (STRICT, [{"a": 1, "b": [0.1]}, {"a": 2, "b": None}]),
    (pa.uuid(), [uuid.UUID(int=7).bytes]),
    (pa.list_(pa.time64("ns"), 2), [[1, None]]),
    (pa.null(), [None]),
    (pa.list_(pa.null()), [[None] * 3, []]),
]


def save(columns, path="in.parquet", **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def load(path="out.parquet"):
    with pq.ParquetFile(path) as file:
        return pa.concat_tables(map(file.read_row_group, range(file.num_row_groups)))


def cells(table):
    """Return the values as text that has every digit, and in which NaN is equal to itself."""

    def exact(scalar):
        if not scalar.is_valid:
            return None
        if pa.types.is_struct(scalar.type):
            return list(map(exact, scalar.values()))
        if pa.types.is_nested(scalar.type):
            return list(map(exact, scalar.values))
        return scalar.value if hasattr(scalar.type, "unit") else scalar.as_py()

    return [repr(list(map(exact, column))) for column in table.columns]


def random_table(chance, samples, size):
    fields, columns = [], []
    for number, (kind, values) in enumerate(samples):
        is_nullable = chance.random() < 0.7 or values == [None]
        values = chance.choices([*values, None] if is_nullable else values, k=size)
        fields.append(pa.field(f"c{number}", kind, is_nullable, {"unit": "m"}))
        columns.append(pa.array(values, kind))
    return pa.table(columns, schema=pa.schema(fields))


def returning(*results, **options):
    """Write a file of these results, and return its table and the errors of any rejects."""
    source = save({"n": range(len(results))})
    options = {"on_error": "collect", "workers": 0} | options
    report = fq.map_rows(lambda row: results[row["n"]], source, "out.parquet", **options)
    rejects = fq.rows(report.rejects) if report.rejects else []
    return load(), {row["n"]: row["error"] for row in rejects}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BLOCK_ROWS", 8)
    monkeypatch.setattr(reading, "MAX_BATCH_ROWS", 7)
    monkeypatch.setattr(writing, "MAX_GROUP_ROWS", 50)


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_pass_through_unchanged(seed, small_parts, monkeypatch):
    chance = random.Random(seed)
    if seed % 4 == 1:
        monkeypatch.setattr(nanoseconds, "_has_pandas", lambda: False)
    samples = SAMPLES if seed < 3 else chance.sample(SAMPLES, 6)
    table = random_table(chance, samples, 160 if seed < 3 else chance.randrange(1, 400))
    source = save(table, row_group_size=chance.choice([1, 13, 64, 1_000]) if seed > 2 else 150)
    fq.map_rows(lambda row: row, source, "out.parquet", workers=None if seed % 2 == 0 else 0)
    assert load().schema.equals(load(source).schema, check_metadata=True)
    assert cells(load()) == cells(table)


@pytest.mark.parametrize("group_size", [1, 9, 64, 200, 1_000])
def test_rows_are_those_of_to_pylist_for_any_row_groups(group_size, small_parts):
    samples = [each for each in SAMPLES if "time64" not in str(each[0])]
    table = random_table(random.Random(group_size), random.Random(0).sample(samples, 8), 500)
    expected = repr(load(save(table, row_group_size=group_size)).to_pylist())
    assert repr(list(fq.rows("in.parquet"))) == expected
    assert repr(fq.map(dict, fq.rows("in.parquet"))) == expected


def test_nanoseconds_pass_through_without_pandas():
    kinds = [pa.timestamp("ns", "Europe/Paris"), pa.duration("ns")]
    table = pa.table({str(kind.id): pa.array([NS, 1_000, -1], kind) for kind in kinds})
    save(table)
    run_script("""
        import sys
        class NoPandas:
            def find_spec(self, name, *_):
                if name == "pandas":
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, NoPandas())
        import flexiq_mp as fq
        def copy(row):
            return row | {"new " + name: value for name, value in row.items()}
        fq.map_rows(copy, "in.parquet", "out.parquet", workers=0)
        fq.map_rows(dict, "in.parquet", "out.jsonl", workers=0)
    """)
    assert load().columns == table.columns * 2
    assert "2023-11-14T23:13:20.123456789+01:00" in Path("out.jsonl").read_text("utf-8")


def test_one_row_group_is_shared_among_the_workers(small_parts):
    def task(row):
        if not os.path.exists("both") and note("pids", os.getpid()) > 1:
            note("both")
        wait_for_file("both")
        return row

    fq.map_rows(task, save({"n": range(1_000)}), "out.parquet", workers=2)
    assert load()["n"].to_pylist() == list(range(1_000))


def test_values_far_larger_than_the_footer_says_come_in_bounded_scans(monkeypatch):
    monkeypatch.setattr(reading, "MAX_BATCH_ROWS", 16)
    save({"text": ["x" * 100_000] * 400, "n": range(400)})
    cursor = reading.ParquetReader("in.parquet", None).types
    assert cursor.read(0, 400)[0] < 200
    fq.map_rows(dict, "in.parquet", "out.parquet", workers=0)
    assert load() == load("in.parquet")
    assert pq.read_metadata("out.parquet").num_row_groups > 2


@pytest.mark.parametrize(
    ("copies", "sources", "index"),
    [
        ([1, 1, 1], 1, [10, 12, 14]),
        ([0, 2, 1], 1, [0, 1, 2]),
        ([0, 1, 1], 1, [0, 1]),
        ([0, 1, 1], 2, [0, 1, 2]),
    ],
)
def test_a_range_index_is_kept_only_while_it_holds(copies, sources, index):
    frame = pd.DataFrame({"n": pd.array([0, 1, 2], "Int64")}, index=pd.RangeIndex(10, 16, 2))
    frame.to_parquet("0.parquet")
    frame[:2].to_parquet("1.parquet")
    paths = ["0.parquet", "1.parquet"][:sources]
    fq.map_rows(lambda row: [row] * copies[row["n"]], paths, "out.parquet", workers=0)
    written = pd.read_parquet("out.parquet")
    assert (written.index.tolist(), written["n"].dtype) == (index, "Int64")
    assert bool(pq.read_schema("out.parquet").pandas_metadata["index_columns"]) == (10 in index)


def test_a_pandas_frame_keeps_its_index_and_categories(small_parts):
    sizes = pd.Categorical(["L"] * 70 + ["S"], ["S", "M", "L"], ordered=True)
    frame = pd.DataFrame({"size": sizes, "n": pd.array([1] * 70 + [None], "Int16")})
    frame.index = pd.Index(range(71)).astype(str).rename("key")
    frame.to_parquet("in.parquet")
    fq.map_rows(lambda row: row | {"x": 1}, "in.parquet", "out.parquet", workers=0)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), frame.assign(x=1))


PARIS = dt.datetime(2024, 1, 1, tzinfo=ZoneInfo("Europe/Paris"))


@pytest.mark.parametrize(
    ("kind", "old", "new", "settled"),
    [
        (pa.int8(), 1, 100, pa.int8()),
        (pa.int8(), 1, 300, pa.int64()),
        (pa.uint8(), 1, -1, pa.int64()),
        (pa.int32(), 1, 2.5, pa.float64()),
        (pa.int32(), 1, 2.0, pa.float64()),
        (pa.float32(), 0.5, 0.25, pa.float32()),
        (pa.float32(), 0.5, 0.1, pa.float64()),
        (pa.decimal128(4, 2), Decimal("1.50"), Decimal("0.125"), pa.decimal128(38, 3)),
        (pa.timestamp("ms"), dt.datetime.min, dt.datetime.max, pa.timestamp("us")),
        (pa.list_(pa.int8()), [1], [0.5], pa.list_(pa.float64())),
        (pa.null(), None, "x", pa.string()),
        (STRICT, {"a": 1, "b": []}, {"a": None, "b": []}, None),
        (pa.int32(), 1, "one", "misfit"),
        (pa.int32(), 1, True, "misfit"),
        (pa.string(), "a", b"a", "misfit"),
        (pa.date32(), dt.date.min, dt.datetime.max, "misfit"),
        (pa.timestamp("us", "Europe/Paris"), PARIS, dt.datetime.min, "misfit"),
        (pa.map_(pa.string(), pa.int8()), [("a", 1)], [("a", 300)], "misfit"),
    ],
)
def test_a_late_change_to_a_column_loses_nothing(kind, old, new, settled, small_parts):
    def task(row):
        return {"x": new} if row["n"] == 110 else {"x": row["x"]}

    source = save({"n": range(130), "x": pa.array([old] * 130, kind)})
    report = fq.map_rows(task, source, "out.parquet", on_error="collect", workers=0)
    column = load()["x"]
    if settled == "misfit":
        (reject,) = fq.rows(report.rejects)
        assert (reject["row"], reject["x"]) == (111, old)
        assert "column 'x'" in reject["error"]
        assert (column.type, column.to_pylist()) == (load(source)["x"].type, [old] * 129)
    else:
        assert column.to_pylist() == [old] * 110 + [new] + [old] * 19
        assert settled is None or column.type == settled


@pytest.mark.parametrize("seed", range(6))
def test_results_of_changing_shapes_equal_the_plain_loop(seed, small_parts):
    def task(row):
        chance = random.Random(seed * 1_000 + row["n"]).random()
        row["list"].append(1)
        if chance < 0.05 * seed:
            return [None, [row, row], {"n": -1}, dict(reversed(row.items()))][row["n"] % 4]
        return row | {"text": "new"} if chance > 0.97 else row | {"it's {new}": [row["n"]]}

    text = pa.array(map(str, range(400)), pa.string_view() if seed % 2 else pa.string())
    fq.map_rows(task, save({"n": range(400), "text": text, "list": [[0]] * 400}), "out.parquet")
    results = filter(None, map(task, load("in.parquet").to_pylist()))
    rows = [row for each in results for row in (each if type(each) is list else [each])]
    assert load().to_pylist() == [dict.fromkeys(load().column_names) | row for row in rows]


def test_a_column_that_is_changed_throughout_gets_a_new_type():
    def task(row):
        return {"a": str(row["a"]), "b": round(row["b"]), "c": PARIS, "d": None, "e": str(row["a"])}

    moments = pa.array([0] * 300, pa.timestamp("us", "UTC"))
    labels = pa.array(["x"] * 300, pa.dictionary(pa.int8(), pa.string()))
    table = pa.table(
        {"a": range(300), "b": [0.5] * 300, "c": moments, "d": range(300), "e": labels}
    )
    save(table.cast(table.schema.set(3, pa.field("d", pa.int64(), nullable=False))))
    fq.map_rows(task, "in.parquet", "out.parquet", workers=0)
    assert load().to_pylist() == list(map(task, table.to_pylist()))
    assert load().schema.types == [
        *(pa.string(), pa.int64(), pa.timestamp("us", "Europe/Paris"), pa.int64()),
        pa.dictionary(pa.int32(), pa.string()),
    ]


def test_new_columns_are_settled_over_all_rows(small_parts):
    first = {"text": None, "number": 1, "nest": {}, "empty": {}, "list": []}
    last = {
        "late": 2**70,
        "text": "x",
        "number": 0.5,
        "nest": {"a": [{}]},
        "list": np.ones(1, "f4"),
    }
    table, errors = returning(*[first] * 120, None, [], [last, {"text": "y"}])
    assert not errors
    assert table.column_names == [*first, "late"]
    assert table["list"].type.value_type == pa.float32()
    assert table.slice(119).to_pydict() == {
        "text": [None, "x", "y"],
        "number": [1, 0.5, None],
        "empty": [[], None, None],
        "nest": [{"a": None}, {"a": [[]]}, None],
        "list": [[], [1], None],
        "late": [None, 2**70, None],
    }


def test_a_misfit_fails_as_its_row_and_leaves_no_trace():
    loop = []
    loop.append(loop)
    bad = [{"x": "a"}, {"x": 0.5}, {"y": object()}, {1: 2}, "text", {"y": loop}, {"y": "\ud800"}]
    table, errors = returning({"x": 2**60}, *bad, [{"z": 1}, {"x": []}], {"x": 1})
    assert table.to_pydict() == {"x": [2**60, 1]}
    reasons = "text and int", "rounded", "object", "key 1", "a dict", "itself", "surrogate", "list"
    assert [reason in errors[n] for n, reason in enumerate(reasons, 1)] == [True] * 8
    Path("out.parquet").write_bytes(b"before")
    with pytest.raises(RowsError, match="column 'x'") as caught:
        returning({"x": 1}, {"x": "a"}, on_error="raise")
    assert "in.parquet, row 2" in "".join(caught.value.__notes__)
    assert Path("out.parquet").read_bytes() == b"before"


def test_none_among_the_pairs_of_a_map_fails_its_row():
    save({"n": range(3), "m": pa.array([[("k", 1)]] * 3, pa.map_(pa.string(), pa.int64()))})
    report = fq.map_rows(
        lambda row: {"m": [None] if row["n"] == 1 else row["m"]},
        "in.parquet",
        "out.parquet",
        on_error="collect",
        workers=0,
    )
    assert (report.rows_written, report.rows_rejected) == (2, 1)


def test_a_result_is_taken_as_it_is_when_it_is_returned():
    import enum

    class Color(enum.StrEnum):
        RED = "red"

    def task(row, seen=[]):  # noqa: B006
        seen.append(row["n"])
        return {"last": seen[-1:], "all": seen, "color": Color.RED, "n": np.int8(row["n"])}

    fq.map_rows(task, save({"n": range(3)}), "out.parquet", workers=1)
    assert load().to_pylist()[1] == {"last": [1], "all": [0, 1], "color": "red", "n": 1}


def written(rows, step, is_packed=False, fixed=()):
    """Return the errors and the bytes of a writer that gets so many outputs at a time."""
    source, target, errors = reading.ParquetReader("in.parquet", None), Target("o.parquet"), []
    writer = writing.ParquetWriter(target, [source.types], pa.schema(fixed), None)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        if is_packed:  # with neighbours that a rerun has dropped
            part = Outputs.of([{"b": 0.5, "e": 1}, *part], writer.declared)[1:]
        errors += [(start + at, str(error)) for at, error in writer.write(part)]
    writer.finish()
    target.commit()
    writer.close()
    return errors, Path("o.parquet").read_bytes()


@pytest.mark.parametrize("seed", range(8))
def test_bytes_and_misfits_do_not_depend_on_batches(seed, small_parts, monkeypatch):
    monkeypatch.setattr(writing, "MAX_GROUP_SIZE", 900)
    monkeypatch.setattr(writing, "_MAX_PIECES", 5)
    chance = random.Random(seed)
    pool = [
        None,
        1,
        300,
        2**60,
        0.5,
        "a" * 40,
        [1],
        [0.5],
        {"p": 1},
        {"q": "x"},
        Decimal("1.5"),
        {},
    ]
    usual = {name: chance.choice(pool) for name in "abc"} | {"a": 1}
    rows = [
        {**usual, chance.choice("abcd"): chance.choice(pool)} if chance.random() < 0.15 else usual
        for _ in range(150)
    ]
    save({"a": pa.array([1], pa.int8())})

    assert written(rows, 1) == written(rows, 150) == written(rows, chance.randrange(2, 60), True)


@pytest.mark.parametrize("seed", range(8))
def test_frequent_misfits_fail_as_they_would_one_by_one(seed):
    chance = random.Random(seed)
    strays = [None, "n/a", "?", 300, 2**60, 0.5, True, [1], {"p": 1}, Decimal("1.5")]
    usual = {"a": 1, "b": chance.choice(strays), "c": 0.5}
    odd = [{name: each} for name in "abc" for each in chance.sample(strays, 2)]

    def row():
        return usual | chance.choice(odd) if chance.random() < 0.3 else usual

    outputs = [chance.choice([row(), row(), (), output_of([row(), row()])]) for _ in range(300)]
    save({"a": pa.array([1], pa.int8())})
    errors, data = written(outputs, 1)
    assert errors
    assert (errors, data) == written(outputs, 300) == written(outputs, 70)


def in_any_batches(values, **options):
    """Return the places of the misfits and the column, which no cut into batches may change."""
    rows = [{"a": each} for each in values]
    errors, data = written(rows, 1, **options)
    for step in range(2, len(rows) + 1):
        assert written(rows, step, **options) == (errors, data)
    return [at for at, _ in errors], load("o.parquet")["a"]


@pytest.mark.parametrize(
    ("kind", "values", "misfits", "expected"),
    [
        (pa.map_(pa.string(), pa.int8()), [{}, {"k": 0.5}, {"k": 1}], [1], [[], [("k", 1)]]),
        (pa.map_(pa.string(), pa.int8()), [{"k": 0.5}, {"k": 1}], [], [{"k": 0.5}, {"k": 1.0}]),
        (pa.decimal128(5, 2), [10**9, Decimal("1.5")], [], ["1000000000.0", "1.5"]),
        (pa.decimal128(5, 2), [Decimal("1.5"), 10**9], [], ["1.50", "1000000000.00"]),
        (pa.struct({"p": pa.int8()}), [{"q": 1}, {}], [], [{"q": 1}, {"q": None}]),
    ],
)
def test_a_value_that_fits_the_source_type_counts_alike_in_any_batch(
    kind, values, misfits, expected
):
    save({"a": pa.array([None], kind)})
    failed, column = in_any_batches(values)
    column = column.cast(pa.string()) if pa.types.is_decimal(kind) else column
    assert (failed, column.to_pylist()) == (misfits, expected)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (pa.float32(), lambda x: x),
        (pa.list_(pa.float32()), lambda x: [x]),
        (pa.struct({"x": pa.float32()}), lambda x: {"x": x}),
        (pa.map_(pa.string(), pa.float32()), lambda x: [("x", x)]),
    ],
)
def test_an_integer_that_a_fixed_float_would_round_fails_in_any_batch(kind, form):
    save({"n": [0]})
    numbers = 0.5, 2**24 + 1, -1, 2**63, Decimal("1.5"), 2**70 + 1, 2**24
    failed, column = in_any_batches(map(form, numbers), fixed={"a": kind})
    assert (failed, column.to_pylist()) == ([1, 3, 5], [*map(form, [0.5, -1, 1.5, 2**24])])


def test_an_empty_array_gives_no_type_in_any_batch():
    save({"n": [0]})
    failed, column = in_any_batches([np.array([]), np.array([2**60 + 1]), np.array([])])
    assert (failed, column.to_pylist()) == ([], [[], [2**60 + 1], []])


def test_schema_fixes_the_types():
    schema = pa.schema([pa.field("id", pa.uint8(), nullable=False), ("x", pa.float32())])
    results = {"x": 0.1, "id": 1}, {"id": 256}, {"id": 1.5}, {"x": 1}, {"id": 2, "y": 0}, {"id": 3}
    table, errors = returning(*results, schema=schema)
    assert table == pa.table({"id": [1, 3], "x": [0.1, None]}, schema)
    assert list(errors) == [1, 2, 3, 4]
    assert "not nullable" in errors[3]
    table, errors = returning(
        {"y": "a", "n": 1}, {"n": "2"}, schema={"n": "int16", "z": pa.bool_()}
    )
    assert table.schema == pa.schema({"y": pa.string(), "n": pa.int16(), "z": pa.bool_()})
    assert list(errors) == [1]
    table, errors = returning({"a": 1}, {"c": 1}, columns=["b", "a"])
    assert (table.to_pylist(), list(errors)) == ([{"b": None, "a": 1}], [1])


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out.parquet", {"schema": ["a"]}, "must be a pyarrow.Schema"),
        ("out.parquet", {"schema": {"a": "number"}}, "number"),
        ("out.parquet", {"schema": {"a": pa.month_day_nano_interval()}}, "cannot be written"),
        ("out.parquet", {"schema": {"a": "int8"}, "columns": ["b"]}, "not among the columns"),
        ("out.csv", {"schema": {"a": "int8"}}, "schema does not apply to CSV"),
        ("out.parquet", {"delimiter": ";"}, "does not apply to Parquet"),
        ("out.parquet", {"usecols": ["N"]}, "has no column 'N': it has 'n'"),
        ("out.parquet.gz", {}, "Leave out .gz"),
    ],
)
def test_bad_options_are_refused(target, options, message):
    with pytest.raises((OptionError, RowsError), match=message):
        fq.map_rows(dict, save({"n": [1]}), target, **options)
    assert os.listdir() == ["in.parquet"]


def test_no_rows_give_the_columns_of_the_source():
    table = pa.table({"a": pa.array([1], pa.int8()), "b": pa.array(["x"]).dictionary_encode()})
    for size in 0, 1:
        fq.map_rows(lambda row: None, save(table[:size]), "out.parquet", workers=0)
        assert pq.read_table("out.parquet") == table.schema.empty_table()
    Path("in.csv").write_bytes(b"a,b\n")
    fq.map_rows(dict, "in.csv", "out.parquet", workers=0)
    assert list(fq.rows("out.parquet")) == []


def test_sources_may_differ_in_their_columns():
    save({"n": pa.array([1], pa.int8()), "a": [None]}, "in1.parquet")
    save({"b": pa.array([0.1], "f4"), "n": pa.array([999], pa.int32()), "a": ["x"]}, "in2.parquet")
    save({"n": ["text"]}, "in3.parquet")
    report = fq.map_rows(dict, "in*.parquet", "out.parquet", on_error="collect")
    assert load().schema == pa.schema({"n": pa.int32(), "a": pa.string(), "b": pa.float32()})
    assert load()["n"].to_pylist() == [1, 999]
    (reject,) = fq.rows(report.rejects)
    assert (reject["n"], reject["file"], reject["row"]) == ("text", "in3.parquet", 1)


def test_usecols_takes_whole_names_in_its_order():
    save({"a": [{"b": 1, "c": 2}], "a.b": [3], "d": [4]})
    (row,) = fq.rows("in.parquet", usecols=["d", "a.b"])
    assert list(row.items()) == [("d", 4), ("a.b", 3)]
    pq.write_table(pa.table([[1], [2], [3]], ["a", "a", "b"]), "in.parquet")
    assert list(fq.rows("in.parquet", usecols=["b"])) == [{"b": 3}]
    with pytest.raises(RowsError, match="several columns named 'a'"):
        list(fq.rows("in.parquet"))


def test_a_value_that_python_cannot_hold_fails_alone():
    text = pa.array([b"a", b"b", b"\xff"]).view(pa.string())
    save({"day": pa.array([0, 2**30, 0], pa.date32()), "text": text})
    for _ in range(2):
        report = fq.map_rows(dict, "in.parquet", "out.parquet", on_error="collect", run_id="r")
        assert load()["text"].to_pylist() == ["a"]
        first, second = fq.rows(report.rejects)
        assert "'day'" in first["error"]
        assert "'text'" in second["error"]


def test_rejects_of_json_lines_may_differ_in_type():
    Path("in.jsonl").write_bytes(b'{"a": 1, "b": 1}\n{"a": [2], "b": 2}\nbroken\n')
    report = fq.map_rows(lambda row: 1 / 0, "in.jsonl", "out.parquet", on_error="collect")
    assert load(report.rejects).select(["a", "b", "text", "line"]).to_pydict() == {
        "a": ["1", "[2]", None],
        "b": [1, 2, None],
        "text": [None, None, "broken"],
        "line": [1, 2, 3],
    }


def test_batch_size_takes_lists_of_rows(small_parts):
    def task(rows):
        return [row | {"share": 1 / (row["n"] - 33)} for row in rows]

    source = save({"n": pa.array(range(100), pa.int8())})
    report = fq.map_rows(task, source, "out.parquet", batch_size=20, on_error="collect")
    assert (report.rows_written, load()["n"].type) == (99, pa.int8())
    assert load(report.rejects).select(["n", "row"]).to_pylist() == [{"n": 33, "row": 34}]


def test_values_become_text_and_text_becomes_columns():
    moment, span = pa.array([NS], pa.timestamp("ns", "UTC")), pa.array([1_500], pa.duration("ns"))
    columns = {"day": [dt.date(2024, 2, 29)], "sum": [Decimal("1.50")], "raw": [b"hi"]}
    save(columns | {"list": [[1, None]], "at": moment, "span": span})
    for target in "out.jsonl", "out.tsv":
        fq.map_rows(dict, "in.parquet", target, workers=0)
    assert json.loads(Path("out.jsonl").read_bytes(), parse_float=str) == {
        "day": "2024-02-29",
        "sum": "1.50",
        "raw": "aGk=",
        "list": [1, None],
        "at": "2023-11-14T22:13:20.123456789+00:00",
        "span": "PT0.000001500S",
    }
    fq.map_rows(dict, "out.tsv", "out.parquet", workers=0)
    assert list(load().to_pylist()[0].values()) == [
        *("2024-02-29", "1.50", "b'hi'", "[1, None]"),
        *("2023-11-14 22:13:20.123456789+00:00", "0 days 00:00:00.000001500"),
    ]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"a,b\n1,2\n", "is not Parquet"),
        (lambda data: data[:4], "cut short"),
        (lambda data: data[:-9], "cut short"),
        (lambda data: data[:-300] + bytes(292) + data[-8:], "damaged"),
        (lambda data: data.replace(b"row 777", b"row 778"), r"rows 501 to 1,000 \(row group 1\)"),
    ],
)
def test_a_bad_file_is_named_and_the_target_is_untouched(spoil, message, small_parts):
    options = {"compression": None, "row_group_size": 500, "write_page_checksum": True}
    source = Path(save({"text": [f"row {n}" for n in range(1_500)]}, **options))
    source.write_bytes(spoil(source.read_bytes()))
    Path("out.parquet").write_bytes(b"before")
    with pytest.raises(RowsError, match=f"in.parquet .*{message}"):
        fq.map_rows(dict, source, "out.parquet", on_error="collect")
    assert Path("out.parquet").read_bytes() == b"before"
    assert sorted(os.listdir()) == ["in.parquet", "out.parquet"]


def test_a_source_must_be_a_file_that_stays_as_it_is(small_parts):
    os.mkdir("folder.parquet")
    for source, message in ("folder.parquet", "give the pattern"), ("-", "Give a file"):
        with pytest.raises(RowsError, match=message):
            list(fq.rows(source, format="parquet"))
    rows = iter(fq.rows(save({"n": range(500)})))
    next(rows)
    save({"n": range(900)})
    with pytest.raises(RowsError, match="changed while it was read"):
        list(rows)


def test_a_missing_extra_is_named(monkeypatch):
    source = save({"n": [1]})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(MissingExtraError, match=r"flexiq-mp\[parquet\]"):
        list(fq.rows(source))


def test_one_edited_row_reruns_one_row():
    def task(row):
        note("ran", row["n"])
        return row | {"half": row["n"] // 2 if row["n"] >= 0 else 0.5}

    def rerun(kind="int32", **options):
        Path("ran").write_bytes(b"")
        moments = pa.array([NS + n for n in numbers], pa.timestamp("ns", "UTC"))
        save(
            {"n": pa.array(numbers, kind), "at": moments, "t": pa.array(times, "time64[ns]")},
            **options,
        )
        fq.map_rows(task, "in.parquet", "out.parquet", run_id="r")
        ran = notes("ran")
        fq.map_rows(task, "in.parquet", "fresh.parquet", workers=0)
        assert Path("out.parquet").read_bytes() == Path("fresh.parquet").read_bytes()
        return ran

    numbers, times = list(range(300)), [1] * 300
    assert len(rerun()) == 300
    numbers[150] = -1
    assert rerun() == ["-1"]
    numbers[150], times[7] = 999, 2
    assert sorted(rerun(row_group_size=70)) == ["7", "999"]
    numbers, times = [500, *numbers], [1, *times]
    assert rerun("int16") == ["500"]


JOB = """
    import os
    import flexiq_mp as fq
    from support import kill, note, parent_pid, wait_until

    def task(row):
        if os.environ.get("KILL") and row["n"] == 2_500:
            wait_until(lambda: fq.Client().run("r").status().node("task[1]").state == "completed")
            kill(parent_pid())
            kill()
        if row["n"] == 1:
            note("second")
        return row | {"share": 1 / (row["n"] % 777), "late": "x" if row["n"] > 2_000 else None}

    if __name__ == "__main__":
        fq.map_rows(task, "in.parquet", "cut.parquet", run_id="r", on_error="collect", workers=2)
"""


def test_a_killed_job_resumes_to_the_same_bytes():
    def task(row):
        return row | {"share": 1 / (row["n"] % 777), "late": "x" if row["n"] > 2_000 else None}

    fq.map_rows(task, save({"n": range(3_000)}), "whole.parquet", on_error="collect")
    run_script(JOB, env={"KILL": "1"}, code=KILLED)
    assert not os.path.exists("cut.parquet")
    run_script(JOB)
    assert len(notes("second")) == 1
    for ending in ".parquet", ".rejects.parquet":
        assert Path("cut" + ending).read_bytes() == Path("whole" + ending).read_bytes()


def test_the_command_submits_a_job_for_each_file():
    sources = [save({"n": [n]}, f"{n}.parquet") for n in range(2)]
    options = "-o", "out/", "--schema", "n=int8", "--workers", "1"
    with start_python("-m", "flexiq_mp", "rows", "builtins:dict", *sources, *options) as command:
        assert command.wait() == 0, command.communicate()
    assert load("out/1.parquet") == pa.table({"n": pa.array([1], pa.int8())})
