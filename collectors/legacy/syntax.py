"""Just enough of each language to tell code from comments, and strings from the rest.

No parser is used, so a file with a syntax error, a template or a notebook's magics reads like any other.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Language:
    tokens: re.Pattern[str]
    bare_text: bool = False
    """Whether a URL can stand outside quotes, as in a shell script or a configuration file."""


def _language(comment: str, *strings: str, bare_text: bool = False) -> Language:
    tokens = (
        rf"(?P<comment>{comment})|(?P<string>{'|'.join(strings)})|\\.|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
    )
    return Language(re.compile(tokens, re.DOTALL), bare_text)


def _quoted(quote: str, one_line: bool = True) -> str:
    line_break = r"\n" if one_line else ""
    return rf"{quote}(?:[^{quote}\\{line_break}]++|\\.)*+{quote}"


def _triple_quoted(quote: str) -> str:
    return rf"{quote * 3}(?:[^{quote}\\]++|\\.|{quote}(?!{quote * 2}))*+{quote * 3}"


_SLASHES = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_CHARACTER = r"'(?:[^'\\\n]|\\[^\n][^'\n]{0,8})'"
_RAW = r'\bb?r(?P<fence>#*)".*?(?:"(?P=fence)|\Z)'
_DOUBLE, _SINGLE = _quoted('"'), _quoted("'")

PYTHON = _language(r"#[^\n]*", _triple_quoted('"'), _triple_quoted("'"), _DOUBLE, _SINGLE)
RUST = _language(_SLASHES, _RAW, _quoted('"', one_line=False), _CHARACTER)
GO = _language(_SLASHES, _DOUBLE, r"`[^`]*`", _CHARACTER)
JAVASCRIPT = _language(_SLASHES, _DOUBLE, _SINGLE, _quoted("`", one_line=False))
LIKE_C = _language(_SLASHES, _triple_quoted('"'), _DOUBLE, _CHARACTER)
SHELL_OR_CONFIG = _language(r"(?<!\S)#[^\n]*", _DOUBLE, rf"(?<![A-Za-z]){_SINGLE}", bare_text=True)
JSON = _language(_SLASHES, _DOUBLE, bare_text=True)

_SUFFIXES = {
    PYTHON: "py pyi pyw ipynb",
    RUST: "rs",
    GO: "go",
    JAVASCRIPT: "js jsx mjs cjs ts tsx mts cts",
    LIKE_C: "java kt scala cs c cc cpp h hpp",
    JSON: "json jsonc",
    SHELL_OR_CONFIG: "sh bash zsh ksh fish ps1 sbatch slurm yaml yml toml conf nginx cfg ini env service "
    "tf hcl tpl tmpl template j2 mk dockerfile",
}
_BY_SUFFIX = {f".{suffix}": language for language, names in _SUFFIXES.items() for suffix in names.split()}
_CONFIG_NAME = re.compile(r"(?:dockerfile|containerfile|makefile|justfile|caddyfile|crontab|\.env)(?:[.-]|$)")
_CONFIG_FOLDERS = frozenset({"sites-available", "sites-enabled", "cron.d"})
_END_OF_STATEMENT = re.compile(r"[ \t]*(?:#|\n|\Z)")
_START_OF_STATEMENT = re.compile(r"(?<!\\\n)^[ \t]*[rRuU]?\Z", re.MULTILINE)


def language_by_name(path: PurePath) -> Language | None:
    name = path.name.lower()
    if language := _BY_SUFFIX.get(path.suffix.lower()):
        return language
    return SHELL_OR_CONFIG if _CONFIG_NAME.match(name) or path.parent.name in _CONFIG_FOLDERS else None


def language_by_shebang(text: str) -> Language | None:
    if not text.startswith("#!"):
        return None
    interpreter = text.partition("\n")[0]
    if "python" in interpreter or "uv run" in interpreter:
        return PYTHON
    return JAVASCRIPT if "node" in interpreter else SHELL_OR_CONFIG


class Code:
    """A source text with its comments and docstrings turned to spaces, so that offsets still hold."""

    def __init__(self, source: str, language: Language) -> None:
        self.source = source
        self.language = language
        self._string_edges: list[int] = []
        parts, copied, depth = [], 0, 0
        for token in language.tokens.finditer(source):
            kind = token.lastgroup
            if kind == "string" and language is PYTHON and depth == 0 and _stands_alone(token):
                kind = "comment"
            if kind == "comment":
                parts += [source[copied : token.start()], re.sub(r"[^\n]", " ", token[0])]
                copied = token.end()
            elif kind == "string":
                self._string_edges += token.span()
            elif kind is not None:
                depth = depth + 1 if kind == "open" else max(depth - 1, 0)
        self.text = "".join([*parts, source[copied:]])

    def in_string(self, offset: int) -> bool:
        return bisect_right(self._string_edges, offset) % 2 == 1

    def string_before(self, offset: int) -> str:
        """What precedes `offset` within its string; empty outside strings."""
        if not self.in_string(offset):
            return ""
        opening = self._string_edges[bisect_right(self._string_edges, offset) - 1]
        return self.before(offset)[opening - offset :]

    def before(self, offset: int, length: int = 200) -> str:
        return self.text[max(offset - length, 0) : offset]

    def line_before(self, offset: int) -> str:
        return self.before(offset).rpartition("\n")[2]


def _stands_alone(string: re.Match[str]) -> bool:
    source, start = string.string, string.start()
    return bool(
        _END_OF_STATEMENT.match(source, string.end())
        and _START_OF_STATEMENT.search(source, max(start - 200, 0), start)
    )
