"""Reads format 1's small arrays on Windows, where C's types have other sizes.

Format 1 pickled such an array as `ndarray(shape, letter, bytearray)`, with a letter such as "l" for
C's `long`. It was never written on Windows, where that letter would misread the bytes.
"""

from __future__ import annotations

import io
import math
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any, ClassVar

SIZES_DIFFER = sys.platform == "win32"
_KINDS = {"l": "i", "L": "u", "g": "f", "G": "c"}


def may_occur_in(pickles: bytes | memoryview) -> bool:
    """Tell whether these pickles may need a `PythonUnpickler`. A wrong yes costs only time."""
    return bool(
        re.search(rb"ndarray", pickles)
        and re.search(rb"\x8c\x01[lLgG]", pickles)
        # A bytearray follows the letter or a reference to it, and follows no type such as "<i8".
        and re.search(rb"(?s)\x96(?:(?<=[\x94lLgG].)|(?<=h..)|(?<=j.....))", pickles)
        and not re.search(rb"\x8c[\x03\x04][<|][biufc]\d+\x94?\x96", pickles)
    )


def _load_reduce(unpickler: Any) -> None:
    """Run a call, and if it makes such an array, take the size of its elements from its bytes."""
    function, arguments = unpickler.stack[-2:]
    if SIZES_DIFFER and (numpy := sys.modules.get("numpy")) and function is numpy.ndarray:
        match arguments:
            case (tuple(shape), str(letter), bytearray(data)) if letter in _KINDS and all(shape):
                size = len(data) // math.prod(shape)
                unpickler.stack[-1] = shape, f"<{_KINDS[letter]}{size}", data
    pickle._Unpickler.dispatch[pickle.REDUCE[0]](unpickler)


class PythonUnpickler(pickle._Unpickler):
    """The slow unpickler, which also reads these arrays."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: _load_reduce
    }

    def loads(self, snapshot: bytearray) -> Any:
        return PythonUnpickler(io.BytesIO(snapshot)).load()
