"""Reads off a function's bytecode which keys of its row it can see.

That is known only if it does nothing with the row but look up constant keys, set keys, copy it and
return it. Any other use, such as passing it on or looping over it, may see all of them.
"""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from flexiq_mp._worker.call_shapes import SUSPENDS, without_kwargs
from flexiq_mp._world.instructions import locals_in, steps_of, words_in

_READS_LOCALS = {"locals", "vars", "eval", "exec", "f_locals", "breakpoint", "set_trace"}
_READS_LOCALS |= {"query", "evaluate"}  # as in pandas and numexpr
_PUSHES = "LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_SMALL_INT"
_NEUTRAL = "NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "JUMP_FORWARD", "LOAD_COMMON_CONSTANT"
_POPS = "POP_JUMP", "POP_TOP", "JUMP_IF", "STORE_FAST"
_DICTS = "BUILD_MAP", "BUILD_CONST_KEY_MAP"
_CALLS = "PRECALL", "CALL"


class _SeesAll(Exception):
    """The row may go anywhere."""


def keys_seen_by(fn: Callable[..., Any]) -> frozenset[str] | None:
    """The keys of its first argument that a function can read, or None if it may be any."""
    fn = without_kwargs(fn)
    if type(fn) is functools.partial and not fn.args:
        fn = fn.func
    return _keys_seen(fn.__code__) if type(fn) is FunctionType else None


@functools.lru_cache(32)
def _keys_seen(code: CodeType) -> frozenset[str] | None:
    if not code.co_argcount or code.co_flags & SUSPENDS or _READS_LOCALS & words_in(code):
        return None
    try:
        return frozenset(_Uses(code).keys)
    except _SeesAll:
        return None


class _Uses:
    """The keys that some code reads of its row, or of a copy, on the stack or in a variable."""

    def __init__(self, code: CodeType) -> None:
        self.keys: set[str] = set()
        self._code, self._steps = code, steps_of(code)
        self._by_offset = {step.offset: at for at, step in reversed([*enumerate(self._steps)])}
        self._variables: set[str] = set()
        self._follow_variable(code.co_varnames[0])

    def _follow_variable(self, name: str) -> None:
        if name in self._variables:
            return
        self._variables.add(name)
        # A library may read its caller's variables, as in `render("{row[b]}")`.
        in_text = re.compile(rf"\b{name}(\[|\.\w)").search
        if name in self._code.co_cellvars or any(map(in_text, words_in(self._code))):
            raise _SeesAll
        for at, step in enumerate(self._steps):
            if name in locals_in([step], "LOAD"):
                self._follow(at)

    def _follow(self, made: int) -> None:
        """Check what happens to the row that this step leaves on top of the stack."""
        at, above = self._user_of(made)
        step, before = self._steps[at], self._steps[at - 1]
        key = self._constant(made + 1) if at == made + 2 else None
        match "BINARY_SUBSCR" if step.argrepr == "[]" else step.opname, above:
            case ("RETURN_VALUE", 0) | ("STORE_SUBSCR", 1):
                pass
            case "BINARY_SUBSCR", 1 if key is not None:
                self.keys.add(key)
            case "COPY", 1 if key is not None and self._steps[at + 1].opname == "COPY":  # `+=`
                self.keys.add(key)
            case "STORE_FAST", 0:
                self._follow_variable(step.argval)
            case "LOAD_METHOD" | "LOAD_ATTR", 0 if dis.stack_effect(step.opcode, step.arg) == 1:
                self._follow_method(at)
            case ("DICT_UPDATE", 1) | ("MAP_ADD", 2) if step.arg == 1:
                self._follow(at)
            case "DICT_UPDATE", 0 if at == made + 1 and self._follows_empty_dict(made):
                self._follow(at)
            case "BINARY_OP", 1 if step.argrepr == "|=" or (
                step.argrepr == "|" and before.opname in _DICTS and not step.is_jump_target
            ):
                self._follow(at)
            case _:
                raise _SeesAll

    def _follow_method(self, at: int) -> None:
        name, key = self._steps[at].argval, self._constant(at + 1)
        if name == "get" and key is not None:
            self.keys.add(key)
            if self._steps[self._user_of(at + 1)[0]].opname not in _CALLS:  # as in `"a" + name`
                raise _SeesAll
        elif name == "copy" and self._steps[at + 1].opname in _CALLS:
            self._follow(at + 2 if self._steps[at + 1].opname == "PRECALL" else at + 1)
        elif name != "update":
            raise _SeesAll

    def _follows_empty_dict(self, at: int) -> bool:
        """Whether a variable is the first part of a dict, as in `{**row, "a": 1}`."""
        step, before = self._steps[at], self._steps[at - 1]
        is_first = (before.opname, before.arg) == ("BUILD_MAP", 0) and not step.is_jump_target
        return is_first and step.opname.startswith("LOAD_FAST")

    def _constant(self, at: int) -> str | None:
        step = self._steps[at]
        return step.argval if step.opname == "LOAD_CONST" and type(step.argval) is str else None

    def _user_of(self, made: int) -> tuple[int, int]:
        """The first step that may touch the value which one made, and how many then lie above it.

        One way through any branches is enough, since they are parts of the same expression.
        """
        at, above = made + 1, 0
        while True:
            step = self._steps[at]
            name, jumps = step.opname, step.opname == "JUMP_FORWARD"
            if "BACKWARD" in name or name == "FOR_ITER":
                raise _SeesAll
            left = above + dis.stack_effect(step.opcode, step.arg, jump=jumps)
            if name in ("COPY", "SWAP"):
                is_clear = step.argval <= above
            elif name.startswith(_PUSHES + _NEUTRAL) or (name[:6], step.arg) == ("BUILD_", 0):
                is_clear = True
            else:
                is_clear = above > 0 and (left > 0 or name.startswith(_POPS))
            if not is_clear:
                return at, above
            at, above = self._by_offset[step.argval] if jumps else at + 1, left
