import shutil
import time

import duckdb
import pandas as pd
import pytest

from sglscope.common.errors import InputError
from sglscope.config.settings import Settings
from sglscope.model.catalog import KV, LOADS
from sglscope.model.records import Caller, Event, Finding
from sglscope.model.requests import Request, Requests
from sglscope.sources.files import open_history
from sglscope.storage.recording.folder import MANIFEST_NAME
from sglscope.storage.recording.recorder import Recorder
from tests.storage.stores import T0, Harness, assert_same_frames, record, recorder_of, repacked, seconds_in

DAY = 86_400
CALLER = Caller("a", "/get_load", "10.0.0.9", 8, "broken")


def files_of(folder, table="samples/loads"):
    return sorted((folder / table).iterdir())


def test_pandas_and_duckdb_read_merged_and_new_files_together(tmp_path):
    store = Harness()
    store.put_rows(Caller, "a", [CALLER])
    store.find("rank-silent")
    record(store, tmp_path, flushes=13)
    rows = pd.read_parquet(tmp_path / "samples/loads")
    assert (len(rows), rows["num_running_reqs"].sum(), str(rows["time"].dt.tz)) == (130, 65 * 66, "UTC")
    assert pd.read_parquet(tmp_path / "events")["kind"].tolist() == ["finding"]
    with duckdb.connect() as sql:
        figures = "count(*), sum(num_running_reqs), count(token_usage), epoch(max(time))"
        assert sql.sql(f"SELECT {figures} FROM '{tmp_path}/samples/loads/*.parquet'").fetchall() == [
            (130, 4290, 0, T0 + 65)
        ]
        callers = sql.sql(f"SELECT caller, calls FROM '{tmp_path}/tables/callers/*.parquet'")
        assert callers.fetchall() == [("10.0.0.9", 8)]


@pytest.mark.slow
def test_small_files_are_merged_and_merged_again(tmp_path):
    store = record(Harness(), tmp_path, flushes=112, seconds=1)
    assert len(files_of(tmp_path)) == 4
    assert_same_frames(store, open_history(tmp_path), [LOADS])


def test_a_restart_brings_back_the_history_with_a_gap_between_the_runs(tmp_path):
    record(Harness("ab"), tmp_path, flushes=1, seconds=3)
    second = record(Harness("a", at=10), tmp_path, flushes=1, seconds=2)
    recording = open_history(tmp_path)
    assert seconds_in(second) == seconds_in(recording) == [1, 2, 3, None, 11, 12]
    assert [(event.time - T0, event.kind) for event in recording.events()] == [(4, "gap"), (10, "recovery")]
    assert (len(second.targets()), seconds_in(recording, "b")) == (1, [1, 2, 3])
    assert [info.state for info in recording.targets()] == ["up", "departed"]


def test_a_restart_loads_only_what_the_store_would_have_kept(tmp_path):
    record(Harness(), tmp_path, flushes=1, seconds=200)
    second = record(Harness(at=200.5, raw_s=3, minutes_s=150), tmp_path, flushes=0)
    assert seconds_in(second) == [198, 199, 200, None]
    assert second.minutes("a", LOADS, ["num_running_reqs_max"]).values[0, :, 0].tolist() == [119, 179]
    assert len(pd.read_parquet(tmp_path / "samples/loads")) == 2 * 201


def test_a_finding_that_the_last_run_left_open_is_ended_once(tmp_path):
    first = Harness()
    first.find("rank-silent")
    record(first, tmp_path, flushes=1)
    second = record(Harness(at=60), tmp_path, flushes=1)
    record(Harness(at=120), tmp_path, flushes=1)
    for history in (second, open_history(tmp_path)):
        assert [event.finding.until for event in history.events() if event.finding] == [
            None,
            pytest.approx(T0 + 5, abs=1e-3),
        ]
        assert history.table(Finding) == []


def test_an_event_that_arrives_out_of_order_is_recorded(tmp_path):
    store = Harness().tick(9)
    recorder = recorder_of(store, tmp_path)
    for at in (T0 + 8, T0 + 2):
        store.add_event(Event(at, "a", "clear", "Cache cleared"))
        recorder.flush()
    recorder.close()
    assert open_history(tmp_path).events() == store.events()


