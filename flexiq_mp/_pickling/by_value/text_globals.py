"""Finds the globals that a function names only in text, to be looked up as it runs.

Examples are `globals().get("limit")`, `eval("w * x")`, `frame.query("a > @limit")`, DuckDB's
`FROM frame`, and the formula `"y ~ np.log(a)"`. It also tells whether the function may look up
text that it is given, for which see `item_globals`.
"""

from __future__ import annotations

import functools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from keyword import iskeyword
from types import CodeType, FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any, Literal, get_origin

_CALLS = frozenset({"query", "eval", "evaluate", "sql", "execute", "globals", "modules"})
_BUILT_IN_EVAL = "builtins.eval"  # among a code's names, where `eval` is no attribute
_FRAME_PACKAGES = {"pandas", "polars", "pyarrow"}
_TEXT_PACKAGES = frozenset({"duckdb", "_duckdb", "numexpr", "statsmodels", "patsy", "formulaic"})
READER_FILE = "<globals>"  # of the functions from `reader_of`
_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
# By manner: how a lookup of text that is no constant appears in the listing of `_open_lookups`.
_OPEN_LOOKUPS = {
    "globals": r"(?<!const) globals CALL CONTAINS| \.modules (__name__|const) | \.f_globals "
    r"| globals (?!CALL (CONTAINS|(\.get )?(const )+(CALL|STORE_SUBSCR|BINARY_SUBSCR)))"
    r"| \.__globals__ | __main__ ",
    "query": r" \.(query|eval) (?!(const )?CALL)",
}


def globals_in_text(code: CodeType, namespace: Mapping[str, Any]) -> list[str]:
    """List the globals that the texts of some code, or of code nested in it, name."""
    names, constants = _names_and_texts(code)
    if names.isdisjoint(_CALLS):
        texts, used = [each for each in constants if "~" in each[0]], set[str]()
    else:
        values = [namespace[name] for name in names if name in namespace]
        texts = [*constants, *((each, _locals_of(code)) for each in values if type(each) is str)]
        used = {*names, *map(_package_of, values)}
    found: set[str] = set()
    for text, hidden in texts:
        found.update(_keys_in(text, used, namespace))
        found.update(set(_variables_in(text, used, namespace)) - hidden)
    return sorted(found & namespace.keys())


def lookups_of(
    code: CodeType, namespace: Mapping[str, Any], values: Iterable[object]
) -> Iterator[tuple[frozenset[str], frozenset[str]]]:
    """The ways in which code may look up any text, each with the variables that hide globals.

    `values` are the globals that the code reads.
    """
    for manner, hidden in _open_lookups(code):
        if manner != "query" or "pandas" in sys.modules:
            yield frozenset({manner}), hidden
    for each in values:
        if type(each) is ModuleType and vars(each) is namespace:
            yield frozenset({"globals"}), frozenset()
    is_possible = not sys.modules.keys().isdisjoint(_TEXT_PACKAGES)
    if is_possible and (packages := _TEXT_PACKAGES.intersection(map(_package_of, values))):
        yield packages | {"evaluate"}, _locals_of(code)


def is_by_library(used: Set[str]) -> bool:
    """Whether a lookup is known only by its library, which also tries names that are columns."""
    return "evaluate" in used


def names_looked_up(
    texts: Iterable[str], used: Set[str], hidden: Set[str], namespace: Mapping[str, Any]
) -> set[str]:
    """The names that one of `lookups_of` may look up for these texts, be they defined or not."""
    if "globals" in used:
        names = set(texts)
    else:
        texts = [text for text in texts if "@" in text] if "query" in used else texts
        # Texts that differ only in their numbers are read once.
        texts = set(map(functools.partial(re.compile(r"\b\d+").sub, "0"), texts))
        names = {name for text in texts for name in _variables_in(text, used, namespace)} - hidden
    return {n for n in names if n.isidentifier() and n != "__builtins__" and not iskeyword(n)}


def globals_in_hints(hints: Iterable[Any], namespace: Mapping[str, Any]) -> list[str]:
    """List the globals that are needed to evaluate annotations, or parts of them, that are text."""
    found, waiting = set[str](), list(hints)
    while waiting:
        if type(hint := waiting.pop()) is str:
            # In further quotes, a word may also be a `Literal` or a description.
            types = {n for n in re.findall(r"\w+", hint) if _is_typing(namespace.get(n))}
            read = _variables_of(hint[1:-1] if hint[:1] == "'" else hint)  # quoted and postponed
            new = ((read | types) & namespace.keys()) - found
            found |= new
            waiting += [namespace[n] for n in new if type(namespace[n]) is not str]  # an alias
        elif type(hint).__name__ == "ForwardRef":
            waiting.append(hint.__forward_arg__)
        elif _is_typing(hint) and get_origin(hint) not in (None, Literal):
            waiting += getattr(hint, "__args__", ())
    return sorted(found)


def _is_typing(value: object) -> bool:
    kind = type(value)
    is_form = kind.__module__ == "typing"
    return is_form or issubclass(kind, type | ModuleType | GenericAlias | UnionType)


