"""Finds the globals that a function names only in text, to be looked up as it runs.

Examples are `globals().get("limit")`, `eval("w * x")`, `frame.query("a > @limit")`, DuckDB's
`FROM frame`, and the formula `"y ~ np.log(a)"`. For text that the function is given, see
`lookups` and `item_globals`.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from types import CodeType, GenericAlias, ModuleType, UnionType
from typing import Any, Literal, get_origin

_CALLS = frozenset({"query", "eval", "evaluate", "sql", "execute", "globals", "modules"})
_BUILT_IN_EVAL = "builtins.eval"  # among a code's names, where `eval` is no attribute
_FRAME_PACKAGES = {"pandas", "polars", "pyarrow"}
# Two words in a row, neither an operator, before any quote. To parse each such text would be slow.
_PROSE = r"""[^'"`]*?\b{0}\w+ @?{0}\w""".format(r"(?!(and|or|not|in|is)\b)")


def globals_in_text(code: CodeType, namespace: Mapping[str, Any]) -> list[str]:
    """List the globals that the texts of some code, or of code nested in it, name."""
    names, constants = _names_and_texts(code)
    if names.isdisjoint(_CALLS):
        texts, used = [each for each in constants if "~" in each[0]], set[str]()
    else:
        values = [namespace[name] for name in names if name in namespace]
        texts = [*constants, *((each, locals_of(code)) for each in values if type(each) is str)]
        used = {*names, *map(package_of, values)}
    found: set[str] = set()
    for text, hidden in texts:
        found.update(_keys_in(text, used, namespace))
        found.update(set(_variables_in(text, used, namespace)) - hidden)
    return sorted(found & namespace.keys())


def names_looked_up(texts: Iterable[str], manner: str, namespace: Mapping[str, Any]) -> set[str]:
    """The names that a manner of `lookups` may look up for these texts, be they defined or not."""
    if manner == "globals":
        return set(texts)
    if manner == "formula":
        return {n for text in texts if "~" in text for n in _variables_in(text, set(), namespace)}
    if manner == "duckdb":
        texts = filter(re.compile(r"(?i)^\w+$|\bfrom\b").search, texts)
        return {name for text in texts for name in _variables_in(text, {manner}, namespace)}
    mark = "_at_" if manner == "query" else ""
    if mark:  # It must be an expression, which a message with a mention is not.
        is_prose = re.compile(_PROSE).match
        texts = (re.sub("`.*?`", "column", t) for t in texts if "@" in t and not is_prose(t))
        texts = (re.sub(r"\n\s+", "\n", text.replace("@", mark)) for text in texts)
    # Texts that differ only in their numbers and strings are read once.
    blank = re.compile(r"""(?<!\w)(\d+|'[^']*'|"[^"]*")""").sub
    distinct = {blank("0", text): text for text in texts}.values()
    names = {name for text in distinct for name in _variables_of(text, "exec")}
    return {name.removeprefix(mark) for name in names if name.startswith(mark)}


def globals_in_hints(hints: Iterable[Any], namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Give the globals that are needed to evaluate annotations, or parts of them, that are text."""
    found, waiting = set[str](), list(hints)
    while waiting:
        if type(hint := waiting.pop()) is str:
            names = {n for n in re.findall(r"\w+", hint) if _is_typing(namespace.get(n))}
            if re.search(r"Annotated|Literal|\(", hint):  # Only these take other values.
                names |= _variables_of(hint[1:-1] if hint[:1] == "'" else hint) & namespace.keys()
            waiting += [namespace[n] for n in names - found if type(namespace[n]) is not str]
            found |= names
        elif type(hint).__name__ == "ForwardRef":
            waiting.append(hint.__forward_arg__)
        elif _is_typing(hint) and get_origin(hint) not in (None, Literal):
            waiting += getattr(hint, "__args__", ())
    return {name: namespace[name] for name in sorted(found)}


def _is_typing(value: object) -> bool:
    kind = type(value)
    is_form = kind.__module__ in ("typing", "typing_extensions")
    return is_form or issubclass(kind, type | ModuleType | GenericAlias | UnionType)


def texts_of(code: CodeType) -> list[str]:
    return [text for text, _ in _names_and_texts(code)[1]]


@functools.lru_cache(1024)
def _names_and_texts(code: CodeType) -> tuple[set[str], set[tuple[str, frozenset[str]]]]:
    """Some code's names, and its texts, each with the local variables that hide globals there."""
    names, hidden = set(code.co_names), locals_of(code)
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


def locals_of(code: CodeType) -> frozenset[str]:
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
        yield from _variables_of(text, "exec")
    if "duckdb" in used or "_duckdb" in used:
        yield from (n for n in find(r"\w+") if package_of(namespace[n]) in _FRAME_PACKAGES)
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


def package_of(value: object) -> str:
    if issubclass(type(value), ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__")).partition(".")[0]
    is_function = type(value).__name__.endswith(("function", "function_or_method"))
    return str((value if is_function else type(value)).__module__).partition(".")[0]
