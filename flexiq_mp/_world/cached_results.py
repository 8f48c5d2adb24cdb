"""Brings workers the changes that the caller made to a cached function's result.

`get_settings().rate = 0.5` leaves no trace in a variable, so the user's source has to show which
entries may have changed (`mutations`). A worker calls the function itself, and takes the caller's
value for those. All else stays its own, such as a connection or a temporary folder.

Such results often hold secrets. So the values are never stored, and go to local workers with the
environment. Short checksums go to all workers, which warn of a result that differs for any reason.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import os
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping, Set
from importlib import import_module
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from flexiq_mp import _platform
from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.origins import CachedFunction, is_user_module, user_file, user_modules
from flexiq_mp._pickling.reading import PICKLING_ERRORS, read
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._world import places, side_effects, sources
from flexiq_mp._world.cached_entries import (
    GONE,
    WHOLE,
    Call,
    DataText,
    Entries,
    assign,
    attributes_behind,
    checksum,
    checksums_of,
    contents_of,
    entries_of,
    is_immutable,
    results_of,
)
from flexiq_mp._world.caches import cached_functions
from flexiq_mp._world.instructions import parameters_of, steps_of, words_in
from flexiq_mp._world.mutations import ANY, Method, changed_keys
from flexiq_mp._world.parts import CachedResult, Place
from flexiq_mp._world.secrets import current_secrets, has_secret_name
from flexiq_mp._world.settings import CACHED_RESULTS
from flexiq_mp._world.variables import try_pickle

if TYPE_CHECKING:
    from flexiq_mp._world.reach import Reach

_MAX_CALLS = 32  # of one function, since each worker makes them all

_lock = threading.RLock()
_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_platform.at_fork(after_in_child=_renew_lock)


@functools.lru_cache(64)
def _keys_changed(
    name: str, own: tuple[str, ...], reached: frozenset[str], module_count: int
) -> tuple[frozenset[object], bool]:
    """The keys that the user's source changes, and whether the caller's own does so."""
    modules = ["".join(linecache.getlines(user_file(each) or "")) for each in user_modules()]
    by_caller = changed_keys(name, own, modules, reached)
    texts = {*own, *(text for text in modules if name in text)}
    return by_caller | changed_keys(name, texts, modules, reached), bool(by_caller)


class CallerResults:
    """One function's results as the caller has them, which this puts among the local facts.

    What the functions in `reach` change does not count, since tasks do that for themselves. Nor
    does a method of the user's that their code names.
    """

    def __init__(
        self,
        cached: Any,
        place: Place,
        reach: Reach,
        sent: Set[Place],
        registry: DefinitionRegistry,
    ) -> None:
        self._cached, self._code, self._names = cached, reach.all_code, reach.names
        self._reached = frozenset(each.co_name for each in self._code)
        self._keys, self.is_by_caller = self._changed_keys()
        self.results = self._results()
        self.entries = self._entries()
        # A method may turn out not to count. Of too large a cache that is not known.
        if self.is_by_caller and not self.entries:
            self.is_by_caller = not self.results and _may_change(cached)
        self._checksums = checksums_of(cached, self._settable)
        is_few = 0 < cached.cache_info().currsize <= _MAX_CALLS
        sent = {*sent, *side_effects.script_variables(reach.script)} if is_few else set()
        written = side_effects.places_written(cached, sent, self._code) if sent else ()
        given = self.entries
        if written:  # Workers need the arguments, whether or not a result has changed.
            with_entries = {each.call: each for each in given}
            made = results_of(cached, _MAX_CALLS)
            bare = (Entries.take(call, None, frozenset()) for call, _ in made)
            given = [with_entries.get(each.call, each) for each in bare]
        is_needed = self._keys or self._checksums or written
        pickler = try_pickle(registry, [place or cached]) if is_needed else None
        self.record: CachedResult | None = None
        with _lock:
            token = _tokens.pop(cached, "")
            if pickler and isinstance(function := pickler.digest, bytes):
                if not given:
                    token = ""
                elif not _are_alike(CACHED_RESULTS.get(token, []), given):
                    CACHED_RESULTS[token := os.urandom(8).hex()] = given
                _tokens[cached] = token
                may_be_cleared = "cache_clear" in self._names
                self.record = CachedResult(
                    function, token, self.is_by_caller, self._checksums, written, may_be_cleared
                )
            for unused in CACHED_RESULTS.keys() - _tokens.values():
                del CACHED_RESULTS[unused]

    def has_other_results(self) -> bool:
        """Whether the cache has gained, lost or replaced one. This is quick enough for a future."""
        if self._was_empty and self._cached.cache_info().currsize:
            self._keys = self._changed_keys()[0]
        return [id(each) for _, each in self._results()] != [id(each) for _, each in self.results]

    def is_stale(self) -> bool:
        """Whether a result has changed, or the source changes more, as after a notebook's cell."""
        checksums = checksums_of(self._cached, self._settable)
        if self._changed_keys()[0] != self._keys or checksums != self._checksums:
            return True
        return not _are_alike(self._entries(), self.entries)

    def without_secrets(self) -> dict[str, list[str]]:
        """By a label of their arguments, the entries as text, less any that hold a password."""
        from flexiq_mp._fingerprint.digests import fingerprint

        secrets, found = current_secrets().values(), dict[str, list[str]]()
        for (call, result), taken in zip(self.results, self.entries, strict=False):
            label = f"#{checksum(DataText(call).text).hex()}" if any(call) else ""
            lines = found.setdefault(label, [])
            for key, value in entries_of(result, taken.keys).items():
                text, data = DataText(value), taken.pickles.get(key, b"")
                line = f"{key!r}: {text.text}"
                if (has_secret_name(line) and line.endswith(("'", '"', ")"))) or any(
                    each in data or os.fsdecode(each) in line for each in secrets
                ):
                    continue
                if data and not text.is_whole:
                    line = f"{key!r}: {[*fingerprint(value, '').values()]}"
                lines.append(line)
        return found

    def _settable(self, kind: type) -> Set[str]:
        return _set_by_others(kind, self._code) if is_user_module(kind.__module__) else frozenset()

    def _changed_keys(self) -> tuple[frozenset[object], bool]:
        self._was_empty = not self._cached.cache_info().currsize
        if self._was_empty:
            return frozenset(), False
        own = tuple(sources.of_callers())
        return _keys_changed(self._cached.__name__, own, self._reached, len(user_modules()))

    def _results(self) -> list[tuple[Any, object]]:
        results = results_of(self._cached, _MAX_CALLS) if self._keys else []
        return [(call, result) for call, result in results if not is_immutable(result)]

    def _entries(self) -> list[Entries]:
        taken = []
        for call, result in self.results:
            keys = frozenset(self._keys_of(type(result), self._keys))
            keys |= {name for key in keys for name in attributes_behind(result, key)}
            taken.append(Entries.take(call, result, keys))
        return taken if any(each.keys for each in taken) else []

    def _keys_of(self, kind: type, keys: Iterable[object]) -> Iterator[object]:
        """The keys, with those that each method changes in a result of this class."""
        for key in keys:
            if type(key) is not Method:
                yield key
            elif not is_user_module(
                getattr(getattr(kind, key.name, None), "__module__", None) or ""
            ):
                yield ANY
            elif key.name not in self._names:
                yield from self._keys_of(kind, key.keys)


