"""Describes the files behind objects: compiled code, and arrays that tasks can write to."""

import contextlib
import hashlib
import mmap
import os
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from flexiq_mp._fingerprint.arrays import array_digest
from flexiq_mp._fingerprint.graph import Shape
from flexiq_mp._pickling.memmaps import is_outdated, is_shared, root_of
from flexiq_mp._pickling.origins import is_user_file, user_file, user_modules

ANY_CONTENT = "any"  # in the place of a digest, it matches every stored one
_CHUNK_ELEMENTS = 1 << 18

# For each mapping that made its file, the content that the first fingerprint found.
_first_contents: WeakKeyDictionary[mmap.mmap, str] = WeakKeyDictionary()


def writable_memmap(obj: Any) -> Any:
    """Return the memmap that `obj` views, if writes to `obj` reach a named file; else None."""
    if not (is_view(obj) and is_shared(obj) and obj.flags.writeable):
        return None
    whole = root_of(obj)
    return whole if whole.filename and os.path.isfile(whole.filename) else None


def has_lost_content(view: Any, blank: dict[int, bool]) -> bool:
    """Whether a stored view's file has since been erased or, if the view is read-only, edited.

    `blank` keeps the answer for each mapping, of which there may be thousands of views.
    """
    if not is_outdated(view):
        return False
    if not view.flags.writeable:
        return True
    if id(whole := root_of(view)) not in blank:
        blank[id(whole)] = _blank_since(whole) is not None
    return blank[id(whole)]


def is_view(obj: Any) -> bool:
    """Whether `obj` is an array that does not own its memory."""
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and type(obj) in {numpy.ndarray, numpy.memmap, numpy.recarray}
    return is_array and obj.base is not None


def memmap_shape(view: Any, whole: Any) -> Shape:
    """Describe a view by its place in its file, and not by its content, which tasks change."""
    offset = whole.offset + view.ctypes.data - whole.ctypes.data
    path = os.path.realpath(whole.filename)
    return Shape("memmap", [path, str(view.dtype), view.shape, view.strides, offset])


def memmap_content(whole: Any) -> str:
    """Digest what a writable memmap held before any task wrote to it, where that is known."""
    if whole.mode != "w+":
        return _blank_since(whole) or ANY_CONTENT
    if whole.base not in _first_contents:  # This process made the file, and so all that is in it.
        _first_contents[whole.base] = _blank_since(whole) or array_digest(whole).hex()
    return _first_contents[whole.base]


def _blank_since(whole: Any) -> str | None:
    """Say when the file was written, if it holds only zeros and NaNs; else return None.

    A new time means that the file was made again, which erased what tasks wrote.
    """
    flat = whole.reshape(-1, order="A")
    for start in range(0, flat.size, _CHUNK_ELEMENTS):
        chunk = flat[start : start + _CHUNK_ELEMENTS]
        is_missing = chunk.dtype.kind == "f" and sys.modules["numpy"].isnan(chunk).all()
        if not is_missing and chunk.view("u1").any():
            return None
    return f"blank since {os.stat(whole.filename).st_mtime_ns}"


def user_extensions() -> Iterator[tuple[ModuleType, str]]:
    """Yield the user's compiled modules that are loaded, with their files."""
    for module in user_modules():
        if (path := str(user_file(module))).endswith(tuple(EXTENSION_SUFFIXES)):
            yield module, path


def shared_library(obj: Any) -> str | None:
    """Return the user's file behind a ctypes library or one of its functions, if any."""
    if not (ctypes := sys.modules.get("ctypes")):
        return None
    if issubclass(type(obj), ctypes._CFuncPtr) and isinstance(obj._objects, dict):
        obj = obj._objects.get("0")
    if not issubclass(type(obj), ctypes.CDLL) or not os.path.dirname(str(obj._name)):
        return None  # The system finds a bare name among its own libraries.
    path = os.path.abspath(obj._name)
    return path if is_user_file(path) else None


def file_digest(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return "unreadable"
