"""Extends the C pickler to choose whether code travels by import, by name or by value."""

from __future__ import annotations

import copyreg
import operator
import pickle
import sys
import threading
from enum import Enum
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling import definitions, generators, module_objects
from flexiq_mp._pickling.by_value import (
    classes,
    exceptions,
    functions,
    hierarchy,
    standard,
    type_forms,
)
from flexiq_mp._pickling.by_value.text_globals import globals_in_hints
from flexiq_mp._pickling.captured_items import compares_by_identity
from flexiq_mp._pickling.layout import PickleBuffers, SizeLimitReached
from flexiq_mp._pickling.origins import CachedFunction, attributes, is_user_module
from flexiq_mp._pickling.random_states import family_of
from flexiq_mp._pickling.reading import PICKLING_ERRORS
from flexiq_mp._pickling.reconstructors import ReconstructorCall, Reduction, rebuild, refill
from flexiq_mp._pickling.registry import (
    MAIN,
    SCRIPT_MODULES,
    DefinitionRegistry,
    identify,
    is_live,
    live,
    name_of,
)

_MAX_KEPT_TYPES = 256  # a task may make a new class for every item


class LargeSnapshot:
    """A snapshot so large that it makes a block by itself. Pickling it ends the current one."""

    __slots__ = ("payload",)

    def __init__(self, payload: Payload) -> None:
        self.payload = payload

    def __reduce__(self) -> Reduction:
        raise SizeLimitReached


def is_importable(obj: Any) -> bool:
    """Whether a reader can get this function or class by importing its module."""
    module = obj.__module__
    return module not in SCRIPT_MODULES and is_live(obj) and not functions.travels_by_value(module)


