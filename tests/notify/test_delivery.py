"""The commands, with a real webhook, mail server and Alertmanager."""

import json
import re
import threading
import time
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
import yaml

from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.support.forked import run, serving
from tests.support.receivers import SECRET, Webhook, alertmanager, mail_server
from tests.support.scripted_server import ScriptedServer
from tests.support.source import ROOT
from tests.support.waiting import wait_patiently

pytestmark = pytest.mark.outside


def test_the_test_proves_each_url_and_names_the_one_that_fails(tmp_path):
    with Webhook() as hook, Webhook() as broken, mail_server() as mail, alertmanager() as manager:
        broken.status = 403
        (tmp_path / "url").write_text(mail.url + "\r\n")
        (config := tmp_path / "a.toml").write_text(
            '[[notify]]\nurl_file = "url"\nmin_severity = "critical"\n[[notify]]\nurl_env = "MANAGER"'
        )
        done = run("notify", "--test", "--config", config, hook.url, broken.url, env={"MANAGER": manager.url})
        assert (done.returncode, done.stderr) == (1, "")
        assert done.stdout.splitlines() == [
            "URL 1 (E-Mail), from critical up, took the test message.",
            "URL 2 (Alertmanager), from warning up, took the test message.",
            "URL 3 (JSON), from warning up, took the test message.",
            "URL 4 (JSON), from warning up, failed: it answered HTTP 403.",
        ]
        for each in (hook, mail, manager):
            assert wait_patiently(lambda each=each: each.got)[0].title == "A test of sglscope"


@pytest.mark.parametrize(
    "url", ["nope://{}", "slack://{}", "{}", "alertmanager://a:{}", "json://a/{}?min_severity=x"]
)
def test_a_bad_url_is_refused_at_start_and_not_shown(url):
    done = run("collect", "127.0.0.1:1", "--port", 0, "--notify", url.format(SECRET))
    assert (done.returncode, SECRET in done.stdout + done.stderr) == (2, False)
    assert done.stderr.startswith("sglscope: Notify URL 1 cannot be used.")


def test_alertmanager_holds_one_alert_for_an_incident_that_gets_worse(watch):
    watch.store.time = time.time() - 300
    with alertmanager() as manager:
        watch.restart(urls=[manager.url])
        for severity in ("warning", "critical"):
            watch.find("gpu-0", severity=severity)
            watch.wait(70)
            assert [alert["labels"]["severity"] for alert in manager.firing()] == [severity]
        watch.clear("gpu-0")
        watch.wait(30)
        assert (manager.firing(), watch.store.origin.problems) == ([], ())


def test_alertmanager_keeps_an_alert_that_is_sent_while_the_system_clock_is_behind(watch):
    watch.store.time, real_time = time.time() - 300, time.time
    with alertmanager() as manager:
        watch.restart(urls=[manager.url])
        watch.find("gpu-0")
        with patch("time.time", lambda: real_time() - 3600):
            watch.wait(70)
        assert len(manager.firing()) == 1


def test_serve_tells_of_a_dead_server_once_across_a_kill_while_another_receiver_hangs(tmp_path):
    released = threading.Event()
    with (
        FleetThread(FleetSpec(servers=2, ranks=1)) as fleet,
        ScriptedServer() as dead,
        Webhook() as hook,
        Webhook() as new,
        ScriptedServer({"/": lambda _: released.wait()}) as hung,
    ):
        dead.stop()
        targets = (f"alive={fleet.servers[0].url}", f"dead={dead.url}")
        flags = (
            "--notify",
            f"json://127.0.0.1:{hung.port}/?rto=2",
            "--notify",
            hook.url,
            "--snapshot-dir",
            tmp_path,
        )
        env = {"XDG_STATE_HOME": str(tmp_path)}
        with serving("serve", *targets, *flags, env=env) as server:
            (got,) = wait_patiently(lambda: hook.got)
            assert got.title == "Critical: unreachable on dead"
            for link in re.findall(r"(?:See it|Snapshot): (\S+)", got.body):
                assert httpx.get(link, trust_env=False, timeout=60).status_code == 200
            wait_patiently(lambda: server.status()["problems"])
            assert server.status()["targets"][0]["state"] == "up"
            added = run("silence", server.url, "--for", "1h", "--target", "alive", "--reason", "load test")
            assert "any finding on alive, until" in added.stdout
            wait_patiently(lambda: list(tmp_path.rglob("silences.json")))
            assert SECRET not in server.output + json.dumps(server.status()) + server.get("api/snapshot").text
            server.process.kill()
        with serving(
            "collect", *targets, f"more={fleet.servers[1].url}", *flags[:4], "--notify", new.url, env=env
        ) as server:
            wait_patiently(lambda: new.got)  # By then, a repeat would have been due at the others too.
            (silence,) = json.loads(run("silence", server.url, "--json").stdout)["silences"]
            assert run("silence", server.url, "--end", silence["id"]).returncode == 0
            assert run("silence", server.url).stdout == "There is no silence.\n"
        released.set()
        assert len(hook.got) == 1


def test_a_new_pod_of_the_documented_manifest_remembers_what_was_sent(tmp_path):
    manifest = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)[1]
    (pod,) = (
        each["spec"]["template"]["spec"]
        for each in yaml.safe_load_all(manifest)
        if "template" in each["spec"]
    )
    (container,) = pod["containers"]
    (mount,) = container["volumeMounts"]
    assert [set(volume) for volume in pod["volumes"]] == [{"name", "persistentVolumeClaim"}]
    command = [each.replace(mount["mountPath"], str(tmp_path / "volume")) for each in container["command"]]
    with ScriptedServer() as dead, Webhook() as hook, Webhook() as new:
        dead.stop()
        flags = ["collect", dead.url, *command[command.index("--record") :][:2], "--notify", hook.url]
        with serving(*flags, env={"XDG_STATE_HOME": str(tmp_path / "first pod")}):
            wait_patiently(
                lambda: (
                    hook.got and b'"told":{' in b"".join(map(Path.read_bytes, tmp_path.rglob("told-*.json")))
                )
            )
        with serving(*flags, "--notify", new.url, env={"XDG_STATE_HOME": str(tmp_path / "second pod")}):
            wait_patiently(lambda: new.got)
        assert len(hook.got) == 1
