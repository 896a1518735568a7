import socket
import threading

import pytest

from sglscope.common.errors import InputError
from tests.support.collectors import problem, states, wait_for_states
from tests.support.waiting import wait_for


@pytest.fixture
def zone(monkeypatch):
    """Stands in for the resolver: the addresses of each name, or a function that gives them."""
    names, resolve = {}, socket.getaddrinfo

    def getaddrinfo(host, port, *_, **__):
        found = names.get(host, [host])
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [
            row for one in (found() if callable(found) else found) for row in resolve(one, port, **numeric)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


def test_each_address_is_a_target_for_as_long_as_it_is_listed(collect, zone, worker):
    server = worker()
    zone["pods.invalid"] = ["127.0.0.1", "127.0.0.2", "127.0.0.1"]
    collector = collect(f"pods=dns+http://pods.invalid:{server.port}", options={"labels": {"zone": "a"}})
    wait_for(collector.settled)
    second = f"http://127.0.0.2:{server.port}"
    assert states(collector) == {server.url: "up", second: "unreachable"}
    assert collector.store.targets()[0].labels == {"zone": "a", "dns": "pods"}
    zone["pods.invalid"] = ["127.0.0.1"]
    wait_for(lambda: states(collector) == {server.url: "up", second: "departed"})


def test_a_dual_stack_pod_counts_once(collect, zone, worker):
    server = worker()
    zone["pods.invalid"] = ["::1", "127.0.0.1"]
    wait_for_states(collect(f"dns+http://pods.invalid:{server.port}"), up=[server])


def test_an_ipv6_address_gets_its_brackets(collect, zone, worker):
    port = worker().port
    zone["pods.invalid"] = ["::1"]
    collector = collect(f"dns+http://pods.invalid:{port}")
    assert list(wait_for(lambda: states(collector))) == [f"http://[::1]:{port}"]


def test_a_failed_look_up_keeps_the_last_list(collect, zone, worker):
    server = worker()
    zone["pods.invalid"] = ["127.0.0.1"]
    collector = collect(f"dns+http://pods.invalid:{server.port}")
    wait_for(collector.settled)
    del zone["pods.invalid"]
    assert "DNS gave no address for pods.invalid" in problem(collector)
    assert states(collector) == {server.url: "up"}


def test_a_slow_resolver_delays_no_plain_target(collect, zone, worker):
    server, answer = worker(), threading.Event()
    zone["pods.invalid"] = lambda: answer.wait(30) and ["127.0.0.1"]
    collector = collect(f"dns+http://pods.invalid:{server.port}", server.url, timeout_s=30)
    wait_for_states(collector, up=[server])
    assert not collector.settled()
    answer.set()
    wait_for(collector.settled)


def test_one_log_for_all_the_addresses_is_refused(collect, zone):
    with pytest.raises(InputError, match="One log cannot stand for all"):
        collect("dns+http://pods.invalid:1", options={"logs": ("server.log",)})
