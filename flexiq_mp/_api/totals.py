"""Reads the result of a stored `reduce`."""

from __future__ import annotations

from typing import Any

from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.status import RunState
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._store import queries, totals
from flexiq_mp._store.database import Store


def is_folded(store: Store, run: int) -> bool:
    return bool(store.read(queries.run_columns, run, "state")[0] == RunState.COMPLETED)


def stored_total(store: Store, run: int, serializer: Serializer) -> Any:
    from flexiq_mp._worker.folding import Fold

    fold = Fold.of(serializer.load(store.read(queries.code, run, "function", FOLD)[FOLD]))
    node = store.read(queries.load_summary, run).nodes[0]
    return fold.result(serializer, store.read(totals.whole, node.key))
