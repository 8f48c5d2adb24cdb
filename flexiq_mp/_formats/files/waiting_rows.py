"""Holds rejected rows until all their columns are known."""

import pickle
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

_MAX_BYTES_IN_MEMORY = 1 << 20


class WaitingRows:
    """A list of rows that spills to a temporary file. Add all the rows, then iterate."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._count = 0

    def add(self, row: Mapping[str, Any]) -> None:
        pickle.dump(row, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()
