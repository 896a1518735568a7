"""Chooses the raw samples that a snapshot of a long range keeps. It keeps the minutes of all of it."""

from collections.abc import Sequence
from math import inf

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.model.catalog import LOADS
from sglscope.model.records import Event
from sglscope.storage.detail import Detail
from sglscope.storage.findings import worst_moment
from sglscope.storage.history import History

_WHOLE_POLLS = 1000  # So many polls are kept whole, however large the fleet.
_AROUND_S = (300, 120, 30)
_SHORTEST_S = 60


def detail_that_fits(
    history: History, whole: Span, targets: Sequence[str], events: Sequence[Event]
) -> Detail | None:
    """None if every sample fits. Raises InputError if not even the minutes do."""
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

    # The end, the worst moment and the incidents each get a third of the samples.
    share = limits.THINNED_SNAPSHOT_SAMPLES / 3
    length_s = max(_SHORTEST_S, share * interval_s / total)
    always = [Span(end - length_s, end)]
    if worst := worst_moment(history, start, end, targets):
        always.append(Span(worst.time - 0.75 * length_s, worst.time + 0.25 * length_s))
    for around_s in _AROUND_S:
        detail = Detail(events, around_s)
        if (
            sum(ranks[name] * (b - a) for name in targets for a, b in detail.spans(name)) / interval_s
            <= share
        ):
            return Detail(events, around_s, always)
    return Detail((), always=always)
