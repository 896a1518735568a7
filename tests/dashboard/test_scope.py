"""A view tells whose figures it shows, and an empty one gives the real reason."""

import json
import re

import pytest

from sglscope.collectors.failures import from_transport
from sglscope.common.errors import InputError
from sglscope.common.words import rounded_shares
from sglscope.config.settings import Settings
from sglscope.dashboard.selection import Rank, Selection
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.dashboard.views.tabs import TABS
from sglscope.model.records import KvStream, Service
from sglscope.model.requests import RECORD_FLAGS
from sglscope.model.targets import Target
from sglscope.sources.files import open_history
from sglscope.storage.snapshot.embedding import extract_from
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.watching.collector import Collector
from tests.dashboard.pages import lines, page_of, tick, words
from tests.storage.stores import T0, Harness, record, repacked
from tests.support.playing import simulated

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hung():
    """Eighteen servers, of which gpu-b has a rank that hangs."""
    return simulated(45, servers=18, ranks=2, scenario="rank-silent", incident_at_s=15, kv_events=False).store


def test_a_rank_marks_what_is_of_its_whole_server(incident):
    assert "First token, p90, whole server" in words(page_of(incident, "rank=gpu-b/0"), "lead")
    assert "not served well. No finding is about this rank." in words(
        page_of(incident, "rank=gpu-b/0"), "lead"
    )
    charts = words(page_of(incident, "rank=gpu-b/0&tab=latency"), "cards")
    assert "Time to first token over a minute whole server" in charts
    assert "Retractions per rank and second whole" not in charts
    assert "whole server" not in words(page_of(incident, "only=server:gpu-b"), "lead", "cards")


def test_a_hung_rank_has_no_latest_throughput(hung):
    text = words(page_of(hung, "rank=gpu-b/1"), "details")
    assert "gen_throughput – " in text
    assert re.search(r"silent for \d+ s, so its loads are unknown", text)


def test_a_snapshot_of_a_rank_holds_that_rank_alone(incident):
    html = snapshot_html(
        incident, incident.start(), incident.now(), ["gpu-b"], look=Selection(rank=Rank("gpu-b", 2))
    )
    snapshot = unpack(extract_from(html, "a"), "a")
    assert "Only gpu-b rank 2" in html
    assert snapshot.series("gpu-b", ["token_usage"]).keys == (2,)
    assert [row.dp_rank for row in snapshot.table(KvStream)] == [2]
    assert "rank 1 has" not in html
    assert "Only gpu-b rank 2" in words(page_of(snapshot), "bar")


def test_all_groups_are_shown_worst_first_with_their_silent_ranks(hung):
    page = page_of(hung, "group=server")
    groups = page.component.content.tables.partition('class="groups"')[2].partition("</table>")[0]
    assert groups.count("<tr>") == 1 + 18
    assert "Tokens/s gpu-b 2 ranks rank-silent 1 rank silent" in words(page, "tables")
    page.change("only=server:gpu-a")
    assert 'data-choose="group"' in page.component.content.tables


@pytest.fixture(scope="module")
def refused():
    collector = Collector(Settings((Target("a", "http://a.invalid"),)))
    now = collector.store.now()
    collector.writers["a"].on_poll_failure(now, from_transport("/v1/loads", ConnectionRefusedError()))
    collector.evaluate(now)
    collector.store.clock = lambda: now
    return collector.store


@pytest.mark.parametrize("tab", [tab for tab in TABS if tab != "deprecations"])
def test_a_closed_port_is_the_reason_on_each_tab_of_figures(refused, tab):
    page = page_of(refused, f"tab={tab}&series=token_usage")
    text = (
        words(page, "lead", "cards", "tables") + words(page, "details").partition("Rules that cannot tell")[0]
    )
    assert "Connection refused" in text
    # Requests come from a log, so the way to get one is of use while the server is down too.
    assert not re.search("--dp-size|--enable-metrics|--kv-events-config", text.replace(RECORD_FLAGS, ""))
    assert "dot good" not in page.component.content.details


