"""Passes a job's results to its writer and its failed rows to the rejects, and commits both."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

from flexiq_mp._display.text import print_notice
from flexiq_mp._formats.base import Job
from flexiq_mp._formats.files.output import IN_USE, Target, is_source, is_stream
from flexiq_mp._formats.files.suffixes import absolute_path
from flexiq_mp._formats.rows import formats
from flexiq_mp._formats.rows.formats import FORMATS
from flexiq_mp._formats.rows.inputs import Inputs
from flexiq_mp._formats.rows.paths import default_rejects_path, names_several
from flexiq_mp._formats.rows.source import RowSource
from flexiq_mp._model.payloads import DeadLetter
from flexiq_mp._platform import is_in_use, retry_while_in_use


class RowSink:
    """The `Sink` of every file job. No file changes before `commit`. `files` closes what it opens.

    Set `source` before the first result.
    """

    source: RowSource

    def __init__(self, job: Job, inputs: Inputs, files: ExitStack) -> None:
        path, given = job["target"], job["rejects"]
        name = formats.target_format(path, job["target_format"], inputs.formats[0])
        formats.refuse_unused(job, formats.WRITING, [name])
        self._error = FORMATS[name].error
        self._rejects_path = given or default_rejects_path(path, FORMATS[name].suffixes[0])
        # Nothing tells one stream's job from another's, so an existing file is not taken for ours.
        self._numbers_rejects = given is None and is_stream(path)
        sources = inputs.statuses()
        is_ours = not self._numbers_rejects and not _is_same_place(path, self._rejects_path)
        is_ours = is_ours and not any(is_source(self._rejects_path, each) for each in sources)
        self._stale = absolute_path(self._rejects_path) if is_ours else None
        writes_rejects = job["collect"] and not self._numbers_rejects
        self._refuse_bad_paths(path, self._rejects_path if writes_rejects else None, sources)
        self._names_files = names_several(job["source"])
        self._failed = self._failed_padded = 0
        self._rejects = None
        if job["collect"]:
            rejects = FORMATS[formats.target_format(self._rejects_path, None, name)]
            self._rejects_target = Target(self._rejects_path, self._error)
            files.callback(self._rejects_target.close)
            is_uniform = not self._names_files and inputs.formats[0] != "jsonl"
            self._rejects = rejects.load().open_rejects(
                self._rejects_target, inputs.types(), is_uniform=is_uniform
            )
            files.callback(self._rejects.close)
        self._target = files.enter_context(closing(Target(path, self._error)))
        self.writer = FORMATS[name].load().open_writer(self._target, job, inputs.types())
        files.callback(self.writer.close)

    def write(self, values: Sequence[Any]) -> Iterable[tuple[int, Exception]]:
        return self.writer.write(values)

    def reject(self, letter: DeadLetter) -> None:
        self._failed += 1
        found = self.source.rows.find(letter.at)
        self._failed_padded += bool(found.rows and found.rows.is_padded(found.at))
        if self._rejects:
            row = dict(found.rows.shown(found.at)) if found.rows else {}
            place = {"file": found.file} if self._names_files else {}
            for name, value in {
                **place,
                found.unit: found.line,
                "error": str(letter.error),
            }.items():
                names = (f"{name}_{number}" for number in range(2, len(row) + 3))
                row[next(each for each in (name, *names) if each not in row)] = value
            self._rejects.add(row)

    def commit(self) -> dict[str, Any]:
        """Put the files in place. The target comes last, so its presence means a whole run."""
        self.writer.finish()
        rejects, obstacle = self._commit_rejects()
        self._target.commit()  # Even if the rejects' path is in use, or the work would be lost.
        if obstacle:
            raise self._error(f"{obstacle} The target has been written.")
        source, inputs = self.source, self.source.inputs
        return {
            "rows_read": source.position - (inputs.blank if source.keeps_blanks else 0),
            "rows_written": self.writer.rows_written,
            "rows_rejected": self._failed,
            "rows_blank": inputs.blank,
            "rows_padded": inputs.padded - self._failed_padded,
            "rejects": rejects,
        }

    def _commit_rejects(self) -> tuple[str | None, str]:
        """Return the rejects' path, if any, and a message if another program holds that path."""
        if not (self._rejects and self._failed):
            return None, self._remove_stale_rejects()
        self._rejects.finish()
        if not self._numbers_rejects:
            return self._rejects_target.path, self._rejects_target.try_commit()
        path = self._rejects_target.commit_under_free_name()
        print_notice(f"the rejected rows are in {path}")
        return path, ""

    def _remove_stale_rejects(self) -> str:
        """Remove an earlier run's rejects, which would pass for this run's."""
        if self._stale is None or is_stream(self._rejects_path):
            return ""
        try:
            with suppress(FileNotFoundError):
                retry_while_in_use(os.unlink, self._stale)
        except OSError as error:
            failed = f"Cannot remove the earlier rejects {self._stale}"
            if is_in_use(error):
                return f"{failed}: {IN_USE}."
            raise self._error(f"{failed}: {error.strerror}.") from None
        return ""

    def _refuse_bad_paths(
        self, target: str, rejects: str | None, sources: Sequence[os.stat_result]
    ) -> None:
        for option, path in (("target", target), ("rejects", rejects)):
            if path and any(is_source(path, each) for each in sources):
                what = "one of the sources" if sources[1:] else "the source"
                raise self._error(f"The {option} {path} is {what}. Give another path as {option}.")
        if rejects and _is_same_place(target, rejects) and target != os.devnull:
            raise self._error(f"The target and the rejects are both {target}. Give two paths.")


def _is_same_place(first: str, second: str) -> bool:
    return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))
