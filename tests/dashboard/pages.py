"""Reads a page as a viewer would: its words, and what its charts draw."""

import html
import re

import numpy as np

from sglscope.dashboard.app.page import Page, Throttle

REGIONS = ("bar", "pulse", "lead", "cards", "tables", "details")

# In the browser: each chart's title, with the points of each line by the label of its rank.
DRAWN = """(root) => Object.fromEntries([...root.querySelectorAll(".chart")].map((card) => {
  const view = [...Bokeh.index.all_views()].find((v) => v.model.type === "Plot" && card.contains(v.el))
  const lines = (view?.model.renderers ?? []).filter((renderer) => renderer.glyph.type === "Line")
  return [card.querySelector("h3").textContent, Object.fromEntries(lines.map(({glyph, data_source}) => {
    const column = glyph.y.field
    return [data_source.tags[0][column.split("rank")[1]] ?? column, [...data_source.get(column)]]
  }))]
}))"""

DRAG = """(area, [start, end]) => {
  const { x, y } = area.getBoundingClientRect()
  const mouse = { pointerId: 1, pointerType: "mouse", isPrimary: true, buttons: 1, view: window }
  for (const [step, along] of [["down", start], ["move", (start + end) / 2], ["move", end], ["up", end]]) {
    area.dispatchEvent(new PointerEvent(`pointer${step}`, { ...mouse, clientX: x + along, clientY: y + 60 }))
  }
}"""


def page_of(store, query=""):
    return Page(store, "server", query)


def words(page, *regions):
    markup = " ".join(getattr(page.component.content, region) for region in regions or REGIONS)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def rank_rows(page):
    table = page.component.content.tables.partition('class="ranks"')[2].partition("<tbody>")[2]
    return [" ".join(re.sub(r"<[^>]*>", " ", "<" + row).split()) for row in table.split("<tr")[1:]]


def plot_of(page, title, last=False):
    titles = [html.unescape(title) for title in re.findall(r"<h3>(.*?)</h3>", page.component.content.cards)]
    places = [place for place, each in enumerate(titles) if each == title]
    return page.component.plots[places[-1 if last else 0]].object


def glyphs(plot, kind):
    return [renderer for renderer in plot.renderers if type(renderer.glyph).__name__ == kind]


def lines(page, title):
    """Each line's points, by its rank's label or else its column's name."""
    drawn = {}
    for renderer in glyphs(plot_of(page, title), "Line"):
        source, column = renderer.data_source, renderer.glyph.y.partition(".")[2]
        label = source.tags[0].get(column.removeprefix("rank"), column)
        drawn[label] = np.array(source.data[renderer.glyph.y], dtype=np.float32)
    return drawn


def tick(page):
    """As for a lone viewer who keeps up, and whose turn has come."""
    page._throttle = Throttle()
    page._on_message({"seen": page.component.content.beat})
    page.tick()


def drawn(browser_page):
    return browser_page.locator(".app").evaluate(DRAWN)


def drag(plot, start, end):
    """In pixels from its left edge, and in one go, since Bokeh takes 300 ms at rest for a long press."""
    plot.locator(".bk-events").evaluate(DRAG, [start, end])
