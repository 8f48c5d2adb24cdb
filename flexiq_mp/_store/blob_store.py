"""Keeps the payloads that are too large for a store's rows.

A blob has a file of its own. Blocks of middling size are appended to shared files, called *packs*:
in SQLite each byte would be written twice, page by page, at four times the cost. Each run has one
folder.

A large block is written to a nameless file on the store's disk by the process that pickles it, and
is only linked here. As with the write-ahead log, no commit waits for a sync: checkpoints do. If a
power cut takes a file whose commit survives, its checksum tells.

The two classes have the same methods, which `FileBlobStore` describes. Both are used under the
store's lock, but for `sync`.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

from flexiq_mp import _platform
from flexiq_mp._model.payloads import Payload
from flexiq_mp._platform.blobs import Blob
from flexiq_mp.errors import StoreError

PACK = "pack"  # A pack's name is this, a serial number, and random digits.
_MAX_PACK_SIZE = 64 << 20  # A pack is deleted only with its last payload.
_MAX_IN_MEMORY = 24 << 20


class Place(NamedTuple):
    """The range of a pack that holds one payload."""

    name: str
    offset: int
    size: int


def _new_name(folder: str, prefix: str = "") -> str:
    return f"{folder}/{prefix}{os.urandom(8).hex()}"


class TempBlobStore:
    """The blob store of a temporary store. It holds nameless files, and blocks in memory."""

    is_durable = False
    worth_packing = 16 << 10

    def __init__(self) -> None:
        self._blobs: dict[str, Blob] = {}
        self._blocks: dict[str, bytes] = {}
        self._room = _MAX_IN_MEMORY

    def put(self, folder: str, payload: Payload) -> str:
        assert payload.blob
        name = _new_name(folder)
        self._blobs[name] = payload.blob
        return name

    def get(self, name: str) -> Blob:
        return self._blobs[name]

    def pack(self, folder: str, last: Place | None, contents: Sequence[bytes]) -> list[Place]:
        """Keep as many blocks as there is room for. The rest go in rows, which spill to disk."""
        places = []
        for data in contents:
            if len(data) > self._room:
                break
            places.append(Place(name := _new_name(folder), 0, len(data)))
            self._blocks[name] = data
            self._room -= len(data)
        return places

    def unpack(self, place: Place) -> bytes:
        return self._blocks[place.name]

    def damage(self, name: str, size: int) -> str:
        """Report no damage, as nobody else can reach these files."""
        return ""

    def sync(self) -> None:
        """Do nothing, as nothing outlives the process."""

    def raise_sync_error(self) -> None:
        """Do nothing, as nothing is synced."""

    def rollback(self, name: str, offset: int) -> None:
        self.remove_dropped([name])

    def remove_dropped(self, names: Collection[str]) -> None:
        for name in names:
            self._blobs.pop(name, None)
            self._room += len(self._blocks.pop(name, b""))

    def sweep(self, folder: str, keep: Collection[str]) -> None:
        """Do nothing, as no earlier process can have left a file here."""

    def folders(self) -> set[str]:
        return set()

    def folder_path(self, folder: str) -> str:
        return ""

    def nearest_folder(self) -> str:
        return ""


class FileBlobStore:
    """The blob store of a durable store: files in its `-blobs` folder.

    Bytes that a commit refers to never change.
    """

    is_durable = True
    worth_packing = 256 << 10  # Fewer bytes do not repay a file.

    def __init__(self, database: str) -> None:
        self._database = database
        self._root = f"{database}-blobs"
        # A path is added after its write, so that a sync on another thread cannot miss that write.
        self._unsynced: set[str] = set()
        self._sync_lock = threading.Lock()
        self._sync_error: OSError | None = None

    def put(self, folder: str, payload: Payload) -> str:
        """Link a payload's blob or else copy it, and return the new name."""
        assert payload.blob
        directory, name = self._make_folder(folder), _new_name(folder)
        path = self._path(name)
        is_linked = payload.is_linkable and payload.blob.link(path)
        if not is_linked:
            payload.blob.save(path)
        self._unsynced.update([directory] if is_linked and payload.is_synced else [directory, path])
        return name

    def get(self, name: str) -> Blob:
        return Blob.at(self._path(name))

    def pack(self, folder: str, last: Place | None, contents: Sequence[bytes]) -> list[Place]:
        """Append after `last`, the folder's latest packed payload, or start the next pack."""
        if last and self._has_room_after(last):
            name, end = last.name, last.offset + last.size
        else:
            self._make_folder(folder)
            number = int(last.name.partition(PACK)[2][:8], 16) + 1 if last else 0
            name, end = _new_name(folder, f"{PACK}{number:08x}"), 0
        path = self._path(name)
        try:
            with open(path, "ab", opener=_platform.open_private) as file:
                file.writelines(contents)
        except OSError:
            self.rollback(name, end)
            raise
        self._unsynced.update([path] if end else [path, os.path.dirname(path)])
        sizes = [*map(len, contents)]
        return [*map(Place, repeat(name), accumulate(sizes, initial=end), sizes)]

    def unpack(self, place: Place) -> bytes:
        with open(self._path(place.name), "rb", buffering=0) as file:
            return _platform.read_at(file.fileno(), place.size, place.offset)

    def damage(self, name: str, size: int) -> str:
        """Say what is wrong with a file that should have `size` bytes or more, or return ""."""
        path = self._path(name)
        try:
            return f"{path} was cut short" if os.path.getsize(path) < size else ""
        except FileNotFoundError:
            return f"{path} is missing (was the store copied without its -blobs folder?)"

    def sync(self) -> None:
        """Put new files and their names on disk. Any thread may. See `raise_sync_error`."""
        with self._sync_lock:
            for path in self._unsynced.copy():
                self._unsynced.discard(path)
                try:
                    _platform.sync_path(path)
                except FileNotFoundError:
                    pass  # It was dropped, or its transaction failed.
                except OSError as error:
                    if error.errno is None:
                        raise  # It came from the caller's signal handler.
                    self._sync_error = error

    def raise_sync_error(self) -> None:
        """Raise the error of a sync that has failed since the last call, if any."""
        if error := self._sync_error:
            self._sync_error = None
            raise error

    def rollback(self, name: str, offset: int) -> None:
        """Undo a write whose transaction failed, which gives a full disk its room back."""
        with contextlib.suppress(OSError):
            if offset:
                os.truncate(self._path(name), offset)
            else:
                os.unlink(self._path(name))

    def remove_dropped(self, names: Collection[str]) -> None:
        """Remove files that no row names, once a power cut can no longer bring such rows back."""
        wal = f"{self._database}-wal"
        self.sync()  # The files that replace them go first.
        try:
            # Without a WAL, what commits is the removal of the journal from its folder.
            _platform.sync_path(wal if os.path.exists(wal) else os.path.dirname(wal))
        except OSError:
            return  # A later sweep finds them.
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(self._path(name))

    def sweep(self, folder: str, keep: Collection[str]) -> None:
        """Remove the files that no row names, such as those of a commit that never came."""
        with contextlib.suppress(OSError):
            names = [f"{folder}/{entry}" for entry in os.listdir(self._path(folder))]
            if strays := [name for name in names if name not in keep]:
                self.remove_dropped(strays)
            os.rmdir(self._path(folder))  # if that emptied it

    def folders(self) -> set[str]:
        return set(os.listdir(self._root)) if os.path.isdir(self._root) else set()

    def folder_path(self, folder: str) -> str:
        return self._path(folder)

    def nearest_folder(self) -> str:
        """Return a folder that exists, on the disk where this store's files are or will be."""
        return self._root if os.path.isdir(self._root) else os.path.dirname(self._root)

    def _make_folder(self, folder: str) -> str:
        """Create a run's folder if need be, and return its path."""
        path = self._path(folder)
        for each in () if os.path.isdir(path) else (self._root, path):
            if not os.path.isdir(each):
                os.makedirs(each, 0o700, exist_ok=True)
                self._unsynced.add(os.path.dirname(each))
        return path

    def _has_room_after(self, last: Place) -> bool:
        """Tell whether the pack of `last` can be appended to.

        A pack that does not end with `last` has lost bytes, or has some from a commit that never
        came.
        """
        path, end = self._path(last.name), last.offset + last.size
        return end < _MAX_PACK_SIZE and os.path.isfile(path) and os.path.getsize(path) == end

    def _path(self, name: str) -> str:
        # Deleting a run in somebody else's store must not reach outside that store.
        if not all(part.isalnum() for part in name.split("/")):
            raise StoreError(f"the store is damaged: {name!r} is no name of a blob")
        return os.path.join(self._root, name.replace("/", os.sep))
