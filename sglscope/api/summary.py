"""Sums up a History in a few lines, as text for a terminal and as HTML for a notebook."""

from datetime import tzinfo

from markupsafe import Markup

from sglscope.common import words
from sglscope.common.times import Span
from sglscope.diagnosis.assessment import assess, assess_range
from sglscope.model.catalog import LOADS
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


def summary_text(history: History, span: Span, at: float | None, zone: tzinfo) -> str:
    lines = (
        f"  {state}: {text}" if state else f"  {text}" for state, text, _ in _lines(history, span, at, zone)
    )
    return "\n".join([f"<Fleet ({_kind(history)}): {_size(history, at)}, {span.in_words(zone)}>", *lines])


def summary_html(history: History, span: Span, at: float | None, zone: tzinfo) -> str:
    rows = (
        _LINE.format(colour=_COLOURS.get(state, "#8791a3"), state=state, text=text, more=more)
        for state, text, more in _lines(history, span, at, zone)
    )
    whole = Markup("<div><b>{} ({})</b>, {}{}</div>")
    return str(whole.format(_size(history, at), _kind(history), span.in_words(zone), Markup().join(rows)))


def _kind(history: History) -> str:
    origin = history.origin
    return "simulated, " * origin.simulated + ("live" if origin.live else origin.title or "closed")


def _size(history: History, at: float | None) -> str:
    targets = history.targets(at)
    ranks = sum(len(sample.keys) for info in targets if (sample := history.latest(info.name, LOADS, at)))
    return f"{words.counted(len(targets), 'server')}, {words.counted(ranks, 'rank')}"


def _lines(history: History, span: Span, at: float | None, zone: tzinfo) -> list[tuple[str, str, str]]:
    """Each line is a state, a sentence and a detail. Live data lists open findings, a past serious ones."""
    origin = history.origin
    assessment = assess(history, at) if origin.live else assess_range(history, span)
    lines: list[tuple[str, str, str]] = []
    if headline := assessment.headline:
        lines.append((headline.state, headline.text, str(headline.detail or "")))
    lines += [
        ("", f"{info.name} is {info.state}: {info.detail}", "")
        for info in history.targets(at)
        if info.state != "up"
    ]
    for found in (each for each in assessment.findings if origin.live or each.is_serious):
        text = " ".join(filter(None, [found.impact, found.message]))
        lines.append(
            (found.severity, text, f"{found.remedy} From {words.clock(found.since, span.end, zone)}.")
        )
    lines += [("problem", problem, "") for problem in origin.problems]
    if len(lines) > 2 * _MOST_ROWS:
        lines[2 * _MOST_ROWS :] = [("", f"And {len(lines) - 2 * _MOST_ROWS:,} more; see findings().", "")]
    return lines
