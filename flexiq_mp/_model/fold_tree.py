"""The fixed order in which `reduce` folds. It is part of the store's format.

Values are combined one by one within a *range* of indices. The totals of `FAN_IN` neighbouring
ranges are merged from left to right, then `FAN_IN` of those, and so on. This tree depends on the
indices alone, so neither workers nor timing can alter a sum of floats. They decide only where each
part of it is computed.
"""

from __future__ import annotations

from flexiq_mp._model.ranges import Span

RANGE = 16_384
FAN_IN = 8
# The first range is short. Its items go out in small batches, to be timed, and so are not folded
# by the worker that runs them.
FIRST_RANGE = 1_024

FOLD = "[fold]"  # the name of a call's `combine` among its code, and in its fingerprint


def subtree_at(index: int, height: int = 0) -> Span:
    """Return the range around an index, or the subtree of this height."""
    width: int = RANGE * FAN_IN**height
    start = index - (index + RANGE - FIRST_RANGE) % width
    return max(0, start), start + width
