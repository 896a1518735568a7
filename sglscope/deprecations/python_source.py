"""Checks the imports, engine arguments and commands of Python source, which is parsed and never run."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from math import inf

from sglscope.common.errors import InputError
from sglscope.deprecations import changes
from sglscope.deprecations.flags import check_flags
from sglscope.deprecations.guards import Guards
from sglscope.deprecations.launches import Found, Hit, check_commands
from sglscope.deprecations.python_commands import CommandFinder, called_name
from sglscope.deprecations.table import Legacy
from sglscope.sglang import facts
from sglscope.sglang.releases import Release

_ENGINES = re.compile(r"sglang(?:\.\w+)*\.(?:Engine|Runtime|ServerArgs)")
_DOTTED = re.compile(r"sglang(?:\.\w+)+")
_IMPORT = re.compile(
    r"""(?:^[ \t]*|[;"'] ?)(from[ \t]+sglang[\w.]*[ \t]+import[ \t]*(?:\([\w\s,]*\)|(?:[\w, *]|\\\n)+)"""
    r"|import[ \t]+sglang[\w.]*)",
    re.MULTILINE,
)


def check_python(source: str, release: Release, found: Found) -> None:
    """Raises InputError if the source cannot be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as those of invalid escapes in strings.
            tree = ast.parse(source.rstrip("\x1a\0"))
        _Checker(source, tree, release, found).check()
    except SyntaxError as error:
        raise InputError(f"not valid Python at line {error.lineno}") from None
    except (RecursionError, MemoryError):
        raise InputError("nested too deeply") from None


def check_imports(text: str, release: Release, found: Found) -> None:
    """Check only the import statements, in a script that quotes Python or a file that cannot be parsed."""
    for statement in _IMPORT.finditer(text):
        part = Found()
        try:
            check_python(statement[1], release, part)
        except InputError:
            found.unchecked[statement.start(1)] = "an import that cannot be parsed"
        found.hits += [hit._replace(offset=statement.start(1) + hit.offset) for hit in part.hits]


class _Checker:
    """Checks one parsed file."""

    def __init__(self, source: str, tree: ast.Module, release: Release, found: Found) -> None:
        self._source, self._tree, self._release, self._found = source, tree, release, found
        self._lines = source.split("\n")
        self._starts = list(accumulate((len(line) + 1 for line in self._lines), initial=0))
        self._nodes = self._nodes_near(["sglang"])
        self._aliases: dict[str, str] = {}  # The names that the file binds to something of SGLang's.
        self._starred: list[str] = []
        self._engines: set[str] = set()  # The file's own subclasses of Engine and ServerArgs.
        self._patched: dict[str, int] = {}  # The line at which the file first sets an attribute of a module.

    def check(self) -> None:
        imports = [each for node in self._nodes for each in self._imports(node)]
        self._nodes = self._nodes_near(["sglang", *self._aliases, *[""] * bool(self._starred)])
        for node in self._nodes:
            if isinstance(node, ast.ClassDef) and any(map(_ENGINES.fullmatch, map(self._dotted, node.bases))):
                self._engines.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                dotted = self._dotted(node)
                self._patched[dotted] = min(node.lineno, self._patched.get(dotted, node.lineno))
        if self._engines:
            self._nodes = list(ast.walk(self._tree))
        inner = {id(node.value) for node in self._nodes if isinstance(node, ast.Attribute)}
        others = [each for node in self._nodes if id(node) not in inner for each in self._references(node)]
        hits = [Hit(self._offset(node), legacy) for node, legacy in imports + others if legacy]
        commands, launched = CommandFinder(self._source, self._offset), Found()
        texts = (node.value for node in self._nodes if isinstance(node, ast.Constant))
        if "prepare_server_args" in self._source or any(
            "sglang" in text for text in texts if isinstance(text, str)
        ):
            commands.visit(self._tree)
        check_commands(commands.commands, self._release, launched)
        self._found.unchecked |= launched.unchecked
        self._found.launches |= launched.launches
        self._found.config_files |= launched.config_files
        if hits := hits + launched.hits:
            works = {
                self._offset(node): not (legacy and legacy.breaks_in(self._release))
                for node, legacy in imports
            }
            guards = Guards(self._tree, self._offset, works, self._release)
            self._found.hits += [
                hit._replace(is_fallback=guards.protect(hit.offset, hit.legacy)) for hit in hits
            ]

    def _nodes_near(self, names: list[str]) -> list[ast.AST]:
        """The nodes of the statements that hold one of the names. Walking all would take most of a scan."""
        mentions = re.compile("|".join(map(re.escape, names))).search
        counts = list(accumulate((mentions(line) is not None for line in self._lines), initial=0))
        nodes: list[ast.AST] = [self._tree]
        for node in nodes:
            for child in ast.iter_child_nodes(node):
                # A statement's lines begin below its decorators.
                if (
                    not isinstance(child, ast.stmt)
                    or getattr(child, "decorator_list", None)
                    or counts[child.end_lineno or 0] > counts[child.lineno - 1]
                ):
                    nodes.append(child)
        return nodes

    def _offset(self, node: ast.AST) -> int:
        line, column = getattr(node, "lineno", 1) - 1, getattr(node, "col_offset", 0)
        text = self._lines[line]  # The parser counts columns in bytes.
        return self._starts[line] + (
            column if text.isascii() else len(text.encode()[:column].decode(errors="ignore"))
        )

    def _imports(self, node: ast.AST) -> Iterator[tuple[ast.AST, Legacy | None]]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if _is_sglang(alias.name):
                    self._aliases[alias.asname or "sglang"] = alias.name if alias.asname else "sglang"
                    yield alias, self._module(alias.name, alias)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level and _is_sglang(node.module):
            for alias in node.names:
                self._aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                self._starred += [node.module] * (alias.name == "*")
                legacy = self._name(node.module, alias.name, node)
                yield node if legacy and legacy.kind == "module" else alias, legacy

    def _module(self, name: str, node: ast.AST) -> Legacy | None:
        return changes.module_change(name, self._release) if self._is_listed(name, node) else None

    def _name(self, module: str, name: str, node: ast.AST) -> Legacy | None:
        is_listed = self._is_listed(f"{module}.{name}", node)
        return changes.import_change(module, name, self._release) if is_listed else None

    def _is_listed(self, name: str, node: ast.AST) -> bool:
        if not (is_listed := changes.is_listed(name)):
            self._found.unchecked[self._offset(node)] = f"an import from {'.'.join(name.split('.')[:2])}"
        return is_listed

    def _references(self, node: ast.AST) -> Iterator[tuple[ast.AST, Legacy | None]]:
        if isinstance(node, ast.Attribute):
            # Setting a module's attribute works whether or not it was there, so only its owner matters.
            yield node, self._path(self._dotted(node if isinstance(node.ctx, ast.Load) else node.value), node)
        elif isinstance(node, ast.Name) and self._starred:
            lost = (self._name(module, node.id, node) for module in self._starred)
            yield from (
                (node, legacy)
                for legacy in lost
                if legacy and legacy.kind == "import" and node.id not in self._defined_names
            )
        elif isinstance(node, ast.Call):
            match called_name(node), node.args:
                case "import_module" | "__import__", [ast.Constant(str(name)), *_] if _DOTTED.fullmatch(name):
                    yield node, self._module(name, node)
                case "patch", [ast.Constant(str(name)), *_] if _DOTTED.fullmatch(name):
                    yield node, self._path(name, node, imported=0)
                case "getattr", [owner, ast.Constant(str(name))] if dotted := self._dotted(owner):
                    yield node, self._path(f"{dotted}.{name}", node)
            if _ENGINES.fullmatch(self._dotted(node.func)) or called_name(node) in self._engines:
                for place, name, value in self._keywords(node):
                    yield place, self._argument(name, value)

    @cached_property
    def _defined_names(self) -> set[str]:
        bindings = re.findall(r"\b(?:def|class|as) (\w+)|\b(\w+) =", self._source)
        return {*self._aliases, *map("".join, bindings)}

    @cached_property
    def _functions(self) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        return [each for each in self._nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]

    def _dotted(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return (owner := self._dotted(node.value)) and f"{owner}.{node.attr}"
        return self._aliases.get(node.id, "") if isinstance(node, ast.Name) else ""

    def _path(self, dotted: str, node: ast.AST, imported: int | None = None) -> Legacy | None:
        """Check each step of `a.b.c`, except those that an import statement has taken already."""
        parts = dotted.split(".")
        if imported is None:
            imported = max(
                (each.count(".") for each in self._aliases.values() if f"{dotted}.".startswith(f"{each}.")),
                default=0,
            )
        for depth in range(imported + 1, len(parts)):
            module = ".".join(parts[:depth])
            is_patched = self._patched.get(f"{module}.{parts[depth]}", inf) < getattr(node, "lineno", 0)
            if is_patched or module not in facts.present("modules", self._release):
                break
            if (legacy := self._name(module, parts[depth], node)) and legacy.kind == "import":
                return legacy
        return None

    def _keywords(self, call: ast.Call) -> Iterator[tuple[ast.AST, str, ast.expr]]:
        """A call's keywords, with those of each dict that it unpacks."""
        for keyword in call.keywords:
            if keyword.arg:
                yield keyword, keyword.arg, keyword.value
            elif entries := list(self._entries(keyword.value, call)):
                yield from entries
            else:
                self._found.unchecked[self._offset(keyword)] = "arguments that are put together at run time"

    def _entries(self, table: ast.expr, call: ast.Call) -> Iterator[tuple[ast.AST, str, ast.expr]]:
        match table:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant):
                        yield key, str(key.value), value
            case ast.Call(ast.Name("dict") | ast.Attribute(_, "update"), arguments, keywords):
                yield from ((each, each.arg, each.value) for each in keywords if each.arg)
                for argument in arguments:
                    yield from self._entries(argument, call) if isinstance(argument, ast.Dict) else ()
            case ast.Name(name):
                around = [
                    each for each in self._functions if each.lineno <= call.lineno <= (each.end_lineno or 0)
                ]
                for node in ast.walk(around[-1]) if around else self._tree.body:
                    match node:
                        case ast.Assign([ast.Name(bound)], value) | ast.AnnAssign(
                            ast.Name(bound), _, ast.expr() as value
                        ) if bound == name and not isinstance(value, ast.Name):
                            yield from self._entries(value, call)
                        case ast.Assign(
                            [ast.Subscript(ast.Name(bound), ast.Constant(str(entry)))], value
                        ) if bound == name:
                            yield node, entry, value
                        case ast.Call(ast.Attribute(ast.Name(bound), "update")) if bound == name:
                            yield from self._entries(node, call)

    def _argument(self, name: str, value: ast.expr) -> Legacy | None:
        legacy = changes.argument_change(name, self._release)
        if legacy is None and isinstance(value, ast.Constant) and isinstance(value.value, str):
            # Python's callers pass no parser, so only the values that SGLang refuses by name stop them.
            flag = f"--{name.replace('_', '-')}"
            if (found := facts.present("flags", self._release).get(flag)) and value.value in found.renamed:
                return next(check_flags([flag, value.value], self._release)).legacy
        return legacy


def _is_sglang(module: str) -> bool:
    return module.partition(".")[0] == "sglang"
