"""Installs the caller's world in a worker, whenever the worker turns to another run."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module, invalidate_caches
from typing import TYPE_CHECKING, Any, NamedTuple

from flexiq_mp import _platform
from flexiq_mp._ipc.messages import FIXED_AT_START, CallerEnvironment, Limits, worker_environment
from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._worker.import_hooks import after_import
from flexiq_mp._worker.modules import Modules
from flexiq_mp._world import places, settings
from flexiq_mp._world.parts import ModuleSource, Part, Place
from flexiq_mp._world.settings import Options
from flexiq_mp.errors import SerializationError

if TYPE_CHECKING:
    from flexiq_mp._world.cached_results import WorkerResults
    from flexiq_mp._world.install import Installer

_TABLE = settings.TABLE | settings.LOCAL_TABLE
_DEFAULT: Any = object()
_DIFFERS = (
    "{} cannot be copied to workers, and the one that their import makes differs from yours."
    " Tasks use theirs: set it up in an initializer, as in Executor(initializer=...)"
)
_LACKING = (
    "This worker lacks your change to {}, which is not stored or sent to Dask because its text may"
    " be a secret. Run the script again with local workers, or make the change in an initializer or"
    " at the top of a module that the task uses"
)
_UNPICKLABLE = (
    "Workers lack your change to {}, because its value cannot be pickled. Make the change in an"
    " initializer, as in Executor(initializer=...)"
)
_NOT_CALLED = (
    "Your code may have called {}, which changes compiled code's state that cannot be copied to"
    " workers. Put that code in a function, and pass it as initializer= too"
)
_OTHER_RESULT = (
    "The cached result of {}() may differ between your process and its workers, which call the"
    " function themselves. To change theirs, use an initializer, as in Executor(initializer=...)"
)


class _Changes(NamedTuple):
    """What an initializer or an import did to the process, which must outlast the run."""

    environment: dict[str, str | None]
    settings: dict[str, Options]  # `_DEFAULT` for an option that it put back


class WorkerEnvironment:
    """The state of the worker's process. What a task does to it is undone for the next run."""

    def __init__(self, limits: Limits) -> None:
        self.modules = Modules(self._around_import)
        self._limits = limits
        self._context = CallerEnvironment()
        self._world = Part.empty()
        self._serializer: Serializer | None = None
        self._is_used = False
        self._own = CallerEnvironment(os.getcwd(), list(sys.path), dict(os.environ))
        self._environment: dict[str, str] = dict(os.environ)
        self._by_imports: dict[str, _Changes] = {}
        self._by_initializer = _Changes({}, {})
        self._options: dict[str, tuple[bytes, Options]] = {}  # unpickled, by library
        self._installer: Installer | None = None
        self._awaited: set[str] = set()
        self._deferred: set[str] = set()  # the libraries whose variables wait for their import
        self._differing: list[Place] = []
        self._worker_results: WorkerResults | None = None
        self._has_run_tasks = False
        self._released_directory = ""
        self.release_directory()

    def release_directory(self) -> None:
        """Leave the working directory while idle, on a system where nobody could delete it."""
        if _platform.PINS_OPEN_FILES:
            with contextlib.suppress(OSError):
                self._released_directory = self._released_directory or os.getcwd()
                os.chdir(os.path.splitdrive(sys.base_prefix)[0] + os.sep)

    def resume_directory(self) -> bool:
        """Undo `release_directory`. Return False if the directory has gone."""
        if directory := self._released_directory:
            self._released_directory = ""
            try:
                os.chdir(directory)
            except OSError:
                return False
        return True

    def enter(self, context: CallerEnvironment, world: Part) -> bool:
        """Adopt a run's directory, environment and sources. False if only a new process could."""
        before, self._context, self._world = self._context, context, world
        is_used, self._is_used = self._is_used, True
        old, self._has_run_tasks = self._environment, is_used
        if context is not before or self._by_imports or any(self._by_initializer):
            self._environment = self._wanted_environment()
        _set_environment(self._environment)
        os.chdir(context.cwd or self._own.cwd or ".")
        sys.path[:] = (self._own.path if context.path is None else context.path) or ()
        has_moved = (context.cwd, context.path) != (before.cwd, before.path)
        if has_moved and is_used:
            invalidate_caches()
        elif has_moved:  # This is enough for a new worker, and spares it `importlib.metadata`.
            sys.path_importer_cache.clear()
        is_local = context.cwd is not None
        fits = self.modules.adopt(world.sources, shares_files=is_local, has_moved=has_moved)
        new = self._environment
        is_same = new is old or all(old.get(name) == new.get(name) for name in FIXED_AT_START)
        return not is_used or (fits and is_same)

    def install(self, serializer: Serializer, *, is_for_initializer: bool = False) -> None:
        """Apply the settings and the variables. Those that hold script code need the serializer."""
        if serializer is not self._serializer:
            self._serializer = serializer
            self._options = {k: v for k, v in self._options.items() if b"flexiq_mp" not in v[0]}
        world, local = self._world, self._context.facts.get(settings.LIBRARY_VALUES_FACT, {})
        self._deferred = set()
        if is_for_initializer and any(world.libraries.values()):
            world = self._defer_libraries(serializer, local)
        given, loaded = world.settings.keys() | self._context.facts.keys(), sys.modules
        for library, entry in _TABLE.items():
            if library in given or entry.module in loaded:
                self._apply(library)
        for trigger, plugins in settings.PLUGINS.items() if world.plugins else ():
            if not set(plugins).isdisjoint(world.plugins):
                self._when_imported(trigger)
        if world.variables or world.unsent or world.clearings or self._installer:
            with self.loading():
                self._differing = self._variables.install(
                    world,
                    serializer.registry,
                    self._context.environment,
                    local,
                    is_used=self._has_run_tasks,
                )
        if world.results or self._worker_results:
            values = self._context.facts.get(settings.CACHED_RESULTS_FACT, {})
            with self.loading():
                self._results.install(
                    world.results, values, serializer.registry, is_used=self._has_run_tasks
                )

    def _defer_libraries(self, serializer: Serializer, local: Mapping[str, bytes]) -> Part:
        """Give the world without the libraries that an initializer may want to import itself."""
        world = self._world

        def on_import(package: str, _: object) -> None:
            if package in self._deferred:
                with self.loading():
                    self._variables.install_library(package, world, serializer.registry, local)

        def is_due(place: Place) -> bool:
            return not place or places.package_of(place) not in self._deferred

        self._deferred = set(map(places.package_of, world.libraries)) - sys.modules.keys()
        for package in self._deferred:
            after_import(package, functools.partial(on_import, package))
        return world._replace(
            variables=[each for each in world.variables if all(map(is_due, each.places))],
            unsent=[each for each in world.unsent if is_due(each.place)],
            libraries={p: is_sent and is_due(p) for p, is_sent in world.libraries.items()},
        )

    def check_variables(self) -> None:
        """Name the variables that are not the caller's, now that any initializer has run.

        One that the user's code has changed is an error: a rerun would take the results for right.
        """
        world = self._world
        for place in self._differing:
            name = places.name_of(place)
            if any(each.is_required and place in each.places for each in world.variables):
                raise SerializationError(_LACKING.format(name))
            if any(each.is_required and place == each.place for each in world.unsent):
                message = _NOT_CALLED if place[-1] == places.CALLED else _UNPICKLABLE
                raise SerializationError(message.format(name))
            warnings.warn_explicit(_DIFFERS.format(name), RuntimeWarning, _file_of(place[0]), 0)

    def warn_of_other_results(self) -> None:
        """Name the cached functions whose results, as tasks have had them, are not the caller's."""
        for cached in self._worker_results.take_differing() if self._worker_results else ():
            # Only the caller's filters apply, since there is no item left to fail.
            message = _OTHER_RESULT.format(cached.__qualname__)
            warnings.showwarning(message, RuntimeWarning, _file_of(cached.__module__), 0)

    def has_stale_memos(self) -> bool:
        """Whether earlier tasks have kept something that the caller's changes have outdated."""
        kept = self._installer and self._installer.memos, self._worker_results
        return any(each.are_stale for each in kept if each)

    def has_filled_variables(self, serializer: Serializer) -> bool:
        """Whether earlier tasks have left values in variables that the current run reaches."""
        installer = self._installer
        return installer is not None and installer.has_filled(self._world, serializer.registry)

    def leave(self) -> None:
        self._serializer = None

    def loading(self) -> warnings.catch_warnings[Any]:
        """For imports: the caller has had their warnings, and has the filters that they add."""
        return warnings.catch_warnings(action="ignore")

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """What the block does to settings, variables and the environment stays for later runs."""
        with contextlib.ExitStack() as stack:
            if self._world.sources or self._world.variables:
                stack.enter_context(self._variables.pinning(self._world))
                stack.enter_context(self._results.initializing())
            before = self._snapshot()
            yield
            self._by_initializer = self._changes_since(before)

    @functools.cached_property
    def _variables(self) -> Installer:
        from flexiq_mp._world.install import Installer

        self._installer = Installer()
        return self._installer

    @functools.cached_property
    def _results(self) -> WorkerResults:
        from flexiq_mp._world.cached_results import WorkerResults

        self._worker_results = WorkerResults()
        return self._worker_results

    @contextlib.contextmanager
    def _around_import(self, name: str, source: ModuleSource) -> Iterator[None]:
        """Record what a module's import sets, and undo what the caller has set since."""
        before = self._snapshot()
        yield
        changes = self._changes_since(before)
        changes.settings.pop("warnings", None)
        if any(changes):
            self._by_imports[name] = changes
        if source.is_loaded:  # The caller has these changes already, or has since made others.
            for library in changes.settings:
                _TABLE[library].apply(before.settings.get(library, self._wanted(library)))
            if self._context.is_own_call:
                _set_environment({k: v for k, v in before.environment.items() if v is not None})

    def _snapshot(self) -> _Changes:
        loaded = {name: each.changes() for name, each in _TABLE.items()}
        return _Changes(dict(os.environ), {k: v for k, v in loaded.items() if v is not None})

    def _changes_since(self, before: _Changes) -> _Changes:
        now, options = self._snapshot(), {}
        for library, after in now.settings.items():
            if changed := _difference(before.settings.get(library, self._wanted(library)), after):
                options[library] = changed
        environment = _difference(before.environment, now.environment)
        return _Changes({k: None if v is _DEFAULT else v for k, v in environment.items()}, options)

    def _lasting_changes(self, *, with_loaded: bool) -> list[_Changes]:
        """The changes that win over the caller's values, the strongest last."""
        sources = self._world.sources
        return [
            *(
                changes
                for name, changes in self._by_imports.items()
                if name in sources and (with_loaded or not sources[name].is_loaded)
            ),
            self._by_initializer,
        ]

    def _wanted_environment(self) -> dict[str, str]:
        given = self._context.environment
        base = self._own.environment if given is None else worker_environment(given, self._limits)
        wanted: dict[str, str | None] = dict(base or {})
        for changes in self._lasting_changes(with_loaded=not self._context.is_own_call):
            wanted |= changes.environment
        return {name: value for name, value in wanted.items() if value is not None}

    def _wanted(self, library: str) -> Options:
        """The options that a library must have for the current run."""
        options = dict(self._context.facts.get(library, ()))
        if (data := self._world.settings.get(library)) and self._serializer:
            if self._options.get(library, (None,))[0] != data:
                self._options[library] = data, self._serializer.load(Payload(data))
            options |= self._options[library][1]
        if not (self._by_imports or self._by_initializer.settings):
            return options
        for changes in self._lasting_changes(with_loaded=False):
            options |= changes.settings.get(library, {})
        return {name: value for name, value in options.items() if value is not _DEFAULT}

    def _apply(self, library: str) -> None:
        entry = _TABLE[library]
        is_given = library in self._world.settings or library in self._context.facts
        if is_given and entry.module in settings.IMPORTED_TO_SET:
            import_module(entry.module)
        if entry.module in sys.modules:
            entry.apply(self._wanted(library))
        elif is_given:
            self._when_imported(entry.module)

    def _when_imported(self, module: str) -> None:
        if module not in self._awaited:
            self._awaited.add(module)
            after_import(module, lambda _: self._on_import(module))

    def _on_import(self, module: str) -> None:
        """Give a library that was just imported its plug-ins and settings."""
        self._awaited.discard(module)
        for plugin in settings.PLUGINS.get(module, ()):
            if plugin in self._world.plugins and plugin not in sys.modules:
                with (
                    contextlib.suppress(*PICKLING_ERRORS),
                    self.loading(),
                ):  # Another machine may lack it.
                    import_module(plugin)
        for library, entry in _TABLE.items():
            if entry.module == module:
                entry.apply(self._wanted(library))


def _difference(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that changed, with `_DEFAULT` for one that is gone."""
    return {
        name: after.get(name, _DEFAULT)
        for name in {**before, **after}
        if not settings.is_equal(before.get(name, _DEFAULT), after.get(name, _DEFAULT))
    }


def _set_environment(wanted: Mapping[str, str]) -> None:
    if wanted == settings.current_environment():
        return
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())
    _platform.reload_time_zone()


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or module
