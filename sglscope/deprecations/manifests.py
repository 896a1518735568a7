"""Finds the commands in Compose, Kubernetes and Helm files, and the flags in SGLang's own config files."""

import re
from collections.abc import Iterator
from itertools import accumulate

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sglscope.common.errors import InputError
from sglscope.deprecations.shell import UNKNOWN, Command, Script, Word, mentions_sglang, split
from sglscope.sglang import facts
from sglscope.sglang.releases import Release

IMPLIED_LAUNCH = "<sglang>"  # It begins the flags of a server whose command is in an image or another file.

_COMMAND_KEYS = ("entrypoint", "command", "args")
_ACTION = re.compile(r"\{\{(?:(?!\{\{).)*?\}\}|\{%(?:(?!\{%).)*?%\}", re.DOTALL)
_ACTION_LINE = re.compile(r"^[ \t]*(?:\0\x01*[ \t]*)+$", re.MULTILINE)
_COMMAND_KEY = re.compile(r"(\s*(?:- )?)(?:command|args):")
_VALUE = re.compile(r"\.Values((?:\.\w+)+)")
_PLAIN_ACTION = re.compile(r"\.Values\.|^\{\{-? *(?:(?:if|else|end|range|with)\b|/\*|toYaml \. |\. )")
_ANOTHER_PROGRAM = re.compile(r"router|gateway|exporter|bench", re.IGNORECASE)
_ARGUMENTS_KEY = re.compile(r"args|arguments|flags|command", re.IGNORECASE)
_MOST_NESTING = 500


class Manifest:
    """A YAML file. A template's actions are left out, so that each of its branches counts."""

    def __init__(self, source: str, is_template: bool = True) -> None:
        """Raises InputError if it is not YAML."""
        self._source = source
        text = _without_actions(source) if is_template else source
        self._starts = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
        try:
            # Composing builds no objects, so no tag runs anything. The C loader crashes on deep nesting.
            _check_nesting(text)
            self._documents = list(yaml.compose_all(text, yaml.CBaseLoader))
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise InputError("not valid YAML" + (f" at line {mark.line + 1}" if mark else "")) from None

    def commands(self) -> Iterator[Command]:
        seen: set[int] = set()
        pending = [(document, False) for document in self._documents]
        while pending:
            node, is_sglangs = pending.pop()
            if id(node) in seen:  # An alias repeats a node, or even holds itself.
                continue
            seen.add(id(node))
            if isinstance(node, ScalarNode) and mentions_sglang(node.value):
                yield from Script(self._source).commands(node.value, self._offset(node))
            elif isinstance(node, SequenceNode):
                yield self._words(node)
                pending += [(item, is_sglangs) for item in node.value]
            elif isinstance(node, MappingNode):
                entries = _entries(node)
                if image := " ".join(word.text for word in self._image(entries.get("image"))):
                    is_sglangs = mentions_sglang(image) and not _ANOTHER_PROGRAM.search(image)
                yield from self._container(entries, is_sglangs, seen)
                for key, value in entries.items():
                    is_named = (is_sglangs or mentions_sglang(key.lower())) and not _ANOTHER_PROGRAM.search(
                        key
                    )
                    pending.append((value, is_named and not isinstance(value, SequenceNode)))

    def embedded_files(self, name: str) -> Iterator["Manifest"]:
        """The files of this name in ConfigMaps. The text before each is blanked, to keep its offsets."""
        for document in self._documents:
            node = _entries(_entries(document).get("data", document)).get(name)
            if isinstance(node, ScalarNode) and node.style == "|":
                start, end = self._starts[node.start_mark.line + 1], self._starts[node.end_mark.line]
                end += node.end_mark.column
                yield Manifest(re.sub(r"[^\n]", " ", self._source[:start]) + self._source[start:end])

    def flags_at(self, path: tuple[str, ...], release: Release) -> Command:
        """The flags under a key of a chart's values or, with no key, in the file that `--config` names."""
        nodes = self._documents
        for name in path:
            nodes = [found for node in nodes if (found := _entries(node).get(name))]
        flags = [Word(IMPLIED_LAUNCH, 0)]
        for node in nodes:
            for key, value in node.value if isinstance(node, MappingNode) else ():
                flag = f"--{str(key.value).lstrip('-').replace('_', '-')}"
                values = [word for word in self._words(value) if word.text.lower() != "true"]
                is_off = [word.text.lower() for word in values] == ["false"]
                # A chart leaves out what is false. SGLang does so only for a flag that it still accepts.
                known = facts.present("flags", release).get(flag)
                if isinstance(key, ScalarNode) and not (is_off and (path or (known and known.works))):
                    flags += [Word(flag, self._offset(key)), *values]
            flags += self._words(node)
        return flags

    def _container(self, entries: dict[str, Node], is_sglangs: bool, seen: set[int]) -> Iterator[Command]:
        script = Script(self._source, self._environment(entries))
        parts = [entries[key] for key in _COMMAND_KEYS if key in entries]
        words: Command = []
        for part in parts:
            seen.add(id(part))
            if isinstance(part, ScalarNode):
                *earlier, last = script.commands(part.value, self._offset(part)) or [[]]
                yield from earlier
                words += last
            else:
                words += self._words(part)
        if words:
            yield from script.filled_in(words)
        if is_sglangs and (not words or words[0].text.startswith("--")):
            for key, value in entries.items():
                if (
                    _ARGUMENTS_KEY.search(key)
                    and (flags := self._words(value))
                    and flags[0].text.startswith("--")
                ):
                    yield [Word(IMPLIED_LAUNCH, flags[0].offset), *flags]

    def _environment(self, entries: dict[str, Node]) -> dict[str, Command]:
        variables: dict[str, Command] = {}
        for table in filter(None, (entries.get("env"), entries.get("environment"))):
            variables |= {name: self._words(value) for name, value in _entries(table).items()}
            for item in table.value if isinstance(table, SequenceNode) else ():
                if (pair := _entries(item)).keys() >= {"name", "value"}:
                    variables[str(pair["name"].value)] = self._words(pair["value"])
                elif isinstance(item, ScalarNode):
                    name, _, value = item.value.partition("=")
                    variables[name] = self._split(value, item)
        return variables

    def _image(self, node: Node | None) -> Command:
        """An image's name, which Helm's values keep under `repository`; empty if a template fills it."""
        words = self._words(_entries(node).get("repository", node)) if node else []
        return [word for word in words if not word.text.startswith("$")]

    def _words(self, node: Node) -> Command:
        if isinstance(node, ScalarNode):
            return self._split(node.value, node)
        items = node.value if isinstance(node, SequenceNode) else ()
        return [
            Word(each.value if isinstance(each, ScalarNode) else UNKNOWN, self._offset(each))
            for each in items
        ]

    def _split(self, text: str, node: Node) -> Command:
        return [word for command in split(text, self._source, self._offset(node)) for word in command]

    def _offset(self, node: Node) -> int:
        line = min(node.start_mark.line, len(self._starts) - 1)
        return int(min(self._starts[line] + node.start_mark.column, len(self._source)))


