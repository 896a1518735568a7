import pytest

from sglscope.diagnosis.ranks import rank_states
from sglscope.diagnosis.rules import Thresholds
from sglscope.sglang.loads import decode_loads
from tests.diagnosis.scripts import (
    REFUSED,
    START,
    TIMEOUT,
    active,
    ever,
    log,
    needs,
    only,
    rank,
    script,
    watch,
)
from tests.support.playing import played

NEVER_STEPPED = {"decode_moments": None, "total_prefill_uncached_tokens": 0}


def one_freezes(t):
    return [rank(t), rank(min(t, 20), running=14, waiting=2), rank(t), rank(t)]


def test_three_failed_polls_are_critical_from_the_last_reply():
    store = watch(script(lambda t: [rank(t)] if t <= 5 else REFUSED, 12))
    assert log(store, "unreachable") == [(8, "finding", "critical", ())]
    assert only(store).since == START + 5
    assert only(store).message == "a has not answered for 7 s (7 polls)."
    assert "Connection refused" in only(store).remedy


def test_two_failed_polls_are_no_finding():
    assert ever(watch(script(lambda t: REFUSED if t in (5, 6) else [rank(t)], 12))) == []


def test_a_target_that_has_never_answered_is_critical_at_its_first_failure():
    assert only(watch(script(lambda t: REFUSED, 0))).severity == "critical"


@pytest.mark.parametrize(("version", "suggested"), [("0.5.12", True), ("0.5.13", False)])
def test_timeouts_suggest_a_hang_only_where_polls_wait_for_the_scheduler(version, suggested):
    store = watch(script(lambda t: [rank(t)] if t < 3 else TIMEOUT, 8, version=version))
    assert ("hung scheduler" in only(store).message) is suggested


def test_a_server_that_is_down_leaves_the_other_rules_unable_to_tell():
    store = watch(script(lambda t: [rank(t), rank(t)] if t < 3 else REFUSED, 8))
    assert needs(store)["rank-silent"] == needs(store)["kv-leak"] == "a reply from the server"
    assert rank_states(store, "a") == {0: "unknown", 1: "unknown"}
    assert rank_states(store, "a", at=START + 2) == {0: "ok", 1: "ok"}


def test_a_frozen_rank_is_a_warning_at_10_s_and_critical_at_30_s():
    store = watch(script(one_freezes, 54))
    assert log(store, "rank-silent") == [(30, "finding", "warning", (1,)), (50, "finding", "critical", (1,))]
    assert only(store).since == START + 20
    assert only(store).message == "a rank 1 has been silent for 34 s, holding 16 requests."
    assert only(store).remedy.startswith("Drain and restart the server.")
    assert "--soft-watchdog-timeout (now unset)" in only(store).remedy


def test_a_frozen_ranks_figures_are_marked():
    store = watch(script(one_freezes, 40))
    assert rank_states(store, "a") == {0: "ok", 1: "silent", 2: "ok", 3: "ok"}
    assert rank_states(store, "a", at=START + 25)[1] == "ok"


def test_a_rank_that_froze_before_we_came_is_critical_within_a_short_look():
    store = watch(script(lambda t: [rank(t), rank(-45)], 3))
    assert len(log(store, "rank-silent")) == 1
    assert (only(store).severity, only(store).since) == ("critical", START - 45)


def test_an_old_timestamp_that_was_seen_once_is_not_called_clear():
    assert "rank-silent" in needs(watch(script(lambda t: [rank(t), rank(-45)], 0)))


def test_a_rank_whose_clock_is_behind_is_not_silent():
    assert ever(watch(script(lambda t: [rank(t), rank(t, timestamp=START + t - 600)], 15))) == []


def test_ranks_that_freeze_together_are_one_entry_with_no_culprit():
    store = watch(script(lambda t: [rank(min(t, 5))] * 12, 20))
    assert only(store).message == (
        "a ranks 0, 1, 2, 3, 4, 5, 6, 7 and 4 more have been silent for 15 s, holding 48 requests. "
        "They froze together, so the culprit is unknown."
    )


