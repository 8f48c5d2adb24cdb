"""Measures the waiting work, for a pool that has to ask for its slots."""

from __future__ import annotations

import math
import sys

from flexiq_mp._pool.protocol import SlotDemand
from flexiq_mp._scheduling.dispatcher import Dispatcher
from flexiq_mp._scheduling.throttle import Parent, Receiver, Request

_MIN_BATCH_SECONDS = 0.001


def measure(dispatcher: Dispatcher) -> SlotDemand:
    slots = batches = 0
    waiting: list[tuple[Request, int]] = []
    for receiver in dispatcher.receivers.values():
        lines = {parent: _waiting_for(receiver, parent) for parent in (None, *receiver.parents)}
        counts = {
            parent: sum(_count_batches(*each) for each in line) for parent, line in lines.items()
        }
        limit = receiver.throttle.concurrency_per_parent or sys.maxsize
        slots += _admitted(counts, {p: p.concurrency - p.running for p in receiver.parents})
        batches += _admitted(counts, {p: limit - p.running for p in receiver.parents})
        waiting += [each for line in lines.values() for each in line]
    requests = [request for request, _ in waiting]
    running = [held[0].request for held in dispatcher.busy.values()]
    return SlotDemand(
        slots,
        batches,
        sum(items * (request.sizer.seconds_per_item or 0.0) for request, items in waiting),
        all(each.sizer.seconds_per_item and each.owner[1].sealed for each in requests),
        list(dict.fromkeys(each.owner[1].plan.name for each in requests + running)),
    )


def _waiting_for(receiver: Receiver, parent: Parent | None) -> list[tuple[Request, int]]:
    """List the requests that only this parent may run, or any if None, with their items' count."""
    queued = [(piece.request, len(piece.items)) for piece in parent.pieces] if parent else []
    return queued + [(request, len(request.waiting)) for request in receiver.line_of(parent)]


def _count_batches(request: Request, items: int) -> int:
    """Count the batches that these items would make, if each were just worth a slot."""
    quick = _MIN_BATCH_SECONDS / (request.sizer.seconds_per_item or math.inf)
    return math.ceil(items / max(quick, request.groups.size if request.groups else 1))


def _admitted(counts: dict[Parent | None, int], rooms: dict[Parent, int]) -> int:
    """Count the batches that could start at once, if each parent had this much room."""
    rooms = {parent: max(room, 0) for parent, room in rooms.items()}
    tied = sum(min(counts[parent], room) for parent, room in rooms.items())
    return min(tied + counts[None], sum(rooms.values()))
