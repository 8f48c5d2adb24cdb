"""Reads a worker's stdout or stderr, and passes it on in whole lines."""

from __future__ import annotations

import codecs
import os
import time
from collections.abc import Callable

from flexiq_mp.pool.reactor import Reactor

_READ_SIZE = 1 << 16
_LONGEST_LINE = 1 << 20
_SMALLEST_PIPE = 16_000
_TAIL = 4_000


class OutputPipe:
    def __init__(self, reactor: Reactor, descriptor: int, emit: Callable[[str], None]) -> None:
        self.tail = ""
        self.full_at = 0.0
        self._reactor = reactor
        self._descriptor = descriptor
        self._emit = emit
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._partial = ""
        self._is_watched = self._is_at_end = False

    def pause(self, paused: bool) -> None:
        watched = not paused and not self._is_at_end
        if watched and not self._is_watched:
            self._reactor.watch(self._descriptor, lambda _: self.read())
        elif self._is_watched and not watched:
            self._reactor.unwatch(self._descriptor)
        self._is_watched = watched

    def pass_on_half_line(self) -> None:
        self._pass_on(len(self._partial))

    def read(self) -> None:
        try:
            data = os.read(self._descriptor, _READ_SIZE)
        except BlockingIOError:
            return
        if len(data) >= _SMALLEST_PIPE:
            self.full_at = time.monotonic()
        if not data:
            self._is_at_end = True
            self.pause(True)
        self._partial += self._decode(data)
        size = len(self._partial)
        self._pass_on(size if size > _LONGEST_LINE else self._partial.rfind("\n") + 1)

    def _pass_on(self, size: int) -> None:
        if size:
            text, self._partial = self._partial[:size], self._partial[size:]
            self.tail = (self.tail + text)[-_TAIL:]
            self._emit(text)
