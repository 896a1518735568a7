"""Real Prometheus and VictoriaMetrics that scrape SGLang itself."""

import json
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from datetime import UTC, datetime

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sglscope
from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.diagnosis.rules import Thresholds
from sglscope.model.catalog import LOADS
from sglscope.model.records import Finding
from sglscope.sglang.metrics import SERIES_NAMES
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.prometheus.api import Api, PrometheusError
from sglscope.watching import scraped
from tests.support.forked import run, serving
from tests.support.prometheus import prometheus, query, victoria_metrics
from tests.support.recordings import SERVERS
from tests.support.scraped import Scraped, open_metrics, warnings
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.outside

PAST = Scraped.load().ending_at(time.time() - 600)
FIRST, LAST = PAST.times[0], PAST.times[-1]
EARLIER = round(FIRST) - 20_000
REAL = {"job": "sglang"}


def in_kubernetes(labels):
    """As the Prometheus operator stores it, which has an `endpoint` label of its own."""
    renamed = {{"endpoint": "exported_endpoint"}.get(name, name): value for name, value in labels.items()}
    place = {"job": "k8s", "instance": "10.0.0.5:80", "pod": "llm-0", "endpoint": "http"}
    return renamed | place | {"__name__": labels["__name__"].replace(":", "_")}


def honoured(labels):
    """With honorLabels, SGLang's own `endpoint` takes the place of the operator's."""
    return {"endpoint": "http"} | labels | {"job": "honoured", "instance": "10.0.0.6:80", "pod": "llm-1"}


def gauges(times, **place):
    name = {"__name__": "sglang:num_running_reqs"}
    return (name | place, [(at, 0) for at in times])


def up(values, **place):
    return ({"__name__": "up"} | place, list(values))


def recorded(recording):
    """Its first and its last scrape, ten seconds apart and before the range that other tests read."""
    points = defaultdict(list)
    for at, file in ((EARLIER, "metrics-start.txt"), (EARLIER + 10, "metrics-end.txt")):
        for family in text_string_to_metric_families(recording.bytes(file).decode()):
            for sample in family.samples if family.name.startswith("sglang:") else ():
                if sample.name.removeprefix("sglang:") in SERIES_NAMES:
                    labels = {"__name__": sample.name, "job": "releases", "instance": recording.name}
                    points[frozenset((labels | sample.labels).items())].append((at, sample.value))
    return [(dict(labels), values) for labels, values in points.items()]


def slowing():
    """A scrape a minute, as by default. After ten of them a first token takes 20 s, and not 0.1 s."""
    place, times = {"job": "seldom", "instance": "d:1"}, (EARLIER + 60 * np.arange(15)).tolist()
    counts, sums = 100 * np.arange(15), np.cumsum([10] * 10 + [2000] * 5)
    first_token = "time_to_first_token_seconds"
    totals = {"num_requests_total": counts, f"{first_token}_count": counts, f"{first_token}_sum": sums}
    yield gauges(times, **place)
    for name, values in totals.items():
        yield {"__name__": f"sglang:{name}"} | place, list(zip(times, values.tolist(), strict=True))


def series():
    steps = np.arange(FIRST, LAST, 5).tolist()
    dying, twin = {"job": "dying", "instance": "b.x:1"}, {"job": "twins", "instance": "c:1"}
    router = {"job": "router", "instance": "r:1"}
    return [
        *PAST.series,
        *(each for recording in SERVERS for each in recorded(recording)),
        *slowing(),
        *PAST.relabelled(in_kubernetes).series,
        *PAST.relabelled(honoured).series,
        gauges(steps[:5], **dying),
        up(((at, 1) for at in steps), **router),
        *(gauges(steps, **router, worker_addr=f"http://w{number}:1") for number in (1, 2)),
        up(((at, int(at < steps[5])) for at in steps), **dying),
        up(((at, 0) for at in steps), job="dying", instance="not-sglang:1"),
        gauges(steps, **twin, cluster="eu"),
        gauges(steps[:3], **twin, cluster="us"),
        gauges(np.arange(FIRST - 50, LAST, 5).tolist(), job="late", instance="old:1"),
        gauges(steps[4:], job="late", instance="new:1"),
        gauges(steps, job="twins", instance="second-stage:1", pp_rank="1"),
    ]


