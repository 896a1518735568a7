"""Tells which flags, variables, metrics, routes, modules and names each published release has."""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, Literal, TypeVar

from msgspec import UNSET, Struct, json

from sglscope.sglang.releases import SECTIONS, Release, exact_release

Kind = Literal["flags", "diffusion_flags", "fields", "variables", "metrics", "routes", "modules"]
T = TypeVar("T")

_CACHE_SIZE = 16_384
UNLISTED_PACKAGES = json.decode(SECTIONS["unlisted"], type=tuple[str, ...])


class Filling(Struct, frozen=True):
    """A case in which SGLang itself gives a field of ServerArgs a value."""

    to: Any = UNSET  # It is unset where the value is computed.
    needs: dict[str, str | bool] = {}  # What other fields hold. True stands for anything but None and False.


class Fact(Struct, frozen=True):
    """What one release does with one name. `refused` stops the launch with an error; `gone` is unknown."""

    state: Literal["ok", "deprecated", "refused", "gone"] = "ok"
    use: str | None = None  # The replacement, where the source names one.
    runs: bool = False  # Whether `python -m` does anything with a module.
    suffixes: tuple[str, ...] = ("",)  # Each makes one series of a metric's name.
    # These are for flags. `takes` is argparse's nargs, and `field` is empty if the flag's name gives it.
    takes: str = "1"
    number: bool = False
    choices: tuple[str, ...] | None = None
    renamed: dict[str, str] = {}  # Removed choices, with their replacements.
    field: str = ""
    # These are for fields.
    default: Any = UNSET
    filled: tuple[Filling, ...] = ()

    @property
    def works(self) -> bool:
        return self.state in ("ok", "deprecated")


@cache
def timelines(kind: Kind) -> Mapping[str, Mapping[Release, Fact]]:
    """Each name that any release has, with the releases at which it changes, oldest first."""
    stored = json.decode(SECTIONS[kind], type=dict[str, dict[str, Fact]])
    return {name: _by_release(changes) for name, changes in stored.items()}


def fact(kind: Kind, name: str, release: Release) -> Fact | None:
    """None if no release up to this one has had the name."""
    changes = timelines(kind).get(name, {})
    return next((changes[since] for since in reversed(list(changes)) if since <= release), None)


@cache
def present(kind: Kind, release: Release) -> Mapping[str, Fact]:
    """The names that a release knows, even if only to refuse them."""
    facts = ((name, fact(kind, name, release)) for name in timelines(kind))
    return {name: found for name, found in facts if found and found.state != "gone"}


def field_of(flag: str, found: Fact) -> str:
    return found.field or flag.removeprefix("--").replace("-", "_")


@lru_cache(_CACHE_SIZE)
def _ever_matching(typed: str) -> list[str]:
    return [name for name in timelines("flags") if name.startswith(typed)]


def flags_matching(typed: str, release: Release) -> list[str]:
    """The flags that argparse considers: the one of that name, or else all that begin with it."""
    flags = present("flags", release)
    return [typed] if typed in flags else [name for name in _ever_matching(typed) if name in flags]


@lru_cache(_CACHE_SIZE)
def known_choices(typed: str) -> frozenset[str]:
    """Every choice that a flag, or one that it could abbreviate, has had in any release."""
    matching = (timelines("flags")[name] for name in _ever_matching(typed))
    return frozenset(
        each for changes in matching for found in changes.values() for each in found.choices or ()
    )


def lost_name(module: str, name: str, release: Release) -> str | None:
    """None unless a module has lost the name. Otherwise the module that has it now, or "" if none has."""
    where = None
    for since, homes in _lost_names().get(module, {}).items():
        if since <= release:
            where = next((home for home, names in homes.items() if f" {name} " in f" {names} "), where)
    return None if where == "back" else where


@cache
def _lost_names() -> dict[str, dict[Release, dict[str, str]]]:
    stored = json.decode(SECTIONS["names"], type=dict[str, dict[str, dict[str, str]]])
    return {module: _by_release(changes) for module, changes in stored.items()}


def _by_release(changes: dict[str, T]) -> dict[Release, T]:
    return dict(sorted((_release(label), change) for label, change in changes.items()))


@cache
def _release(label: str) -> Release:
    return exact_release(label) or ()
