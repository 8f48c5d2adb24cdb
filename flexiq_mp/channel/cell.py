"""The page of memory that a worker shares with its pool.

Every item sent to a worker has a ticket, counting up. The worker publishes a ticket and then reads
the floor; the pool raises the floor and then reads the ticket. So no item above the ticket that the
pool saw will ever start, whatever the worker is doing, and the pool may give those to another.
"""

from __future__ import annotations

import mmap

SIZE = 16_384
DUMP_OFFSET = 64  # The rest of the page takes faulthandler's dump.

# Positions in `Cell.words`.
TICKET, FLOOR, PHASE, STARTED_NS = range(4)

# Phases.
STARTING, IDLE, LOADING, DECODING, RUNNING, REPORTING = range(6)


class Cell:
    def __init__(self, descriptor: int = -1) -> None:
        self._page = mmap.mmap(descriptor, SIZE)
        self.words = memoryview(self._page).cast("q")

    def dump(self) -> str:
        return self._page[DUMP_OFFSET:].rstrip(b"\0").decode(errors="replace")

    def close(self) -> None:
        self.words.release()
        self._page.close()
