"""Defines the stamps by which a change to a file or folder is noticed, and the paths that count."""

import os
import stat
from collections.abc import Iterator
from os.path import normcase
from typing import NamedTuple

from flexiq_mp._platform import LIBRARY_FOLDERS, PACKAGE_FOLDER, SYSTEM_FOLDERS, absolute_path

# A file's size and `st_mtime_ns`; or `TREE` or `LISTING`, and the digest of a folder's entries.
Stamp = tuple[int, int]
Entries = dict[str, Stamp]  # by path below the folder

MISSING: Stamp = -1, 0
TREE, LISTING = -2, -3  # a folder's files at any depth, and its names
FOLDER: Stamp = -4, 0
_SPECIAL: Stamp = -5, 0  # a pipe, socket or device, whose time means nothing

# The kinds of write, of which a later one overrules an earlier. An edit changes an input, and a
# change after it counts. An output is never checked, nor is anything in a folder that was moved.
# An unread folder is one that an item named and Python did not read: native code may be filling it.
EDIT, OUTPUT, MOVED_FOLDER, UNREAD_FOLDER = range(4)


class Write(NamedTuple):
    """A change that a node made to a file. A *session* is one call or resume, named by its time."""

    path: str
    kind: int
    session: int = 0  # only for an edit or an unread folder
    size_before: int = -1
    time_before: int = 0
    size_after: int = -1
    time_after: int = 0
    noted_at: int = 0  # 0 while it is only expected


_SYSTEM = *SYSTEM_FOLDERS, *LIBRARY_FOLDERS, PACKAGE_FOLDER
_IGNORED_NAMES = frozenset({"__pycache__", "site-packages", "dist-packages", ".flexiq_mp"})
_TEMPORARY_FILE = f"{os.sep}.flexiq-mp-"  # ours, where a file cannot be without a name
_STORE_SUFFIXES = "", "-wal", "-shm", "-journal", "-owners", "-blobs"


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    if stat.S_ISREG(status.st_mode):
        return status.st_size, status.st_mtime_ns
    return FOLDER if stat.S_ISDIR(status.st_mode) else _SPECIAL


class FileScope:
    """The files as a run sees them: from its working directory, and without those that never count.

    Paths are stored as they were spelled, so relative ones follow a project that has moved.
    """

    def __init__(self, cwd: str, store: str) -> None:
        self.cwd = cwd
        self._prefix = os.path.join(cwd, "")
        stores = (f"{self.absolute(store + suffix)}{os.sep}" for suffix in _STORE_SUFFIXES)
        self._ignored = (*map(os.path.normcase, _SYSTEM), *(stores if store else ()))

    def absolute(self, path: str) -> str:
        """Return the one spelling of a path, by which it is compared with others."""
        return absolute_path(self._prefix, path)

    def counts(self, path: str) -> bool:
        """Tell whether a change to this path, which `absolute` gave, can matter."""
        is_ignored = (path + os.sep).startswith(self._ignored) or _TEMPORARY_FILE in path
        return not is_ignored and _IGNORED_NAMES.isdisjoint(path.split(os.sep))

    def entries(self, folder: str, kind: int) -> Entries:
        """Read a folder as a `TREE` or a `LISTING`. Links to folders below it are not followed."""
        found: Entries = {}
        pending = [""]
        while pending:
            below = pending.pop()
            try:
                with os.scandir(os.path.join(folder, below)) as listing:
                    children = [each for each in listing if self.counts(normcase(each.path))]
            except OSError:
                continue
            for child in children:
                if kind == LISTING:
                    found[child.name] = 0, 0
                elif child.is_dir(follow_symlinks=False):
                    pending.append(f"{below}{child.name}/")
                else:
                    found[below + child.name] = stamp_of(child.path)
        return found


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a path that `FileScope.absolute` gave, the nearest first."""
    while path := path.rpartition(os.sep)[0]:
        yield path


def is_within(path: str, folder: str) -> bool:
    """Tell whether an absolute path is this folder, or lies below it."""
    return normcase(path + os.sep).startswith(normcase(folder + os.sep))


def encode_entries(entries: Entries) -> tuple[int, str]:
    """Return the digest of a folder's entries, and their JSON."""
    import hashlib
    import json

    text = json.dumps(entries, sort_keys=True, separators=(",", ":"))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest()), text
