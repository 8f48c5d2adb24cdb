"""Finds the code that fills a variable on demand, and what this code fills it from.

Code is followed by names alone, so two functions of one name both count.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dis import Instruction
from types import CodeType, FunctionType
from typing import NamedTuple

from flexiq_mp._pickling.origins import CachedFunction
from flexiq_mp._world.caches import user_members
from flexiq_mp._world.instructions import (
    arguments_after,
    branch_after,
    loads_in,
    locals_behind,
    locals_in,
    mentions,
    parameters_of,
    split_arguments,
    statement_at,
    steps_of,
    without_messages,
    without_returns,
    words_in,
    words_of,
    written,
)
from flexiq_mp._world.sources import nested_code

_MAX_MEMBERS = 100  # of a dict that is searched for functions
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


class Source(NamedTuple):
    """Some steps that a filling depends on: its branch, an assignment, or a call's argument."""

    code: CodeType
    steps: list[Instruction]
    is_open: bool = False  # They take a value from a caller that is not known, or not the only one.
    is_own: bool = False  # They use an attribute of `self`.


class Fillers:
    """The given code, or else the functions of the user's modules as they are now."""

    def __init__(self, code: Iterable[CodeType] | None = None) -> None:
        if code is None:
            code = {code for each in self._by_name.values() for code in each}
        self._code = list(dict.fromkeys(inner for each in code for inner in nested_code(each)))

    def names_behind(self, memo: str) -> set[str]:
        """The names that the filling of `memo` uses, itself or through the functions it calls."""
        return self._follow(words_of(step for each in self.sources(memo) for step in each.steps))

    def sources(self, memo: str, entries: Iterable[CodeType] = ()) -> Iterator[Source]:
        """Yield each branch which follows a test of `memo` and writes it, and all that feeds it.

        `entries` are functions that unknown code calls too.
        """
        seen, entries = set[tuple[CodeType, str | int]](), set(entries)
        for code, at in self._mentions(memo):
            test, branch = self._filling(memo, code, at)
            if not branch:
                continue
            # What the test itself comes from is a key, as in `if path not in models`.
            keys = locals_behind(code, test, locals_in(branch, "STORE") | {"self"})[0]
            yield from self._behind(code, without_messages(branch), keys, seen, entries)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[CodeType]]:
        """What a mention of each name may run."""
        found = defaultdict[str, list[CodeType]](list)
        for name, value in user_members():
            members = [value]
            if issubclass(type(value), type):
                members = [vars(base).get(each) for base in value.__mro__ for each in _CONSTRUCTORS]
            elif type(value) is dict and len(value) <= _MAX_MEMBERS:
                members = list(value.values())
            for each in members:
                if type(each) in {FunctionType, CachedFunction}:
                    functions = each, getattr(each, "__wrapped__", None)
                    found[name] += [f.__code__ for f in functions if type(f) is FunctionType]
        return found

    def _filling(
        self, memo: str, code: CodeType, at: int
    ) -> tuple[list[Instruction], list[Instruction]]:
        """The steps that test a memo where it is mentioned, and those that then fill it, if any."""
        if any(mentions(step, "setdefault") for step in steps_of(code)[at + 1 : at + 2]):
            given = split_arguments(code, call := arguments_after(code, at + 1))
            return ([], call) if given is None else (given.get(0, []), given.get(1, []))
        test, branch = branch_after(code, at)
        if branch and memo in written(code, branch):
            return test, without_returns(code, branch)
        return test, branch if branch and self._calls_writer(memo, branch) else []

    def _calls_writer(self, memo: str, branch: list[Instruction]) -> bool:
        called = (c for name in self._follow(words_of(branch)) for c in self._by_name.get(name, ()))
        return any(memo in words_in(each) and memo in written(each) for each in called)

    def _mentions(self, name: str) -> Iterator[tuple[CodeType, int]]:
        for code in self._code:
            if name in words_in(code):
                steps = enumerate(steps_of(code))
                yield from ((code, at) for at, step in steps if mentions(step, name))

    def _behind(
        self,
        code: CodeType,
        steps: list[Instruction],
        known: set[str],
        seen: set[tuple[CodeType, str | int]],
        entries: set[CodeType],
    ) -> Iterator[Source]:
        """Yield the steps, and those from which their local variables come, here and in callers."""
        found, deciding = locals_behind(code, steps, known | {"cls"})
        yield Source(code, steps)
        for at in deciding:
            if (code, at) not in seen:
                seen.add((code, at))
                yield Source(code, statement_at(code, at))
        for local in sorted(found):
            if local == "self":
                yield Source(code, [], is_own=True)
            elif local in parameters_of(code) and (code, local) not in seen:
                seen.add((code, local))
                given = list(self._arguments(code, local))
                forms = {tuple(loads_in(each.steps)) for each in given}
                is_open = code in entries or len(forms) != 1 or any(s.is_open for s in given)
                yield Source(code, [], is_open)
                for caller, argument, *_ in given:
                    yield from self._behind(caller, argument, set(), seen, entries)

    def _arguments(self, code: CodeType, parameter: str) -> Iterator[Source]:
        """Yield what each mention of a function gives for one of its parameters."""
        positional = code.co_varnames[: code.co_argcount]
        by_position = positional[1:] if positional[:1] in (("self",), ("cls",)) else positional
        is_named = parameter in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for caller, at in self._mentions(code.co_name):
            if caller is not code:
                steps = arguments_after(caller, at)
                if not is_named or (given := split_arguments(caller, steps)) is None:
                    yield Source(caller, steps, is_open=True)
                    continue
                named = {n: given[at] for at, n in enumerate(by_position) if at in given}
                yield Source(caller, named.get(parameter) or given.get(parameter, []))

    def _follow(self, names: set[str]) -> set[str]:
        used, waiting = set(names), list(names)
        while waiting:
            for code in self._by_name.get(waiting.pop(), ()):
                waiting += words_in(code) - used
                used |= words_in(code)
        return used
