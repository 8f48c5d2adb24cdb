"""Changes the code of a stored run that goes on without its script: a function, or a module."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from flexiq_mp._coordinator.session import RunSession
from flexiq_mp._display.text import print_notice
from flexiq_mp._model.fold_options import options_with
from flexiq_mp._model.fold_tree import FOLD
from flexiq_mp._model.options import check_callable
from flexiq_mp._model.payloads import Payload
from flexiq_mp._model.records import WORLD, NodeKind, NodeRecord, RunKind, RunRecord
from flexiq_mp._model.states import NodeState
from flexiq_mp._pickling.captured_items import CapturedItems
from flexiq_mp._pickling.registry import Stored
from flexiq_mp._pickling.serializer import Serializer
from flexiq_mp._runs.call_setup import check_signature
from flexiq_mp._runs.spec import ExecutionMode, code_section, digest, digest_kwargs, dump_function
from flexiq_mp._store import changes, queries, runs, totals
from flexiq_mp._store.claims import Claim
from flexiq_mp._store.transaction import Transaction
from flexiq_mp._worker.call_shapes import with_kwargs
from flexiq_mp._world import parts
from flexiq_mp._world.parts import PREFIX, ModuleSource, Part, part_number
from flexiq_mp.errors import OptionError, RunMismatchError, SerializationError, UnknownRunError


def check_modules(claim: Claim, record: RunRecord, *, accept: bool, keep: bool) -> None:
    """Adopt the edits, unless that would mix old results with new code.

    With `keep`, a run that has its modules' source goes on with that.
    """
    stored = claim.store.read(queries.code, claim.run, "definition")
    found = parts.parts_in(stored)
    world = parts.merge(found.values())
    if (keep and found) or not (world.sources or "modules" in record.settings):
        return
    from flexiq_mp._world import edits

    edited = edits.edited_files(world) if found else edits.edited_since(record.settings["modules"])
    if edited and not accept and any(node.progress.completed for node in record.nodes):
        change = f"{', '.join(edited)} changed"
        raise outdated_results_error(record, change, "the fixed function or on_change='keep'")
    if edited or not found:
        rewritten = with_edits(record, stored)
        claim.write(lambda tx, run: changes.save_code(tx, run, "definition", rewritten))


def outdated_results_error(
    record: RunRecord, change: str, remedy: str = "on_change='keep'"
) -> RunMismatchError:
    """Make the error for a retry that would add to results from before a change."""
    return RunMismatchError(
        f"run {record.id!r} has results from before {change}. To keep them and go on, give retry()"
        f" {remedy}, or `flexiq-mp resume` --on-change keep; to start afresh, make the call again"
        " with on_change='restart'"
    )


def with_edits(record: RunRecord, stored: Mapping[str, Payload]) -> dict[str, Payload]:
    """The definitions that give a run's world its modules as they are now."""
    from flexiq_mp._world import edits

    found = parts.parts_in(stored)
    world = edits.with_edits(parts.merge(found.values())) if found else _world_of_format_1(record)
    emptied = dict.fromkeys(found, parts.merge([])) | {min(found, default=0): world}
    return {f"{parts.PREFIX}{number}": parts.encode(part) for number, part in emptied.items()}


def _world_of_format_1(record: RunRecord) -> Part:
    """Build the world of a run of format 1, which has only the paths of its modules."""
    from flexiq_mp._world import sources

    world, settings = parts.merge([]), record.settings
    folders = [os.path.join(settings["cwd"], entry, "") for entry in settings["path"]]
    for path in settings.get("modules", ()):
        folder = max(filter(path.startswith, folders), key=len, default=None)
        if folder and path.endswith(".py") and (text := sources.read(path)) is not None:
            words = path[len(folder) : -len(".py")].split(os.sep)
            search_path = [os.path.dirname(path)] if words[-1] == "__init__" else None
            name = ".".join(words[:-1] if search_path else words)
            world.sources[name] = ModuleSource(path, text, search_path, False, True)
    return world


def check_unreplaced(session: RunSession, record: RunRecord, step: str | None) -> None:
    """Check a retry that keeps the functions, and say if the script has since redefined one."""
    if step is not None:
        chosen_node(record, step)
    main, store = sys.modules["__main__"], session.claim.store
    if hasattr(main, "__file__") and not session.serializer.world:
        return  # Neither a notebook nor the process that made the call.
    for node in record.nodes:
        if node.progress.state is not NodeState.COMPLETED or node.progress.failed:
            name = node.plan.name
            payload = store.read(queries.function, record.key, name)
            if redefined := _redefined(payload, session.serializer.registry.stored, vars(main)):
                print_notice(
                    f"{redefined}() has been redefined, and the retry runs it as it was. For the"
                    f" new one, call retry({redefined})"
                )


