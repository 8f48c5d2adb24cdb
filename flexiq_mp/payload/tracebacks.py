"""The text of a traceback, cheap to make when many items fail in the same place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from flexiq_mp.payload.reading import safe_text

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
_DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
_MOST_STACKS = 256


class Formatter:
    def __init__(self, sources: dict[str, dict[int, str]]) -> None:
        self._sources = sources
        self._stacks: dict[tuple[object, ...], str] = {}

    def format(self, error: BaseException) -> str:
        parts, seen = [], set()
        link: BaseException | None = error
        joint = ""
        while link is not None and id(link) not in seen:
            seen.add(id(link))
            parts.append(self._format_one(link) + joint)
            if link.__cause__ is not None or link.__suppress_context__:
                link, joint = link.__cause__, _CAUSED
            else:
                link, joint = link.__context__, _DURING
        return safe_text("".join(reversed(parts)))

    def _format_one(self, error: BaseException) -> str:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
            frames = frames.tb_next
        if isinstance(error, SyntaxError | BaseExceptionGroup):
            import traceback

            with self._shipped_source():
                return "".join(traceback.format_exception(None, error, frames, chain=False))
        return (self._format_stack(frames) if frames else "") + _last_lines(error)

    def _format_stack(self, frames: TracebackType) -> str:
        key = tuple(_places(frames))
        text = self._stacks.get(key)
        if text is None:
            import traceback

            with self._shipped_source():
                lines = traceback.format_tb(frames)
            if len(self._stacks) >= _MOST_STACKS:
                self._stacks.clear()
            text = self._stacks[key] = "".join(["Traceback (most recent call last):\n", *lines])
        return text

    @contextmanager
    def _shipped_source(self) -> Iterator[None]:
        """A cell has no file, and a script's may have changed or be on another machine."""
        import linecache

        sources = dict(self._sources)
        hidden = {name: linecache.cache[name] for name in sources if name in linecache.cache}
        for name, shipped in sources.items():
            known = dict(enumerate(linecache.getlines(name), 1)) | shipped
            lines = [known.get(number, "").rstrip() + "\n" for number in range(1, max(known) + 1)]
            linecache.cache[name] = 0, None, lines, name
        try:
            yield
        finally:
            for name in sources:
                linecache.cache.pop(name, None)
            linecache.cache.update(hidden)


def _places(frames: TracebackType | None) -> Iterator[object]:
    while frames:
        code = frames.tb_frame.f_code
        yield code.co_filename, code.co_name, frames.tb_lineno, frames.tb_lasti
        frames = frames.tb_next


def _last_lines(error: BaseException) -> str:
    kind, message = type(error), safe_text(error)
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    notes = vars(error).get("__notes__")
    lines = [f"{name}: {message}" if message else name]
    lines += map(safe_text, notes if isinstance(notes, list) else ())
    return "\n".join(lines) + "\n"
