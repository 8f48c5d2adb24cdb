"""Progress bars."""

from __future__ import annotations

import sys
import time
from typing import Any

from flexiq_mp.display.text import harmless
from flexiq_mp.errors import OptionError

ProgressOption = bool | str | None

REFRESH_SECONDS = 0.1
_QUIET_SECONDS = 0.5


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def _is_watched() -> bool:
    return _in_notebook() or bool(sys.stderr and not sys.stderr.closed and sys.stderr.isatty())


class Bars:
    """One bar for each name. Left to itself, it shows them only to a person who is kept waiting."""

    def __init__(self, option: ProgressOption, unit: str = "item") -> None:
        if not isinstance(option, bool | str | None):
            raise OptionError(f"progress must be True, False, None or a label, not {option!r}")
        self.is_on = _is_watched() if option is None else option is not False
        self._label = option if isinstance(option, str) else None
        self._unit = unit
        self._due = time.monotonic() + (_QUIET_SECONDS if option is None else 0)
        self._counts: dict[str, tuple[int, int, int | None]] = {}
        self._first: dict[str, tuple[int, float]] = {}
        self._bars: dict[str, Any] = {}

    def update(self, name: str, done: int, failed: int, total: int | None) -> None:
        """`done` includes the failed. What is done at the first call is no part of the rate."""
        if not self.is_on:
            return
        self._counts[name] = done, failed, total
        self._first.setdefault(name, (done, time.time()))
        if time.monotonic() >= self._due or (self._bars and name not in self._bars):
            self._draw()

    def close(self) -> None:
        if self._bars:
            self._draw()
        while self._bars:
            self._bars.pop(next(iter(self._bars))).close()
        self.is_on = False

    def _draw(self) -> None:
        self._due = time.monotonic() + REFRESH_SECONDS
        for name, (done, failed, total) in self._counts.items():
            if name not in self._bars:
                self._bars[name] = self._open(name, total)
            bar = self._bars[name]
            if (bar.n, bar.total) != (done, total) or done != total:
                bar.n, bar.total = done, total
                bar.set_postfix_str(f"{failed:,} failed" if failed else "")

    def _open(self, name: str, total: int | None) -> Any:
        from tqdm import tqdm

        label = (
            name if self._label is None else f"{self._label} {name}" if self._bars else self._label
        )
        initial, started = self._first[name]
        bar = tqdm(desc=harmless(label), total=total, initial=initial, unit=self._unit, smoothing=0)
        bar.start_t = started
        return bar
