"""Unpickles payloads, so that a value that cannot be loaded fails without its neighbours.

The C unpickler is tried first. If it raises, the slow `TolerantUnpickler` reads the payload again.
"""

from __future__ import annotations

import gc
import pickle
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, ClassVar

from flexiq_mp._model.payloads import Payload, value_offsets
from flexiq_mp._pickling import old_arrays
from flexiq_mp._pickling.layout import LARGE, open_payload
from flexiq_mp._pickling.packed import Cells, is_packed
from flexiq_mp._pickling.reconstructors import reader, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp.errors import SerializationError, StoreError

# What users' pickling code may raise, short of an interrupt.
PICKLING_ERRORS = (Exception, SystemExit)
_MIN_BYTES_TO_PAUSE_GC = 16 << 10


Handler = Callable[[Any], None]  # runs one opcode on an unpickler

# How many objects each opcode takes off the stack. None: all since the last mark.
_CREATING = {
    pickle.REDUCE: 2,
    pickle.NEWOBJ: 2,
    pickle.NEWOBJ_EX: 3,
    pickle.STACK_GLOBAL: 2,
    pickle.TUPLE1: 1,
    pickle.TUPLE2: 2,
    pickle.TUPLE3: 3,
    pickle.TUPLE: None,
    pickle.FROZENSET: None,
}
_ALTERING = {
    pickle.BUILD: 1,
    pickle.APPEND: 1,
    pickle.SETITEM: 2,
    pickle.POP: 1,  # ends the call of a state setter
    pickle.APPENDS: None,
    pickle.SETITEMS: None,
    pickle.ADDITEMS: None,
}


class StoredPicklingError(Exception):
    """Raised by the stand-in for a value that could not be pickled, with the reason."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def safe_text(obj: object, convert: Callable[[object], str] = str) -> str:
    """Convert an object to text that UTF-8 can encode, whatever its own methods do."""
    try:
        return convert(obj).encode(errors="backslashreplace").decode()
    except PICKLING_ERRORS:
        return f"<unprintable {type(obj).__name__}>"


def failure(action: str, cause: BaseException) -> BaseException:
    """Make the error to report when `action` failed because of `cause`."""
    if isinstance(cause, StoredPicklingError):
        return cause.error
    if isinstance(cause, StoreError):
        return cause
    error = SerializationError(f"cannot {action}: {type(cause).__name__}: {safe_text(cause)}")
    error.__cause__ = cause
    return error


def read(registry: DefinitionRegistry, payload: Payload) -> Sequence[Any]:
    """Load all the values of a function's or a definition's payload, or raise the first error."""
    registry.needs_gc |= payload.size >= LARGE
    return _load(registry, open_payload(payload), pickle.Unpickler, None)


@reconstructor("copy")
def _read_copy(registry: DefinitionRegistry, name: str) -> Any:
    """Load a shared array. Each block gets a private copy, which costs only a mapping."""
    return _load(registry, open_payload(registry.definition(name)), pickle.Unpickler, None)[0]


def read_each(
    registry: object, payload: Payload, tolerant_class: type | None = None
) -> tuple[Sequence[Any], dict[int, BaseException]]:
    """Load all the values, with None for each that fails, and give those errors by position.

    If a subclass of `TolerantUnpickler` is given as `tolerant_class`, it is used from the start.
    """
    if payload.values is not None:
        return _read_flattened(registry, payload, tolerant_class)
    broken: dict[int, BaseException] = {}
    if tolerant_class is None:
        opened = open_payload(payload)
        try:
            return _load(registry, opened, pickle.Unpickler, broken), broken
        except PICKLING_ERRORS:
            broken.clear()

    loaded = _load(registry, open_payload(payload), tolerant_class or TolerantUnpickler, broken)
    if is_packed(loaded):
        return loaded, broken
    values = list(loaded)
    for at, value in enumerate(values):
        if type(value) is LoadFailure:
            values[at], broken[at] = None, value.as_error()
    return values, broken


def _read_flattened(
    registry: object, payload: Payload, tolerant_class: type | None
) -> tuple[list[Any], dict[int, BaseException]]:
    """Load the list of each flattened child's values. One that fails to load fails its child."""
    offsets, values, broken = value_offsets(payload.data), list[Any](), dict[int, BaseException]()
    for block in payload.values or ():
        part, errors = read_each(registry, block.payload, tolerant_class)
        values += part
        broken |= {bisect_right(offsets, block.start + at) - 1: e for at, e in errors.items()}
    ranges = enumerate(pairwise(offsets))
    return [None if at in broken else values[low:high] for at, (low, high) in ranges], broken