class Pickler(pickle.Pickler):
    """Pickles a function with all that it captures."""

    holder: tuple[str, Any] | None = None  # what is being pickled, and its role; see `generators`
    found_generators: Any = None  # in `holder`, once it has been searched
    by_identity: list[object] | None = None  # in a map's code, the objects that compare so

    def __init__(self, registry: DefinitionRegistry) -> None:
        self.sink = PickleBuffers(registry)
        super().__init__(self.sink, 5, buffer_callback=self.sink.offer)
        self.registry = registry
        self.postponed: list[ReconstructorCall] | None = None
        self._reducers: dict[int, tuple[type, Any]] = {}
        self._imported: dict[int, object] = {id(rebuild): rebuild, id(refill): refill}

    def reset(self) -> None:
        """Prepare the pickler for another, unrelated pickle."""
        self.clear_memo()
        self.sink.chunks.clear()
        self.sink.size = 0
        if len(self._reducers) > _MAX_KEPT_TYPES:
            self._reducers.clear()

    def reducer_override(self, obj: Any) -> Any:
        # This runs for every object that is not plain data, so each type is looked at once.
        try:
            reducer = self._reducers[id(type(obj))][1]
        except KeyError:
            reducer = self._choose_reducer(type(obj))
            self._reducers[id(type(obj))] = type(obj), reducer
        return reducer(self, obj) if reducer else NotImplemented

    def has_no_rule_for(self, kind: type) -> bool:
        """Whether a type's values are pickled as plain pickle would."""
        known = self._reducers.get(id(kind))
        return (known[1] if known else self._choose_reducer(kind)) is None

    def _choose_reducer(self, kind: type) -> Any:
        """Choose the `(pickler, obj)` function that reduces a type. None means no need."""
        if kind is FunctionType:
            return type(self)._reduce_function
        if issubclass(kind, type):
            return type(self)._reduce_class
        if family_of(kind):
            return generators.reduce
        if standard.is_loguru_core(kind):
            return standard.reduce_loguru_core
        # Dask has tblib register all exceptions, which would then need tblib to be read.
        registered = copyreg.dispatch_table.get(kind)
        if registered and not str(getattr(registered, "__module__", "")).startswith("tblib."):
            return None
        if kind is CachedFunction:
            return type(self)._reduce_cached
        if module_objects.has_instances_in_modules(self.registry, kind):
            return type(self)._reduce_module_object
        if issubclass(kind, ModuleType):
            return type(self)._reduce_module
        if issubclass(kind, Enum):
            return Pickler._reduce_member
        if type_forms.is_type_form(kind):
            return lambda pickler, form: type_forms.reduce_type_form(form, pickler.registry)
        reducer = standard.reducer_for(kind)
        if issubclass(kind, BaseException) and not exceptions.pickles_itself(kind):
            reducer = exceptions.reduce_exception
        elif registered:
            reducer = operator.methodcaller("__reduce_ex__", 5)
        if kind.__module__ == "_thread" and kind.__name__ in ("lock", "RLock"):
            return Pickler._reduce_lock
        if reducer is None and self.registry.resources:
            return type(self)._reduce_if_resource
        may_wrap = reducer is None and kind.__module__ not in ("builtins", "functools")
        if may_wrap and any("__call__" in vars(base) for base in kind.__mro__):
            return Pickler._reduce_callable
        if reducer is None and standard.may_recurse_when_empty(kind):
            reducer = standard.reduce_without_lookup
        if reducer is None and self.by_identity is not None and compares_by_identity(kind):
            return Pickler._note_identity
        return None if reducer is None else lambda _, obj: reducer(obj)

    def _is_imported(self, obj: Any) -> bool:
        if id(obj) not in self._imported and is_importable(obj):
            self._imported[id(obj)] = obj
            self.registry.meet(obj)
        return id(obj) in self._imported

    def _note_identity(self, obj: object) -> Any:
        assert self.by_identity is not None
        self.by_identity.append(obj)
        return NotImplemented

    def end_with_table(self) -> None:
        """Add the table of `captured_items`, after code that was pickled with `by_identity`."""
        if self.by_identity is not None and (table := self.registry.captured.table_for(self)):
            self.dump(table)

    def _reduce_function(self, function: FunctionType) -> Any:
        if self.by_identity is not None:
            self.registry.captured.tests_identity |= functions.tests_identity(function)
        if self._is_imported(function):
            return NotImplemented
        self.registry.meet(function)
        self._note_cache_locks(function)
        return functions.reduce_function(function, self.registry, self.postponed)

    def _reduce_class(self, cls: type) -> Any:
        if self._is_imported(cls):
            return NotImplemented
        if hierarchy.is_native(cls):
            reduction = standard.reduce_as_global("types", cls)
            return standard.reduce_if_replaced(cls) if reduction is NotImplemented else reduction
        return self._by_name(cls, name_of(cls)) or self._class_by_value(cls, None)

    def _class_by_value(self, cls: type, name: str | None) -> Reduction:
        if self.postponed is not None and cls.__module__ in SCRIPT_MODULES:
            script = attributes(sys.modules.get(cls.__module__))
            hints = (vars(cls) | classes.lazy_annotations(cls)).get("__annotations__")
            named = globals_in_hints(hints.values(), script) if type(hints) is dict else {}
            # Most annotations are never evaluated, so what cannot be pickled is left out.
            if sent := {n: v for n, v in named.items() if not pickling_error(self.registry, v)}:
                self.postponed.append(ReconstructorCall("globals", MAIN, sent))
        return classes.reduce_class(cls, self.registry, name, self.postponed)

    def _reduce_cached(self, cached: Any) -> Any:
        if "<locals>" in getattr(cached, "__qualname__", "<locals>"):
            return functions.reduce_cached(cached)
        if self._is_imported(cached):
            return NotImplemented
        self.registry.meet(cached)
        # By name, so that all the run's code shares one cache.
        return self._by_name(cached, name_of(cached)) or functions.reduce_cached(cached)

    def _reduce_callable(self, obj: Any) -> Any:
        """Reduce an object as it asks. A wrapper that gives a mere name is met as a function."""
        reduction = obj.__reduce_ex__(5)
        is_name = type(reduction) is str and attributes(obj).get("__qualname__") == reduction
        if is_name and not self._is_imported(obj) and is_user_module(obj.__module__):
            return self._reduce_wrapper(obj)
        return reduction

    def _reduce_wrapper(self, wrapper: Any) -> Any:
        """Reduce by value a wrapper whose name the reader cannot import."""
        self._note_cache_locks(wrapper)
        return object.__new__, (type(wrapper),), object.__getstate__(wrapper)

    def _note_cache_locks(self, wrapper: Any) -> None:
        """Record the locks of a caching wrapper. Each copy of its cache may have its own."""
        if attributes(wrapper) and hasattr(wrapper, "cache_clear"):
            for held in attributes(wrapper).values():
                self.registry.cache_locks.add(id(attributes(held).get("_lock", held)))

    def _reduce_lock(self, lock: Any) -> Any:
        if id(lock) not in self.registry.cache_locks or id(lock) in self.registry.resources:
            return self._reduce_if_resource(lock)
        return (threading.Lock if type(lock).__name__ == "lock" else threading.RLock), ()

    def _reduce_module_object(self, obj: Any) -> Any:
        """Reduce an object that may be a module's global to a reference, if it is one."""
        registry = self.registry
        if reference := module_objects.reduce_library_object(obj):
            return reference
        home = module_objects.user_home(registry, obj)
        if home is None:
            return self._reduce_sentinel(obj) if type(obj) is object else NotImplemented
        self._meet_object(obj, home)
        if id(obj) not in registry.picklable:
            registry.picklable[id(obj)] = True  # Its attributes may lead back to it.
            registry.picklable[id(obj)] = not pickling_error(
                registry, getattr(obj, "__dict__", None)
            )
        if registry.picklable[id(obj)]:
            return rebuild, ("module object", home, type(obj))
        return self._reduce_resource(obj, home)

    def _meet_object(self, obj: object, home: tuple[str, str]) -> None:
        self.registry.meet(home)

    def _reduce_if_resource(self, obj: object) -> Any:
        if home := self.registry.resources.get(id(obj)):
            self.registry.meet(home)
        return self._reduce_resource(obj, home) if home else NotImplemented

    def _reduce_resource(self, obj: object, home: tuple[str, str]) -> Reduction:
        return rebuild, ("resource", home, type(obj).__qualname__)

    def _reduce_sentinel(self, sentinel: object) -> Any:
        """Reduce a script's bare `object()` by name, so that `is` still works on it."""
        name = standard.global_name(MAIN, sentinel)
        is_known = name or id(sentinel) in self.registry.references
        return (is_known and self._by_name(sentinel, f"{MAIN}:{name}")) or NotImplemented

    def _reduce_member(self, member: Any) -> Any:
        is_declared = type(member).__members__.get(member._name_) is member
        # By name, because a copy of its value need not equal the value.
        return (operator.getitem, (type(member), member._name_)) if is_declared else NotImplemented

    def _reduce_module(self, module: ModuleType) -> Reduction:
        name = module.__name__
        if name in sys.modules and not functions.travels_by_value(name):
            self.registry.meet(module)
            return import_module, (name,)
        skipped = "__builtins__", "__loader__", "__spec__"
        return ModuleType, (name,), {k: v for k, v in vars(module).items() if k not in skipped}

    def _by_name(self, obj: Any, name: str) -> Reduction | None:
        """Reduce to a reference, defining `obj` if need be. What a worker created gives None."""
        registry = self.registry
        with registry.lock:
            if id(obj) not in registry.references:
                if registry.is_worker:
                    return None
                define(registry, obj, registry.free_name(obj, name))
            _, defined_name, token = registry.references[id(obj)]
            return definitions.reference(defined_name, token)


