"""Creates, alters and deletes whole runs, outside any tracker."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from flexiq_mp._model.payloads import Payload
from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import Fingerprint, ItemChunk, Role, RunKind, RunSpec
from flexiq_mp._store import blocks, changes, file_notes, kept, repair
from flexiq_mp._store.queries import plan_to_json
from flexiq_mp._store.transaction import Transaction


def create(
    tx: Transaction,
    new: RunSpec,
    *,
    served: bool,
    keys: Iterator[int | None] | None = None,
    created_at: float | None = None,
) -> int:
    """Insert a run and return its key. A `served` run waits for `flexiq-mp worker`.

    One that already has `keys` gives its own, and then those of its nodes.
    """
    keys = keys or tx.new_keys
    run = tx.run(
        "INSERT INTO runs (key, id, kind, name, state, served, owner_pid, created_at, folder)"
        " VALUES (?, ?, ?, ?, 'pending', ?, ?, ?, (SELECT token FROM store) || ?)",
        next(keys),
        new.id,
        str(new.kind),
        new.name,
        int(served),
        None if served else os.getpid(),
        created_at or time.time(),
        os.urandom(6).hex(),
    )
    _save_spec(tx, run, new, keys, is_new=True)
    return run


def revise(tx: Transaction, run: int, new: RunSpec) -> None:
    """Give a run new code and options. Nodes that are gone lose all they had."""
    if new.kind is not RunKind.WORKFLOW:  # Its one node is named after the function.
        tx.run("UPDATE nodes SET name = ? WHERE run = ?", new.nodes[0].name, run)
    names = {plan.name for plan in new.nodes}
    for node, name in tx.rows("SELECT key, name FROM nodes WHERE run = ?", run):
        if name not in names:
            tx.run("DELETE FROM nodes WHERE key = ?", node)
    # Stored items and results may name the other definitions.
    tx.run("DELETE FROM code WHERE run = ? AND (kind <> 'definition' OR name GLOB 'world:*')", run)
    tx.run("UPDATE runs SET name = ?, kind = ? WHERE key = ?", new.name, str(new.kind), run)
    _save_spec(tx, run, new, tx.new_keys)


def replace_code(
    tx: Transaction,
    run: int,
    functions: Mapping[str, Payload],
    definitions: Mapping[str, Payload],
    fingerprint: Fingerprint,
) -> None:
    """Store new functions and definitions for a run, and keep its results."""
    changes.save_code(tx, run, "function", functions)
    changes.save_code(tx, run, "definition", definitions)
    tx.run("UPDATE recipes SET fingerprint = ? WHERE run = ?", json.dumps(fingerprint), run)


def add_settings(tx: Transaction, run: int, settings: Mapping[str, object]) -> None:
    known = json.loads(tx.value("SELECT settings FROM recipes WHERE run = ?", run))
    tx.run("UPDATE recipes SET settings = ? WHERE run = ?", json.dumps({**known, **settings}), run)


def add_items(tx: Transaction, run: int, chunks: Sequence[ItemChunk]) -> None:
    """Append items to a map that no tracker is following yet."""
    node = _only_node(tx, run)
    for chunk in chunks:
        changes.add_chunk(tx, run, node, chunk)
        total = chunk.blocks[-1].stop if chunk.blocks else 0
        tx.run(
            "UPDATE nodes SET total = max(total, ?), sealed = ? WHERE key = ?",
            total,
            int(chunk.last),
            node,
        )
    if any(chunk.reuse for chunk in chunks):
        changes.recount(tx, node)


def replace_items(tx: Transaction, run: int, chunk: ItemChunk, are_equal: bool) -> None:
    """Put items in the place of whole blocks. Only those that `are_equal` keep their outcomes."""
    node = _only_node(tx, run)
    span = chunk.blocks[0].start, chunk.blocks[-1].stop
    tx.run(
        "DELETE FROM spans WHERE node = ? AND role = ? AND start >= ? AND start < ?",
        node,
        Role.ITEMS,
        *span,
    )
    changes.add_chunk(tx, run, node, chunk)
    if are_equal:
        return
    changes.forget_outcomes(tx, node, [span])
    stale = blocks.spans(tx, node, Role.STALE)
    kept.replace(tx, node, Role.STALE, kept.without(stale, IndexSet([span])))


def renumber_lines(tx: Transaction, run: int, lines: Mapping[int, int]) -> None:
    """Record on which line of the source each of these items, the first of a block, starts."""
    node = _only_node(tx, run)
    tx.connection.executemany(
        "UPDATE spans SET line = ? WHERE node = ? AND role = ? AND start = ?",
        [(line, node, Role.ITEMS, start) for start, line in lines.items()],
    )


def update_map(
    tx: Transaction, run: int, total: int | None, stale: Sequence[int], form: str
) -> None:
    """Set aside a map's `stale` results, and its items from `total` on, so that others can follow.

    A block must begin at `total`. None leaves the input as it is.
    """
    node = _only_node(tx, run)
    before, is_sealed = tx.row("SELECT total, sealed FROM nodes WHERE key = ?", node)
    if is_sealed:
        kept.note_matched(tx, node)
    kept.tidy(tx, node)
    if total is not None:
        if total < before:
            kept.set_aside(tx, node, total, form)
        tx.run("DELETE FROM failures WHERE node = ? AND item >= ?", node, total)
        tx.run("UPDATE nodes SET total = ?, sealed = 0 WHERE key = ?", total, node)
        changes.recount(tx, node)
    mark_stale(tx, node, stale)


def mark_stale(tx: Transaction, node: int, indices: Sequence[int]) -> None:
    """Make the results of just these items stale. Those that were, and are no longer, come back."""
    chosen, was_stale = IndexSet.of(indices), blocks.spans(tx, node, Role.STALE)
    if chosen or was_stale:
        outdated = kept.within(blocks.spans(tx, node, Role.RESULTS), chosen)
        restored = kept.without(was_stale, chosen)
        kept.add(tx, node, Role.RESULTS, restored)
        kept.replace(tx, node, Role.STALE, sorted(outdated + kept.within(was_stale, chosen)))
        for start, stop, *_ in outdated:
            changes.cut_out_results(tx, node, start, stop)
        for start, stop, *_ in outdated + restored:
            tx.run(
                "DELETE FROM failures WHERE node = ? AND item >= ? AND item < ?", node, start, stop
            )
        changes.recount(tx, node)


def forget_kept(tx: Transaction, node: int) -> None:
    """Drop the results that a node has set aside, and what it knows of shared files."""
    kept.drop_all(tx, node)
    file_notes.forget(tx, node)
    tx.run("DELETE FROM indexed_nodes WHERE node = ?", node)


def note_owner(
    tx: Transaction, run: int, *, served: bool | None = None, checks_items: bool = True
) -> None:
    """Record this process as the owner, forget what is lost, and remove files that no row names.

    A caller that has just read or replaced every stored item need not have them checked again.
    """
    tx.run(
        "UPDATE runs SET owner_pid = ?, served = coalesce(?, served),"
        # If it is still running, its last owner was killed.
        " state = CASE state WHEN 'running' THEN 'pending' ELSE state END WHERE key = ?",
        os.getpid(),
        served,
        run,
    )
    if not tx.blob_store.is_durable:
        return
    if lost := repair.find_lost(tx, run, with_items=checks_items):
        kept.drop_lost(tx, run, lost)
        repair.forget_lost(tx, run, lost)
    if folder := tx.folder(run):
        file_notes.absorb_journals(tx, run)
        names = tx.rows(
            "SELECT DISTINCT blob FROM parcels WHERE blob > ?1 || '/' AND blob < ?1 || '0'", folder
        )
        tx.blob_store.sweep(folder, {*(name for (name,) in names), *tx.dropped_blobs})


def restart(tx: Transaction, run: int, *, keep_items: bool = False) -> None:
    """Forget all of a run's outcomes, and unless told otherwise its items too."""
    for node, total in tx.rows("SELECT key, total FROM nodes WHERE run = ?", run):
        forget_kept(tx, node)
        if keep_items:
            changes.forget_outcomes(tx, node, [(0, total)])
        else:
            changes.reset(tx, node)
            changes.recount(tx, node)


