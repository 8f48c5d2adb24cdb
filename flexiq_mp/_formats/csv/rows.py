"""Defines the row that a user's function gets, and how a record becomes one."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NotRequired, TypedDict

from flexiq_mp._formats.csv.syntax import Splitter, Syntax
from flexiq_mp._formats.files.text_rows import TextRows
from flexiq_mp.errors import CsvError
from flexiq_mp.stored import stored_name


class Layout(TypedDict):
    """A layout is all that is needed to turn a record into a row. It is plain JSON."""

    delimiter: str
    trim: bool
    columns: list[str]
    usecols: NotRequired[list[str]]
    keeps_blanks: NotRequired[bool]  # In a run of format 1, a blank row is an item.


class Row(dict[str, str]):
    """A dict whose lookups ignore letter case when there is no exact match."""

    __slots__ = ()

    def __missing__(self, key: str) -> str:
        name = _name_like(key, tuple(self))
        if name is None:
            raise KeyError(f"no column {key!r}; the columns are {listed(self)}")
        return self[name]

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key) or _name_like(key, tuple(self)) is not None

    def get(self, key: str, default: Any = None, /) -> Any:
        name = key if dict.__contains__(self, key) else _name_like(key, tuple(self))
        return default if name is None else self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        # As a plain dict, a stored row names no class of ours.
        return dict, (), None, None, iter(self.items())


@stored_name
class CsvRows(TextRows):
    """Records in which `cutting` has settled any stray quotes."""

    __slots__ = ()

    layout: Any  # a `Layout`

    def build(self) -> list[Any]:
        columns = self.layout["columns"]
        width, places = len(columns), places_of(self.layout)
        all_cells = Syntax(self.layout["delimiter"], self.layout["trim"]).split_all(self.records)
        # Filling a copy is faster than growing a dict from pairs.
        empty_row, rows = {name: "" for _, name in places}, []
        for cells in all_cells:
            if len(cells) != width:
                fit_cells(cells, width)
            row = Row(empty_row)
            for position, name in places:
                row[name] = cells[position]
            rows.append(row)
        return rows

    def shown(self, at: int) -> Row:
        columns = self.layout["columns"]
        return Row(zip(columns, self._cells(at) + [""] * len(columns), strict=False))

    def is_padded(self, at: int) -> bool:
        return len(self._cells(at)) < len(self.layout["columns"])

    def contents(self) -> Sequence[str]:
        # The fingerprint of a run of format 1 has the layout, and its items are bare records.
        return self.records if self.layout.get("keeps_blanks") else super().contents()

    def meaning(self) -> object:
        return [self.layout.get(name) for name in ("delimiter", "trim", "columns", "usecols")]

    def _cells(self, at: int) -> list[str]:
        return cell_splitter(self.layout)(self.records[at])


def places_of(layout: Layout) -> list[tuple[int, str]]:
    """Return the position and the name of each column that a row has."""
    positions = {name: position for position, name in enumerate(layout["columns"])}
    return [(positions[name], name) for name in layout.get("usecols", positions)]


def columns_named(names: Sequence[str], columns: Sequence[str], file: str) -> list[str]:
    """Return the columns that `usecols` names, in any letter case."""
    found = [name if name in columns else _name_like(name, tuple(columns)) for name in names]
    if missing := [name for name, column in zip(names, found, strict=True) if column is None]:
        raise CsvError(f"{file} has no column {listed(missing)}; it has {listed(columns)}.")
    return list(dict.fromkeys(filter(None, found)))


def cell_splitter(layout: Layout) -> Splitter:
    return Syntax(layout["delimiter"], layout["trim"]).cell_splitter()


def fit_cells(cells: list[str], width: int) -> None:
    """Give a row `width` cells, or raise if it has more values."""
    cells += [""] * (width - len(cells))
    if any(map(str.strip, cells[width:])):
        raise CsvError(
            f"the row has {len(cells)} values for {width} column{'s' if width != 1 else ''}; "
            f"left over: {listed(cells[width:])}"
        )
    del cells[width:]


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names))


@lru_cache(maxsize=1024)
def _name_like(key: object, names: tuple[object, ...]) -> str | None:
    """Find the first name that equals `key` but for letter case."""
    if not isinstance(key, str):
        return None
    folded = key.casefold()
    return next((n for n in names if isinstance(n, str) and n.casefold() == folded), None)
