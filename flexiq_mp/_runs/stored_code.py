"""Gives a process that did not make a run's call the means to read its values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._display.output import announce_streams
from flexiq_mp._model.records import Reuse
from flexiq_mp._store import queries
from flexiq_mp._store.database import Store
from flexiq_mp._world.capture import CallerSerializer


def stored_serializer(
    store: Store, key: int, run_id: str | None, names: Mapping[str, Any] | None
) -> CallerSerializer:
    """A serializer that reads a stored run. `names` are its definitions that are live here."""
    serializer = CallerSerializer(
        lambda name: store.read(queries.code, key, "definition", name).get(name)
    )
    serializer.streams.run_id, serializer.streams.announce = run_id, announce_streams
    for name, obj in (names or {}).items():
        serializer.registry.register(name, obj)
    return serializer


def check_stored_step(session: RunSession, node: int) -> Reuse:
    """Return which of a step's old results hold, using a serializer that can read its values."""
    from flexiq_mp._runs.step_checks import check_step

    claim = session.claim
    if session.config.ended:  # `flexiq-mp worker` loads none of the user's code itself.
        return check_step(claim, None, node)
    known = getattr(session, "serializer", None)
    return check_step(
        claim, known or stored_serializer(claim.store, claim.run, None, session.names), node
    )
