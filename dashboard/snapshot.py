"""Draws an incident report as one HTML file, with its data inside."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

from bokeh.document import Document
from bokeh.embed import components
from bokeh.util.paths import bokehjs_path
from markupsafe import Markup

from sglscope.common.errors import InputError
from sglscope.dashboard import markup
from sglscope.dashboard.absence import absence_of
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Selection, clipped_window, opening_selection
from sglscope.dashboard.views.compared import Compared, compared
from sglscope.dashboard.views.tabs import TABS, view_of
from sglscope.dashboard.views.view import Session
from sglscope.diagnosis.rules import describe
from sglscope.storage.history import History
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.embedding import embed
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.snapshot.unpacking import unpack

# Drawing makes the polls of a larger fleet late. For a smaller one, a new process is not worth its second.
MOST_TARGETS_IN_PROCESS = 32
_AROUND_COMPARISON_S = 120  # The totals of a range rest on the scrapes and requests on either side of it.


def snapshot_html(
    history: History,
    start: float,
    end: float,
    targets: Collection[str] | None = None,
    note: str | None = None,
    redact: bool = False,
    look: Selection | None = None,
) -> str:
    """Build a snapshot. It takes its zone, grouping, release and charts from the selection `look`.

    If that compares two ranges, the snapshot reaches over both.
    """
    is_busy = history.origin.live and len(history.targets()) > MOST_TARGETS_IN_PROCESS
    draw = report_html_apart if is_busy else report_html
    redactor = Redactor(history, describe) if redact else None
    look = look or Selection()
    chosen = replace(look, end=None if end >= history.now() else end, window=clipped_window(end - start))
    if (absence := absence_of(Scope(history, chosen))) and absence.is_total:
        raise InputError(f"There is nothing to take a snapshot of. {absence.text}")
    if look.baseline and look.end is not None:
        start = min(start, look.baseline.start) - _AROUND_COMPARISON_S
        end = max(end, look.baseline.end) + _AROUND_COMPARISON_S
    data = pack(history, start, end, targets, note, redactor, look.rank and look.rank.dp_rank)
    return draw(data, look)


def file_name(end: float) -> str:
    return f"sglscope-{datetime.fromtimestamp(end, UTC):%Y%m%d-%H%M%S}.html"


def report_html(data: bytes, look: Selection) -> str:
    """Draw the report from the packed data alone, so that it cannot show what redaction removed."""
    excerpt = unpack(data, "")
    redacted = excerpt.origin.redacted
    selection = replace(opening_selection(excerpt), all_rows=True, heat=look.heat, upgrade_to=look.upgrade_to)
    explored = {name: getattr(look, name) for name in ("series", "by", "where", "buckets") if not redacted}
    scope = Scope(excerpt, replace(selection, group=look.group, tz=look.tz, **explored))
    left_out = {
        "requests": not scope.requests,
        "explore": not scope.selection.series,
        "balance": selection.rank,
    }
    session = Session("snapshot")
    views = [view_of(key, scope, session) for key in TABS if not left_out.get(key)]
    views[0].assign_colours()
    groups = {view.key: view.group(None) for view in views}
    for group in groups.values():
        group.load(scope)
    plots = {
        f"{key}-{place}": plot for key, group in groups.items() for place, plot in enumerate(group.plots)
    }
    document = Document()
    with document.models.freeze():  # or Bokeh walks through all the plots again for each one that is added
        for plot in plots.values():
            document.add_root(plot)
    script, holders = components(plots)
    ranges: dict[str, Any] = {"baseline": look.baseline, "end": look.end, "window": look.window}
    ours = ";\n".join(map(markup.static, ("compat.js", "charts.js", "report.js")))
    return markup.render(
        "snapshot.html",
        scope=scope,
        compared=compared(Scope(excerpt, replace(scope.selection, **ranges))) if look.end else Compared(),
        sections=[(view, groups[view.key].cards) for view in views],
        holders={name: Markup(holder) for name, holder in holders.items()},
        style=Markup("".join(map(markup.static, ("page.css", "phone.css", "report.css")))),
        scripts=Markup(f"{_bokeh_js()}<script>{ours}</script>{script}"),
        data=Markup(embed(data)),
    )


@cache
def _bokeh_js() -> str:
    """Only Bokeh's core script. Bokeh's bundler would add every extension that the process has loaded."""
    return f"<script>{(bokehjs_path() / 'js' / 'bokeh.min.js').read_text(encoding='utf-8')}</script>"


def report_html_apart(data: bytes, look: Selection) -> str:
    # Not multiprocessing, which would run the user's script again in the child.
    command = [sys.executable, "-P", "-m", __name__]
    pipe, answer = subprocess.PIPE, b""
    # The child gets a new session, so that Ctrl-C reaches only the parent.
    with (
        suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as child,
    ):
        assert child.stdin
        assert child.stdout
        pickle.dump((data, look), child.stdin)
        child.stdin.flush()
        answer = child.stdout.read()
    if child.returncode:
        raise InputError(
            f"The process that draws the snapshot ended with status {child.returncode}. "
            "If memory ran out, choose a shorter time or fewer servers."
        )
    outcome: str | InputError = pickle.loads(answer)
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _answer_parent() -> None:
    try:
        request = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent has ended already
        return
    threading.Thread(target=_end_with_parent, daemon=True).start()
    outcome: str | InputError
    try:
        outcome = report_html(*request)
    except InputError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # freeing every object would only keep the parent waiting


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _answer_parent()
