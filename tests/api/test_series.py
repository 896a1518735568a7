"""Any series, on recordings of real SGLang, and against a real Prometheus that holds the same scrapes."""

import re
from contextlib import ExitStack
from datetime import timedelta

import holoviews as hv
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import sglscope
from sglscope.common import limits
from sglscope.sglang.families import OTHER_PATHS, family_values
from sglscope.storage.prometheus.api import Api
from sglscope.storage.recording.recorder import Recorder
from tests.drills.recording import Recording as Drill
from tests.drills.tuning import FOLDER, recorded, watched
from tests.support.prometheus import prometheus
from tests.support.recordings import Recording
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SCRAPES = [(time, body) for time, kind, body in recorded("records").replies if kind == "metrics"]
TYPES = dict(re.findall(r"# TYPE (\S+) (\w+)", SCRAPES[-1][1]))


@pytest.fixture(scope="module")
def fleet():
    return sglscope.Fleet(watched("records"), ExitStack())


@pytest.fixture(scope="module")
def real_prometheus():
    lines = [
        f'{name}{{instance="a",{labels or ""}'.rstrip(",") + f"}} {value} {time:.3f}\n"
        for time, body in SCRAPES
        for name, labels, value in re.findall(r"(?m)^([\w:]+)(?:\{(.*)\})? (\S+)$", body)
    ]
    with prometheus(past="".join(lines) + "# EOF\n") as url:
        api = Api(url, None, None, {})
        yield api
        api.close()


def test_every_family_is_found_and_plots(fleet):
    assert len(TYPES) > 80
    assert dict(fleet.metrics("sglang:")[["name", "kind"]].to_numpy()).items() >= TYPES.items()
    for number, (name, kind) in enumerate(TYPES.items()):
        plot = fleet.plot(name)
        has_values = re.search(rf"(?m)^{name}(_bucket)?(\{{.*\}})? (?!NaN)", SCRAPES[-1][1])
        assert bool(plot.traverse(specs=[hv.Curve])) == bool(has_values), name
        if kind == "histogram" or number % 10 == 0:  # Drawing takes a fifth of a second each.
            hv.render(fleet.plot(name, heat=True) if kind == "histogram" else plot)


@pytest.mark.outside
def test_rates_and_quantiles_agree_with_prometheus(fleet, real_prometheus):
    compared = 0
    for name, kind in TYPES.items():
        frame = fleet.series(name, by=[]) if kind != "gauge" else None
        for row in () if frame is None else frame.iloc[9::3].itertuples():
            # Prometheus leaves out what a series counted before it first appeared.
            at, span = row.time.timestamp() + 0.01, "[15s]" if kind == "counter" else "[65s]"
            series = name if kind == "counter" else f"{name}_bucket"
            if not real_prometheus.instant(f"count({series} offset 65s) == count({series})", at):
                continue
            query = f"sum(irate({series}{span}))"
            if kind == "histogram":
                query = f"histogram_quantile(0.9, sum by (le) (rate({series}{span})))"
            (theirs,) = real_prometheus.instant(query, at)
            ours = row.value if kind == "counter" else row.p90
            assert ours == pytest.approx(theirs.value[1], rel=0.001, nan_ok=True), (name, at)
            compared += ours > 0
    assert compared > 50


@pytest.mark.outside
def test_a_prometheus_gives_the_same_series(fleet, real_prometheus):
    with sglscope.read(real_prometheus.url, start=SCRAPES[0][0] - 1, end=SCRAPES[-1][0] + 1) as scraped:
        for name in ("sglang:realtime_tokens_total", "sglang:queue_time_seconds", "sglang:num_queue_reqs"):
            ours, theirs = (
                each.series(name).select_dtypes("float").to_numpy()[-20:] for each in (fleet, scraped)
            )
            np.testing.assert_allclose(theirs, ours, rtol=0.001)


def test_a_snapshot_and_a_recording_give_the_same_series(fleet, tmp_path):
    Recorder(watched("records"), tmp_path / "rec", 1 << 30, 1e9).close()
    for source in (fleet.snapshot(tmp_path / "a.html"), tmp_path / "rec"):
        for name in ("http_responses_total", "sglang:e2e_request_latency_seconds"):
            assert_frame_equal(sglscope.read(source).series(name), fleet.series(name))


def test_lines_are_split_filtered_and_divided(fleet):
    name = "sglang:realtime_tokens_total"
    assert list(fleet.series(name)) == ["time", "target", "dp_rank", "value"]
    by_mode, whole = fleet.series(name, by="mode"), fleet.series(name, by=[]).set_index("time").value
    np.testing.assert_allclose(by_mode.groupby("time").value.sum()[1:], whole[1:])
    share = fleet.series(name, by=[], where={"mode": "decode"}, per=name).value.dropna()
    assert 0.1 < share.median() < 0.6
    assert set(fleet.series("num_waiting_reqs", timedelta(minutes=1), where={"dp_rank": 1}).dp_rank) == {1}
    assert len(fleet.plot([name, "token_usage"])) == 2


