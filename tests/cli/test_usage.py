import re
import socket

import pytest

import sglscope
from sglscope.common.errors import InputError
from sglscope.common.words import parse_duration, parse_size
from sglscope.simulation.scenarios import SCENARIOS
from tests.support.processes import run

COMMANDS = ("serve", "demo", "status", "snapshot", "callers", "scan", "collect")
SERVER = "127.0.0.1:1"


@pytest.mark.outside
def test_the_version_needs_nothing_heavy():
    done = run("--version", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, done.stdout) == (0, f"sglscope {sglscope.__version__}\n")
    assert "typer" in done.stderr
    assert not re.search(r"\| +(numpy|panel|httpx)$", done.stderr, re.MULTILINE)


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_the_terminal_and_shows_no_python(cli, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    code, out, _ = cli(command, "--help")
    assert code == 0
    assert max(map(len, out.splitlines())) <= columns
    assert not re.search(r"list\[|<=|\{|\]\.\.\.|None", out)


def test_help_lists_every_scenario(cli):
    listed = re.search(r"Scenarios: ([^.]*)\.", cli("demo", "--help").out)[1]
    assert re.split(r",\s+", listed) == list(SCENARIOS)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("status", "nothing to watch"),
        ("status ftp://127.0.0.1", "scheme must be"),
        (f"status {SERVER} --for soon", "'soon' is not a duration"),
        (f"status {SERVER} --interval 1ms", "interval: 1ms is too little. The least is 50 ms"),
        (f"status {SERVER} {SERVER}", "listed twice"),
        (f"status a={SERVER} b=127.0.0.1:2 --log x.log", "say whose log"),
        (f"status gpu-a={SERVER} --log gpu_a=x.log", "Did you mean gpu-a?"),
        (f"status {SERVER} --kv-endpoint 5557", "[TARGET/]RANK=tcp://host:port"),
        (f"status {SERVER} --log-timezone Paris", "not a time zone"),
        (f"status {SERVER} --api-key-file missing", "Cannot read the key file"),
        (f"status {SERVER} --ca-file missing", "missing"),
        ("callers missing.log", "no such file"),
        ("callers x --upgrade-to latest", "not a release"),
        ("scan missing", "no such file"),
        ("scan .", "no source file"),
        (f"snapshot {SERVER} -o no/such/x.html", "folder does not exist"),
        (f"snapshot {SERVER} -o .", "it is a folder"),
        (f"snapshot {SERVER} -o x.html --last 5m", "--last needs a source with a past"),
        (f"snapshot {SERVER} -o x.html --last 5m --for 1s", "not both"),
        ("snapshot missing.html -o x.html", "missing.html"),
        (f"serve --port 0 a.html {SERVER}", "given alone"),
        ("serve --port 0 a.html --record r", "need live targets"),
        (f"serve --port 0 {SERVER} --prometheus http://{SERVER}", "not both"),
        (f"serve --port 0 {SERVER} --record-max-size big", "record_max_size: 'big' is not a size"),
        (f"serve --port 0 {SERVER} --trusted-proxy nginx", "neither an address nor a range"),
        ("serve --prefix a?b", "--prefix"),
        ("serve --host 0.0.0.0", "SGLSCOPE_PASSWORD"),
        ("collect --host 0.0.0.0", "SGLSCOPE_TOKEN"),
        ("serve --token-file secret", "A token alone would lock browsers out"),
        ("serve --no-auth --password-file secret", "cannot go with"),
        ("serve --oauth-provider github", "go together"),
        ("serve --oauth-provider gihtub --oauth-user me", "Did you mean github?"),
        ("serve --oauth-provider github --oauth-user me", "PANEL_OAUTH_KEY, PANEL_OAUTH_SECRET"),
        ("serve --oauth-provider github --oauth-user me --password-file secret", "not both"),
        (f"collect --port 0 {SERVER} --shard 2/2", "2/2 is not a shard"),
        (f"collect --port 0 {SERVER} --shard half", "not a shard"),
        ("demo --port 0 --scenario fire", "choose from default"),
        ("demo --port 0 --release newest", "newest"),
        ("demo --port 0 --history 2h", "an hour of history"),
        ("demo --port 0 --servers 100 --ranks 100", "2,048 ranks"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(cli, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_text("hunter2\n")
    code, out, err = cli(*command.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    "flags", ["serve --port", "demo --port", "collect --port", "demo --port 0 --bridge-port"]
)
def test_a_busy_port_is_one_line(cli, flags):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        code, _, err = cli(*flags.split(), port)
    assert (code, err) == (
        2,
        f"sglscope: Port {port} is in use. Stop what is there, or choose another port.\n",
    )


def test_an_error_holds_no_control_code_and_no_password(cli):
    assert "\x1b" not in cli("scan", "\x1b[2J").err
    assert "hunter2" not in cli("status", "http://me:hunter2@127.0.0.1:port").err


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (" 1.5 Min ", 90),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        (".5s", 0.5),
        ("2 days", 172_800),
        (3, 3),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "0", "-5s", "1,5s", "1h30", "5 parsecs", "nan", "inf", "1e9", "9" * 200, "01:30"]
)
def test_a_duration_is_never_guessed(text):
    with pytest.raises(InputError, match="not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "mib"), [("500MB", 500), ("2 GiB", 2048), ("1.5g", 1536), (".5Gi", 512), (1 << 20, 1)]
)
def test_sizes_as_people_type_them(text, mib):
    assert parse_size(text) == mib << 20


@pytest.mark.parametrize("text", ["", "0GB", "-1MB", "1,5GB", "MB", "2 GBs"])
def test_a_size_is_never_guessed(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)
