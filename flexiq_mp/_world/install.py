"""Gives the variables of a worker's modules the values that they have in the caller."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from types import FunctionType
from typing import Any

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling import module_objects
from flexiq_mp._pickling.by_value import standard
from flexiq_mp._pickling.initializer import state_of
from flexiq_mp._pickling.layout import PickleBuffers, open_payload
from flexiq_mp._pickling.origins import CachedFunction, attributes, user_modules
from flexiq_mp._pickling.reading import PICKLING_ERRORS, read
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._pickling.snapshots import SCALARS
from flexiq_mp._world import places, unsent
from flexiq_mp._world.caches import FunctionCaches
from flexiq_mp._world.memos import Inputs, Memos
from flexiq_mp._world.mocks import Placeholder
from flexiq_mp._world.parts import LOCAL, Outline, Part, Place, Variables, short_checksum
from flexiq_mp._world.places import MISSING
from flexiq_mp._world.secrets import current_secrets, mask_of
from flexiq_mp._world.settings import current_environment
from flexiq_mp._world.variables import VariablePickler, globals_assigned, try_pickle

_MAX_EMPTY_BYTES = 256  # of the pickle of an empty container


class Installer:
    """Assigns only what the caller has changed, so that what a worker has loaded stays loaded.

    A value that equals the worker's own is left alone too, with all that refers to it.
    """

    def __init__(self) -> None:
        # By variable, and then by place within it: what stands for the value that was last sent.
        self._installed: dict[Place, dict[Place, object]] = {}
        self._unpatched: dict[Place, Any] = {}
        self._pinned: set[Place] = set()  # what the initializer assigned or changed
        self._unloadable: set[Place] = set()  # whose last value could not be unpickled
        self._versions: dict[Place, object] = {}  # a new object with each assignment
        self._unseeded: set[Place] = set()  # Those with a generator pickle anew in each run.
        self._clearings: dict[Place, str] = {}
        self._in_libraries: dict[Place, object] = {}  # the marks of those that were assigned
        self._unimportable: set[str] = set()
        self._states: dict[Place, object] = {}  # as given, while an initializer runs
        self.memos = Memos()
        self._environment = current_environment()
        self._caches = FunctionCaches()
        places.call_listeners.append(lambda place: self._caches.clear_readers_of([place]))

    def install(
        self,
        world: Part,
        registry: DefinitionRegistry,
        environment: object,
        local: Mapping[Any, bytes],
        *,
        is_used: bool,
    ) -> list[Place]:
        """Assign the world's variables. Gives the places that are known to differ even so.

        `environment` is the caller's, without what this worker's imports have added. `local` has
        the pickles that are not stored, by their tokens.
        """
        changed = set(places.assigned_by_calls)
        while places.assigned_by_calls:
            self._note(places.assigned_by_calls.pop(), MISSING)
        changed.update(self._follow_clearings(world.clearings))
        wanted = {place: each for each in world.variables for place in each.places}
        if is_used and self._in_libraries and not self._keeps_library_changes(world):
            self.memos.are_stale = True
            return []
        lacking: list[Place] = []
        if any(world.libraries.values()):
            own = [each for each in world.variables if any(map(world.libraries.get, each.places))]
            world = world._replace(variables=[each for each in world.variables if each not in own])
            own = [each._replace(data=local.get(each.data, each.data)) for each in own]
            given = world._replace(variables=[e for e in own if not _is_lacking(e)], outlines=[])
            changed |= self._change_libraries(given, registry, is_used)
            lacking = [p for e in own if _is_lacking(e) and _differs(e, registry) for p in e.places]
            self.memos.are_stale |= not self._in_libraries.keys().isdisjoint(lacking)
        for place in self._unpatched.keys() - wanted.keys():
            changed.add(place)
            places.put(place, self._unpatched.pop(place))
            self._note(place, MISSING)
        needed = [*wanted, *world.clearings, *(each.place for each in world.unsent)]
        _import_all(place[0] for place in needed if place)
        if world.variables or world.outlines:
            if self._has_stale_results(world, registry):
                self._installed.clear()
            changed |= self._assign_all(world, registry)
        has_other_environment = self._environment != current_environment()
        if world.sources or changed or has_other_environment:
            self._caches.refresh()
        self._caches.clear_readers_of(changed)
        if has_other_environment:
            self._environment = current_environment()
            self._caches.clear_all()
        self._versions |= {place: object() for place in changed}
        self.memos.check(self._inputs(wanted, environment))
        self.memos.check_arguments(world.arguments)
        differing = [each.place for each in world.unsent if unsent.differs(each)]
        differing += [*self._unloadable.intersection(wanted), *lacking]
        # Of a container and its parts, only the container.
        return [
            place
            for place in differing
            if not self._is_pinned(place)
            and not any(place[:end] in differing for end in range(2, len(place)))
        ]

    def install_library(
        self, package: str, world: Part, registry: DefinitionRegistry, local: Mapping[Any, bytes]
    ) -> None:
        """Assign the variables of a library that an initializer has just imported."""
        own = [each for each in world.variables if package in map(places.package_of, each.places)]
        own = [each._replace(data=local.get(each.data, each.data)) for each in own]
        given = [each for each in own if not _is_lacking(each)]
        self._change_libraries(
            world._replace(variables=given, outlines=[], sources={}), registry, False
        )

    def _change_libraries(
        self, world: Part, registry: DefinitionRegistry, is_used: bool
    ) -> set[Place]:
        """Assign the variables of libraries, and give the places that changed.

        A library may have derived anything from a value. So one that tasks have used is not
        changed again, and the worker is replaced.
        """
        marks = {place: _mark(each) for each in world.variables for place in each.places}
        in_use = {place for place in marks if is_used and places.package_of(place) in sys.modules}
        assigned: set[Place] = set()
        for place in marks.keys() & self._in_libraries.keys():
            if type(places.get(place)) in SCALARS:  # An earlier task may have set it.
                self._note(place, MISSING)
        # The user's modules come first, as their import may change the same variables. One that
        # fails without the values has another turn.
        for is_retry in False, True:
            if (unimported := self._unimported(world)) or not is_retry:
                for place in marks if unimported else ():
                    self._note(place, MISSING)
                _import_all([*unimported, *(place[0] for place in marks)])
                assigned |= self._assign_all(world, registry)
        self._unimportable.update(self._unimported(world))
        self._states |= {p: state_of(places.get(p)) for p in marks.keys() & self._states.keys()}
        changed = {place for place in assigned if self._in_libraries.get(place) != marks[place]}
        self.memos.are_stale |= not changed.isdisjoint(in_use)
        self._in_libraries |= {place: marks[place] for place in assigned & world.libraries.keys()}
        return changed

    def _keeps_library_changes(self, world: Part) -> bool:
        """Whether the caller still has those made here, and no import is yet to meet them."""
        return self._in_libraries.keys() <= world.libraries.keys() and not self._unimported(world)

    def _unimported(self, world: Part) -> list[str]:
        """The user's modules that the caller has and tasks use, and that are yet to be imported."""
        used = (name for name, each in world.sources.items() if each.is_used and each.is_loaded)
        return [name for name in used if not (name in sys.modules or name in self._unimportable)]

    def has_filled(self, world: Part, registry: DefinitionRegistry) -> bool:
        """Whether tasks have put a value in a variable that is empty or None in the caller."""
        return any(
            (type(own := places.get(each.places[0])).__module__ != "builtins" or bool(own))
            and not self._is_pinned(each.places[0])
            and _is_empty_in_caller(each, registry)
            for each in world.variables
        )

    def _follow_clearings(self, clearings: dict[Place, str]) -> Iterator[Place]:
        """Clear the caches that the caller may have cleared, and yield their places."""
        for place, mark in clearings.items() - self._clearings.items():
            self._clearings[place] = mark
            if type(cached := places.get(place)) is CachedFunction and cached.cache_info().currsize:
                self.memos.are_stale |= not self._caches.try_clear(cached)
                yield place

    def _inputs(self, wanted: dict[Place, Variables], environment: object) -> Inputs:
        """What stands for the present values. Each run assigns some anew, changed or not."""
        versions: dict[Place, object] = {}
        for place, each in wanted.items():
            if each.is_per_run:
                versions[place] = each.data if place in self._unseeded else None
            elif place in self._unpatched:
                versions[place] = each.data
            else:
                versions[place] = self._versions.get(place)
        return Inputs(versions, frozenset(self._unpatched), environment)

    def _has_stale_results(self, world: Part, registry: DefinitionRegistry) -> bool:
        """Whether the caller changed a variable, and may have reset what was computed from it.

        That reset cannot be seen, because the caller's memo is as empty as it was. So a dict that
        tasks have filled counts as one, and so does all that the variable's setter assigns.
        """
        steady = [each for each in world.variables if not each.is_per_run]
        changed = [
            place
            for each in steady
            for place in each.places
            if self._last_mark(place) not in (MISSING, _mark(each))
        ]
        # What a task's import has registered would be lost, since it is not imported again.
        is_ahead = any(n in sys.modules and not s.is_loaded for n, s in world.sources.items())
        if not changed or is_ahead:
            return False
        return any(map(_is_set_with_others, changed)) or any(
            _was_filled(each, registry) for each in steady
        )

    def _assign_all(self, world: Part, registry: DefinitionRegistry) -> set[Place]:
        """Assign the variables that are due, and give their places."""
        assigned: set[Place] = set()
        outlined = {outline.place for outline in world.outlines if _fits(outline)}
        due = {id(each): self._payload_if_due(each, registry) for each in world.variables}
        loaded: dict[int, Any] = {}
        skipped: set[Place] = set()
        # A container before its parts.
        steps: list[tuple[Place, Any]] = [
            (p, each) for each in world.variables for p in each.places
        ]
        steps += [(outline.place, outline) for outline in world.outlines]
        for place, step in sorted(steps, key=lambda pair: len(pair[0])):
            if any(place[:end] in skipped for end in range(2, len(place) + 1)):
                continue
            if isinstance(step, Outline):
                skipped.update(self._follow_outline(step))
            elif step.secrets and place in outlined:
                continue  # Its parts follow, and most of them need no secret.
            elif (payload := due[id(step)]) and not self._is_pinned(place):
                if id(step) not in loaded:
                    loaded[id(step)] = self._load(step, payload, registry)
                if loaded[id(step)] and place:
                    assigned.add(place)
                    value = loaded[id(step)][step.places.index(place)]
                    self._assign(place, value, is_in_library=place in world.libraries)
                    self._note(place, MISSING if step.is_per_run else _mark(step))
                elif not step.is_per_run:
                    self._note(place, _mark(step))
                if place and place not in world.libraries:
                    self.memos.watch(place)
        if loaded:
            registry.keep += loaded.values()  # Subclasses last only while something holds them.
            module_objects.note_states()
        return assigned

    @contextlib.contextmanager
    def pinning(self, world: Part) -> Iterator[None]:
        """What the block assigns or changes wins over the caller's values from now on."""
        sent = [place for each in world.variables for place in each.places if place]
        self._pinned = set()
        bindings, self._states = _bindings(), {place: state_of(places.get(place)) for place in sent}
        yield
        self._caches.keep_singletons()
        self._environment = current_environment()
        known = {module for module, _ in bindings}
        self._pinned = {
            place
            for place, value in _bindings().items()
            if place[0] in known and bindings.get(place, MISSING) is not value
        }
        self._pinned |= {p for p in sent if state_of(places.get(p)) != self._states[p]}
        self._states = {}
        self.memos.keep_filled()

    def _last_mark(self, place: Place) -> object:
        return self._installed.get(place[:2], {}).get(place, MISSING)

    def _is_pinned(self, place: Place) -> bool:
        return any(place[:end] in self._pinned for end in range(2, len(place) + 1))

    def _payload_if_due(self, variables: Variables, registry: DefinitionRegistry) -> Payload | None:
        """The record's pickle, or None if it is installed already or a secret of it is lacking."""
        data = variables.data
        payload: Payload | None = (
            registry.definition(data) if isinstance(data, str) else Payload(data)
        )
        if payload and variables.secrets:
            payload = _with_secrets(payload, variables.secrets)
        if payload is None or variables.is_per_run:
            return payload
        mark = _mark(variables)
        is_installed = all(self._last_mark(p) == mark for p in variables.places)
        return None if is_installed else payload

    def _load(self, variables: Variables, payload: Payload, registry: DefinitionRegistry) -> Any:
        """The values, or None if the worker's own will do, or must."""
        self._unloadable.difference_update(variables.places)
        self._unseeded.difference_update(variables.places)
        if not variables.is_per_run:
            own = [places.get(place) for place in variables.places]
            pickler = None if any(each is MISSING for each in own) else try_pickle(registry, own)
            if pickler and (pickler.digest == variables.data or _is_pickle(payload, pickler)):
                return None
        with contextlib.suppress(*PICKLING_ERRORS):
            generators = registry.streams.loads
            values = list(read(registry, payload)[0].values())
            if registry.streams.loads == generators:
                self._unseeded.update(variables.places)
            return values
        self._unloadable.update(place for place in variables.places if place)
        return None

    def _assign(self, place: Place, value: Any, *, is_in_library: bool) -> None:
        own = places.get(place)
        if is_in_library and type(own) is type(value) is dict:
            # The library may know its own entries by their identity. After a first assignment only
            # this run's code is new, and tasks may have had the library add more.
            is_again = place in self._in_libraries
            value |= {
                key: entry
                for key, entry in own.items()
                if (_is_copy(value[key], entry) if key in value else is_again)
            }
        if is_in_library and len(place) == 2:
            original = standard.replaced.setdefault(place, own)
            if type(value) is Placeholder and places.package_of(place) in sys.stdlib_module_names:
                attributes(value)["original"] = original
        # No world mentions a function or class that is as its module defines it.
        if not is_in_library and (hasattr(type(own), "__get__") or isinstance(own, type)):
            self._unpatched.setdefault(place, own)
        with contextlib.suppress(AttributeError, TypeError):  # It is read-only for the caller too.
            places.put(place, value)

    def _note(self, place: Place, mark: object) -> None:
        """Record what was installed at a place, and forget the places that this outdates."""
        marks = self._installed.setdefault(place[:2], {})
        for other in [each for each in marks if each[: len(place)] == place[: len(each)]]:
            if places.STATE not in other[len(place) :] + place[len(other) :]:
                del marks[other]  # It holds this place, or lay in what was here.
        marks[place] = mark

    def _follow_outline(self, outline: Outline) -> list[Place]:
        """Drop the keys that the caller lacks. Gives the places that must be left alone."""
        place, own = outline.place, places.get(outline.place)
        if not _fits(outline):
            return [place]
        if not isinstance(own, dict) or self._is_pinned(place):
            return []
        if self._last_mark((*place, "<keys>")) != outline.keys:
            self._note((*place, "<keys>"), outline.keys)
            for key in own.keys() - set(outline.keys):
                del own[key]
        if all(type(own.get(key)).__qualname__ == kind for key, kind in outline.unsent.items()):
            return []
        # The worker has yet to make its connection, so a flag such as `is_open` must stay its own.
        return [(*place, (key,)) for key, value in own.items() if type(value) is bool]


