"""Finds where the user's source changes what a function returned: `get_settings().rate = 0.5`.

Values are followed by names alone, through assignments and into the parameters of functions.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

ANY = ...  # stands for a key that the source does not spell out
_MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "popitem", "remove"}
_MUTATORS |= {"reverse", "setdefault", "sort", "update", "difference_update", "intersection_update"}
_MUTATORS |= {"appendleft", "extendleft", "popleft", "rotate", "subtract", "move_to_end", "fill"}
# Those of models, parsers and sessions. Many of these return their object.
_MUTATORS |= {"train", "to", "half", "fit", "fit_transform", "partial_fit", "mount", "configure"}
# These count if their value is dropped. PyTorch's names end in "_" if they work in place.
_MUTATING = re.compile(r"(set|add|remove|register|enable|disable)(_\w+)?|[a-z]\w*[a-z]_")
_LOADING = re.compile(r"(load|read)(_\w+)?")  # Without arguments, tasks would do so themselves.
_SETTERS = {"setattr", "delattr", "setitem", "delitem"}

Path = tuple[object, ...]  # empty for the result itself, or else the key of one of its entries
_Passing = tuple[ast.AST, str, Path]  # a function, one of its parameters, and what that is given


class Method(NamedTuple):
    """Stands for the keys that a method of the result changes: any, unless it is the user's."""

    name: str
    keys: frozenset[object]  # by the user's methods of that name


def changed_keys(
    function: str, texts: Iterable[str], others: Sequence[str], skipped: Set[str]
) -> frozenset[object]:
    """The attributes and keys that the texts change in the function's result.

    `others` may define functions that the texts use on it. What those named in `skipped` do
    counts only if the texts give them the result.
    """
    texts = list(texts)
    definitions = _Definitions([*texts, *others])
    nodes = [node for text in texts for node in _nodes(_parse(text), skipped)]
    paths = _Flow(definitions.getters_of(function), {}).changes(nodes, definitions)
    return _keys_of(paths)


def changed_variables(function: str, text: str, variables: Iterable[str]) -> frozenset[object]:
    """Those of the variables whose contents a function in this text changes."""
    definitions = _Definitions([text])
    nodes = [node for each in definitions.named(function) for node in ast.walk(each)]
    return _keys_of(_Flow({}, {name: (name,) for name in variables}).changes(nodes, definitions))


def changed_attributes(
    variable: str, texts: Iterable[str], *, is_in_body: bool = False
) -> frozenset[object]:
    """The attributes that the texts change of what has this name, and the methods that may.

    With `is_in_body`, only what the functions of that name do counts.
    """
    texts = list(texts)
    trees = _Definitions(texts).named(variable) if is_in_body else map(_parse, texts)
    nodes = [node for tree in trees for node in ast.walk(tree)]
    renamed = (each.asname for each in nodes if type(each) is ast.alias and each.name == variable)
    aliases: dict[str, Path] = {name: () for name in (variable, *renamed) if name}
    return _keys_of(_Flow({}, aliases).changes(nodes, _Definitions(texts)))


def _keys_of(paths: Iterable[Path]) -> frozenset[object]:
    return frozenset(path[0] if path else ANY for path in paths)


