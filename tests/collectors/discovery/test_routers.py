import json
from dataclasses import replace

import pytest

from sglscope.collectors.discovery.look_ups import RouterLookUp
from sglscope.common.errors import DecodeError, InputError
from sglscope.config.settings import Settings
from sglscope.model.catalog import LOADS
from sglscope.model.records import Caller, Finding
from sglscope.model.targets import parse_target
from sglscope.sglang.router import Worker, decode_workers
from tests.support.collectors import problem, states, wait_for_states
from tests.support.recordings import ROUTER
from tests.support.replies import loads_body, rank
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for


def listing(*workers, **fields):
    return reply(json.dumps({"workers": [{"url": worker.url, **fields} for worker in workers]}).encode())


@pytest.fixture
def router(enter):
    return lambda *workers, **fields: enter(ScriptedServer({"/workers": listing(*workers, **fields)}))


@pytest.mark.parametrize("setting", ["default", "dp_aware"])
def test_a_recorded_list_gives_each_worker_once(setting):
    workers = decode_workers("/workers", ROUTER.bytes(f"workers-{setting}.json"))
    assert sorted(workers) == [Worker("http://127.0.0.1:31700", None), Worker("http://127.0.0.1:31750", None)]


@pytest.mark.parametrize("body", [b"[]", b'{"workers": 4}', b"<html>"])
def test_what_is_no_worker_list_is_refused(body):
    with pytest.raises(DecodeError):
        decode_workers("/workers", body)


def test_a_router_gives_way_to_its_workers_and_is_asked_nothing_that_reaches_them(collect, router, worker):
    workers = [worker(), worker()]
    front = router(*workers)
    collector = collect(front.url)
    wait_for(collector.settled)
    assert states(collector) == {server.url: "up" for server in workers}
    wait_for(lambda: "/readiness" in {request.target for request in front.requests})
    assert {request.target for request in front.requests} == {"/v1/loads", "/workers", "/readiness"}
    assert collector.store.events() == []
    assert collector.store.origin.problems == ()


@pytest.mark.parametrize(
    "odd", [{"url": "ipc:///run/planted.sock"}, {"url": "http://me:planted@[::1"}, {"url": ""}, {}, 7, None]
)
def test_a_worker_that_cannot_be_polled_is_skipped_with_a_notice(collect, router, worker, odd):
    usual, undetected, other = worker(), worker(), worker()
    entries = [
        odd,
        {"url": other.url, "runtime_type": "vllm"},
        {"url": usual.url, "runtime_type": "sglang"},
        {"url": undetected.url, "runtime_type": "unspecified"},
    ]
    front = router()
    front.routes["/workers"] = reply(json.dumps({"workers": entries}).encode())
    collector = collect(front.url)
    wait_for_states(collector, up=[usual, undetected])
    notice = problem(collector)
    assert (notice.count("Skipped 1 "), "vllm" in notice, "planted" in notice) == (2, True, False)
    assert other.requests == []
    front.routes["/workers"] = listing(usual, undetected)
    wait_for(lambda: not collector.store.origin.problems)


def test_an_old_router_is_read_through_list_workers(collect, enter, worker):
    server = worker()
    front = enter(ScriptedServer({"/list_workers": reply(json.dumps({"urls": [server.url]}).encode())}))
    wait_for_states(collect(front.url), up=[server])


def test_a_router_that_wants_a_key_says_so(collect, enter):
    front = enter(ScriptedServer({"/workers": reply(status=401)}))
    collector = collect(front.url)
    wait_for(lambda: states(collector) == {front.url: "unauthorized"})


def test_a_plain_server_is_never_asked_for_workers(collect, worker):
    server = worker()
    wait_for(collect(server.url).settled)
    assert server.calls("/workers") == 0


def test_the_routers_word_for_a_role_holds_unless_the_worker_has_its_own(collect, router, worker):
    silent = worker()
    outspoken = worker(lambda: loads_body(rank(disaggregation={"mode": "decode"})))
    collector = collect("front=" + router(silent, outspoken, worker_type="prefill").url)
    wait_for(collector.settled)
    assert {info.url: (info.role, info.labels) for info in collector.store.targets()} == {
        silent.url: ("prefill", {"router": "front", "role": "prefill"}),
        outspoken.url: ("decode", {"router": "front", "role": "decode"}),
    }


def test_a_worker_that_is_also_given_or_behind_two_routers_is_one_target(collect, router, worker):
    given, shared = worker(), worker()
    collector = collect(router(given, shared).url, router(shared).url, f"mine={given.url}")
    wait_for(collector.settled)
    assert [info.name for info in collector.store.targets()] == ["mine", f"127.0.0.1:{shared.port}"]


def test_a_key_goes_to_the_routers_workers_and_to_no_other_server(collect, router, worker):
    own, other = worker(), worker()
    collector = collect()
    keyed = replace(parse_target(router(own).url), api_key="secret")
    collector.watch([keyed, parse_target(router(other).url)])
    wait_for_states(collector, up=[own, other])
    assert {request.headers.get("Authorization") for request in own.requests} == {"Bearer secret"}
    assert {request.headers.get("Authorization") for request in other.requests} == {None}


