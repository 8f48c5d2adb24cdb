"""Finds the file job of a run, which stores it in its settings under the name of its kind."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flexiq_mp._formats.base import Job, MakeFailure
from flexiq_mp._model.records import FILE_KINDS, RunKind
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._store.database import Store

if TYPE_CHECKING:
    from flexiq_mp._formats.rows.job import FileJob


def file_job_of(kind: str) -> FileJob | None:
    """Return None for a run that has no files, and which then imports none of that code."""
    if kind not in FILE_KINDS:
        return None
    from flexiq_mp._formats.rows.job import FileJob

    return FileJob(is_csv=kind == RunKind.CSV)


def outputs_of(settings: Job) -> list[str]:
    """Return the files that a run's caller writes for it."""
    jobs = [(file_job_of(kind), settings[kind]) for kind in FILE_KINDS if kind in settings]
    return [path for opener, job in jobs if opener for path in opener.outputs(job)]


def row_failure_maker(
    store: Store, serializer: Serializer, node: int, step: str, settings: Job
) -> MakeFailure | None:
    """Return what gives a stored dead letter its row and place, if the run reads files of rows."""
    if "sources" not in settings and "layout" not in settings:
        return None
    from flexiq_mp._formats.rows.source import StoredRows

    return StoredRows(store, serializer, node, step, settings).failure