class _Definitions:
    """The functions and methods in the user's source."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = set(texts)
        self.changes: dict[_Passing, list[Path]] = {}  # as far as they have been followed

    def named(self, name: str) -> Iterator[ast.FunctionDef]:
        return (each for each in self._in_texts_with(f"def {name}(") if each.name == name)

    def getters_of(self, function: str) -> dict[str, Path]:
        """The function, and those that end by returning its result or an entry of that."""
        flow, waiting = _Flow({function: ()}, {}), [function]
        while waiting:
            for each in self._in_texts_with(f"{waiting.pop()}("):
                last = each.body[-1]
                path = flow.path(last.value) if type(last) is ast.Return and last.value else None
                # A getter that is named `get` would be taken for that of every dict.
                if path is not None and not (each.name in flow.functions or each.name == "get"):
                    flow.functions[each.name] = path
                    waiting.append(each.name)
        return flow.functions

    def _in_texts_with(self, words: str) -> Iterator[ast.FunctionDef]:
        return (each for text in self._texts if words in text for each in _functions_in(text))


class _Flow:
    """The names in some code that stand for a function, for its result, or for an entry of that."""

    def __init__(self, functions: dict[str, Path], aliases: dict[str, Path]) -> None:
        self.functions = dict(functions)
        self._aliases = aliases

    def changes(self, nodes: list[ast.AST], definitions: _Definitions) -> Iterator[Path]:
        """Yield what the nodes change of the result, also in the functions that they pass it to."""
        known = -1
        while known < (known := len(self._aliases) + len(self.functions)):
            for node in nodes:
                self._follow(node)
        for node in nodes:
            if (path := self._target(node)) is not None:
                yield path
            yield from self._changes_in(self._passed(node, definitions), definitions)
            if (method := _mutating_method(node)) and (path := self.path(method.value)) is not None:
                found = ((each, "self", path) for each in definitions.named(method.attr))
                yield path or (Method(method.attr, _keys_of(self._changes_in(found, definitions))),)

    def _changes_in(self, calls: Iterable[_Passing], definitions: _Definitions) -> Iterator[Path]:
        for call in calls:
            if call not in definitions.changes:
                definitions.changes[call] = []  # for a function that calls itself
                callee, parameter, path = call
                flow = _Flow(self.functions, {parameter: path})
                definitions.changes[call] = [*{*flow.changes([*ast.walk(callee)], definitions)}]
            yield from definitions.changes[call]

    def path(self, node: ast.AST) -> Path | None:
        """The part of the result that an expression gives, if any."""
        match node:
            case ast.Call(callee) if _name_of(callee) in self.functions:
                return self.functions[_name_of(callee)]
            case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
                return self.path(owner)
            case ast.Call(ast.Attribute(owner, "values" | "items")):
                return None if (path := self.path(owner)) is None else path or (ANY,)
            case ast.Name(name):
                return self._aliases.get(name)
            case ast.Attribute(owner, name):
                path = self.path(owner)
                return self._aliases.get(name) if path is None else path or (name,)
            case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "get"), [key, *_]):
                if (path := self.path(owner)) is not None:
                    return path or (key.value if isinstance(key, ast.Constant) else ANY,)
        return None

    def _follow(self, node: ast.AST) -> None:
        match node:
            case ast.alias(name, str(alias)) if name in self.functions:
                self.functions[alias] = self.functions[name]
            case ast.Assign(targets, value):
                for target in targets:
                    self._bind(target, value)
            case ast.AnnAssign(target, value=value) | ast.NamedExpr(target, value) if value:
                self._bind(target, value)
            case ast.withitem(value, ast.expr() as target):
                self._bind(target, value)
            case ast.For(target, values):
                listed = isinstance(values, ast.Tuple | ast.List)
                for value in getattr(values, "elts", ()) if listed else [values]:
                    self._bind(target, value)

    def _bind(self, target: ast.AST, value: ast.AST) -> None:
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            for pair in zip(target.elts, values, strict=False):
                self._bind(*pair)
        elif name := _name_of(target):
            if (path := self.path(value)) is not None:
                self._aliases[name] = path if self._aliases.get(name, path) == path else ()
            elif _name_of(value) in self.functions:
                self.functions.setdefault(name, self.functions[_name_of(value)])

    def _target(self, node: ast.AST) -> Path | None:
        """What this node changes of the result, if anything."""
        match node:
            case ast.Attribute(owner, ctx=context) | ast.Subscript(owner, ctx=context):
                is_change = not isinstance(context, ast.Load) and self.path(owner) is not None
                return self.path(node) if is_change else None
            case ast.AugAssign(ast.Name() as name):
                return self.path(name)
            case ast.Call(callee, [owner, *_]) if _is_setter(callee):
                return self.path(owner)
            case ast.keyword("out", value):
                return self.path(value)
        return None

    def _passed(self, node: ast.AST, definitions: _Definitions) -> Iterator[_Passing]:
        """Yield each function that a call may give a part of the result."""
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), method)) if "self" in self._aliases:
                yield from ((f, "self", self._aliases["self"]) for f in definitions.named(method))
            case ast.Call(callee, arguments, keywords):
                given = [*enumerate(arguments), *((each.arg, each.value) for each in keywords)]
                paths = {at: p for at, each in given if (p := self.path(each)) is not None}
                for each in definitions.named(_name_of(callee)) if paths else ():
                    listed = [*each.args.posonlyargs, *each.args.args]
                    names = [one.arg for one in listed if one.arg not in ("self", "cls")]
                    by_position: dict[object, str] = dict(enumerate(names))
                    yield from ((each, by_position.get(at, str(at)), p) for at, p in paths.items())


def _mutating_method(node: ast.AST) -> ast.Attribute | None:
    """The method that a node calls, if its name says that it changes its object."""
    match node:
        case ast.Call(ast.Attribute(_, name) as method, arguments, keywords):
            is_in_place = any(each.arg == "inplace" for each in keywords)
            if name in _MUTATORS or is_in_place or (name == "eval" and not arguments):
                return method
        case ast.Expr(ast.Call(ast.Attribute(_, name) as method, arguments, keywords)):
            if _MUTATING.fullmatch(name) or (_LOADING.fullmatch(name) and (arguments or keywords)):
                return method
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
def _functions_in(text: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(_parse(text)) if isinstance(node, ast.FunctionDef)]


@functools.lru_cache(256)
def _parse(text: str) -> ast.AST:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])
