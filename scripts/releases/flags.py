"""Lists the launch flags of a release, and the fields of ServerArgs behind them."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from scripts.releases.source import NotConstantError, Wheel, last_name, statements, strings_in

Facts = dict[str, Any]

_HOME = "sglang.srt.server_args"
_CHOICES = "sglang.srt.arg_groups.choices"
_SWITCHES = re.compile(
    r"store_true|store_false|store_const|StoreTrue|StoreConst|BooleanOptional|^DeprecatedAction"
)
_FLAG_AND_WORD = re.compile(r"(--[a-z][\w-]+)(?:([ =])(\w+))?")
_ADVICE = re.compile(
    r"\b(?:[Uu]se|[Pp]ass|alias (?:for|of)|in favou?r of|[Rr]enamed to) [`'\"]?(--.*?)(?: instead|[.;,] |$)"
)
_SAYS_DEPRECATED = re.compile(r"^\W*(?:note: \S+ is )?deprecated", re.IGNORECASE)
_DECLARES = re.compile(r"declare|override|^update$|^dict$")


def read_flags(wheel: Wheel) -> tuple[Facts, Facts]:
    """The flags by name, and the fields by name."""
    classes = _argument_classes(wheel)
    flags: Facts = {}
    fields: Facts = {}
    for module, owner in classes:
        for node in owner.body:
            if isinstance(node, ast.AnnAssign) and not (name := last_name(node.target)).startswith("_"):
                fields[name] = {}
                with suppress(NotConstantError):
                    default = wheel.value(module, node.value or node)
                    # A default can be a sentence or an address, and only names and numbers are kept.
                    if not isinstance(default, str | list) or re.fullmatch(r"[\w{}-]*", str(default)):
                        fields[name]["default"] = default
                flags |= _flags_of_field(wheel, module, name, node.annotation)
    for module, owner in classes:
        for node in owner.body:
            if isinstance(node, ast.FunctionDef) and node.name == "add_cli_args":
                flags |= _added_flags(wheel, module, node, fields)
    for flag in flags.values():
        if advice := _advised(flag.pop("advice", ""), flags):
            flag["use"] = advice
    for name, cases in _set_by_sglang(wheel, fields).items():
        fields[name]["filled"] = cases
    for flag in flags.values():  # The parser's default wins over the field's, except in Python.
        default, field = flag.pop("default", None), fields.get(flag["field"])
        if field and default not in (None, field.get("default")):
            field["filled"] = [*field.get("filled", ()), {"to": default}]
    fields |= {old: {"use": strings_in(new)[0]} for old, new in _table(wheel, _HOME, "RENAMED_KWARGS")}
    for name, table in _table(wheel, _CHOICES, "REMOVED_CHOICES"):
        pairs = _table(wheel, _CHOICES, table.id) if isinstance(table, ast.Name) else _pairs(table)
        renamed = {old: "".join(strings_in(new)) for old, new in pairs}
        for flag in flags.values():
            if flag["field"] == name and "choices" in flag:
                flag["choices"] = [each for each in flag["choices"] if each not in renamed]
                flag["renamed"] = {old: new for old, new in renamed.items() if new in flag["choices"]}
    for name, flag in flags.items():
        if flag["field"] == _field_of(name):
            del flag["field"]
    return flags, fields


def diffusion_flags(wheel: Wheel) -> Facts:
    """`sglang serve` also starts diffusion servers, which have another parser."""
    modules = wheel.under(
        "sglang.multimodal_gen.runtime.server_args", "sglang.multimodal_gen.configs.pipeline_configs.base"
    )
    found = (re.findall(r'add_argument\(\s*"(--[\w-]+)"', wheel.text(module)) for module in modules)
    return {name: {} for names in found for name in names}


def _table(wheel: Wheel, module: str, name: str) -> list[tuple[str, ast.expr]]:
    """The entries of a module's dict; none if the release lacks it."""
    try:
        return _pairs(wheel.definition(module, name)[1]) if module in wheel.files else []
    except NotConstantError:
        return []


def _pairs(table: ast.AST) -> list[tuple[str, ast.expr]]:
    if not isinstance(table, ast.Dict):
        raise ValueError(f"Expected a dict, not {ast.unparse(table)}.")
    return [(strings_in(key)[0], value) for key, value in zip(table.keys, table.values, strict=True)]


