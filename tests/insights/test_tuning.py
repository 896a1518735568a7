"""Comparisons and capacity, on recordings of real SGLang 1.0.1 and against what its clients measured."""

import re
from dataclasses import replace
from datetime import UTC
from functools import cache

import pytest

from sglscope.common.errors import InputError
from sglscope.common.times import Span
from sglscope.config.settings import Settings
from sglscope.insights.capacity import capacity
from sglscope.insights.comparison import Comparison, Run, named_apart
from sglscope.measurement.measurement import Measurement
from sglscope.watching.past_logs import open_logs
from tests.diagnosis.scripts import rank, script, watch
from tests.drills.tuning import OBJECTIVE, recorded, saturation, span_of, watched

pytestmark = pytest.mark.slow

CASES = [
    ("slots", "short", "slots"),
    ("slots", "long", "slots"),
    ("slots-new", "few", "slots"),
    ("memory", "prompts", "kv-memory"),
    ("memory", "outputs", "kv-memory"),
    ("memory-new", "wide", "kv-memory"),
    ("compute", "prefill", "compute"),
    ("compute", "decode", "compute"),
    ("compute-new", "mixed", "compute"),
]


@pytest.fixture(scope="module", params=["everything", "no log", "only loads", "only the log"])
def run(request, tmp_path_factory):
    @cache
    def history(name):
        if request.param == "only the log":
            (path := tmp_path_factory.mktemp("run") / "a.log").write_text(recorded(name).log)
            return open_logs([str(path)], Settings(log_zone=UTC))
        if request.param == "everything":
            return watched(name)
        return recorded(name).play(("server_info", "loads", *["metrics"] * (request.param == "no log")))

    return lambda name, drill: Run(history(name), span_of(name, drill), ["a"])


@pytest.mark.parametrize("drill", ["open", "closed"])
def test_eight_slots_beat_two_and_the_flag_is_named(run, drill):
    found = Comparison(run("2-slots", drill), run("8-slots", drill))
    assert (found.verdict, found.settings, found.load_differs) == (
        "B",
        {"--max-running-requests": (2, 8)},
        [],
    )
    assert (found.a.limit[0], found.b.limit[0]) == ("slots", None)
    assert Comparison(found.b, found.a).verdict == "A"


@pytest.mark.parametrize("drill", ["open", "closed"])
def test_two_runs_of_the_same_settings_are_alike(run, drill):
    found = Comparison(run("8-slots", drill), run("8-slots-again", drill))
    assert (found.verdict, found.settings, found.load_differs) == ("alike", {}, [])


def test_more_load_is_told_and_is_no_merit(run):
    found = Comparison(run("8-slots", "open"), run("8-slots", "closed"))
    assert [each.name for each in found.load_differs] == ["arrivals_per_s"]
    assert found.verdict != "B"


def test_a_flood_that_drains_is_more_load():
    found = Comparison(
        *(Run(watched("records"), span_of("records", each), ["a"]) for each in ("calm", "flood"))
    )
    assert (found.verdict, bool(found.load_differs)) == ("A", True)


def test_a_range_without_traffic_is_refused():
    busy = Run(watched("8-slots"), span_of("8-slots", "open"), ["a"])
    with pytest.raises(InputError, match=r"B \(.* to .*\) has no traffic"):
        Comparison(*named_apart([busy, Run(busy.history, Span(1, 2), ["a"])], UTC))


@pytest.mark.parametrize(("name", "mix", "limit"), CASES)
def test_capacity_from_half_the_load_is_within_a_fifth_of_saturation(name, mix, limit):
    recording = recorded(name)
    measured = saturation(recording, next(span for span in recording.spans if span.name == f"{mix}-full"))
    start, end = span = span_of(name, mix)
    assert sum(start <= each.sent < end for each in recording.requests) / 60 <= 0.6 * measured
    found = capacity(watched(name), "a", span)
    assert (found.limit, found.sustainable_requests_per_s) == (limit, pytest.approx(measured, rel=0.2))


def test_a_tighter_objective_allows_less_and_an_impossible_one_nothing():
    rates = [
        capacity(watched("slots"), "a", span_of("slots", "short"), objectives).sustainable_requests_per_s
        for objectives in ([], [OBJECTIVE], [("ttft", 0.01, 0.3)], [("itl", 0.5, 0.001)])
    ]
    assert rates[0] > rates[1] > rates[2] > rates[3] == 0


