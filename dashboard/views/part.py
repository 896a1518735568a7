"""Shows one part of the page by itself, for a notebook or an app of the user's."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from markupsafe import Markup

from sglscope.common.errors import InputError, did_you_mean
from sglscope.dashboard import markup
from sglscope.dashboard.charts.chart import Chart
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.views.tabs import TABS
from sglscope.dashboard.views.view import Blank, Session, View


class PagePart(NamedTuple):
    """A macro of a tab's template, or one of its charts, or else the whole tab."""

    tab: str
    macro: str = ""
    chart: Hashable = None  # The chart's identity.


_PARTS = {
    **{name: PagePart("overview", name) for name in ("verdict", "findings", "tiles", "ranks", "timeline")},
    "callers": PagePart("deprecations", "tables"),
    **{tab: PagePart(tab) for tab in TABS},
}


def part_named(name: str, scope: Scope) -> PagePart:
    """A chart is named by its title, or by the metric that it shows."""
    parts = dict(_PARTS)
    for tab, view in TABS.items():
        for chart in view(scope, Session("notebook")).charts():
            for each in (_slug(chart.title), *chart.metrics[:1] * (len(chart.metrics) == 1)):
                parts.setdefault(each, PagePart(tab, chart=chart.identity))
    if part := parts.get(str(name)) or parts.get(_slug(str(name))):
        return part
    hint = (
        did_you_mean(_slug(str(name)), parts)
        or f" The parts are {', '.join(_PARTS)}, and each chart by its title."
    )
    raise InputError(f"The page has no part {name!r}.{hint}")


def _slug(title: str) -> str:
    return re.sub(r"\W+", "_", title.lower()).strip("_")


class PartView(View):
    """A tab, narrowed to one of its macros or charts."""

    key = "part"

    def __init__(self, whole: View, part: PagePart) -> None:
        super().__init__(whole.scope, whole.session)
        self._whole, self._part = whole, part

    def charts(self) -> list[Chart]:
        return [chart for chart in self._whole.charts() if chart.identity == self._part.chart]

    def html(self, part: str) -> Markup:
        if isinstance(self._whole, Blank):
            return self._whole.html(part)
        if part != "lead" or not self._part.macro:
            return Markup()
        return Markup(
            markup.render_macro(f"{self._part.tab}.html", self._part.macro, self._whole.worse or self._whole)
        )
