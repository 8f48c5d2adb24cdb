"""Puts a run's outcomes in order, and unpickles them as they are delivered."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from flexiq_mp._coordinator.commands import Invalidate, ResultEvent
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._model.payloads import Block, DeadLetter, ErrorRecord, FailedAttempt
from flexiq_mp._model.ranges import IndexSet, Span, count_in
from flexiq_mp._model.records import Role, StoredSpan
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._pickling.results import Unpacker
from flexiq_mp._store import blocks, kept
from flexiq_mp._store.transaction import Transaction

_PAGE_BYTES = 1 << 20
_MAX_SCATTER = 16  # A page grows by up to this, if it uses few of the values that it unpickles.
_MIN_PIECE = 256
_MAX_PAGE_SPANS = 1 << 18


class Results(NamedTuple):
    """The values of consecutive items. Those of the `dead` among them are only placeholders."""

    start: int
    values: Sequence[Any]
    dead: Sequence[DeadLetter] = ()


class _Unpacked(NamedTuple):
    """A block's values, and by index the errors of those that could not be unpickled."""

    start: int
    stop: int
    values: Sequence[Any]
    broken: dict[int, BaseException]


def _joined(pieces: Sequence[_Unpacked]) -> Iterator[_Unpacked]:
    """Join short neighbours, so that a consumer does not take scattered results one by one."""
    start, values, broken = 0, list[Any](), dict[int, BaseException]()
    for piece in pieces:
        is_long = len(piece.values) >= _MIN_PIECE
        if values and (is_long or len(values) >= _MIN_PIECE or piece.start != start + len(values)):
            yield _Unpacked(start, start + len(values), values, broken)
            values, broken = [], {}
        if is_long:
            yield piece
        else:
            start = start if values else piece.start
            values += piece.values
            broken |= piece.broken
    if values:
        yield _Unpacked(start, start + len(values), values, broken)


