"""A map that its caller feeds and reads while it runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from queue import Empty
from typing import Any

from flexiq_mp.api.inbox import Inbox, Results
from flexiq_mp.api.recipe import Recipe
from flexiq_mp.api.sources import SequenceSource, Source
from flexiq_mp.api.venue import Venue
from flexiq_mp.api.window import Window
from flexiq_mp.coordinator.active import ActiveRun
from flexiq_mp.coordinator.handle import News
from flexiq_mp.display import output
from flexiq_mp.display.progress import REFRESH_SECONDS, Bars
from flexiq_mp.errors import NotRunError
from flexiq_mp.parcels import DeadLetter
from flexiq_mp.records import Feed, Role
from flexiq_mp.scheduling.ranges import IndexSet, Span
from flexiq_mp.status import Failure, RunState
from flexiq_mp.store import blocks, queries
from flexiq_mp.worker.gather import FailureMaker

_FREE_AFTER_PIECES = 16
_FREE_AFTER_ITEMS = 4_096


class Call:
    """A `lazy` call reads only so far ahead of its consumer, and keeps no delivered result.

    Use: `open`, then `pieces` with `delivered` after each, then `finish`; `abort` on any exception.
    """

    def __init__(
        self, venue: Venue, recipe: Recipe, source: Source, bars: Bars, *, lazy: bool
    ) -> None:
        self.venue = venue
        self.recipe = recipe
        self.source = source
        self.launch = venue.launch_for(recipe, held=True)
        self.is_started = False
        self._bars = bars
        self._lazy = lazy
        self._window = Window(counts_results=lazy)
        self._delivered = 0
        self._unfreed = IndexSet()
        self._unfreed_pieces = 0
        self._used_up = IndexSet()
        self._source_error: Exception | None = None

    def open(self, on_change: str) -> None:
        """Claim or create the run."""
        if not self.venue.reopen(self.launch, self.recipe, self.source, on_change):
            # A list's first items come with the run, which saves a small call one turn.
            feeds: list[Feed] = []
            if isinstance(self.source, SequenceSource):
                self.source.read(self._room() or 1, feeds.append)
            self.venue.create(self.launch, self.recipe, feeds)
            for feed in feeds:
                self._window.note_feed(feed)

    def start(self, *, ordered: bool = True, failures_first: bool = False) -> None:
        store, launch = self.venue.store, self.launch
        self._node, done = store.read(queries.only_node, launch.claim.run)
        self.inbox = Inbox(
            launch, self._node, IndexSet(done), ordered=ordered, failures_first=failures_first
        )
        self._failure = FailureMaker(launch.scope, self.recipe.new.name, self._item_block)
        self.is_started = True
        self.venue.start(launch)
        if self.source.is_exhausted and launch.revive:
            self._give(Feed(last=True))

    def pieces(self) -> Iterator[Results | Failure]:
        inbox, source = self.inbox, self.source
        if self.venue.store.is_durable and isinstance(source, SequenceSource) and not self._lazy:
            source.drain(self._give_and_wait)  # so that `flexiq-mp resume` has all the items
        while True:
            self._collect(wait=False)
            has_next = inbox.has_next()
            room = self._room() if source.is_quick or not has_next else 0
            if room:
                self._read(room)
            if has_next:
                piece = inbox.pop()
                yield self.failure(piece) if isinstance(piece, DeadLetter) else piece
            elif self._delivered < source.position and not room:
                self._collect(wait=True)
            elif self._source_error and not room:
                raise self._source_error
            elif not room:
                return

    def failure(self, letter: DeadLetter) -> Failure:
        if isinstance(
            self.source, SequenceSource
        ):  # Its own object, even one that cannot be pickled.
            return self._failure.with_item(letter, self.source.items[letter.at])
        return self._failure(letter)

    def delivered(self, start: int, count: int, *, failed: bool = False) -> None:
        """The consumer has these outcomes, so a throw-away store can let go of what it can."""
        self._delivered += count
        if self.venue.store.is_durable or (failed and not self._lazy):
            return  # A failed item stays for its retry.
        self._unfreed.add(start, start + count)
        self._unfreed_pieces += 1
        is_worth_it = len(self._unfreed) >= _FREE_AFTER_ITEMS or self._window.has_large_values
        if is_worth_it or self._unfreed_pieces >= _FREE_AFTER_PIECES:
            self._free()

    def finish(self, summary: Mapping[str, Any] | None = None, *, keep: bool = False) -> None:
        """End the run. Unless told to `keep` it, a throw-away run is freed."""
        launch = self.launch
        self._close()
        if not (keep or self.venue.store.is_durable):
            launch.after_end = functools.partial(self.venue.discard, launch.claim.run)
            launch.tell(lambda run: run.tracker.let_go(summary))
        else:
            self._free()
            launch.tell(lambda run: run.tracker.let_go(summary))
            launch.wait()
            if launch.error:
                raise launch.error
        output.catch_up()

    def abort(self, state: RunState, error: BaseException | None = None) -> None:
        if self.launch.coordinator:
            self._free()
        self.launch.stop(state, error)
        self._close()
        output.catch_up(0.5)

    def _close(self) -> None:
        self.source.close()
        if self.is_started:
            self._show_progress()
        self._bars.close()

    def _room(self) -> int:
        if self.source.is_exhausted or self._source_error:
            return 0
        behind = self._delivered if self._lazy else self.inbox.settled if self.is_started else 0
        assert self.venue.host
        return self._window.room(self.source.position - behind, self.venue.host.slots)

    def _read(self, most: int) -> None:
        try:
            self.source.read(most, self._give)
        except Exception as error:
            if not self._lazy:
                raise
            self._source_error = error  # The results of earlier items come first.

    def _give(self, feed: Feed) -> None:
        self._window.note_feed(feed)
        self.launch.tell(lambda run: run.feed(feed))

    def _give_and_wait(self, feed: Feed) -> None:
        self._give(feed)
        if self.launch.coordinator and self._window.has_large_values:
            with contextlib.suppress(Exception):  # `mail` will tell.
                self.launch.coordinator.call(int)

    def _collect(self, *, wait: bool) -> None:
        mail = self.launch.mail
        while wait or not mail.empty():
            try:
                letter = mail.get(timeout=REFRESH_SECONDS if self._bars.is_on else None)
            except Empty:
                break
            wait = False
            if isinstance(letter, News):
                self.inbox.add(letter)
                self._window.note_news(letter)
            elif letter:
                letter()
                break  # An inline batch: its outcome may be a reason to run no other.
            else:
                raise self.launch.error or NotRunError(f"run {self.recipe.new.id!r} was stopped")
        self._show_progress()

    def _show_progress(self) -> None:
        if self._bars.is_on:
            source, inbox = self.source, self.inbox
            total = source.position if source.is_exhausted else source.total
            self._bars.update(self.recipe.new.name, inbox.settled, inbox.failed, total)

    def _item_block(self, index: int) -> Any:
        found = self.venue.store.read(blocks.blocks, self._node, Role.ITEMS, index, index + 1)
        return found[0] if found else None

    def _free(self) -> None:
        spans, self._unfreed, self._unfreed_pieces = list(self._unfreed), IndexSet(), 0
        if spans:
            event = self._release if self._lazy else self._drop_items
            self.launch.tell(functools.partial(event, spans), urgent=self._window.has_large_values)

    def _release(self, spans: list[Span], run: ActiveRun) -> None:
        for span in spans:
            run.tracker.release(run.only_node, span)

    def _drop_items(self, spans: list[Span], run: ActiveRun) -> None:
        for span in spans:
            self._used_up.add(*span)
            run.tracker.drop_items(run.only_node, span, self._used_up.around(span[0]))
