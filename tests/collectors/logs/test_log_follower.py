import gzip
import os
import shutil
import sys
import threading
from datetime import UTC

import psutil
import pytest

from sglscope.collectors.logs import follower as logs
from sglscope.collectors.logs.follower import LogFollower
from sglscope.deprecations.table import ROUTES
from sglscope.model.messages import message
from tests.collectors.logs.log_forms import access
from tests.support.waiting import wait_for

PREAMBLE = "UserWarning: every run begins with the same words\n" * 40


def lines(*numbers):
    """Call number n comes from 10.0.0.n, n seconds after noon."""
    return "".join(access(caller=f"10.0.0.{n}", clock=f"12:00:{n:02}") for n in numbers)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


class PresentReader(LogFollower):
    def __init__(self, pattern):
        super().__init__(str(pattern), ROUTES, self._note, UTC)
        self.backlog, self.live = [], []

    def _note(self, calls, backlog):
        (self.backlog if backlog else self.live).extend(int(call.caller.split(".")[-1]) for call in calls)

    def until(self, number):
        """The live calls, once the given one has come."""
        wait_for(lambda: number in self.live)
        return self.live


@pytest.fixture
def follow(monkeypatch):
    monkeypatch.setattr(logs, "POLL_INTERVAL_S", 0.01)
    followers = []

    def start(pattern):
        followers.append(follower := PresentReader(pattern))
        follower.start()
        wait_for(lambda: follower.status().caught_up)
        return follower

    yield start
    for follower in followers:
        follower.close()


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "server.log"
    path.write_text(PREAMBLE + lines(1, 2))
    return path