def test_without_the_sizes_of_requests_or_with_few_the_prediction_is_withheld():
    start, _ = span = span_of("slots", "short")
    blind = capacity(recorded("slots").play(("server_info", "loads")), "a", span)
    early = capacity(watched("slots"), "a", Span(start, start + 3))
    assert (blind.sustainable_requests_per_s, early.sustainable_requests_per_s) == (None, None)
    assert "--enable-metrics" in blind.needs
    assert "30 requests" in early.needs


def capacity_if(kind, pattern, new):
    """The capacity of a recorded server, had its replies of one kind been a little different."""
    recording = recorded("slots")
    replies = [
        (at, of, re.sub(pattern, new, body) if of == kind else body) for at, of, body in recording.replies
    ]
    return capacity(replace(recording, replies=replies).play(), "a", span_of("slots", "short"))


def test_on_an_accelerator_a_prefill_is_timed_with_the_decode_step_ahead_of_it():
    overlaps = r'"(device|disable_overlap_schedule)": [^,]+'
    on_cpu = capacity(watched("slots"), "a", span_of("slots", "short"))
    on_gpu = capacity_if("server_info", overlaps, r'"\1": false')
    assert on_gpu.sustainable_requests_per_s > 1.1 * on_cpu.sustainable_requests_per_s


def test_a_server_that_generates_nothing_is_not_asked_for_more_requests():
    output = r"(?m)^(sglang:(?:generation_tokens|inter_token|time_to_first)\S+) .*"
    found = capacity_if("metrics", output, r"\1 0")
    assert "generates tokens" in found.needs


def test_memory_that_is_kept_for_the_answers_is_no_capacity():
    store = watch(script(lambda t: [rank(t, waiting=5, usage=0.5)], 60))
    assert Measurement(store, Span(store.start(), store.now()), ["a"]).admitted_share == 0.5


def test_a_log_gives_the_rate_that_was_seen_and_at_saturation_that_is_the_capacity(tmp_path):
    def from_log(name):
        (path := tmp_path / "a.log").write_text(recorded(name).log)
        return capacity(open_logs([str(path)], Settings(log_zone=UTC)), "a", span_of(name, "open"))

    light, full = from_log("8-slots"), from_log("2-slots")
    assert (light.low, light.seen_requests_per_s) == (None, pytest.approx(3.7, rel=0.15))
    assert (full.limit, full.sustainable_requests_per_s) == ("slots", pytest.approx(2.2, rel=0.1))


def test_at_the_rate_predicted_for_an_objective_clients_got_about_that():
    start, end = span_of("slots-new", "at-objective")
    sent = [each for each in recorded("slots-new").requests if start <= each.sent < end]
    predicted = capacity(watched("slots-new"), "a", span_of("slots-new", "few"), [OBJECTIVE])
    assert predicted.low < len(sent) / 120 < predicted.high
    waits = sorted(each.first_token - each.sent for each in sent)
    assert waits[len(waits) * 9 // 10] == pytest.approx(OBJECTIVE[2], rel=0.2)


def test_a_run_whose_slow_requests_were_given_up_is_the_worse_one(tmp_path):
    def is_slow(line):
        return (found := re.search(r'"e2e_latency": ([\d.]+)', line)) and float(found[1]) > 3

    def run_of(lines):
        (path := tmp_path / "a.log").write_text("".join(lines))
        return Run(open_logs([str(path)], Settings(log_zone=UTC)), span_of("records", "flood"), ["a"])

    lines = recorded("records").log.splitlines(keepends=True)
    assert Comparison(run_of(lines), run_of(line for line in lines if not is_slow(line))).verdict == "A"


def test_a_log_without_records_is_compared_by_its_estimates(tmp_path):
    (path := tmp_path / "a.log").write_text(recorded("slots").log)
    history = open_logs([str(path)], Settings(log_zone=UTC))
    found = Comparison(*(Run(history, span_of("slots", each), ["a"]) for each in ("short", "long")))
    assert {"output_tokens_per_s", "ttft_p90_s", "itl_mean_s"} <= {each.name for each in found.outcomes}
