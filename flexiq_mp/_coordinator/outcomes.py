"""Passes a batch's outcomes on to its sizer, its tracker and its consumer."""

from __future__ import annotations

from flexiq_mp._coordinator.active_run import ActiveRun
from flexiq_mp._coordinator.commands import ResultEvent
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._model.records import BatchTiming
from flexiq_mp._pool.protocol import Batch, BatchResult
from flexiq_mp._scheduling.dispatcher import Assignment
from flexiq_mp._scheduling.nodes import FoldNode, Node


def measure(assignment: Assignment, batch: Batch, outcome: BatchResult, ran: int) -> None:
    """Tell the batch's sizer what its items took."""
    sizer = assignment.request.sizer
    if not outcome.final:
        if not assignment.overran and batch.size > 1:
            sizer.forget()
        assignment.overran = True
    elif ran and (ran == batch.size or not assignment.overran):
        payloads = {id(block.payload): block.payload for block in outcome.results}
        sizer.observe(ran, outcome.seconds, sum(each.size for each in payloads.values()))


def record(
    run: ActiveRun,
    node: Node,
    outcome: BatchResult,
    timing: BatchTiming,
    now: float,
    round_trip: float,
) -> None:
    tracker = run.tracker
    if outcome.is_indexed:
        tracker.note_indexed(node)
    if outcome.parts is not None:
        tracker.add_parts(node, outcome.parts)
    if outcome.results:
        tracker.add_results(node, outcome.results, timing)
    letters = [tracker.add_fault(node, fault, timing, now) for fault in outcome.faults]
    if run.session.config.wants_results:
        sizer = run.requests[node].sizer
        size = sizer.full_size(round_trip)
        run.events.append(
            ResultEvent(outcome.results, [*filter(None, letters)], size, sizer.bytes_per_item)
        )


def record_fold(
    run: ActiveRun, fold_node: FoldNode, outcome: BatchResult, timing: BatchTiming, now: float
) -> ErrorRecord | None:
    """Record a fold task's outcome. Return its error if it is out of attempts."""
    for block in outcome.results:
        run.tracker.add_total(fold_node, block, timing)
    for fault in map(fold_node.with_place, outcome.faults):
        if run.tracker.add_fold_fault(fold_node, fault, timing, now):
            return fault.error
    return None