def texts_of(code: CodeType) -> list[str]:
    return [text for text, _ in _names_and_texts(code)[1]]


def reader_of(names: Iterable[str], namespace: dict[str, Any]) -> FunctionType:
    """Make a function that reads these globals."""
    module = compile(f"lambda: [{', '.join(names)}]", READER_FILE, "eval")
    return FunctionType(module.co_consts[0], namespace)


@functools.lru_cache(1024)
def _open_lookups(code: CodeType) -> list[tuple[str, frozenset[str]]]:
    import dis

    skipped = "PRECALL", "PUSH_NULL", "EXTENDED_ARG", "NOP"
    steps = list(dis.get_instructions(code))
    listing = " ".join(["", *(_word_for(each) for each in steps if each.opname not in skipped)])
    manners = [manner for manner, pattern in _OPEN_LOOKUPS.items() if re.search(pattern, listing)]
    for at, step in enumerate(steps):
        is_eval = step.opname == "LOAD_GLOBAL" and step.argval in ("eval", "exec")
        if is_eval and ("globals" in code.co_names or not _is_closed_call(steps[at + 1 :])):
            manners.append(_BUILT_IN_EVAL)
    inner = [_open_lookups(each) for each in code.co_consts if type(each) is CodeType]
    return [(m, _locals_of(code)) for m in manners] + [each for found in inner for each in found]


def _word_for(step: Any) -> str:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{step.argval}"
    if step.opname in ("LOAD_GLOBAL", "IMPORT_NAME"):
        return str(step.argval)
    return "const" if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else str(step.opname)


def _is_closed_call(steps: list[Any]) -> bool:
    """Whether the code after a load of `eval` calls it on a constant, or with other globals."""
    import dis

    depth = 0
    for step in steps:
        if step.opname == _CALL and step.arg == depth:
            return depth > 1 or (step is steps[1] and steps[0].opname == "LOAD_CONST")
        if depth < 0 or "JUMP" in step.opname or (depth, step.argrepr) == (1, "None"):
            break
        depth += dis.stack_effect(step.opcode, step.arg)
    return False


@functools.lru_cache(1024)
def _names_and_texts(code: CodeType) -> tuple[set[str], set[tuple[str, frozenset[str]]]]:
    """Some code's names, and its texts, each with the local variables that hide globals there."""
    names, hidden = set(code.co_names), _locals_of(code)
    texts = {(each, hidden) for each in code.co_consts if type(each) is str}
    if "eval" in names:
        import dis

        loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
        names.update(_BUILT_IN_EVAL for each in loads if each.argval == "eval")
    for inner in code.co_consts:
        if type(inner) is CodeType:
            more = _names_and_texts(inner)
            names, texts = names | more[0], texts | more[1]
    return names, texts


def _locals_of(code: CodeType) -> frozenset[str]:
    return frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))


def _keys_in(text: str, used: Set[str], namespace: Mapping[str, Any]) -> Iterator[str]:
    """The keys of `globals()` that a text may be, or start or end, as in `"op_" + name`."""
    if "globals" in used or used >= {"modules", "__name__"}:
        words = re.findall(r"^\w+$|(?<={)\w+", text)
        yield from (name for name in words if name in namespace and name[:2] != "__")
        if text.isidentifier() and text.strip("_") not in ("", text):
            found = (n for n in list(namespace) if n.startswith(text) or n.endswith(text))
            yield from (n for n in found if callable(namespace[n]))


def _variables_in(text: str, used: Set[str], namespace: Mapping[str, Any]) -> Iterator[str]:
    """The globals that a library may look up for a text, after the local variables."""

    def find(pattern: str) -> list[str]:
        return [name for name in re.findall(pattern, text) if name in namespace]

    if "query" in used or "eval" in used:
        yield from re.findall(r"(?<!\w)@(\w+)", text)
    if _BUILT_IN_EVAL in used or used >= {"evaluate", "numexpr"}:
        yield from _variables_of(text, "exec")
    if "duckdb" in used or "_duckdb" in used:
        yield from (n for n in find(r"\w+") if _package_of(namespace[n]) in _FRAME_PACKAGES)
    # A formula's bare names are mostly columns. With `+` for its marks it is an expression.
    called = find(r"(?<![\w.])(\w+)(?=\(|\.\w+\()") if "~" in text else []
    if called and _variables_of(re.sub(r"[~:]", "+", text).strip().rstrip("+")):
        yield from (n for n in called if callable(namespace[n]) or type(namespace[n]) is ModuleType)


@functools.lru_cache(1024)
def _variables_of(expression: str, mode: str = "eval") -> set[str]:
    """The names that a text reads, if it is an expression, or with `"exec"` any code."""
    import ast

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip(), mode=mode)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return {each.id for each in names if isinstance(each.ctx, ast.Load)}


def _package_of(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__")).partition(".")[0]
    is_function = type(value).__name__.endswith(("function", "function_or_method"))
    return str((value if is_function else type(value)).__module__).partition(".")[0]
