"""Old files are thinned, and a live store reaches back into them."""

import shutil
from math import inf

import numpy as np
import pandas as pd
import pytest

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.model.catalog import LOADS
from sglscope.model.records import Service
from sglscope.server.report import Report
from sglscope.sources.files import open_history
from sglscope.storage.history import Steps
from sglscope.storage.notes import add_note
from sglscope.storage.recording.history import RecordedHistory
from sglscope.storage.recording.recorder import Recorder
from tests.storage.recording.test_crashes import writer
from tests.storage.stores import T0, Harness, minute_frame, record, recorder_of, repacked, seconds_in
from tests.support.recordings import DATA
from tests.watching.test_requests import recorded

pytestmark = pytest.mark.slow

HOUR = 3600
FOUND_AT = 1500


def hours(store, recorder, count):
    """Polls every 10 s. `a` has a finding for a moment, and is idle for another."""
    for _ in range(6 * count):
        for _ in range(60):
            store.tick(step_s=10)
            if store.time == T0 + FOUND_AT:
                store.find("rank-silent")
        state = "idle" if store.time == T0 + HOUR else "ok"
        store.put_rows(Service, "a", [Service("a", state, requests=round(store.time - T0))])
        recorder.flush()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Three hours of two servers at full detail, and the store that had them."""
    store, folder = Harness("ab", raw_s=inf), tmp_path_factory.mktemp("whole")
    hours(store, recorder := recorder_of(store, folder), 3)
    recorder.close()
    return store, folder


def thin(folder, at, flushes=1, **options):
    recorder = recorder_of(Harness("ab", at=at), folder, **options)
    for _ in range(flushes):
        recorder.flush()
    recorder.close()
    return open_history(folder)


@pytest.fixture(scope="module")
def thinned(whole, tmp_path_factory):
    folder = shutil.copytree(whole[1], tmp_path_factory.mktemp("thin") / "rec")
    return thin(folder, 10 * HOUR, flushes=8, detail_s=HOUR), folder


def peaks(history, steps):
    return history.fleet_series(("num_running_reqs",), steps, {"a": (0,), "b": (0,)}).values[0]


def test_old_samples_stay_only_around_an_incident_and_where_no_minute_sums_them_up(whole, thinned):
    recording, folder = thinned
    # The finding lasted until the recorder stopped.
    around = [*range(FOUND_AT - 600, FOUND_AT + 600, 10), *range(3 * HOUR - 590, 3 * HOUR, 10)]
    assert (seconds_in(recording), seconds_in(recording, "b")) == ([*around, 3 * HOUR], [3 * HOUR])
    pd.testing.assert_frame_equal(
        minute_frame(recording), minute_frame(whole[0]), check_exact=False, rtol=1e-3
    )
    assert recording.events()[0] == whole[0].events()[0]
    assert len(pd.read_parquet(folder / "samples/loads")) == 2 * (len(around) + 2)
    assert len(list((folder / "minutes/loads").iterdir())) == 1


def test_a_chart_of_a_thinned_time_has_samples_where_they_were_kept_and_minutes_elsewhere(thinned):
    at_edge = peaks(thinned[0], Steps(10, int(T0 + 840) // 10, int(T0 + 950) // 10))
    assert at_edge[:, 0].tolist() == [890] * 6 + list(range(900, 960, 10))
    assert at_edge[:, 1].tolist() == [890] * 6 + [950] * 6
    then = thinned[0].fleet_sample(LOADS, T0 + 2 * HOUR + 30, {"b": (0,)})
    assert then["num_running_reqs"].tolist() == pytest.approx([2 * HOUR + 25], rel=1e-3)


def test_a_state_that_lasted_a_moment_is_kept(thinned):
    states = [thinned[0].table(Service, at=T0 + at)[0].state for at in (HOUR - 1, HOUR + 1, HOUR + 601)]
    assert states == ["ok", "idle", "ok"]


def test_a_folder_that_is_too_large_is_thinned_before_anything_is_deleted(whole, tmp_path):
    folder = shutil.copytree(whole[1], tmp_path / "rec")
    size = sum(path.stat().st_size for path in folder.rglob("*.parquet"))
    recording = thin(folder, 3 * HOUR + 1, max_bytes=size * 2 // 3)
    assert sum(path.stat().st_size for path in folder.rglob("*.parquet")) <= size * 2 // 3
    assert len(recording.minutes("b", LOADS, ["num_running_reqs_max"])) >= 180


def test_the_totals_of_a_real_server_are_the_same_after_thinning(tmp_path):
    store = recorded("records").play()
    Recorder(store, tmp_path, 1 << 30, 1e9).close()
    before = open_history(tmp_path)
    span, end = (before.start(), before.now()), store.now()
    totals = Report(before, *span).as_dict()["totals"]
    store.clock = lambda: end + 2 * HOUR
    recorder = Recorder(store, tmp_path, 1 << 30, 1e9, HOUR)
    for _ in range(6):
        recorder.flush()
    recorder.close()
    assert all("_thin" in path.name for path in tmp_path.glob("samples/*/*"))
    assert Report(open_history(tmp_path), *span).as_dict()["totals"] == totals


@pytest.mark.outside
def test_a_kill_at_any_point_of_the_thinning_loses_nothing(tmp_path):
    store, original = Harness("ab", raw_s=inf), tmp_path / "original"
    recorder = recorder_of(store, original)
    for number in range(3):
        store.tick(60, step_s=10)
        if not number:
            store.find("rank-silent")
        recorder.flush()
    recorder.close()
    with writer(original, "thin") as lines:
        copies = list(iter(lambda: next(lines), "done"))
    assert len(copies) > 15
    kept, minutes = set(range(10, 1200, 10)), store.minutes("a", LOADS, LOADS.minute_names)
    for folder in copies:
        for history in (open_history(folder), thin(tmp_path / folder, 10 * HOUR, detail_s=HOUR)):
            seconds = seconds_in(history)
            assert kept <= set(seconds)
            assert (len(set(seconds)), history.origin.problems) == (len(seconds), ())
            for name in "ab":  # Both servers had the same figures.
                found = history.minutes(name, LOADS, LOADS.minute_names)
                assert np.array_equal(found.times, minutes.times)
                np.testing.assert_allclose(found.values, minutes.values, rtol=1e-3)
        assert not pd.read_parquet(f"{folder}/minutes/loads").duplicated().any()


def test_a_recording_of_version_1_is_continued_and_thinned(tmp_path):
    folder = shutil.copytree(DATA / "formats" / "recording-v1", tmp_path / "rec")
    old = open_history(folder)
    record(Harness(at=5 * HOUR), folder, flushes=3, detail_s=HOUR)
    new = open_history(folder)
    assert any("_thin" in path.name for path in folder.glob("samples/loads/*"))
    for read in (old.series, new.series):
        assert np.nanmax(read("a", ["token_usage"]).values) == 0.8906
    assert (new.events()[0], new.origin.problems, seconds_in(new)[-1]) == (old.events()[0], (), 5 * HOUR + 15)


def test_a_live_store_reaches_back_into_its_recording(whole, tmp_path):
    store = Harness("ab", raw_s=600, minutes_s=1800)
    history, recorder = RecordedHistory(store, tmp_path), recorder_of(store, tmp_path, detail_s=HOUR)
    hours(store, recorder, 3)
    add_note(history, "It began here.", T0 + 100)
    store.find("backlog")
    recorder.close()
    assert store.start() > T0 + HOUR
    assert history.start() == T0 + 10
    steps = Steps.covering(T0, T0 + 3 * HOUR, 60)
    assert np.array_equal(peaks(history, steps), peaks(whole[0], steps))
    assert [event.kind for event in history.events()] == ["note", "finding", "finding"]
    assert history.table(Service, at=T0 + HOUR + 1)[0].state == "idle"
    assert history.latest("a", LOADS, T0 + FOUND_AT)["num_running_reqs"][0] == FOUND_AT


def test_a_long_snapshot_is_thinned_and_keeps_its_incident_and_its_end(whole, monkeypatch):
    monkeypatch.setattr(limits, "SNAPSHOT_SAMPLES", 1000)
    monkeypatch.setattr(limits, "THINNED_SNAPSHOT_SAMPLES", 720)
    snapshot = repacked(whole[0])
    assert snapshot.thinned_before == pytest.approx(T0 + 3 * HOUR - 600)
    assert {FOUND_AT - 20, FOUND_AT, 3 * HOUR} <= set(seconds_in(snapshot))
    assert len(seconds_in(snapshot)) < 200
    steps = Steps.covering(T0, T0 + 3 * HOUR, 60)
    assert np.array_equal(peaks(snapshot, steps), peaks(whole[0], steps))
    monkeypatch.setattr(limits, "SNAPSHOT_MINUTES", 100)
    with pytest.raises(InputError, match="minutes of all ranks, and the limit is 100"):
        repacked(whole[0])
