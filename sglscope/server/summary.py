"""Sums up a History in a few lines of HTML, for a notebook's cell."""

from datetime import tzinfo

from markupsafe import Markup

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.diagnosis.assessment import assess, assess_range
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
    assessment = assess(history, at) if origin.live else assess_range(history, Span(start, end))
    lines: list[tuple[str, str, str]] = []
    if headline := assessment.headline:
        lines.append((headline.state, headline.text, str(headline.detail or "")))
    for found in (each for each in assessment.findings if origin.live or each.is_serious):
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
