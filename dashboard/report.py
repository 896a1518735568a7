"""A snapshot's page: the live views, drawn once from its data."""

from dataclasses import replace
from functools import cache

from bokeh.document import Document
from bokeh.embed import components
from bokeh.util.paths import bokehjs_path
from markupsafe import Markup

from sglscope.collectors.files.archive import unpack
from sglscope.collectors.files.embedding import embed
from sglscope.dashboard import markup
from sglscope.dashboard.charts.board import Board, Layout
from sglscope.dashboard.choice import Choice
from sglscope.dashboard.scope import Scope, opening_choice
from sglscope.dashboard.views.tabs import TABS
from sglscope.dashboard.views.view import Stage


def report_html(data: bytes, redacted: bool, look: Choice) -> str:
    """Drawn from the packed data alone, so that it can show nothing that redaction has taken out."""
    excerpt = unpack(data, "")
    choice = replace(opening_choice(excerpt), all_rows=True, heat=look.heat, upgrade_to=look.upgrade_to)
    scope, stage = Scope(excerpt, replace(choice, group=look.group)), Stage("snapshot")
    views = [view(scope, stage) for view in TABS.values()]
    views[0].assign_colours()
    boards = {
        view.key: Board(Layout.of(view.charts(), scope, stage.palette), stage.palette) for view in views
    }
    for board in boards.values():
        board.load(scope)
    plots = {
        f"{key}-{place}": plot for key, board in boards.items() for place, plot in enumerate(board.plots)
    }
    document = Document()
    with document.models.freeze():  # or Bokeh walks through all the plots again for each one that is added
        for plot in plots.values():
            document.add_root(plot)
    script, holders = components(plots)
    ours = ";\n".join(map(markup.static, ("charts.js", "report.js")))
    return markup.render(
        "snapshot.html",
        scope=scope,
        sections=[(view, boards[view.key].cards) for view in views],
        holders={name: Markup(holder) for name, holder in holders.items()},
        redacted=redacted,
        style=Markup(markup.static("page.css") + markup.static("report.css")),
        scripts=Markup(f"{_bokeh_js()}<script>{ours}</script>{script}"),
        data=Markup(embed(data)),
    )


@cache
def _bokeh_js() -> str:
    """Bokeh's core alone. Its own bundler would add every extension that the process has loaded."""
    return f"<script>{(bokehjs_path() / 'js' / 'bokeh.min.js').read_text(encoding='utf-8')}</script>"
