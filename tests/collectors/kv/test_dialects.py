"""Every wire dialect and recording, over real sockets."""

import gc
import json
import pickle

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.model.records import KvSharing, KvStream
from sglscope.sglang.kv_events import Cleared, Removed, Stored, decode_batch, decode_message
from tests.collectors.kv.events import payload, removed, stored
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import DATA, SERVERS, Recording

DIALECTS = sorted((DATA / "kv-frames").glob("*.jsonl"))
each_dialect = pytest.mark.parametrize("path", DIALECTS, ids=lambda path: path.stem)
each_recording = pytest.mark.parametrize("recording", SERVERS, ids=lambda recording: recording.name)


def read_dialect(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return rows, json.loads(path.with_suffix(".expected.json").read_text())


def send(publisher, row):
    publisher.send(row["seq"], bytes.fromhex(row["payload_hex"]), bytes.fromhex(row["topic_hex"]))


def resident_tokens(rows):
    """By a reading of a one-tier stream that shares nothing with the product's."""
    sizes = {}
    for row in rows:
        for event in msgspec.msgpack.decode(bytes.fromhex(row["payload_hex"]))[1]:
            if isinstance(event, list):
                event = dict(
                    zip(("type", "block_hashes", "parent", "tokens", "block_size"), event, strict=False)
                )
            if event["type"] == "AllBlocksCleared":
                sizes.clear()
            for block in event.get("block_hashes", ()):
                sizes[block] = event["block_size"] if event["type"] == "BlockStored" else 0
    return sum(sizes.values())


@each_dialect
def test_a_dialect_adds_up_to_its_expected_contents(watch, publisher, path):
    rows, expected = read_dialect(path)
    watch.join(publisher, replay=False)
    for row in rows:
        send(publisher, row)
    row = watch.row(tokens=expected["resident_tokens"], clears=expected["clears"])
    assert {name: tier.blocks for name, tier in row.tiers.items() if tier.blocks} == expected[
        "resident_blocks"
    ]
    assert (row.state, row.lost_batches, row.decode_errors) == ("exact", 0, 0)


@each_dialect
def test_a_dialect_decodes_to_its_expected_totals(path):
    rows, expected = read_dialect(path)
    events = [event for row in rows for event in decode_batch(0, bytes.fromhex(row["payload_hex"])).events]
    stores = [event for event in events if isinstance(event, Stored)]
    totals = {
        "blocks_stored": sum(len(event.hashes) for event in stores),
        "tokens_stored": sum(len(event.hashes) * event.block_size for event in stores),
        "negative_hashes_stored": sum(block < 0 for event in stores for block in event.hashes),
        "blocks_removed": sum(len(event.hashes) for event in events if isinstance(event, Removed)),
        "clears": events.count(Cleared()),
    }
    assert totals == {name: expected[name] for name in totals}


@each_recording
def test_a_recording_adds_up_before_its_flush_and_at_its_end(watch, publisher, recording):
    rows = [row for row in recording.rows("kv.jsonl") if row["rank"] == 0]
    before_flush = [row for row in rows if row["t"] < recording.facts["flushes"][-1]["t"] - 1]
    tier = "unspecified" if recording.name == "0.5.7" else "GPU"
    watch.join(publisher, replay=False)
    for row in before_flush:
        send(publisher, row)
    watch.row(tokens={tier: resident_tokens(before_flush)})
    for row in rows[len(before_flush) :]:
        send(publisher, row)
    at_end = resident_tokens(rows)
    watch.row(tokens={tier: at_end} if at_end else {}, state="exact", lost_batches=0, decode_errors=0)


@each_recording
def test_a_recorded_replay_holds_the_batches_that_were_published(recording):
    replies = [
        row["frames_hex"] for row in recording.rows("kv-replay.jsonl") if row["direction"] == "received"
    ]
    *batches, end = [decode_message(list(map(bytes.fromhex, frames))) for frames in replies]
    rank = recording.facts["replay"]["rank"]
    published = {row["seq"]: row["payload_hex"] for row in recording.rows("kv.jsonl") if row["rank"] == rank}
    assert end is None
    assert len(batches) >= 12
    assert batches == [decode_batch(b.sequence, bytes.fromhex(published[b.sequence])) for b in batches]


def test_joining_after_the_traffic_gives_the_servers_own_evictable_tokens(watch, publishers):
    ranks = [publishers(), publishers()]
    for row in Recording("1.0.1").rows("kv.jsonl"):
        ranks[row["rank"]].buffer[row["seq"]] = bytes.fromhex(row["payload_hex"])
    watch.join(*ranks)
    watch.row(0, state="exact", tokens={"GPU": 3936})
    watch.row(1, state="exact", tokens={"GPU": 4032})


def test_a_played_recording_gives_the_same_and_finds_the_shared_prefixes():
    store = played(recorded_exchanges(Recording("1.0.1"))).store
    assert [row.tiers["GPU"].tokens for row in store.table(KvStream)] == [3936, 4032]
    assert [row.capacity_tokens for row in store.table(KvStream)] == [4096, 4096]
    assert (store.series("a", ["kv_shared_share"])["kv_shared_share"] > 0.1).any()
    assert store.table(KvSharing)[0].peer_ranks == 2
    assert store.target("a").kv_detail is None


def test_known_events_apply_beside_an_unknown_one(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.send(0, payload(stored([7, 8, 9], medium=None)))
    mixed = (
        ["BlockRemoved", [7]],
        {"type": "BlockRemoved", "block_hashes": [8], "x": 1},
        ["BlockMoved", [9]],
    )
    publisher.send(1, payload(*mixed))
    watch.row(
        tokens={"unspecified": 4}, decode_errors=1, last_error="an event of an unknown shape", state="partial"
    )


def test_pairs_of_token_ids_count_as_one_token_each(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.send(0, payload(["BlockStored", [1], None, [[4, 5], [5, 6]], 2, None, "GPU"]))
    watch.row(blocks=1, tokens={"GPU": 2})


def test_a_batch_keeps_neither_token_ids_nor_salts_nor_the_payload():
    tokens = [0x5EC2E7] * 4
    body = payload(["BlockStored", [1], None, tokens, 4, None, "GPU", {"cache_salt": "tenant-salt"}])
    batch = decode_batch(0, body)
    assert batch.events == [Stored("GPU", [1], 4)]
    reachable = [batch]
    for item in reachable:
        reachable += [each for each in gc.get_referents(item) if not isinstance(each, type)]
    assert not [item for item in reachable if isinstance(item, bytes | memoryview | msgspec.Raw)]
    assert not {tokens[0], "tenant-salt"} & {item for item in reachable if isinstance(item, int | str)}


@pytest.mark.parametrize(
    "event",
    [
        stored([1]) | {"block_size": 0},
        {"type": "BlockStored", "block_hashes": [1], "token_ids": [1]},
        ["BlockStored", [1], None, [1]],
        removed([2**63]),
        removed(["abc"]),
        removed([1], medium="x" * 101),
        None,
    ],
)
def test_a_malformed_event_is_an_error_that_quotes_nothing(event):
    batch = decode_batch(0, payload(event, removed([5])))
    assert (batch.events, batch.errors, batch.error) == (
        [Removed("GPU", [5])],
        1,
        "an event of an unknown shape",
    )


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>",
        pickle.dumps([1.0, []]),
        payload(stored([1]))[:-9],
        payload(time=float("nan")),
        b"\x92\x01" + b"\x91" * 10**5,
    ],
    ids=["empty", "html", "pickle", "truncated", "no time", "nested"],
)
def test_a_payload_that_is_no_batch_is_an_error(body):
    assert decode_batch(3, body).error == "a payload that is not a batch of events"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 150), st.binary(min_size=1, max_size=3))
def test_a_damaged_payload_never_raises(place, damage):
    body = payload(stored([1, -2]), removed([1]), ["BlockRemoved", [3]])
    assert decode_batch(3, body[:place] + damage + body[place + len(damage) :]).sequence == 3
