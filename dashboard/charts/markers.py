"""Marks findings, events, notes and the worst moment on the plots."""

from typing import Any

from bokeh import models
from bokeh.core.property.vectorization import Field

from sglscope.dashboard.charts.palette import NEUTRAL, SEVERITY_COLOURS
from sglscope.dashboard.scope import Scope
from sglscope.model.notes import NOTE
from sglscope.model.records import Finding

NOTE_COLOUR, MOMENT_COLOUR = "#a566e8", "#d6336c"  # page.css has them too.

_MOST_MARKS = 40
_OPEN_ENDED_S = 400 * 86_400


class Markers:
    """The lines, pins and shaded spans that mark findings and events on the plots."""

    def __init__(self) -> None:
        self.source = models.ColumnDataSource(_markers([]), syncable=False)
        self.spans = models.ColumnDataSource(_spans([]), syncable=False)
        strip = models.VStrip(x0="x0", x1="x1", fill_color=Field("colour"), fill_alpha=0.08, line_color=None)
        line = models.VSpan(x="line_x", line_color=Field("colour"), line_alpha=0.8, line_dash=Field("dash"))
        red = SEVERITY_COLOURS["critical"]
        pin = models.Scatter(x="pin_x", y=0, marker="triangle", size=13, fill_color=red, line_color=None)
        drawn = [(self.spans, strip), (self.source, line), (self.source, pin)]
        self._renderers = [models.GlyphRenderer(data_source=source, glyph=glyph) for source, glyph in drawn]

    def renderers(self, with_retractions: bool) -> list[models.GlyphRenderer]:
        """All plots share these renderers."""
        return self._renderers if with_retractions else self._renderers[:-1]

    def show(self, scope: Scope) -> None:
        findings = [f for f in scope.past_findings if f.is_trouble]
        marks = [
            (found.since, f"{found.target}: {found.rule} began", SEVERITY_COLOURS[found.severity], False)
            for found in findings[-_MOST_MARKS:]
        ]
        for kinds, is_pin in ((("restart", "clear"), False), (("retraction",), True)):
            latest = [event for event in scope.events if event.kind in kinds][-_MOST_MARKS:]
            marks += [(event.time, f"{event.target}: {event.message}", NEUTRAL, is_pin) for event in latest]
        notes = [event for event in scope.events if event.kind == NOTE][-_MOST_MARKS:]
        marks += [(note.time, f"Note: {note.message}", NOTE_COLOUR, False) for note in notes]
        if scope.worse:
            marks.append((scope.worse.end, "The worst moment", MOMENT_COLOUR, False))
        for source, data in ((self.source, _markers(marks)), (self.spans, _spans(findings))):
            if data != source.data:
                source.data = data


def _markers(marks: list[tuple[float, str, str, bool]]) -> dict[str, Any]:
    """Each marker is drawn as either a line or a pin. The unused one goes to time 0, out of sight."""
    return {
        "line_x": [0 if is_pin else time * 1000 for time, _, _, is_pin in marks],
        "dash": ["solid" if colour in (NOTE_COLOUR, MOMENT_COLOUR) else "3 3" for _, _, colour, _ in marks],
        "pin_x": [time * 1000 if is_pin else 0 for time, _, _, is_pin in marks],
        "text": [text for _, text, _, _ in marks],
        "colour": [colour for _, _, colour, _ in marks],
    }


def _spans(findings: list[Finding]) -> dict[str, Any]:
    """Overlapping findings of one severity merge, since their shades would add up."""
    spans: dict[str, list[Any]] = {"x0": [], "x1": [], "colour": []}
    for found in sorted(findings, key=lambda finding: (finding.severity, finding.since)):
        start, colour = found.since * 1000, SEVERITY_COLOURS[found.severity]
        end = (found.until or found.since + _OPEN_ENDED_S) * 1000
        if spans["colour"][-1:] == [colour] and start <= spans["x1"][-1]:
            spans["x1"][-1] = max(end, spans["x1"][-1])
        else:
            for column, value in zip(spans.values(), (start, end, colour), strict=True):
                column.append(value)
    return {**spans}
