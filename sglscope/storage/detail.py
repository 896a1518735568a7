"""Tells which times of each server deserve every sample, where a recording or a snapshot is thinned."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sglscope.common.times import Span
from sglscope.model.catalog import SERVER
from sglscope.model.records import WHOLE_FLEET, Event
from sglscope.model.samples import Floats

AROUND_S = 600
# It has one short row per scrape, and the totals of a report and of a comparison are summed from it.
KEPT_WHOLE = (SERVER,)

_NOTABLE = ("crash", "restart", "settings", "note")


class Detail:
    """The minutes around each incident's start, turns and end, and around each restart and note."""

    def __init__(self, events: Iterable[Event], around_s: float = AROUND_S) -> None:
        self._around_s = around_s
        self._times: dict[str, list[float]] = defaultdict(list)
        for event in events:
            if found := event.finding:
                if found.is_trouble:
                    self._times[event.target] += [event.time, found.since]
            elif event.kind in _NOTABLE:
                self._times[event.target].append(event.time)

    def spans(self, target: str | None = None) -> list[Span]:
        """Those of one server, or of any. They are in order, and do not overlap."""
        names = self._times if target is None else (target, WHOLE_FLEET)
        times = (time for name in names for time in self._times.get(name, ()))
        return merged(Span(time - self._around_s, time + self._around_s) for time in times)

    def holds(self, times: Floats, target: str | None = None) -> NDArray[np.bool_]:
        edges = np.array(self.spans(target), dtype=np.float64).ravel()
        return np.asarray(edges.searchsorted(times, side="right") % 2 == 1)


def merged(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return joined
