"""Joins, gaps, replays, restarts and garbage, over real sockets."""

import math
import threading

import pytest

from sglscope.collectors.kv import sockets as link
from sglscope.collectors.kv.sockets import REPLAYS_AT_ONCE
from sglscope.common import limits
from sglscope.model.catalog import KV
from tests.collectors.kv.events import CLEARED, payload, stored
from tests.collectors.kv.publisher import END
from tests.support.waiting import wait_for


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(link, "REPLAY_TIMEOUT_S", 0.5)


def restarted(publishers, old):
    old.close()
    return publishers(old.events, old.replay)


def test_batches_that_overtake_the_news_of_the_connection_are_no_interruption(watch, publisher, monkeypatch):
    drain, overtaken = link.RankSockets._drain, threading.Event()

    def drain_with_late_news(self, current, handle):
        if handle == self._on_monitor and not overtaken.is_set():
            assert self._events.poll(30_000)
            overtaken.set()
            return True
        return drain(self, current, handle)

    monkeypatch.setattr(link.RankSockets, "_drain", drain_with_late_news)
    watch.join(publisher, replay=False)
    publisher.publish(0)
    assert watch.row(blocks=1).state == "exact"


@pytest.mark.parametrize("topic_in_replay", [False, True])
def test_a_batch_that_is_both_replayed_and_live_counts_once(watch, publishers, topic_in_replay):
    publisher = publishers(topic_in_replay=topic_in_replay)
    publisher.keep(0, 1, 3, 4)
    publisher.buffer[2] = payload(CLEARED)
    watch.join(publisher)
    for sequence in (2, 3, 4):
        publisher.send(sequence, publisher.buffer[sequence])
    publisher.publish(5)
    watch.row(state="exact", blocks=3, clears=1, lost_batches=0, restarts=0)
    assert publisher.requests == [0]


def test_a_server_that_has_published_nothing_is_exactly_empty(watch, publisher):
    watch.join(publisher)
    watch.row(state="exact", blocks=0)


def test_a_buffer_that_starts_late_is_partial_and_loses_nothing(watch, publisher):
    publisher.keep(*range(40, 50))
    watch.join(publisher)
    wait_for(
        lambda: str(watch.row(blocks=10, state="partial", lost_batches=0).detail).startswith("Joined late")
    )


