"""The names of ours that a stored pickle may mention, apart from the public ones.

They are part of the store's format: what stands behind a name may move, but no name may go.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

HOMES = {
    "rebuild": "flexiq_mp._pickling.reconstructors",
    "refill": "flexiq_mp._pickling.reconstructors",
    "from_columns": "flexiq_mp._pickling.columnar",
    "result_of": "flexiq_mp._model.references",
    "CsvRows": "flexiq_mp._formats.csv.rows",
    "JsonRows": "flexiq_mp._formats.jsonl.rows",
    "Lines": "flexiq_mp._formats.files.lines",
    "Rows": "flexiq_mp._formats.rows.iterable",
    "ParquetRows": "flexiq_mp._formats.parquet.rows",
    "Outputs": "flexiq_mp._formats.parquet.outputs",
    "NanoDatetime": "flexiq_mp._formats.parquet.nanoseconds",
    "NanoTime": "flexiq_mp._formats.parquet.nanoseconds",
    "NanoTimedelta": "flexiq_mp._formats.parquet.nanoseconds",
    # The parts of a `Workflow`, which a task may capture.
    "NodeKind": "flexiq_mp._model.records",
    "NodePlan": "flexiq_mp._model.records",
    "Step": "flexiq_mp._model.workflow",
    "TaskOptions": "flexiq_mp._model.options",
    # The packed blocks of frames and arrays.
    "Cells": "flexiq_mp._pickling.packed",
    **dict.fromkeys(
        ("LibraryColumn", "Numbers", "Objects", "Records", "Text"),
        "flexiq_mp._formats.frames.columns",
    ),
    **dict.fromkeys(
        ("ArrayRows", "FrameRows", "Groups", "SeriesRows"), "flexiq_mp._formats.frames.slices"
    ),
}

# Where format 1's pickles and fingerprints say that these names are defined.
_FORMAT_1_MODULES = {
    "api": "",
    "api.csv_calls": "imap_csv map_csv",
    "api.executor": "Executor",
    "api.front": "Client",
    "api.mapping": "imap last_run map starmap",
    "api.run": "Run",
    "options": "TaskOptions Throttle",
    "records": "NodeKind NodePlan",
    "status": "NodeState NodeStatus ParentStats RunState RunStatus Stats",
    "tabular": "",
    "tabular.writing": "CsvReport",
    "workflow": "Step Workflow",
}


def stored_name(target: T) -> T:
    """Make pickle refer to a function or class through this module. List it in `HOMES`."""
    target.__module__ = __name__
    return target


def public(target: T) -> T:
    """Make pickle, `help` and tracebacks refer to a function or class as `flexiq_mp.name`."""
    target.__module__ = __package__
    return target


def fingerprint_name(module: str, name: str) -> str | None:
    """What fingerprints call a public or stored name, wherever it lives now. None for others."""
    if module not in (__package__, __name__):
        return None
    homes = (home for home, names in _FORMAT_1_MODULES.items() if name in names.split())
    return f"{__package__}.{home}.{name}" if (home := next(homes, None)) else f"{module}.{name}"


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = target = getattr(import_module(HOMES[name]), name)
    return target


class _Format1Finder:
    """Lets pickle import format 1's module paths. Each holds only the names listed above."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        is_known = package == __package__ and rest in _FORMAT_1_MODULES
        return ModuleSpec(name, self, is_package=True) if is_known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind of module will do."""

    def exec_module(self, module: ModuleType) -> None:
        for name in _FORMAT_1_MODULES[module.__name__.partition(".")[2]].split():
            setattr(
                module, name, getattr(sys.modules[__name__ if name in HOMES else __package__], name)
            )


sys.meta_path.append(_Format1Finder())