def _load(
    registry: object,
    opened: tuple[Any, int, list[memoryview]],
    unpickler_class: Any,
    broken: dict[int, BaseException] | None,
) -> Sequence[Any]:
    """Unpickle each slice of an opened payload. With `broken`, a snapshot may fail alone."""
    file, length, buffers = opened
    is_fast = unpickler_class is pickle.Unpickler
    if old_arrays.SIZES_DIFFER and is_fast and old_arrays.may_occur_in(file.getvalue()):
        unpickler_class = old_arrays.PythonUnpickler
    unpickler = unpickler_class(file, buffers=buffers)
    # Nothing new is garbage, yet every few hundred containers would start a collection.
    pause_gc = length > _MIN_BYTES_TO_PAUSE_GC and gc.isenabled()
    previous = reader.set(registry)
    try:
        if pause_gc:
            gc.disable()
        values: list[Any] = []
        while file.tell() < length:
            part = unpickler.load()
            if type(part) is range or type(part) is array or is_packed(part):
                return part
            if type(part) is LoadFailure:  # a whole `Packed`
                raise part.cause
            if type(part) is tuple:
                _load_snapshots(part[0], values, broken, getattr(unpickler, "loads", pickle.loads))
                continue
            for at, value in enumerate(part) if type(part) is Cells else ():
                if type(value) is LoadFailure and broken is not None:
                    part[at], broken[len(values) + at] = None, value.as_error()
            values += part
        return values
    finally:
        if pause_gc:
            gc.enable()
        reader.reset(previous)


def _load_snapshots(
    snapshots: Sequence[Any],
    values: list[Any],
    broken: dict[int, BaseException] | None,
    loads: Callable[[bytearray], Any],
) -> None:
    """Append the snapshots' values to `values`, unpickling those that are pickles."""
    for snapshot in snapshots:
        try:
            values.append(loads(snapshot)[0] if type(snapshot) is bytearray else snapshot)
        except PICKLING_ERRORS as cause:
            if broken is None:
                raise
            broken[len(values)] = failure("unpickle the value", cause)
            values.append(None)


class LoadFailure:
    """Stands for an object that failed to load, or that contains one."""

    def __init__(self, cause: BaseException) -> None:
        self.cause = cause

    def as_error(self) -> BaseException:
        return failure("unpickle the value", self.cause)


def _guard(opcode: bytes, taken: int | None) -> Handler:
    """Wrap an opcode's handler, so that an error or a failed input gives a `LoadFailure`."""
    run = old_arrays.PythonUnpickler.dispatch[opcode[0]]
    creates = opcode in _CREATING

    def guarded(self: Any) -> None:
        below = self.metastack[-1] if taken is None else self.stack
        kept = len(below) - (taken or 0)
        depth = len(self.metastack) - (taken is None)
        inputs = self.stack[-(taken or 0) :]
        lost = next(filter(None, map(self.failure_of, inputs)), None)
        is_slice = opcode in (pickle.APPEND, pickle.APPENDS) and (
            (depth, kept) == (0, 1) or type(below[kept - 1]) is Cells
        )
        if is_slice:
            self.stack[-(taken or 0) :] = [self.failure_of(obj) or obj for obj in inputs]
        elif not creates and kept:
            lost = self.failure_of(below[kept - 1]) or lost
        if is_slice or not lost:
            try:
                return run(self)
            except PICKLING_ERRORS as cause:
                lost = LoadFailure(cause)
        del self.metastack[depth:], below[kept:]
        self.stack, self.append = below, below.append
        if creates:
            below.append(lost)
        elif kept:
            self.damaged[id(below[-1])] = below[-1], lost
        return None

    return guarded


class TolerantUnpickler(old_arrays.PythonUnpickler):
    """Gives a `LoadFailure` in place of each value of a slice that cannot be loaded."""

    dispatch: ClassVar[dict[int, Handler]] = pickle._Unpickler.dispatch | {
        opcode[0]: _guard(opcode, taken) for opcode, taken in (_CREATING | _ALTERING).items()
    }

    def __init__(self, file: Any, *, buffers: list[memoryview]) -> None:
        super().__init__(file, buffers=buffers)
        self.damaged: dict[int, tuple[object, LoadFailure | None]] = {}

    def failure_of(self, obj: object) -> LoadFailure | None:
        """Return the failure that `obj` is, or that left it incomplete, if any."""
        return obj if type(obj) is LoadFailure else self.damaged.get(id(obj), (None, None))[1]
