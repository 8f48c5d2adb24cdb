"""Remembers what one worker has been told, so that nothing is sent to it twice."""

from __future__ import annotations

from flexiq_mp._ipc.messages import (
    AddDefinitions,
    CallerEnvironment,
    Forget,
    Message,
    Open,
)
from flexiq_mp._model.payloads import Block
from flexiq_mp._pool.protocol import Batch


class _SentRun:
    """The part of one run that the worker has been sent."""

    def __init__(self) -> None:
        self.definitions = 0
        self.last_blocks: dict[int, int | None] = {}  # by task, where its last block starts


class SentCache:
    """Builds the messages for one worker, whose `ReceivedCache` holds what they leave out.

    The reactor's thread owns it.
    """

    def __init__(self) -> None:
        self._runs: dict[int, _SentRun] = {}
        self._unsent: list[Message] = []
        self._environment: CallerEnvironment | None = None

    def messages_for(self, batch: Batch, seq: int) -> list[Message]:
        """Return what the worker still lacks for this batch, and last the `RunBatch`."""
        messages = self.take_unsent()
        run, task = batch.job, batch.task
        if (sent := self._runs.get(task.job)) is None:
            sent = self._runs[task.job] = _SentRun()
            if run.spec.context is not self._environment:
                self._environment = run.spec.context
                messages.append(self._environment)
            messages.append(Open(run.spec.key, run.spec.initializer, run.spec.initializer_id))
        if sent.definitions < len(run.definitions):
            messages.append(AddDefinitions(task.job, dict(run.definitions[sent.definitions :])))
            sent.definitions = len(run.definitions)
        if task.key not in sent.last_blocks:
            messages.append(task)
        last_start = sent.last_blocks.get(task.key)
        blocks: list[Block | None] = [None if b.start == last_start else b for b in batch.blocks]
        sent.last_blocks[task.key] = batch.blocks[-1].start if blocks else None
        messages.append(batch.message(seq, blocks))
        return messages

    def forget(self, run: int) -> bool:
        """Queue a `Forget` for the next messages. Return False if the worker never knew the run."""
        if is_known := bool(self._runs.pop(run, None)):
            self._unsent.append(Forget(run))
        return is_known

    def take_unsent(self) -> list[Message]:
        unsent, self._unsent = self._unsent, []
        return unsent
