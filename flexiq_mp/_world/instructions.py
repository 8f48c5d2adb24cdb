"""Reads a function's bytecode: its lines, branches and calls, and the names that they use."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterable, Set
from dis import Instruction
from types import CodeType

from flexiq_mp._world.sources import nested_code

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_WRITES = "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "POP_TOP"  # The last ends `rows.append(x)`.
_STARRED = 0x04 | 0x08  # `inspect.CO_VARARGS` and `CO_VARKEYWORDS`
_ACTIONS = "LOAD", "STORE"
_MESSAGES = {"print", "debug", "info", "warn", "warning"}
_CALL_SETUP = "PUSH_NULL", "PRECALL", "EXTENDED_ARG"


def branch_after(code: CodeType, at: int) -> tuple[list[Instruction], list[Instruction]]:
    """The steps that test the value which is named here, and those that follow from the test.

    The test is on this line, or on the next if that has the value in a local variable. A handler
    of `KeyError` counts as a branch too.
    """
    steps = steps_of(code)
    first = steps[at]
    lines = line_of(code, first)
    below = next((line_of(code, s) for s in steps[at:] if _start(s)[0] > _start(first)[0]), [])
    if locals_in(lines, "STORE") & locals_in(below, "LOAD"):
        lines += below
    test = next((s for s in lines if s.offset > first.offset and "_IF_" in s.opname), None)
    if test is None:
        handler = next((n for n, s in enumerate(steps) if n > at and mentions(s, "KeyError")), None)
        return (line_of(code, first), steps[handler:]) if handler else ([], [])
    line, branch, end = line_of(code, test), [], test.offset + 1
    for step in steps[steps.index(test) :]:  # up to where its ways meet and the line ends
        if step.offset >= end and step not in line:
            break
        branch.append(step)
        if step.opcode in _JUMPS:
            end = max(end, step.argval)
        elif step.opname.startswith("RETURN") and step.offset < end:  # The other way is the rest.
            end = steps[-1].offset + 1
    return [step for step in lines if step.offset < test.offset], branch


def arguments_after(code: CodeType, at: int) -> list[Instruction]:
    """The steps from a function's name to its call, which is the last. Empty if it has none."""
    first, *rest = steps_of(code)[at:]
    # A call among the arguments starts further right.
    calls = (n for n, s in enumerate(rest) if s.opname[:4] == "CALL" and _start(s) <= _start(first))
    return rest[: next(calls, -1) + 1]


def split_arguments(
    code: CodeType, steps: list[Instruction]
) -> dict[int | str, list[Instruction]] | None:
    """The steps of each argument, by position or keyword. None unless this is a plain call."""
    if not steps or steps[-1].opname not in ("CALL", "CALL_KW"):
        return None
    *rest, call = steps
    while rest and rest[-1].opname in _CALL_SETUP:
        rest.pop()
    keywords = ()
    if rest and (call.opname == "CALL_KW" or rest[-1].opname == "KW_NAMES"):
        keywords = code.co_consts[rest.pop().arg or 0]
    found: dict[int | str, list[Instruction]] = {}
    for key in reversed([*range(call.argval - len(keywords)), *keywords]):
        found[key], pushed = [], 0
        while pushed < 1:  # An argument is the shortest run of steps that leaves a value.
            if not rest or rest[-1].opcode in _JUMPS:
                return None
            found[key].insert(0, step := rest.pop())
            pushed += dis.stack_effect(step.opcode, step.arg)
    return found if all(step.opname in _CALL_SETUP for step in rest) else None


def parameters_of(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & _STARRED).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


@functools.lru_cache(1024)
def steps_of(code: CodeType) -> list[Instruction]:
    """The instructions, with two in the place of one that loads or stores two variables."""
    steps = []
    for step in dis.get_instructions(code):
        if _is_local(step) and type(step.argval) is tuple:
            actions = [f"{word}_FAST" for word in step.opname.split("_") if word in _ACTIONS]
            for action, name in zip(actions, step.argval, strict=True):
                steps.append(step._replace(opname=action, opcode=dis.opmap[action], argval=name))
        else:
            steps.append(step)
    return steps


def _start(step: Instruction) -> tuple[int, int]:
    return (
        (step.positions.lineno or 0, step.positions.col_offset or 0) if step.positions else (0, 0)
    )


def line_of(code: CodeType, step: Instruction) -> list[Instruction]:
    return list(_lines(code)[_start(step)[0]])


