"""Compares the window with a range that the viewer has kept."""

from collections.abc import Sequence
from typing import NamedTuple

from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.dashboard.comparison import Overlay, overlays
from sglscope.dashboard.scope import Scope
from sglscope.insights.comparison import Comparison, Run, named_apart


class Compared(NamedTuple):
    """A comparison, or the reason why there is none. The reason is empty until the viewer chooses B."""

    found: Comparison | None = None
    charts: Sequence[Overlay] = ()
    why_not: str = ""


def compared(scope: Scope) -> Compared:
    baseline, window = scope.selection.baseline, Span(scope.start, scope.end)
    if not baseline or scope.moving or (window.start < baseline.start + 1 and window.end > baseline.end - 1):
        return Compared()
    runs = (Run(scope.history, span, scope.names) for span in (baseline, window))
    try:
        found = Comparison(*named_apart(runs, scope.zone))
    except InputError as error:
        return Compared(why_not=str(error))
    return Compared(found, overlays(found))
