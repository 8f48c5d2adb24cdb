"""Unpickles a block one step at a time, so that the pool can tell which step hangs or crashes."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from flexiq_mp import errors, stored
from flexiq_mp._ipc import progress_page
from flexiq_mp._model.payloads import ErrorRecord
from flexiq_mp._pickling.reading import Handler, LoadFailure, StoredPicklingError, TolerantUnpickler

# The opcodes that may run a user's code.
_STEPS = (
    *(pickle.STACK_GLOBAL, pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.BUILD),
    *(pickle.SETITEM, pickle.SETITEMS, pickle.ADDITEMS, pickle.FROZENSET),
)


def stepwise_unpickler(
    page: progress_page.ProgressPage, skipped: Mapping[int, ErrorRecord]
) -> type[TolerantUnpickler]:
    """Make an unpickler for one block, which writes each step's number to the page.

    A value that needs a `skipped` step fails with that step's error.
    """
    words, count = page.words, 0
    words[progress_page.STARTED_NS] = words[progress_page.STEP] = 0

    def published(opcode: bytes) -> Callable[[Any], None]:
        def step(unpickler: Any) -> None:
            nonlocal count
            count += 1
            if error := skipped.get(count):
                cause = StoredPicklingError(getattr(errors, error.type_name)(error.message))
                unpickler.stack[-1:] = [LoadFailure(cause)]  # A step with a lost input is not run.
            words[progress_page.STEP] = count
            if not _loads_code(opcode, unpickler.stack):
                words[progress_page.STARTED_NS] = time.perf_counter_ns()
            TolerantUnpickler.dispatch[opcode[0]](unpickler)
            words[progress_page.STARTED_NS] = words[progress_page.STEP] = 0

        return step

    class Stepwise(TolerantUnpickler):
        dispatch: ClassVar[dict[int, Handler]] = TolerantUnpickler.dispatch | {
            opcode[0]: published(opcode) for opcode in _STEPS
        }

        def loads(self, snapshot: bytearray) -> Any:
            return Stepwise(io.BytesIO(snapshot), buffers=[]).load()

    return Stepwise


def _loads_code(opcode: bytes, stack: list[Any]) -> bool:
    """Tell whether a step imports a module or defines a class, which no timeout counts."""
    return opcode == pickle.STACK_GLOBAL or (
        opcode == pickle.REDUCE and stack[-2] is stored.rebuild
    )
