from functools import cache

import pytest

from sglscope.diagnosis.ranks import rank_states
from sglscope.model.records import Finding
from sglscope.storage.findings import findings_between
from tests.diagnosis.scripts import log
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import SERVERS, Recording


@cache
def replayed(name):
    recording = Recording(name)
    return played(recorded_exchanges(recording)).store, recording.facts


def troubles(store, start, end):
    return [found for found in findings_between(store, start, end) if found.rule != "legacy-caller"]


@pytest.mark.parametrize("name", ["1.0.1", "0.5.20-stall"])
def test_the_stopped_rank_is_named_within_12_s_and_clears_when_it_resumes(name):
    store, facts = replayed(name)
    pause = facts["pause"]
    (named_s, _, _, ranks), *_, (ended_s, kind, _, _) = log(store, "rank-silent", start=pause["sigstop"])
    assert ranks == (pause["rank"],)
    assert named_s <= 12
    assert kind == "finding-end"
    assert 0 < pause["sigstop"] + ended_s - pause["sigcont"] < 6


def test_the_stop_in_0_5_12_is_a_timeout_that_suggests_a_hang():
    store, facts = replayed("0.5.12")
    (finding,) = troubles(store, facts["pause"]["sigstop"], facts["pause"]["sigcont"])
    assert finding.rule == "unreachable"
    assert "time out" in finding.message
    assert "hung scheduler" in finding.message


def test_the_first_burst_in_1_0_1_exhausts_kv_memory():
    store, facts = replayed("1.0.1")
    (finding,) = troubles(store, facts["marks"]["burst_start"], facts["marks"]["burst_end"])
    assert finding.rule == "kv-exhausted"
    assert finding.remedy.startswith("Raise --max-total-tokens (now 4096), or add replicas.")


@pytest.mark.parametrize("name", [r.name for r in SERVERS if r.name != "0.5.12-new-fastapi"])
def test_idle_phases_raise_nothing_but_legacy_calls(name):
    store, facts = replayed(name)
    marks = facts["marks"]
    idle = [
        (marks["ready"] + 1, marks["burst_start"]),
        (marks["burst_end"], marks.get("burst2_start", marks["end"])),
    ]
    if "burst2_end" in marks:
        idle.append((marks["burst2_end"], marks["end"]))
    said = [event.finding for phase in idle for event in store.events(*phase) if event.kind == "finding"]
    assert {found.rule for found in said} <= {"legacy-caller"}
    assert {found.rule for found in store.table(Finding, at=idle[1][1] - 1)} <= {"legacy-caller"}


def test_the_37_s_warm_up_is_starting_and_no_warning():
    store, facts = replayed("0.5.20-stall")
    ready = facts["marks"]["ready"]
    assert rank_states(store, "a", at=ready - 3) == {0: "starting", 1: "starting"}
    assert [(found.rule, found.severity) for found in troubles(store, ready - 38, ready)] == [
        ("starting", "info")
    ]


def test_a_server_that_always_answers_500_stays_critical():
    store, facts = replayed("0.5.12-new-fastapi")
    (finding,) = troubles(store, facts["marks"]["ready"], facts["marks"]["end"])
    assert (finding.rule, finding.until) == ("unreachable", None)
    assert "no usable reply" in finding.message
