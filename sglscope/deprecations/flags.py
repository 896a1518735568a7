"""Tells whether a release accepts launch flags, as its parser would, and corrects those that it does not."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from sglscope.common import words
from sglscope.deprecations.changes import CACHE_SIZE, NO_REPLACEMENT, deprecated_since, first_failure
from sglscope.deprecations.table import FLAG_MIGRATIONS, NEEDED_BESIDE, Cause, Legacy
from sglscope.sglang import facts
from sglscope.sglang.launch import HIDDEN, shown_value
from sglscope.sglang.releases import RELEASES, Release

_PLACEHOLDER = re.compile(f"[${{%<`{HIDDEN}]")
_DP_SIZE = ("--dp-size", "--data-parallel-size")
_MOST_RENAMINGS = 8


class Given(NamedTuple):
    """A flag as it was typed, with the words that follow it."""

    typed: str
    values: tuple[str, ...] = ()

    def shown(self, release: Release) -> str:
        """Its text, without any value that could be a secret."""
        forms = facts.timelines("flags").get(self.typed, {}).values()
        is_switch = {each.takes for each in forms if each.works} == {"0"}
        values = (shown_value(self.typed, value, release) for value in self.values if not is_switch)
        return " ".join([self.typed, *dict.fromkeys(values)])

    def in_outline(self) -> "Given":
        """Replace each value that is not a known choice by one word. It parses alike, and caches better."""
        choices = facts.known_choices(self.typed)
        values = (
            each if each in choices else "other" if is_literal(each) else HIDDEN for each in self.values
        )
        return Given(self.typed, tuple(dict.fromkeys(values)))


class FlagChange(NamedTuple):
    """A flag that a release refuses or deprecates. `new` is None if no replacement is known."""

    place: int  # The index of its word.
    legacy: Legacy
    old: str
    new: str | None


def is_literal(word: str) -> bool:
    return not _PLACEHOLDER.search(word)


def split_flags(launch: Sequence[str]) -> dict[int, Given]:
    """The flags by the index of their word."""
    flags: dict[int, Given] = {}
    last = None
    for place, word in enumerate(launch):
        typed, equals, value = word.partition("=")
        if typed.startswith("--") and len(typed) > 2 and " " not in typed:
            flags[last := place] = Given(typed, (value,) if equals else ())
        elif last is not None:
            flags[last] = Given(flags[last].typed, (*flags[last].values, word))
    return flags


def check_flags(launch: Sequence[str], release: Release) -> Iterator[FlagChange]:
    flags = split_flags(launch)
    by_name = {_full_name(given.typed): given for given in flags.values() if is_literal(given.typed)}
    for place, given in flags.items():
        name = _full_name(given.typed)
        lacks_partner = name in NEEDED_BESIDE and NEEDED_BESIDE[name][0] not in by_name
        if is_literal(given.typed) and (legacy := _change(given.in_outline(), release, lacks_partner)):
            old, new = given.shown(release), legacy.replacement
            if new and name == "--enable-dp-attention":
                size = next((by_name[each] for each in _DP_SIZE if each in by_name), None)
                old = f"{size.shown(release)} {old}" if size else old
                new = Given(new, size.values).shown(release) if size else f"{new} N"
            elif new and " " not in new:
                new = _with_values(new, given.values, max(release, legacy.removed_in or release))
            yield FlagChange(place, legacy, old, new)


@lru_cache(CACHE_SIZE)
def check_launch(
    flags: str, possible_flags: str, release: Release
) -> tuple[list[FlagChange], list[FlagChange]]:
    """The changes that a server's known flags need, and those of its possible flags that would fail."""
    given = flags.split()
    changes = list(check_flags(given + possible_flags.split(), release))
    doubtful = [each for each in changes if each.place >= len(given) and each.legacy.breaks_in(release)]
    return [each for each in changes if each.place < len(given)], doubtful


def has_its_values(given: Given, count: int, release: Release) -> bool:
    """Whether the word after `count` values of this flag may be another flag."""
    found = facts.present("flags", release).get(_full_name(given.typed))
    return count >= (int(found.takes) if found and found.takes.isdigit() else 1)


