"""The page of memory that a worker shares with its pool.

From it the pool learns which item is running, and through it the pool takes back items that have
not started. Neither needs the worker's help, so both work while a task holds the GIL, and the first
works after a crash.

- A *sequence number* (`seq`) counts the items that were ever sent to one worker.
- A *strip* is up to 255 consecutive items, so that a position in it fits in one byte.
- The *gate* is 255 bytes, from which the worker's loop reads each next position. An open gate holds
  0, 1, 2 and so on. A closed one holds `CLOSED` throughout.
- The *progress word* holds the strip's first `seq`, and in its low byte the last finished position.

So an item costs the worker one byte read and one byte written. For example, a batch has 600 items
and starts at `seq` 1000:

  1. The worker opens the gate, and runs the first strip, 1000 to 1254.
  2. It publishes 1255 for the second strip. It finishes positions 0 and 1, and writes each to the
     low byte. It reads 2 from the gate, and starts that item, which is slow.
  3. The pool wants the rest back. It closes the gate, and *then* reads 1255 + 1 + 1 = 1257.
     It gives the items from 1258 on to other workers.
  4. The worker finishes, writes 2, and *then* reads `CLOSED` from the gate, so it stops.

Each side writes before it reads, so no item above the `seq` that the pool saw can start. Had the
gate closed just before the worker read 2, the worker's report would hand back 1257 as well.

A CPU may let a read pass an earlier write, so a `fence` stands between the two, except in the loop
over a strip. If that lets an item start that was taken back, the pool drops its result.
"""

from __future__ import annotations

import _thread
import sys
import time

from flexiq_mp import _platform

SIZE = 16_384
DUMP_OFFSET = 512  # The rest of the page takes faulthandler's dump.

STRIP = 255  # the most items in a strip
CLOSED = 255  # fills a closed gate, and is no position in any strip
_NONE_FINISHED = 255
_GATE = slice(256, 256 + STRIP)
_OPEN = bytes(range(STRIP))

# Positions in `ProgressPage.words`.
_PROGRESS, _REVOKED_BELOW, PHASE, STARTED_NS = range(4)
# While DECODING: the `seq` of the block's next item, and the step of a stepwise unpickler.
# The step is 0 between steps, and -1 with the usual unpickler.
DECODING_SEQ, STEP = 4, 5
# On Windows: whether the worker kept files open after its last batch, and the last run it forgot.
HOLDS_FILES, FORGOTTEN = 6, 7

# The values of `words[PHASE]`. STARTED_NS is when the item or the decoding began.
STARTING, IDLE, LOADING, DECODING, RUNNING, REPORTING = range(6)


def fence() -> None:
    """Keep the CPU from reordering the reads and writes before this call with those after it.

    Python has no fence, but ARM and x86 keep a lock's release and the next acquisition in order.
    """
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class ProgressPage:
    """One side's view of the page. Without a descriptor, it serves two threads of a process."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            self._page = memoryview(bytearray(DUMP_OFFSET))
        else:
            self._page = _platform.map_shared(descriptor, SIZE)
        self.words = self._page.cast("q")
        self.gate = self._page[_GATE]
        self.finished = self._page[:1] if sys.byteorder == "little" else self._page[7:8]

    # The worker's side.

    def open_gate(self) -> None:
        self.gate[:] = _OPEN

    def is_revoked(self, seq: int) -> bool:
        """Tell whether the pool has taken this item back.

        The gate cannot say, because the worker opens it again for each batch.
        """
        fence()
        return self.words[_REVOKED_BELOW] > seq

    def publish(self, seq: int) -> None:
        """Announce a strip that starts at `seq`, in which nothing has finished."""
        self.words[_PROGRESS] = seq << 8 | _NONE_FINISHED

    def restart_clock(self) -> None:
        """Give the running item its whole timeout again."""
        self.words[STARTED_NS] = time.perf_counter_ns()

    # The pool's side.

    def revoke(self, below: int) -> None:
        """Close the gate, and take back every item before `below` that has not started."""
        self.words[_REVOKED_BELOW] = below
        fence()
        self.gate[:] = bytes([CLOSED]) * STRIP
        fence()

    @property
    def seq(self) -> int:
        """The sequence number of the item that is running, or else of the next one."""
        progress = self.words[_PROGRESS]
        first, finished = progress >> 8, progress & 0xFF
        return first if finished == _NONE_FINISHED else first + finished + 1

    def crash_dump(self) -> str:
        """Return the traceback that `faulthandler` wrote when the worker crashed, if any."""
        return bytes(self._page[DUMP_OFFSET:]).rstrip(b"\0").decode(errors="replace")

    def close(self) -> None:
        for view in (self.words, self.gate, self.finished, self._page):
            view.release()  # The last one takes the mapping with it.
