"""Severity follows the users of a deployment, on simulated fleets behind a simulated router."""

import re

import pytest

from sglscope.config.settings import Settings
from sglscope.diagnosis.assessment import assess
from sglscope.diagnosis.rules import Thresholds
from sglscope.insights.rollouts import rollouts_in
from sglscope.model.deployments import group
from sglscope.model.records import Event, Finding, TargetInfo
from sglscope.model.targets import Target
from sglscope.notify.alerts import Alerts, LastSent, SavedAlerts
from sglscope.server.report import Report
from sglscope.simulation import fleet as offline
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.scenarios import FleetSpec
from sglscope.storage.findings import findings_between
from sglscope.storage.memory import Store
from sglscope.watching.collector import Collector
from sglscope.watching.past_logs import open_logs
from sglscope.watching.running import play
from tests.dashboard.pages import page_of, words
from tests.support.playing import played
from tests.support.replies import loads_body, rank

START = offline.DEFAULT_START


def fleet(scenario, seconds=75, servers=3, ranks=1, **settings):
    spec = FleetSpec(servers, ranks, scenario=scenario, kv_events=False, incident_at_s=30, router=True)
    return played(offline.play(spec, seconds), **settings).store


def troubles(store):
    return [(found.rule, found.severity) for found in store.table(Finding) if found.is_trouble]


def alerts_of(store):
    alerts = Alerts(store, "warning", SavedAlerts())
    alerts.update(store.table(Finding), store.now())
    return alerts.open


def test_a_lost_replica_that_users_do_not_feel_is_a_warning_that_waits_for_its_return():
    store = fleet("unreachable")
    assessment = assess(store)
    assert (assessment.state, assessment.is_critical, troubles(store)) == (
        "ok",
        False,
        [("unreachable", "warning")],
    )
    assert "2 of the 3 replicas of router still serve." in assessment.findings[0].message
    assert alerts_of(store) == []
    assert len(alerts_of(fleet("unreachable", thresholds=Thresholds(return_s=30)))) == 1


@pytest.mark.parametrize(("return_s", "messages"), [(600, 0), (30, 1)])
def test_so_is_a_replica_whose_breaker_is_open(return_s, messages):
    def with_one_open(exchange):
        body = exchange.body and re.sub(rb"(cb_state\S+) 0", rb"\1 1", exchange.body, count=1)
        return exchange._replace(body=body)

    exchanges = offline.play(FleetSpec(3, 1, scenario="healthy", kv_events=False, router=True), 60)
    store = played(map(with_one_open, exchanges), thresholds=Thresholds(return_s=return_s)).store
    assert (assess(store).state, troubles(store)) == ("ok", [("breakers-open", "warning")])
    assert len(alerts_of(store)) == messages


def test_the_last_replica_pages_at_once():
    store = fleet("unreachable", seconds=35, servers=1)
    assert (assess(store).state, troubles(store)) == ("failing", [("unreachable", "critical")])
    assert len(alerts_of(store)) == 1


@pytest.mark.parametrize(("servers", "severity"), [(2, "critical"), (8, "warning")])
def test_a_hung_replica_is_as_severe_as_its_share_of_the_deployment(servers, severity):
    store = fleet("rank-silent", servers=servers)
    assert troubles(store) == [("rank-silent", severity)]
    assert len(alerts_of(store)) == 1


def test_the_symptoms_on_both_sides_are_one_incident():
    store = fleet("pd-stuck", seconds=150)
    assert {found.side for found in store.table(Finding)} == {"prefill", "decode"}
    assert len(assess(store).incidents) == 1


@pytest.mark.parametrize(
    ("first_goes_on", "category", "due"),
    [(False, "outage", "spread"), (False, "harm", None), (True, "outage", None)],
)
def test_after_a_page_only_another_cause_is_news(first_goes_on, category, due):
    def found(target, category):
        known = {"category": category, "incident": "one", "deployment": "chat"}
        return Finding(target, category, "critical", (), START, "Down.", "Restart it.", **known)

    alerts, first = Alerts(Store(), "warning", SavedAlerts()), found("decode", "outage")
    alerts.started = START
    alerts.update([first], START)
    (alert,) = alerts.open
    alert.sent = LastSent(START, "critical", ["decode"], {})
    alerts.update([first] * first_goes_on + [found("prefill", category)], START + 70)
    assert alerts.due(alert, START + 70) == due


@pytest.mark.slow
def test_a_deployment_of_128_servers_is_one_card():
    store = fleet("healthy", seconds=24, servers=128)
    lead = words(page_of(store), "lead")
    assert lead.count("128 of 128 replicas") == lead.count("Router") == 1
    assert "Users are fine." in lead
    assert len(lead) < 600


