from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.diagnosis.rules import describe
from sglscope.model.notes import note_id
from sglscope.server.exporter import render
from sglscope.sources.files import open_history
from sglscope.storage.notes import add_note, remove_note
from sglscope.storage.prometheus.api import Result, RowDecoder
from sglscope.storage.prometheus.present import EventLog
from sglscope.storage.recording.history import RecordedHistory
from sglscope.storage.snapshot.archive import pack, pack_update
from sglscope.storage.snapshot.redaction import Redactor
from sglscope.storage.snapshot.unpacking import unpack
from tests.storage.stores import T0, Harness, record, recorder_of


@pytest.fixture
def store():
    store = Harness(["gpu-a"]).tick(900)
    add_note(store, 'Drained gpu-a\n for "10.1.2.3"', T0 + 5)
    add_note(store, "Cap 64", T0 + 5, "gpu-a")
    return store


NOTES = [("", 'Drained gpu-a for "10.1.2.3"'), ("gpu-a", "Cap 64")]


def notes(events):
    return sorted((event.target, event.message) for event in events if event.kind == "note")


def test_notes_are_recorded_and_come_back_after_a_restart(store, tmp_path):
    record(store, tmp_path, flushes=1)
    assert notes(open_history(tmp_path).events()) == NOTES
    assert notes(record(Harness(["gpu-a"], at=1000), tmp_path, flushes=1).events()) == NOTES


def test_a_snapshot_has_them_and_redacts_them(store):
    assert notes(unpack(pack(store, T0, store.now()), "").events()) == NOTES
    redacted = unpack(pack(store, T0, store.now(), redactor=Redactor(store, describe)), "")
    assert notes(redacted.events()) == [("", 'Drained server-1 for "host-1"'), ("server-1", "Cap 64")]


def test_the_exporter_has_even_those_that_are_dated_back_and_they_can_be_read_back(store):
    points = [
        point for each in text_string_to_metric_families(render(store).decode()) for point in each.samples
    ]
    log = EventLog(describe)
    log.publish(
        RowDecoder(Result({"__name__": p.name, **p.labels}, value=(store.now(), p.value)) for p in points)
    )
    assert notes(log.events) == NOTES


@pytest.mark.parametrize(
    ("text", "target", "words"),
    [
        (" \n", None, "needs some text"),
        ("x" * 501, None, "limit of 500"),
        ("x", "gpu_a", "Did you mean gpu-a"),
    ],
)
def test_a_bad_note_is_refused(store, text, target, words):
    with pytest.raises(InputError, match=words):
        add_note(store, text, T0, target)


def test_their_number_is_limited_and_a_repeat_is_not_a_new_one(store, monkeypatch):
    monkeypatch.setattr(limits, "NOTES", 2)
    add_note(store, "Cap 64", T0 + 5, "gpu-a")
    with pytest.raises(InputError, match="2 notes already"):
        add_note(store, "One more", T0)
    assert notes(store.events()) == NOTES


def remove(history, text):
    remove_note(history, next(note_id(each) for each in history.events() if each.message == text))


def test_a_removed_note_stays_removed_in_the_recording_and_after_a_restart(store, tmp_path):
    with closing(recorder_of(store, tmp_path)) as recorder:
        recorder.flush()
        remove(store, "Cap 64")
    for history in (store, open_history(tmp_path), record(Harness(["gpu-a"], at=1000), tmp_path, flushes=1)):
        assert [(each.target, each.message) for each in history.events() if "note" in each.kind] == NOTES[:1]
    assert notes(unpack(pack(open_history(tmp_path), T0, store.now()), "").events()) == NOTES[:1]


def test_a_note_that_only_the_recording_still_has_can_be_removed(store, tmp_path):
    record(store, tmp_path, flushes=1)
    later = Harness(["gpu-a"], at=5000, minutes_s=600)
    remove(history := RecordedHistory(later, tmp_path), "Cap 64")
    assert notes(history.events()) == NOTES[:1]
    record(later, tmp_path, flushes=1)
    assert notes(RecordedHistory(Harness(["gpu-a"], at=9000), tmp_path).events()) == NOTES[:1]


def test_a_reader_that_follows_hears_of_a_removal_and_the_note_can_be_added_again(store):
    follower = unpack(pack_update(store, None), "")
    remove(store, "Cap 64")
    (removal,) = unpack(pack_update(store, store.now() - 1), "").note_removals()
    follower.add_event(removal)
    assert notes(follower.events()) == NOTES[:1]
    with pytest.raises(InputError, match="removed already"):
        remove_note(store, removal.message)
    for _ in range(2):
        add_note(store, "Cap 64", T0 + 5, "gpu-a")
    assert notes(store.events()) == NOTES
