"""Finds where the user's source changes what a function returned: `get_settings().rate = 0.5`.

Values are followed by names alone, through assignments and into the parameters of functions.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence, Set

ANY = ...  # stands for a key that the source does not spell out
_MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove"}
_MUTATORS |= {"reverse", "setdefault", "sort", "update", "difference_update", "intersection_update"}
_SETTERS = {"setattr", "delattr", "setitem", "delitem"}

Path = tuple[object, ...]  # empty for the result itself, or else the key of one of its entries


def changed_keys(
    function: str, texts: Iterable[str], others: Sequence[str], skipped: Set[str]
) -> frozenset[object]:
    """The attributes and keys that the texts change in the function's result.

    `others` may define functions that they pass it to. Those named in `skipped` do not count.
    """
    nodes = [node for text in texts for node in _nodes(_parse(text), skipped)]
    flow = _Flow(function)
    known, followed = -1, set[str]()
    while known < (known := len(flow.aliases) + len(flow.functions) + len(nodes)):
        flow.follow(nodes)
        for name in flow.callees - followed:
            followed.add(name)
            for tree in (_parse(text) for text in others if f"def {name}(" in text):
                found = (n for n in _nodes(tree, skipped) if isinstance(n, ast.FunctionDef))
                nodes += [inner for n in found if n.name == name for inner in ast.walk(n)]
    return frozenset(
        path[0] if path else ANY for path in map(flow.target, nodes) if path is not None
    )


class _Flow:
    """The names that stand for a function, for its result, or for an entry of that."""

    def __init__(self, function: str) -> None:
        self.functions = {function}
        self.aliases: dict[str, Path] = {}
        self.callees: set[str] = set()  # which are given one of those

    def follow(self, nodes: list[ast.AST]) -> None:
        definitions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in nodes:
            match node:
                case ast.alias(name, str(alias)) if name in self.functions:
                    self.functions.add(alias)
                case ast.Assign(targets, value):
                    for target in targets:
                        self._bind(_name_of(target), value)
                case ast.AnnAssign(target, value=value) | ast.NamedExpr(target, value) if value:
                    self._bind(_name_of(target), value)
                case ast.Call(callee):
                    self._pass(node, name := _name_of(callee), definitions.get(name))

    def target(self, node: ast.AST) -> Path | None:
        """What this node changes of the result, if anything."""
        match node:
            case ast.Attribute(owner, ctx=context) | ast.Subscript(owner, ctx=context):
                is_change = not isinstance(context, ast.Load) and self._path(owner) is not None
                return self._path(node) if is_change else None
            case ast.AugAssign(ast.Name() as name):
                return self._path(name)
            case ast.Call(callee, [owner, *_]) if _is_setter(callee):
                return self._path(owner)
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS:
                return self._path(owner)
        return None

    def _pass(self, call: ast.Call, name: str, definition: ast.FunctionDef | None) -> None:
        given = [*call.args, *(each.value for each in call.keywords)]
        if any(self._path(each) is not None for each in given):
            self.callees.add(name)
            positional = [*definition.args.posonlyargs, *definition.args.args] if definition else []
            names = [each.arg for each in positional if each.arg not in ("self", "cls")]
            for parameter, value in zip(names, call.args, strict=False):
                self._bind(parameter, value)
            for keyword in call.keywords if definition else ():
                self._bind(keyword.arg or "", keyword.value)

    def _bind(self, name: str, value: ast.AST) -> None:
        if name and (path := self._path(value)) is not None:
            self.aliases[name] = path if self.aliases.get(name, path) == path else ()

    def _path(self, node: ast.AST) -> Path | None:
        match node:
            case ast.Call(callee) if _name_of(callee) in self.functions:
                return ()
            case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
                return self._path(owner)
            case ast.Name(name):
                return self.aliases.get(name)
            case ast.Attribute(owner, name):
                path = self._path(owner)
                return self.aliases.get(name) if path is None else path or (name,)
            case ast.Subscript(owner, key) if (path := self._path(owner)) is not None:
                return path or (key.value if isinstance(key, ast.Constant) else ANY,)
        return None


def _is_setter(callee: ast.AST) -> bool:
    """Whether it changes its first argument, as `setattr` and `mock.patch.object` do."""
    is_patch = isinstance(callee, ast.Attribute) and _name_of(callee.value) == "patch"
    return is_patch or _name_of(callee) in _SETTERS


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _nodes(tree: ast.AST, skipped: Set[str]) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        if getattr(node := waiting.pop(), "name", None) not in skipped or type(node) is ast.alias:
            yield node
            waiting += ast.iter_child_nodes(node)


@functools.lru_cache(256)
def _parse(text: str) -> ast.AST:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])
