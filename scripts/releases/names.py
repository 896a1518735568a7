"""Lists the modules, importable names, routes, metrics and environment variables of a release."""

import ast
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from scripts.releases.source import Wheel, assigned, last_name, parse, statements, strings_in

Facts = dict[str, Any]

_VARIABLE = re.compile(r"SGL(?:ANG)?_[A-Z0-9_]*[A-Z0-9]")
_NATIVE_VARIABLE = re.compile(rb"SGLANG_(?:(?!SGLANG_)[A-Z0-9_])+")
_QUOTED_VARIABLE = re.compile(rf"""["']({_VARIABLE.pattern})["']""")
_ROUTE = re.compile(r'@(?:app|router)\.(?:get|post|put|delete|api_route)\(\s*"(/[^"]*)"')
_ROUTE_WARNING = re.compile(r"Endpoint '(/[^']+)' is deprecated[^']*'(/[^']+)'")
_METRIC = re.compile(r"sglang:[A-Za-z]\w+")
# What the client library adds to a metric's name, by the end of its class's name. A gauge gets nothing.
_SUFFIXES = {
    "gaugehistogram": None,
    "histogram": ["_bucket", "_sum", "_count"],
    "summary": ["_sum", "_count"],
    "counter": ["_total"],
}
_ENVIRON = "sglang.srt.environ"


@dataclass
class Module:
    """What one module binds at its top level."""

    defined: set[str] = field(default_factory=set)
    imported: dict[str, str] = field(default_factory=dict)  # Each name, with the module that it comes from.
    takes_all_of: list[str] = field(default_factory=list)
    exported: list[str] | None = None
    lazy: set[str] = field(default_factory=set)  # The names that a module's __getattr__ may serve.
    is_runnable: bool = False
    is_deprecated: bool = False


class ModuleReader:
    """Reads modules, and parses a file only once however many releases have it unchanged."""

    def __init__(self) -> None:
        self.seen: dict[tuple[str, int], Module] = {}

    def read(self, wheel: Wheel, module: str) -> Module:
        key = (wheel.files[module], wheel.archive.getinfo(wheel.files[module]).CRC)
        if key not in self.seen:
            self.seen[key] = _read_module(wheel, module)
        return self.seen[key]


def _read_module(wheel: Wheel, name: str) -> Module:
    text, module = wheel.text(name), Module()
    tree = parse(text)
    for node in statements(tree):
        match node:
            case ast.ClassDef(defined) | ast.FunctionDef(defined) | ast.AsyncFunctionDef(defined):
                module.defined.add(defined)
            case ast.Assign([ast.Name("__all__")], ast.List() | ast.Tuple() as listed):
                module.exported = strings_in(listed)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                module.defined.update(assigned(node))
            case ast.Import(aliases):
                module.imported |= {each.asname or each.name.partition(".")[0]: "" for each in aliases}
            case ast.ImportFrom(_, [ast.alias("*")]):
                module.takes_all_of.append(wheel.imported_from(name, node))
            case ast.ImportFrom(_, aliases):
                module.imported |= {
                    each.asname or each.name: wheel.imported_from(name, node) for each in aliases
                }
            case ast.Delete(targets):
                module.defined -= set(map(last_name, targets))
            case ast.If(ast.Compare(ast.Name("__name__"))):
                module.is_runnable = True
    if "__getattr__" in module.defined:
        function = wheel.definition(name, "__getattr__", tree)[1]
        tables = {each.id for each in ast.walk(function) if isinstance(each, ast.Name)} & module.defined
        for part in (
            function,
            *(
                node
                for node in tree.body
                if isinstance(node, ast.Assign | ast.AnnAssign) and tables & {*assigned(node)}
            ),
        ):
            module.lazy.update(each for each in strings_in(part) if each.isidentifier())
    # A module can also hand every name on to another, or put another in its own place.
    for found in re.finditer(r"return getattr\((\w+), name\)|sys\.modules\[__name__\] = (\w+)", text):
        if source := module.imported.get(alias := found[1] or found[2]):
            module.takes_all_of.append(f"{source}.{alias}")
    module.is_deprecated = (ast.get_docstring(tree) or "").lower().startswith("deprecated")
    return module


def bound_names(modules: dict[str, Module]) -> dict[str, set[str]]:
    """All that can be imported from each module, apart from its submodules."""

    @cache
    def bound(name: str, importers: frozenset[str] = frozenset()) -> set[str]:
        module = modules[name]
        names = module.defined | module.imported.keys()
        for source in module.takes_all_of:
            if source in modules and source not in importers:
                public = {each for each in bound(source, importers | {name}) if not each.startswith("_")}
                names |= set(modules[source].exported or public)
        return names

    return {name: bound(name) | module.lazy for name, module in modules.items()}


