"""Defines `Serializer`, which does one run's pickling in one process. `layout` has the format."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from flexiq_mp._model.payloads import Block, DeadLetter, ErrorRecord, Payload, WithPayloads
from flexiq_mp._pickling import error_records, failures, generators, item_globals
from flexiq_mp._pickling.block_writer import BlockWriter
from flexiq_mp._pickling.by_value.functions import tests_identity
from flexiq_mp._pickling.by_value.unsent_globals import UnsentGlobalUsed
from flexiq_mp._pickling.captured_items import kinds_in
from flexiq_mp._pickling.error_records import TracebackFormatter
from flexiq_mp._pickling.origins import is_user_module
from flexiq_mp._pickling.packed import Packed
from flexiq_mp._pickling.pickler import Pickler, ValuePickler, define
from flexiq_mp._pickling.reading import PICKLING_ERRORS, failure, read, read_each
from flexiq_mp._pickling.registry import DefinitionRegistry, Stored, live
from flexiq_mp._pickling.shared_arrays import SharedArrays
from flexiq_mp._pickling.snapshots import SCALARS, Snapshotter

if TYPE_CHECKING:
    from flexiq_mp._model.status import Failure

__all__ = ["SCALARS", "Serializer", "run_initializer"]

# An owner in `DefinitionRegistry.initialized`. No module can have this name.
_GENERATORS = "random generators"


class Serializer:
    """Turns a run's functions, items, results and exceptions into payloads and back.

    `module` holds the globals of the script functions that were loaded here. `user_code` has the
    user's classes and functions that `blocks` and `snapshot` met in the caller. `snapshot(value)`
    freezes a value for this serializer's `blocks`, or raises `SerializationError`.
    """

    def __init__(self, registry: DefinitionRegistry) -> None:
        self._open(registry)

    def _open(self, registry: DefinitionRegistry) -> None:
        self.registry = registry
        self.streams = registry.streams = generators.Streams(is_worker=registry.is_worker)
        self.streams.initialized = registry.initialized.get(_GENERATORS, {}).get("", [])
        self._snapshotter = Snapshotter(registry)
        self._formatter = TracebackFormatter(registry.sources)
        self.module = registry.module
        self.user_code = registry.user_code
        self.named = registry.named
        self.snapshot = self._snapshotter.snapshot

    @classmethod
    def caller(cls, stored: Stored = lambda name: None) -> Serializer:
        """Make a serializer for the caller, where names mean the process's live classes.

        `stored` is asked for a definition only where there is no live one.
        """
        return cls(DefinitionRegistry(stored, None))

    @classmethod
    def worker(
        cls, stored: Stored, initialized: Mapping[str, object] = MappingProxyType({})
    ) -> Serializer:
        """Make a serializer for a worker, where names mean the definitions in `stored`.

        The variables in `initialized` win over the globals that are shipped.
        """
        return cls(DefinitionRegistry(stored, initialized))

    @classmethod
    def for_store(cls, blob_folder: str) -> Serializer:
        """Make a serializer of plain data for the store that has this `Store.blob_folder`."""
        serializer = cls.worker(lambda name: None)
        serializer.registry.is_durable = bool(blob_folder)
        serializer.registry.blob_folder = blob_folder
        return serializer

    def close(self) -> None:
        """Free what a worker's serializer loaded. Drop its functions, and `module`, before this."""
        needs_gc = self.registry.needs_gc
        self._open(DefinitionRegistry(lambda name: None, {}))
        # Functions and their globals form a cycle. Emptying the globals would be quicker, but
        # would break code that lives on, in the initializer's objects or in a library's.
        if needs_gc:
            gc.collect()

    def definition(self, name: str) -> Payload:
        """Fetch a stored definition, or raise `SerializationError` if there is none."""
        return self.registry.definition(name)

    def take_definitions(self) -> dict[str, Payload]:
        """Take the definitions that are new since the last call. Readers need them first."""
        with self.registry.lock:
            taken, self.registry.pending = self.registry.pending, {}
        return taken

    def define(
        self, names: Iterable[str], fallback: Mapping[str, object] = MappingProxyType({})
    ) -> None:
        """Define anew those of the names that mean something in this process or in `fallback`."""
        registry = self.registry
        with registry.lock:
            found = {name: obj for name in names if (obj := live(name)) is not None}
            of_items = {n: f for n, f in self.named.items() if n.startswith(item_globals.PREFIX)}
            current = {**of_items, **fallback, **found}
            # All first, so that they refer to each other's new versions by the old names.
            registry.named.update(current)
            for name, obj in current.items():
                try:
                    define(registry, obj, name)
                except PICKLING_ERRORS as cause:
                    raise self._pickling_failure(obj, cause) from cause

    def dump(self, obj: object, role: str = generators.CODE) -> Payload:
        """Pickle a function, or anything else, with all that it captures."""
        pickler = Pickler(self.registry)
        pickler.by_identity = [] if self.registry.captured else None
        try:
            generators.dump(pickler, obj, role)
            pickler.end_with_table()
        except PICKLING_ERRORS as cause:
            raise self._pickling_failure(obj, cause) from cause
        if self.registry.lookups:
            self.registry.unsearched.append(obj)
        return pickler.sink.payload()

    def referrer_for(self, sample: object) -> Callable[[Any], Any] | None:
        """Give `CapturedItems.refer`, if items like this one may be objects that the code holds."""
        if not (captured := self.registry.captured):
            return None
        if type(sample) in SCALARS and not (captured.numbers or captured.unpickled):
            return None
        own = [kind for kind in kinds_in(sample) if is_user_module(kind.__module__)]
        with contextlib.suppress(*PICKLING_ERRORS):  # It fails in its turn.
            if own:  # Their methods may read globals.
                ValuePickler(self.registry).dump(own)
            if captured.unpickled and (
                own or sample is None or tests_identity(captured.unpickled[0])
            ):
                scratch = Serializer.caller()
                scratch.streams.is_enabled, scratch.registry.captured = False, captured
                code, captured.unpickled = captured.unpickled, []
                scratch.dump(code)
        return captured.refer if captured.may_include(sample) else None

    def _pickling_failure(self, obj: object, cause: BaseException) -> BaseException:
        from flexiq_mp._pickling.diagnose import find_unpicklable

        return failure(f"pickle {find_unpicklable(self.registry, obj)}", cause)

    def load(self, payload: Payload) -> Any:
        """Unpickle what `dump` made, or raise `SerializationError`."""
        try:
            return read(self.registry, payload)[0]
        except PICKLING_ERRORS as cause:
            raise failure("unpickle the function or its arguments", cause) from cause

    def broken(self, error: BaseException) -> object:
        """Make a snapshot that fails to unpack, with this error."""
        return self._snapshotter.freeze(error_records.stand_in(self.registry, error))

    def blocks(
        self,
        values: Sequence[Any],
        start: int,
        *,
        snapshots: bool,
        within: range | None = None,
        strict: bool = False,
    ) -> Iterator[Block]:
        """Cut scalars and snapshots, or else the user's own objects, into blocks.

        `start` is the index of `values[0]`. `within` picks some positions, and saves a slice. With
        `strict`, a value that cannot be pickled raises now, and not when it is loaded.
        """
        within = range(len(values)) if within is None else within
        has_pickles = snapshots and self._snapshotter.has_pickles
        writer = BlockWriter(self.registry, has_pickles, None if snapshots else values, strict)
        if within and not snapshots:
            writer.refer = self.referrer_for(values[within.start])
        for block in writer.cut(values, start, within):
            # The snapshot of a future has been searched, at `submit`.
            if self.registry.lookups and not (snapshots and self.streams.is_for_futures):
                item_globals.send(self.registry, values[block.start - start : block.stop - start])
            yield block

    def payload_of(self, value: object) -> Payload:
        """Pickle one value as a payload of its own, or raise `SerializationError`."""
        return next(self.blocks([self.snapshot(value)], 0, snapshots=True)).payload

    def packed_block(
        self, values: Packed, start: int, limit: int = sys.maxsize, *, on_disk: bool = False
    ) -> Block:
        """Pickle packed values as one block. Beyond `limit` bytes, raise `SizeLimitReached`.

        With `on_disk`, even a small one takes no memory.
        """
        payload = BlockWriter(self.registry, False, None).whole(values, limit, on_disk=on_disk)
        if self.registry.lookups:
            item_globals.send(self.registry, [values])
        return Block(start, start + len(values), start, payload)

    def blocks_sharing_arrays(self, values: Sequence[Any], start: int) -> list[Block]:
        """Cut the user's objects into blocks, sending large arrays that recur only once."""
        shared = self.registry.shared_arrays = self.registry.shared_arrays or SharedArrays()
        blocks = list(self.blocks(values, start, snapshots=False))
        shared.round += 1
        self.streams.forget_items()
        return blocks

    def unpack(
        self, block: Block, tolerant_class: type | None = None
    ) -> tuple[Sequence[Any], dict[int, BaseException]]:
        """Load fresh values, with None for each that fails, and give those errors by index.

        A `stop` of `sys.maxsize` means all. If the payload cannot be read then, there is no telling
        how many values are lost, and the `SerializationError` is raised.
        """
        start, stop, origin, payload = block
        if self.registry.is_worker or (
            self.registry.has_placeholders and not self.registry.lookups
        ):
            item_globals.load(self.registry)
        try:
            values, broken = read_each(self.registry, payload, tolerant_class)
            if origin + len(values) < stop < sys.maxsize:
                raise EOFError(f"it ends after {len(values)} values")
        except PICKLING_ERRORS as cause:
            error = failure("read the saved data", cause)
            if stop == sys.maxsize:
                raise error from cause
            return [None] * (stop - start), dict.fromkeys(range(start, stop), error)
        finally:
            self.registry.compared.clear()
        if payload.attached is not None:
            values = [WithPayloads(values[0], payload.attached)]
        if stop - start != len(values):
            values = values[start - origin : stop - origin]
        return values, {origin + at: e for at, e in broken.items() if start <= origin + at < stop}

    def unpack_all(self, payload: Payload) -> tuple[Sequence[Any], dict[int, BaseException]]:
        """Load all of a payload's values, with errors by position. Raise if it cannot be read."""
        return self.unpack(Block(0, sys.maxsize, 0, payload))

    def pack_error(self, error: BaseException) -> ErrorRecord:
        error = error.as_error() if isinstance(error, UnsentGlobalUsed) else error
        return error_records.pack(self.registry, self._formatter, error)

    def load_error(self, record: ErrorRecord) -> BaseException:
        return error_records.load(self.registry, record)

    def load_failure(self, step: str, index: int | None, letter: DeadLetter, item: Any) -> Failure:
        return failures.make_failure(self.registry, step, index, letter, item)


def run_initializer(serializer: Serializer, *calls: Any) -> dict[str, object]:
    """Call loaded initializers, and return what they assigned or altered, for `Serializer.worker`.

    In `calls`, each function is followed by its arguments.
    """
    from flexiq_mp._pickling.initializer import initialize

    assigned: dict[str, object] = {}
    for function, arguments in zip(calls[::2], calls[1::2], strict=True):
        assigned |= initialize(serializer.registry, function, arguments)
    if found := generators.found_in_initializer(assigned.values()):
        assigned[f"{_GENERATORS}:"] = found
    return assigned
