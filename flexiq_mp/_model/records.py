"""What the tracker and the store tell each other: a run as recorded, and changes to it."""

import copyreg
from collections.abc import Mapping, Sequence
from enum import IntEnum, StrEnum
from types import MappingProxyType
from typing import Any, Final, NamedTuple

from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.payloads import Block, ErrorRecord, FailedAttempt, Payload
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp.stored import stored_name

# By section, such as one step's code; and in each, digests by the names of its parts.
Fingerprint = Mapping[str, Mapping[str, str]]
# The sections. The first two are followed by a step's name.
CODE, ARGUMENTS, INITIALIZER = "code:", "arguments:", "initializer"
KWARGS = "kwargs:"  # followed by a keyword of a map's `kwargs`
WORLD = "world"  # A run of format 1 has none.
# Sections that start with INPUT come with the items. INPUT_FORM says how they are read, so that
# no item matches one of another form, and has the part OUTPUT_FORM. INPUT_FILE is a whole file.
INPUT, INPUT_FORM, INPUT_FILE = "input:", "input:form", "input:file"
OUTPUT_FORM = "the form of the output"
STEP_ARGUMENTS = "its arguments"  # a part of ARGUMENTS
# Among a run's live functions: the files that its initializers read in this process.
INITIALIZER_READS = "[initializer reads]"
PLACES = "places"  # in the settings of a frame's run: the labels of failed items, by index


def repr_values(values: Mapping[str, object]) -> dict[str, str]:
    """Options as parts of a fingerprint."""
    return {name: repr(value) for name, value in values.items()}


class RunKind(StrEnum):
    """What a run was made by: a map, a file job, a `reduce` or a workflow."""

    MAP = "map"
    CSV = "csv"
    REDUCE = "reduce"
    ROWS = "rows"
    WORKFLOW = "workflow"

    @property
    def has_files(self) -> bool:
        """Whether such a run reads files of rows, as a file job."""
        return self in FILE_KINDS


FILE_KINDS = RunKind.CSV, RunKind.ROWS


@stored_name
class NodeKind(StrEnum):
    """How a node gets its items, and calls its function on them."""

    MAP = "map"
    STARMAP = "starmap"
    CALLS = "calls"  # futures, where each item brings its function
    SCAN = "scan"  # ours, to read files; it runs in the environment that a worker happens to have
    STEP = "step"
    FAN_OUT = "fan_out"
    FAN_IN = "fan_in"
    REDUCE = "reduce"

    @property
    def has_children(self) -> bool:
        return self not in (NodeKind.STEP, NodeKind.FAN_IN, NodeKind.REDUCE)


class Role(IntEnum):
    """What a node's block holds. Parts are a producer's result, cut up for a fan-out.

    The roles after PARTS are for what a rerun has set aside; see `_store.kept`.
    """

    TOTALS = -1  # see `_store.totals`
    ITEMS = 0
    RESULTS = 1
    PARTS = 2
    KEPT_ITEMS = 3
    KEPT_RESULTS = 4
    STALE = 5
    STALE_PARTS = 6
    INPUTS = 7
    MOVING = 8  # only within a transaction


_FORMAT_1_FIELDS: Final = 7


@stored_name
class NodePlan(NamedTuple):
    name: str
    kind: NodeKind
    options: TaskOptions
    after: tuple[str, ...] = ()
    condition: str = "on_success"
    inputs: tuple[str, ...] = ()  # the predecessors whose results it receives
    max_children: int | None = None
    flatten: bool = False
    on_error: str = "raise"
    has_kwargs: bool = False  # for a fan-out, whose function is then stored as a step's is
    folds: bool = False  # for a `reduce`: a map of its results, and a step of its source's values

    @property
    def source(self) -> str | None:
        """The step whose values are this one's items, if there is one."""
        return self.after[0] if self.kind in (NodeKind.FAN_OUT, NodeKind.REDUCE) else None

    def __reduce__(self) -> tuple[Any, ...]:
        # The fingerprint of a workflow that a task captures must stay as format 1 took it.
        fields = self[:_FORMAT_1_FIELDS]
        is_plain = self == NodePlan(*fields)
        return copyreg.__newobj__, (NodePlan, *(fields if is_plain else self))  # type: ignore


class NodeProgress(NamedTuple):
    """A node's state and counts, which the store keeps in its row."""

    state: NodeState = NodeState.PENDING
    total: int = 0
    sealed: bool = False  # no further items will come
    completed: int = 0
    failed: int = 0
    attempts: int = 0
    error: ErrorRecord | None = None
    # How many parts a producer's result has, or why it has none; or the count of flattened values.
    parts: int | str | None = None
    released: Sequence[tuple[int, int]] = ()  # delivered, and dropped from the store
    running: Sequence[tuple[int, int]] = ()


class AttemptCounts(NamedTuple):
    """What an item's failed attempts add up to."""

    errors: int = 0
    crashes: int = 0
    retry_at: float = 0.0


