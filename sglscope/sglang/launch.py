"""Works out the flags that a server was launched with, from `/server_info` or from its log's start line.

Flags can hold keys. So a value is kept only if it is one of the flag's choices, or the number that the flag
takes.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import UNSET

from sglscope.sglang import facts
from sglscope.sglang.facts import Fact, Filling
from sglscope.sglang.releases import NEWEST, RELEASES, Release, exact_release, known_release

HIDDEN = "…"

_FLAG = re.compile(r"--[a-z][a-z0-9_-]{0,80}")
_NUMBER = re.compile(r"-?\d{1,12}(?:\.\d{1,12})?")
_MOST_WORDS = 2000
_LEAST_LIKENESS = 0.5


class Launch(NamedTuple):
    """A server's flags, each text with spaces between its words."""

    flags: str
    possible_flags: str = ""  # SGLang may have chosen these values by itself.


def read_launch(fields: Mapping[str, Any]) -> Launch | None:
    """None if the fields are too few to be a server's arguments."""
    named = exact_release(version) if isinstance(version := fields.get("version"), str) else None
    release = (named and known_release(min(named, NEWEST))) or _likeliest_release(frozenset(fields))
    command = fields.get("launch_command")
    if isinstance(command, str) and command.startswith("--"):
        return Launch(_without_secrets(command.split(maxsplit=_MOST_WORDS)[:_MOST_WORDS], release or NEWEST))
    if release is None:
        return None
    given, possible = [], []
    known = facts.present("fields", release)
    for name, flags in _flags_by_field(release).items():
        if (value := fields.get(name)) is None or value is False or value == (field := known[name]).default:
            continue
        is_sure = field.default is not UNSET and not any(
            _applies(each, value, fields) for each in field.filled
        )
        for place, (flag, found) in enumerate(flags):  # The fields do not tell which alias was typed.
            words = [flag] if found.takes == "0" else [flag, shown_value(flag, str(value), release)]
            if is_sure and not place:
                given += words
            elif flag == "--dp-size" or _is_ever_lost(words, release):  # A correction needs --dp-size.
                possible += words
    return Launch(" ".join(given), " ".join(possible))


def shown_value(typed: str, value: str, release: Release) -> str:
    """The value if it cannot be a secret, or else HIDDEN."""
    if value in facts.known_choices(typed):
        return value
    names = [typed] if typed in facts.timelines("flags") else facts.flags_matching(typed, release)
    takes_number = [any(each.number for each in facts.timelines("flags")[name].values()) for name in names]
    return value if names and all(takes_number) and _NUMBER.fullmatch(value) else HIDDEN


def _without_secrets(words: list[str], release: Release) -> str:
    kept: list[str] = []
    flag = "--"
    for word in words:
        name, _, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flag = name
            kept += [flag, shown_value(flag, value, release)] if value else [flag]
        elif kept[-1:] != [HIDDEN]:  # SGLang joins the words with spaces, so one value can seem to be many.
            kept.append(shown_value(flag, word, release))
    return " ".join(kept)


def _is_ever_lost(words: list[str], after: Release) -> bool:
    flag, *values = words
    later = (found for since, found in facts.timelines("flags")[flag].items() if since > after)
    return any(not found.works or not {*values} <= {HIDDEN, *(found.choices or values)} for found in later)


def _applies(case: Filling, value: object, fields: Mapping[str, Any]) -> bool:
    def holds(name: str, needed: str | bool) -> bool:
        if name not in fields:
            return True
        return (
            fields[name] is not None and fields[name] is not False
            if needed is True
            else fields[name] == needed
        )

    return case.to in (UNSET, value) and all(holds(*need) for need in case.needs.items())


@lru_cache(len(RELEASES))
def _flags_by_field(release: Release) -> dict[str, list[tuple[str, Fact]]]:
    """The flags that set each field, the plainest first."""
    by_field: dict[str, list[tuple[str, Fact]]] = {}
    flags = facts.present("flags", release).items()
    for name, found in sorted(flags, key=lambda item: (item[1].state != "ok", bool(item[1].field))):
        field = facts.field_of(name, found)
        if found.works and field in facts.present("fields", release):
            by_field.setdefault(field, []).append((name, found))
    return by_field


@lru_cache(64)
def _likeliest_release(names: frozenset[str]) -> Release | None:
    """Guess the release from the set of fields in a start line, which does not name it."""

    def likeness(release: Release) -> float:
        fields = facts.present("fields", release).keys()
        return len(names & fields) / len(names | fields)

    best = max(RELEASES, key=likeness)
    return best if likeness(best) >= _LEAST_LIKENESS else None
