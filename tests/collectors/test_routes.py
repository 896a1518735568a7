"""Which routes a running collector asks for, across releases, upgrades and restarts."""

import re

import pytest

from sglscope.collectors.loads import reader as load_routes
from sglscope.model.catalog import LOADS
from sglscope.model.records import Caller
from tests.collectors.stores import event_kinds, reaches, wait_for_polls
from tests.support.faults import healthy
from tests.support.replies import get_load_body
from tests.support.scripted_server import reply
from tests.support.waiting import wait_for

SERVER_ERROR = reply(b"Internal Server Error", 500)


def asked_of(fleet):
    return re.findall(r'"GET (\S+)', fleet.servers[0].log_path.read_text())


def test_a_current_server_never_sees_a_legacy_call_even_across_a_restart(simulate, watch):
    fleet = simulate()
    store = watch(fleet.servers[0].url)
    wait_for(lambda: store.target("a").settings)
    fleet.stop("gpu-a")
    reaches(store, "unreachable", "refused")
    fleet.start("gpu-a")
    wait_for(lambda: asked_of(fleet).count("/server_info") == 2)
    wait_for_polls(store, 10)
    assert set(asked_of(fleet)) == {"/v1/loads", "/server_info", "/metrics"}
    assert asked_of(fleet).count("/server_info") == 2


@pytest.mark.parametrize("release", ["0.5.7", "0.5.12", "0.5.15", "0.5.20", "1.0.1"])
def test_a_restart_is_noticed_once(simulate, watch, release):
    fleet = simulate(release=release)
    store = watch(fleet.servers[0].url)
    reaches(store, "up")
    fleet.stop("gpu-a")
    reaches(store, "unreachable", "refused")
    fleet.start("gpu-a")
    reaches(store, "up")
    wait_for_polls(store, 3)
    assert event_kinds(store).count("restart") == 1


def test_an_old_server_is_read_by_the_legacy_route_until_it_is_upgraded(simulate, watch):
    fleet = simulate(release="0.5.7")
    store = watch(fleet.servers[0].url)
    assert reaches(store, "up", "the legacy /get_load is read").source == "/get_load"
    assert "/get_load" not in asked_of(fleet)  # ours all carry a query
    fleet.stop("gpu-a")
    reaches(store, "unreachable", "refused")
    calls = asked_of(fleet).count("/get_load?source=sglscope")
    fleet.start("gpu-a", "1.0.1")
    info = reaches(store, "up")
    assert (info.source, info.version, info.detail) == ("/v1/loads", "1.0.1", None)
    assert asked_of(fleet).count("/get_load?source=sglscope") == calls > 0


def test_our_own_legacy_calls_are_no_strangers(simulate, watch):
    store = watch(simulate(release="0.5.7").servers[0].url)
    wait_for(lambda: any(row.calls > 20 for row in store.table(Caller)))
    assert [(row.route, row.own) for row in store.table(Caller)] == [("/get_load", True)]


def test_an_upgrade_behind_a_proxy_is_found_by_asking_again(serve, watch, monkeypatch):
    monkeypatch.setattr(load_routes, "_RECHECK_S", 0.2)
    server = serve({"/get_load": reply(get_load_body()), "/server_info": reply(b'{"version": "0.5.7"}')})
    store = watch(server.url)
    wait_for(lambda: store.target("a").version)
    server.routes["/v1/loads"] = healthy()
    wait_for(lambda: store.target("a").source == "/v1/loads")
    wait_for_polls(store, 3)
    assert event_kinds(store) == ["restart"]


def test_a_lasting_500_names_its_known_cause_and_calls_no_legacy_route(serve, watch):
    server = serve({"/v1/loads": SERVER_ERROR, "/get_load": reply(get_load_body())})
    assert "--legacy-on-error" in str(reaches(watch(server.url), "bad-reply", "fastapi<0.137").detail)
    assert server.calls("/get_load") == 0


def test_a_release_without_that_fault_is_not_given_its_cure(serve, watch):
    server = serve(
        {"/v1/loads": SERVER_ERROR, "/server_info": reply(b'{"version": "1.0.1", "model_path": "m"}')}
    )
    store = watch(server.url)
    wait_for(lambda: store.target("a").version == "1.0.1")
    polls = store.target("a").failed_polls
    wait_for(lambda: store.target("a").failed_polls > polls + 4)
    assert str(store.target("a").detail) == "/v1/loads answered HTTP 500. Check the server's log."


def test_on_request_a_500_falls_back_to_the_legacy_route(serve, watch):
    server = serve({"/v1/loads": SERVER_ERROR, "/get_load": reply(get_load_body())})
    aggregate = reaches(watch(server.url, legacy_on_error=True), "up").aggregate
    assert (aggregate["total_running_reqs"], aggregate["total_waiting_reqs"]) == (5, 2)


def test_a_500_with_nothing_to_fall_back_on_is_still_called_a_500(serve, watch):
    store = watch(serve({"/v1/loads": SERVER_ERROR}).url, legacy_on_error=True)
    assert list(reaches(store, "bad-reply", "no /get_load").bad_replies) == ["HTTP 500"]


def test_something_else_is_not_sglang_and_is_not_pestered(serve, watch):
    server = serve()
    store = watch(server.url)
    reaches(store, "bad-reply", "not an SGLang server")
    wait_for_polls(store, 5)
    assert server.calls("/get_load") == 1


def test_a_router_gets_no_legacy_call(serve, watch):
    server = serve({"/workers": reply(b'{"workers": []}')})
    store = watch(server.url)
    wait_for(lambda: "a" not in [info.name for info in store.targets()])  # its workers take its place
    assert server.calls("/get_load") == 0


def test_a_frozen_rank_ages_while_the_other_beats(simulate, watch):
    fleet = simulate()
    store = watch(fleet.servers[0].url)
    reaches(store, "up")
    fleet.freeze("gpu-a", 1)

    def ages():
        return store.latest("a", LOADS)["heartbeat_age_s"]

    wait_for(lambda: ages()[1] >= ages()[0] + 0.7)
    assert store.target("a").state == "up"
    fleet.thaw("gpu-a", 1)
    wait_for(lambda: ages()[1] == 0)


def test_a_frozen_rank_of_an_old_release_is_a_timeout(simulate, watch):
    fleet = simulate(release="0.5.12")
    store = watch(fleet.servers[0].url, timeout_s=0.4)
    reaches(store, "up")
    fleet.freeze("gpu-a", 0)
    reaches(store, "timeout", "may be hung")
    fleet.thaw("gpu-a", 0)
    reaches(store, "up")
    assert "restart" not in event_kinds(store)


def test_a_server_without_metrics_names_the_flag(simulate, watch):
    store = watch(simulate(metrics=False).servers[0].url)
    wait_for(lambda: "--enable-metrics" in str(store.target("a").metrics_detail))
    assert store.target("a").aggregate["avg_throughput"] is None
