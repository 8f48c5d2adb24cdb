"""Lets the workers read parts of files for a source, as the items of a hidden, temporary run."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from queue import Empty

from flexiq_mp._coordinator import commands
from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._formats.files.contracts import Scan, Scanned
from flexiq_mp._formats.files.scan_task import run_scan
from flexiq_mp._model.options import SCAN_QUEUE, TaskOptions
from flexiq_mp._model.payloads import Block
from flexiq_mp._model.records import ItemChunk, NodeKind
from flexiq_mp._runs.read_ahead import ResultReleaser
from flexiq_mp._runs.spec import RunBuilder

_BLOCKS_PER_SLOT = 8  # Each that waits holds a descriptor.
_PATIENCE_SECONDS = 1.0


def describe_run(builder: RunBuilder, blob_folder: str) -> RunBuilder:
    """Describe a run of scans whose rows are bound for the store with that `blob_folder`."""
    options = TaskOptions(priority=sys.maxsize, queue=SCAN_QUEUE)
    return builder.for_map(functools.partial(run_scan, blob_folder), options, NodeKind.SCAN)


class PoolScans:
    """Feeds a started run of scans, on the thread of the source that needs them.

    A scan that fails, or for which no worker is free, is done on that thread. So its error is
    raised as it is, and reading never waits for slow items.
    """

    def __init__(self, session: RunSession, slots: int) -> None:
        self._session = session
        self._slots = slots
        self._releaser = ResultReleaser(session, with_outcomes=True)
        self._finished: dict[int, Scanned | None] = {}
        self._patience = _PATIENCE_SECONDS
        self._sent = 0

    def results(self, scans: Iterable[Scan]) -> Iterator[Scanned]:
        unsent, waiting = iter(scans), deque[Scan]()
        if (first := next(unsent, None)) is None:
            return
        unsent = itertools.chain([first], unsent)
        ahead = max(2, _BLOCKS_PER_SLOT * self._slots // getattr(first, "blocks", 2))
        for index in itertools.count():
            if 2 * len(waiting) <= ahead:
                waiting += self._send(list(itertools.islice(unsent, ahead - len(waiting))))
            if not waiting:
                return
            scan = waiting.popleft()
            yield self._wait_for(index) or scan()

    def _send(self, scans: list[Scan]) -> list[Scan]:
        if scans:
            serializer = self._session.serializer
            blocks = list(serializer.blocks(scans, self._sent, snapshots=False))
            chunk = ItemChunk(blocks, definitions=serializer.take_definitions())
            self._session.send(commands.AddItems(chunk))
            self._sent += len(scans)
        return scans

    def _wait_for(self, index: int) -> Scanned | None:
        session = self._session
        while index not in self._finished:
            if session.has_ended:
                return None
            try:
                event = session.events.get(timeout=self._patience)
            except Empty:
                is_withdrawn = session.ask(commands.Withdraw(index, index + 1))
                self._patience = 0 if is_withdrawn else _PATIENCE_SECONDS
                if is_withdrawn:
                    return None
            else:
                self._patience = _PATIENCE_SECONDS
                if isinstance(event, commands.ResultEvent):
                    self._note(event)
        self._releaser.add(index, index + 1)
        return self._finished.pop(index)

    def _note(self, event: commands.ResultEvent) -> None:
        self._finished |= {letter.at: None for letter in event.dead}
        for block in event.results:
            (result,), broken = self._session.serializer.unpack(block)
            if broken:
                self._finished[block.start] = None
            else:
                facts, lengths = result.value
                pairs = zip(lengths, result.payloads, strict=True)
                rows = [Block(0, length, 0, payload) for length, payload in pairs]
                self._finished[block.start] = facts, rows
