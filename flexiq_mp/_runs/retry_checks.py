"""Looks for changed files when a map or workflow is retried without its script."""

from __future__ import annotations

from collections.abc import Mapping

from flexiq_mp._display.text import pluralize, print_notice
from flexiq_mp._model.records import RunKind, RunRecord
from flexiq_mp._runs import step_checks
from flexiq_mp._runs.file_checks import FileCheck
from flexiq_mp._runs.replace import outdated_results_error
from flexiq_mp._store import kept, runs
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.transaction import Transaction


def check_shared_files(claim: Claim, record: RunRecord, *, accept: bool) -> None:
    """Adopt the changes to shared files, unless that would mix old results with new ones."""
    checks = [FileCheck(claim.store, claim.run, node.key) for node in record.nodes]
    unchecked = claim.store.read(kept.to_check, claim.run)
    adopted = []
    for node, files in zip(record.nodes, checks, strict=True):
        if record.kind is RunKind.WORKFLOW and node.key in unchecked and not accept:
            continue  # `check_step` will drop its old results.
        found = files.changed_shared()
        if found and not accept and node.progress.completed:
            raise outdated_results_error(record, "; ".join(each.phrase for each in found[:8]))
        if found:
            adopted.append((node, files))
    for node, files in adopted:
        if accept:
            files.accept_shared()
        else:
            claim.write(_forget_kept, node.key)


def reopen(
    claim: Claim, record: RunRecord, rejected: Mapping[str, list[int]], *, accept: bool
) -> None:
    """Set aside the results whose own files have changed, and those that may depend on a retry.

    `rejected` has, by step, further items that must run again.
    """
    stale = {}
    for node in () if accept else record.nodes:
        live, aside = FileCheck(claim.store, claim.run, node.key).stale_results()
        stale[node.plan.name] = sorted(live + aside)
    if record.kind is RunKind.WORKFLOW:
        claim.write(runs.add_settings, {"on_change": "keep" if accept else "update"})
        again = {n: sorted({*stale.get(n, ()), *each}) for n, each in rejected.items() if each}
        steps = [n.plan.name for n in record.nodes if not n.plan.kind.has_children]
        claim.write(step_checks.set_aside, record.nodes, stale | again, {}, again.keys() & steps)
    elif any(stale.values()):
        claim.write(runs.update_map, None, stale[record.nodes[0].plan.name], "")
    if count := sum(map(len, stale.values())):
        print_notice(f"run {record.id!r}: running {pluralize(count, 'item')} whose files changed")


def _forget_kept(tx: Transaction, run: int, node: int) -> None:
    runs.forget_kept(tx, node)
