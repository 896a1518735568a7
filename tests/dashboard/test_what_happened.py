"""The timeline, the tiles and the charts say only what happened."""

import html
import re

import numpy as np
import pytest

from sglscope.config.settings import Settings
from sglscope.dashboard.selection import Selection
from sglscope.dashboard.snapshot import snapshot_html
from sglscope.model.messages import message
from sglscope.model.records import Event
from sglscope.notify.silences import add_silence
from sglscope.storage.notes import add_note
from sglscope.watching.past_logs import open_logs
from tests.dashboard.pages import lines, page_of, tick, words
from tests.diagnosis.scripts import REFUSED, TIMEOUT, rank, script, watch
from tests.drills.tuning import recorded
from tests.storage.stores import T0, Harness, recorder_of
from tests.support.playing import simulated
from tests.watching.logs import busy, launch

pytestmark = pytest.mark.slow


def rows(page):
    cells = page.component.content.details.split("<tr>")[1:]
    return [" ".join(html.unescape(re.sub(r"<[^>]*>", " ", row)).split()) for row in cells]


def send(page, form, fields):
    page._on_message({form: fields, "ticket": len(page._tickets) + 1})


def test_a_hang_of_one_server_and_a_restart_of_sglscope_are_separate_rows(tmp_path):
    def server(name):
        return script(lambda t: TIMEOUT if name == "b" and 10 <= t < 25 else [rank(t)], 40, name=name)

    recorder = recorder_of(watch(*map(server, "abc")), tmp_path)
    recorder.close()
    again = Harness("abc", at=60)
    recorder_of(again, tmp_path).close()
    gaps = [row for row in rows(page_of(again.tick(5))) if " gap " in row]
    assert len(gaps) == 2
    assert re.search(r"gap a, b, c: sglscope was not running", gaps[0])
    assert re.search(r"gap b: .* may be hung", gaps[1])


def test_the_figures_of_one_server_are_not_said_of_the_others_in_its_row():
    store = Harness("abc").tick(10)
    for seconds, name in enumerate("abc", 5):
        said = message("restarted").followed_by(message("no-shutdown", seconds=seconds))
        store.add_event(Event(T0 + seconds, name, "restart", said))
    (row,) = rows(page_of(store))
    assert re.search(r"restart a: .* 5 s.* Likewise b, c\.", row)


@pytest.fixture(scope="module")
def idle_log(tmp_path_factory):
    """A queue peaks at 320 and lingers at 21. Two idle days follow."""
    queues = [20, 60, 120, 200, 320, 250, 150, 80, 40, 21, 21, 21]
    burst = "".join(busy(100 + 10 * n, 110 + 10 * n, 8, queue) for n, queue in enumerate(queues))
    path = tmp_path_factory.mktemp("idle") / "a.log"
    path.write_text(launch(0) + busy(2, 100) + burst + busy(220, 300) + busy(172_800, 172_810))
    return open_logs([str(path)], Settings())


def test_a_log_with_idle_days_opens_with_its_incident_on_the_charts(idle_log):
    page = page_of(idle_log)
    queue = lines(page, "Waiting requests")["rank 0"]
    assert (np.nanmax(queue), np.isfinite(queue).mean() > 0.4) == (320, True)
    assert "the charts show the busy period around it" in words(page, "lead")
    assert "Show the whole range" in words(page, "cards")
    page.change("at=")
    assert np.isfinite(lines(page, "Waiting requests")["rank 0"]).sum() <= 3
    assert "Show the whole range" not in words(page, "cards")


def test_a_findings_row_has_its_longest_queue_and_its_longest_wait(idle_log):
    (row,) = [row for row in rows(page_of(idle_log)) if "slots-full" in row]
    assert "has 320 requests waiting" in row
    assert "wait about 90 s" in row


def test_nothing_pushes_an_open_finding_off_the_timeline():
    store = watch(script(lambda t: [rank(t)] if t < 10 else REFUSED, 60))
    for second in range(12):
        add_note(store, f"Tried {second}", store.now() - second)
    shown = rows(page_of(store))
    assert len(shown) == 8
    assert re.search(r"unreachable .* ongoing", shown[0])
    assert "Tried 0" in shown[1]


def test_a_dead_server_has_no_capacity():
    store = simulated(
        120, servers=2, ranks=1, scenario="unreachable", incident_at_s=100, kv_events=False
    ).store
    then = f"only=server:gpu-b&end={store.start() + 95}"
    assert "Capacity" in words(page_of(store, then), "lead")
    assert "Capacity" not in words(page_of(store, "only=server:gpu-b"), "lead")
    assert "Capacity of gpu-a" in words(page_of(store), "lead")


def test_what_moved_and_the_worst_moment_keep_to_the_chosen_rank(incident):
    dragged = f"start={incident.now() - 50}&end={incident.now() - 1}&moved=1"
    assert "gpu-b · 1" in words(page_of(incident, dragged), "tables").partition("Ranks")[0]
    page = page_of(incident, f"{dragged}&rank=gpu-b/0&at=worst")
    assert "What moved" in words(page)
    assert not re.search(r"gpu-b · [1-9]|worst moment", words(page))


@pytest.fixture
def notifying():
    store = watch(script(lambda t: [rank(t)] if t < 10 else REFUSED, 300))
    store.update_origin(notifies=True)
    return store


def test_a_silence_ends_in_the_viewers_zone_everywhere(notifying):
    add_silence(notifying, "2h", "Load test", None, None)
    page = page_of(notifying, "tz=Asia/Tokyo")
    assert "silenced until 11:05:00" in words(page, "lead")
    assert "until 2026-01-01 11:05:00 JST: Load test" in words(page, "details")


def test_a_paused_page_shows_what_a_silence_and_a_note_did(notifying):
    page = page_of(notifying, f"only=server:a&start={T0}&end={T0 + 60}")
    send(page, "silence", "for=1h&reason=Known&rule=unreachable&target=a")
    assert "Silenced unreachable on a until 01:05:00 UTC." in words(page, "bar")
    assert "silenced until 01:05:00" in words(page, "lead")
    send(page, "note", "text=Rebooted&time=now")
    assert "Added the note at 00:05:00 UTC. It is outside this view." in words(page, "bar")
    page.change(html.unescape(re.search(r'data-set="([^"]*)">Show it', page.component.content.bar)[1]))
    assert "Rebooted" in words(page, "details")
    assert "Added the note" not in words(page, "bar")


def test_a_note_that_one_viewer_removes_is_gone_for_another(notifying):
    add_note(notifying, "Wrong window", notifying.now())
    page, other = page_of(notifying), page_of(notifying)
    send(page, "note", "id=" + re.search(r'data-remove="(\w+)"', page.component.content.details)[1])
    assert "Removed the note: Wrong window" in words(page, "bar")
    other._slow_parts_at = 0
    tick(other)
    assert "Wrong window" not in words(page, "details") + words(other)


def test_a_snapshot_of_a_comparison_holds_that_comparison():
    store = recorded("records").play()
    first, middle, last = np.linspace(store.start(), store.now(), 3).round()
    page = page_of(store, f"baseline={first + 5}:{middle - 5}&start={middle}&end={last - 5}")
    look, card = (
        page._selection,
        r'(?s)<section class="card comparison".*?</h2>|<div class="both">.*?</table>',
    )
    taken = snapshot_html(store, middle, last - 5, look=look)
    assert len(re.findall(card, page.component.content.lead)) == 2
    assert re.findall(card, taken) == re.findall(card, page.component.content.lead)
    assert not re.findall(card, snapshot_html(store, middle, middle + 20, look=Selection()))
