"""A small run of a temporary store, held in memory until the store's next transaction.

Most small calls are deleted before anything reads them, and so cost no SQL at all. Every
transaction first writes the runs that are held, so no reader can tell the difference.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from flexiq_mp._model import records
from flexiq_mp._model.payloads import Block, Payload
from flexiq_mp._model.records import (
    Change,
    ItemChunk,
    NodeProgress,
    NodeRecord,
    RunKind,
    RunRecord,
    RunSpec,
)
from flexiq_mp._model.states import RunState
from flexiq_mp._store import changes, runs
from flexiq_mp._store.transaction import TEMPORARY_KEYS, Transaction

_MAX_BYTES = 64 << 10  # of its items and results together
_MAX_CHANGES = 64


class UnwrittenRun:
    """A new map with all its items, and its changes so far. The store's lock guards those."""

    def __init__(self, spec: RunSpec, chunk: ItemChunk) -> None:
        self.key, self.node = next(TEMPORARY_KEYS), next(TEMPORARY_KEYS)
        self.spec = spec
        self.chunk = chunk
        self.may_be_written = False  # Ctrl-C can strike between its commit and its removal.
        self._created_at = time.time()
        self._changes: list[Change] = []
        self._room = _MAX_BYTES

    @classmethod
    def of(cls, spec: RunSpec, chunks: Sequence[ItemChunk]) -> UnwrittenRun | None:
        """Return the run, or None unless it is a small map whose items are all there."""
        is_whole = len(chunks) == 1 and chunks[0].last and chunks[0].blocks
        # SQLite refuses some names, and must say so to this run's caller.
        if spec.kind is not RunKind.MAP or not is_whole or not spec.name.isprintable():
            return None
        run = cls(spec, chunks[0])
        return run if run._take_room(run.chunk.blocks) else None

    def record(self) -> RunRecord:
        """Return what `queries.record` would, before any change."""
        spec, progress = self.spec, NodeProgress(total=self.chunk.blocks[-1].stop, sealed=True)
        nodes = [NodeRecord(self.node, spec.nodes[0], progress)]
        state = RunState.PENDING
        return RunRecord(self.key, spec.id, spec.kind, spec.name, state, spec.settings, nodes)

    def shared_code(self) -> dict[str, dict[str, Payload]]:
        """Return what `queries.shared_code` would."""
        definitions = {**self.spec.definitions, **self.chunk.definitions}
        return {"initializer": dict(self.spec.initializer), "definition": definitions}

    def item_blocks(self, start: int, stop: int) -> list[Block]:
        return [block for block in self.chunk.blocks if block.start < stop and start < block.stop]

    def add_changes(self, made: list[Change]) -> bool:
        """Hold these changes too. Return False unless they are the usual progress, and small."""
        for change in made:
            if type(change) is records.BlocksAdded:
                if not self._take_room(change.blocks):
                    return False
            elif type(change) is records.RunChanged:
                if change.state.is_final:
                    return False
            elif type(change) is not records.NodeChanged:
                return False
        if self.may_be_written or len(self._changes) > _MAX_CHANGES:
            return False
        self._changes += made
        return True

    def write(self, tx: Transaction) -> None:
        """Write the run and its changes, unless an earlier attempt has."""
        self.may_be_written = True
        if not tx.row("SELECT 1 FROM runs WHERE key = ?", self.key):
            keys = iter((self.key, self.node))
            runs.create(tx, self.spec, served=False, keys=keys, created_at=self._created_at)
            runs.add_items(tx, self.key, [self.chunk])
            changes.apply(tx, self.key, self._changes)

    def _take_room(self, blocks: Sequence[Block]) -> bool:
        for block in blocks:
            self._room -= block.payload.size
        return self._room >= 0
