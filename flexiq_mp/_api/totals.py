"""Reads the result of a stored `reduce`."""

from __future__ import annotations

from typing import Any

from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.payloads import Block
from flexiq_mp._model.states import RunState
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._store import queries, totals
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction
from flexiq_mp.errors import NotRunError


def is_folded(store: Store, run: int) -> bool:
    return bool(store.read(queries.run_columns, run, "state")[0] == RunState.COMPLETED)


def stored_total(store: Store, run: int, serializer: Serializer) -> Any:
    """Return the total of a run that has completed. Only an empty one loads its functions."""
    from flexiq_mp._worker.folding import Fold, read_total

    whole = store.read(_whole_total, run)
    if whole and (total := read_total(serializer, whole[0])):
        return total[0]
    fold = Fold.of(serializer.load(store.read(queries.function, run, FOLD)))
    return fold.result(serializer, [])


def _whole_total(tx: Transaction, run: int) -> list[Block]:
    record = queries.load_summary(tx, run, with_settings=False)
    node = record.nodes[0]
    whole = totals.whole(tx, node.key)
    if not node.progress.sealed or (whole[0].stop if whole else 0) != node.progress.total:
        raise NotRunError(
            f"run {record.id!r} has no total now: another call is changing it, or it was lost."
            " Wait for that call, or retry() the run"
        )
    return whole
