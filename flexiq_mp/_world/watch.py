"""Tells a run of futures whether the caller's world is still the one that the run was given."""

from __future__ import annotations

import sys
import time
import warnings
from operator import call, is_
from types import ModuleType
from typing import Any

from flexiq_mp._pickling.reconstructors import ReconstructorCall
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._pickling.watch import Watch
from flexiq_mp._platform import directory
from flexiq_mp._world import places, settings
from flexiq_mp._world.capture import World
from flexiq_mp._world.parts import Place

_MIN_VOLATILE_CHANGES = 8
_MAX_VOLATILE_SECONDS = 1.0  # between two of those changes

# By place: how many runs it has ended in quick succession, and when the last.
_changes: dict[Place, tuple[int, float]] = {}


class WorldWatch:
    """Watches a world for changes, which need a new run.

    A variable that keeps changing is volatile: its value goes with each call instead.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._directory, self._filters = directory.DirectoryWatch(), list(warnings.filters)
        self._environment = settings.current_environment()
        self.update()

    def update(self) -> None:
        """Also watch what the world has gained."""
        world = self._world
        in_libraries = world.libraries.values if world.libraries else ()  # These replace workers.
        self.volatile = [
            place for place in world.variables if _is_volatile(place) and place not in in_libraries
        ]
        if self.volatile and _may_outdate_memos(world, self.volatile):
            self.volatile = []
        steady = {p: v for p, v in world.bindings().items() if p and p not in self.volatile}
        owners = {place: places.get(place[:-1]) for place in steady}
        named = [p for p, owner in owners.items() if isinstance(owner, type | ModuleType)]
        self._getters: list[Any] = [vars(owners[place]).get for place in named]
        self._arguments: list[Any] = [place[-1] for place in named]
        for place in steady.keys() - named:
            if place[-1] not in (places.REGISTRY, places.CONTEXT_VALUE):  # These are built anew.
                named.append(place)
                self._getters.append(places.get)
                self._arguments.append(place)
        self._bound = [steady[place] for place in named]
        self._built = [p for p in steady if p[-1] in (places.REGISTRY, places.CONTEXT_VALUE)]
        values = [v for p, v in world.variables.items() if p in steady and type(v) not in SCALARS]
        values += [result for each in world.cached.values() for _, result in each.results]
        self._contents = Watch(values) if values else None
        self._libraries = [
            (entry, world.settings.get(name, {}))
            for name, entry in settings.TABLE.items()
            if not entry.users.isdisjoint(world.packages)
        ]
        self._reads_environment = not settings.READS_ENVIRONMENT.isdisjoint(world.names)
        self._is_plain = not (steady or world.cached or self._libraries or self._reads_environment)

    def has_changed(self) -> bool:
        """Whether anything small that the calls use has changed. This is quick enough for each."""
        if self._filters != warnings.filters or self._directory.has_changed():
            return True
        if self._is_plain:
            return False
        if not all(map(is_, map(call, self._getters, self._arguments), self._bound)):
            return True
        for entry, known in self._libraries:
            if (entry.changes() or {}) != known:
                return True
        for place in self._built:
            if not settings.is_equal(places.get(place), self._world.variables[place]):
                return True
        for taken in self._world.cached.values():
            if taken.has_other_results():
                return True
        if self._contents and self._contents.has_changed():
            return True
        return self._reads_environment and self.has_environment_changed()

    def has_environment_changed(self) -> bool:
        return self._reads_environment and settings.current_environment() != self._environment

    def is_stale(self) -> bool:
        """Whether any variable or setting has changed. This pickles the variables again."""
        changed = [place for place in self._world.changed_variables() if place not in self.volatile]
        for place in changed:
            _changes[place] = _recent_changes(place) + 1, time.monotonic()
        is_same = settings.is_equal(settings.changes_in(settings.TABLE), self._world.settings)
        is_same &= not any(each.is_stale() for each in self._world.cached.values())
        is_same &= not self._world.lacks_library_changes()
        return bool(changed) or not is_same or self.has_changed()

    def assignments(self) -> list[ReconstructorCall]:
        """What unpickles as assigning the volatile variables their present values."""
        return [ReconstructorCall("variable", place, places.get(place)) for place in self.volatile]


def _may_outdate_memos(world: World, changing: list[Place]) -> bool:
    """Whether a change must start a run, since only then does a worker check its memos."""
    from flexiq_mp._world import memos

    empty = (p for each in world.variables.items() if each[0] for p in memos.empty_places(*each))
    return memos.may_depend(empty, changing)


def _recent_changes(place: Place) -> int:
    count, last = _changes.get(place, (0, 0.0))
    return count if time.monotonic() - last < _MAX_VOLATILE_SECONDS else 0


def _is_volatile(place: Place) -> bool:
    return _recent_changes(place) >= _MIN_VOLATILE_CHANGES and place[0] in sys.modules
