"""Runs the coroutines of tasks on an event loop that lasts, so that tasks can reuse clients."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any

_local = threading.local()


class _IdleLoops:
    """One thread's loops. It has several only if an async task makes an inline call of its own."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.loops: list[asyncio.AbstractEventLoop] = []
        weakref.finalize(self, _close, self.loops, self.pid)


def _close(loops: list[asyncio.AbstractEventLoop], pid: int) -> None:
    if pid == os.getpid():  # A forked child shares its parent's selector.
        for loop in loops:
            loop.close()


def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine to its end on this thread, even if another loop is running here."""
    idle: _IdleLoops | None = getattr(_local, "idle", None)
    if idle is None or idle.pid != os.getpid():
        idle = _local.idle = _IdleLoops()
    loop = idle.loops.pop() if idle.loops else asyncio.new_event_loop()
    try:
        with _running_loop_suspended():
            task = loop.create_task(_outcome(coroutine))
            try:
                value, error = loop.run_until_complete(task)
            finally:
                if task.cancel():  # After Ctrl-C it would otherwise go on during a later item.
                    loop.run_until_complete(asyncio.wait([task]))
    finally:
        idle.loops.append(loop)
    if error is not None:
        raise error
    return value


async def collect(generator: AsyncGenerator[Any, Any], max_values: int | None) -> list[Any]:
    """Return the values that an async generator yields, or its first `max_values`."""
    values = []
    async with contextlib.aclosing(generator):
        async for value in generator:
            values.append(value)
            if len(values) == max_values:
                break
    return values


async def _outcome(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """Return a result or an exception, so that asyncio's frames stay out of the traceback."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error


@contextlib.contextmanager
def _running_loop_suspended() -> Iterator[None]:
    """Let another loop run on a thread that has a running one, as in Jupyter.

    That loop is blocked by the call in any case. On a helper thread, the item would lose its
    file tracking, Ctrl-C and the debugger.
    """
    outer: Any = asyncio._get_running_loop()
    task = outer and asyncio.current_task(outer)
    if task:
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
        if task:
            asyncio._enter_task(outer, task)
