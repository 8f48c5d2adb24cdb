"""Values that are pickled by their columns load as if each had been pickled by itself."""

import dataclasses
import datetime as dt
import enum
import pickle
import uuid
import zoneinfo
from decimal import Decimal
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flexiq_mp._fingerprint import keys

COUNT = 400


@dataclasses.dataclass(frozen=True)
class Booking:
    first: object
    second: object


class Pair(NamedTuple):
    first: object
    second: object


class Key(enum.StrEnum):
    DAY = "day"


class Day(dt.date):
    pass


def day(n):
    return dt.date(2020, 1, 1) + dt.timedelta(n)


def cut(link, values):
    return list(link.caller.blocks(values, 0, snapshots=False))


def has_columns(blocks):
    return any(b"from_columns" in block.payload.data for block in blocks)


ZONES = st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(hours=2), "x")])
KINDS = [
    st.dates(),
    st.datetimes(),
    st.datetimes(timezones=ZONES),
    st.times(timezones=ZONES),
    st.timedeltas(),
    st.decimals(),
    st.floats(),
    st.text(max_size=3),
    st.uuids(),
    st.lists(st.dates() | st.integers(), max_size=2),
    st.sampled_from([Key.DAY, Day(2020, 1, 1), True, 1]),
]
SHAPES = [
    lambda first, _: first,
    lambda *both: both,
    lambda first, second: {"day": first, "b": second},
    Booking,
    Pair,
]
ODD_ONES = [
    None,
    (day(0),),
    {"b": 1, "day": day(0)},
    {Key.DAY: day(0), "b": 1},
    {"day": day(0)},
    Day(2020, 1, 2),
]


@settings(max_examples=150)
@given(st.data())
def test_values_arrive_as_plain_pickle_gives_them(new_link, data):
    first, second = (data.draw(st.sampled_from(KINDS)) for _ in range(2))
    first = first | st.none() if data.draw(st.booleans()) else first
    pairs = data.draw(st.lists(st.tuples(first, second), min_size=1, max_size=5))
    shape = data.draw(st.sampled_from(SHAPES))
    values = [shape(*pickle.loads(pickle.dumps(pairs[n % len(pairs)]))) for n in range(100)]
    for odd in data.draw(st.lists(st.sampled_from(ODD_ONES), max_size=1)):
        values[data.draw(st.integers(0, 99))] = odd
    link = new_link()
    assert repr(link.send(values)) == repr((values, {}))
    assert repr(link.unpack(link.caller, link.reply(values))) == repr((values, {}))


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_goes_by_columns_and_keeps_its_keys_for_a_rerun(link, shape):
    values = [shape(day(n) if n % 7 else None, Decimal(n)) for n in range(1, COUNT)]
    blocks = cut(link, values)
    assert has_columns(blocks)

    def keys_in(blocks):
        recorded = [link.caller.unpack(each, keys.RecordingUnpickler) for each in blocks]
        assert not any(broken for _, broken in recorded)
        return keys.keys_of([value for some, _ in recorded for value in some])

    assert keys_in(blocks) == keys_in([block for each in values for block in cut(link, [each])])


def test_what_is_shared_stays_shared_and_a_row_may_hold_itself(link):
    today, options = day(0), {"a": 1}
    values, _ = link.send([(day(n), today, options, uuid.UUID(int=n)) for n in range(200)])
    assert values[9][1] is values[199][1]
    assert values[9][2] is values[199][2]
    rows = [{"day": day(n), "rows": []} for n in range(COUNT)]
    rows[301]["rows"].append(rows[301])
    row = link.send(rows)[0][301]
    assert row["rows"][0] is row


def test_a_repeated_row_is_pickled_once(link):
    rows = [Booking(day(n), n) for n in range(150)]
    (block,) = cut(link, rows + rows[:30])
    values, _ = link.worker.unpack(block)
    assert len(set(map(id, values))) == 150
    assert not has_columns(cut(link, rows * 100))


class Span(tuple):
    __slots__ = ()
    _fields = "start", "stop"

    def __new__(cls, start, length):
        return super().__new__(cls, (start, start + length))

    def __getnewargs__(self):
        return self[0], self[1] - self[0]


def test_a_named_tuple_may_say_how_it_is_made(link):
    spans = [Span(n, 2) for n in range(COUNT)]
    assert link.send(spans) == (spans, {})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_part_that_cannot_be_loaded_fails_only_its_value(link, shape, monkeypatch):
    class Missing(zoneinfo.ZoneInfo):
        def __reduce__(self):
            return zoneinfo.ZoneInfo, ("No/Where",)

    Missing.__module__, Missing.__name__ = "zoneinfo", "ZoneInfo"
    zones = {150: Missing("UTC")}
    moments = [dt.datetime(2020, 1, 1, tzinfo=zones.get(n, dt.UTC)) for n in range(200)]
    sent = [None if n == 3 else shape(each, n) for n, each in enumerate(moments)]
    blocks = cut(link, sent)
    assert has_columns(blocks)
    values, broken = link.unpack(link.worker, blocks)
    assert "No/Where" in str(broken.pop(150))
    assert (values, broken) == ([*sent[:150], None, *sent[151:]], {})


@pytest.mark.parametrize("replacement", [None, NamedTuple("Pair", [("only", int)])])
def test_a_class_that_has_gone_or_changed_fails_only_its_values(link, monkeypatch, replacement):
    blocks = cut(link, [*(Pair(n, n) for n in range(COUNT)), *map(day, range(COUNT))])
    monkeypatch.setitem(globals(), "Pair", replacement)
    if replacement is None:
        monkeypatch.delitem(globals(), "Pair")
    values, broken = link.unpack(link.worker, blocks)
    assert sorted(broken) == [*range(COUNT)]
    assert values[COUNT:] == [*map(day, range(COUNT))]


def test_a_scripts_class_travels_and_its_own_hooks_are_kept(cell, link):
    script = cell(
        """
        class Plain:
            def __init__(self, n): self.n = n
        class Hooked(Plain):
            def __getstate__(self): return {"n": -self.n}
        """
    )
    for kind, sign in (script.Plain, 1), (script.Hooked, -1):
        items = [*map(kind, range(COUNT))]
        assert has_columns(cut(link, items)) == (kind is script.Plain)
        assert link.map(lambda each: each.n, items) == [sign * n for n in range(COUNT)]
    results = link.map(script.Plain, range(COUNT))
    assert [(type(each), each.n) for each in results] == [(script.Plain, n) for n in range(COUNT)]