@pytest.fixture
def stdin(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as reading, os.fdopen(writer, "wb", buffering=0) as writing:
        monkeypatch.setattr(sys, "stdin", reading)
        yield writing


def test_what_the_file_holds_is_backlog_and_the_rest_is_live(follow, log):
    follower = follow(log)
    append(log, lines(3))
    assert (follower.backlog, follower.until(3)) == ([1, 2], [3])
    assert follower.status() == logs.LogStatus(str(log), True, True, None)


def test_backlog_comes_oldest_first_whatever_the_names_and_dates(follow, tmp_path):
    (tmp_path / "server.log").write_text(lines(5))
    (tmp_path / "server.log.10.gz").write_bytes(gzip.compress(lines(1, 2).encode()))
    (tmp_path / "server.log.9").write_text(lines(3, 4).rstrip())
    assert follow(tmp_path / "server.log*").backlog == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("cut", [30, 66, -3, -1])
def test_a_line_written_in_two_halves_counts_once(follow, log, cut):
    append(log, lines(3)[:cut])
    follower = follow(log)
    append(log, lines(3)[cut:] + lines(4))
    follower.until(4)
    assert follower.backlog + follower.live == [1, 2, 3, 4]


@pytest.mark.parametrize("glob", ["", "*"])
def test_after_a_rename_both_files_are_followed(follow, log, glob):
    follower = follow(f"{log}{glob}")
    rotated = log.rename(f"{log}.1")
    log.write_text(PREAMBLE + lines(3))
    follower.until(3)
    append(rotated, lines(4))
    assert follower.until(4) == [3, 4]


@pytest.mark.parametrize("new", [[3], [3, 4], [3, 4, 5]], ids=["shorter", "as long", "longer"])
def test_truncation(follow, log, new):
    follower = follow(log)
    log.write_text(PREAMBLE + lines(*new))
    assert follower.until(new[-1]) == new


def test_truncation_under_a_writer_that_keeps_its_place(follow, log):
    follower = follow(log)
    with log.open("r+") as writer:
        writer.seek(0, os.SEEK_END)
        os.truncate(log, 0)
        writer.write(lines(3))
    assert follower.until(3) == [3]


@pytest.mark.parametrize("copy", ["server.log.1", "server-20261225.log"])
def test_copytruncate_gives_only_the_calls_that_were_missed(follow, log, copy):
    follower = follow(log.with_name("server*"))
    append(shutil.copy(log, log.with_name(copy)), lines(3))
    log.write_text(lines(4))
    follower.until(3)
    assert sorted(follower.until(4)) == [3, 4]


def test_a_rotated_file_that_is_then_compressed_is_not_counted_again(follow, log):
    follower = follow(f"{log}*")
    rotated = log.rename(f"{log}.1")
    log.with_name("server.log.1.gz").write_bytes(gzip.compress(rotated.read_bytes()))
    rotated.unlink()
    log.write_text(lines(3))
    follower.until(3)
    append(log, lines(4))
    assert follower.until(4) == [3, 4]


def test_a_log_that_is_fetched_again_gives_only_its_new_calls(follow, log):
    follower = follow(log)
    fetched = log.with_name("fetched")
    fetched.write_text(log.read_text() + lines(3))
    fetched.replace(log)
    assert follower.until(3) == [3]


def test_a_successor_that_begins_alike_within_the_second_is_a_new_log(follow, log):
    log.write_text(lines(1, 1, 1))
    follower = follow(log)
    log.write_text(lines(1, 2))
    assert follower.until(2) == [1, 2]


def test_two_servers_may_log_the_same(follow, tmp_path):
    for name in ("gpu-1.log", "gpu-2.log"):
        (tmp_path / name).write_text(lines(1, 2))
    assert follow(tmp_path / "*.log").backlog == [1, 2, 1, 2]


@pytest.mark.parametrize("pattern", ["late/server.log", "*/*.log"])
def test_a_file_that_appears_later(follow, tmp_path, pattern):
    follower = follow(tmp_path / pattern)
    assert "no such file" in str(follower.status().problem)
    (tmp_path / "late").mkdir()
    (tmp_path / "late/server.log").write_text(lines(1))
    assert follower.until(1) == [1]
    assert follower.status().problem is None


def test_a_file_that_was_rotated_away_is_let_go(follow, log, monkeypatch):
    def is_open():
        return any(file.path.startswith(str(log)) for file in psutil.Process().open_files())

    monkeypatch.setattr(logs, "LINGER_S", 0)
    follow(log)
    assert is_open()
    log.rename(f"{log}.1")
    wait_for(lambda: not is_open())


def test_an_unreadable_file_is_a_problem_that_stops_no_other(follow, log):
    log.with_name("server.log.1.zip").write_bytes(b"PK\x03\x04\x14\x00")
    follower = follow(f"{log}*")
    append(log, lines(3))
    assert follower.until(3) == [3]
    assert "unzip" in str(follower.status().problem)


def test_a_file_that_is_still_being_compressed_gives_each_call_once(follow, tmp_path):
    packed = gzip.compress(lines(1, 2, 3, 4).encode(), compresslevel=0)
    (path := tmp_path / "server.log.1.gz").write_bytes(packed[:-100])
    follower = follow(path)
    with path.open("ab") as file:
        file.write(packed[-100:])
    follower.until(4)
    assert follower.backlog + follower.live == [1, 2, 3, 4]


def test_a_directory_is_a_problem(follow, tmp_path):
    assert "is a directory" in str(follow(tmp_path).status().problem)


def test_too_many_files_are_a_problem_and_the_newest_are_read(follow, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_FOLLOWED_FILES", 2)
    for number in (1, 2, 3):
        (tmp_path / f"{number}.log").write_text(lines(number))
        os.utime(tmp_path / f"{number}.log", (number, number))
    follower = follow(tmp_path / "*.log")
    assert follower.backlog == [2, 3]
    assert "matches 3 files" in str(follower.status().problem)


def test_a_log_without_access_lines_says_so(follow, log):
    log.write_text(PREAMBLE)
    follower = follow(log)
    assert not follower.status().saw_access_line
    append(log, access("/generate"))
    wait_for(lambda: follower.status().saw_access_line)


def test_a_named_pipe_whose_writers_come_and_go(follow, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    follower = follow(pipe)
    pipe.write_text(lines(1).rstrip())
    follower.until(1)
    pipe.write_text(lines(2))
    assert follower.until(2) == [1, 2]
    assert follower.status().problem is None


def test_standard_input_from_its_history_to_its_end(follow, stdin):
    stdin.write(lines(1, 2).encode())
    follower = follow("-")
    stdin.write(lines(3).encode())
    assert (follower.backlog, follower.until(3)) == ([1, 2], [3])
    stdin.close()
    assert "has ended" in str(wait_for(lambda: follower.status().problem))


def test_closing_does_not_wait_for_a_silent_writer(follow, stdin):
    follow("-").close()
    assert "sglscope log -" not in [thread.name for thread in threading.enumerate()]


def test_a_failure_is_shown_and_following_goes_on(log):
    delivered = []

    def fail_once(calls, backlog):
        delivered.extend(call.caller for call in calls)
        return 1 / (len(delivered) - len(calls))

    follower = LogFollower(str(log), ROUTES, fail_once)
    follower.start()
    assert "ZeroDivisionError" in str(wait_for(lambda: follower.status().problem))
    append(log, lines(59))
    wait_for(lambda: "10.0.0.59" in delivered)
    assert len(delivered) == len(set(delivered))
    follower.close()


def test_a_problem_is_a_code_that_names_its_path(follow, tmp_path):
    problem = follow(tmp_path / "none.log").status().problem
    assert problem == message("log-missing", path=str(tmp_path / "none.log"))
    assert str(problem) == f"Cannot read {tmp_path}/none.log: there is no such file. Check the path."
