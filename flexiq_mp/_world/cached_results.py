"""Brings workers the changes that the caller made to a cached function's result.

`get_settings().rate = 0.5` leaves no trace but the value. So a worker calls the function itself,
and takes the caller's value where the two differ. That is only for small results of plain data: a
connection or a model stays the worker's own.

Such results often hold secrets. A run stores only checksums, and the values go to local workers
with the environment.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import threading
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

from flexiq_mp import _platform
from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.origins import attributes, is_user_module
from flexiq_mp._pickling.pickler import is_importable
from flexiq_mp._pickling.reading import PICKLING_ERRORS, read
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._world.parts import CachedResult
from flexiq_mp._world.secrets import current_secrets, has_secret_name
from flexiq_mp._world.settings import CACHED_RESULTS
from flexiq_mp._world.unsent import short_checksum
from flexiq_mp._world.variables import try_pickle

_MAX_VALUES, _MAX_DEPTH, _MAX_CALLS = 5_000, 12, 4
_MAX_LENGTH = 10_000  # of a string
_VALUE_PACKAGES = {"pathlib", "datetime", "decimal", "fractions", "uuid", "re", "zoneinfo"}
_VALUE_PACKAGES |= {"pydantic", "pydantic_core"}
_COLLECTIONS = list, tuple, set, frozenset
_NAMESPACES = "types.SimpleNamespace", "argparse.Namespace"

_WHOLE = ...  # the key of a list or a set, which is one entry
_GONE = object()

Arguments = tuple[Any, ...]

_lock = threading.RLock()
_tokens: WeakKeyDictionary[Any, dict[Arguments, str]] = WeakKeyDictionary()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_platform.at_fork(after_in_child=_renew_lock)


class _NotPlain(Exception):
    """The value is large, or holds something other than data."""


def _entries(result: object) -> Mapping[Any, Any] | None:
    return {_WHOLE: result} if isinstance(result, list | set) else _members(result)


def _members(value: Any) -> Mapping[Any, Any] | None:
    """A dict's entries, or the attributes of one of the user's objects."""
    kind = type(value)
    if issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    is_data = is_user_module(kind.__module__) or f"{kind.__module__}.{kind.__name__}" in _NAMESPACES
    if not is_data or issubclass(kind, (Enum, type, *_COLLECTIONS)):
        return None
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}


def _texts(result: object) -> dict[Any, str] | None:
    """A text for each entry, which is the same in any process. None unless all is plain data."""
    room = _MAX_VALUES

    def text_of(value: Any, depth: int) -> str:
        nonlocal room
        kind = type(value)
        if kind in SCALARS or issubclass(kind, Enum):
            if kind in (str, bytes) and len(value) > _MAX_LENGTH:
                raise _NotPlain
            return repr(value)
        if kind.__module__.partition(".")[0] in _VALUE_PACKAGES:
            return repr(value)
        members = _members(value)
        if members is None and not isinstance(value, _COLLECTIONS):
            raise _NotPlain
        room -= len(parts := value if members is None else members.items())
        if room < 0 or not depth:
            raise _NotPlain
        texts = [text_of(each, depth - 1) for each in parts]
        is_set = isinstance(value, set | frozenset)
        return f"{kind.__name__}({', '.join(sorted(texts) if is_set else texts)})"

    # Another thread may change it, and a huge integer has no `repr`.
    with contextlib.suppress(_NotPlain, RuntimeError, ValueError):
        entries = _entries(result)
        if entries is not None and len(entries) <= room and all(map(_is_key, entries)):
            return {key: text_of(each, _MAX_DEPTH) for key, each in entries.items()}
    return None


def _is_key(key: object) -> bool:
    return key is _WHOLE or type(key) in SCALARS or (type(key) is tuple and all(map(_is_key, key)))


def _checksums(texts: Mapping[Any, str]) -> list[int]:
    return sorted(short_checksum(entry) for entry in texts.items())


def _calls_of(cached: Any) -> list[Arguments]:
    """The arguments of a function's cached results, if it has only a few."""
    if not 0 < cached.cache_info().currsize <= _MAX_CALLS:
        return []
    # A cache does not list its keys. Its table is the last of its dicts, but for its attributes.
    tables = [each for each in gc.get_referents(cached) if type(each) is dict]
    keys = [each for each in tables if each is not attributes(cached)][-1]
    return [key if type(key) is tuple else (key,) for key in list(keys)]


