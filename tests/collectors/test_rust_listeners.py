"""The Rust front end, scripted in the shapes that SGLang 1.0.1 sends."""

import json
import socket
import threading
from contextlib import suppress

import numpy as np
import pytest

from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.messages import code_of
from sglscope.model.records import KvStream
from sglscope.model.targets import KvEndpoint, Target
from sglscope.sglang.loads import decode_loads
from sglscope.sglang.server_info import decode_server_info
from sglscope.watching.collector import Collector
from tests.collectors.kv.events import payload, stored
from tests.collectors.kv.publisher import Publisher
from tests.support.replies import loads_body, metrics_body, rank
from tests.support.scripted_server import reply
from tests.support.waiting import wait_for


def info_body(own, port, ranks=(0, 1), dp_size=2, kv_port=None):
    listeners = [
        {"port_offset": offset, "dp_rank": each, "http_port": port + offset, "grpc_port": None}
        for offset, each in enumerate(ranks)
    ]
    deployment = {"dp_size": dp_size, "dp_rank": own, "node_listeners": listeners}
    kv = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": kv_port, "dp_size": dp_size}
    info = {"version": "1.0.1", "dp_size": dp_size, "deployment_info": deployment}
    return json.dumps(info | ({"kv_events": kv} if kv_port else {})).encode()


def own_load(number):
    """A rank is told by its running requests. Later ranks have taken more steps."""
    load = rank(0, num_running_reqs=10 + number, decode_moments=[500 * (number + 1), 0, 0, 0, 0, 0])
    return reply(lambda: loads_body(load, process_start_time=1000 + number))


def free_pair():
    for _ in range(50):
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", 0)) as first:
            socket.create_server(("127.0.0.1", first.getsockname()[1] + 1)).close()
            return first.getsockname()[1]
    raise AssertionError("no two free ports in a row")


@pytest.fixture
def node(serve):
    def node(ranks=(0, 1), **options):
        port = free_pair()
        servers = [serve(port=port + offset) for offset in range(2)]
        for number, server in zip(ranks, servers, strict=True):
            server.routes["/v1/loads"] = own_load(number)
            server.routes["/server_info"] = reply(info_body(number, port, ranks, **options))
        servers[0].routes["/metrics"] = reply(metrics_body('num_requests_total{model_name="m"} 4'))
        return servers

    return node


@pytest.fixture
def collect(resources):
    def collect(*targets, timeout_s=10, **more):
        settings = Settings(targets, interval_s=0.05, metrics_interval_s=0.1, timeout_s=timeout_s, **more)
        return resources.enter_context(Collector(settings))

    return collect


def running(store, name="a"):
    sample = store.latest(name, LOADS)
    pairs = zip(sample.keys, sample["num_running_reqs"].tolist(), strict=True) if sample else ()
    return {key: None if np.isnan(value) else value for key, value in pairs}


@pytest.mark.parametrize("given", [0, 1])
def test_any_listener_gives_the_whole_server(node, collect, given):
    servers = node()
    collector = collect(Target("a", servers[given].url, api_key="key"))
    store = collector.store
    wait_for(lambda: running(store) == {0: 10, 1: 11} and servers[0].calls("/metrics") > 1)
    assert set(store.series("a", ["num_running_reqs"])["num_running_reqs"][:, 0]) == {10}
    assert (store.target("a").state, store.target("a").detail, store.events()) == ("up", None, [])
    assert servers[1].calls("/metrics") == 0
    assert {each.headers["Authorization"] for server in servers for each in server.requests} == {"Bearer key"}
    replayed = decode_loads(collector.writers["a"].last_reply.body)
    assert (replayed.ranks, replayed["num_running_reqs"].tolist()) == ((0, 1), [10, 11])


@pytest.mark.parametrize("failing", [0, 1])
def test_a_listener_that_fails_is_a_missing_rank_and_no_restart(node, watch, failing):
    servers = node()
    store = watch(servers[0].url)
    wait_for(lambda: running(store) == {0: 10, 1: 11})
    servers[failing].stop()
    wait_for(lambda: code_of(store.target("a").detail) == "listener-failed")
    assert (store.target("a").state, running(store)) == ("up", {0: 10, 1: 11} | {failing: None})
    servers[failing].start()
    wait_for(lambda: running(store) == {0: 10, 1: 11} and store.target("a").detail is None)
    assert [event for event in store.events() if event.kind in ("restart", "gap")] == []
    for server in servers:
        server.stop()
    wait_for(lambda: store.target("a").state == "unreachable")


