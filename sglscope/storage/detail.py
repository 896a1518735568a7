"""Decides at which times a server keeps every sample when a recording or a snapshot is thinned."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sglscope.common.times import Span
from sglscope.model.catalog import SERVER
from sglscope.model.records import WHOLE_FLEET, Event
from sglscope.model.samples import Floats, Series

_AROUND_S = _SUMMED_S = 600
# These groups are never thinned. They have one short row per scrape, and totals are summed from them.
KEPT_WHOLE = (SERVER,)

_NOTABLE = ("crash", "restart", "settings", "note")


class Detail:
    """The minutes around each incident's start, turns and end, and around each restart and note."""

    def __init__(
        self, events: Iterable[Event], around_s: float = _AROUND_S, always: Iterable[Span] = ()
    ) -> None:
        """Every server also keeps its samples in the spans `always`."""
        self._around_s, self._always = around_s, list(always)
        self._times: dict[str, list[float]] = defaultdict(list)
        for event in events:
            if found := event.finding:
                if found.is_trouble:
                    self._times[event.target] += [event.time, found.since]
            elif event.kind in _NOTABLE:
                self._times[event.target].append(event.time)

    def spans(self, target: str | None = None) -> list[Span]:
        """The spans of one server, or of all. They are in order, and do not overlap."""
        names = self._times if target is None else (target, WHOLE_FLEET)
        times = (time for name in names for time in self._times.get(name, ()))
        return merged([*self._always, *(Span(at - self._around_s, at + self._around_s) for at in times)])

    def holds(self, times: Floats, target: str | None = None) -> NDArray[np.bool_]:
        edges = np.array(self.spans(target), dtype=np.float64).ravel()
        return np.asarray(edges.searchsorted(times, side="right") % 2 == 1)


def summed(run: Series, is_detailed: NDArray[np.bool_]) -> Series:
    """Histograms, with the scrapes that are not kept in detail added up over ten minutes at a time.

    A sum takes the time of its last scrape. So the share of requests within any limit stays known.
    """
    if not len(run):
        return run
    is_first = np.ones(len(run), bool)
    is_first[1:] = is_detailed[1:] | is_detailed[:-1] | (np.diff(run.times // _SUMMED_S) > 0)
    firsts = np.flatnonzero(is_first)
    sums = np.add.reduceat(np.nan_to_num(run.values), firsts, axis=1)
    is_known = np.logical_or.reduceat(~np.isnan(run.values), firsts, axis=1)
    times = run.times[np.append(firsts[1:], len(run)) - 1]
    return Series(run.metrics, times, run.keys, np.where(is_known, sums, np.nan))


def merged(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and span.start <= joined[-1].end:
            joined[-1] = Span(joined[-1].start, max(joined[-1].end, span.end))
        else:
            joined.append(span)
    return joined
