"""Splits shell scripts, Makefiles and Dockerfiles into commands, with their variables filled in.

`shlex` gives no positions and stops at a stray quote, and these files are seldom valid shell as a whole.
"""

import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sglscope.common.errors import InputError
from sglscope.deprecations.files import read_source

MOST_WORDS = 1000
UNKNOWN = "$?"  # It stands for a word that only running the code would tell.

_DOUBLE = r'(?<!\\)"(?:[^"\\]++|\\.)*+"'
_SUBSTITUTION = r"\$\((?:[^()]++|\([^()]*+\))*+\)|\$\{[^}\n]{0,200}+\}|\{\{[^\n{}]*+\}\}"
_PIECE = rf"\\[^\n]|{_DOUBLE}|'[^']*+'|{_SUBSTITUTION}"
_WORD = rf"(?:{_PIECE}|[^\s;&|<>()\\])++"
_TOKEN = re.compile(
    r"(?P<skip>\\[ \t]*\n(?:[ \t]*#[^\n]*\n)*|#[^\n]*|`#[^`]*`)"
    rf"|(?P<redirect>[\d&]?[<>]+&?[ \t]*(?:{_WORD})?)|(?P<word>{_WORD})|(?P<end>[\n;&|()])",
    re.DOTALL,
)
_QUOTING = re.compile(rf"({_DOUBLE}|'[^']*+')|\\(.)", re.DOTALL)
_END_OF_ITEM = re.compile(r"""(?<=["'])[,\]]+$""")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^\]]*\]|[+:?]?)=(.*)", re.DOTALL)
_TABLE_KEY = re.compile(r"^\[[^\]]*\]=")
_DECLARES = frozenset(
    {"export", "local", "readonly", "declare", "typeset", "-a", "-A", "-g", "-r", "-x"}
    | {"ENV", "ARG", "override", "then", "else", "do"}
)
_SOURCES = ("source", ".", "include", "-include")
_REFERENCE = re.compile(
    r"\$\$?(?:(\w+|[@*])|\((\w+)\)|\{(\w+|[@*])(?:\[[^\]]*\])?(?::?[-=+](.*))?\})", re.DOTALL
)
_FUNCTION = re.compile(r"^(?:function +)?([\w-]+) *(?:\(\))? *\{\n(?:.*\n){0,200}?\}", re.MULTILINE)
# A function that does nothing but print, and perhaps exit.
_PRINTER = re.compile(
    r"^(?:function +)?([\w-]+) *(?:\(\))? *\{"
    r"(?:\s*+(?:echo|printf|exit|return)\b(?:>&2|[^\n;|>&])*+[;\n])++\s*\}",
    re.MULTILINE,
)
_STRING = rf"""{_DOUBLE}|'[^'\n]*+'|`[^`]*+`"""
_ITEM = rf"""(?:{_STRING})(?:\.\w+\(\))?|[\w.&]++(?:\([^()]*+\))?"""
_LIST = re.compile(rf"(?:{_STRING})(?:\.\w+\(\))?(?:[\s\\]*+,[\s\\]*+(?:{_ITEM}))*+", re.DOTALL)
_NEARBY = 4000
_DEEPEST = 4
_MOST_SOURCED = 64


class Word(NamedTuple):
    """A word of a command, and where it stands in its file."""

    text: str
    offset: int
    is_direct: bool = True  # It is False for a word that came through a variable, which may hold others.
    is_alternative: bool = False  # It stands in place of the word before it, as a variable's default does.


Command = list[Word]


def mentions_sglang(text: str) -> bool:
    return "sglang" in text


def split(text: str, source: str, start: int) -> list[Command]:
    """The commands of a text that begins at `start` in the source, where it may be quoted or folded."""
    commands: list[Command] = [[]]
    is_verbatim, at, in_array = source.startswith(text, start), start, False
    for token in _TOKEN.finditer(text):
        raw = token[0]
        if is_verbatim:
            at = start + token.start()
        elif token["end"] is None and "$" not in raw:
            at = max(at, source.find(raw.partition("\n")[0][:40], at, at + _NEARBY))
        if token["word"]:
            is_plain = '"' not in raw and "'" not in raw and "\\" not in raw
            commands[-1].append(
                Word(raw if is_plain else _QUOTING.sub(_unquoted, _END_OF_ITEM.sub("", raw)), at)
            )
        elif (
            token["redirect"] and commands[-1][:1] and commands[-1][0].text.lstrip("@") in ("echo", "printf")
        ):
            del commands[-1][0]  # What is echoed into a file may be run, so it is no mere message.
        elif raw == "(" and text[token.start() - 1] == "=":
            in_array = True
        elif token["end"] and not (in_array and raw == "\n"):
            in_array = False
            commands.append([])
    return [command for command in commands if command]