@pytest.fixture(scope="module", params=[prometheus, victoria_metrics])
def url(request):
    with request.param(past=open_metrics(*series())) as url:
        yield url


def read(url, labels=None, start=FIRST - 60, end=LAST + 60, **options):
    with open_prometheus(url, labels=labels, start=start, end=end, **options) as history:
        return history


def names(history):
    return sorted(info.name for info in history.targets())


@pytest.mark.parametrize("labels", [REAL, {"pod": "llm-0"}, {"pod": "llm-1"}, REAL | {"model_name": "tiny"}])
def test_a_real_overload_has_its_cause_and_the_schedulers_counts(url, labels):
    history = read(url, labels)
    (name,) = names(history)
    assert warnings(history) == {"kv-exhausted"}
    assert not history.origin.live
    assert not history.origin.problems

    def last(metric):
        values = history.series(name, [metric]).values[0].sum(axis=1)
        return values[~np.isnan(values)][-1]

    prefilled = PAST.last("realtime_tokens_total", mode="prefill_compute")
    assert last("total_prefill_uncached_tokens") == prefilled > 0
    assert last("num_retracted_requests_total") == PAST.last("num_retracted_requests_total") > 0
    assert last("new_failures") == 0  # It is known, so the HTTP counters were read.
    times = history.series(name, ["num_running_reqs"]).times
    assert {round(at, 3) for at, _ in PAST.bodies()} <= set(times.round(3).tolist())


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_every_release_gives_its_counts_of_tokens_and_retractions(url, recording):
    history = read(url, {"instance": recording.name}, EARLIER - 10, EARLIER + 30)
    stored = Scraped(recorded(recording), 0)

    def per_scrape(metric):
        values = history.series(recording.name, [metric]).values[0]
        return values[~np.isnan(values).all(axis=1)].sum(axis=1)

    prefilled = stored.last("realtime_tokens_total", mode="prefill_compute")
    assert per_scrape("total_prefill_uncached_tokens")[-1] == prefilled > 0
    assert per_scrape("new_cached_tokens").sum() == stored.last("cached_tokens_total") > 0
    assert per_scrape("num_retracted_requests_total")[-1] == stored.last("num_retracted_requests_total")


def test_late_first_tokens_are_found_with_a_scrape_a_minute(url):
    history = read(url, {"job": "seldom"}, EARLIER, EARLIER + 840)
    assert history.origin.interval_s == 60
    (found,) = history.table(Finding)
    assert "wait 20 s for a first token" in found.impact


def test_each_worker_in_the_joined_metrics_of_a_router_is_a_server(url):
    history = read(url, {"job": "router"})
    assert names(history) == ["http://w1:1", "http://w2:1"]
    assert {info.state for info in history.targets(LAST - 10)} == {"up"}


def test_serve_takes_labels(url):
    labels = ("--prometheus-label", "job=k8s", "--prometheus-label", "pod=llm-0")
    with serving("serve", "--prometheus", url, *labels) as server:
        assert [target["name"] for target in server.status()["targets"]] == ["llm-0"]
        assert server.get("").status_code == 200
        assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("labels", "words"),
    [(["job"], "Write NAME=VALUE"), (["a=1", "a=2"], "two values"), (["a-b=1"], "not the name of")],
)
def test_a_label_that_cannot_be_meant_is_refused(labels, words):
    with ScriptedServer() as server:
        flags = (f"--prometheus-label={each}" for each in labels)
        done = run("serve", "--port", "0", "--prometheus", server.url, *flags)
    assert done.returncode != 0
    assert words in done.stderr


def test_the_thresholds_are_the_users(url):
    patient = Settings(thresholds=Thresholds(kv_exhausted_s=600))
    assert warnings(read(url, REAL, settings=patient)) == {"backlog"}


def test_a_range_holds_nothing_from_outside_it(url):
    history = read(url, REAL, end=PAST.staged)
    assert not warnings(history)
    assert history.now() <= PAST.staged
    assert read(url, REAL, start=PAST.staged).start() >= PAST.staged - history.origin.interval_s


