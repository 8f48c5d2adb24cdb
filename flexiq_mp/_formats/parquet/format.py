"""Parquet as a `RowFormat`, with its `schema` option and its rejects."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

import pyarrow as pa

from flexiq_mp._formats.files.contracts import Options
from flexiq_mp._formats.files.output import Target
from flexiq_mp._formats.files.suffixes import compression_of
from flexiq_mp._formats.parquet.reading import Cursor, ParquetReader
from flexiq_mp._formats.parquet.spool import check_writable
from flexiq_mp._formats.parquet.writing import ParquetWriter
from flexiq_mp._formats.spilled_list import SpilledList
from flexiq_mp.errors import OptionError, RowsError

_REJECTS_AT_ONCE = 256


class ParquetFormat:
    """See `RowFormat`."""

    def open_reader(self, path: str, options: Options) -> ParquetReader:
        return ParquetReader(path, options["usecols"])

    def open_writer(self, target: Target, options: Options, types: Iterable[Any]) -> ParquetWriter:
        _refuse_compression(target)
        fixed, columns = pa.schema([]), options["columns"]
        if given := options["schema"]:
            fixed = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(given["arrow"])))
            if columns and (unknown := [name for name in fixed.names if name not in columns]):
                raise OptionError(f"schema has {unknown[0]!r}, which is not among the columns.")
            columns = columns or (fixed.names if given["is_whole"] else None)
        return ParquetWriter(target, types, fixed, columns)

    def open_rejects(
        self, target: Target, types: Iterable[Any], *, is_uniform: bool
    ) -> ParquetRejects:
        _refuse_compression(target)
        return ParquetRejects(target, types)

    def checked_schema(self, option: str, value: Any) -> dict[str, Any]:
        """Return an Arrow schema, or a dict of some columns' types, as plain JSON."""
        if not isinstance(value, pa.Schema | Mapping) or not len(value):
            raise OptionError(
                f"{option} must be a pyarrow.Schema, or a dict of columns' types, not {value!r}."
            )
        try:
            check_writable(schema := pa.schema(value))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise OptionError(f"{option} cannot be written as Parquet: {error}") from None
        if len(set(schema.names)) < len(schema):
            raise OptionError(f"{option} names a column more than once.")
        # pandas' metadata has the number of rows, so a new row would change the fingerprint.
        metadata = {key: each for key, each in (schema.metadata or {}).items() if key != b"pandas"}
        text = base64.b64encode(schema.with_metadata(metadata).serialize()).decode()
        return {"arrow": text, "is_whole": isinstance(value, pa.Schema)}


class ParquetRejects:
    """Writes failed rows with their source's types. A column that has no one type becomes text."""

    def __init__(self, target: Target, sources: Iterable[Cursor]) -> None:
        self._target, self._sources = target, sources
        self._waiting = SpilledList[dict[str, Any]]()

    def add(self, row: Mapping[str, Any]) -> None:
        self._waiting.add({_as_text(name): value for name, value in row.items()})

    def finish(self) -> None:
        sources, as_text = list(self._sources), set[str]()
        while True:
            with closing(ParquetWriter(self._target, sources, pa.schema([]), None)) as writer:
                rows = self._rows(as_text)
                while part := list(islice(rows, _REJECTS_AT_ONCE)):
                    if writer.write(part):
                        break
                else:
                    return writer.finish()
            as_text |= writer.misfit_columns

    def close(self) -> None:
        self._waiting.close()

    def _rows(self, as_text: set[str]) -> Iterator[dict[str, Any]]:
        for row in self._waiting:
            yield row | {name: _as_text(row[name]) for name in as_text if row.get(name) is not None}


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).encode(errors="backslashreplace").decode()


def _refuse_compression(target: Target) -> None:
    if suffix := compression_of(target.path):
        raise RowsError(
            f"Cannot write {target.path}: Parquet is compressed inside. Leave out {suffix}."
        )
