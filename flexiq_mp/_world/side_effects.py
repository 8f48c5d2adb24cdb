"""Keeps what a cached function does to module variables from happening a second time.

The variables that a worker is sent have had the effects of the caller's calls, and the worker's
cache is empty. So the worker makes those calls before any task can, and then undoes their effects.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterable, Iterator, Set
from types import CodeType
from typing import Any

from flexiq_mp._pickling.reading import PICKLING_ERRORS, read
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._world import places
from flexiq_mp._world.cached_entries import (
    WHOLE,
    Call,
    assign,
    contents_of,
    is_immutable,
    results_of,
)
from flexiq_mp._world.instructions import words_in
from flexiq_mp._world.mutations import changed_variables
from flexiq_mp._world.parts import Place
from flexiq_mp._world.variables import globals_assigned, try_pickle


def places_written(
    cached: Any, sent: Set[Place], reached: tuple[CodeType, ...]
) -> tuple[Place, ...]:
    """Those places that a cached function changes, and that it returns or other code uses."""
    if (code := getattr(inspect.unwrap(cached), "__code__", None)) is None:
        return ()
    names = frozenset(name for each in sent for name in each[1:])
    written, used = _names_written(code, names, reached)
    if not written:
        return ()
    returned = {id(each) for _, each in contents_of(cached) if not is_immutable(each)}
    found = sorted((each for each in sent if not written.isdisjoint(each[1:])), key=repr)
    return tuple(p for p in found if used.intersection(p[1:]) or id(places.get(p)) in returned)


@functools.lru_cache(64)
def _names_written(
    code: CodeType, names: frozenset[Any], reached: tuple[CodeType, ...]
) -> tuple[set[str], set[str]]:
    """The names that a function or its callees change, and those of them that other code has."""
    uncalled: dict[str, list[CodeType]] = {}
    for each in reached:
        name = each.co_qualname.removesuffix(".__init__").rpartition(".")[2]
        uncalled.setdefault(name, []).append(each)
    called, written, writers = [code], set[str](), set[CodeType]()
    for each in called:
        called += [callee for word in words_in(each) for callee in uncalled.pop(word, ())]
        if named := names & words_in(each):
            text = "".join(linecache.getlines(each.co_filename))
            changed = globals_assigned(each) | changed_variables(each.co_name, text, named)
            written |= named & changed
            writers.update([each] if named & changed else [])
    others = (each for each in reached if each not in writers)
    return written, {name for each in others for name in written & words_in(each)}


def catch_up(
    cached: Any, calls: Iterable[Call], written: Iterable[Place], registry: DefinitionRegistry
) -> None:
    """Make the calls that a cache lacks, and leave the variables at these places as they are."""
    made = [call for call, _ in results_of(cached, cached.cache_info().currsize)]
    if lacking := [call for call in calls if call not in made]:
        returned: set[int] = set()
        with contextlib.ExitStack() as stack:
            for place in written:
                stack.enter_context(_keeping(place, returned, registry))
            for arguments, keywords in lacking:
                with contextlib.suppress(*PICKLING_ERRORS):  # A task fails in the same way.
                    returned.add(id(cached(*arguments, **keywords)))


@contextlib.contextmanager
def _keeping(place: Place, returned: Set[int], registry: DefinitionRegistry) -> Iterator[None]:
    """Undo what the block does to a variable, in place, since a `returned` id may be its own."""
    value = places.get(place)
    before = None if value is places.MISSING else try_pickle(registry, [value])
    if before is None:
        yield
        return
    digest, payload = before.digest, before.sink.payload()

    def is_as_before(now: object) -> bool:
        return (pickler := try_pickle(registry, [now])) is not None and pickler.digest == digest

    yield
    if id(now := places.get(place)) in returned and is_as_before(now):
        return
    with contextlib.suppress(*PICKLING_ERRORS):
        if not is_as_before(value):
            copy = read(registry, payload)[0]["0"]
            if type(value) in (dict, list, set):
                assign(value, WHOLE, copy)
            else:
                value = copy
        if places.get(place) is not value:
            places.put(place, value)
