import re

import pytest

from sglscope.config.settings import Settings
from sglscope.dashboard.scope import Scope
from sglscope.dashboard.selection import Selection
from sglscope.dashboard.views.part import PagePart, PartView, part_named
from sglscope.dashboard.views.tabs import TABS
from sglscope.dashboard.views.view import Session
from sglscope.diagnosis.rules import Thresholds
from sglscope.model.catalog import LOADS
from sglscope.model.targets import Target
from sglscope.sglang.loads import decode_loads
from sglscope.simulation.exchange import Exchange
from sglscope.simulation.fleet import DEFAULT_START
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.watching.collector import Collector
from tests.dashboard.hostile import MARKUP, hostile_store
from tests.dashboard.pages import lines, page_of, rank_rows, tick, words
from tests.support.playing import played, recorded_exchanges, simulated
from tests.support.recordings import SERVERS, Recording
from tests.support.replies import loads_body, rank

pytestmark = pytest.mark.slow


def every_view(store):
    page = page_of(store)
    for change in (*(f"tab={tab}" for tab in TABS), "tab=&rank=a/0", "rank=&window=24h"):
        page.change(change)
        tick(page)
        yield words(page)


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_every_view_of_every_recording_shows_unknowns_as_a_dash(recording):
    for text in every_view(played(recorded_exchanges(recording)).store):
        assert "Overview" in text
        assert not {"nan", "nan%", "None", "inf"} & set(text.split()), text


@pytest.mark.parametrize("targets", [(), (Target("a", "http://a.invalid"),)], ids=["no server", "no reply"])
def test_before_any_reply_no_view_claims_that_all_is_well(targets):
    for text in every_view(Collector(Settings(targets)).store):
        assert "Users are fine" not in text
        assert "Safe" not in text
        assert "no reply yet" in text


def test_markup_from_a_server_stays_text_in_every_view():
    assert all(MARKUP in text for text in every_view(hostile_store(ranks=1)))


def test_the_incident_leads_and_its_rank_is_the_first_row(incident):
    page = page_of(incident)
    assert re.match(r"\w+ Users of gpu-b wait .* gpu-b rank 1 has", words(page, "lead"))
    assert rank_rows(page)[0].startswith("gpu-b · 1 imbalance")


def test_the_tiles_add_up_the_ranks():
    body = loads_body(rank(0), rank(1, num_running_reqs=5, num_waiting_reqs=9, token_usage=0.75))
    text = words(page_of(played([Exchange(DEFAULT_START, "a", "loads", body)]).store))
    assert "Running 8" in text
    assert "Waiting 10 longest queue 9" in text
    assert "KV usage 50% worst rank 75%" in text
    assert "demand is 0.37× the capacity of 8.19k tokens" in text
    assert "Output –" in text


def test_a_frozen_ranks_figures_are_marked_as_stale():
    store = simulated(60, servers=2, ranks=2, scenario="rank-silent", incident_at_s=20, kv_events=False).store
    page = page_of(store)
    assert rank_rows(page)[0].startswith("gpu-b · 1 silent")
    assert rank_rows(page)[0].endswith("s ago")
    assert page.component.content.tables.count('class="stale"') == 1
    held = store.latest("gpu-b", LOADS)["num_running_reqs"][1]
    assert f"3 of 4 ranks reporting; {held:.0f} requests frozen" in words(page, "lead")
    page.change("tab=balance")
    assert page.component.content.details.count('class="stale"') == 1
    assert " 1 silent " in words(page, "details")


def test_a_rising_rank_shows_its_trend_and_time_to_full():
    bodies = (loads_body(rank(token_usage=0.4 + 0.02 * t / 60)) for t in range(301))
    exchanges = [Exchange(DEFAULT_START + t, "a", "loads", body) for t, body in enumerate(bodies)]
    assert "2.0 points/min, full in 25 min" in rank_rows(page_of(played(exchanges).store))[0]


def test_a_cleared_finding_stays_in_the_timeline_and_leads_again_when_we_look_back():
    recording = Recording("1.0.1")
    store = played(recorded_exchanges(recording)).store
    now, then = page_of(store), page_of(store, f"end={recording.facts['pause']['sigcont'] - 1}")
    assert "silent" not in words(now, "lead")
    assert "got stuck, with no answer. a rank 1 has been silent" in words(now, "details")
    assert "a rank 1 has been silent" in words(then, "lead")


