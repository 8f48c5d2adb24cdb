"""Each option of `map` applies to the single row or group, and bad input is named."""

import os
import random
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import kill, note, run_script

import flexiq_mp as fq
from flexiq_mp._formats.frames import source

STORED = {"store": "jobs.db", "run_id": "job", "workers": 0}


def orders():
    columns = {"shop": ["a", "b", "a", "c"], "qty": [1, 0, 2, 4]}
    return pd.DataFrame(columns, index=pd.Index(list("wxyz"), name="id"))


def test_a_failure_names_its_label_and_a_retry_gives_the_series():
    with pytest.raises(ZeroDivisionError) as raised:
        fq.apply(lambda row: 8 // row["qty"], orders(), usecols=["qty"])
    assert raised.value.__notes__[-1].endswith("in row 'x', on the item {'qty': 0}")
    run = fq.last_run()
    assert [(x.place, x.index, x.item) for x in run.failures()] == [("row 'x'", 1, {"qty": 0})]
    result = run.retry(lambda row: 8 // row["qty"] if row["qty"] else -1).result()
    assert result.to_dict() == {"w": 8, "x": -1, "y": 4, "z": 2}


def test_collect_leaves_a_missing_value_and_skip_leaves_the_row_out(capsys):
    big = 2**62 + 1
    result = fq.apply(lambda n: big // n, orders()["qty"], on_error="collect")
    assert (result.dtype, result.tolist()) == ("Int64", [big, pd.NA, big // 2, big // 4])
    assert capsys.readouterr().err.count("no result for 1 failed row (ZeroDivisionError") == 1
    assert fq.last_run().result(on_error="collect").equals(result)
    assert fq.last_run().result(on_error="skip").index.tolist() == ["w", "y", "z"]
    result = fq.apply(lambda row: {"n": 8 // row["qty"]}, orders(), on_error="skip")
    assert (result["n"].dtype, result["n"].to_dict()) == ("int64", {"w": 8, "y": 4, "z": 2})
    for on_error, expected in ("collect", [8, None]), ("skip", [8]):
        result = fq.apply(lambda n: 8 // n, pl.Series([1, 0]), on_error=on_error, workers=0)
        assert result.to_list() == expected


def test_a_failed_group_is_named_by_its_key_in_any_process():
    def share(group):
        return 12 // int(group["qty"].sum())

    result = fq.apply(share, orders().groupby("shop"), on_error="collect", **STORED)
    assert result.to_dict() == {"a": 4, "b": None, "c": 3}
    with fq.Client("jobs.db") as client:
        (failure,), (report,) = client.run("job").failures(), client.run("job").errors()
    assert (failure.place, failure.item.index.tolist()) == ("group 'b'", ["x"])
    assert str(report).startswith("group 'b': ZeroDivisionError")
    grouped = pl.from_pandas(orders()).group_by("shop")
    assert fq.apply(share, grouped, on_error="skip", workers=0).rows() == [("a", 4), ("c", 3)]


def test_a_crash_a_timeout_and_a_retry_each_cost_one_row():
    def task(row):
        if row["n"] == 300:
            kill()
        if row["n"] == 301:
            time.sleep(60)
        if row["n"] == 302 and note("attempts") == 1:
            raise ValueError
        return row["n"]

    frame = pd.DataFrame({"n": range(600)}, index=range(1_000, 1_600))
    result = fq.apply(task, frame, task_timeout=0.5, max_retries=1, on_error="collect")
    assert result.dropna().tolist() == [n for n in range(600) if n not in (300, 301)]
    assert [(each.place, type(each.exception)) for each in fq.last_run().failures()] == [
        ("row 1300", fq.WorkerCrashedError),
        ("row 1301", fq.TaskTimeoutError),
    ]


def test_seeds_kwargs_and_progress(capsys):
    def draw(_, scale):
        return random.random() * scale

    options = {"seed": 3, "kwargs": {"scale": 2}}
    expected = fq.map(draw, range(4), **options)
    assert fq.apply(draw, orders(), **options).tolist() == expected
    grouped = orders().groupby("shop")
    assert fq.apply(draw, grouped, workers=0, progress=True, **options).tolist() == expected[:3]
    assert "group" in capsys.readouterr().err


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("bad", [threading.Lock(), Unloadable()], ids=["pickling", "unpickling"])
def test_a_cell_that_cannot_travel_fails_alone(bad):
    cells = [Path("a"), [bad], {1}, np.random.default_rng(0)]
    frame = orders().assign(cell=cells)
    objects = pl.DataFrame([pl.Series("cell", cells, dtype=pl.Object)])
    for data, fn, options in [
        (frame, lambda row: 1, {}),
        (frame["cell"], lambda value: 1, {}),
        (frame, lambda batch: [1] * len(batch), {"batch_size": 3}),
        (frame.groupby("shop"), lambda group: 1, {}),
        (objects, lambda row: 1, {}),
        (objects, lambda batch: [1] * len(batch), {"batch_size": 3}),
    ]:
        assert fq.apply(fn, data, on_error="collect", workers=0, **options).sum() in (2, 3)
        (failure,) = fq.last_run().failures()
        assert (failure.index, type(failure.exception)) == (1, fq.SerializationError)
    array = frame["cell"].to_numpy()
    results = fq.map(lambda x: [1] * len(x), array, batch_size=3, on_error="collect", workers=0)
    assert [each == 1 for each in results] == [True, False, True, True]
    with pytest.raises(fq.SerializationError) as raised:
        frame.apply(len, axis=1, engine=fq)
    assert "in row 'x'" in raised.value.__notes__[-1]


def stamp(_):
    """Differs on every call, so that a result shows whether it was reused."""
    return os.urandom(6).hex()


def stamps(batch):
    return [stamp(None) for _ in range(len(batch))]


def new_in(before, after):
    known = set(before)
    return [at for at, each in enumerate(after) if each not in known]


def events(numbers):
    return pd.DataFrame(
        {
            "n": numbers,
            "key": [n % 5 for n in numbers],
            "text": [None if n % 7 == 0 else f"é{n}" for n in numbers],
            "share": [np.nan if n % 3 == 0 else n / 2 for n in numbers],
            "when": pd.to_datetime(numbers, unit="D", utc=True),
            "kind": pd.Categorical([n % 2 for n in numbers]),
        }
    )


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas, pa.Table.from_pandas])
def test_a_rerun_runs_only_the_rows_and_groups_that_changed(convert):
    def run(numbers):
        data = convert(events(numbers))
        grouped = data.groupby("key") if isinstance(data, pd.DataFrame) else data.group_by("key")
        by_key = fq.apply(lambda x: {"id": stamp(x)}, grouped, **STORED | {"run_id": "groups"})
        batched = fq.apply(stamps, data, batch_size=4, **STORED | {"run_id": "batches"})
        results = fq.apply(stamp, data, **STORED), batched, by_key["id"]
        return [np.asarray(each).tolist() for each in results]

    numbers = list(range(30))
    first = run(numbers)
    assert run(numbers) == first
    numbers[12] = 52
    edited = run(numbers)
    assert list(map(new_in, first, edited)) == [[12], [12], [2]]
    rows, batched, groups = map(new_in, edited, run([*numbers[:27], 99, *numbers[27:]]))
    # Batches and groups show pandas' labels, and the later ones have changed.
    is_labelled = isinstance(convert(orders()), pd.DataFrame)
    assert rows == [27]
    assert (batched, groups) == (([27, 28, 29, 30], [2, 3, 4]) if is_labelled else ([27], [4]))


def test_what_the_function_cannot_see_does_not_rerun_and_what_it_can_does():
    frame = events(list(range(4)))
    first = fq.apply(stamp, frame, usecols=["n", "when"], **STORED)
    other = frame.assign(text="x").set_axis(list("abcd"))
    assert fq.apply(stamp, other, usecols=["n", "when"], **STORED).tolist() == first.tolist()
    zoned = frame.assign(when=frame["when"].dt.tz_convert("Asia/Tokyo"))
    for changed in zoned, frame.astype({"n": float}):
        assert len(new_in(first, fq.apply(stamp, changed, usecols=["n", "when"], **STORED))) == 4
    options = {**STORED, "run_id": "codes", "batch_size": 2}
    codes = fq.apply(lambda batch: batch.cat.codes, frame["kind"], **options)
    reordered = frame["kind"].cat.reorder_categories([1, 0])
    assert fq.apply(lambda batch: batch.cat.codes, reordered, **options).tolist() == [*1 - codes]


@pytest.mark.usefixtures("small_blocks")
def test_map_hands_over_slices_of_an_array():
    def describe(batch):
        return [(type(batch), batch.dtype, len(batch), row.tolist()) for row in batch]

    grid = np.asfortranarray(np.arange(40, dtype=">i2").reshape(20, 2))
    expected = [(np.ndarray, grid.dtype, 5, row) for row in grid.tolist()]
    assert fq.map(describe, grid, batch_size=5, workers=0) == expected
    masked = np.ma.masked_less(np.arange(9), 4)
    assert fq.map(lambda x: x.tolist(), masked, batch_size=5, workers=0) == masked.tolist()
    mapped = np.lib.format.open_memmap("grid.npy", "w+", float, (20, 2))
    first = fq.map(stamps, mapped, batch_size=4, **STORED)
    mapped[7] = 1
    assert len(new_in(first, fq.map(stamps, mapped, batch_size=4, **STORED))) == 1
    with pytest.raises(ValueError, match="read-only"):
        fq.map(lambda batch: batch.fill(1), mapped, batch_size=4, workers=0)


def test_blocks_stay_small_with_large_cells_and_large_with_large_categories(monkeypatch):
    blocks, chunk_of = [], source.FrameSource._chunk_of
    monkeypatch.setattr(source, "_BLOCK_BYTES", 20_000)
    monkeypatch.setattr(
        source.FrameSource, "_chunk_of", lambda self, new: blocks.extend(new) or chunk_of(self, new)
    )
    cells = pd.Series([b""] * 300 + [os.urandom(8_000) for _ in range(40)])
    assert fq.apply(len, cells, workers=0).sum() == 320_000
    assert max(block.payload.size for block in blocks) < 40_000
    blocks.clear()
    names = pd.Series([f"name {n}" for n in range(3_000)], dtype="category")
    assert fq.apply(list, names, batch_size=1_000, workers=0).tolist() == names.tolist()
    assert len(blocks) <= 6


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([1], {}, "not list. Use fq.map"),
        (pl.LazyFrame({"a": [1]}), {}, "collect"),
        (pd.Series([1], pd.to_datetime([0])).resample("D"), {}, "Grouper"),
        (orders(), {"usecols": "qty"}, "must be a list"),
        (orders(), {"usecols": ["qyt"]}, "'qyt', but the columns are 'shop', 'qty'"),
        (orders(), {"usecols": []}, "at least one"),
        (orders()["qty"], {"usecols": ["qty"]}, "a series has none"),
        (orders(), {"usecol": ["qty"]}, "usecols"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(fq.OptionError, match=message):
        fq.apply(len, data, **options)


def test_columns_of_one_name_are_mentioned():
    with pytest.warns(UserWarning, match="last of the columns named 'a'"):
        result = fq.apply(repr, pd.DataFrame([[1, 2]], columns=["a", "a"]), workers=0)
    assert result.tolist() == ["{'a': 2}"]


def test_pandas_needs_no_pyarrow_and_workers_need_no_pandas():
    out, _ = run_script(
        """
        import sys
        sys.modules["pyarrow"] = None
        import flexiq_mp as fq
        assert fq.apply and fq.__pandas_udf__ and not {"numpy", "pandas"} & set(sys.modules)
        import pandas as pd

        def imported(row):
            return f"{row} {sorted({'pandas', 'polars'} & set(sys.modules))}"

        frame = pd.DataFrame({"s": ["é", None], "n": pd.array([1, None])})
        frame["c"] = pd.Categorical(["a", "a"])
        print(ascii(fq.apply(imported, frame, workers=1).tolist()), "polars" in sys.modules)
        """
    )
    rows = ["{'s': 'é', 'n': 1, 'c': 'a'} []", "{'s': nan, 'n': None, 'c': 'a'} []"]
    assert out.strip() == f"{rows!a} False"
