"""Faults for tasks to commit, and ways to watch the outcome. Workers and scripts import this."""

import contextlib
import os
from pathlib import Path

from support import IS_WINDOWS, note, notes, start_script, wait_for_file, wait_until


def hold_the_gil(seconds=600):
    import ctypes

    if IS_WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(seconds * 1000)
    else:
        ctypes.PyDLL(None).sleep(seconds)


def is_first_time(name):
    """True for exactly one caller, in any process."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def logged_square(x):
    note("ran", x)
    return x * x


def square_or_wait(x):
    """From 5 on, items wait for the file `go`."""
    if x >= 5:
        note("waiting", os.getpid())
        wait_for_file("go")
    return logged_square(x)


def numbers(path):
    return sorted(map(int, notes(path)))


def wait_for_numbers(path, count):
    wait_until(lambda: len(notes(path)) >= count)
    return numbers(path)


def is_gone(pid):
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(pids, timeout=10):
    wait_until(lambda: all(map(is_gone, pids)), timeout)


@contextlib.contextmanager
def running(source, *args, **options):
    """A script, which is killed at the end of the block."""
    with start_script(source, *args, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def copy_folder(source, target):
    """Copy all that can be read. Windows refuses the bytes that SQLite locks in a `-shm` file."""
    import shutil

    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*-shm") if IS_WINDOWS else None)


def sql(path, statement):
    import sqlite3

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def dump(path):
    import sqlite3

    with contextlib.closing(sqlite3.connect(path)) as connection:
        return list(connection.iterdump())


def is_intact(path):
    is_linked = not sql(path, "PRAGMA foreign_key_check")
    return is_linked and sql(path, "PRAGMA integrity_check") == [("ok",)]


def stray_blobs(path):
    """The files beside a store that no row names, apart from the journals of tasks' writes."""
    root = Path(f"{path}-blobs")
    named = {name for (name,) in sql(path, "SELECT blob FROM parcels")}
    return {
        file.relative_to(root).as_posix()
        for file in root.glob("*/*")
        if not file.name.startswith("writes")
    } - named


def completed(path):
    """How many results a store holds, which may be none because it is still being made."""
    import sqlite3

    if not os.path.exists(path):
        return 0
    try:
        return sql(path, "SELECT coalesce(sum(completed), 0) FROM nodes")[0][0]
    except sqlite3.OperationalError:
        return 0