def _argument_classes(wheel: Wheel) -> list[tuple[str, ast.ClassDef]]:
    names = ["ServerArgs"]
    with suppress(NotConstantError):
        parts = wheel.definition(_HOME, "_INPUT_NAMESPACES")[1]
        names += [each.id for each in ast.walk(parts) if isinstance(each, ast.Name)]
    found = [wheel.definition(_HOME, name) for name in names]
    return [(module, node) for module, node in found if isinstance(node, ast.ClassDef)]


def _field_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _flags_of_field(wheel: Wheel, module: str, field: str, annotation: ast.expr) -> Facts:
    """The flags that SGLang derives from `field: A[type, "help"]` or `field: A[type, Arg(...)]`."""
    match annotation:
        case ast.Subscript(ast.Name("A" | "Annotated"), ast.Tuple([kind, *notes])):
            pass
        case _:
            return {}
    note = next((each for each in notes if last_name(each) != "NS"), None)
    options = (
        {each.arg: each.value for each in note.keywords} if isinstance(note, ast.Call) else {"help": note}
    )
    if note is None or "no_cli" in options:
        return {}
    if isinstance(more := options.get("action_kwargs"), ast.Dict):
        options |= dict(zip(map(ast.literal_eval, filter(None, more.keys)), more.values, strict=True))
    if "action" not in options:
        written = re.sub(r"^Optional\[(.*)\]$| \| None$", r"\1", ast.unparse(kind))
        if written in ("int", "float"):
            options["type"] = ast.Name(written)
        elif written == "bool":
            options["action"] = ast.Constant("store_true")
        elif re.match(r"[Ll]ist\[", written) and "type_parser" not in options:
            options.setdefault("nargs", ast.Constant("+"))
        elif re.fullmatch(r"Literal\[.*|[A-Z]\w+", written):
            options.setdefault("choices", ast.parse(written, mode="eval").body)
    names = strings_in(options.get("cli_name")) or [f"--{field.replace('_', '-')}"]
    return _flags(wheel, module, None, names + strings_in(options.get("aliases")), field, options)


def _added_flags(wheel: Wheel, module: str, function: ast.FunctionDef, fields: Facts) -> Facts:
    flags: Facts = {}
    for node in statements(function):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(_, "add_argument"), arguments, keywords)):
                options: dict[str | None, Any] = {each.arg: each.value for each in keywords}
                if names := [name for each in arguments for name in strings_in(each)]:
                    # Where the parser's name is no field, SGLang copies the value to that of an alias.
                    targets = [*strings_in(options.get("dest")), *map(_field_of, names)]
                    field = next((each for each in targets if each in fields), targets[0])
                    flags |= _flags(wheel, module, function, names, field, options)
            case ast.For(_, ast.Call(ast.Attribute(ast.Name(table), "items"))) if (
                "error_message" in ast.unparse(node)
            ):
                for name, advice in _table(wheel, module, table):
                    flags[name] = {
                        "field": _field_of(name),
                        "takes": "?",
                        "state": "refused",
                        "advice": strings_in(advice)[0],
                    }
            case ast.For() if "add_argument" in ast.unparse(node):
                raise ValueError(f"{module} adds flags in a loop of a new kind, at line {node.lineno}.")
    return flags


def _flags(
    wheel: Wheel, module: str, scope: ast.AST | None, names: list[str], field: str, options: dict[Any, Any]
) -> Facts:
    action = last_name(options.get("action")) or "".join(strings_in(options.get("action")))
    takes = ast.literal_eval(options["nargs"]) if "nargs" in options else 0 if _SWITCHES.search(action) else 1
    flag: Facts = {"field": field, "takes": str(1 if takes is None else takes)}
    if re.search(r"(?:^|_)(?:int|float)$", last_name(options.get("type"))):
        flag["number"] = True
    if isinstance(options.get("default"), ast.Constant):
        flag["default"] = options["default"].value
    if "choices" in options:
        with suppress(NotConstantError):
            choices = wheel.value(module, options["choices"], scope)
            flag["choices"] = sorted({str(each) for each in choices if each is not None})
    said = " ".join(strings_in(options.get("error_message")) + strings_in(options.get("help")))
    if action.startswith("Deprecated") or _SAYS_DEPRECATED.match(said):
        refuses = "error_message" in options or (
            action == "DeprecatedAction" and _always_raises(wheel, module)
        )
        flag["state"] = "refused" if refuses else "deprecated"
        flag["advice"] = "use " + new[0] if (new := strings_in(options.get("new_flag"))) else said
    if action == "BooleanOptionalAction":
        names = names + [f"--no-{name[2:]}" for name in names]
    return {name: dict(flag) for name in names if name.startswith("--")}


