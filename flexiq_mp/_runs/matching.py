"""Finds, for each item of a changed input, an equal item whose result was kept.

Equal items are matched in order, the first with the first, and each result is used once. Most
edits leave long stretches as they were, so a cursor follows the kept items, and whole blocks are
compared by their bytes. Only an input with many changes pays for an index of all the kept items.
"""

from __future__ import annotations

import marshal
import sys
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2s
from itertools import accumulate, compress, count, islice, repeat
from operator import ne
from typing import Any

from flexiq_mp._display.text import pluralize, print_notice
from flexiq_mp._fingerprint import keys as content
from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._model.ranges import IndexSet, count_in
from flexiq_mp._model.records import Reuse, Role, StoredSpan
from flexiq_mp._pickling.layout import have_same_bytes
from flexiq_mp._pickling.packed import contents_of
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._runs.file_checks import FileCheck
from flexiq_mp._store import blocks, kept, queries
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction
from flexiq_mp.errors import SerializationError, StoreError

_MAX_SCANS = 3  # of all the kept items. By then the index would have been as quick.
_MAX_SKIPPED = 1 << 16
_MAX_COMPARED = 8  # skipped items that a block is searched for by `==`
_DIGEST_BYTES = 16


@dataclass
class Tally:
    """Counts what a rerun reuses and runs, for one line to the user."""

    reused: int = 0
    new: int = 0
    stale: int = 0
    gone: int = 0  # reused, although a file has gone

    def add(self, items: int, reuse: Reuse) -> None:
        reused, stale = count_in(reuse.results), count_in(reuse.stale)
        self.reused += reused
        self.stale += stale
        self.new += items - reused - stale

    def report(self, name: str) -> None:
        running = [pluralize(self.new, "new item")] if self.new else []
        if self.stale:
            items = f"{self.stale:,}" if running else pluralize(self.stale, "item")
            running.append(f"{items} whose {'file' if self.stale == 1 else 'files'} changed")
        reused = pluralize(self.reused, "result" if running else "finished result")
        rest = f"; running {', and '.join(running)}" if running else ""
        print_notice(f"{name}: reusing {reused}{rest}")
        if self.gone:
            items = pluralize(self.gone, "item")
            print_notice(f"{name}: keeping the results of {items} whose files have gone")


class KeyReader:
    """Reads the values and keys of payloads, and remembers the keys of the last `capacity`.

    Without a serializer it loads none of the user's code. With `tries_both`, it does so for the
    values that the serializer cannot load.
    """

    def __init__(
        self,
        store: Store,
        serializer: Serializer | None,
        capacity: int = sys.maxsize,
        *,
        tries_both: bool = False,
    ) -> None:
        self._store = store
        self._serializer = serializer
        self._capacity = capacity
        self._tries_both = tries_both
        self._keys: dict[int, list[Hashable]] = {}
        self._unstored: list[Payload] = []

    def remember(self, payload: Payload) -> int:
        """Give a payload that is not in the store a key, by which this reader finds it."""
        self._unstored.append(payload)
        return -len(self._unstored)

    def payload(self, parcel: int) -> Payload:
        if parcel < 0:
            return self._unstored[-parcel - 1]
        return self._store.read_trusted(Transaction.get, parcel)

    def values(self, payload: Payload) -> tuple[Sequence[Any], Iterable[int]]:
        """Return all of a payload's values, and the offsets of those that cannot be read."""
        if self._serializer is None:
            return _unpack(Serializer.caller(), payload, content.RecordingUnpickler)
        values, broken = _unpack(self._serializer, payload, None)
        if broken and self._tries_both:
            recorded, unread = _unpack(Serializer.caller(), payload, content.RecordingUnpickler)
            if len(recorded) == len(values):
                return [recorded[at] if at in broken else v for at, v in enumerate(values)], unread
        return values, broken

    def keys_in(self, values: Sequence[Any], broken: Iterable[int]) -> list[Hashable]:
        found = content.keys_of(values)
        for at in broken:
            found[at] = content.unique_key()
        return found

    def keys(self, span: StoredSpan) -> list[Hashable]:
        if span.parcel not in self._keys:
            if len(self._keys) >= self._capacity:
                del self._keys[next(iter(self._keys))]
            self._keys[span.parcel] = self.keys_in(*self.values(self.payload(span.parcel)))
        return _part(self._keys[span.parcel], *span[:3])

    def knows(self, parcel: int) -> bool:
        return parcel in self._keys


