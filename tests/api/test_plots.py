import holoviews as hv
import numpy as np
import pytest

import sglscope
from sglscope.dashboard.notebook import CHARTS
from tests.api.fleets import fleet_of
from tests.support.playing import played, recorded_exchanges, simulated
from tests.support.recordings import Recording

pytestmark = pytest.mark.slow


def parts(plot, kind):
    return [element for element in plot if type(element) is kind]


def legend_of(plot):
    (legend,) = hv.render(plot).right
    return [item.label.value for item in legend.items]


def test_a_plot_has_a_curve_per_rank_that_keeps_its_peak(real):
    peaks = {curve.label: curve.range(1)[1] for curve in parts(real.plot("num_waiting_reqs"), hv.Curve)}
    assert peaks == real.frame().groupby("dp_rank").num_waiting_reqs.max().rename("rank {}".format).to_dict()


def test_every_metric_can_be_plotted(real):
    assert all(isinstance(real.plot(name, last=5), hv.Overlay) for name in CHARTS)


def test_plots_side_by_side_share_time_but_not_values(real):
    layout = hv.render(real.plot("token_usage") + real.plot("total_vs_used"))
    first, second = (figure for figure, *_ in layout.children)
    assert first.x_range is second.x_range
    assert first.y_range.end < 2 < second.y_range.end


@pytest.mark.parametrize("live", [False, True])
def test_a_sum_of_plots_has_two_to_a_row_unless_it_is_told_otherwise(real, live):
    plot = real.plot("token_usage", last=5, live=live)
    four = plot + plot * hv.HLine(0.9) + plot + plot
    assert (four.shape, four.cols(4).shape) == ((2, 2), (1, 4))
    assert (hv.Curve([1]) + hv.Curve([2]) + hv.Curve([3])).shape == (1, 3)


def test_a_plot_keeps_its_look_under_another_element(real):
    plot = real.plot("token_usage") * hv.HLine(0.9)
    assert legend_of(plot) == ["rank 0", "rank 1"]
    assert hv.render(plot).title.text == "token_usage"
    assert hv.render(plot.opts(width=500)).width == 500


def test_a_plot_of_nothing_does_not_clip_one_laid_over_it(real):
    assert hv.render(real.plot("lora_slots_used") * real.plot("num_waiting_reqs")).y_range.end >= 16


def test_two_lines_laid_over_each_other_differ_in_colour(real):
    (legend,) = hv.render(real.plot("ttft_p50") * real.plot("ttft_p99")).right
    assert len({item.renderers[0].glyph.line_color for item in legend.items}) == 2


def test_findings_are_shaded_and_pinned(real):
    plot = real.plot("num_waiting_reqs")
    onset = real.findings().query("rule == 'rank-silent'").since.item().tz_localize(None)
    assert onset.floor("s") in [np.datetime64(shade.x1, "s") for shade in parts(plot, hv.VSpan)]
    assert "gpu-a: rank-silent began" in parts(plot, hv.Scatter)[0]["event"]


def test_a_silent_rank_is_a_gap_and_not_a_zero(real):
    healthy, frozen = parts(real.plot("total_vs_used", last="90s"), hv.Area)
    assert not np.isnan(healthy["upper"]).any()
    assert np.isnan(frozen["upper"]).any()


def test_a_crowd_is_a_band_and_one_server_of_it_has_lines():
    fleet = fleet_of(simulated(5, servers=8, ranks=8, kv_events=False, metrics=False))
    crowd = legend_of(fleet.plot("token_usage"))
    assert (crowd[:2], len(crowd)) == (["min to max", "median"], 6)
    assert legend_of(fleet.plot("token_usage", target="gpu-b")) == [f"gpu-b · {rank}" for rank in range(8)]


@pytest.mark.parametrize("name", ["kv_gpu_tokens", "kv_pool", "ttft_p90"])
def test_a_plot_of_nothing_says_what_it_needs(mute_server, name, monkeypatch):
    monkeypatch.setattr("sglscope.api.fleet._FIRST_SCRAPE_S", 0)
    with sglscope.watch(mute_server, timeout="60s") as fleet:
        assert " --" in hv.render(fleet.plot(name)).title.text


def test_any_name_can_label_a_line():
    name = "_10.0.0.1:30000/<b>{x}"
    exchanges = [each for server in (name, "b") for each in recorded_exchanges(Recording("0.5.10"), server)]
    fleet = fleet_of(played(sorted((e for e in exchanges if e.kind == "loads"), key=lambda each: each.time)))
    assert legend_of(fleet.plot("token_usage")) == [f"{name} · 0", "b · 0"]


def test_a_dashboard_can_be_made_outside_a_notebook(real):
    page = real.dashboard("tab=kv")
    assert "Is it too small?" in page.content.lead
    assert page.get_root().data.plots
