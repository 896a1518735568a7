import pytest

from sglscope.diagnosis.evaluator import Evaluator
from sglscope.diagnosis.rules import RULES
from sglscope.model.records import Caller
from tests.diagnosis.scripts import START, active, ever, needs, only, rank, script, watch


def counted(calls_at, seconds, version="1.0.1", status=404):
    def metrics(t):
        labels = 'endpoint="/get_load",method="GET"'
        return (
            f"sglang:http_requests_total{{{labels}}} {calls_at(t)}\n"
            f'sglang:http_responses_total{{{labels},status_code="{status}"}} {calls_at(t)}'
        )

    replies = script(lambda t: [rank(t)], seconds, every_s=10, version=version, metrics_at=metrics)
    return watch(replies, interval_s=10)


def logged(*others, **fields):
    store = watch(script(lambda t: [rank(t)], 0))
    row = Caller("a", "/get_load", "10.0.0.9", 8, "broken", "/v1/loads", first_seen=START - 7200, **fields)
    store.put_rows(Caller, "a", [row, *others])
    Evaluator(store, RULES.values()).evaluate(START)
    return store


@pytest.mark.parametrize(
    ("version", "status", "severity", "fate"),
    [("1.0.1", 404, "critical", "404"), ("0.5.20", 200, "warning", "0.5.21 removes the route")],
)
def test_legacy_calls_are_critical_only_while_they_fail(version, status, severity, fate):
    finding = only(counted(lambda t: t // 10, 30, version, status))
    assert (finding.rule, finding.severity) == ("legacy-caller", severity)
    assert fate in finding.message
    assert finding.remedy.startswith("Move the client to /v1/loads.")


def test_calls_that_a_counter_had_before_we_came_are_only_information():
    finding = only(counted(lambda t: 500, 30))
    assert finding.severity == "info"
    assert "500 calls of /get_load before sglscope started" in finding.message


@pytest.mark.parametrize("calls_at", [lambda t: 500, lambda t: min(t, 20)], ids=["old", "stopped"])
def test_the_finding_ends_ten_minutes_after_the_calls(calls_at):
    store = counted(calls_at, 650)
    assert (ever(store), active(store)) == ([("legacy-caller", ())], [])


def test_a_logged_caller_is_named_and_dated_from_its_first_call():
    finding = only(logged(last_seen=START - 30, name="old router"))
    assert (finding.severity, finding.since) == ("critical", START - 7200)
    assert "8 calls of /get_load from old router" in finding.message


@pytest.mark.parametrize(
    ("others", "ending"),
    [
        (["10.0.0.1"], "1 more call of /get_load from 10.0.0.1."),
        (["10.0.0.1", None], "2 more calls of /get_load from 10.0.0.1 and unknown clients."),
        (["10.0.0.1", "10.0.0.2", "10.0.0.3"], "3 more calls of /get_load from 3 clients."),
        ([None], "1 more call of /get_load."),
    ],
)
def test_the_other_callers_are_told_too(others, ending):
    rows = [Caller("a", "/get_load", caller, 1, "broken", last_seen=START) for caller in others]
    assert only(logged(*rows, last_seen=START)).message.endswith(ending)


def test_a_caller_that_stopped_an_hour_ago_is_no_finding():
    assert ever(logged(last_seen=START - 3600)) == []


def test_our_own_calls_are_no_finding():
    assert ever(logged(last_seen=START, own=True)) == []


def test_no_callers_is_said_only_when_they_could_be_seen():
    assert "--log" in needs(watch(script(lambda t: [rank(t)], 5)))["legacy-caller"]
    assert "legacy-caller" not in needs(counted(lambda t: 0, 10))
