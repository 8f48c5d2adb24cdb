"""The task that carries out a scan in a worker."""

from __future__ import annotations

from flexiq_mp._formats.files.contracts import Scan
from flexiq_mp._model.payloads import WithPayloads
from flexiq_mp._pickling.serializer import Serializer


def run_scan(blob_folder: str, scan: Scan) -> WithPayloads:
    """Return the scan's facts, and its rows as payloads that a run can take without a copy."""
    facts, pieces = scan()
    serializer = Serializer.for_store(blob_folder)
    payloads = [serializer.packed_block(rows, 0).payload for rows in pieces]
    return WithPayloads((facts, list(map(len, pieces))), payloads)
