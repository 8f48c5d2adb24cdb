"""`reduce`, which folds a map's results in the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Unpack, overload

from flexiq_mp._api.call import Call
from flexiq_mp._api.options import CallKeywords, CallOptions, documented
from flexiq_mp._model.fold_options import MISSING, fold_options
from flexiq_mp._model.records import NodeKind
from flexiq_mp.errors import OptionError
from flexiq_mp.stored import public

R = TypeVar("R")
S = TypeVar("S")


@overload
def reduce(
    fn: Callable[..., R],
    items: Iterable[Any],
    combine: Callable[[Any, Any], Any],
    *,
    merge: Callable[[Any, Any], Any] | None = ...,
    **options: Unpack[CallKeywords],
) -> R: ...
@overload
def reduce(
    fn: Callable[..., Any],
    items: Iterable[Any],
    combine: Callable[[Any, Any], Any],
    *,
    merge: Callable[[Any, Any], Any] | None = ...,
    initial: S,
    **options: Unpack[CallKeywords],
) -> S: ...
@public
@documented
def reduce(
    fn: Callable[..., Any],
    items: Iterable[Any],
    combine: Callable[[Any, Any], Any],
    *,
    merge: Callable[[Any, Any], Any] | None = None,
    initial: Any = MISSING,
    **options: Unpack[CallKeywords],
) -> Any:
    """Return `functools.reduce(combine, map(fn, items), initial)`, folded on worker processes.

    `combine(total, value)` may change and return `total`. Memory does not grow with the input.
    The values are folded in fixed ranges, so a sum of floats is the same on every run, but may
    differ from the loop's in its last digits. on_error="collect" is refused: use "skip".

    Options:
        merge: Joins two totals, the earlier first. It is needed unless `combine` is
            `operator.add`, `mul`, `or_`, `and_`, `min` or `max`.
        initial: The total to start from. With `merge`, each range starts from a copy, so it
            must be neutral. Without it, an empty input is an error.
        {call options}
        {run options}
        {task options}

    Example:
        import collections
        import flexiq_mp as fq

        def add(counts, more):
            counts.update(more)
            return counts

        texts = ["a b", "b c"]
        counts = fq.reduce(str.split, texts, add, merge=add, initial=collections.Counter())
    """
    if options.get("on_error") == "collect":
        raise OptionError(
            "reduce has no place for a Failure: pass on_error='skip' to leave failed items out,"
            " and find them in fq.last_run().failures()"
        )
    fold = combine, (), fold_options(combine, merge, initial)
    return Call.of_items(fn, items, NodeKind.MAP, CallOptions.parse(options), fold=fold).total()
