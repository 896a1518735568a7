"""What a followed log and a restart add to a live server's timeline."""

import json
import shutil
import time

import sglscope
from sglscope.simulation.exchange import Exchange
from tests.diagnosis.scripts import SETTINGS, START, rank, script, watch
from tests.support.faults import healthy
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import wait_for
from tests.watching import logs


def test_a_followed_log_gives_the_cause_of_an_outage_once(tmp_path):
    config, log, now = tmp_path / "c.toml", tmp_path / "a.log", time.time() - logs.START
    config.write_text('log_timezone = "UTC"')
    log.write_text(logs.start(now - 3 * 86_400, until=0) + logs.start(now - 600) + logs.answer(now - 500))
    with ScriptedServer() as server:
        server.routes = {"/v1/loads": healthy()}
        fleet = sglscope.watch(f"a={server.url}", log=f"{log}*", config=config, interval=0.1).wait(0.3)
        with log.open("a") as file:
            file.write(logs.exception(time.time() - logs.START, "RuntimeError: CUDA out of memory."))
        wait_for(lambda: "crash" in set(fleet.events().kind))
    with fleet:
        shutil.copy(log, tmp_path / "a.log.1")
        (tmp_path / "a.log.2").write_text(logs.line(now - 900, "SIGTERM received."))
        wait_for(lambda: "stop" in set(fleet.events().kind))
        (found,) = wait_for(lambda: fleet.status()["findings"])
    assert found["message"].startswith("a crashed while serving. It ran out of memory")
    assert found["log"] == {"file": str(log), "line": 16}
    assert [kind for kind in fleet.events().kind if kind in ("start", "crash")] == ["start", "crash"]


def test_a_followed_log_shows_the_stage_of_a_start_and_then_why_it_failed(tmp_path):
    config, log, now = tmp_path / "c.toml", tmp_path / "a.log", time.time() - logs.START
    config.write_text('log_timezone = "UTC"')
    log.write_text(logs.start(now - 60, until=3))
    with ScriptedServer() as server:
        url = server.url

    def found(rule):
        return next((each for each in fleet.status()["findings"] if each["rule"] == rule), {"message": ""})

    with sglscope.watch(f"a={url}", log=log, config=config, interval=0.1) as fleet:
        wait_for(lambda: "has been loading the weights for" in found("unreachable")["message"])
        with log.open("a") as file:
            file.write(logs.exception(now, "RuntimeError: Cannot find any model weights with `/m`"))
        assert "`/m`" in wait_for(lambda: found("start-failed")["message"])
        assert [start["ready"] for start in fleet.report().as_dict()["starts"]] == [False]


def test_settings_that_changed_are_an_event_and_the_past_keeps_the_old_ones():
    info = {**SETTINGS, "version": "1.0.1", "max_running_requests": 2}
    exchanges = [
        *script(lambda t: [rank(t)], 20),
        Exchange(START + 10, "a", "server_info", json.dumps(info).encode()),
    ]
    store = watch(exchanges)
    assert [str(event.message) for event in store.events()] == ["Now runs with max_running_requests 32 → 2"]
    assert [store.targets(START + t)[0].settings["max_running_requests"] for t in (5, 15)] == [32, 2]
