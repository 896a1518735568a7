"""Any moment of a recorded drill looks later as it did live: in memory, in a recording and in a snapshot."""

import re
from contextlib import ExitStack, closing
from math import ceil, inf, nextafter
from unittest.mock import patch

import numpy as np
import pytest

from sglscope.dashboard.app.page import Page
from sglscope.sources.files import open_history
from sglscope.storage.memory import FINE_FOR_S
from sglscope.storage.recording.recorder import Recorder
from sglscope.storage.snapshot.archive import pack
from sglscope.storage.snapshot.unpacking import unpack
from sglscope.watching.collector import Collector
from tests.dashboard.pages import lines, words
from tests.drills.recording import Recording
from tests.drills.test_replay import FOLDER
from tests.support.playing import simulated

pytestmark = pytest.mark.slow

VIEWS = ("tab=", "tab=latency", "tab=kv", "tab=deprecations", "tab=servers", "tab=balance", "tab=&rank={}/0")
# These say which moment is shown, and so differ on purpose.
OF_THE_PAUSE = r'(?s)<p class="moment">.*?</p>|(?<=worst first), at [\d:]+'


def shown(history, query):
    """The words of every view, and the last points of a chart."""
    page, views = Page(history, "server", query), {}
    last_points = {
        label: np.nan_to_num(line[-20:], nan=-1).tolist()
        for label, line in lines(page, "Waiting requests").items()
    }
    for view in VIEWS:
        page.change(view.format(history.targets()[0].name))
        content = page.component.content
        content.lead, content.tables = (
            re.sub(OF_THE_PAUSE, "", each) for each in (content.lead, content.tables)
        )
        views[view] = words(page, "lead", "tables", "details")
    return views | {"chart": last_points}


def watched(play, turns, window_s, folder):
    """Plays a past with a recorder. Returns the store, and what the live page showed at these turns."""
    live, count, evaluate, recorders = {}, iter(range(1 << 20)), Collector.evaluate, []

    def evaluate_and_look(collector, now):
        evaluate(collector, now)
        recorders[:] = recorders or [
            stack.enter_context(closing(Recorder(collector.store, folder, 1 << 30, inf)))
        ]
        if (turn := next(count)) in turns:
            # Times are stored to the microsecond.
            live[ceil(now * 1e6) / 1e6] = shown(collector.store, f"window={window_s}")
        if turn % 50 == 0:
            recorders[0].flush()

    with ExitStack() as stack, patch.object(Collector, "evaluate", evaluate_and_look):
        return play(), live


def assert_the_same_later(play, turns, window_s, folder):
    store, live = watched(play, turns, window_s, folder)
    recording = open_history(folder)
    assert live
    for at, expected in live.items():
        then = f"window={window_s}&end={at!r}&at="
        snapshot = unpack(pack(recording, at - window_s, nextafter(at, inf)), "a.html")
        assert shown(recording, then) == expected
        assert shown(snapshot, f"window={window_s}&at=") == expected
        if at > store.now() - FINE_FOR_S:
            assert shown(store, then) == expected


@pytest.mark.parametrize(
    ("session", "turns", "window_s"), [("pool", {60, 131}, 120), ("main", {217, 544}, 300)]
)
def test_every_view_of_a_drill_is_later_what_it_was_live(tmp_path, session, turns, window_s):
    play = Recording.load(FOLDER / f"{session}.json.xz").play
    assert_the_same_later(play, turns, window_s, tmp_path)


@pytest.mark.parametrize("scenario", ["cache-thrash", "default", "unreachable"])
def test_so_are_the_cache_and_the_callers_of_a_fleet(tmp_path, scenario):
    def play():
        return simulated(150, servers=2, ranks=2, scenario=scenario, release="0.5.20", incident_at_s=80).store

    assert_the_same_later(play, {70, 127}, 60, tmp_path)
