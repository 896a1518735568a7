"""The recordings of one run of the drills on deployments, judged again from each kind of source."""

import re
from collections import defaultdict
from functools import cache

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Selection
from sglscope.dashboard.views.timeline import timeline
from sglscope.diagnosis.rules import describe
from sglscope.measurement.measurement import Measurement
from sglscope.model.records import Routing
from sglscope.server.report import Report
from sglscope.server.status import status_of
from sglscope.sglang import metrics, router_metrics
from sglscope.sglang.series import without_prefix
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.findings import findings_between
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.watching.collector import Collector
from sglscope.watching.past_logs import open_logs
from tests.drills.deployments.plan import SESSIONS
from tests.drills.deployments.recording import Recording
from tests.drills.deployments.score import scores
from tests.drills.messages import notifier_for
from tests.support.prometheus import prometheus
from tests.support.receivers import Webhook
from tests.support.recordings import DATA
from tests.support.scraped import open_metrics

pytestmark = pytest.mark.slow
BY_NAME = {session.name: session for session in SESSIONS}


@cache
def recorded(session):
    return Recording.load(DATA / "drills" / "deployments" / f"{session}.json.xz")


@cache
def played(session):
    return recorded(session).play()


def span_of(session, drill):
    return next(span for span in recorded(session).spans if span.name == drill)


def critical(history, span):
    said = (event.finding for event in history.events(span.staged, span.end) if event.kind == "finding")
    return [each for each in said if each.severity == "critical"]


def open_recorded_logs(session, folder, names=None):
    for name, text in recorded(session).logs.items():
        (folder / f"{name}.log").write_text(text)
    return open_logs([str(folder / f"{name}.log") for name in names or recorded(session).logs], Settings())


@pytest.mark.parametrize("session", BY_NAME)
def test_verdicts_counts_and_messages_agree_with_the_clients(session, tmp_path, monkeypatch):
    notifiers, clock, evaluate = [], [0], Collector.evaluate

    def evaluate_and_tell(collector, now):
        evaluate(collector, now)
        notifiers[:] = notifiers or [notifier_for(hook, collector.store, tmp_path)]
        clock[0] = now
        notifiers[0]()

    monkeypatch.setattr(Collector, "evaluate", evaluate_and_tell)
    with Webhook(lambda: clock[0]) as hook:
        history = recorded(session).play()
    found = scores(BY_NAME[session], recorded(session), history, hook.got)
    assert {each.drill.name: each.misses + each.miscounts for each in found} == {
        drill.name: [] for drill in BY_NAME[session].drills
    }


def test_without_the_routers_counts_the_score_fails_and_the_deployment_is_never_called_fine():
    history = recorded("replicas").play(routes=("/v1/loads", "/server_info", "/metrics", "/workers"))
    overloaded = scores(BY_NAME["replicas"], recorded("replicas"), history)[1]
    assert overloaded.misses == ["no critical finding"]
    assert overloaded.miscounts
    span = span_of("replicas", "router-overloaded")
    assert status_of(history, span.staged + 20)["verdict"]["state"] == "unknown"


def test_a_held_decode_is_named_with_the_stage_that_waits_for_it():
    span = span_of("prefill-decode", "decode-held")
    report = str(Report(played("prefill-decode"), span.start, span.end))
    assert "has no decode replica left" in report
    assert "in the prefill side's bootstrap queue" in report
    assert "Raise the timeout" not in report


def test_a_restarted_replica_is_a_warning_that_says_how_many_remain():
    history, span = played("replicas"), span_of("replicas", "one-restarted")
    (found,) = (each for each in findings_between(history, span.start, span.end) if each.is_trouble)
    assert (found.rule, found.severity) == ("unreachable", "warning")
    assert "1 of the 2 replicas of router still serves." in found.message
    (deployment,) = status_of(history, found.since + 25)["deployments"]
    assert (deployment["name"], deployment["router"]) == ("router", "router")
    assert (deployment["replicas"], deployment["service"]["state"]) == ({"serving": 1, "total": 2}, "ok")


def test_a_rollout_is_one_row_with_what_it_changed():
    history, span = played("replicas"), span_of("replicas", "rolling-restart")
    (row,) = (
        each
        for each in timeline(Scope(history, Selection(end=span.end, window=span.end - span.start)))
        if each.time >= span.start
    )
    assert row.kind == "rollout"
    assert "restarted. It changed --chunked-prefill-size 512 → 256." in row.text
    rows = str(Report(history, span.start, span.end)).partition("## Timeline")[2].partition("##")[0]
    assert [line.split(" | ")[1].partition(":")[0] for line in rows.strip().splitlines()[2:]] == ["rollout"]