def test_the_callers_of_a_target_that_is_no_longer_watched_stay(tmp_path):
    first, second = Harness("a"), Harness("b", at=60)
    first.put_rows(Caller, "a", [CALLER])
    second.put_rows(Caller, "b", [Caller("b", "/get_load", None, 1, "broken")])
    for store in (first, second):
        record(store, tmp_path, flushes=1)
    assert open_history(tmp_path).table(Caller) == [CALLER, *second.table(Caller)]


def test_recording_goes_on_after_a_run_whose_clock_was_ahead(tmp_path):
    record(Harness(at=1000), tmp_path, flushes=1, seconds=2)
    record(Harness(), tmp_path, flushes=1, seconds=2)
    assert seconds_in(open_history(tmp_path)) == [1, 2, 1001, 1002]


def test_a_start_with_a_clock_that_is_weeks_ahead_deletes_nothing(tmp_path):
    month = {"max_age_s": 30 * DAY}
    record(Harness(), tmp_path, flushes=2, seconds=2, **month)
    for restart in (0, 60):
        record(Harness(at=50 * DAY + restart), tmp_path, flushes=2, seconds=2, **month)
    assert seconds_in(open_history(tmp_path))[:4] == [1, 2, 3, 4]


def test_a_long_pause_counts_toward_the_age_once_enough_is_recorded_after_it(tmp_path):
    record(Harness(), tmp_path, flushes=1, max_age_s=60)
    record(Harness(at=50 * DAY), tmp_path, flushes=4, seconds=20, max_age_s=60)
    assert min(filter(None, seconds_in(open_history(tmp_path)))) > 50 * DAY


def test_the_run_after_one_whose_clock_was_ahead_is_recorded_and_opened_at_its_own_time(tmp_path):
    present = int(time.time() - T0) - 100
    wrong, right = Harness("ab", at=present + 50 * DAY), Harness("a", at=present)
    wrong.find("rank-silent")
    right.put_rows(Caller, "a", [CALLER])
    for store in (wrong, right):
        store.add_requests(Requests.of([Request(store.time, "a", str(store.time), "", "ok")]))
        record(store, tmp_path, flushes=6, seconds=1, max_age_s=3000 * DAY)
    recording = open_history(tmp_path)
    assert recording.now() == right.time
    assert [(info.name, info.state) for info in recording.targets(right.time - 3)] == [("a", "up")]
    assert [(info.name, info.state) for info in recording.targets()] == [("a", "up")]
    assert (recording.table(Caller), recording.table(Finding)) == ([CALLER], [])
    assert len(recording.requests(right.time - 10, right.time)) == 1


def test_by_default_a_recording_with_room_keeps_every_poll(tmp_path):
    limits = Settings.record_max_bytes, Settings.record_max_age_s, Settings.record_detail_s
    for at in (0, 3 * DAY):
        recorder = Recorder(store := Harness(at=at), tmp_path, *limits)
        recorder.restore()
        store.tick(141)
        recorder.close()
    assert seconds_in(open_history(tmp_path))[:141] == list(range(1, 142))


def test_old_files_expire(tmp_path):
    record(Harness(), tmp_path, flushes=12, max_age_s=22)
    assert seconds_in(open_history(tmp_path)) == list(range(36, 61))


def test_the_oldest_files_go_when_the_folder_is_too_large_but_never_anothers(tmp_path):
    (tmp_path / "samples/loads").mkdir(parents=True)
    theirs = [
        tmp_path / "notes.txt",
        *(tmp_path / "samples/loads" / name for name in ("my.parquet", ".my.tmp")),
    ]
    for path in theirs:
        path.touch()
    record(Harness(), tmp_path, flushes=15, max_bytes=60_000)
    assert 40_000 < sum(path.stat().st_size for path in tmp_path.rglob("*.parquet")) <= 60_000
    seconds = seconds_in(open_history(tmp_path))
    assert seconds == list(range(seconds[0], 76))
    assert all(path.exists() for path in theirs)


