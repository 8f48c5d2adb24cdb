"""A Parquet job builds only the columns that its function can see, and gives the same file."""

import datetime as dt
import functools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flexiq_mp as fq
from flexiq_mp._formats.parquet.projection import keys_seen_by
from flexiq_mp._worker.call_shapes import bound, with_kwargs

KNOWN = {
    "return row": "",
    "return {'x': row['a'] + len(row['b'])}": "ab",
    "row['x'] = row['a']; return row": "a",
    "row['c'] = 1; return row": "",
    "row['a'] += 1; return row": "a",
    "row[KEY] = row.get('a', 0); return row": "a",
    "row['x' if row['a'] % 7 else 'y'] = 1; return row": "a",
    "row['d'].append(1); return row": "d",
    "row.update(x=row['a'], c=None); return row": "a",
    "row |= {'x': 1}; return row": "",
    "return row | {'x': row['a'] if row['b'] else 0, 'y': 1}": "ab",
    "return {**row, 'x': row['a'] % 2 or row['b'] == 'k', KEY: 0}": "ab",
    "return {**row, **dict(x=1)}": "",
    "return {**row, **({'x': 1, 'y': 2} if row['a'] % 5 else {'y': 2, 'x': 1})}": "a",
    "new = row.copy(); new['x'] = new['b']; return new": "b",
    "return row if row['a'] % 3 else None": "a",
    "return row if row['a'] % 9 else {'x': 1}": "a",
    "row['x'] = 1 // (row['a'] % 50); return row": "a",
    "row['x'] = f\"{row['a']:>{row.get('missing', 3)}}\"; return row": ["a", "missing"],
}
UNKNOWN = [
    "row['x'] = row[KEY]; return row",
    "row['x'] = row['a' if KEY == 'a' else KEY]; return row",
    "row['x'] = row[KEY if KEY else 'a']; return row",
    "row['x'] = row.get('' + KEY); return row",
    "row['x'] = row.get('C'.lower()); return row",
    "row['x'] = len(row); return row",
    "row['x'] = str(row); return row",
    "row['x'] = 'c' in row; return row",
    "row['x'] = '{c}'.format(**row); return row",
    "row['x'] = '%(c)s' % row; return row",
    "row['x'] = [*row]; return row",
    "row['x'] = [row[key] for key in 'ac']; return row",
    "row['x'] = list(map(row.get, 'ac')); return row",
    "row['x'] = eval('ro' + KEY.replace('c', 'w'))['c']; return row",
    "row['x'] = row.copy(); return row",
    "row['x'] = row.pop('c'); return row",
    "row['x'] = row.setdefault('c', 0); return row",
    "del row['c']; return row",
    "other = row; return {'x': other[KEY]}",
    "one = other = row; return {'x': len(other), 'y': one['a']}",
    "one, other = row, row.copy(); return {'x': len(one), 'y': len(other)}",
    "return {'x': len(row.copy())}",
    "return {'x': len(row | {'y': 1})}",
    "return {'x': len({**row, 'y': 1 if KEY else 2})}",
    "return {'x': len(row if KEY else {})}",
    "return {'x': len(row or {})}",
    "return {'x': max(row, key=len)}",
    "return {'x': row == {}}",
    "return {'c': 0, **row}",
    "return {'x': 0} | row",
    "return [row, row]",
    "yield row",
    "match row:\n        case {'c': found}: return {'x': found}",
    "for key in row: row[key] = str(row[key])\n    return row",
]


def function(*statements):
    scope = {"KEY": "c"}
    exec("def task(row):\n    " + "\n    ".join(statements), scope)
    return scope["task"]


@pytest.fixture
def source():
    count = 600
    columns = {
        "c": [n / 2 for n in range(count)],
        "a": range(count),
        "b": [None if n % 11 == 10 else f"k{n % 4}" for n in range(count)],
        "d": [[n] for n in range(count)],
        "e": [dt.datetime(2020, 1, 1) + dt.timedelta(n) for n in range(count)],
        "f": pa.array(["u", "v"] * (count // 2)).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), "in.parquet", row_group_size=250)
    return "in.parquet"


def written(fn, source):
    report = fq.map_rows(fn, source, "out.parquet", workers=0, on_error="collect")
    with open("out.parquet", "rb") as file:
        return report.rows_written, file.read()


def assert_same_as_with_whole_rows(fn, source):
    assert written(fn, source) == written(lambda row: fn(row), source)


@pytest.mark.parametrize(("body", "keys"), KNOWN.items())
def test_a_function_that_names_its_keys(source, body, keys):
    assert keys_seen_by(function(body)) == set(keys)
    assert_same_as_with_whole_rows(function(body), source)


@pytest.mark.parametrize("body", UNKNOWN)
def test_any_other_use_of_the_row_may_see_all_keys(body):
    assert keys_seen_by(function(body)) is None


def test_a_text_that_names_the_row_may_be_for_a_library_that_reads_it():
    assert keys_seen_by(function("return {'x': render('{row[c]}')}")) is None
    assert keys_seen_by(function("return {'x': frame.query(TEXT)}")) is None
    assert keys_seen_by(function("'Scores a row.'", "return row")) == set()


def test_keywords_are_looked_through():
    def task(row, factor):
        return {"x": row["a"] * factor}

    assert keys_seen_by(bound(with_kwargs(task, {"factor": 2}))) == {"a"}
    assert keys_seen_by(functools.partial(task, factor=2)) == {"a"}
    assert keys_seen_by(functools.partial(task, {})) is None


def test_random_mixtures_of_statements(source):
    chance = random.Random(1)
    bodies = [*KNOWN, *KNOWN, *KNOWN, *(each for each in UNKNOWN if "\n" not in each)]
    for _ in range(40):
        first, second, last = chance.choices(bodies, k=3)
        first, second = (each.replace("return ", "kept = ") for each in (first, second))
        task = function(first, f"if row['a'] % 4: {second}", last)
        if keys_seen_by(task) is not None:
            assert_same_as_with_whole_rows(task, source)


@pytest.mark.parametrize(
    "column",
    [pa.array([0, 2**62], pa.timestamp("ms")), pa.array([b"a", b"\xff"]).view(pa.string())],
)
def test_a_value_that_python_cannot_hold_fails_its_row_even_if_unseen(column):
    pq.write_table(pa.table({"a": [1, 2], "b": column}), "in.parquet")
    assert written(function("return row"), "in.parquet")[0] == 1
