"""The three things in which kinds of input differ: the source, the adapter and the sink.

A *source* gives items, on the caller's side. An *adapter* (see `_ipc.messages`) calls the function
on them, in a worker. A *sink* takes the results, in order. A `FileJob` makes all three from the
JSON that a run stores, so that any process can carry the run on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from flexiq_mp._display.progress import Bars
from flexiq_mp._formats.files.contracts import Scanner, scan_here
from flexiq_mp._ipc.messages import Adapter
from flexiq_mp._model.payloads import Block, DeadLetter
from flexiq_mp._model.records import Fingerprint, ItemChunk, joined_chunks
from flexiq_mp._pickling.results import FailureMaker
from flexiq_mp._store import blocks as stored
from flexiq_mp._store.database import Store
from flexiq_mp._world.capture import CallerSerializer
from flexiq_mp.errors import FlexiqError

if TYPE_CHECKING:
    from flexiq_mp._model.status import Failure

Give = Callable[[ItemChunk], object]
MakeFailure = Callable[[DeadLetter], "Failure"]
# A file job as plain JSON: its options, and its `source`. One that writes also has `target`, and
# `collect`, which says whether failed rows go to the rejects.
Job = Mapping[str, Any]


class Reuser(Protocol):
    """Finds earlier results for the items that a source gives."""

    def portion(self, most: int) -> int:
        """How many items are best read next, if there is room for `most`."""

    def with_reuse(self, chunk: ItemChunk) -> ItemChunk: ...

    @property
    def is_holding(self) -> bool:
        """Whether it has kept items back, until it has seen the next ones."""


class ResultForm(Protocol):
    """Names the items of an input such as a frame, and gives their results that input's form."""

    def place_of(self, index: int) -> str: ...

    def result(self, values: list[Any], failures: Sequence[Failure], *, skips: bool) -> Any: ...


class Source:
    """Reads a map's input, and gives it as chunks of pickled blocks.

    `position` counts the items given so far. Only the run's consumer may call its methods.
    """

    total: int | None = None
    is_quick = True  # False while reading keeps the caller waiting
    is_in_memory = False  # All its items can be read at once, and read again.
    is_bulk = False  # Nobody waits for single results, so its items may go in larger steps.
    settings: Mapping[str, Any] = {}  # for the run to store
    form: ResultForm | None = None  # for `last_run()`

    def __init__(self, serializer: CallerSerializer, is_durable: bool) -> None:
        self.scanner: Scanner = scan_here  # The run's manager puts its own here.
        self.position = 0
        self.is_exhausted = False
        self.reuser: Reuser | None = None
        self._serializer = serializer
        serializer.registry.is_durable = is_durable
        self._fingerprinted: set[str] | None = set() if is_durable else None

    def follow(self, stored: Fingerprint) -> None:
        """Hear the fingerprint of the stored run that is to go on, before any item is read."""

    def read(self, most: int, give: Give) -> None:
        """Give up to `most` items, and at least one unless there are no more."""
        raise NotImplementedError

    def read_portion(self, most: int, give: Give) -> None:
        """Read about `most` items, and go on until the reuser holds none back."""
        self.read(self._portion(most), give)
        while self.reuser and self.reuser.is_holding:
            self.read(self.reuser.portion(sys.maxsize), give)

    def has_more(self) -> bool:
        raise NotImplementedError

    def estimate_rest(self) -> int:
        """Estimate how many items are still to be given, or return 0."""
        return max(0, (self.total or 0) - self.position)

    def take(self, count: int) -> ItemChunk:
        """Exactly so many items, unless there are no more."""
        chunks: list[ItemChunk] = []
        stop = self.position + count
        while self.position < stop and not self.is_exhausted:
            self.read(stop - self.position, chunks.append)
        return joined_chunks(chunks)

    def drain(self, give: Give) -> None:
        """Give all the remaining items. The last chunk says that it is the last, even if empty."""
        self.is_exhausted = False
        while not self.is_exhausted:
            self.read_portion(sys.maxsize, give)

    def continue_at(self, position: int) -> None:
        """Get ready to give the items from `position` on, after a call was cut short."""
        raise FlexiqError("the input was cut off while it was read: make the call again")

    def place_of(self, index: int) -> str:
        """An item's place, for a message."""
        return f"item {index:,}"

    def failure_maker(self, store: Store, node: int, step: str) -> MakeFailure:
        return FailureMaker(
            self._serializer, step, lambda at: store.read(stored.item_block, node, at)
        )

    def show_progress(self, bars: Bars, name: str, settled: int, failed: int) -> None:
        bars.update(name, settled, failed, self.position if self.is_exhausted else self.total)

    def close(self) -> None:
        """Free what reading in a hurry needs, such as a thread. `read` may still be called."""

    def _portion(self, most: int) -> int:
        """Return how many items to ask `read` for, if there is room for `most`."""
        return self.reuser.portion(most) if self.reuser else most

    def _chunk_of(
        self,
        blocks: Sequence[Block],
        lines: Sequence[int] = (),
        of_input: Fingerprint | None = None,
    ) -> ItemChunk:
        if blocks:
            self.position = blocks[-1].stop
        seen, serializer = self._fingerprinted, self._serializer
        definitions = serializer.take_definitions()
        fingerprint = {} if seen is None else serializer.fingerprint_of_items(seen)
        fingerprint = {**fingerprint, **of_input} if of_input else fingerprint
        chunk = ItemChunk(blocks, self.is_exhausted, definitions, fingerprint, lines)
        return self.reuser.with_reuse(chunk) if self.reuser else chunk


class Sink(Protocol):
    """Takes a run's results in item order. Nothing shows before `commit`."""

    def write(self, values: Sequence[Any]) -> Iterable[tuple[int, Exception]]:
        """Append results. Gives the position and error of each that it cannot take."""

    def reject(self, letter: DeadLetter) -> None:
        """Record a failed item."""

    def commit(self) -> dict[str, Any]:
        """Put the output in place, and give its summary as plain JSON, with `rows_rejected`."""


class OpenFiles(NamedTuple):
    """A file job whose files are open."""

    source: Source
    adapter: Callable[[Any], Adapter]  # It is pickled for the workers.
    sink: Sink | None  # None if the results go to the caller
    close: Callable[[], object]  # also drops an output that was not committed