def test_a_hung_listener_does_not_slow_the_others(node, watch):
    first, second = node()
    second.routes["/v1/loads"] = lambda peer: peer.pause(60)
    store = watch(first.url, timeout_s=1)
    wait_for(lambda: first.calls("/v1/loads") > 3 * second.calls("/v1/loads") + 5)
    assert running(store) == {0: 10}


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_behind_a_proxy_one_rank_is_seen_under_its_true_number(node, serve, watch, prefix):
    first, second = node()
    front = second if prefix else serve()
    front.routes |= {prefix + path: behaviour for path, behaviour in second.routes.items()}
    store = watch(front.url + prefix)
    wait_for(lambda: code_of(store.target("a").metrics_detail) == "metrics-on-first-listener")
    wait_for(lambda: code_of(store.target("a").detail) == "one-listener")
    assert (running(store), first.requests) == ({1: 11}, [])


def test_a_late_server_info_leaves_no_false_rank_behind(node, serve, watch):
    _, second = node()
    released = threading.Event()
    slow = {"/server_info": lambda peer: released.wait(20) and second.routes["/server_info"](peer)}
    store = watch(serve(second.routes | slow).url)
    wait_for(lambda: running(store))
    released.set()
    wait_for(lambda: running(store) == {1: 11})


def test_listeners_that_are_separate_targets_count_nothing_twice(node, collect):
    first, second = node()
    a, b = Target("a", first.url), Target("b", f"http://localhost:{second.port}", metrics_url=first.url)
    collector = collect(a, b)
    store = collector.store
    wait_for(lambda: code_of(store.target("b").metrics_detail) == "metrics-of-other-target")
    wait_for(lambda: (running(store), running(store, "b")) == ({0: 10}, {1: 11}))
    wait_for(lambda: store.target("a").metrics_detail is None)
    collector.watch([a])
    wait_for(lambda: running(store) == {0: 10, 1: 11})
    collector.watch([a, b])
    wait_for(lambda: (running(store), running(store, "b")) == ({0: 10}, {1: 11}))


def test_shards_count_nothing_twice(node, collect):
    targets = [Target(name, server.url) for name, server in zip("ab", node(), strict=True)]
    stores = [collect(*targets, shard=(index, 2)).store for index in range(2)]
    wanted = {"a": {0: 10}, "b": {1: 11}}
    wait_for(lambda: {t.name: running(store, t.name) for store in stores for t in store.targets()} == wanted)


def test_a_later_node_has_its_own_ranks(node, watch):
    store = watch(node(ranks=(2, 3), dp_size=4)[0].url)
    wait_for(lambda: code_of(store.target("a").detail) == "other-nodes")
    assert running(store) == {2: 12, 3: 13}


def test_the_python_front_end_can_take_the_port(node, watch):
    first, second = node()
    store = watch(first.url)
    wait_for(lambda: running(store) == {0: 10, 1: 11})
    first.stop()
    second.stop()
    wait_for(lambda: store.target("a").state == "unreachable")
    first.routes = {"/v1/loads": reply(loads_body(rank(0), rank(1))), "/server_info": reply(b"{}")}
    first.start()
    wait_for(lambda: running(store) == {0: 3, 1: 3} and store.target("a").detail is None)


@pytest.mark.parametrize("apart", [False, True])
def test_each_cache_is_counted_once_and_under_its_own_rank(node, collect, resources, apart):
    port = free_pair()
    publishers = [Publisher(f"tcp://127.0.0.1:{port + offset}") for offset in range(2)]
    for publisher in publishers:
        resources.callback(publisher.close)
    first, second = node(kv_port=port)
    targets = [Target("a", first.url), Target("b", second.url)][: 1 + apart]
    store = collect(*targets).store
    for publisher, blocks in zip(publishers, (32, 36), strict=True):
        publisher.await_subscriber()
        publisher.send(0, payload(stored(range(1, blocks + 1), page=16)))

    def counts():
        rows = store.table(KvStream)
        return {(row.target, row.dp_rank): sum(tier.tokens for tier in row.tiers.values()) for row in rows}

    wait_for(lambda: counts() == {("a", 0): 512, ("b" if apart else "a", 1): 576})


def test_a_kv_endpoint_of_another_targets_rank_is_left_to_that_target(node, collect):
    first, second = node()
    endpoints = {number: KvEndpoint(f"tcp://127.0.0.1:{first.port}") for number in (0, 1)}
    store = collect(Target("a", first.url), Target("b", second.url, kv_endpoints=endpoints)).store
    wait_for(lambda: [row.dp_rank for row in store.table(KvStream, "b")] == [1])


@pytest.mark.parametrize(
    "change", [{"port_offset": 7}, {"http_port": 22}, {"dp_rank": 0}, {"dp_rank": -1}, {"dp_rank": "1"}]
)
def test_a_table_that_contradicts_itself_is_ignored(change):
    info = json.loads(info_body(0, 30000))
    info["deployment_info"]["node_listeners"][1] |= change
    assert decode_server_info(json.dumps(info).encode()).node is None
