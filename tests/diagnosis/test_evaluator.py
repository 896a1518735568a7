import pytest

from sglscope.diagnosis.evaluator import Evaluator
from sglscope.diagnosis.rule import Firing, Rule
from sglscope.diagnosis.rules import RULES
from sglscope.model.records import CannotTell, Finding
from sglscope.sglang.releases import has_flag
from sglscope.storage.findings import active_findings, findings_between
from tests.diagnosis.scripts import REFUSED, START, active, log, needs, only, rank, script, watch
from tests.support.playing import played, simulated


def slots(t, is_full):
    return rank(t, running=32, waiting=5) if is_full else rank(t, running=30)


def test_a_finding_ends_after_a_hold_and_stays_in_the_timeline():
    store = watch(script(lambda t: [slots(t, 5 <= t < 40)], 60))
    assert log(store, "slots-full") == [
        (25, "finding", "warning", (0,)),
        (50, "finding-end", "warning", (0,)),
    ]
    assert (only(store).since, only(store).until) == (START + 5, START + 40)
    assert active_findings(store) == []
    assert [(each.identity, each.until) for each in active_findings(store, at=START + 30)] == [
        (only(store).identity, None)
    ]


def test_a_short_lull_does_not_split_a_finding():
    store = watch(script(lambda t: [slots(t, not 30 <= t < 33)], 70))
    assert log(store, "slots-full") == [(20, "finding", "warning", (0,))]


def test_a_rank_joins_a_finding_at_once_and_leaves_it_after_a_hold():
    store = watch(script(lambda t: [slots(t, True), slots(t, 5 <= t < 30)], 45))
    assert [(t, ranks) for t, _, _, ranks in log(store, "slots-full")] == [
        (20, (0,)),
        (25, (0, 1)),
        (40, (0,)),
    ]


def test_a_second_incident_is_a_second_finding():
    store = watch(script(lambda t: [slots(t, not 25 <= t < 60)], 90))
    spans = [(found.since, found.until) for found in findings_between(store)]
    assert spans == [(START, START + 25), (START + 60, None)]


def test_a_server_that_dies_has_one_finding():
    store = watch(script(lambda t: [slots(t, True)] if t < 25 else REFUSED, 27))
    assert active(store) == [("unreachable", ())]


@pytest.mark.parametrize(
    "leave",
    [lambda store: store.drop_target("a"), lambda store: store.update_target("a", state="departed")],
    ids=["dropped", "departed"],
)
def test_a_target_that_leaves_ends_its_findings(leave):
    collector = played(script(lambda t: [rank(t), rank(0)], 15))
    collector.writers = {}
    leave(collector.store)
    for second in (16, 17):
        collector.evaluate(START + second)
    assert only(collector.store).until == START + 16
    assert active(collector.store) == collector.store.table(CannotTell) == []


def test_a_short_look_cannot_tell_what_needs_a_window():
    lacking = needs(watch(script(lambda t: [rank(t)], 3)))
    assert lacking["kv-exhausted"] == "15 s of samples"
    assert lacking["kv-leak"] == "60 s of samples"
    assert not lacking.keys() & {"unreachable", "rank-missing", "rank-silent", "pd-stuck"}


def test_a_flag_that_the_server_lacks_is_not_named():
    assert not has_flag("soft_watchdog_timeout", {"dp_size": 2}, "1.0.1")


def test_without_server_info_a_flag_is_named_by_release():
    assert has_flag("soft_watchdog_timeout", {}, "1.0.1")
    assert not has_flag("soft_watchdog_timeout", {}, None)


class Fragile(Rule, frozen=True):
    id, needs = "fragile", "nothing"

    def detect(self, server):
        return Firing("warning", (), START, depth=1 / (server.now - START - 10))

    def describe(self, found, facts):
        return f"Depth {facts['depth']}.", "Wait."


def test_a_rule_that_raises_is_a_problem_until_it_works_and_the_others_go_on(caplog):
    store = watch(script(lambda t: REFUSED, 10))
    store.put_rows(Finding, "a", [])
    evaluator = Evaluator(store, [Fragile(), RULES["unreachable"]])
    for _ in range(2):
        evaluator.evaluate(START + 10)
    assert active(store) == [("unreachable", ())]
    assert list(needs(store)) == ["fragile"]
    assert store.origin.problems == (
        "The rule fragile fails with ZeroDivisionError; the others go on. See the log.",
    )
    assert caplog.text.count("The rule fragile failed") == 1
    evaluator.evaluate(START + 11)
    assert store.origin.problems == ()
    assert ("fragile", ()) in active(store)


def test_a_finding_counts_even_if_its_words_cannot_be_made():
    class Speechless(Fragile, frozen=True):
        def describe(self, found, facts):
            return facts["absent"]

    store = watch(script(lambda t: [rank(t)], 3))
    Evaluator(store, [Speechless()]).evaluate(START + 3)
    assert (only(store).message, len(store.origin.problems)) == ("The rule fragile fires on a.", 1)


def test_words_are_made_only_when_the_evidence_changes():
    described = []

    class Steady(Rule, frozen=True):
        id = "steady"

        def detect(self, server):
            return Firing("warning", (), START, late=server.now > START + 7)

        def describe(self, found, facts):
            described.append(facts["late"])
            return "Steady.", "Wait."

    evaluator = Evaluator(watch(script(lambda t: [rank(t)], 5)), [Steady()])
    for second in range(5, 11):
        evaluator.evaluate(START + second)
    assert described == [False, True]


@pytest.mark.slow
def test_a_large_fleet_gets_the_findings_of_a_small_one_and_no_later(monkeypatch):
    def onsets():
        store = simulated(70, servers=2, ranks=2, scenario="slots-full", incident_at_s=10).store
        events = [event for event in store.events() if event.finding and event.finding.impact]
        return {(event.target, event.finding.rule): event.time - store.start() for event in reversed(events)}

    small = onsets()
    monkeypatch.setattr("sglscope.common.limits.LARGE_FLEET", 1)
    assert len(small) == 2
    assert onsets() == pytest.approx(small, abs=1.1)
