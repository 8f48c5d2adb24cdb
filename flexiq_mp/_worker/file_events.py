"""Turns Python's audit events into reads and writes of files, for the task that is running.

The hook is installed by the first run that has a `run_id`, or by the initializer of an executor
without workers, and cannot be removed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from _thread import get_ident
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from flexiq_mp import _platform, _worker
from flexiq_mp._model.options import StrPath, checked_path
from flexiq_mp._pickling.origins import is_user_file, user_file, user_modules
from flexiq_mp.stored import public

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ANY_THREAD = 0
_INITIALIZER = "flexiq_mp._pickling.initializer"
_CALLERS_OF_USERS = (
    _INITIALIZER,
    *(f"flexiq_mp._worker.{name}" for name in ("inline_initializer", "item_loop", "main")),
)
_OUR_FILE_USERS = tuple(
    os.path.join(_platform.PACKAGE_FOLDER, os.path.normpath(name))
    for name in ("_platform", "_store", "_runs", "_pickling/memmaps", "_pickling/error_records")
)
# These list the folders on `sys.path`, and read the source of modules.
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "pkg_resources")
_SOURCE_READERS = (*_IMPORT_SYSTEM, "tokenize", "linecache")
_CACHE_FOLDERS = f"{os.sep}.cache{os.sep}", "/Library/Caches/", "\\cache\\"
_PACKAGES = f"-packages{os.sep}"


class Listener(Protocol):
    """The receiver of a task's uses of files. Each path is as the task spelled it."""

    def on_read(self, path: str) -> None: ...

    def on_list(self, path: str) -> None: ...

    def on_write(self, path: str, appends: bool = False, removes: bool = False) -> None: ...

    def on_spawn(self, words: list[str]) -> None:
        """Learn that code which raises no events may write, perhaps to one of these paths."""

    def on_chdir(self) -> None: ...

    def on_dependency(self, path: str) -> None: ...


_listeners: dict[int, Listener] = {}  # by thread, since the caller's other threads run no task


@public
def depends_on(path: StrPath) -> None:
    """Declare that the running item's result depends on a file or folder.

    In a run with a `run_id`, the item then runs again when that changes. Use it for a file that
    the item does not name, or that only native code or another program opens. Anywhere else it
    does nothing.

    Example:
        import pathlib

        import flexiq_mp as fq

        def size_of(number):
            path = pathlib.Path(f"part-{number}.txt")
            fq.depends_on(path)
            return path.stat().st_size

        pathlib.Path("part-1.txt").write_text("one")
        sizes = fq.map(size_of, [1], run_id="part-sizes")
    """
    spelled = checked_path("path", path)
    if listener := current_listener():
        listener.on_dependency(spelled)


def current_listener() -> Listener | None:
    return _listeners.get(_ANY_THREAD) or _listeners.get(get_ident())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Pass events to the listener: in a worker those of all threads, otherwise of this one."""
    _install()
    thread = _ANY_THREAD if _worker.is_this_process else get_ident()
    outer = _listeners.get(thread)
    _listeners[thread] = listener
    try:
        yield
    finally:
        _listeners.pop(thread, None)
        if outer:
            _listeners[thread] = outer


class Origin(NamedTuple):
    """The code on whose behalf a file is used."""

    frames: list[FrameType]  # the user's, innermost first
    is_initializer: bool


def origin_of(path: str, *, is_listing: bool = False) -> Origin | None:
    """Return who uses a file now, or None if it is Python's, a library's or our own business."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _hook.__code__:
        frame = frame.f_back
    is_source = path.endswith((".py", ".pyc"))
    if is_source and path in (os.path.normcase(user_file(each) or "") for each in user_modules()):
        return None
    users: list[FrameType] = []
    module = ""
    while frame and (frame := frame.f_back):
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if is_user_file(code.co_filename) and not code.co_filename.startswith("<frozen "):
            users.append(frame)
        elif module in _CALLERS_OF_USERS:
            break
        elif not users and (
            code.co_name == "<module>"  # A library is being imported.
            or code.co_filename.startswith(_OUR_FILE_USERS)
            or code.co_name.startswith("_rmtree")  # Its paths are relative to descriptors.
            or (is_listing and module.startswith(_IMPORT_SYSTEM))
            or (is_source and module.startswith(_SOURCE_READERS))
            or (_PACKAGES in code.co_filename and _is_in_cache(path, module))
        ):
            return None
    return Origin(users, module == _INITIALIZER)


