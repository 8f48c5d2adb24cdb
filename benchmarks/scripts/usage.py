"""What this process and its children use, from Linux's /proc."""

import os
import re
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from harness import MB, Figures

UNLINKED = " (deleted)"


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in family()[1:])


def temporary_files() -> dict[int, int]:
    """Bytes by inode: what is in the temporary folder, and what is unlinked but open or mapped."""
    sizes: dict[int, int] = {}
    paths = list(Path(tempfile.gettempdir()).rglob("*"))
    named = len(paths)
    for process in family():
        with suppress(FileNotFoundError, ProcessLookupError):
            sizes.update(unlinked_mappings(process.pid))
            paths.extend(unlinked_descriptors(process.pid))
    for at, path in enumerate(paths):
        with suppress(FileNotFoundError):
            status = path.stat()
            # A descriptor may have been closed since, and its number given to the input file.
            if stat.S_ISREG(status.st_mode) and (at < named or not status.st_nlink):
                sizes[status.st_ino] = status.st_blocks * 512
    return sizes


def unlinked_mappings(pid: int) -> Iterator[tuple[int, int]]:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if line.endswith(UNLINKED):
            span, _, _, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            yield int(inode), end - start


def unlinked_descriptors(pid: int) -> Iterator[Path]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            path = descriptor.readlink()
            # An output that is being written in the working directory is not temporary.
            if path.name.endswith(UNLINKED) and path.parent != Path.cwd():
                yield descriptor


@contextmanager
def peaks() -> Iterator[Figures]:
    """Yields figures that get the peak `rss` of this process and the peak temporary `disk`."""
    figures: Figures = {}
    samples = [0]
    finished = threading.Event()

    def sample() -> None:
        while not finished.wait(0.05):
            samples.append(sum(temporary_files().values()))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield figures
    finally:
        finished.set()
        sampler.join()
    # `getrusage` would include the peak of the process that started this one.
    kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    figures.update(rss=int(kibibytes) * 1024 / MB, disk=max(samples) / MB)


def holdings() -> dict[str, float]:
    processes = family()
    files = temporary_files()
    return {
        "rss": sum(process.memory_info().rss for process in processes) / MB,
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        "files": len(files) + len(os.listdir()),
        "disk": sum(files.values()) / MB,
    }
