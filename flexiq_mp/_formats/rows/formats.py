"""The formats of rows, their suffixes and their options. A format is imported when it is used."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from flexiq_mp._formats.files.contracts import RowFormat
from flexiq_mp._formats.files.suffixes import other_format_of, split_name
from flexiq_mp._formats.rows import checks
from flexiq_mp._model.options import check_choice, checked_path
from flexiq_mp.errors import CsvError, MissingExtraError, OptionError, RowsError

if TYPE_CHECKING:
    from flexiq_mp._formats.parquet.format import ParquetFormat


class Format(NamedTuple):
    """An entry in the table of formats."""

    title: str
    suffixes: tuple[str, ...]
    load: Callable[[], RowFormat]
    options: tuple[str, ...]  # those that it takes, apart from `_COMMON`
    error: type[RowsError] = RowsError
    input_suffixes: tuple[str, ...] = ()  # further ones, which a target may not have
    has_types: bool = False  # whether its files say what type each column has


def _csv(delimiter: str) -> RowFormat:
    from flexiq_mp._formats.csv.format import CsvFormat

    return CsvFormat(delimiter)


def _json_lines() -> RowFormat:
    from flexiq_mp._formats.jsonl.format import JsonLinesFormat

    return JsonLinesFormat()


def _parquet() -> ParquetFormat:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError as error:
        raise MissingExtraError('Parquet needs: pip install "flexiq-mp[parquet]"') from error
    from flexiq_mp._formats.parquet.format import ParquetFormat

    return ParquetFormat()


_COMMON = "format", "usecols", "target_format", "rejects"
_OF_CSV = (
    *("delimiter", "encoding", "skip_rows", "header", "trim", "quoting"),
    *("columns", "escape_formulas"),
)
FORMATS = {
    "csv": Format("CSV", (".csv",), partial(_csv, ","), _OF_CSV, CsvError),
    "tsv": Format("TSV", (".tsv",), partial(_csv, "\t"), _OF_CSV, CsvError, (".tab",)),
    "jsonl": Format(
        "JSON Lines", (".jsonl", ".ndjson"), _json_lines, ("encoding",), RowsError, (".json",)
    ),
    "parquet": Format(
        "Parquet", (".parquet", ".parq", ".pq"), _parquet, ("columns", "schema"), has_types=True
    ),
}


class Option(NamedTuple):
    """`check` takes the option's name and a value, and returns that value as plain JSON."""

    default: Any
    check: Callable[[str, Any], Any]


def _checked_format(option: str, value: Any) -> Any:
    check_choice(option, value, tuple(FORMATS))
    return value


READING = {
    "delimiter": Option(None, checks.checked_delimiter),
    "encoding": Option("utf-8-sig", checks.checked_encoding),
    "skip_rows": Option(None, checks.checked_skip_rows),
    "header": Option(True, checks.checked_header),
    "trim": Option(True, checks.checked_flag),
    "quoting": Option(True, checks.checked_flag),
    "usecols": Option(None, checks.checked_names),
    "format": Option(None, _checked_format),
}
WRITING = {
    "columns": Option(None, checks.checked_names),
    "rejects": Option(None, checked_path),
    "escape_formulas": Option(True, checks.checked_flag),
    "target_format": Option(None, _checked_format),
    "schema": Option(None, lambda option, value: _parquet().checked_schema(option, value)),
}


def take_options(given: dict[str, Any], known: Mapping[str, Option]) -> dict[str, Any]:
    """Take the known options out of `given`, checked, and with the defaults of all others."""
    values = {name: given.pop(name, option.default) for name, option in known.items()}
    return {
        name: value if value is known[name].default else known[name].check(name, value)
        for name, value in values.items()
    }


def with_defaults(job: Mapping[str, Any]) -> dict[str, Any]:
    return {name: option.default for name, option in (READING | WRITING).items()} | dict(job)


def refuse_unused(job: Mapping[str, Any], known: Mapping[str, Option], used: Iterable[str]) -> None:
    """Raise if an option was given that none of these formats takes."""
    formats = [FORMATS[name] for name in dict.fromkeys(used)]
    taken = {*_COMMON, *(name for each in formats for name in each.options)}
    for name in known.keys() - taken if formats else ():
        if job[name] != known[name].default:
            raise OptionError(f"{name} does not apply to {formats[0].title}")


def format_of_suffix(path: str) -> str | None:
    """Return the name of the format that a source of this name has."""
    suffix = split_name(path)[1].lower()
    names = (
        name for name, each in FORMATS.items() if suffix in each.suffixes + each.input_suffixes
    )
    return next(names, None)


def source_format(path: str, given: str | None) -> str:
    """Return the name of the format in which to read a file."""
    if name := given or format_of_suffix(path):
        return name
    if os.path.isdir(path):
        pattern = os.path.join(path, "*.csv")
        raise RowsError(f"{path} is a folder. To read its files, give a pattern such as {pattern}")
    raise RowsError(
        f"Cannot tell the format of {'standard input' if path == '-' else path} from its name. "
        f"Give format= (--format): one of {', '.join(map(repr, FORMATS))}."
    )


def target_format(path: str, given: str | None, usual: str) -> str:
    """Return the name of the format to write. It is `usual` if nothing else names one."""
    suffix = split_name(path)[1].lower()
    named = next((name for name, each in FORMATS.items() if suffix in each.suffixes), None)
    chosen = given or named or usual
    if chosen != named and (named or other_format_of(path)):
        suffixes = ", ".join(each.suffixes[0] for each in FORMATS.values())
        raise FORMATS[chosen].error(
            f"Cannot write {path}: it would be {FORMATS[chosen].title}, not {suffix}. Give a name "
            f"that ends in one of {suffixes}. Add .gz, .bz2 or .xz to compress text."
        )
    return chosen
