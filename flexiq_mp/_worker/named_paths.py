"""Finds the paths that items and arguments name."""

from __future__ import annotations

import gc
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from flexiq_mp._platform import PATH_FILLERS, USES_LINUX_CALLS

_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_NO_MEMBERS = _PLAIN | {FunctionType, ModuleType, type}  # Their globals are not the item's.
_CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
_MAX_PATH_LENGTH = 4096
_MIN_STRINGS_TO_LIST = 64  # For fewer, probing each is quicker than listing the directory.
_MAX_DIRECTORY_SIZE = 16 << 10

# Each path as it is spelled, and whether it is surely one. A string is one only if it exists.
Named = dict[str, bool]


def paths_in(arguments: Iterable[Any]) -> Named:
    """Return the arguments that may be paths, and the path objects one level down."""
    named: Named = {}
    for value in arguments:
        if isinstance(value, str):
            if len(value) < _MAX_PATH_LENGTH and value.strip(PATH_FILLERS):
                named.setdefault(str.__str__(value), False)
        elif _is_path_type(kind := type(value)):
            _add(named, value)
        elif kind not in _NO_MEMBERS and _has_path(members := _members([value], {kind})):
            for member in members:
                if _is_path_type(type(member)):
                    _add(named, member)
    return named


def shared_paths(arguments: Iterable[Any]) -> list[str]:
    """Return the paths among arguments that all items share."""
    named = paths_in(arguments)
    return [path for path, is_sure in named.items() if is_sure or os.path.exists(path)]


def arguments_of(item: Any) -> Collection[Any]:
    """Return the arguments in an item of `starmap`, without using up an iterator."""
    if isinstance(item, Mapping):
        return item.values()
    return item if isinstance(item, tuple | list) else (item,)


def may_name_paths(items: Sequence[Any], *, are_arguments: bool) -> bool:
    """Tell whether `paths_in` can find a path for any of these items, at little cost for each."""
    if not isinstance(items, list | tuple):  # a range, or an array of numbers
        return False
    if are_arguments:
        kinds = set(map(type, items))
        if any(issubclass(each, Mapping) for each in kinds - _CONTAINERS):
            return True  # Its values may lie at any depth.
        items = _members(items, kinds)
    types = set(map(type, items))
    if any(map(_is_path_type, types)):
        return True
    if any(issubclass(each, str) for each in types):
        strings = items if len(types) == 1 else [each for each in items if isinstance(each, str)]
        if _may_exist(strings):
            return True
    return not types <= _PLAIN and _has_path(_members(items, types))


def _may_exist(strings: Sequence[str]) -> bool:
    # Elsewhere a name may match in another case.
    if len(strings) < _MIN_STRINGS_TO_LIST or not USES_LINUX_CALLS:
        return True
    try:
        if os.stat(".").st_size > _MAX_DIRECTORY_SIZE:
            return True
        names = {"", ".", "..", *os.listdir()}
    except OSError:
        return True
    return not names.isdisjoint([each.partition("/")[0] for each in strings if each])


def _members(values: Sequence[Any], types: set[type]) -> list[Any]:
    """Return the elements and attributes of these values, without running any of their code."""
    members = gc.get_referents(*values)
    if not types <= _CONTAINERS | _PLAIN:  # An object's attributes may be in its `__dict__`.
        members += gc.get_referents(*[each for each in members if type(each) is dict])
    return members


def _has_path(values: Iterable[Any]) -> bool:
    return any(map(_is_path_type, set(map(type, values))))


def _is_path_type(kind: type) -> bool:
    return hasattr(kind, "__fspath__")


def _add(named: Named, path: Any) -> None:
    try:
        named[os.fsdecode(path)] = True
    except (TypeError, ValueError, NotImplementedError):  # It stands for a remote file.
        return
