"""Upgrades that were once called safe, or breaking, wrongly: each from its input to the verdict."""

import gzip
import json
import time
from datetime import datetime

import pytest

import sglscope
from sglscope.deprecations.verdict import flag_rows, releases_to_offer
from sglscope.model.records import TargetInfo
from sglscope.sglang.releases import RELEASES
from sglscope.sglang.server_info import decode_server_info
from tests.collectors.logs.log_forms import access
from tests.support.recordings import SERVERS, Recording
from tests.support.replies import loads_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

GONE = "404 Not Found"
OLD = Recording("0.5.12")
RAY = "(SGLangEngine pid=71, ip=10.0.0.5) "
GENERATE = access("/generate")


def warning(route="/get_load", clock="04:12:24"):
    return f"[2026-12-25 {clock}] Endpoint '{route}' is deprecated and will be removed in a future version.\n"


def start_line(**changes):
    line = next(each for each in OLD.bytes("server.log").decode().splitlines() if "server_args=" in each)
    for old, new in changes.items():
        value = line.partition(f" {old}=")[2].partition(", ")[0]
        line = line.replace(f" {old}={value},", f" {old}={new!r},")
    return line + "\n"


def line_at(moment, path="/v1/loads"):
    return access(path).replace("2026-12-25 04:12:24", f"{datetime.fromtimestamp(moment):%F %T}")


@pytest.fixture
def gate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, name, text, *flags, release="1.0.1"):
        (tmp_path / name).write_text(text)
        return cli(command, name, "--upgrade-to", release, *flags)

    return run


def test_a_line_that_ray_folded_is_a_caller_with_all_its_calls(gate):
    line = (
        f'{RAY}[2026-01-05 10:00:04] INFO:     10.0.0.9:4100 - "GET /get_load HTTP/1.1" 200 OK '
        "[repeated 4x across cluster]\n"
    )
    outcome = gate("callers", "a.log", line, "--json")
    assert (outcome.code, [(row["caller"], row["calls"]) for row in outcome.json["legacy"]]) == (
        1,
        [("10.0.0.9", 4)],
    )


def test_warnings_without_access_lines_are_an_unknown_caller(gate):
    clocks = [f"04:{minute}:{second}" for minute in (10, 11) for second in ("00", "30")]
    log = "".join(access("/generate", clock=clock) + warning(clock=clock) for clock in clocks)
    code, out, _ = gate("callers", "a.log", log)
    assert code == 1
    assert "breaks at least 1 caller" in out
    assert "the log has no access line for them" in out
    (row,) = gate("callers", "a.log", log, "--json").json["legacy"]
    assert (row["caller"], row["calls"], row["period_s"]) == (None, 4, 30)
    assert "breaks at least 1 caller" in sglscope.read("a.log").upgrade_verdict("1.0.1")


def test_a_launch_script_with_a_removed_flag_will_not_start(gate):
    code, out, _ = gate(
        "scan", "a.sh", "python -m sglang.launch_server --dp 8 --enable-dp-attention --api-key hunter2"
    )
    assert code == 1
    assert "refused from 1.0.1: the server will not start" in out
    assert "--dp 8 --enable-dp-attention → --attn-dp-size 8" in out


def test_a_makefile_that_runs_a_removed_module_gets_its_new_name(gate):
    code, out, _ = gate("scan", "Makefile", "bench:\n\tpython -m sglang.bench_serving --num-prompts 8\n")
    assert code == 1
    assert "sglang.bench_serving gone from 1.0.1" in out
    assert "-m sglang.benchmark.server_traffic" in out


def test_a_client_that_falls_back_after_a_404_is_listed_and_breaks_nothing(gate):
    source = 'r = get(url + "/v1/loads")\nif r.status_code == 404:\n    r = get(url + "/get_load")\n'
    log = access("/v1/loads?include=core", status=GONE) + warning() + access()
    for outcome in (gate("scan", "client.py", source), gate("callers", "a.log", log * 3)):
        assert outcome.code == 0
        assert "/get_load" in outcome.out
        assert "fallback" in outcome.out


@pytest.mark.parametrize("other", [access(), access(caller="10.0.0.8"), access(clock="04:12:54")])
def test_one_404_excuses_only_the_call_that_follows_it(gate, other):
    assert gate("callers", "a.log", access("/v1/loads", status=GONE) + access() + other).code == 1


@pytest.mark.parametrize(
    ("command", "name", "text"), [("scan", "a.py", "x = 1"), ("callers", "a.log", GENERATE)]
)
@pytest.mark.parametrize("release", ["9.0.0", "1.0.1.post1"])
def test_a_release_that_we_do_not_know_is_never_safe(gate, command, name, text, release):
    code, out, err = gate(command, name, text, release=release)
    assert code == 2
    assert f"Cannot tell: {release} is newer than any release" in err
    assert "breaks 0" not in out
    assert "No legacy call" not in out


