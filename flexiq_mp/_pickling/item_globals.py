"""Sends the globals that only items or arguments name, for code that looks names up in text.

They travel as the globals of a function that is made to read them. So they are pickled, followed
into the user's modules, watched and fingerprinted as any other function's are.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from gc import get_referents
from keyword import iskeyword
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from flexiq_mp._pickling import definitions
from flexiq_mp._pickling.by_value.functions import closure_of, globals_read
from flexiq_mp._pickling.by_value.lookups import ANYWHERE, NOWHERE
from flexiq_mp._pickling.by_value.text_globals import names_looked_up, texts_of
from flexiq_mp._pickling.origins import attributes
from flexiq_mp._pickling.packed import Packed, is_packed
from flexiq_mp._pickling.pickler import define, is_importable
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.registry import DefinitionRegistry, Namespace

# The definitions are numbered from 0. A rerun deletes the old ones, as it does all of the world.
PREFIX = "world:globals "
READER_FILE = "<globals>"
_MAX_DEPTH = 8
_MAX_CAPTURED_LENGTH = 1_000  # A longer list that the function holds is data, and not names.
_MAX_UNDEFINED = 2_000
_WITHOUT_TEXT = frozenset({type(None), bool, int, float, bytes})
_NOT_SEARCHED = (str, type, ModuleType, BuiltinFunctionType)
_SECRET_NAME = r"(?i)passw|secret|credential|(pwd|token|api_?key|_key)$"
_URL_WITH_PASSWORD = r"[\w+]+://[^/@]*:[^/@]*@"


def send(registry: DefinitionRegistry, items: Iterable[object]) -> None:
    """Define the globals that are named in these items, or in what the run's functions hold."""
    captured: list[object] = []
    of_items: dict[object, set[str]] = {}
    with registry.lock:
        while True:
            captured += registry.unsearched
            registry.unsearched = []
            for (key, (manner, part, hidden)), namespace in list(registry.lookups.items()):
                if part is NOWHERE:
                    continue
                if part not in of_items:
                    of_items[part] = set() if type(items) is range else _texts_in(items, part, None)
                texts = of_items[part] | _texts_in(captured, part, _MAX_CAPTURED_LENGTH)
                names = names_looked_up(texts, manner, namespace)
                names -= set() if manner == "globals" else hidden
                _define(registry, namespace, _new_among(registry, key, namespace, names))
            if not registry.unsearched:  # A global that was sent may name further ones.
                return


def _new_among(
    registry: DefinitionRegistry, key: str, namespace: Namespace, names: set[str]
) -> list[str]:
    """List the globals that are yet to be sent, and add them to the fingerprint.

    That also gets the undefined names, since to define one would change a result.
    """
    code, new, is_for_futures = registry.user_code, [], registry.streams.is_for_futures
    for name in sorted(filter(str.isidentifier, names)):
        if iskeyword(name) or name == "__builtins__" or _is_secret(name, namespace.get(name)):
            continue
        label = f"the global {key}.{name}"
        if name in namespace:
            if code.get(label) is None:
                code[label] = _reader_of([name], namespace)
                new.append(name)
        elif len(code) < _MAX_UNDEFINED and not is_for_futures:
            code.setdefault(label, None)
        elif (label := f"the list of the globals of {key}") not in code:
            code[label] = sorted(each for each in list(namespace) if each[:1] != "_")
            if is_for_futures:  # Its placeholders then change with a new global, and end the run.
                new.append("globals()")
    return new


def _is_secret(name: str, value: object) -> bool:
    """Whether a global seems to be one. An item's text may equal its name by chance."""
    if type(value) is str and re.match(_URL_WITH_PASSWORD, value):
        return True
    return value is not None and not callable(value) and bool(re.search(_SECRET_NAME, name))


def _reader_of(names: list[str], namespace: Namespace) -> FunctionType:
    """Make a function that reads these globals."""
    module = compile(f"lambda: [{', '.join(names)}]", READER_FILE, "eval")
    return FunctionType(module.co_consts[0], namespace)


def _define(registry: DefinitionRegistry, namespace: Namespace, names: list[str]) -> None:
    """Define globals together, so that what they share is stored once."""
    if names:
        reader = _reader_of(names, namespace)
        try:
            define(registry, reader, f"{PREFIX}{registry.item_globals}")
        except PICKLING_ERRORS:  # Only a task that uses such a global fails.
            for name in names if names[1:] else ():
                _define(registry, namespace, [name])
        else:
            registry.item_globals += 1
            registry.unsearched.append(reader)


def load(registry: DefinitionRegistry) -> None:
    """Set the globals that have arrived since the last call."""
    while registry.stored(name := f"{PREFIX}{registry.item_globals}") is not None:
        registry.item_globals += 1
        with suppress(*PICKLING_ERRORS):  # Their placeholders stay.
            definitions.resolve(registry, name, None)


def _texts_in(values: Iterable[object], part: object, max_length: int | None) -> set[str]:
    """Collect the strings that values hold under a key. The keys themselves do not count."""
    if part is not ANYWHERE:
        values = [_part_of(each, part) for each in _walk(values, max_length)]
    return {str.__str__(each) for each in _walk(values, max_length) if issubclass(type(each), str)}


def _walk(values: Iterable[object], max_length: int | None) -> Iterator[Any]:
    seen: dict[int, object] = {}
    for _ in range(_MAX_DEPTH):
        level = [each for each in values if type(each) not in _WITHOUT_TEXT]
        yield from level
        values = []
        for each in level:
            if not issubclass(type(each), _NOT_SEARCHED) and id(each) not in seen:
                seen[id(each)], parts = each, _parts_of(each)
                values += parts if max_length is None or len(parts) <= max_length else ()


def _part_of(obj: Any, key: Any) -> object:
    """Give an element, an attribute or a column, or else None. It runs none of the user's code."""
    kind = type(obj)
    if issubclass(kind, _NOT_SEARCHED):
        return None
    if issubclass(kind, dict):
        return dict.get(obj, key)
    if issubclass(kind, tuple | list):
        fields = getattr(kind, "_fields", ())
        at, elements = (
            fields.index(key) if key in fields else key,
            [*(tuple if issubclass(kind, tuple) else list).__iter__(obj)],
        )
        return elements[at] if type(at) is int and -len(elements) <= at < len(elements) else None
    if kind.__name__ == "Records" and Packed in kind.__mro__:
        return dict(zip(obj.names, obj.columns, strict=True)).get(key)
    if type(slot := getattr(kind, str(key), None)) is MemberDescriptorType:
        with suppress(AttributeError):
            return slot.__get__(obj)
    return attributes(obj).get(key)


def _parts_of(obj: Any) -> list[object]:
    if type(obj) is FunctionType:
        if is_importable(obj):
            return []
        # Another constant may well be a key that happens to be a global's name, such as a secret's.
        texts = [t for t in texts_of(obj.__code__) if "@" in t or callable(obj.__globals__.get(t))]
        held = globals_read(obj) | closure_of(obj)
        return [*held.values(), *texts, obj.__defaults__, obj.__kwdefaults__]
    if not is_packed(obj):
        return get_referents(obj)
    if type(obj).__name__ == "Text":  # a frame's column, whose strings are in one buffer
        return obj.build()
    parts = [each for each in get_referents(obj) if each is not getattr(obj, "names", None)]
    return [each.tolist() if _may_hold_text(each) else each for each in parts]


def _may_hold_text(array: Any) -> bool:
    return type(array).__name__ == "ndarray" and array.dtype.kind in "OUT"
