"""The log of real SGLang 1.0.1, which runs from 04:24:45 to 04:27:42."""

import re

import pytest

import sglscope
from tests.support.forked import serving
from tests.support.recordings import Recording


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "server.log"
    path.write_bytes(Recording("1.0.1").bytes("server.log"))
    return path


@pytest.mark.slow
def test_status_of_a_file_is_that_of_its_end_and_points_to_a_worse_time(cli, log):
    said = cli("status", log, "--tz", "+02:00").out
    assert said.startswith("server.log at 2026-12-25 04:27:42 UTC+02:00.")
    rule, time = re.search(r"worse before \((.*?)\): see --to '(.*?)'", said).groups()
    then = cli("status", log, "--tz", "+02:00", "--to", time, "--json").json
    assert then["time"] == time.replace(" 04", "T02") + "Z"
    assert rule in [finding["rule"] for finding in then["findings"]]


def test_the_zone_of_logs_overrides_the_readers(cli, log):
    said = cli("status", log, "--tz", "+02:00", "--log-timezone", "UTC").out
    assert said.startswith("server.log at 2026-12-25 06:27:42 UTC+02:00.")


def test_callers_counts_only_the_calls_in_the_range(cli, log):
    def calls(*flags):
        return sum(
            row["calls"] for row in cli("callers", log, "--tz", "UTC", "--json", *flags).json["legacy"]
        )

    early, late = calls("--to", "04:25:59.5"), calls("--from", "04:25:59.5")
    assert 0 < early < early + late == calls()
    assert "Last seen (Asia/Tokyo)" in cli("callers", log, "--tz", "asia/tokyo").out


@pytest.mark.outside
def test_a_snapshot_takes_a_range_from_a_file_and_from_a_running_sglscope(cli, log, tmp_path):
    path, flags = tmp_path / "part.html", ("--tz", "Asia/Tokyo", "--from", "04:26", "--to", "-30s")
    with serving("serve", log, "--log-timezone", "Asia/Tokyo") as server:
        for source in (log, server.url):
            assert cli("snapshot", source, *flags, "-o", path).code == 0
            assert "2026-12-25 04:26:00 to 04:27:12 Asia/Tokyo" in path.read_text()
            assert "19:26:00 to 19:27:12 UTC" in repr(sglscope.read(path))
            path.unlink()
        assert "The data covers" in cli("snapshot", server.url, "--from", "soon", "-o", path).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("serve", "LOG", "--port", "0", "--from", "soon"), "'soon' is not a time.*covers 2026-12-25"),
        (("callers", "LOG", "--from", "2027-01-01"), "no data after 2027-01-01.*covers 2026-12-25"),
        (("status", "LOG", "--tz", "Paris"), "'Paris' is not a time zone"),
        (("status", "LOG", "--for", "5s"), "--for is for watching servers"),
        (("status", "127.0.0.1:1", "--to", "02:10"), "need a past"),
        (("snapshot", "LOG", "--from", "-1m", "--last", "1m", "-o", "x.html"), "either --last or --from"),
    ],
)
def test_bad_usage_is_named(cli, log, arguments, words):
    outcome = cli(*(log if each == "LOG" else each for each in arguments))
    assert outcome.code == 2
    assert re.search(words, outcome.err)
