"""Forgets the results that are missing, cut short or damaged, so that they are computed again."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from flexiq_mp._model.records import NodeRecord, Role
from flexiq_mp._model.states import NodeState
from flexiq_mp._store import changes, queries, totals
from flexiq_mp._store.blocks import TOUCHING
from flexiq_mp._store.transaction import Transaction

Spans = list[tuple[int, int]]

_FINISHED = NodeState.COMPLETED, NodeState.SKIPPED


def find_lost(tx: Transaction, run: int, *, with_items: bool) -> set[int]:
    """Read a claimed run's code, blocks and dead letters, and return the lost payloads' keys."""
    ours = "node IN (SELECT key FROM nodes WHERE run = ?1)"
    rows = tx.rows(
        "SELECT parcel FROM code WHERE run = ?1"
        f" UNION SELECT parcel FROM spans WHERE {ours} AND (?2 OR role <> ?3)"
        f" UNION SELECT parcel FROM failures WHERE {ours}"
        " AND parcel IS NOT NULL AND retry_at IS NULL AND cleared IS NULL",
        run,
        with_items,
        Role.ITEMS,
    )
    return {key for (key,) in rows if not tx.check(key)}


def forget_lost(tx: Transaction, run: int, lost: Collection[int]) -> None:
    """Reopen the nodes of a claimed run that depend on the `lost` payloads.

    A map's lost items stay as they are: a call replaces them, and without one they fail.
    """
    nodes = queries.load_summary(tx, run).nodes
    by_name = {node.plan.name: node for node in nodes}
    damaged: set[str] = set()
    for node in reversed(nodes):  # A fan-out may need its producer's parts again.
        results = _lost_spans(tx, node, Role.RESULTS, lost)
        if _lost_spans(tx, node, Role.TOTALS, lost):
            totals.drop(tx, node.key)  # The tracker folds the values again.
        if results or node.plan.name in damaged:
            damaged.add(node.plan.name)
            if node.plan.kind.has_children:
                changes.forget_outcomes(tx, node.key, results)
            else:
                changes.reset(tx, node.key)
        if node.plan.source and node.progress.state is not NodeState.SKIPPED:
            if _lacks_items(tx, node, lost):
                damaged.add(node.plan.name)
                changes.reset(tx, node.key)
            elif node.progress.sealed:
                continue
            if _lost_spans(tx, producer := by_name[node.plan.source], Role.PARTS, lost):
                damaged.add(producer.plan.name)
    if damaged:
        _reopen(tx, nodes, queries.load_summary(tx, run).nodes, damaged)
        changes.mark_pending(tx, run)


def _reopen(
    tx: Transaction, before: Sequence[NodeRecord], now: Sequence[NodeRecord], damaged: set[str]
) -> None:
    """Mark the damaged steps to run again.

    The steps after them keep their results, unless a step that has yet to run would mix old values
    with new ones.
    """
    unfinished = {node.plan.name for node in before if node.progress.state not in _FINISHED}
    to_run = damaged | unfinished | _descendants(now, unfinished)
    read_anew = {name for node in now if node.plan.name in to_run for name in _reads(node)}
    to_reset = _descendants(now, damaged) if damaged & read_anew else set()
    for node in now:
        if node.plan.name in to_reset:
            changes.reset(tx, node.key)
        elif node.plan.name in damaged - unfinished:
            # The tracker fills the gaps of a completed node, and leaves its followers alone.
            tx.run("UPDATE nodes SET state = 'completed' WHERE key = ?", node.key)


def _reads(node: NodeRecord) -> Sequence[str]:
    """Return the steps whose results this one reads when it runs."""
    is_to_expand = node.plan.source and not node.progress.sealed
    return node.plan.after if is_to_expand else node.plan.inputs


def _descendants(nodes: Sequence[NodeRecord], names: set[str]) -> set[str]:
    """Return the steps that come after any of `names`, directly or not."""
    below: set[str] = set()
    for node in nodes:
        if any(name in names or name in below for name in node.plan.after):
            below.add(node.plan.name)
    return below


def _lost_spans(tx: Transaction, node: NodeRecord, role: Role, lost: Collection[int]) -> Spans:
    """Return the ranges of a node's items, results or parts whose payloads are lost."""
    rows = tx.rows(
        "SELECT start, stop, parcel FROM spans WHERE node = ? AND role = ?", node.key, role
    )
    return [(start, stop) for start, stop, payload in rows if payload in lost]


def _lacks_items(tx: Transaction, node: NodeRecord, lost: Collection[int]) -> bool:
    """Tell whether any child of a fan-out has neither its item nor a result."""
    results = f"SELECT total(min(stop, ?4) - max(start, ?3)) FROM spans WHERE {TOUCHING}"
    return any(
        tx.value(results, node.key, Role.RESULTS, start, stop) < stop - start
        for start, stop in _lost_spans(tx, node, Role.ITEMS, lost)
    )
