"""Pickles a view of a memory-mapped file as its place in that file, so that writes reach it.

NumPy is not imported until such a view is loaded.
"""

import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from flexiq_mp._pickling.reconstructors import rebuild, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry, Namespace
from flexiq_mp._platform import mapped_path, open_shared
from flexiq_mp.errors import SerializationError

_OWN_ATTRIBUTES = ("_mmap", "filename", "offset", "mode")
_SHARED_MODES = ("r+", "w+")


class _Region(NamedTuple):
    """A region is the part of a file that one `numpy.memmap` call mapped, stored as a tuple."""

    path: str
    inode: int
    modified_ns: int
    offset: int
    length: int
    mode: str


# The path and inode behind each `mmap` that has been looked at.
_files: WeakKeyDictionary[Any, tuple[str, int] | None] = WeakKeyDictionary()
# Views of one region share a mapping, because each mapping takes a file descriptor.
_mappings: WeakValueDictionary[object, Any] = WeakValueDictionary()


def root_of(array: Any) -> Any:
    """Find the memmap that mapped the memory of `array`, or return None for ordinary memory."""
    numpy = sys.modules["numpy"]
    base = getattr(array, "base", None)
    # `sliding_window_view` puts an object that is no array between a view and its base.
    while isinstance(base, numpy.ndarray) or hasattr(base, "__array_interface__"):
        array, base = base, getattr(base, "base", None)
    is_mapped = base is not None and isinstance(array, numpy.memmap)
    return array if is_mapped and getattr(array, "_mmap", None) is base else None


def is_shared(array: Any) -> bool:
    """Whether writes to the memory of `array` reach a file."""
    root = None if array.base is None else root_of(array)
    return root is not None and root.mode in _SHARED_MODES


def is_outdated(array: Any) -> bool:
    """Whether this is an unpickled view whose file was modified after it was pickled."""
    return bool(getattr(root_of(array), "_is_outdated", False))


def holds_files() -> bool:
    """Whether any unpickled view has its file mapped in this process."""
    return bool(_mappings)


def _region_of(root: Any) -> _Region | None:
    """Give a memmap's region, or None if its file has been deleted or never had a name."""
    with suppress(FileNotFoundError):
        if root.base not in _files:
            path = mapped_path(root.ctypes.data, str(root.filename or ""))
            _files[root.base] = (path, os.stat(path).st_ino) if os.path.exists(path) else None
        if file := _files[root.base]:
            status = os.stat(file[0])
            if status.st_ino == file[1]:
                mode = "r+" if root.mode in _SHARED_MODES else "r"  # "w+" would empty the file
                return _Region(*file, status.st_mtime_ns, root.offset, root.nbytes, mode)
    return None


def reduce_view(array: Any) -> Any:
    """Reduce a memmap's view to its place in the file, or to a copy if the file is gone."""
    root = root_of(array)
    # What was written to a copy-on-write mapping is not in its file.
    if root is None or root.mode == "c" or not array.size or array.dtype.hasobject:
        return NotImplemented
    if (region := _region_of(root)) is None:
        copy = sys.modules["numpy"].array(array, subok=False)
        return rebuild, ("unmapped view", type(array), copy, array.flags.writeable)
    start = array.ctypes.data - root.ctypes.data
    layout = array.shape, array.dtype, start, array.strides, array.flags.writeable
    own = getattr(array, "__dict__", {})
    extras = {k: v for k, v in own.items() if k not in (*_OWN_ATTRIBUTES, "_is_outdated")}
    return rebuild, ("mapped view", type(array), tuple(region), layout, extras, root.mode == "r+")


def _map(region: _Region) -> Any:
    """Map a region in this process, after checking that the file is the same."""
    import platform

    import numpy

    path, inode, modified_ns, offset, length, mode = region
    try:
        status = os.stat(path)
    except FileNotFoundError:
        raise SerializationError(
            f"a memmap travels as its file, and {path} does not exist on {platform.node()};"
            " keep the file where every worker sees it, or pass a copy: numpy.array(memmap)"
        ) from None
    is_outdated = status.st_mtime_ns != modified_ns
    # For reading, a copy that kept the file's time is as good as the file.
    is_same = status.st_ino == inode or (mode == "r" and not is_outdated)
    if not is_same or status.st_size < offset + length:
        raise SerializationError(
            f"a memmap travels as its file, and {path} on {platform.node()} is not the file"
            " that was mapped, or has been cut short; to pass a copy, use numpy.array(memmap)"
        )
    key = path, status.st_ino, offset, length, mode, is_outdated
    if (root := _mappings.get(key)) is None:
        with open(path, mode + "b", opener=open_shared) as file:
            root = _mappings[key] = numpy.memmap(file, numpy.uint8, mode, offset, (length,))  # type: ignore[call-overload]
        root._is_outdated = is_outdated
        _files[root.base] = path, status.st_ino
    return root


@reconstructor("mapped view")
def _load_view(
    registry: DefinitionRegistry,
    kind: Any,
    region: tuple[Any, ...],
    layout: tuple[Any, ...],
    extras: Namespace,
    may_be_input: bool,
) -> Any:
    place = _Region(*region)
    if may_be_input:  # No fingerprint has its content, so it counts as a file.
        registry.mapped.setdefault(place.path, place.modified_ns)
    root = _map(place)
    registry.needs_gc = True  # While it is mapped, Windows cannot delete or rewrite the file.
    numpy = sys.modules["numpy"]
    shape, dtype, start, strides, is_writable = layout
    view = numpy.ndarray.__new__(kind, shape, dtype, root, start, strides)
    if not is_writable:
        view.flags.writeable = False
    if issubclass(kind, numpy.memmap):
        vars(view).update({name: getattr(root, name) for name in _OWN_ATTRIBUTES})
    if extras:
        vars(view).update(extras)
    return view


@reconstructor("unmapped view")
def _load_copy(registry: DefinitionRegistry, kind: type, copy: Any, is_writable: bool) -> Any:
    """Load the copy of a view whose file is gone.

    In a worker it is read-only, because a task's writes could not reach the caller's memory.
    """
    view = copy.view(kind)
    view.flags.writeable = is_writable and not registry.is_worker
    return view
