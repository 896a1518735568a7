"""Users' own rules and charts, from the config, Python and files: live, attached and on the past."""

import json
import re
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import sglscope
from sglscope.config.custom import Customizations
from sglscope.diagnosis import guard
from sglscope.simulation.live import FleetProcess
from sglscope.simulation.scenarios import FleetSpec
from tests.api.fleets import ROOT
from tests.drills.tuning import recorded, span_of, watched
from tests.support.browser import visiting
from tests.support.forked import serving
from tests.support.waiting import wait_for, wait_patiently

pytestmark = pytest.mark.slow

RULE = '[[rules]]\nname = "queue"\nseries = "sglang:num_queue_reqs"\nabove = 20\nfor = "5s"\n'
TWO_SLOTS = ROOT / "notebooks/data/2-slots.html"


@pytest.fixture(scope="module")
def past():
    return sglscope.Fleet(watched("records"), ExitStack())


def test_a_threshold_fires_in_the_flood_and_only_then(past):
    start, end = span_of("records", "flood")
    for series, limit in (("sglang:num_queue_reqs", 20), ("num_waiting_reqs", 20), ("queue_time_seconds", 3)):
        found = past.try_rule(sglscope.threshold("mine", series, above=limit, lasting="5s"))
        assert len(found) == 1
        assert start < found.since[0].timestamp() < end
        assert "ranks 0 and 1 have" in found.message[0]
    assert past.try_rule(sglscope.threshold("mine", "num_waiting_reqs", above=20, lasting="2m")).empty
    assert "mine" not in set(past.findings().rule)


def test_a_rule_is_tried_on_a_log_and_says_if_that_lacks_its_series(tmp_path):
    (log := tmp_path / "a.log").write_text(recorded("2-slots").log)
    fleet = sglscope.read(log)
    assert len(fleet.try_rule(sglscope.threshold("mine", "num_waiting_reqs", above=20))) == 1
    with pytest.raises(sglscope.InputError, match="could never tell"):
        fleet.try_rule(sglscope.threshold("mine", "sglang:num_queue_reqs", above=20))


def test_a_rule_in_the_config_judges_a_snapshot(cli, tmp_path):
    (config := tmp_path / "c.toml").write_text(RULE + 'severity = "critical"\n')
    found = cli("status", TWO_SLOTS, "--config", config, "--json").json["findings"]
    assert [each["severity"] for each in found if each["rule"] == "queue"] == ["critical"]


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("c.toml", RULE + "\n" + RULE, r"c.toml, line 7: .*named queue already"),
        ("c.toml", "\n" + RULE + "below = 1", r"line 2: .*either above or below"),
        ("c.toml", RULE.replace("20", '"many"'), r"line 1: Expected"),
        ("c.toml", RULE.replace("above", "abov"), r"line 1: .*Did you mean above"),
        (
            "c.toml",
            RULE.replace("sglang:num_queue_reqs", "num_wating_reqs"),
            r"Did you mean num_waiting_reqs",
        ),
        ("c.toml", RULE.replace("queue_reqs", "qeue_reqs"), r"Did you mean sglang:num_queue_reqs"),
        (
            "m.py",
            "import sglscope\n\nx = sglscope.threshold('a b', 'token_usage', above=1)",
            r"m.py, line 3: 'a b'",
        ),
        ("m.py", "x = 1\ndef f(:", r"m.py, line 2: SyntaxError"),
        ("m.py", "import sglscope\nclass A(sglscope.Rule):\n  id = 'a'", r"m.py, line 2: .*detect"),
        ("m.py", "x = 1", r"defines no rule"),
        (
            "m.ipynb",
            json.dumps({"cells": [{"cell_type": "code", "source": "%time\n1 / 0"}]}),
            r"cell 1, line 2: Zero",
        ),
        ("m.ipynb", "{", r"not a Jupyter notebook"),
    ],
)
def test_a_bad_rule_is_refused_with_its_file_and_line(tmp_path, name, text, said):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(sglscope.InputError, match=said):
        sglscope.read(TWO_SLOTS, config=path) if name.endswith("toml") else Customizations().loading(path)


def test_rules_that_raise_hang_or_give_nonsense_harm_no_other(worker, monkeypatch):
    monkeypatch.setattr(guard, "PATIENCE_S", 0.5)

    def rule(name, detect):
        return type(sglscope.Rule)(
            "Mine", (sglscope.Rule,), {"id": name, "detect": lambda _, server: detect()}
        )

    released = threading.Event()

    bad = {
        "raises": lambda: 1 / 0,
        "exits": lambda: exit(3),
        "hangs": released.wait,
        "says-yes": lambda: True,
        "holds-an-object": lambda: sglscope.Firing("warning", what=object()),
    }
    own = [*(rule(*each) for each in bad.items()), rule("fine", lambda: sglscope.Firing("warning", n=1))]
    with sglscope.watch(worker().url, interval=0.1, own=own) as fleet:
        wait_for(lambda: len(fleet.status()["problems"]) == len(bad) and fleet.status()["findings"])
        status = fleet.status()
        released.set()
    assert "fine" in [each["rule"] for each in status["findings"]]
    assert sorted(each.split()[2] for each in status["problems"]) == sorted(bad)


