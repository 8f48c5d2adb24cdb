"""Brings workers the changes that the caller made to a cached function's result.

`get_settings().rate = 0.5` leaves no trace in a variable, so the user's source has to show which
entries may have changed (`mutations`). A worker calls the function itself, and takes the caller's
value for those. All else stays its own, such as a connection or a temporary folder.

Such results often hold secrets. So the values are never stored, and go to local workers with the
environment.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import linecache
import os
import pickle
import threading
from collections.abc import Mapping, Set
from enum import Enum
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flexiq_mp import _platform
from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.origins import attributes, is_user_module, user_file, user_modules
from flexiq_mp._pickling.reading import PICKLING_ERRORS, read
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._world import places, sources
from flexiq_mp._world.mutations import ANY, changed_keys
from flexiq_mp._world.parts import CachedResult, Place
from flexiq_mp._world.secrets import current_secrets, has_secret_name
from flexiq_mp._world.settings import CACHED_RESULTS
from flexiq_mp._world.variables import try_pickle

_MAX_CALLS = 4  # of one function, since each worker makes them all
_MAX_VALUES, _MAX_DEPTH, _MAX_LENGTH = 5_000, 12, 10_000  # of an entry; the last is of a string
_VALUE_PACKAGES = {"pathlib", "datetime", "decimal", "fractions", "uuid", "re", "zoneinfo"}
_VALUE_PACKAGES |= {"pydantic", "pydantic_core"}
_COLLECTIONS = list, tuple, set, frozenset
_NAMESPACES = "types.SimpleNamespace", "argparse.Namespace"
_WHOLE = ...  # the key of a result that is one entry, such as a list
_GONE = object()

Call = tuple[tuple[Any, ...], dict[str, Any]]

_lock = threading.RLock()
_tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_platform.at_fork(after_in_child=_renew_lock)


class Entries(NamedTuple):
    """What the caller may have changed of one result."""

    call: bytes  # a pickle of the arguments
    keys: frozenset[object]
    texts: dict[Any, str]  # by key: what is equal in any process if the value is
    pickles: dict[Any, bytes]  # of those that are plain data


def _entries(result: Any, keys: Set[object]) -> dict[Any, Any]:
    """Those of a result's keys or attributes. With `ANY`, all that it has."""
    members = _members(result)
    if members is None and ANY not in keys and not hasattr(type(result), "__setitem__"):
        members = attributes(result)  # of a library's object
    if members is None or (ANY in keys and not _is_small(members)):
        return {_WHOLE: result}
    return {key: each for key, each in list(members.items()) if ANY in keys or key in keys}


def _is_small(members: Mapping[Any, Any]) -> bool:
    return len(members) <= _MAX_VALUES and SCALARS.issuperset(map(type, list(members)))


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


def _plain_text(entry: object) -> str | None:
    """The entry as text, or None if it is large or holds something other than data."""
    room = _MAX_VALUES

    def text_of(value: Any, depth: int) -> str:
        nonlocal room
        kind = type(value)
        if hasattr(kind, "get_secret_value"):  # pydantic's, whose `repr` is the same for any value
            return f"Secret({text_of(value.get_secret_value(), depth)})"
        is_value = issubclass(kind, Enum) or kind.__module__.partition(".")[0] in _VALUE_PACKAGES
        if (is_value or kind in SCALARS) and (kind not in (str, bytes) or not value[_MAX_LENGTH:]):
            return repr(value)
        members = _members(value)
        if members is None and not isinstance(value, _COLLECTIONS):
            raise ValueError
        room -= len(parts := value if members is None else members.items())
        if room < 0 or not depth:
            raise ValueError
        texts = [text_of(each, depth - 1) for each in parts]
        is_set = isinstance(value, set | frozenset)
        return f"{kind.__name__}({', '.join(sorted(texts) if is_set else texts)})"

    with contextlib.suppress(ValueError, RuntimeError):  # Another thread may change it.
        return text_of(entry, _MAX_DEPTH)
    return None


def _outline(entry: Any) -> str:
    """What is compared of an entry that is not plain: its type and size."""
    size = len(entry) if isinstance(entry, (dict, *_COLLECTIONS)) else None
    is_array = hasattr(type(entry), "shape")
    return f"<{type(entry).__name__} of {entry.shape if is_array else size}>"


