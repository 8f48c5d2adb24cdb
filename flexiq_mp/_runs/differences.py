"""Finds what differs between a stored run and a call: code, arguments, steps and items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flexiq_mp._fingerprint.digests import describe_changes, differing
from flexiq_mp._model.payloads import Block
from flexiq_mp._model.records import (
    ARGUMENTS,
    CODE,
    INPUT_FILE,
    INPUT_FORM,
    OUTPUT_FORM,
    STEP_ARGUMENTS,
    WORLD,
    Fingerprint,
    NodeRecord,
    RunSpec,
)
from flexiq_mp._pickling.layout import have_same_bytes
from flexiq_mp._pickling.packed import contents_of
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._world.capture import OPTIONAL
from flexiq_mp._world.parts import LIBRARY_VALUE


def in_fingerprints(
    old: Fingerprint, new: Fingerprint, *, is_legacy: bool
) -> tuple[list[str], list[str]]:
    """Return phrases for the changes of code, and for those of input. Format 1 `is_legacy`."""
    of_code, of_input = list[str](), list[str]()
    for section in {**old, **new}:
        before, now = old.get(section, {}), new.get(section, {})
        if section == WORLD:
            before, now = _without_optional(before, now), _without_optional(now, before)
            before, now = (before, now) if is_legacy else _without_unchanged(before, now)
        kind, colon, step = section.partition(":")
        is_step = bool(step) and kind + colon in (CODE, ARGUMENTS)
        if is_step and not (before and now):
            of_code.append(f"step {step!r} {'is new' if now else 'is gone'}")
        elif before != now:
            where = f"in step {step!r}, " if is_step else ""
            for change in describe_changes(before, now, is_legacy=is_legacy):
                (of_input if _is_input(section, change) else of_code).append(where + change)
    return of_code, of_input


def outdated_steps(nodes: Sequence[NodeRecord], old: Fingerprint, new: RunSpec) -> set[str]:
    """Return the stored steps whose arguments, seed or place have changed."""
    return {
        name
        for name in (node.plan.name for node in nodes)
        if describe_changes(
            old[ARGUMENTS + name],
            new.fingerprint.get(ARGUMENTS + name, {}),
            is_legacy=WORLD not in old,
        )
    }


def unusable_steps(nodes: Sequence[NodeRecord], new: RunSpec) -> set[str]:
    """Return the stored steps whose results are of no use, whatever their arguments."""
    stored = {node.plan.name: node for node in nodes}
    unusable = set()
    for plan in new.nodes:
        if plan.name in stored and stored[plan.name].plan.kind is not plan.kind:
            unusable.add(plan.name)
        # A producer cuts its result for the fan-outs, and the caps, that it ran with.
        if plan.source and (producer := stored.get(plan.source)):
            is_same = plan.name in stored and stored[plan.name].plan == plan
            is_cut = producer.plan.kind.has_children or isinstance(producer.progress.parts, int)
            if not (is_same or is_cut):
                unusable.add(producer.plan.name)
    return unusable


def seed_of(fingerprint: Fingerprint) -> str | None:
    """A map's seed. Each step of a workflow has its own."""
    return fingerprint.get(ARGUMENTS, {}).get("seed")


def is_same_pickle(old: Block, new: Block) -> bool:
    """Tell whether the new block is what the old one was, even if that has since been damaged."""
    checksums = {old.payload.checksum, new.payload.checksum} - {None}
    return old[:3] == new[:3] and len(checksums) < 2 and have_same_bytes(old.payload, new.payload)


def changed_items(serializer: Serializer, old: Block, new: Sequence[Block]) -> list[int]:
    before, was_broken = serializer.unpack(old._replace(stop=new[-1].stop))
    now: list[Any] = []
    is_broken: dict[int, BaseException] = {}
    for block in new:
        values, broken = serializer.unpack(block)
        now += contents_of(values)
        is_broken |= broken
    unequal = {old.start + position for position in differing(contents_of(before), now)}
    return sorted(unequal | (was_broken.keys() ^ is_broken.keys()))


def _without_optional(parts: Mapping[str, str], other: Mapping[str, str]) -> dict[str, str]:
    """Leave out the optional parts of a world that the other one does not have."""
    return {
        name.removeprefix(OPTIONAL): digest
        for name, digest in parts.items()
        if name in other or name[0] != OPTIONAL
    }


def _without_unchanged(*worlds: Mapping[str, str]) -> list[Mapping[str, str]]:
    """Leave out a library's value that only one of two worlds has, if nobody has changed it."""
    one, other = worlds
    alone = {
        name.removeprefix(LIBRARY_VALUE): one.get(name) or other[name]
        for name in one.keys() ^ other.keys()
        if name.startswith(LIBRARY_VALUE)
    }
    if not alone:
        return [*worlds]
    from flexiq_mp._world.pristine import unchanged_among

    unchanged = {LIBRARY_VALUE + name for name in unchanged_among(alone)}
    return [{k: v for k, v in world.items() if k not in unchanged} for world in worlds]


def _is_input(section: str, change: str) -> bool:
    """Tell whether a change in a section of the fingerprint is one of input, and not of code."""
    if section == INPUT_FORM:
        return not change.startswith(OUTPUT_FORM)
    return section == INPUT_FILE or (
        section.startswith(ARGUMENTS) and change.startswith(STEP_ARGUMENTS)
    )
