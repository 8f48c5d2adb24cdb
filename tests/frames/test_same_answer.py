"""On seeded random frames, `apply` equals the plain loop and `engine=fq` equals pandas."""

import random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from frames.random_frames import (
    ARROW_TYPES,
    PANDAS_TYPES,
    arrow_table,
    assert_same,
    described,
    pandas_frame,
    polars_frame,
)

import flexiq_mp as fq
from flexiq_mp._api import options
from flexiq_mp._runs.default import default_manager

pytestmark = pytest.mark.usefixtures("small_blocks")
PANDAS_SEEDS, ARROW_SEEDS = range(len(PANDAS_TYPES) + 16), range(len(ARROW_TYPES) + 9)


@pytest.fixture(autouse=True)
def inline(monkeypatch):
    """`engine=fq` takes no options. Inline runs pack, pickle and build their items all the same."""
    monkeypatch.setattr(options, "default_manager", lambda _: default_manager(0))


def each_seed(seeds, check):
    for seed in seeds:
        try:
            check(seed)
        except BaseException as error:
            error.add_note(f"with the seed {seed}")
            raise


def test_pandas_rows_and_values():
    def check(seed):
        frame = pandas_frame(seed)
        result = fq.apply(described, frame)
        assert result.tolist() == list(map(described, frame.to_dict("records")))
        pd.testing.assert_index_equal(result.index, frame.index, exact=True)
        result = fq.apply(described, frame["c0"])
        assert (result.name, result.tolist()) == ("c0", list(map(described, frame["c0"].tolist())))

    each_seed(PANDAS_SEEDS, check)


def test_polars_rows_and_values():
    def check(seed):
        frame = polars_frame(seed)
        expected = list(map(described, frame.iter_rows(named=True)))
        assert fq.apply(described, frame).to_list() == expected
        result = fq.apply(described, frame["c0"])
        assert (result.name, result.to_list()) == ("c0", [*map(described, frame["c0"].to_list())])

    each_seed(ARROW_SEEDS, check)


def test_arrow_rows_and_values():
    def check(seed):
        table = arrow_table(seed)
        assert fq.apply(described, table).to_pylist() == list(map(described, table.to_pylist()))
        column = table["c0"].combine_chunks() if seed % 2 else table["c0"]
        result = fq.apply(described, column)
        assert result.to_pylist() == list(map(described, column.to_pylist()))
        assert isinstance(result, pa.Array if seed % 2 else pa.ChunkedArray)

    each_seed(ARROW_SEEDS, check)


def test_rows_that_are_returned_come_back_equal():
    def check(seed):
        table, frame = arrow_table(seed), polars_frame(seed)
        if len(table):
            assert fq.apply(dict, table).to_pylist() == table.to_pylist()
            assert fq.apply(dict, frame).to_dicts() == frame.to_dicts()

    each_seed(ARROW_SEEDS, check)


