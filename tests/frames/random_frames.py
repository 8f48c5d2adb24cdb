"""Seeded random frames with every common type of column and index, and ways to compare values."""

import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

WORDS = ["", "a", "plain", "naïve", "日本語", "🙂 x", "nul\0", "long " * 9]
DAY = dt.datetime(2024, 3, 30, 12)


def _ints(rng):
    return rng.choice([0, 1, -7, 2**53 + 1, -(2**62), rng.randrange(100)])


def _small(rng):
    return rng.randrange(100)


def _floats(rng):
    return rng.choice([0.0, -0.0, 1.5, float("inf"), rng.random()])


def _bools(rng):
    return rng.random() < 0.5


def _words(rng):
    return rng.choice(WORDS)


def _moments(rng):
    return DAY + dt.timedelta(hours=rng.randrange(48))


def _spans(rng):
    return dt.timedelta(seconds=rng.randrange(-9, 9))


def _decimals(rng):
    return Decimal(rng.randrange(999)).scaleb(-2)


def _lists(rng):
    return [rng.randrange(9) for _ in range(rng.randrange(3))]


def _anything(rng):
    boxed = [np.int8(3), np.float32(0.5), np.True_, pd.NA, pd.NaT, np.datetime64("2020-01-01")]
    return rng.choice(
        [*boxed, np.nan, 2**70, "text", (1, 2), [1], {"k": 1}, b"raw", Decimal(1), DAY]
    )


# Each is a dtype, what draws a value, and whether values may be missing.
PANDAS_TYPES = [
    *[("int64", _ints, False), ("uint8", _small, False), ("int32", _small, False)],
    *[("float64", _floats, True), ("float32", _floats, True), ("float16", _floats, False)],
    *[("bool", _bools, False), ("complex128", _floats, False), (object, _anything, True)],
    *[("Int64", _ints, True), ("UInt8", _small, True), ("Float64", _floats, True)],
    *[("boolean", _bools, True), ("str", _words, True), ("string[python]", _words, True)],
    *[("string[pyarrow]", _words, True), (object, _words, True), ("category", _words, True)],
    *[(pd.StringDtype("python", np.nan), _words, True), ("category", _small, True)],
    *[("category", _moments, True), ("datetime64[ns]", _moments, True)],
    *[("datetime64[s, Europe/Paris]", lambda rng: _moments(rng).replace(tzinfo=dt.UTC), True)],
    *[("timedelta64[us]", _spans, True), ("period[D]", _moments, True)],
    *[("int64[pyarrow]", _ints, True), ("bool[pyarrow]", _bools, True)],
    *[("timestamp[us][pyarrow]", _moments, True), (pd.ArrowDtype(pa.string()), _words, True)],
    *[(pd.ArrowDtype(pa.list_(pa.int8())), _lists, True), ("Sparse[int]", _small, False)],
    *[("interval", lambda rng: pd.Interval(0, _small(rng)), False)],
]
ARROW_TYPES = [
    *[(pa.int64(), _ints), (pa.uint8(), _small), (pa.float32(), _floats), (pa.bool_(), _bools)],
    *[(pa.string(), _words), (pa.large_string(), _words), (pa.string_view(), _words)],
    *[(pa.binary(), lambda rng: _words(rng).encode()), (pa.decimal128(9, 2), _decimals)],
    *[(pa.timestamp("us"), _moments), (pa.timestamp("ms", "Europe/Paris"), _moments)],
    *[(pa.date32(), lambda rng: _moments(rng).date()), (pa.duration("us"), _spans)],
    *[(pa.time64("us"), lambda rng: _moments(rng).time()), (pa.list_(pa.int64()), _lists)],
    *[(pa.struct({"n": pa.int64()}), lambda rng: {"n": _ints(rng)}), (pa.null(), lambda _: None)],
    *[(pa.dictionary(pa.int32(), pa.string()), _words)],
]


def _values(rng, draw, length, may_miss=True):
    share = rng.choice([0, 0.3]) if may_miss else 0
    return [None if rng.random() < share else draw(rng) for _ in range(length)]


def _length(rng):
    return rng.choice([0, 1, 2, 9, 9, 23, 23])


def _index(rng, length):
    words, numbers = (_values(rng, draw, length, False) for draw in (_words, _small))
    return rng.choice(
        [
            pd.RangeIndex(length),
            pd.RangeIndex(2 * length, 0, -2, name="down"),
            pd.Index(words, name="word"),
            pd.date_range(DAY, periods=length, tz="Asia/Tokyo"),
            pd.MultiIndex.from_arrays([words, numbers], names=["word", "number"]),
            pd.CategoricalIndex(words),
        ]
    )


def pandas_frame(seed):
    """The first column goes through all the types, as the seed grows."""
    rng = random.Random(seed)
    length, first = _length(rng), PANDAS_TYPES[seed % len(PANDAS_TYPES)]
    others = rng.choice([[first], rng.sample(PANDAS_TYPES, rng.randrange(4))])
    columns = {
        f"c{at}": pd.Series(_values(rng, draw, length + 2, may_miss), dtype=dtype)
        for at, (dtype, draw, may_miss) in enumerate([first, *others])
    }
    return pd.DataFrame(columns).iloc[1:-1].set_axis(_index(rng, length))


def arrow_table(seed):
    """It is a slice of two chunks."""
    rng = random.Random(seed)
    length, types = _length(rng), [ARROW_TYPES[seed % len(ARROW_TYPES)]]
    types += rng.sample(ARROW_TYPES, 2)
    columns = {
        f"c{at}": pa.chunked_array([pa.array(_values(rng, draw, n), kind) for n in (3, length)])
        for at, (kind, draw) in enumerate(types)
    }
    return pa.table(columns).slice(1, length)


def polars_frame(seed):
    frame = pl.from_arrow(arrow_table(seed), rechunk=False)
    if seed % 4 == 0:
        cells = [Decimal(n) if n % 2 else complex(n) for n in range(len(frame))]
        frame = frame.with_columns(pl.Series("objects", cells, dtype=pl.Object))
    return frame


def described(value):
    """Text that differs for values of another type, as 1 and 1.0 are, and is equal for NaNs."""
    if isinstance(value, dict):
        return repr({name: described(each) for name, each in value.items()})
    return "numpy.nan" if value is np.nan else f"{type(value).__name__} {value!r}"


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    check = pd.testing.assert_series_equal if ours.ndim == 1 else pd.testing.assert_frame_equal
    check(ours, theirs, check_exact=True)
