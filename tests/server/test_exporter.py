import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sglscope.model.catalog import BUILT_IN, LOADS
from sglscope.model.records import Event, Finding, TargetInfo
from sglscope.model.samples import Sample
from sglscope.server.exporter import render
from sglscope.storage.memory import Store
from sglscope.storage.prometheus import schema as layouts
from sglscope.storage.prometheus.schema import exported
from tests.support.playing import simulated
from tests.support.prometheus import promtool

EXPORTED_GROUPS = list(filter(exported, BUILT_IN.groups.values()))
EXPORTED = {name: one for group in EXPORTED_GROUPS for name, one in exported(group).items()}
DEPLOY = Path(__file__).parents[2] / "deploy"


def series(history):
    families = text_string_to_metric_families(render(history).decode())
    return {(s.name, *sorted(s.labels.items())): s.value for family in families for s in family.samples}


def append(store, time, **figures):
    sample = Sample.unknown(LOADS, time, (0, 1))
    for name, values in figures.items():
        sample[name] = values
    store.append("a", sample)


@pytest.fixture
def store():
    store = Store(clock=lambda: 1000.0)
    store.put_target(TargetInfo("a", "http://a:30000", state="up"))
    return store


def test_figures_are_in_base_units_and_an_unknown_has_no_series(store):
    append(store, 999, total_prefill_busy_us=[2_500_000, float("nan")], memory_weight_gb=[2, 2])
    text = render(store).decode()
    assert "# TYPE sglscope_prefill_busy_seconds_total counter" in text
    assert 'sglscope_prefill_busy_seconds_total{dp_rank="0",target="a"} 2.5\n' in text
    assert 'sglscope_prefill_busy_seconds_total{dp_rank="1"' not in text
    assert 'sglscope_memory_weight_bytes{dp_rank="1",target="a"} 2.147483648e+09\n' in text


def test_a_peak_holds_a_spike_between_two_scrapes(store):
    for time, waiting in ((980, 99), (990, 40), (999, 2)):
        append(store, time, num_waiting_reqs=[waiting, 0])
    assert 'sglscope_peak_num_waiting_reqs{dp_rank="0",target="a"} 40.0\n' in render(store).decode()


def test_no_two_series_share_a_name():
    names = [name for one in EXPORTED.values() for name in (one.name, one.peak_name) if name]
    names += [name for layout in (*layouts.ALL, layouts.ACTIVE_FINDINGS) for name in layout.names]
    assert len(names) == len(set(names))


def test_a_dead_servers_ranks_have_no_series_and_its_state_has_one():
    store = simulated(30, servers=2, ranks=2, scenario="unreachable").store
    (dead,) = (info.name for info in store.targets() if info.state == "unreachable")
    of_dead = {name: dict(labels) for name, *labels in series(store) if ("target", dead) in labels}
    assert not [name for name, labels in of_dead.items() if "dp_rank" in labels]
    assert of_dead["sglscope_target_info"]["state"] == "unreachable"
    assert of_dead["sglscope_finding_active"]["severity"] == "critical"


def test_a_findings_changing_numbers_start_no_new_series_even_after_its_event_has_expired(store):
    def silent_for(seconds):
        words, evidence = (f"Silent for {seconds} s.", "Restart it."), {"silent_s": seconds}
        finding = Finding("a", "rank-silent", "warning", (1,), 900.0, *words, evidence=evidence)
        store.put_rows(Finding, "a", [finding])
        return finding

    store.add_event(Event(910, "a", "finding", "", finding=silent_for(10)))
    silent_for(20)
    before = series(store)
    assert "Silent for 10 s." in str(before)
    store.minutes_s = 1
    store.add_event(Event(store.now(), "a", "start", "Started"))
    silent_for(345)
    after = series(store)
    assert (len(store.events()), after.keys()) == (1, before.keys())
    assert [value for key, value in after.items() if key[0] == "sglscope_finding_evidence"] == [345]


@pytest.mark.outside
def test_promtool_accepts_every_name_and_awkward_text():
    store = simulated(70, servers=2, ranks=2, scenario="default").store
    store.put_target(TargetInfo("a", "http://a", {"app.kubernetes.io/name": 'x"\\\n', "größe": "1"}, "up"))
    store.set_problem("disk", 'The disk "C:\\" is full.\n')
    for group in EXPORTED_GROUPS:
        sample = Sample.unknown(group, store.now())
        sample.values[:] = 1
        store.append("a", sample)
    text = render(store)
    assert all(f"\n{one.name}{{".encode() in text for one in EXPORTED.values())
    assert b"sglscope_legacy_calls{" in text
    promtool("check", "metrics", stdin=text)


@pytest.mark.outside
def test_promtool_accepts_the_alert_rules_and_passes_their_tests():
    assert "SUCCESS" in promtool("check", "rules", DEPLOY / "alerts.yml")
    assert "SUCCESS" in promtool("test", "rules", DEPLOY / "alerts_test.yml")


def test_the_alert_rules_name_only_series_that_are_exported():
    exported = {name for layout in (*layouts.ALL, layouts.ACTIVE_FINDINGS) for name in layout.names}
    assert set(re.findall(r"sglscope_\w+", (DEPLOY / "alerts.yml").read_text())) <= exported
