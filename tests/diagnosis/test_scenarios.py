import pytest

from sglscope.diagnosis.rules import RULE_IDS
from sglscope.insights.trend import usage_trend
from sglscope.model.records import Service
from sglscope.storage.findings import active_findings, findings_between
from tests.diagnosis.scripts import needs
from tests.support.playing import simulated

pytestmark = pytest.mark.slow

# These rules compare with the usual, which takes healthy traffic to learn.
LEARNING = ("cuda-graphs", "slow-steps", "prefill-starves-decode", "slow-transfer", "front-end-busy")
ONSETS_S = {"cache-cold": 300} | dict.fromkeys((*LEARNING, "unexplained"), 90)
DURATIONS_S = {"cache-cold": 140, "cache-thrash": 140, "long-step": 170, "orphaned-work": 110}
# The simulator writes no errors and no request records, so these rules are tested on logs instead.
NEED_A_LOG = ("start-failed", "restart-loop", "compiling", "error-flood", "no-output", "runaway-answers")
# The simulator does not stage these, so they are tested on real recordings and on scripted servers.
NOT_STAGED = ("rollout", "transfers-fail", "router-down", "no-replica", "router-errors")
# These date a finding from the start of the window that they judge.
WINDOWS_S = {"requests-fail": 20, "clients-give-up": 20, "speculation-wasted": 5, "router-overloaded": 20}


@pytest.mark.parametrize("rule", [rule for rule in RULE_IDS if rule not in NEED_A_LOG + NOT_STAGED])
def test_each_scenario_raises_its_own_finding_and_no_other(rule):
    onset_s = ONSETS_S.get(rule, 30)
    kv_events = rule in ("cache-thrash", "kv-events-unreliable")
    spec = {"servers": 2, "ranks": 2, "incident_at_s": onset_s, "kv_events": kv_events}
    store = simulated(onset_s + DURATIONS_S.get(rule, 90), scenario=rule, **spec).store
    found = findings_between(store)
    if rule == "long-step":  # Nothing tells the first two long steps from a hang.
        assert sorted(finding.rule for finding in found) == [rule, "rank-silent", "rank-silent"]
    elif rule == "pd-stuck":  # Requests wait for a while before they count as stuck.
        assert {finding.rule for finding in found} == {"pd-waiting", rule}
    else:
        assert {finding.rule for finding in found} == {rule}
    assert {finding.rule for finding in active_findings(store)} == {rule}
    for finding in found:
        assert finding.message.startswith(f"{finding.target} ")
        assert finding.since >= store.start() + onset_s - WINDOWS_S.get(rule, 1)


def test_the_default_demo_has_an_imbalance_that_users_feel_and_legacy_callers():
    found = active_findings(simulated(90, scenario="default", release="0.5.20", kv_events=False).store)
    assert sorted(finding.rule for finding in found) == ["imbalance", "legacy-caller", "legacy-caller"]
    assert found[0].impact


def test_a_scenario_takes_a_newer_release_if_it_needs_one():
    spec = {"servers": 1, "ranks": 1, "release": "0.5.20", "kv_events": False}
    (finding,) = active_findings(simulated(110, scenario="orphaned-work", **spec).store)
    assert finding.rule == "orphaned-work"


def test_the_kv_exhausted_scenario_retracts_until_it_is_critical():
    (finding,) = findings_between(simulated(120, scenario="kv-exhausted", servers=1, kv_events=False).store)
    assert finding.severity == "critical"


@pytest.mark.parametrize(("scenario", "ranks"), [("healthy", 2), ("pd", 1), ("speculative", 1)])
def test_an_hour_of_bursty_traffic_raises_no_finding_and_shows_no_trend(scenario, ranks):
    store = simulated(3600, scenario=scenario, servers=1, ranks=ranks, kv_events=scenario == "healthy").store
    assert findings_between(store) == []
    for info in store.targets():
        assert [service.state for service in store.table(Service, info.name)] == ["ok"]
        assert needs(store, info.name).keys() <= {"cache-thrash", "kv-events-unreliable"}
        assert not any(usage_trend(store, info.name, store.now() - ago) for ago in range(0, 3600, 30))
