"""Gives the modules of a wheel as syntax trees, and works out constants without running anything."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

_COLLECTIONS = frozenset({"list", "tuple", "set", "frozenset", "sorted", "get_args"})


class NotConstantError(Exception):
    """The expression's value is known only when the code runs."""


class Wheel:
    """The Python modules of one release, by their dotted names."""

    def __init__(self, path: Path) -> None:
        self.archive = ZipFile(path)
        self.files = {
            name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name
            for name in sorted(self.archive.namelist())
            if name.startswith("sglang/") and name.endswith(".py")
        }
        self._trees: dict[str, ast.Module] = {}

    def text(self, module: str) -> str:
        return self.archive.read(self.files[module]).decode("utf-8-sig")

    def tree(self, module: str) -> ast.Module:
        if module not in self._trees:
            self._trees[module] = parse(self.text(module))
        return self._trees[module]

    def under(self, *packages: str) -> list[str]:
        return [name for name in self.files if f"{name}.".startswith(tuple(f"{p}." for p in packages))]

    def imported_from(self, module: str, statement: ast.ImportFrom) -> str:
        """The absolute name of the module that a `from` statement names."""
        if not statement.level:
            return statement.module or ""
        folders = self.files[module].split("/")[: -statement.level]
        return ".".join([*folders, *filter(None, [statement.module])])

    def definition(self, module: str, name: str, scope: ast.AST | None = None) -> tuple[str, ast.AST]:
        """The module that defines a name, and the class, the function or the assigned expression."""
        for body in (scope, None) if scope else (None,):
            for node in statements(body or self.tree(module)):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                    return module, node
                if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and name in assigned(node):
                    return module, node.value
                if isinstance(node, ast.ImportFrom) and self.imported_from(module, node) in self.files:
                    for alias in node.names:
                        if (alias.asname or alias.name) == name:
                            return self.definition(self.imported_from(module, node), alias.name)
        raise NotConstantError

    def value(self, module: str, node: ast.AST, scope: ast.AST | None = None) -> Any:
        """A constant's value. Every collection becomes a list, and a dict becomes the list of its keys."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                parts = [(item, self.value(module, item, scope)) for item in items]
                return [
                    x for item, part in parts for x in (part if isinstance(item, ast.Starred) else [part])
                ]
            case ast.Dict(keys) if all(keys):
                return [self.value(module, key, scope) for key in keys if key]
            case ast.BinOp(left, ast.Add(), right):
                return self.value(module, left, scope) + self.value(module, right, scope)
            case ast.Starred(inner) | ast.Call(ast.Attribute(inner, "keys")):
                return self.value(module, inner, scope)
            case ast.Subscript(ast.Name("Literal"), inner):
                found = self.value(module, inner, scope)
                return found if isinstance(found, list) else [found]
            case ast.Call(ast.Name(function), [inner]) if function in _COLLECTIONS:
                return self.value(module, inner, scope)
            case ast.Call(ast.Name(function), []):
                home, called = self.definition(module, function, scope)
                if isinstance(called, ast.FunctionDef) and isinstance(last := called.body[-1], ast.Return):
                    return self.value(home, last.value or last, called)
            case ast.Attribute(ast.Name(owner), name):
                home, defined = self.definition(module, owner, scope)
                if isinstance(defined, ast.ClassDef):
                    return self.value(*self.definition(home, name, defined), defined)
            case ast.Name(name):
                home, defined = self.definition(module, name, scope)
                found = self.value(home, defined, scope if home == module else None)
                added = self._added_to(home, name, scope if scope and home == module else self.tree(home))
                return found + added if added else found
        raise NotConstantError

    def _added_to(self, module: str, name: str, scope: ast.AST) -> list[Any]:
        added: list[Any] = []
        for node in statements(scope):
            match node:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), how), [item])) if owner == name:
                    value = self.value(module, item, scope)
                    added += value if how in ("extend", "update") else [value]
                case ast.AugAssign(ast.Name(owner), _, items) if owner == name:
                    added += self.value(module, items, scope)
        return added


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Such as those of invalid escapes in strings.
        return ast.parse(text)


def statements(scope: ast.AST) -> Iterator[ast.AST]:
    """The statements of one scope, with those under its `if`, `try`, `for` and `with`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.If) and re.fullmatch(
            r"(?:\w+\.)?TYPE_CHECKING|__name__ == '__main__'", ast.unparse(node.test)
        ):
            yield node  # Its body does not run when the module is imported.
            yield from statements(ast.Module(node.orelse, []))
        elif isinstance(node, ast.stmt | ast.ExceptHandler):
            yield node
            if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                yield from statements(node)


def assigned(node: ast.Assign | ast.AnnAssign) -> list[str]:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]


def strings_in(node: ast.AST | None) -> list[str]:
    found = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant)) if node else ()
    return [each for each in found if isinstance(each, str)]


def last_name(node: ast.AST | None) -> str:
    """The `b` of `b`, `a.b` or `a.b()`."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
