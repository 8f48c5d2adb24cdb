"""Encodes nested built-in values at C speed, so that equal values give equal bytes.

marshal does the work. Up to version 2 it records neither sharing nor interning, and it sorts
sets. It also takes any buffer for bytes, so types are checked first, a whole level at a time.
"""

import marshal
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat
from operator import ne
from typing import Any

_TEXT_FLOATS = 1  # slower, but writes every NaN alike
_BINARY_FLOATS = 2

NUMBERS = frozenset({type(None), bool, int, float})
STRINGS = frozenset({str, bytes})
CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_SIZED = STRINGS | CONTAINERS
TYPES = NUMBERS | _SIZED

# marshal writes a shared value once per use. These limits keep it from cycles and from a large
# value that many elements share.
_MAX_LEVELS = 8
MAX_LENGTH_PER_ELEMENT = 512


def encode_scalars(scalars: list[Any]) -> bytes:
    return marshal.dumps(scalars, _TEXT_FLOATS)


def encode(container: Any) -> bytes | None:
    """Encode a container, or return None unless it holds only plain data."""
    version = _marshal_version(container)
    return None if version is None else marshal.dumps(container, version)


def encode_each(items: list[Any]) -> list[bytes] | None:
    """Encode each item, or return None unless all are plain data."""
    version = _marshal_version(items)
    return None if version is None else list(map(marshal.dumps, items, repeat(version)))


def is_plain(items: list[Any], length: int = MAX_LENGTH_PER_ELEMENT) -> bool:
    """Tell whether all items are plain data, with strings and containers of that `length` each."""
    return _marshal_version(items, length) is not None


def _marshal_version(container: Any, length: int = MAX_LENGTH_PER_ELEMENT) -> int | None:
    """Choose the marshal version for a container, or return None if marshal will not do."""
    version = _BINARY_FLOATS
    for level, kinds in levels(container, length):
        if not kinds <= TYPES:
            return None
        floats = _select(level, kinds, {float})
        if any(map(ne, floats, floats)):
            version = _TEXT_FLOATS
        if kinds.isdisjoint(CONTAINERS):
            return version
    return None


def levels(
    container: Any, length: int = MAX_LENGTH_PER_ELEMENT
) -> Iterator[tuple[list[Any], set[type]]]:
    """Yield the values at each depth with their types, until they are too deep or too many."""
    allowance = length * len(container)
    level = [container]
    for _ in range(_MAX_LEVELS):
        kinds = set(map(type, level))
        allowance -= sum(map(len, _select(level, kinds, _SIZED)))
        if allowance < 0:
            return
        yield level, kinds
        dict_values = map(dict.values, _select(level, kinds, {dict}))
        level = list(chain.from_iterable(chain(_select(level, kinds, CONTAINERS), dict_values)))


def _select(level: list[Any], kinds: set[type], wanted: Iterable[type]) -> list[Any]:
    present = kinds.intersection(wanted)
    if present == kinds:
        return level
    return list(compress(level, map(present.__contains__, map(type, level)))) if present else []
