"""Reads, compares and assigns the *entries* of a cached result: its keys or its attributes."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import gc
import hashlib
import io
import itertools
import math
import pickle
import pkgutil
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Set
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

from flexiq_mp._pickling.module_objects import all_homes
from flexiq_mp._pickling.origins import attributes, is_user_file, is_user_module
from flexiq_mp._pickling.random_states import family_of
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._world.mutations import ANY

WHOLE = ...  # the key of a result that is one entry, such as a list
GONE = object()  # the value of an entry that is to be removed
_MAX_VALUES, _MAX_DEPTH, _MAX_LENGTH = 5_000, 12, 10_000  # of a text; the last is of a string
_MAX_CHECKED_CALLS, _MAX_CHECKED_VALUES = 4, 200
_MAX_CHECKED_ELEMENTS = 4096  # of an array
_CHECKSUM_BYTES = 2  # too few to give away a secret
_VALUE_PACKAGES = {"pathlib", "datetime", "decimal", "fractions", "uuid", "re", "zoneinfo"}
_VALUE_PACKAGES |= {"pydantic", "pydantic_core"}
_IMMUTABLE_MODULES = {"datetime", "decimal", "fractions"}
_COLLECTIONS = list, tuple, set, frozenset
_NAMESPACES = "types.SimpleNamespace", "argparse.Namespace"

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Entries(NamedTuple):
    """What the caller may have changed of one result."""

    call: bytes  # a pickle of the arguments
    keys: frozenset[object]
    texts: dict[Any, str]  # by key: what differs if the value does
    pickles: dict[Any, bytes]  # empty for a value that must not or cannot be copied

    @classmethod
    def take(cls, call: Call, result: object, keys: frozenset[object]) -> Entries:
        taken = cls(_dumps(call), keys, {}, {})
        for key, value in entries_of(result, keys).items():
            text = DataText(value)
            data = taken.pickles[key] = _dumps(value)
            is_enough = text.is_whole or not data
            taken.texts[key] = text.text if is_enough else hashlib.sha256(data).hexdigest()
        return taken


def results_of(cached: Any, limit: int) -> list[tuple[Call, object]]:
    """The arguments and the results in a `functools` cache, unless it has more than `limit`."""
    if not 0 < cached.cache_info().currsize <= limit:
        return []
    is_typed = cached.cache_parameters()["typed"]
    return [(_call_of(key, is_typed=is_typed), each) for key, each in contents_of(cached)]


def contents_of(cached: Any, limit: int | None = None) -> list[tuple[Any, object]]:
    """A `functools` cache's keys and results. To call it would count as a use of each.

    With a `limit`, only that many, in any order.
    """
    # A cache does not list its keys. Its table is the last of its dicts, but for its attributes.
    held = gc.get_referents(cached)
    own = attributes(cached)
    table = next(each for each in reversed(held) if type(each) is dict and each is not own)
    if cached.cache_parameters()["maxsize"] is None:
        return list(itertools.islice(table.copy().items(), limit))
    # A bounded one has links in its table, and holds the key, the result and the type of each.
    rest = itertools.islice(held, 1, None)
    triples = zip(rest, rest, rest, strict=False)
    links = itertools.takewhile(lambda triple: triple[2] is _LINK, triples)
    if limit is not None:
        return [(key, result) for key, result, _ in itertools.islice(links, limit)]
    results = {id(key): result for key, result, _ in links}
    return [(key, results[id(key)]) for key in list(table) if id(key) in results]


def _call_of(key: Any, *, is_typed: bool) -> Call:
    # The arguments; then a mark, and names and values in turn; then the types of all values.
    parts, copies = key if type(key) is tuple else (key,), 1 + is_typed
    count = next((at for at, p in enumerate(parts) if p is _KEYWORD_MARK), len(parts) // copies)
    named = parts[count + 1 :][: 2 * ((len(parts) - count * copies) // (copies + 1))]
    return parts[:count], dict(zip(named[::2], named[1::2], strict=True))


def _cache_internals() -> tuple[object, type]:
    """The mark before the keywords in a cache's key, and the type of a bounded cache's links."""
    probe = functools.lru_cache(1)(lambda name: None)
    probe(name=0)
    table = next(each for each in gc.get_referents(probe) if type(each) is dict)
    ((key, link),) = table.items()
    return key[0], type(link)


_KEYWORD_MARK, _LINK = _cache_internals()


def checksums_of(cached: Any, private: Callable[[type], Set[str]] | None) -> dict[bytes, bytes]:
    """Of the arguments and of the public data of each result, if there are only a few.

    Each private attribute that `private` names for its class, or with None each one, has its own.
    """
    found = {}
    for call, result in results_of(cached, _MAX_CHECKED_CALLS):
        if (arguments := DataText(call)).is_whole:
            found[key := checksum(arguments.text)] = _checksum_of_data(result)
            members = {} if isinstance(result, dict) else _members(result) or {}
            for name, value in list(members.items()):
                # A dict or a list may be a memo that tasks fill without assigning it.
                is_plain = is_immutable(value) or isinstance(value, Enum) or _is_array(value)
                if name[:1] == "_" and is_plain and (not private or name in private(type(result))):
                    found[key + name.encode()] = _checksum_of_data(value)
    return found


def checksum(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()[:_CHECKSUM_BYTES]


def _checksum_of_data(value: object) -> bytes:
    return checksum(DataText(value, _MAX_CHECKED_VALUES, is_public=True).text)


def is_immutable(result: Any) -> bool:
    """Whether nothing can change a result, so that `total += 1` only binds a name."""
    kind = type(result)
    if kind in (tuple, frozenset):
        return SCALARS.issuperset(map(type, result))
    return kind in SCALARS or kind.__module__ in _IMMUTABLE_MODULES


def attributes_behind(result: object, key: object) -> list[str]:
    """The attributes in which a property or a hook of the user's may keep this key's value."""
    kind, members = type(result), _members(result)
    if not members or issubclass(kind, dict) or key is ANY or key in members:
        return []
    accessor = getattr(kind, key, None) if type(key) is str else None
    functions = [getattr(kind, name, None) for name in ("__setattr__", "__setitem__")]
    if isinstance(accessor, property):
        functions = [accessor.fget, accessor.fset]
    code = [each.__code__ for each in functions if type(each) is FunctionType]
    names = {name for each in code if is_user_file(each.co_filename) for name in each.co_names}
    # A lock only guards the value.
    return [n for n in names if n in members and not hasattr(type(members[n]), "__enter__")]


def entries_of(result: Any, keys: Set[object]) -> dict[Any, Any]:
    """Those of a result's keys or attributes. With `ANY`, all that it has."""
    members = _members(result)
    if members is None and ANY not in keys and not hasattr(type(result), "__setitem__"):
        names = (key for key in keys if type(key) is str)  # of a library's object
        return {n: each for n in names if (each := getattr(result, n, GONE)) is not GONE}
    if members is None or (ANY in keys and not _is_small(members)):
        return {WHOLE: result}
    pairs = list(members.items())
    changed = {id(v) for key, v in pairs if key in keys and type(v) in {list, dict, set}}
    return {key: v for key, v in pairs if ANY in keys or key in keys or id(v) in changed}


