"""Sends the globals that only items or arguments name, for code that looks names up in text.

They travel as the globals of a function that is made to read them. So they are pickled, followed
into the user's modules, watched and fingerprinted as any other function's are.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from gc import get_referents
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._pickling import definitions
from flexiq_mp._pickling.by_value.functions import closure_of, globals_read
from flexiq_mp._pickling.by_value.text_globals import names_looked_up, reader_of, texts_of
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._pickling.pickler import define, is_importable
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.registry import DefinitionRegistry, Namespace

# The definitions are numbered from 0. A rerun deletes the old ones, as it does all of the world.
PREFIX = "world:globals "
_MAX_DEPTH = 8
_MAX_CAPTURED_LENGTH = 1_000  # A longer list that the function holds is data, and not names.
_MAX_UNDEFINED = 2_000
_WITHOUT_TEXT = frozenset({type(None), bool, int, float, bytes})
_NOT_SEARCHED = (str, type, ModuleType, BuiltinFunctionType)


def send(registry: DefinitionRegistry, items: Iterable[object]) -> None:
    """Define the globals that are named in these items, or in what the run's functions hold."""
    texts = set() if type(items) is range else _texts_in(items, None)
    with registry.lock:
        while True:
            captured, registry.unsearched = registry.unsearched, []
            texts |= _texts_in(captured, _MAX_CAPTURED_LENGTH)
            for (key, used, hidden), namespace in list(registry.lookups.items()):
                names = names_looked_up(texts, used, hidden, namespace)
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
    for name in sorted(names):
        label = f"the global {key}.{name}"
        if name in namespace:
            if code.get(label) is None:
                code[label] = reader_of([name], namespace)
                new.append(name)
        elif len(code) < _MAX_UNDEFINED and not is_for_futures:
            code.setdefault(label, None)
        elif (label := f"the list of the globals of {key}") not in code:
            code[label] = sorted(each for each in list(namespace) if each[:1] != "_")
            if is_for_futures:  # Its placeholders then change with a new global, and end the run.
                new.append("globals()")
    return new


def _define(registry: DefinitionRegistry, namespace: Namespace, names: list[str]) -> None:
    """Define globals together, so that what they share is stored once."""
    if names:
        reader = reader_of(names, namespace)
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


def _texts_in(values: Iterable[object], max_length: int | None) -> set[str]:
    """Collect the strings that values hold. A record's keys and attribute names do not count."""
    texts: set[str] = set()
    seen: dict[int, object] = {}
    for _ in range(_MAX_DEPTH):
        level: list[Any] = [each for each in values if type(each) not in _WITHOUT_TEXT]
        if not level:
            break
        texts.update(str.__str__(each) for each in level if issubclass(type(each), str))
        values = []
        for each in level:
            if not issubclass(type(each), _NOT_SEARCHED) and id(each) not in seen:
                seen[id(each)], parts = each, _parts_of(each)
                values += parts if max_length is None or len(parts) <= max_length else ()
    return texts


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
