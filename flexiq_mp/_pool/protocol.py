"""The interface between the coordinator and a pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from flexiq_mp._ipc.messages import JobSpec, Limits, RunBatch, TaskSpec
from flexiq_mp._model.memory import Allowance
from flexiq_mp._model.payloads import Block, ErrorRecord, FailedAttempt, NodeResults, Payload
from flexiq_mp._model.ranges import Groups, Span, count_in
from flexiq_mp._pool.reactor import Reactor


@dataclass(eq=False, slots=True)
class PoolRun:
    """A run, as a pool sees it. `definitions` only grows, and `owner` is for the coordinator."""

    spec: JobSpec
    definitions: list[tuple[str, Payload]] = field(default_factory=list)
    owner: Any = None


@dataclass(eq=False, slots=True)
class Batch:
    """The items `start` to `stop` of one task, for one slot to run.

    After `steal_after` seconds, the pool hands back those that have not started. It does so for a
    trial batch even if the worker is still starting or loading the function.
    """

    job: PoolRun
    task: TaskSpec
    start: int
    stop: int
    blocks: Sequence[Block]
    inputs: Sequence[NodeResults]
    steal_after: float
    is_trial: bool = False
    groups: Groups | None = None
    allowance: Allowance | None = None
    is_alone: bool = True  # If not, a kill for lack of memory counts as no attempt.
    is_folded: bool = False
    spans: Sequence[Span] = ()  # If given, only these run. Faults and returns may cover the gaps.

    @property
    def size(self) -> int:
        return count_in(self.spans) if self.spans else self.stop - self.start

    def group_of(self, index: int) -> Span:
        """Return the items that the function gets together with this one."""
        start, stop = self.groups.around(index) if self.groups else (index, index + 1)
        return max(start, self.start), min(stop, self.stop)

    def message(self, seq: int, blocks: Sequence[Block | None]) -> RunBatch:
        key = self.task.key
        return RunBatch(
            key,
            seq,
            self.start,
            self.stop,
            blocks,
            self.inputs,
            None,
            self.groups,
            self.is_folded,
            self.allowance,
            self.spans,
        )


class BatchResult(NamedTuple):
    """A pool's report on a batch. A batch may have several, of which the last is `final`.

    Together they name each item exactly once: as a result, as a failed attempt, or as `returned`,
    which means that it is to be sent again and does not count as an attempt.
    """

    final: bool
    results: Sequence[Block] = ()
    faults: Sequence[FailedAttempt] = ()
    returned: Sequence[tuple[int, int]] = ()
    parts: Sequence[Block] | str | None = None  # the items for a fan-out, or why there are none
    seconds: float = 0.0  # since the batch started
    fatal: ErrorRecord | None = None  # no item of the task can run
    is_indexed: bool = False  # some item's random stream depended on its index
    halved_at: int | None = None  # the middle of a returned group that crashed or overran
    needs: tuple[int, int] | None = None  # a returned item, and the bytes that it waits for
    out_of_memory_at: int | None = None  # the item whose worker was killed for lack of memory


class Listener(Protocol):
    """The receiver of a pool's answers, which is called on the reactor's thread."""

    def on_outcome(self, batch: Batch, result: BatchResult) -> None: ...

    def on_output(self, run: PoolRun | None, stream: int, text: str) -> None:
        """Take what a worker wrote to descriptor 1 or 2, in whole lines where possible."""

    def on_lost(self, error: Exception) -> None:
        """Learn that the pool can run nothing more, and that no further result will come."""


class Pool(Protocol):
    """A set of slots, each of which runs one batch at a time.

    All calls come from the reactor's thread, and all answers go there, in a later callback.
    """

    round_trip: float  # the seconds that a batch costs apart from its items
    allows_gaps: bool  # whether a batch may have `spans`

    def open(self, reactor: Reactor, listener: Listener, limits: Limits) -> None: ...

    def slots(self) -> Sequence[int]:
        """Return the slots that exist now, the most ready first."""

    def send(self, slot: int, batch: Batch) -> None:
        """Run the batch, after the one that the slot may be running."""

    def stop(self, slot: int, batch: Batch) -> None:
        """End the batch soon. What has not finished is returned, and counts as no attempt."""

    def forget(self, run: PoolRun) -> None:
        """Free what is held for a run, of which no more batches will come."""

    def pause_output(self, paused: bool) -> None:
        """Stop or resume reading output. While it is paused, workers that write have to wait."""

    def stop_idle_workers(self) -> None:
        """Let idle workers go. They start again when needed."""

    def close(self) -> None:
        """End every worker and wait for it. No result follows."""


class SlotDemand(NamedTuple):
    """The work that waits for a slot."""

    slots: int  # how many more it could use now
    batches: int  # how many more it could use, were the pool's capacity unlimited
    seconds: float  # what it will take, as far as that is known
    is_known: bool  # False while a function has not been timed, or more items may come
    names: Sequence[str]  # of the steps that wait, and then of those that run


@runtime_checkable
class ElasticPool(Protocol):
    """What a pool has besides, if it holds slots only while there is work for them.

    A slot that `slots` no longer lists finishes its batches, and gets no further one.
    """

    @property
    def capacity(self) -> int:
        """The number of slots that it could have now."""

    def reserve(self, measure: Callable[[], SlotDemand]) -> None:
        """Ask for slots or give them back, after a turn of the coordinator."""
