"""An incident report in one HTML file, with its data inside."""

from collections.abc import Collection
from datetime import UTC, datetime

from sglscope.collectors.files.archive import pack
from sglscope.collectors.series.history import History
from sglscope.dashboard.choice import Choice
from sglscope.dashboard.report import report_html
from sglscope.dashboard.report_process import report_html_apart

# Drawing makes the polls of a larger fleet late. For a smaller one, a new process is not worth its second.
MOST_TARGETS_IN_PROCESS = 32


def snapshot_html(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    note: str | None = None,
    redact: bool = False,
    look: Choice | None = None,
) -> str:
    """`look` is a viewer's choice, of which the report takes the heat map, the grouping and the release."""
    is_busy = history.origin.live and len(history.targets()) > MOST_TARGETS_IN_PROCESS
    draw = report_html_apart if is_busy else report_html
    return draw(pack(history, start, end, targets, note, redact), redact, look or Choice())


def file_name(end: float) -> str:
    return f"sglscope-{datetime.fromtimestamp(end, UTC):%Y%m%d-%H%M%S}.html"