class ValuePickler(Pickler):
    """Pickles items and results. These refer to a script's functions by name too."""

    def __init__(self, registry: DefinitionRegistry) -> None:
        super().__init__(registry)
        # Learning these anew for each block would take as long as pickling a few rich objects.
        registry.value_imports.update(self._imported)
        self._reducers, self._imported = registry.value_reducers, registry.value_imports
        self.reset()

    def _choose_reducer(self, kind: type) -> Any:
        is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray")
        if is_array and self.registry.shared_arrays:
            return ValuePickler._reduce_array
        return super()._choose_reducer(kind)

    def _reduce_array(self, array: Any) -> Any:
        registry = self.registry
        assert registry.shared_arrays
        with registry.lock:
            name = registry.shared_arrays.name_of(array, self._dump_separately, registry.pending)
        return (rebuild, ("copy", name)) if name else standard.reduce_array(array)

    def _dump_separately(self, value: object) -> Payload:
        pickler = Pickler(self.registry)
        pickler.dump([value])
        return pickler.sink.payload()

    def _meet_object(self, obj: object, home: tuple[str, str]) -> None:
        super()._meet_object(obj, home)
        if not self.registry.is_worker:
            self.registry.user_code.setdefault(".".join(home), obj)

    def _reduce_module(self, module: ModuleType) -> Reduction:
        if not self.registry.is_worker and is_user_module(module.__name__):
            self.registry.user_code.setdefault(f"module {module.__name__}", module)
        return super()._reduce_module(module)

    def _note(self, obj: Any) -> None:
        """Record the user's code that an item holds, for the run's fingerprint."""
        if not self.registry.is_worker and is_user_module(obj.__module__):
            self.registry.note_user_code(obj)

    def _reduce_function(self, function: FunctionType) -> Any:
        if id(function) in self._imported:
            return NotImplemented
        self._note(function)
        is_named = id(function) in self.registry.references or (
            function.__module__ in SCRIPT_MODULES and is_live(function)
        )
        reference = self._by_name(function, name_of(function)) if is_named else None
        return reference or super()._reduce_function(function)

    def _reduce_class(self, cls: type) -> Any:
        if id(cls) in self._imported:
            return NotImplemented
        self._note(cls)
        return super()._reduce_class(cls)

    def _reduce_wrapper(self, wrapper: Any) -> Any:
        self._note(wrapper)
        return self._by_name(wrapper, name_of(wrapper)) or super()._reduce_wrapper(wrapper)

    def _reduce_cached(self, cached: Any) -> Any:
        if hasattr(cached, "__qualname__"):
            self._note(cached)
        return super()._reduce_cached(cached)


