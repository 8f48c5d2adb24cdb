"""Defines `Packed`, a compact form of many values, such as the columns or the text of some rows."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeGuard

from flexiq_mp.stored import stored_name

_BUILT_AT_ONCE = 1_024


class Packed(Sequence[Any]):
    """A sequence that is pickled whole, alone in its payload, and builds its values on demand.

    So a block of rows passes through the caller without one object for each row. Readers may treat
    it as any other sequence. A subclass is part of the store's format: give it `stored_name`, and a
    `__reduce__` that covers only the values that `cut` has left.
    """

    __slots__ = ()

    may_name_files = False  # whether a run with an id looks for paths among the values

    def __len__(self) -> int:
        raise NotImplementedError

    def cut(self, start: int, stop: int) -> Self:
        """Return the values at these positions, still packed. It should copy little."""
        raise NotImplementedError

    def build(self) -> list[Any]:
        """Return fresh values. If that raises, each is built alone, and fails alone."""
        raise NotImplementedError

    def contents(self) -> Sequence[Any]:
        """Return what a rerun knows each value by."""
        return self.build()

    def stand_in(self, at: int) -> Any:
        """Return what to show for a value that cannot be built."""
        return self.cut(at, at + 1).contents()[0]

    def as_batch(self, following: Sequence[Self]) -> Any:
        """Return what a function with a `batch_size` gets for these values and the following."""
        return [value for piece in (self, *following) for value in piece.build()]

    def build_each(self) -> tuple[list[Any], dict[int, BaseException]]:
        """Return the values, with None for each that cannot be built, and those errors."""
        try:
            return self.build(), {}
        except Exception as error:
            if len(self) <= 1:
                return [None] * len(self), dict.fromkeys(range(len(self)), error)
        middle = len(self) // 2
        values, errors = self.cut(0, middle).build_each()
        more, later = self.cut(middle, len(self)).build_each()
        return values + more, errors | {middle + at: error for at, error in later.items()}

    def __getitem__(self, at: Any) -> Any:
        positions = range(len(self))[at]
        if isinstance(positions, int):
            return next(iter(self.cut(positions, positions + 1)))
        assert positions.step == 1
        return self.cut(positions.start, max(positions.start, positions.stop))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _BUILT_AT_ONCE):
            piece = self[start : start + _BUILT_AT_ONCE]
            values, errors = piece.build_each()
            for at in errors:
                values[at] = piece.stand_in(at)
            yield from values


class PackedIterable:
    """A lazy iterable that can also give its values packed, a bounded number at a time."""

    def packed(self) -> Iterator[Packed]:
        raise NotImplementedError


@stored_name
class Cells(list[Any]):
    """A list of users' objects inside a `Packed` or a column, each of which may fail alone.

    One that cannot be pickled or unpickled is read as a `LoadFailure`, on which `build` must raise.
    """

    __slots__ = ()


def is_packed(values: object) -> TypeGuard[Packed]:
    return Packed in type(values).__mro__  # several times quicker than an ABC's `isinstance`


def contents_of(values: Sequence[Any]) -> Sequence[Any]:
    """Return what a rerun compares of a block's values."""
    return values.contents() if is_packed(values) else values


def dicts_of(names: list[Any], columns: Sequence[Sequence[Any]], length: int) -> list[Any]:
    """Return a dict for each row of these columns."""
    if not columns:
        return [{} for _ in range(length)]
    # An interned key is found by identity.
    names = [sys.intern(name) if type(name) is str else name for name in names]
    return _dict_maker(len(names))(zip(*columns, strict=True), *names)


@functools.lru_cache(32)
def _dict_maker(width: int) -> Callable[..., list[Any]]:
    """Compile a function of rows and `width` keys. A dict display is thrice as quick as `zip`."""
    keys, cells = ("".join(f"{letter}{at}, " for at in range(width)) for letter in "kv")
    pairs = ", ".join(f"k{at}: v{at}" for at in range(width))
    return eval(f"lambda rows, {keys}: [{{{pairs}}} for {cells} in rows]")  # type: ignore[no-any-return]
