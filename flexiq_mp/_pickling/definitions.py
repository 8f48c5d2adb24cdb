"""Resolves the names in pickles, and loads a stored definition where a name is not yet known.

A definition is two pickles. The first builds its subject. The second sets the globals that the
subject's code reads, which may hold its instances or lead back to it through other definitions.
"""

from __future__ import annotations

from typing import Any

from flexiq_mp._pickling.reading import read
from flexiq_mp._pickling.reconstructors import ReconstructorCall, Reduction, rebuild, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry


class _ClassNotReady(BaseException):
    """Raised when a definition's globals need a class that an outer one is still building."""


def reference(name: str, token: str | None) -> Reduction:
    """Reduce to whatever `name` means to the reader."""
    return rebuild, ("named", name, token)


@reconstructor("named")
def resolve(registry: DefinitionRegistry, name: str, token: str | None) -> Any:
    with registry.lock:
        if name not in registry.named:
            found = registry.find_live(name, token)
            return _load(registry, name) if found is None else found
        loading, built = registry.loading, registry.built
        if name in loading and name not in built and loading[-1] in built:
            raise _ClassNotReady
        return registry.named[name]


def subject(name: str, obj: object) -> ReconstructorCall:
    """Make the call with which a definition gives `obj` its name."""
    return ReconstructorCall("define", name, obj)


@reconstructor("define")
def _define(registry: DefinitionRegistry, name: str, obj: object) -> None:
    # Definitions that refer to each other may have loaded this one meanwhile.
    if name not in registry.named:
        registry.register(name, obj)
    registry.built.add(name)


def _load(registry: DefinitionRegistry, name: str) -> Any:
    """Load a definition and those that it had to defer. A failure undoes all of them."""
    kept = len(registry.named)
    try:
        _read_definition(registry, name)
        while registry.deferred and not registry.loading:
            _read_definition(registry, registry.deferred.pop())
    except BaseException:
        registry.forget_all_but(kept)
        registry.deferred.clear()
        raise
    return registry.named[name]


def _read_definition(registry: DefinitionRegistry, name: str) -> None:
    payload = registry.definition(name)
    registry.loading.append(name)
    try:
        read(registry, payload)
    except _ClassNotReady:
        registry.deferred.append(name)
    finally:
        registry.loading.pop()