def _entries(node: Node) -> dict[str, Node]:
    """A mapping's values by key, with those that `<<` merges into it."""
    pairs = node.value if isinstance(node, MappingNode) else ()
    entries = {key.value: value for key, value in pairs if isinstance(key, ScalarNode)}
    merged = entries.get("<<")
    inherited = merged.value if isinstance(merged, MappingNode) else ()
    return {key.value: value for key, value in inherited if isinstance(key, ScalarNode)} | entries


def _check_nesting(text: str) -> None:
    # Each level needs a bracket, or a column of its own.
    if text.count("[") + text.count("{") + max(map(len, text.split("\n"))) <= _MOST_NESTING:
        return
    depth = 0
    for event in yaml.parse(text, yaml.CBaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MOST_NESTING:
            raise InputError(f"nested more than {_MOST_NESTING} deep")


def _without_actions(source: str) -> str:
    """The same length of text, where an action is a variable, or is blank if it has a line to itself."""

    def marked(action: re.Match[str]) -> str:
        first, *others = action[0].split("\n")
        return "\n".join(["\0".ljust(len(first), "\x01"), *(" " * len(each) for each in others)])

    text = _ACTION_LINE.sub(lambda line: " " * len(line[0]), _ACTION.sub(marked, source))
    # A blank line would end a shell command that goes on below it, so the backslash is carried over.
    text = re.sub(r"(?<=\\\n)(?: +\n)+", lambda blank: blank[0].replace(" \n", "\\\n"), text)
    return text.replace("\0", "$").replace("\x01", "_").replace("\x1a", " ")


def actions_in_command(template: str, offset: int) -> tuple[set[tuple[str, ...]], bool]:
    """What a template puts into the container command at `offset`.

    Gives the keys of the chart's values, and whether a line adds something else, such as a named template.
    """
    lines, here = template.split("\n"), template.count("\n", 0, offset)
    keys = ((n, key) for n in range(here, -1, -1) if (key := _COMMAND_KEY.match(lines[n])))
    first, depth = next(((n, key.end(1)) for n, key in keys), (len(lines), 0))
    values: set[tuple[str, ...]] = set()
    adds_more = False
    for number, line in enumerate(lines[first:]):
        body = line.lstrip()
        indent = len(line) - len(body)
        is_inside = indent > depth or (indent == depth and body.startswith(("-", "args:", "command:")))
        if number and body and not is_inside and not body.startswith(("{{", "{%", "#")):
            break
        # An action that follows a flag on its line gives that flag's value.
        if not re.search(r"--\w|\{\{-? *if ", line) or "range" in line:
            values |= {tuple(path[1:].split(".")) for path in _VALUE.findall(line)}
        adds_more |= body.startswith("{{") and not _PLAIN_ACTION.search(body)
    return values, adds_more
