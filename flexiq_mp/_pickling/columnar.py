"""Pickles many like values by their columns, where pickle would reduce each one by itself.

That is several times quicker for dates, decimals, plain instances, and rows that hold those. They
load as an ordinary list. The arguments of `from_columns` are part of the store's format.
"""

from __future__ import annotations

import contextlib
import copyreg
from collections import deque
from collections.abc import Callable, Iterable
from enum import Enum
from gc import get_referents
from itertools import chain, compress, islice, repeat
from operator import is_not, itemgetter
from typing import Any

from flexiq_mp._pickling.packed import Cells, dicts_of
from flexiq_mp._pickling.pickler import Pickler
from flexiq_mp._pickling.reading import PICKLING_ERRORS, LoadFailure
from flexiq_mp._pickling.snapshots import SCALARS, has_only_attributes, is_named_tuple
from flexiq_mp.stored import stored_name

_MAX_WIDTH = 256
# These reduce to a call of their class.
_CALLED = frozenset(
    {"decimal.Decimal", *(f"datetime.{each}" for each in ("date", "datetime", "time", "timedelta"))}
)
# These cannot lead back to their row, which would then be pickled a second time.
_LEAVES = _CALLED | {"datetime.timezone", "zoneinfo.ZoneInfo", "uuid.UUID", "fractions.Fraction"}
_LEAVES |= {"pathlib.PosixPath", "pathlib.WindowsPath"}
_CONTAINERS = frozenset({dict, list, tuple})


class _Unsuited(Exception):
    """The values must be pickled one by one."""