def test_reading_the_legacy_route_is_said_on_the_page():
    page = page_of(played(recorded_exchanges(Recording("0.5.7"))).store)
    assert "the legacy /get_load is read" in words(page, "lead")
    assert "No token usage in this window" in words(page, "cards")


def test_empty_views_name_the_flag_that_fills_them():
    store = simulated(10, servers=1, ranks=1, metrics=False, kv_events=False).store
    for tab, flag in (
        ("kv", "--kv-events-config"),
        ("latency", "--enable-metrics"),
        ("balance", "--dp-size"),
    ):
        assert flag in words(page_of(store, f"tab={tab}"))
    assert "Cannot see" in words(page_of(store, "tab=deprecations"), "lead")
    assert "estimated" in words(page_of(store, "tab=latency"), "cards")


def test_the_verdict_follows_the_chosen_release(incident):
    page = page_of(incident, "tab=deprecations")
    assert "Upgrading to 1.0.1 breaks at least 1 caller" in words(page, "lead")
    assert "Deprecations 2" in words(page, "bar")
    assert "loads[i].num_running_reqs + loads[i].num_waiting_reqs" in words(page, "details")
    page.change("upgrade_to=0.5.20")
    assert "Safe: 0.5.20 breaks no caller" in words(page, "lead")


def test_launch_flags_are_shown_beside_the_callers_and_only_newer_releases_are_offered():
    store = played(recorded_exchanges(Recording("0.5.12"))).store
    store.update_target("a", flags="--dp-size 4 --enable-dp-attention")
    page = page_of(store, "tab=deprecations")
    assert words(page, "lead").startswith("a would not start on 1.0.1")
    assert "--dp-size 4 --enable-dp-attention --attn-dp-size 4 a refused from 1.0.1" in words(page, "lead")
    assert "--cuda-graph-max-bs-decode 32" in words(page, "lead").partition("Possible launch flags")[2]
    assert re.findall(r"<option[^>]*>([^<]*)", page.component.content.lead)[-1] == "0.5.12.post1"


def test_a_tabs_count_is_red_only_once_something_fails(incident):
    def tones(store):
        return re.findall(r'class="count (\w+)"', page_of(store).component.content.bar)

    assert tones(incident) == ["warning"]
    assert tones(played(recorded_exchanges(Recording("1.0.1"))).store) == ["critical"]
    outage = simulated(30, servers=2, ranks=1, scenario="unreachable", incident_at_s=10, kv_events=False)
    assert tones(outage.store) == ["critical"]


def test_calls_that_failed_long_ago_are_not_said_to_fail_now():
    store = played(recorded_exchanges(Recording("1.0.1"))).store
    assert "Already broken: 404s now" in words(page_of(store, "tab=deprecations"), "lead")
    later = store.now() + 3 * 3600
    store.clock = lambda: later
    assert "the last 3 h ago" in words(page_of(store, "tab=deprecations"), "lead")


def test_the_cache_view_shows_the_count_beside_the_servers_own_gauge():
    text = words(page_of(played(recorded_exchanges(Recording("1.0.1"))).store, "tab=kv"), "details")
    assert "a · 0 exact GPU 246 3,936" in text
    assert "0 / 3.94k / 160" in text


def test_the_balance_view_gives_the_method_the_skew_and_the_next_picks(incident):
    text = words(page_of(incident, "tab=balance"), "details")
    assert text.startswith("gpu-b balances by round_robin")
    assert "Next pick: rank" in text
    assert "Next pick: rank 1 " not in text.partition("gpu-a")[0].partition("gpu-c")[0]


def test_a_focused_rank_lists_all_of_its_series():
    store = simulated(30, servers=1, ranks=2, scenario="speculative").store
    text = words(page_of(store, "rank=gpu-a/1"), "details")
    for name in (
        "spec_accept_length",
        "lora_slots_used",
        "memory_kv_cache_gb",
        "kv_gpu_tokens",
        "kv_total_blocks",
    ):
        assert name in text
    assert "Speculative accept rate" in words(page_of(store, "tab=latency"), "cards")


