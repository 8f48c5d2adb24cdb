"""Writes CSV in the caller: appends the workers' lines in order, and counts them."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from typing import Self

from flexiq_mp._formats.csv import checks
from flexiq_mp._formats.csv.formatting import format_header, quote_lone_cells
from flexiq_mp._formats.csv.outputs import (
    RULES,
    Output,
    decode_meta,
    encode_options,
    reformatted,
    unknown_keys_error,
    written_cell,
)
from flexiq_mp._formats.csv.reading import CsvReader
from flexiq_mp._formats.csv.rejects import RejectsWriter, default_rejects_path, remove_stale
from flexiq_mp._formats.files.output import FileInUseError, Target, is_source, is_stream
from flexiq_mp._formats.files.suffixes import delimiter_for, other_format_of
from flexiq_mp._model.html import ShownAsHtml
from flexiq_mp._model.options import StrPath, checked_path
from flexiq_mp.errors import CsvError
from flexiq_mp.stored import public


@public
@dataclass(frozen=True)
class CsvReport(ShownAsHtml):
    """A report counts what became of a file's rows. `map_csv` returns one.

    Attributes:
        rows_read: Input rows, with the rejected ones and without the blank ones.
        rows_written: Output rows, without the header.
        rows_rejected: Input rows that failed.
        rows_blank: Rows below the header that were skipped because every cell is empty.
        rows_padded: Short rows that were filled with "" and did not fail.
        rejects: The path of the file of rejected rows, or None if there are none.

    Example:
        with open("in.csv", "w") as file:
            print("a,b", "1,2", ",", "3,4", sep="\\n", file=file)
        report = fq.map_csv(dict, "in.csv", "out.csv")
        assert (report.rows_read, report.rows_written, report.rows_blank) == (2, 2, 1)
    """

    rows_read: int = 0
    rows_written: int = 0
    rows_rejected: int = 0
    rows_blank: int = 0
    rows_padded: int = 0
    rejects: str | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        counts = [
            f"{name}={count}"
            for name, count in vars(self).items()
            if name != "rejects" and (count or name in ("rows_read", "rows_written"))
        ]
        return f"CsvReport({', '.join(counts)})"


class CsvWriter:
    """Writes the outputs of `RowTask(fn, reader.layout, writer.style)` to `target`.

    `target` is a path, or `"-"` for standard output. No file changes before `commit`. With
    `collect`, failed rows may be given to `reject`.
    """

    def __init__(
        self,
        target: StrPath,
        reader: CsvReader,
        *,
        columns: Sequence[str] | None = None,
        rejects: StrPath | None = None,
        escape_formulas: bool = True,
        collect: bool = False,
    ) -> None:
        path = checked_path("target", target)
        self.style = encode_options(
            delimiter=delimiter_for(path),
            columns=None if columns is None else checks.checked_names("columns", columns),
            escape=checks.checked_flag("escape_formulas", escape_formulas),
        )
        self.rejects_path = checked_path(
            "rejects", default_rejects_path(path) if rejects is None else rejects
        )
        # Nothing tells one stream's job from another's, so an existing file is not taken for ours.
        is_ours = rejects is not None or not is_stream(path)
        self.numbers_rejects = not is_ours
        _refuse_bad_paths(path, self.rejects_path if collect and is_ours else None, reader)
        is_ours = is_ours and not is_source(self.rejects_path, reader.status)
        is_ours = is_ours and not _is_same_place(path, self.rejects_path)
        self._stale = os.path.abspath(self.rejects_path) if is_ours else None
        self._counts: Counter[str] = Counter()
        self._columns: tuple[str, ...] = ()
        self._target = Target(path)
        self._rejects = None
        try:
            self._rejects = RejectsWriter(self.rejects_path, reader.layout) if collect else None
            self._start(self.style["columns"] or ())
        except BaseException:
            self.close()
            raise

    @property
    def report(self) -> CsvReport:
        counts = self._counts
        return CsvReport(
            rows_read=counts["read"] + counts["rejected"],
            rows_written=counts["written"],
            rows_rejected=counts["rejected"],
            rows_blank=counts["blank"],
            rows_padded=counts["padded"],
        )

    @property
    def cells_escaped(self) -> int:
        return self._counts["escaped"]

    def write(self, outputs: Sequence[Output]) -> list[tuple[int, CsvError]]:
        """Append the next outputs, and return the position and error of each with an unknown key.

        Those are neither written nor counted: pass them to `reject`, or give up.
        """
        errors: dict[str, CsvError] = {}
        arrangers: dict[str, Callable[[bytes], bytes]] = {}
        metas = [meta for meta, _ in outputs]
        is_uniform = metas and metas.count(metas[0]) == len(metas)
        counts = {metas[0]: len(metas)} if is_uniform else Counter(metas)
        if any(decode_meta(encoded).rules != RULES for encoded in counts):
            return self.write([reformatted(output, self.style) for output in outputs])
        for encoded, count in counts.items():
            meta = decode_meta(encoded)
            if not self._columns:
                self._start(meta.keys)
            if meta.written and meta.keys != self._columns:
                if error := unknown_keys_error(meta.keys, self._columns):
                    errors[encoded] = error
                    continue
                arrangers[encoded] = _arranger(meta.keys, self._columns, self.style["delimiter"])
            for name in ("read", "written", "blank", "padded", "escaped"):
                self._counts[name] += getattr(meta, name) * count
        if not errors and not arrangers:
            self._append([text for _, text in outputs])
            return []
        lines = [
            arrangers[meta](text) if meta in arrangers else text
            for meta, text in outputs
            if meta not in errors
        ]
        self._append(lines)
        return [(at, errors[meta]) for at, (meta, _) in enumerate(outputs) if meta in errors]

    def reject(self, record: str, line: int, reason: str) -> None:
        """Add a failed row to the rejects. Give them in input order."""
        assert self._rejects is not None, "needs collect=True"
        self._rejects.add(record, line, reason)
        self._counts["rejected"] += 1

    def commit(self) -> CsvReport:
        """Put the files in place. The target comes last, so its presence means a whole run."""
        try:
            self._commit_rejects()
        except FileInUseError:
            self._target.commit()  # The run is whole, and its work must not be lost.
            raise
        self._target.commit()
        return self.report

    def _commit_rejects(self) -> None:
        if self._rejects and self._counts["rejected"]:
            if self.numbers_rejects:
                self.rejects_path = self._rejects.commit_under_free_name()
            else:
                self._rejects.commit()
        elif self._stale and self.rejects_path != "-":
            remove_stale(self._stale)

    def close(self) -> None:
        self._target.close()
        if self._rejects:
            self._rejects.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _append(self, lines: list[bytes]) -> None:
        data = b"".join(lines)
        self._target.write(quote_lone_cells(data) if len(self._columns) == 1 else data)

    def _start(self, columns: Sequence[str]) -> None:
        """Fix the output's columns and write the header, unless `columns` is empty."""
        if not columns:
            return
        self._columns = tuple(columns)
        line, escaped = format_header(
            columns, self.style["delimiter"], self.style["escape_formulas"]
        )
        self._counts["escaped"] += escaped
        self._target.write(line.encode())