def test_a_second_writer_is_told_and_takes_over_when_the_first_stops(tmp_path):
    first, second = Harness().tick(3), Harness().tick(5)
    holder, waiter = recorder_of(first, tmp_path), recorder_of(second, tmp_path)
    waiter.flush()
    assert "Another sglscope records to" in second.origin.problems[0]
    holder.close()
    waiter.close()
    assert second.origin.problems == ()
    assert sorted(pd.read_parquet(tmp_path / "samples/loads")["num_running_reqs"]) == sorted(
        [1, 2, 3, 4, 5] * 2
    )


def test_a_folder_that_is_deleted_is_written_again_from_memory(tmp_path):
    store = Harness().tick(3)
    recorder = recorder_of(store, tmp_path / "r")
    recorder.flush()
    shutil.rmtree(tmp_path / "r")
    recorder.close()
    assert seconds_in(open_history(tmp_path / "r")) == [1, 2, 3]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:30] + b"\xff" + data[31:]])
def test_a_damaged_file_is_named_and_costs_only_its_own_rows(tmp_path, damage):
    record(Harness(), tmp_path, flushes=3, seconds=1)
    victim = files_of(tmp_path)[1]
    victim.write_bytes(damage(victim.read_bytes()))
    second = record(Harness(at=4), tmp_path, flushes=12, seconds=1)
    recording = open_history(tmp_path)
    assert seconds_in(recording) == [1, 3, None, *range(5, 17)]
    for history in (second, recording):
        (problem,) = history.origin.problems
        assert f"{victim} is damaged" in problem


def test_a_damaged_manifest_is_written_anew(tmp_path):
    record(Harness(), tmp_path, flushes=1, seconds=1)
    (tmp_path / MANIFEST_NAME).write_text("{")
    with pytest.raises(InputError, match="is damaged: its manifest"):
        open_history(tmp_path)
    second = record(Harness(at=5), tmp_path, flushes=1, seconds=1)
    assert "has been written anew" in second.origin.problems[0]
    assert seconds_in(open_history(tmp_path)) == [1, None, 6]


def test_a_newer_version_is_refused_by_name_and_left_untouched(tmp_path):
    (tmp_path / MANIFEST_NAME).write_text('{"format": "sglscope-recording", "version": 7}')
    for use in (open_history, lambda folder: recorder_of(Harness(), folder)):
        with pytest.raises(InputError, match="a recording of format version 7"):
            use(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [MANIFEST_NAME]


def test_a_reader_follows_files_that_are_merged_after_it_opened(tmp_path):
    store = Harness()
    recorder = recorder_of(store, tmp_path)
    for second in range(1, 11):
        store.tick()
        recorder.flush()
        if second == 9:
            recording = open_history(tmp_path)
            assert len(recording.series("a", ["token_usage"], end=T0 + 3)) == 2
    assert len(files_of(tmp_path)) == 1
    assert (seconds_in(recording), recording.origin.problems) == (list(range(1, 10)), ())
    recorder.close()


def test_a_snapshot_can_be_cut_from_a_recording(tmp_path):
    record(Harness(), tmp_path, flushes=3)
    recording = open_history(tmp_path)
    assert (recording.raw_start("a", LOADS), recording.raw_start("a", KV)) == (T0 + 1, float("inf"))
    assert seconds_in(repacked(recording, T0 + 4, T0 + 8)) == [4, 5, 6, 7]


def test_a_server_that_is_discovered_after_a_restart_keeps_its_history(tmp_path):
    first = Harness("abc")
    first.add_event(Event(T0, "b", "clear", "Cache cleared"))
    record(first, tmp_path, flushes=1, seconds=3)
    second = Harness("a", at=10)
    recorder = recorder_of(second, tmp_path)
    recorder.flush()
    second.tick().put_target(first.target("b"))
    second.tick()
    recorder.flush()
    assert seconds_in(second, "b") == [1, 2, 3, None, 12]
    assert [event.kind for event in second.events() if event.target == "b"] == ["clear", "gap", "recovery"]
    second.tick(step_s=700)
    recorder.close()
    assert seconds_in(second, "c") == []
    assert seconds_in(open_history(tmp_path), "b") == [1, 2, 3, None, 12, 712]
    assert [event.kind for event in open_history(tmp_path).events()].count("clear") == 1
