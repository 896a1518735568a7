"""Tells a use of a legacy route or field from a comment or something else of the same name."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import PurePath

from sglscope.deprecations.table import Legacy

_SLASHES = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
_CHARACTER = r"'(?:[^'\\\n]|\\[^\n][^'\n]{0,8})'"
_RAW = r'\bb?r(?P<fence>#*)".*?(?:"(?P=fence)|\Z)'
_CONFIG_NAME = re.compile(
    r"(?:dockerfile|containerfile|(?:gnu)?makefile|procfile|jenkinsfile|justfile|caddyfile|crontab|\.env)(?:[.-]|$)"
)
_CONFIG_FOLDERS = frozenset({"sites-available", "sites-enabled", "cron.d"})
_END_OF_STATEMENT = re.compile(r"[ \t]*(?:#|\n|\Z)")
_START_OF_STATEMENT = re.compile(r"(?<!\\\n)^[ \t]*[rRuU]?\Z", re.MULTILINE)
_END_OF_ROUTE = r"(?![\w(-]|[./]\w)"
_SLASH = re.compile(r"\\?/(?:\((?:\?:)?(?:[\w/]+\|)*)?$")  # It also matches nginx's ^/(health|get_load)$
_LAST_WORD = re.compile(r"""(?:\{\{[^{}]*\}\}|\$\([^()]*\)|\{[^{}\s]*\}|[^\s"'`=,(\[])*+$""")
_ADDRESS = re.compile(r"(?<!file)://|:\d+|:[${%]|^localhost|^\d+\.\d+\.\d+\.\d+")
_PLACEHOLDER = re.compile(r"[${]|%[sv(]")
_FOLDER = re.compile(
    r"^(?:[.~@]|file:|/(?:usr|opt|home|root|bin|sbin|tmp|var|etc|srv|mnt|app|workspace)(?:/|$))"
    r"|(?i:dir|folder|home|pwd|(?:repo|project)_root)(?![a-z])|dirname|/(?:bin|scripts)$"
)
_MODULE_OR_FILE = re.compile(r"""\b(?:from|import|require|open|Path)\s*\(?\s*f?["'`]$""")
_HTTP_CLIENT = re.compile(r"\b(?:curl|wget|http)\s")
_PROSE = re.compile(r"\b(?!(?:GET|POST|PUT|HEAD|location)\b)[A-Za-z]+[.,]? ['`]?/$")
_JOINED_TO_URL = re.compile(
    r"""(?:(?:urljoin|JoinPath)\([^()]*,|URL\(|(?:url|uri|endpoint)\w*(?:\.join\(|\s*[+/])
          |(?:client|session|axios)\.(?:get|post)\(|endpoint["']?\s*[:=])\s*["'`]$
       |\{[\w.]*(?:url|uri)\}$""",
    re.IGNORECASE | re.VERBOSE,
)
_ACCESS = r"""(?:\.get\(\s*\\?["']|\[\s*\\?["']|(?<!\.)\.|/)"""
_CLOSING = r"""(?:\\?["'])?(?:,\s*(?:\{\}|None))?[\])]*"""
_UNWRAPPING = (
    r"""(?:\s*(?:[?!|]|\.(?:unwrap|as_object)\(\)|(?:or|\|\||\?\?) \{\}\)?|\.\(map\[[\]\w{}]+\)))*"""
)
_RECEIVER = re.compile(
    rf"""(\w+){_CLOSING}{_UNWRAPPING}\s*{_ACCESS}$|getattr\([\w.]*?(\w+),\s*["']$|(\w+)\s*\|\s*\{{[\w, ]*$"""
)
_READ = re.compile(r"""(?:[\w\])?!]\s*(?:\.(?:get|pop)\(\s*|\[\s*)\\?["']|(?<!\.)\.|json:"|pointer\("/)$""")
_NOT_A_REPLY = re.compile(r"\b(?:self|cls|this|args)\.$|^\s*(?:from|import)\s")
_CALL_OR_WRITE = re.compile(r"""\s*(?:\(|::<)|["']?\]?\s*=(?!=)""")
_DECLARATION = re.compile(r"""\s*(?:pub(?:\(\w+\))? |readonly )?""")
_TYPE = re.compile(r"\??:\s*(?:(?!True|False|None)[A-Z]|dict|\{\s*\w+\??:\s*number|serde_json)")
_DESTRUCTURING = re.compile(r"[\w\s,:]*\}\s*=(?![=>])\s*([^;\n]*)")


class Language:
    """How a programming language writes its comments and strings."""

    def __init__(self, comment: str, *strings: str, bare_text: bool = False) -> None:
        self.bare_text = bare_text
        """Whether a URL can stand outside quotes, as in a shell script or a configuration file."""
        brackets = r"(?P<open>[(\[{])|(?P<close>[)\]}])"
        self.tokens = re.compile(
            rf"(?s)(?P<comment>{comment})|(?P<string>{'|'.join(strings)})|\\.|{brackets}"
        )


def _quoted(quote: str, one_line: bool = True) -> str:
    line_break = r"\n" if one_line else ""
    return rf"{quote}(?:[^{quote}\\{line_break}]++|\\.)*+{quote}"


def _triple_quoted(quote: str) -> str:
    return rf"{quote * 3}(?:[^{quote}\\]++|\\.|{quote}(?!{quote * 2}))*+{quote * 3}"


_DOUBLE, _SINGLE = _quoted('"'), _quoted("'")

PYTHON = Language(r"#[^\n]*", _triple_quoted('"'), _triple_quoted("'"), _DOUBLE, _SINGLE)
RUST = Language(_SLASHES, _RAW, _quoted('"', one_line=False), _CHARACTER)
GO = Language(_SLASHES, _DOUBLE, r"`[^`]*`", _CHARACTER)
JAVASCRIPT = Language(_SLASHES, _DOUBLE, _SINGLE, _quoted("`", one_line=False))
LIKE_C = Language(_SLASHES, _triple_quoted('"'), _DOUBLE, _CHARACTER)
SHELL_OR_CONFIG = Language(r"(?<!\S)#[^\n]*", _DOUBLE, rf"(?<![A-Za-z]){_SINGLE}", bare_text=True)
JSON = Language(_SLASHES, _DOUBLE, bare_text=True)

_SUFFIXES = {
    PYTHON: "py pyi pyw ipynb",
    RUST: "rs",
    GO: "go",
    JAVASCRIPT: "js jsx mjs cjs ts tsx mts cts",
    LIKE_C: "java kt scala cs c cc cpp h hpp",
    JSON: "json jsonc",
    SHELL_OR_CONFIG: "sh bash zsh ksh fish ps1 sbatch slurm yaml yml toml conf nginx cfg ini env service "
    "tf hcl tpl tmpl template j2 jinja jinja2 mk make dockerfile def pbs rules promql jsonnet libsonnet",
}
_BY_SUFFIX = {f".{suffix}": language for language, names in _SUFFIXES.items() for suffix in names.split()}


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
    """Source text whose comments and docstrings are replaced by spaces, which keeps every offset.

    No parser is used, so a file with a syntax error, a template or a notebook's magics reads like any other.
    """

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


def may_use(source: str, legacy: Legacy) -> bool:
    """Whether the name occurs at all. This quick test rules out nearly every file."""
    if legacy.kind == "field":
        name = legacy.name.rpartition(".")[2]
        return any(spelling in source for spelling in _spellings(name))
    return legacy.kind == "route" and legacy.name.strip("/") in source


def find_uses(code: Code, legacy: Legacy) -> Iterator[int]:
    """The offset of each use."""
    if legacy.kind == "route":
        return _route_uses(code, legacy.name.strip("/"))
    owner, _, field = legacy.name.rpartition(".")
    return _owned_field_uses(code, owner, field) if owner else _loads_field_uses(code, legacy)


# Routes


def _route_uses(code: Code, name: str) -> Iterator[int]:
    for match in re.finditer(rf"(?<![\w-]){re.escape(name)}{_END_OF_ROUTE}", code.text):
        before = code.line_before(match.start())
        if slash := _SLASH.search(before):
            if _leads_to_route(before[: slash.start()], code, match.start()):
                yield match.start()
        elif _JOINED_TO_URL.search(before):
            yield match.start()


def _leads_to_route(before: str, code: Code, offset: int) -> bool:
    """Whether what stands before a slash makes it part of a URL, not of a path, prose or a division."""
    before = before.replace("\\/", "/")  # Some JSON encoders escape slashes.
    word = _LAST_WORD.search(before)
    base, lead = (word[0], before[: word.start()]) if word else ("", before)
    if _ADDRESS.search(base):
        return True
    if _FOLDER.search(base) or _MODULE_OR_FILE.search(lead):
        return False
    if _PLACEHOLDER.search(base) or _HTTP_CLIENT.search(lead):
        return True
    if not code.in_string(offset) and not code.language.bare_text:
        return False
    return base[:1] in ("", "/", "^") and not _PROSE.search(code.string_before(offset))


# Fields


def _loads_field_uses(code: Code, legacy: Legacy) -> Iterator[int]:
    """Uses of a top-level field of /v1/loads. The file must also name that route or a subfield."""
    parts = [old for old, _ in legacy.fields]
    telling_parts = [part for part in parts if part.count("_") >= 2]
    if not re.search("|".join(["v1/loads", *map(_any_spelling, telling_parts)]), code.source):
        return
    part_follows = re.compile(
        rf"{_CLOSING}{_UNWRAPPING}\s*{_ACCESS}(?:{'|'.join(map(_any_spelling, parts))})\b"
    )
    for match in re.finditer(rf"\b{_any_spelling(legacy.name)}\b", code.text):
        start, end = match.span()
        before = code.line_before(start)
        if _CALL_OR_WRITE.match(code.text, end) or _NOT_A_REPLY.search(before):
            continue
        is_text = code.language.bare_text or code.in_string(start)  # Text can hold a JSON path.
        if (
            _READ.search(before)
            or (is_text and part_follows.match(code.text, end))
            or (not code.language.bare_text and _is_declared(code, start, end))
            or _DESTRUCTURING.match(code.text, end, end + 200)
        ):
            yield start


def _is_declared(code: Code, start: int, end: int) -> bool:
    return bool(_DECLARATION.fullmatch(code.line_before(start)) and _TYPE.match(code.text, end))


def _owned_field_uses(code: Code, owner: str, field: str) -> Iterator[int]:
    """Uses of a field that is deprecated only where it is read from `owner`."""
    names_owner = re.compile(_any_spelling(owner))
    if not names_owner.search(code.text):
        return
    gives_owner = re.compile(rf"{names_owner.pattern}{_CLOSING}{_UNWRAPPING}(?:\.clone\(\))?[;\s]*$")
    for match in re.finditer(rf"\b{_any_spelling(field)}\b", code.text):
        start, end = match.span()
        if receiver := _RECEIVER.search(code.before(start)):
            origin = receiver[receiver.lastindex or 0]
        elif unpacked := _DESTRUCTURING.match(code.text, end, end + 200):
            origin = unpacked[1].strip()
        else:
            if names_owner.search(_enclosing_type(code, start)):
                yield start
            continue
        if gives_owner.search(origin) or gives_owner.search(_last_value(code, origin, start)):
            yield start


def _last_value(code: Code, variable: str, offset: int) -> str:
    """The expression most recently assigned to a variable."""
    assignment = rf"\b{re.escape(variable)}(?:, \w+)?(?::[^=\n]*)?\s*:?=(?!=)([^\n]*)"
    values: list[str] = re.findall(assignment, code.before(offset, 20_000))
    return values[-1] if values else ""


def _enclosing_type(code: Code, offset: int) -> str:
    """The line that opens the class, struct or interface of which the line at `offset` is a member."""
    *earlier, line = code.before(offset, 20_000).split("\n")
    opens_type = re.compile(r"\b(?:class|struct|interface|type)\b|\w\??: \{")
    if opens_type.search(line):
        return line
    outer = (other for other in reversed(earlier) if other.strip() and _indent(other) < _indent(line))
    opening = next(outer, "")
    return opening if opens_type.search(opening) else ""


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _spellings(name: str) -> tuple[str, ...]:
    """The name as JSON has it, and as Go and TypeScript would spell it."""
    pascal = name.title().replace("_", "")
    return name, pascal, pascal[0].lower() + pascal[1:]


def _any_spelling(name: str) -> str:
    return f"(?:{'|'.join(map(re.escape, _spellings(name)))})"