@pytest.mark.parametrize("skipped_s", [0, 40])
def test_a_failed_scrape_means_unreachable_even_if_the_range_has_no_other(url, skipped_s):
    history = read(url, {"job": "dying"}, start=FIRST + skipped_s, end=LAST - 5)
    (found,) = history.table(Finding)
    assert (found.target, found.rule) == ("b.x:1", "unreachable")
    assert "Prometheus cannot scrape" in found.remedy


def test_servers_of_one_address_stay_apart_and_one_that_is_no_longer_scraped_departs(url):
    history = read(url, {"job": "twins"}, end=LAST)
    assert {info.name: info.state for info in history.targets()} == {"c:1/eu": "up", "c:1/us": "departed"}
    assert not warnings(history)


def test_read_chooses_it_and_says_how_far_back_it_goes(url):
    with sglscope.read(url, labels=REAL) as fleet:
        assert len(fleet.frame()) > 0
    with open_prometheus(url) as history:
        assert len(names(history)) == 10
        assert history.origin.live
        assert "No start was given" in history.origin.note


def test_following_finds_new_servers_and_outlasts_a_failing_query(url, monkeypatch):
    clock, real_range = [FIRST - 3], Api.range
    monkeypatch.setattr(scraped.Follower, "now", lambda _: clock[0])
    monkeypatch.setattr(scraped, "_DISCOVER_EVERY_S", 0)

    def refuse(*_):
        raise PrometheusError("Prometheus is down.")

    with open_prometheus(url, labels={"job": "late"}, start=FIRST - 100) as history:
        assert names(history) == ["old:1"]
        monkeypatch.setattr(Api, "range", refuse)
        clock[0] += 10
        wait_patiently(lambda: history.origin.problems == ("Prometheus is down.",))
        monkeypatch.setattr(Api, "range", real_range)
        for later_s in (30, 45):
            clock[0] = FIRST + later_s
            wait_patiently(lambda: history.target("old:1").last_reply >= clock[0] - 10)
        wait_patiently(lambda: names(history) == ["new:1", "old:1"] and not history.origin.problems)
        assert np.diff(history.series("old:1", ["num_running_reqs"]).times).max() < 6


def test_without_sglang_it_says_what_was_looked_for(url):
    with pytest.raises(InputError, match="sglang_num_running_reqs in that range of time with job=other"):
        read(url, {"job": "other"})
    with pytest.raises(InputError, match="in that range of time"):
        read(url, start=FIRST - 7200, end=FIRST - 3600)


def test_too_many_servers_are_refused_with_the_way_out(url, monkeypatch):
    monkeypatch.setattr(limits, "SCRAPED_SERVERS", 2)
    with pytest.raises(InputError, match="--prometheus-label"):
        read(url)


@pytest.mark.parametrize(
    "scraper",
    [lambda port: prometheus([port]), lambda port: victoria_metrics(port, 3)],
    ids=["prometheus", "victoria"],
)
def test_it_follows_a_live_server_through_an_outage(scraper):
    running = [1]

    def opened():
        with suppress(InputError):
            return open_prometheus(url)

    def reports(count):
        sample = history.latest(name, LOADS)
        return sample is not None and sample["num_running_reqs"].tolist() == [count]

    with ExitStack() as stack:
        metrics = reply(lambda: b"sglang:num_running_reqs %d\n" % running[0])
        server = stack.enter_context(ScriptedServer({"/metrics": metrics}))
        url = stack.enter_context(scraper(server.port))
        # With fewer scrapes in sight, the usual 15 s would be taken for their interval.
        wait_patiently(lambda: query(url, "count_over_time(up[1m] offset 6s) >= 3"))
        history, name = stack.enter_context(wait_patiently(opened)), f"127.0.0.1:{server.port}"
        wait_patiently(lambda: reports(1))
        server.stop()
        wait_patiently(lambda: [found.rule for found in history.table(Finding)] == ["unreachable"])
        running[0] = 2
        server.start()
        wait_patiently(lambda: reports(2) and not history.table(Finding))


def test_report_takes_its_url_and_a_range(url):
    start, end = (datetime.fromtimestamp(at, UTC).isoformat() for at in (FIRST, LAST))
    done = run("report", url, "--prometheus-label", "job=sglang", "--from", start, "--to", end, "--json")
    report = json.loads(done.stdout)
    assert "kv-exhausted" in {found["rule"] for found in report["findings"]}
    assert report["totals"]["retractions"] == PAST.last("num_retracted_requests_total")
