"""The page, status, the report, a snapshot, compare and capacity agree, for one server and for several."""

import json
import re
from contextlib import ExitStack
from dataclasses import replace

import pytest

import sglscope
from sglscope.api.fleet import Fleet
from sglscope.config.custom import Customizations
from sglscope.model.records import Caller
from tests.dashboard.pages import page_of, words
from tests.diagnosis.scripts import watch
from tests.diagnosis.traffic import Second, traffic
from tests.watching.logs import START, line, read

pytestmark = pytest.mark.slow

TROUBLE = {"ok": {}, "failing": {"running": 48, "waiting": 60}}


@pytest.mark.parametrize("servers", [1, 3])
@pytest.mark.parametrize("state", TROUBLE)
def test_all_outputs_agree_on_the_verdict_and_the_totals(servers, state, tmp_path):
    """Each server answers 4 requests a second, with 580 output tokens a second while it is healthy."""
    second = replace(Second(), **TROUBLE[state])
    store = watch(*(traffic(lambda _: second, 70, healthy_s=60, name=f"s{n}") for n in range(servers)))
    live = Fleet(store, ExitStack())
    saved = sglscope.read(live.snapshot(tmp_path / "a.html"))
    page = words(page_of(store))
    for fleet in (live, saved):
        status, report = fleet.status(), fleet.report(last="60s").as_dict()
        assert status["verdict"]["state"] == report["verdict"]["state"] == state
        assert status["verdict"]["text"] in page
        assert status["verdict"]["text"] in (tmp_path / "a.html").read_text()
        totals, service = report["totals"], report["service"]
        assert (
            totals["requests"]
            == sum(each["service"]["requests"] for each in status["targets"])
            == 240 * servers
        )
        compared = sglscope.compare(fleet, ranges=[("-60s", None)] * 2).frame().a
        assert (
            service["requests_per_s"]
            == compared.requests_per_s
            == fleet.capacity().requests_per_s.sum()
            == 4 * servers
        )
        assert totals["output_tokens"] / 60 == pytest.approx(service["output_tokens_per_s"], rel=1e-3)
        assert compared.output_tokens_per_s == pytest.approx(service["output_tokens_per_s"], rel=1e-3)
        assert f"Requests {4 * servers}/s 0 failed" in page
        tile, thousands = re.search(r"Output ([\d.]+)(k?) tokens/s", page).groups()
        assert float(tile) * (1000 if thousands else 1) == pytest.approx(
            service["output_tokens_per_s"], rel=0.01
        )


def test_a_legacy_caller_does_not_make_the_report_say_degraded():
    metrics = {
        'http_requests_total{endpoint="/get_load"}': 1,
        'http_responses_total{endpoint="/get_load",status_code="200"}': 1,
    }
    store = watch(traffic(lambda _: Second(counts=metrics), 70, healthy_s=10, version="0.5.20"))
    fleet = Fleet(store, ExitStack())
    assert store.table(Caller)
    assert [(each["rule"], each["severity"]) for each in fleet.status()["findings"]] == [
        ("legacy-caller", "warning")
    ]
    assert fleet.report().as_dict()["verdict"]["state"] == fleet.status()["verdict"]["state"] == "ok"


def test_a_users_rule_can_be_a_harm_and_then_decides_the_state():
    def state(**traits):
        rule = sglscope.threshold("busy", "num_running_reqs", above=1, severity="critical", **traits)
        store = watch(traffic(lambda _: Second(), 30, healthy_s=0), custom=Customizations((rule,)))
        return Fleet(store, ExitStack()).report().as_dict()["verdict"]["state"]

    assert (state(), state(category="harm")) == ("ok", "failing")


def test_a_log_with_only_request_records_has_their_tokens(tmp_path):
    def finished(second):
        meta = {"prompt_tokens": 700, "completion_tokens": 50, "cached_tokens": 100, "e2e_latency": 1.0}
        meta |= {
            "id": f"r{second}",
            "finish_reason": {"type": "stop"},
            "request_received_ts": START + second - 1,
        }
        record = {"event": "request.finished", "rid": f"r{second}", "out": {"meta_info": meta}}
        return line(second, json.dumps({"timestamp": f"2026-01-05T10:00:{second:02}", **record}))

    fleet = read(tmp_path, "".join(map(finished, range(10, 40))))
    report = fleet.report().as_dict()
    assert [
        report["totals"][name] for name in ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
    ] == [30, 21_000, 3000, 1500]
    assert report["service"]["basis"] == "records"
    assert re.search(r"Requests 0\.9\d*/s", words(page_of(fleet._history)))
