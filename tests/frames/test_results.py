"""The results of `apply` become columns without loss, in the form that the input calls for."""

import datetime as dt
import enum
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from frames.random_frames import assert_same

import flexiq_mp as fq

NOON = dt.datetime(2024, 5, 1, 12)
PARIS, TOKYO = (NOON.replace(tzinfo=ZoneInfo(name)) for name in ("Europe/Paris", "Asia/Tokyo"))
BIG = 2**62 + 1
SALES = {"shop": ["b", "a", "b", "c"], "qty": [1, 2, 3, 4]}


class Size(enum.IntEnum):
    SMALL = 1


def returning(values, series=pd.Series, **options):
    return fq.apply(values.__getitem__, series(range(len(values))), workers=0, **options)


@pytest.mark.parametrize(
    ("values", "in_pandas", "in_polars"),
    [
        ([1, BIG], "int64", pl.Int64),
        ([None, BIG], "Int64", pl.Int64),
        ([np.int64(BIG), pd.NA], "Int64", pl.Int64),
        ([1, 2**63 + 1, None], "UInt64", pl.UInt64),
        ([-1, 2**64 + 1], "object", pl.Int128),
        ([1, 10**50], "object", pl.Object),
        ([1, 0.5, None], "float64", pl.Float64),
        ([BIG, 0.5], "object", pl.Object),
        ([np.float32(0.5), None], "float32", pl.Float32),
        ([np.float64(0.1)] * 2, "float64", pl.Float64),
        ([True, False], "bool", pl.Boolean),
        ([np.True_, np.False_], "bool", pl.Boolean),
        ([True, None], "boolean", pl.Boolean),
        ([True, 2], "object", pl.Object),
        ([None, "a"], "str", pl.String),
        (["a", 1], "object", pl.Object),
        (["\ud800"], "object", pl.Object),
        ([Decimal("0.10"), 3, None], "object", pl.Decimal(38, 2)),
        ([NOON, None], "datetime64[us]", pl.Datetime("us")),
        ([PARIS, None], "datetime64[us, Europe/Paris]", pl.Datetime("us", "Europe/Paris")),
        ([PARIS, TOKYO], "object", pl.Datetime("us", "UTC")),
        ([NOON, PARIS], "object", pl.Object),
        ([NOON, NOON.date()], "object", pl.Object),
        ([[1], [], [0.5], None], "object", pl.List(pl.Float64)),
        ([[BIG], [0.5]], "object", pl.Object),
        ([{"a": 1}, 2], "object", pl.Object),
        ([Size.SMALL], "object", pl.Int64),
        ([None, None], "object", pl.Null),
        ([], "object", pl.Null),
    ],
)
def test_a_column_holds_each_result_exactly(values, in_pandas, in_polars):
    expected = [None if each is pd.NA else each for each in values]
    result = returning(values)
    assert str(result.dtype) == in_pandas
    assert result.astype(object).where(result.notna(), None).tolist() == expected
    result = returning(values, pl.Series)
    assert (result.dtype, result.to_list()) == (in_polars, expected)


def test_types_are_settled_over_all_results():
    def late(n):
        return {"text": None, "n": n} if n < 2_999 else {"n": 0.5, "text": "a", "new": BIG}

    result = fq.apply(late, pd.Series(range(3_000)))
    assert result.dtypes.astype(str).to_dict() == {"text": "str", "n": "float64", "new": "Int64"}
    assert result.iloc[-1].tolist() == ["a", 0.5, BIG]
    assert result["n"][:-1].tolist() == list(range(2_999))
    for series in pl.Series(range(3_000)), pa.array(range(3_000)):
        table = pa.table(fq.apply(late, series, workers=0))
        assert table[2_998:].to_pydict() == {
            "text": [None, "a"],
            "n": [2_998, 0.5],
            "new": [None, BIG],
        }


