"""Reads the text of a file or of standard input, and explains read errors in the user's terms."""

import codecs
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flexiq_mp._formats.files.compression import damage_errors, open_compressed
from flexiq_mp._formats.files.contracts import check_unchanged, stamp_of
from flexiq_mp._formats.files.ranges import PlainFile
from flexiq_mp._formats.files.suffixes import absolute_path, compression_of
from flexiq_mp._platform import bytes_in_pipe, is_readable
from flexiq_mp.errors import RowsError

# Zip (.xlsx, .ods) and OLE (.xls). The name proves nothing: many exports named .xls are text.
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
COMPRESSED_SIGNATURES = (b"\x1f\x8b", b"BZh91AY&SY", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd")
OTHER_SIGNATURES = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow"}
MAX_BYTES_PER_CHARACTER = 4
# Codecs without a state, in which the byte of a line end is never part of another character.
_PLAIN_CODECS = "utf-8", "ascii", "iso8859-", "cp125"


class InputFile:
    """Reads a path once, or standard input for `"-"`. Line ends are left as they are.

    `kind` names the format in messages, and `error` is what to raise. `errors` is as for `open`.
    """

    def __init__(
        self, path: str, encoding: str, kind: str, error: type[RowsError], errors: str = "strict"
    ) -> None:
        self.name = "standard input" if path == "-" else path
        self.error = error
        self._kind, self._errors = kind, errors
        self._encoding = encoding
        self._compression = compression_of(path)
        with self.as_read_errors():
            file = (sys.stdin.fileno() if sys.stdin else 0) if path == "-" else path
            self.binary = open(file, "rb", closefd=path != "-")  # noqa: SIM115
        self.status = os.fstat(self.binary.fileno())
        self._is_file = stat.S_ISREG(self.status.st_mode)
        self._is_pipe = stat.S_ISFIFO(self.status.st_mode) or stat.S_ISSOCK(self.status.st_mode)
        plain: Any = self.binary
        if self._compression:
            plain = open_compressed(self.binary, self._compression, "rb")
        self._text = io.TextIOWrapper(plain, encoding, errors, newline="")
        self._codec = codecs.lookup(encoding).name
        is_plain = self._is_file and path != "-" and not self._compression
        self._path = absolute_path(path) if is_plain else None
        # The bytes that were given as text, while `plain_rest` may yet be asked for the others.
        self._given = 0 if is_plain and self._codec.startswith(_PLAIN_CODECS) else None

    def refuse_other_formats(self) -> None:
        """Raise if the first bytes are those of a known binary format."""
        with self.as_read_errors():
            start = self.binary.peek()
        if self._given is not None and self._codec == "utf-8-sig":
            self._given = len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8)
        if start.startswith(WORKBOOK_SIGNATURES):
            raise self.error(
                f"{self.name} is a spreadsheet workbook or an archive, not {self._kind} text. "
                "Save the sheet as CSV and give that file."
            )
        if start.startswith(COMPRESSED_SIGNATURES) and not self._compression:
            raise self.error(
                f"{self.name} is compressed. Decompress it, or if it is gzip, bzip2 or xz, give "
                "a file whose name ends in .gz, .bz2 or .xz."
            )
        for signature, kind in OTHER_SIGNATURES.items():
            if start.startswith(signature):
                raise self.error(f"{self.name} is {kind}, not {self._kind} text.")

    def read(self, size: int) -> str:
        with self.as_read_errors():
            text = self._text.read(size)
        if self._is_file and self.status.st_size:  # A file of /proc has no size, and no fixed time.
            check_unchanged(self.name, self.binary.fileno(), stamp_of(self.status))
        return text

    def read_line(self, limit: int) -> str:
        with self.as_read_errors():
            line = self._text.readline(limit)
        if self._given is not None:
            self._given += len(line.encode(self._codec.removesuffix("-sig"), self._errors))
        return line

    def plain_rest(self, min_size: int) -> PlainFile | None:
        """Describe what `read_line` has left, if that many bytes remain to be read by ranges."""
        first, self._given, size = self._given, None, self.status.st_size
        if first is None or self._path is None or size - first < min_size:
            return None
        codec, stamp = self._codec.removesuffix("-sig"), stamp_of(self.status)
        return PlainFile(self.name, self._path, stamp, codec, self._errors, first, size)

    def read_available(self, size: int) -> str:
        """Read up to `size` characters, waiting for one line at most. Empty means the end."""
        if self._is_file:
            return self.read(size)
        pieces = []
        while ready := min(size, self._waiting() // MAX_BYTES_PER_CHARACTER):
            pieces.append(self.read(ready))
            size -= ready
        return "".join(pieces) or self.read_line(size)

    def is_ready(self, within: float = 0) -> bool:
        """Whether more text, or the end, is there or arrives within so many seconds."""
        return self._is_file or is_readable(self.binary.fileno(), within)

    def fraction_read(self) -> float | None:
        if not self._is_file:
            return None
        if self.binary.closed or not self.status.st_size:
            return 1.0
        return min(1.0, self.binary.tell() / self.status.st_size)

    def close(self) -> None:
        self._text.close()
        self.binary.close()

    def _waiting(self) -> int:
        return bytes_in_pipe(self.binary.fileno()) if self._is_pipe else 0

    @contextmanager
    def as_read_errors(self) -> Iterator[None]:
        """Explain a failure to read or decode the file in the user's terms."""
        try:
            yield
        except UnicodeError as error:
            raise self.error(
                f"{self.name} is not {self._encoding} text ({getattr(error, 'reason', error)}). "
                'Give its encoding with encoding= (--encoding), such as "cp1252" or "utf-16".'
            ) from None
        except damage_errors(self._compression) as error:
            if os.path.isdir(self.name):
                raise self.error(f"{self.name} is a folder, not a {self._kind} file.") from None
            reason = getattr(error, "strerror", None) or error
            raise self.error(f"Cannot read {self.name}: {reason}.") from None
