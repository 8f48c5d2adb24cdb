"""Reads what went wrong in a stored run, for `Run`."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import NoReturn

from flexiq_mp._api.causes import failed_at_or_above, raise_failure
from flexiq_mp._formats.base import ResultForm
from flexiq_mp._formats.registry import row_failure_maker
from flexiq_mp._model.error_reports import ErrorReport
from flexiq_mp._model.payloads import DeadLetter
from flexiq_mp._model.records import PLACES, NodeRecord, RunRecord
from flexiq_mp._model.states import NodeState
from flexiq_mp._model.status import Failure, RunStatus
from flexiq_mp._pickling.results import FailureMaker, finder
from flexiq_mp._store import blocks, queries
from flexiq_mp._store.database import Store
from flexiq_mp._world.capture import CallerSerializer
from flexiq_mp.errors import NotRunError


class FailureReader:
    """Reads one run's failures as they are now. `form` names the items of a frame."""

    def __init__(
        self, store: Store, key: int, serializer: CallerSerializer, form: ResultForm | None
    ) -> None:
        self._store = store
        self._key = key
        self._serializer = serializer
        self._form = form
        self._record = store.read(queries.load_summary, key)

    def all(self) -> list[Failure]:
        nodes = [node for node in self._record.nodes if node.progress.failed]
        return [failure for node in nodes for _, failure in self._failures(node)]

    def reports(self, limit: int | None) -> list[ErrorReport]:
        record, stopped_by = self._record, self._store.read(queries.load_final_error, self._key)[0]
        reports = [ErrorReport.of_whole(record.id, None, stopped_by)] if stopped_by else []
        for node in record.nodes:
            if node.progress.failed:
                with _able_to_import(record):
                    failures = self._failures(node, limit=-1 if limit is None else limit)
                reports += [ErrorReport.of_item(each, letter.error) for letter, each in failures]
            elif error := node.progress.error:
                reports.append(ErrorReport.of_whole(node.plan.name, node.plan.name, error))
        return reports

    def raise_cause(
        self, status: RunStatus, step: str | None, index: int | None = None
    ) -> NoReturn:
        error = self._store.read(queries.load_final_error, self._key)[0]
        # A child may have failed while its step goes on, or although it has completed.
        is_alone = index is not None and not status.state.is_final
        is_alone |= step is not None and status.steps[step].state is NodeState.COMPLETED
        culprit = step and (failed_at_or_above(status, step) or (step if is_alone else None))
        if not error and culprit:
            node = next(each for each in self._record.nodes if each.plan.name == culprit)
            for _, failure in self._failures(node, index, limit=1) or self._failures(node, limit=1):
                raise_failure(failure)
            error = node.progress.error
        if error:
            raise self._serializer.load_error(error)
        what = f"step {step!r} is {status.steps[step].state}, and " if step else ""
        raise NotRunError(f"there is no result: {what}run {status.id!r} is {status.state}")

    def _failures(
        self, node: NodeRecord, only: int | None = None, limit: int = -1
    ) -> list[tuple[DeadLetter, Failure]]:
        store, name = self._store, node.plan.name
        span = (0, sys.maxsize) if only is None else (only, only + 1)
        letters = store.read(blocks.dead_letters, node.key, *span, limit)
        settings = self._record.settings if letters else {}
        if (make := row_failure_maker(store, self._serializer, node.key, name, settings)) is None:
            items = store.read(blocks.items_at, node.key, [(x.at, x.at + 1) for x in letters])
            block_at = finder(items) if node.plan.kind.has_children else None
            make = FailureMaker(self._serializer, name, block_at)
        places = settings.get(PLACES, {})

        def placed(letter: DeadLetter) -> Failure:
            place = self._form.place_of(letter.at) if self._form else places.get(str(letter.at))
            return dataclasses.replace(make(letter), place=place) if place else make(letter)

        return [(letter, placed(letter)) for letter in letters]


@contextlib.contextmanager
def _able_to_import(record: RunRecord) -> Iterator[None]:
    """Add the run's `sys.path` to ours, as its items may need its modules."""
    added = [entry for entry in record.settings["path"] if entry not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
