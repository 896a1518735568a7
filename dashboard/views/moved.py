"""Works out the card that lists what moved, for the window or for its worst finding."""

from typing import NamedTuple

import numpy as np

from sglscope.common.times import Span
from sglscope.dashboard.charts.spark import spark
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import WORST
from sglscope.insights.changes import Change, changes
from sglscope.model.records import Finding
from sglscope.storage.names import kind_of


class MovedRow(NamedTuple):
    """A series that moved, with its description and a small chart."""

    change: Change
    help: str
    spark: str


class Moved(NamedTuple):
    """What moved in a span, which is that of `finding` if there is one."""

    span: Span
    finding: Finding | None
    before: Span | None
    rows: list[MovedRow]
    split: int


def what_moved(scope: Scope) -> Moved | None:
    selection, history = scope.selection, scope.history
    if scope.moving:
        return None
    span, finding = Span(max(scope.start, history.start()), scope.end), None
    if selection.at == WORST and not selection.moved and scope.worst:
        finding = scope.worst.finding
        span = Span(finding.since, min(finding.until or scope.end, scope.end))
    elif not selection.moved and not (selection.at == WORST and scope.start > history.start()):
        return None
    found = changes(history, *span, scope.names, scope.dp_rank)
    rows = [
        MovedRow(change, kind_of(history, change.metric).family.help, spark(np.array(change.values)))
        for change in found.rows
    ]
    return Moved(span, finding, found.before, rows, found.split)
