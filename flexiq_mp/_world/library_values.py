"""Chooses which of the user's changes to libraries a run's tasks get, and pickles their values.

A library's variable may hold a password under any name, and no task need mention it. So a value
with text is never stored: it goes to local workers with the environment.
"""

from __future__ import annotations

import hashlib
import io
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Set
from gc import get_referents
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from flexiq_mp._pickling.by_value.functions import closure_of, globals_read
from flexiq_mp._pickling.origins import is_user_file
from flexiq_mp._pickling.pickler import is_importable
from flexiq_mp._pickling.registry import SCRIPT_MODULES, DefinitionRegistry
from flexiq_mp._world import library_changes, mocks, places, sources
from flexiq_mp._world.instructions import words_in
from flexiq_mp._world.library_changes import Statement
from flexiq_mp._world.parts import (
    LIBRARY_VALUE,
    LOCAL,
    Part,
    Place,
    Unsent,
    Variables,
    short_checksum,
)
from flexiq_mp._world.secrets import CREDENTIAL_NAME, current_secrets
from flexiq_mp._world.setters import Change
from flexiq_mp._world.settings import EARLIER_LIBRARY_VALUES, LIBRARY_VALUES
from flexiq_mp._world.variables import VariableWriter

if TYPE_CHECKING:
    from flexiq_mp._world.reach import Reach

_MIN_TEXT_LENGTH = 8
_MAX_EARLIER_VALUES = 64
_SALT = os.urandom(16)  # so that a stored token confirms no guessed password

_tokens: dict[tuple[Place, ...], str] = {}  # the latest for these places


class LibraryValues:
    """The changes that one run has found, until its tasks turn out to use their libraries."""

    def __init__(self, registry: DefinitionRegistry, part: Part) -> None:
        self.values: dict[Place, Any] = {}  # that were taken
        self.of_call: set[Place] = set()  # their places, as far as the call's own code uses them
        self.of_items: set[Place] = set()  # the others, until they are fingerprinted
        self.tokens: set[str] = set()  # of those that only local workers get
        self.calls_to_come: set[Statement] = set()  # of compiled setters
        self._registry, self._first_part = registry, part
        self._waiting = dict(library_changes.find())
        self._local: VariableWriter | None = None
        self._required: set[Place] = set()  # those that a worker must have
        found = (place for change in self._waiting for place in change.places)
        part.libraries.update((p, False) for p in found if not library_changes.is_unchanged(p))

    def due(self, packages: Set[str], reach: Reach | None) -> list[Change]:
        """The changes to the libraries that tasks use, or that those have imported."""
        names = reach.names if reach else ()
        used = library_changes.packages_behind(_direct(packages, reach)) if self._waiting else ()
        return [
            change
            for change in self._waiting
            if (place := change.places[0])[0] != "builtins" or place[1] in names
            if places.package_of(place) in used
        ]

    def take(self, packages: Set[str], reach: Reach, writer: VariableWriter, part: Part) -> None:
        """Add the variables that are due. One that workers change themselves is left to them."""
        due = {change: self._waiting.pop(change) for change in self.due(packages, reach)}
        by_workers = set(_run_by_workers({s for each in due.values() for s in each}, reach))
        third_party = _direct(packages, reach) - sys.stdlib_module_names
        for change in sorted(due, key=lambda each: not due[each] <= by_workers):
            first = change.places[0]
            if first[-1] == places.CALLED:
                is_used = places.package_of(first) in third_party or first[-3] in reach.names
                if is_used and due[change].isdisjoint(by_workers):
                    self._check_call(first, due[change], reach, part)
                continue
            if due[change] <= by_workers or all(
                map(library_changes.is_changed_in_place, change.places)
            ):
                for place in set(change.places) - self.values.keys():
                    part.libraries.pop(place, None)
                continue
            name = first[-2] if first[-1] == places.CONTENTS else first[-1]
            is_used = places.package_of(first) in third_party or name in reach.names
            values = self._values_of(change, reach)
            chosen = writer
            if any(map(_has_text, values.values())):
                chosen = self._local = self._local or VariableWriter(self._registry, {})
            # What a setter gives to another library, and cannot be pickled, is a hook or a client.
            is_checked = change.is_direct and (is_used or not change.is_by_setter)
            is_required = is_checked and not any(map(_is_of_messages, values.values()))
            if chosen.add_together(values, is_checked=is_checked, is_required=is_required):
                self.values |= values
                if change.is_direct:
                    self._required.update(p for p in values if not self._is_credential(p))
                (self.of_call if part is self._first_part else self.of_items).update(values)
                part.libraries.update(dict.fromkeys(values, True))

    def _check_call(self, place: Place, calls: Set[Statement], reach: Reach, part: Part) -> None:
        """Have workers refuse the run, if they would lack the call of a compiled setter."""
        from flexiq_mp._world.compiled_setters import is_seen_by

        # If workers call it too, which calls they repeat is the user's choice.
        if place[-2] in reach.names or not is_seen_by(place, reach.names):
            return
        if library_changes.have_run(calls):
            part.unsent.append(Unsent(place, "", {}, False, is_required=True))
            self.values[place] = None  # so that a rerun does not take older results for its own
            (self.of_call if part is self._first_part else self.of_items).add(place)
        else:
            self.calls_to_come |= calls

    def finish(self, part: Part) -> dict[Place, bytes | str]:
        """Add tokens for the values that are not to be stored, and give those values' digests."""
        local, self._local = self._local, None
        if local is None:
            return {}
        part.unsent.extend(local.describe_unsent([]))
        for members, pickler in local.groups():
            data = pickler.data
            token = f"{LOCAL}{hashlib.sha256(_SALT + data).hexdigest()} {short_checksum(data)}"
            if not pickler.sink.buffers:  # With large arrays, no worker gets it.
                _publish(tuple(members), token, data)
                self.tokens.add(token)
            is_required = not self._required.isdisjoint(members)
            part.variables.append(
                Variables(tuple(members), token, (), pickler.is_per_run, is_required)
            )
        return local.digests

    def fingerprint(self, chosen: Iterable[Place]) -> dict[str, str]:
        """Digests of these values, less a password or an API key."""
        from flexiq_mp._fingerprint.digests import joined_digest

        return {
            LIBRARY_VALUE + places.name_of(place): joined_digest(self.values[place])
            for place in sorted(chosen)
            if not self._is_credential(place)
        }

    def _is_credential(self, place: Place) -> bool:
        return type(self.values[place]) is str and bool(CREDENTIAL_NAME.search(place[-1]))

    def _values_of(self, change: Change, reach: Reach) -> dict[Place, Any]:
        """Those of a change's variables that may differ in a worker, and are not yet taken."""
        values = {}
        for place in change.places:
            if not (library_changes.is_unchanged(place) or place in self.values):
                values[place] = places.get(place)
            elif isinstance(owner := places.get(place[:-1]), type | ModuleType):
                reach.bound[place] = vars(owner).get(place[-1])  # for futures to watch
        return values


