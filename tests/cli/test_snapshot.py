import signal
import socket
import subprocess
import sys

import pytest

from sglscope.dashboard.app import incidents
from sglscope.model.records import Finding
from sglscope.sources.files import open_history
from tests.support.faults import healthy
from tests.support.playing import simulated
from tests.support.processes import COMMAND
from tests.support.recordings import DATA
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.slow


def times(path):
    history = open_history(path)
    return history.series(history.targets()[0].name, ["num_running_reqs"]).times


def test_live_servers_are_watched_and_their_key_stays_out(cli, tmp_path):
    path = tmp_path / "é x.html"
    with ScriptedServer({"/v1/loads": healthy()}) as server:
        flags = ("--for", "1s", "--interval", "0.1", "--api-key", "hunter2", "--note", "<b>why</b>")
        code, out, _ = cli("snapshot", server.url, "-o", path, *flags)
    assert (code, out.startswith(f"Wrote {path} ")) == (0, True)
    assert len(times(path)) > 0
    assert open_history(path).origin.note == "<b>why</b>"
    assert "hunter2" not in path.read_text()


@pytest.mark.outside
def test_ctrl_c_writes_what_was_gathered(tmp_path):
    with ScriptedServer({"/v1/loads": healthy()}) as server:
        command = [*COMMAND, "snapshot", server.url, "--for", "1h", "--interval", "0.1", "-o", "x.html"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
            try:
                wait_patiently(lambda: server.calls("/v1/loads") > 5)
            finally:
                process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert len(times(tmp_path / "x.html")) >= 5


@pytest.mark.parametrize("name", ["snapshot-v1.html", "recording-v1"])
@pytest.mark.usefixtures("data_only")
def test_the_end_of_a_file_can_be_taken_without_its_hosts(cli, tmp_path, name):
    source, path = DATA / "formats" / name, tmp_path / "x.html"
    whole = times(source)
    last = open_history(source).now() - (whole[0] + whole[1]) / 2
    assert cli("snapshot", source, "--last", f"{last:.3f}", "--redact", "-o", path).code == 0
    assert list(times(path)) == list(whole[1:])
    before, after = ({target.url for target in open_history(each).targets()} for each in (source, path))
    assert not before & after


@pytest.mark.usefixtures("data_only")
def test_a_snapshot_of_a_file_keeps_its_note(cli, tmp_path):
    first, second = tmp_path / "first.html", tmp_path / "second.html"
    cli("snapshot", DATA / "formats" / "recording-v1", "--note", "why", "-o", first)
    cli("snapshot", first, "-o", second)
    assert open_history(second).origin.note == "why"


class Night:
    """A store whose findings and clock a test moves, with automatic snapshots."""

    def __init__(self, folder):
        self.store, self._folder = simulated(5, servers=1, ranks=1).store, folder
        self._began = self.store.now()
        self._snapshots = incidents.IncidentSnapshots(self.store, folder)

    def at(self, seconds, severity=None):
        """The snapshots that there are, once a finding of that severity has begun at that time."""
        now, name = self._began + seconds, self.store.targets()[0].name
        self.store.clock = lambda: now
        if severity:
            finding = Finding(name, "rank-silent", severity, (0,), now, f"Hung at {seconds}.", "Restart.")
            self.store.put_rows(Finding, name, [finding])
        self._snapshots.check()
        return sorted(self._folder.glob("auto-*"))


@pytest.mark.usefixtures("data_only")
def test_an_incident_is_saved_at_once_and_once_more_later(tmp_path):
    night = Night(tmp_path / "new")
    assert night.at(0, "warning") == []
    (path,) = night.at(1, "critical")
    first = open_history(path)
    assert "Hung at 1." in first.origin.note
    for seconds in (1 + incidents.AFTER_S, 1000):
        assert night.at(seconds) == [path]
        assert open_history(path).now() == pytest.approx(first.now() + incidents.AFTER_S)


@pytest.mark.usefixtures("data_only")
def test_a_finding_soon_after_joins_the_file_and_a_later_one_gets_its_own(tmp_path):
    def told(paths):
        return [open_history(path).origin.note.splitlines()[1:] for path in paths]

    night = Night(tmp_path)
    night.at(0, "critical")
    assert told(night.at(2, "critical")) == [["Hung at 0."]]
    assert told(night.at(incidents.AT_MOST_EVERY_S)) == [["Hung at 0.", "Hung at 2."]]
    joined = ["Hung at 0.", "Hung at 2.", "Hung at 200."]
    assert told(night.at(200, "critical")) == [joined]
    assert told(night.at(incidents.NEW_FILE_AFTER_S, "critical")) == [joined, ["Hung at 600."]]


@pytest.mark.parametrize(("size", "kept"), [(1, incidents.MOST_FILES), (incidents.MOST_BYTES // 3, 3)])
@pytest.mark.usefixtures("data_only")
def test_the_oldest_of_our_own_files_make_room(tmp_path, size, kept):
    (tmp_path / "mine.html").touch()
    old = [tmp_path / f"auto-sglscope-20000101-{number:06}.html" for number in range(60)]
    for path in old:
        with path.open("wb") as sparse:
            sparse.truncate(size)
    assert Night(tmp_path).at(0, "critical")[:-1] == old[1 - kept :]
    assert (tmp_path / "mine.html").exists()


@pytest.mark.usefixtures("data_only")
def test_a_folder_that_has_gone_is_a_problem_on_the_page(tmp_path):
    night = Night(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    night.at(0, "critical")
    assert "An automatic snapshot was not saved" in night.store.origin.problems[0]


@pytest.mark.outside
def test_a_service_user_needs_no_home(tmp_path):
    """As under systemd's DynamicUser."""
    unknown_user = "import os, pwd; os.environ.pop('HOME', None); pwd.getpwuid = {}.__getitem__"
    program = f"{unknown_user}; from sglscope.cli import main; main()"
    arguments = ("snapshot", DATA / "formats" / "recording-v1", "-o", tmp_path / "out.html")
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert len(times(tmp_path / "out.html"))


def test_a_name_that_is_neither_a_folder_nor_a_host_is_refused_at_once(cli, tmp_path, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("no_proxy", "*")
    code, _, error = cli("snapshot", "rec", "--for", "1h", "-o", path := tmp_path / "x.html")
    assert (code, path.exists()) == (2, False)
    assert "There is no file or folder named rec" in error