def _calls_of(cached: Any) -> list[Call]:
    """The arguments of a function's cached results, if it has only a few."""
    if not 0 < cached.cache_info().currsize <= _MAX_CALLS:
        return []
    # A cache does not list its keys. Its table is the last of its dicts, but for its attributes.
    tables = [each for each in gc.get_referents(cached) if type(each) is dict]
    calls = []
    for key in list([each for each in tables if each is not attributes(cached)][-1]):
        # The arguments; then a mark, and names and values in turn; then the types of all values.
        parts, copies = (
            key if type(key) is tuple else (key,),
            1 + cached.cache_parameters()["typed"],
        )
        count = next((at for at, p in enumerate(parts) if type(p) is object), len(parts) // copies)
        named = parts[count + 1 :][: 2 * ((len(parts) - count * copies) // (copies + 1))]
        calls.append((parts[:count], dict(zip(named[::2], named[1::2], strict=True))))
    return calls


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

    What the `reached` functions change does not count, since tasks do that for themselves.
    """

    def __init__(
        self, cached: Any, place: Place, reached: frozenset[str], registry: DefinitionRegistry
    ) -> None:
        self._cached, self._reached = cached, reached
        self._keys, self.is_by_caller = self._changed_keys()
        self.results = self._results()
        self.entries = [_take(call, result, self._keys) for call, result in self.results]
        pickler = try_pickle(registry, [place or cached]) if self.entries else None
        self.record: CachedResult | None = None
        with _lock:
            token = _tokens.pop(cached, "")
            if pickler and isinstance(function := pickler.digest, bytes):
                if [e[:3] for e in CACHED_RESULTS.get(token, ())] != [e[:3] for e in self.entries]:
                    CACHED_RESULTS[token := os.urandom(8).hex()] = self.entries
                _tokens[cached] = token
                self.record = CachedResult(function, token, self.is_by_caller)
            for unused in CACHED_RESULTS.keys() - _tokens.values():
                del CACHED_RESULTS[unused]

    def has_other_results(self) -> bool:
        """Whether the cache has gained, lost or replaced one. This is quick enough for a future."""
        if self._was_empty and self._cached.cache_info().currsize:
            self._keys = self._changed_keys()[0]
        return [id(each) for _, each in self._results()] != [id(each) for _, each in self.results]

    def has_other_keys(self) -> bool:
        """Whether the source changes more than it did, as after a notebook's next cell."""
        return self._changed_keys()[0] != self._keys

    def without_secrets(self) -> list[str]:
        """The entries as text, but for those that a new password would change."""
        secrets = [os.fsdecode(each) for each in current_secrets().values()]
        lines = (f"{key!r}: {text}" for each in self.entries for key, text in each.texts.items())
        return sorted(
            line
            for line in lines
            if not (has_secret_name(line) and line.endswith(("'", '"', ")")))
            and not any(secret in line for secret in secrets)
        )

    def _changed_keys(self) -> tuple[frozenset[object], bool]:
        self._was_empty = not self._cached.cache_info().currsize
        if self._was_empty:
            return frozenset(), False
        own = tuple(sources.of_callers())
        return _keys_changed(self._cached.__name__, own, self._reached, len(user_modules()))

    def _results(self) -> list[tuple[Call, object]]:
        calls = _calls_of(self._cached) if self._keys else []
        return [(call, self._cached(*call[0], **call[1])) for call in calls]


def _take(call: Call, result: object, keys: frozenset[object]) -> Entries:
    taken = Entries(_dumps(call), keys, {}, {})
    for key, value in _entries(result, keys).items():
        if text := _plain_text(value):
            taken.pickles[key] = _dumps(value)
        taken.texts[key] = text or _outline(value)
    return taken


def _dumps(value: Any) -> bytes:
    """A value's pickle, or bytes that fail to load."""
    with contextlib.suppress(*PICKLING_ERRORS):
        return pickle.dumps(value)
    return b""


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

    def install(
        self,
        records: list[CachedResult],
        values: Mapping[str, list[Entries]],
        registry: DefinitionRegistry,
        *,
        is_used: bool,
    ) -> list[Any]:
        """Make the caller's changes. Gives the functions whose results differ even so."""
        self.are_stale |= not self._changed <= values.keys()
        loaded = []
        for record in records:
            with contextlib.suppress(*PICKLING_ERRORS):  # A task fails in the same way.
                (cached,) = read(registry, Payload(record.function))[0].values()
                if type(cached) is tuple:
                    import_module(cached[0])
                    cached = places.get(cached)
                    self._lasting.add(record.function)
                loaded.append((record, cached, is_used and cached.cache_info().currsize > 0))
        differing = []
        for record, cached, was_read in loaded:
            given = () if self.are_stale else values.get(record.token, ())
            same = [self._install(record, cached, each, was_read=was_read) for each in given]
            if not all(same) or (record.is_by_caller and not given):
                differing.append(cached)
        return differing

    def _install(
        self, record: CachedResult, cached: Any, theirs: Entries, *, was_read: bool
    ) -> bool:
        """Give one result the caller's entries, and tell whether it then has them all."""
        try:
            args, kwargs = pickle.loads(theirs.call)
            result = cached(*args, **kwargs)
        except PICKLING_ERRORS:
            return False
        token, known, is_same = self._compared.get((record.function, theirs.call), ("", None, True))
        if token == record.token and known is result:
            return is_same
        own = {k: _plain_text(v) or _outline(v) for k, v in _entries(result, theirs.keys).items()}
        differing = [key for key in own | theirs.texts if own.get(key) != theirs.texts.get(key)]
        if differing and was_read:
            self.are_stale = True
            return False
        if differing and record.function in self._lasting:
            self._changed.add(record.token)
        is_same = True
        for key in differing:
            try:
                is_kept = key in theirs.texts
                _assign(result, key, pickle.loads(theirs.pickles[key]) if is_kept else _GONE)
            except PICKLING_ERRORS:
                is_same = False
        self._compared[record.function, theirs.call] = record.token, result, is_same
        return is_same


def _assign(result: Any, key: Any, value: Any) -> None:
    if key is _WHOLE:
        if not isinstance(value, list | set | dict):
            raise TypeError
        fill = result.extend if isinstance(result, list) else result.update
        result.clear()
        fill(value)
    elif value is _GONE:
        (type(result).__delitem__ if isinstance(result, dict) else object.__delattr__)(result, key)
    elif isinstance(result, dict):
        result[key] = value
    else:
        object.__setattr__(result, key, value)  # The class's own hook did its work in the caller.
