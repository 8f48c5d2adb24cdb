"""Loads a node's function in a worker, and prepares its items and their random streams."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from flexiq_mp import _worker
from flexiq_mp._ipc.messages import SALT, RunBatch, TaskSpec
from flexiq_mp._ipc.progress_page import ProgressPage
from flexiq_mp._model.memory import memory_definition
from flexiq_mp._model.payloads import Block
from flexiq_mp._pickling.packed import is_packed
from flexiq_mp._pickling.random_states import mix
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._worker import capture, global_streams
from flexiq_mp._worker.call_shapes import bound, starred
from flexiq_mp._worker.item_rng import RunningBatch
from flexiq_mp._worker.memory_guard import MemoryGuard
from flexiq_mp.errors import SerializationError, StoreError

if TYPE_CHECKING:
    from flexiq_mp._worker.file_tracker import FileTracker
    from flexiq_mp._worker.flatten import Flattener

_STEP_KINDS = ("step", "fan_in", "reduce", "fold")


def file_tracker_for(spec: TaskSpec) -> FileTracker | None:
    if spec.files is None:
        return None
    from flexiq_mp._worker.file_tracker import FileTracker  # Only a run with an id pays for this.

    return FileTracker(spec, spec.files)


class LoadedTask:
    """A node's function, ready to call, and the block of items that was last unpickled for it.

    The inline pool passes the caller's own `function` and `fold`. Otherwise they are unpickled from
    `spec`. The thread that runs the items owns this object.
    """

    def __init__(
        self,
        spec: TaskSpec,
        serializer: Serializer,
        function: Any = None,
        files: FileTracker | None = None,
        fold: tuple[Any, ...] | None = None,
    ) -> None:
        self.files = files
        if files:
            files.mapped = serializer.registry.mapped
        self.spec = spec
        self.serializer = serializer
        serializer.registry.is_durable = spec.is_durable
        serializer.registry.blob_folder = spec.blob_folder
        self.is_step = spec.kind in _STEP_KINDS
        self.streams = serializer.streams
        self.streams.start_task(is_for_futures=spec.kind == "calls")
        self.parts: Sequence[Block] | str | None = None
        self.flattener: Flattener | None = None
        if spec.fold:
            from flexiq_mp._worker.folding import Fold

            self.fold = Fold.of(fold or serializer.load(spec.fold))
        self.call = self._call_step if self.is_step else self._item_call(function)
        self.memory_guard = None
        if spec.asks_memory:
            memory = serializer.load(serializer.definition(memory_definition(spec.step)))
            self.memory_guard = MemoryGuard(memory)
            if not spec.takes_groups:
                self.call = self.memory_guard.wrap(self.call)
        self.ready_result: Any = None  # of one item of a group, on its way through the adapter
        adapted = (lambda _: self.ready_result) if spec.takes_groups else self.call
        self.adapter = spec.wrapper(adapted) if spec.wrapper else None
        self.safe_type = self.adapter.safe_type if self.adapter else None
        self.needs_sample = bool(self.adapter and self.adapter.learns)  # until it has had items
        if self.flattener and not spec.takes_groups:
            self.safe_type = list
        self.snapshot = (lambda value: value) if self.safe_type else serializer.snapshot
        # A map's node is named after its function, and renaming that should change nothing.
        self._step = "" if spec.kind.endswith("map") else spec.step
        self._seed_globals: Callable[[int], None] | None = None
        self._repeated: dict[int, tuple[Any, bytes]] = {}
        self._is_in_workflow = self.is_step or spec.kind == "fan_out"
        self._start = 0
        self.is_indexed = False  # whether some item got streams of shared generators by its index
        self._salt_initialized()
        self.own_randomness: AbstractContextManager[None] = nullcontext()
        if spec.seed is not None:
            from flexiq_mp._worker.seeding import Seeder

            seeder = Seeder(spec.seed, self._step)
            self._seed_globals, self.own_randomness = seeder.seed, seeder
        self._block: Block | None = None
        self._decoded: tuple[Sequence[Any], dict[int, BaseException]] = (), {}
        self._unused_from = 0
        self._skipped: object = None
        self._shared: dict[int, Any] = {}  # by the id of a payload; see `_take_shared`

    def _salt_initialized(self) -> None:
        """Mix the salt into the seeds of the generators that the initializer made, once."""
        streams = self.streams
        if streams.initialized and not streams.is_salted:
            salt = self._salt()
            streams.initialized = [(each, mix(seed, salt)) for each, seed in streams.initialized]
            streams.is_salted = True
            capture.notify("streams", None)

    def _salt(self) -> Any:
        """Return what sets this run's streams apart, or None if it has no initializer.

        That is the run's id or number, and seeds from the initializer's arguments.
        """
        with suppress(SerializationError):
            return self.serializer.load(self.serializer.definition(SALT))
        return None

    def separate_global_streams(self) -> None:
        """Keep this worker from repeating another's draws, if the same code has seeded both.

        Unpickling may import the user's modules, so this follows each load.
        """
        may_reseed = _worker.is_this_process and not (self.streams.is_inline or self._seed_globals)
        if may_reseed and self.spec.kind != "scan" and global_streams.take_is_needed():
            salt = self._salt()
            # One worker may go on from the initializer's seed, as the loop does.
            if not (salt and salt[0] == 0 == self._start and not self._is_in_workflow):
                global_streams.separate(salt and (salt, self._step, self._start))

    @property
    def needs_seeding(self) -> bool:
        """Whether `seed` must precede each item of the block that `items` gave last."""
        return bool(self._seed_globals or self._repeated or self.is_step or self.streams.has_any)

    def seed(self, index: int, item: object) -> None:
        """Set the random streams for the item that is about to run."""
        if self._seed_globals:
            self._seed_globals(index)
        if self._repeated or self.is_step or self.streams.has_any:
            self.is_indexed = not self.is_step
            self.streams.start_item((self._step, index), item, self._repeated)

    def running_batch(self, index: Callable[[], int]) -> RunningBatch:
        """Return the context in which `fq.rng` serves this task's items."""
        seed = self.spec.outer_seed if self.spec.seed is None else self.spec.seed
        return RunningBatch(seed, self._step, index)

    def items(
        self, batch: RunBatch, block: Block | None, start: int, stop: int, page: ProgressPage
    ) -> tuple[Sequence[Any], dict[int, BaseException]]:
        """Return the block's items from `start` to `stop`, and the unreadable ones' errors.

        A step has no block. Its one item is the results of the steps that it reads.
        """
        self._start = start
        if block is None:
            self._page = page
            return [batch.inputs], {}
        if block is batch.blocks[0] and (self._shared or len(batch.blocks) > 1):
            uses = Counter(id(each.payload) for each in batch.blocks if each)
            self._shared = {key: None for key, count in uses.items() if count > 1}
        elif self._shared and start < self._unused_from:
            self._shared = dict.fromkeys(self._shared)
        skipped = batch.skipped.get(block.start) if batch.skipped else None
        # An item that ran before may have been changed by that attempt.
        if block is not self._block or start < self._unused_from or skipped != self._skipped:
            self._decoded, self._skipped, unpickler = ((), {}), skipped, None
            if skipped is not None:
                from flexiq_mp._worker.stepwise import stepwise_unpickler

                unpickler = stepwise_unpickler(page, skipped)
            self._block = block
            if unpickler or not self._take_shared(block):
                self._decoded = self.serializer.unpack(block, unpickler)
                self._repeated = self.streams.take_repeated()
        self.separate_global_streams()
        values, broken = self._decoded
        self._unused_from = stop = min(block.stop, stop)
        is_whole = stop - start == len(values)
        return values if is_whole else values[start - block.start : stop - block.start], broken

    def _take_shared(self, block: Block) -> bool:
        """Take a block's items from a payload that the batch has several times, if that is so.

        Skipped failures and reruns cut a payload into many blocks, and it is unpickled only once.
        """
        if (key := id(block.payload)) not in self._shared:
            return False
        if (entry := self._shared[key]) is None:
            try:
                whole = self.serializer.unpack_all(block.payload)
            except (SerializationError, StoreError):
                return False
            entry = self._shared[key] = *whole, self.streams.take_repeated()
        (values, broken, self._repeated), (start, stop, origin, _) = entry, block
        self._decoded = (
            values[start - origin : stop - origin],
            {origin + at: error for at, error in broken.items() if start <= origin + at < stop},
        )
        return True

    def prepare(self, items: Sequence[Any]) -> tuple[Sequence[Any], Callable[[Any], Any]]:
        """Return an argument for each of these items, and the function to call on each."""
        self.needs_sample = False
        names_files = items.may_name_files if is_packed(items) else not self.adapter
        arguments, call = self.adapter.prepare(items) if self.adapter else (items, self.call)
        return arguments, self.files.wrap(call, items) if self.files and names_files else call

    def _call_step(self, inputs: Any) -> Any:
        if self.spec.kind == "fold":
            from flexiq_mp._worker.folding import FoldTask

            on_step = self._page.restart_clock if self.spec.timeout else None
            (given,) = inputs
            on_values = self.files.share_paths_in_values if self.files and given.step else None
            task = FoldTask(self.fold, self.serializer, given.results, on_step, on_values)
            return task.total(given.start, given.stop)
        from flexiq_mp._worker.steps import call_step

        value, self.parts = call_step(
            self.serializer, self.spec, inputs, self.separate_global_streams, self.files
        )
        return value

    def _item_call(self, function: Any) -> Callable[[Any], Any]:
        """Return the function that takes one item of a map, a fan-out or a run of futures."""
        spec, serializer = self.spec, self.serializer
        if spec.kind == "calls":
            from flexiq_mp._worker.calls import Calls

            return Calls(serializer, self.separate_global_streams).call
        stored = serializer.load(spec.function) if function is None else function
        if spec.kind == "fan_out" and type(stored) is tuple:
            from flexiq_mp._worker.steps import with_results

            stored = stored[0], (), with_results(serializer, spec, stored[2], self.files)
        fn = bound(stored, finishes=not spec.flatten)
        if spec.flatten:
            from flexiq_mp._worker.flatten import Flattener

            self.flattener = Flattener(serializer, spec.step, fn)
            return fn if spec.takes_groups else self.flattener.call
        return starred(fn) if spec.kind == "starmap" else fn