def _is_pickle(payload: Payload, pickler: VariablePickler) -> bool:
    return len(payload.data) == pickler.sink.size and payload.data == pickler.data


def _is_lacking(variables: Variables) -> bool:
    return isinstance(variables.data, str) and variables.data.startswith(LOCAL)


def _differs(lacking: Variables, registry: DefinitionRegistry) -> bool:
    """Whether this process's own values are not those that a token stands for."""
    _import_all(place[0] for place in lacking.places)
    pickler = try_pickle(registry, [places.get(place) for place in lacking.places])
    return not (pickler and str(lacking.data).endswith(short_checksum(pickler.data)))


def _is_copy(value: Any, own: Any) -> bool:
    is_object = type(value) is type(own) and not isinstance(own, type | FunctionType)
    return is_object and bool(attributes(own)) and state_of(value) == state_of(own)


def _import_all(modules: Iterable[str]) -> None:
    for module in dict.fromkeys(modules):
        # If this fails, the task fails in the same way, if it needs the module.
        with contextlib.suppress(*PICKLING_ERRORS):
            import_module(module)


def _fits(outline: Outline) -> bool:
    """Whether the worker's own container can take the parts of the caller's."""
    own = places.get(outline.place)
    is_same_length = not isinstance(own, list | tuple) or len(own) == len(outline.keys)
    return type(own).__qualname__ == outline.type_name and is_same_length