def _unquoted(piece: re.Match[str]) -> str:
    return re.sub(r'\\(["$])', r"\1", piece[1][1:-1]) if piece[1] else piece[2]


class Script:
    """The commands in one file's shell text. A variable stands for all that it may hold at that point."""

    def __init__(
        self, source: str, variables: Mapping[str, Command] | None = None, path: Path | None = None
    ) -> None:
        """With the script's `path`, the files that it sources are read for their variables."""
        self._source = source
        self._paths = [path] if path else []  # The script, and the sourced files that are being read.
        self._sourced = 0
        self._printers = {"echo", "printf"}
        self._variables = ChainMap[str, Command]({}, dict(variables or {}))
        self._read: set[str] = set()  # The variables that were used since they were last set.
        self._missed: set[str] = set()  # Those that were used before they were set.

    def commands(self, text: str, start: int = 0) -> list[Command]:
        commands = split(text, self._source, start)
        self._printers.update(_PRINTER.findall(text))
        for function in _FUNCTION.finditer(text):
            if mentions_sglang(function[0]) and "$@" in function[0].replace("{", ""):
                calls = (each[1:] for each in commands if each[0].text == function[1] and each[1:2] != [])
                self._variables["@"] = [word for call in calls for word in call if word.text != "{"]
        filled_in = list(self._run(commands, 0))
        if self._missed.isdisjoint(self._variables):
            return filled_in
        # A function or a rule has used a variable that is set further down, which a second round knows.
        self._variables = self._variables.new_child()
        return list(self._run(commands, 0))

    def filled_in(self, command: Command) -> list[Command]:
        """The command with its variables filled in, and the commands that its words quote."""
        return list(self._run([command], 0))

    def _run(self, commands: Iterable[Command], depth: int) -> Iterator[Command]:
        for command in commands:
            while command[1:] and command[0].text in _DECLARES:
                command = command[1:]
            if command[0].text.lstrip("@") in self._printers:
                continue
            if command[0].text in _SOURCES and command[1:]:
                self._take_variables(command[1])
            yield from self._assignments(command) or [self._expanded(command)]
            for word in command if depth < _DEEPEST else ():
                if (mentions_sglang(word.text) or "$" in word.text) and re.search(r"\s", word.text):
                    inner = re.sub(r"^[\w-]+\+?=|\$\((?=[^)]*\s)", " ", word.text)
                    yield from self._run(split(inner, self._source, word.offset), depth + 1)

    def _take_variables(self, name: Word) -> None:
        """Set the variables of a sourced file. Their words count as standing where it is sourced."""
        # What leads up to the name, such as "$(dirname "$0")/", usually means the script's own folder.
        tail = re.sub(r"^.*[$)}][^/]*/", "", name.text).lstrip("/")
        places = (path.parent / each for path in self._paths[-1:] for each in (tail, Path(tail).name))
        path = next(filter(os.path.isfile, places), None)
        if path in self._paths:
            return
        text = None
        self._sourced += 1
        with suppress(OSError, InputError):
            text = read_source(path) if path and self._sourced <= _MOST_SOURCED else None
        if path is None or text is None:
            # The file may fill any variable that was only given an empty default.
            for empty in [key for key, value in self._variables.maps[0].items() if not value]:
                self._variables[empty] = [Word(f"${empty}", name.offset)]
            return
        commands = [[word._replace(offset=name.offset) for word in each] for each in split(text, text, 0)]
        source, self._source = self._source, ""  # With no text to search, all words keep that offset.
        self._paths.append(path)
        list(self._run(commands, _DEEPEST))
        self._paths.pop()
        self._source = source

    def _assignments(self, command: Command) -> list[Command]:
        """The new value of each variable, if the command does nothing but assign."""
        first, *rest = command
        if rest and rest[0].text in ("=", ":=", "?=", "+="):
            return [self._assign(first.text, rest[0].text == "+=", rest[1:])]
        if "=" not in first.text:
            return []
        found = [_ASSIGNMENT.fullmatch(word.text) for word in command]
        values = []
        for word, match in zip(command, found, strict=True):
            if match is None:
                break
            value = [each for part in split(match[3], self._source, word.offset) for each in part]
            # An array's items follow as words, and so does the rest of a Makefile's line.
            takes_rest = (
                bool(rest) and not found[1] and (match[3][:1] in "-" or rest[0].text.startswith(("-", "$")))
            )
            value += [each for item in rest for each in self._flags_in(item)] if takes_rest else []
            values.append(self._assign(match[1], match[2] == "+" or match[2].startswith("["), value))
        return values if all(found) or (values and takes_rest) else []

    def _flags_in(self, item: Word) -> Command:
        """An item of an array or a table can be a whole string of flags."""
        text = _TABLE_KEY.sub("", item.text)
        if text and not (text.startswith("--") and " " in text):
            return [item._replace(text=text)]
        return [word for part in split(text, self._source, item.offset) for word in part]

    def _assign(self, name: str, appends: bool, value: Command) -> Command:
        before = self._variables.maps[0].get(name, [])
        refers_to_itself = any(_name_in(word.text) == name for word in value)
        # Two assignments with no use between them are the branches of an `if`, unless one names a program.
        is_branch = name not in self._read and all(map(_holds_arguments, (before, value)))
        kept = before if (appends or is_branch) and not refers_to_itself else []
        if len(kept) >= MOST_WORDS:
            return []
        value = self._expanded(value)
        self._variables[name] = (kept + value if appends else _either(kept, value))[:MOST_WORDS]
        self._read.discard(name)
        return self._variables[name]

    def _expanded(self, command: Command) -> Command:
        expanded: Command = []
        for word in command:
            if "$" not in word.text:
                expanded.append(word)
                continue
            flag, equals, value = word.text.partition("=")
            if equals and flag.startswith("--") and _REFERENCE.fullmatch(value):
                expanded.append(word._replace(text=flag))
                word = word._replace(text=value)
            expanded += self._value_of(word)[: max(MOST_WORDS - len(expanded), 0)]
        return expanded

    def _value_of(self, word: Word) -> Command:
        reference, name = _REFERENCE.fullmatch(word.text.lstrip("@")), _name_in(word.text)
        if reference is None:
            return [word]
        self._read.add(name)
        default = [each for part in split(reference[4] or "", self._source, word.offset) for each in part]
        held = [each._replace(is_direct=False) for each in _either(self._variables.get(name, []), default)]
        if name in self._variables:
            return held
        self._missed.add(name)
        return _either(held, [word])


