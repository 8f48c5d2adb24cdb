"""Holds values that must wait, such as rejected rows until all their columns are known."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def __del__(self) -> None:
        """Leave the inner file to close itself. The base's fails if Ctrl-C cut `__init__` short."""


class SpilledList(Generic[T]):
    """A list that spills to a temporary file. Add all the values, then iterate."""

    def __init__(self, max_bytes_in_memory: int = 1 << 20) -> None:
        self._file = _Spool(max_bytes_in_memory)
        self._count = 0

    def add(self, value: T) -> None:
        pickle.dump(value, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()