def _was_filled(variables: Variables, registry: DefinitionRegistry) -> bool:
    """Whether a container is empty in the caller, and not here."""
    own = places.get(variables.places[0])
    return isinstance(own, dict | set) and bool(own) and _is_empty_in_caller(variables, registry)


def _is_empty_in_caller(variables: Variables, registry: DefinitionRegistry) -> bool:
    data = variables.data
    if isinstance(data, bytes) and len(data) <= _MAX_EMPTY_BYTES:
        with contextlib.suppress(*PICKLING_ERRORS):
            return not read(registry, Payload(data))[0]["0"]
    return False


def _is_set_with_others(place: Place) -> bool:
    """Whether a function of the variable's module assigns it along with other globals."""
    values = list(vars(sys.modules.get(place[0], sys)).values())
    assigned = [globals_assigned(each.__code__) for each in values if type(each) is FunctionType]
    return any({place[1]} < names for names in assigned)


def _mark(variables: Variables) -> object:
    """What is equal for two records only if they give the same values."""
    return variables.data, [current_secrets().get(name) for name, _ in variables.secrets]


def _bindings() -> dict[Place, Any]:
    """All the variables of the user's modules."""
    return {
        (module.__name__, name): value
        for module in user_modules()
        if module is not sys.modules["__main__"]
        for name, value in list(vars(module).items())
    }


def _with_secrets(payload: Payload, secrets: tuple[tuple[str, int], ...]) -> Payload | None:
    """The payload with this process's values in the places of the caller's, if it has such."""
    file, length, buffers = open_payload(payload)
    data = file.read(length)
    for name, size in secrets:
        value = current_secrets().get(name, b"")
        if len(value) != size:
            return None
        data = data.replace(mask_of(name, size), value)
    sink = PickleBuffers()
    sink.write(data)
    sink.buffers += buffers
    return sink.payload()
