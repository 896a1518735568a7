"""Reads the live plots in a browser's page."""

FIGURES = (
    """[...Bokeh.index.all_views()].filter((view) => view.model.type === "Figure" && view.el.isConnected)"""
)


def ends(page):
    return page.evaluate(f"{FIGURES}.map((view) => view.model.x_range.end)")


def wait_until_all_move(page):
    page.wait_for_function(
        f"(ends) => {FIGURES}.every((view, n) => view.model.x_range.end > ends[n])", arg=ends(page)
    )


def notices(page):
    return page.evaluate(f"{FIGURES}.map((view) => view.model.above.map((title) => title.text).join(''))")