class _Columns:
    """Unpickles as the result of `from_columns`."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return from_columns, self.arguments


def by_columns(values: list[Any], pickler: Pickler) -> object | None:
    """Return what to pickle in the place of the values, or None if nothing would be gained."""
    if not any(map(_may_gain, (values[0], values[len(values) // 2], values[-1]))):
        return None
    try:
        _of_rows(values[:: len(values) // 4], pickler)  # Most that are unsuited show it at once.
        return _of_rows(values, pickler)
    except (_Unsuited, TypeError):  # A metaclass may make its classes unhashable.
        return None


def _may_gain(value: Any) -> bool:
    """Tell whether pickle would reduce the value, or a part of it."""
    kind = type(value)
    if kind is dict or kind is tuple:
        parts = get_referents(value) if len(value) <= _MAX_WIDTH else ()
        return any(_name_of(each) in _CALLED for each in {*map(type, parts)} - SCALARS)
    return kind is not list and kind not in SCALARS


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _of_rows(values: list[Any], pickler: Pickler) -> _Columns:
    """Take apart values that are of one class, or None."""
    kinds = set(map(type, values))
    if len(kinds) == 2 and type(None) in kinds:
        is_present = bytes(map(is_not, values, repeat(None)))
        return _Columns("some", is_present, [_of_rows([*compress(values, is_present)], pickler)])
    kind: Any = kinds.pop()
    # A pickle holds a repeated object once. Only an immutable one may become several.
    least = len(values) // 2 if _name_of(kind) in _CALLED else len(values)
    if kinds or len(set(map(id, values))) < least:
        raise _Unsuited
    if kind is dict:
        return _of_dicts(values, pickler)
    if kind is tuple:
        return _Columns("tuples", None, _fields(values, pickler))
    if kind in copyreg.dispatch_table or not pickler.has_no_rule_for(kind):
        raise _Unsuited
    if _name_of(kind) in _CALLED:
        return _Columns("calls", kind, _arguments(kind, values, pickler))
    if is_named_tuple(kind) and getattr(kind.__getnewargs__, "__module__", "") == "collections":
        return _Columns("new", Cells([kind]), _fields(values, pickler))
    if has_only_attributes(kind):
        states: list[Any] = [*map(vars, values)]
        return _Columns("instances", Cells([kind]), [_of_dicts(states, pickler)])
    raise _Unsuited


def _arguments(kind: Any, values: list[Any], pickler: Pickler) -> list[object]:
    """Return the columns of the arguments from which pickle would make the values."""
    if kind.__name__ == "Decimal":
        return [[*map(str, values)]]
    if "__reduce_ex__" in vars(kind):
        reductions = map(kind.__reduce_ex__, values, repeat(5))
    else:
        reductions = map(kind.__reduce__, values)
    # Only a time zone adds an argument, so their number tells whether all have one or none has.
    rows = map(itemgetter(1), reductions)
    return _columns(rows, len(values), len(values[0].__reduce__()[1]), pickler)


def _of_dicts(dicts: list[dict[Any, Any]], pickler: Pickler) -> _Columns:
    keys = [*dicts[0]]
    columns = _columns(map(dict.values, dicts), len(dicts), len(keys), pickler)
    all_keys = [*chain.from_iterable(dicts)]
    if set(map(type, all_keys)) != {str} or all_keys != keys * len(dicts):
        raise _Unsuited
    return _Columns("dicts", keys, columns)


def _fields(tuples: list[Any], pickler: Pickler) -> list[object]:
    if len(set(map(len, tuples))) > 1:
        raise _Unsuited
    return _columns(tuples, len(tuples), len(tuples[0]), pickler)


def _columns(rows: Iterable[Any], count: int, width: int, pickler: Pickler) -> list[object]:
    """Turn rows into columns. To keep the rows would set off the garbage collector."""
    if not 0 < width <= _MAX_WIDTH:
        raise _Unsuited
    cells = [*islice(chain.from_iterable(rows), count * width + 1)]
    if len(cells) != count * width:
        raise _Unsuited
    return [_column(cells[at::width], pickler) for at in range(width)]


def _column(cells: list[Any], pickler: Pickler) -> object:
    if not (kinds := set(map(type, cells)) - SCALARS):
        return cells
    if kinds <= _CONTAINERS:
        distinct = dict(zip(map(id, cells), cells, strict=True)).values()
        if not SCALARS.issuperset(map(type, get_referents(*distinct))):
            raise _Unsuited
    elif not all(_name_of(each) in _LEAVES or issubclass(each, Enum) for each in kinds):
        raise _Unsuited
    else:
        with contextlib.suppress(_Unsuited):
            return _of_rows(cells, pickler)
    return Cells(cells)


@stored_name
def from_columns(form: str, head: Any, columns: list[list[Any]]) -> list[Any]:
    """Build values as their own pickles would. If any fail, give `Cells` with their failures."""
    build = _BUILDERS[form]
    if type(head) is Cells and type(head := head[0]) is LoadFailure:
        return Cells([head] * len(columns[0]))
    is_intact = not any(type(x) is Cells and LoadFailure in map(type, x) for x in columns)
    if form == "some":
        return build(head, columns) if is_intact else Cells(build(head, columns))
    with contextlib.suppress(*PICKLING_ERRORS):
        if is_intact:
            return build(head, columns)
    values = Cells()
    for row in zip(*columns, strict=True):
        try:
            failure = next((each for each in row if type(each) is LoadFailure), None)
            values.append(failure or build(head, [[each] for each in row])[0])
        except PICKLING_ERRORS as cause:
            values.append(LoadFailure(cause))
    return values


def _with_nones(is_present: bytes, columns: list[list[Any]]) -> list[Any]:
    take = iter(columns[0]).__next__
    return [take() if each else None for each in is_present]


def _instances(kind: Any, columns: list[list[Any]]) -> list[Any]:
    (states,) = columns
    instances = [*map(kind.__new__, repeat(kind, len(states)))]
    if hasattr(kind, "__setstate__"):  # The class has changed since.
        deque(map(kind.__setstate__, instances, states), 0)
    else:
        deque(map(dict.update, map(vars, instances), states), 0)
    return instances


_BUILDERS: dict[str, Callable[[Any, list[list[Any]]], list[Any]]] = {
    "some": _with_nones,
    "dicts": lambda keys, columns: dicts_of(keys, columns, len(columns[0])),
    "tuples": lambda _, columns: [*zip(*columns, strict=True)],
    "calls": lambda kind, columns: [*map(kind, *columns)],
    "new": lambda kind, columns: [*map(kind.__new__, repeat(kind), *columns)],
    "instances": _instances,
}