def _publish(members: tuple[Place, ...], token: str, data: bytes) -> None:
    """Make a pickle one of the facts that local workers get, in the place of the last."""
    last, _tokens[members], LIBRARY_VALUES[token] = _tokens.get(members, token), token, data
    if last != token and last in LIBRARY_VALUES and last not in _tokens.values():
        EARLIER_LIBRARY_VALUES[last] = LIBRARY_VALUES.pop(last)
        for oldest in [*EARLIER_LIBRARY_VALUES][:-_MAX_EARLIER_VALUES]:
            EARLIER_LIBRARY_VALUES.pop(oldest, None)


def _direct(packages: Set[str], reach: Reach | None) -> set[str]:
    """The packages that were met, that tasks import, or that the user's classes derive from."""
    names = [statement.module for statement, _ in reach.imports] if reach else []
    names += [base.__module__ for cls in reach.classes for base in cls.__mro__] if reach else []
    return {*packages, *(str(name).partition(".")[0] for name in names)}


def _run_by_workers(statements: Set[Statement], reach: Reach) -> Iterator[Statement]:
    """Yield those that are in a task or an initializer, or at the top of a module that they use.

    Such a statement must not meet its own effect: it would wrap twice, or fail to register.
    """
    lines = [
        (linecache.getline(code.co_filename, number).strip(), code)
        for outer in reach.all_code
        for code in sources.nested_code(outer)
        for number in {number for *_, number in code.co_lines() if number}
    ]
    imported = _imported(reach) if any(each.module for each in statements) else {}
    for each in statements:
        # By its text, so that a copy of the line counts too. A lambda may only share the line.
        word = each.name.rpartition(".")[2]
        is_with = each.line.startswith("with ")
        is_reached = any(
            line == each.line
            and not words_in(code).isdisjoint((word, each.name))
            and not (is_with and code.co_name == "<lambda>")
            for line, code in lines
        )
        if is_reached or (each.module in imported and _is_at_top(each, imported[each.module])):
            yield each


def _imported(reach: Reach) -> dict[str, bytes]:
    """The texts of the user's modules that workers import."""
    texts: dict[str, bytes] = {}
    waiting = [pair for name in reach.modules for pair in sources.named(name)]
    for name, source in waiting:
        if name not in texts:
            texts[name] = source.text
            for statement in sources.syntax_of(source.text).imports:
                waiting += sources.imported_by(statement, sources.package_of(name, source))
    return texts


def _is_at_top(statement: Statement, text: bytes) -> bool:
    definitions = (
        n for n in sources.syntax_of(text).statements if isinstance(n, sources.DEFINITIONS)
    )
    return not any(n.lineno <= statement.number <= (n.end_lineno or 0) for n in definitions)


def _has_text(root: Any) -> bool:
    """Whether a value has text that could be a secret, and that no mask would hide."""
    masked = current_secrets().values()
    for value in _all_held_by(root):
        if issubclass(type(value), str | bytes):
            data = value.encode(errors="replace") if isinstance(value, str) else value
            if len(data) >= _MIN_TEXT_LENGTH and data not in masked:
                return True
    return False


def _is_of_messages(root: Any) -> bool:
    """Whether a value has a file to write to, as a logger or a progress bar has."""
    files = (each for each in _all_held_by(root) if type(each) is io.TextIOWrapper)
    return any(each.closed or each.writable() for each in files)


def _all_held_by(root: Any) -> Iterator[Any]:
    seen: dict[int, object] = {}
    for value in (waiting := [root]):
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += _held_by(value)


def _held_by(value: Any) -> Iterable[Any]:
    """The values that a pickle of this one would hold. A dict's keys are taken for names."""
    if mocks.mock_in(value) is not None:
        return ()
    if type(value) is FunctionType:
        if is_importable(value) and not is_user_file(value.__code__.co_filename):
            return ()
        read = globals_read(value) if value.__globals__.get("__name__") in SCRIPT_MODULES else {}
        return *read.values(), *closure_of(value).values(), value.__defaults__, value.__kwdefaults__
    if issubclass(type(value), type | ModuleType | BuiltinFunctionType):
        return ()
    return dict.values(value) if issubclass(type(value), dict) else get_referents(value)
