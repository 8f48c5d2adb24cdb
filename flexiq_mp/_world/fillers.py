"""Finds the code that fills a variable on demand, and the names that this code uses.

Code is followed by names alone, so two functions of one name both count.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dis import Instruction
from types import CodeType, FunctionType

from flexiq_mp._world.caches import CachedFunction, user_members
from flexiq_mp._world.sources import nested_code

_MAX_MEMBERS = 100  # of a dict that is searched for functions
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"
_WRITES = "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "POP_TOP"  # The last ends `rows.append(x)`.


class Fillers:
    """The functions of the user's modules, as they are now."""

    def __init__(self) -> None:
        self._by_name = defaultdict[str, list[CodeType]](list)  # what a mention of each may run
        for name, value in user_members():
            members = [value]
            if issubclass(type(value), type):
                members = [vars(base).get(each) for base in value.__mro__ for each in _CONSTRUCTORS]
            elif type(value) is dict and len(value) <= _MAX_MEMBERS:
                members = list(value.values())
            for each in members:
                if type(each) in {FunctionType, CachedFunction}:
                    functions = each, getattr(each, "__wrapped__", None)
                    self._by_name[name] += [
                        f.__code__ for f in functions if type(f) is FunctionType
                    ]
        outer = {code for each in self._by_name.values() for code in each}
        self._code = {inner for code in outer for inner in nested_code(code)}

    def names_behind(self, memo: str) -> set[str]:
        """The names that are used by each branch which follows a test of `memo`, and writes it."""
        found = set[str]()
        for code, at in self._mentions(memo):
            if branch := _branch_after(code, at):
                names = self._follow(_words(branch))
                writers = (
                    c for n in names for c in self._by_name.get(n, ()) if memo in _words_in(c)
                )
                if memo in _written(code, branch) or any(memo in _written(c) for c in writers):
                    # What the test itself uses is a key, as in `if path not in models`.
                    keys = _locals(_line(code, _steps(code)[at]), "LOAD") - _locals(branch, "STORE")
                    found |= names | self._follow(self._behind_locals(code, branch, keys, {code}))
        return found

    def _mentions(self, name: str) -> Iterator[tuple[CodeType, int]]:
        for code in self._code:
            if name in _words_in(code):
                yield from ((code, at) for at, step in enumerate(_steps(code)) if _is(step, name))

    def _behind_locals(
        self, code: CodeType, steps: list[Instruction], known: set[str], seen: set[CodeType]
    ) -> set[str]:
        """The names from which the steps' local variables come, in this code and in its callers."""
        names, waiting = set[str](), _locals(steps, "LOAD")
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        known = known | {"self", "cls"}
        while waiting := waiting - known:
            known.add(local := waiting.pop())
            for store in (step for step in _steps(code) if local in _locals([step], "STORE")):
                names |= _words(_line(code, store))
                waiting |= _locals(_line(code, store), "LOAD")
            for caller, at in self._mentions(code.co_name) if local in parameters else ():
                if caller not in seen and (arguments := _arguments_after(caller, at)):
                    names |= _words(arguments)
                    names |= self._behind_locals(caller, arguments, set(), seen | {caller})
        return names

    def _follow(self, names: set[str]) -> set[str]:
        used, waiting = set(names), list(names)
        while waiting:
            for code in self._by_name.get(waiting.pop(), ()):
                waiting += _words_in(code) - used
                used |= _words_in(code)
        return used


def _branch_after(code: CodeType, at: int) -> list[Instruction]:
    """The steps from the next test on this line, up to where its ways meet and the line ends."""
    steps = _steps(code)
    line = [step for step in _line(code, steps[at]) if step.offset > steps[at].offset]
    test = next((step for step in line if "_IF_" in step.opname), None)
    if test is None:
        return []
    branch, end = [], test.offset + 1
    for step in steps[steps.index(test) :]:
        if step.offset >= end and step not in line:
            break
        branch.append(step)
        if step.opcode in _JUMPS:
            end = max(end, step.argval)
        elif step.opname.startswith("RETURN") and step.offset < end:  # The other way is the rest.
            end = steps[-1].offset + 1
    return branch


def _arguments_after(code: CodeType, at: int) -> list[Instruction]:
    """The steps between a function's name and its call. A call among them starts further right."""
    first, *rest = _steps(code)[at:]
    calls = (n for n, s in enumerate(rest) if s.opname[:4] == "CALL" and _start(s) <= _start(first))
    return rest[: next(calls, 0)]


@functools.lru_cache(1024)
def _steps(code: CodeType) -> list[Instruction]:
    return list(dis.get_instructions(code))


def _start(step: Instruction) -> tuple[int, int]:
    return (
        (step.positions.lineno or 0, step.positions.col_offset or 0) if step.positions else (0, 0)
    )


def _line(code: CodeType, step: Instruction) -> list[Instruction]:
    return [each for each in _steps(code) if _start(each)[0] == _start(step)[0]]


def _is(step: Instruction, word: str) -> bool:
    return type(step.argval) is str and step.argval == word and not _is_local(step)


def _is_local(step: Instruction) -> bool:
    return step.opcode in dis.haslocal or step.opcode in dis.hasfree


def _locals(steps: Iterable[Instruction], action: str) -> set[str]:
    """The local variables that the steps "LOAD" or "STORE". One step may do two of those."""
    found = set()
    for step in filter(_is_local, steps):
        actions = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        names = step.argval if type(step.argval) is tuple else [step.argval]
        found |= {name for each, name in zip(actions, names, strict=False) if each == action}
    return found


def _words(steps: Iterable[Instruction]) -> set[str]:
    """The globals and attributes that the steps name, and their strings, which may be keys."""
    values = [step.argval for step in steps if not _is_local(step)]
    inner = (_words_in(each) for each in values if type(each) is CodeType)
    return {each for each in values if type(each) is str}.union(*inner)


@functools.lru_cache(4096)
def _words_in(code: CodeType) -> frozenset[str]:
    words = (word for each in nested_code(code) for word in (*each.co_names, *each.co_consts))
    return frozenset(word for word in words if type(word) is str)


def _written(code: CodeType, steps: Iterable[Instruction] | None = None) -> set[str]:
    """The words on the lines that assign more than a local variable, or make a bare call."""
    pairs = itertools.pairwise(_steps(code))
    # A POP_TOP may have no line of its own.
    lines = {_start(b)[0] or _start(a)[0] for a, b in pairs if b.opname in _WRITES}
    return _words(step for step in steps or _steps(code) if _start(step)[0] in lines)
