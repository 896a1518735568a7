"""Draws a comparison as HTML with charts in SVG: for the page, for a notebook, and as a file of its own."""

from datetime import tzinfo
from math import floor, log10
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from sglscope.common import words
from sglscope.dashboard import markup
from sglscope.insights.comparison import Comparison
from sglscope.measurement.blocks import Blocks
from sglscope.measurement.figures import FIGURES, Way
from sglscope.model.samples import Floats

_MOST_POINTS, _SHORTEST_STEP_S = 90, 2
_ROUND_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)
_CHARTS = ("ttft_mean_s", "output_tokens_per_s", "running_mean", "waiting_mean")


class Overlay(NamedTuple):
    """Both runs in one chart. Places are in percent, from the left and from the top."""

    title: str
    paths: list[str]
    times: list[tuple[float, str]]
    levels: list[tuple[float, str]]


def overlays(comparison: Comparison) -> list[Overlay]:
    runs = comparison.runs.values()
    lengths = [run.busy.end - run.busy.start for run in runs if run.busy]
    step_s = max(
        max(lengths) / _MOST_POINTS, _SHORTEST_STEP_S, *(run.history.origin.interval_s for run in runs)
    )
    both = [
        run.busy_blocks(max(2, round(length / step_s))) for run, length in zip(runs, lengths, strict=True)
    ]
    tick_s = next((each for each in _ROUND_S if max(lengths) / each <= 6), max(lengths) // 4)
    times = [(100 * at / max(lengths), _elapsed(at)) for at in np.arange(0, max(lengths), tick_s).tolist()]
    charts = []
    for title, unit, ways in map(FIGURES.__getitem__, _CHARTS):
        found = (list(map(_by_block, pair, both)) for pair in zip(*map(ways, both), strict=True))
        if lines := next((each for each in found if not any(np.isnan(line).all() for line in each)), None):
            top = _round_up(max(map(np.nanmax, lines)))
            middles = (each.edges[1:] - each.edges[0] - each.seconds / 2 for each in both)
            paths = [_path(x / max(lengths), line / top) for x, line in zip(middles, lines, strict=True)]
            levels = [(0.0, words.quantity(top, unit)), (50.0, words.quantity(top / 2, unit)), (100.0, "0")]
            charts.append(Overlay(title, paths, times, levels))
    return charts


def _by_block(way: Way, blocks: Blocks) -> Floats:
    return np.array([way(chosen) for chosen in np.eye(len(blocks.seconds), dtype=bool)])


def comparison_html(comparison: Comparison, zone: tzinfo) -> str:
    """A whole document that needs no script and no network."""
    style = Markup(markup.static("page.css") + markup.static("phone.css"))
    return markup.render(
        "comparison_page.html", found=comparison, charts=overlays(comparison), zone=zone, style=style
    )


def _elapsed(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02}"


def _round_up(value: float) -> float:
    size = 10.0 ** floor(log10(value)) if value > 0 else 1
    return next(each * size for each in (1, 2, 3, 4, 6, 8, 10) if each * size >= value)


def _path(across: Floats, up: Floats) -> str:
    known = ~np.isnan(up)
    return "M" + "L".join(
        f"{100 * x:.2f} {100 - 100 * y:.1f}" for x, y in zip(across[known], up[known], strict=True)
    )
