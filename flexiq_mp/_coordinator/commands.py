"""The commands that go into the coordinator, and the events that come out of it.

Apart from these, its thread shares only the fields of a `RunSession` with the others.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from flexiq_mp._model.options import TaskOptions
from flexiq_mp._model.payloads import Block, DeadLetter, FailedAttempt
from flexiq_mp._model.ranges import Span
from flexiq_mp._model.records import ItemChunk
from flexiq_mp._model.states import RunState
from flexiq_mp._platform.sync import SimpleQueue
from flexiq_mp._store.claims import DiscardedRuns


class PlaceInLine(NamedTuple):
    """Where a run stands in line. `tasks` is 0 if their number is not known."""

    options: TaskOptions
    partition_key: str | None
    tasks: int = 0


# Commands for one run. One that comes after the run has ended is ignored.


class Start(NamedTuple):
    """Load the run from its store, and run it.

    With `needs_room`, answer False and do nothing unless a parent has room for that request.
    """

    needs_room: PlaceInLine | None = None


class Enqueue(NamedTuple):
    """Let the run wait in a backlog without loading it, until its turn is near.

    It is then started. A run that has files to open gets `open_files` called instead, which must
    not block, and whoever opens them sends `Start`.
    """

    request: PlaceInLine
    open_files: Callable[[Any], object] | None = None  # takes the session


class AddItems(NamedTuple):
    """Give a map more items."""

    chunk: ItemChunk


class DropItems(NamedTuple):
    """Drop items that will not run again from a temporary store, and perhaps their outcomes."""

    spans: Sequence[Span]
    with_outcomes: bool


class Invalidate(NamedTuple):
    """Turn a result that its consumer cannot unpickle or write into a dead letter."""

    attempt: FailedAttempt


class Withdraw(NamedTuple):
    """Take out those of the items that no worker has, for good. The answer is their spans."""

    start: int
    stop: int


class ReportWithdrawn(NamedTuple):
    """Send an event with those of the items that were withdrawn or dropped."""

    start: int
    stop: int


class HasStarted(NamedTuple):
    """Answer whether an item has been sent to a worker."""

    item: int


class Finish(NamedTuple):
    """Say that the consumer has all results, so that the run may end."""

    summary: Mapping[str, Any] | None = None
    is_kept: bool = True  # Otherwise it is about to be deleted, and its end need not be recorded.


class Stop(NamedTuple):
    """End the run early, whether or not it has been started."""

    state: RunState
    error: BaseException | None = None


class TakeTurn(NamedTuple):
    """Do nothing. To wait for the answer is to wait for a turn of the coordinator."""


RunCommand = (
    Start
    | Enqueue
    | AddItems
    | DropItems
    | Invalidate
    | Withdraw
    | ReportWithdrawn
    | HasStarted
    | Finish
    | Stop
    | TakeTurn
)

# Commands for the coordinator as a whole.


class GetStats(NamedTuple):
    """Answer with the `Stats` of the throttle."""


class StartWorkers(NamedTuple):
    """Start so many local workers, for a run that is about to come."""

    number: int


class StopIdleWorkers(NamedTuple):
    """Let the workers go once there are no runs. With `always`, also after each later run."""

    always: bool = False


class DeleteDiscarded(NamedTuple):
    """Delete these temporary runs, each as soon as it has ended."""

    runs: DiscardedRuns


class Close(NamedTuple):
    """Accept no more runs, and exit once the present ones have ended or been interrupted."""

    interrupt: bool


Command = GetStats | StartWorkers | StopIdleWorkers | DeleteDiscarded | Close
Reply = SimpleQueue[tuple[Any, BaseException | None]]  # takes an answer, or an error

# Events, for a run's consumer.


class ResultEvent(NamedTuple):
    """Outcomes that have been committed, and what the coordinator knows of the pace."""

    results: Sequence[Block]
    dead: Sequence[DeadLetter]
    batch_size: int
    bytes_per_result: float
    withdrawn: Sequence[Span] = ()
    reused: Sequence[Span] = ()  # items that got a kept result, which is in the store


class InlineBatch(NamedTuple):
    """A batch for the consumer's own thread to run, as there are no workers."""

    run: Callable[[], None]


class Wake(NamedTuple):
    """Another of the caller's threads has something for the consumer to send."""


class Ended(NamedTuple):
    """The last event. The session says why the run ended."""


Event = ResultEvent | InlineBatch | Wake | Ended
