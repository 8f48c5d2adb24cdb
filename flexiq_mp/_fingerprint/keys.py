"""Gives each item a key that depends on its content alone, and not on its neighbours.

Keys are compared within one process, and never stored.
"""

from __future__ import annotations

import io
import marshal
import os
import pickle
from collections.abc import Callable, Hashable, Sequence
from itertools import repeat
from typing import Any, ClassVar

from flexiq_mp import stored
from flexiq_mp._fingerprint import plain, typed
from flexiq_mp._fingerprint.digests import stored_item_digests
from flexiq_mp._pickling.packed import Packed

_MAX_PLAIN_BYTES = 4_096
_OWN_KEYS = frozenset({str, int})
_MARSHAL_VERSION = 2  # It records neither sharing nor interning.
_SLICE_TYPES = {("builtins", "range"), ("array", "array"), ("array", "_array_reconstructor")}
_SLICE_TYPES |= {(stored.__name__, "from_columns"), (stored.__name__, "Cells")}


def keys_of(values: Sequence[Any]) -> list[Hashable]:
    """Return a string or an integer as it is, other plain data as bytes, and else a 1-tuple."""
    values, kinds = list(values), set(map(type, values))
    if kinds <= _OWN_KEYS:
        return values
    keys: list[Any]
    if kinds.isdisjoint(_OWN_KEYS) and plain.is_plain(values):
        keys = list(map(marshal.dumps, values, repeat(_MARSHAL_VERSION)))
        if max(map(len, keys)) <= _MAX_PLAIN_BYTES:
            return keys
    encoded = typed.encode_each(values)
    keys = list(map(_key_given, values, encoded) if encoded else map(_key, values))
    others = [at for at, key in enumerate(keys) if key is None]
    for at, digest in zip(others, stored_item_digests([values[at] for at in others]), strict=True):
        keys[at] = (digest,)
    return keys


def unique_key() -> Hashable:
    """Return a key for a value that equals no other, such as one that cannot be read."""
    return (os.urandom(16),)


def is_found_by_equality(value: Any) -> bool:
    """Tell whether every value with the same key is `==` to this one. A NaN in it spoils that."""
    key = _plain_key(value)
    return key is not None and (type(key) is not bytes or marshal.loads(key) == value)


def _key(value: Any) -> Hashable | None:
    """Return the key of a value that needs no digest."""
    if (key := _plain_key(value)) is not None:
        return key
    encoded = typed.encode_each([value], _MAX_PLAIN_BYTES)
    return tuple(encoded) if encoded else None


def _key_given(value: Any, encoded: bytes) -> Hashable | None:
    """Return what `_key` would, for a value that `typed` has encoded among others."""
    if len(encoded) > _MAX_PLAIN_BYTES or type(value) in _OWN_KEYS:
        return _key(value)
    try:
        key = marshal.dumps(value, _MARSHAL_VERSION)
    except ValueError:
        return (encoded,)
    return key if len(key) <= _MAX_PLAIN_BYTES else None


def _plain_key(value: Any) -> Hashable | None:
    if type(value) in _OWN_KEYS:
        return value  # type: ignore[no-any-return]
    if type(value) not in plain.TYPES or not plain.is_plain([value], _MAX_PLAIN_BYTES):
        return None
    key = marshal.dumps(value, _MARSHAL_VERSION)
    return key if len(key) <= _MAX_PLAIN_BYTES else None


class _Recorded:
    """Stands for any object, and records how a pickle would have built it."""

    steps: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> _Recorded:
        self = super().__new__(cls)
        self.steps = [args, kwargs]
        return self

    def __call__(self, *args: Any) -> _Recorded:
        return _Recorded(self, *args)

    def _record(self, *args: Any) -> None:
        self.steps.append(args)

    __setstate__ = __setitem__ = append = add = _record


def _load_pop(unpickler: Any) -> None:
    """A call whose result is dropped sets the state of its first argument."""
    if unpickler.stack and isinstance(call := unpickler.stack[-1], _Recorded):
        for target in call.steps[0][:1]:
            if isinstance(target, _Recorded):
                target.steps.append((type(call), call.steps[0][1:]))
    pickle._Unpickler.dispatch[pickle.POP[0]](unpickler)


class RecordingUnpickler(pickle._Unpickler):
    """Reads pickles without importing or running anything, into values that are good for keys."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.POP[0]: _load_pop,
    }

    def __init__(self, file: Any, *, buffers: Sequence[memoryview] = ()) -> None:
        super().__init__(file, buffers=map(bytes, buffers))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _SLICE_TYPES:
            return super().find_class(module, name)
        if module == stored.__name__ and Packed in getattr(getattr(stored, name), "__mro__", ()):
            return getattr(stored, name)
        return type(f"{module}:{name}", (_Recorded,), {})

    def loads(self, data: bytearray) -> Any:
        return RecordingUnpickler(io.BytesIO(data)).load()
