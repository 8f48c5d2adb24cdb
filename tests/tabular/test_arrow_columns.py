"""Python values become Arrow columns without loss, and one type is settled over many batches."""

import datetime as dt
import random
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from flexiq_mp._formats.arrow import arrow_type, fit, settle, widen
from flexiq_mp._formats.column_types import NULL, merge

NOON = dt.datetime(2024, 5, 1, 12)
PARIS = NOON.replace(tzinfo=ZoneInfo("Europe/Paris"))
EAST = NOON.replace(tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=30)))
EXACT = [
    ([None, 2**62 + 1], pa.int64()),
    ([1, 2**63], pa.uint64()),
    ([-1, 2**63, None], pa.decimal128(38, 0)),
    ([1, 10**50], pa.decimal256(76, 0)),
    ([1, 2.5, 2**53], pa.float64()),
    ([np.float32(0.1), None], pa.float32()),
    ([np.float32(0.1), 0.1, np.int8(3)], pa.float64()),
    ([True, None, np.False_], pa.bool_()),
    ([Decimal("1.5"), 10**20, Decimal("0.001"), Decimal("1E+3")], pa.decimal128(38, 3)),
    ([PARIS, None], pa.timestamp("us", "Europe/Paris")),
    ([EAST], pa.timestamp("us", "+05:30")),
    ([PARIS, EAST], pa.timestamp("us", "UTC")),
    ([NOON, pd.Timestamp(1), np.datetime64("2020-01-01T00:00:01")], pa.timestamp("ns")),
    ([dt.timedelta(1), pd.Timedelta(1), np.timedelta64(3, "s")], pa.duration("ns")),
    ([[], None, [None], [1], [2.5]], pa.list_(pa.float64())),
    ([{"a": None}, None, {"a": [2**63]}], pa.struct({"a": pa.list_(pa.uint64())})),
    ([None, None], pa.null()),
]


@pytest.mark.parametrize(("values", "expected"), EXACT)
def test_values_come_back_equal_however_they_are_cut_into_batches(values, expected):
    array, _, misfits = settle(values)
    assert (array.type, array.to_pylist(), misfits) == (expected, values, {})
    shuffled = random.Random(1).sample(values, len(values))
    known, arrays = NULL, []
    for array, found, _ in [settle([each]) for each in shuffled]:
        known, arrays = merge(known, found), [*arrays, array]
    assert arrow_type(known) == expected
    assert [widen(array, expected).to_pylist()[0] for array in arrays] == shuffled


def test_dicts_with_differing_keys_keep_every_value():
    array, found, _ = settle([{"a": 1}, {}, {"b": "x", "a": pd.NA}])
    assert array.to_pylist() == [{"a": 1, "b": None}, {"a": None, "b": None}, {"a": None, "b": "x"}]
    wider = arrow_type(settle([{"c": 1.5, "a": 0.5}], found)[1])
    assert widen(array, wider).to_pylist()[0] == {"a": 1.0, "b": None, "c": None}
    assert settle([{1: "x"}, None, {}])[0].to_pylist() == [[(1, "x")], None, []]


def test_numpy_vectors_become_lists():
    array = settle([np.ones(2, "f4"), None, np.zeros(1, "f4")])[0]
    assert (array.type, array.to_pylist()) == (pa.list_(pa.float32()), [[1, 1], None, [0]])


@pytest.mark.parametrize(
    ("good", "bad", "reason"),
    [
        (1, True, "bool and int"),
        (0.5, 2**53 + 1, "rounded"),
        (2**53 + 1, 0.5, "rounded"),
        (0.5, Decimal(1), "decimal and float"),
        ("a", b"a", "bytes and text"),
        ("a", "\ud800", "surrogates"),
        (NOON, PARIS, "time zone"),
        (NOON, NOON.date(), "date and datetime"),
        (NOON.time(), PARIS.timetz(), "time zone"),
        (Decimal(1), Decimal("NaN"), "not a number"),
        (1, 10**80, "81 digits"),
        ([1], ["a"], "text and int"),
        ({"a": 1}, {"a": "x"}, "text and int"),
        (1, object(), "type object"),
    ],
)
def test_a_value_that_does_not_fit_with_earlier_ones_stands_alone(good, bad, reason):
    array, _, misfits = settle([good, None, bad, good, bad])
    assert array.to_pylist() == [good, None, None, good, None]
    assert list(misfits) == [2, 4]
    assert reason in str(misfits[2])


@pytest.mark.parametrize(
    ("target", "good", "bad"),
    [
        (pa.int8(), [1, 2.0], [1.5, 300, True, "1"]),
        (pa.float64(), [1, 0.5], [2**53 + 1, "1"]),
        (pa.decimal128(5, 2), [Decimal("1.5"), 7], [Decimal("0.001"), 10**4, 0.5]),
        (pa.timestamp("s"), [NOON], [NOON.replace(microsecond=1), PARIS, 5]),
        (pa.timestamp("ms", "UTC"), [PARIS], [NOON]),
        (pa.large_string(), ["a"], [1, b"a"]),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "b", "a"], [1]),
        (pa.list_(pa.int32(), 2), [[1, 2]], [[1], "ab", [1.5, 1]]),
        (pa.large_list(pa.int32()), [[1, 2], []], [{"a": 1}]),
        (pa.struct({"a": pa.int8()}), [{"a": 1}], [{"b": 1}, {"a": 0.5}, [1]]),
        (pa.map_(pa.string(), pa.int8()), [[("a", 1)]], [{"a": 0.5}, {1: 1}, 3]),
    ],
)
def test_a_fixed_type_takes_only_what_it_holds_exactly(target, good, bad):
    array, misfits = fit([*good, None, *bad], target)
    assert (array.type, array.to_pylist()) == (target, good + [None] * (1 + len(bad)))
    assert list(misfits) == list(range(len(good) + 1, len(array)))
