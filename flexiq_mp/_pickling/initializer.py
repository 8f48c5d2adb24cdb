"""Runs an initializer, and finds out what it left for the tasks."""

from __future__ import annotations

import pickle
import sys
import zlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from flexiq_mp._pickling.by_value.unsent_globals import is_unsent
from flexiq_mp._pickling.origins import is_user_module
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.registry import MAIN, DefinitionRegistry


class _Checksum:
    """A file that keeps only the CRC of what is written to it."""

    value = 0

    def write(self, chunk: Any) -> None:
        self.value = zlib.crc32(pickle.PickleBuffer(chunk).raw(), self.value)


class _StatePickler(pickle.Pickler):
    """Pickles state for comparison only, so code and modules count by their identity."""

    def reducer_override(self, obj: Any) -> Any:
        is_code = isinstance(obj, type | ModuleType) or hasattr(type(obj), "__get__")
        return (int, (id(obj),)) if is_code and obj is not int else NotImplemented


def state_of(value: object) -> object:
    """Give a checksum that changes when `value` does. What cannot be pickled always differs."""
    checksum = _Checksum()
    try:
        _StatePickler(checksum, 5).dump(value)
    except PICKLING_ERRORS:
        return object()
    return checksum.value


def _variables(registry: DefinitionRegistry, module: str) -> Iterator[tuple[str, object]]:
    """Yield script globals by name, and others as `owner:name`, as in `registry.initialized`."""
    owners: list[tuple[str, Mapping[str, Any]]] = list(registry.namespaces.items())
    owners += [(token, vars(cls)) for token, cls in registry.copies.items()]
    if module != MAIN and is_user_module(module):
        # That module's lambdas travel by value, and would miss what is set in the module itself.
        owners.append((module, vars(sys.modules[module])))
    for owner, variables in owners:
        for name, value in list(variables.items()):
            if not name.startswith(("__", "_abc_")) and not is_unsent(value):
                yield name if owner == MAIN else f"{owner}:{name}", value


def initialize(registry: DefinitionRegistry, function: Any, arguments: Any) -> dict[str, object]:
    """Call an initializer, and return the variables that it assigned or altered."""
    module = getattr(function, "__module__", MAIN)
    before = {path: (value, state_of(value)) for path, value in _variables(registry, module)}
    main, sys.modules[MAIN] = sys.modules[MAIN], registry.module
    try:
        function(*arguments)
    finally:
        sys.modules[MAIN] = main
    changed = {
        path: value
        for path, value in _variables(registry, module)
        if path not in before or before[path][0] is not value or before[path][1] != state_of(value)
    }
    return changed | {f"{token}:": cls for token, cls in registry.copies.items()}
