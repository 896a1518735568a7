"""Re-stores, the ages of evictions, and what more capacity would save."""

import math
from random import Random

import numpy as np
import pytest

from sglscope.collectors.analysis.cache_metrics import KV_METRICS_INPUTS, kv_metrics
from sglscope.collectors.analysis.cache_sizing import Sizing, sizing
from sglscope.collectors.series.catalog import KV, LOADS
from tests.kv.events import CLEARED, HOST, PAGE, Bench, Lru, removed, stored, zipf_requests
from tests.support.playing import simulated

BLOCKS = range(100)


def restored_tokens(bench):
    bench.write()
    return bench.figure("kv_restored_tokens")


def test_a_block_that_comes_back_is_restored(bench):
    bench.send(stored(BLOCKS), removed(BLOCKS), stored(range(50, 150)))
    assert restored_tokens(bench) == 50 * PAGE
    assert bench.figure("kv_computed_tokens") == 200 * PAGE


def test_a_flush_is_no_thrash(bench):
    bench.send(stored(BLOCKS), removed(range(50)), CLEARED, stored(BLOCKS))
    assert restored_tokens(bench) == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_move_to_the_host_and_back_computes_nothing(bench, order):
    bench.send(stored(BLOCKS), *[stored(BLOCKS, HOST), removed(BLOCKS)][::order], stored(BLOCKS))
    assert restored_tokens(bench) == 0
    assert bench.figure("kv_computed_tokens") == 100 * PAGE


def test_a_block_ages_from_its_first_store_until_it_leaves_the_last_tier(bench):
    bench.send(stored(BLOCKS))
    bench.write(after_s=20)
    bench.send(stored(BLOCKS, HOST), removed(BLOCKS))
    bench.write(after_s=20)
    assert bench.row().eviction_ages == ()
    bench.send(removed(BLOCKS, HOST))
    bench.write()
    assert bench.figure("kv_eviction_age_s") == 40
    assert bench.row().eviction_ages == (0, 0, 0, 0, 100 * PAGE, 0, 0, 0, 0, 0)


def test_a_host_tier_that_is_larger_than_the_pool_is_the_capacity(bench):
    bench.send(stored(range(3000), HOST), removed(range(500), HOST))
    bench.write()
    assert bench.row().capacity_tokens == 3000 * PAGE


def test_rates_are_tokens_per_second(bench):
    bench.send(stored([0]))
    bench.write()
    bench.send(stored(BLOCKS), removed(range(1000, 1050)))
    bench.write(after_s=2)
    assert (bench.figure("kv_stored_per_s"), bench.figure("kv_evicted_per_s")) == (50 * PAGE, 25 * PAGE)


def test_evictions_from_long_before_are_forgotten(bench):
    bench.send(stored(BLOCKS), removed(BLOCKS), removed(range(1000, 6000)), stored(BLOCKS))
    assert restored_tokens(bench) == 0


def test_only_a_recent_eviction_is_thrash(bench):
    bench.send(stored([-1]), removed(BLOCKS), removed(range(1000, 3000)))
    bench.write()
    bench.send(stored(BLOCKS), stored([-2], HOST), stored(range(2900, 3000)))
    bench.write()
    assert (bench.figure("kv_restored_share"), bench.figure("kv_thrash_share")) == (1, 0.5)


def test_thrash_is_unknown_when_little_was_stored(bench):
    bench.send(stored(range(10)))
    bench.write()
    bench.send(removed(range(10)), stored(range(10)))
    bench.write()
    assert math.isnan(bench.figure("kv_thrash_share"))


def test_a_release_whose_hashes_collide_has_no_reuse_figures():
    bench = Bench().add(version="0.5.5")
    bench.send(stored(BLOCKS), removed(BLOCKS), stored(BLOCKS))
    assert math.isnan(restored_tokens(bench))
    assert bench.row().state == "partial"
    assert sizing(bench.store, ["a"]) is None


@pytest.mark.parametrize(("scenario", "least", "most"), [("healthy", 0, 0.05), ("cache-thrash", 0.4, 1)])
def test_a_simulated_fleet_thrashes_only_in_its_scenario(scenario, least, most):
    store = simulated(220, scenario=scenario, servers=1, ranks=2, incident_at_s=30).store
    shares = store.latest("gpu-a", KV)["kv_thrash_share"]
    assert ((least <= shares) & (shares <= most)).all()


def test_the_curve_is_what_larger_lru_caches_really_save(bench):
    caches = {factor: Lru(int(1000 * factor)) for factor in (1, 1.5, 2, 4)}
    for request in zipf_requests(Random(1), documents=400, length=25, count=3000):
        events = {factor: cache.request(request) for factor, cache in caches.items()}
        bench.send(*events[1])
    bench.write()
    saved = {factor: 1 - cache.computed / caches[1].computed for factor, cache in caches.items()}
    assert sizing(bench.store, ["a"]).curve == pytest.approx(saved, rel=0.03)


def test_sizing_covers_the_range_that_is_asked_for(bench):
    bench.send(stored(BLOCKS))
    bench.write()
    middle = bench.now
    bench.send(removed(BLOCKS), stored(BLOCKS))
    bench.write()
    ranges = [(None, None), (None, middle), (middle, None)]
    assert [sizing(bench.store, ["a"], *edges).restored_share for edges in ranges] == [0.5, 0, 1]


def test_sizing_over_lost_batches_stays_partial_after_a_clear(bench):
    bench.send(stored(BLOCKS))
    bench.send(CLEARED, skip=1)
    bench.write()
    cleared = bench.now
    bench.send(stored(BLOCKS))
    bench.write()
    assert [sizing(bench.store, ["a"], start).accuracy for start in (None, cleared)] == ["partial", "exact"]


@pytest.mark.parametrize(
    ("restored", "saved", "words"),
    [
        (0, (0, 0, 0), "would have saved nothing"),
        (4, (1, 2, 3), "4× the capacity would save only 3%"),
        (
            50,
            (10, 45, 50),
            "2× the capacity would have saved about 45% of the computed tokens, and 4× about 50%",
        ),
        (50, (1, 2, 50), "4× the capacity would have saved about 50% of the computed tokens."),
    ],
)
def test_the_advice_names_the_smallest_capacity_with_most_of_the_gain(restored, saved, words):
    assert words in Sizing("exact", 100, restored, dict(zip((1.5, 2.0, 4.0), saved, strict=True))).advice


def test_kv_metrics_follow_the_loads_of_a_sample_and_of_a_series():
    store = simulated(20, servers=1, ranks=2).store
    loads = store.latest("gpu-a", LOADS)
    latest, over_time = kv_metrics(loads), kv_metrics(store.series("gpu-a", KV_METRICS_INPUTS))
    assert len(latest) == 8
    assert latest["data_parallel_rank"].tolist() == [0, 1]
    assert latest["kv_active_blocks"] == pytest.approx(loads["num_used_tokens"], rel=0.002)
    assert latest["kv_total_blocks"].tolist() == [327_680] * 2
    assert latest["request_total_slots"].tolist() == [64] * 2
    assert all(np.array_equal(over_time[name][-1], values) for name, values in latest.items())
