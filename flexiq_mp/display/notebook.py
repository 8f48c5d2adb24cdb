"""Shows tqdm meters in one output of a cell. That needs no widgets, and no print can tear it."""

from __future__ import annotations

import html
import importlib
from collections.abc import Sequence
from typing import Any

from flexiq_mp.display import markup
from flexiq_mp.display.terminal import Meter, tqdm_core

_TEXT_COLUMNS = 100


class NotebookBars:
    def __init__(self) -> None:
        self._output: Any = None

    def draw(self, meters: Sequence[Meter]) -> None:
        write = tqdm_core().tqdm.format_meter
        rows = "".join(map(_row, meters))
        grid = "display:grid;grid-template-columns:auto minmax(60px,240px) auto;gap:2px 10px"
        bundle = {
            "text/plain": "\n".join(write(elapsed=0, ncols=_TEXT_COLUMNS, **m) for m in meters),
            "text/html": markup.view(
                f'<div style="{grid};align-items:center;justify-content:start">{rows}</div>'
            ),
        }
        if self._output:
            self._output.update(bundle, raw=True)
        else:
            display = importlib.import_module("IPython.display").display
            self._output = display(bundle, raw=True, display_id=True)

    def close(self) -> None:
        """The output stays as it was last drawn."""


def _row(meter: Meter) -> str:
    share = meter["n"] if meter["total"] else 0
    colour = markup.RED if meter["failed"] else markup.GREEN if share == 1 else markup.BLUE
    return (
        f"<span>{html.escape(meter['prefix'])}</span>"
        f'<div style="height:8px;background:{markup.GREY}40">'
        f'<div style="height:8px;width:{share:.1%};background:{colour}"></div></div>'
        f'<span style="{markup.MONOSPACE}">{html.escape(meter["figures"])}</span>'
    )
