import collections
import dataclasses
import datetime
import decimal
import functools
import pickle
import re
import struct
import sys
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flexiq_mp._fingerprint.digests import describe_changes, differing, fingerprint
from flexiq_mp._fingerprint.keys import keys_of

NAN = float("nan")


class Box:
    def __init__(self, value):
        self.value = value


class Tags(set):
    pass


@dataclasses.dataclass
class Lenient:
    key: int
    note: str = dataclasses.field(compare=False)


def adder(n):
    return lambda x: x + n


def ring(*values):
    boxes = [Box(value) for value in values]
    for box, following in zip(boxes, boxes[1:] + boxes[:1], strict=True):
        box.following = following
    return boxes[0]


def clique(*values):
    boxes = [Box(value) for value in values]
    for box in boxes:
        box.others = set(boxes) - {box}
    return set(boxes)


def nest(depth, core, width=1):
    for _ in range(depth):
        core = [core] * width
    return core


def frame_by_column():
    frame = pd.DataFrame({"a": [1.0, 2.0]})
    frame["b"] = [3.0, NAN]
    return frame


GRID = np.arange(12.0).reshape(3, 4)
TIMES = pd.Series(pd.date_range("2020-01-01", periods=2, tz="UTC"))
SAME = {
    "nan": (NAN, -NAN),
    "sharing": ([[1]] * 2, [[1], [1]]),
    "interning": ([sys.intern("a b"), "a b"], [" ".join("ab"), " ".join("ab")]),
    "set order": ({0, 8, 16}, {16, 8, 0}),
    "set subclass": (Tags([0, 8]), Tags([8, 0])),
    "no __eq__": (Box([1]), Box([1])),
    "cycle": (ring(1, 2, 3), ring(1, 2, 3)),
    "sets in a cycle": (clique(*range(9)), clique(*reversed(range(9)))),
    "memory order": (GRID, np.asfortranarray(GRID)),
    "strides": (GRID[:, ::2], GRID[:, ::2].copy()),
    "array nan": (np.array([NAN]), np.array([-NAN])),
    "empty array": (np.zeros((0, 2)), np.ones((0, 2))),
    "blocks": (frame_by_column(), pd.DataFrame(np.array([[1, 3], [2, NAN]]), columns=["a", "b"])),
    "closure": (adder(1), adder(1)),
}
DIFFERENT = {
    "int, float": (1, 1.0),
    "int, bool": (1, True),
    "zeros": (0.0, -0.0),
    "complex": (1j, 2j),
    "tuple, list": ((1,), [1]),
    "set, frozenset": ({1}, frozenset({1})),
    "bytes, bytearray": (b"a", bytearray(b"a")),
    "bytes, array": (b"a", np.array([97], "u1")),
    "long text": ("a" * 999, "a" * 998 + "\ud800"),
    "nesting": ([[1], 2], [[1, 2]]),
    "dict order": ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
    "ordered dict": (collections.OrderedDict(a=1), collections.OrderedDict(a=2)),
    "deque": (collections.deque([1]), collections.deque([2])),
    "decimal": (decimal.Decimal("1.0"), decimal.Decimal("1.00")),
    "date": (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
    "pattern": (re.compile("a"), re.compile("a", re.I)),
    "struct": (struct.Struct("i").pack, struct.Struct("d").pack),
    "ignored field": (Lenient(1, "a"), Lenient(1, "b")),
    "cycle": (ring(1, 2, 3), ring(1, 3, 2)),
    "place in a cycle": (ring(1, 2), ring(2, 1)),
    "far in a cycle": (ring(*[0] * 40, 1, 0), ring(*[0] * 41, 1)),
    "dtype": (np.zeros(2, "i8"), np.zeros(2, "f8")),
    "shape": (GRID, GRID.reshape(4, 3)),
    "transposed": (GRID[:, :3], GRID[:, :3].T),
    "scalar, array": (np.float64(1), np.array(1.0)),
    "complex array": (np.array([complex(NAN, 1)]), np.array([complex(NAN, 2)])),
    "object array": (np.array([1], object), np.array([1.0], object)),
    "records": (np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")])),
    "mask": (np.ma.array([1], mask=[True]), np.ma.array([1], mask=[False])),
    "index": (pd.Series([1], [0]), pd.Series([1], [1])),
    "columns": (pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})),
    "text column": (pd.DataFrame({"a": ["x", None]}), pd.DataFrame({"a": [None, "x"]})),
    "categories": (pd.Series(["x"], dtype="category"), pd.Series(["y"], dtype="category")),
    "zone": (TIMES, TIMES.dt.tz_convert("Asia/Tokyo")),
    "closure": (adder(1), adder(2)),
    "partial": (functools.partial(max, 1), functools.partial(max, 2)),
    "builtin": (min, max),
    "bound builtin": ("a".join, "b".join),
    "ufunc": (np.frompyfunc(adder(1), 1, 1), np.frompyfunc(adder(2), 1, 1)),
}


def verdicts(old, new):
    """Whether each way of comparing finds a difference: alone, in bulk, and among objects."""
    return {
        differing([old], [new]) == [0],
        differing([Box(0), old], [Box(0), new]) == [1],
        fingerprint(old, "x") != fingerprint(new, "x"),
        fingerprint([old] * 40, "x") != fingerprint([new] * 40, "x"),
    }


