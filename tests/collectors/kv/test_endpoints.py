"""Finding each rank's publisher, and saying why one is silent."""

import json
import random
import re
import socket
from contextlib import ExitStack, suppress

import pytest

from sglscope.collectors.kv.sockets import plan_feeds
from sglscope.model.messages import message
from sglscope.model.records import KvSharing, KvStream
from sglscope.model.targets import KvEndpoint, Target
from sglscope.sglang.server_info import decode_server_info
from tests.collectors.kv.events import payload, stored
from tests.support.recordings import SERVERS
from tests.support.source import ROOT
from tests.support.waiting import wait_for

REMOTE = Target("a", "http://gpu-a.invalid:30000")


def info(ranks=1, version=None, **config):
    config = json.dumps({"publisher": "zmq", **config})
    return decode_server_info(
        json.dumps({"dp_size": ranks, "version": version, "kv_events_config": config}).encode()
    )


@pytest.fixture
def port():
    """The first of four free ones, below those that the kernel hands out."""
    for first in random.sample(range(12_000, 19_000, 4), 50):
        with suppress(OSError), ExitStack() as probes:
            for number in range(first, first + 4):
                probes.enter_context(socket.socket()).bind(("127.0.0.1", number))
            return first
    raise AssertionError("no free ports")


@pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)
def test_a_recorded_server_info_gives_both_sockets_of_each_rank(recording):
    body = recording.bytes("server_info.json")
    http = json.loads(body)["port"]
    feeds = plan_feeds(REMOTE, decode_server_info(body)).feeds
    assert {rank: (feed.events, feed.replay) for rank, feed in feeds.items()} == {
        rank: (f"tcp://gpu-a.invalid:{http + 10 + rank}", f"tcp://gpu-a.invalid:{http + 20 + rank}")
        for rank in {row["rank"] for row in recording.rows("kv.jsonl")}
    }


def test_a_host_that_the_server_names_is_never_connected_to():
    (feed,) = plan_feeds(
        REMOTE, info(endpoint="tcp://b.invalid:1", replay_endpoint="tcp://b.invalid:2")
    ).feeds.values()
    assert (feed.events, feed.replay) == ("tcp://gpu-a.invalid:1", "tcp://gpu-a.invalid:2")


def test_a_rank_on_another_host_is_replayed_from_there():
    target = Target("a", REMOTE.url, kv_endpoints={1: KvEndpoint("tcp://b.invalid:5558")})
    feeds = plan_feeds(target, info(2, replay_endpoint="tcp://*:6000")).feeds
    assert [feed.replay for feed in feeds.values()] == ["tcp://gpu-a.invalid:6000", "tcp://b.invalid:6001"]


@pytest.mark.parametrize(
    ("server", "options", "cure"),
    [
        (info(publisher="null"), {}, "--kv-events-config"),
        (info(endpoint="ipc:///run/kv"), {}, "--kv-endpoint"),
        (info(), {"kv_events": False}, "--no-kv-events"),
    ],
)
def test_a_target_without_feeds_names_the_flag(watch, server, options, cure):
    watch.follow(server, **options)
    assert cure in str(watch.store.target("a").kv_detail)


def test_ranks_without_a_publisher_are_not_connected_until_they_are_given_one(watch, publishers, port):
    server = info(4, endpoint=f"tcp://*:{port}")
    for rank in (0, 1):
        publishers(f"tcp://127.0.0.1:{port + rank}")
    watch.follow(server)
    watch.row(0, state="partial")
    watch.row(1, state="partial")
    for rank in (2, 3):
        assert f"127.0.0.1:{port + rank}" in str(watch.row(rank, state="not-connected", tiers={}).detail)

    elsewhere = publishers()
    watch.follow(server, kv_endpoints={2: KvEndpoint(elsewhere.events)})
    elsewhere.await_subscriber()
    elsewhere.publish(0)
    watch.row(2, state="exact", blocks=1)
    watch.row(3, state="not-connected")


def test_topics_match_by_prefix(watch, publishers, port):
    publisher = publishers(f"tcp://127.0.0.1:{port}")
    watch.follow(info(endpoint=f"tcp://*:{port}", topic="kv"))
    publisher.await_subscriber()
    for sequence, topic in [(0, b"kv"), (7, b"load"), (1, b"kv/owner/ab")]:
        publisher.send(sequence, payload(stored([sequence])), topic)
    watch.row(state="exact", blocks=2)


