"""Encodes plain data that also holds dates, decimals and the like, at the C pickler's speed.

Without its memo, the pickler records no sharing, so equal values give equal bytes. Sets are left
out, as it does not sort them. The bytes are compared within one process, and never stored.
"""

import io
import pickle
from itertools import pairwise
from typing import Any

from flexiq_mp._fingerprint import plain

CONTAINERS = plain.CONTAINERS - {set, frozenset}
_PLAIN = plain.NUMBERS | plain.STRINGS | CONTAINERS
# By package and name, so that nothing is imported. None is a buffer, which marshal would accept.
_VALUE_TYPES = {
    "datetime": {"date", "datetime", "time", "timedelta"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "pandas": {"NAType", "NaTType", "Timedelta", "Timestamp"},
    "pathlib": {"PosixPath", "PurePosixPath", "PureWindowsPath", "WindowsPath"},
    "uuid": {"UUID"},
}


def encode_each(items: list[Any], length: int = plain.MAX_LENGTH_PER_ELEMENT) -> list[bytes] | None:
    """Encode each item, or return None unless there are such values, among plain data alone."""
    if not _is_typed(items, length):
        return None
    pickler, ends = pickle.Pickler(file := io.BytesIO(), 5), [0]
    pickler.fast = True
    try:
        for item in items:
            pickler.dump(item)
            ends.append(file.tell())
    except Exception:  # A time's zone may be of any class.
        return None
    data = file.getvalue()
    return [data[start:stop] for start, stop in pairwise(ends)]


def _is_typed(items: list[Any], length: int) -> bool:
    has_values = False
    for _, kinds in plain.levels(items, length):
        for kind in kinds - _PLAIN:
            if kind.__name__ not in _VALUE_TYPES.get(str(kind.__module__).partition(".")[0], ()):
                return False
            has_values = True
        if kinds.isdisjoint(CONTAINERS):
            return has_values
    return False
