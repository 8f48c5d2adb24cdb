"""Finds the function that `FILE.py:FUNC` or `MODULE:FUNC` names."""

from __future__ import annotations

import importlib
import operator
import os
import sys
import traceback
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from flexiq_mp.errors import OptionError

# Not `__main__`, whose block must not run, and not the file's name, which may be a library's.
_SCRIPT = "__script__"


def load_function(reference: str) -> Callable[..., Any]:
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise OptionError(f"name the function as FILE.py:FUNC or MODULE:FUNC, not {reference!r}")
    module = _load(home)
    try:
        function: Callable[..., Any] = operator.attrgetter(name)(module)
    except AttributeError:
        raise OptionError(f"{home} has no function {name!r}{_alternatives(module)}") from None
    if not callable(function):
        raise OptionError(f"{reference} is a {type(function).__name__}, not a function")
    return function


def _load(home: str) -> ModuleType:
    is_file = home.endswith(".py") or bool(os.path.dirname(home))
    if is_file and not os.path.isfile(home):
        raise OptionError(f"there is no file {home}")
    sys.argv = [home]  # Ours would confuse a script that reads them, here or in a worker.
    try:
        return _run_file(os.path.realpath(home)) if is_file else _import(home)
    except (Exception, SystemExit) as error:
        raise OptionError(f"cannot load {home}: {_users_traceback(error)}") from None


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _run_file(path: str) -> ModuleType:
    """As a script: it runs once, here, and its functions travel to the workers by value."""
    folder, name = os.path.split(path)
    would_shadow = name.removesuffix(".py") in sys.stdlib_module_names  # such as csv.py
    sys.path.insert(len(sys.path) if would_shadow else 0, folder)
    module = sys.modules[_SCRIPT] = ModuleType(_SCRIPT)
    module.__file__ = path
    cloudpickle.register_pickle_by_value(module)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(module))
    return module


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    machinery = (__file__, importlib.__file__, "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(machinery)]
    text = "".join(report.format()).rstrip()
    return f"\n{text}" if "\n" in text else text


def _alternatives(module: ModuleType) -> str:
    names = [
        name
        for name, value in vars(module).items()
        if isinstance(value, FunctionType) and value.__module__ == module.__name__
    ]
    return f"; it has {', '.join(names[:20])}" if names else ""
