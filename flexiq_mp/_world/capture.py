"""Takes the caller's world for one run."""

from __future__ import annotations

import ast
import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Set
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from flexiq_mp._model.payloads import Payload
from flexiq_mp._model.records import INPUT, Fingerprint
from flexiq_mp._pickling import generators, module_objects
from flexiq_mp._pickling.origins import is_user_file, user_modules
from flexiq_mp._pickling.pickler import Pickler, pickling_error
from flexiq_mp._pickling.registry import MAIN, DefinitionRegistry, Stored
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._world import library_changes, parts, places, settings
from flexiq_mp._world.parts import ModuleSource, Part, Place
from flexiq_mp.errors import SerializationError

if TYPE_CHECKING:
    from flexiq_mp._world.cached_results import CallerResults
    from flexiq_mp._world.library_values import LibraryValues
    from flexiq_mp._world.reach import Reach

# A part of a fingerprint with this mark is compared only if both runs have it.
OPTIONAL = "?"
_READS_COMMAND_LINE = frozenset({"argv", "parse_args", "parse_known_args"})
_PLOTS = frozenset({"plot", "hist", "boxplot", "savefig"})  # methods that hide matplotlib

_pickled_settings: dict[str, tuple[settings.Options, bytes, list[Any]]] = {}


class CallerSerializer(Serializer):
    """A caller's serializer whose definitions include the world, after `take_world`."""

    def __init__(self, stored: Stored = lambda name: None) -> None:
        super().__init__(DefinitionRegistry(stored, None))
        self.world: World | None = None

    def take_world(self, *, first_part: int = 0, sends_all_modules: bool = False) -> World:
        """Take the settings now, and from now on all that this serializer's pickles reach."""
        self.world = World(self.registry, first_part, sends_all_modules)
        return self.world

    def dump(self, obj: object, role: str = generators.CODE) -> Payload:
        try:
            return super().dump(obj, role)
        except SerializationError:
            # A lock or a connection that was imported from a module is the worker's own there.
            plain = Serializer.caller().registry
            found = module_objects.resources(lambda each: not pickling_error(plain, each))
            if not found:
                raise
            self.registry.resources |= found
        return super().dump(obj, role)

    def fingerprint_of_items(self, seen: set[str]) -> Fingerprint:
        """The user's code and the settings that the items bring in, as far as not yet `seen`."""
        from flexiq_mp._fingerprint.digests import fingerprint

        fresh = {name: code for name, code in list(self.user_code.items()) if name not in seen}
        libraries, is_listed = set[str](), self.registry.lists_subclasses
        sections = {
            name: fingerprint(code, name, libraries=libraries, lists_subclasses=is_listed)
            for name, code in fresh.items()
        }
        if world := self.world:
            for library in (libraries | world.take_libraries()) - seen:
                seen.add(library)
                if any(library in each.users for each in settings.TABLE.values()):
                    sections[f"settings of {library}"] = world.fingerprint_of_settings([library])
            if values := world.libraries:
                new, values.of_items = values.of_items, set()
                sections |= {
                    name[1:]: {name: each} for name, each in values.fingerprint(new).items()
                }
        seen.update(fresh)
        return {INPUT + name: parts for name, parts in sections.items()}

    def take_definitions(self) -> dict[str, Payload]:
        with self.registry.lock:
            world = self.world.take() if self.world else {}
            return super().take_definitions() | world


