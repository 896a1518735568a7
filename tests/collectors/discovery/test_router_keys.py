import pytest

from sglscope.cli.flags import WatchFlags
from sglscope.common.errors import InputError
from sglscope.model.messages import code_of
from sglscope.server.exporter import render
from tests.collectors.discovery.test_routers import listing
from tests.support.collectors import problem, wait_for_states
from tests.support.replies import get_load_body
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

KEYS = {"api_key": "of-workers", "router_key": "planted-admin"}


def guarded(key, *workers):
    def behave(peer):
        (listing(*workers) if peer.headers["Authorization"] == f"Bearer {key}" else reply(status=401))(peer)

    return {"/workers": behave}


def keys_seen(server):
    return {request.headers.get("Authorization") for request in server.requests}


def test_the_router_gets_its_key_and_no_worker_does(collect, enter, worker):
    listed_old, given_old = (enter(ScriptedServer({"/get_load": reply(get_load_body())})) for _ in range(2))
    workers = [worker(), listed_old]
    front = enter(ScriptedServer(guarded("planted-admin", *workers)))
    collector = collect(front.url, given_old.url, options=KEYS)
    wait_for_states(collector, up=[*workers, given_old])
    assert [keys_seen(server) for server in (*workers, given_old)] == [{"Bearer of-workers"}] * 3
    assert {each.target for each in front.requests if "planted" in str(each.headers)} == {"/workers"}


def test_another_shards_router_is_found_with_its_key(collect, enter, worker):
    server = worker()
    front = enter(ScriptedServer(guarded("planted-admin", server)))
    shards = [collect(front.url, options=KEYS, shard=(index, 2)) for index in range(2)]
    wait_for(lambda: [info.url for shard in shards for info in shard.store.targets()] == [server.url])


@pytest.mark.parametrize("options", [KEYS, {"api_key": "of-workers"}])
def test_a_router_that_takes_the_servers_key_still_gets_it(collect, enter, worker, options):
    server = worker()
    wait_for_states(
        collect(enter(ScriptedServer(guarded("of-workers", server))).url, options=options), [server]
    )


@pytest.mark.parametrize(("options", "code"), [(KEYS, "router-key-refused"), ({}, "router-key-needed")])
def test_a_missing_or_wrong_key_is_named_and_not_shown(collect, enter, caplog, options, code):
    collector = collect(enter(ScriptedServer(guarded("another"))).url, options=options)
    wait_for(lambda: code_of(collector.store.targets()[0].detail) == code)
    shown = (collector.store.targets(), collector.store.events(), collector.settings, render(collector.store))
    assert "planted" not in repr(shown) + caplog.text


def test_a_key_that_is_withdrawn_leaves_the_last_list(collect, enter, worker):
    server = worker()
    front = enter(ScriptedServer(guarded("planted-admin", server)))
    collector = collect(front.url, options=KEYS)
    wait_for_states(collector, up=[server])
    front.routes = guarded("another")
    assert "did not accept the router key" in problem(collector)
    wait_for_states(collector, up=[server])


def test_each_source_of_the_key_in_its_order(tmp_path, monkeypatch):
    def keys(text="", **flags):
        (tmp_path / "config.toml").write_text(text)
        target = WatchFlags(config=tmp_path / "config.toml", **flags).settings(["router"]).targets[0]
        return target.api_key, target.router_key

    monkeypatch.setenv("SGLANG_API_KEY", "a")
    monkeypatch.setenv("SGLSCOPE_ROUTER_KEY", "variable")
    monkeypatch.setenv("ADMIN", "named")
    (tmp_path / "key").write_text("file\n")
    assert keys() == ("a", "variable")
    assert keys('defaults.router_key_env = "ADMIN"') == ("a", "named")
    assert keys('defaults.router_key_file = "key"') == ("a", "file")
    assert keys('defaults.router_key = "config"', router_key="flag") == ("a", "flag")
    assert keys(router_key_file=str(tmp_path / "key")) == ("a", "file")
    assert keys('targets = [{url = "b", router_key = "own"}]', router_key="flag") == ("a", "own")
    with pytest.raises(InputError, match="router_key_env: the variable that it names is not set"):
        keys('defaults.router_key_env = "planted-admin"')
