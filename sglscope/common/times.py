"""Reads the times, ranges and zones that people type, and finds them in the data."""

import re
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from datetime import time as TimeOfDay
from functools import cache
from numbers import Real
from typing import NamedTuple, Protocol
from zoneinfo import ZoneInfo, available_timezones

from sglscope.common import words
from sglscope.common.errors import InputError

When = str | float | datetime

LATEST_TIME = 2**32
_EARLIEST_UNIX_TIME = 10**8  # A smaller number is more likely an hour, a year or a date without its dashes.
_DAY_S = 86_400
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGO = re.compile(r"(?:now\s*)?[-−](.+)|(.+) ago", re.IGNORECASE)
_HAS_A_FORM = re.compile(r"\d[:/-]\d|\d\.\d+\.\d|\d{8}|[a-z]{2}", re.IGNORECASE)
# A text is parsed against two different default days. The parts that differ were left out of it.
_TWO_DAYS = (datetime(2000, 1, 1), datetime(2004, 3, 3))


class Span(NamedTuple):
    """A range of time, in Unix seconds."""

    start: float
    end: float

    def in_words(self, zone: tzinfo) -> str:
        first, last = words.clock(self.start, None, zone), words.clock(self.end, self.start, zone)
        return f"{first} to {last} {zone}"


class Data(Protocol):
    """Anything that covers a range of time, as a History does."""

    def start(self) -> float: ...

    def now(self) -> float: ...


@dataclass(frozen=True)
class _Ago:
    seconds: float


@dataclass(frozen=True)
class _InAnyYear:
    moment: datetime


_Typed = float | _Ago | _InAnyYear | TimeOfDay


def parse_zone(zone: str | tzinfo) -> tzinfo:
    """A name such as Europe/Paris, or an offset such as +02:00. `str` of the result can be parsed again."""
    text = str(zone).strip()
    with suppress(ValueError):
        return datetime.strptime(text.upper().removeprefix("UTC") or "Z", "%z").tzinfo or UTC
    if name := _zone_names().get(text.lower()):
        return ZoneInfo(name)
    raise InputError(f"{text[:60]!r} is not a time zone. Write one such as Europe/Paris or +02:00.")


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


@dataclass(frozen=True)
class Range:
    """A range as somebody typed it. What it means can depend on the data, as `02:10` and `-2h` do."""

    start: When | None = None
    end: When | None = None
    zone: tzinfo = UTC

    def __bool__(self) -> bool:
        return self.start is not None or self.end is not None

    def fixed(self) -> tuple[float | None, float | None] | None:
        """Its start and end, if neither depends on the data. A bad time is left for `within` to refuse."""
        with suppress(InputError):
            start, end = self._typed()
            if isinstance(start, float | None) and isinstance(end, float | None):
                return start, end
        return None

    def within(self, data: Data | Span) -> Span:
        """The part of the data that the range covers. Every error says what the data covers."""
        covered = _covered(data)
        asked = self.around(covered)
        return Span(max(asked.start, covered.start), min(asked.end, covered.end))

    def around(self, data: Data | Span) -> Span:
        """As `within`, but it may start before the data and end after it."""
        covered = _covered(data)
        covers = f"The data covers {covered.in_words(self.zone)}."
        try:
            start, end = _placed(*self._typed(), covered, self.zone)
        except InputError as error:
            raise InputError(f"{error} {covers}") from None
        first, last = (words.clock(each, None, self.zone) for each in (start, end))
        if start is not None and end is not None and start >= end:
            raise InputError(f"The range must end after it starts, but is from {first} to {last}. {covers}")
        if (start is not None and start > covered.end) or (end is not None and end < covered.start):
            where = f"after {first}" if end is None else f"before {last}"
            where = where if start is None or end is None else f"from {first} to {last}"
            raise InputError(f"There is no data {where}. {covers}")
        return Span(covered.start if start is None else start, covered.end if end is None else end)

    def _typed(self) -> tuple[_Typed | None, _Typed | None]:
        start, end = (None if each is None else _read(each, self.zone) for each in (self.start, self.end))
        return start, end


