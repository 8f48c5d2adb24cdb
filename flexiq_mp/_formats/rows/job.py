"""A file job, which joins any format's reader, a function on each row and any format's writer."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from flexiq_mp._formats.base import Job, OpenFiles
from flexiq_mp._formats.files.output import is_stream
from flexiq_mp._formats.files.suffixes import absolute_path
from flexiq_mp._formats.rows import formats, paths
from flexiq_mp._formats.rows.formats import READING, WRITING
from flexiq_mp._formats.rows.inputs import Inputs
from flexiq_mp._formats.rows.report import CsvReport, RowsReport
from flexiq_mp._formats.rows.sink import RowSink
from flexiq_mp._formats.rows.source import RowSource
from flexiq_mp._world.capture import CallerSerializer

# A fingerprint always has these, as in format 1. It has any other option only if that is given.
_ALWAYS_NOTED = "delimiter", "encoding", "skip_rows", "header", "trim", "columns", "escape_formulas"
_NEVER_NOTED = "rejects", "target_format"  # A writer's form stands for the second.


class FileJob:
    """Opens file jobs, given as a `Job`. With `is_csv` the source is CSV, whatever its name."""

    def __init__(self, *, is_csv: bool) -> None:
        self._fixed = "csv" if is_csv else None

    def describe(self, source: object, options: dict[str, Any], *, writes: bool) -> dict[str, Any]:
        """Start a `Job` from its source and its options, which are taken out of a call's."""
        known = READING | WRITING if writes else dict(READING)
        if self._fixed:
            del known["format"]
        return formats.take_options(options, known) | {"source": paths.checked_source(source)}

    def result_affecting(self, job: Job) -> dict[str, Any]:
        """Return the options on which a row's result depends, for the fingerprint."""
        given = {
            name: job[name]
            for name, option in (READING | WRITING).items()
            if name not in _NEVER_NOTED and job.get(name, option.default) != option.default
        }
        return {name: job.get(name) for name in _ALWAYS_NOTED} | given

    def with_absolute_paths(self, job: Job) -> dict[str, Any]:
        """Return the job as a process in another directory needs it."""
        source = job["source"]
        moved: dict[str, Any] = {
            name: absolute_path(job[name])
            for name in ("target", "rejects")
            if job.get(name) not in (None, "-")
        }
        moved["source"] = (
            paths.absolute(source) if isinstance(source, str) else list(map(paths.absolute, source))
        )
        return {**job, **moved}

    def uses_standard_streams(self, job: Job) -> bool:
        source = job["source"]
        return "-" in (job.get("target"), *([source] if isinstance(source, str) else source))

    def outputs(self, job: Job) -> list[str]:
        """Return the files that the job's caller writes for it."""
        if "target" not in job:
            return []
        return [job["target"], job["rejects"] or paths.default_rejects_path(job["target"])]

    def open(
        self, job: Job, serializer: CallerSerializer, is_durable: bool, on_change: str
    ) -> OpenFiles:
        job = formats.with_defaults(job)
        with contextlib.ExitStack() as files:
            inputs = Inputs(job["source"], job, self._fixed)
            files.callback(inputs.close)
            sink = RowSink(job, inputs, files) if "target" in job else None
            form = sink.writer.form if sink else None
            # An update follows any change, so it need not read whole files before the first row.
            digests = on_change in ("error", "restart")
            source = RowSource(serializer, is_durable, inputs, form, digests=digests)
            files.callback(source.close)
            if sink:
                sink.source = source
                source.is_bulk = source.is_quick and not is_stream(job["target"])
                return OpenFiles(source, sink.writer.adapter, sink, files.pop_all().close)
            from flexiq_mp._formats.csv.adapter import ValueTask

            return OpenFiles(source, ValueTask, None, files.pop_all().close)

    def report(self, summary: Mapping[str, Any]) -> RowsReport:
        """Return a finished job's result, from its sink's summary."""
        return (CsvReport if self._fixed else RowsReport)(**summary)