def test_of_ranks_that_freeze_in_turn_the_first_is_named():
    store = watch(script(lambda t: [rank(min(t, 15)), rank(min(t, 5))], 30))
    assert only(store).message.endswith("Rank 1 froze first.")


def test_frozen_figures_feed_no_other_rule():
    def freezes_when_full(t):
        return [
            rank(t),
            rank(t) if t < 20 else rank(min(t, 23), waiting=20, usage=0.99) if t < 90 else rank(t),
        ]

    assert ever(watch(script(freezes_when_full, 120))) == [("rank-silent", (1,))]


def test_a_rank_that_has_never_stepped_is_starting_for_as_long_as_the_threshold_says():
    store = watch(
        script(lambda t: [rank(0, running=0, **NEVER_STEPPED)], 310, every_s=5),
        interval_s=5,
        thresholds=Thresholds(starting_s=300),
    )
    assert rank_states(store, "a", at=START + 295) == {0: "starting"}
    assert log(store, "rank-silent") == [(305, "finding", "critical", (0,))]


def test_a_rank_without_a_pool_is_starting_and_not_missing():
    store = watch(script(lambda t: [rank(t), rank(t, max_total_num_tokens=0, timestamp=0)], 20))
    assert rank_states(store, "a") == {0: "ok", 1: "starting"}
    assert (only(store).rule, only(store).severity) == ("starting", "info")


def test_without_rank_timestamps_a_hang_cannot_be_told():
    store = watch(script(lambda t: [rank(t, without=["timestamp"])], 40, version="0.5.15"))
    assert "0.5.16" in needs(store)["rank-silent"]


def test_the_silence_threshold_is_settable():
    store = watch(script(one_freezes, 25), thresholds=Thresholds(silent_s=4))
    assert log(store, "rank-silent") == [(24, "finding", "warning", (1,))]


def test_a_rank_is_missing_after_three_replies_without_it():
    store = watch(script(lambda t: [rank(t), None if t >= 10 else rank(t), rank(t)], 15))
    assert log(store, "rank-missing") == [(12, "finding", "critical", (1,))]
    assert only(store).since == START + 10
    assert rank_states(store, "a") == {0: "ok", 1: "missing", 2: "ok"}


def test_an_empty_list_of_loads_is_missing_ranks_and_not_a_failed_poll():
    store = watch(script(lambda t: [rank(t), rank(t)] if t < 5 else [], 10))
    assert active(store) == [("rank-missing", (0, 1))]
    assert rank_states(store, "a") == {0: "missing", 1: "missing"}


def test_failed_polls_do_not_count_towards_a_missing_rank():
    def replies(t):
        return TIMEOUT if t in (5, 6) else [rank(t), None if t == 7 else rank(t)]

    assert ever(watch(script(replies, 12))) == []


def test_a_rank_that_was_gone_before_we_came_is_known_from_the_servers_size():
    store = watch(script(lambda t: [rank(t), rank(t), None, rank(t)], 3, dp_size=4))
    assert only(store).message == "a rank 2 is missing from the server's replies, which list 3 of 4 ranks."


def test_a_listener_that_reports_only_its_own_rank_misses_none():
    assert ever(watch(script(lambda t: [None, rank(t)], 5, dp_size=4))) == []


def test_a_server_that_recovers_while_the_rules_are_about_to_run_misses_no_rank():
    collector = played(script(lambda t: [rank(t), rank(t)] if t < 20 else TIMEOUT, 40))
    reply = script(lambda t: [rank(t), rank(t)], 41)[-1]
    collector.writers["a"].on_loads(reply.time, decode_loads(reply.body))
    collector.evaluate(reply.time - 0.01)  # The clock was read just before the reply came in.
    assert ever(collector.store) == [("unreachable", ())]