def test_dicts_and_series_give_a_frame_that_may_be_changed():
    frame = pd.DataFrame(SALES, index=pd.Index(list("wxyz"), name="id"))
    expected = pd.DataFrame({"a": [1, 2, 3, 4], "b": list("babc")}, index=frame.index)
    for kind in dict, pd.Series:
        result = fq.apply(lambda x, f=kind: f({"a": x["qty"], "b": x["shop"]}), frame, workers=0)
        assert_same(result, expected)
        result.iloc[0, 0], result.index.name = 9, "other"
    assert frame.index.name == "id"
    assert returning([{}, {}]).shape == (2, 0)
    assert_same(returning([{"a": 1}, None]), pd.DataFrame({"a": pd.array([1, None])}))


def test_a_result_that_fits_no_arrow_column_fails_as_its_row(capsys):
    values = [{"a": 1}, {"a": "x"}, {"a": 3}, {"a": object}]
    with pytest.raises(fq.SerializationError, match="column 'a', text and int") as raised:
        returning(values, pa.array)
    assert "in row 1," in raised.value.__notes__[-1]
    assert fq.last_run().retry(lambda n: {"a": -n}).result()["a"].to_pylist() == [1, -1, 3, -3]
    assert returning(values, pa.array, on_error="collect")["a"].to_pylist() == [1, None, 3, None]
    assert [(each.place, each.item) for each in fq.last_run().failures()] == [
        ("row 1", 1),
        ("row 3", 3),
    ]
    result = fq.apply(lambda n: "x" if n == 2 else 6 // n, pa.array(range(4)), on_error="skip")
    assert result.to_pylist() == [6, 2]
    assert [each.index for each in fq.last_run().failures()] == [0, 2]
    assert "skipped 2 failed rows" in capsys.readouterr().err


def by_shop(fn, **flags):
    return fq.apply(fn, pd.DataFrame(SALES).groupby("shop", **flags), workers=0)


@pytest.mark.parametrize("flags", [{}, {"sort": False}, {"as_index": False}, {"group_keys": False}])
@pytest.mark.parametrize(
    "fn",
    [
        lambda group: pd.Series({"low": group["qty"].min(), "n": len(group)}),
        lambda group: group[["qty"]].cumsum(),
        lambda group: group["qty"].cumsum(),
        lambda group: group["qty"].nlargest(1),
        lambda group: group[["qty"]].describe(),
        lambda group: None if group.name == "a" else group[["qty"]].head(1),
    ],
)
def test_groups_results_are_joined_as_pandas_joins_them(fn, flags):
    assert_same(by_shop(fn, **flags), pd.DataFrame(SALES).groupby("shop", **flags).apply(fn))


@pytest.mark.parametrize(
    "fn",
    [
        lambda group: group["qty"].nlargest(2),
        lambda group: group["qty"].head(2),
        lambda group: group["qty"][group["qty"] > 0],
        lambda group: (group["qty"] * group["price"]).nlargest(1),
        lambda group: pd.Series([group["qty"].min(), group["qty"].max()]),
        lambda group: group["qty"].quantile([0, 1]),
        lambda group: group["qty"].value_counts(),
    ],
)
@pytest.mark.parametrize("group_keys", [True, False])
def test_a_single_group_gives_what_it_gives_among_several(fn, group_keys):
    frame = pd.DataFrame({"shop": [*"aaabbb"], "qty": [1, 0, 2] * 2, "price": 1.5})
    alone, among = (
        fq.apply(fn, rows.groupby("shop", group_keys=group_keys), workers=0)
        for rows in (frame[:3], frame)
    )
    assert type(alone) is type(among)
    assert alone.equals(among.iloc[: len(among) // 2])


def test_groups_results_by_key():
    keys = pd.Index(["a", "b", "c"], name="shop")
    assert_same(by_shop(lambda x: {"n": len(x)}), pd.DataFrame({"n": [1, 2, 1]}, index=keys))
    assert by_shop(len, as_index=False).to_dict("list") == {"shop": [*keys], "result": [1, 2, 1]}
    counts = by_shop(lambda group: group["shop"].value_counts())
    assert counts.fillna(0).to_numpy().tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 1]]
    totals = fq.apply(sum, pd.DataFrame(SALES).groupby("shop")["qty"], workers=0)
    assert_same(totals, pd.Series([2, 4, 4], keys, name="qty"))
    days = pd.DataFrame({"day": pd.to_datetime(["2024-01-03", "2024-01-01"]), "qty": [1, 2]})
    by_day = days.groupby(pd.Grouper(key="day", freq="D"))
    assert_same(fq.apply(lambda x: x["qty"].sum(), by_day, workers=0), by_day["qty"].sum().rename())


def test_groups_of_polars_and_arrow_stand_beside_their_keys():
    frame, table = pl.DataFrame(SALES), pa.table(SALES)
    expected = {"shop": ["b", "a", "c"], "sum": [4, 2, 4]}
    result = fq.apply(
        lambda x: {"sum": x["qty"].sum(), "shop": x["shop"][0]}, frame.group_by("shop")
    )
    assert result.to_dict(as_series=False) == expected
    result = fq.apply(lambda x: {"sum": pc.sum(x["qty"])}, table.group_by("shop"), workers=0)
    assert result.to_pydict() == expected
    result = fq.apply(lambda x: {"shop": len(x)}, table.group_by("shop"), workers=0)
    assert result.to_pydict() == {"shop": ["b", "a", "c"], "shop_result": [2, 1, 1]}
    windows = frame.rolling("qty", period="2i")
    assert fq.apply(lambda x: x["shop"], windows, workers=0).rows() == windows.agg("shop").rows()
    odd = frame.group_by(odd=pl.col("qty") % 2)
    assert fq.apply(lambda x: x.tail(1), odd, workers=0).rows() == [("b", 3), ("c", 4)]


def test_keys_may_be_selectors_or_have_a_dictionary_in_each_chunk():
    expected = {"shop": ["b", "a", "c"], "result": [2, 1, 1]}
    selected = pl.DataFrame(SALES).group_by(pl.exclude("qty"))
    assert fq.apply(len, selected, workers=0).to_dict(as_series=False) == expected
    chunks = [pa.array(shops).dictionary_encode() for shops in (["b", "a"], ["b", "c"])]
    table = pa.table({"shop": pa.chunked_array(chunks)})
    assert fq.apply(len, table.group_by("shop"), workers=0).to_pydict() == expected


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_whose_columns_differ_are_joined_without_rounding(make):
    def part(group):
        return make({"id": [BIG], "x": [1]} if len(group) == 2 else {"x": [0.5]})

    data = make(SALES)
    grouped = data.groupby("shop", sort=False) if make is pd.DataFrame else data.group_by("shop")
    result = pa.table(fq.apply(part, grouped, workers=0)).select(["id", "x"])
    assert result.to_pydict() == {"id": [BIG, None, None], "x": [1, 0.5, 0.5]}


@pytest.mark.parametrize("series", [pd.Series, pa.array, lambda values: pa.chunked_array([values])])
@pytest.mark.parametrize("odd", ["plain", "", "Zürich \0 🙂", None, 1, "\ud800"])
def test_many_strings_make_the_column_that_a_few_do(series, odd):
    values = ["a", "bc", odd]

    def outcome(repeats):
        column = returning(values[:2] * repeats + values, series, on_error="collect")
        if series is pd.Series:
            return column.dtype, repr(column.tolist()[-3:])
        return type(column), column.type, column.to_pylist()[-3:]

    assert outcome(1_000) == outcome(0)


@pytest.mark.parametrize("by", [["qty"], ["kind", "qty"]])
def test_the_nan_labels_of_several_results_are_one_column(by):
    sales = pd.DataFrame({"shop": [*"aabbb"], "kind": "x", "qty": [1, np.nan, 1, np.nan, np.nan]})
    counts = fq.apply(
        lambda group: group.groupby(by, dropna=False).size(), sales.groupby("shop"), workers=2
    )
    assert counts.to_numpy().tolist() == [[1, 1], [1, 2]]


def test_two_nan_keys_of_one_result_keep_their_values():
    frame = returning([{float("nan"): 1, float("nan"): 2}, {float("nan"): 3}])
    assert frame.fillna(0).to_numpy().tolist() == [[1, 2], [3, 0]]
