"""A run while the coordinator follows it: its tracker, and its batches in the pool."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Sequence
from functools import partial

from flexiq_mp._coordinator.commands import ResultEvent
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._ipc.messages import FileTracking, JobSpec, TaskSpec
from flexiq_mp._model.fold_tree import FOLD, subtree_at
from flexiq_mp._model.payloads import Block, ErrorRecord, NodeResults, Payload
from flexiq_mp._model.ranges import IndexSet, Span, count_in
from flexiq_mp._model.records import ItemChunk, Role, RunRecord
from flexiq_mp._pool.protocol import Batch, PoolRun
from flexiq_mp._scheduling import sizing
from flexiq_mp._scheduling.dispatcher import Assignment
from flexiq_mp._scheduling.folding import TASK_BYTES
from flexiq_mp._scheduling.nodes import FoldNode, Node
from flexiq_mp._scheduling.throttle import Request
from flexiq_mp._scheduling.tracker import ReadyRange, Tracker
from flexiq_mp._store import blocks, file_notes, queries, totals
from flexiq_mp._store.transaction import Transaction
from flexiq_mp.errors import StoreError

_keys = itertools.count(1)


class ActiveRun:
    """A loaded run. Only the coordinator's thread touches it."""

    def __init__(self, session: RunSession, *, allows_gaps: bool) -> None:
        self.session = session
        self._allows_gaps = allows_gaps
        self.key = session.claim.run
        self.store = session.claim.store
        self._read = self.store.read_trusted
        # Its code and items do not change, so they serve even after it has been written.
        held = self._held = self.store.unwritten.get(self.key)
        record, code = (held.record(), held.shared_code()) if held else self._read(_load, self.key)
        config = session.config
        self.tracker = Tracker(
            record,
            requeue_failed=config.requeues_failed,
            awaits_consumer=config.awaits_consumer,
            is_temporary=not self.store.is_durable,
        )
        self.partition_key = record.partition_key
        self._shared_files: list[str] | None = record.settings.get("files")
        self._loaded_at = time.time_ns()
        spec = JobSpec(next(_keys), config.environment)
        for identity, payload in code["initializer"].items():
            spec = spec._replace(initializer=payload, initializer_id=identity)
        self.job = PoolRun(spec, list(code["definition"].items()), session)
        self.requests: dict[Node, Request] = {}
        self.batches: dict[Assignment, Batch | None] = {}  # None until it has been sent
        self.busy_nodes: set[Node] = set()
        self.events: list[ResultEvent] = []  # for the consumer, after the next commit
        self.parked: list[ReadyRange] = []  # while the store is written on another thread
        self.behind_folds: list[ReadyRange] = []  # while a `reduce` has too many results to fold
        self.error: BaseException | None = None
        self.age: int | None = None  # its place in line, from a backlog until its first offer
        self.withdraws_all = False  # also what workers hand back later
        self.has_store_failed = False  # so nothing more can be recorded
        self._has_told_of_memory = False
        self._used_up = IndexSet()
        self.open_blocks: dict[Node, Block] = {}  # see `_item_blocks`
        self._tasks: dict[Node, TaskSpec] = {}

    @property
    def only_node(self) -> Node:
        return next(iter(self.tracker.nodes.values()))

    def is_folding_behind(self, slots: int) -> bool:
        """Tell whether this is a `reduce` whose results come faster than they are folded."""
        node = self.only_node
        if node.fold_node is None or node not in self.requests:
            return False
        return node.fold_node.fold.unfolded > self.requests[node].sizer.max_unfolded(slots)

    def add_items(self, chunk: ItemChunk) -> None:
        self.job.definitions += chunk.definitions.items()
        self.tracker.add_items(self.only_node, chunk)
        request = self.request_for(self.only_node)
        request.block_ends += [stop for start, stop, _, _ in chunk.blocks if stop - start > 1]
        request.to_come = chunk.to_come

    def release(self, spans: Sequence[Span], *, with_outcomes: bool) -> None:
        for span in spans:
            if with_outcomes:
                self.tracker.release(self.only_node, span)
            else:
                self._used_up.add(*span)
                self.tracker.drop_items(self.only_node, span, self._used_up.around(span[0]))

    def report_withdrawn(self, spans: Sequence[Span]) -> None:
        self.events.append(ResultEvent((), (), 1, 1.0, withdrawn=spans))

    def tell_of_memory(self, running: int, slots: int, free: float) -> None:
        """Say, once in a run, that memory holds workers back."""
        if not self._has_told_of_memory:
            self._has_told_of_memory = True
            self.session.output.write(
                2,
                f"flexiq-mp: memory holds workers back: {running} of {slots} are running, with"
                f" {free / 1e6:,.0f} MB free\n",
            )

    def request_for(self, node: Node) -> Request:
        if node not in self.requests:
            config = self.session.config
            request = Request((self, node), node.plan.options, self.partition_key)
            request.sizer.target, request.folds = config.batch_seconds, _folds_results(node)
            if isinstance(node, FoldNode):
                request.sizer.max_items = 1  # A fold task is a batch by itself.
            is_one_by_one = not (node.plan.folds or request.groups or request.demand.is_per_item)
            request.allows_gaps = self._allows_gaps and is_one_by_one
            if config.allows_trial and node.sealed and 1 < node.total <= sizing.MAX_TRIAL_ITEMS:
                request.sizer.trial = node.total
            self.requests[node] = request
        return self.requests[node]

    def build(self, assignment: Assignment, is_only_slot: bool) -> Batch:
        """The batch for an assignment, cut short if its items are large, or at a block's end."""
        node: Node = assignment.request.owner[1]
        start, stop = assignment.start, assignment.stop
        is_alone = assignment.reservation.is_alone or is_only_slot
        if isinstance(node, FoldNode):
            return self._fold_batch(node, start, is_alone)
        items: list[Block] = []
        first, last = subtree_at(start)
        is_folded = _folds_results(node) and start == first and stop <= last
        budget = sizing.MAX_FOLDED_BYTES if is_folded else assignment.request.sizer.max_bytes
        groups = assignment.request.groups
        if node.plan.kind.has_children:
            items = self._item_blocks(node, start, stop, budget)
            if len(items) > 1 and stop < items[-1].stop and not is_folded:
                del items[-1]  # or two workers would each unpickle that block
            if groups and items[-1].stop < stop:
                stop = min(stop, groups.end_near(start, items[-1].stop))
                items = [block for block in items if block.start < stop]
                if items[-1].stop < stop:
                    items += self._read(blocks.blocks, node.key, Role.ITEMS, items[-1].stop, stop)
            stop = min(stop, items[-1].stop)
        spans = assignment.scattered.within(start, stop) if assignment.scattered else []
        if assignment.scattered:
            stop, has_items = spans[-1][1], IndexSet(spans).within
            items = [block for block in items if has_items(block.start, block.stop)]
        inputs = [] if node.plan.kind.has_children else self._read(self._inputs, node)
        steal_after = assignment.request.sizer.steal_after(count_in(spans) or stop - start)
        if assignment.is_trial:
            steal_after = sizing.TRIAL_SECONDS
        return Batch(
            self.job,
            self._task(node, asks_memory=assignment.reservation.allowance is not None),
            start,
            stop,
            items,
            inputs,
            steal_after,
            assignment.is_trial,
            groups and groups.within(start, stop),
            assignment.reservation.allowance,
            is_alone,
            is_folded and stop - start >= sizing.MIN_FOLDED_ITEMS,
            spans,
        )

    def _fold_batch(self, fold_node: FoldNode, number: int, is_alone: bool) -> Batch:
        start, stop = fold_node.fold.tasks[number]
        role = Role.ITEMS if fold_node.node.plan.source else Role.RESULTS
        budget = TASK_BYTES if stop <= subtree_at(start)[1] else sys.maxsize
        found, stop = self._read(totals.inputs, fold_node.key, role, (start, stop), budget)
        fold_node.fold.shorten(number, stop)
        task = self._task(fold_node, asks_memory=False)
        inputs = [_to_fold(found, start, stop, fold_node.node.plan.source or "")]
        steal_after = sizing.TARGET_SECONDS  # for a batch that waits behind it
        return Batch(self.job, task, number, number + 1, [], inputs, steal_after, is_alone=is_alone)

    def _item_blocks(self, node: Node, start: int, stop: int, budget: int) -> list[Block]:
        """Load the blocks of a range. One that reaches beyond it is kept for the next batch."""
        last = self.open_blocks.pop(node, None)
        if last and last.start <= start and stop <= last.stop:
            found = [last]
        elif self._held:
            found = self._held.item_blocks(start, stop)
        else:
            found = self._read(blocks.blocks, node.key, Role.ITEMS, start, stop, budget)
        if stop < found[-1].stop and not found[-1].payload.lost:
            self.open_blocks[node] = found[-1]
        return found

    def _inputs(self, tx: Transaction, node: Node) -> list[NodeResults]:
        nodes = self.tracker.nodes
        inputs = [blocks.outcomes(tx, nodes[name].record()) for name in node.plan.inputs]
        for outcomes in inputs:
            _require_intact(outcomes.results)
        return [_to_fold(totals.whole(tx, node.key), 0, 0)] if node.plan.folds else inputs

    def _code(self, name: str) -> Payload:
        if self._held:
            return self._held.spec.functions[name]
        return self._read(queries.function, self.key, name)

    def _task(self, node: Node, *, asks_memory: bool) -> TaskSpec:
        if node not in self._tasks:
            self._tasks[node] = self._new_task(node, asks_memory=asks_memory)
        return self._tasks[node]

    def _new_task(self, node: Node, *, asks_memory: bool) -> TaskSpec:
        plan, config = node.plan, self.session.config
        task = partial(
            TaskSpec,
            next(_keys),
            self.job.spec.key,
            plan.name,
            timeout=plan.options.task_timeout,
            is_durable=self.store.is_durable,
            blob_folder=self.store.blob_folder,
            files=self._file_tracking(node),
        )
        if isinstance(node, FoldNode):
            fold = self._code(plan.name if node.node.plan.source else FOLD)
            return task("fold", Payload(b""), fold=fold)
        caps = [
            sys.maxsize if follower.plan.max_children is None else follower.plan.max_children
            for follower in node.followers
            if follower.plan.source == plan.name and not plan.kind.has_children
        ]
        has_inputs = plan.kind.has_children and plan.inputs
        return task(
            str(plan.kind),
            self._code(plan.name),
            plan.options.seed,
            part_limit=max(caps, default=None),
            wrapper=config.adapter,
            fold=self._code(FOLD) if plan.folds and not plan.source else None,
            takes_groups=bool(plan.options.batch_size),
            outer_seed=config.outer_seed,
            flatten=plan.flatten,
            inputs=self._read(self._inputs, node) if has_inputs else (),
            asks_memory=asks_memory,
        )

    def _file_tracking(self, node: Node) -> FileTracking | None:
        if self._shared_files is None or not self.store.path:
            return None
        cwd = self.session.config.environment.cwd or ""
        journal = self._read(file_notes.journal_prefix, self.key, node.key)
        return FileTracking(self.store.path, self._shared_files, self._loaded_at, cwd, journal)


def _load(tx: Transaction, run: int) -> tuple[RunRecord, dict[str, dict[str, Payload]]]:
    return queries.record(tx, run), queries.shared_code(tx, run)


def _folds_results(node: Node) -> bool:
    """Tell whether the node's workers may fold its results as they come."""
    return node.plan.folds and not (node.plan.source or node.plan.options.batch_size)


def _to_fold(found: Sequence[Block], start: int, stop: int, step: str = "") -> NodeResults:
    """Wrap blocks as a fold's input. `step` gave the values, unless they are the node's own."""
    _require_intact(found)
    return NodeResults(step, True, start, stop, found, (), (), ErrorRecord("", ""))


def _require_intact(found: Sequence[Block]) -> None:
    for block in found:
        if block.payload.lost:  # since the run was claimed; a retry computes it again
            raise StoreError(block.payload.lost)
