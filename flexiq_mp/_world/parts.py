"""The stored form of a world. This is part of the store's format.

A run has one part from its call, and one more whenever its items reach further. Later parts win.
A part is plain data in `marshal`'s format, so reading one runs none of the user's code.
"""

import marshal
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling.layout import require_intact
from flexiq_mp._platform.blobs import Blob

PREFIX = "world:"  # followed by a part's number, or by the digest of a large value
LOCAL = "local:"  # followed by the token of a value that is not stored, and its short checksum
LIBRARY_VALUE = "+the library value "  # in a fingerprint, followed by a dotted name
_MARSHAL_VERSION = 4
_MAX_INLINE_BYTES = 64 << 10

# Where a variable lives: a module's name, then attribute names, and keys inside 1-tuples.
Place = tuple[Any, ...]


class ModuleSource(NamedTuple):
    """One of the user's modules."""

    path: str  # empty for a namespace package
    text: bytes
    search_path: list[str] | None  # for a package
    is_loaded: bool  # whether the caller had imported it
    is_used: bool = False  # whether the task reaches it, and not only imports it


class Variables(NamedTuple):
    """The pickled values of some places. Values that share an object are pickled together."""

    places: tuple[Place, ...]
    data: bytes | str  # the pickle, the name of the definition that holds a large one, or a token
    secrets: tuple[tuple[str, int], ...] = ()  # the names of those left out, with their lengths
    is_per_run: bool = False  # it holds script code or a generator, which belong to one run
    is_required: bool = False  # a worker that lacks the token's value must not run tasks


class Outline(NamedTuple):
    """A container that cannot be pickled whole, and whose parts travel as variables."""

    place: Place
    type_name: str
    keys: list[Any]
    unsent: dict[Any, str]  # the type of each part that stays the worker's own


class Unsent(NamedTuple):
    """A description of a value that cannot be pickled, to compare with the worker's own."""

    place: Place
    type_name: str
    checksums: dict[int, int]
    is_made_on_demand: bool  # whether the task's code may make it, so that a worker may lack it
    is_required: bool = False  # a worker whose value differs must not run tasks


class CachedResult(NamedTuple):
    """A cached function that has results in the caller. Their values are not stored."""

    function: bytes  # a pickle of its place, or of a script's function
    token: str  # which stands for the values that the caller may have changed, if any
    is_by_caller: bool  # whether the change is in the calling code, and not only in some module
    checksums: dict[bytes, bytes]  # of each result, by that of its arguments
    written: tuple[Place, ...] = ()  # the variables that have had the effects of its calls
    may_be_cleared: bool = False  # by the tasks


class Part(NamedTuple):
    """A world, or an addition to one."""

    sources: dict[str, ModuleSource]
    variables: list[Variables]
    outlines: list[Outline]
    unsent: list[Unsent]
    settings: dict[str, bytes]  # by library, a pickle of the options that are not at their defaults
    plugins: list[str]
    arguments: dict[Place, str]  # by memo, a digest of those that tasks may fill it from
    results: list[CachedResult]
    clearings: dict[Place, str]  # by cached function: what differs if it may have been cleared
    libraries: dict[Place, bool]  # those that the user's code changes, and whether tasks get them

    @classmethod
    def empty(cls) -> Self:
        return cls({}, [], [], [], {}, [], {}, [], {}, {})


def short_checksum(data: bytes) -> str:
    """What tells two pickles apart, with too few bits to confirm a guessed password."""
    return f"{zlib.crc32(data) & 0xFFFF:04x}"


def part_number(name: str) -> int | None:
    """The number of the part that a definition holds, or None for any other definition."""
    number = name.removeprefix(PREFIX)
    return int(number) if name.startswith(PREFIX) and number.isdecimal() else None


def encode(part: Part) -> Payload:
    sources = {name: tuple(source) for name, source in part.sources.items()}
    lists = part.variables, part.outlines, part.unsent, part.results
    records = [[*map(tuple, each)] for each in lists]
    others = part.settings, part.plugins, part.arguments, part.clearings, part.libraries
    plain: Any = sources, *records, *others
    data = marshal.dumps(plain, _MARSHAL_VERSION)
    return Payload(data) if len(data) <= _MAX_INLINE_BYTES else Payload(b"", Blob.write([data]))


def decode(payload: Payload) -> Part:
    require_intact(payload)
    plain = marshal.loads(payload.blob.map() if payload.blob else payload.data)
    sources, variables, outlines, unsent, results, settings, plugins, arguments, *others = plain
    return Part(
        {name: ModuleSource(*source) for name, source in sources.items()},
        [Variables(*each) for each in variables],
        [Outline(*each) for each in outlines],
        [Unsent(*each) for each in unsent],
        settings,
        plugins,
        arguments,
        [CachedResult(*each) for each in results],
        *others,
    )


def parts_in(definitions: Mapping[str, Payload]) -> dict[int, Part]:
    """The parts among a run's definitions, by number and in order."""
    numbers = sorted(n for name in definitions if (n := part_number(name)) is not None)
    return {number: decode(definitions[f"{PREFIX}{number}"]) for number in numbers}


def merge(parts: Iterable[Part]) -> Part:
    """One world from a run's parts."""
    merged = Part.empty()
    for part in parts:
        merged.sources.update(part.sources)
        if replaced := {place for each in part.variables for place in each.places if place}:
            merged.variables[:] = [v for v in merged.variables if replaced.isdisjoint(v.places)]
        merged.variables.extend(part.variables)
        merged.outlines.extend(part.outlines)
        replaced |= {each.place for each in part.unsent}
        merged.unsent[:] = [each for each in merged.unsent if each.place not in replaced]
        merged.unsent.extend(part.unsent)
        if "warnings" in part.settings:  # It starts a world, and has all of the settings.
            merged.settings.clear()
            merged.results.clear()
        merged.settings.update(part.settings)
        merged.plugins.extend(part.plugins)
        merged.arguments.update(part.arguments)
        merged.clearings.update(part.clearings)
        merged.libraries.update(
            {p: is_sent or merged.libraries.get(p, False) for p, is_sent in part.libraries.items()}
        )
        merged.results.extend(part.results)
    return merged
