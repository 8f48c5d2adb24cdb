"""Builds the stored description of a new run: its plans, its code and its fingerprint."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flexiq_mp._coordinator.commands import PlaceInLine
from flexiq_mp._coordinator.session import RunConfig, RunSession
from flexiq_mp._display.output import announce_missed_seed, announce_streams
from flexiq_mp._ipc.messages import SALT
from flexiq_mp._model import references
from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.memory import memory_definition
from flexiq_mp._model.options import PER_ITEM, TaskOptions, check_callable, check_name, name_of
from flexiq_mp._model.payloads import Payload
from flexiq_mp._model.records import (
    ARGUMENTS,
    CODE,
    INITIALIZER,
    INITIALIZER_READS,
    KWARGS,
    STEP_ARGUMENTS,
    WORLD,
    NodeKind,
    NodePlan,
    RunKind,
    RunSpec,
    repr_values,
)
from flexiq_mp._model.states import RunState
from flexiq_mp._pickling import generators
from flexiq_mp._pickling.captured_items import CapturedItems
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._runs.call_setup import CallSetup, check_signature
from flexiq_mp._runs.environment import current_environment, current_settings
from flexiq_mp._worker.call_shapes import bound, with_kwargs
from flexiq_mp._worker.item_rng import nested_seed
from flexiq_mp._worker.named_paths import shared_paths
from flexiq_mp._world.capture import CallerSerializer, World
from flexiq_mp.errors import OptionError, WorkflowError

if TYPE_CHECKING:
    from flexiq_mp._model.file_stamps import Stamp
    from flexiq_mp._worker.file_caches import Read

_FOLDED_BLOCK_BYTES = 1 << 20  # Whole ranges go to workers, so few blocks are read in part.


def digest(
    value: object, label: str, libraries: set[str] | None = None, *, lists_subclasses: bool = False
) -> dict[str, str]:
    from flexiq_mp._fingerprint.digests import fingerprint  # Only durable runs pay for the import.

    return fingerprint(value, label, libraries=libraries, lists_subclasses=lists_subclasses)


def dump_function(serializer: Serializer, stored: Any) -> Payload:
    """Pickle a function, or a function with its arguments."""
    return serializer.dump(stored, generators.STEP if type(stored) is tuple else generators.CODE)


def digest_kwargs(kwargs: Mapping[str, Any], libraries: set[str]) -> dict[str, dict[str, str]]:
    """Return a section of the fingerprint for each keyword, so that a change is named."""
    return {KWARGS + k: digest(value, f"kwargs[{k!r}]", libraries) for k, value in kwargs.items()}


class Initializer:
    """An executor's or a call's initializer, pickled once for all its runs.

    `first` is the executor's, if this one is a call's that follows it. `reads` has the files that
    the executor's read, if it ran in this process.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        args: tuple[Any, ...],
        first: Initializer | None = None,
        reads: Mapping[Read, Stamp] | None = None,
    ) -> None:
        self.reads: Mapping[Read, Stamp] | None = first.reads if first else reads
        # Each function is followed by its arguments.
        self._calls: tuple[Any, ...] = (*first._calls, fn, args) if first else (fn, args)
        self._args: tuple[Any, ...] = (*first._args, *args) if first else args
        serializer = CallerSerializer()
        serializer.streams.is_enabled = False  # Each run brings a salt instead.
        self.met: list[Any] = []  # for each run's world to follow
        serializer.registry.met = self.met
        self.libraries: set[str] = set()
        self.payloads = {os.urandom(8).hex(): serializer.dump(self._calls)}
        self.definitions = serializer.take_definitions()
        roots = [*self._calls[::2], *self._args]
        self._generators = generators.search(roots) if serializer.streams.has_met_any else {}
        self._run_numbers = itertools.count()

    def paths(self) -> list[str]:
        """Return the paths among the arguments, which are shared files of every run."""
        return shared_paths(self._args)

    def salt_for(self, serializer: Serializer) -> Payload:
        """What makes one run's streams of the initializer's generators differ from the next's."""
        seeds = list(map(serializer.streams.take_seed, self._generators.values()))
        return serializer.dump((serializer.streams.run_id or next(self._run_numbers), seeds))

    @functools.cached_property
    def fingerprint(self) -> dict[str, str]:
        if self._calls[2:]:
            return digest(self._calls, "an initializer or its initargs", self.libraries)
        fn, args = self._calls
        return digest(fn, "initializer", self.libraries) | digest(args, "initargs", self.libraries)


