"""Every restart and every changed replica is judged, and a slowdown names the restart that it began with."""

from dataclasses import replace

import pytest

from sglscope.common.times import Span
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Selection
from sglscope.dashboard.views.timeline import timeline
from sglscope.measurement.measurement import Measurement
from sglscope.model.deploys import deploys_in
from sglscope.model.records import TargetInfo
from sglscope.sglang.setups import accelerators, changes_in_words, differences
from sglscope.storage.findings import findings_between
from tests.diagnosis.scripts import REFUSED, START, script, watch
from tests.diagnosis.traffic import Second, traffic
from tests.watching.logs import answer, decode, line, prefill, read, start, summary

USUAL = Second()
BEFORE_S, DOWN_S = 120, 20
RETURNS = START + BEFORE_S + DOWN_S + 2


def launch(at, seconds, second=USUAL, **options):
    """As in a real poll, the settings are read just after the first reply."""
    second_at = second if callable(second) else lambda _: second
    return [
        each._replace(time=each.time + at + 0.1 * (each.kind == "server_info"))
        for each in traffic(second_at, seconds, healthy_s=0, **options)
    ]


def restarted(after, before=USUAL, seconds=130, name="a", metrics=True, watched=(), **changes):
    down = [
        each._replace(time=each.time + BEFORE_S + 1) for each in script(lambda _: REFUSED, DOWN_S, name)[1:]
    ]
    first = launch(0, BEFORE_S, before, name=name, metrics=metrics)
    return watch(
        first, down, launch(RETURNS - START, seconds, after, name=name, metrics=metrics, **changes), *watched
    )


def the_deploy(store):
    (deploy,) = deploys_in(store.events())
    return deploy


def test_a_slower_release_is_named_by_the_verdict_and_by_the_finding():
    store = restarted(replace(USUAL, step_s=0.0825), version="1.0.2", kv_cache_dtype="fp8_e4m3")
    changes = "release 1.0.1 → 1.0.2, --kv-cache-dtype auto → fp8_e4m3"
    deploy = the_deploy(store)
    assert (deploy.time, deploy.outcome, deploy.changes) == (RETURNS, "worse", changes)
    assert "Time per token: 27.8 ms → 91.7 ms." in str(deploy.message)
    (found,) = (each for each in findings_between(store) if each.rule == "slow-steps")
    assert f"began with its restart at 2026-01-01 00:02:22 UTC, which changed {changes}." in found.message
    assert found.remedy.startswith("Roll back")


def test_the_timeline_has_the_verdict_beside_the_restart_and_none_for_a_restart_that_changed_nothing():
    def rows(store):
        entries = timeline(Scope(store, Selection(window=600)))
        return [(round(each.time), each.text, each.outcome) for each in entries if each.kind == "deploy"]

    assert rows(restarted(replace(USUAL, step_s=0.018), version="1.0.2")) == [
        (RETURNS, "a: Better after the deploy.", "better")
    ]
    assert rows(store := restarted(USUAL)) == []
    assert the_deploy(store).outcome == "alike"


def test_a_slowdown_long_after_a_restart_does_not_name_it():
    store = restarted(
        lambda t: replace(USUAL, step_s=0.1) if t > 130 else USUAL, seconds=160, version="1.0.2"
    )
    (found,) = (each for each in findings_between(store) if each.rule == "slow-steps")
    assert "restart" not in found.message + found.remedy
    assert the_deploy(store).outcome == "alike"


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        ({"step_s": 0.018}, "better"),
        ({"step_s": 0.032}, "worse"),
        ({"step_s": 0.026}, "alike"),
        ({"ttft_s": 0.6}, "worse"),
        ({"status": 500}, "worse"),
        ({"running": 8, "waiting": 30, "ttft_s": 8, "loads": {"num_used_tokens": 15_000}}, "worse"),
        ({"ttft_s": 0.6, "step_s": 0.018}, "unknown"),
        ({"running": 48, "requests": 9, "step_s": 0.035, "waiting": 30, "ttft_s": 8}, "unknown"),
        ({"running": 0, "requests": 0}, "unknown"),
    ],
)
def test_the_verdict_on_a_new_release(after, outcome):
    assert the_deploy(restarted(replace(USUAL, **after), version="1.0.2")).outcome == outcome


def test_a_slower_server_is_worse_although_the_same_arrivals_now_fill_a_larger_batch():
    def before(t):
        running = 12 + t // 10 % 5
        return replace(USUAL, running=running, step_s=0.02 + 0.0003 * running)

    after = replace(USUAL, running=45, step_s=0.08)
    assert the_deploy(restarted(after, before, version="1.0.2")).outcome == "worse"