def assigns_globals(code: CodeType) -> bool:
    import opcode

    return opcode.opmap["STORE_GLOBAL"] in code.co_code[::2]


def _is_in_cache(path: str, module: str) -> bool:
    return not module.startswith("flexiq_mp.") and any(name in path for name in _CACHE_FOLDERS)


@functools.cache
def _install() -> None:
    _platform.at_fork(after_in_child=_listeners.clear)
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS and (listener := current_listener()):
        try:
            _HANDLERS[event](listener, *arguments)
        except (TypeError, ValueError, OSError):  # A descriptor, or a path that the call refuses.
            return


def _on_open(listener: Listener, path: Any, mode: object, flags: int) -> None:
    if type(path) is not str:
        path = os.fsdecode(path)
    if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        listener.on_read(path)
    if flags & _WRITING:
        listener.on_write(path, appends=bool(flags & os.O_APPEND))


def _on_list(listener: Listener, path: Any) -> None:
    listener.on_list("." if path is None else os.fsdecode(path))


def _on_change(listener: Listener, path: Any, *_: object) -> None:
    listener.on_write(os.fsdecode(path))


def _on_remove(listener: Listener, path: Any, folder_descriptor: int | None = None) -> None:
    if folder_descriptor in (None, -1):
        listener.on_write(os.fsdecode(path), removes=True)


def _on_rename(listener: Listener, source: Any, target: Any, *_: object) -> None:
    if os.path.isdir(source):
        listener.on_write(os.fsdecode(target), removes=True)
    _on_change(listener, target)
    _on_remove(listener, source)


def _on_copy(listener: Listener, source: str, target: str, *_: object) -> None:
    listener.on_read(source)
    listener.on_write(target)


def _on_mkdir(listener: Listener, path: Any, *_: object) -> None:
    if not os.path.exists(path):
        _on_change(listener, path)


def _on_command(listener: Listener, command: Any, cwd: Any = None) -> None:
    given = [command] if isinstance(command, str | bytes | os.PathLike) else command
    words = [*map(os.fsdecode, given)]
    for word in words[:]:
        if " " in word:  # It may be a line for a shell.
            with contextlib.suppress(ValueError):
                words += _platform.split_command(word)
    words += [word.partition("=")[2] for word in words] + [word.lstrip("<>") for word in words]
    listener.on_spawn([os.path.join(os.fsdecode(cwd or ""), word) for word in words if word])


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.listdir": _on_list,
    "os.scandir": _on_list,
    "os.truncate": _on_change,
    "os.utime": _on_change,
    "os.mkdir": _on_mkdir,
    "os.link": lambda listener, _, target, *rest: _on_change(listener, target),
    "os.symlink": lambda listener, _, target, *rest: _on_change(listener, target),
    "os.rename": _on_rename,
    "os.remove": _on_remove,
    "os.rmdir": _on_remove,
    "shutil.rmtree": _on_remove,
    "_winapi.CopyFile2": _on_copy,  # `shutil.copy2` on Windows
    "_winapi.CreateProcess": lambda listener, *_: listener.on_spawn([]),
    "os.spawn": lambda listener, mode, path, words, environment: _on_command(listener, words),
    "os.chdir": lambda listener, _: listener.on_chdir(),
    "os.system": _on_command,
    "os.fork": lambda listener: listener.on_spawn([]),
    "os.posix_spawn": lambda listener, _, words, environment: _on_command(listener, words),
    "subprocess.Popen": lambda listener, _, words, cwd, env: _on_command(listener, words, cwd),
    "sqlite3.connect": lambda listener, path: listener.on_spawn([os.fsdecode(path)]),
}
