"""Describes functions, classes and modules: the user's by their content, a library's by name."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Collection, Iterator
from hashlib import sha256
from importlib.machinery import ModuleSpec
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from flexiq_mp._fingerprint.bytecode import Import, read
from flexiq_mp._fingerprint.files import (
    file_digest,
    is_view,
    memmap_content,
    memmap_shape,
    shared_library,
    user_extensions,
    writable_memmap,
)
from flexiq_mp._fingerprint.graph import Shape
from flexiq_mp._fingerprint.imports import (
    imported_modules,
    is_library,
    is_library_package,
    module_content,
)
from flexiq_mp._fingerprint.libraries import (
    WRAPPER_RECORDS,
    complete_model,
    is_parallel_numba_ufunc,
    library_shape,
    revised_members,
    rule_for,
    without,
)
from flexiq_mp._fingerprint.plain import CONTAINERS, STRINGS
from flexiq_mp._fingerprint.relations import relations
from flexiq_mp._fingerprint.values import is_library_export, qualified_name, value_shape
from flexiq_mp._pickling.by_value.functions import globals_read
from flexiq_mp._pickling.by_value.hierarchy import mentions_subclasses
from flexiq_mp._pickling.by_value.text_globals import globals_in_hints, globals_in_text
from flexiq_mp._pickling.memmaps import is_outdated
from flexiq_mp._pickling.origins import attributes, user_file, user_modules
from flexiq_mp._pickling.registry import SCRIPT_MODULES
from flexiq_mp.stored import fingerprint_name

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LazyImport: Any = getattr(types, "LazyImportType", None)  # from Python 3.15
_READS_ANY_GLOBAL = {"globals", "eval", "exec"}

# Caches, line numbers, and what is derived from the rest of the class.
_INCIDENTAL_MEMBERS = {
    "__annotate__",
    "__annotate_func__",
    "__annotations__",
    "__annotations_cache__",
    "__dict__",
    "__firstlineno__",
    "__module__",
    "__pydantic_core_schema__",
    "__pydantic_parent_namespace__",
    "__pydantic_serializer__",
    "__pydantic_setattr_handlers__",
    "__pydantic_validator__",
    "__slotnames__",
    "__static_attributes__",
    "__weakref__",
    "_abc_impl",
    "_value2member_map_",
}


class CodeShapes:
    """Gives the shape of each object in one fingerprint, and notes what it has reached.

    With `is_legacy`, the shapes are those of release 0.1.0.
    """

    def __init__(self, root: object, *, is_legacy: bool = False) -> None:
        self.has_bytecode = False
        self.differs_from_legacy = False
        self._is_legacy = is_legacy
        self._memmaps: dict[str, Any] = {}
        self._shared_libraries: set[str] = set()
        self._callables: dict[int, object] = {}  # other than Python functions and classes
        self.files: set[str] = set()  # of the user's modules that were reached
        self._types: dict[int, type] = {}  # that were reached, or whose instances were
        self._modules: set[object] = set()  # names of the modules of all else that was reached
        # Types whose further instances need none of the checks.
        self._data_types = set(map(id, CONTAINERS | STRINGS))
        self._listers: list[FunctionType] = []  # the functions that mention `__subclasses__`
        self._root = root
        self._bindings: dict[tuple[str, int], Shape] = {}
        self._sources: dict[str, _ImportedModule] = {}

    def shape(self, obj: Any) -> Shape:
        """Describe any object, for `Graph`."""
        kind: Any = type(obj)
        if id(kind) in self._data_types:
            return value_shape(obj)
        if kind is _ImportedModule:
            return self._source(obj)
        self._note_origin(obj)
        if not self._is_legacy and (shape := self._revised_shape(obj)):
            self.differs_from_legacy = True
            return shape
        if kind is FunctionType:
            return self._function(obj)
        if kind is CodeType:
            self.has_bytecode = True
            summary = read(obj)
            return Shape("code", [sha256(summary.listing).digest(), *summary.constants])
        if issubclass(kind, type):
            self._note_file(attributes(sys.modules.get(obj.__module__)))
            complete_model(obj)
            revised = None if self._is_legacy else revised_members(obj)
            self.differs_from_legacy |= bool(revised)
            shape = _class(obj, revised or {})
            if shape.name and obj.__module__ in SCRIPT_MODULES:
                named = self._in_hints([obj], attributes(sys.modules.get(obj.__module__)))
                return shape._replace(children=[*shape.children, *named])
            return shape
        if _is_user_module(obj):
            return self._whole_module(attributes(obj))
        if not callable(obj) and _is_data_type(kind):
            self._data_types.add(id(kind))
        return value_shape(obj)

    def libraries(self) -> set[str]:
        """Give the top-level names of the libraries that were reached."""
        names = self._modules | {
            base.__module__ for kind in self._types.values() for base in kind.__mro__
        }
        packages = {name.partition(".")[0] for name in names if isinstance(name, str)}
        return set(filter(is_library_package, packages))

    def file_parts(self) -> dict[str, str]:
        """Digest the compiled files and memmaps that were reached. The former join `files`."""
        compiled = {f"library {os.path.basename(path)}": path for path in self._shared_libraries}
        for module, path in user_extensions():
            if path in self.files or self._reaches_into(module):
                compiled[f"extension {module.__name__}"] = path
        self.files.update(compiled.values())
        parts = {name: file_digest(path) for name, path in compiled.items()}
        return parts | {
            f"the content of {path}": memmap_content(whole) for path, whole in self._memmaps.items()
        }

    def relations(self, *, lists_subclasses: bool) -> dict[str, list[object]]:
        """Give the ABC registrations of the classes reached, and subclasses if code lists them."""
        return relations(list(self._types.values()), self._listers, lists_subclasses)

    def _reaches_into(self, extension: ModuleType) -> bool:
        """Whether anything that was reached belongs to this compiled module."""
        names = self._modules | {kind.__module__ for kind in self._types.values()}
        # What is written in C or Fortran need not know the name of its module.
        return extension.__name__ in names or any(
            (id(value) in self._types or id(value) in self._callables) and not _is_installed(value)
            for value in attributes(extension).values()
        )

    def _revised_shape(self, obj: Any) -> Shape | None:
        """Describe an object that release 0.1.0 described differently. Others give None."""
        if type(obj) is FunctionType:
            if records := WRAPPER_RECORDS.get(obj.__globals__.get("__name__", "")):
                return self._function(obj, records)
            if checked := (obj.__kwdefaults__ or {}).get("__beartype_func"):
                return Shape("checked by beartype", [checked])
            plain = vars(obj).get("_torchdynamo_orig_callable")
            return plain and Shape("compiled by torch", [plain])
        if is_view(obj):
            return self._view(obj)
        if is_parallel_numba_ufunc(obj):
            homes = [
                each for each in user_modules() if id(obj) in map(id, attributes(each).values())
            ]
            sources = self._imported([Import(each.__name__) for each in homes], None)
            return Shape("numba ufunc", [obj.__name__, obj.types, *sources])
        return library_shape(obj)

    def _view(self, view: Any) -> Shape | None:
        if (whole := writable_memmap(view)) is not None:
            self._memmaps[os.path.realpath(whole.filename)] = whole
            return memmap_shape(view, whole)
        # A stored closure's view shows today's content, and must not pass for today's view.
        return Shape("outdated", [value_shape(view)]) if is_outdated(view) else None

    def _note_origin(self, obj: Any) -> None:
        """Record the type, module or shared library that `obj` comes from."""
        kind: Any = type(obj)
        self._types[id(kind)] = kind
        if kind is FunctionType:
            self._modules.add(obj.__module__)
        elif issubclass(kind, type):
            self._types[id(obj)] = obj
        elif issubclass(kind, ModuleType):
            self._modules.add(attributes(obj).get("__name__"))
        elif rule_for(kind) and (path := shared_library(obj)):
            self._shared_libraries.add(path)
        elif callable(obj):
            self._callables[id(obj)] = obj
            self._modules.add(_module_name(obj))

    def _note_file(self, namespace: dict[str, Any]) -> None:
        name = namespace.get("__name__")
        if name != "__main__" and (path := user_file(sys.modules.get(str(name)))):
            self.files.add(path)

    def _function(self, fn: FunctionType, ignored: Collection[str] = ()) -> Shape:
        if is_library_export(fn):
            return Shape("library", [qualified_name(fn)])
        code, namespace = fn.__code__, fn.__globals__
        cells: dict[str, CellType] = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        if namespace is vars(functools):
            cells.pop("cache_token", None)  # singledispatch's note of the ABC caches' age
        members = without(vars(fn), *ignored) if ignored else vars(fn)
        captured = [fn.__name__, fn.__defaults__, fn.__kwdefaults__, members, cells]
        if is_library(namespace):  # such as a decorator's wrapper around the user's function
            self._modules.add(namespace["__name__"])
            return Shape("library closure", [namespace["__name__"], code.co_qualname, *captured])
        self._note_file(namespace)
        if mentions_subclasses(code):
            self._listers.append(fn)
        reached = list(self._reached(code, namespace))
        if any("get_type_hints" in path for path in read(code).paths):
            values = globals_read(fn).values()
            reached += self._in_hints([v for v in values if type(v) is FunctionType], namespace)
        return Shape("function", [code, fn.__doc__, _annotations(fn), *captured, *reached])

    def _in_hints(self, owners: list[Any], namespace: dict[str, Any]) -> list[object]:
        """List the globals that the text annotations of classes or functions name."""
        hints = [hint for each in owners for hint in (_annotations(each) or {}).values()]
        names = {} if self._is_legacy else globals_in_hints(hints, namespace)
        self.differs_from_legacy |= bool(names)
        return [(name, self._binding(namespace, name)) for name in names]

    def _reached(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
        """Yield the globals that the code reads and the user's modules that it imports."""
        summary = read(code)
        in_text = [] if self._is_legacy else globals_in_text(code, namespace)
        self.differs_from_legacy |= bool(in_text)
        for path in sorted(summary.paths.union(zip(in_text))):
            if path[0] in namespace:
                yield path, self._follow(namespace, path)
            elif path[0] in _READS_ANY_GLOBAL and namespace.get("__name__") != "__main__":
                # A script's function travels with only the globals that it names.
                yield self._whole_module(namespace)
        yield from self._imported(summary.imports, namespace.get("__package__"))
        for statement in sorted(summary.imports):
            if statement.module == "__main__":
                script = attributes(sys.modules["__main__"])
                yield [self._binding(script, name) for name in code.co_names if name in script]

    def _follow(self, namespace: dict[str, Any], path: tuple[str, ...]) -> object:
        """Resolve `module.submodule.name`, so that the rest of the module does not count."""
        name = path[0]
        for attribute in path[1:]:
            value = self._resolved(namespace[name])
            if not _is_user_module(value):
                break
            self._import_lazy_submodules(attributes(value), attribute)
            if attribute not in attributes(value):
                break
            namespace, name = attributes(value), attribute
        return self._binding(namespace, name)

    def _resolved(self, value: Any) -> Any:
        """Resolve a name that `lazy import` has bound. Any other value is returned as it is."""
        if type(value) is not _LazyImport or self._is_legacy:
            return value
        self.differs_from_legacy = True
        try:
            return value.resolve()
        except Exception:  # The task may never use it.
            return repr(value)

    def _import_lazy_submodules(self, package: dict[str, Any], only: str | None = None) -> None:
        """Import the submodules that `lazy import a.b` has not yet added to the package `a`."""
        for name in [] if self._is_legacy else sorted(getattr(sys, "lazy_modules", ())):
            parent, _, child = name.rpartition(".")
            if parent == package.get("__name__") and only in (None, child) and child not in package:
                self.differs_from_legacy = True
                with contextlib.suppress(Exception):
                    importlib.import_module(name)

    def _binding(self, namespace: dict[str, Any], name: str) -> object:
        """Wrap a global's value in a named shape, so that a change is reported by that name."""
        self._note_file(namespace)
        value = self._resolved(namespace[name])
        if issubclass(type(value), type | ModuleType) or (value is self._root and callable(value)):
            return value
        part = _part_name("value", namespace.get("__name__"), name)
        if type(value) is FunctionType or (callable(value) and "__wrapped__" in attributes(value)):
            own_name = getattr(value, "__qualname__", "")
            if own_name.isidentifier():
                part = _part_name("function", value.__module__, own_name)
            else:
                part = _part_name("function", namespace.get("__name__"), name)
        return self._bindings.setdefault((part, id(value)), Shape("global", [value], part))

    def _whole_module(self, namespace: dict[str, Any]) -> Shape:
        self._import_lazy_submodules(namespace)
        names = sorted(name for name in namespace if not _is_module_bookkeeping(name))
        members = [(name, self._binding(namespace, name)) for name in names]
        return Shape("user module", [namespace.get("__name__"), *members])

    def _imported(
        self, statements: Collection[Import], package: str | None
    ) -> list["_ImportedModule"]:
        self._modules.update(each.module for each in statements if not each.level)
        specs = {
            name: spec
            for statement in statements
            if statement.module != "__main__"
            for name, spec in imported_modules(statement, package)
        }
        return [
            self._sources.setdefault(name, _ImportedModule(name, specs[name]))
            for name in sorted(specs)
        ]

    def _source(self, source: "_ImportedModule") -> Shape:
        self.files.add(str(source.spec.origin))
        content = module_content(source.spec)
        statements = read(content).imports if isinstance(content, CodeType) else ()
        is_package = source.spec.submodule_search_locations is not None
        package = source.name if is_package else source.name.rpartition(".")[0]
        imported = self._imported(statements, package)
        return Shape("source", [content, *imported], f"module {source.name}")


