"""Reads the text of a file or of standard input, and explains read errors in the user's terms."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flexiq_mp._formats.files.compression import damage_errors, open_compressed
from flexiq_mp._formats.files.suffixes import compression_of
from flexiq_mp._platform import bytes_in_pipe, is_readable
from flexiq_mp.errors import CsvError

# Zip (.xlsx, .ods) and OLE (.xls). The name proves nothing: many exports named .xls are text.
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
COMPRESSED_SIGNATURES = (b"\x1f\x8b", b"BZh91AY&SY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
OTHER_SIGNATURES = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow"}
MAX_BYTES_PER_CHARACTER = 4


class InputFile:
    """Reads a path once, or standard input for `"-"`. Line ends are left as they are."""

    def __init__(self, path: str, encoding: str) -> None:
        self.name = "standard input" if path == "-" else path
        self._encoding = encoding
        self._compression = compression_of(path)
        with self._as_csv_errors():
            file = (sys.stdin.fileno() if sys.stdin else 0) if path == "-" else path
            self._bytes = open(file, "rb", closefd=path != "-")  # noqa: SIM115
        self.status = os.fstat(self._bytes.fileno())
        self._is_file = stat.S_ISREG(self.status.st_mode)
        self._is_pipe = stat.S_ISFIFO(self.status.st_mode) or stat.S_ISSOCK(self.status.st_mode)
        plain: Any = self._bytes
        if self._compression:
            plain = open_compressed(self._bytes, self._compression, "rb")
        self._text = io.TextIOWrapper(plain, encoding=encoding, newline="")

    def refuse_other_formats(self) -> None:
        """Raise `CsvError` if the first bytes are those of a known binary format."""
        with self._as_csv_errors():
            start = self._bytes.peek()
        if start.startswith(WORKBOOK_SIGNATURES):
            raise CsvError(
                f"{self.name} is a spreadsheet workbook or an archive, not CSV text. "
                "Save the sheet as CSV and give that file."
            )
        if start.startswith(COMPRESSED_SIGNATURES) and not self._compression:
            raise CsvError(
                f"{self.name} is compressed. Decompress it, or if it is gzip, bzip2 or xz, give "
                "a file whose name ends in .gz, .bz2 or .xz."
            )
        for signature, kind in OTHER_SIGNATURES.items():
            if start.startswith(signature):
                raise CsvError(f"{self.name} is {kind}, not CSV text.")

    def read(self, size: int) -> str:
        with self._as_csv_errors():
            return self._text.read(size)

    def read_line(self, limit: int) -> str:
        with self._as_csv_errors():
            return self._text.readline(limit)

    def read_available(self, size: int) -> str:
        """Read up to `size` characters, waiting for one line at most. Empty means the end."""
        if self._is_file:
            return self.read(size)
        pieces = []
        while ready := min(size, self._bytes_waiting() // MAX_BYTES_PER_CHARACTER):
            pieces.append(self.read(ready))
            size -= ready
        return "".join(pieces) or self.read_line(size)

    def is_ready(self, within: float = 0) -> bool:
        """Whether more text, or the end, is there or arrives within so many seconds."""
        return self._is_file or is_readable(self._bytes.fileno(), within)

    def fraction_read(self) -> float | None:
        if not self._is_file:
            return None
        if self._bytes.closed or not self.status.st_size:
            return 1.0
        return min(1.0, self._bytes.tell() / self.status.st_size)

    def close(self) -> None:
        self._text.close()
        self._bytes.close()

    def _bytes_waiting(self) -> int:
        return bytes_in_pipe(self._bytes.fileno()) if self._is_pipe else 0

    @contextmanager
    def _as_csv_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise CsvError(
                f"{self.name} is not {self._encoding} text ({getattr(error, 'reason', error)}). "
                'Give its encoding with encoding= (--encoding), such as "cp1252" or "utf-16".'
            ) from None
        except damage_errors(self._compression) as error:
            if os.path.isdir(self.name):
                raise CsvError(f"{self.name} is a folder, not a CSV file.") from None
            reason = getattr(error, "strerror", None) or error
            raise CsvError(f"Cannot read {self.name}: {reason}.") from None
