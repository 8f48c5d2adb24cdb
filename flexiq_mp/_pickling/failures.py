"""Makes `Failure`s from dead letters, at once or as a payload for another process to load."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from flexiq_mp._model.payloads import DeadLetter, ErrorRecord, Payload
from flexiq_mp._pickling import error_records
from flexiq_mp._pickling.layout import PickleBuffers
from flexiq_mp._pickling.reading import PICKLING_ERRORS, read_each
from flexiq_mp._pickling.reconstructors import ReconstructorCall, reconstructor
from flexiq_mp._pickling.registry import DefinitionRegistry
from flexiq_mp._platform.blobs import Blob

if TYPE_CHECKING:
    from flexiq_mp._model.status import Failure

_Embedded = tuple[bytes, Any]  # a payload's data, and the buffer of its blob or None


def make_failure(
    registry: DefinitionRegistry, step: str, index: int | None, letter: DeadLetter, item: Any
) -> Failure:
    # Most workers never need these imports, which take 10 ms.
    import traceback

    from flexiq_mp._model.status import Failure

    exception = error_records.load(registry, letter.error)
    text = letter.error.traceback or "".join(traceback.format_exception_only(exception))
    return Failure(index, item, exception, text, letter.attempts, step)


def pickle_failures(
    step: str, letters: Sequence[tuple[DeadLetter, int]], items: Payload
) -> Payload:
    """Make a payload of `Failure`s, without unpickling their items or exceptions.

    Each dead letter comes with the offset of its item in `items`.
    """
    loaded = ReconstructorCall("failed items", _embed(items))
    failures = [
        ReconstructorCall(
            "failure", step, at, attempts, error[:3], _embed(error.pickled), loaded, offset
        )
        for (at, error, attempts), offset in letters
    ]
    sink = PickleBuffers()
    pickle.Pickler(sink, 5, buffer_callback=sink.offer).dump(failures)
    return sink.payload()


def _embed(payload: Payload | None) -> _Embedded | None:
    if payload is None or payload.lost:
        return None
    return payload.data, payload.blob and pickle.PickleBuffer(payload.blob.map())


def _payload(embedded: _Embedded) -> Payload:
    data, buffer = embedded
    return Payload(data, None if buffer is None else Blob.write([buffer]))


@reconstructor("failed items")
def _load_items(registry: DefinitionRegistry, items: _Embedded | None) -> Sequence[Any]:
    try:
        return read_each(registry, _payload(items))[0] if items else ()
    except PICKLING_ERRORS:  # That may be why they failed.
        return ()


@reconstructor("failure")
def _load_failure(
    registry: DefinitionRegistry,
    step: str,
    at: int,
    attempts: int,
    texts: tuple[str, str, str],
    exception: _Embedded | None,
    items: Sequence[Any],
    offset: int,
) -> Failure:
    letter = DeadLetter(at, ErrorRecord(*texts, exception and _payload(exception)), attempts)
    return make_failure(registry, step, at, letter, items[offset] if items else None)