class World:
    """The caller's world, as far as one run's pickles reach."""

    def __init__(
        self, registry: DefinitionRegistry, first_part: int, sends_all_modules: bool
    ) -> None:
        self.met: list[Any] = []  # by the picklers, and not yet followed
        self.settings = settings.changes_in(settings.TABLE)
        self.variables: dict[Place, Any] = {}
        self.cached: dict[Any, CallerResults] = {}  # by function
        self.packages: set[str] = set()  # of all that was met
        self.sources: dict[str, ModuleSource] = {}
        self._changes = library_changes.find()
        self.libraries: LibraryValues | None = None  # if the user's code may change any
        registry.met = self.met
        self._registry = registry
        self._sends_all_modules = sends_all_modules
        self._next_part = first_part
        self._is_first = True
        self._libraries: set[str] = set()
        self._reach: Reach | None = None
        self._digests: dict[Place, bytes | str] = {}
        self._objects: set[Place] = set()
        self._whole: set[Place] = set()  # the variables that workers get with all their parts
        self._unsent: list[parts.Unsent] = []
        self._given: set[CodeType] = set()  # of the functions that the call's own pickles hold
        self._arguments: dict[Place, str] = {}
        self._run_token = ""

    def take(self) -> dict[str, Payload]:
        """The definitions for all that is new since the last call."""
        if not (self.met or self._is_first):
            return {}
        part, large = Part.empty(), {}
        self._note_packages(self.met)
        if self._is_first:
            part.settings.update({n: self._pickle(n, each) for n, each in self.settings.items()})
            part.plugins.extend(sorted(filter(sys.modules.get, settings.ALL_PLUGINS)))
            if self._changes:
                from flexiq_mp._world.library_values import LibraryValues

                self.libraries = LibraryValues(self._registry, part)
        if self._may_reach_modules():
            self._given.update(each.__code__ for each in self.met if type(each) is FunctionType)
            large = self._add_variables(part)
            self._add_arguments(part)
            self._add_cached_results(part)
            self._add_sources(part)
            self._add_command_line(part)
        self.met.clear()
        self._is_first = False
        if not any(part):
            return {}
        self._next_part += 1
        return large | {f"{parts.PREFIX}{self._next_part - 1}": parts.encode(part)}

    @property
    def names(self) -> Set[str]:
        """The names of the globals and attributes in the user's code that was reached."""
        return self._reach.names if self._reach else frozenset()

    def misses_a_seed(self) -> bool:
        """Whether the tasks draw from a global generator that this process's code seeds."""
        if not (self._reach and self._reach.functions and "random" in sys.modules):
            return False
        from flexiq_mp._world.global_draws import miss_a_seed

        return miss_a_seed(self._reach.functions)

    def bindings(self) -> dict[Place, Any]:
        """What was at each place that was reached, be it a variable or a definition."""
        return (self._reach.bound if self._reach else {}) | self.variables

    def changed_variables(self) -> list[Place]:
        """The places whose values no longer pickle as they did."""
        if not self._digests:
            return []
        from flexiq_mp._world.variables import try_pickle

        registry = Serializer.caller().registry
        registry.streams.is_enabled = False
        now = {place: try_pickle(registry, [places.get(place)]) for place in self._digests}
        return [p for p, each in now.items() if each is None or each.digest != self._digests[p]]

    def lacks_library_changes(self) -> bool:
        """Whether a new cell or module may change a library, or a compiled setter has since run."""
        to_come = self.libraries.calls_to_come if self.libraries else ()
        is_called = bool(to_come) and library_changes.have_run(to_come)
        return is_called or library_changes.find() != self._changes

    def take_libraries(self) -> set[str]:
        """The packages of all that was met since the last call, and after the call's own code."""
        taken, self._libraries = self._libraries, set()
        return taken

    def fingerprint(self, libraries: Collection[str]) -> dict[str, str]:
        """Digests of what code that uses these packages depends on, beyond its own fingerprint."""
        of_modules = self._fingerprint_of_modules() | self._fingerprint_of_cached_results()
        of_modules |= self._fingerprint_of_unsent()
        of_modules |= self.libraries.fingerprint(self.libraries.of_call) if self.libraries else {}
        return self.fingerprint_of_settings(libraries) | of_modules

    def fingerprint_of_settings(self, libraries: Collection[str]) -> dict[str, str]:
        """Digests of the settings that code which uses these packages depends on."""
        from flexiq_mp._fingerprint.digests import joined_digest

        names = self.names
        used = {"*", *libraries, *(["matplotlib"] if names & _PLOTS else [])}
        values = {
            f"+the setting {option!r} of {library}": value
            for library, options in self.settings.items()
            if not settings.TABLE[library].users.isdisjoint(used)
            for option, value in options.items()
        }
        if names & _READS_COMMAND_LINE:
            values["+the command line"] = sys.argv[1:]
        return {name: joined_digest(value, name) for name, value in values.items()}

    def _fingerprint_of_modules(self) -> dict[str, str]:
        """Digests of what following the function's globals does not show.

        That is modules which are imported as the task runs, context variables, and the attributes
        of cached functions. Whether the caller has loaded such a module may differ between two
        calls, so these parts are optional.
        """
        from flexiq_mp._fingerprint.digests import joined_digest
        from flexiq_mp._world import sources

        if not (reach := self._reach):
            return {}
        is_by_name = not sources.IMPORTS_BY_NAME.isdisjoint(reach.names)
        late = {
            name: source
            for name, source in self.sources.items()
            if name in reach.imported_late
            or (source.is_used and is_by_name)
            or not source.is_loaded
        }
        caches = set(filter(None, reach.cached.values()))
        values = {
            (name, variable): value
            for name, source in late.items()
            for variable, value in _literals(sources.syntax_of(source.text).statements)
            if variable in reach.names and not source.is_loaded
        } | {
            place: value
            for place, value in self.variables.items()
            if place
            and (place[0] in late or place[-1] == places.CONTEXT_VALUE or place[:-1] in caches)
        }
        return {
            f"{OPTIONAL}value {places.name_of(place)}": joined_digest(value)
            for place, value in values.items()
        } | {
            f"{OPTIONAL}module {name}": sources.digest_of(source.text)
            for name, source in late.items()
            if source.is_used
        }

    def _fingerprint_of_unsent(self) -> dict[str, str]:
        """Digests of the source that makes each variable which cannot be pickled, or not whole."""
        if not self._unsent:
            return {}
        from flexiq_mp._world.makers import digest_of_maker, variables_lacking

        return {
            f"{OPTIONAL}the code that makes {module}.{name}": digest_of_maker(
                module, name, self.sources
            )
            for module, name in sorted(variables_lacking(self._unsent))
            if module in self.sources
        }

    def _fingerprint_of_cached_results(self) -> dict[str, str]:
        """Digests of what may have been changed. If only a module does that, it may not have."""
        from flexiq_mp._fingerprint.digests import joined_digest

        digests = {}
        for cached, taken in self.cached.items():
            if not (taken.record and taken.entries):
                continue
            mark, by_call = OPTIONAL, taken.without_secrets()
            if taken.is_by_caller:  # Then a new result may be a changed one.
                mark, by_call = "+", {"": [line for each in by_call.values() for line in each]}
            for label, lines in by_call.items():
                name = f"{mark}value {cached.__qualname__}({label})"
                digests[name] = joined_digest(sorted(lines))
        return digests

    def _note_packages(self, met: list[Any]) -> None:
        for obj in met:
            if type(obj) is not tuple:
                name = getattr(obj, "__module__", None) or getattr(obj, "__name__", "")
                self.packages.add(package := str(name).partition(".")[0])
                if not self._is_first:
                    self._libraries.add(package)

    def _pickle(self, library: str, options: settings.Options) -> bytes:
        """The options as a pickle, less any that cannot be pickled."""
        known, data, met = _pickled_settings.get(library, (None, b"", []))
        if known is not options:
            registry, before = self._registry, len(self.met)
            pickler = Pickler(registry)
            pickler.dump([{k: v for k, v in options.items() if not pickling_error(registry, v)}])
            data = b"".join(pickler.sink.chunks)
            met = [obj for obj in self.met[before:] if not _is_librarys(obj)]
            if not met:  # The user's code, such as a formatter, belongs to this run.
                _pickled_settings[library] = options, data, met
        return data

    def _may_reach_modules(self) -> bool:
        has_users_code = not all(map(_is_librarys, self.met))
        return has_users_code or (self._is_first and self._sends_all_modules) or self._has_changes()

    def _has_changes(self) -> bool:
        """Whether tasks use a library with a change that they are yet to be given."""
        return bool(self.libraries and self.libraries.due(self.packages, self._reach))

    def _add_variables(self, part: Part) -> dict[str, Payload]:
        """Add the variables that what was met can reach. Gives the large ones' definitions."""
        from flexiq_mp._world.reach import Reach

        reach = self._reach = self._reach or Reach()
        writer = None
        while self.met or reach.variables or self._has_changes():
            # Functions first: they tell which of a module's variables are read.
            met, self.met[:] = sorted(self.met, key=lambda obj: not callable(obj)), []
            self._note_packages(met)
            for obj in met:
                if type(obj) is tuple:
                    self._add_object(reach, obj)
                else:
                    reach.visit(obj)
            reach.settle()
            if "__subclasses__" in reach.names:
                self._registry.lists_subclasses = True
                named = self._registry.named.values()
                reach.add_subclasses(each for each in named if isinstance(each, type))
            found, reach.variables = reach.variables, {}
            if (found or self._has_changes()) and writer is None:
                from flexiq_mp._world.secrets import current_secrets
                from flexiq_mp._world.variables import VariableWriter

                writer = VariableWriter(self._registry, current_secrets())
            for place, value in found.items():
                assert writer
                self.variables[place] = value
                writer.add(place, value, is_patch=place in reach.patches)
            if writer and self.libraries and not self.met:  # All the code of tasks is known now.
                self.libraries.take(self.packages, reach, writer, part)
        if writer is None:
            return {}
        part.variables.extend(writer.finish(reach.code))
        self._digests |= writer.digests
        if self.libraries:
            self._digests |= self.libraries.finish(part)
            self.variables |= self.libraries.values
        part.outlines.extend(writer.outlines)
        part.unsent.extend(writer.describe_unsent([code for _, code in reach.code]))
        partial = {each.place[:2] for each in part.unsent}
        self._unsent += part.unsent
        partial |= {place[:2] for each in part.variables if each.secrets for place in each.places}
        self._whole |= {p for each in part.variables for p in each.places if p[:2] not in partial}
        return writer.large

    def _add_arguments(self, part: Part) -> None:
        """Add what has changed about the arguments from which tasks may fill memos."""
        if self._reach and self.variables:
            from flexiq_mp._world.arguments import describe

            self._run_token = self._run_token or os.urandom(16).hex()
            now = describe(self._reach, self.variables, self._given, self._run_token)
            part.arguments.update(now.items() - self._arguments.items())
            self._arguments = now

    def _add_cached_results(self, part: Part) -> None:
        reach = self._reach
        assert reach
        if not (new := {each: at for each, at in reach.cached.items() if each not in self.cached}):
            return
        from flexiq_mp._world.cached_results import CallerResults
        from flexiq_mp._world.caches import times_cleared

        reached = frozenset(each.co_name for each in reach.all_code)
        for cached, place in new.items():
            taken = CallerResults(cached, place, reach, self._whole, self._registry)
            self.cached[cached] = taken
            part.results.extend(filter(None, [taken.record]))
            if place and (count := times_cleared(cached, reached)) != 0:
                part.clearings[place] = str(count or os.urandom(8).hex())

    def _add_object(self, reach: Reach, home: tuple[str, str]) -> None:
        """Send the attributes of an object that travels by reference."""
        if home not in self._objects:
            self._objects.add(home)
            reach.bind(*home)
            obj = places.get(home)
            self.met.append(type(obj))
            if hasattr(obj, "__dict__") and module_objects.is_plain_class(type(obj)):
                reach.variables[(*home, places.STATE)] = vars(obj)

    def _add_sources(self, part: Part) -> None:
        """Add the source of each module that was reached, and of all that those import."""
        from flexiq_mp._world import sources

        reach = self._reach
        assert reach
        waiting: list[tuple[str, ModuleSource]] = []
        for name, used in reach.modules.items():
            if source := sources.loaded_source(sys.modules[name], used):
                waiting += [*sources.named(name), (name, source._replace(is_used=True))]
        for statement, package in reach.imports:
            found = sources.imported_by(statement, package)
            waiting += [(name, source._replace(is_used=True)) for name, source in found]
        is_by_name = not sources.IMPORTS_BY_NAME.isdisjoint(reach.names)
        if sends_all := self._sends_all_modules or is_by_name:
            waiting += [
                pair for module in user_modules() for pair in sources.named(module.__name__)
            ]
        while waiting:
            name, source = waiting.pop()
            known = self.sources.get(name)
            if known is None or source.is_used > known.is_used:
                part.sources[name] = self.sources[name] = source
            if known is None:
                for statement in sources.syntax_of(source.text).imports:
                    waiting += sources.imported_by(statement, sources.package_of(name, source))
                for inner in sources.submodules_of(name, source) if sends_all else ():
                    waiting += sources.named(inner)

    def _add_command_line(self, part: Part) -> None:
        """Add `sys.argv`, but only if the code may read it, since it may hold secrets."""
        assert self._reach
        words = [word.encode() for word in _READS_COMMAND_LINE]
        texts = [source.text for source in part.sources.values()]
        if self._reach.names & _READS_COMMAND_LINE or any(w in t for t in texts for w in words):
            from flexiq_mp._world.secrets import current_secrets

            line = os.fsencode(" ".join(sys.argv))
            if not any(secret in line for secret in current_secrets().values()):
                part.settings["process"] = self._pickle("process", {"argv": list(sys.argv)})


def _is_librarys(obj: Any) -> bool:
    """A quick way to tell that following this function, class or module would find nothing."""
    if type(obj) is tuple:
        return False
    if (code := getattr(obj, "__code__", None)) and is_user_file(code.co_filename):
        return False
    name = getattr(obj, "__module__", None) or getattr(obj, "__name__", MAIN)
    module = sys.modules.get(name)
    path = getattr(module, "__file__", None)
    if path is None:
        return name in sys.builtin_module_names
    return name != MAIN and not is_user_file(path)


def _literals(statements: Iterable[ast.stmt]) -> Iterable[tuple[str, Any]]:
    """The variables that a module's text plainly sets, such as `RATE = 0.5`."""
    values = {}
    for node in statements:
        if isinstance(node, ast.Assign) and isinstance(name := node.targets[0], ast.Name):
            with contextlib.suppress(ValueError, TypeError):
                if isinstance(node.value, ast.Constant | ast.UnaryOp | ast.Tuple):
                    values[name.id] = ast.literal_eval(node.value)
    return values.items()
