"""How long each rank has been silent. A hung scheduler still answers 200; only its own timestamp stops."""

from dataclasses import dataclass
from math import isnan, nan

from sglscope.collectors.protocol.loads import Loads

_PLAUSIBLE_AGE_S = 5.0
_IDLE_BEAT_S = 1.5  # with --sleep-on-idle, a live rank beats only about once a second


@dataclass(slots=True)
class _Beat:
    timestamp: float
    changed_at: float  # by our clock
    seen_to_change: bool


class Heartbeats:
    def __init__(self) -> None:
        self._beats: dict[int, _Beat] = {}

    def ages(self, now: float, loads: Loads) -> list[float]:
        timestamps = loads["timestamp"].tolist()
        return [self._age(now, loads.sent_at, *pair) for pair in zip(loads.ranks, timestamps, strict=True)]

    def _age(self, now: float, sent_at: float | None, rank: int, timestamp: float) -> float:
        if isnan(timestamp) or timestamp == 0:
            return nan
        claimed = max(0.0, sent_at - timestamp) if sent_at is not None else 0.0
        beat = self._beats.setdefault(rank, _Beat(timestamp, now, seen_to_change=False))
        if timestamp != beat.timestamp:
            beat.timestamp, beat.changed_at, beat.seen_to_change = timestamp, now, True
        watched = max(0.0, now - beat.changed_at)
        if beat.seen_to_change:
            return round(watched, 1)
        if claimed >= _PLAUSIBLE_AGE_S and watched < _IDLE_BEAT_S:
            return nan  # an old timestamp may only be another node's clock; the next polls tell
        return round(max(watched, claimed), 1)
