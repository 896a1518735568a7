import pytest

from sglscope.diagnosis.rules import RULE_IDS
from sglscope.insights.trend import usage_trend
from sglscope.storage.findings import active_findings, findings_between
from tests.diagnosis.scripts import needs
from tests.support.playing import simulated


@pytest.mark.parametrize("rule", RULE_IDS)
def test_each_scenario_raises_its_own_finding_and_no_other(rule):
    onset_s = 300 if rule == "cache-cold" else 20
    spec = {"servers": 2, "ranks": 2, "incident_at_s": onset_s, "kv_events": rule != "cache-cold"}
    store = simulated(onset_s + (140 if rule.startswith("cache") else 90), scenario=rule, **spec).store
    assert {finding.rule for finding in findings_between(store)} == {rule}
    assert active_findings(store)
    for finding in findings_between(store):
        assert finding.message.startswith(f"{finding.target} ")
        assert finding.since >= store.start() + onset_s - 1


def test_the_default_demo_has_an_imbalance_and_legacy_callers():
    found = active_findings(simulated(90, scenario="default").store)
    assert sorted(finding.rule for finding in found) == ["imbalance", "legacy-caller", "legacy-caller"]


def test_the_kv_exhausted_scenario_retracts_until_it_is_critical():
    (finding,) = findings_between(simulated(120, scenario="kv-exhausted", servers=1, kv_events=False).store)
    assert finding.severity == "critical"


@pytest.mark.parametrize(("scenario", "ranks"), [("healthy", 2), ("pd", 1), ("speculative", 1)])
def test_an_hour_of_bursty_traffic_raises_no_finding_and_shows_no_trend(scenario, ranks):
    store = simulated(3600, scenario=scenario, servers=1, ranks=ranks, kv_events=scenario == "healthy").store
    assert findings_between(store) == []
    for info in store.targets():
        assert needs(store, info.name).keys() <= {"cache-thrash", "kv-events-unreliable"}
        assert not any(usage_trend(store, info.name, store.now() - ago) for ago in range(0, 3600, 30))