def _always_raises(wheel: Wheel, module: str) -> bool:
    """In older releases DeprecatedAction stops the launch. In later ones it only warns."""
    action = wheel.definition(module, "DeprecatedAction")[1]
    methods = (each for each in ast.walk(action) if isinstance(each, ast.FunctionDef))
    return any(isinstance(each.body[-1], ast.Raise) for each in methods if each.name == "__call__")


def _advised(text: str, flags: Facts) -> str:
    """The flags that a sentence advises, with a value where it names one. None of its other words is kept."""
    advice = _ADVICE.search(text)
    if advice is None or re.search(r" (?:to|or|for) |instead of.*, and ", text[advice.start(1) :]):
        return ""  # The advice has conditions or alternatives.
    words = []
    for name, joint, value in _FLAG_AND_WORD.findall(advice[1]):
        if name in flags:
            is_value = joint == "=" or value.isdigit() or value in flags[name].get("choices", ())
            words += [name, value] if is_value else [name]
    return " ".join(words)


def _set_by_sglang(wheel: Wheel, fields: Facts) -> dict[str, list[Facts]]:
    """The cases in which SGLang itself fills a field, so that its value does not prove a flag.

    A case gives the value if it is a constant, and what other fields must hold for the case to apply.
    """
    cases: dict[str, list[Facts]] = defaultdict(list)
    for module in wheel.under(_HOME, "sglang.srt.arg_groups"):
        for name, value, conditions in _assignments(wheel.tree(module), {}):
            needs = {other: held for other, held in conditions.items() if other in fields and other != name}
            case: Facts = {"needs": needs} if needs else {}
            if isinstance(value, ast.Constant):
                case["to"] = value.value
            if (
                name in fields
                and case.get("to", ...) != fields[name].get("default", ())
                and case not in cases[name]
            ):
                cases[name].append(case)
    return {name: [{}] if {} in found else sorted(found, key=str) for name, found in cases.items() if found}


def _assignments(node: ast.AST, conditions: Facts) -> Iterator[tuple[str, ast.AST, Facts]]:
    match node:
        case ast.If(test, body, others):
            yield from _assignments(ast.Module(body, []), conditions | _required_by(test))
            yield from _assignments(ast.Module(others, []), conditions)
            return
        case ast.Assign([ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name)))], value):
            yield name, value, conditions
            return
        case ast.Attribute(_, name, ast.Store()):
            yield name, node, conditions
        case ast.Return(ast.Dict(keys, values)) | ast.Assign([ast.Name("overrides")], ast.Dict(keys, values)):
            for key, value in zip(keys, values, strict=True):
                yield "".join(strings_in(key)), value, conditions
        case ast.Call(_, _, keywords) if _DECLARES.search(last_name(node)):
            yield from ((each.arg or "", each.value, conditions) for each in keywords)
    for part in ast.iter_child_nodes(node):
        yield from _assignments(part, conditions)
        match part:
            case ast.If(ast.UnaryOp(ast.Not(), test), [*_, ast.Return()], []):
                conditions = conditions | _required_by(test)


def _required_by(test: ast.expr) -> Facts:
    """What a condition needs of fields: a certain text, or True for any value but None and False."""
    match test:
        case ast.BoolOp(ast.And(), parts):
            return {name: value for part in parts for name, value in _required_by(part).items()}
        case ast.Attribute(ast.Name(), name) | ast.Compare(
            ast.Attribute(ast.Name(), name), [ast.IsNot()], [ast.Constant(None)]
        ):
            return {name: True}
        case ast.Compare(ast.Attribute(ast.Name(), name), [ast.Eq()], [ast.Constant(str(value))]):
            return {name: value}
    return {}
