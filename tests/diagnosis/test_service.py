"""The verdict on what users get: when it is green, when it is not, and what it rests on."""

import pytest

from sglscope.common.errors import InputError
from sglscope.diagnosis.harm import Objective
from sglscope.diagnosis.rules import Thresholds
from sglscope.storage.findings import findings_between
from tests.diagnosis.scripts import REFUSED, START, ever, only, rank, script, watch
from tests.diagnosis.traffic import Second, incident, service, the_finding

pytestmark = pytest.mark.slow


def objectives(**named):
    return {"objectives": tuple(Objective.parse(*pair) for pair in named.items())}


def test_a_healthy_server_is_ok_with_the_figures_of_its_last_minute():
    row = service(incident({}))
    assert (row.state, row.window_s, row.requests, row.failed, row.in_flight) == ("ok", 60, 240, 0, 16)
    assert (row.output_tokens_per_s, row.first_tokens, row.detail) == (580, 240, None)


def test_a_server_without_requests_is_idle_and_not_ok():
    assert service(incident({"requests": 0, "running": 0, "loads": {"token_usage": 0}}, 70)).state == "idle"


def test_a_lasting_incident_does_not_become_the_usual_state():
    store = incident({"ttft_s": 5}, 1500, healthy_s=100)
    assert (only(store).until, service(store).state) == (None, "degraded")
    assert only(store).impact == "Users of a wait 5 s for a first token, usually 300 ms."


def test_harm_with_no_known_cause_says_what_changed():
    found = the_finding(incident({"ttft_s": 5, "requests": 12}))
    assert found.rule == "unexplained"
    assert found.message.endswith("At about that time traffic went to 3.0× the usual.")


@pytest.mark.parametrize(("failures", "found"), [(2, []), (3, [("requests-fail", ())])])
def test_a_few_failures_prove_nothing(failures, found):
    store = incident(
        lambda t: Second(int(t < failures), 500, running=0, loads={"token_usage": 0}),
        30,
        Second(0, running=0, loads={"token_usage": 0}),
    )
    assert ever(store) == found


def test_clients_that_always_leave_at_times_are_usual():
    assert ever(incident({}, healthy=Second(requests=10, counts={"num_aborted_requests_total": 1}))) == []


@pytest.mark.parametrize(
    ("goal", "second", "impact"),
    [
        ({"ttft_p90": "1s"}, {"ttft_s": 1.5}, "(p90) for a first token, against an objective of 1 s."),
        ({"itl_p99": "40ms"}, {"step_s": 0.04}, "(p99) for each token, against an objective of 40 ms."),
        (
            {"errors": "1%"},
            {"requests": 40, "counts": {"num_aborted_requests_total": 2}},
            "were given up in the last 60 s.",
        ),
    ],
)
def test_an_objective_finds_what_the_past_would_allow(goal, second, impact):
    assert ever(incident(second)) == []
    assert the_finding(incident(second, watched=objectives(**goal))).impact.endswith(impact)


def test_an_objective_allows_what_the_past_would_not():
    store = incident({"ttft_s": 5, "waiting": 20}, watched=objectives(ttft_p90="20s"))
    assert (service(store).state, {found.severity for found in findings_between(store)}) in (
        ("ok", set()),
        ("ok", {"info"}),
    )


@pytest.mark.parametrize(
    "pair", [("ttft", "2s"), ("ttft_p0", "2s"), ("ttft_p90", "fast"), ("errors", "5"), ("errors", "")]
)
def test_an_objective_that_cannot_be_read_is_refused(pair):
    with pytest.raises(InputError, match="Write one such as"):
        Objective.parse(*pair)


def test_without_metrics_the_wait_is_an_estimate_and_says_so():
    store = incident({"running": 48, "waiting": 60}, metrics=False)
    assert (
        the_finding(store).impact
        == "Users of a wait about 15 s for a first token, by estimate. 60 are waiting."
    )
    assert (service(store).state, service(store).detail.code) == ("failing", "wait-estimated")


def test_full_slots_that_hurt_nobody_are_only_information():
    store = incident({"running": 48, "waiting": 1})
    assert (only(store).rule, only(store).severity, service(store).state) == ("slots-full", "info", "ok")


def test_more_slots_are_not_advised_where_a_step_grows_with_its_batch():
    found = the_finding(
        incident({"running": 48, "waiting": 60, "step_s": 0.072}, healthy=Second(step_s=0.025))
    )
    assert (found.rule, found.evidence["limit"]) == ("backlog", "decode")


@pytest.mark.parametrize(("seconds", "state"), [(3, "unknown"), (12, "degraded")])
def test_a_queue_that_was_there_when_we_came_is_never_ok_by_default(seconds, state):
    assert service(watch(script(lambda t: [rank(t, waiting=19)], seconds))).state == state


def test_a_fleet_far_over_its_capacity_is_not_merely_out_of_balance():
    store = watch(script(lambda t: [*[rank(t, 32, round(5 + 38 * t))] * 3, rank(t)], 30))
    assert ever(store) == [("slots-full", (0, 1, 2))]


def test_a_rank_that_died_with_its_server_has_not_cleared():
    store = watch(script(lambda t: [rank(t), rank(min(t, 5))] if t < 40 else REFUSED, 60))
    assert [(found.rule, found.ending) for found in findings_between(store)] == [
        ("rank-silent", "replaced"),
        ("unreachable", None),
    ]
    assert service(store).state == "failing"


def test_a_finding_is_remembered_by_its_worst_moment():
    found = only(incident(lambda t: Second(running=48, waiting=max(0, 100 - 2 * abs(t - 50))), 130))
    assert (found.severity, found.evidence["latency_s"], found.ending) == (
        "critical",
        25,
        "cleared",
    )
    assert found.since < START + 605 < found.until


def test_a_finding_lasts_for_as_long_as_its_harm_though_its_cause_fades_first():
    found = only(incident(lambda t: Second(running=48 if t < 50 else 20, waiting=60 * (t < 65)), 100))
    assert (found.rule, found.until) == ("slots-full", pytest.approx(START + 665, abs=1))


@pytest.mark.parametrize(("running", "usage"), [(32, 0.3), (8, 0.95), (8, 0.3)])
def test_a_queue_that_grows_slowly_beside_an_idle_rank_is_never_blamed_on_its_own_rank(running, usage):
    store = watch(script(lambda t: [rank(t, running, max(0, min(round(t) - 30, 40)), usage), rank(t)], 70))
    assert ever(store) == [("imbalance", (0,))]


def test_a_finding_outlasts_a_time_in_which_its_rule_cannot_tell_while_its_harm_goes_on():
    def ranks(t):
        return [rank(t, 32, 30, without=("max_running_requests",) * (40 <= t < 58))]

    assert ever(watch(script(ranks, 100), thresholds=Thresholds(slots_full_s=5))) == [("slots-full", (0,))]