def assign(result: Any, key: Any, value: Any) -> None:
    """Give an entry this value, in place, since others may hold the result."""
    if key is WHOLE:
        _overwrite(result, value)
    elif value is GONE:
        (type(result).__delitem__ if isinstance(result, dict) else object.__delattr__)(result, key)
    elif isinstance(result, dict):
        result[key] = value
    elif _members(result) is None:
        setattr(result, key, value)
    else:
        object.__setattr__(result, key, value)  # The class's own hook did its work in the caller.


def _overwrite(result: Any, value: Any) -> None:
    kind = type(result)
    if kind is not type(value):
        raise TypeError
    if issubclass(kind, list | deque | bytearray | set | dict):
        fill = result.update if issubclass(kind, set | dict) else result.extend
        result.clear()
        fill(value)
    elif kind.__name__ in ("ndarray", "Tensor") and result.shape == value.shape:
        result[...] = value
    else:
        make, arguments, state, *_ = value.__reduce_ex__(2)
        if (make, arguments) != (vars(copyreg)["__newobj__"], (kind,)):
            raise TypeError  # Its state is not all that it has.
        (getattr(result, "__setstate__", None) or vars(result).update)(state)


class DataText:
    """A value's data as text, which is equal in any process if the data is.

    Of what is large or no data it has only the type and the size, and then it is not whole.
    """

    def __init__(self, value: object, room: int = _MAX_VALUES, *, is_public: bool = False) -> None:
        self.is_whole = True
        self._room, self._is_public = room, is_public
        self.text = self._of(value, _MAX_DEPTH)

    def _of(self, value: Any, depth: int) -> str:
        try:
            return self._data_of(value, depth)
        except Exception:  # Its class's code may fail, or another thread may change it.
            return self._outline(type(value), "")

    def _data_of(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind in SCALARS and not _is_long(value):
            return repr(value)
        if issubclass(kind, Enum):  # Its value may show an address, or a set's order.
            return f"{kind.__name__}.{value._name_ or value._value_}"
        if kind.__module__.partition(".")[0] in _VALUE_PACKAGES:
            if hasattr(kind, "get_secret_value"):  # Its `repr` is the same for any value.
                return f"Secret({self._of(value.get_secret_value(), depth)})"
            return repr(value)
        if self._is_public and _is_array(value):
            return self._outline(kind, (value.shape, self._sample(value)))
        members = _members(value)
        if members is None and not issubclass(kind, _COLLECTIONS):
            return self._outline(
                kind, getattr(value, "shape", "") if hasattr(kind, "shape") else ""
            )
        if self._is_public and members and not issubclass(kind, dict):
            members = {n: v for n, v in list(members.items()) if not _may_be_memo(kind, n)}
        elif self._is_public and members and issubclass(kind, defaultdict) and _is_small(members):
            # A mere look-up adds an empty entry.
            members = {k: v for k, v in list(members.items()) if not _is_blank(v)}
        parts = value if members is None else members.items()
        if len(parts) > self._room or not depth:
            return self._outline(kind, len(parts))
        self._room -= len(parts)
        if members is not None:
            texts = [f"{self._of(k, depth - 1)}: {self._of(v, depth - 1)}" for k, v in list(parts)]
        else:
            texts = [self._of(each, depth - 1) for each in list(parts)]
        # A dict that was made from a set has another order in each process too.
        has_order = not issubclass(kind, set | frozenset) and not (members and self._is_public)
        return f"{kind.__name__}({', '.join(texts if has_order else sorted(texts))})"

    @staticmethod
    def _sample(array: Any) -> object:
        """A checksum of evenly spread elements."""
        # A step that the rows' length is a multiple of would keep to a few columns.
        step = -(-array.size // _MAX_CHECKED_ELEMENTS) or 1
        while array.ndim > 1 and math.gcd(step, array.shape[-1] or 1) > 1:
            step += 1
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat  # A view is quicker.
        sample = flat[::step]
        if sample.dtype.kind not in "fc":
            return zlib.crc32(sample.tobytes())
        # The last digits depend on how many threads BLAS has, so a weighted sum is rounded.
        np, digits = sys.modules["numpy"], 6 if sample.dtype.char in "dD" else 2
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(sample)
            total = (np.sin(np.arange(1.0, sample.size + 1) ** 2) * sample)[is_finite].sum()
        return zlib.crc32(is_finite.tobytes()), f"{total:.{digits}e}"

    def _outline(self, kind: type, size: object) -> str:
        self.is_whole = False
        return f"<{kind.__name__} {size}>"


def _is_array(value: Any) -> bool:
    """Whether it is a NumPy array whose bytes are its values, without pointers or padding."""
    return type(value).__name__ == "ndarray" and value.dtype.char not in "OVTgG"


def _is_blank(value: object) -> bool:
    return type(value).__module__ == "builtins" and not value


def _is_long(scalar: Any) -> bool:
    if type(scalar) is int:
        return scalar.bit_length() > _MAX_LENGTH
    return type(scalar) in (str, bytes) and len(scalar) > _MAX_LENGTH


def _may_be_memo(kind: type, attribute: str) -> bool:
    is_cached = type(getattr(kind, attribute, None)).__name__ == "cached_property"
    return is_cached or attribute.startswith("_") or attribute.endswith(("cache", "memo"))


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


class _Pickler(pickle.Pickler):
    """A pickler that needs no run's definitions, since a worker keeps its values for many runs."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._homes_of: Any = functools.cache(all_homes)

    def reducer_override(self, obj: object) -> Any:
        kind = type(obj)
        if home := self._homes_of(kind).get(id(obj)):
            return pkgutil.resolve_name, (":".join(home),)
        # A copy would be another marker, would repeat a generator's draws, or would miss its file.
        if kind is object or family_of(kind) or kind.__name__ == "memmap":
            raise pickle.PicklingError
        return NotImplemented


def _dumps(value: Any) -> bytes:
    """A value's pickle, or bytes that fail to load."""
    with contextlib.suppress(*PICKLING_ERRORS):
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    return b""
