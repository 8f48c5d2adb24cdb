"""Runs a job that reads and writes files, whatever their format, for a call or a submission."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn

from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._display.progress import Bars
from flexiq_mp._formats.base import Job, Sink
from flexiq_mp._formats.registry import file_job_of
from flexiq_mp._model.payloads import DeadLetter
from flexiq_mp._model.records import RunRecord
from flexiq_mp._model.states import RunState
from flexiq_mp._runs.driver import Manager, MapDriver
from flexiq_mp._runs.result_buffer import Results
from flexiq_mp._store import kept, queries, runs
from flexiq_mp._store.claims import Claim
from flexiq_mp.errors import FlexiqError, NotRunError, OptionError


def error_handling(on_error: str, job: Job) -> dict[str, bool]:
    """Return the entries that tell a writing job what to do with failed rows."""
    if on_error == "skip" and job.get("rejects") is not None:
        raise OptionError("on_error='skip' writes no rejects: use 'collect' with that option")
    return {"collect": on_error == "collect", "skip": on_error == "skip"}


def write_results(
    driver: MapDriver,
    sink: Sink,
    stop_at: Callable[[DeadLetter], NoReturn] | None,
    *,
    skips: bool = False,
) -> dict[str, Any]:
    """Pass a started run's results to the sink, commit that, and give its summary.

    A failed row goes to `stop_at`, or without that to the sink's rejects. With `skips` it is only
    counted.
    """
    reject = sink.reject if skips or not stop_at else stop_at
    buffer = driver.buffer
    buffer.spans_failures = skips or not stop_at  # A failed row's placeholder writes nothing.
    for piece in driver.results():
        if isinstance(piece, Results):
            first = start = piece.start
            errors = sink.write(piece.values)
            misfits = (buffer.mark_failed(first + at, error) for at, error in errors)
            for letter in heapq.merge(piece.dead, misfits, key=attrgetter("at")):
                reject(letter)
                if skips:
                    driver.delivered(start, letter.at - start)
                    driver.skip(letter)
                    start = letter.at + 1
            driver.delivered(start, piece.start + len(piece.values) - start)
        elif skips:
            reject(piece)
            driver.skip(piece)
        else:
            reject(piece)
            driver.delivered(piece.at, 1, failed=True)
    if driver.session.has_ended:
        raise driver.session.why_ended()
    return sink.commit()


def check_resumable(claim: Claim, record: RunRecord) -> None:
    """Raise unless a stored job can go on without its caller, and get it ready for that."""
    file_job = file_job_of(record.kind)
    if file_job and file_job.uses_standard_streams(record.settings[record.kind]):
        raise NotRunError(
            f"run {record.id!r} cannot go on from here, because its rows came from or went to"
            f" its caller: make that call again, with run_id={record.id!r}"
        )
    if record.nodes[0].progress.released:  # A temporary store has let go of finished rows.
        claim.write(runs.restart)


def run_stored_job(manager: Manager, session: RunSession) -> None:
    """Open a submitted job's files, and run it to its end. An error is the run's, and is stored."""
    from flexiq_mp._runs.resume import Resumer

    claim, driver = session.claim, None

    def stop_at(letter: DeadLetter) -> NoReturn:
        # It is not unpickled: `flexiq-mp worker` runs none of the user's code itself.
        assert driver
        driver.has_recorded_cause = True
        raise NotRunError(str(letter.error))

    try:
        record = claim.store.read(queries.load_summary, claim.run)
        file_job, job = file_job_of(record.kind), record.settings[record.kind]
        assert file_job
        on_change = record.settings["on_change"]
        files = file_job.open(job, session.serializer, claim.store.is_durable, on_change)
        with contextlib.closing(files):
            files.source.scanner = manager.scan
            progress = record.nodes[0].progress
            if progress.total or progress.sealed or claim.store.read(kept.has_any, claim.run):
                Resumer(claim, session.serializer, None, on_change).reconcile(files.source)
            claim.write(runs.add_settings, files.source.settings)
            driver = MapDriver(
                manager, session, files.source, record.name, Bars(False), lazy=True, keeps_all=True
            )
            driver.start(session.config._replace(adapter=files.adapter, wants_results=True))
            assert files.sink
            summary = write_results(
                driver,
                files.sink,
                None if job["collect"] else stop_at,
                skips=job.get("skip", False),
            )
            driver.finish(summary, keep=True)
    except Exception as error:
        if driver and driver.is_started:
            driver.abort(error)
        else:
            with contextlib.suppress(FlexiqError):  # It was stopped, or the store is at fault.
                manager.fail(claim, error)
            session.stop(RunState.FAILED)
