"""Gives each item its own stream of the user's random generators.

Plain copies of a generator would repeat its draws in every worker. So the sender draws a seed from
it and pickles the two together, and the reader reseeds its copy in place before each item, from
that seed, the step and the item's index. A generator is treated so if it is

- *captured*: code holds it (see `holders`). A run has one copy of it in each process;
- *repeated*: more than one item holds it. Where items come one by one, the first gets a plain copy.

Nothing is searched until a pickler meets a generator.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flexiq_mp._pickling import random_states as states
from flexiq_mp._pickling.by_value import standard
from flexiq_mp._pickling.reconstructors import Reduction, in_two_steps, reconstructor

Key = tuple[bytes, int]  # a captured generator's seed, and a number that tells equal seeds apart
Position = tuple[str, int]  # a step and an index
ALONE: Position = "", 0  # for a seed that serves one item only

# The roles of a pickler's `holder`: code with all that it captures, a step's `(fn, args, kwargs)`,
# one item, or a sequence of items.
CODE, STEP, ITEM, ITEMS = "code", "step", "item", "items"

_MIN_PRUNED = 256
_MAX_RESEEDED_WITHOUT_SEARCH = 4  # with more in a block, it is quicker to search the item


def dump(pickler: Any, obj: object, role: str = CODE) -> None:
    """Call `pickler.dump([obj])` so that each item gets its own stream of the generators in it.

    `pickler` is a new `Pickler`, or one of a subclass, on the run's registry. `obj` counts as the
    value of one of the user's variables. Load the payload in the run's serializer; nothing else is
    needed. Its bytes hold a seed that is good for this run only, so do not reuse them in another:
    `registry.streams.count` grows if, and only if, the dump gave a generator such a seed.
    """
    pickler.holder = role, obj
    pickler.dump([obj])


def found_in_initializer(variables: Iterable[object]) -> list[tuple[Any, bytes]]:
    """List the generators that an initializer left, each with a seed from its state.

    All workers may find the same seeds.
    """
    if "random" not in sys.modules:  # NumPy's and PyTorch's generators import it too.
        return []
    return [(each, states.peek(each)) for each in search(variables, samples=True).values()]


def search(roots: Iterable[object], **options: bool) -> dict[int, Any]:
    """Find the generators that `roots` hold, by id. The options are those of `holders.Search`."""
    from flexiq_mp._pickling.holders import Search  # It imports `random`, which few workers need.

    return Search(**options).find(roots)


class _GeneratorTable(dict[Any, Any]):
    """A dict of entries that start with a generator, and go some time after its last user.

    NumPy's generators allow no weak references.
    """

    _prune_at = _MIN_PRUNED

    def add(self, key: object, entry: Any) -> None:
        if len(self) >= self._prune_at:
            unused = sys.getrefcount([object()][0]) + 1
            for old, other in list(self.items()):
                if sys.getrefcount(other[0]) <= unused:
                    self.pop(old, None)
            self._prune_at = max(_MIN_PRUNED, 2 * len(self))
        self[key] = entry


_submitted = _GeneratorTable()  # by id, the generators that any future has had as an argument


class Streams:
    """Tracks one run's generators in one process, to seed them when pickled and for each item."""

    run_id: str | None = None
    is_enabled = True
    is_inline = False  # The items run here, with the caller's own generators.
    is_for_futures = False  # Each call draws seeds of its own, and brings them along.
    announce: Callable[[], object] | None = None
    count = 0  # how often a generator was pickled with a seed
    loads = 0  # how often a captured one was unpickled
    has_met_any = False
    submitted: object = None  # the function of a future, while it is pickled
    is_salted = False  # The seeds in `initialized` are this run's own.
    is_running = False
    is_sending_items = False  # A running step or child is cutting its result into items.
    position: Position | None = None

    def __init__(self, *, is_worker: bool) -> None:
        self._is_worker = is_worker
        self._sent = _GeneratorTable()  # by id: the generator, its key and a frozen copy
        self._seen = _GeneratorTable()  # by id: the generator, and then its seed
        self._loaded = _GeneratorTable()  # by key
        self._in_block: dict[int, tuple[Any, bytes]] = {}
        self._repeated: tuple[Sequence[Any], dict[int, Any]] = (), {}
        self._unadvanced: list[Any] | None = None
        self.initialized: list[tuple[Any, bytes]] = []
        self.of_all_calls: dict[Key, Any] = {}  # for futures: captured by classes and modules
        self.of_function: dict[Key, Any] = {}  # for futures: captured by `submitted`

    @property
    def _has_calls(self) -> bool:
        return self.is_for_futures and not self.is_inline

    # The methods below are used when pickling.

    def postpone_advance(self) -> None:
        """Leave the generators as they are until `advance`, since fingerprints read them."""
        self._unadvanced = []

    def advance(self) -> None:
        """Advance the generators whose seeds were taken since `postpone_advance`."""
        waiting, self._unadvanced = self._unadvanced or (), None
        for generator in waiting:
            states.draw(generator)

    def take_seed(self, generator: Any) -> bytes:
        """Take a seed from a generator. That advances it, unless the run has a `run_id`."""
        if self.announce:
            self.announce()
        if self.run_id is not None:
            return states.mix(states.peek(generator), self.run_id)
        if self._unadvanced is None:
            return states.draw(generator)
        self._unadvanced.append(generator)
        return states.peek(generator)

    def hold(self, function: object) -> None:
        """Capture the generators of a function that runs inline, and so is not pickled."""
        found = search([function], samples=True)
        if found and self.is_for_futures:
            for bound in search([function], through_code=False, samples=True).values():
                if self._is_first_use(bound):
                    del found[id(bound)]
        for generator in found.values():
            self._capture(generator)

    def copy_captured(self, other: Streams) -> None:
        """Pickle generators as a run of futures did, so that equal definitions have equal bytes."""
        self.is_for_futures = True
        self._sent.update(other._sent)

    def seeds_for_call(self, captured: dict[Key, Any]) -> tuple[Any, ...]:
        """Give the keys and seeds, in one flat tuple, that a future brings to `start_call`."""
        generators = {**captured, **self.of_all_calls}
        return tuple(x for key, each in generators.items() for x in (*key, self.take_seed(each)))

    def reduce(self, pickler: Any, generator: Any) -> Any:
        """Reduce a generator together with a seed, or return None if a plain copy is right."""
        self.has_met_any = True
        is_result = (self._is_worker or self.is_running) and not self.is_sending_items
        if not pickler.holder or is_result or not self.is_enabled:
            return None
        role, holder = pickler.holder
        if role == ITEMS:
            return self._reduce_in_items(generator, holder)
        if pickler.found_generators is None:
            pickler.found_generators = self._search(role, holder)
        as_argument, as_captured = pickler.found_generators
        if id(generator) in as_argument:
            return self._reduce_in_item(generator)
        if id(generator) not in as_captured:
            return None
        _, key, frozen = self._capture(generator)
        if self.is_for_futures:
            (self.of_function if holder is self.submitted else self.of_all_calls)[key] = generator
        return self._seeded(frozen, "captured generator", key)

    def _search(self, role: str, holder: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        """Find the generators that a holder has as arguments, and those that its code captures."""
        from flexiq_mp._pickling.holders import arguments_of

        if role == ITEM:
            return search(arguments_of(holder)), {}
        # `submit(Model(seed).fit)` is `submit(Model.fit, Model(seed))`.
        bound = search([holder], through_code=False) if holder is self.submitted else {}
        if role == STEP:
            return bound, search([holder[0], *holder[1], *holder[2].values()])
        return bound, search([holder])

    def _capture(self, generator: Any) -> Any:
        """Give a captured generator's entry in `_sent`, adding it on first use."""
        if id(generator) not in self._sent:
            frozen = states.Frozen(generator)
            self.count += 1
            key = (
                states.peek(generator) if self._has_calls else self.take_seed(generator),
                self.count,
            )
            self._sent.add(id(generator), (generator, key, frozen))
            if self.is_inline:
                self._loaded[key] = (generator,)
        return self._sent[id(generator)]

    def _is_first_use(self, generator: Any) -> bool:
        """Record that an item has this generator, and return whether it is the first."""
        table = _submitted if self.is_for_futures else self._seen
        if id(generator) in table:
            return False
        table.add(id(generator), [generator])
        return True

    def _item_seed(self, generator: Any) -> tuple[states.Frozen, bytes]:
        """Give a frozen copy and a seed: a new one for each future, or one for a whole map."""
        if self.is_for_futures:
            return states.Frozen(generator), self.take_seed(generator)
        if id(generator) in self._sent:  # It has been advanced already.
            _, key, frozen = self._sent[id(generator)]
            return frozen, states.mix(key[0], ITEM)
        self._is_first_use(generator)
        entry = self._seen[id(generator)]
        if len(entry) == 1:
            entry += states.Frozen(generator), self.take_seed(generator)
        return entry[1], entry[2]

    def _reduce_in_item(self, generator: Any) -> Reduction | None:
        if self._is_first_use(generator):
            return None
        frozen, seed = self._item_seed(generator)
        if not self.is_for_futures:
            seed = states.mix(seed, self.count)
        return self._seeded(frozen, "derived generator", seed)

    def _reduce_in_items(self, generator: Any, items: Sequence[Any]) -> Reduction | None:
        if self._repeated[0] is not items:
            self._repeated = items, self._find_repeated(items)
        if id(generator) not in self._repeated[1]:
            return None
        frozen, seed = self._item_seed(generator)
        return self._seeded(frozen, "repeated generator", seed)

    def _find_repeated(self, items: Sequence[Any]) -> dict[int, Any]:
        """Find the generators that more than one item holds."""
        from flexiq_mp._pickling.holders import Search, arguments_of

        finder = Search()
        found: dict[int, Any] = {}
        for item in items:
            found |= finder.find(arguments_of(item))
        repeated = search(finder.shared.values()) if found else {}
        if self.is_for_futures:
            repeated |= {at: each for at, each in found.items() if not self._is_first_use(each)}
        return repeated

    def start_sending_items(self) -> None:
        """Start to pickle what a running step or child has made, as the items of a fan-out."""
        self.is_sending_items, self._count_before = True, self.count
        # The seeds of its items must not depend on what else this process has run.
        self.count = self.position[1] << 32 if self.is_inline and self.position else 0

    def stop_sending_items(self) -> None:
        self.is_sending_items, self.count = False, self._count_before
        if self.has_met_any:
            self._seen.clear()
            self.forget_items()

    def forget_items(self) -> None:
        self._repeated = (), {}

    def _seeded(self, frozen: states.Frozen, name: str, seed: object) -> Reduction:
        self.count += 1
        return in_two_steps(("generator", frozen, name, seed), (name, frozen.rest, seed))

    # The methods below are used when unpickling and running items.

    def start_task(self, *, is_for_futures: bool) -> None:
        """Prepare to load a function whose items will run in this process."""
        self.is_for_futures |= is_for_futures
        self.is_inline = not self._is_worker

    def adopt(self, values: Iterable[object]) -> None:
        """Treat the generators in values that all children share as captured ones."""
        for generator, seed in found_in_initializer(values):
            self._loaded.add((seed, -1 - len(self._loaded)), [generator])

    @property
    def has_any(self) -> bool:
        """Whether `start_item` has anything to reseed, apart from repeated generators."""
        return bool(self.initialized or (self._loaded and not self._has_calls))

    def __enter__(self) -> None:
        """Start a batch."""
        self.is_running = True
        live = [entry[0] for entry in self._loaded.values()] if self.is_inline else []
        self._saved = [(generator, states.get_state(generator)) for generator in live]

    def __exit__(self, *_: object) -> None:
        """End a batch. Inline, the caller gets its generators back as they were."""
        self.is_running, self.position = False, None
        for generator, state in self._saved:
            states.set_state(generator, state)

    def take_repeated(self) -> dict[int, tuple[Any, bytes]]:
        """Take the repeated generators of the block that was just unpacked, for `start_item`."""
        taken, self._in_block = self._in_block, {}
        return taken

    def start_item(
        self, position: Position, item: object, in_block: dict[int, tuple[Any, bytes]]
    ) -> None:
        """Reseed all that the item may draw from."""
        seeded = [*self.initialized]
        if not self._has_calls:
            self.position = position
            seeded += [(entry[0], key[0]) for key, entry in self._loaded.items()]
        if len(in_block) <= _MAX_RESEEDED_WITHOUT_SEARCH:
            seeded += in_block.values()
        else:
            from flexiq_mp._pickling.holders import arguments_of

            seeded += [in_block[at] for at in search(arguments_of(item)) if at in in_block]
        for generator, seed in seeded:
            states.reseed(generator, states.mix(seed, position))

    def start_call(self, seeds: Sequence[Any]) -> None:
        """Reseed the captured generators of a future, whose function has been loaded."""
        for at in range(0, len(seeds), 3):
            if entry := self._loaded.get((seeds[at], seeds[at + 1])):
                states.reseed(entry[0], states.mix(seeds[at + 2], ALONE))

    def load(self, generator: Any, name: str, seed: Any) -> Any:
        """Return the object that stands here for a generator that was pickled with a seed."""
        if name != "captured generator":
            return generator
        self.loads += 1
        if seed not in self._loaded and (self._is_worker or self.is_inline):
            self._loaded.add(seed, [generator, "unfinished"])
        return self._loaded[seed][0] if seed in self._loaded else generator

    def finish_captured(self, generator: Any, rest: Any, key: Key) -> None:
        """Complete a captured generator that has just been unpickled for the first time."""
        entry = self._loaded.get(key)
        if entry is None or entry[1:]:  # A copy that is in use must keep its state.
            if rest:
                states.finish(generator, rest)
            if entry:
                del entry[1:]
                if self.position:  # A step's function is loaded as part of its item.
                    states.reseed(generator, states.mix(key[0], self.position))

    def finish_in_item(self, generator: Any, rest: Any, seed: bytes, *, is_alone: bool) -> None:
        """Complete an item's generator, and reseed it now or note it for `start_item`."""
        if rest:
            states.finish(generator, rest)
        if not (self._is_worker or self.is_running):
            return  # The caller reads items to compare or show them, as they were given.
        if is_alone:
            states.reseed(generator, states.mix(seed, ALONE))
        else:
            self._in_block[id(generator)] = generator, seed


def reduce(pickler: Any, generator: Any) -> Any:
    """Reduce a generator of any kind, for the pickler."""
    kind = type(generator)
    usual = standard.reducer_for(kind)
    if usual and (as_global := usual(generator)) is not NotImplemented:
        return as_global
    if seeded := pickler.registry.streams.reduce(pickler, generator):
        return seeded
    if not states.needs_own_reduction(kind):
        return NotImplemented
    frozen = states.Frozen(generator)
    return in_two_steps(frozen.__reduce__()[1], ("generator state", frozen.rest))


@reconstructor("generator")
def _load(registry: Any, generator: Any, name: str, seed: object) -> Any:
    return registry.streams.load(generator, name, seed)


@reconstructor("generator state")
def _finish_plain(registry: Any, generator: Any, rest: Any) -> None:
    states.finish(generator, rest)


@reconstructor("captured generator")
def _finish_captured(registry: Any, generator: Any, rest: Any, key: Key) -> None:
    registry.streams.finish_captured(generator, rest, key)


@reconstructor("derived generator")
def _finish_derived(registry: Any, generator: Any, rest: Any, seed: bytes) -> None:
    registry.streams.finish_in_item(generator, rest, seed, is_alone=True)


@reconstructor("repeated generator")
def _finish_repeated(registry: Any, generator: Any, rest: Any, seed: bytes) -> None:
    registry.streams.finish_in_item(generator, rest, seed, is_alone=False)
