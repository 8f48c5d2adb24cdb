"""Gives each item random streams that depend only on the seed, the step and its index."""

from __future__ import annotations

import hashlib
import random
import struct
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class Seeder:
    def __init__(self, seed: int, step: str) -> None:
        self._prefix = f"{seed}:{step}:"
        # Imported now, or a task that imports NumPy itself would find it unseeded the first time.
        self._numpy: Any = import_module("numpy.random") if find_spec("numpy") else None

    def seed(self, index: int) -> None:
        digest = hashlib.sha256(f"{self._prefix}{index}".encode()).digest()
        random.seed(int.from_bytes(digest[:16]))
        if self._numpy:
            self._numpy.seed(struct.unpack(">4I", digest[16:]))

    def __enter__(self) -> None:
        self._saved = random.getstate(), self._numpy and self._numpy.get_state(legacy=False)

    def __exit__(self, *_: object) -> None:
        """Unseeded work that follows must not continue a seeded stream."""
        random.setstate(self._saved[0])
        if self._numpy:
            self._numpy.set_state(self._saved[1])