def _unpack(
    serializer: Serializer, payload: Payload, unpickler: type | None
) -> tuple[Sequence[Any], dict[int, BaseException]]:
    try:
        values, broken = serializer.unpack(Block(0, sys.maxsize, 0, payload), unpickler)
        return contents_of(values), broken
    except (SerializationError, StoreError):
        return [], {}


def _part(keys: list[Hashable], start: int, stop: int, origin: int) -> list[Hashable]:
    """Return a span's keys among its payload's. An unreadable payload has too few."""
    found = keys[start - origin : stop - origin]
    return found + [content.unique_key() for _ in range(stop - start - len(found))]


class _Index:
    """A hash table from keys to numbers, in which each number is found once, the least first.

    It takes 24 bytes for each, where a dict would take ten times that.
    """

    def __init__(self, size: int) -> None:
        self._digests = bytearray(_DIGEST_BYTES * size)
        self._words = memoryview(self._digests).cast("Q")
        self._first = array("i", [-1]) * max(1, size)  # of each bucket's chain
        self._next = array("i", [-1]) * size

    def put(self, number: int, keys: Sequence[Hashable]) -> None:
        """Note the keys of consecutive numbers. Call `link` once all are there."""
        self._digests[_DIGEST_BYTES * number : _DIGEST_BYTES * (number + len(keys))] = _digests(
            keys
        )

    def link(self, descending: Iterable[int]) -> None:
        first, following, words, size = self._first, self._next, self._words, len(self._first)
        for number in descending:
            bucket = words[2 * number] % size
            following[number], first[bucket] = first[bucket], number

    def take(self, keys: Sequence[Hashable]) -> Iterator[int]:
        """Yield each key's least number that has not been taken, or -1."""
        first, following, words, size = self._first, self._next, self._words, len(self._first)
        wanted = iter(memoryview(_digests(keys)).cast("Q"))
        for low, high in zip(wanted, wanted, strict=True):
            before, number = -1, first[low % size]
            while number >= 0 and (words[2 * number] != low or words[2 * number + 1] != high):
                before, number = number, following[number]
            if number >= 0 and before < 0:
                first[low % size] = following[number]
            elif number >= 0:
                following[before] = following[number]
            yield number


def _digests(keys: Sequence[Any]) -> bytes:
    encoded = map(marshal.dumps, keys, repeat(2))
    return b"".join([blake2s(each).digest()[:_DIGEST_BYTES] for each in encoded])


