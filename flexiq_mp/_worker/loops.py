"""Chooses the loop for a batch. A worker imports the rarer ones only when it needs them."""

from __future__ import annotations

from flexiq_mp._ipc.messages import RunBatch
from flexiq_mp._worker.item_loop import ItemLoop


def loop_class(batch: RunBatch) -> type[ItemLoop]:
    if batch.groups:
        from flexiq_mp._worker.group_loop import GroupLoop

        return GroupLoop
    if batch.is_folded:
        from flexiq_mp._worker.fold_loop import FoldLoop

        return FoldLoop
    return ItemLoop
