"""Defines the records in which the engine moves users' data, as bytes that it never unpickles."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from flexiq_mp._platform.blobs import Blob


class Payload(NamedTuple):
    """A payload is a pickled sequence of values. One too large for a socket or row is in `blob`."""

    data: bytes
    blob: Blob | None = None
    lost: str = ""  # why the store no longer has the bytes
    checksum: int | None = None  # of one that is bound for a durable store
    files: bytes = b""  # for results: notes on the files that their items used
    is_linkable: bool = False  # Its blob was written on a store's disk, and needs no copy.
    is_synced: bool = False  # The worker that wrote that blob also syncs it.
    attached: "Sequence[Payload] | None" = None  # see `WithPayloads`
    # For the results of flattened children: all their values. `data` is then `value_offsets`.
    values: "Sequence[Block] | None" = None
    is_total: bool = False  # Its one value is a `reduce`'s total of all the block's results.

    @property
    def size(self) -> int:
        size = len(self.data) + (self.blob.size if self.blob else 0)
        if self.values:
            size += sum(block.payload.size for block in self.values)
        return size + sum(each.size for each in self.attached) if self.attached else size


class WithPayloads:
    """A result of one of our own tasks, with payloads that go to its consumer without a copy.

    A store keeps only `value`, so this is for a temporary run that is read as it goes.
    """

    __slots__ = ("payloads", "value")

    def __init__(self, value: Any, payloads: Sequence[Payload]) -> None:
        self.value = value
        self.payloads = payloads


class Block(NamedTuple):
    """A block is the items or results `start` to `stop`, with the payload that holds them.

    `origin` is the index of the payload's first value, since several blocks may share a payload.
    """

    start: int
    stop: int
    origin: int
    payload: Payload


def flattened_payload(offsets: Sequence[int], values: Sequence[Block]) -> Payload:
    """Make the payload of children whose values are `offsets[n]` to `offsets[n + 1]`."""
    return Payload(array("q", offsets).tobytes(), values=values)


def value_offsets(data: bytes) -> Sequence[int]:
    """Return the offsets in the `data` of a `flattened_payload`."""
    return memoryview(data).cast("q")


class ErrorRecord(NamedTuple):
    """An error record describes an exception in text that can be read without unpickling.

    `pickled` holds the exception itself, and is None for errors that the engine reports.
    """

    type_name: str
    message: str
    traceback: str = ""
    pickled: Payload | None = None

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


class FailedAttempt(NamedTuple):
    """One attempt at the item with index `at` that raised, timed out or crashed its worker."""

    at: int
    error: ErrorRecord
    crashed: bool = False


class DeadLetter(NamedTuple):
    """A dead letter records that the item with index `at` failed and has no attempts left."""

    at: int
    error: ErrorRecord
    attempts: int


class NodeResults(NamedTuple):
    """All that the store holds of a node's items from `start` to `stop`."""

    step: str
    has_children: bool  # False also for a fan-out that was never expanded
    start: int
    stop: int
    results: Sequence[Block]
    dead: Sequence[DeadLetter]
    items: Sequence[Block]  # at least those that have no result
    unfinished: ErrorRecord  # why the others have neither a result nor a dead letter
    released: Sequence[tuple[int, int]] = ()  # delivered and dropped
    flatten: bool = False  # This and the next are the fan-out's options.
    on_error: str = "raise"