class _ImportedModule:
    """A module that a function imports as it runs. Its file counts, loaded or not."""

    def __init__(self, name: str, spec: ModuleSpec) -> None:
        self.name = name
        self.spec = spec


def _class(cls: type, revised: dict[str, Any]) -> Shape:
    is_native = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
    if is_native or is_library_export(cls):
        return Shape("library", [qualified_name(cls)])
    members = {name: value for name, value in vars(cls).items() if name not in _INCIDENTAL_MEMBERS}
    members |= revised
    if "__dataclass_fields__" in members and str(cls.__doc__).startswith(f"{cls.__name__}("):
        members.pop("__doc__", None)  # generated from the defaults' reprs, addresses and all
    # Methods may move. The order of other attributes can be that of fields or columns.
    methods = sorted(name for name, value in members.items() if type(value) is FunctionType)
    members |= {name: members.pop(name) for name in methods}
    children = [qualified_name(cls), type(cls), cls.__bases__, _annotations(cls), members]
    return Shape("class", children, _part_name("class", cls.__module__, cls.__qualname__))


def _annotations(owner: type | FunctionType) -> dict[str, Any] | None:
    try:
        return inspect.get_annotations(owner)
    except Exception:  # from Python 3.14 they are evaluated here, and may name what is undefined
        return None


