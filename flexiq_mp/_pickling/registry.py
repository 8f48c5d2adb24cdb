"""Keeps what one serializer knows by name: definitions, and the globals of code sent by value.

A definition is a payload that builds a class, function, cached function or sentinel that
cannot be imported. Its name is `module:qualname`, with `#2`, `#3`, ... for further ones of that
name in a run. A class also has a random token, which stands for its identity in any process.
"""

from __future__ import annotations

import builtins
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.shared_arrays import SharedArrays
from flexiq_mp.errors import SerializationError

Stored = Callable[[str], Payload | None]
Namespace = dict[str, Any]
MAIN = "__main__"
SCRIPT_MODULES = (MAIN, "__mp_main__")  # the second in a child that `multiprocessing` spawned


class Identity(NamedTuple):
    """The identity of a class across processes."""

    token: str
    live_name: str | None  # where the process that defined the class could look it up


identities: WeakKeyDictionary[type, Identity] = WeakKeyDictionary()
originals: WeakValueDictionary[str, type] = WeakValueDictionary()


def look_up(module: str | None, qualname: str) -> Any:
    """Find an object by name in a module that is already loaded, or return None."""
    found: Any = sys.modules.get(module or "")
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found


def name_of(obj: Any) -> str:
    return f"{obj.__module__}:{obj.__qualname__}"


def is_live(obj: Any) -> bool:
    """Whether the module and qualified name of `obj` lead to this very object now."""
    return look_up(obj.__module__, obj.__qualname__) is obj


def live(name: str) -> Any:
    """Return what the definition's name `module:qualname` means in this process, or None."""
    found = look_up(*name.split(":", 1))
    is_match = type(found) is object or (hasattr(found, "__qualname__") and name_of(found) == name)
    return found if is_match else None


def identify(cls: type, *, is_worker: bool) -> Identity:
    """Give a class's identity, creating it on first use."""
    if cls not in identities:
        live_name = name_of(cls) if not is_worker and is_live(cls) else None
        identities.setdefault(cls, Identity(os.urandom(8).hex(), live_name))
    if not is_worker:
        originals.setdefault(identities[cls].token, cls)
    return identities[cls]


def numbered(name: str, first: int = 1) -> Iterator[str]:
    """Yield `name`, `name#2`, `name#3` and so on, starting at number `first`."""
    return (name if number == 1 else f"{name}#{number}" for number in count(first))