class Pods:
    """The pods of one DNS name, which answer or refuse as they are told."""

    def __init__(self, *names):
        self.now, self.answering = START, set(names)
        self.collector = Collector(
            Settings(self._targets(names), thresholds=Thresholds(starting_s=60)), START
        )
        self.store = self.collector.store

    def list(self, *names):
        self.collector.watch(self._targets(names), self.now)

    def run(self, seconds):
        exchanges = []
        for self.now in range(int(self.now) + 1, int(self.now) + seconds + 1):  # noqa: B020
            body = loads_body(rank(num_waiting_reqs=0, timestamp=self.now), sent_at=self.now)
            names = self.collector.writers
            exchanges += [
                Exchange(self.now, n, "loads", body if n in self.answering else None) for n in names
            ]
        play(self.collector, exchanges)
        self.store.clock = lambda: self.now

    @staticmethod
    def _targets(names):
        return tuple(Target(name, f"http://{name}.invalid", labels={"dns": "chat"}) for name in names)


def test_a_new_pod_pages_nobody_unless_it_fails_to_come_up():
    pods = Pods("a", "b")
    pods.run(20)
    pods.list("a", "b", "c", "d")
    pods.run(40)
    assert [(found.rule, found.severity) for found in pods.store.table(Finding)] == [("rollout", "info")] * 2
    pods.answering.add("c")
    pods.run(30)
    (found,) = (each for each in findings_between(pods.store) if each.is_trouble)
    assert (found.target, found.rule, found.severity) == ("d", "unreachable", "warning")
    assert len(alerts_of(pods.store)) == 1


def test_without_a_router_a_lost_replica_is_not_called_harmless():
    pods = Pods("a", "b")
    pods.run(10)
    pods.answering.remove("b")
    pods.run(10)
    assert (assess(pods.store).state, troubles(pods.store)) == ("unknown", [("unreachable", "warning")])


@pytest.mark.parametrize(("turns", "rollouts"), [(["a", "b"], 1), (["ab"], 0)])
def test_replicas_that_all_die_at_once_are_no_rollout(turns, rollouts):
    pods = Pods("a", "b")
    for away in turns:
        pods.run(20)
        pods.answering -= set(away)
        pods.run(10)
        pods.answering |= set(away)
        for name in away:
            pods.store.add_event(Event(pods.now, name, "restart", "Restarted"))
    pods.run(10)
    assert len(rollouts_in(pods.store, pods.store.events(), pods.now)) == rollouts


def test_a_source_that_loses_all_its_pods_pages_and_later_counts_as_taken_down():
    pods = Pods("a", "b")
    pods.run(10)
    pods.list()
    pods.collector.evaluate(pods.now)
    assert troubles(pods.store) == [("no-replica", "critical")]
    pods.now += 61
    pods.collector.evaluate(pods.now)
    assert (troubles(pods.store), assess(pods.store).deployments) == ([], [])


def server(name, model="m", role=None, found_by=None, **labels):
    return TargetInfo(name, "", labels, model=model, role=role, found_by=found_by)


ROUTER = TargetInfo("r", "", kind="router")


@pytest.mark.parametrize(
    ("subjects", "expected"),
    [
        ([server("a"), server("b")], {}),
        ([server("a", dns="x")], {}),
        ([server("a", role="decode"), server("b", role="decode")], {}),
        ([server("a", role="prefill"), server("b", role="decode")], {"prefill-decode": "ab"}),
        ([server("a", found_by="pods"), server("b", None, found_by="pods")], {"pods": "ab"}),
        ([server("a", router="r"), ROUTER], {"r": "a"}),
        ([server("a", router="r"), server("b", "n", router="r"), ROUTER], {"r/m": "a", "r/n": "b"}),
        ([server("a", deployment="x", router="r"), server("b", "n", deployment="x")], {"x": "ab"}),
        ([server("a", deployment="a"), server("b", deployment="a")], {"a (all)": "ab"}),
    ],
)
def test_what_makes_a_deployment(subjects, expected):
    assert {each.name: "".join(each.server_names) for each in group(subjects)} == expected


def test_failed_transfers_are_failures_although_their_streams_sent_200(tmp_path):
    lines = []
    for second in range(60):
        stamp = f"[2026-01-05 10:00:{second:02}"
        queues = "#prealloc-req: 0, #transfer-req: 1, #retracted-req: 0"
        lines.append(
            f"{stamp} TP0] Decode batch, #running-req: 1, token usage: 0.10, {queues}, #queue-req: 0"
        )
        lines.append(f'{stamp}] INFO:     127.0.0.1:4000 - "POST /generate HTTP/1.1" 200 OK')
        for process in ("TP0", "TP1") if second >= 30 else ():
            lines.append(f"{stamp} {process}] Decode transfer failed for request rank=0 with exception x")
    (log := tmp_path / "decode.log").write_text("\n".join(lines) + "\n")
    history = open_logs([str(log)], Settings())
    report = Report(history, history.start(), history.now()).as_dict()
    assert (report["totals"]["requests"], report["totals"]["failed"]) == (60, 30)
    assert troubles(history) == [("transfers-fail", "critical")]
