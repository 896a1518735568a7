"""Sums up a History in a few lines of HTML, for a notebook's cell."""

from datetime import tzinfo

from markupsafe import Markup

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.model.records import Service
from sglscope.storage.findings import active_findings, findings_between
from sglscope.storage.history import History

_MOST_ROWS = 8
_COLOURS = {
    "ok": "#1fae76",
    "failing": "#e5484d",
    "critical": "#e5484d",
    "degraded": "#e8a013",
    "warning": "#e8a013",
}
_LINE = Markup(
    '<div style="margin:3px 0;padding-left:8px;border-left:3px solid {colour}">'
    '<b style="color:{colour}">{state}</b> {text} <span style="opacity:.7">{more}</span></div>'
)


def summary_html(history: History, start: float, end: float, at: float | None, zone: tzinfo) -> str:
    """Of live data the findings in force, and of a past all that did harm."""
    origin, targets = history.origin, history.targets(at)
    kind = "simulated, " * origin.simulated + ("live" if origin.live else origin.title or "closed")
    title = f"{words.counted(len(targets), 'server')} ({kind})"
    by_state: dict[str, list[str]] = {}
    for row in history.table(Service, at=at):
        by_state.setdefault(row.state, []).append(row.target)
    when = "" if origin.live else "(at the end)"
    lines = [(state, words.some_of(names, _MOST_ROWS), when) for state, names in sorted(by_state.items())]
    past = (found for found in findings_between(history, start, end) if found.severity != "info")
    for found in active_findings(history, at) if origin.live else past:
        since = f"From {words.clock(found.since, end, zone)}."
        lines.append(
            (found.severity, " ".join(filter(None, [found.impact, found.message])), f"{found.remedy} {since}")
        )
    lines += [("problem", problem, "") for problem in origin.problems]
    if len(lines) > 2 * _MOST_ROWS:
        lines[2 * _MOST_ROWS :] = [("", f"And {len(lines) - 2 * _MOST_ROWS:,} more; see findings().", "")]
    rows = (
        _LINE.format(colour=_COLOURS.get(state, "#8791a3"), state=state, text=text, more=more)
        for state, text, more in lines
    )
    whole = Markup("<div><b>{}</b>, {}{}</div>")
    return str(whole.format(title, Span(start, end).in_words(zone), Markup().join(rows)))