class Taken:
    """One function's results as the caller has them, which this puts among the local facts.

    Workers will compute them, so only those count whose arguments the tasks' code `is_named`.
    """

    def __init__(
        self, cached: Any, is_named: Callable[[object], bool], registry: DefinitionRegistry
    ) -> None:
        self.records: list[CachedResult] = []
        self.results: dict[Arguments, object] = {}
        self.texts: dict[str, dict[Any, str]] = {}  # by call
        self._cached, self._is_named = cached, is_named
        self._calls = _calls_of(cached)
        self._named = self._named_among(self._calls)
        for arguments in self._named:
            self._add(arguments, registry)
        with _lock:
            current = [record.token for record in self.records]
            _tokens[cached] = {a: t for a, t in _tokens.get(cached, {}).items() if t in current}
            for token in set(CACHED_RESULTS).difference(*map(dict.values, _tokens.values())):
                del CACHED_RESULTS[token]

    def has_other_results(self) -> bool:
        """Whether the cache has gained, lost or replaced one of those that count."""
        if (calls := _calls_of(self._cached)) != self._calls:
            if self._named_among(calls) != self._named:
                return True
            self._calls = calls
        return any(self._cached(*key) is not each for key, each in self.results.items())

    def _named_among(self, calls: list[Arguments]) -> list[Arguments]:
        return [each for each in calls if all(map(self._is_named, each))]

    def _add(self, arguments: Arguments, registry: DefinitionRegistry) -> None:
        cached = self._cached
        texts = _texts(result := cached(*arguments))
        pickler = None if texts is None else try_pickle(registry, [cached, arguments])
        if texts is None or pickler is None or isinstance(call := pickler.digest, str):
            return
        if any(secret in call for secret in current_secrets().values()):
            return
        with _lock:
            tokens = _tokens.setdefault(cached, {})
            if CACHED_RESULTS.get(token := tokens.get(arguments, ""), [None])[0] != texts:
                pickles = {key: _dumps(each) for key, each in (_entries(result) or {}).items()}
                tokens[arguments] = token = os.urandom(8).hex()
                CACHED_RESULTS[token] = texts, pickles, os.getpid()
        self.records.append(CachedResult(call, token, _checksums(texts)))
        self.results[arguments], self.texts[_name(cached, arguments)] = result, texts


def _dumps(value: Any) -> bytes:
    """A value's pickle, or bytes that fail to load. Only a value that differs is loaded."""
    with contextlib.suppress(*PICKLING_ERRORS):
        return pickle.dumps(value)
    return b""


def without_secrets(texts: Mapping[Any, str]) -> list[str]:
    """The entries, but for those that a new password would change."""
    secrets = [os.fsdecode(each) for each in current_secrets().values()]
    lines = sorted(f"{key!r}: {text}" for key, text in texts.items())
    return [
        line
        for line in lines
        if not (has_secret_name(line) and line.endswith(("'", '"', ")")))
        and not any(secret in line for secret in secrets)
    ]


def _name(cached: Any, arguments: Arguments) -> str:
    return f"{cached.__qualname__}({', '.join(map(repr, arguments))})"


class Results:
    """The cached results of a worker that have been compared with the caller's.

    None is changed after tasks have read it, or changed back: they may have kept what they read.
    """

    def __init__(self) -> None:
        self.are_stale = False  # Then only a new process gives the caller's answer.
        self._compared: dict[bytes, tuple[str, object]] = {}  # by call: its token and its result
        self._changed: set[str] = set()  # the tokens of those that outlast a run
        self._differing: dict[bytes, tuple[str, str]] = {}  # by call

    def install(
        self,
        records: list[CachedResult],
        values: Mapping[str, Any],
        registry: DefinitionRegistry,
        *,
        is_used: bool,
    ) -> list[tuple[str, str]]:
        """Make the caller's changes. Gives the module and the call of what differs even so."""
        self.are_stale |= not self._changed <= values.keys()
        calls = []
        for record in records:
            with contextlib.suppress(*PICKLING_ERRORS):
                cached, arguments = read(registry, Payload(record.call))[0].values()
                was_read = is_used and cached.cache_info().currsize > 0
                calls.append((record, cached, arguments, was_read))
        for record, cached, arguments, was_read in calls:
            if not self.are_stale:
                with contextlib.suppress(*PICKLING_ERRORS):  # A task fails in the same way.
                    self._compare(record, cached, arguments, values.get(record.token), was_read)
        return [self._differing[each.call] for each in records if each.call in self._differing]

    def _compare(
        self, record: CachedResult, cached: Any, arguments: Arguments, theirs: Any, was_read: bool
    ) -> None:
        result = cached(*arguments)
        token, known = self._compared.get(record.call, ("", None))
        if token == record.token and known is result:
            return
        self._compared[record.call] = record.token, result
        self._differing.pop(record.call, None)
        own = _texts(result) or {}
        if own == theirs[0] if theirs else _checksums(own) == record.checksums:
            return
        if theirs and was_read:
            self.are_stale = True
            return
        self._differing[record.call] = cached.__module__, _name(cached, arguments)
        if theirs:
            if is_importable(cached):
                self._changed.add(record.token)
            again = _texts(cached.__wrapped__(*arguments)) or {}
            if _take_entries(result, own, again, *theirs):
                del self._differing[record.call]


def _take_entries(
    result: Any,
    own: dict[Any, str],
    again: dict[Any, str],
    texts: dict[Any, str],
    pickles: dict[Any, bytes],
    caller: int,
) -> bool:
    """Give a result the caller's entries. False if it keeps one that is made anew each time.

    That may be a temporary folder, which workers must not share. `again` is from a second call.
    """
    differing = [key for key in own | texts if own.get(key) != texts.get(key)]
    steady = [
        key
        for key in differing
        if own.get(key) == again.get(key)
        and own.get(key, "").replace(str(os.getpid()), str(caller)) != texts.get(key)
    ]
    for key in steady:
        _assign(result, key, pickle.loads(pickles[key]) if key in texts else _GONE)
    return steady == differing


def _assign(result: Any, key: Any, value: Any) -> None:
    if key is _WHOLE:
        result.clear()
        (result.update if isinstance(result, set) else result.extend)(value)
    elif value is _GONE:
        (type(result).__delitem__ if isinstance(result, dict) else object.__delattr__)(result, key)
    elif isinstance(result, dict):
        result[key] = value
    else:
        object.__setattr__(result, key, value)  # The class's own hook did its work in the caller.
