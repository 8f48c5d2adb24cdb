"""Defines `Rows`, the lazy iterable that `fq.rows` returns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from flexiq_mp._formats.files.contracts import Options, PackedRows, scan_here
from flexiq_mp._formats.rows import formats
from flexiq_mp._formats.rows.inputs import Inputs
from flexiq_mp._pickling.packed import PackedIterable
from flexiq_mp.stored import stored_name

_BUILT_AT_ONCE = 256


@stored_name
class Rows(PackedIterable):
    """The rows of some files. Each iteration finds and opens them anew."""

    def __init__(self, source: str | list[str], options: Options) -> None:
        self._source = source
        self._options = options

    def open(self) -> Inputs:
        return Inputs(self._source, formats.with_defaults(self._options))

    def packed(self) -> Iterator[PackedRows]:
        with closing(self.open()) as inputs:
            for _, piece in inputs.pieces(scan_here):
                yield piece.unpacked()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with closing(self.open()) as inputs:
            for number, piece in inputs.pieces(scan_here):
                rows = piece.unpacked()
                for start in range(0, len(rows), _BUILT_AT_ONCE):
                    built, errors = rows[start : start + _BUILT_AT_ONCE].build_each()
                    yield from built[: min(errors)] if errors else built
                    if errors:
                        error, line = errors[min(errors)], rows.offsets()[start + min(errors)]
                        place = f"{inputs.names[number]}, {rows.unit} {piece.line + line}"
                        error.args = (f"{place}: {error}",)
                        raise error

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"flexiq_mp.rows({self._source!r}{options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._source, self._options)
