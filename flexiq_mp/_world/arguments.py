"""Describes the arguments from which a run's tasks may fill memos, as in `lib.get_model(path)`.

A worker keeps a memo only for runs that describe its arguments alike. Where they may come from the
items, or cannot be read off the code, no two runs do.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from flexiq_mp._world import memos, places
from flexiq_mp._world.fillers import Fillers, Source
from flexiq_mp._world.instructions import loads_in, locals_in, words_in
from flexiq_mp._world.parts import Place

if TYPE_CHECKING:
    from flexiq_mp._world.reach import Reach


def describe(
    reach: Reach, variables: Mapping[Place, Any], given: Iterable[CodeType], run_token: str
) -> dict[Place, str]:
    """A digest for each memo that the reached code fills. `given` is the code in the pickles."""
    empty = [p for each in variables.items() if each[0] for p in memos.empty_places(*each)]
    names = {place: memos.name_in_code(place) for place in empty}
    if not names:
        return {}
    # A function that the script does not call by its name is a step, or is passed around.
    called = set[str]().union(*map(words_in, reach.script))
    entries = frozenset(code for code in given if code.co_name not in called)
    found = _sources(reach.all_code, entries, frozenset(names.values()))
    digests = {}
    for place, name in names.items():
        if sources := found.get(name):
            texts = {_text(each, reach, is_attribute=places.STATE in place) for each in sources}
            if None in texts:  # A run of futures may gain functions.
                texts = {run_token, *(each.code.co_qualname for each in sources)}
            text = repr(sorted(filter(None, texts)))
            digests[place] = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    return digests


@functools.lru_cache(32)
def _sources(
    code: tuple[CodeType, ...], entries: frozenset[CodeType], names: frozenset[str]
) -> dict[str, list[Source]]:
    fillers = Fillers(code)
    return {name: list(fillers.sources(name, entries)) for name in names if name}


def _text(source: Source, reach: Reach, *, is_attribute: bool) -> str | None:
    """What is equal in two runs only if the source gives the same, or None if nothing is.

    Workers watch the modules' variables themselves, and so the object that an attribute is of.
    """
    if source.is_open or (source.is_own and not is_attribute):
        return None
    code, steps = source.code, source.steps
    loads = loads_in(steps)
    free = locals_in(steps, "LOAD").intersection(code.co_freevars)
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    if not any(code.co_filename == each.co_filename for each in reach.script) or not used | free:
        return None if free else " ".join(loads)
    if not (function := reach.script.get(code)):
        return None
    from flexiq_mp._fingerprint.digests import fingerprint

    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    try:
        values = [cells[name].cell_contents for name in sorted(free)]
    except ValueError:  # an empty cell
        return None
    values += map(function.__globals__.get, sorted(used))
    if any(callable(each) or isinstance(each, ModuleType) for each in values):
        return None
    return " ".join([*loads, *fingerprint(values, "").values()])
