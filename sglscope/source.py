"""Holds the part of a Fleet that is about its source: its lifetime, its ranges of time and its names."""

from __future__ import annotations

import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, timedelta, tzinfo
from math import inf
from typing import TYPE_CHECKING, Self

from sglscope.common import words
from sglscope.common.errors import InputError, did_you_mean
from sglscope.common.times import Range, Span, When
from sglscope.insights.requests import NO_RECORDS
from sglscope.model.catalog import LOADS
from sglscope.model.requests import Requests
from sglscope.storage.findings import active_findings
from sglscope.storage.history import History

if TYPE_CHECKING:
    import pandas as pd
    from msgspec import Struct

Duration = str | float | timedelta

_MOST_REPR_LINES = 12


class Source:
    """A History that is open, with the zone and the range that it was asked for in."""

    def __init__(
        self, history: History, resources: ExitStack, zone: tzinfo | None = None, span: Span | None = None
    ) -> None:
        self._history, self._resources = history, resources
        self._zone, self._default_span = zone or UTC, span
        weakref.finalize(self, _close_resources, resources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        history = self._history
        targets, origin = history.targets(), history.origin
        ranks = sum(len(sample.keys) for target in targets if (sample := history.latest(target.name, LOADS)))
        kind = ("simulated, " if origin.simulated else "") + (
            "live" if origin.live else origin.title or "closed"
        )
        lines = [
            f"<Fleet ({kind}): {words.counted(len(targets), 'server')}, {words.counted(ranks, 'rank')}, "
            f"{self._span().in_words(self._zone)}>",
            *(
                f"  {target.name} is {target.state}: {target.detail}"
                for target in targets
                if target.state != "up"
            ),
            *(f"  {finding.severity}: {finding.message}" for finding in active_findings(history, self._at)),
            *(f"  problem: {problem}" for problem in origin.problems),
        ]
        if len(lines) > _MOST_REPR_LINES:
            lines[_MOST_REPR_LINES:] = [f"  and {len(lines) - _MOST_REPR_LINES} more"]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        """The verdict and the findings as they are now. Unlike `view`, it needs no script."""
        from sglscope.server.summary import summary_html

        return summary_html(self._history, *self._span(), self._at, self._zone)

    def close(self) -> None:
        """Stop collecting. What was collected can still be read."""
        self._resources.close()

    def wait(self, duration: Duration) -> Self:
        """Return once there is this much data, at once if there is already or if no more will come."""
        seconds, history = words.parse_duration(duration), self._history
        while history.origin.live and history.now() - history.start() < seconds:
            time.sleep(0.05)
        return self

    @property
    def _at(self) -> float | None:
        return self._default_span.end if self._default_span else None

    def _bounds(self, last: Duration | None, start: When | None, end: When | None) -> Span:
        """The range to read. A side that nothing limits is infinite, so that a live read misses no sample."""
        if last is not None and start is not None:
            raise InputError("Give either last or start, not both.")
        now, (first, final) = self._history.now(), self._default_span or (-inf, inf)
        if asked := Range(start, end, self._zone):
            found = asked.around(Span(self._history.start(), now))
            first, final = first if start is None else found.start, final if end is None else found.end
        if last is not None:
            first = min(final, now) - words.parse_duration(last)
        if first > final:
            raise InputError(
                f"That lies outside the range that was read, {self._span().in_words(self._zone)}."
            )
        return Span(first, inf if final >= now else final)

    def _span(self, last: Duration | None = None, start: When | None = None, end: When | None = None) -> Span:
        """As `_bounds`, but within the data."""
        first, final = self._bounds(last, start, end)
        return Span(max(first, self._history.start()), min(final, self._history.now()))

    def _records(self, shape: type[Struct], rows: Sequence[Struct]) -> pd.DataFrame:
        from sglscope import frames

        return frames.with_whole_text(frames.in_zone(frames.record_frame(shape, rows), self._zone))

    def _requests(self, last: Duration | None, start: When | None, end: When | None) -> Requests:
        if (
            not (found := self._history.requests(*self._bounds(last, start, end)))
            and not self._history.requests()
        ):
            warnings.warn(NO_RECORDS, stacklevel=3)
        return found

    def _names(self) -> list[str]:
        return [target.name for target in self._history.targets()]

    def _named(self, target: str) -> str:
        if target not in (names := self._names()):
            raise InputError(f"No target is named {target!r}.{did_you_mean(str(target), names)}")
        return target


def _close_resources(resources: ExitStack) -> None:
    """The garbage collector can run in a collector's own thread, which cannot wait for itself to end."""
    if threading.current_thread() is threading.main_thread():
        resources.close()
    else:
        threading.Thread(target=resources.close, name="sglscope closing").start()
