"""Keeps the account of one node's items, and of a `reduce`'s fold tasks."""

from __future__ import annotations

from dataclasses import replace

from flexiq_mp._model.payloads import ErrorRecord, FailedAttempt
from flexiq_mp._model.ranges import IndexSet, Span
from flexiq_mp._model.records import (
    AttemptCounts,
    NodeKind,
    NodePlan,
    NodeProgress,
    NodeRecord,
    Reuse,
)
from flexiq_mp._model.states import NodeState
from flexiq_mp._scheduling.folding import FoldPlan

CRASH_RETRIES = 2
_MAX_DOUBLINGS = 40
_OWN_ERRORS = "WorkerCrashedError", "TaskTimeoutError", "SerializationError"


class Node:
    """One step, fan-out or map: the account of its items, and its place in the graph."""

    def __init__(self, record: NodeRecord) -> None:
        self.key = record.key
        self.plan = record.plan
        self.before: list[Node] = []
        self.followers: list[Node] = []
        self.blockers = 0  # predecessors that have not settled
        self.below_failure = False
        self.needs_check = record.needs_check
        self.is_indexed = False
        self.fold_node: FoldNode | None = None
        self.restore(record)

    def restore(self, record: NodeRecord) -> None:
        progress = record.progress
        self.state = progress.state
        self.total = progress.total
        self.sealed = progress.sealed
        self.completed = progress.completed
        self.failed = progress.failed
        self.attempts = progress.attempts
        self.error: ErrorRecord | None = progress.error
        self.parts = (progress.parts or 0) if self.plan.flatten else progress.parts
        self.running: list[Span] = []
        self.released = IndexSet(progress.released)
        dead = [(index, index + 1) for index in record.dead]
        self.settled = IndexSet(sorted([*record.done, *dead, *progress.released]))
        self.attempt_counts = {
            at: each for at, each in record.attempt_counts.items() if at not in self.settled
        }
        self.held_from: int | None = None  # the start of a range whose last items are to come
        if self.plan.folds:
            self.fold_node = FoldNode(self, record)

    def progress(self, *, is_brief: bool = False) -> NodeProgress:
        """The counts to store. If brief, only the first released range: each skip adds one."""
        is_cut = is_brief and self.failed and self.released and not self.fold_node
        return NodeProgress(
            self.state,
            self.total,
            self.sealed,
            self.completed,
            self.failed,
            self.attempts,
            self.error,
            self.parts,
            [self.released.first] if is_cut else list(self.released),
            self.running,
        )

    def record(self) -> NodeRecord:
        return NodeRecord(self.key, self.plan, self.progress())

    @property
    def is_failing(self) -> bool:
        """Whether it has a dead letter that will make it fail."""
        return self.failed > 0 and self.plan.on_error == "raise"

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing is left to run or to fold."""
        if not self.sealed or len(self.settled) < self.total:
            return False
        return self.is_failing or not (self.fold_node and self.fold_node.is_needed)

    @property
    def ready_count(self) -> int:
        """How many of its items may run. A group waits until it is whole."""
        if self.fold_node and self.plan.source:  # Its one item returns the total.
            return 0 if self.fold_node.is_needed else self.total
        size = self.plan.options.batch_size
        if self.held_from is not None and not size:
            return self.held_from
        return self.total - self.total % size if size and not self.sealed else self.total

    @property
    def value_count(self) -> int | str | None:
        """How many items a follower gets from it once it has completed, or why there are none."""
        if not self.plan.kind.has_children:
            return self.parts
        count = int(self.parts or 0) if self.plan.flatten else self.completed
        return count + self.failed * (self.plan.on_error == "collect")

    @property
    def may_run(self) -> bool:
        """Whether its condition holds, once every predecessor has settled."""
        if self.plan.condition == "on_success":
            return all(node.state is NodeState.COMPLETED for node in self.before)
        return self.plan.condition == "always" or self.below_failure

    def complete(self, start: int, stop: int) -> None:
        self.settled.add(start, stop)
        self.completed += stop - start
        self.attempts += stop - start
        if self.attempt_counts:
            few = (
                self.attempt_counts
                if len(self.attempt_counts) < stop - start
                else range(start, stop)
            )
            for index in [index for index in few if start <= index < stop]:
                self.attempt_counts.pop(index, None)

    def reuse(self, reuse: Reuse) -> None:
        for start, stop, _, _ in reuse.results:
            self.complete(start, stop)

    def record_failure(self, fault: FailedAttempt, now: float) -> tuple[int, float | None]:
        """Count a failed attempt. Gives its number, and when to try again if at all."""
        options = self.plan.options
        errors, crashes, _ = self.attempt_counts.pop(fault.at, AttemptCounts())
        errors, crashes = errors + (not fault.crashed), crashes + fault.crashed
        self.attempts += 1
        if errors > options.max_retries or crashes > CRASH_RETRIES:
            self.dead_letter(fault)
            return errors + crashes, None
        waits = options.retry_delay and not fault.crashed
        retry_at = now + self._delay_after(errors) if waits else 0
        self.attempt_counts[fault.at] = AttemptCounts(errors, crashes, retry_at)
        return errors + crashes, retry_at

    def wait_left(self, index: int, now: float) -> float:
        """The seconds until an item's retry: never more than its delay, if the clock went back."""
        errors, _, retry_at = self.attempt_counts.get(index, AttemptCounts())
        return min(retry_at - now, self._delay_after(errors))

    def _delay_after(self, errors: int) -> float:
        return self.plan.options.retry_delay * 2.0 ** min(errors - 1, _MAX_DOUBLINGS)

    def dead_letter(self, fault: FailedAttempt) -> None:
        self.settled.add(fault.at, fault.at + 1)
        self.failed += 1
        self.error = self.error or ErrorRecord(fault.error.type_name, fault.error.message)

    def unfinished(self) -> list[tuple[Span, float]]:
        """The items without an outcome, and the time before which each must not run."""
        ready = IndexSet(self.settled.gaps(0, self.ready_count))
        delayed = [(at, each.retry_at) for at, each in self.attempt_counts.items() if each.retry_at]
        for at, _ in delayed:
            ready.remove(at, at + 1)
        return [(span, 0.0) for span in ready] + [((at, at + 1), due) for at, due in delayed]


