"""The review of the simulated week of the notebooks, whose truth is in the script that builds it."""

import json
from contextlib import ExitStack

import pytest

import sglscope
from notebooks.data.make_week import CACHED, DAY_S, HOUR_S, OUTAGE, OUTPUT, PROMPT, STEP_S, rate_at
from sglscope.common.times import Span
from sglscope.insights.review import Review
from sglscope.measurement.measurement import Measurement
from tests.api.fleets import ROOT
from tests.diagnosis.scripts import watch
from tests.diagnosis.traffic import Second, traffic
from tests.drills import review, tuning
from tests.support.playing import simulated
from tests.watching.logs import busy, line, read, start, summary

pytestmark = pytest.mark.slow
WEEK = ROOT / "notebooks" / "data" / "week.html"


@pytest.fixture(scope="module")
def week():
    return sglscope.read(WEEK)


def asked(first_hour, last_hour):
    """The requests that the clients sent."""
    seconds = range(round(first_hour * HOUR_S), round(last_hour * HOUR_S), STEP_S)
    return sum(rate_at(second / HOUR_S) * STEP_S for second in seconds)


def test_a_calm_day_has_its_requests_tokens_accelerators_and_cost(week):
    monday = week.summary(by="1d", gpu_price=2.5).iloc[0]
    assert monday.requests == pytest.approx(asked(0, 24), rel=0.01)
    answered = monday.requests - monday.failed
    tokens = [monday.prompt_tokens, monday.cached_tokens, monday.output_tokens]
    assert tokens == pytest.approx([answered * each for each in (PROMPT, CACHED, OUTPUT)], rel=1e-3)
    assert monday.errors_budget_left == pytest.approx(1 - monday.failed / monday.requests / 0.005, abs=1e-3)
    assert (monday.accelerator_hours, monday.cost) == (2 * 4 * 24, 480)
    assert monday.idle_accelerator_hours == pytest.approx(2 * 4 * 4, abs=1)
    assert monday.cost_per_million_output_tokens == pytest.approx(480e6 / monday.output_tokens)


def test_an_outage_counts_against_availability_and_a_time_that_was_not_watched_counts_neither_way(week):
    friday, saturday = (week.summary(by="day").iloc[day] for day in (4, 5))
    assert friday.down_s == pytest.approx(1800)
    assert friday.availability == pytest.approx(1 - asked(*OUTAGE) / asked(96, 120), abs=0.005)
    assert friday.errors_budget_left < 0
    assert (saturday.unwatched_s, saturday.down_s, saturday.accelerator_hours) == (9 * HOUR_S, 0, 8 * 15)
    assert saturday.availability > 0.999


def test_a_rolling_restart_is_no_downtime(week):
    assert week.summary(by="1d").down_s[:4].tolist() == [0] * 4


def test_hours_days_and_the_whole_add_up_to_one_measurement_of_the_range(week):
    history, report = week._history, week.report().as_dict()
    names = [info.name for info in history.targets()]
    at_once = Measurement(history, Span(history.start(), history.now()), names)
    totals, service = at_once.totals._asdict(), at_once.service._asdict()
    assert report["totals"] == pytest.approx(totals, rel=1e-4, abs=5)
    del service["availability"], service["basis"]  # Only the review knows of lost requests.
    assert {name: report["service"][name] for name in service} == pytest.approx(service, rel=1e-3)
    for by in (None, "hour", "day", "week"):
        sums = week.summary(by=by)[["requests", "failed", "prompt_tokens", "output_tokens"]].sum()
        assert dict(sums) == pytest.approx({name: totals[name] for name in sums.index}, rel=1e-4, abs=5)


@pytest.mark.parametrize(
    ("zone", "first_s"), [("Asia/Kolkata", 18.5 * HOUR_S), ("America/New_York", 5 * HOUR_S)]
)
def test_days_are_those_of_the_zone(zone, first_s):
    days = sglscope.read(WEEK, tz=zone).summary(by="1d")
    assert (days.end - days.start).dt.total_seconds().tolist() == [first_s, *[DAY_S] * 6, DAY_S - first_s]


def test_a_day_on_which_the_clocks_change_has_23_hours(tmp_path):
    log = "".join(busy(0, 3).replace("2026-01-05", f"2026-03-{day}") for day in (28, 29, 30))
    days = read(tmp_path, log, tz="Europe/Paris").summary(by="day")
    assert (days.end[1] - days.start[1]).total_seconds() == 23 * HOUR_S


def test_the_report_ranks_incidents_by_the_requests_that_they_hurt(cli):
    told = cli("report", WEEK, "--from", "-7d", "--by", "day", "--gpu-price", "2.50", "--json").json
    (chat,) = told["review"]["deployments"]
    surge, outage = chat["incidents"]
    assert (surge["rule"], outage["rule"]) == ("slots-full", "unreachable")
    assert outage["hurt_requests"] == pytest.approx(asked(*OUTAGE), rel=0.15)
    assert surge["hurt_requests"] > outage["hurt_requests"] > surge["failed_requests"]
    assert [(each["verdict"], each["targets"]) for each in chat["deploys"]] == [
        (verdict, ["gpu-a", "gpu-b"]) for verdict in ("worse", "better")
    ]
    assert chat["replicas_in_busiest_hour"] == 2 < chat["total"]["replicas_needed"]
    assert (
        told["service"]["availability"] == chat["total"]["availability"] == told["objectives"][0]["met_share"]
    )
    assert [(each["name"], each["target_share"]) for each in told["objectives"]] == [
        ("errors", 0.995),
        ("ttft_p95", 0.95),
    ]
    json.dumps(told, allow_nan=False)