def _redefined(payload: Payload, stored: Stored, script: Mapping[str, Any]) -> str | None:
    """The name of the stored function, if the script now has other code under that name."""
    if payload.blob or b"__main__" not in payload.data:
        return None
    try:
        loaded = Serializer.caller(stored).load(payload)
    except SerializationError:
        return None
    old = loaded[0] if type(loaded) is tuple else loaded
    new = script.get(getattr(old, "__qualname__", ""))
    if type(old) is type(new) is FunctionType and old.__module__ == "__main__":
        codes = [digest(each.__code__, "code") for each in (old, new) if each]
        return old.__name__ if codes[0] != codes[1] else None
    return None


def replace_function(
    session: RunSession,
    mode: ExecutionMode,
    record: RunRecord,
    fn: Callable[..., Any],
    node: NodeRecord,
    running: Mapping[str, Any],
) -> dict[str, Any]:
    """Put `fn` in the place of a step's function. Gives it by step, if it is to run inline.

    `running` has the functions that have run inline so far.
    """
    check_callable("fn", fn)
    store, serializer, name = session.claim.store, session.serializer, node.plan.name

    if record.kind is not RunKind.WORKFLOW:
        serializer.registry.captured = serializer.registry.captured or CapturedItems()

    def load(name: str) -> Any:
        return serializer.load(store.read(queries.function, record.key, name))

    constants: Mapping[str, Any] = {}
    if record.settings.get("has_kwargs"):
        constants = (running.get(name) or load(name))[2]
        check_signature(fn, None, constants)
    stored = store.read(queries.code, record.key, "definition")
    rewritten = with_edits(record, stored)
    numbers = [
        number for each in (*stored, *rewritten) if (number := part_number(each)) is not None
    ]
    world = serializer.take_world(
        first_part=max(numbers, default=-1) + 1, sends_all_modules=mode.is_remote
    )
    task = with_kwargs(fn, constants)
    live = {}
    if node.plan.has_kwargs or not node.plan.kind.has_children:
        old, args, kwargs = load(name)
        task = fn, args, options_with(fn, old, kwargs) if node.plan.folds else kwargs
    elif mode.is_inline:
        live[name] = task
    is_live = live and not store.is_durable
    payload = Payload(b"") if is_live else dump_function(serializer, task)
    if fold := record.kind is RunKind.REDUCE and store.is_durable and load(FOLD):
        dump_function(serializer, fold)  # so that the new world has what it uses
    serializer.define(name for name in stored if not name.startswith(PREFIX))
    definitions = rewritten | serializer.take_definitions()
    fingerprint = store.read(queries.fingerprint, record.key)
    libraries: set[str] = set()
    if store.is_durable:
        fingerprint |= serializer.fingerprint_of_items(set())
        fingerprint[code_section(record.kind, name)] = digest(fn, "the function", libraries)
        digest_kwargs(constants, libraries)  # Their libraries' settings still count.
        if fold:
            digest(fold, "combine", libraries)
        if WORLD in fingerprint:
            others = fingerprint[WORLD] if record.nodes[1:] else {}
            fingerprint[WORLD] = {**others, **world.fingerprint(libraries)}

    def save(tx: Transaction) -> None:
        runs.replace_code(tx, record.key, {name: payload}, definitions, fingerprint)
        if isinstance(node.progress.parts, str):  # It completed, but its result was of no use.
            changes.reset(tx, node.key)
        if node.plan.kind is NodeKind.REDUCE:  # Its totals are the old function's.
            totals.drop(tx, node.key)

    store.write(save)
    return live


def chosen_node(record: RunRecord, step: str | None) -> NodeRecord:
    """Return the node that a retry's function is for: `step`, or else the one that failed."""
    names = [node.plan.name for node in record.nodes]
    if step is not None:
        if step not in names:
            raise UnknownRunError(f"run {record.id!r} has no step {step!r}; it has {names}")
        return record.nodes[names.index(step)]
    failed = [node for node in record.nodes if node.progress.state is NodeState.FAILED]
    candidates = failed or [node for node in record.nodes if node.progress.failed] or record.nodes
    if len(candidates) > 1:
        choices = [node.plan.name for node in candidates]
        raise OptionError(f"say with node= which step the function is for: one of {choices}")
    return candidates[0]
