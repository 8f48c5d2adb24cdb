"""The settings of the interpreter and the standard library."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from flexiq_mp._world.settings.options import UNSET, Option, Options, Settings, accessors, attribute


class _NamedCategory(type):
    """A warning class known by name, so that a filter does not import the class's library."""

    def __subclasscheck__(cls, other: type) -> bool:
        return _class_name(cls) in map(_class_name, other.__mro__)


def _class_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


@functools.cache
def _category(module: str, qualname: str) -> Any:
    if module == "builtins" and (builtin := getattr(sys.modules[module], qualname, None)):
        return builtin
    return _NamedCategory(qualname, (Warning,), {"__module__": module})


def _read_filters(warnings: Any) -> Options:
    def names(category: Any) -> Iterable[tuple[str, str]]:
        return map(_class_name, category if isinstance(category, tuple) else [category])

    return {
        "filters": [
            (action, message, name, *rest)
            for action, message, category, *rest in warnings.filters
            for name in names(category)
        ]
    }


def _write_filters(warnings: Any, _: str, filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters += [
        (action, message, _category(*name), *rest) for action, message, name, *rest in filters
    ]


def _decimal_options(context: Callable[[Any], Any], label: str) -> dict[str, Option]:
    def field(name: str, default: object) -> Option:
        return Option(
            lambda decimal: getattr(context(decimal), name),
            lambda decimal, value: setattr(context(decimal), name, value),
            default,
        )

    def write_traps(decimal: Any, names: list[str]) -> None:
        context(decimal).traps = {each: each.__name__ in names for each in context(decimal).traps}

    defaults = {"prec": 28, "rounding": "ROUND_HALF_EVEN", "Emin": -999_999, "Emax": 999_999}
    defaults |= {"capitals": 1, "clamp": 0}
    traps = Option(
        lambda decimal: sorted(each.__name__ for each, on in context(decimal).traps.items() if on),
        write_traps,
        ["DivisionByZero", "InvalidOperation", "Overflow"],
    )
    options = {name: field(name, default) for name, default in defaults.items()} | {"traps": traps}
    return {label + name: option for name, option in options.items()}


_DECIMAL = _decimal_options(lambda decimal: decimal.getcontext(), "")
_DECIMAL |= _decimal_options(attrgetter("DefaultContext"), "DefaultContext.")


def _peek_decimal(decimal: Any) -> object:
    return repr(decimal.getcontext()), repr(decimal.DefaultContext)


def _locale_option(category: str, default: Any = "C") -> Option:
    return Option(
        lambda locale: locale.setlocale(getattr(locale, category)),
        lambda locale, value: locale.setlocale(getattr(locale, category), value),
        default,
    )


_DIALECT_FIELDS = (
    *("delimiter", "quotechar", "escapechar", "doublequote"),
    *("skipinitialspace", "lineterminator", "quoting", "strict"),
)


def _read_dialects(csv: Any) -> dict[str, Options]:
    return {
        name: {field: getattr(csv.get_dialect(name), field) for field in _DIALECT_FIELDS}
        for name in csv.list_dialects()
        if name not in ("excel", "excel-tab", "unix")
    }


def _write_dialects(csv: Any, dialects: dict[str, Options]) -> None:
    for name in _read_dialects(csv):
        csv.unregister_dialect(name)
    for name, fields in dialects.items():
        csv.register_dialect(name, **fields)


def _read_prefixes(tree: Any) -> dict[str, str]:
    standard = "xml", "html", "rdf", "wsdl", "xs", "xsi", "dc"
    return {uri: prefix for uri, prefix in tree._namespace_map.items() if prefix not in standard}


def _write_prefixes(tree: Any, prefixes: dict[str, str]) -> None:
    for uri in _read_prefixes(tree):
        del tree._namespace_map[uri]
    tree._namespace_map.update(prefixes)


def _sqlite_option(table: str, register: Callable[[Any, Any, Any], object]) -> Option:
    def read(sqlite3: Any) -> dict[Any, Any]:
        entries = getattr(sqlite3, table).items()
        return {k: v for k, v in entries if getattr(v, "__module__", "") != "sqlite3.dbapi2"}

    def write(sqlite3: Any, entries: dict[Any, Any]) -> None:
        for key in read(sqlite3):
            del getattr(sqlite3, table)[key]
            if key in (replaced := _sqlite_defaults.get(table, {})):
                register(sqlite3, key, replaced[key])
        _sqlite_defaults.setdefault(table, dict(getattr(sqlite3, table)))
        for key, function in entries.items():
            register(sqlite3, key, function)

    return Option(read, write, {})


_sqlite_defaults: dict[str, dict[Any, Any]] = {}
_SQLITE = {
    "adapters": _sqlite_option("adapters", lambda s, key, each: s.register_adapter(key[0], each)),
    "converters": _sqlite_option(
        "converters", lambda s, key, each: s.register_converter(key, each)
    ),
}

_umask = 0o077


def _read_umask(_: object) -> int:
    # It can be read only by setting it. To set the last one seen disturbs no other thread.
    global _umask
    if (found := os.umask(_umask)) != _umask:
        os.umask(found)
        _umask = found
    return found


# Stored with the run. The keys are part of the store's format.
TABLE = {
    "interpreter": Settings.of(
        "sys",
        {
            "recursion limit": accessors("getrecursionlimit", "setrecursionlimit", 1000),
            "digits of an int": accessors("get_int_max_str_digits", "set_int_max_str_digits", 4300),
            "switch interval": accessors("getswitchinterval", "setswitchinterval", 0.005),
        },
        peek=lambda s: (s.getrecursionlimit(), s.get_int_max_str_digits(), s.getswitchinterval()),
    ),
    "warnings": Settings(
        "warnings", _read_filters, _write_filters, lambda _: {}, peek=attrgetter("filters")
    ),
    "decimal": Settings(
        "decimal",
        lambda decimal: {name: option.read(decimal) for name, option in _DECIMAL.items()},
        lambda decimal, name, value: _DECIMAL[name].write(decimal, value),
        lambda _: {name: option.default for name, option in _DECIMAL.items()},
        "decimal _decimal _pydecimal",
        _peek_decimal,
    ),
    "locale": Settings.of(
        "locale",
        {n: _locale_option(n) for n in ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")},
        "*",
        lambda locale: locale.setlocale(locale.LC_ALL),
    ),
    "csv": Settings.of(
        "csv",
        {
            "field size limit": accessors("field_size_limit", "field_size_limit", 131_072),
            "dialects": Option(_read_dialects, _write_dialects, {}),
        },
        "csv _csv",
    ),
    "calendar": Settings.of(
        "calendar", {"first weekday": accessors("firstweekday", "setfirstweekday", 0)}, "calendar"
    ),
    "socket": Settings.of(
        "socket", {"timeout": accessors("getdefaulttimeout", "setdefaulttimeout", None)}
    ),
    "sqlite3": Settings.of("sqlite3", _SQLITE, "sqlite3 sqlalchemy"),
    "ElementTree": Settings.of(
        "xml.etree.ElementTree", {"prefixes": Option(_read_prefixes, _write_prefixes, {})}, "xml"
    ),
}

# Facts of this process and machine. They go to local workers only, and are never stored.
LOCAL_TABLE = {
    "process": Settings.of(
        "sys",
        {
            "argv": attribute("argv", ["-c"]),
            "umask": Option(_read_umask, lambda _, v: os.umask(v)),
        },
    ),
    "text encoding": Settings.of("_locale", {"LC_CTYPE": _locale_option("LC_CTYPE", UNSET)}),
    "tempfile": Settings.of("tempfile", {"tempdir": attribute("tempdir", None)}),
    "zoneinfo": Settings.of(
        "zoneinfo", {"path": Option(attrgetter("TZPATH"), lambda z, v: z.reset_tzpath(v))}
    ),
    "multiprocessing": Settings.of(
        "multiprocessing",
        {
            # A manager's proxy needs it to connect.
            "authkey": Option(
                lambda mp: bytes(mp.current_process().authkey),
                lambda mp, key: setattr(mp.current_process(), "authkey", key),
            ),
            "start method": Option(
                lambda mp: mp.get_start_method(allow_none=True),
                lambda mp, method: mp.set_start_method(method, force=True),
                None,
            ),
        },
    ),
}

# These act on code that never imports them, so a worker imports them to set them.
IMPORTED_TO_SET = ("locale", "socket")
