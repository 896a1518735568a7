"""Describes a time zone to the charts' scripts, so that they need not know it by its name."""

from bisect import bisect_left
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple

from sglscope.common import words

_WEEK_S = 7 * 86_400
_REACH_WEEKS = 60  # A little more than the longest window.


class Offset(NamedTuple):
    """How far a zone is ahead of UTC from some time on, and what it is called then."""

    since_ms: int
    ahead_ms: int
    name: str


def offsets_around(time: float, zone: tzinfo) -> tuple[Offset, ...]:
    """The zone's offsets from UTC, for any window that ends near this time."""
    return _offsets(int(time // _WEEK_S) // 26 * 26, zone)


@lru_cache(maxsize=64)
def _offsets(week: int, zone: tzinfo) -> tuple[Offset, ...]:
    def ahead_ms(time: int) -> int:
        offset = datetime.fromtimestamp(time, zone).utcoffset()
        return round(offset.total_seconds() * 1000) if offset else 0

    times = range(max(0, week - _REACH_WEEKS) * _WEEK_S, (week + _REACH_WEEKS) * _WEEK_S, _WEEK_S)
    found = [Offset(0, ahead_ms(times[0]), words.zone_at(times[0], zone))]
    for time in times:
        if (ahead := ahead_ms(time)) != found[-1].ahead_ms:
            seconds = range(time - _WEEK_S, time + 1)
            since = seconds[bisect_left(seconds, True, key=lambda each: ahead_ms(each) == ahead)]
            found.append(Offset(since * 1000, ahead, words.zone_at(since, zone)))
    return tuple(found)
