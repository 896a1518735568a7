import msgspec

from sglscope.simulation.exchange import Exchange
from tests.diagnosis.scripts import START, active, ever, needs, only, rank, script, watch


def going_cold(tokens_per_s, seconds=420):
    """The hit rate falls from 80% to 10% at second 320."""

    def metrics(t):
        cached = 0.8 * min(t, 320) + 0.1 * max(t - 320, 0)
        totals = {"prompt": tokens_per_s * t, "cached": tokens_per_s * cached}
        return "\n".join(f"sglang:{kind}_tokens_total {total}" for kind, total in totals.items())

    return watch(script(lambda t: [rank(t)], seconds, every_s=10, metrics_at=metrics), interval_s=10)


def with_batches(batches, seconds):
    """`batches` has the second, the sequence number and the events of each."""
    frames = [
        Exchange(START + t, "a", "kv", msgspec.msgpack.encode([START + t, events, 0]), 0, sequence)
        for t, sequence, events in batches
    ]
    return watch(script(lambda t: [rank(t)], seconds), frames)


def test_a_hit_rate_under_half_its_median_is_a_cold_cache():
    finding = only(going_cold(5000))
    assert (finding.rule, finding.since) == ("cache-cold", START + 360)
    assert "10% of prompt tokens in its prefix cache, down from a usual 80%" in finding.message
    assert "--enable-hierarchical-cache (now off)" in finding.remedy


def test_a_trickle_of_prompts_says_nothing_of_the_cache():
    assert ever(going_cold(20)) == []


def test_a_cold_cache_cannot_be_told_without_a_baseline():
    assert needs(going_cold(5000, seconds=100))["cache-cold"] == "300 s of samples"


def test_each_cache_rule_names_the_flag_that_it_needs():
    lacking = needs(watch(script(lambda t: [rank(t)], 70)))
    assert lacking["cache-cold"] == "--enable-metrics"
    assert lacking["cache-thrash"] == lacking["kv-events-unreliable"] == "--kv-events-config"


def test_no_flag_is_asked_of_a_server_that_has_not_said_which_it_has():
    _, *without_server_info = script(lambda t: [rank(t)], 5)
    lacking = needs(watch(without_server_info))
    assert lacking["kv-events-unreliable"] == "a reply from /server_info"
    assert not any("--enable-metrics" in need for need in lacking.values())


def test_lost_batches_are_counted_but_a_late_join_and_a_restart_are_not():
    finding = only(with_batches([(1, 40, []), (2, 41, []), (5, 45, []), (8, 0, [])], 10))
    assert (finding.rule, finding.dp_ranks, finding.since) == ("kv-events-unreliable", (0,), START + 5)
    assert "lost 3 batches" in finding.message
    assert "replay_endpoint" in finding.remedy


def test_an_unknown_event_is_not_blamed_on_the_replay_socket():
    finding = only(with_batches([(1, 0, [["BlockRemoved", [7]], ["Surprise", 1]])], 5))
    assert "1 unreadable KV event" in finding.message
    assert "replay_endpoint" not in finding.remedy


def test_old_losses_stop_being_a_finding():
    store = with_batches([(1, 0, []), (2, 5, [])], 140)
    assert ever(store) == [("kv-events-unreliable", (0,))]
    assert active(store) == []
