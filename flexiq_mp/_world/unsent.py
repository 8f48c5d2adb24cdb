"""Compares a variable that cannot be pickled with the worker's own, which takes its place.

The comparison is rough, because two connections never have the same counters or descriptors. It
looks only at the type and at the public text that both objects have, such as a database's name.
"""

from __future__ import annotations

import dis
import itertools
import zlib
from collections import deque
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling.origins import attributes
from flexiq_mp._world import places, sources
from flexiq_mp._world.parts import Place, Unsent

_MAX_DEPTH, _MAX_VALUES = 5, 500
_CHECKSUM_MASK = 0xFFFF  # too few bits to confirm a guessed password


def describe(place: Place, value: Any, reached: Iterable[CodeType], *, is_required: bool) -> Unsent:
    """What a worker needs to check its own value. `reached` is the code that tasks may run."""
    names = {step for step in place[1:] if type(step) is str}
    is_made_on_demand = any(_may_assign(code, names) for code in reached)
    checksums = _checksums(value)
    return Unsent(place, type(value).__qualname__, checksums, is_made_on_demand, is_required)


def differs(unsent: Unsent) -> bool:
    """Whether this process's value is visibly not the one that was described."""
    own = places.get(unsent.place)
    if type(own).__qualname__ != unsent.type_name:
        return not unsent.is_made_on_demand
    return any(unsent.checksums.get(path, each) != each for path, each in _checksums(own).items())


def _may_assign(code: CodeType, names: set[str]) -> bool:
    """Whether the code may set a variable or attribute of these names, or an item in it."""
    for each in sources.nested_code(code):
        if not names.isdisjoint(each.co_names) and (
            "setdefault" in each.co_names
            or any(
                step.opname == "STORE_SUBSCR"
                or (step.opname in ("STORE_GLOBAL", "STORE_ATTR") and step.argval in names)
                for step in dis.get_instructions(each)
            )
        ):
            return True
    return False


def _checksums(root: Any) -> dict[int, int]:
    """Checksums of the strings and functions nearest to an object, by a checksum of their paths."""
    found = {}
    waiting: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    for _ in range(_MAX_VALUES):
        if not waiting:
            break
        path, value = waiting.popleft()
        if type(value) is FunctionType:
            code = value.__code__
            value = repr([code.co_names, [each for each in code.co_consts if type(each) is str]])
        if type(value) is str:
            found[_checksum(path)] = _checksum(value) & _CHECKSUM_MASK
        elif len(path) < _MAX_DEPTH:
            members = itertools.islice(_public_members(value), _MAX_VALUES)
            waiting += [((*path, name), each) for name, each in members]
    return found


def _public_members(value: Any) -> Iterable[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        return ()
    if issubclass(kind, tuple):
        return zip(getattr(kind, "_fields", ()), value, strict=False)
    members = dict.items(value) if issubclass(kind, dict) else attributes(value).items()
    return [(name, each) for name, each in members if type(name) is str and name[:1] != "_"]


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())