def test_a_remote_routers_loopback_is_not_ours():
    look_up = RouterLookUp(parse_target("http://me:password@front.invalid:8000"))
    target = look_up.target_of(Worker("http://127.0.0.1:30001", None))
    assert (target.url, target.basic_auth) == ("http://front.invalid:30001", None)


def test_a_departed_worker_keeps_its_history_and_can_come_back(collect, router, worker):
    stays, leaves = worker(), worker()
    front = router(stays, leaves)
    collector = collect(front.url)
    wait_for_states(collector, up=[stays, leaves])
    front.routes["/workers"] = listing(stays)
    wait_for_states(collector, up=[stays], departed=[leaves])
    running = collector.store.series(f"127.0.0.1:{leaves.port}", ["num_running_reqs"])["num_running_reqs"]
    assert running[[0, -1], 0] == pytest.approx([3, float("nan")], nan_ok=True)
    front.routes["/workers"] = listing(stays, leaves)
    wait_for_states(collector, up=[stays, leaves])


def test_the_finding_of_a_dead_worker_ends_when_it_departs(collect, router, worker):
    stays, dies = worker(), worker()
    front = router(stays, dies)
    collector = collect(front.url)
    dies.stop()
    wait_for(lambda: collector.store.table(Finding))
    front.routes["/workers"] = listing(stays)
    wait_for(lambda: not collector.store.table(Finding))


def test_a_departed_worker_is_dropped_once_its_history_has_aged_out(collect, router, worker):
    stays, leaves = worker(), worker()
    front = router(stays, leaves)
    collector = collect(front.url, retention_s=600, minute_retention_s=3600)
    wait_for_states(collector, up=[stays, leaves])
    front.routes["/workers"] = listing(stays)
    wait_for_states(collector, up=[stays], departed=[leaves])
    collector.evaluate(collector.store.now() + 3000)
    assert leaves.url in states(collector)
    collector.evaluate(collector.store.now() + 3601)
    assert leaves.url not in states(collector)
    assert collector.store.latest(f"127.0.0.1:{leaves.port}", LOADS) is None


def test_a_router_that_goes_down_leaves_its_last_list_and_a_problem(collect, router, worker):
    server = worker()
    front = router(server)
    collector = collect(front.url)
    wait_for(collector.settled)
    front.stop()
    assert "Its last list is kept" in problem(collector)
    assert states(collector) == {server.url: "up"}
    front.start()
    wait_for(lambda: not collector.store.origin.problems)


def test_a_router_that_starts_late_is_still_recognised(collect, router, worker):
    server = worker()
    front = router(server)
    front.stop()
    collector = collect(front.url)
    wait_for(lambda: collector.store.table(Finding))
    front.start()
    wait_for_states(collector, up=[server])
    wait_for(lambda: not collector.store.table(Finding))


def test_a_router_without_workers_says_so(collect, router):
    collector = collect(router().url)
    wait_for(collector.settled)
    assert "lists no servers" in problem(collector)


def test_a_log_path_with_a_port_in_it_gives_each_worker_its_own(collect, router, worker, tmp_path):
    called, other = worker(), worker()
    line = '[2026-01-05 10:00:00] INFO:     10.0.0.9:5123 - "GET /get_load HTTP/1.1" 200 OK\n'
    (tmp_path / f"127.0.0.1-{called.port}.log").write_text(line)
    collector = collect(router(called, other).url, options={"logs": (f"{tmp_path}/{{host}}-{{port}}.log",)})
    (caller,) = wait_for(lambda: [row for row in collector.store.table(Caller) if not row.own])
    assert (caller.target, caller.caller) == (f"127.0.0.1:{called.port}", "10.0.0.9")


def test_one_servers_log_for_a_whole_router_is_refused_in_words(collect, router, worker, tmp_path):
    (tmp_path / "all.log").write_text("[2026-01-05 10:00:04] The server is fired up and ready to roll!\n")
    collector = collect(router(worker()).url, options={"logs": (str(tmp_path / "all.log"),)})
    assert "Put {host} and {port} in its path" in problem(collector)
    wait_for(collector.settled)
    assert [writer.logs for writer in collector.writers.values()] == [[]]


def test_shards_split_a_routers_workers_and_none_moves_when_one_leaves(collect, router, worker):
    workers = [worker() for _ in range(8)]
    front = router(*workers)
    shards = [collect(front.url, shard=(index, 3)) for index in range(3)]
    wait_for(lambda: all(shard.settled() for shard in shards))
    before = [set(states(shard)) for shard in shards]
    assert sorted(url for share in before for url in share) == sorted(server.url for server in workers)
    front.routes["/workers"] = listing(*workers[1:])
    wait_for(lambda: any(states(shard).get(workers[0].url) == "departed" for shard in shards))
    assert [set(states(shard)) for shard in shards] == before


def test_another_shards_server_is_asked_once_and_no_more(collect, worker):
    servers = [worker() for _ in range(20)]
    collector = collect(*(server.url for server in servers), shard=(0, 4))
    wait_for(collector.settled)
    assert {len(server.requests) for server in servers if server.url not in states(collector)} == {1}


@pytest.mark.parametrize("shard", [(2, 2), (-1, 2), (0, 0)])
def test_a_shard_outside_its_count_is_refused(shard):
    with pytest.raises(InputError, match="from 0 to N-1"):
        Settings(shard=shard)
