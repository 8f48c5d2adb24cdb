"""Notices that a user's module was edited, where a run goes on without its script.

Nothing is imported for that, so a whole file counts, less its comments and layout.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from importlib.util import spec_from_file_location

from flexiq_mp.errors import RunMismatchError
from flexiq_mp.records import RunRecord
from flexiq_mp.store import runs
from flexiq_mp.store.claims import Claim


def digests_of(paths: Iterable[str]) -> dict[str, str]:
    digests = {}
    for path in paths:
        with contextlib.suppress(OSError):  # A worker will say that it cannot import the module.
            status = os.stat(path)
            digests[path] = _digest(path, status.st_ctime_ns, status.st_size)
    return digests


def check(claim: Claim, record: RunRecord, *, accept: bool, also: Iterable[str] = ()) -> None:
    """Record the files as they are now, unless that would mix old results with new code."""
    before = record.settings.get("modules", {})
    now = digests_of({*before, *also})
    edited = sorted(path for path in before.keys() & now.keys() if before[path] != now[path])
    if edited and not accept and any(node.progress.completed for node in record.nodes):
        raise RunMismatchError(
            f"run {record.id!r} has results from before {', '.join(edited)} changed. To keep them"
            " and go on, give retry() the mended function, or `flexiq-mp resume` --on-change keep;"
            " to start afresh, make the call again with on_change='restart'"
        )
    if not now.items() <= before.items():
        claim.write(runs.add_settings, {"modules": before | now})


@functools.lru_cache(1024)
def _digest(path: str, *stamp: int) -> str:
    from flexiq_mp.payload.fingerprint import fingerprint
    from flexiq_mp.payload.fingerprint.imports import module_content

    spec = spec_from_file_location("module", path)
    return fingerprint(module_content(spec), "code")["code"] if spec else ""
