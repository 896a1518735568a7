"""Duplication between ranks, and the memory budget."""

import math
import tracemalloc
from random import Random

import pytest

from sglscope.collectors.kv.cache import BYTES_PER_BLOCK
from sglscope.collectors.kv.sharing import MAPPED_RANKS
from sglscope.insights.cache import sharing_advice, sizing
from sglscope.model.records import KvOverlap, KvSharing
from tests.collectors.kv.events import CLEARED, HOST, Harness, Lru, removed, stored, zipf_requests
from tests.support.playing import simulated


def fill(harness, **caches):
    """Each target's ranks hold these blocks."""
    for target, ranks in caches.items():
        for rank, blocks in enumerate(ranks):
            harness.send(stored(blocks), target=target, rank=rank)
    harness.write()


def test_duplication_is_measured_within_a_server_and_across_servers(harness):
    fill(harness.add("b"), a=[[1, 2, 3, 4], [1, 5]], b=[[1, 2, 6, 7]])
    assert harness.sharing("a") == KvSharing("a", "exact", None, 0.1667, "exact", 0.5, 0.3, 3, 2, True)
    assert harness.sharing("b") == KvSharing("b", "exact", None, 0, "exact", 0.5, 0.3, 3, 2, True)
    overlaps = {
        (o.dp_rank, o.other_target, o.other_dp_rank): o.share for o in harness.store.table(KvOverlap, "a")
    }
    assert overlaps == {(0, "a", 1): 0.25, (0, "b", 0): 0.5, (1, "a", 0): 0.5, (1, "b", 0): 0.5}


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, {"model": "other"}), ({"role": "prefill"}, {"role": "decode"}), ({"model": None}, {"model": None})],
)
def test_only_ranks_of_one_known_model_and_role_are_compared(first, second):
    harness = Harness().add("a", **first).add("b", **second)
    fill(harness, a=[[1]], b=[[1]])
    assert math.isnan(harness.figure("kv_shared_share"))
    assert sharing_advice(harness.sharing()) == "No other rank of this model is connected."


def test_a_copy_in_host_memory_is_no_duplicate(harness):
    harness.send(stored([1], HOST), rank=1)
    fill(harness, a=[[1], [2]])
    assert harness.sharing().kv_duplicate_ratio == 0


def test_empty_caches_have_no_ratio(harness):
    fill(harness, a=[[], []])
    assert (harness.sharing().kv_duplicate_ratio, str(harness.sharing().detail)) == (
        None,
        "Nothing is cached yet.",
    )


def test_a_release_whose_hashes_collide_is_left_out(harness):
    fill(harness.add("old", version="0.5.5"), a=[[1], [2]], old=[[1], [1]])
    assert harness.sharing("old").kv_duplicate_ratio is None
    assert "0.5.5" in sharing_advice(harness.sharing("old"))
    assert harness.sharing("a").shared_share == 0


def test_a_partial_peer_leaves_the_targets_own_ratio_exact(harness):
    harness.add("b").send(stored([1]), target="b", skip=40)
    fill(harness, a=[[1], [1]])
    assert (harness.sharing().accuracy, harness.sharing().duplicate_accuracy) == ("partial", "exact")


def test_a_rank_that_is_not_connected_is_left_out_and_makes_the_figures_partial(harness):
    fill(harness, a=[[1], [2], [1]])
    harness.write(reasons={"a": {2: "No publisher."}})
    assert (harness.sharing().kv_duplicate_ratio, harness.sharing().duplicate_accuracy) == (0, "partial")


def test_the_map_of_a_large_fleet_is_bounded_and_the_shares_are_not(harness):
    fill(harness, a=[[0, rank + 1] for rank in range(100)])
    overlaps = harness.store.table(KvOverlap)
    assert len(overlaps) == MAPPED_RANKS * (MAPPED_RANKS - 1)
    assert {overlap.share for overlap in overlaps} == {0.5}
    assert harness.figure("kv_shared_share", rank=99) == 0.5


@pytest.mark.parametrize(("second", "words"), [([1, 2], "could free up"), ([3, 4], "would free little")])
def test_the_advice_says_whether_routing_would_help(harness, second, words):
    fill(harness, a=[[1, 2], second])
    assert f"Cache-aware routing {words}" in sharing_advice(harness.sharing())


def test_a_played_fleet_is_compared_across_its_servers():
    store = simulated(60, servers=2, ranks=2).store
    for row in store.table(KvSharing):
        assert (row.accuracy, row.peer_ranks, row.peer_targets) == ("exact", 4, 2)
        assert 0 < row.kv_duplicate_ratio < row.peer_duplicate_ratio < row.shared_share
    assert len(store.table(KvOverlap)) == 12


@pytest.mark.slow
def test_sampled_figures_are_within_two_points_of_exact_ones():
    capacity = 20_000
    benches = [Harness(*budget).add(pool_blocks=capacity) for budget in ((), (30_000 * BYTES_PER_BLOCK,))]
    caches = [Lru(capacity), Lru(capacity)]
    for number, request in enumerate(zipf_requests(Random(1), documents=400, length=400, count=900)):
        events = caches[number % 2].request(request)
        for harness in benches:
            harness.send(*events, rank=number % 2)
            if number == 500:
                harness.write()

    def figures(harness):
        harness.write(after_s=30)
        total, sharing = sizing(harness.store, ["a"]), harness.sharing()
        per_rank = [harness.figure(name) for name in ("kv_thrash_share", "kv_shared_share")]
        overlaps = [overlap.share for overlap in harness.store.table(KvOverlap)]
        ratios = [
            total.restored_share,
            *total.curve.values(),
            sharing.kv_duplicate_ratio,
            *per_rank,
            *overlaps,
        ]
        return {total.accuracy, sharing.accuracy, harness.row().state}, ratios

    (exact_marks, exact), (sampled_marks, sampled) = map(figures, benches)
    assert (exact_marks, sampled_marks) == ({"exact"}, {"sampled"})
    assert sampled == pytest.approx(exact, abs=0.02)
    assert benches[1].row().sampled_one_in >= 8
    assert benches[1].figure("kv_gpu_blocks") == pytest.approx(capacity, rel=0.05)


def test_the_largest_cache_gives_way_and_is_exact_again_after_a_flush():
    harness = Harness(1000 * BYTES_PER_BLOCK).add().add("b")
    fill(harness, a=[range(100)], b=[range(5000)])
    assert (harness.row("a").state, harness.row("b").state) == ("exact", "sampled")
    assert "memory budget" in str(harness.row("b").detail)
    harness.send(CLEARED, stored(range(100)), target="b")
    harness.write()
    assert harness.row("b").state == "exact"


def test_what_is_remembered_stays_within_the_budget():
    budget = 1_000_000
    harness = Harness(budget).add(pool_blocks=10_000)
    tracemalloc.start()
    for first in range(2**62, 2**62 + 60_000, 500):
        harness.send(removed(range(first - 10_000, first - 9500)), stored(range(first, first + 500)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < budget


def test_the_advice_holds_while_the_share_of_copies_wanders_around_its_threshold(harness):
    fill(harness, a=[[*range(100)], [*range(1000, 1100)]])
    advised = []
    for copies in (38, 42, 38, 42, 34, 20, 38):
        harness.send(CLEARED, stored([*range(copies), *range(1000 + copies, 1100)]), rank=1)
        harness.write(after_s=10)
        assert harness.sharing().peer_duplicate_ratio == copies / 200
        advised.append("could free up" in sharing_advice(harness.sharing()))
    assert advised == [False, True, True, True, True, False, False]
