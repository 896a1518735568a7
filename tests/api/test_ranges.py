"""The log of real SGLang 1.0.1, which runs from 04:24:45 to 04:27:42."""

import lzma
from datetime import datetime

import pandas as pd
import pytest

import sglscope
from tests.support.recordings import DATA

pytestmark = pytest.mark.slow

LOG = DATA / "recordings" / "1.0.1" / "server.log.xz"
ZONE = "Asia/Kolkata"


@pytest.fixture(scope="module")
def past():
    return sglscope.read(LOG, tz=ZONE)


def clocks(column):
    return f"{column.min():%T}", f"{column.max():%T}"


def test_times_are_typed_and_given_in_the_zone(past):
    frame = past.frame(start="04:26", end=datetime(2026, 12, 25, 4, 27))
    assert (str(frame.time.dt.tz), *clocks(frame.time)) == (ZONE, "04:26:00", "04:26:59")
    assert clocks(past.frame("10s", end="04:27").time) == ("04:26:50", "04:26:59")
    assert str(past.findings().since.dt.tz) == ZONE
    assert len(past.findings(end="04:25")) < len(past.findings())
    assert past.status()["time"] == "2026-12-24T22:57:42Z"
    times = past.plot("num_waiting_reqs", start="04:26", end="04:27").Curve.values()[0].dimension_values(0)
    assert clocks(pd.Series(times)) == ("04:26:00", "04:27:00")


def test_the_range_that_was_read_is_the_default(tmp_path):
    part = sglscope.read(LOG, start="04:26", end="04:27", tz=ZONE)
    assert clocks(part.frame().time) == ("04:26:00", "04:27:00")
    assert "04:26:00 to 04:27:00 Asia/Kolkata" in part.snapshot(tmp_path / "part.html").read_text()


def test_a_narrow_range_of_a_long_log_has_finer_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("sglscope.watching.replay.MOST_MOMENTS", 600)
    text = lzma.decompress(LOG.read_bytes()).decode()
    path = tmp_path / "server.log"
    hours = pd.date_range("2026-12-22", periods=12, freq="h")
    path.write_text("".join(text.replace("2026-12-25 04:", f"{hour:%F %H}:") for hour in hours))
    whole, part = sglscope.read(path, tz="UTC"), sglscope.read(path, start="07:26", end="07:27", tz="UTC")
    assert whole.frame(start="07:26", end="07:27").time.nunique() <= 12
    assert part.frame().time.nunique() == 61


def test_a_note_on_a_file_goes_into_its_snapshot(tmp_path, data_only):
    past = sglscope.read(LOG, tz=ZONE)
    past.note("Raised the cap", "04:26:30")
    past.note("All clear")
    events = sglscope.read(past.snapshot(tmp_path / "noted.html"), tz=ZONE).events().query("kind == 'note'")
    assert [(f"{row.time:%T}", row.message) for row in events.itertuples()] == [
        ("04:26:30", "Raised the cap"),
        ("04:27:42", "All clear"),
    ]


def test_changes_show_the_queue_of_the_first_burst(real):
    burst = real.findings().query("rule == 'kv-exhausted'").iloc[0]
    queue = real.changes(burst.since, burst.until).set_index("metric").loc["num_waiting_reqs"]
    assert (queue.before, queue.during >= 10) == (0, True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda past: past.frame("5m", start="04:26"), "either last or start"),
        (lambda past: past.events(start="04:27", end="04:26"), "must end after it starts.*The data covers"),
        (lambda past: past.note("x", "09:00"), "no data at 2026-12-25 09:00:00"),
        (lambda past: past.changes("04:00", "04:26"), "too little data before"),
        (lambda _: sglscope.read(LOG, tz="Mars/Olympus"), "not a time zone"),
        (lambda _: sglscope.read(LOG, start="2026-12-25 04:30", tz="UTC"), "covers 2026-12-25 04:24:4"),
    ],
)
def test_bad_input_is_named(past, call, words):
    with pytest.raises(sglscope.InputError, match=words):
        call(past)