def time_within(when: When, data: Data | Span, zone: tzinfo) -> float:
    """One time, which has to lie in the data."""
    covered = _covered(data)
    # The page shows whole seconds, so the times that it gives for the edges of the data must pass.
    found = Range(None, when, zone).around(Span(covered.start // 1, covered.end)).end
    if found > covered.end + 1:
        raise InputError(
            f"There is no data at {words.clock(found, None, zone)}. The data covers {covered.in_words(zone)}."
        )
    return min(max(found, covered.start), covered.end)


def _covered(data: Data | Span) -> Span:
    return data if isinstance(data, Span) else Span(data.start(), data.now())


def _read(when: When, zone: tzinfo) -> _Typed:
    found: _Typed | None = None
    with suppress(ValueError, OverflowError, ArithmeticError):
        if isinstance(when, datetime):
            found = _in_zone(when, zone).timestamp()
        elif isinstance(when, Real):
            found = float(when) if float(when) >= _EARLIEST_UNIX_TIME else None
        elif len(text := " ".join(str(when).split())) < 100:
            found = _read_text(text, zone)
    if found is None or (isinstance(found, float) and not 0 < found < LATEST_TIME):
        raise InputError(
            f"{str(when)[:40]!r} is not a time. Write one such as 02:10, yesterday 23:00, -2h, now or "
            "2026-01-05T02:10."
        )
    return found


def _read_text(text: str, zone: tzinfo) -> _Typed | None:
    if text.lower() == "now":
        return _Ago(0)
    if ago := _AGO.fullmatch(text):
        return _Ago(words.parse_duration(ago[1] or ago[2]))
    if re.fullmatch(r"\d{9,10}(\.\d*)?", text):
        return float(text)
    word, _, rest = text.partition(" ")
    if word.lower() in _DAYS_AGO:
        day = datetime.fromtimestamp(time.time(), zone).date() - timedelta(_DAYS_AGO[word.lower()])
        hour = _read_text(rest.removeprefix("at "), zone) if rest else TimeOfDay()
        return _on(day, hour, zone) if isinstance(hour, TimeOfDay) else None
    # The library would take a bare "5" for a day of the month, and "2h" for two o'clock.
    if not _HAS_A_FORM.search(text) or not re.search(r"\d", text) or _is_duration(text):
        return None
    one, other = (_parse(text, default) for default in _TWO_DAYS)
    if one == other:
        return _in_zone(one, zone).timestamp()
    if (one.month, one.day) == (other.month, other.day):
        return _InAnyYear(_in_zone(one, zone))
    return one.timetz() if (one.date(), other.date()) == tuple(day.date() for day in _TWO_DAYS) else None


def _is_duration(text: str) -> bool:
    with suppress(InputError):
        return not text.isdigit() and bool(words.parse_duration(text))
    return False


def _parse(text: str, default: datetime) -> datetime:
    from dateutil import parser

    def known_zone(name: str | None, offset_s: int | None) -> int | None:
        """An abbreviation such as CST names several zones, and the library would drop it."""
        if name and offset_s is None:
            raise ValueError(name)
        return offset_s

    # The library reads "UTC+2" as POSIX does, which is two hours behind UTC.
    text = re.sub(r"(?i)\s*(?:UTC|GMT)(?=[+-]\d)", " ", text)
    with warnings.catch_warnings(action="ignore"):
        return parser.parse(
            text, default=default, tzinfos=known_zone, dayfirst=bool(re.match(r"\d\d?\.\d", text))
        )


def _in_zone(moment: datetime, zone: tzinfo) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _on(day: date, hour: TimeOfDay, zone: tzinfo) -> float:
    return datetime.combine(day, hour, hour.tzinfo or zone).timestamp()


def _placed(
    start: _Typed | None, end: _Typed | None, covered: Span, zone: tzinfo
) -> tuple[float | None, float | None]:
    first, last = (None if each is None else _place(each, covered, zone) for each in (start, end))
    if first is None or last is None:
        return first, last
    # A time of day goes with the other end of the range, which is how a range crosses midnight.
    pairs = []
    if isinstance(start, TimeOfDay) and first >= last:
        pairs.append((max(each for each in _days_around(start, last, zone) if each < last), last))
    if isinstance(end, TimeOfDay) and (first >= last or not isinstance(start, TimeOfDay)):
        pairs.append((first, min(each for each in _days_around(end, first, zone) if each > first)))
    for early, late in pairs:
        # Otherwise two times that were given the wrong way round would pass for a range of nearly a day.
        moved = late if early == first else early
        if late - early <= _DAY_S / 2 or covered.start <= moved <= covered.end:
            return early, late
    return first, last


def _place(typed: _Typed, covered: Span, zone: tzinfo) -> float:
    """The latest time in the data that fits, or else the one nearest to the data."""
    if isinstance(typed, _Ago):
        return max(0.0, covered.end - typed.seconds)
    if isinstance(typed, TimeOfDay):
        times = _days_around(typed, covered.end, zone)
    elif isinstance(typed, _InAnyYear):
        year, times = datetime.fromtimestamp(covered.end, zone).year, []
        for each in range(year - 4, year + 2):
            with suppress(ValueError):  # Not every year has 29 February.
                times.append(typed.moment.replace(year=each).timestamp())
    else:
        return typed
    return min(times, key=lambda each: (max(covered.start - each, each - covered.end, 0), -each))


def _days_around(hour: TimeOfDay, near: float, zone: tzinfo) -> list[float]:
    """When clocks go back, a time of day comes twice in one night."""
    day = datetime.fromtimestamp(near, zone).date()
    return [
        _on(day + timedelta(days), hour.replace(fold=fold), zone) for days in range(-2, 3) for fold in (0, 1)
    ]
