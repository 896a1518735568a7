import re

import numpy as np
import pytest

from sglscope.dashboard.charts.palette import Palette
from sglscope.dashboard.selection import Rank
from sglscope.model.catalog import LOADS
from sglscope.simulation import fleet as offline
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.scenarios import FleetSpec
from sglscope.watching.running import play
from tests.dashboard.pages import glyphs, lines, page_of, plot_of, tick, words
from tests.support.playing import played, recorded_exchanges, simulated
from tests.support.recordings import Recording
from tests.support.replies import loads_body, rank

pytestmark = pytest.mark.slow

START = offline.DEFAULT_START


def polls(seconds, ranks_at):
    return [
        Exchange(START + t, "a", "loads", loads_body(*ranks_at(t), sent_at=START + t)) for t in range(seconds)
    ]


def ticked_along(spec, seconds, query, from_s=70):
    """A page that was opened at `from_s`, and has had a tick after every poll since."""
    exchanges = list(offline.play(spec, seconds))
    collector = played(exchange for exchange in exchanges if exchange.time <= START + from_s)
    page = page_of(collector.store, query)
    for now in sorted({exchange.time for exchange in exchanges if exchange.time > START + from_s}):
        play(collector, [exchange for exchange in exchanges if exchange.time == now])
        collector.store.clock = lambda now=now: now
        tick(page)
    return page, collector.store


def test_each_rank_has_a_line_that_ends_at_its_latest_figure(incident):
    drawn = lines(page_of(incident, "window=120"), "Waiting requests")
    assert len(drawn) == 12
    assert drawn["gpu-b · 1"][-1] == incident.latest("gpu-b", LOADS)["num_waiting_reqs"][1] > 10


def test_total_is_shaded_above_used_with_the_capacity_dashed(incident):
    page = page_of(incident, "window=120&rank=gpu-b/1")
    plot, latest = plot_of(page, "Total vs used tokens"), incident.latest("gpu-b", LOADS)
    (gap,) = glyphs(plot, "VArea")
    low, high = (gap.data_source.data[edge.field][-1] for edge in (gap.glyph.y1, gap.glyph.y2))
    assert (low, high) == (latest["num_used_tokens"][1], latest["num_total_tokens"][1])
    assert lines(page, "Total vs used tokens")["limit"][-1] == latest["max_total_num_tokens"][1]
    assert glyphs(plot, "Line")[-1].glyph.line_dash


@pytest.mark.parametrize("window", [60, 900])
def test_streamed_charts_equal_freshly_drawn_ones(window):
    spec = FleetSpec(2, 2, scenario="rank-silent", incident_at_s=80, kv_events=False)
    page, store = ticked_along(spec, 110, f"window={window}")
    fresh = page_of(store, f"window={window}")
    for title in ("Running requests", "Waiting requests", "Token usage", "Total vs used tokens"):
        np.testing.assert_equal(lines(page, title), lines(fresh, title))