@pytest.mark.parametrize("session", ["replicas", "prefill-decode"])
def test_the_routers_log_counts_what_its_clients_got(session, tmp_path):
    history = open_recorded_logs(session, tmp_path)
    counted = [span for span in recorded(session).spans if span.name != "router-killed"]
    whole = Span(counted[0].start - 6, counted[-1].end - 6)
    sent = [each for each in recorded(session).requests if whole.start <= each.sent < whole.end]
    (deployment,) = history.deployments()
    measured = Measurement(history, whole, deployment.measured)
    assert measured.totals.requests == pytest.approx(len(sent), rel=0.02)
    # The logs do not say which of the failed transfers the router has counted already.
    assert measured.totals.failed == pytest.approx(sum(each.outcome != "ok" for each in sent), rel=0.05)


@pytest.mark.parametrize(
    ("session", "drill"),
    [("replicas", "router-overloaded"), ("replicas", "breakers-open"), ("prefill-decode", "decode-left")],
)
def test_the_routers_log_alone_names_the_cause(session, drill, tmp_path):
    history, span = open_recorded_logs(session, tmp_path, ["router"]), span_of(session, drill)
    assert span.causes[0] in {found.rule for found in critical(history, span)}


def test_the_logs_of_two_nodes_are_one_healthy_server(tmp_path):
    history = open_recorded_logs("two-nodes", tmp_path, ["node-1", "node-0"])
    assert [info.name for info in history.targets()] == ["node-0"]
    assert not [found for found in findings_between(history) if found.is_trouble]


def as_scraped(recording):
    """The replies of /metrics as a Prometheus would have stored them."""
    wanted, points = {*metrics.SERIES_NAMES, *router_metrics.SERIES_NAMES}, defaultdict(list)
    for at, url, route, _, body in recording.replies:
        place = (("instance", url.removeprefix("http://")), ("job", "router" if "29000" in url else "sglang"))
        if route == "/metrics" or (route == "/v1/loads" and body is None and round(at) % 10 == 0):
            points[("__name__", "up"), *place].append((at, int(body is not None)))
        lines = re.findall(r"(?m)^([\w:]+)(.*)", body or "") if route == "/metrics" else []
        text = "".join(f"{name}{rest}\n" for name, rest in lines if without_prefix(name) in wanted)
        for sample in (each for family in text_string_to_metric_families(text) for each in family.samples):
            points[("__name__", sample.name), *place, *sample.labels.items()].append((at, sample.value))
    return open_metrics(*((dict(labels), values) for labels, values in points.items()))


@pytest.mark.outside
def test_a_prometheus_that_scrapes_the_router_names_the_causes():
    recording = recorded("replicas")
    start, end = recording.spans[0].start, recording.spans[-1].end
    with prometheus(past=as_scraped(recording)) as url, open_prometheus(url, start=start, end=end) as history:
        (deployment,) = history.deployments()
        assert (deployment.name, len(deployment.servers)) == ("127.0.0.1:29000", 2)
        for span in recording.spans:
            rules = {found.rule for found in critical(history, span)}
            assert rules >= set(span.causes) if span.causes else not rules, span.name
        span = span_of("replicas", "router-overloaded")
        sent = [each for each in recording.requests if span.start <= each.sent < span.end]
        totals = Measurement(history, Span(span.start - 6, span.end - 6), deployment.measured).totals
        assert totals.failed == pytest.approx(sum(each.outcome != "ok" for each in sent), rel=0.02)


@pytest.mark.parametrize("is_redacted", [False, True])
def test_a_snapshot_keeps_the_deployment(is_redacted):
    history, span = played("prefill-decode"), span_of("prefill-decode", "prefill-killed")
    redactor = Redactor(history, describe) if is_redacted else None
    servers = [info.name for info in history.targets()]
    copy = unpack(pack(history, span.start, history.now() + 1, servers, redactor=redactor), "copy")
    status, original = status_of(copy), status_of(history)
    (deployment,) = status["deployments"]
    assert deployment["service"] == original["deployments"][0]["service"]
    assert deployment["replicas"] == original["deployments"][0]["replicas"]
    assert len(deployment["targets"]) == 2
    assert status["findings"][0]["deployment"] == deployment["name"]
    assert Report(copy, span.start, copy.now()).as_dict()["service"]["basis"] == "router"
    assert ("127.0.0.1" in str([status, copy.subjects(), copy.table(Routing)])) is not is_redacted