def test_servers_are_filtered_and_grouped_by_role_and_label():
    store = simulated(10, scenario="pd", kv_events=False).store
    store.update_target("decode-a", labels={"zone": "east"})
    assert "decode 2 servers, 8 ranks" in words(page_of(store), "tables")
    assert "east 1 server, 4 ranks" in words(page_of(store, "group=zone"), "tables")
    assert {row.split()[0] for row in rank_rows(page_of(store, "only=zone:east"))} == {"decode-a"}
    assert {row.split()[0] for row in rank_rows(page_of(store, "only=role:prefill"))} == {"prefill-a"}
    assert "No server matches" in words(page_of(store, "only=zone:west"))


def test_of_512_ranks_the_worst_come_first_and_the_rest_on_request(crowd):
    page = page_of(crowd)
    assert rank_rows(page)[0].startswith("gpu-ab · 1")
    assert len(rank_rows(page)) == 16
    page.change("all_rows=1")
    assert len(rank_rows(page)) == 512


def test_a_problem_of_our_own_is_on_every_view():
    store = simulated(3, servers=1, ranks=1).store
    store.set_problem("recorder", "The disk is full.")
    assert all("The disk is full." in text for text in every_view(store))


@pytest.mark.parametrize(("silent_s", "reporting"), [(10, "1 of 2 ranks reporting"), (60, "of 128 slots")])
def test_the_page_and_a_snapshot_follow_the_configured_silence(silent_s, reporting):
    def reply(second):
        now = DEFAULT_START + second
        ranks = (rank(r, timestamp=DEFAULT_START if r else now, max_running_requests=64) for r in (0, 1))
        return Exchange(now, "a", "loads", loads_body(*ranks, sent_at=now))

    store = played(map(reply, range(20)), thresholds=Thresholds(silent_s=silent_s)).store
    for history in (store, unpack(pack(store, store.start(), store.now()), "file")):
        page = page_of(history)
        assert reporting in words(page, "lead")
        assert ("silent" in " ".join(rank_rows(page))) == (silent_s == 10)


@pytest.mark.parametrize(("starting_s", "state"), [(300, "starting"), (12, "silent")])
def test_the_page_and_a_snapshot_follow_the_configured_time_to_start(starting_s, state):
    frozen = rank(0, timestamp=DEFAULT_START, decode_moments=[0] * 6, total_prefill_uncached_tokens=0)
    times = [DEFAULT_START + second for second in range(20)]
    replies = (Exchange(now, "a", "loads", loads_body(frozen, sent_at=now)) for now in times)
    store = played(replies, thresholds=Thresholds(starting_s=starting_s)).store
    for history in (store, unpack(pack(store, store.start(), store.now()), "file")):
        assert state in rank_rows(page_of(history))[0]


@pytest.mark.parametrize(
    ("pause_s", "turns"), [(0.5, [(True, False), (False, True)]), (5, [(True, True)] * 2)]
)
def test_in_a_large_fleet_charts_and_text_take_turns_unless_ticks_are_rare(pause_s, turns):
    def reply(waiting):
        return decode_loads(loads_body(*(rank(r, num_waiting_reqs=waiting) for r in range(300))))

    collector, now = Collector(Settings((Target("a", "http://a.invalid"),))), DEFAULT_START
    collector.store.clock = lambda: now
    collector.writers["a"].on_loads(now, reply(0))
    page, shown = page_of(collector.store, "window=300"), []
    tick(page)
    for waiting in (1, 2):
        now += pause_s
        collector.writers["a"].on_loads(now, reply(waiting))
        tick(page)
        charted = lines(page, "Waiting requests")["median"][-1] == waiting
        shown.append((charted, f"longest queue {waiting}" in words(page, "lead")))
    assert shown == turns


def test_each_chart_is_a_part_by_itself(incident):
    scope, session = Scope(incident, Selection()), Session("notebook")
    for tab, view in TABS.items():
        whole = view(scope, session)
        for chart in whole.charts():
            part = PagePart(tab, chart=chart.identity)
            assert [each.title for each in PartView(whole, part).charts()] == [chart.title]
    by_title = part_named("Waiting requests", scope)
    assert by_title == part_named("num_waiting_reqs", scope) != part_named("Running requests", scope)
