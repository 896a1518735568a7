"""Tells whether Python code goes on when something of SGLang's is missing."""

import ast
import operator
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from sglscope.deprecations.python_commands import called_name
from sglscope.deprecations.table import Legacy
from sglscope.sglang.releases import Release, exact_release

_ANYTHING = {"Exception", "BaseException"}
_CATCHES = {
    "module": {"ImportError", "ModuleNotFoundError", *_ANYTHING},
    "import": {"ImportError", *_ANYTHING},
    "attribute": {"AttributeError", *_ANYTHING},
    "argument": {"TypeError"},
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_SGLANGS_VERSION = re.compile(r"sgl.*ver|ver.*sgl", re.IGNORECASE)


class Guards:
    """The `try` and `if` statements of one file."""

    def __init__(
        self,
        tree: ast.Module,
        offset_of: Callable[[ast.AST], int],
        works: Mapping[int, bool],
        release: Release,
    ) -> None:
        """`works` maps the offset of each import from SGLang to whether the release has that name."""
        self._tree, self._offset_of, self._works, self._release = tree, offset_of, works, release
        self._children: dict[ast.AST, list[ast.AST]] = {}

    @cached_property
    def _values(self) -> dict[str, ast.expr]:
        assignments = (node for node in ast.walk(self._tree) if isinstance(node, ast.Assign))
        return {
            each.id: node.value for node in assignments for each in node.targets if isinstance(each, ast.Name)
        }

    def protect(self, offset: int, legacy: Legacy) -> bool:
        """Whether the use at this offset is never reached on the release, or its failure is handled."""
        is_attribute = legacy.kind == "import" and offset not in self._works
        catches = _CATCHES.get("attribute" if is_attribute else legacy.kind, set())
        name, protected = legacy.name.rpartition(".")[2], False
        for node, child in self._around(offset):
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    protected = False  # A `try` around a definition does not cover its calls.
                case ast.Try(body, handlers) if child in body:
                    protected = protected or any(_handles(each, catches) for each in handlers)
                case ast.Try(body, handlers, others) if child in handlers or child in others:
                    tried = self._imports_in(body)
                    if tried and all(tried) == (child in handlers):
                        return True
                case ast.With(items, body) if child in body:
                    calls = (each.context_expr for each in items if isinstance(each.context_expr, ast.Call))
                    protected = protected or any(
                        called_name(each) == "suppress" and _names(each) & catches for each in calls
                    )
                case ast.If(test) | ast.IfExp(test) if child is not test:
                    in_body = child in node.body if isinstance(node, ast.If) else child is node.body
                    if self._outcome(test, name) == (not in_body):
                        return True
        return protected

    def _around(self, offset: int) -> Iterator[tuple[ast.AST, ast.AST]]:
        """The (parent, child) pairs of nodes that contain the offset, from the outermost inwards."""
        node: ast.AST = self._tree
        while True:
            if node not in self._children:
                placed = (each for each in ast.iter_child_nodes(node) if hasattr(each, "lineno"))
                self._children[node] = sorted(placed, key=self._offset_of)
            if not (begun := bisect_right(self._children[node], offset, key=self._offset_of)):
                return
            child = self._children[node][begun - 1]
            yield node, child
            node = child

    def _imports_in(self, body: list[ast.stmt]) -> list[bool]:
        nodes = (
            each
            for statement in body
            for each in ast.walk(statement)
            if isinstance(each, ast.alias | ast.ImportFrom)
        )
        return [self._works[offset] for offset in map(self._offset_of, nodes) if offset in self._works]

    def _outcome(self, test: ast.expr, missing: str, depth: int = 0) -> bool | None:
        """The value of a condition on a release that lacks `missing`, or None if it is unknown."""
        match test:
            case ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"):
                return False
            case ast.Name(name) if name in self._values and depth < 4:
                return self._outcome(self._values[name], missing, depth + 1)
            case ast.UnaryOp(ast.Not(), inner):
                outcome = self._outcome(inner, missing, depth)
                return None if outcome is None else not outcome
            case ast.BoolOp(how, parts):
                outcomes, decisive = (
                    [self._outcome(each, missing, depth) for each in parts],
                    isinstance(how, ast.Or),
                )
                return decisive if decisive in outcomes else None if None in outcomes else not decisive
            case ast.Call(_, [*_, ast.Constant(str(name))]) if called_name(test) in ("hasattr", "find_spec"):
                return False if _is_named(name, missing) else None
            case ast.Compare(ast.Constant(str(name)), [ast.In() | ast.NotIn() as how]) if _is_named(
                name, missing
            ):
                return isinstance(how, ast.NotIn)
            case ast.Compare(left, [how], [right]) if type(how) in _COMPARISONS:
                sides = [self._as_release(left), self._as_release(right)]
                if all(sides) and any(map(self._is_installed_release, (left, right))):
                    return _COMPARISONS[type(how)](*sides)
        return None

    def _is_installed_release(self, node: ast.expr) -> bool:
        sources = [node, *(self._values[each] for each in _names(node) if each in self._values)]
        return _literal_release(node) is None and any(
            _SGLANGS_VERSION.search(ast.unparse(each)) for each in sources
        )

    def _as_release(self, node: ast.expr) -> Release | None:
        return self._release if self._is_installed_release(node) else _literal_release(node)


def _literal_release(node: ast.expr) -> Release | None:
    """The release in `"0.5.8"`, `Version("0.5.8")` or `(0, 5, 8)`."""
    match node:
        case ast.Constant(str(text)) | ast.Call(_, [ast.Constant(str(text))]):
            return exact_release(text)
        case ast.Tuple(parts):
            return exact_release(".".join(map(ast.unparse, parts)))
    return None


def _is_named(text: str, name: str) -> bool:
    return text.rpartition(".")[2].lstrip("-").replace("-", "_") == name.lstrip("-").replace("-", "_")


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _handles(handler: ast.ExceptHandler, catches: set[str]) -> bool:
    """Whether the handler catches the error and then lets the program go on."""
    last = handler.body[-1]
    exits = (
        isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) and called_name(last.value) == "exit"
    )
    caught = _names(handler.type) if handler.type else _ANYTHING
    return bool(caught & catches) and not exits and not isinstance(last, ast.Raise)
