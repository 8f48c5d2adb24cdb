"""Waits for channels and pipes on one completion port, which has no limit on their number.

Windows reports completions, not readiness. So each pipe has a *probe*: a read of no bytes, which
completes once the pipe has data or has ended.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _overlapped
import _winapi
import math
import selectors
from typing import Any

from flexiq_mp._platform.windows.channel import Operation

_NO_HANDLE = 0  # the key of a wake-up
_ANY_ADDRESS = 4  # `_overlapped` takes a packet without an address for an error.


class _Port:
    """A completion port, which closes with this object, so that a late `wake` is safe."""

    handle = 0  # if Ctrl-C cuts `__init__` short

    def __init__(self) -> None:
        self.handle = _overlapped.CreateIoCompletionPort(_overlapped.INVALID_HANDLE_VALUE, 0, 0, 1)

    # The default outlasts the module's globals at exit.
    def __del__(self, close: Any = _winapi.CloseHandle) -> None:
        if self.handle:
            close(self.handle)


class Selector(selectors._BaseSelectorImpl):
    """A selector for a `Pipe` or a `Channel`, whose wait another thread can end."""

    def __init__(self) -> None:
        super().__init__()
        self._port: _Port | None = _Port()
        self._probes: dict[int, Operation] = {}
        self._unprobed: set[int] = set()

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        assert self._port
        key = super().register(fileobj, events, data)
        while fileobj.handles:  # A handle joins a port once, and for good.
            _overlapped.CreateIoCompletionPort(fileobj.handles.pop(), self._port.handle, key.fd, 0)
        self._unprobed.add(key.fd)
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        key = super().unregister(fileobj)
        self._unprobed.discard(key.fd)
        if probe := self._probes.pop(key.fd, None):
            probe.end()
        return key

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert self._port
        ready = self._start_probes()
        wait = _winapi.INFINITE if timeout is None else math.ceil(max(0, timeout) * 1000)
        keys: Any = self.get_map()
        while packet := _overlapped.GetQueuedCompletionStatus(
            self._port.handle, 0 if ready else wait
        ):
            # Every operation leaves a packet, so one says only which pipe to look at.
            wait, handle = 0, packet[2]
            if (probe := self._probes.get(handle)) and probe.is_done():
                self._probes.pop(handle).end()
                self._unprobed.add(handle)
                ready.add(handle)
            elif handle in keys and keys[handle].events & selectors.EVENT_WRITE:
                ready.add(handle)
        return [(keys[handle], keys[handle].events) for handle in ready]

    def wake(self) -> None:
        """End the present or next `select`. Any thread may call this, even after `close`."""
        if port := self._port:
            _overlapped.PostQueuedCompletionStatus(port.handle, 0, _NO_HANDLE, _ANY_ADDRESS)

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1].end()
        self._port = None
        super().close()

    def _start_probes(self) -> set[int]:
        """Start the probes that are missing, and return the pipes that have ended."""
        ended = set()
        for handle in self._unprobed:
            try:
                self._probes[handle] = Operation(_winapi.ReadFile(handle, 0, overlapped=True)[0])
            except BrokenPipeError:
                ended.add(handle)
        self._unprobed = set(ended)
        return ended
