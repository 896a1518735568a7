import re
import time

import pytest

from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from sglscope.sources import short_watch as watch_briefly
from tests.cli.terminal import on_terminal
from tests.support.faults import half_open, healthy
from tests.support.replies import loads_body, rank
from tests.support.scripted_server import ScriptedServer, reply

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet():
    with FleetThread(
        FleetSpec(1, 2, release="0.5.20", scenario="legacy-caller", incident_at_s=0, history_s=40)
    ) as running:
        yield running


def serving_loads(behaviour):
    return ScriptedServer({"/v1/loads": behaviour})


def with_rank_1(timestamp):
    def body():
        now = time.time()
        return loads_body(rank(0, timestamp=now), rank(1, timestamp=timestamp(now)), sent_at=now)

    return reply(body)


def rules(report):
    return [(finding["rule"], finding["severity"], finding["dp_ranks"]) for finding in report["findings"]]


def test_json_has_the_documented_shape(cli, fleet):
    ((name, url, log),) = fleet.servers
    outcome = cli("status", f"{name}={url}", "--log", log, "--for", "3s", "--json")
    report = outcome.json
    (target,) = report["targets"]
    assert (outcome.code, outcome.err) == (
        {"failing": 1, "unknown": 2}.get(target["service"]["state"], 0),
        "",
    )
    assert target["service"].keys() >= {
        "state",
        "window_s",
        "requests",
        "failed",
        "in_flight",
        "ttft_p90_s",
        "output_tokens_per_s",
    }
    expected = {
        "name": name,
        "url": url,
        "version": "0.5.20",
        "source": "/v1/loads",
        "state": "up",
        "detail": None,
    }
    assert target.items() >= expected.items()
    assert target["aggregate"]["total_tokens"] == sum(each["num_total_tokens"] for each in target["ranks"])
    assert target["aggregate"].keys() >= {
        "total_reqs",
        "avg_token_usage",
        "avg_throughput",
        "avg_utilization",
    }
    assert [each["dp_rank"] for each in target["ranks"]] == [0, 1]
    assert target["ranks"][0].keys() >= {
        *("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "max_total_num_tokens"),
        *("token_usage", "gen_throughput", "heartbeat_age_s"),
    }
    assert target["ranks"][0]["kv"].keys() >= {
        "state",
        "resident_blocks",
        "resident_tokens",
        "lost_batches",
        "decode_errors",
    }
    assert report["deployments"] == []
    assert report["findings"][0].keys() == {
        "deployment",
        "rule",
        "severity",
        "target",
        "dp_ranks",
        "since",
        "message",
        "remedy",
        "impact",
        "category",
        "incident",
        "log",
        "evidence",
    }
    assert report["cannot_tell"][0].keys() == {"rule", "target", "needs"}
    caller = {
        "target": name,
        "route": "/get_load",
        "caller": "10.0.3.17",
        "state": "deprecated",
        "replacement": "/v1/loads",
    }
    assert report["legacy"][0].items() >= caller.items()


@pytest.mark.outside
def test_the_table_fits_80_columns(fleet):
    ((_, url, log),) = fleet.servers
    lines = on_terminal(80, "status", url, "--log", log, "--for", "3s").splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[:2] for line in lines if re.match(r" *\d+ +ok ", line)] == [["0", "ok"], ["1", "ok"]]
    assert any(line.startswith("  10.0.3.17 ") for line in lines)


def test_a_healthy_server_is_not_watched_for_the_longest_time(cli):
    with serving_loads(healthy()) as server:
        code, out, _ = cli("status", server.url)
    assert (code, out.splitlines()[0]) == (0, "Users are fine. No findings.")
    assert server.calls("/v1/loads") <= 10  # two a second, and a busy machine only makes them fewer


def test_a_silent_rank_has_no_throughput_in_the_table(cli):
    frozen = time.time() - 600

    def body():
        now = time.time()
        ranks = (rank(0, timestamp=now, gen_throughput=111), rank(1, timestamp=frozen, gen_throughput=222))
        return loads_body(*ranks, sent_at=now)

    with serving_loads(reply(body)) as server:
        cells = cli("status", server.url, "--for", "1s").out.split()
    assert ("111" in cells, "222" in cells) == (True, False)