def test_a_slip_in_the_series_of_a_rule_is_a_problem_and_a_series_that_may_yet_come_is_not():
    def reading(name, series):
        members = {"id": name, "detect": lambda _, server: server.values(series, "5s") and None}
        return type(sglscope.Rule)("Mine", (sglscope.Rule,), members)

    own = [reading("slip", "num_wating_reqs"), reading("later", "sglang:num_aborted_requests_total")]
    (problem,) = sglscope.read(TWO_SLOTS, own=own).status()["problems"]
    assert re.match(r"The rule slip fails.*Did you mean num_waiting_reqs", problem)


def test_a_rules_docstring_is_divided_at_its_blank_line(past):
    class Always(sglscope.Rule):
        """The queue grows,
        and grows.

        Add a replica,
        or two.
        """

        id = "always"

        def detect(self, server):
            return sglscope.Firing("warning")

    found = past.try_rule(Always, last=5).iloc[0]
    assert (found.message, found.remedy) == ("a: The queue grows, and grows.", "Add a replica, or two.")


def test_one_stall_does_not_get_a_rule_left_out(worker):
    stalls = [threading.Event()]

    class Stalling(sglscope.Rule, frozen=True):
        id = "stalling"

        def detect(self, server):
            if stalls:
                stalls.pop().wait(1.5)
            return sglscope.Firing("warning")

    with sglscope.watch(worker().url, interval=0.1, own=[Stalling()]) as fleet:
        wait_for(lambda: "stalling" in [each["rule"] for each in fleet.status()["findings"]])
        assert fleet.status()["problems"] == []


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "mine.py"
    path.write_text(
        "import sglscope\nbusy = sglscope.threshold('pool', 'sglang:max_total_num_tokens', above=1)\n"
    )
    notebook = ROOT / "notebooks/6-own-rule.ipynb"
    with (
        FleetProcess(FleetSpec(servers=1, ranks=2)) as fleet,
        serving("serve", f"gpu-a={fleet.servers[0].url}", "--load", path, "--load", notebook) as running,
    ):
        wait_patiently(lambda: "pool" in [each["rule"] for each in running.status()["findings"]])
        yield running


def test_loaded_rules_and_charts_are_on_the_page_and_in_its_snapshot(browser, served, tmp_path):
    (path := tmp_path / "a.html").write_text(served.get("api/snapshot").text)
    for url in (served.url, path.as_uri()):
        with visiting(browser, url) as visit:
            expect(
                visit.page.locator(".finding:visible", has_text="sglang:max_total_num_tokens at")
            ).to_be_visible()
            expect(visit.page.locator(".chart h3", has_text="Wait in the queue")).to_be_visible()
            assert visit.errors == []


def test_explore_finds_splits_and_keeps_its_choice_in_the_url(browser, served):
    with visiting(browser, f"{served.url}?tab=explore") as visit:
        page = visit.page
        page.get_by_label("Find a series").press_sequentially("responses")
        expect(page.locator(".series tr")).to_have_count(1)
        page.get_by_text("sglang:http_responses_total").click()
        page.get_by_role("button", name="endpoint").click()
        expect(page.locator(".chart .keys")).to_contain_text("/v1/loads")
        page.reload()
        expect(page.locator(".moment code")).to_contain_text('by=["endpoint"]')
        page.goto(f"{served.url}?tab=explore&series=time_to_first_token_seconds")
        page.get_by_text("Heat map").click()
        expect(page.locator(".chart .scale")).to_be_visible()
        page.goto(f"{served.url}?tab=explore&series=sglang:token_usge")
        expect(page.locator(".chart .why")).to_contain_text("Did you mean")
        assert visit.errors == []


@pytest.mark.outside
def test_an_attached_notebook_has_the_past_and_the_findings_and_follows(served):
    started = served.status()["time"]
    with sglscope.attach(served.url) as fleet:
        assert fleet.frame().time.min().isoformat() < started
        assert "pool" in set(fleet.findings().rule)
        polls, scrapes = len(fleet.frame()), len(fleet.series("sglang:token_usage"))
        wait_patiently(lambda: len(fleet.series("sglang:token_usage")) > scrapes)
        frame = fleet.frame()
        assert len(frame) > polls
        assert not frame.duplicated(["time", "dp_rank"]).any()
        assert frame.time.diff().max().total_seconds() < 5
        assert not fleet.events().duplicated(["time", "message"]).any()
        assert fleet.status()["problems"] == []


def test_attaching_to_something_else_says_so(worker):
    with pytest.raises(sglscope.InputError, match="not a running sglscope"):
        sglscope.attach(worker().url)