def test_a_release_that_was_never_published_counts_as_the_next(gate):
    assert gate("scan", "a.sh", "sglang serve m --enable-dp-attention", release="1.0").code == 1


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (RAY + GENERATE.replace("OK", "OK \x1b[32m[repeated 9x across cluster]\x1b[0m"), "folded"),
        (GENERATE + "Dec 25 04:12:25 gpu-a syslogd: last message repeated 7 times\n", "folded"),
        (GENERATE + start_line(uvicorn_access_log_exclude_prefixes=["/health", "/get_"]), "/get_load"),
        (GENERATE + warning("/get_server_info"), "no access line"),
    ],
    ids=["ray", "syslog", "prefixes", "warning"],
)
def test_a_log_that_may_lack_calls_cannot_tell(gate, log, reason):
    code, out, err = gate("callers", "a.log", log)
    assert (code, reason in err, "breaks no caller" in out) == (2, True, False)
    verdict = sglscope.read("a.log").upgrade_verdict("1.0.1")
    assert verdict.startswith("Cannot tell")
    assert reason in verdict


def test_leaving_out_our_own_polls_hides_no_caller(gate):
    log = GENERATE + start_line(uvicorn_access_log_exclude_prefixes=["/metrics", "/v1/loads"])
    assert gate("callers", "a.log", log).code == 0


def test_warnings_match_their_access_lines_across_files_and_copies(cli, tmp_path):
    clocks = ("04:12:24", "04:12:54")
    warnings = "".join(warning("/get_server_info", clock) for clock in clocks)
    (tmp_path / "s.out").write_text("".join(access("/get_server_info", clock=clock) for clock in clocks))
    (tmp_path / "s.err").write_text(warnings)
    (tmp_path / "s.err.1.gz").write_bytes(gzip.compress(warnings.encode()))
    outcome = cli("callers", f"a={tmp_path}/s.*", "--upgrade-to", "1.0.1", "--json")
    assert (outcome.code, [row["caller"] for row in outcome.json["legacy"]]) == (0, ["10.0.0.9"])


def test_only_the_time_in_which_a_log_was_alive_counts(gate):
    moments = [1_700_000_000 + day * 86_400 + second for day in (0, 55) for second in range(0, 301, 60)]
    assert "Checked: 10 min of calls." in gate("callers", "a.log", "".join(map(line_at, moments))).out


@pytest.fixture
def server():
    info = OLD.json("server_info.json") | {"version": "0.5.20", "launch_command": "--model-path m"}
    with ScriptedServer(
        {"/v1/loads": reply(loads_body(version="0.5.20")), "/server_info": reply(json.dumps(info).encode())}
    ) as running:
        yield running


def test_a_log_that_has_stopped_is_not_safe_and_its_silence_never_counts(server, tmp_path):
    log = tmp_path / "a.log"
    log.write_text(line_at(time.time() - 55 * 86_400))
    with sglscope.watch(server.url, log=log) as fleet:
        wait_for(lambda: "This log has stopped" in fleet.upgrade_verdict("1.0.1"))
        assert fleet.upgrade_verdict("1.0.1").startswith("Cannot tell")
        with log.open("a") as file:
            file.write(line_at(time.time() - 7200))  # The server's zone need not be ours.
        wait_for(lambda: fleet.upgrade_verdict("1.0.1").startswith("Safe"))
        assert fleet.upgrade_verdict("1.0.1").partition(". ")[0].endswith(" s")
        assert fleet.upgrade_verdict("9.0.0").startswith("Cannot tell")


