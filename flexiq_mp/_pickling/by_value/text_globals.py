"""Finds the globals that a function names only in text, to be looked up as it runs.

Examples are `globals().get("limit")`, `eval("w * x")`, `frame.query("a > @limit")`, DuckDB's
`FROM frame`, and the formula `"y ~ np.log(a)"`.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Set
from types import CodeType, ModuleType
from typing import Any

_CALLS = frozenset({"query", "eval", "evaluate", "sql", "execute", "globals", "modules"})
_BUILT_IN_EVAL = "builtins.eval"  # among a code's names, where `eval` is no attribute
_FRAME_PACKAGES = {"pandas", "polars", "pyarrow"}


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
    return sorted(found)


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
        yield from find(r"(?<!\w)@(\w+)")
    if _BUILT_IN_EVAL in used or used >= {"evaluate", "numexpr"}:
        yield from _variables_of(text) & namespace.keys()
    if "duckdb" in used or "_duckdb" in used:
        yield from (n for n in find(r"\w+") if _package_of(namespace[n]) in _FRAME_PACKAGES)
    # A formula's bare names are mostly columns. With `+` for its marks it is an expression.
    called = find(r"(?<![\w.])(\w+)(?=\(|\.\w+\()") if "~" in text else []
    if called and _variables_of(re.sub(r"[~:]", "+", text).strip().rstrip("+")):
        yield from (n for n in called if callable(namespace[n]) or type(namespace[n]) is ModuleType)


def _variables_of(expression: str) -> set[str]:
    """The names that a text reads, if it is an expression."""
    import ast

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _package_of(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__")).partition(".")[0]
    is_function = type(value).__name__.endswith(("function", "function_or_method"))
    return str((value if is_function else type(value)).__module__).partition(".")[0]