def test_a_server_without_metrics_is_judged_by_its_counters():
    assert (
        the_deploy(restarted(replace(USUAL, step_s=0.04), metrics=False, version="1.0.2")).outcome == "worse"
    )


def test_a_verdict_from_the_warm_up_is_revised():
    store = restarted(
        lambda t: replace(USUAL, step_s=0.04) if t < 120 else USUAL, seconds=310, version="1.0.2"
    )
    assert [event.message.code for event in store.events() if event.kind == "deploy"] == [
        "deploy-worse",
        "deploy-alike",
    ]
    assert the_deploy(store).outcome == "alike"


def test_a_new_replica_is_compared_with_those_that_have_not_changed(monkeypatch):
    monkeypatch.setattr("sglscope.storage.memory.Store.targets", _once_polled)
    slower = replace(USUAL, step_s=0.04)
    old, canary = launch(0, 220), launch(90, 130, slower, name="canary", version="1.0.2")
    deploy = the_deploy(watch(old, canary, launch(90, 130, slower, name="more-of-the-same")))
    assert (deploy.targets, deploy.outcome, deploy.changes) == (["canary"], "worse", "release 1.0.1 → 1.0.2")
    assert "against replicas without the change" in str(deploy.message)


def _once_polled(store, at=None):
    """A collector that plays a script knows its targets from the start, and discovery finds them later."""
    return [info for info in store._stored_targets(at) if info.last_reply]


def slower_log(first, seconds, step_s):
    rate = f"{16 / step_s:.2f}"
    times = (first + 40 * step_s * n for n in range(int(seconds / step_s / 40)))
    return "".join(decode(t, 16).replace("160.00", rate) + answer(t) + prefill(t, 15) for t in times)


def test_a_log_with_a_slower_image_and_the_same_flags(tmp_path, cli):
    before, after = start(0) + slower_log(20, 600, 0.03), start(720) + slower_log(740, 900, 0.1)
    told = summary(read(tmp_path, before + line(680, "SIGTERM received. signum=None frame=None.") + after))
    (found,) = (each for each in told["findings"] if each["rule"] == "slow-steps")
    assert "began with its restart at 2026-01-05 10:12:00 UTC" in found["message"]
    assert found["remedy"].startswith("Suspect a new image or release")
    assert [event["code"] for event in told["events"] if event["kind"] == "deploy"] == ["deploy-worse"]
    for name, log in (("before.log", before), ("after.log", after)):
        (tmp_path / name).write_text(log)
    assert cli("compare", tmp_path / "before.log", tmp_path / "after.log", "--json").json["verdict"] == "A"


def test_a_change_is_any_flag_but_not_its_spelling_or_its_place():
    old = TargetInfo("a", "", version="1.0.1", settings={"tp_size": 2}, flags="--tp 2 --port 1 --api-key …")
    new = TargetInfo(
        "b", "", version="1.0.1", settings={"tp_size": 2}, flags="--tp-size 2 --port 2 --api-key …"
    )
    assert differences(old, new) == {}
    new = TargetInfo("b", "", settings={"tp_size": 4}, flags="--tp 4 --enable-p2p-check --api-key …")
    assert changes_in_words(differences(old, new)) == "--enable-p2p-check unset → on, --tp-size 2 → 4"
    assert differences(old, TargetInfo("c", "")) == {}


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"tp_size": 2, "dp_size": 4}, 8),
        ({"tp_size": 8, "dp_size": 8, "enable_dp_attention": True}, 8),
        ({"tp_size": 8, "dp_size": 1, "attn_dp_size": 4, "pp_size": 2}, 16),
        ({"pp_size": 2}, None),
    ],
)
def test_the_accelerators_of_a_server(settings, count):
    assert accelerators(settings) == count


@pytest.mark.parametrize(("is_drained", "served_s"), [(False, 108), (True, 100)])
def test_the_work_after_a_last_scrape_is_counted_unless_the_server_was_drained(is_drained, served_s):
    idle = replace(USUAL, requests=0, running=0)
    first = launch(0, 108, lambda t: idle if is_drained and t > 100 else USUAL)
    first = [each for each in first if each.kind != "metrics" or each.time < START + 101]
    down = [each._replace(time=each.time + 109) for each in script(lambda _: REFUSED, DOWN_S)[1:]]
    store = watch(first, down, launch(131, 30, idle))
    measured = Measurement(store, Span(store.start(), store.now()), ["a"])
    assert measured.totals.requests == pytest.approx(USUAL.requests * served_s, abs=USUAL.requests)
