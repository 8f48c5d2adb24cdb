"""Reads and writes one module's settings, and tells which are not at their defaults."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

Options = dict[str, Any]
UNSET = object()


class Option(NamedTuple):
    """One setting. Both functions take the library's module first."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    default: Any = UNSET  # without one, it is always sent


class Settings:
    """The settings of one module.

    `users` are the packages whose results depend on them: they count in the fingerprint of a task
    that reaches one of these. `"*"` is any task.
    """

    def __init__(
        self,
        module: str,
        read: Callable[[Any], Options],
        write: Callable[[Any, str, Any], object],
        defaults: Callable[[Any], Mapping[str, Any]],
        users: str = "",
        peek: Callable[[Any], object] | None = None,
    ) -> None:
        self.module = module
        self.users = frozenset(users.split())
        self._read, self._write, self._defaults = read, write, defaults
        self._peek = peek or read  # any value that differs when an option does
        self._latest: tuple[object, Options] = UNSET, {}
        self._applied: Options = {}

    @classmethod
    def of(
        cls,
        module: str,
        options: Mapping[str, Option],
        users: str = "",
        peek: Callable[[Any], object] | None = None,
    ) -> Settings:
        defaults = {name: option.default for name, option in options.items()}
        return cls(
            module,
            lambda library: {name: option.read(library) for name, option in options.items()},
            lambda library, name, value: options[name].write(library, value),
            lambda _: defaults,
            users,
            peek,
        )

    def changes(self) -> Options | None:
        """The options that are not at their defaults, or None if the library is not loaded.

        While nothing changes, this is the same object.
        """
        library = sys.modules.get(self.module)
        if library is None:
            return None
        try:
            state, (known, changes) = self._peek(library), self._latest
            if not is_equal(state, known):
                defaults = self._defaults(library)
                changes = {
                    name: _copy(value)
                    for name, value in self._read(library).items()
                    if not is_equal(value, defaults.get(name, UNSET))
                }
                self._latest = _copy(state), changes
        except AttributeError:  # It is still being imported, or is another module of that name.
            return None
        return changes

    def apply(self, wanted: Options) -> None:
        """Set these options, and put all others back to their defaults."""
        # polars shows a changed environment at once, but acts on it only when it is told.
        now, before = self.changes(), self._applied
        if now is None or (is_equal(now, wanted) and is_equal(before, wanted)):
            return
        library, self._applied = sys.modules[self.module], wanted
        defaults = self._defaults(library)
        for name in {**before, **now, **wanted}:
            value = wanted.get(name, defaults.get(name, UNSET))
            is_set = all(is_equal(each.get(name, UNSET), value) for each in (now, before))
            if value is not UNSET and not is_set:
                self._write(library, name, _copy(value))


def is_equal(one: object, other: object) -> bool:
    """Whether two values are equal. Those that cannot be compared are not."""
    try:
        return one is other or bool(one == other)
    except Exception:  # such as an array's
        return False


def _copy(value: Any) -> Any:
    """A copy of the dicts and lists in a value, which users change in place."""
    if type(value) is dict:
        return {key: _copy(each) for key, each in value.items()}
    return value.copy() if type(value) is list else value


def attribute(path: str, default: Any = UNSET) -> Option:
    """An option that is an attribute, such as `mp.prec`. Some versions may lack it."""
    owner, _, name = path.rpartition(".")
    find: Callable[[Any], Any] = attrgetter(owner) if owner else lambda library: library
    return Option(
        lambda library: getattr(find(library), name, default),
        lambda library, value: setattr(find(library), name, value),
        default,
    )


def accessors(getter: str, setter: str, default: Any = UNSET) -> Option:
    """An option with a function that gets it and one that sets it. Some versions may lack them."""
    get, put = attrgetter(getter), attrgetter(setter)

    def read(library: Any) -> Any:
        try:
            return get(library)()
        except AttributeError:
            return default

    return Option(read, lambda library, value: put(library)(value), default)
