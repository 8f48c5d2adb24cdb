"""Checks the `combine`, `merge` and `initial` of a `reduce`."""

from __future__ import annotations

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
    if not any(combine is each for each in _OWN_MERGES):
        raise OptionError(
            f"reduce needs merge=, which joins two of {name_of(combine)}'s totals. If a value and"
            " a total are of one kind, give the same function again"
        )
    return {"merge": combine, "first": first, "later": first and _neutral_like(combine, initial)}


def _neutral_like(combine: Any, initial: Any) -> tuple[Any, ...]:
    """Return a start that adds nothing, but has the type of `initial`, if there is such a thing.

    The type matters: from `np.zeros(3)`, arrays of bytes do not overflow.
    """
    if _is_neutral(combine, initial):
        return (copy.deepcopy(initial),)
    if (identity := _IDENTITIES.get(combine)) is None:
        return ()
    if isinstance(initial, numbers.Number):
        return (type(initial)(identity),)  # type: ignore[call-arg]
    if hasattr(initial, "fill") and getattr(initial, "shape", None):  # a NumPy array
        neutral = initial.copy()
        neutral.fill(identity)
        return (neutral,)
    return ()


def _is_neutral(merge: Callable[[Any, Any], Any], initial: Any) -> bool | None:
    """Tell whether two copies of `initial` merge into the same again. None if that is unclear."""
    try:
        twice = merge(copy.deepcopy(initial), copy.deepcopy(initial))
        equality: object = type(initial).__eq__
        if equality is object.__eq__ and twice is not None:
            return _is_equal(vars(twice), vars(initial)) or _is_same(twice, initial)
        return _is_equal(twice, initial) or _is_same(twice, initial)
    except Exception:
        return None


def _is_equal(one: Any, other: Any) -> bool:
    equal = one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)


def _is_same(one: Any, other: Any) -> bool | None:
    """Tell for unequal values whether that is only because of a NaN, or of identity."""
    if " at 0x" in repr(getattr(other, "__dict__", other)):
        return None
    return pickle.dumps(one) == pickle.dumps(other)
