"""Builds the errors that say why a worker died."""

from __future__ import annotations

from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._platform import PACKAGE_FOLDER, spawn


def crashed(code: int, doing: str, dump: str) -> ErrorRecord:
    """Describe a crash, with `faulthandler`'s dump less the frames of this package."""
    message = f"the worker {spawn.describe_exit(code)}, while it {doing}"
    lines, ours = dump.splitlines(), PACKAGE_FOLDER.encode("ascii", "backslashreplace").decode()
    dump = "\n".join(line for line in lines if ours not in line and '"<string>"' not in line)
    return ErrorRecord("WorkerCrashedError", f"{message}\n{dump.rstrip()}" if dump else message)


def timed_out(timeout: float, doing: str = "the item ran for") -> ErrorRecord:
    return ErrorRecord("TaskTimeoutError", f"{doing} more than task_timeout={timeout:g} s")


def cannot_start(code: int, stderr_tail: str) -> ErrorRecord:
    message = (
        f"workers keep dying before they run an item; the last one {spawn.describe_exit(code)}"
    )
    return ErrorRecord("WorkerStartError", f"{message}\n{stderr_tail}".rstrip())