def test_a_batch_is_a_slice_in_its_own_library():
    def check(seed):
        for data in [pandas_frame(seed), pandas_frame(seed)["c0"]]:
            seen = []
            fq.apply(lambda x, seen=seen: seen.append(x) or [0] * len(x), data, batch_size=5)
            assert len(seen) == -(-len(data) // 5)
            for at, batch in enumerate(seen):
                assert_same(batch, data.iloc[5 * at : 5 * at + 5])
        for data in [arrow_table(seed), polars_frame(seed)]:
            seen = []
            fq.apply(lambda x, seen=seen: seen.append(x) or [0] * len(x), data, batch_size=5)
            for at, batch in enumerate(seen):
                records = "to_dicts" if isinstance(data, pl.DataFrame) else "to_pylist"
                assert batch.schema == data.schema
                assert getattr(batch, records)() == getattr(data[5 * at : 5 * at + 5], records)()

    each_seed(range(len(PANDAS_TYPES)), check)


def grouped_at_random(seed):
    rng, frame = random.Random(seed), pandas_frame(seed)
    keys = [rng.choice(["x", "y", "z", None]) for _ in range(len(frame))]
    frame["key"] = pd.Categorical(keys, ["z", "unused", "y", "x"]) if seed % 3 == 0 else keys
    frame["n"] = [rng.randrange(3) for _ in keys]
    flags = {name: rng.random() < 0.5 for name in ("sort", "dropna", "observed", "group_keys")}
    return frame.groupby(rng.choice(["key", "n", ["key", "n"]]), **flags)


@pytest.mark.filterwarnings("error:overflow")
def test_pandas_groups():
    def check(seed):
        grouped, seen = grouped_at_random(seed), []
        result = fq.apply(lambda group: seen.append(group) or len(group), grouped)
        for ours, (key, theirs) in zip(seen, grouped, strict=True):
            assert_same(ours, theirs)
            assert repr(ours.name) == repr(key)
        if seen:
            assert_same(result, grouped.size())
        # pandas restores the order of rows by their labels, and so mixes up those that share one.
        if seen and (grouped.group_keys or grouped.obj.index.is_unique):
            for fn in (lambda group: group[["c0"]], lambda group: group[["c0"]].head(1)):
                assert_same(fq.apply(fn, grouped), grouped.apply(fn))

    each_seed(range(len(PANDAS_TYPES)), check)


def test_polars_and_arrow_groups():
    def check(seed):
        rng, table = random.Random(seed), arrow_table(seed)
        keys = [rng.choice([3, 1, 2, None]) for _ in range(len(table))]
        table = table.append_column("key", pa.array(keys, pa.int8()))
        rows = table.to_pylist()
        groups = {key: [row for row in rows if row["key"] == key] for key in dict.fromkeys(keys)}
        result = fq.apply(lambda group: repr(group.to_pylist()), table.group_by("key"))
        assert result.to_pydict() == {"key": [*groups], "result": [*map(repr, groups.values())]}
        frame = polars_frame(seed).with_columns(key=pl.Series(keys, dtype=pl.Int8))
        groups = {key: x.to_dicts() for (key,), x in frame.group_by("key", maintain_order=True)}
        result = fq.apply(lambda group: repr(group.to_dicts()), frame.group_by("key"))
        assert result.rows() == [(key, repr(rows)) for key, rows in groups.items()]

    each_seed(range(len(ARROW_TYPES)), check)


def assert_same_outcome(call):
    """pandas refuses some of these functions on some types, and then so must we."""
    try:
        expected = call()
    except Exception as error:
        with pytest.raises(type(error)):
            call(engine=fq)
    else:
        assert_same(call(engine=fq), expected)


def _extended(row):
    row["extra"] = 1
    return row


ROW_FUNCTIONS = [
    lambda row: f"{row.name!r} {row.dtype} {[described(each) for each in row]}",
    lambda row: row.iloc[0],
    lambda row: None if len(str(row.name)) % 2 else len(row),
    lambda row: np.float32(len(row)),
    lambda row: [len(row), 0],
    lambda row: {"n": len(row)},
    lambda row: row,
    _extended,
]
VALUE_FUNCTIONS = [described, lambda value: value, lambda value: len(str(value)) % 3 or None]
RAW_FUNCTIONS = [lambda row: repr(row.tolist()), len, lambda row: row[::-1], lambda row: row[0]]


def test_engine_on_rows_and_columns():
    def check(seed):
        frame = pandas_frame(seed)
        for fn in [ROW_FUNCTIONS[0], random.Random(seed).choice(ROW_FUNCTIONS[1:])]:
            for axis in (1, 0) if seed % 2 and fn is not _extended else ("columns",):
                assert_same_outcome(lambda fn=fn, axis=axis, **kw: frame.apply(fn, axis, **kw))

    each_seed(PANDAS_SEEDS, check)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_engine_gives_rows_one_dtype_wherever_they_are_cut():
    import pandas as pd

    frame = pd.DataFrame({"a": [1] + [None] * 600, "b": 2}, dtype="Int64").astype(object)
    frame = frame.apply(lambda column: pd.Categorical(column, [1, 2]))
    assert_same_outcome(lambda **kw: frame.apply(lambda row: str(row.dtype), axis=1, **kw))


def test_engine_on_raw_arrays():
    def check(seed):
        frame, fn = pandas_frame(seed), random.Random(seed).choice(RAW_FUNCTIONS)
        assert_same_outcome(lambda **kw: frame.apply(fn, seed % 2, raw=True, **kw))

    each_seed(PANDAS_SEEDS, check)


def test_engine_on_values():
    def check(seed):
        series, action = pandas_frame(seed)["c0"], random.Random(seed).choice([None, "ignore"])
        for fn in VALUE_FUNCTIONS:
            assert_same_outcome(lambda fn=fn, **kw: series.map(fn, action, **kw))

    each_seed(PANDAS_SEEDS, check)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **kw: x.apply(lambda row, a, b=0: row["p"] * a + b, 1, args=(2,), b=5, **kw),
        lambda x, **kw: x.apply(lambda row, a: row.sum() * a, raw=True, args=(2,), **kw),
        lambda x, **kw: x["p"].map(lambda value, by: value * by, by=3, **kw),
        lambda x, **kw: x.apply(np.sqrt, **kw),
        lambda x, **kw: x.apply(np.sqrt, axis=1, raw=True, **kw),
        lambda x, **kw: x.apply("sum", axis=1, **kw),
        lambda x, **kw: x.apply({"p": "max"}, **kw),
        lambda x, **kw: x.apply(np.mean, axis=1, **kw),
    ],
)
def test_engine_with_arguments_and_other_kinds_of_function(call):
    frame = pd.DataFrame({"p": [1, 4, 9], "q": [0.5, 1, 2]}, index=list("abc"))
    assert_same(call(frame, engine=fq), call(frame))
