"""Checks the `combine`, `merge` and `initial` of a `reduce`."""

from __future__ import annotations

import contextlib
import copy
import numbers
import operator
import pickle
import reprlib
from collections.abc import Callable
from typing import Any

from flexiq_mp._model.options import check_callable, name_of
from flexiq_mp.errors import OptionError

_OWN_MERGES = operator.add, operator.mul, operator.or_, operator.and_, min, max
_IDENTITIES: dict[Any, int] = {operator.add: 0, operator.mul: 1}


class _Missing:
    def __repr__(self) -> str:
        return "<none>"


MISSING: Any = _Missing()


def fold_options(combine: Any, merge: Any, initial: Any) -> dict[str, Any]:
    """Return `merge`, and the totals that the `first` and the `later` ranges start from.

    Each of those is in a tuple, which is empty if a range starts from its first value.
    """
    check_callable("combine", combine)
    first = () if initial is MISSING else (copy.deepcopy(initial),)
    if merge is not None:
        check_callable("merge", merge)
        if first and _is_neutral(merge, initial) is False:
            raise OptionError(
                f"initial={reprlib.repr(initial)} is not neutral: every partial total starts from"
                " it, so it would count many times. Start from an empty total, and add this one"
                " to the result"
            )
        return {"merge": merge, "first": first, "later": first}
    if not _is_own_merge(combine):
        raise OptionError(
            f"reduce needs merge=, which joins two of {name_of(combine)}'s totals. If a value and"
            " a total are of one kind, give the same function again"
        )
    return {"merge": combine, "first": first, "later": first and _neutral_like(combine, initial)}


def options_with(new: Any, old: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options for a `combine` that replaces the `old` one.

    `merge` stays, unless it was the old function, and the new one can stand in for it.
    """
    if options["merge"] is not old or (_is_own_merge(old) and not _is_own_merge(new)):
        return options
    (initial,) = options["first"] or (MISSING,)
    return fold_options(new, None if _is_own_merge(new) else new, initial)


def _is_own_merge(combine: Any) -> bool:
    return any(combine is each for each in _OWN_MERGES)


def _neutral_like(combine: Any, initial: Any) -> tuple[Any, ...]:
    """Return a start that adds nothing, but has the type of `initial`, if there is such a thing.

    The type matters: from `np.zeros(3)`, arrays of bytes do not overflow.
    """
    if isinstance(initial, dict) and combine in (operator.add, operator.or_):
        empty = copy.copy(initial)
        with contextlib.suppress(Exception):  # It may be frozen.
            empty.clear()
            return (empty,)
    if _is_neutral(combine, initial):
        return (copy.deepcopy(initial),)
    if (identity := _IDENTITIES.get(combine)) is None:
        return ()
    if isinstance(initial, numbers.Number):
        return (type(initial)(identity),)  # type: ignore[call-arg]
    if hasattr(initial, "shape"):  # an array, a matrix, a Series or a DataFrame
        with contextlib.suppress(Exception):  # It holds no plain numbers.
            neutral = initial**0 * identity  # Unlike a product, the power has no NaN.
            combine(initial, neutral)
            return (neutral,)
    return ()


def _is_neutral(merge: Callable[[Any, Any], Any], initial: Any) -> bool | None:
    """Tell whether two copies of `initial` merge into the same again. None if that is unclear."""
    if isinstance(initial, dict) and _overwrites(merge, initial):
        return False
    try:
        twice = merge(copy.deepcopy(initial), copy.deepcopy(initial))
        equality: object = type(initial).__eq__
        if equality is object.__eq__ and twice is not None:
            return _is_equal(vars(twice), vars(initial)) or _is_same(twice, initial)
        return _is_equal(twice, initial) or _is_same(twice, initial)
    except Exception:
        return None


def _overwrites(merge: Callable[[Any, Any], Any], initial: dict[Any, Any]) -> bool:
    """Tell whether the entries of `initial`, as the later total, replace the earlier one's."""
    try:
        earlier, later = copy.deepcopy(initial), copy.deepcopy(initial)
        for key in initial:
            earlier[key] = object()
        merged = merge(earlier, later)
        return bool(initial) and all(merged[key] is later[key] for key in initial)
    except Exception:
        return False


def _is_equal(one: Any, other: Any) -> bool:
    equal = one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _is_same(one: Any, other: Any) -> bool | None:
    """Tell for unequal values whether that is only because of a NaN, or of identity."""
    if " at 0x" in repr(getattr(other, "__dict__", other)):
        return None
    return pickle.dumps(one) == pickle.dumps(other)
