"""The post-mortem, in Markdown and as data."""

import json
from contextlib import ExitStack

import pytest
from markdown_it import MarkdownIt

import sglscope
from sglscope.api.fleet import Fleet
from tests.drills.recording import Recording
from tests.support.processes import run
from tests.support.recordings import DATA
from tests.watching.logs import KEY, busy, launch, read, start, summary

OVERLOAD = launch(0) + busy(2, 60) + busy(60, 120, running=8, queue=30) + busy(120, 200)


def test_it_has_what_a_ticket_needs(tmp_path):
    text = str(read(tmp_path, OVERLOAD).report())
    assert text.startswith("# a: failing\n\n2026-01-05 10:00:01 to 10:03:20 UTC\n\n**Users of a wait about")
    for part in (
        "There was trouble for 60 s of 3 min.",
        "| 198 | 0 | 23,760 | 3,960 | 31,878 | 0 | 30 |",
        "### slots-full: critical, from 10:01:01, for 60 s",
        "**Remedy.** Raise --max-running-requests (now 8)",
        "serving org/llama. tp_size=1",
        "- Cannot tell rank-missing without polls of /v1/loads",
    ):
        assert part in text
    assert KEY not in text


def test_a_calm_log_says_what_its_verdict_rests_on(tmp_path):
    text = str(read(tmp_path, launch(0) + busy(2, 60)).report())
    assert "**No harm to users was seen.**" in text
    assert "but only estimates of latency, and not every stream that was cut off" in text
    assert summary(read(tmp_path, start(0)))["verdict"]["state"] == "unknown"


def test_the_totals_of_a_watched_server_are_those_of_its_clients():
    recording = Recording.load(DATA / "drills" / "queue.json.xz")
    totals = summary(Fleet(recording.play(), ExitStack()))["totals"]
    assert totals["requests"] == pytest.approx(len(recording.requests), rel=0.02)
    assert totals["failed"] == pytest.approx(
        sum(each.outcome != "ok" for each in recording.requests), rel=0.02
    )


def test_what_a_released_snapshot_did_not_count_is_unknown():
    totals = summary(sglscope.read(DATA / "formats" / "snapshot-v1.html"))["totals"]
    assert (totals["requests"], totals["prompt_tokens"]) == (None, None)


def test_a_servers_text_adds_no_markup_and_mentions_no_one(tmp_path):
    hostile = "<img src=x> [a](b) *b* _c_ `d` @team #12 | ~~e~~"
    text = str(read(tmp_path, OVERLOAD.replace("org/llama", hostile)).report())
    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    assert "&lt;img src=x&gt; [a](b) *b* _c_ `d` <code>@team</code> <code>#12</code> | ~~e~~" in html


def test_a_range_is_typed_and_shown_in_the_readers_zone_with_its_notes(tmp_path):
    fleet = read(tmp_path, OVERLOAD, tz="Asia/Tokyo")
    fleet.note("raised the cap", "10:02:30")
    text = str(fleet.report(start="10:02:20", end="10:03"))
    assert text.startswith("# a: ok\n\n2026-01-05 10:02:20 to 10:03:00 Asia/Tokyo")
    assert "| 10:02:30 | Note: raised the cap |" in text


@pytest.mark.outside
def test_the_command_reads_a_pipe_and_redacts(tmp_path):
    done = run("report", "gpu-secret=-", "--json", "--redact", "--log-timezone", "UTC", input=OVERLOAD)
    report = json.loads(done.stdout)
    assert (done.returncode, "gpu-secret" in done.stdout) == (0, False)
    assert report["totals"] == summary(read(tmp_path, OVERLOAD))["totals"]
    assert [(found["target"], found["until"]) for found in report["findings"]] == [
        ("server-1", "2026-01-05T10:02:01Z")
    ]
