"""Where a store keeps the blobs that its rows name."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from flexiq_mp.blobs import Blob
from flexiq_mp.errors import StoreError


def _new_name(folder: str) -> str:
    return f"{folder}/{os.urandom(8).hex()}"


class LooseShelf:
    """A throw-away store's blobs stay the unlinked files that they are."""

    def __init__(self) -> None:
        self._blobs: dict[str, Blob] = {}

    def put(self, folder: str, blob: Blob) -> str:
        name = _new_name(folder)
        self._blobs[name] = blob
        return name

    def get(self, name: str) -> Blob:
        return self._blobs[name]

    def remove(self, name: str) -> None:
        self._blobs.pop(name, None)

    def sweep(self, folder: str, keep: Collection[str]) -> None:
        """Nothing outlives the process, so nothing can be left over."""

    def folders(self) -> set[str]:
        return set()


class FileShelf:
    """A durable store's blobs are files, each synced before the commit that names it."""

    def __init__(self, root: str) -> None:
        self._root = root

    def put(self, folder: str, blob: Blob) -> str:
        directory = self._path(folder)
        for each in (self._root, directory):
            if not os.path.isdir(each):
                os.makedirs(each, 0o700, exist_ok=True)
                _sync(os.path.dirname(each))
        name = _new_name(folder)
        try:
            blob.save(self._path(name))
        except OSError:
            self.remove(name)
            raise
        _sync(directory)
        return name

    def get(self, name: str) -> Blob:
        if not os.path.isfile(path := self._path(name)):
            raise StoreError(f"{path} is missing: a store and its -blobs folder belong together")
        return Blob.at(path)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(name))

    def sweep(self, folder: str, keep: Collection[str]) -> None:
        """Remove the files that no row names, such as those of a commit that never came."""
        with contextlib.suppress(OSError):
            for entry in os.listdir(self._path(folder)):
                if (name := f"{folder}/{entry}") not in keep:
                    self.remove(name)
            os.rmdir(self._path(folder))  # if that emptied it

    def folders(self) -> set[str]:
        return set(os.listdir(self._root)) if os.path.isdir(self._root) else set()

    def _path(self, name: str) -> str:
        # Deleting a run in somebody else's store must not reach outside that store.
        if not all(part.isalnum() for part in name.split("/")):
            raise StoreError(f"the store is damaged: {name!r} is no name of a blob")
        return os.path.join(self._root, name)


def _sync(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