def test_the_markdown_leads_with_the_review_only_if_that_was_asked_for(cli):
    asked_for, plain = (cli("report", WEEK, *flags).out for flags in (["--by", "day"], []))
    assert asked_for.startswith("# Review of chat")
    assert "| Sat 2026-01-10 | 62% |" in asked_for
    assert plain.index("## Impact") < plain.index("## Review of chat")
    assert "Review" not in cli("report", WEEK, "--last", "1h").out


def test_a_limit_inside_a_bucket_gets_its_bounds(cli):
    assert "lies inside a bucket" in cli("report", WEEK, "--slo", "ttft_p90=300ms").out
    assert "lies inside a bucket" not in cli("report", WEEK, "--slo", "ttft_p90=400ms").out


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--by", "month"], "cannot be by 'month'. Choose hour, day or week"),
        (["--by", "2d"], "cannot be by '2d'"),
        (["--gpu-price", "-2.5"], "'-2.5' is not a price"),
        (["--gpu-price", "nan"], "'nan' is not a price"),
        (["--gpus", "0"], "'0' is not a number of accelerators"),
        (
            ["--by", "hour", "--from", "2026-01-10T02:00", "--to", "2026-01-10T06:00"],
            "Nothing was watched from",
        ),
        (["--by", "hour", "--from", "2026-02-01"], "There is no data after 2026-02-01"),
    ],
)
def test_bad_input_gets_a_clear_error(cli, flags, error):
    done = cli("report", WEEK, *flags)
    assert (done.code, done.out) == (2, "")
    assert error in " ".join(done.err.split())


def test_bad_input_in_python(week):
    for options in (
        {"by": 7},
        {"gpu_price": "2.50"},
        {"gpu_price": True},
        {"slo": "errors=1%"},
        {"clients": True},
    ):
        with pytest.raises(sglscope.InputError):
            week.summary(**options)


def test_each_client_has_the_requests_and_tokens_that_it_counted_itself():
    recording = tuning.recorded("records")
    calm = tuning.span_of("records", "calm")
    fleet = sglscope.Fleet(tuning.watched("records"), ExitStack())
    clients = fleet.summary(start=calm.start, end=calm.end, clients=True).set_index("client")
    for name in ("chat", "batch"):
        sent = [
            each for each in recording.requests if each.sender == name and calm.start <= each.sent < calm.end
        ]
        assert (clients.requests[name], clients.output_tokens[name]) == (
            len(sent),
            sum(each.tokens for each in sent),
        )
    assert "| chat |" in str(fleet.report(by="hour"))


def test_a_log_counts_the_time_from_a_stop_until_the_server_is_ready_again(tmp_path):
    stop = line(120, "SIGTERM received. signum=None frame=None.")
    fleet = read(tmp_path, start(0) + busy(20, 120) + stop + start(202) + busy(220, 320))
    (total,) = fleet.summary().itertuples()
    assert (total.down_s, total.requests) == (pytest.approx(100, abs=4), 200)
    assert total.availability == summary(fleet)["service"]["availability"] == pytest.approx(2 / 3, abs=0.04)


@pytest.mark.outside
def test_the_accelerators_of_a_server_in_prometheus_are_unknown_until_they_are_given():
    with review.in_prometheus(tuning.recorded("8-slots")) as history:
        fleet = sglscope.Fleet(history, ExitStack())
        assert fleet.summary(gpu_price=2).cost.isna().all()
        assert "--gpus gives the number" in str(fleet.report(gpu_price=2))
        sized = fleet.summary(gpu_price=2, gpus=8).iloc[0]
    assert sized.cost == pytest.approx(2 * 8 * sized.watched_s / HOUR_S, rel=1e-3)


def test_memory_that_has_only_minutes_left_gives_an_estimate():
    store = watch(traffic(lambda _: Second(), 1, healthy_s=1200), retention_s=120, minute_retention_s=3600)
    for timeline in store._timelines.values():
        timeline.raw.drop_before(store.now() - 300)
    (part,) = Review(store, Span(store.start(), store.now())).deployments
    assert part.has_expired
    assert part.total.requests == pytest.approx(4 * 1200, rel=0.06)


def test_requests_that_are_still_stuck_are_hurt():
    store = simulated(150, scenario="pd-stuck", incident_at_s=30, router=True, kv_events=False).store
    (deployment,) = Review(store, Span(store.start(), store.now())).deployments
    (incident,) = deployment.incidents
    assert incident.hurt >= max(found.evidence.get("stuck", 0) for found in incident.incident.findings) > 0