def test_a_clear_makes_a_partial_count_exact_and_is_an_event(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.publish(40)
    publisher.send(41, payload(CLEARED, stored([1, 2]), time=2.0))
    watch.row(state="exact", blocks=2)
    (event,) = wait_for(watch.store.events)
    assert (event.kind, event.dp_ranks) == ("clear", (0,))


def test_a_replayed_past_is_no_event_and_no_rate(watch, publisher):
    publisher.keep(*range(3000))
    publisher.buffer[1] = payload(CLEARED)
    watch.join(publisher)
    wait_for(lambda: watch.row(state="exact", blocks=2998).tiers["GPU"].stored_per_s == 0)
    assert not (watch.store.series("a", ["kv_stored_per_s"])["kv_stored_per_s"] > 0).any()
    assert watch.store.events() == []


def test_skipping_the_replay_on_joining_still_fills_later_gaps(watch, publisher):
    publisher.keep(0, 1, 2, 4)
    watch.join(publisher, kv_replay_on_join=False)
    publisher.publish(3, 5)
    watch.row(state="partial", blocks=3, lost_batches=0)
    assert publisher.requests == [4]


def test_a_gap_is_filled_from_its_first_batch(watch, publisher):
    publisher.keep(0)
    watch.join(publisher)
    watch.row(state="exact", blocks=1)
    publisher.keep(1, 2)
    publisher.publish(3, 4)
    watch.row(state="exact", blocks=5, lost_batches=0)
    assert publisher.requests == [0, 1]


def test_the_part_of_a_gap_that_has_left_the_buffer_is_lost(watch, publisher):
    publisher.keep(0)
    watch.join(publisher)
    watch.row(state="exact", blocks=1)
    publisher.keep(3)
    publisher.publish(4)
    watch.row(state="partial", blocks=3, lost_batches=2)


def test_without_replay_a_late_join_a_gap_and_a_restart_are_told_apart(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.publish(40, 41)
    watch.row(state="partial", blocks=2, lost_batches=0)
    publisher.publish(45)
    watch.row(state="partial", blocks=3, lost_batches=3)
    publisher.publish(0, time=2.0)
    watch.row(state="exact", blocks=1, lost_batches=3, restarts=1)


@pytest.mark.parametrize("batches", [0, 2, 5, 9])
def test_a_restart_is_noticed_however_far_the_new_process_has_got(watch, publishers, batches):
    old = publishers()
    old.keep(*range(5))
    watch.join(old)
    watch.row(state="exact", blocks=5)
    watch.close()
    restarted(publishers, old).keep(*range(batches), time=2.0)
    watch.start()
    watch.row(state="exact", blocks=batches, restarts=1, lost_batches=0)


def test_a_newer_live_batch_with_a_replayed_number_is_a_restart(watch, publisher):
    publisher.keep(*range(5))
    watch.join(publisher)
    watch.row(state="exact", blocks=5)
    publisher.publish(0, time=2.0)
    watch.row(restarts=1, blocks=1)


def test_a_server_that_goes_is_not_connected_until_it_is_back(watch, publishers):
    old = publishers()
    old.keep(0, 1, 2)
    watch.join(old)
    watch.row(state="exact", blocks=3)
    old.close()
    watch.row(state="not-connected", tiers={})
    wait_for(lambda: math.isnan(watch.store.latest("a", KV)["kv_gpu_tokens"][0]))
    new = restarted(publishers, old)
    new.await_subscriber()
    new.publish(0, time=2.0)
    watch.row(state="exact", blocks=1, restarts=1)


def test_what_was_missed_while_disconnected_is_replayed(watch, publisher):
    publisher.keep(0, 1)
    watch.join(publisher)
    watch.row(state="exact", blocks=2)
    watch.close()
    publisher.keep(2, 3)
    watch.start()
    watch.row(state="exact", blocks=4, restarts=0)


def test_after_an_interruption_without_replay_the_count_is_partial_until_the_next_batch(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.publish(0)
    watch.row(state="exact", blocks=1)
    watch.close()
    watch.start()
    publisher.await_subscriber()
    watch.row(state="partial", blocks=1)
    publisher.publish(1)
    watch.row(state="exact", blocks=2)


def test_batches_that_a_replay_drops_are_asked_for_again(watch, publisher):
    publisher.keep(*range(10))
    publisher.answer = lambda start: [f for n, f in enumerate(publisher.whole_answer(start)) if n != 4]
    watch.join(publisher)
    watch.row(state="exact", blocks=10, lost_batches=0)
    assert publisher.requests == [0, 4, 8]


def test_a_replay_without_its_end_marker_is_taken_up_again(watch, publisher, impatient):
    publisher.keep(*range(5))
    publisher.answer = lambda start: publisher.whole_answer(start)[:4]
    watch.join(publisher)
    watch.row(state="exact", blocks=5)
    assert publisher.requests == [0, 4]


def test_a_replay_that_never_ends_is_given_up(watch, publisher, monkeypatch):
    monkeypatch.setattr(link, "REPLAY_LIMIT_S", 0.5)

    def endless(start):
        for _ in range(5000):
            if not publisher.closing.wait(0.01):
                yield bytes(8), publisher.buffer[0]

    publisher.keep(0)
    publisher.answer = endless
    watch.join(publisher)
    publisher.publish(1)
    watch.row(state="exact", blocks=2)


def test_a_silent_replay_socket_is_not_asked_again_at_each_gap(watch, publisher, impatient):
    publisher.answer = lambda start: []
    watch.join(publisher)
    publisher.publish(1, 3, 5, 7)
    watch.row(state="partial", blocks=4, lost_batches=3)
    assert publisher.requests == [0]


def test_more_ranks_than_can_replay_at_once_all_get_their_turn(watch, publishers):
    ranks = [publishers() for _ in range(REPLAYS_AT_ONCE + 4)]
    for publisher in ranks:
        publisher.keep(0, 1)
    watch.join(*ranks)
    for rank in range(len(ranks)):
        watch.row(rank, state="exact", blocks=2)


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        ([b"hello"], "a message without a sequence number"),
        ([b"", b"123", b""], "a message without a sequence number"),
        ([b"", b"garbage!", b"garbage"], "a payload that is not a batch of events"),
        ([b"", END, b""], "the end of a replay among live batches"),
    ],
)
def test_a_garbage_message_is_counted_and_named_and_disturbs_nothing(watch, publisher, frames, error):
    watch.join(publisher, replay=False)
    publisher.publish(0)
    publisher.send_frames(*frames)
    publisher.publish(1)
    watch.row(state="exact", blocks=2, decode_errors=1, last_error=error, lost_batches=0, restarts=0)


def test_an_unreadable_batch_keeps_its_place_and_makes_the_count_partial(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.publish(0)
    publisher.send(1, b"\xc1")
    publisher.publish(2)
    watch.row(state="partial", blocks=2, decode_errors=1, lost_batches=0)


def test_an_oversized_frame_is_a_lost_batch_and_collection_goes_on(watch, publisher, monkeypatch):
    monkeypatch.setattr(limits, "KV_FRAME_BYTES", 1000)
    watch.join(publisher, replay=False)
    publisher.publish(0)
    watch.row(blocks=1)
    publisher.send(1, payload(stored(range(1000))))
    publisher.await_subscriber()
    publisher.publish(2)
    watch.row(state="partial", blocks=2, lost_batches=1)


def test_tiers_past_the_limit_are_errors(watch, publisher):
    watch.join(publisher, replay=False)
    publisher.send(0, payload(*(stored([1], f"tier-{n}") for n in range(limits.KV_TIERS_PER_RANK + 1))))
    assert len(watch.row(decode_errors=1, state="partial").tiers) == limits.KV_TIERS_PER_RANK
