"""Reads and writes numbers, times, durations and lists the way people do."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from math import isfinite

from sglscope.common.errors import InputError

UNKNOWN = "–"

_UNITS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86_400),
}
_PART = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*([a-z]*)\s*")
_LONGEST_S = 3650 * 86_400
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?|\.\d{1,9})\s*(?:([kmgt])i?)?b?")
_MOST_NAMED_RANKS = 8


def parse_duration(value: str | float | timedelta) -> float:
    """Seconds from "90", "1.5 min" or "1h30m"."""
    text = f"{value.total_seconds():f}" if isinstance(value, timedelta) else str(value).strip().lower()
    parts = _PART.findall(text) if len(text) < 100 and not _PART.sub("", text) else []
    units = [unit for _, unit in parts]
    if parts and all(unit in _UNITS for unit in units) and (len(parts) == 1 or all(units)):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
        if 0 < seconds <= _LONGEST_S:
            return seconds
    raise InputError(
        f"{str(value)[:40]!r} is not a duration above zero. Write one such as 30s, 15m or 1h30m."
    )


def parse_size(value: str | int) -> int:
    """Bytes from "500MB" or "2 GiB". Both count in powers of 1024."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None or float(match[1]) == 0:
        raise InputError(f"{str(value)[:40]!r} is not a size above zero. Write one such as 500MB or 2GB.")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def number(value: float | None) -> str:
    """Three significant digits: 0.25, 96, 12.4k, 1.31M."""
    if value is None or not isfinite(value):
        return UNKNOWN
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size * 0.9995:
            return f"{value / size:,.0f}{suffix}" if abs(value) >= 1e15 else f"{value / size:.3g}{suffix}"
    return f"{round(value, 3):.3g}"


def whole(value: float | None) -> str:
    return UNKNOWN if value is None or not isfinite(value) else f"{value:,.0f}"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None or not isfinite(share) else f"{share:.0%}"


def fine_percent(share: float | None) -> str:
    """With two decimals, or more near 100%, where they matter. It is 100% only if it is whole."""
    if share is None or not isfinite(share):
        return UNKNOWN
    decimals = 2 if share < 0.9999 else 4
    percent = min(round(100 * share, decimals), 100 if share > 1 - 1e-9 else 99.9999)
    return f"{percent:.{decimals}f}".rstrip("0").rstrip(".") + "%"


def rounded_shares(parts: Sequence[float]) -> list[float]:
    """Each part's share of the sum, in whole hundredths that add up to 1. The largest remainders round up."""
    total = sum(parts)
    exact = [100 * part / total for part in parts]
    by_remainder = sorted(range(len(exact)), key=lambda place: -(exact[place] % 1))
    rounded_up = set(by_remainder[: 100 - sum(map(int, exact))])
    return [(int(share) + (place in rounded_up)) / 100 for place, share in enumerate(exact)]


def duration(seconds: float | None) -> str:
    if seconds is None or not isfinite(seconds):
        return UNKNOWN
    if 0 < seconds < 0.9995:
        return f"{number(seconds * 1000)} ms"
    if seconds < 10:
        return f"{seconds:.2g} s"
    for limit, size, unit in ((120, 1, "s"), (7200, 60, "min"), (2 * 86_400, 3600, "h")):
        if seconds < limit:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds / 86_400:.0f} days"


def quantity(value: float | None, unit: str) -> str:
    """A value in one of the catalog's units."""
    if value is None or not isfinite(value):
        return UNKNOWN
    if unit == "ratio":
        return percent(value)
    if seconds := {"s": 1, "ms": 1e-3, "µs": 1e-6}.get(unit):
        return duration(value * seconds)
    return number(value) + {"GB": " GB", "GB/s": " GB/s", "/s": "/s", "tokens/s": "/s"}.get(unit, "")


def printable(text: str) -> str:
    """The text with "?" for each control character, so that a terminal acts on none."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def counted(number: float, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if round(number) == 1 else f"{number:,.0f} {plural or noun + 's'}"


def clock(time: float | None, now: float | None = None, zone: tzinfo = UTC) -> str:
    """A time, with its date unless that is the date of `now`."""
    if time is None:
        return UNKNOWN
    moment = datetime.fromtimestamp(time, zone)
    same_day = now is not None and datetime.fromtimestamp(now, zone).date() == moment.date()
    return moment.strftime("%H:%M:%S" if same_day else "%Y-%m-%d %H:%M:%S")


def zone_at(time: float, zone: tzinfo) -> str:
    """The short name that a zone has at a time, such as CET or UTC+04."""
    name = datetime.fromtimestamp(time, zone).tzname() or str(zone)
    return name if name[0].isalpha() else f"UTC{name}"


def iso(time: float | None) -> str | None:
    return None if time is None else datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def subject(target: str, ranks: Sequence[int], one: str, many: str) -> str:
    """Such as "gpu-b rank 1 has" or "gpu-b ranks 0 and 2 have"."""
    if len(ranks) == 1:
        return f"{target} rank {ranks[0]} {one}"
    named = [str(rank) for rank in ranks[:_MOST_NAMED_RANKS]]
    if rest := len(ranks) - len(named):
        named.append(f"{rest} more")
    return f"{target} ranks {listed(named, 'and')} {many}"


def listed(parts: Iterable[str | None], conjunction: str) -> str:
    """Such as "a, b or c", without the parts that are None."""
    *rest, last = (part for part in parts if part)
    return f"{', '.join(rest)} {conjunction} {last}" if rest else last


def choices(*actions: str | None) -> str:
    """One sentence that offers each action that is not None."""
    *rest, last = (action for action in actions if action)
    return sentence(", ".join([*rest, f"or {last}"]) if rest else last)


def sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 61 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