class ExecutionMode(NamedTuple):
    """What a builder must know of the store and the pool that a run is for."""

    is_durable: bool
    is_inline: bool
    initializer: Initializer | None
    is_remote: bool = False  # Its workers cannot fall back on this machine's files.

    @property
    def pickles_code(self) -> bool:
        """Whether a store file or a worker needs the run's functions, and its world."""
        return self.is_durable or not self.is_inline


class RunBuilder:
    """Turns a function or a workflow into a `RunSpec`, with the serializer that its items need.

    With a `setup`, `for_map` applies it, and checks the function's signature.
    """

    def __init__(
        self,
        mode: ExecutionMode,
        run_id: str | None,
        partition_key: object = None,
        setup: CallSetup | None = None,
    ) -> None:
        if run_id is not None:
            check_name("run_id", run_id)
        if not isinstance(partition_key, str | int | None):
            raise OptionError(
                f"partition_key must be a string or an integer, not {partition_key!r}"
            )
        if setup and setup.initializer is not None and mode.pickles_code:
            own = Initializer(setup.initializer, setup.initargs, mode.initializer)
            mode = mode._replace(initializer=own)
        self._setup = setup
        self.mode = mode
        self.given_id = run_id
        self.session: RunSession | None = None  # from the moment that it may hold a claim
        self.is_stored = False  # The manager found a run of this id.
        self.serializer = CallerSerializer()
        self.serializer.registry.is_durable = mode.is_durable
        streams = self.serializer.streams
        streams.run_id, streams.is_inline = run_id, mode.is_inline
        streams.announce = announce_streams
        streams.postpone_advance()
        if mode.pickles_code:
            world = self.serializer.take_world(sends_all_modules=mode.is_remote)
            world.met += mode.initializer.met if mode.initializer else ()
        self.live_functions: dict[str, Any] = {}
        self.settings = current_settings()
        if partition_key is not None:
            self.settings["partition_key"] = str(partition_key)
        if run_id is not None and mode.is_durable:  # Only then are files tracked.
            self.settings["files"] = mode.initializer.paths() if mode.initializer else []
        self._libraries: set[str] = set()
        self._functions: dict[str, Payload] = {}
        self._fingerprint: dict[str, Mapping[str, str]] = {}
        self.spec: RunSpec

    @property
    def has_timeout(self) -> bool:
        return any(plan.options.task_timeout for plan in self.spec.nodes)

    def initialize_inline(self) -> None:
        """Call the call's own initializer here, if this is where its items will run."""
        if not self.mode.is_inline:
            return
        reads = dict(self.mode.initializer.reads or {}) if self.mode.initializer else {}
        if self._setup and self._setup.initializer is not None:
            if "files" in self.settings:
                from flexiq_mp._worker.inline_initializer import run_noting_reads

                reads |= run_noting_reads(self._setup.initializer, self._setup.initargs)
            else:
                bound(self._setup.initializer)(*self._setup.initargs)
        if reads:
            self.live_functions[INITIALIZER_READS] = reads

    def config(self, **options: Any) -> RunConfig:
        """The configuration for the session of this call."""
        environment = current_environment(self.settings)
        return RunConfig(
            environment,
            self.is_stored,
            live_functions=self.live_functions,
            outer_seed=nested_seed(),
            **options,
        )

    def abandon(self) -> None:
        """Release the run after an exception, which may have come before any `with` took it."""
        if self.session and not self.session.has_ended:
            self.session.stop(RunState.INTERRUPTED)

    def request(self) -> PlaceInLine:
        return PlaceInLine(self.spec.nodes[0].options, self.settings.get("partition_key"))

    def for_map(
        self,
        fn: Callable[..., Any],
        options: TaskOptions,
        kind: NodeKind = NodeKind.MAP,
        run_kind: RunKind = RunKind.MAP,
        result_affecting: Mapping[str, Any] | None = None,
        *,
        iterables: int = 1,
        fold: tuple[Any, ...] | None = None,
        skips: bool = False,
        listed: Sequence[Any] | None = None,
    ) -> RunBuilder:
        """Describe a run that calls `fn` on each item.

        `result_affecting` has the options of a file job that decide its results. With several
        `iterables`, each item is a tuple of as many arguments. A `reduce` gives its `fold` as
        `Fold.of` takes it, and says if it `skips` failed items. `listed` has the items, if they
        are in memory.
        """
        check_callable("fn", fn)
        name, kwargs = name_of(fn), self._setup.kwargs if self._setup else {}
        if self._setup:
            check_signature(fn, None if kind is NodeKind.STARMAP else iterables, kwargs)
        if iterables > 1:
            kind = NodeKind.STARMAP
        if kwargs:
            self.settings["has_kwargs"] = True
            if "files" in self.settings:
                self.settings["files"] += shared_paths(kwargs.values())
        stored = with_kwargs(fn, kwargs)
        captured = self.serializer.registry.captured = CapturedItems(listed)
        captured.unpickled = [] if self.mode.pickles_code else [fn, kwargs]
        if self.mode.is_inline:
            for each in (fn, *kwargs.values()):
                self.serializer.streams.hold(each)
        self._functions[name] = (
            dump_function(self.serializer, stored) if self.mode.pickles_code else Payload(b"")
        )
        if self.mode.is_inline:
            self.live_functions[name] = stored
        if self.mode.is_durable:
            self._fingerprint[CODE] = digest(fn, "the function", self._libraries)
            self._fingerprint |= digest_kwargs(kwargs, self._libraries)
            decisive = {
                "seed": _seed_of(options),
                "map or starmap": str(kind),
                **(result_affecting or {}),
            }
            self._fingerprint[ARGUMENTS] = repr_values(decisive)
        plan = NodePlan(name, kind, options)
        if fold:
            self.serializer.registry.block_bytes = _FOLDED_BLOCK_BYTES
            if self.mode.is_inline:
                self.live_functions[FOLD] = fold
            # Without its functions, it still gives the result of an empty input.
            stored = fold if self.mode.pickles_code else (None, (), {**fold[2], "merge": None})
            self._functions[FOLD] = dump_function(self.serializer, stored)
            if self.mode.is_durable:
                others = fold[2]["merge"], fold[2]["first"]
                self._fingerprint[FOLD] = digest(fold[0], "combine", self._libraries) | digest(
                    others, "merge or initial", self._libraries
                )
            plan = plan._replace(folds=True, on_error="skip" if skips else "raise")
        return self._finish(RunKind.REDUCE if fold else run_kind, name, [plan])

    def for_calls(self) -> RunBuilder:
        """Describe a run of futures. It has no function, since each item brings its own."""
        self.serializer.streams.is_for_futures = True
        self._functions["calls"] = Payload(b"")
        return self._finish(
            RunKind.MAP, "calls", [NodePlan("calls", NodeKind.CALLS, TaskOptions())]
        )

    def for_workflow(self, workflow: Any) -> RunBuilder:
        from flexiq_mp._model.workflow import Workflow

        if not isinstance(workflow, Workflow):
            raise OptionError(f"workflow must be a Workflow, not {type(workflow).__name__}")
        if not workflow.steps:
            raise WorkflowError(f"workflow {workflow.name!r} has no steps")
        for name, (plan, fn, args, kwargs) in workflow.steps.items():
            self._functions[name] = dump_step(self.serializer, plan, fn, args, kwargs)
            if self.mode.is_durable:
                self._fingerprint[CODE + name] = digest(fn, "the function", self._libraries)
                place = [str(plan.kind), sorted(plan.after), plan.condition]
                decisive: dict[str, object] = {
                    "seed": _seed_of(plan.options),
                    "its place in the graph": place,
                }
                if plan.flatten:
                    decisive["flatten=True"] = True
                if plan.source and plan.inputs:  # Its arguments name the others.
                    place[1] = [plan.source]
                self._fingerprint[ARGUMENTS + name] = repr_values(decisive) | digest(
                    (args, sorted(kwargs.items())), STEP_ARGUMENTS, self._libraries
                )
        plans = [step.plan for step in workflow.steps.values()]
        return self._finish(RunKind.WORKFLOW, workflow.name, plans)

    def _finish(self, kind: RunKind, name: str, plans: Sequence[NodePlan]) -> RunBuilder:
        definitions = self.serializer.take_definitions()
        payloads = {}
        if initializer := self.mode.initializer:
            payloads, definitions = initializer.payloads, initializer.definitions | definitions
            if self.mode.is_durable:
                self._fingerprint[INITIALIZER] = initializer.fingerprint
                self._libraries |= initializer.libraries
            if not self.mode.is_inline:
                definitions[SALT] = initializer.salt_for(self.serializer)
        if self.mode.is_durable and self.serializer.world:
            self._fingerprint[WORLD] = self.serializer.world.fingerprint(self._libraries)
        if all(plan.options.seed is None for plan in plans):
            announce_any_missed_seed(self.mode, self.serializer.world)
        plans = [self._store_memory_function(plan, definitions) for plan in plans]
        self.serializer.streams.advance()
        run_id = self.given_id or f"{_slug(name)}-{os.urandom(5).hex()}"
        self.spec = RunSpec(
            run_id,
            kind,
            name,
            self.settings,
            plans,
            self._functions,
            payloads,
            definitions,
            self._fingerprint,
        )
        return self

    def _store_memory_function(self, plan: NodePlan, definitions: dict[str, Payload]) -> NodePlan:
        """Move a plan's `memory` function to the definitions. The fingerprint has been taken."""
        if not callable(function := plan.options.memory):
            return plan
        if self.mode.pickles_code:
            definitions[memory_definition(plan.name)] = self.serializer.dump(function)
            definitions |= self.serializer.take_definitions()
        if world := self.serializer.world:
            world.take_libraries()  # or they would count as the items'
        return plan._replace(options=dataclasses.replace(plan.options, memory=PER_ITEM))


