"""Decides which steps of a stored workflow run again.

At a call or a retry, `set_aside` takes the results out of the steps whose files or arguments have
changed, and of all below those or below a failure. Whether such a result still holds is known only
once the steps above it have run, so the coordinator then has `check_step` decide, on a thread of
its own.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from flexiq_mp._model.ranges import IndexSet
from flexiq_mp._model.records import ARGUMENTS, Fingerprint, NodeRecord, Reuse, Role, StoredSpan
from flexiq_mp._model.states import NodeState
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._runs.file_checks import FileCheck
from flexiq_mp._runs.matching import KeyReader, Matcher, Tally
from flexiq_mp._store import blocks, changes, file_notes, kept, queries, runs, values
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction

_FINISHED = NodeState.COMPLETED, NodeState.SKIPPED
_NO_FORM = "none"  # equals no step's form
_MAX_CACHED_PARCELS = 64


def form_of(fingerprint: Fingerprint, step: str) -> str:
    """Return the text that stands for a step's arguments in its generations."""
    return json.dumps(fingerprint.get(ARGUMENTS + step, {}), sort_keys=True)


def set_aside(
    tx: Transaction,
    run: int,
    stored: Sequence[NodeRecord],
    stale: Mapping[str, Sequence[int]],
    outdated: Mapping[str, str],
    unusable: Collection[str],
) -> None:
    """Reopen the steps that may have to run again, and set their results aside.

    `stored` has the plans from before the call, and `stale` the items whose files have changed.
    `outdated` has the old form of each step whose arguments have changed. An `unusable` step loses
    its results.
    """
    nodes = {node.plan.name: node for node in queries.load_summary(tx, run).nodes}
    old_plans = {node.plan.name: node.plan for node in stored}
    as_run = {
        name: node._replace(plan=old_plans.get(name, node.plan)) for name, node in nodes.items()
    }
    fingerprint = queries.fingerprint(tx, run)
    unsettled: set[str] = set()
    reopened = []
    for name, node in nodes.items():
        kept.tidy(tx, node.key)
        is_stale = bool(stale.get(name))
        is_open = name in outdated or name in unusable or not unsettled.isdisjoint(node.plan.after)
        if is_open or (is_stale and not node.plan.kind.has_children):
            reopened.append(name)
        if is_open or is_stale or node.progress.failed or node.progress.state not in _FINISHED:
            unsettled.add(name)
    for name in reversed(reopened):  # A step copies its inputs before they are taken out.
        node = as_run[name]
        if name in unusable:
            runs.forget_kept(tx, node.key)
        else:
            _keep(tx, run, node, as_run, outdated.get(name) or form_of(fingerprint, name))
        if node.plan.folds and not kept.generations(tx, node.key):
            file_notes.forget(tx, node.key)  # They were those of its totals.
        changes.reset(tx, node.key)
    for name in nodes.keys() - reopened:
        node = nodes[name]
        if name in stale and node.plan.kind.has_children:
            runs.mark_stale(tx, node.key, stale[name])
        if node.progress.failed and node.progress.state is NodeState.COMPLETED:
            changes.recount(tx, node.key)  # Until its dead letters have run, it has not settled.
    if unsettled:
        changes.mark_pending(tx, run)


def _keep(
    tx: Transaction, run: int, node: NodeRecord, nodes: Mapping[str, NodeRecord], form: str
) -> None:
    """Set a step's results aside, with the values of the steps from which they came."""
    inputs, base = _compared_inputs(node, nodes), 0
    if node.plan.kind.has_children:
        if not (node.progress.attempts or kept.generations(tx, node.key)):
            return
        base = kept.set_aside(tx, node.key, 0, _NO_FORM if inputs is None else form)
    elif inputs is None or not node.progress.completed or isinstance(node.progress.parts, str):
        return
    else:
        kept.set_step_aside(tx, node.key, form)
    spans = values.spans_of_all(tx, inputs or (), partial(tx.put, run), base)
    kept.add(tx, node.key, Role.INPUTS, spans)


