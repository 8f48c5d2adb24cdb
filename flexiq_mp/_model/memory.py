"""Defines the values by which pools, workers and the dispatcher speak of memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from flexiq_mp.errors import OptionError


class MemoryReading(NamedTuple):
    """The memory of a pool's machine at one moment, in bytes."""

    free: int  # what can still be taken, under the tightest limit
    private: Mapping[int, int]  # by slot, for those that have a worker


class Allowance(NamedTuple):
    """What each item of a batch may need by its `memory` function. One that needs more waits."""

    size: int
    covers_first: bool  # The first item has been asked already, and runs in any case.


def memory_definition(step: str) -> str:
    """Return the name of the definition that holds a step's `memory` function."""
    return f"flexiq_mp:memory:{step}"


def is_number(value: object) -> bool:
    return hasattr(type(value), "__float__") and not isinstance(value, bool)


def check_bytes(name: str, value: Any) -> int:
    if not (is_number(value) and 0 <= value < float("inf")):
        raise OptionError(f"{name} must be a number of bytes, 0 or more, not {value!r}")
    return int(value)
