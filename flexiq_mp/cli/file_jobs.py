"""Runs one file job, or several as separate requests, and tells how it went."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import flexiq_mp as fq
from flexiq_mp._display.progress import REFRESH_SECONDS, Bars
from flexiq_mp._display.text import duration, escape_controls, pluralize, print_notice
from flexiq_mp.cli.messages import DONE, FAILED, explain, report_error, row_counts
from flexiq_mp.errors import RunBusyError, RunMismatchError

_FILES_WATCHED = 16  # Files start in order, so later ones have no rows to count yet.


def run_one(call: Callable[[], fq.RowsReport]) -> int:
    began = time.monotonic()
    try:
        report = call()
    except BrokenPipeError:
        raise
    except BaseException as error:
        return explain(error, fq.last_run())
    print_notice(f"{row_counts([report], report.rejects)}, in {duration(time.monotonic() - began)}")
    return FAILED if report.rejects else DONE


class FileJobs:
    """Several files. Whatever befalls one leaves the others alone."""

    def __init__(self, submit: Callable[..., fq.Run], progress: bool | None) -> None:
        self._submit_job = submit
        self._bars = Bars(progress, "row")
        self._open: deque[tuple[fq.OutputPaths, fq.Run]] = deque()
        self._reports: list[fq.RowsReport] = []
        self._code = DONE

    def run(
        self, fn: Callable[..., Any], jobs: Sequence[fq.OutputPaths], options: dict[str, Any]
    ) -> int:
        began = time.monotonic()
        for job in jobs:
            self._submit(fn, job, options)
        try:
            while self._open:
                self._wait_a_little()
                self._show_progress(len(jobs))
        finally:
            self._bars.close()
        has_rejects = any(each.rejects for each in self._reports)
        pattern = os.path.join(os.path.dirname(jobs[0].rejects), "*.rejects*")
        rejects = pattern if has_rejects else None
        print_notice(
            f"{len(self._reports):,} of {pluralize(len(jobs), 'file')} done:"
            f" {row_counts(self._reports, rejects)}, in {duration(time.monotonic() - began)}"
        )
        return max(self._code, FAILED if has_rejects else DONE)

    def _submit(self, fn: Callable[..., Any], job: fq.OutputPaths, options: dict[str, Any]) -> None:
        own: dict[str, Any] = {} if options["on_error"] == "skip" else {"rejects": job.rejects}
        if options["run_id"] is not None:
            own["run_id"] = f"{options['run_id']}/{escape_controls(os.path.basename(job.target))}"
        try:
            run = self._submit_job(fn, job.source, job.target, **options | own)
        except (RunBusyError, RunMismatchError) as error:
            self._code = max(self._code, report_error(error, job.source))
        else:
            self._open.append((job, run))

    def _wait_a_little(self) -> None:
        job, run = self._open[0]
        try:
            run.wait(REFRESH_SECONDS if self._bars.is_on else None, progress=False)
        except TimeoutError:
            return
        except fq.FlexiqError:
            pass  # `result` raises it again.
        self._open.popleft()
        try:
            self._reports.append(run.result())
        except BaseException as error:
            self._code = max(self._code, explain(error, run, job.source))

    def _show_progress(self, files: int) -> None:
        if not self._bars.is_on:
            return
        done = sum(report.rows_read for report in self._reports)
        failed = sum(report.rows_rejected for report in self._reports)
        for _, run in islice(self._open, _FILES_WATCHED):
            (step,) = run.status().steps.values()
            done += (step.completed or 0) + (step.failed or 0)
            failed += step.failed or 0
        total = None if self._open else done
        self._bars.update(
            pluralize(files, "file"), done, failed, total, 1 - len(self._open) / files
        )