def hand_to_workers(tx: Transaction, run: int) -> None:
    """Queue a run for `flexiq-mp worker`."""
    tx.run("UPDATE runs SET served = 1, owner_pid = NULL WHERE key = ?", run)


def request_cancel(tx: Transaction, run: int) -> None:
    """Ask the run's owner, in whichever process, to cancel it."""
    tx.run(
        "UPDATE runs SET cancel_requested = 1 WHERE key = ? AND state IN ('pending', 'running')",
        run,
    )


def delete(tx: Transaction, run: int) -> None:
    tx.run("DELETE FROM runs WHERE key = ?", run)


def sweep_folders(tx: Transaction) -> None:
    """Remove the blobs of runs that were deleted, or whose creation was cut short."""
    if found := tx.blob_store.folders():
        token = tx.value("SELECT token FROM store")
        for folder in found - {folder for (folder,) in tx.rows("SELECT folder FROM runs")}:
            if folder.startswith(token) and folder.isalnum():
                tx.blob_store.sweep(folder, ())


def _only_node(tx: Transaction, run: int) -> int:
    return int(tx.value("SELECT key FROM nodes WHERE run = ?", run))


def _save_spec(
    tx: Transaction, run: int, new: RunSpec, keys: Iterator[int | None], *, is_new: bool = False
) -> None:
    """Write a run's settings, fingerprint, nodes and code."""
    settings, fingerprint = json.dumps(new.settings), json.dumps(new.fingerprint)
    tx.run("INSERT OR REPLACE INTO recipes VALUES (?, ?, ?)", run, settings, fingerprint)
    tx.connection.executemany(
        "INSERT INTO nodes (key, run, name, position, plan) VALUES (?, ?, ?, ?, ?)"
        " ON CONFLICT (run, name) DO UPDATE SET position = excluded.position, plan = excluded.plan",
        [(next(keys), run, plan.name, at, plan_to_json(plan)) for at, plan in enumerate(new.nodes)],
    )
    changes.save_code(tx, run, "function", new.functions, is_new=is_new)
    changes.save_code(tx, run, "initializer", new.initializer, is_new=is_new)
    changes.save_code(tx, run, "definition", new.definitions, is_new=is_new)
