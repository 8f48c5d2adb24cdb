"""The tracker of one run. It takes outcomes, and gives changes to store and items to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flexiq_mp._model import records
from flexiq_mp._model.fold_tree import subtree_at
from flexiq_mp._model.payloads import Block, DeadLetter, ErrorRecord, FailedAttempt, value_offsets
from flexiq_mp._model.ranges import Span
from flexiq_mp._model.records import BatchTiming, Change, ItemChunk, Reuse, Role, RunRecord
from flexiq_mp._model.states import NodeState, RunState
from flexiq_mp._scheduling.nodes import FoldNode, Node


class ReadyRange(NamedTuple):
    """Items that may run now, or from the time `not_before`."""

    node: Node
    span: Span
    not_before: float = 0.0


class Tracker:
    """The state of one run: which items are done, which steps may run, and how it ends.

    While it `awaits_consumer`, it does not finish: its caller may yet find a result unusable.
    """

    def __init__(
        self,
        record: RunRecord,
        *,
        requeue_failed: bool = False,
        awaits_consumer: bool = False,
        is_temporary: bool = False,
    ) -> None:
        self._is_temporary = is_temporary
        self.state = record.state
        self.awaits_consumer = awaits_consumer
        self.is_over = False
        self.nodes = {each.plan.name: Node(each) for each in record.nodes}
        self._changes: list[Change] = []
        self._offers: list[ReadyRange] = []
        self._checks: list[Node] = []
        self._touched: dict[Node, None] = {}
        for node in self.nodes.values():
            node.before = [self.nodes[name] for name in node.plan.after]
            for earlier in node.before:
                earlier.followers.append(node)
        if requeue_failed:
            self._requeue_failed(record)
        self._start(record)

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        # Nothing resumes from a temporary store before the run is over.
        is_brief = self._is_temporary and not self.is_over
        changes += [
            records.NodeChanged(node.key, node.progress(is_brief=is_brief))
            for node in self._touched
        ]
        self._touched.clear()
        return changes

    def take_offers(self) -> list[ReadyRange]:
        offers, self._offers = self._offers, []
        return offers

    def take_checks(self) -> list[Node]:
        """Take the steps that wait for `checked`, to learn which of their old results hold."""
        checks, self._checks = self._checks, []
        return checks

    def checked(self, node: Node, reuse: Reuse) -> None:
        if self.is_over:
            return
        node.needs_check = False
        self._record(node, records.Checked(node.key, reuse))
        node.reuse(reuse)
        if reuse.parts is not None:
            node.parts = reuse.parts
        self._offer_unfinished(node)
        self._offer_folds(node)
        self._check(node)

    def note_indexed(self, node: Node) -> None:
        if not node.is_indexed:
            node.is_indexed = True
            self._record(node, records.FoundIndexed(node.key))

    def add_items(self, node: Node, chunk: ItemChunk) -> None:
        self._record(node, records.ItemsAdded(node.key, chunk))
        start, node.sealed = node.ready_count, chunk.last
        if chunk.blocks:
            node.total = chunk.blocks[-1].stop
            if chunk.reuse:
                node.reuse(chunk.reuse)
        if node.fold_node:
            waits = chunk.more_follows and not chunk.last and subtree_at(node.total)[0]
            node.held_from = max(start, waits) if waits else None
            for low, high, _, _ in chunk.reuse.results if chunk.reuse else ():
                node.fold_node.fold.add_values(low, high)
            if node.sealed:
                node.fold_node.fold.seal(node.total)
            self._offer_folds(node)
        self._offers += [ReadyRange(node, x) for x in node.settled.gaps(start, node.ready_count)]
        self._check(node)

    def set_running(self, node: Node, spans: list[Span]) -> None:
        if spans == node.running:
            return
        node.running = spans
        self._touched[node] = None
        if node.state is NodeState.PENDING:
            node.state = NodeState.RUNNING
        if self.state is RunState.PENDING:
            self._set_state(RunState.RUNNING)

    def add_parts(self, node: Node, parts: Sequence[Block] | str) -> None:
        """Take a producer's result as items, or the reason why it cannot be fanned out."""
        if isinstance(parts, str):
            node.parts = parts
        else:
            node.parts = parts[-1].stop if parts else 0
            self._record(node, records.BlocksAdded(node.key, Role.PARTS, parts))

    def add_results(self, node: Node, blocks: Sequence[Block], timing: BatchTiming | None) -> None:
        self._record(node, records.BlocksAdded(node.key, Role.RESULTS, blocks, timing))
        for block in blocks:
            node.complete(block.start, block.stop)
            if node.plan.flatten:
                offsets = value_offsets(block.payload.data)
                count = offsets[block.stop - block.origin] - offsets[block.start - block.origin]
                node.parts = int(node.parts or 0) + count
        if node.fold_node and not node.plan.source:
            for start, stop, _, payload in blocks:
                node.fold_node.fold.add_values(start, stop, payload.size, is_total=payload.is_total)
            self._offer_folds(node)
        self._check(node)

    def add_total(self, fold_node: FoldNode, block: Block, timing: BatchTiming) -> None:
        """Take a fold task's result."""
        node, (start, stop) = fold_node.node, fold_node.fold.finish(block.start)
        total = Block(start, stop, start, block.payload)
        self._changes.append(records.TotalsReplaced(node.key, total, timing))
        if node.plan.source:
            self._offer_unfinished(node)
        elif self._is_temporary and node.plan.on_error == "raise":
            self.release(node, (start, stop))  # Under "skip", a retry would fold them again.
        self._offer_folds(node)
        self._check(node)

    def add_fold_fault(
        self, fold_node: FoldNode, fault: FailedAttempt, timing: BatchTiming, now: float
    ) -> bool:
        """Take a fold task's failed attempt. True if that was its last, which fails the node."""
        node, (attempt, retry_at) = fold_node.node, fold_node.record_failure(fault, now)
        if retry_at is not None:
            self._offers.append(ReadyRange(fold_node, (fault.at, fault.at + 1), retry_at))
        elif not node.plan.source:
            self.fail_node(node, fault.error._replace(pickled=None))
        elif not node.settled:
            node.attempts += 1
            node.dead_letter(fault := fault._replace(at=0))
            self._record(node, records.AttemptFailed(node.key, fault, attempt, None, timing))
            self._check(node)
        return retry_at is None

    def add_fault(
        self, node: Node, fault: FailedAttempt, timing: BatchTiming, now: float
    ) -> DeadLetter | None:
        attempt, retry_at = node.record_failure(fault, now)
        self._record(node, records.AttemptFailed(node.key, fault, attempt, retry_at, timing))
        if retry_at is not None:
            self._offers.append(ReadyRange(node, (fault.at, fault.at + 1), retry_at))
            return None
        if node.fold_node and node.plan.on_error == "skip":
            node.fold_node.fold.add_values(fault.at, fault.at + 1)
            self._offer_folds(node)
        self._check(node)
        return DeadLetter(fault.at, fault.error, attempt)

    def invalidate_result(self, node: Node, fault: FailedAttempt) -> None:
        """Turn a result that its reader cannot use into a dead letter."""
        node.completed -= 1
        node.dead_letter(fault)
        self._record(node, records.ResultInvalidated(node.key, fault.at))
        self._record(node, records.AttemptFailed(node.key, fault, 1, None, None))

    def drop_items(self, node: Node, fresh: Span, within: Span) -> None:
        self._changes.append(records.Dropped(node.key, Role.ITEMS, fresh, within))

    def release(self, node: Node, span: Span) -> None:
        """Drop items and their outcomes, which nobody will ask for again."""
        node.released.add(*span)
        node.settled.add(*span)
        for role in (Role.ITEMS, Role.RESULTS):
            self._record(node, records.Dropped(node.key, role, span, node.released.around(span[0])))
        self._check(node)

    def fail_node(self, node: Node, error: ErrorRecord) -> None:
        """Fail a node of which no item can run."""
        if not node.state.is_final:
            node.error = error
            self._settle([(node, NodeState.FAILED)])

    def consumer_finished(self, summary: Mapping[str, Any] | None = None) -> None:
        self.awaits_consumer = False
        self._summary = summary
        for node in self.nodes.values():
            self._check(node)
        self._finish_if_settled()

    def stop(self, state: RunState, error: ErrorRecord | None = None) -> None:
        """End the run early. Outcomes that are on their way are still recorded."""
        if self.is_over:
            return
        self.is_over = True
        ends = {RunState.CANCELLED: NodeState.CANCELLED, RunState.FAILED: NodeState.FAILED}
        for node in self.nodes.values():
            if state in ends and not node.state.is_final:
                node.state = ends[state]
                self._touched[node] = None
            elif node.released:
                self._touched[node] = None
        self._set_state(state, error)

    def _requeue_failed(self, record: RunRecord) -> None:
        """Give what failed fresh attempts. What was decided below it is decided again."""
        reopened: set[Node] = set()
        for node, stored in zip(self.nodes.values(), record.nodes, strict=True):
            if not reopened.isdisjoint(node.before):
                node.restore(records.NodeRecord(node.key, node.plan, records.NodeProgress()))
                self._record(node, records.FailedRequeued(node.key, wiped=True))
            elif stored.dead or node.state not in (NodeState.COMPLETED, NodeState.SKIPPED):
                node.restore(stored._replace(dead=()))
                node.failed -= len(stored.dead)
                node.state, node.error = NodeState.PENDING, None
                self._record(node, records.FailedRequeued(node.key, wiped=False))
            else:
                continue
            reopened.add(node)

    def _start(self, record: RunRecord) -> None:
        self._summary = None
        self._unsettled = 0
        for node, stored in zip(self.nodes.values(), record.nodes, strict=True):
            # A completed node has gaps where the store has lost results.
            if node.state is NodeState.COMPLETED and (
                self.awaits_consumer or not node.is_exhausted
            ):
                node.state = NodeState.RUNNING
            if node.fold_node and node.fold_node.has_outdated_totals:
                self._changes.append(records.TotalsReplaced(node.key))
            if stored.progress.running:
                self._touched[node] = None
            self._unsettled += not node.state.is_final
            for follower in node.followers:
                follower.blockers += not node.state.is_final
                follower.below_failure |= node.below_failure or node.state is NodeState.FAILED
        if self._unsettled and self.state.is_final:
            self._set_state(RunState.PENDING)
        ready = [n for n in self.nodes.values() if not n.blockers and not n.state.is_final]
        self._settle([(node, end) for node in ready if (end := self._open(node))])

    def _open(self, node: Node) -> NodeState | None:
        """Offer a node's items, as its predecessors have settled, or say how it ends at once."""
        if not node.may_run:
            return NodeState.SKIPPED
        if not node.sealed and node.plan.source and not self._expand(node):
            return NodeState.FAILED
        if not node.plan.kind.has_children:
            node.total, node.sealed = 1, True
            self._touched[node] = None
        if node.needs_check:
            self._checks.append(node)
            return None
        self._offer_unfinished(node)
        self._offer_folds(node)
        return self._end_of(node)

    def _expand(self, node: Node) -> bool:
        source = node.before[0]
        count, cap = source.value_count, node.plan.max_children
        if isinstance(count, int) and (cap is None or count <= cap):
            node.total, node.sealed = count, True
            self._record(node, records.Expanded(node.key, source.record()))
            if node.plan.folds:
                node.fold_node = FoldNode(node, node.record()._replace(values_to_fold=count))
            return True
        reason = count if isinstance(count, str) else f"it has more than max_children={cap} items"
        verb = "reduce" if node.plan.folds else "fan out"
        message = f"{node.plan.name!r} cannot {verb} the result of {source.plan.name!r}: {reason}"
        node.error = ErrorRecord("WorkflowError", message)
        return False

    def _offer_unfinished(self, node: Node) -> None:
        self._offers += [ReadyRange(node, span, due) for span, due in node.unfinished()]

    def _offer_folds(self, node: Node) -> None:
        if (fold_node := node.fold_node) and fold_node.is_needed:
            self._offers += [
                ReadyRange(fold_node, (n, n + 1)) for n in fold_node.fold.take_new_tasks()
            ]

    def _end_of(self, node: Node) -> NodeState | None:
        if self.awaits_consumer or node.needs_check or not node.is_exhausted:
            return None
        return NodeState.FAILED if node.is_failing else NodeState.COMPLETED

    def _check(self, node: Node) -> None:
        if not self.is_over and not node.state.is_final and (end := self._end_of(node)):
            self._settle([(node, end)])

    def _settle(self, ends: list[tuple[Node, NodeState]]) -> None:
        while ends and not self.is_over:
            node, state = ends.pop()
            node.state = state
            self._touched[node] = None
            self._unsettled -= 1
            for follower in node.followers:
                follower.blockers -= 1
                follower.below_failure |= node.below_failure or node.state is NodeState.FAILED
                is_ready = not follower.blockers and not follower.state.is_final
                if is_ready and (end := self._open(follower)):
                    ends.append((follower, end))
        self._finish_if_settled()

    def _finish_if_settled(self) -> None:
        if self._unsettled or self.is_over:
            return
        self.is_over = True
        states = {node.state for node in self.nodes.values()}
        self._set_state(RunState.FAILED if NodeState.FAILED in states else RunState.COMPLETED)

    def _set_state(self, state: RunState, error: ErrorRecord | None = None) -> None:
        if state is not self.state or self._summary:
            self.state = state
            self._changes.append(records.RunChanged(state, error, self._summary))

    def _record(self, node: Node, change: Change) -> None:
        self._changes.append(change)
        self._touched[node] = None
