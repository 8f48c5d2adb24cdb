"""Pickles the functions of futures: each only once, for as long as it stays the same.

A change to a small captured value or to a class is seen at the next `submit`, through a `Watch`.
So is one to a module's variable or a setting that the calls use. What is costly to look at (large
values, reloads) is seen whenever `is_stale` is asked.

A run has one definition of each class, so a changed class needs a new run. A class that keeps
changing, as one that counts its instances does, is *volatile*: each call then brings its state.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flexiq_mp._ipc.messages import CallerEnvironment
from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._pickling.by_value.classes import current_state
from flexiq_mp._pickling.generators import Key
from flexiq_mp._pickling.layout import have_same_bytes
from flexiq_mp._pickling.origins import user_modules
from flexiq_mp._pickling.pickler import is_importable
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._pickling.watch import Watch
from flexiq_mp._runs.environment import current_environment, current_settings
from flexiq_mp._worker.calls import call_after, call_with
from flexiq_mp._world.capture import CallerSerializer
from flexiq_mp._world.settings import CACHED_RESULTS, CACHED_RESULTS_FACT, LIBRARY_VALUES_FACT
from flexiq_mp._world.watch import WorldWatch
from flexiq_mp.errors import SerializationError

_LARGEST_INLINE = 32 << 10
_PLAIN_FUNCTIONS = frozenset({FunctionType, BuiltinFunctionType})
_MAX_LARGE = 8
_MAX_KNOWN = 64
_MAX_WATCHES = 64  # Each call that brings a new class makes one, of all the run's classes.
_MIN_VOLATILE_CHANGES = 8
_MAX_VOLATILE_SECONDS = 1.0  # between two of those changes

# For classes and functions: how many runs each has ended in quick succession, and when the last.
_changes: WeakKeyDictionary[Any, tuple[int, float]] = WeakKeyDictionary()
_missed_results = 0  # how many runs in a row began with outdated cached results


class _Shipped(NamedTuple):
    function: bytes | str  # its pickle, or the name of a definition
    generators: dict[Key, Any]
    watch: Watch | None


class FunctionCache:
    def __init__(self, serializer: CallerSerializer, context: CallerEnvironment) -> None:
        assert serializer.world
        self._world = serializer.world
        self._world_watch = WorldWatch(serializer.world)
        self._serializer = serializer
        self._streams = serializer.streams
        self._context = context
        self._known: dict[Any, _Shipped] = {}
        self._watched: dict[str, object] = {}  # the definitions that are not volatile
        self._volatile: list[Any] = []
        self._definitions = Watch()
        self._watched_count = self._reachable_count = self._watches_made = 0
        self._is_checked = False
        self.has_grown = False  # The last call reached more of the world than earlier ones.
        self._large: dict[str, Payload] = {}
        self._unsent: dict[str, Payload] = {}
        self._sent: dict[str, Payload] = {}
        self._modules: dict[ModuleType, object] = {}
        self._note_modules()

    @property
    def is_full(self) -> bool:
        """Large functions and classes stay with a run to its end, so a new run should take over."""
        return len(self._large) >= _MAX_LARGE or self._watches_made >= _MAX_WATCHES

    def snapshot(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """One call as an item, frozen as it is now."""
        item = self._serializer.snapshot(self._item_for(fn, args, kwargs))
        if self._must_bring_more():
            return self.snapshot(fn, args, kwargs)
        return item

    def blocks(
        self, fn: Callable[..., Any], calls: Sequence[tuple[Any, ...]], start: int
    ) -> list[Block]:
        """Calls as items that are pickled together."""
        head = self._item_for(fn, (), {})
        is_seeded = type(head[1]) is list
        items = [(*(self._item_for(fn, (), {}) if is_seeded else head), *args) for args in calls]
        blocks = self._serializer.blocks_sharing_arrays(items, start)
        if self._must_bring_more():
            return self.blocks(fn, calls, start)
        return blocks

    def _item_for(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """See `Calls`. Code among the arguments goes with the function, to get its globals too."""
        values = [*args, *kwargs.values()] if kwargs else args
        if any(map(callable, values)):
            places = [*range(len(args)), *kwargs]
            if fixed := {at: v for at, v in zip(places, values, strict=True) if _is_code(v)}:
                fn = partial(call_with, fn, fixed)
                values = [None if _is_code(value) else value for value in values]
        shipped, captured, _ = self._known_as_it_is(fn) or self._ship(fn)
        names: object = tuple(kwargs) if kwargs else None
        if captured or self._streams.of_all_calls:
            names = [names, *self._streams.seeds_for_call(captured)]
        return shipped, names, *values

    def _known_as_it_is(self, fn: Callable[..., Any]) -> _Shipped | None:
        known = self._known.get(fn) if type(fn) in _PLAIN_FUNCTIONS else None
        if known and known.watch and not (known.watch.has_changed() or self._world_watch.volatile):
            return known
        return None

    def _ship(self, fn: Callable[..., Any]) -> _Shipped:
        shipped = self._ship_once(fn)
        while self._must_bring_more():
            shipped = self._known_as_it_is(fn) or self._ship_once(fn)
        return shipped

    def _ship_once(self, fn: Callable[..., Any]) -> _Shipped:
        is_plain = type(fn) is FunctionType or (
            type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType
        )
        known = self._known.get(fn) if is_plain else None
        function, generators = self._dump(fn)
        # A watch costs more than a small pickle, so it waits until the pickle is seen to last.
        is_lasting = isinstance(function, str) or (known and known.function == function)
        watch = Watch(fn, *self._volatile) if is_plain and is_lasting else None
        shipped = _Shipped(function, generators, watch)
        if is_plain:
            if len(self._known) >= _MAX_KNOWN:
                self.forget()
            self._known[fn] = shipped
        return shipped

    def _dump(self, fn: Callable[..., Any]) -> tuple[bytes | str, dict[Key, Any]]:
        if (volatile := self._volatile) or self._world_watch.volatile:
            # A function among them is pickled by value, which brings its globals.
            states = [current_state(each) for each in volatile if isinstance(each, type)]
            fn = partial(call_after, [*volatile, *states, *self._world_watch.assignments()], fn)
        streams = self._streams
        streams.submitted, generators = fn, streams.of_function
        try:
            return self._pack(self._serializer.dump(fn)), generators
        finally:
            streams.submitted, streams.of_function = None, {}

    def _must_bring_more(self) -> bool:
        """True if calls must bring more than before, and so the last must be made again."""
        is_more = self._take_world() if self._world.met else False
        if len(self._serializer.named) > self._watched_count:
            is_more |= self._watch_new_definitions()
        return is_more

    def _take_world(self) -> bool:
        """Take the variables that a call has reached now, and not when it is sent."""
        world, watch, generators = self._world, self._world_watch, self._streams.of_all_calls
        before = len(watch.volatile), len(generators)
        reached = len(world.packages), len(world.names)
        with self._serializer.registry.lock:
            taken = world.take()
        self._unsent |= taken
        if taken or reached != (len(world.packages), len(world.names)):
            watch.update()
            self.has_grown = True
        return before != (len(watch.volatile), len(generators))

    def _watch_new_definitions(self) -> bool:
        named, volatile = self._serializer.named, len(self._volatile)
        for name, obj in list(named.items())[self._watched_count :]:
            if _is_volatile(obj):
                self._volatile.append(obj)
                self.forget()
            else:
                self._watched[name] = obj
        self._watched_count = len(named)
        self._watches_made += 1
        self._definitions = Watch(*self._watched.values())
        reachable, self._reachable_count = self._reachable_count, len(self._streams.of_all_calls)
        return volatile < len(self._volatile) or reachable < self._reachable_count

    def may_be_stale(self) -> bool:
        """Whether `is_stale` must be asked before the next call. This is asked for each."""
        if self.is_full:
            return True
        if self._is_checked:  # Just once, or a value that never rests would hold up the call.
            self._is_checked = False
            return False
        if self._world_watch.has_changed():
            return True
        return bool(self._watched) and self._definitions.has_changed()

    def missed_a_change(self) -> bool:
        """Whether the last call is the first to need a part of the context that has changed."""
        global _missed_results
        self.has_grown = False
        given = self._context.facts.get(CACHED_RESULTS_FACT, {})
        has_all = not self._world.cached or given.keys() == CACHED_RESULTS.keys()
        if libraries := self._world.libraries:
            has_all &= libraries.tokens <= self._context.facts.get(LIBRARY_VALUES_FACT, {}).keys()
        # Not for ever, since another thread may keep changing a result.
        _missed_results = 0 if has_all else _missed_results + 1
        is_missing = 0 < _missed_results <= _MIN_VOLATILE_CHANGES
        return is_missing or self._world_watch.has_environment_changed()

    def forget(self) -> None:
        self._known = {}

    def take_definitions(self) -> dict[str, Payload]:
        taken = self._serializer.take_definitions()
        self._sent |= taken
        unsent, self._unsent = self._unsent, {}
        return taken | unsent

    def is_stale(self) -> bool:
        """Whether the surroundings, a class or a module differ from what the run was given."""
        self.forget()
        if current_environment(current_settings()) != self._context or self._world_watch.is_stale():
            return True
        if any(module.__spec__ is not spec for module, spec in self._modules.items()):
            return True  # It was reloaded.
        self._note_modules()
        if self._watched:
            self._definitions = Watch(*self._watched.values())
            if changed := self._changed_definitions():
                for name in changed:
                    _note_change(self._watched[name])
                return True
        self._is_checked = True
        return False

    def _changed_definitions(self) -> list[str]:
        fresh = Serializer.caller()
        fresh.streams.copy_captured(self._streams)
        try:
            fresh.define(self._sent, fallback=self._serializer.named)
        except SerializationError:  # The call that needs it will say so.
            return list(self._watched)
        current = fresh.take_definitions()
        return [
            name
            for name in self._watched
            if name in self._sent and not have_same_bytes(self._sent[name], current[name])
        ]

    def _pack(self, payload: Payload) -> bytes | str:
        if payload.blob is None and payload.size <= _LARGEST_INLINE:
            return payload.data
        name = next(
            (name for name, known in self._large.items() if have_same_bytes(known, payload)), None
        )
        if name is None:
            name = f"function {len(self._large)}"
            self._large[name] = self._unsent[name] = payload
        return name

    def _note_modules(self) -> None:
        self._modules = {module: module.__spec__ for module in user_modules()}


def _recent_changes(obj: object) -> int:
    count, last = _changes.get(obj, (0, 0.0)) if _can_bring_state(obj) else (0, 0.0)
    return count if time.monotonic() - last < _MAX_VOLATILE_SECONDS else 0


def _note_change(obj: object) -> None:
    if _can_bring_state(obj):
        _changes[obj] = _recent_changes(obj) + 1, time.monotonic()


def _is_volatile(obj: object) -> bool:
    return _recent_changes(obj) >= _MIN_VOLATILE_CHANGES


def _can_bring_state(obj: object) -> bool:
    return type(obj) is FunctionType or (isinstance(obj, type) and not issubclass(obj, Enum))


def _is_code(value: object) -> bool:
    kind = type(value)
    return kind is partial or (kind is FunctionType and not is_importable(value))