class NodeRecord(NamedTuple):
    """A node as the store has it, with all that a tracker is built from."""

    key: int
    plan: NodePlan
    progress: NodeProgress
    done: Sequence[tuple[int, int]] = ()
    dead: Sequence[int] = ()
    attempt_counts: Mapping[int, AttemptCounts] = MappingProxyType({})
    needs_check: bool = False  # It has results set aside, which may hold after all.
    totals: Sequence[tuple[int, int]] = ()
    values_to_fold: int = 0  # of a workflow's `reduce` that has got them


class RunRecord(NamedTuple):
    """A run as the store has it."""

    key: int
    id: str
    kind: RunKind
    name: str
    state: RunState
    settings: Mapping[str, Any]
    nodes: Sequence[NodeRecord]

    @property
    def partition_key(self) -> str | None:
        return self.settings.get("partition_key")


class StoredSpan(NamedTuple):
    """A `Block` whose payload stays in the store, under the key `parcel`."""

    start: int
    stop: int
    origin: int
    parcel: int


class Reuse(NamedTuple):
    """Results that were set aside, at the indices of the items that they have been matched with."""

    results: Sequence[StoredSpan] = ()
    stale: Sequence[StoredSpan] = ()  # Their files have changed, so their items run again.
    parts: int | None = None  # how many a producer's result has, or the flattened children


class ItemChunk(NamedTuple):
    """Items for a map, with the definitions that they need."""

    blocks: Sequence[Block] = ()
    last: bool = False
    definitions: Mapping[str, Payload] = MappingProxyType({})
    fingerprint: Fingerprint = MappingProxyType({})
    lines: Sequence[int] = ()  # where each block begins, in a file of rows
    reuse: Reuse | None = None
    more_follows: bool = False  # at once, so a range that is not whole yet may wait for it
    to_come: int = 0  # about how many items follow, so that batches do not shrink too soon


def joined_chunks(chunks: Sequence[ItemChunk]) -> ItemChunk:
    """Return one chunk with the items of all these. It is not the last."""
    return ItemChunk(
        [block for chunk in chunks for block in chunk.blocks],
        False,
        {name: payload for chunk in chunks for name, payload in chunk.definitions.items()},
        {name: parts for chunk in chunks for name, parts in chunk.fingerprint.items()},
        [line for chunk in chunks for line in chunk.lines],
    )


class RunSpec(NamedTuple):
    """All that a new run is stored with, apart from its items."""

    id: str
    kind: RunKind
    name: str
    settings: Mapping[str, Any]
    nodes: Sequence[NodePlan]
    functions: Mapping[str, Payload]
    initializer: Mapping[str, Payload]  # none or one, under an id of its own
    definitions: Mapping[str, Payload]
    fingerprint: Fingerprint


class BatchTiming(NamedTuple):
    """Which worker did something, and when."""

    worker: int
    started: float
    seconds: float


class ItemsAdded(NamedTuple):
    """A map gets more items."""

    node: int
    chunk: ItemChunk


class BlocksAdded(NamedTuple):
    """A node gets results, or the parts of a producer's result."""

    node: int
    role: Role
    blocks: Sequence[Block]
    timing: BatchTiming | None = None


class AttemptFailed(NamedTuple):
    """An attempt at an item has failed."""

    node: int
    fault: FailedAttempt
    attempt: int
    retry_at: float | None  # None makes it a dead letter
    timing: BatchTiming | None


class Expanded(NamedTuple):
    """The node gets its items: the values of `source`, or its parts if that is a plain step."""

    node: int
    source: NodeRecord


class Checked(NamedTuple):
    """A step that `needs_check` takes back what still holds."""

    node: int
    reuse: Reuse


class TotalsReplaced(NamedTuple):
    """A fold task's total takes the place of those that it joined. Without one, all are dropped."""

    node: int
    total: Block | None = None
    timing: BatchTiming | None = None


class FoundIndexed(NamedTuple):
    """The random streams of the node's items depend on their indices."""

    node: int


class ResultInvalidated(NamedTuple):
    """The result at this index is dropped, as its consumer cannot use it."""

    node: int
    at: int


class Dropped(NamedTuple):
    """Blocks that touch `fresh` and lie wholly in `within` are needed no more."""

    node: int
    role: Role
    fresh: tuple[int, int]
    within: tuple[int, int]


class FailedRequeued(NamedTuple):
    """The node's dead letters get fresh attempts. With `wiped`, all its items start again."""

    node: int
    wiped: bool


class NodeChanged(NamedTuple):
    """A node's state or counts have changed."""

    node: int
    progress: NodeProgress


class RunChanged(NamedTuple):
    """The run's state has changed."""

    state: RunState
    error: ErrorRecord | None = None
    summary: Mapping[str, Any] | None = None


Change = (
    ItemsAdded
    | BlocksAdded
    | AttemptFailed
    | Expanded
    | Checked
    | TotalsReplaced
    | FoundIndexed
    | ResultInvalidated
    | Dropped
    | FailedRequeued
    | NodeChanged
    | RunChanged
)