@functools.lru_cache(maxsize=256)
def _is_data_type(kind: Any) -> bool:
    """Whether no instance can be a module, lie in a file, or have a rule of its own."""
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return not (issubclass(kind, ModuleType) or rule_for(kind) or "numpy" in packages)


def _module_name(obj: object) -> str | None:
    try:
        name = object.__getattribute__(obj, "__module__")  # not getattr, which would wake a proxy
    except Exception:
        return None
    return name if isinstance(name, str) else None


def _is_installed(definition: Any) -> bool:
    """Whether a callable belongs to a library, although the user's module has a name for it."""
    if isinstance(definition, type):
        return is_library_export(definition)
    return is_library(attributes(sys.modules.get(_module_name(definition) or "")))


def _is_user_module(obj: object) -> bool:
    return issubclass(type(obj), ModuleType) and not is_library(attributes(obj))


def _is_module_bookkeeping(name: str) -> bool:
    return name[:2] == name[-2:] == "__" and name not in ("__all__", "__getattr__", "__version__")


def _part_name(kind: str, module: str | None, name: str) -> str:
    """Name a part of a fingerprint. Our own functions keep their names wherever they move."""
    if module is None or module == "__main__":
        return f"{kind} {name}"
    return f"{kind} {fingerprint_name(module, name) or f'{module}.{name}'}"
