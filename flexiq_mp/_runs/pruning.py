"""Removes a store's old runs and kept results, under the claims that `RunManager` takes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from flexiq_mp._store import kept, overview, queries, runs
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction

_PRUNED_AT_ONCE = 256  # runs, in one transaction


def prune(
    store: Store,
    before: float,
    try_claim: Callable[[int], contextlib.AbstractContextManager[Claim | None]],
) -> list[str]:
    listing, deleted = store.read(queries.listing), list[str]()
    for at in range(0, len(listing), _PRUNED_AT_ONCE):
        ids = {key: run_id for key, run_id, _ in listing[at : at + _PRUNED_AT_ONCE]}
        # Asked first, so as never to hold up a waiting run; and again once it is ours.
        old = store.read(_ended_before, ids, before)
        with contextlib.ExitStack() as claims:
            ours = [key for key in old if claims.enter_context(try_claim(key))]
            if ours:
                deleted += map(ids.__getitem__, store.write(_delete_ended, ours, before))
        for key in store.read(_with_kept_results, ids.keys() - old):
            with try_claim(key) as claim:
                if claim:
                    claim.write(kept.drop_unused, before)
    if deleted:
        store.write(runs.sweep_folders)
    store.vacuum()
    return deleted


def _ended_before(tx: Transaction, keys: Iterable[int], moment: float) -> list[int]:
    """Return those of the runs that are still stored, and ended before that moment."""
    found, waiting = [], set(queries.to_serve(tx))
    for key in keys:
        row = tx.row("SELECT created_at, finished_at FROM runs WHERE key = ?", key)
        if row and key not in waiting:
            created_at, ended_at = row
            if ended_at is None:  # Its owner was killed, so its last batch counts.
                ended_at = max([created_at, *(each.end for each in overview.stretches(tx, key))])
            if ended_at < moment:
                found.append(key)
    return found


def _delete_ended(tx: Transaction, keys: Iterable[int], moment: float) -> list[int]:
    for key in (ended := _ended_before(tx, keys, moment)):
        runs.delete(tx, key)
    return ended


def _with_kept_results(tx: Transaction, keys: Iterable[int]) -> list[int]:
    return [key for key in keys if kept.has_any(tx, key) and not queries.to_serve(tx, key)]
