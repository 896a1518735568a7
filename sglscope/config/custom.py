"""Collects a user's own rules and charts, from Python objects and from the files that the user names."""

import json
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.files import read_small_text
from sglscope.diagnosis.rule import Rule
from sglscope.diagnosis.rules import RULES
from sglscope.diagnosis.threshold import Threshold, check_name
from sglscope.model.families import CustomChart, Query
from sglscope.storage.names import check_spelling

TAG = "sglscope"  # If some cells of a notebook have it, only those are run.

_MOST_BYTES = 64 * limits.MIB  # A notebook's outputs can hold megabytes of scripts.
_MAGIC = re.compile(r"(?m)^[%!].*")


def chart(
    title: str,
    series: str,
    *,
    by: str | Sequence[str] | None = None,
    where: Mapping[str, object] | None = None,
    per: str | None = None,
    heat: bool = False,
) -> CustomChart:
    """A chart of any series for the Overview. The options are those of `Fleet.plot`."""
    if not isinstance(title, str) or not title.strip():
        raise InputError("A chart needs a title.")
    return CustomChart(title.strip(), Query.of(series, by, where, per), bool(heat))


class Customizations(NamedTuple):
    """A user's rules and charts."""

    rules: tuple[Rule, ...] = ()
    charts: tuple[CustomChart, ...] = ()

    def adding(self, things: Iterable[object]) -> "Customizations":
        """Each is a chart, a rule, or a rule's class."""
        rules, charts = list(self.rules), list(self.charts)
        for thing in things:
            if isinstance(thing, CustomChart):
                _check_spelling(thing.query)
                charts.append(thing)
                continue
            rule = _checked_rule(thing)
            if rule.id in RULES or rule.id in (each.id for each in rules):
                raise InputError(f"There is a rule named {rule.id} already.")
            rules.append(rule)
        return Customizations(tuple(rules), tuple(dict.fromkeys(charts)))

    def loading(self, path: Path) -> "Customizations":
        """Run a Python file or a notebook, and add the rules and charts that it leaves in variables."""
        module = ModuleType(f"sglscope_custom_{len(sys.modules)}")
        sys.modules[module.__name__] = module  # Dataclasses and the like look their module up.
        module.__file__, found, sources = str(path), self, dict(_sources(path))
        for place, source in sources.items():
            try:
                exec(compile(source, place, "exec"), vars(module))
            except (Exception, SystemExit) as error:
                lines = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
                lines += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
                where, line = next((each for each in reversed(lines) if each[0] in sources), (place, 1))
                why = (
                    error
                    if isinstance(error, InputError)
                    else f"{type(error).__name__}: {getattr(error, 'msg', error)}"
                )
                raise InputError(f"{where}, line {line}: {why}") from None
        for variable, thing in _defined_in(module):
            try:
                found = found.adding([thing])
            except InputError as error:
                raise InputError(f"{_definition(variable, sources) or path}: {error}") from None
        if found == self:
            raise InputError(f"{path} defines no rule and no chart. Assign each to a variable.")
        return found


def _checked_rule(thing: object) -> Rule:
    try:
        rule = thing() if isinstance(thing, type) and issubclass(thing, Rule) else thing
    except TypeError as error:
        raise InputError(f"Each threshold of a rule needs a default: {error}.") from None
    if not isinstance(rule, Rule):
        raise InputError(f"Expected a rule or a chart, not {type(rule).__name__}.")
    if not hasattr(rule, "id") or type(rule).detect is Rule.detect:
        raise InputError(f"The rule {type(rule).__name__} needs an `id` and a method `detect(self, server)`.")
    check_name(rule.id)
    if isinstance(rule, Threshold):
        _check_spelling(rule.query)
    return rule


def _check_spelling(query: Query) -> None:
    """A family cannot be known before its server has answered, but a slip in a name that we know can."""
    for name in filter(None, (query.series, query.per)):
        if not re.fullmatch(r"[\w:]+", name, re.ASCII):
            raise InputError(f"{name[:80]!r} is not the name of a series. Choose labels with `where`.")
        check_spelling(name)
    if not query.series:
        raise InputError("The name of the series is empty.")


def _sources(path: Path) -> Iterator[tuple[str, str]]:
    """Each piece of code, by the name that errors give it."""
    text = read_small_text(path, "file of rules", _MOST_BYTES)
    if path.suffix.lower() != ".ipynb":
        yield str(path), text
        return
    try:
        cells = {
            n: cell for n, cell in enumerate(json.loads(text)["cells"], 1) if cell["cell_type"] == "code"
        }
        tagged = {n: cell for n, cell in cells.items() if TAG in cell.get("metadata", {}).get("tags", ())}
        sources = {n: "".join(cell["source"]) for n, cell in (tagged or cells).items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a Jupyter notebook.") from None
    for number, source in sources.items():
        if not source.startswith("%%"):
            yield f"{path}, cell {number}", _MAGIC.sub("", source)


def _defined_in(module: ModuleType) -> list[tuple[str, object]]:
    """A class counts only if nothing is made from it."""
    found = {
        id(thing): (name, thing)
        for name, value in vars(module).items()
        for thing in (value if isinstance(value, list | tuple) else [value])
        if not name.startswith("_")
    }.values()
    made = [(name, thing) for name, thing in found if isinstance(thing, Rule | CustomChart)]
    classes = [
        (name, thing)
        for name, thing in found
        if isinstance(thing, type)
        and issubclass(thing, Rule)
        and not thing.__module__.startswith("sglscope.")
    ]
    used = {type(thing) for _, thing in made} | {base for _, thing in classes for base in thing.__mro__[1:]}
    return made + [(name, thing) for name, thing in classes if thing not in used]


def _definition(variable: str, sources: Mapping[str, str]) -> str | None:
    for place, source in reversed(list(sources.items())):
        if found := re.search(rf"(?m)^(class +)?{re.escape(variable)}\b", source):
            return f"{place}, line {source.count(chr(10), 0, found.start()) + 1}"
    return None