def _seed_of(options: TaskOptions) -> object:
    """Return what decides the items' random streams. A group has one stream for all its items."""
    is_grouped = options.seed is not None and options.batch_size
    return (options.seed, options.batch_size) if is_grouped else options.seed


def dump_step(
    serializer: Serializer,
    plan: NodePlan,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Payload:
    """Pickle a step's call, and refuse a `result_of` that would reach the function as it is."""
    # Copies, because the same reference may also stand where it does not belong.
    given = references.replace_references((args, kwargs), copy.copy)
    met: dict[int, references.ResultOf | None] = {}
    token = references.met.set(met)
    try:
        references.allow_references_in(given)
        if plan.kind.has_children and not kwargs:
            payload = serializer.dump(fn)
        else:
            payload = serializer.dump((fn, *given), generators.STEP)
    finally:
        references.met.reset(token)
    for stray in filter(None, met.values()):
        raise WorkflowError(
            f"step {plan.name!r} has {stray!r} where it would not be replaced, such as in a"
            " partial or a closure. Put it in args or kwargs, alone or in a list, tuple or dict"
        )
    return payload


def announce_any_missed_seed(mode: ExecutionMode, world: World | None) -> None:
    """Say so if the tasks draw from a global generator that only the caller seeds."""
    if world and not (mode.initializer or mode.is_inline) and world.misses_a_seed():
        announce_missed_seed()


def _slug(name: str) -> str:
    return re.sub(r"\W+", "-", name).strip("-")[:30] or "run"


def code_section(kind: RunKind, step: str) -> str:
    return CODE + step if kind is RunKind.WORKFLOW else CODE