@pytest.mark.parametrize("flags", [(), ("--for", "1s")], ids=["plain", "too short to be sure"])
def test_a_rank_that_froze_long_ago_is_critical(cli, flags):
    frozen = time.time() - 600
    with serving_loads(with_rank_1(lambda _: frozen)) as server:
        outcome = cli("status", server.url, "--json", *flags)
    assert (outcome.code, rules(outcome.json)) == (1, [("rank-silent", "critical", [1])])
    assert outcome.json["targets"][0]["ranks"][1]["heartbeat_age_s"] >= 600


def test_a_rank_whose_clock_is_behind_is_not_taken_for_hung(cli, monkeypatch):
    monkeypatch.setattr(watch_briefly, "USUAL_S", 0.1)  # as if the first reply had come at the last moment
    with serving_loads(with_rank_1(lambda now: now - 600)) as server:
        outcome = cli("status", server.url, "--json")
    assert (outcome.code, rules(outcome.json)) == (0, [])


def test_a_watch_that_is_too_short_to_tell_exits_2(cli):
    with serving_loads(half_open) as server:
        outcome = cli("status", server.url, "--for", "0.5s", "--timeout", "1m", "--json")
    assert (outcome.code, outcome.json["verdict"]["state"], rules(outcome.json)) == (2, "unknown", [])
    assert set(outcome.json["targets"][0]["aggregate"].values()) == {None}


def test_a_refusal_is_critical_and_explained_once(cli):
    with ScriptedServer() as server:
        server.stop()
        code, out, err = cli("status", server.url, "--for", "1s")
    assert (code, err, out.count("refused")) == (1, "", 1)


def test_a_server_s_words_stay_text(cli):
    with serving_loads(reply(lambda: loads_body(version="1.0[red]\x1b]0;x\x07"))) as server:
        out = cli("status", f"[bold]a\x1b[2J={server.url}").out
    assert "[bold]a?[2J up SGLang 1.0[red]" in out
    assert not {"\x1b", "\x07"} & set(out)


def test_rules_that_cannot_tell_are_listed_under_what_they_need(cli):
    with serving_loads(healthy()) as server:
        said = " ".join(cli("status", server.url, "--for", "0.5s").out.split())
    assert "Cannot tell without watching for longer (--for): backlog, imbalance," in said
    assert (
        "Cannot tell without --enable-metrics: cache-cold, clients-give-up, orphaned-work, requests-fail."
        in said
    )


def test_a_file_is_not_looked_up_as_a_host(cli, tmp_path):
    outcome = cli("status", tmp_path / "incident.html")
    assert outcome.code == 2
    assert "incident.html: No such file" in " ".join(outcome.err.split())


def queueing():
    """Nineteen requests wait for two slots, and two are admitted each second."""
    began = time.time()

    def body():
        work = 100 + time.time() - began
        figures = {"num_running_reqs": 2, "max_running_requests": 2, "num_waiting_reqs": 19}
        figures |= {"num_waiting_uncached_tokens": 1900, "total_prefill_uncached_tokens": round(200 * work)}
        figures |= {"total_prefill_busy_us": round(1e5 * work), "decode_moments": [round(40 * work)] * 6}
        return loads_body(rank(timestamp=time.time(), **figures), sent_at=time.time())

    return serving_loads(reply(body))


def test_a_queue_is_watched_until_it_is_judged_and_its_cause_is_known(cli, tmp_path):
    (config := tmp_path / "quick.toml").write_text("[thresholds]\nharm_s = 3\nslots_full_s = 4")
    with queueing() as server:
        report = cli("status", server.url, "--config", config, "--json").json
    assert [finding["rule"] for finding in report["findings"]] == ["slots-full"]
    assert "19 are waiting" in report["findings"][0]["impact"]
    assert report["targets"][0]["service"]["state"] in ("degraded", "failing")


def test_a_look_that_is_too_short_for_a_queue_says_so(cli):
    with queueing() as server:
        said = cli("status", f"a={server.url}", "--for", "1s").out
    assert said.startswith("Cannot tell whether the users of a are fine. Requests are waiting")


def test_one_cause_on_many_servers_is_printed_once(cli):
    with serving_loads(reply(b"null")) as server:
        out = cli("status", *(f"{server.url}/{number}" for number in range(64))).out
    assert out.startswith("critical On 64 servers.")
    assert len(out.splitlines()) < 30
