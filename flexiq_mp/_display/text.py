"""Formats text for people, and prints the library's notices."""

from __future__ import annotations

import re
import sys

from flexiq_mp._display import terminal

_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def escape_controls(text: str) -> str:
    """Escape the control characters in a user's text, which a terminal would obey."""
    if text.isprintable():
        return text
    return re.sub(_CONTROLS, lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, max_length: int) -> str:
    """Collapse `text` to one line of at most `max_length` characters."""
    line = " ".join(text[: 4 * max_length].split())
    return (
        line
        if len(line) <= max_length and len(text) <= 4 * max_length
        else line[: max_length - 1] + "…"
    )


def print_notice(line: str) -> None:
    """Print a line of the library's own to standard error, above any bars."""
    if sys.stderr:
        with terminal.suspend_bars():
            print(f"flexiq-mp: {escape_controls(line)}", file=sys.stderr, flush=True)


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Format seconds in a fitting unit, such as "12 ms" or "3.5 h"."""
    for size, unit in ((86_400, "d"), (3_600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1_000:.3g} ms" if 0 < seconds < 0.9995 else f"{seconds:.3g} s"
