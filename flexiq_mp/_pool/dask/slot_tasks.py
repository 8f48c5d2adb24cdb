"""Submits the Dask tasks that hold a pool's slots, and those that stand for its waiting work."""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.comm import get_address_host

from flexiq_mp._ipc.messages import Limits
from flexiq_mp._model.version import __version__
from flexiq_mp._pool.dask.protocol import TOPIC, Key
from flexiq_mp.errors import OptionError

# A task is `exec` of this text. Any function of ours might not unpickle on another version, which
# takes the Dask worker down without a word to us.
_TASK = """
import distributed, sys
worker = distributed.get_worker()
try:
    from flexiq_mp import __version__
    found = f"flexiq-mp {__version__} on {sys.implementation.cache_tag}"
    if found == needed:
        from flexiq_mp._pool.dask.agent import hold_slot
        hold_slot(worker, pool, limits)
    problem = found != needed and f"has {found}, but this process has {needed}"
except Exception as error:
    problem = f"needs {needed} installed, and answered: {error!r}"
if problem:
    worker.log_event(topic, [pool, worker.address, None, problem])
"""
_NEVER_RUNS = {"resources": {"flexiq-mp-waiting-work": 1}}  # No worker has this resource.


class Placement:
    """The options of `Client.submit` that decide where and when a slot's task runs."""

    def __init__(self, resources: Any, priority: Any, workers: Any, allow_others: Any) -> None:
        if resources is not None and not (
            isinstance(resources, Mapping)
            and all(isinstance(k, str) and _is_number(v) and v > 0 for k, v in resources.items())
        ):
            raise OptionError(f"resources must map names to numbers above 0, not {resources!r}")
        if not _is_number(priority):
            raise OptionError(f"priority must be a number, not {priority!r}")
        names = [workers] if isinstance(workers, str) else workers
        names = list(names) if isinstance(names, Iterable) else []
        if workers is not None and not (names and all(isinstance(n, str | int) for n in names)):
            raise OptionError(f"workers must list Dask workers or their hosts, not {workers!r}")
        if allow_others and not names:
            raise OptionError("allow_other_workers needs workers")
        self.resources: dict[str, float] = dict(resources or {})
        self.priority: float = priority
        self.only_on = [] if allow_others else names
        self.options = {"priority": priority, "resources": self.resources or None}
        if names:
            self.options |= {"workers": names, "allow_other_workers": bool(allow_others)}

    def options_for(self, addresses: Sequence[str]) -> dict[str, Any]:
        """Return the options for a task that goes to these workers, or others if any will do."""
        return {**self.options, "workers": addresses, "allow_other_workers": not self.only_on}

    def count_slots(self, worker: Mapping[str, Any]) -> int:
        """Count the slots that a Dask worker could give, from the scheduler's record of it."""
        address = worker["address"]
        names = address, address.partition("://")[2], get_address_host(address), worker["name"]
        if self.only_on and not any(name in self.only_on for name in names):
            return 0
        fits = [worker["resources"].get(name, 0) / need for name, need in self.resources.items()]
        return int(min([worker["nthreads"], *fits]))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


class SlotTasks:
    """The unfinished Dask tasks of one pool. The coordinator's thread owns it.

    `on_done` is called on another thread, with a task's key, whether it was cancelled, and the
    error that it may have had. `on_refused` is told why a task could not be submitted.
    """

    def __init__(
        self,
        client: Client,
        pool: str,
        limits: Limits,
        on_done: Callable[[Key, bool, BaseException | None], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self.waiting: dict[Key, Future[None]] = {}
        self.started: dict[Key, Future[None]] = {}
        self._client = client
        self._pool = pool
        self._on_done = on_done
        self._on_refused = on_refused
        needed = f"flexiq-mp {__version__} on {sys.implementation.cache_tag}"
        values = TOPIC, pool, needed, tuple(limits)
        self._source = f"topic, pool, needed, limits = {values!r}{_TASK}"
        self._numbers = itertools.count()
        self.placeholders: list[Future[None]] = []

    def request(self, count: int, name: str, options: Mapping[str, Any]) -> None:
        for future in self._submit(self._source, count, name, options):
            self.waiting[future.key] = future
            # Not `add_done_callback`, whose thread is gone while the interpreter exits.
            self._client.loop.add_callback(self._report, future)

    def claim(self, key: Key) -> bool:
        """Note that a task has started. Return False if it is cancelled, or a repeat by Dask."""
        if future := self.waiting.pop(key, None):
            self.started[key] = future
        return future is not None

    def drop(self, *keys: Key) -> None:
        """Let Dask forget these tasks, which cancels those that have not finished."""
        for key in keys:
            if future := self.waiting.pop(key, None) or self.started.pop(key, None):
                future.release()

    def show_backlog(self, count: int, names: Sequence[str]) -> None:
        """Keep about `count` placeholders, by which an adaptive cluster sees the waiting work.

        They never run: real tasks would fill the workers' queues, and keep other people's out.
        """
        held = self.placeholders
        is_stale = held and (held[0].done() or held[0].key[0] not in map(self.group_for, names))
        while len(held) > (0 if is_stale else count):
            held.pop().release()
        if count > 1.5 * len(held):
            held += self._submit("", count - len(held), names[0], _NEVER_RUNS)

    def group_for(self, name: str) -> str:
        """Return the start of the keys for this step. The dashboard shows it up to "flexiq"."""
        return re.sub(r"\W+", "_", name).strip("_") + f"-flexiq-0{self._pool}"

    def _submit(self, source: str, count: int, name: str, options: Mapping[str, Any]) -> Any:
        keys = list(zip([self.group_for(name)] * count, self._numbers, strict=False))
        try:
            return self._client.map(exec, [source] * count, [{}] * count, key=keys, **options)
        except Exception as error:
            self._on_refused(f"Dask refused a task: {error!r}")
            return []

    async def _report(self, future: Future[None]) -> None:
        error = await future.exception()
        self._on_done(
            future.key, future.cancelled(), None if isinstance(error, KilledWorker) else error
        )
