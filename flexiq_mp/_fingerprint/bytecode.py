"""Summarises a code object: what it does, whatever its layout, and what it reads and imports."""

import dis
import functools
import inspect
import re
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from flexiq_mp._fingerprint.plain import encode_scalars
from flexiq_mp._pickling.by_value.functions import FILLER_OPCODES, global_paths

# The compiler's output depends on where lines break (NOP, fused pairs, jumps to jumps) and on
# whether a name was imported in the same file or cell (PUSH_NULL, LOAD_METHOD).
_VARIANT = re.compile("_FORWARD|_BACKWARD|_NO_INTERRUPT|_BORROW")
_FUSED = re.compile("(LOAD_FAST|STORE_FAST)_(LOAD_FAST|STORE_FAST)")
_JUMP = "JUMP TARGET"
_OPPOSITES = {
    f"POP_JUMP_IF_{one} TARGET": f"POP_JUMP_IF_{other} TARGET"
    for pair in (("TRUE", "FALSE"), ("NONE", "NOT_NONE"))
    for one, other in (pair, pair[::-1])
}

_IMPORT_FUNCTIONS = {"import_module", "__import__"}
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_JUMPING = {*dis.hasjrel, *dis.hasjabs}
_CALLING_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


class Import(NamedTuple):
    """One import statement. `level` is its number of leading dots."""

    module: str
    level: int = 0
    names: tuple[str, ...] = ()


class CodeSummary(NamedTuple):
    """All that a fingerprint needs to know about a code object."""

    listing: bytes
    """An encoding of the signature and instructions, without the constants."""
    constants: list[Any]
    paths: frozenset[tuple[str, ...]]
    """Each global that is read here or in nested code, with the attributes taken from it."""
    imports: frozenset[Import]


class _Operation(NamedTuple):
    """One instruction, in a form that does not depend on the source's layout."""

    offset: int
    action: str
    operand: Any


def read(code: CodeType) -> CodeSummary:
    """Summarise a code object. The result is cached."""
    # By identity too: code objects that compare equal may differ, as in their qualified names.
    return _read(code, id(code))


@functools.lru_cache(maxsize=1024)
def _read(code: CodeType, _identity: int) -> CodeSummary:
    raw = list(dis.get_instructions(code))
    operations = _straighten(_normalize(code, raw))
    constants = [
        operation.operand for operation in operations if operation.action.endswith("CONSTANT")
    ]
    nested = [read(constant) for constant in constants if type(constant) is CodeType]
    return CodeSummary(
        encode_scalars([_signature(code), *_listing(code, operations)]),
        constants,
        frozenset(global_paths(raw)).union(*(each.paths for each in nested)),
        frozenset(_imports(code, operations)).union(*(each.imports for each in nested)),
    )


def _signature(code: CodeType) -> tuple[object, ...]:
    arguments = tuple(inspect.getargs(code))
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    return (code.co_name, arguments, counts, code.co_flags & _CALLING_FLAGS, code.co_freevars)


def _normalize(code: CodeType, raw: list[dis.Instruction]) -> list[_Operation]:
    """Turn instructions into operations, dropping filler and splitting fused pairs."""
    operations: list[_Operation] = []
    for each in raw:
        action = _VARIANT.sub("", each.opname).replace("LOAD_METHOD", "LOAD_ATTR")
        if action in FILLER_OPCODES:
            continue
        if action == "STORE_NAME" and each.argval == "__firstlineno__":
            operations.pop()  # the line number that a class body records
        elif fused := _FUSED.fullmatch(action):
            operations += map(
                functools.partial(_Operation, each.offset), fused.groups(), each.argval
            )
        elif action == "LOAD_SMALL_INT":
            operations.append(_Operation(each.offset, "LOAD_CONST CONSTANT", each.arg))
        elif each.opcode in dis.hasconst:
            operations.append(
                _Operation(each.offset, f"{action} CONSTANT", code.co_consts[each.arg or 0])
            )
        elif each.opcode in _JUMPING:
            operations.append(_Operation(each.offset, f"{action} TARGET", each.argval))
        else:
            named = each.opcode in _NAMING and action != "LOAD_SUPER_ATTR"
            operand = each.argval if named else (each.arg, each.argrepr)
            operations.append(_Operation(each.offset, action, operand))
    return operations


def _straighten(operations: list[_Operation]) -> list[_Operation]:
    """Aim each jump at its final destination, and turn a branch over a jump into one branch."""
    offsets = [operation.offset for operation in operations]

    def destination(offset: int) -> int:
        at, seen = bisect_left(offsets, offset), set()
        while operations[at].action == _JUMP and at not in seen:
            seen.add(at)
            at = bisect_left(offsets, operations[at].operand)
        return offsets[at]

    targets = {s.offset: destination(s.operand) for s in operations if s.action.endswith("TARGET")}
    straight: list[_Operation] = []
    for operation in operations:
        if operation.offset in targets:
            operation = operation._replace(operand=targets[operation.offset])
        if (
            operation.action == _JUMP
            and operation.offset != offsets[-1]
            and straight[-1].action in _OPPOSITES
            and straight[-1].operand == destination(operation.offset + 1)
            and operation.offset not in targets.values()
        ):
            branch = straight.pop()
            operation = _Operation(branch.offset, _OPPOSITES[branch.action], operation.operand)
        straight.append(operation)
    return straight


def _listing(code: CodeType, operations: list[_Operation]) -> Iterator[tuple[object, ...]]:
    """Yield the operations and their exception handlers, with positions for byte offsets."""
    position = functools.partial(bisect_left, [operation.offset for operation in operations])
    handlers = {
        at: (position(entry.target), entry.depth, entry.lasti)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        for at in range(position(entry.start), position(entry.end))
    }
    for at, (_, action, operand) in enumerate(operations):
        if action.endswith("TARGET"):
            operand = position(operand)
        yield action, None if action.endswith("CONSTANT") else operand, handlers.get(at)


def _imports(code: CodeType, operations: list[_Operation]) -> Iterator[Import]:
    """Yield the import statements. If the code imports by name, every string may be one."""
    for at, operation in enumerate(operations):
        if operation.action == "IMPORT_NAME":
            level, names = operations[at - 2 : at]
            # From Python 3.15, None has an instruction of its own, whose operand is a number.
            is_listed = names.action == "LOAD_CONST CONSTANT" and names.operand
            yield Import(operation.operand, level.operand, names.operand if is_listed else ())
    if not _IMPORT_FUNCTIONS.isdisjoint(code.co_names):
        yield from (Import(text) for text in code.co_consts if type(text) is str)
