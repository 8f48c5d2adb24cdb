"""Keeps what a cached function does to variables from happening a second time.

The variables that a worker is sent have had the effects of the caller's calls, and the worker's
cache is empty. So when a task repeats one of those calls, the worker undoes its effects.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

from flexiq_mp._pickling.origins import attributes
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.registry import MAIN, DefinitionRegistry, is_live
from flexiq_mp._world import places
from flexiq_mp._world.cached_entries import Call, contents_of, is_immutable, results_of
from flexiq_mp._world.checkpoints import Checkpoint
from flexiq_mp._world.instructions import words_in
from flexiq_mp._world.mutations import changed_variables
from flexiq_mp._world.parts import Place
from flexiq_mp._world.variables import globals_assigned

_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAX_LISTED_CALLS = 1000  # of a worker's cache; to list more would slow each run

# By the id of a cached function: what its cache calls. A script's goes when its run does.
_hooks: WeakValueDictionary[int, _Hook] = WeakValueDictionary()


def script_variables(script: Iterable[CodeType]) -> set[Place]:
    """The globals that the script's functions bring along, other than modules and functions."""
    namespace = attributes(sys.modules.get(MAIN))
    names = namespace.keys() & {word for code in script for word in words_in(code)}
    return {(MAIN, n) for n in names if type(namespace[n]) not in (ModuleType, FunctionType)}


def places_written(
    cached: Any, sent: Set[Place], reached: tuple[CodeType, ...]
) -> tuple[Place, ...]:
    """Those places that a cached function changes, and that it returns or other code uses."""
    layers = [cached]  # Its inner decorators may have effects too.
    while (inner := attributes(layers[-1]).get("__wrapped__")) and inner not in layers:
        layers.append(inner)
    code = tuple(each.__code__ for each in layers if type(each) is FunctionType)
    names = frozenset(name for each in sent for name in each[1:])
    written, used = _names_written(code, names, reached)
    if not written:
        return ()
    returned = {id(each) for _, each in contents_of(cached) if not is_immutable(each)}
    found = sorted((each for each in sent if not written.isdisjoint(each[1:])), key=repr)
    return tuple(p for p in found if used.intersection(p[1:]) or id(places.get(p)) in returned)


@functools.lru_cache(64)
def _names_written(
    code: tuple[CodeType, ...], names: frozenset[Any], reached: tuple[CodeType, ...]
) -> tuple[set[str], set[str]]:
    """The names that a function or its callees change, and those of them that other code has."""
    uncalled: dict[str, list[CodeType]] = {}
    for each in reached:
        name = each.co_qualname.removesuffix(".__init__").rpartition(".")[2]
        uncalled.setdefault(name, []).append(each)
    called, written, writers = list(code), set[str](), set[CodeType]()
    for each in called:
        called += [callee for word in words_in(each) for callee in uncalled.pop(word, ())]
        if named := names & words_in(each):
            text = "".join(linecache.getlines(each.co_filename))
            changed = globals_assigned(each) | changed_variables(each.co_name, text, named)
            written |= named & changed
            writers.update([each] if named & changed else [])
    others = (each for each in reached if each not in writers)
    return written, {name for each in others for name in written & words_in(each)}


def expect(
    cached: Any,
    calls: Iterable[Call],
    written: Iterable[Place],
    registry: DefinitionRegistry,
    *,
    may_be_cleared: bool,
) -> None:
    """See to it that these calls leave the variables at these places as they are."""
    made = {_key(*call) for call, _ in results_of(cached, _MAX_LISTED_CALLS)}
    lacking = {_key(*call): call for call in calls if _key(*call) not in made}
    keeping = functools.partial(_keeping_all, written, registry)
    # After `cache_clear`, a call is meant to have its effect again, which a hook cannot tell.
    if lacking and not may_be_cleared and (hook := _hook_of(cached)):
        hook.expected, hook.keeping = lacking, keeping
    elif lacking:
        with keeping():
            for arguments, keywords in lacking.values():
                with contextlib.suppress(*PICKLING_ERRORS):  # A task fails in the same way.
                    cached(*arguments, **keywords)


def expect_nothing() -> None:
    """Forget the calls of the last run's caller."""
    for hook in list(_hooks.values()):
        hook.expected, hook.keeping = {}, contextlib.nullcontext


def _key(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> object:
    return arguments, tuple(keywords.items())


class _Hook:
    """What a cache calls for a result that it lacks."""

    def __init__(self, cached: Any) -> None:
        self._cached = cached
        self.expected: dict[object, Call] = {}  # the caller's calls, oldest first
        self.keeping: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        function = self._cached.__wrapped__
        if self.expected.pop(_key(arguments, keywords), None):
            with self.keeping():
                return function(*arguments, **keywords)
        _, _, limit, size = self._cached.cache_info()
        if limit and size + len(self.expected) >= limit:  # The caller's cache would drop one.
            self.expected.pop(next(iter(self.expected), None), None)
        return function(*arguments, **keywords)


def _hook_of(cached: Any) -> _Hook | None:
    """Put a hook between a cache and its function, if that is safe.

    Anything may hold the cache, and it cannot be given another function. So that function gets
    other code, and `__wrapped__`, which is all that others look at, becomes a copy of it.
    """
    if hook := _hooks.get(id(cached)):
        return hook
    own = cached.__wrapped__
    if (
        type(own) is not FunctionType
        or is_live(own)
        or id(own) not in map(id, gc.get_referents(cached))
    ):
        return None
    # The hook's frames would make a recursive function reach the limit sooner.
    is_recursive = own.__name__ in getattr(inspect.unwrap(own), "__code__", own.__code__).co_names
    if is_recursive or own.__code__.co_flags & _RUNS_LATER:
        return None
    copy = FunctionType(own.__code__, own.__globals__, None, own.__defaults__, own.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(own, name))
    cached.__wrapped__ = copy
    hook = _hooks[id(cached)] = _Hook(cached)
    own.__code__, own.__kwdefaults__ = _relay(len(own.__closure__ or ())), {"_flexiq_hook": hook}
    return hook


@functools.cache
def _relay(cell_count: int) -> CodeType:
    """The code of a function that calls its hook. It must have as many cells as the one it had."""
    cells = "".join(f"cell{at}, " for at in range(cell_count))
    text = (
        f"lambda {cells}: lambda *args, _flexiq_hook, **kwargs:"
        f" (_flexiq_hook(args, kwargs), {cells})[0]"
    )
    relay: FunctionType = eval(compile(text, __file__, "eval"))(*range(cell_count))
    return relay.__code__


@contextlib.contextmanager
def _keeping_all(written: Iterable[Place], registry: DefinitionRegistry) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for place in written:
            stack.enter_context(_keeping(place, registry))
        yield


@contextlib.contextmanager
def _keeping(place: Place, registry: DefinitionRegistry) -> Iterator[None]:
    """Undo what the block does to a variable."""
    script = vars(registry.module) if place[0] == MAIN else None

    def current() -> Any:
        return places.get(place) if script is None else script.get(place[1], places.MISSING)

    checkpoint = Checkpoint(value := current(), registry)
    yield
    checkpoint.restore()
    if value is places.MISSING or checkpoint.are_alike(value, current()):
        return
    if script is None:
        places.put(place, value)
    else:
        script[place[1]] = value
