"""Sets results aside when a run's input changes, and takes them back where they still hold.

Only rows of `spans` move. A result stays in its payload, and is known by that and its offset.

- When a map's or a fan-out's items change, the items and results from there on become a
  *generation*: spans of the kept roles, at `base` plus their old index. A newer generation has a
  lower base, so that in order of position the latest of equal items comes first.
- A result whose files have changed stays at its index, in the role STALE.
- A plain step that may have to run again has its result in STALE, and a generation with base 0.
- In a workflow, a generation's `form` stands for the step's arguments. Its spans of the role INPUTS
  are the values of earlier steps from which its results came.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import Role, StoredSpan
from flexiq_mp._store import blocks
from flexiq_mp._store.transaction import Transaction

STRIDE = 1 << 40  # between the bases of generations
_FIRST_BASE = 1 << 62


class Generation(NamedTuple):
    """The items that one update set aside. `has_left` once a whole input has come without them."""

    base: int
    form: str  # Only items that were read in the same way can match.
    has_left: bool


def generations(tx: Transaction, node: int, only_form: str | None = None) -> list[Generation]:
    """Return a node's generations, or those of one form, the newest first."""
    rows = tx.rows("SELECT base, form, has_left FROM generations WHERE node = ? ORDER BY 1", node)
    found = [Generation(base, form, bool(has_left)) for base, form, has_left in rows]
    return [each for each in found if only_form in (None, each.form)]


def set_aside(tx: Transaction, node: int, start: int, form: str = "") -> int:
    """Make a generation of the items from `start` on, and their results. Return its base.

    A block must begin at `start`.
    """
    lowest = tx.value("SELECT min(base) FROM generations WHERE node = ?", node)
    base = (lowest or _FIRST_BASE) - STRIDE
    ended = tx.value(
        "SELECT finished_at FROM runs WHERE key = (SELECT run FROM nodes WHERE key = ?)", node
    )
    tx.run("INSERT INTO generations VALUES (?, ?, ?, 0, ?)", node, base, form, ended or time.time())
    moves = {
        Role.ITEMS: Role.KEPT_ITEMS,
        Role.RESULTS: Role.KEPT_RESULTS,
        Role.STALE: Role.KEPT_RESULTS,
    }
    for old, new in moves.items():
        _copy(tx, node, old, node, new, base, start)
        tx.run("DELETE FROM spans WHERE node = ? AND role = ? AND start >= ?", node, old, start)
        tx.run(
            "UPDATE spans SET stop = ?3 WHERE node = ?1 AND role = ?2 AND stop > ?3",
            node,
            old,
            start,
        )
    return base


def set_step_aside(tx: Transaction, node: int, form: str) -> None:
    """Copy a plain step's result and parts, as the generation with base 0."""
    drop_stale(tx, node)
    tx.run("INSERT INTO generations VALUES (?, 0, ?, 1, ?)", node, form, time.time())
    _copy(tx, node, Role.RESULTS, node, Role.STALE)
    _copy(tx, node, Role.PARTS, node, Role.STALE_PARTS)


def restore_parts(tx: Transaction, node: int) -> None:
    _copy(tx, node, Role.STALE_PARTS, node, Role.PARTS)


def note_matched(tx: Transaction, node: int) -> None:
    """Record that the node's whole input has been matched: what is still kept has left it."""
    tx.run("UPDATE generations SET has_left = 1 WHERE node = ? AND NOT has_left", node)


def to_check(tx: Transaction, run: int) -> set[int]:
    """Return the steps of a workflow that have results set aside, which may hold after all."""
    rows = tx.rows(
        "SELECT key FROM nodes WHERE run = ? AND ("
        " EXISTS (SELECT 1 FROM generations WHERE node = key AND NOT has_left)"
        " OR json_extract(plan, '$.kind') <> 'fan_out' AND NOT completed"
        " AND EXISTS (SELECT 1 FROM spans WHERE node = key AND role = ?))",
        run,
        Role.STALE,
    )
    return {node for (node,) in rows}


def add(tx: Transaction, node: int, role: Role, spans: Iterable[StoredSpan]) -> None:
    """Add spans of payloads that the store already has."""
    tx.connection.executemany(
        f"INSERT INTO spans (node, role, start, stop, origin, parcel)"
        f" VALUES ({node:d}, {role:d}, ?, ?, ?, ?)",
        spans,
    )


def replace(tx: Transaction, node: int, role: Role, spans: Sequence[StoredSpan]) -> None:
    """Make these the spans of a role. Each must be part of one that the store has."""
    old = blocks.spans(tx, node, role)
    if old != spans:
        # A payload is deleted with its last span, so the new ones go in first.
        add(tx, node, Role.MOVING, spans)
        tx.run("DELETE FROM spans WHERE node = ? AND role = ?", node, role)
        tx.run("UPDATE spans SET role = ? WHERE node = ? AND role = ?", role, node, Role.MOVING)