def _either(first: Command, second: Command) -> Command:
    """The words of two values that a variable may have. Unless they are flags, they take one place."""
    if not (first and second) or any(word.text.startswith("--") for word in first):
        return first + second
    return [*first, second[0]._replace(is_alternative=True), *second[1:]]


def _name_in(text: str) -> str:
    reference = _REFERENCE.fullmatch(text.lstrip("@"))
    return reference[1] or reference[2] or reference[3] if reference else ""


def _holds_arguments(value: Command) -> bool:
    return len(value) < 2 or value[0].text.startswith(("-", "$"))


def quoted_lists(text: str) -> Iterator[Command]:
    """Strings with commas between them, as in a Dockerfile's CMD, or a program that starts another."""
    entry_point: Command = []
    for found in _LIST.finditer(text):
        items = re.compile(_ITEM, re.DOTALL).finditer(text, *found.span())
        command = [
            Word(item[0][1 : item[0].rindex(item[0][0])] if item[0][0] in "\"'`" else UNKNOWN, item.start())
            for item in items
        ]
        instruction = re.search(
            r"^(ENTRYPOINT|CMD)[\s\\]*\[[\s\\]*\Z",
            text[max(found.start() - 40, 0) : found.start()],
            re.MULTILINE,
        )
        if instruction and instruction[1] == "ENTRYPOINT":
            entry_point = command
        yield entry_point + command if instruction and instruction[1] == "CMD" else command