def test_a_closed_port_is_not_called_safe_to_upgrade(refused):
    text = words(page_of(refused, "tab=deprecations"), "lead")
    assert text.startswith("Cannot see")
    assert "Safe" not in text


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (
            f"end={T0 - 100}",
            "Nothing was watched from 23:43:20 to 23:58:20 UTC. The data begin at 2026-01-01",
        ),
        ("rank=a/7", "a has no rank 7. It has 0, 1."),
        ("only=zone:west", "No server matches this filter."),
    ],
)
def test_every_tab_gives_the_same_reason_and_nothing_else(query, reason):
    for tab in TABS:
        page = page_of(Harness().tick(9), f"tab={tab}&{query}")
        assert words(page, "lead").startswith(reason)
        assert words(page, "cards", "tables", "details") == ""


def test_the_time_between_two_runs_is_not_green_and_gives_no_snapshot(tmp_path):
    for at in (0, 9000):
        store = Harness(at=at)
        store.put_rows(Service, "a", [Service("a", "ok")])
        record(store, tmp_path, flushes=2)
    recording = open_history(tmp_path)
    assert "sglscope was not watching at this time" in words(
        page_of(recording, f"start={T0}&end={T0 + 600}"), "lead"
    )
    assert "Nothing was watched" in words(page_of(recording, f"window=300&end={T0 + 5000}"), "lead")
    for end in (T0 - 10, T0 + 5000):
        with pytest.raises(InputError, match="There is nothing to take a snapshot of"):
            snapshot_html(recording, end - 300, end)


def test_resume_returns_to_the_window_from_before_the_zoom(incident):
    page = page_of(incident, "window=2h")
    for seconds in (100, 20):
        page.change(f"start={incident.now() - seconds}&end={incident.now() - 5}")
    page.change(re.search(r'data-set="([^"]*)">Resume', page.component.content.bar)[1].replace("&amp;", "&"))
    assert json.loads(page.component.content.address)["query"] == "window=7200"


def test_a_rank_of_a_large_fleet_keeps_its_colour_under_a_filter(crowd):
    def colour():
        return re.search(r'--c:(#\w+)"></i>gpu-ab · 1', page.component.content.cards)[1]

    page, colours = page_of(crowd), set()
    for change in ("", "only=server:gpu-ab", "rank=gpu-ab/1", "rank=&only="):
        page.change(change)
        colours.add(colour())
    assert len(colours) == 1


@pytest.mark.parametrize("parts", [[1, 1, 1], [125, 125, 750], [0, 5], [1] * 7, [995, 5, 0]])
def test_shares_add_up(parts):
    shares = rounded_shares(parts)
    assert sum(round(100 * share) for share in shares) == 100
    assert shares == pytest.approx([part / sum(parts) for part in parts], abs=0.01)


def test_a_chart_shows_the_same_hour_yesterday_once_there_is_one():
    store = Harness(minutes_s=200_000).tick(60, step_s=10)
    assert "yesterday" not in words(page_of(store), "cards")
    store.time += 86_400 - 600
    page = page_of(store.tick(30, step_s=10), "window=300")
    assert "+ yesterday" in words(page, "cards")
    page.change("yesterday=1")
    store.tick(step_s=10)
    tick(page)
    drawn = lines(page, "Running requests")
    assert drawn["rank 0"][-1] == 86_400 + 310
    assert 310 <= drawn["yesterday"][-1] <= 350


def test_a_served_snapshot_says_that_it_is_redacted_and_two_part_hosts_are_aliases():
    note = "gpu7.internal, ctl-7.corp, ops.example.com, node3.acme; server.log, run.py, torch.compile."
    snapshot = repacked(Harness().tick(3), redact=True, note=note)
    assert snapshot.origin.note == "host-1, host-2, host-3, host-4; server.log, run.py, torch.compile."
    assert "Redacted" in words(page_of(snapshot), "bar")
    assert repacked(snapshot).origin.redacted
