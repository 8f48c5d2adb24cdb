"""Takes the fingerprint of code or of items, and says how two differ."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from types import FunctionType
from typing import Any

from flexiq_mp._fingerprint import plain, typed
from flexiq_mp._fingerprint.definitions import CodeShapes
from flexiq_mp._fingerprint.files import (
    ANY_CONTENT,
    has_lost_content,
    is_view,
    memmap_shape,
    writable_memmap,
)
from flexiq_mp._fingerprint.graph import Graph, Shape
from flexiq_mp._fingerprint.libraries import library_shape
from flexiq_mp._fingerprint.values import qualified_name, value_shape

_PYTHON = "Python version"
_ADDED = "+"
_DIGEST_BYTES = 12
_MAX_PHRASES = 5
_MIN_TYPED_CONTAINER = 8


class _RevisedDigest(str):
    """A digest that can also compute its fingerprint's legacy form, where that differs.

    That form costs as much again, so it is taken only when a legacy run asks for it. It goes with
    the digest because callers merge fingerprints.
    """

    legacy_parts: Callable[[], dict[str, str]]


def joined_digest(value: object, label: str = "") -> str:
    """Digest a value and all that it reaches, as one text."""
    return "".join(fingerprint(value, label).values())


def fingerprint(
    obj: object,
    label: str,
    files: set[str] | None = None,
    libraries: set[str] | None = None,
    *,
    lists_subclasses: bool = False,
) -> dict[str, str]:
    """Digest `obj` (under `label`), and by name the user's code and values that it reaches.

    The files of the modules in which those lie are added to `files`, and the top-level names
    of the libraries that it reaches, the standard library's included, to `libraries`.
    `lists_subclasses` says that other code may ask what `obj` reaches for its subclasses.
    Compare the result with `describe_changes`: fingerprints that match need not be equal.
    """
    shapes = CodeShapes(obj)
    parts = _parts(obj, label, shapes)
    if shapes.differs_from_legacy:
        legacy = functools.cache(lambda: _parts(obj, label, CodeShapes(obj, is_legacy=True)))
        for name, digest in parts.items():
            parts[name] = revised = _RevisedDigest(digest)
            revised.legacy_parts = legacy
    added = _relation_parts(shapes, lists_subclasses) | shapes.file_parts()
    parts |= {_ADDED + name: digest for name, digest in added.items()}
    if files is not None:
        files |= shapes.files
    if libraries is not None:
        libraries |= shapes.libraries()
    return parts


def _relation_parts(shapes: CodeShapes, lists_subclasses: bool) -> dict[str, str]:
    """Digest subclasses and ABC registrations, until they reach no further classes."""
    parts: dict[str, str] = {}
    while True:
        found = shapes.relations(lists_subclasses=lists_subclasses)
        if not (new := {name: value for name, value in found.items() if name not in parts}):
            return parts
        digests = Graph(list(new.values()), shapes.shape).root_digests()
        parts |= {name: each[:_DIGEST_BYTES].hex() for name, each in zip(new, digests, strict=True)}


def _parts(obj: object, label: str, shapes: CodeShapes) -> dict[str, str]:
    graph = Graph([obj], shapes.shape)
    parts = {name: digest[:_DIGEST_BYTES].hex() for name, digest in graph.parts(label).items()}
    if shapes.has_bytecode:
        parts[_PYTHON] = bytes(sys.version_info[:2]).hex()
    return parts


def describe_changes(
    old: Mapping[str, str], new: Mapping[str, str], *, is_legacy: bool = False
) -> list[str]:
    """Say in short phrases how `new` differs from the stored `old`. No phrase means a match."""
    if is_legacy:
        old, new = ({k: v for k, v in each.items() if k[0] != _ADDED} for each in (old, new))
        # Both forms are tried, because retry(fn) gives a legacy run a part in today's form.
        phrases = _changes(old, new) and _changes(old, _legacy_form(new))
    else:
        phrases = _changes(old, new)
    if len(phrases) > _MAX_PHRASES:
        phrases[_MAX_PHRASES:] = [f"and {len(phrases) - _MAX_PHRASES} more"]
    return [phrase.removeprefix(_ADDED) for phrase in phrases]


def _legacy_form(parts: Mapping[str, str]) -> dict[str, str]:
    form: dict[str, str] = {}
    for name, digest in parts.items():
        form |= digest.legacy_parts() if isinstance(digest, _RevisedDigest) else {name: digest}
    return form


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    if _PYTHON in old and _PYTHON in new and old[_PYTHON] != new[_PYTHON]:
        # All bytecode differs then, so a list of functions would mislead.
        before, after = (".".join(map(str, bytes.fromhex(each[_PYTHON]))) for each in (old, new))
        return [f"the Python version changed from {before} to {after}"]
    changed = [name for name in new if name in old and new[name] not in (old[name], ANY_CONTENT)]
    phrases = [f"{name} changed" for name in changed]
    phrases += [f"{name} is new" for name in new if name not in old and name != _PYTHON]
    phrases += [f"{name} is no longer used" for name in old if name not in new and name != _PYTHON]
    return phrases


def differing(old: Sequence[object], new: Sequence[object]) -> list[int]:
    """List the positions at which two equally long sequences hold different items."""
    if len(old) != len(new):
        raise ValueError(f"cannot compare {len(old)} items with {len(new)} by position")
    both = [*old, *new]
    keys = plain.encode_each(both) or typed.encode_each(both) or _item_digests(old, new)
    return [at for at, key in enumerate(keys[len(old) :]) if key != keys[at]]


def _item_digests(old: Sequence[object], new: Sequence[object]) -> list[bytes]:
    """Digest each stored item and then each new one, where they are not all plain data."""
    has_memmaps = False

    def stored_shape(obj: object) -> Shape:
        nonlocal has_memmaps
        has_memmaps = has_memmaps or (is_view(obj) and writable_memmap(obj) is not None)
        return _stored_shape(blank, obj)

    def given_shape(obj: object) -> Shape:
        # A legacy run holds copies of memmaps, which can be compared only by content.
        whole = writable_memmap(obj) if has_memmaps else None
        return _item_shape(obj) if whole is None else memmap_shape(obj, whole)

    blank: dict[int, bool] = {}
    return Graph(old, stored_shape).root_digests() + Graph(new, given_shape).root_digests()


def stored_item_digests(items: Sequence[object]) -> list[bytes]:
    """Digest items that were unpickled."""
    return Graph(items, functools.partial(_stored_shape, {})).root_digests()


def _stored_shape(blank: dict[int, bool], obj: object) -> Shape:
    """An item whose memmap has lost its content equals no other."""
    if not is_view(obj):
        return _item_shape(obj)
    if has_lost_content(obj, blank):
        return Shape("lost", [os.urandom(16)])
    whole = writable_memmap(obj)
    return _item_shape(obj) if whole is None else memmap_shape(obj, whole)


def _item_shape(obj: object) -> Shape:
    if issubclass(type(obj), type):
        return Shape("class", [qualified_name(obj)])
    if type(obj) is FunctionType:
        parts = fingerprint(obj, "function")
        return Shape("function", sorted((name, str(digest)) for name, digest in parts.items()))
    if type(obj) in typed.CONTAINERS and (shape := _typed_shape(obj)):
        return shape
    return library_shape(obj) or value_shape(obj)


def _typed_shape(container: Any) -> Shape | None:
    """Describe a long container of dates and the like at once, such as a group's column."""
    size = len(container)
    if size < _MIN_TYPED_CONTAINER:
        return None
    encoded = typed.encode_each([container], size * plain.MAX_LENGTH_PER_ELEMENT)
    return Shape("typed", [sha256(encoded[0]).digest()]) if encoded else None