def test_a_local_socket_can_be_named(watch, publishers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    publisher = publishers("ipc://events", "ipc://replay")
    publisher.keep(0)
    watch.join(publisher)
    watch.row(state="exact", blocks=1)


def test_a_server_that_connects_is_explained(watch, publishers, port):
    publishers(f"tcp://127.0.0.1:{port}", connect=True)
    watch.follow(info(endpoint=f"tcp://127.0.0.1:{port}"))
    detail = str(watch.row(state="not-connected").detail)
    assert "--kv-bind" in detail
    assert '"bind": true' in detail


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_binding_reaches_a_server_that_connects(watch, publishers, port, host):
    watch.follow(info(endpoint=f"tcp://{host}:{port}", replay_endpoint=f"tcp://*:{port + 1}"), kv_bind=True)
    assert str(watch.row(state="not-connected").detail).startswith("Listening on")
    publisher = publishers(f"tcp://{host}:{port}", f"tcp://127.0.0.1:{port + 1}", connect=True)
    publisher.await_subscriber()
    publisher.keep(0)
    publisher.publish(1)
    watch.row(state="exact", blocks=2)


def test_a_port_check_does_not_hide_a_connected_server(watch, publishers, port):
    watch.follow(info(endpoint=f"tcp://127.0.0.1:{port}"), kv_bind=True)
    publisher = publishers(f"tcp://127.0.0.1:{port}", connect=True)
    publisher.await_subscriber()
    with socket.create_connection(("127.0.0.1", port)) as check:
        check.shutdown(socket.SHUT_WR)
        while check.recv(100):
            pass
    for sequence in range(2):  # a second round, by which the subscriber has surely heard of the check
        publisher.publish(sequence)
        watch.row(state="exact", blocks=sequence + 1)


def test_a_port_in_use_is_named_and_taken_once_it_is_free(watch, port):
    with socket.create_server(("127.0.0.1", port)):
        watch.follow(info(endpoint=f"tcp://127.0.0.1:{port}"), kv_bind=True)
        watch.row(
            detail=message(
                "kv-cannot-listen", endpoint=f"tcp://127.0.0.1:{port}", reason="Address already in use"
            )
        )
    wait_for(lambda: str(watch.row().detail).startswith("Listening on"))


def test_a_forgotten_target_leaves_no_rows(watch, publisher):
    watch.join(publisher)
    watch.row(state="exact")
    watch.subscriber.follow("a", None)
    wait_for(lambda: not watch.store.table(KvStream) and not watch.store.table(KvSharing))


def test_every_recommended_launch_keeps_token_ids_on_loopback():
    hints = [message("kv-off"), message("kv-connects-out", endpoint="tcp://a:1")]
    texts = [*map(str, hints), *(path.read_text() for path in ROOT.glob("docs/*.md"))]
    launches = [each for text in texts for each in re.findall(r"--kv-events-config[\s\\]+'(.*?)'", text)]
    assert len(launches) >= 2
    assert not any("tcp://*" in str(hint) for hint in hints)
    for config in map(json.loads, launches):
        assert config["endpoint"].startswith("tcp://127.0.0.1:")
        assert config["replay_endpoint"].startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize(("version", "listens"), [("0.5.20", True), ("0.5.22", False), ("1.0.1", False)])
def test_we_listen_where_the_release_ignores_bind(version, listens):
    target = Target("a", "http://127.0.0.1:30000", kv_bind=True)
    (feed,) = plan_feeds(target, info(1, version, endpoint="tcp://127.0.0.1:5557", bind=True)).feeds.values()
    assert (feed.events, feed.bind) == ("tcp://127.0.0.1:5557", listens)


def test_a_publisher_on_another_machines_loopback_is_explained_and_not_looked_for_on_ours():
    (feed,) = plan_feeds(REMOTE, info(endpoint="tcp://127.0.0.1:5557", bind=True)).feeds.values()
    assert (feed.events, feed.hint.code) == ("tcp://gpu-a.invalid:5557", "kv-loopback-only")