@functools.lru_cache(64)
def _set_by_others(kind: type, reached: tuple[CodeType, ...]) -> frozenset[str]:
    """The attributes that tasks use, and that only methods which they never call may set.

    Any other private one may be a memo, a counter or a time, which differs without harm.
    """
    names = {name for code in reached for name in words_in(code)}
    methods = (each for base in kind.__mro__ for each in vars(base).values())
    code = (each.__code__ for each in methods if type(each) is FunctionType)
    idle = {each for each in code if each.co_name not in names and each.co_name[:2] != "__"}
    used = [each for each in reached if each not in idle and not each.co_name.endswith("init__")]
    read = {name for each in used for name in words_in(each)}
    return frozenset((_attributes_assigned(idle) - _attributes_assigned(used)) & read)


def _attributes_assigned(functions: Iterable[CodeType]) -> set[str]:
    steps = (step for code in functions for step in steps_of(code))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _may_change(cached: Any) -> bool:
    """Whether a cache's first results are such that they could have been changed."""
    return not all(is_immutable(result) for _, result in contents_of(cached, _MAX_CALLS))


def _are_alike(one: list[Entries], other: list[Entries]) -> bool:
    return [each[:3] for each in one] == [each[:3] for each in other]


class WorkerResults:
    """The cached results of a worker that have been compared with the caller's.

    None is changed after tasks have read it, or changed back: they may have kept what they read.
    """

    def __init__(self) -> None:
        self.are_stale = False  # Then only a new process gives the caller's answer.
        self._lasting: set[bytes] = set()  # the functions of modules, which outlast a run
        self._changed: set[str] = set()  # the tokens that those were changed for
        # By function and arguments: the token, the result, and whether it is the caller's now.
        self._compared: dict[tuple[bytes, bytes], tuple[str, object, bool]] = {}
        # By function: the checksums that are yet to be compared, or None if a change is lacking.
        self._unchecked: dict[Any, dict[bytes, bytes] | None] = {}
        self._initialized: set[Any] = set()

    def install(
        self,
        records: list[CachedResult],
        values: Mapping[str, list[Entries]],
        registry: DefinitionRegistry,
        *,
        is_used: bool,
    ) -> None:
        """Make the caller's changes."""
        self.are_stale |= not self._changed <= values.keys()
        loaded, self._unchecked = [], {}
        side_effects.expect_nothing()
        for record in records:
            with contextlib.suppress(*PICKLING_ERRORS):  # A task fails in the same way.
                (cached,) = read(registry, Payload(record.function))[0].values()
                if type(cached) is tuple:
                    import_module(cached[0])
                    cached = places.get(cached)
                    self._lasting.add(record.function)
                loaded.append((record, cached, is_used and cached.cache_info().currsize > 0))
        for record, cached, _ in loaded:
            if record.written and not self.are_stale:
                calls = _calls_in(values.get(record.token, ()), cached)
                side_effects.expect(
                    cached, calls, record.written, registry, may_be_cleared=record.may_be_cleared
                )
        for record, cached, was_read in loaded:
            given = () if self.are_stale else values.get(record.token, ())
            same = [
                self._install(record, cached, each, was_read=was_read)
                for each in given
                if each.keys
            ]
            is_lacking = not all(same) or (record.is_by_caller and not given)
            if cached not in self._initialized:
                self._unchecked[cached] = None if is_lacking else dict(record.checksums)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """The results that the block uses are meant to be the worker's own."""

        def counts() -> set[tuple[Any, object]]:
            found = (each for each in cached_functions() if type(each) is CachedFunction)
            return {(each, each.cache_info()) for each in found if each.cache_info().currsize}

        before = counts()
        yield
        self._initialized = {cached for cached, _ in counts() - before}

    def take_differing(self) -> Iterator[Any]:
        """Yield, once in a run, each function that has given tasks another result."""
        for cached, theirs in list(self._unchecked.items()):
            differs = theirs is None and cached.cache_info().currsize > 0
            if theirs:
                own = checksums_of(cached, None)
                differs = any(theirs.pop(call, own[call]) != own[call] for call in own)
            if differs:
                del self._unchecked[cached]
                yield cached

    def _install(
        self, record: CachedResult, cached: Any, theirs: Entries, *, was_read: bool
    ) -> bool:
        """Give one result the caller's entries, and tell whether it then has them all."""
        try:
            call = pickle.loads(theirs.call)
            result = cached(*call[0], **call[1])
        except PICKLING_ERRORS:
            return False
        token, known, is_same = self._compared.get((record.function, theirs.call), ("", None, True))
        if token == record.token and known is result:
            return is_same
        own = Entries.take(call, result, theirs.keys).texts
        differing = [key for key in own | theirs.texts if own.get(key) != theirs.texts.get(key)]
        if differing and was_read:
            self.are_stale = True
            return False
        if differing and record.function in self._lasting:
            self._changed.add(record.token)
        is_same = _assign_all(result, theirs, differing)
        if record.is_by_caller:  # Of what has no pickle, the text may not show the change.
            is_same &= all(theirs.pickles.get(key, True) for key in {WHOLE, *theirs.keys})
        self._compared[record.function, theirs.call] = record.token, result, is_same
        return is_same


def _calls_in(given: Iterable[Entries], cached: Any) -> Iterator[Call]:
    """The caller's calls. A worker that is not given them still knows one without arguments."""
    if not given and not parameters_of(inspect.unwrap(cached).__code__):
        yield (), {}
    for each in given:
        with contextlib.suppress(*PICKLING_ERRORS):
            # No task could repeat a call whose arguments equal no copy of them.
            if (call := pickle.loads(each.call)) == pickle.loads(each.call):
                yield call


def _assign_all(result: Any, theirs: Entries, keys: list[Any]) -> bool:
    """Give these entries the caller's values, and tell whether all of them could be."""
    values = {}
    for key in keys:
        with contextlib.suppress(*PICKLING_ERRORS):
            values[key] = pickle.loads(theirs.pickles[key]) if key in theirs.pickles else GONE
    has_all = is_same = len(values) == len(keys)
    for key, value in values.items():
        try:
            # A worker that has yet to make its connection must keep its own `is_open`.
            if has_all or type(value) is not bool:
                assign(result, key, value)
        except PICKLING_ERRORS:
            is_same = False
    return is_same