def check_step(claim: Claim, serializer: Serializer | None, key: int) -> Reuse:
    """Return what a step can keep of the results that it has set aside.

    Without a serializer, none of the user's code is loaded.
    """
    store = claim.store
    record = store.read(queries.load_summary, claim.run)
    nodes = {node.plan.name: node for node in record.nodes}
    node = next(each for each in record.nodes if each.key == key)
    checks_files = record.settings.get("on_change") != "keep"
    files = FileCheck(store, claim.run, key)
    reader = KeyReader(store, serializer, _MAX_CACHED_PARCELS, tries_both=True)
    form = form_of(store.read(queries.fingerprint, claim.run), node.plan.name)
    usable = _usable_generations(store, reader, key, form, _compared_inputs(node, nodes))
    if node.plan.kind.has_children:
        # Shared files may have come from old arguments, or been rewritten by an earlier step.
        are_others = not usable and store.read(file_notes.shared_of, key)
        if are_others or (checks_files and files.changed_shared()):
            claim.write(lambda tx, _: runs.forget_kept(tx, key))
        matcher = Matcher(store, key, reader, files, usable)
        matcher.checks_files = checks_files
        reuse = matcher.match_spans(store.read(blocks.spans, key, Role.ITEMS))
        tally = Tally(gone=files.gone)
        tally.add(node.progress.total, reuse)
        tally.report(f"run {record.id!r}, step {node.plan.name!r}")
        if node.plan.flatten:
            return reuse._replace(parts=store.read(values.count_flattened, reuse.results))
        return reuse
    result = store.read(blocks.spans, key, Role.STALE)
    if not usable or (checks_files and files.stale(result)):
        if node.plan.folds:  # It notes its files anew, so they would not vouch for the old result.
            claim.write(lambda tx, _: runs.forget_kept(tx, key))
        return Reuse()
    if not any(each.plan.source == node.plan.name for each in record.nodes):
        return Reuse(result)
    parts = store.read(blocks.spans, key, Role.STALE_PARTS)
    return Reuse(result, parts=parts[-1].stop if parts else 0)


def _usable_generations(
    store: Store, reader: KeyReader, node: int, form: str, inputs: Sequence[NodeRecord] | None
) -> list[kept.Generation]:
    """Return a step's generations that came from the arguments and inputs that it has now."""
    if inputs is None:
        return []
    new = store.read(values.spans_of_all, inputs, reader.remember, 0)

    def inputs_of(base: int) -> list[StoredSpan]:
        old = store.read(blocks.spans, node, Role.INPUTS, base, base + kept.STRIDE)
        return [StoredSpan(a - base, b - base, origin - base, key) for a, b, origin, key in old]

    found = store.read(kept.generations, node, form)
    return [each for each in found if _are_equal(reader, inputs_of(each.base), new)]


def _compared_inputs(node: NodeRecord, nodes: Mapping[str, NodeRecord]) -> list[NodeRecord] | None:
    """Return the steps whose values all of a step's results depend on, if they can be compared."""
    names = sorted(node.plan.inputs if node.plan.kind.has_children else node.plan.after)
    found = [nodes[name] for name in names if name in nodes and _is_comparable(nodes[name])]
    return found if len(found) == len(names) else None


def _is_comparable(node: NodeRecord) -> bool:
    """Tell whether a step's values say all that its followers get from it."""
    progress = node.progress
    if progress.state is NodeState.SKIPPED:
        return not node.plan.kind.has_children
    has_gaps = progress.completed + progress.failed < progress.total  # where results were lost
    return progress.state is NodeState.COMPLETED and not has_gaps


def _are_equal(reader: KeyReader, old: Sequence[StoredSpan], new: Sequence[StoredSpan]) -> bool:
    """Compare two lists of values. Those that are the very same are not unpickled."""
    if list(IndexSet(span[:2] for span in old)) != list(IndexSet(span[:2] for span in new)):
        return False
    stops = [span.stop for span in old]
    for span in new:
        start = span.start
        while start < span.stop:
            other = old[bisect_right(stops, start)]
            stop = min(span.stop, other.stop)
            pair = [each._replace(start=start, stop=stop) for each in (span, other)]
            if pair[0] != pair[1] and reader.keys(pair[0]) != reader.keys(pair[1]):
                return False
            start = stop
    return True
