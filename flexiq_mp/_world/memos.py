"""Finds what tasks have filled in on demand, and which variables that was computed from.

A *memo* is a variable, attribute or entry that is None, False or empty in the caller, and that code
tests and then fills, as in `if _model is None: _model = load(PATH)`. A caller who resets one leaves
no trace, so a change to `PATH` stands for that. The worker is then replaced: to reset a memo in
place would put it out of step with whatever else its filling did.

Code is followed by names alone, which errs on the side of a needless new worker.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from flexiq_mp._pickling.origins import attributes
from flexiq_mp._world import places
from flexiq_mp._world.caches import user_members
from flexiq_mp._world.parts import Place
from flexiq_mp._world.sources import nested_code
from flexiq_mp._world.variables import parts_of

_MAX_DEPTH, _MAX_MEMBERS = 2, 100  # of a container that is searched
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


class _Branch(NamedTuple):
    """The code that runs, or is passed over, by a test of a memo."""

    names: frozenset[str]
    takes_arguments: bool  # whose values may come from any variable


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

    def watch(self, variable: Place) -> None:
        """Take a variable that has just got the caller's value."""
        self._empty[variable] = list(empty_places(variable, places.get(variable)))

    def keep_filled(self) -> None:
        """Stop watching what is filled now, as by an initializer, whose values win."""
        for empty in self._empty.values():
            empty[:] = [place for place in empty if not _is_filled(place)]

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
                if now.environment != then.environment:
                    self.are_stale |= may_depend(filled, None, patched)
                elif changed or patched:
                    self.are_stale |= may_depend(filled, changed, patched)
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


def may_depend(memos: Iterable[Place], changed: Set[Place] | None, patched: Set[Place]) -> bool:
    """Whether code may fill one of these places from a changed one. None stands for any."""
    memo_names = {name for place in memos for name in _names_of(place)[-1:]}
    names = {name for place in (*(changed or ()), *patched) for name in _names_of(place)}
    functions = _code_by_name() if memo_names else {}
    for code in {inner for each in functions.values() for c in each for inner in nested_code(c)}:
        for memo in memo_names & _words_in(code):
            for branch in _branches_on(memo, code):
                used = _follow(branch.names, functions)
                may_use_any = changed is None or (changed and branch.takes_arguments)
                if memo in used and (may_use_any or used & names):
                    return True
    return False


def _is_filled(place: Place) -> bool:
    return (value := places.get(place)) is not places.MISSING and not _is_empty(value)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (bool, list, dict, set, defaultdict) and not value)


def _names_of(place: Place) -> list[str]:
    """The words by which code gets to a place, but for its module and its class."""
    first = 2 if place[2:] and isinstance(places.get(place[:2]), type) else 1
    steps = [step[0] if type(step) is tuple else step for step in place[first:]]
    return [step for step in steps if type(step) is str and step != places.STATE]


def _code_by_name() -> dict[str, list[CodeType]]:
    """The user's code that a mention of each name may run."""
    found = defaultdict[str, list[CodeType]](list)
    for name, value in user_members():
        callables = [value]
        if issubclass(type(value), type):
            callables = [vars(base).get(each) for base in value.__mro__ for each in _CONSTRUCTORS]
        elif type(value) is dict and len(value) <= _MAX_MEMBERS:
            callables = list(value.values())
        for each in callables:
            functions = each, attributes(each).get("__wrapped__")
            found[name] += [f.__code__ for f in functions if type(f) is FunctionType]
    return found


def _follow(names: Set[str], functions: dict[str, list[CodeType]]) -> set[str]:
    used, waiting = set(names), list(names)
    while waiting:
        for code in functions.get(waiting.pop(), ()):
            waiting += _words_in(code) - used
            used |= _words_in(code)
    return used


@functools.lru_cache(4096)
def _words_in(code: CodeType) -> frozenset[str]:
    """The names in the code, and its strings, which may be keys."""
    words = (word for each in nested_code(code) for word in (*each.co_names, *each.co_consts))
    return frozenset(word for word in words if type(word) is str)


@functools.lru_cache(1024)
def _branches_on(memo: str, code: CodeType) -> list[_Branch]:
    """Find the branches of each line that mentions the memo and then makes a test."""
    steps, found = list(dis.get_instructions(code)), []
    for at, mention in enumerate(steps):
        if type(mention.argval) is str and mention.argval == memo:
            line = [step for step in steps[at:] if _line_of(step) == _line_of(mention)]
            if test := next((step for step in line if "_IF_" in step.opname), None):
                found.append(_branch([s for s in steps if s.offset >= test.offset], line))
    return found


def _line_of(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None


def _branch(steps: list[dis.Instruction], line: list[dis.Instruction]) -> _Branch:
    """Summarise the steps from a test on, up to where its ways meet and its line ends."""
    names, stored, takes_arguments = set[str](), {"self", "cls"}, False
    end = steps[0].offset + 1
    for step in steps:
        if step.offset >= end and step not in line:
            break
        if step.opcode in _JUMPS:
            end = max(end, step.argval)
        elif step.opname.startswith("RETURN") and step.offset < end:  # The other way is the rest.
            end = steps[-1].offset + 1
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            actions = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
            variables = step.argval if type(step.argval) is tuple else [step.argval]
            for action, variable in zip(actions, variables, strict=False):
                takes_arguments |= action == "LOAD" and variable not in stored
                stored.add(variable)
        elif type(step.argval) is str:
            names.add(step.argval)
        elif type(step.argval) is CodeType:
            names |= _words_in(step.argval)
    return _Branch(frozenset(names), takes_arguments)