def read_routes(wheel: Wheel) -> Facts:
    text = "\n".join(map(wheel.text, wheel.under("sglang.srt.entrypoints")))
    routes: Facts = {route: {} for route in _ROUTE.findall(text)}
    for old, new in _ROUTE_WARNING.findall(text):
        if old in routes:
            routes[old] = {"state": "deprecated", "use": new}
    return routes


def read_metrics(wheel: Wheel) -> Facts:
    """`about` is a metric's description, by which a renamed one is found. It is not stored."""
    metrics: Facts = {}
    for module in wheel.under("sglang.srt"):
        if not re.search('"sglang:[A-Za-z]', wheel.text(module)):
            continue
        for call in ast.walk(wheel.tree(module)):
            if isinstance(call, ast.Call):
                texts = [each for part in (*call.args, *call.keywords) for each in _literal(part)]
                if texts and _METRIC.fullmatch(texts[0]):
                    kind = last_name(call).lower()
                    suffixes = next((each for end, each in _SUFFIXES.items() if kind.endswith(end)), None)
                    name = texts[0].removesuffix("_total") if suffixes == _SUFFIXES["counter"] else texts[0]
                    metrics[name] = {"about": "".join(texts[1:2])} | (
                        {"suffixes": suffixes} if suffixes else {}
                    )
    return metrics


def _literal(node: ast.AST) -> list[str]:
    value = node.value if isinstance(node, ast.keyword) else node
    return strings_in(value) if isinstance(value, ast.Constant) else []


def read_variables(wheel: Wheel, known: set[str]) -> Facts:
    """`known` are those of earlier releases, which count as read if native code still names them."""
    texts = {module: wheel.text(module) for module in wheel.files if ".test." not in f"{module}."}
    variables: Facts = {name: {} for text in texts.values() for name in _QUOTED_VARIABLE.findall(text)}
    for file in wheel.archive.namelist():
        if file.endswith((".so", ".cpp", ".cu", ".cuh", ".h", ".rs")):
            named = {name.decode() for name in _NATIVE_VARIABLE.findall(wheel.archive.read(file))}
            variables |= {name: {} for name in named & known}
    if _ENVIRON not in texts:
        return variables
    registered = re.findall(r"^    (\w+) = Env\w+\(", texts[_ENVIRON], re.MULTILINE)
    variables |= {name: {} for name in registered if _VARIABLE.fullmatch(name)}
    # The prefix SGL_ was first translated to SGLANG_, and then refused.
    checks = [
        text
        for module, text in texts.items()
        if 'startswith("SGL_")' in text and module.startswith("sglang.srt")
    ]
    if checks:
        state = "deprecated" if texts[_ENVIRON] in checks else "refused"
        variables["SGL_*"] = {"state": state}
    return variables | _retired_variables(wheel.tree(_ENVIRON))


def _retired_variables(tree: ast.Module) -> Facts:
    retired: Facts = defaultdict(dict)

    def note(name: str, state: str, advice: list[str]) -> None:
        use = re.search(rf"{_VARIABLE.pattern}$|--[a-z][\w-]+", " ".join(advice).removesuffix("."))
        retired[name] = {"state": state} | ({"use": use[0]} if use and use[0] != name else {})

    for node in ast.walk(tree):
        match node:
            case ast.AnnAssign(ast.Name("REMOVED_ENVS"), _, ast.Dict(keys, values)):
                for key, value in zip(keys, values, strict=True):
                    advice = [each for each in strings_in(value) if each.startswith(("use ", "pass "))]
                    note(strings_in(key)[0], "refused", advice)
            case ast.AnnAssign(ast.Name("_DEPRECATED_ENVS"), _, ast.expr() as table):
                for part in ast.walk(table):
                    if isinstance(part, ast.Dict):
                        for key, value in zip(part.keys, part.values, strict=True):
                            for name in strings_in(key):
                                note(name, "deprecated", strings_in(value))
                    elif isinstance(part, ast.comprehension):
                        for name in strings_in(part.iter):
                            note(name, "deprecated", [])
            case ast.Call(ast.Name(function), [ast.Constant(str(name)), *rest]) if (
                "deprecated_env" in function
            ):
                note(name, "deprecated", [text for each in rest for text in strings_in(each)])
            case ast.Assign([ast.Name(new)], ast.Call(keywords=keywords)):
                for each in keywords:
                    if each.arg == "deprecated_name":
                        note(strings_in(each.value)[0], "deprecated", [new])
    return dict(retired)
