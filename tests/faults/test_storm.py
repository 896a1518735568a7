"""One run of the real process through a Storm. Each test looks at what was seen along the way."""

import re
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

from sglscope.sources.files import open_history
from tests.faults.storm import FLOODED_BLOCKS, Storm, deaf_viewer, memory_readings
from tests.support.browser import visiting
from tests.support.faults import FAULTS
from tests.support.processes import serving
from tests.support.waiting import wait_for

TIMEOUT_S = 5
CAUSES = {name: (fault.state, fault.detail) for name, fault in FAULTS.items()} | {
    "refused": ("unreachable", "refused")
}


def status_once(running, storm, condition):
    """Looks once for each poll, since every look costs the process some time."""
    healthy = storm.servers["healthy"]

    def look():
        polls = healthy.calls("/v1/loads")
        wait_for(lambda: healthy.calls("/v1/loads") > polls, 60)
        report = running.status()
        report["targets"] = {target["name"]: target for target in report["targets"]}
        return condition(report["targets"], report) and report

    return wait_for(look, 90)


def all_up(targets, _):
    return all(target["state"] == "up" for target in targets.values())


def all_felt(targets, report):
    flooded = targets["KV flood"]["ranks"][0]["kv"]["resident_blocks"] or {}
    return (
        all(cause in (targets[name]["detail"] or "") for name, (_, cause) in CAUSES.items())
        and flooded.get("GPU", 0) > 0.9 * FLOODED_BLOCKS
        and targets["implausible"]["detail"]
        and any(row["caller"] == "10.0.0.2" for row in report["legacy"])
    )


def all_mended(targets, report):
    exact = targets["endless replay"]["ranks"][0]["kv"]["state"] == "exact"
    return all_up(targets, report) and exact and not targets["implausible"]["detail"]


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("storm"), SimpleNamespace()
    with ExitStack() as stack:
        storm = Storm(stack, folder, seed=1)
        flags = ("--timeout", TIMEOUT_S, "--kv-memory", "8MB", "--record", folder / "recording")
        with serving("serve", *storm.arguments, *flags) as running, deaf_viewer(running):
            status_once(running, storm, all_up)
            with memory_readings(running.process.pid) as seen.memory:
                storm.begin()
                seen.during = status_once(running, storm, all_felt)
                with visiting(browser, f"{running.url}?tab=servers&all_rows=1") as visit:
                    cards = visit.page.locator(".card.server")
                    expect(cards).to_have_count(len(storm.servers))
                    seen.cards = {text.partition("\n")[0]: text for text in cards.all_inner_texts()}
                storm.end()
                seen.after = status_once(running, storm, all_mended)
            running.process.terminate()
            seen.exit_status, seen.log = running.process.wait(20), running.output
        seen.polls = {name: server.calls("/v1/loads") for name, server in storm.servers.items()}
    seen.history = open_history(folder / "recording")
    return seen


def test_the_healthy_server_loses_no_sample(run):
    series = run.history.series("healthy", ["num_waiting_reqs"])
    numbers = series["num_waiting_reqs"][:, 0].tolist()
    assert numbers == list(range(1, len(numbers) + 1))
    assert len(numbers) >= run.polls["healthy"] - 1
    assert np.diff(series.times).max() < TIMEOUT_S  # it never waited for one that hangs
    assert np.median(np.diff(series.times)) == pytest.approx(1, abs=0.2)


def test_memory_grows_by_less_than_one_long_line_or_one_flood_would_take(run):
    assert max(run.memory) - run.memory[0] < 100


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_in_the_status_and_on_the_page_and_once_in_the_log(run, name):
    state, cause = CAUSES[name]
    target = run.during["targets"][name]
    assert (target["state"], target["aggregate"]["total_reqs"]) == (state, None)
    assert cause in run.cards[name]
    assert run.log.count(f" {name}: {target['detail']}\n") == 1


def test_the_log_repeats_nothing(run):
    assert Counter(re.sub(r"^\S+ \S+ ", "", line) for line in run.log.splitlines()).most_common(1)[0][1] == 1
    assert "Traceback" not in run.log


def test_implausible_figures_are_unknown(run):
    (rank,) = run.during["targets"]["implausible"]["ranks"][:1]
    assert [rank[name] for name in ("num_running_reqs", "num_waiting_reqs", "token_usage")] == [3, None, None]
    assert "negative or huge number in num_waiting_reqs" in run.cards["implausible"]


@pytest.mark.parametrize("name", ["clock off", "clock steps"])
def test_a_wrong_clock_is_no_alarm(run, name):
    assert [event for event in run.history.events() if event.target == name] == []
    assert [rank["heartbeat_age_s"] for rank in run.during["targets"][name]["ranks"]] == [0, 0]


def test_a_restart_into_another_release_is_noticed(run):
    restarts = [str(e.message) for e in run.history.events() if (e.target, e.kind) == ("upgraded", "restart")]
    assert restarts == ["Restarted as 1.0.1"]
    assert "SGLang 1.0.1" in run.cards["upgraded"]


@pytest.mark.parametrize(
    ("name", "state", "cause"),
    [("KV flood", "sampled", "memory budget"), ("endless replay", "partial", "Replaying")],
)
def test_a_kv_count_says_why_it_is_not_exact(run, name, state, cause):
    kv = run.during["targets"][name]["ranks"][0]["kv"]
    assert (kv["state"], cause in kv["detail"]) == (state, True)
    assert cause in run.cards[name]


def test_the_calls_on_both_sides_of_a_long_line_count(run):
    calls = {row["caller"]: row["calls"] for row in run.during["legacy"] if row["target"] == "long line"}
    assert calls == {"10.0.0.1": 1, "10.0.0.2": 1}
    assert "a line in it is too long" in run.cards["long line"]


def test_everything_recovers_with_no_restart(run):
    assert {target["detail"] for target in run.after["targets"].values()} == {None}
    assert (run.after["problems"], run.exit_status) == ([], 0)
