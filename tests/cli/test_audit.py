import csv
import gzip
import io
from collections import Counter

import pytest

from sglscope.deprecations.verdict import callers_csv
from sglscope.model.records import Caller
from tests.cli.terminal import on_terminal
from tests.collectors.logs.log_forms import access, nginx
from tests.support.processes import run
from tests.support.recordings import SERVERS

GONE = "404 Not Found"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(content, name="server.log"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return save


def calls(outcome):
    return {(row["target"], row["caller"]): row["calls"] for row in outcome.json["legacy"]}


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_callers_are_exactly_those_that_were_recorded(cli, saved, recording):
    facts = recording.facts
    made = Counter(
        {(who, route): n for who, routes in facts["legacy_calls"].items() for route, n in routes.items()}
    )
    made["127.0.0.1", "/get_load"] += sum(
        row["path"] == "/get_load" and row["status"] is not None for row in recording.rows("loads.jsonl")
    )
    rows = cli("callers", saved(recording.bytes("server.log")), "--json").json["legacy"]
    assert {(row["caller"], row["route"]): row["calls"] for row in rows} == +made


@pytest.mark.parametrize(
    ("line", "release", "code", "verdict"),
    [
        (access(), None, 0, "Upgrading to 1.0.1 breaks 1 caller."),
        (access(), "0.5.20", 0, "0.5.20 breaks no caller"),
        (access(), "v0.5.21", 1, "Upgrading to 0.5.21 breaks 1 caller."),
        (access(status=GONE), None, 1, "Already broken"),
        (access(status=GONE), "1.0.1", 1, "Already broken"),
        (access("/get_server_info"), "1.0.1", 0, "1.0.1 breaks no caller"),
        (access("/v1/loads"), "1.0.1", 0, "No legacy call was seen"),
        (access("/get_load?source=sglscope"), "1.0.1", 0, "Set apart: 1 of sglscope's own"),
    ],
)
def test_callers_exits_1_only_if_something_breaks(cli, saved, line, release, code, verdict):
    outcome = cli("callers", saved(line), *(["--upgrade-to", release] if release else []))
    assert outcome.code == code
    assert verdict in outcome.out


@pytest.mark.parametrize("with_another", [False, True])
def test_a_log_with_no_access_line_is_never_an_all_clear(cli, saved, with_another):
    others = [saved(access("/v1/loads"), "other.log")] * with_another
    code, out, err = cli("callers", saved("Loading weights\n"), *others, "--upgrade-to", "1.0.1")
    assert (code, out) == (2, "")
    assert "--log-level-http" in err
    assert "Cannot tell who calls server.log." in err


@pytest.mark.parametrize(("pattern", "server"), [("server.log*", "server.log"), ("a=server.log*", "a")])
def test_rotations_are_one_server_and_a_copy_counts_once(cli, saved, pattern, server):
    old, new = (access(clock=f"{hour}:00:00") + access(clock=f"{hour}:00:30") for hour in ("03", "04"))
    saved(gzip.compress(old.encode()), "server.log.2.gz")
    saved(new, "server.log.1")
    saved(new + access(clock="04:01:00"))
    saved("", "server.log.3")
    outcome = cli("callers", pattern, "./server.log", "--json")
    assert (outcome.code, calls(outcome)) == (0, {(server, "10.0.0.9"): 5})


def test_two_servers_whose_logs_are_alike_both_count(cli, saved):
    outcome = cli("callers", saved(access(), "gpu.0"), saved(access(), "gpu.1"), "--json")
    assert calls(outcome) == {("gpu.0", "10.0.0.9"): 1, ("gpu.1", "10.0.0.9"): 1}


@pytest.mark.outside
def test_callers_reads_standard_input():
    done = run("callers", "-", "--upgrade-to", "1.0.1", input=access() * 3, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (1, "")
    assert "/get_load on stdin" in done.stdout


@pytest.mark.outside
def test_a_terminal_gets_a_progress_bar_and_a_table_that_fits(saved):
    shown = on_terminal(80, "callers", saved(SERVERS[-1].bytes("server.log")))
    assert "Reading ━" in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_the_config_names_callers_and_adds_routes(cli, saved):
    config = 'callers = {"10.0.0.0/8" = "batch"}\nlegacy_routes = [{route = "/old", removed_in = "1.0.0"}]'
    flags = ("--config", saved(config, "c.toml"), "--upgrade-to", "1.0.1")
    code, out, _ = cli("callers", saved(access("/old")), *flags)
    assert code == 1
    assert out.rstrip().endswith("batch")
    assert cli("scan", saved('get(url + "/old")', "client.py"), *flags).code == 1


def test_a_user_agent_stays_text(cli, saved):
    out = cli("callers", saved(nginx(agent="[red]x\x1b]0;title\x07\u202e"))).out
    assert "[red]x" in out
    assert not {"\x1b", "\x07", "\u202e"} & set(out)


@pytest.mark.parametrize("agent", ["=cmd|'/c calc'!A0", " +1", "@SUM(1)", '-2,"3"\n4'])
def test_a_spreadsheet_does_not_run_a_user_agent(agent):
    text = callers_csv([Caller("a", "/get_load", "10.0.0.9", 1, "broken", user_agent=agent)])
    (row,) = csv.DictReader(io.StringIO(text))
    assert row["user_agent"] == f"'{agent}"


@pytest.mark.parametrize(("release", "code"), [("0.5.20", 0), ("0.5.21", 1)])
def test_scan_exits_1_only_if_the_release_breaks_a_use(cli, saved, release, code):
    saved('import httpx\nhttpx.get(f"{url}/get_load")  # \x1b[2J\n', "client.py")
    outcome = cli("scan", ".", "--upgrade-to", release)
    assert outcome.code == code
    assert "client.py:2 " in outcome.out
    assert "\x1b" not in outcome.out


def test_scan_json_has_the_documented_shape(cli, saved):
    (use,) = cli("scan", saved("curl $URL/get_load\n", "poll.sh"), "--json").json["uses"]
    expected = {
        "path": "poll.sh",
        "line": 1,
        "name": "/get_load",
        "removed_in": "0.5.21",
        "replacement": "/v1/loads",
    }
    assert use.items() >= expected.items()
