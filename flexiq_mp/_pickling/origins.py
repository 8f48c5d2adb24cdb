"""Tells the user's own modules from the standard library and installed packages."""

import functools
import os
import sys
from types import ModuleType
from typing import Any, cast

from flexiq_mp._platform import LIBRARY_FOLDERS, PACKAGE_FOLDER

CachedFunction = type(functools.cache(len))

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_NOT_THE_USERS = tuple(map(os.path.normcase, (*LIBRARY_FOLDERS, PACKAGE_FOLDER)))


@functools.cache
def is_user_file(path: str) -> bool:
    path = os.path.normcase(path)
    if path.startswith(_NOT_THE_USERS):
        return False
    return _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def attributes(obj: object) -> dict[str, Any]:
    """Read an object's `__dict__` without triggering a lazy module or a proxy."""
    try:
        return cast("dict[str, Any]", object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        return {}


def user_file(module: object) -> str | None:
    """Return the file of a module that the user may edit, or None for any other module."""
    if not issubclass(type(module), ModuleType):
        return None
    # Not getattr: that would make a lazy module load itself.
    path = object.__getattribute__(module, "__dict__").get("__file__")
    return path if isinstance(path, str) and is_user_file(path) else None


def user_modules() -> list[ModuleType]:
    return _user_modules(len(sys.modules))


@functools.lru_cache(1)
def _user_modules(module_count: int) -> list[ModuleType]:
    """List the user's loaded modules. That takes milliseconds, so it is cached by their count."""
    return [module for module in list(sys.modules.values()) if user_file(module)]


def is_user_module(name: str | None) -> bool:
    return name == "__main__" or user_file(sys.modules.get(name or "")) is not None
