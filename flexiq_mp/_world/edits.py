"""Finds and adopts edits to a stored run's modules, where the run goes on without its script.

Nothing is imported for that, so a whole file counts, less its comments and layout.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping

from flexiq_mp._world import places, sources
from flexiq_mp._world.parts import Part


def edited_files(world: Part) -> list[str]:
    """The files of the modules that the run uses, and that now hold other code."""
    return sorted(
        source.path
        for source in world.sources.values()
        if source.is_used
        and (text := sources.read(source.path)) not in (None, source.text)
        and sources.digest_of(text or b"") != sources.digest_of(source.text)
    )


def edited_since(digests: Mapping[str, str]) -> list[str]:
    """The same for a run of format 1, which has a digest for each file and no source."""
    texts = {path: text for path in digests if (text := sources.read(path)) is not None}
    return sorted(path for path, text in texts.items() if sources.digest_of(text) != digests[path])


def with_edits(world: Part) -> Part:
    """The world with its modules as they are now, less the variables that the edits bear on."""
    now = {
        name: source._replace(text=text)
        for name, source in world.sources.items()
        if (text := sources.read(source.path)) not in (None, source.text) and text is not None
    }
    edited, mentioned = set[str](), set[str]()
    for name, source in now.items():
        old, new = (
            {ast.dump(node): node for node in sources.syntax_of(each.text).statements}
            for each in (world.sources[name], source)
        )
        for key in old.keys() ^ new.keys():
            edited.update(_assigned(old.get(key) or new[key]))
            mentioned.update(_mentioned(old.get(key) or new[key]))
    current = world.sources | now
    stale = _computed_from(edited, [sources.syntax_of(s.text).statements for s in current.values()])

    def is_kept(place: tuple[object, ...]) -> bool:
        if place in world.libraries:  # The edited module's import may set it in another way.
            return mentioned.isdisjoint([places.package_of(place), *place[1:]])
        return not place or place[1] not in stale

    return world._replace(
        sources=current,
        variables=[each for each in world.variables if all(map(is_kept, each.places))],
        outlines=[each for each in world.outlines if is_kept(each.place)],
        unsent=[each for each in world.unsent if is_kept(each.place)],
    )


def _computed_from(names: set[str], modules: Iterable[list[ast.stmt]]) -> set[str]:
    """The names, and all whose top-level statements use one of them, in any module."""
    waiting = [(set(_mentioned(node)), node) for statements in modules for node in statements]
    while touched := [node for mentioned, node in waiting if not mentioned.isdisjoint(names)]:
        waiting = [pair for pair in waiting if pair[0].isdisjoint(names)]
        names = names.union(*map(_assigned, touched))
    return names


def _mentioned(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield node.name


def _assigned(statement: ast.AST) -> Iterator[str]:
    """The names that a statement binds, or whose objects it may change."""
    if isinstance(statement, sources.DEFINITIONS):
        yield statement.name
        return
    match statement:
        case ast.alias(name=name, asname=alias):
            yield alias or name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case (
            ast.Attribute(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
        ):
            yield name
    for child in ast.iter_child_nodes(statement):
        yield from _assigned(child)