class DefinitionRegistry:
    """The state that all picklers and unpicklers of one run share in one process.

    `stored` fetches a definition by name. `initialized` is what a worker's initializer left, and is
    None in the caller. Any thread may pickle or unpickle, and takes `lock` to add or load a
    definition.
    """

    def __init__(self, stored: Stored, initialized: Mapping[str, object] | None) -> None:
        self.stored = stored
        self.is_worker = initialized is not None
        self.is_durable = False  # whether the run's store is, so that payloads need checksums
        self.block_bytes = 128 << 10  # so that a block's objects stay in the CPU's cache
        self.blob_folder = ""  # a `Store.blob_folder`, in which to write large blocks
        self.lock = threading.RLock()
        self.named: dict[str, Any] = {}
        # By id, with the object to keep its id taken: what the other side has a definition of.
        self.references: dict[int, tuple[object, str, str | None]] = {}
        self.pending: dict[str, Payload] = {}  # definitions that are not stored yet
        self.user_code: dict[str, object] = {}  # found in items, to be fingerprinted
        self.sources: dict[str, dict[int, str]] = {}  # shipped lines, by file and number
        self.unfilled: set[int] = set()  # ids of new classes and forms that await their state
        self.type_forms: dict[str, Any] = {}  # by token
        self.type_form_globals: dict[int, Namespace] = {}  # by id, until the form is filled
        self.lists_subclasses = False  # whether any pickled code uses `__subclasses__`
        self.lookups: dict[tuple[str, Any], Namespace] = {}  # by namespace key and `Lookup`
        self.unsearched: list[object] = []  # pickled code whose texts may name globals
        self.has_placeholders = False  # see `unsent_globals`
        self.item_globals = 0  # how many definitions of them were made or loaded
        self.loading: list[str] = []  # definitions, outermost first
        self.built: set[str] = set()  # definitions that are loaded but for their globals
        self.deferred: list[str] = []  # definitions to load again once the outermost is built
        self.streams: Any = None  # its serializer's `generators.Streams`
        self.captured: Any = None  # the caller's `CapturedItems`, in a map
        self.captured_tables: dict[str, dict[int, Any]] = {}  # loaded ones, by name and number
        self.compared: dict[int, tuple[Any, Any]] = {}  # with those, while a block is loaded
        self.shared_arrays: SharedArrays | None = None
        # By id, what every `ValuePickler` has learned of types and of importable code.
        self.value_reducers: dict[int, tuple[type, Any]] = {}
        self.value_imports: dict[int, object] = {}
        # While a world is being taken: the code and modules that were pickled, and the variables
        # of the objects that went by reference.
        self.met: list[Any] | None = None
        self.homes: dict[type, dict[int, tuple[str, str]]] = {}  # see `module_objects`
        self.resources: dict[int, tuple[str, str]] = {}
        self.cache_locks: set[int] = set()  # by id, those that arrive as new locks
        self.picklable: dict[int, bool] = {}
        self.keep: list[object] = []  # objects that must live as long as the run
        self.mapped: dict[str, int] = {}  # loaded memmaps of mode "r+": their times when pickled
        self.needs_gc = False  # whether a large value, a cache or a memmap was loaded
        self.module = ModuleType(MAIN)
        self.namespaces: dict[str, Namespace] = {}
        self._keys: dict[int, tuple[Namespace, str]] = {}
        self._copies: WeakValueDictionary[str, type] | None = None
        self._noted: set[object] = set()
        # By namespace key or class token; a class itself is under the name "".
        self.initialized: dict[str, Namespace] = {}
        for path, value in (initialized or {}).items():
            owner, _, name = path.rpartition(":")
            self.initialized.setdefault(owner or MAIN, {})[name] = value
        if self.is_worker:
            self.namespace(MAIN, MAIN)

    @property
    def copies(self) -> WeakValueDictionary[str, type]:
        """The classes that were built here, by token."""
        if self._copies is None:  # most runs have none, and a serializer must be cheap
            self._copies = WeakValueDictionary()
        return self._copies

    def definition(self, name: str) -> Payload:
        payload = self.stored(name)
        if payload is None:
            raise SerializationError(f"{name} is not defined here, and the run has no copy of it")
        return payload

    def namespace(self, key: str, module_name: object) -> Namespace:
        """Give the globals that stand in here for the sender's namespace `key`."""
        if key not in self.namespaces:
            namespace = vars(self.module) if key == MAIN else {"__name__": module_name}
            namespace.update(self.initialized.get(key, ()), __builtins__=vars(builtins))
            self.namespaces[key] = namespace
            self._keys[id(namespace)] = namespace, key
        return self.namespaces[key]

    def namespace_key(self, function: FunctionType) -> str:
        """Name a function's globals: by their module, or uniquely for code run by `exec`."""
        namespace = function.__globals__
        if id(namespace) not in self._keys:
            key = str(namespace.get("__name__"))
            if key == SCRIPT_MODULES[1]:  # Its module holds only a copy of the script's globals.
                return MAIN
            if getattr(sys.modules.get(key), "__dict__", None) is namespace:
                return key
            with self.lock:
                keys = numbered(f"{key} in {function.__code__.co_filename}")
                key = next(key for key in keys if key not in self.namespaces)
                self.namespaces[key] = namespace
                self._keys[id(namespace)] = namespace, key
        return self._keys[id(namespace)][1]

    def meet(self, obj: object) -> None:
        """Add `obj` to `met`, if anyone is collecting what was pickled."""
        if self.met is not None:
            self.met.append(obj)

    def note_user_code(self, obj: Any) -> None:
        # Many closures share one code object, and are one piece of code.
        mark = id(getattr(obj, "__code__", obj))
        if mark not in self._noted:
            self._noted.add(mark)
            name = next(name for name in numbered(name_of(obj)) if name not in self.user_code)
            self.user_code[name] = obj

    def free_name(self, obj: object, name: str) -> str:
        """Choose a name for a new definition. The plain name is kept for the live object."""
        current = live(name)
        names = numbered(name, 1 if current is None or current is obj else 2)
        return next(name for name in names if self.named.get(name, obj) is obj)

    def register(self, name: str, obj: object, token: str | None = None) -> None:
        self.named[name] = obj
        self.references.setdefault(id(obj), (obj, name, token))

    def forget_all_but(self, kept: int) -> None:
        """Drop the names after the first `kept`, which may lean on a definition that failed."""
        for name in list(self.named)[kept:]:
            obj = self.named.pop(name)
            self.references.pop(id(obj), None)
            self.pending.pop(name, None)
            self.built.discard(name)
            if isinstance(obj, type) and obj in identities:
                self.copies.pop(identities[obj].token, None)

    def find_live(self, name: str | None, token: str | None) -> Any:
        """Find the caller's own object for a name or token. A worker has none."""
        if self.is_worker:
            return None
        found = live(name) if name else None
        return originals.get(token or "") if found is None else found