@lru_cache(CACHE_SIZE)
def _full_name(typed: str) -> str:
    """The flag that this text names or abbreviates, in the newest release where it is unambiguous."""
    if typed in facts.timelines("flags"):
        return typed
    matches = (facts.flags_matching(typed, release) for release in reversed(RELEASES))
    return next((names[0] for names in matches if len(names) == 1), typed)


def _cause(given: Given, release: Release) -> Cause | None:
    names = facts.flags_matching(given.typed, release)
    if len(names) != 1:
        return "ambiguous" if names and _has(_full_name(given.typed), release) else "gone"
    found = facts.present("flags", release)[names[0]]
    if found.state == "refused":
        return "refused"
    literal = [value for value in given.values if is_literal(value)]
    if found.choices is not None and not set(literal) <= set(found.choices):
        return "value"
    # A script's variables blur how many values there are, so the count matters only where it has changed.
    if len({each.takes for each in facts.timelines("flags")[names[0]].values() if each.works}) > 1:
        lacks_value = found.takes in ("1", "+") and not given.values
        return "value" if lacks_value or (found.takes == "0" and literal) else None
    return None


def _has(name: str, release: Release) -> bool:
    return name in facts.present("flags", release) or name not in facts.timelines("flags")


def _with_values(flag: str, values: tuple[str, ...], release: Release) -> str:
    """The new flag with the old one's values, where it accepts those."""
    if facts.present("flags", release)[flag].takes == "0":
        return flag
    carried = Given(flag, values)
    return carried.shown(release) if values and not _cause(carried, release) else f"{flag} {HIDDEN}"


@lru_cache(CACHE_SIZE)
def _change(given: Given, release: Release, lacks_partner: bool) -> Legacy | None:
    name = _full_name(given.typed)

    def cause_in(each: Release) -> Cause | None:
        return "refused" if lacks_partner and each >= NEEDED_BESIDE[name][1] else _cause(given, each)

    failure, warned = first_failure(cause_in, release), deprecated_since("flags", name, release)
    if failure is None and warned is None:
        return None
    since, cause = failure or (None, "gone")
    at = max(release, since or release)
    found, title, use = facts.present("flags", at).get(name), name, _replacement(name, at)
    migration = f"Use {use} instead." if use else f"{NO_REPLACEMENT} Remove the flag."
    if failure and len(matches := facts.flags_matching(given.typed, at)) > 1 and _has(name, at):
        title, use = given.typed, name if found else None
        migration = f"Write the flag in full. It could mean {words.some_of(matches)}."
    elif found and cause_in(at) == "value":
        wrong = [
            each for each in given.values if found.choices and is_literal(each) and each not in found.choices
        ]
        title = Given(name, tuple(wrong[:1])).shown(at)
        use = f"{name} {found.renamed[wrong[0]]}" if wrong and wrong[0] in found.renamed else None
        takes = (
            words.listed(found.choices, "or")
            if wrong and found.choices
            else "no value"
            if found.takes == "0"
            else "a value"
        )
        migration = f"Use {use} instead." if use else f"It takes {takes}."
    elif cause in ("newer", "unknown"):
        migration = "Check its spelling. If a fork or a plugin adds it, waive this use." * (
            cause == "unknown"
        )
    else:
        migration = FLAG_MIGRATIONS.get(name, migration)
    return Legacy(title, "flag", use, warned, since, migration, cause=cause)


def _replacement(name: str, release: Release) -> str | None:
    """The advised flags, if this release accepts them."""
    advice = name
    for _ in range(_MOST_RENAMINGS):
        first, space, rest = advice.partition(" ")
        found = facts.fact("flags", first, release)
        if found is None or found.use is None:
            break
        advice = found.use + space + rest
    advised = list(split_flags(advice.split()).values())
    if len(advised) == 1 and not advised[0].values:
        advised = [Given(advised[0].typed, (HIDDEN,))]
    is_accepted = all(
        each.typed in facts.present("flags", release) and not _cause(each, release) for each in advised
    )
    return advice if advice != name and is_accepted else None
