"""Finds the commands that Python code puts together from lists and strings."""

import ast
import re
from collections import ChainMap
from collections.abc import Callable

from sglscope.deprecations.manifests import IMPLIED_LAUNCH
from sglscope.deprecations.shell import MOST_WORDS, UNKNOWN, Command, Script, Word, mentions_sglang, split

_MESSAGE = re.compile(
    r"print|debug|info|warn|warning|error|exception|critical|echo|skip|fail|\w*(?:Error|Exception)"
)
_PASSES_ON = frozenset({"split", "join", "list", "tuple", "format", "strip", "dedent", "copy"})


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class CommandFinder(ast.NodeVisitor):
    """Follows assignments, `+=`, `append` and `extend`, in order. Each branch of an `if` counts."""

    def __init__(self, source: str, offset_of: Callable[[ast.expr], int]) -> None:
        self.commands: list[Command] = []
        self._source, self._offset_of = source, offset_of
        self._variables = ChainMap[str, Command]()

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self._variables = self._variables.new_child()
        self.generic_visit(node)
        self._variables = self._variables.parents

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Expr(self, node: ast.Expr) -> None:
        if not isinstance(node.value, ast.Constant):  # That is a docstring.
            self.generic_visit(node)

    def visit_Raise(self, node: ast.AST) -> None:
        """A command in a message or in a comparison is not run."""

    visit_Assert = visit_Compare = visit_Raise

    def visit_keyword(self, node: ast.keyword) -> None:
        if node.arg not in ("help", "description", "epilog"):
            self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        self.generic_visit(node)
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if node.value:
                self._variables[_key(target)] = self._words(node.value)

    visit_AnnAssign = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.generic_visit(node)
        self._extend(node.target, self._words(node.value))

    def visit_Call(self, node: ast.Call) -> None:
        name = called_name(node)
        if _MESSAGE.fullmatch(name):
            return
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and name in ("append", "extend", "insert") and node.args:
            self._extend(node.func.value, self._words(node.args[-1]))
        elif name == "prepare_server_args" and node.args:
            self.commands.append([Word(IMPLIED_LAUNCH, self._offset_of(node)), *self._words(node.args[0])])
        elif len(node.args) > 2:  # Such as asyncio.create_subprocess_exec("python", "-m", ...).
            self._note(self._items(node.args))

    def visit_List(self, node: ast.List | ast.Tuple | ast.BinOp) -> None:
        self.generic_visit(node)
        self._note(self._words(node))

    visit_Tuple = visit_BinOp = visit_List

    def visit_Constant(self, node: ast.Constant | ast.JoinedStr) -> None:
        if mentions_sglang(text := _text(node)):
            self.commands += Script(self._source).commands(text, self._offset_of(node))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        self.visit_Constant(node)
        self._note(self._words(node))

    def _note(self, command: Command) -> None:
        if any(mentions_sglang(word.text) for word in command):
            self.commands.append(command)

    def _extend(self, target: ast.expr, words: Command) -> None:
        if (key := _key(target)) in self._variables and len(self._variables[key]) < MOST_WORDS:
            self._variables[key] = (self._variables[key] + words)[:MOST_WORDS]
            self._note(self._variables[key])

    def _items(self, items: list[ast.expr]) -> Command:
        words: Command = []
        for item in items:
            if text := _text(item):
                words.append(Word(text, self._offset_of(item)))
            else:
                words += self._words(item) or [Word(UNKNOWN, self._offset_of(item))] * (
                    not isinstance(item, ast.Starred)
                )
        return words[:MOST_WORDS]

    def _words(self, node: ast.expr) -> Command:
        match node:
            case ast.List(items) | ast.Tuple(items):
                return self._items(items)
            case ast.BinOp(left, ast.Add(), right) | ast.IfExp(_, left, right):
                return (self._words(left) + self._words(right))[:MOST_WORDS]
            case ast.Dict(_, values):  # In a table of flags, any entry may be the one that is used.
                entries = [words for words in map(self._words, values) if words]
                if entries and all(words[0].text.startswith("--") for words in entries):
                    return [word for words in entries for word in words][:MOST_WORDS]
            case ast.Subscript(inner, ast.Name() | ast.Attribute() | ast.Constant(str())):
                if (words := self._words(inner)) and words[0].text.startswith("--"):
                    return words
            case ast.Starred(inner) | ast.BinOp(inner, ast.Mod()):
                return self._words(inner)
            case ast.Call(ast.Attribute(inner, name), arguments) if name in _PASSES_ON:
                return self._words(
                    arguments[0] if arguments and name in ("split", "join", "dedent") else inner
                )
            case ast.Call(ast.Name(name), [inner]) if name in _PASSES_ON:
                return self._words(inner)
            case ast.Constant(str()) | ast.JoinedStr():
                last = split(_text(node).strip(), self._source, self._offset_of(node))[-1:]
                return [
                    each
                    for command in last
                    for word in command
                    for each in self._held(word.text[1:] if word.text.startswith("$") else "", word)
                ]
        key = _key(node)
        return self._held(key, Word(f"${key}" if key else UNKNOWN, self._offset_of(node)))

    def _held(self, key: str, otherwise: Word) -> Command:
        if key and key in self._variables:
            return [word._replace(is_direct=False) for word in self._variables[key]]
        return [otherwise]


def _key(node: ast.expr) -> str:
    """The name of a variable or of an attribute, or "" for any other expression."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _text(node: ast.expr) -> str:
    """A string's text, where each of an f-string's expressions is a shell variable."""
    if isinstance(node, ast.FormattedValue):
        return f"${node.value.id}" if isinstance(node.value, ast.Name) else UNKNOWN
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_text, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