class _DefinitionPickler(Pickler):
    """Pickles one definition: its subject by value, and all other named code by name."""

    def __init__(self, registry: DefinitionRegistry, subject: object, name: str) -> None:
        super().__init__(registry)
        self._subject, self._name = subject, name
        self.holder = generators.CODE, subject
        self.by_identity = [] if registry.captured else None

    def _by_name(self, obj: Any, name: str) -> Reduction | None:
        if obj is not self._subject or self.registry.references[id(obj)][1] != self._name:
            return super()._by_name(obj, name)
        return self._class_by_value(obj, self._name) if isinstance(obj, type) else None

    def payload(self) -> Payload:
        postponed = self.postponed = []
        self.dump([definitions.subject(self._name, self._subject)])
        self.postponed = None
        self.dump(sorted(postponed, key=lambda call: call.arguments[0] != "globals"))
        self.end_with_table()
        return self.sink.payload()


def define(registry: DefinitionRegistry, obj: Any, name: str) -> None:
    """Add the definition of `obj`, and of all that it needs, to the pending ones."""
    token = identify(obj, is_worker=False).token if isinstance(obj, type) else None
    kept = len(registry.named)
    registry.register(name, obj, None if live(name) is obj else token)
    try:
        registry.pending[name] = _DefinitionPickler(registry, obj, name).payload()
    except BaseException:
        registry.forget_all_but(kept)
        registry.references.pop(id(obj), None)
        raise


def pickling_error(registry: DefinitionRegistry, obj: object) -> BaseException | None:
    """Return the error that pickling `obj` raises, or None if it can be pickled."""
    try:
        Pickler(registry).dump(obj)
    except PICKLING_ERRORS as error:
        return error
    return None