@functools.lru_cache(1024)
def _lines(code: CodeType) -> dict[int, list[Instruction]]:
    lines: dict[int, list[Instruction]] = {}
    for step in steps_of(code):
        lines.setdefault(_start(step)[0], []).append(step)
    return lines


def mentions(step: Instruction, word: str) -> bool:
    return type(step.argval) is str and step.argval == word and not _is_local(step)


def _is_local(step: Instruction) -> bool:
    return step.opcode in dis.haslocal or step.opcode in dis.hasfree


def locals_in(steps: Iterable[Instruction], action: str) -> set[str]:
    """The local variables that the steps "LOAD" or "STORE"."""
    return {step.argval for step in filter(_is_local, steps) if step.opname.startswith(action)}


def locals_behind(
    code: CodeType, steps: list[Instruction], known: Set[str]
) -> tuple[set[str], set[int]]:
    """The local variables that the steps come from, but for `known` ones, and where they do."""
    found, places, waiting = set[str](), set[int](), locals_in(steps, "LOAD")
    while waiting := waiting - found - known:
        found.add(local := waiting.pop())
        deciding, used = _deciding(code, local)
        places |= deciding
        waiting |= used
    return found, places


@functools.lru_cache(4096)
def _deciding(code: CodeType, local: str) -> tuple[set[int], set[str]]:
    """The steps that decide a local variable's value, and the variables of their statements."""
    steps = steps_of(code)
    found = [at for at, s in enumerate(steps) if _is_local(s) and local in locals_in([s], "STORE")]
    if len(found) + (local in parameters_of(code)) > 1:  # Any earlier test may choose.
        found += [at for at, step in enumerate(steps[: found[-1]]) if "_IF_" in step.opname]
    return set(found), locals_in((s for at in found for s in statement_at(code, at)), "LOAD")


def statement_at(code: CodeType, at: int) -> list[Instruction]:
    """The steps of this line, with those of later lines that lead up to this step."""
    steps, line = steps_of(code), _start(steps_of(code)[at])[0]
    before = itertools.takewhile(lambda s: not 0 < _start(s)[0] < line, reversed(steps[:at]))
    return [s for s in before if _start(s)[0] > line][::-1] + line_of(code, steps[at])


def without_messages(steps: list[Instruction]) -> list[Instruction]:
    """The steps, less those on the lines that only print or log."""
    lines = {_start(s)[0] for s in steps if type(s.argval) is str and s.argval in _MESSAGES}
    lines -= {_start(s)[0] for s in steps if s.opname.startswith("STORE") or "_IF_" in s.opname}
    return [step for step in steps if _start(step)[0] not in lines]


def loads_in(steps: Iterable[Instruction]) -> list[str]:
    """The constants, globals, attributes and operators of the steps, as text."""
    return [
        step.argrepr or str(step.argval if step.arg is not None else "")
        for step in steps
        if step.opname.startswith(("LOAD", "BINARY")) and not _is_local(step)
    ]


def without_returns(code: CodeType, steps: list[Instruction]) -> list[Instruction]:
    """The steps, less those on the lines that only compute what the function returns."""
    ends = {_start(step)[0] for step in steps if step.opname.startswith("RETURN")}
    ends -= _writing_lines(code)
    return [step for step in steps if _start(step)[0] not in ends]


def words_of(steps: Iterable[Instruction]) -> set[str]:
    """The globals and attributes that the steps name, and their strings, which may be keys."""
    values = [step.argval for step in steps if not _is_local(step)]
    inner = (words_in(each) for each in values if type(each) is CodeType)
    return {each for each in values if type(each) is str}.union(*inner)


@functools.lru_cache(4096)
def words_in(code: CodeType) -> frozenset[str]:
    words = (word for each in nested_code(code) for word in (*each.co_names, *each.co_consts))
    return frozenset(word for word in words if type(word) is str)


def written(code: CodeType, steps: Iterable[Instruction] | None = None) -> set[str]:
    """The words on the lines that assign more than a local variable, or make a bare call."""
    lines = _writing_lines(code)
    return words_of(step for step in steps or steps_of(code) if _start(step)[0] in lines)


def _writing_lines(code: CodeType) -> set[int]:
    pairs = itertools.pairwise(steps_of(code))
    # A POP_TOP may have no line of its own.
    return {_start(b)[0] or _start(a)[0] for a, b in pairs if b.opname in _WRITES}
