"""Finds where a function looks up text that is no constant, and which part of an item that is.

It reads bytecode, and may miss a form. A task then meets a placeholder; see `unsent_globals`.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from flexiq_mp._pickling.by_value.text_globals import locals_of, package_of

# The manner, the key or attribute under which items have the text, and the local variables.
Lookup = tuple[str, object, frozenset[str]]
ANYWHERE, NOWHERE = object(), object()  # in place of a key
WITH_PLACEHOLDERS = "globals", "eval", "query"  # The other manners also try the names of columns.

_PACKAGES = {"duckdb": "duckdb", "_duckdb": "duckdb", "numexpr": "numexpr"}
_PACKAGES |= dict.fromkeys(("statsmodels", "patsy", "formulaic"), "formula")
# By manner, what comes just before the text, in the words of `_word_for`.
_OPENINGS = {
    "globals": r"#globals call \.get |#globals call |\.modules (#__name__|main) \[\] |#globals "
    r"|\.f_globals |\.__globals__ |import ",
    "eval": r"#eval |#exec ",
    "query": r"\.query |\.eval ",
    "numexpr": r"[.#]evaluate ",
    "duckdb": r"[.#](sql|execute|query) ",
}
_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
_NULL_IS_FIRST = sys.version_info < (3, 13)  # on the stack, before what is called
_SKIPPED = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "KW_NAMES", "CALL"} - {_CALL}
_MARKS = {"LOAD_ATTR": ".", "LOAD_METHOD": ".", "LOAD_GLOBAL": "#", "STORE_FAST": "="}
_MARKS |= {"LOAD_FAST": "$", "LOAD_FAST_BORROW": "$"}


def lookups_of(
    code: CodeType, namespace: Mapping[str, Any], values: Mapping[str, object]
) -> Iterator[Lookup]:
    """Yield the ways in which code may look up any text. `values` are the globals that it reads."""
    manners = {"globals", "eval", "query" if "pandas" in sys.modules else None}
    for each in values.values():
        if type(each) is ModuleType and vars(each) is namespace:
            yield "globals", ANYWHERE if "getattr" in code.co_names else NOWHERE, frozenset()
    if values and not sys.modules.keys().isdisjoint(_PACKAGES):
        manners.update(map(_PACKAGES.get, map(package_of, values.values())))
        if "formula" in manners:
            yield "formula", ANYWHERE, locals_of(code)
    for lookup in _lookups_in(code):
        if lookup[0] in manners:
            yield lookup


@functools.lru_cache(1024)
def _lookups_in(code: CodeType) -> list[Lookup]:
    found = [
        each for inner in code.co_consts if type(inner) is CodeType for each in _lookups_in(inner)
    ]
    names = " ".join(f"#{name} .{name} " for name in code.co_names)
    if re.search("|".join([*_OPENINGS.values(), r"\.modules |#__main__ "]), names):
        listing = _Listing(code)
        found += [
            (manner, key, locals_of(code))
            for manner, opening in _OPENINGS.items()
            for match in re.finditer(opening, listing.text)
            for key in listing.keys_for(manner, match)
        ]
    return found


class _Listing:
    """The instructions of some code, with a word for each."""

    def __init__(self, code: CodeType) -> None:
        import dis

        self._words: list[str] = []
        self._values: list[object] = []
        self._effects: list[int] = []  # on the depth of the stack
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        early = 0
        for step in dis.get_instructions(code):
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            if len(fused := re.findall("(LOAD|STORE)_FAST", step.opname)) == 2:  # from Python 3.13
                for kind, name in zip(fused, step.argval, strict=True):
                    self._add(f"{_MARKS[kind + '_FAST']}{name}", name, 1 if kind == "LOAD" else -1)
            elif step.opname == "PUSH_NULL" and (_NULL_IS_FIRST or self._words[-1] == "[]"):
                early += 1  # It counts with the next step, or it would hide a subscript's end.
            elif step.opname not in _SKIPPED:
                self._add(_word_for(step), step.argval, effect + early)
                early = 0
            elif self._effects:
                self._effects[-1] += effect
        self.text = " ".join([*self._words, ""])

    def _add(self, word: str, value: object, effect: int) -> None:
        self._words.append(word)
        self._values.append(value)
        self._effects.append(effect)

    def keys_for(self, manner: str, opening: re.Match[str]) -> list[object]:
        """List the key of the text that follows an opening, unless no item can matter."""
        before, start = (self.text.count(" ", 0, each) for each in opening.span())
        last: int | None
        if self._words[start] == "CONTAINS_OP":
            last, user, count = before - 1, "[]", 1
        else:
            last, user, count = self._first_operand(start)
        if user in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            return []
        if last is None:  # as in `map(eval, texts)`, `globals().items()` or `model.eval()`
            return {"eval": [ANYWHERE], "globals": [NOWHERE]}.get(manner, [])
        if "JUMP" in user:
            return [ANYWHERE]
        is_none = (self._words[last + 1], self._values[last + 1]) == ("const", None)
        is_closed = self._words[last] == "const" or (manner == "eval" and count > 1 and not is_none)
        if is_closed and not (manner == "eval" and "#globals" in self._words):
            return []
        return [self._key_of(last, NOWHERE if manner == "globals" else ANYWHERE)]

    def _first_operand(self, start: int) -> tuple[int | None, str, int]:
        """Give the next operand's last step, the word that uses it, and how many that takes."""
        last, depth = None, 0
        for at in range(start, len(self._words)):
            if depth + self._effects[at] <= 0 or "JUMP" in self._words[at]:
                return last, self._words[at], depth
            depth += self._effects[at]
            last = at if depth == 1 else last
        return None, "", 0

    def _key_of(self, last: int, if_joined: object) -> object:
        """Tell which part of an item gives the value that this step leaves."""
        text = " ".join([*self._words[: last + 1], ""])
        if match := re.search(r"(const \[\]|\.get (const )+call) $", text):
            key = self._values[text.count(" ", 0, text.index("const", match.start()))]
            return key if type(key) in (str, int) else ANYWHERE
        if match := re.search(r"(?<=\S )\.(\w*strip|replace|lower|upper) (const )*call $", text):
            return self._key_of(text.count(" ", 0, match.start()) - 1, if_joined)
        word = self._words[last]
        if word[0] == ".":
            return word[1:]
        if word[0] == "$" and self._words.count(store := f"={word[1:]}") == 1:
            at = self._words.index(store)
            is_only_source = 0 < at < last and word[1:] not in self._parameters
            return self._key_of(at - 1, if_joined) if is_only_source else ANYWHERE
        if word == "const" or word[0] == "#":
            return NOWHERE
        return if_joined if word in ("BINARY_OP", "BUILD_STRING") else ANYWHERE


def _word_for(step: Any) -> str:
    name, value = str(step.opname), step.argval
    if name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
        return "main" if type(value) is str and value == "__main__" else "const"
    if name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]"):
        return "[]"
    if (name, value) == ("IMPORT_NAME", "__main__"):
        return "import"
    if name in (_CALL, "CALL_KW"):
        return "call"
    return f"{_MARKS[name]}{value}" if name in _MARKS else name
