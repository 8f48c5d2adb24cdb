"""`map`, `starmap` and `imap`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable
from operator import length_hint
from typing import Any, TypeVar, Unpack

from flexiq_mp.api.call import Call
from flexiq_mp.api.call_options import CallKeywords, CallOptions
from flexiq_mp.api.recipe import Recipe
from flexiq_mp.api.run import Run, raise_failure, run_of
from flexiq_mp.api.sources import source_of
from flexiq_mp.records import NodeKind
from flexiq_mp.status import Failure, RunState

T = TypeVar("T")
R = TypeVar("R")

_last_run: Run | None = None


def map(fn: Callable[[T], R], items: Iterable[T], **options: Unpack[CallKeywords]) -> list[R]:
    """`[fn(item) for item in items]`, on worker processes."""
    return _collect(fn, items, NodeKind.MAP, CallOptions(options))


def starmap(
    fn: Callable[..., R], tuples: Iterable[Iterable[Any]], **options: Unpack[CallKeywords]
) -> list[R]:
    """`[fn(*arguments) for arguments in tuples]`, on worker processes."""
    return _collect(fn, tuples, NodeKind.STARMAP, CallOptions(options))


def imap(
    fn: Callable[[T], R],
    items: Iterable[T],
    *,
    ordered: bool = True,
    **options: Unpack[CallKeywords],
) -> Generator[R, None, None]:
    """Like `map`, but lazy and in bounded memory. Closing the iterator stops the work."""
    chosen = CallOptions(options)
    return stream(_call(fn, items, NodeKind.MAP, chosen, lazy=True), chosen, ordered=ordered)


def last_run() -> Run | None:
    """The latest call in this process that failed or was interrupted."""
    return _last_run


def _call(
    fn: Callable[..., Any],
    items: Iterable[Any],
    kind: NodeKind,
    options: CallOptions,
    *,
    lazy: bool,
) -> Call:
    venue = options.venue()
    recipe = Recipe(venue.setting, options.run_id).for_map(fn, options.task, kind)
    return Call(venue, recipe, source_of(recipe, items, options.total), options.bars, lazy=lazy)


def _collect(
    fn: Callable[..., Any], items: Iterable[Any], kind: NodeKind, options: CallOptions
) -> list[Any]:
    call = _call(fn, items, kind, options, lazy=False)
    results: list[Any] = []
    try:
        call.open(options.on_change)
        call.start(failures_first=options.raises)
        for piece in call.pieces():
            if not isinstance(piece, Failure):
                results += piece.values
                call.delivered(piece.start, len(piece.values))
            elif options.raises:
                raise_failure(piece)
            else:
                call.delivered(len(results), 1, failed=True)
                results.append(piece)
        finish(call, options)
    except BaseException as error:
        abort(call, options, error)
        raise
    return results


def stream(call: Call, options: CallOptions, *, ordered: bool) -> Generator[Any, None, None]:
    try:
        call.launch.lazy_reader = threading.get_ident()
        call.open(options.on_change)
        call.start(ordered=ordered, failures_first=options.raises and not ordered)
        for piece in call.pieces():
            if not isinstance(piece, Failure):
                values = iter(piece.values)
                try:
                    yield from values
                finally:
                    call.delivered(piece.start, len(piece.values) - length_hint(values))
            elif options.raises:
                raise_failure(piece)
            else:
                call.delivered(piece.index or 0, 1, failed=True)
                yield piece
        finish(call, options)
    except BaseException as error:
        abort(call, options, error)
        raise


def finish(call: Call, options: CallOptions, summary: dict[str, Any] | None = None) -> None:
    call.finish(summary, keep=bool(call.inbox.failed))
    if call.inbox.failed:
        _remember(call)
    options.close_store()


def abort(call: Call, options: CallOptions, error: BaseException) -> None:
    has_failed = isinstance(error, Exception)
    has_failed_item = call.is_started and call.inbox.failed
    cause = error if has_failed and not has_failed_item else None
    call.abort(RunState.FAILED if has_failed else RunState.INTERRUPTED, cause)
    if call.is_started and not isinstance(error, GeneratorExit):
        _remember(call)
    elif call.launch.claim.run:
        call.venue.discard(call.launch.claim.run)
    options.close_store()


def _remember(call: Call) -> None:
    global _last_run
    run = run_of(call.venue, call.launch.claim.run, call.recipe.new.id, call.recipe.new.kind)
    _last_run = run._attach(call.launch, call.source)
    run._dispose_when_dropped()
