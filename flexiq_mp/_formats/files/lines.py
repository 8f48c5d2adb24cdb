"""Defines `Lines`, the packed form of the text that a worker has made of some rows' results."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from pickle import PickleBuffer
from typing import Any, Self

from flexiq_mp._pickling.packed import Packed
from flexiq_mp.stored import stored_name

_OFFSET_BYTES = 4
MAX_LABELS = 256


@stored_name
class Lines(Packed):
    """Results as one buffer. Each value is a label, which is its writer's affair, and bytes.

    Value `n` has the label `labels[kinds[n]]`, and the bytes from `bounds[n]` to `bounds[n + 1]`.
    """

    __slots__ = ("_bounds", "_data", "_kinds", "_labels")

    def __init__(self, data: Any, bounds: array[int], labels: Sequence[Any], kinds: bytes) -> None:
        self._data = memoryview(data)
        self._bounds = bounds
        self._labels = labels
        self._kinds = kinds

    @classmethod
    def of_outputs(cls, outputs: list[Any], gap: tuple[Hashable, bytes]) -> Self | None:
        """Pack values, with `gap` for each None, unless they have too many labels or bytes."""
        if not all(outputs):
            outputs = [output or gap for output in outputs]
        labels, texts = list(map(itemgetter(0), outputs)), list(map(itemgetter(1), outputs))
        if labels.count(labels[0]) == len(labels):
            numbers, kinds = {labels[0]: 0}, bytes(len(labels))
        elif len(distinct := dict.fromkeys(labels)) <= MAX_LABELS:
            numbers = {label: number for number, label in enumerate(distinct)}
            kinds = bytes(map(numbers.__getitem__, labels))
        else:
            return None
        bounds = list(accumulate(map(len, texts), initial=0))
        if bounds[-1] >> 8 * _OFFSET_BYTES:
            return None
        return cls(b"".join(texts), array("I", bounds), list(numbers), kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def cut(self, start: int, stop: int) -> Self:
        bounds = self._bounds[start : stop + 1]
        return type(self)(self._data, bounds, self._labels, self._kinds[start:stop])

    def build(self) -> list[tuple[Any, bytes]]:
        return [
            (self._labels[kind], bytes(self._data[start:stop]))
            for kind, (start, stop) in zip(self._kinds, pairwise(self._bounds), strict=True)
        ]

    def text(self) -> memoryview:
        return self._data[self._bounds[0] : self._bounds[-1]]

    def label_counts(self) -> dict[Any, int]:
        """Count the values of each label, in the order in which the labels first appear."""
        if len(self._labels) == 1:
            return {self._labels[0]: len(self)} if self._kinds else {}
        kinds = [kind for kind in range(len(self._labels)) if kind in self._kinds]
        kinds.sort(key=self._kinds.index)
        return {self._labels[kind]: self._kinds.count(kind) for kind in kinds}

    def __reduce__(self) -> tuple[Any, ...]:
        bounds = self._bounds
        if first := bounds[0]:
            bounds = array("I", [bound - first for bound in bounds])
        return Lines, (PickleBuffer(self.text()), bounds, self._labels, self._kinds)


def label_counts(results: Sequence[Any]) -> dict[Any, int]:
    """Count labels as `Lines` does, also for a plain list of such values."""
    return results.label_counts() if isinstance(results, Lines) else Counter(x for x, _ in results)


def text_of_all(results: Sequence[Any]) -> bytes | memoryview:
    return results.text() if isinstance(results, Lines) else b"".join([x for _, x in results])
