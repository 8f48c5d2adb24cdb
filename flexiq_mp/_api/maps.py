"""`map`, `starmap` and `imap`, with their overloads for type checkers."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from flexiq_mp._api.options import (
    CallKeywords,
    CallOptions,
    CommonKeywords,
    WithKwargsKeywords,
    documented,
)
from flexiq_mp._model.options import OnError
from flexiq_mp._model.records import NodeKind
from flexiq_mp.stored import public

if TYPE_CHECKING:
    from flexiq_mp._api.call import Call
    from flexiq_mp._model.status import Failure

T = TypeVar("T")
R = TypeVar("R")
_Awaited = Coroutine[Any, Any, R]
_Yielded = Iterator[R] | AsyncIterator[R]
_Items = Iterable[Any]
_Collect = Literal["collect"]
_NoFailures = Literal["raise", "skip"]


def _call(
    fn: Any, items: _Items, kind: NodeKind, given: Any, more: tuple[_Items, ...] = ()
) -> Call:
    options = CallOptions.parse(given)
    options.start_workers(items)
    from flexiq_mp._api.call import Call  # The engine loads while the first workers start.

    return Call.of_items(fn, items, kind, options, more)


# There is an overload for each form of arguments (one iterable, several, or one with `kwargs`),
# each kind of function, and each with and without "collect". They stay apart, because a checker
# infers no type for a lambda that fits two. The last is for `batch_size`.


# fmt: off
@overload
def map(
    fn: Callable[[T], _Awaited[R]], items: Iterable[T], *,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[R]: ...
@overload
def map(
    fn: Callable[[T], _Awaited[R]], items: Iterable[T], *,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[R | Failure]: ...
@overload
def map(
    fn: Callable[[T], _Yielded[R]], items: Iterable[T], *,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[list[R]]: ...
@overload
def map(
    fn: Callable[[T], _Yielded[R]], items: Iterable[T], *,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[list[R] | Failure]: ...
@overload
def map(
    fn: Callable[[T], R], items: Iterable[T], *,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[R]: ...
@overload
def map(
    fn: Callable[[T], R], items: Iterable[T], *,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[R | Failure]: ...
@overload
def map(
    fn: Callable[..., _Awaited[R]], items: _Items, second: _Items, /, *more: _Items,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[R]: ...
@overload
def map(
    fn: Callable[..., _Awaited[R]], items: _Items, second: _Items, /, *more: _Items,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[R | Failure]: ...
@overload
def map(
    fn: Callable[..., _Yielded[R]], items: _Items, second: _Items, /, *more: _Items,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[list[R]]: ...
@overload
def map(
    fn: Callable[..., _Yielded[R]], items: _Items, second: _Items, /, *more: _Items,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[list[R] | Failure]: ...
@overload
def map(
    fn: Callable[..., R], items: _Items, second: _Items, /, *more: _Items,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[R]: ...
@overload
def map(
    fn: Callable[..., R], items: _Items, second: _Items, /, *more: _Items,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[R | Failure]: ...
@overload
def map(
    fn: Callable[..., _Awaited[R]], items: _Items, *,
    on_error: _NoFailures = ..., **options: Unpack[WithKwargsKeywords],
) -> list[R]: ...
@overload
def map(
    fn: Callable[..., _Awaited[R]], items: _Items, *,
    on_error: _Collect, **options: Unpack[WithKwargsKeywords],
) -> list[R | Failure]: ...
@overload
def map(
    fn: Callable[..., _Yielded[R]], items: _Items, *,
    on_error: _NoFailures = ..., **options: Unpack[WithKwargsKeywords],
) -> list[list[R]]: ...
@overload
def map(
    fn: Callable[..., _Yielded[R]], items: _Items, *,
    on_error: _Collect, **options: Unpack[WithKwargsKeywords],
) -> list[list[R] | Failure]: ...
@overload
def map(
    fn: Callable[..., R], items: _Items, *,
    on_error: _NoFailures = ..., **options: Unpack[WithKwargsKeywords],
) -> list[R]: ...
@overload
def map(
    fn: Callable[..., R], items: _Items, *,
    on_error: _Collect, **options: Unpack[WithKwargsKeywords],
) -> list[R | Failure]: ...
@overload
def map(
    fn: Callable[..., Any], items: _Items, *more: _Items,
    batch_size: int | None, on_error: OnError = ..., **options: Unpack[CommonKeywords],
) -> list[Any]: ...
# fmt: on
@public
@documented
def map(
    fn: Callable[..., Any],
    items: Iterable[Any],
    *more: Iterable[Any],
    **options: Unpack[CallKeywords],
) -> list[Any]:
    """Return `[fn(item) for item in items]`, computed on worker processes.

    `fn` may be a lambda, a closure or a function from a notebook. There is no chunk size. If an
    item fails, its own exception is raised, and `last_run()` has what had finished.

    With `more` iterables, `fn` gets one item from each, until the shortest ends. An `async def`
    is awaited, and a generator function's result is the list of what it yields.

    Options:
        {call options}
        {run options}
        {task options}

    Example:
        import math
        import flexiq_mp as fq

        roots = fq.map(math.isqrt, [1, 4, 9], task_timeout=60)  # [1, 2, 3]
        powers = fq.map(pow, [2, 3], [5, 2], kwargs={"mod": 10})  # [2, 9]
    """
    return _call(fn, items, NodeKind.MAP, options, more).collect()


# fmt: off
@overload
def starmap(
    fn: Callable[..., _Awaited[R]], tuples: Iterable[Iterable[Any]], *,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[R]: ...
@overload
def starmap(
    fn: Callable[..., _Awaited[R]], tuples: Iterable[Iterable[Any]], *,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[R | Failure]: ...
@overload
def starmap(
    fn: Callable[..., _Yielded[R]], tuples: Iterable[Iterable[Any]], *,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[list[R]]: ...
@overload
def starmap(
    fn: Callable[..., _Yielded[R]], tuples: Iterable[Iterable[Any]], *,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[list[R] | Failure]: ...
@overload
def starmap(
    fn: Callable[..., R], tuples: Iterable[Iterable[Any]], *,
    on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> list[R]: ...
@overload
def starmap(
    fn: Callable[..., R], tuples: Iterable[Iterable[Any]], *,
    on_error: _Collect, **options: Unpack[CommonKeywords],
) -> list[R | Failure]: ...
@overload
def starmap(
    fn: Callable[..., Any], tuples: Iterable[Iterable[Any]], *,
    batch_size: int | None, on_error: OnError = ..., **options: Unpack[CommonKeywords],
) -> list[Any]: ...
# fmt: on
@public
@documented
def starmap(
    fn: Callable[..., Any], tuples: Iterable[Iterable[Any]], **options: Unpack[CallKeywords]
) -> list[Any]:
    """Return `[fn(*arguments) for arguments in tuples]`, computed on worker processes.

    An item that is a mapping gives keyword arguments, as in `fn(**arguments)`.

    Options:
        {call options}
        {run options}
        {task options}

    Example:
        import flexiq_mp as fq

        powers = fq.starmap(pow, [(2, 3), {"base": 3, "exp": 2}])  # [8, 9]
    """
    return _call(fn, tuples, NodeKind.STARMAP, options).collect()


# fmt: off
@overload
def imap(
    fn: Callable[[T], _Awaited[R]], items: Iterable[T], *,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> Generator[R, None, None]: ...
@overload
def imap(
    fn: Callable[[T], _Awaited[R]], items: Iterable[T], *,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[CommonKeywords],
) -> Generator[R | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[[T], _Yielded[R]], items: Iterable[T], *,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> Generator[list[R], None, None]: ...
@overload
def imap(
    fn: Callable[[T], _Yielded[R]], items: Iterable[T], *,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[CommonKeywords],
) -> Generator[list[R] | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[[T], R], items: Iterable[T], *,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> Generator[R, None, None]: ...
@overload
def imap(
    fn: Callable[[T], R], items: Iterable[T], *,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[CommonKeywords],
) -> Generator[R | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., _Awaited[R]], items: _Items, second: _Items, /, *more: _Items,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> Generator[R, None, None]: ...
@overload
def imap(
    fn: Callable[..., _Awaited[R]], items: _Items, second: _Items, /, *more: _Items,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[CommonKeywords],
) -> Generator[R | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., _Yielded[R]], items: _Items, second: _Items, /, *more: _Items,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> Generator[list[R], None, None]: ...
@overload
def imap(
    fn: Callable[..., _Yielded[R]], items: _Items, second: _Items, /, *more: _Items,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[CommonKeywords],
) -> Generator[list[R] | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., R], items: _Items, second: _Items, /, *more: _Items,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[CommonKeywords],
) -> Generator[R, None, None]: ...
@overload
def imap(
    fn: Callable[..., R], items: _Items, second: _Items, /, *more: _Items,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[CommonKeywords],
) -> Generator[R | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., _Awaited[R]], items: _Items, *,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[WithKwargsKeywords],
) -> Generator[R, None, None]: ...
@overload
def imap(
    fn: Callable[..., _Awaited[R]], items: _Items, *,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[WithKwargsKeywords],
) -> Generator[R | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., _Yielded[R]], items: _Items, *,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[WithKwargsKeywords],
) -> Generator[list[R], None, None]: ...
@overload
def imap(
    fn: Callable[..., _Yielded[R]], items: _Items, *,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[WithKwargsKeywords],
) -> Generator[list[R] | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., R], items: _Items, *,
    ordered: bool = ..., on_error: _NoFailures = ..., **options: Unpack[WithKwargsKeywords],
) -> Generator[R, None, None]: ...
@overload
def imap(
    fn: Callable[..., R], items: _Items, *,
    ordered: bool = ..., on_error: _Collect, **options: Unpack[WithKwargsKeywords],
) -> Generator[R | Failure, None, None]: ...
@overload
def imap(
    fn: Callable[..., Any], items: _Items, *more: _Items, ordered: bool = ...,
    batch_size: int | None, on_error: OnError = ..., **options: Unpack[CommonKeywords],
) -> Generator[Any, None, None]: ...
# fmt: on
@public
@documented
def imap(
    fn: Callable[..., Any],
    items: Iterable[Any],
    *more: Iterable[Any],
    ordered: bool = True,
    **options: Unpack[CallKeywords],
) -> Generator[Any, None, None]:
    """Yield `fn(item)` for each item, lazily and in bounded memory.

    The input may be endless. Closing the generator stops the work. `fn` and `more` are as in `map`.

    Options:
        ordered: False yields each result as soon as it is there.
        {call options}
        {run options}
        {task options}

    Example:
        import itertools
        import flexiq_mp as fq

        for square in fq.imap(lambda n: n * n, itertools.count()):
            if square > 1000:
                break
    """
    return _call(fn, items, NodeKind.MAP, options, more).stream(ordered=ordered)