def test_copies_across_tensor_parallel_ranks_are_removed():
    drill = Drill.load(FOLDER.parent / "drills" / "tensor-parallel.json.xz")
    fleet = sglscope.Fleet(drill.play(), ExitStack())
    assert set(fleet.series("sglang:max_total_num_tokens").value.dropna()) == {4096}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda fleet: fleet.series("sglang:num_gramar_queue"), "Did you mean sglang:num_grammar_queue_reqs"),
        (lambda fleet: fleet.plot("realtime_tokens_total", by="mod"), "Did you mean mode?"),
        (lambda fleet: fleet.plot("token_usage", heat=True), "only a histogram"),
        (
            lambda fleet: fleet.series("realtime_tokens_total", where={"mode": "decod"}),
            "Did you mean decode?",
        ),
        (lambda fleet: fleet.series("sglang:queue_time"), "Did you mean sglang:queue_time_seconds"),
        (lambda fleet: fleet.series(3), "given by its name"),
        (lambda fleet: fleet.dashboard("tab=kvv"), "Did you mean kv?"),
        (lambda fleet: fleet.dashboard("window=5mn"), "Cannot read window=5mn."),
        (lambda fleet: fleet.dashboard("?start=noon"), "Cannot read start=noon."),
        (lambda fleet: fleet.view("tiles", "at=wrst"), "Cannot read at=wrst."),
        (lambda fleet: fleet.view("ranks", "group=modle"), "Did you mean model?"),
        (lambda fleet: fleet.series("realtime_tokens_total", where={"mode": "decoed"}), "mean decode?"),
        (lambda fleet: fleet.series("ttft_p90", where={"mode": "decode"}), "has no label 'mode'"),
        (lambda fleet: fleet.plot("token_usage", where={"target": "A"}), "Did you mean a?"),
        (lambda fleet: fleet.view("rank"), "Did you mean ranks?"),
    ],
)
def test_a_mistake_gets_the_nearest_name(fleet, call, said):
    with pytest.raises(sglscope.InputError, match=re.escape(said)):
        call(fleet)


@pytest.mark.parametrize("method", ["series", "plot"])
def test_a_value_that_no_series_has_gets_a_warning(fleet, method):
    with pytest.warns(UserWarning, match="has the mode 'generate' in this range. There is decode"):
        getattr(fleet, method)("realtime_tokens_total", where={"mode": "generate"})


def test_a_query_may_begin_with_its_question_mark(fleet):
    assert "Time to first token" in fleet.dashboard("?tab=latency").content.cards


def test_names_complete_and_results_show_whole(fleet):
    assert "sglang_num_queue_reqs" in dir(fleet.metrics)
    assert fleet.metrics.sglang_num_queue_reqs == "sglang:num_queue_reqs"
    findings = fleet.findings()
    assert findings.remedy.iloc[-1] in findings._repr_html_()
    assert findings.message.iloc[-1] in fleet._repr_html_()


def test_a_family_with_a_series_for_every_user_is_cut_and_says_so(enter):
    urls = "".join(f'sglang:hits_total{{user="{n}"}} {n}\n' for n in range(limits.SERIES_PER_FAMILY + 50))
    body = f"# TYPE sglang:hits_total counter\n{urls}# TYPE sglang:small gauge\nsglang:small 7\n"
    server = enter(ScriptedServer({"/v1/loads": reply(loads_body), "/metrics": reply(body.encode())}))
    fleet = enter(sglscope.watch(server.url))
    assert wait_for(lambda: fleet.series("sglang:small").value.tolist()) == [7]
    wait_for(lambda: fleet._history.families.cut_at("sglang:hits_total"))
    with pytest.warns(UserWarning, match="only 2,000"):
        fleet.series("sglang:hits_total")


def test_a_large_fleet_keeps_only_what_is_asked_for(enter, collect, monkeypatch):
    monkeypatch.setattr(limits, "FAMILY_TARGETS", 0)
    metrics = reply(Recording("1.0.1").bytes("metrics-end.txt"))
    store = collect(enter(ScriptedServer({"/v1/loads": reply(loads_body), "/metrics": metrics})).url).store
    wait_for(store.families.declared)
    fleet, names = sglscope.Fleet(store, ExitStack()), [store.targets()[0].name]
    with pytest.warns(UserWarning, match="from its next scrape on"):
        assert fleet.series("sglang:token_usage").empty
    wait_for(lambda: store.families.kept_since("sglang:token_usage") < store.now())
    assert {family.name for _, family, _ in store.families.each(names, 0, store.now())} == {
        "sglang:token_usage"
    }
    with pytest.warns(UserWarning, match=r"since \d\d:"):
        assert len(fleet.series("sglang:token_usage"))


def test_paths_that_clients_make_up_are_not_kept():
    lines = [(f'{{endpoint="{path}"}}'.encode(), 2) for path in ("/generate", "/key/sk-1", "/key/sk-2")]
    assert family_values(lines) == {(("endpoint", "/generate"),): 2, (("endpoint", OTHER_PATHS),): 4}
