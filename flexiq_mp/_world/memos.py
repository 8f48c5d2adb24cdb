"""Finds what tasks have filled in on demand, and which variables that was computed from.

A *memo* is a variable, attribute or entry that is None, False or empty in the caller, and that code
tests and then fills, as in `if _model is None: _model = load(PATH)`. A caller who resets one leaves
no trace, so a change to `PATH` stands for that, and so do other `arguments`. The worker is then
replaced: to reset a memo in place would put it out of step with whatever else its filling did.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from flexiq_mp._world import places, settings
from flexiq_mp._world.parts import Place
from flexiq_mp._world.variables import parts_of

_MAX_DEPTH, _MAX_MEMBERS = 2, 100  # of a container that is searched


class Inputs(NamedTuple):
    """All that a run's tasks may fill a memo from."""

    versions: dict[Place, object]  # by variable: what differs when its value does
    patches: frozenset[Place]
    environment: object


class Memos:
    """The places in a worker that its tasks may fill, with the inputs that they had for that."""

    def __init__(self) -> None:
        self.are_stale = False  # Then only a new process gives the caller's answer.
        self._empty: dict[Place, list[Place]] = {}  # by variable
        self._inputs: dict[Place, Inputs] = {}
        self._arguments: dict[Place, str] = {}  # by memo

    def watch(self, variable: Place) -> None:
        """Take a variable that has just got the caller's value."""
        self._empty[variable] = list(empty_places(variable, places.get(variable)))

    def keep_filled(self) -> None:
        """Stop watching what is filled now, as by an initializer, whose values win."""
        for empty in self._empty.values():
            empty[:] = [place for place in empty if not _is_filled(place)]

    def check_arguments(self, arguments: Mapping[Place, str]) -> None:
        """Compare the arguments that a run may fill memos from with those that did."""
        if other := {p for p, each in arguments.items() if self._arguments.get(p) != each}:
            watched = (place for empty in self._empty.values() for place in empty)
            self.are_stale |= any(map(_is_filled, other.intersection(watched)))
            self._arguments |= arguments

    def check(self, now: Inputs) -> None:
        """Compare the inputs of a run with those of the memos that it reaches."""
        for variable in now.versions:
            if not (filled := list(filter(_is_filled, self._empty.get(variable, ())))):
                self._inputs[variable] = now
            elif (then := self._inputs.setdefault(variable, now)) != now:
                versions = now.versions | then.versions
                changed = {p for p, version in now.versions.items() if versions[p] != version}
                # A function is among the variables only while it is patched.
                patched = (now.patches | then.patches) & (now.versions.keys() ^ then.versions)
                words = settings.READS_ENVIRONMENT if now.environment != then.environment else ()
                self.are_stale |= may_depend(filled, changed | patched, words)
                self._inputs[variable] = now._replace(
                    versions=then.versions | now.versions, patches=now.patches | then.patches
                )


def empty_places(place: Place, value: Any, depth: int = _MAX_DEPTH) -> Iterator[Place]:
    """Yield the places in a variable that may be memos."""
    if _is_empty(value):
        yield place
    elif depth and (parts := parts_of(value)) and len(parts) <= _MAX_MEMBERS:
        owner = place if isinstance(value, dict | list | tuple) else (*place, places.STATE)
        for key, part in parts.items():
            if type(key) is str:
                yield from empty_places((*owner, (key,)), part, depth - 1)


def may_depend(memos: Iterable[Place], changed: Iterable[Place], words: Iterable[str] = ()) -> bool:
    """Whether code may fill one of these places from a changed one, or by one of these words."""
    names = {*words, *(name for place in changed for name in _names_of(place))}
    memo_names = set(filter(None, map(name_in_code, memos)))
    if not (names and memo_names):
        return False
    from flexiq_mp._world.fillers import Fillers

    fillers = Fillers()
    return any(names & fillers.names_behind(memo) for memo in memo_names)


def name_in_code(memo: Place) -> str:
    """The last word by which code gets to a memo, or "" if there is none."""
    return "".join(_names_of(memo)[-1:])


def _is_filled(place: Place) -> bool:
    return (value := places.get(place)) is not places.MISSING and not _is_empty(value)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in {bool, list, dict, set, defaultdict} and not value)


def _names_of(place: Place) -> list[str]:
    """The words by which code gets to a place, but for its module and its class."""
    first = 2 if place[2:] and isinstance(places.get(place[:2]), type) else 1
    steps = [step[0] if type(step) is tuple else step for step in place[first:]]
    return [step for step in steps if type(step) is str and step != places.STATE]
