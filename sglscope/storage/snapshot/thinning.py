"""Chooses the raw samples that a snapshot of a long range keeps. It keeps the minutes of all of it."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Self

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.model.catalog import LOADS
from sglscope.model.records import Event
from sglscope.storage.detail import Detail, merged
from sglscope.storage.findings import worst_moment
from sglscope.storage.history import History

_WHOLE_POLLS = 1000  # So many polls are kept whole, however large the fleet.
_AROUND_S = (300, 120, 30)
_SHORTEST_S = 60


class Thinning(NamedTuple):
    """The spans in which each target keeps every sample. From `before` on, all do."""

    before: float
    spans: dict[str, list[Span]]

    @classmethod
    def of(
        cls, history: History, whole: Span, targets: Sequence[str], events: Sequence[Event]
    ) -> Self | None:
        """None if the range is short enough as it is. Raises InputError if even its minutes are too many."""
        start, end = max(whole.start, history.start()), whole.end
        ranks = {name: len(history.keys(name, LOADS, max(start, end - 86_400), end)) for name in targets}
        total, interval_s = max(1, sum(ranks.values())), history.origin.interval_s
        if total * (end - start) / 60 > limits.SNAPSHOT_MINUTES:
            raise InputError(
                f"This snapshot would hold {total * (end - start) / 60:,.0f} minutes of all ranks, "
                f"and the limit is {limits.SNAPSHOT_MINUTES:,}. Choose a shorter time or fewer servers."
            )
        raw_start = max(start, min((history.raw_start(name, LOADS) for name in targets), default=inf))
        if total * (end - raw_start) / interval_s <= max(limits.SNAPSHOT_SAMPLES, total * _WHOLE_POLLS):
            return None

        # The end, the worst moment and the incidents get a third each.
        share = limits.THINNED_SNAPSHOT_SAMPLES / 3
        length_s = max(_SHORTEST_S, share * interval_s / total)
        of_all = [Span(end - length_s, end)]
        if worst := worst_moment(history, start, end, targets):
            of_all.append(Span(worst.time - 0.75 * length_s, worst.time + 0.25 * length_s))
        own: dict[str, list[Span]] = {name: [] for name in targets}
        for around_s in _AROUND_S:
            detail = Detail(events, around_s)
            spans = {name: detail.spans(name) for name in targets}
            if sum(ranks[name] * (b - a) for name in targets for a, b in spans[name]) / interval_s <= share:
                own = spans
                break
        clipped = {
            name: [
                Span(max(a, start), min(b, end))
                for a, b in merged([*of_all, *own[name]])
                if a < end and b > start
            ]
            for name in targets
        }
        return cls(end - length_s, clipped)