class Matcher:
    """Matches one node's items, in their order, with its kept ones. One thread uses it at a time.

    The kept items that have results are numbered from 0, in order of position. All from `_cursor`
    on are unused, and the unused ones before it are in `_skipped`; or else all are in `_index`.
    """

    def __init__(
        self,
        store: Store,
        node: int,
        reader: KeyReader,
        files: FileCheck,
        usable: Sequence[kept.Generation],
    ) -> None:
        self.checks_files = True
        self._reader = reader
        self._files = files
        self._spans: list[StoredSpan]  # of those items
        store.read(self._load, node, usable)
        self._starts = list(accumulate((s.stop - s.start for s in self._spans), initial=0))
        self._size = self.unused = self._starts[-1]
        self._cursor = 0
        self._is_in_step = False  # The last item matched the one before the cursor.
        self._skipped: dict[Hashable, deque[int]] = {}
        self._skipped_values: list[Any] | None = []  # None if they cannot be found by `==`
        self._scans_left = _MAX_SCANS * self._size
        self._index: _Index | None = None
        self._found: list[list[int]] = []  # each: a new index, a number, and how many follow

    def _load(self, tx: Transaction, node: int, usable: Sequence[kept.Generation]) -> None:
        places = IndexSet((each.base, each.base + kept.STRIDE) for each in usable)
        self._results = kept.within(blocks.spans(tx, node, Role.KEPT_RESULTS), places)
        self._result_stops = [span.stop for span in self._results]
        with_results = IndexSet(span[:2] for span in self._results)
        self._spans = kept.within(blocks.spans(tx, node, Role.KEPT_ITEMS), with_results)
        self._has_left = {each.base // kept.STRIDE for each in usable if each.has_left}
        self._is_indexed = queries.is_indexed(tx, node)

    def portion(self, most: int) -> int:
        """Return how many items to read next, so that their block may equal a kept one."""
        if self._index or self._cursor == self._size:
            return most
        rest = self._starts[self._span_at(self._cursor) + 1] - self._cursor
        return rest if self._is_in_step or self._cursor else min(most, rest)

    def match_blocks(self, given: Sequence[Block]) -> Reuse:
        for start, stop, origin, payload in given:
            if self.unused and not self._take_if_same(start, stop, origin, payload):
                values, broken = self._reader.values(payload)
                keys = _part(self._reader.keys_in(values, broken), start, stop, origin)
                self._match(start, keys, values[start - origin : stop - origin])
        return self._reuse()

    def match_spans(self, given: Sequence[StoredSpan]) -> Reuse:
        for span in given:
            if self.unused and not self._take_if_same(*span):
                self._match(span.start, self._reader.keys(span), ())
        return self._reuse()

    def _span_at(self, number: int) -> int:
        return bisect_right(self._starts, number) - 1

    def _keys_at(self, at: int) -> list[Hashable]:
        span = self._spans[at]
        return self._with_indices(span.start % kept.STRIDE, self._reader.keys(span))

    def _with_indices(self, start: int, keys: list[Hashable]) -> list[Hashable]:
        """Where an item's random stream depends on its index, that is part of its key."""
        return list(enumerate(keys, start)) if self._is_indexed else keys

    def _take(self, index: int, number: int, length: int) -> None:
        self.unused -= length
        last = self._found[-1] if self._found else None
        if last and (last[0] + last[2], last[1] + last[2]) == (index, number):
            last[2] += length
        else:
            self._found.append([index, number, length])

    def _take_if_same(self, start: int, stop: int, origin: int, payload: Payload | int) -> bool:
        """Match a whole block without keys, if it is the same pickle as the one at the cursor."""
        if self._index or self._cursor == self._size or self._skipped_values is None:
            return False
        at = self._span_at(self._cursor)
        span = self._spans[at]
        position = span.start + self._cursor - self._starts[at]
        if position - span.origin != start - origin or position + stop - start > span.stop:
            return False
        if self._is_indexed and position % kept.STRIDE != start:
            return False
        if isinstance(payload, int):
            is_same = payload == span.parcel
        else:
            is_same = have_same_bytes(payload, self._reader.payload(span.parcel))
        if not is_same or (self._skipped and self._may_hold(span, self._skipped_values)):
            return False
        self._take(start, self._cursor, stop - start)
        self._cursor += stop - start
        self._is_in_step = True
        return True

    def _may_hold(self, span: StoredSpan, wanted: Sequence[Any]) -> bool:
        """Tell by `==`, which is far quicker than keys, whether a payload may hold any of these."""
        values, _ = self._reader.values(self._reader.payload(span.parcel))
        try:
            return any(each in values for each in wanted)
        except Exception:  # An array cannot say whether it is equal.
            return True

    def _match(self, start: int, keys: list[Hashable], values: Sequence[Any]) -> None:
        keys, done = self._with_indices(start, keys), 0
        while done < len(keys) and not self._index:
            key, self._is_in_step = keys[done], False
            if numbers := self._skipped.get(key):
                self._take(start + done, numbers.popleft(), 1)
                if not numbers:
                    del self._skipped[key]
                done += 1
            elif length := self._equal_stretch(keys, done):
                self._take(start + done, self._cursor, length)
                self._cursor, done, self._is_in_step = self._cursor + length, done + length, True
            elif not self._skip_to(key, values[done : done + 1]):
                done += 1
        if self._index:
            for index, number in enumerate(self._index.take(keys[done:]), start + done):
                if number >= 0:
                    self._take(index, number, 1)

    def _equal_stretch(self, keys: list[Hashable], done: int) -> int:
        """Return how many of the keys from `done` on equal those from the cursor on."""
        if self._cursor == self._size:
            return 0
        at = self._span_at(self._cursor)
        old = self._keys_at(at)[self._cursor - self._starts[at] :]
        new = keys[done : done + len(old)]
        length = next(compress(count(), map(ne, old, new)), len(new))
        is_skipped = map(self._skipped.__contains__, islice(new, length))
        return next(compress(count(), is_skipped), length) if self._skipped else length

    def _skip_to(self, key: Hashable, value: Sequence[Any]) -> bool:
        """Move the cursor to the next item with this key. False if there is none.

        Where that would take too long or too much memory, this builds the index instead.
        """
        is_comparable = bool(value) and content.is_found_by_equality(value[0])
        first, searched = self._span_at(self._cursor), None
        for at in range(first, len(self._spans)):
            span = self._spans[at]
            self._scans_left -= span.stop - span.start
            is_near = at <= first + 1 or self._reader.knows(span.parcel)
            if self._scans_left < 0 or not (is_near or is_comparable):
                self._build_index()
                return True
            if not is_near and (span.parcel == searched or not self._may_hold(span, value)):
                searched = span.parcel
                continue
            passed = max(0, self._cursor - self._starts[at])
            if key in (keys := self._keys_at(at)[passed:]):
                self._skip(self._starts[at] + passed + keys.index(key))
                return True
        return False

    def _skip(self, stop: int) -> None:
        waiting = sum(map(len, self._skipped.values())) + stop - self._cursor
        if waiting > _MAX_SKIPPED:
            self._build_index()
            return
        if waiting > _MAX_COMPARED:
            self._skipped_values = None
        while self._cursor < stop:
            at = self._span_at(self._cursor)
            span, low = self._spans[at], self._cursor - self._starts[at]
            keys = self._keys_at(at)[low : stop - self._starts[at]]
            for number, key in enumerate(keys, self._cursor):
                self._skipped.setdefault(key, deque()).append(number)
            self._cursor += len(keys)
            if self._skipped_values is not None:
                values, _ = self._reader.values(self._reader.payload(span.parcel))
                found = values[span.start - span.origin + low :][: len(keys)]
                is_usable = all(map(content.is_found_by_equality, found))
                self._skipped_values = [*self._skipped_values, *found] if is_usable else None

    def _build_index(self) -> None:
        index = self._index = _Index(self._size)
        rest = range(self._span_at(self._cursor), len(self._spans))
        for at in sorted(rest, key=lambda at: self._spans[at].parcel):
            index.put(self._starts[at], self._keys_at(at))
        skipped = {number: key for key, numbers in self._skipped.items() for number in numbers}
        for number, key in skipped.items():
            index.put(number, [key])
        index.link(reversed(range(self._cursor, self._size)))
        index.link(sorted(skipped, reverse=True))
        self._skipped.clear()

    def _reuse(self) -> Reuse:
        """Return the results of the items that were matched since the last call, if they hold."""
        staying: list[StoredSpan] = []
        returning: list[StoredSpan] = []
        for index, number, length in self._found:
            while length:
                at = self._span_at(number)
                position = self._spans[at].start + number - self._starts[at]
                result = self._results[bisect_right(self._result_stops, position)]
                size = min(length, self._spans[at].stop - position, result.stop - position)
                span = StoredSpan(
                    index, index + size, result.origin + index - position, result.parcel
                )
                (returning if position // kept.STRIDE in self._has_left else staying).append(span)
                index, number, length = index + size, number + size, length - size
        self._found = []
        changed = self._files.stale(staying) if self.checks_files else []
        stale, unusable = IndexSet.of(changed), self._files.stale(returning, has_left=True)
        if unusable and not self.checks_files:
            unusable = sorted({*unusable} - {*self._files.stale(returning)})
        results = kept.without(staying, stale) if stale else staying
        results += kept.without(returning, IndexSet.of(unusable))
        return Reuse(sorted(results), kept.within(staying, stale) if stale else [])