class FoldNode(Node):
    """The fold tasks of a `reduce`'s node. They run as items do, but only their totals are stored.

    They fold a map's results, or the items of a workflow's step.
    """

    def __init__(self, node: Node, record: NodeRecord) -> None:
        memory = node.plan.options.memory if node.plan.source else None
        options = replace(node.plan.options, batch_size=None, memory=memory)
        plan = NodePlan(node.plan.name, NodeKind.STEP, options)
        super().__init__(NodeRecord(node.key, plan, NodeProgress()))
        self.node = node
        if node.plan.source:
            values, count = IndexSet([(0, record.values_to_fold)]), record.values_to_fold
        else:
            values, count = IndexSet(node.settled), node.total
            for index in record.dead if node.plan.on_error == "raise" else ():
                values.remove(index, index + 1)
        # A total has left out the items that failed, and these may now run again.
        self.has_outdated_totals = any(values.gaps(*span) for span in record.totals)
        totals = () if self.has_outdated_totals else record.totals
        self.fold = FoldPlan(values, totals, count if node.sealed else None)

    @property
    def is_needed(self) -> bool:
        """Whether there is more to fold. A step that has kept its result needs no total."""
        return not (self.fold.is_done or (self.node.plan.source and self.node.settled))

    def with_place(self, fault: FailedAttempt) -> FailedAttempt:
        """Make a message of ours, which speaks of an item or its result, name the fold task."""
        if fault.error.type_name not in _OWN_ERRORS:
            return fault
        start, stop = self.fold.tasks[fault.at]
        place = f"folding items {start:,} to {stop - 1:,} with combine and merge failed"
        error = fault.error._replace(message=f"{place}: {fault.error.message}", pickled=None)
        return fault._replace(error=error)
