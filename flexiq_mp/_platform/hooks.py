"""The one registry of what runs when the process forks or exits."""

from __future__ import annotations

import atexit
import contextlib
import enum
import os
import sys
import threading
from collections.abc import Callable, Sequence

Hook = Callable[[], object]


class ExitStage(enum.IntEnum):
    """The stages of exit, in the order in which they run. Each still needs what later ones end."""

    FINISH_FUTURES = 1
    STOP_COORDINATORS = 2
    CLOSE_STORES = 3


_exit_hooks: dict[ExitStage, list[Hook]] = {stage: [] for stage in ExitStage}
_child_resets: list[Hook] = []


def at_exit(stage: ExitStage, function: Hook) -> None:
    """Call `function` at exit, after the hooks of earlier stages, even if one of those raises.

    A `FINISH_FUTURES` hook runs twice. It runs first from `threading`'s exit hook, because a
    process that `multiprocessing` started skips `atexit`. Other threads may still submit work
    after that, so it runs again with the rest.
    """
    if not any(_exit_hooks.values()):
        atexit.register(_run_exit_hooks)
    _exit_hooks[stage].append(function)
    if stage is ExitStage.FINISH_FUTURES:
        with contextlib.suppress(RuntimeError):  # The main thread has ended already.
            threading._register_atexit(function)  # type: ignore[attr-defined]


def at_fork(
    *,
    before: Hook | None = None,
    after_in_parent: Hook | None = None,
    after_in_child: Hook | None = None,
) -> None:
    """Call these hooks around every `os.fork`.

    There are two kinds of registration, and a child runs them in this order:

    1. A *reset* has only `after_in_child`. It replaces state that the child must not inherit.
    2. A *guard* holds a lock across the fork, and may rely on every reset having run.

    No hook may depend on another of its own kind.
    """
    if after_in_child and not (before or after_in_parent):
        _child_resets.append(after_in_child)
        return
    # Python calls a guard directly, so that Ctrl-C cannot come between the fork and its release.
    hooks = {"before": before, "after_in_parent": after_in_parent, "after_in_child": after_in_child}
    if sys.platform != "win32":
        os.register_at_fork(**{when: hook for when, hook in hooks.items() if hook})


def _run_exit_hooks() -> None:
    _run_all([hook for stage in ExitStage for hook in _exit_hooks[stage]])


def _run_all(hooks: Sequence[Hook]) -> None:
    """Call the hooks in order. An exception is raised only after the last has run."""
    with contextlib.ExitStack() as stack:
        for hook in reversed(hooks):
            stack.callback(hook)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _run_all(_child_resets))
