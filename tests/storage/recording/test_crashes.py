import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest

from sglscope.sources.files import open_history
from tests.storage.stores import Harness, record, seconds_in

pytestmark = pytest.mark.outside


@contextmanager
def writer(folder, mode):
    """Yields the process's lines, and then sends it SIGKILL."""
    command = [sys.executable, "-m", "tests.storage.recording.writer", folder, mode]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes) as process:
        try:
            yield map(str.strip, process.stdout)
        finally:
            process.kill()


def test_at_every_moment_up_to_a_kill_a_reader_finds_all_that_was_flushed_once(tmp_path):
    with writer(tmp_path, "run") as lines:
        for flushed in map(int, lines):
            recording = open_history(tmp_path)
            seconds = seconds_in(recording)
            assert seconds == list(range(1, max(flushed, len(seconds)) + 1))
            assert recording.origin.problems == ()
            if len(seconds) > 30:
                break
    after = seconds_in(open_history(tmp_path))
    assert after == list(range(1, max(31, len(after)) + 1))


def test_a_kill_in_the_middle_of_a_merge_leaves_no_duplicates(tmp_path):
    with writer(tmp_path, "merge") as lines:
        assert "merging" in lines
    loads = tmp_path / "samples/loads"
    assert len(list(loads.glob("*.parquet"))) == 11
    assert seconds_in(open_history(tmp_path)) == list(range(1, 11))

    (loads / ".sglscope-0123456789abcdef.tmp").write_bytes(b"PAR1 and no more")
    restarted = record(Harness(at=20), tmp_path, flushes=0)
    assert (seconds_in(restarted), restarted.origin.problems) == ([*range(1, 11), None], ())
    assert (len(list(loads.iterdir())), len(pd.read_parquet(loads))) == (2, 2 * 11)


def test_a_full_disk_is_shown_and_loses_nothing_that_is_still_in_memory(tmp_path):
    with writer(tmp_path, "full") as lines:
        before, full, still_full, after = map(json.loads, lines)
    assert (before, after, still_full) == ([], [], full)
    assert f"Recording to {tmp_path} is paused. The system reports: File too large." in full[0]
    assert seconds_in(open_history(tmp_path)) == list(range(1, 401))
    assert list(tmp_path.rglob("*.tmp")) == []
