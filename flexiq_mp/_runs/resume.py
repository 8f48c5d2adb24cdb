"""Compares a call with the stored run of the same id, and applies `on_change`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import closing

from flexiq_mp._display.text import pluralize, print_notice
from flexiq_mp._formats.base import Source
from flexiq_mp._formats.spilled_list import SpilledList
from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.payloads import Payload
from flexiq_mp._model.ranges import count_in
from flexiq_mp._model.records import (
    INPUT,
    INPUT_FILE,
    INPUT_FORM,
    WORLD,
    Fingerprint,
    ItemChunk,
    NodeRecord,
    Reuse,
    Role,
    RunKind,
    RunSpec,
    StoredSpan,
)
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._runs import closures, differences, step_checks
from flexiq_mp._runs.file_checks import FileCheck
from flexiq_mp._runs.matching import KeyReader, Matcher, Tally
from flexiq_mp._runs.whole_totals import WholeTotals
from flexiq_mp._store import blocks, changes, kept, queries, runs, totals
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.transaction import Transaction
from flexiq_mp.errors import RunMismatchError

_MAX_POSTPONED_IN_MEMORY = 16 << 20
_Replacements = SpilledList[tuple[ItemChunk, bool]]


class Resumer:
    """Brings a claimed run in line with a call. It writes nothing while a mismatch may be raised.

    `new` is None where the run's own code goes on, and only its input is read again. The input is
    compared by position for as long as it is the stored one. From there on this is the source's
    `Reuser`, which matches items by content.
    """

    def __init__(
        self, claim: Claim, serializer: Serializer, new: RunSpec | None, on_change: str
    ) -> None:
        self._claim, self._store, self._run = claim, claim.store, claim.run
        self._serializer = serializer
        self._new = new
        self._on_change = on_change
        self._stored = self._store.read(queries.load_summary, self._run)
        self._name = f"run {self._stored.id!r}"
        self._old_fingerprint = self._store.read(queries.fingerprint, self._run)
        self._is_legacy = WORLD not in self._old_fingerprint
        self._input_fingerprint = {
            name: parts for name, parts in self._old_fingerprint.items() if name.startswith(INPUT)
        }
        self._reached = closures.reached_by(self._old_fingerprint)
        self._files = {
            node.plan.name: FileCheck(
                self._store, self._run, node.key, new.settings["cwd"] if new else None
            )
            for node in self._stored.nodes
        }
        self._definitions: dict[str, Payload] = {}
        self._lines: dict[int, int] = {}
        self._has_changed = False
        self._matcher: Matcher | None = None
        self._totals: WholeTotals | None = None
        self._position = 0  # of the next item to match
        self._tally = Tally()

    def is_same_kind(self) -> bool:
        """Tell whether the stored run is of the call's kind. If not, it may be deleted."""
        if self._new and self._stored.kind is not self._new.kind:
            self._changed(f"it is a {self._stored.kind} run, and this is a {self._new.kind} run")
        return not self._has_changed

    def reconcile(self, source: Source | None) -> None:
        if self._new:
            old = {k: v for k, v in self._old_fingerprint.items() if not k.startswith(INPUT)}
            self._compare(old, self._new.fingerprint)
            if differences.seed_of(old) != differences.seed_of(self._new.fingerprint):
                self._on_change = "restart"  # Every result depends on it.
        self._check_shared_files()
        if source:
            self._reconcile_items(source)
        elif self._new and self._new.kind is RunKind.WORKFLOW:
            self._reconcile_steps(self._new)
        else:
            self._claim.write(self._revise)
        if self._starts_afresh:
            print_notice(f"{self._name} has changed, and starts afresh")

    # As a `Reuser`.

    def portion(self, most: int) -> int:
        most = self._matcher.portion(most) if self._matcher else most
        return self._totals.portion(self._position, most) if self._totals else most

    @property
    def is_holding(self) -> bool:
        return bool(self._totals and self._totals.is_holding)

    def with_reuse(self, chunk: ItemChunk) -> ItemChunk:
        if self._matcher is None:
            return chunk
        chunk = chunk._replace(fingerprint=self._compare_input(chunk))
        reuse = self._matcher.match_blocks(chunk.blocks)
        if self._totals:
            self._position = chunk.blocks[-1].stop if chunk.blocks else self._position
            chunk = self._totals.add(chunk, reuse)
            reuse = chunk.reuse or Reuse()
        self._tally.add(count_in(chunk.blocks), reuse)
        if chunk.last:
            self._matcher = None
            self._report()
        return chunk._replace(reuse=reuse)

    @property
    def _starts_afresh(self) -> bool:
        return self._has_changed and self._on_change == "restart"

    def _changed(self, what: str, *, is_input: bool = False) -> None:
        """Note a difference, or raise. An update accepts only changes of input."""
        if self._on_change == "error" or (self._on_change == "update" and not is_input):
            update = "on_change='update' to run only what has changed, " if is_input else ""
            raise RunMismatchError(
                f"{self._name} is not the one that was stored: {what}. Pass {update}"
                "on_change='restart' to start it afresh, or on_change='keep' to keep the"
                " finished results whose items are unchanged"
            )
        self._has_changed = True

    def _compare(self, old: Fingerprint, new: Fingerprint) -> None:
        of_code, of_input = differences.in_fingerprints(old, new, is_legacy=self._is_legacy)
        if found := list(dict.fromkeys(of_code + of_input)):
            self._changed("; ".join(found[:8]), is_input=not of_code)

    def _compare_input(self, chunk: ItemChunk) -> Fingerprint:
        """Compare the code and the options that came with some items. Return what to store."""
        new = chunk.fingerprint
        unnamed = {} if self._is_legacy else closures.sections_of(new, self._serializer.user_code)
        old = {k: v for k, v in self._old_fingerprint.items() if k in new and k not in unnamed}
        if not (old.get(INPUT_FILE) and new[INPUT_FILE]):  # Only some calls digest their files.
            old.pop(INPUT_FILE, None)
        self._compare(old, {section: new[section] for section in old})
        if not unnamed:
            return new
        now = closures.reached_by(unnamed)
        before = {name: self._reached.get(name, digest) for name, digest in now.items()}
        self._compare({closures.REACHED: before}, {closures.REACHED: now})
        self._reached = self._reached | now
        return {**new, closures.REACHED: self._reached}

    def _check_shared_files(self) -> None:
        unchecked = self._store.read(kept.to_check, self._run)
        outdated = set[str]()
        if self._new and self._new.kind is RunKind.WORKFLOW:
            outdated = differences.outdated_steps(
                self._stored.nodes, self._old_fingerprint, self._new
            )
        for node in self._stored.nodes if not self._starts_afresh else ():
            if node.plan.kind.has_children and node.plan.name in outdated:
                continue  # Its old arguments may have named the files.
            files = self._files[node.plan.name]
            # What an earlier step rewrote in an unfinished update is left to `check_step`.
            is_pending = self._stored.kind is RunKind.WORKFLOW and node.key in unchecked
            found = [each for each in files.changed_shared() if not (is_pending and each.is_by_run)]
            if found:
                self._changed("; ".join(each.phrase for each in found[:8]))
                if self._on_change == "keep":
                    files.accept_shared()

    def _stale(self, node: NodeRecord, stop: int = sys.maxsize) -> list[int]:
        """Return those of a node's first items whose results are stale."""
        if self._on_change == "keep" or self._starts_afresh:
            return []
        stale, aside = self._files[node.plan.name].stale_results(stop)
        if stale:
            place = (
                f"{node.plan.name}[{stale[0]}]" if node.plan.kind.has_children else node.plan.name
            )
            self._changed(f"a file of {place} changed", is_input=True)
        return sorted(stale + aside)

    def _report(self) -> None:
        self._tally.gone = sum(files.gone for files in self._files.values())
        self._tally.report(self._name)

    def _revise(self, tx: Transaction, run: int, *, has_read_items: bool = False) -> None:
        """Store the call's code. A run that starts afresh loses all else."""
        fingerprint = self._old_fingerprint
        if self._starts_afresh:  # What earlier closures reached no longer matters.
            for name in filter(closures.is_unnamed, list(self._input_fingerprint)):
                if name == closures.REACHED or self._input_fingerprint[name] is fingerprint.get(
                    name
                ):
                    del self._input_fingerprint[name]
        if new := self._new:
            if new.kind is RunKind.WORKFLOW:  # for `check_step`
                new = new._replace(settings={**new.settings, "on_change": self._on_change})
            runs.revise(tx, run, new)
            if fingerprint.get(FOLD) != new.fingerprint.get(FOLD):  # Only single results hold.
                totals.drop_results(tx, self._stored.nodes[0].key)
                changes.recount(tx, self._stored.nodes[0].key)
            runs.note_owner(tx, run, served=False, checks_items=not has_read_items)
            fingerprint = dict(new.fingerprint)
        runs.replace_code(tx, run, {}, self._definitions, fingerprint | self._input_fingerprint)
        if self._starts_afresh:
            runs.restart(tx, run, keep_items=has_read_items)

    # Maps.

    def _reconcile_items(self, source: Source) -> None:
        node = self._stored.nodes[0]
        if not self._starts_afresh:
            source.follow(self._old_fingerprint)
        with closing(_Replacements(_MAX_POSTPONED_IN_MEMORY)) as replacements:
            same, pending = self._compare_items(source, replacements)
            stale = self._stale(node, same)
            for replacement in replacements:
                self._claim.write(runs.replace_items, *replacement)
        is_other = same < node.progress.total or pending is not None or self._starts_afresh
        is_open = is_other or not node.progress.sealed or source.has_more()

        # The part of a total before the first difference goes, but the rest may yet match.
        begun = self._store.read(blocks.spans, node.key, Role.RESULTS, same - 1, same + 1)
        begun = [s._replace(stop=same) for s in begun if s.start < same < s.stop]
        begun = [span for span in begun if not stale or stale[-1] < span.start]

        def update(tx: Transaction, run: int) -> None:
            runs.update_map(tx, run, same if is_open else None, stale, self._form(old=True))
            runs.renumber_lines(tx, run, self._lines)
            self._revise(tx, run, has_read_items=True)

        self._claim.write(update)
        self._tally.stale = len(stale)
        self._tally.reused = (
            self._store.read(queries.load_summary, self._run).nodes[0].progress.completed
        )
        if is_open and self._store.read(kept.generations, node.key):
            self._match_the_rest(source, pending, begun)
            return
        if pending:
            self._claim.write(runs.add_items, [pending])
        if node.progress.sealed and source.is_in_memory and source.total:
            self._tally.new = source.total - same
        if not self._starts_afresh:
            self._report()

    def _compare_items(
        self, source: Source, replacements: _Replacements
    ) -> tuple[int, ItemChunk | None]:
        """Return how many items at the start are the stored ones, and any read beyond those.

        `replacements` takes the chunks that are to replace stored blocks, such as lost ones.
        """
        node = self._stored.nodes[0]
        total, had = node.progress.total, f"it had {pluralize(node.progress.total, 'item')}"
        while (at := source.position) < total and not self._starts_afresh:
            old = self._store.read_trusted(blocks.item_block, node.key, at)
            assert old
            chunk = source.take(old.stop - at)
            self._absorb(chunk)
            is_same = len(chunk.blocks) == 1 and differences.is_same_pickle(old, chunk.blocks[0])
            if not is_same:  # Otherwise the new bytes show that the old ones are intact.
                old = self._store.read(blocks.item_block, node.key, at) or old
            if source.position < old.stop:
                self._changed(f"{had}, not {source.position:,}", is_input=True)
            elif self._starts_afresh or self._form(old=True) != self._form(old=False):
                pass
            elif old.payload.lost:  # Nothing shows that these items gave the stored results.
                replacements.add((chunk._replace(fingerprint={}), False))
                continue
            elif not is_same and (
                changed := differences.changed_items(self._serializer, old, chunk.blocks)
            ):
                self._changed(f"{source.place_of(changed[0])} changed", is_input=True)
            else:
                captured = self._serializer.registry.captured
                if chunk.lines and is_same:
                    self._lines[at] = chunk.lines[0]
                elif chunk.lines or (captured and captured.numbers and not is_same):
                    # The same rows may lie on other lines, and items refer to this call's code.
                    replacements.add((chunk._replace(fingerprint={}), True))
                continue
            return at, chunk
        if node.progress.sealed and not self._starts_afresh and source.has_more():
            self._changed(f"{had}, and now there are more", is_input=True)
        if not total and not self._starts_afresh and self._store.read(kept.has_any, self._run):
            self._absorb(chunk := source.take(1))  # for the form in which it is read
            return 0, chunk
        return source.position, None

    def _absorb(self, chunk: ItemChunk) -> None:
        """Take in what came with the items."""
        self._input_fingerprint |= self._compare_input(chunk)
        self._definitions |= chunk.definitions

    def _form(self, *, old: bool) -> str:
        fingerprint = self._old_fingerprint if old else self._input_fingerprint
        return json.dumps(fingerprint[INPUT_FORM]) if INPUT_FORM in fingerprint else ""

    def _match_the_rest(
        self, source: Source, pending: ItemChunk | None, begun: Sequence[StoredSpan]
    ) -> None:
        node = self._stored.nodes[0]
        if folded := self._store.read(totals.results_of, node.key):
            self._totals, self._position = WholeTotals(folded, begun), source.position
            self._tally.new += count_in(span for span in begun if span.parcel in folded)
        reader, files = KeyReader(self._store, self._serializer, 4), self._files[node.plan.name]
        usable = self._store.read(kept.generations, node.key, self._form(old=False))
        self._matcher = Matcher(self._store, node.key, reader, files, usable)
        self._matcher.checks_files = self._on_change != "keep"
        self._old_fingerprint |= self._input_fingerprint  # Those changes have been dealt with.
        chunks = [self.with_reuse(pending)] if pending else []
        source.reuser, source.is_exhausted = self, False
        # A list is matched before anything runs. A lazy input is matched as the run reads it.
        while (source.is_in_memory or self.is_holding) and not source.is_exhausted:
            source.read_portion(sys.maxsize, chunks.append)
            if sum(b.payload.size for c in chunks for b in c.blocks) > _MAX_POSTPONED_IN_MEMORY:
                self._claim.write(runs.add_items, chunks)
                chunks.clear()
        self._claim.write(runs.add_items, chunks)

    # Workflows.

    def _reconcile_steps(self, new: RunSpec) -> None:
        stale = {node.plan.name: self._stale(node) for node in self._stored.nodes}
        outdated = differences.outdated_steps(self._stored.nodes, self._old_fingerprint, new)
        unusable = differences.unusable_steps(self._stored.nodes, new)
        forms = {name: step_checks.form_of(self._old_fingerprint, name) for name in outdated}

        def update(tx: Transaction, run: int) -> None:
            self._revise(tx, run)
            step_checks.set_aside(tx, run, self._stored.nodes, stale, forms, unusable)

        self._claim.write(update)
        if self._starts_afresh:
            return
        if changed := [repr(name) for name in stale if stale[name] or name in outdated | unusable]:
            steps = f"{'steps' if changed[1:] else 'step'} {', '.join(changed)}"
            print_notice(
                f"{self._name}: running what has changed in {steps}, and what follows from that"
            )
        else:
            nodes = self._store.read(queries.load_summary, self._run).nodes
            self._tally.reused = sum(node.progress.completed for node in nodes)
            self._report()