def test_a_streamed_heat_map_and_swapped_lines_equal_fresh_ones():
    spec = FleetSpec(5, 4, scenario="imbalance", incident_at_s=80, kv_events=False, metrics=False)
    page, store = ticked_along(spec, 150, "window=60")
    fresh = page_of(store, "window=60")

    def window_of(page):
        plot = plot_of(page, "Token usage", last=True)
        data = plot.renderers[0].data_source.data
        first = int((plot.x_range.start - data["x"][0]) // 1000)
        return data["image"][0][:, first : first + 61]

    np.testing.assert_equal(window_of(page), window_of(fresh))
    for label in ("gpu-b · 1", "median"):
        np.testing.assert_equal(
            lines(page, "Waiting requests")[label], lines(fresh, "Waiting requests")[label]
        )


def test_a_silent_ranks_frozen_figures_are_a_gap():
    store = simulated(60, servers=2, ranks=2, scenario="rank-silent", incident_at_s=30, kv_events=False).store
    drawn = lines(page_of(store, "window=60"), "Running requests")
    assert np.isnan(drawn["gpu-b · 1"][-15:]).all()
    assert not np.isnan(drawn["gpu-b · 1"][:30]).any()
    assert not np.isnan(drawn["gpu-b · 0"]).any()


@pytest.mark.parametrize("window", ["1h", "24h"])
def test_a_three_second_peak_is_still_there_in_long_windows(window):
    def ranks_at(t):
        return [rank(r, num_total_tokens=88_000 if r == 2 and 100 <= t < 103 else 9000) for r in range(4)]

    page = page_of(played(polls(400, ranks_at), retention_s=120).store, f"tab=balance&window={window}")
    assert np.nanmax(lines(page, "Token budget")["rank 2"]) == 88_000


def test_retractions_are_marked_on_the_throughput_chart():
    store = played(recorded_exchanges(Recording("1.0.1"))).store
    (pins,) = glyphs(plot_of(page_of(store, "tab=latency"), "Output tokens per second"), "Scatter")
    retracted_at = [event.time * 1000 for event in store.events() if event.kind == "retraction"]
    assert retracted_at
    assert [x for x in pins.data_source.data["pin_x"] if x] == retracted_at


def test_findings_and_cache_clears_are_marked_on_every_chart():
    page = page_of(played(recorded_exchanges(Recording("1.0.1"))).store)
    for pane in page.component.plots:
        (marks,) = glyphs(pane.object, "VSpan")
        assert {"a: rank-silent began", "a: Cache cleared"} <= set(marks.data_source.data["text"])


def test_a_legacy_caller_is_not_marked_on_charts_of_load(incident):
    (marks,) = glyphs(plot_of(page_of(incident), "Running requests"), "VSpan")
    assert [text for text in marks.data_source.data["text"] if "began" in text] == ["gpu-b: imbalance began"]


def test_both_sides_of_a_pd_fleet_share_a_chart_and_no_stage_counts_twice():
    def side(mode, waiting, **queues):
        return rank(num_waiting_reqs=waiting, queues={"waiting": 0}, disaggregation={"mode": mode, **queues})

    prefill = loads_body(side("prefill", 120, prefill_bootstrap_queue_reqs=120))
    decode = loads_body(side("decode", 118, decode_prealloc_queue_reqs=118))
    page = page_of(
        played([Exchange(START, "p", "loads", prefill), Exchange(START, "d", "loads", decode)]).store
    )
    assert {120, 118} <= {line[-1] for line in lines(page, "PD stage queues").values()}
    assert "Waiting 238" in words(page, "lead")
    assert re.search(r"Prefill .* 120 bootstrap Transfer .* Decode .* 118 prealloc", words(page, "lead"))


def test_512_ranks_are_a_band_with_the_worst_few_and_a_heat_map(crowd):
    page = page_of(crowd, "heat=num_waiting_reqs")
    drawn = lines(page, "Waiting requests")
    assert len(drawn) == 5
    assert drawn["gpu-ab · 1"][-1] > drawn["median"][-1] + 10
    image = plot_of(page, "Waiting requests", last=True).renderers[0].data_source.data["image"][0]
    hottest_row = np.where(image == 255, 0, image).max(axis=1).argmax()
    assert len(image) - 1 - hottest_row == 1  # from the top, a server to a row


def test_a_rank_that_joins_gets_a_line_and_the_others_keep_their_colours():
    exchanges = polls(4, lambda t: [rank(1), rank(2), *([rank(0)] if t > 1 else [])])
    collector = played(exchanges[:2])
    page = page_of(collector.store)

    def colours():
        drawn = glyphs(plot_of(page, "Running requests"), "Line")
        return dict(
            zip(lines(page, "Running requests"), (each.glyph.line_color for each in drawn), strict=True)
        )

    before = colours()
    play(collector, exchanges[2:])
    collector.store.clock = lambda: START + 3
    tick(page)
    assert colours().keys() == {"rank 0", "rank 1", "rank 2"}
    assert before.items() <= colours().items()
    assert len(set(colours().values())) == 3


def test_a_filter_changes_no_ranks_colour():
    fleet, palette = [Rank(name, r) for name in "ab" for r in range(3)], Palette()
    palette.assign(fleet[3:], fleet[3:], fleet)
    filtered = [palette.look(each) for each in fleet[3:]]
    palette.assign(fleet, fleet, fleet)
    assert [palette.look(each) for each in fleet[3:]] == filtered


def test_a_viewer_that_stops_reading_is_sent_nothing_more(incident):
    page = page_of(incident)
    page.tick()
    assert page.component.content.beat == 0  # and nothing before it has begun
    tick(page)
    for _ in range(40):
        page.tick()
    held_at = page.component.content.beat
    tick(page)
    assert 1 < held_at < 20
    assert page.component.content.beat == held_at + 1
