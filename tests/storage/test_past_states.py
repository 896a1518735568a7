"""How finely the past of targets and tables is remembered."""

from sglscope.common import limits
from sglscope.model.records import Caller, CannotTell, Event
from sglscope.sources.files import open_history
from tests.storage.stores import T0, Harness, recorder_of, repacked
from tests.support.recordings import DATA


def call(store, calls):
    store.put_rows(Caller, "a", [Caller("a", "/get_load", "10.0.0.9", calls, "broken")])


def calls_at(history, second):
    return sum(row.calls for row in history.table(Caller, at=T0 + second))


def test_figures_are_never_from_later_and_at_most_one_step_old():
    store = Harness()
    for second in range(1, 3000):
        store.time = T0 + second
        call(store, second)
    for second in range(1, 3000):
        assert second - (10 if second > 2100 else 300) <= calls_at(store, second) <= second


def test_the_last_figure_before_a_quiet_time_stands_through_it():
    store = Harness()
    for second in (1, 2, 3, 5000, 5400):
        store.time = T0 + second
        call(store, second)
    assert calls_at(store, 4000) == 3


def test_a_target_that_flaps_has_a_bounded_past(monkeypatch):
    monkeypatch.setattr(limits, "STATES", 8)
    store = Harness()
    for second in range(1, 100):
        store.time = T0 + second
        store.update_target("a", version=str(second))
    remembered = [info.version for second in range(100) for info in store.targets(T0 + second)]
    assert remembered[-3:] == ["97", "98", "99"]
    assert len(remembered) <= 9


def test_a_table_that_was_empty_for_a_while_is_so_in_a_merged_file(tmp_path):
    store, row = Harness(), CannotTell("a", "backlog", "samples")
    recorder = recorder_of(store, tmp_path)
    for flush in range(25):
        store.tick(5).put_rows(CannotTell, "a", [] if flush % 2 else [row])
        recorder.flush()
    recorder.close()
    assert len(list((tmp_path / "tables/cannot_tell").iterdir())) < 10
    recording = open_history(tmp_path)
    assert [len(recording.table(CannotTell, at=T0 + 6 + 5 * flush)) for flush in range(24)] == [1, 0] * 12
    assert recording.origin.problems == ()


def test_the_past_of_an_earlier_run_comes_back_after_a_restart(tmp_path):
    first = Harness()
    first.update_target("a", version="0.5.20")
    recorder = recorder_of(first, tmp_path)
    for _ in range(8):
        call(first.tick(5), 3)
        recorder.flush()
    recorder.close()
    second = Harness(at=100)
    recorder_of(second, tmp_path).close()
    assert (second.targets(T0 + 30)[0].version, calls_at(second, 30)) == ("0.5.20", 3)
    assert (second.targets()[0].version, second.table(Caller)) == (None, [])


def test_a_snapshot_of_the_past_has_nothing_from_later():
    store = Harness().tick(30)
    call(store, 5)
    store.update_target("a", version="1.0.1")
    copy = repacked(store.tick(30), T0, T0 + 20)
    assert (copy.table(Caller), copy.targets()[0].version) == ([], None)


def test_the_tables_of_a_released_snapshot_stand_for_its_whole_range():
    snapshot = open_history(DATA / "formats" / "snapshot-v1.html")
    assert snapshot.table(Caller, at=snapshot.start()) == snapshot.table(Caller) != []


def test_a_file_opens_with_all_of_its_events(tmp_path, monkeypatch):
    store = Harness().tick()
    recorder = recorder_of(store, tmp_path)
    for number in range(30):
        store.add_event(Event(T0 + number / 100, "a", "gap", "Refused."))
    recorder.close()
    monkeypatch.setattr(limits, "EVENTS", 10)
    assert [len(copy.events()) for copy in (open_history(tmp_path), repacked(store))] == [30, 30]