class ResultBuffer:
    """The outcomes that a consumer has yet to take. Only its thread touches it.

    With `failures_first`, a dead letter does not wait its turn, as the call will stop at it. With
    `spans_failures`, packed results come whole, as a writer pays for each piece.
    """

    spans_failures = False

    def __init__(
        self,
        session: RunSession,
        node: int = 0,
        done: Iterable[Span] = (),
        *,
        ordered: bool,
        failures_first: bool = False,
    ) -> None:
        """`done` are the items of `node` whose results an earlier session stored."""
        stored = IndexSet(done)
        self.settled = len(stored)
        self.failed = 0
        self._session = session
        self._node = node
        self._stored = stored  # results of an earlier session, read when their turn comes
        self._ordered = ordered
        self._failures_first = failures_first
        self._unpack = Unpacker(session.serializer)
        self._ready: deque[Block | _Unpacked | DeadLetter] = deque()
        self._early: dict[int, Block | _Unpacked | DeadLetter] = {}
        self._next = 0
        self._page_items = 1
        self._last_error: tuple[BaseException, ErrorRecord] | None = None  # which items may share
        self.stored_result_bytes = 1.0  # of one, in the last page

    def add(self, event: ResultEvent) -> None:
        for block in event.results:
            self.settled += block.stop - block.start
            self._admit(block)
        for start, stop in event.reused:
            self.settled += stop - start
            self._stored.add(start, stop)
        self.settled += len(event.dead)
        self.failed += len(event.dead)
        if self._failures_first and event.dead:
            self._ready.appendleft(event.dead[0])
        for letter in event.dead:
            self._admit(letter)

    def has_next(self) -> bool:
        if not self._ready and self._stored:
            start = self._stored.first[0]
            if start == self._next or not self._ordered:
                self._read_page(start)
        return bool(self._ready)

    def pop(self) -> Results | DeadLetter:
        piece = self._ready.popleft()
        if isinstance(piece, DeadLetter):
            return piece
        start, stop = piece.start, piece.stop
        values, broken = self._unpack(piece) if isinstance(piece, Block) else piece[2:]
        if not broken:
            if self.spans_failures and isinstance(piece, Block) and is_packed(values):
                return self._with_rest_of_payload(piece, values)
            return Results(start, values)
        at = min(broken)
        error = broken.pop(at)
        if at + 1 < stop:
            self._ready.appendleft(_Unpacked(at + 1, stop, values[at + 1 - start :], broken))
        self._ready.appendleft(self.mark_failed(at, error))
        return Results(start, values[: at - start])

    def forget(self) -> None:
        """Hold no reference to a delivered result."""
        self._unpack, self._last_error = Unpacker(self._session.serializer), None

    def clear(self) -> None:
        """Hold no reference to any result."""
        self._ready.clear()
        self._early.clear()
        self.forget()

    def mark_failed(self, at: int, error: BaseException) -> DeadLetter:
        """Record that the caller cannot use a result after all."""
        if self._last_error is None or self._last_error[0] is not error:
            self._last_error = error, self._session.serializer.pack_error(error)
        record = self._last_error[1]
        self._session.send(Invalidate(FailedAttempt(at, record)))
        self.failed += 1
        return DeadLetter(at, record, 1)

    def _with_rest_of_payload(self, first: Block, values: Sequence[Any]) -> Results:
        """A block's results, with the later ones of its payload and the failures between them."""
        count, stop = 0, first.stop
        for number, piece in enumerate(self._ready, 1):
            if isinstance(piece, Block) and piece.payload is first.payload:
                count, stop = number, piece.stop
            elif not isinstance(piece, DeadLetter):
                break
        if not count:
            return Results(first.start, values)
        taken = [self._ready.popleft() for _ in range(count)]
        dead = [piece for piece in taken if isinstance(piece, DeadLetter)]
        return Results(first.start, self._unpack(first._replace(stop=stop))[0], dead)

    def _read_page(self, start: int) -> None:
        """Admit the next stored results. Each payload is unpickled once, however they lie in it."""
        store, limit = self._session.claim.store, min(self._page_items, _MAX_PAGE_SPANS)
        found = store.read(
            blocks.spans, self._node, Role.RESULTS, start, start + self._page_items, limit
        )
        page = kept.within(found, self._stored)
        by_parcel: defaultdict[int, list[StoredSpan]] = defaultdict(list)
        for span in page:
            by_parcel[span.parcel].append(span)
        pieces: list[_Unpacked] = []
        size = unpickled = 0
        for parcel, spans in by_parcel.items():
            payload = store.read_trusted(Transaction.get, parcel)
            # Only the values between the first and the last that are wanted, by their offsets.
            first = min(span.start - span.origin for span in spans)
            last = max(span.stop - span.origin for span in spans)
            values, errors = self._session.serializer.unpack(Block(first, last, 0, payload))
            for low, high, origin, _ in spans:
                broken = {origin + at: e for at, e in errors.items() if low <= origin + at < high}
                at = low - origin - first
                pieces.append(_Unpacked(low, high, values[at : at + high - low], broken))
            size, unpickled = size + payload.size, unpickled + last
        for piece in _joined(sorted(pieces, key=itemgetter(0))):
            self._admit(piece)
        self._stored.remove(start, page[-1].stop)
        used = count_in(page)
        self.stored_result_bytes = max(1.0, size / max(used, unpickled))
        budget = _PAGE_BYTES * min(_MAX_SCATTER, max(1, unpickled // used))
        self._page_items = max(1, min(8 * used, int(budget / self.stored_result_bytes)))

    def _admit(self, piece: Block | _Unpacked | DeadLetter) -> None:
        if not self._ordered:
            self._ready.append(piece)
            return
        self._early[piece[0]] = piece
        while (due := self._early.pop(self._next, None)) is not None:
            self._ready.append(due)
            self._next = due.at + 1 if isinstance(due, DeadLetter) else due.stop


class ResultCounter(ResultBuffer):
    """A buffer for a consumer that only counts results. It gives a range in place of the values."""

    def _read_page(self, start: int) -> None:
        stop = self._stored.first[1]
        self._stored.remove(start, stop)
        super()._admit(_Unpacked(start, stop, range(start, stop), {}))

    def _admit(self, piece: Block | _Unpacked | DeadLetter) -> None:
        if isinstance(piece, Block):
            piece = _Unpacked(piece.start, piece.stop, range(piece.start, piece.stop), {})
        super()._admit(piece)