@pytest.mark.slow
def test_a_heavy_caller_is_named_first_however_many_came_before(gate):
    flood = "".join(access(caller=f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}") for n in range(20_000))
    lines = gate("callers", "a.log", flood + access(caller="192.0.2.1") * 500).out.splitlines()
    rows = [line.split() for line in lines[next(n for n, line in enumerate(lines) if "Calls" in line) + 1 :]]
    assert "breaks more than 1,000 callers" in lines[0]
    assert (rows[0][:2], rows[-1][:3]) == (["192.0.2.1", "500"], ["other", "addresses", "19,001"])


def test_only_releases_newer_than_the_fleets_oldest_are_offered():
    def offered(*versions):
        return releases_to_offer([TargetInfo("a", "", version=version) for version in versions])

    assert offered("1.0.1", "0.5.21", None) == [each for each in RELEASES[::-1] if each > (0, 5, 21)]
    assert offered("0.5.12")[-1] == (0, 5, 12, 1)
    assert offered("1.0.1", "0.0.0") == list(RELEASES[::-1])


@pytest.mark.parametrize(
    "fields",
    [
        {"dp_size": 4, "enable_dp_attention": True, "api_key": "12345678"},
        {"version": "0.5.20", "launch_command": "--api-key 12345678 --dp-size=4 --enable-dp-attention"},
    ],
    ids=["settings", "command"],
)
def test_a_live_server_that_would_not_start_gets_its_corrected_flags(server, fields, tmp_path):
    server.routes["/server_info"] = reply(json.dumps(OLD.json("server_info.json") | fields).encode())
    with sglscope.watch(f"gpu-a={server.url}", record=tmp_path / "kept") as fleet:
        wait_for(lambda: "gpu-a would not start on 1.0.1" in fleet.upgrade_verdict("1.0.1"))
        assert "--dp-size 4 --enable-dp-attention with --attn-dp-size 4." in fleet.upgrade_verdict("1.0.1")
        assert "would not start" not in fleet.upgrade_verdict("0.5.23")
    assert "would not start" in sglscope.read(tmp_path / "kept").upgrade_verdict("1.0.1")


def test_a_logs_latest_start_line_is_checked(gate):
    refused = start_line(dp_size=4, enable_dp_attention=True, api_key="12345678")
    code, out, _ = gate("callers", "a.log", refused + GENERATE)
    assert (code, "12345678" in out) == (1, False)
    assert "a.log would not start on 1.0.1. Replace --dp-size 4 --enable-dp-attention with" in out
    assert "would not start" in sglscope.read("a.log").upgrade_verdict("1.0.1")
    code, out, _ = gate("callers", "a.log", refused + start_line() + GENERATE)
    assert (code, "The launch fails if it has" in out) == (0, True)


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_values_that_a_real_server_chose_itself_are_not_said_to_stop_it(recording):
    info = decode_server_info(recording.bytes("server_info.json"))
    target = TargetInfo("a", "", version=info.version, flags=info.flags, possible_flags=info.possible_flags)
    assert "--max-running-requests 8" in info.flags
    assert [row for row in flag_rows([target], (1, 0, 1)) if row.is_sure and row.breaks] == []


@pytest.mark.parametrize("key", ["12345678", "a b --c=12345678", "fcfs12345678"])
def test_no_key_is_kept_among_a_servers_flags(key):
    secrets = {"api_key": key, "admin_api_key": key, "ssl_keyfile_password": key, "model_path": key}
    for fields in (secrets, {"launch_command": f"--api {key} --admin-api-key={key} --port 1 --new {key}"}):
        info = decode_server_info(json.dumps(OLD.json("server_info.json") | fields).encode())
        assert "--admin-api-key …" in info.flags
        assert "12345678" not in f"{info.flags} {info.possible_flags}"


@pytest.mark.parametrize("output", ["text", "json", "github"])
def test_no_key_in_a_script_is_printed(gate, output):
    launch = "sglang serve m --api 12345678 --show-time-cost 12345678 --attention-backend 12345678"
    script = f"HF_TOKEN=12345678 SGLANG_GC_LOG=12345678 {launch} && curl $URL/get_load"
    code, out, err = gate("scan", "a.sh", script, "--format", output)
    assert (code, "12345678" in out + err) == (1, False)


def test_annotations_name_the_place_and_stay_one_command_each(gate):
    script = "sglang serve m --show-time-cost\ncurl $URL/get_server_info\nsglang serve $MORE_FLAGS\n"
    code, out, _ = gate("scan", "a,b%\n::error::c.sh", script, "--format", "github")
    place = "file=a%2Cb%25%0A%3A%3Aerror%3A%3Ac.sh"
    commands = [
        line.partition(",title")[0].partition("::Not")[0]
        for line in out.splitlines()
        if line.startswith("::")
    ]
    assert (code, commands) == (
        1,
        [f"::error {place},line=1", f"::warning {place},line=2", f"::notice {place},line=3"],
    )


def test_a_launch_in_a_file_that_cannot_be_parsed_is_never_safe(gate):
    code, _, err = gate("scan", "a.yaml", "a:\n\tcommand: [sglang, serve, --show-time-cost]")
    assert (code, "Cannot tell what is in a.yaml" in err) == (2, True)


def test_a_file_that_cannot_be_parsed_is_named_and_counted(gate):
    _, out, err = gate("scan", "a.py", "import sglang\ndef (")
    assert "a.py: not valid Python at line 2" in err
    assert "Not checked: 1 file that could not be read or parsed" in out


@pytest.mark.parametrize("command", ["scan", "callers"])
@pytest.mark.parametrize("release", ["0.5,21", ""])
def test_a_garbled_or_empty_release_passes_no_gate(gate, command, release):
    assert gate(command, "a.log", GENERATE, release=release).code == 2


def test_a_range_in_which_the_log_was_silent_is_not_safe(gate):
    log = access("/generate", clock="01:00:00") + access("/generate", clock="09:00:00")
    assert gate("callers", "a.log", log, "--from", "04:00", "--to", "05:00").code == 2
    assert gate("callers", "a.log", log, "--from", "04:00").code == 0


def test_a_log_that_was_read_only_in_part_is_not_safe(cli, tmp_path):
    log = "".join(access("/generate", caller=f"10.0.0.{n}") for n in range(250)) + access()
    (tmp_path / "a.log.gz").write_bytes(gzip.compress(log.encode())[:-60])
    assert cli("callers", tmp_path / "a.log.gz", "--upgrade-to", "1.0.1").code == 2
