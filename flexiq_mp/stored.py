"""The only names of ours that a stored pickle may mention.

They are part of the store's format: what stands behind a name may move, but no name may go.
"""

from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")

HOMES = {
    "rebuild": "flexiq_mp.payload.recipes",
    "refill": "flexiq_mp.payload.recipes",
    "result_of": "flexiq_mp.references",
}


def stored_name(target: T) -> T:
    """Make pickle refer to a function or class through this module. List it in `HOMES`."""
    target.__module__ = __name__
    return target


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = target = getattr(import_module(HOMES[name]), name)
    return target
