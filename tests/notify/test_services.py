"""What each kind of service is sent: once, within its limits, and under the incident's own identity."""

import json
import threading
from unittest.mock import patch

import pytest

from tests.support.receivers import mail_server
from tests.support.scripted_server import ScriptedServer, reply

LONG_NAME = "sglang-deepseek-v3-decode-7c9f8d6b54-{}.sglang-headless.inference.svc.cluster.local"


def bodies(server):
    return [json.loads(request.body) for request in server.requests]


def two_incidents(watch):
    """A warning on gpu-0, and later an outage of gpu-1."""
    watch.find("gpu-0")
    watch.wait(100)
    watch.find("gpu-1", rule="unreachable", severity="critical")
    watch.wait(100)


def test_a_webhook_that_answers_slowly_gets_one_copy(watch):
    with patch("apprise.url.URLBase.socket_read_timeout", 0.05):  # Apprise's own default is 4 s.
        watch.hook.delay_s = 0.3
        watch.find("gpu-0")
        assert (len(watch.wait(90)), watch.store.origin.problems) == (1, ())


def test_a_webhook_that_never_answers_gets_one_more_try_and_the_end(watch):
    released = threading.Event()
    with ScriptedServer({"/": lambda _: released.wait()}) as hung:
        watch.restart(urls=[f"json://127.0.0.1:{hung.port}/?rto=0.2"])
        watch.find("gpu-0")
        watch.wait(200)
        assert len(hung.requests) == 1
        assert watch.store.origin.problems[0].endswith("it gave no answer in 0.2 s. It may not have arrived.")
        watch.wait(1500)
        watch.clear("gpu-0")
        watch.wait(60)
        released.set()
    assert [each["type"] for each in bodies(hung)] == ["warning", "warning", "success"]


def test_an_unknown_mail_recipient_costs_the_others_nothing_and_gets_its_copy_once_it_is_known(watch):
    with mail_server() as mail:
        mail.unknown.add("typo@example.com")
        watch.restart(urls=[f"{mail.url},typo@example.com"])
        watch.find("gpu-0")
        watch.wait(100)
        assert mail.recipients == ["on-call@example.com"]
        assert "failed for some of its recipients" in watch.store.origin.problems[0]
        watch.clear("gpu-0")
        watch.wait(100)
        assert [each.title[:4] for each in mail.got] == ["Warn", "Over"]
        mail.unknown.clear()
        watch.wait(100)
        assert (mail.recipients[2:], watch.store.origin.problems) == (["typo@example.com"], ())


def test_a_message_that_is_refused_holds_up_no_other(watch):
    def refuse_warnings(peer):
        reply(status=400 if b"slots-full" in service.requests[-1].body else 200)(peer)

    with ScriptedServer({"/": refuse_warnings}) as service:
        watch.restart(urls=[f"json://127.0.0.1:{service.port}/"])
        two_incidents(watch)
    assert [each["title"] for each in bodies(service)].count("Critical: unreachable on gpu-1") == 1


@pytest.mark.parametrize(
    ("url", "address", "limit", "text_of"),
    [
        (
            "pagerduty://integration@key",
            "pagerduty.PAGERDUTY_API_LOOKUP",
            1024,
            lambda sent: sent["payload"]["summary"],
        ),
        (
            f"discord://{'1' * 18}/{'t' * 60}",
            "discord.NotifyDiscord.notify_url",
            2000,
            lambda sent: sent["content"],
        ),
    ],
    ids=["PagerDuty", "Discord"],
)
def test_a_long_message_is_cut_to_the_limit_of_its_service_and_keeps_its_link(
    watch, url, address, limit, text_of
):
    routes = {"/": reply(status=200), f"/{'1' * 18}/{'t' * 60}": reply(status=200)}
    with (
        ScriptedServer(routes) as service,
        patch(
            f"apprise.plugins.{address}", {"us": service.url} if address.endswith("LOOKUP") else service.url
        ),
    ):
        watch.names = [LONG_NAME.format(number) for number in range(12)]
        watch.restart(urls=[url])
        for rule in ("slots-full", "requests-fail", "kv-exhausted"):
            watch.find(*watch.names, rule=rule)
        watch.wait(20)
    (sent,) = map(text_of, bodies(service))
    assert limit - 40 < len(sent) <= limit
    assert sent.splitlines()[-1].startswith("See it: http://ops.example/?start=")


@pytest.mark.parametrize(
    ("url", "address", "key", "action", "actions"),
    [
        (
            "pagerduty://a@b",
            "pagerduty.PAGERDUTY_API_LOOKUP",
            "dedup_key",
            "event_action",
            "trigger trigger resolve",
        ),
        (
            "splunk://a@b",
            "splunk.NotifySplunk.notify_url",
            "entity_id",
            "message_type",
            "WARNING CRITICAL RECOVERY",
        ),
        ("ilert://key", "ilert.NotifyILert.notify_url", "alertKey", "eventType", "ALERT ALERT RESOLVE"),
    ],
    ids=["PagerDuty", "Splunk On-Call", "ilert"],
)
def test_the_end_of_an_incident_resolves_that_incident_alone(watch, url, address, key, action, actions):
    with (
        ScriptedServer({"/": reply(b"{}")}) as service,
        patch(
            f"apprise.plugins.{address}", {"us": service.url} if address.endswith("LOOKUP") else service.url
        ),
    ):
        watch.restart(urls=[url])
        two_incidents(watch)
        watch.clear("gpu-0")
        watch.wait(100)
    warning, outage, end = sent = bodies(service)
    assert [each[action] for each in sent] == actions.split()
    assert warning[key] == end[key] != outage[key]


@pytest.mark.parametrize("name", ["opsgenie", "jira"])
def test_an_opsgenie_alert_is_closed_by_its_alias_even_after_a_restart(watch, name):
    accept = reply(b'{"requestId": "1"}', 202)
    with (
        ScriptedServer({"/alerts": accept}) as service,
        patch.dict(f"apprise.plugins.{name}.{name.upper()}_API_LOOKUP", us=f"{service.url}/alerts"),
    ):
        watch.restart(urls=[f"{name}://key"])
        two_incidents(watch)
        warning, outage = (each["alias"] for each in bodies(service))
        service.routes[f"/alerts/{warning}/close"] = accept
        watch.restart(urls=[f"{name}://key"])
        watch.find("gpu-1", rule="unreachable", severity="critical")
        watch.wait(200)
    assert warning != outage
    assert [(each.target, each.headers["Authorization"]) for each in service.requests[2:]] == [
        (f"/alerts/{warning}/close?identifierType=alias", "GenieKey key")
    ]


def test_alertmanager_peers_get_the_same_exact_labels_even_if_one_was_down(watch):
    labels = {f"label_{number}": "x" for number in range(12)} | {"team": "_ml@infra"}
    routes = {"/api/v2/alerts": reply()}
    with ScriptedServer(routes) as first, ScriptedServer(routes) as second:
        watch.restart(urls=[f"alertmanager://127.0.0.1:{peer.port}" for peer in (first, second)])
        watch.store.update_target("gpu-0", labels=labels)
        second.stop()
        watch.find("gpu-0", rule="backlog")
        watch.wait(30)
        watch.clear("gpu-0")
        watch.find("gpu-0", rule="kv-exhausted")
        watch.wait(5)
        second.start()
        watch.wait(100)
    ((one,), (other,)) = (bodies(peer)[-1] for peer in (first, second))
    assert one["labels"] == other["labels"]
    assert one["labels"].items() > labels.items()
