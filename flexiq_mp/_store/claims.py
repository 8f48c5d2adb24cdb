"""Claims on runs, and the deletion of temporary runs that are no longer wanted."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from flexiq_mp._model.records import ItemChunk, RunSpec
from flexiq_mp._platform import locks
from flexiq_mp._store import queries, runs
from flexiq_mp._store.database import Store
from flexiq_mp._store.transaction import Transaction
from flexiq_mp._store.unwritten import UnwrittenRun
from flexiq_mp.errors import NotRunError, RunBusyError, StoreError

P = ParamSpec("P")
T = TypeVar("T")


class Claim:
    """The exclusive right to execute or alter one run, among all threads and processes.

    The object exists before the run is taken, so that it can be released wherever Ctrl-C strikes.
    """

    __slots__ = ("_token", "run", "store")

    def __init__(self, store: Store) -> None:
        self.store = store
        self.run = 0
        self._token = object()

    def create(
        self, new: RunSpec, chunks: Sequence[ItemChunk], *, served: bool, is_brief: bool = False
    ) -> None:
        """Create a run with its first items, and claim it in the same transaction.

        A run `is_brief` if it has a random id, starts now, and is likely to be deleted at its end.
        """
        if is_brief and self.store.can_hold_runs and (held := UnwrittenRun.of(new, chunks)):
            self.try_take(held.key)
            self.store.unwritten[held.key] = held
            return

        def create_and_lock(tx: Transaction) -> None:
            self.release()  # from an attempt that was rolled back
            if (rival := queries.find(tx, new.id)) is not None:
                raise _busy_error(tx, rival)  # It was not there when the caller looked.
            if not self.store.is_swept:
                runs.sweep_folders(tx)
                self.store.is_swept = True
            self.run = runs.create(tx, new, served=served)
            # Before the commit, or someone could see the run without an owner.
            if not self.store.owners.claim(self.run, self._token):
                raise RunBusyError("a live process still runs a deleted store of this name")
            if chunks:
                runs.add_items(tx, self.run, chunks)

        self.store.write(create_and_lock)

    def try_take(self, run: int) -> bool:
        """Claim a stored run. Return False if another has it."""
        self.release()
        self.run = run
        return self.store.owners.claim(run, self._token)

    def take(self, run: int) -> None:
        """Claim a stored run, or raise `RunBusyError`."""
        deadline = time.monotonic() + locks.RELEASE_SECONDS
        while not self.try_take(run):
            if time.monotonic() >= deadline:
                raise self.store.read(_busy_error, run)
            time.sleep(0.02)

    def release(self) -> None:
        self.store.owners.release(self.run, self._token)

    def write(
        self, work: Callable[Concatenate[Transaction, int, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Alter the run, unless another thread has ended the claim meanwhile."""

        def if_held(tx: Transaction) -> T:
            if not self.store.owners.holds(self.run, self._token):
                raise NotRunError("the run was stopped")
            return work(tx, self.run, *args, **kwargs)

        return self.store.write(if_held)

    def release_after_writes(self) -> None:
        """Release the claim, once any transaction of another thread has ended."""
        with self.store.lock:
            self.release()

    def delete_run(self) -> None:
        self.store.write(runs.delete, self.run)
        self.store.write(runs.sweep_folders)

    # The default outlasts the module's globals at exit, when the system drops the locks anyway.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_token"):  # Ctrl-C may cut `__init__` short.
            self.release()


class DiscardedRuns:
    """The runs of a temporary store that nobody will ask for again.

    `add` is safe in a finalizer, as it does not touch the store.
    """

    def __init__(self, store: Store, in_use: Container[int]) -> None:
        self._store = store
        self._in_use = in_use  # A handle may have been made since.
        self._keys: deque[int] = deque()
        self.add = self._keys.append

    def delete_ended(self) -> bool:
        """Delete the runs that are not running, and return True if any is left."""
        with contextlib.suppress(IndexError, StoreError):
            for _ in range(len(self._keys)):
                key = self._keys.popleft()
                if self._store.owners.is_owned(key):
                    self._keys.append(key)
                elif key not in self._in_use and not self._store.drop_unwritten(key):
                    self._store.write(runs.delete, key)
        return bool(self._keys)


def _busy_error(tx: Transaction, run: int) -> RunBusyError:
    run_id, pid = queries.run_columns(tx, run, "id, owner_pid")
    return RunBusyError(f"run {run_id!r} is owned by the live process {pid}", pid)