def _refuse_bad_paths(target: str, rejects: str | None, reader: CsvReader) -> None:
    for option, path in (("target", target), ("rejects", rejects)):
        if path and (suffix := other_format_of(path)):
            raise CsvError(
                f"Cannot write {path}: the {option} would be CSV text, not {suffix}. Give a name "
                "that ends in .csv or .tsv, with .gz, .bz2 or .xz added to compress it."
            )
        if path and is_source(path, reader.status):
            raise CsvError(f"The {option} {path} is the source. Give another path as {option}.")
    if rejects and _is_same_place(target, rejects) and target != os.devnull:
        raise CsvError(f"The target and the rejects are both {target}. Give two paths.")


def _is_same_place(first: str, second: str) -> bool:
    return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))


@lru_cache(maxsize=1024)
def _arranger(
    keys: tuple[str, ...], columns: tuple[str, ...], delimiter: str
) -> Callable[[bytes], bytes]:
    """Make a function that moves formatted cells from the order of `keys` to that of `columns`."""
    mark, width = delimiter.encode(), len(keys)
    find_cells = re.compile(written_cell(delimiter).encode()).findall
    positions = {key: position for position, key in enumerate(keys)}
    # A column that the result lacks takes an empty cell, which is added at the end.
    pick = itemgetter(*[positions.get(column, -1) for column in columns])

    def arrange(text: bytes) -> bytes:
        cells = find_cells(text) if b'"' in text else text.replace(b"\n", mark).split(mark)[:-1]
        if len(cells) == width:
            cells.append(b"")
            return mark.join(pick(cells)) + b"\n"
        starts = range(0, len(cells), width)
        return b"".join([mark.join(pick([*cells[at : at + width], b""])) + b"\n" for at in starts])

    return arrange
