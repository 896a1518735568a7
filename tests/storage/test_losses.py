"""What is kept of a server that has left, and what is said when recorded data is damaged or lost."""

from math import inf

import pytest

import sglscope
from sglscope.model.catalog import LOADS
from sglscope.storage.recording.recorder import Recorder
from tests.drills.tuning import recorded
from tests.support.forked import run
from tests.support.waiting import wait_for


def test_a_server_that_has_left_keeps_only_its_minutes_after_the_retention(worker, collect):
    collector = collect(worker().url, retention_s=120)
    store, (name,) = collector.store, collector.writers
    wait_for(lambda: store.latest(name, LOADS))
    collector.watch([])
    wait_for(lambda: store.target(name).state == "departed")
    collector.evaluate(store.now() + 60)
    assert store.raw_start(name, LOADS) < inf
    collector.evaluate(store.now() + 180)
    assert store.raw_start(name, LOADS) == inf
    assert len(store.minutes(name, LOADS, ["num_running_reqs_max"]))


@pytest.mark.outside
def test_a_snapshot_of_a_damaged_recording_names_each_file_in_the_terminal_and_the_report(tmp_path):
    Recorder(recorded("records").play(), folder := tmp_path / "rec", 1 << 30, 1e9).close()
    cut, altered, *_ = sorted((folder / "samples/loads").iterdir())
    cut.write_bytes(cut.read_bytes()[:2000])
    altered.write_bytes(altered.read_bytes()[:40] + b"altered" + altered.read_bytes()[47:])
    done = run("snapshot", folder, "-o", path := tmp_path / "a.html")
    for text in (done.stderr, path.read_text(), str(sglscope.read(path).status()["problems"])):
        assert (cut.name in text, altered.name in text) == (True, True)


def test_a_recorder_that_ends_while_writes_fail_says_what_is_lost(tmp_path, caplog):
    store = recorded("2-slots").play()
    (tmp_path / "file").touch()
    recorder = Recorder(store, tmp_path / "file" / "rec", 1 << 30, 1e9)
    recorder.flush()
    later = store.now() + 30
    store.clock = lambda: later
    recorder.close()
    assert caplog.messages[-1].endswith("so its last 30 s are lost.")