def tidy(tx: Transaction, node: int) -> None:
    """Drop what is set aside but has since been reused or replaced."""
    stale, results = blocks.spans(tx, node, Role.STALE), blocks.spans(tx, node, Role.KEPT_RESULTS)
    if not stale and not generations(tx, node):
        return
    live = blocks.spans(tx, node, Role.RESULTS)
    in_use: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    shared = {span.parcel for span in results}
    for start, stop, origin, parcel in live + stale:
        if parcel in shared:
            in_use[parcel].append((start - origin, stop - origin))
    offsets = {parcel: IndexSet(sorted(spans)) for parcel, spans in in_use.items()}
    none = IndexSet()
    results = [
        StoredSpan(origin + low, origin + high, origin, parcel)
        for start, stop, origin, parcel in results
        for low, high in offsets.get(parcel, none).gaps(start - origin, stop - origin)
    ]
    replace(tx, node, Role.KEPT_RESULTS, results)
    wanted = IndexSet(span[:2] for span in results)
    items = [s for s in blocks.spans(tx, node, Role.KEPT_ITEMS) if wanted.within(s.start, s.stop)]
    replace(tx, node, Role.KEPT_ITEMS, items)
    for base, _, has_left in generations(tx, node):
        if base and has_left and not wanted.within(base, base + STRIDE):
            _drop_generation(tx, node, base)
    if stale and (stale := without(stale, IndexSet(span[:2] for span in live))):
        replace(tx, node, Role.STALE, stale)
    else:
        drop_stale(tx, node)


def drop_stale(tx: Transaction, node: int) -> None:
    tx.run(
        "DELETE FROM spans WHERE node = ? AND role IN (?, ?)", node, Role.STALE, Role.STALE_PARTS
    )
    _drop_generation(tx, node, 0)


def _drop_generation(tx: Transaction, node: int, base: int) -> None:
    tx.run("DELETE FROM generations WHERE node = ? AND base = ?", node, base)
    tx.run(
        "DELETE FROM spans WHERE node = ? AND role = ? AND start >= ? AND start < ?",
        node,
        Role.INPUTS,
        base,
        base + STRIDE,
    )


def drop_all(tx: Transaction, node: int) -> None:
    """Drop all that a node has set aside."""
    tx.run("DELETE FROM spans WHERE node = ? AND role > ?", node, Role.PARTS)
    tx.run("DELETE FROM generations WHERE node = ?", node)


def drop_unused(tx: Transaction, run: int, before: float) -> None:
    """Drop a run's kept results that were last used before that time."""
    for (node,) in tx.rows("SELECT key FROM nodes WHERE run = ?", run):
        old = "SELECT base FROM generations WHERE node = ? AND used_at < ?"
        for (base,) in tx.rows(old, node, before):
            tx.run(
                "DELETE FROM spans WHERE node = ? AND role = ? AND start >= ? AND start < ?",
                node,
                Role.KEPT_RESULTS,
                base,
                base + STRIDE,
            )
        tidy(tx, node)


def has_any(tx: Transaction, run: int) -> bool:
    """Tell whether a run has set anything aside."""
    return bool(
        tx.row(
            "SELECT 1 FROM nodes JOIN spans ON node = key WHERE run = ? AND role > ? LIMIT 1",
            run,
            Role.PARTS,
        )
    )


def drop_lost(tx: Transaction, run: int, lost: Iterable[int]) -> None:
    """Drop what is set aside in these payloads. A step's lost inputs stay, and equal no others."""
    ours = "parcel = ?2 AND node IN (SELECT key FROM nodes WHERE run = ?1)"
    for parcel in lost:
        of_parts = f"SELECT node FROM spans WHERE {ours} AND role = ?3"
        for (node,) in tx.rows(of_parts, run, parcel, Role.STALE_PARTS):
            drop_stale(tx, node)
        roles = Role.KEPT_ITEMS, Role.KEPT_RESULTS, Role.STALE
        tx.run(f"DELETE FROM spans WHERE {ours} AND role IN (?3, ?4, ?5)", run, parcel, *roles)


def within(spans: list[StoredSpan], indices: IndexSet) -> list[StoredSpan]:
    """Return the parts of the spans, which are in order, that lie at these indices."""
    if spans and not indices.gaps(spans[0].start, spans[-1].stop):
        return spans
    return [StoredSpan(*part, *span[2:]) for span in spans for part in indices.within(*span[:2])]


def without(spans: Iterable[StoredSpan], indices: IndexSet) -> list[StoredSpan]:
    """Return the parts of the spans that lie at other indices."""
    return [StoredSpan(*part, *span[2:]) for span in spans for part in indices.gaps(*span[:2])]


def _copy(
    tx: Transaction, source: int, old: Role, node: int, new: Role, shift: int = 0, start: int = 0
) -> None:
    """Copy the spans of one role, from the index `start` on, to another role and place."""
    tx.run(
        "INSERT INTO spans (node, role, start, stop, origin, parcel)"
        " SELECT ?3, ?4, max(start, ?6) + ?5, stop + ?5, origin + ?5, parcel FROM spans"
        " WHERE node = ?1 AND role = ?2 AND stop > ?6",
        source,
        old,
        node,
        new,
        shift,
        start,
    )
