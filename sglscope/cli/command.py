"""Turns functions that take groups of flags into commands, and ends a process that is slow to exit."""

import inspect
import os
import re
import threading
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from typer import Typer
from typer.core import TyperCommand


def add_command(app: Typer, command: Callable[..., None]) -> None:
    """Register a command. In --help, the first sentence of a flag group's docstring is its heading."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in parameters if is_dataclass(each.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [each for each in parameters if each.name not in groups]
    flat += [member for group in members.values() for member in group.values()]

    @wraps(command)
    def run(**values: Any) -> None:
        made = {name: groups[name](**{key: values.pop(key) for key in members[name]}) for name in groups}
        command(**made, **values)

    run.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    headings = {key: groups[name].__doc__.partition(".")[0] for name in groups for key in members[name]}
    app.command(cls=type("Command", (_Command,), {"headings": headings}))(run)


class _Command(TyperCommand):
    """A command whose help has the options in sections, without Python's types and ranges."""

    headings: dict[str | None, str]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """What follows `--` goes to the option `command`, since Click would mix it with the arguments."""
        if "--" in args and any(each.name == "command" for each in self.params):
            at = args.index("--")
            args = [*args[:at], *(f"--command={word}" for word in args[at + 1 :])]
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each.metavar or "" for each in self.params if _is_argument(each))
        return [
            "[OPTIONS]",
            *arguments,
            *("[-- COMMAND...]" for each in self.params if each.name == "command"),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for each in self.get_params(ctx):
            name, words = each.get_help_record(ctx) or ("", "")
            words = re.sub(r"\s+\[[^][]*\]$", "", f" {words}").strip()
            if _is_argument(each):
                sections["Arguments"].append((each.metavar or name, words))
            elif name:
                default = f" Default: {each.default}." if each.default and not each.required else ""
                sections.setdefault(self.headings.get(each.name, "Options"), []).append(
                    (name, words + default)
                )
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=24)


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def exit_regardless(seconds: float, status: int = 0) -> None:
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()