@pytest.mark.parametrize("case", SAME)
def test_equal_values_are_the_same(case):
    assert verdicts(*SAME[case]) == {False}


@pytest.mark.parametrize("case", DIFFERENT)
def test_unequal_values_differ(case):
    assert verdicts(*DIFFERENT[case]) == {True}


nests = st.recursive(
    st.sampled_from([None, 0, 1, True, 1.0, 0.0, -0.0, NAN, "", "a", b"a"]),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.booleans(), inner),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(nests, nests)
def test_plain_data_differs_when_its_repr_does(old, new):
    assert verdicts(old, new) == {repr(old) != repr(new)}
    assert verdicts(old, pickle.loads(pickle.dumps(old))) == {False}


class Unpicklable(datetime.tzinfo):
    def __reduce__(self):
        raise TypeError


def typed_values():
    """Each differs from every other, though many are `==`."""
    noon = datetime.datetime(2020, 1, 1, 12)
    zones = [datetime.UTC, zoneinfo.ZoneInfo("UTC"), zoneinfo.ZoneInfo("Europe/Oslo")]
    leaves = [noon, noon.date(), noon.time(), noon.replace(fold=1), datetime.timedelta(1)]
    leaves += [noon.replace(tzinfo=zone) for zone in zones]
    leaves += [pd.Timestamp(noon), pd.Timestamp(noon).as_unit("s"), pd.NaT, pd.NA, uuid.UUID(int=1)]
    leaves += [decimal.Decimal("1.0"), decimal.Decimal("1.00"), 1, 1.0, "1", None, "1" * 5000]
    shapes = [lambda x: x, lambda x: {"a": x, "b": NAN}, lambda x: [x] * 9, lambda x: (x, noon)]
    shapes += [lambda x: [x] * 600, lambda x: Box([x] * 9), lambda x: [x, {1, 2}]]
    return [[shape(leaf) for leaf in leaves] for shape in shapes]


def test_the_key_of_an_item_with_dates_depends_on_its_content_alone():
    groups = typed_values()
    alone = [keys_of([value])[0] for group in groups for value in group]
    assert len(set(alone)) == len(alone)
    assert [key for group in typed_values() for key in keys_of(group)] == alone
    for stranger in ([], [Box(0)], [datetime.time(tzinfo=Unpicklable())]):
        assert keys_of([*groups[0], *groups[1], *stranger])[:40] == alone[:40]


def test_dates_differ_by_content_and_not_by_sharing():
    for old, new in zip(typed_values(), typed_values(), strict=True):
        assert differing(old, new) == []
        assert differing(old[1:], new[:-1]) == list(range(len(old) - 1))
    shared = [datetime.date(2020, 1, 1)] * 9
    apart = [datetime.date(2020, 1, 1) for _ in shared]
    assert verdicts(shared, apart) == {False}
    assert keys_of([shared]) == keys_of([apart])


@pytest.mark.parametrize(("depth", "width"), [(5000, 1), (100, 50)])
def test_deep_and_much_shared_structures(depth, width):
    assert verdicts(nest(depth, 1, width), nest(depth, 1, width)) == {False}
    assert verdicts(nest(depth, 1, width), nest(depth, 2, width)) == {True}


def test_the_end_of_a_large_array_counts():
    old, new = np.zeros((2, 300_000))
    new[-1] = 1
    assert verdicts(old, new) == {True}


def test_positions_of_differing_items():
    assert differing(range(5), [0, 9, 2, 3.0, 4]) == [1, 3]
    assert differing([], []) == []
    with pytest.raises(ValueError, match="2 items with 1"):
        differing([1, 2], [1])


def test_an_items_class_counts_by_name():
    def item(name, size):
        return type(name, (), {"size": size})()

    assert differing([item("A", 1), item("A", 1)], [item("A", 2), item("B", 1)]) == [1]


def test_stored_digests_stay_valid():
    value = [1, 2.5, "é" * 300, b"x", None, {"k": {1, 2}}, list(range(99)), GRID, 1j]
    value.append(value)
    assert fingerprint(value, "args") == {"args": "26ff7001adacf8a5077db8a6"}


def test_changes_are_described_briefly():
    old = {"function": "1", "function a": "1", "value B": "1"}
    assert describe_changes(old, old) == []
    assert describe_changes(old, {"function": "1", "function a": "2", "class C": "1"}) == [
        "function a changed",
        "class C is new",
        "value B is no longer used",
    ]
    many = describe_changes(dict.fromkeys("abcdefgh", "1"), dict.fromkeys("abcdefgh", "2"))
    assert many[4:] == ["e changed", "and 3 more"]


def test_another_python_is_named_as_the_cause():
    new = fingerprint(adder(1), "function")
    old = dict.fromkeys(new, "030a")
    assert describe_changes(old, new) == [
        f"the Python version changed from 3.10 to 3.{sys.version_info.minor}"
    ]


def test_a_legacy_run_is_excused_only_from_added_parts():
    old, new = {"function": "1"}, {"function": "1", "+extension fast": "2"}
    assert describe_changes(old, new) == ["extension fast is new"]
    assert describe_changes(old, new, is_legacy=True) == []
    assert describe_changes(old, new | {"function": "3"}, is_legacy=True) == ["function changed"]
