"""Finds the globals that a function names only in text, which a library then looks up for it.

Examples are `frame.query("a > @limit")`, `numexpr.evaluate("w * x")`, DuckDB's `FROM frame`, and
the formula `"y ~ np.log(a)"`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Set
from types import CodeType, ModuleType
from typing import Any

_CALLS = frozenset({"query", "eval", "evaluate", "sql", "execute"})
_FRAME_PACKAGES = {"pandas", "polars", "pyarrow"}


def globals_in_text(code: CodeType, namespace: Mapping[str, Any]) -> list[str]:
    """List them, for this code and that nested in it."""
    names, constants = _names_and_texts(code)
    if names.isdisjoint(_CALLS):
        texts, used = [text for text in constants if "~" in text], set[str]()
    else:
        values = [namespace[name] for name in names if name in namespace]
        texts = [*constants, *(each for each in values if type(each) is str)]
        used = {*names, *map(_package_of, values)}
    return sorted({name for text in texts for name in _named_in(text, used, namespace)})


@functools.lru_cache(1024)
def _names_and_texts(code: CodeType) -> tuple[set[str], set[str]]:
    names, texts = set(code.co_names), {each for each in code.co_consts if type(each) is str}
    for inner in code.co_consts:
        if type(inner) is CodeType:
            more = _names_and_texts(inner)
            names, texts = names | more[0], texts | more[1]
    return names, texts


def _named_in(text: str, used: Set[str], namespace: Mapping[str, Any]) -> Iterator[str]:
    def find(pattern: str) -> list[str]:
        return [name for name in re.findall(pattern, text) if name in namespace]

    if "query" in used or "eval" in used:
        yield from find(r"(?<!\w)@(\w+)")
    if "evaluate" in used and "numexpr" in used:
        yield from find(r"\w+")
    if "duckdb" in used or "_duckdb" in used:
        yield from (n for n in find(r"\w+") if _package_of(namespace[n]) in _FRAME_PACKAGES)
    if "~" in text and "\n" not in text.strip():  # Its bare names are mostly columns.
        for name in find(r"(?<![\w.])(\w+)(?=\(|\.\w+\()"):
            if callable(namespace[name]) or type(namespace[name]) is ModuleType:
                yield name


def _package_of(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__")).partition(".")[0]
    is_function = type(value).__name__.endswith(("function", "function_or_method"))
    return str((value if is_function else type(value)).__module__).partition(".")[0]
