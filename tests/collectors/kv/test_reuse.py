"""Re-stores, the ages of evictions, and what more capacity would save."""

import math
from random import Random

import numpy as np
import pytest

from sglscope.insights.cache import KV_METRICS_INPUTS, Sizing, kv_metrics, sizing
from sglscope.model.catalog import KV, LOADS
from tests.collectors.kv.events import CLEARED, HOST, PAGE, Harness, Lru, removed, stored, zipf_requests
from tests.support.playing import simulated

BLOCKS = range(100)


def restored_tokens(harness):
    harness.write()
    return harness.figure("kv_restored_tokens")


def test_a_block_that_comes_back_is_restored(harness):
    harness.send(stored(BLOCKS), removed(BLOCKS), stored(range(50, 150)))
    assert restored_tokens(harness) == 50 * PAGE
    assert harness.figure("kv_computed_tokens") == 200 * PAGE


def test_a_flush_is_no_thrash(harness):
    harness.send(stored(BLOCKS), removed(range(50)), CLEARED, stored(BLOCKS))
    assert restored_tokens(harness) == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_move_to_the_host_and_back_computes_nothing(harness, order):
    harness.send(stored(BLOCKS), *[stored(BLOCKS, HOST), removed(BLOCKS)][::order], stored(BLOCKS))
    assert restored_tokens(harness) == 0
    assert harness.figure("kv_computed_tokens") == 100 * PAGE


def test_a_block_ages_from_its_first_store_until_it_leaves_the_last_tier(harness):
    harness.send(stored(BLOCKS))
    harness.write(after_s=20)
    harness.send(stored(BLOCKS, HOST), removed(BLOCKS))
    harness.write(after_s=20)
    assert harness.row().eviction_ages == ()
    harness.send(removed(BLOCKS, HOST))
    harness.write()
    assert harness.figure("kv_eviction_age_s") == 40
    assert harness.row().eviction_ages == (0, 0, 0, 0, 100 * PAGE, 0, 0, 0, 0, 0)


def test_a_host_tier_that_is_larger_than_the_pool_is_the_capacity(harness):
    harness.send(stored(range(3000), HOST), removed(range(500), HOST))
    harness.write()
    assert harness.row().capacity_tokens == 3000 * PAGE


def test_rates_are_tokens_per_second(harness):
    harness.send(stored([0]))
    harness.write()
    harness.send(stored(BLOCKS), removed(range(1000, 1050)))
    harness.write(after_s=2)
    assert (harness.figure("kv_stored_per_s"), harness.figure("kv_evicted_per_s")) == (50 * PAGE, 25 * PAGE)


def test_evictions_from_long_before_are_forgotten(harness):
    harness.send(stored(BLOCKS), removed(BLOCKS), removed(range(1000, 6000)), stored(BLOCKS))
    assert restored_tokens(harness) == 0


def test_only_a_recent_eviction_is_thrash(harness):
    harness.send(stored([-1]), removed(BLOCKS), removed(range(1000, 3000)))
    harness.write()
    harness.send(stored(BLOCKS), stored([-2], HOST), stored(range(2900, 3000)))
    harness.write()
    assert (harness.figure("kv_restored_share"), harness.figure("kv_thrash_share")) == (1, 0.5)


def test_thrash_is_unknown_when_little_was_stored(harness):
    harness.send(stored(range(10)))
    harness.write()
    harness.send(removed(range(10)), stored(range(10)))
    harness.write()
    assert math.isnan(harness.figure("kv_thrash_share"))


def test_a_release_whose_hashes_collide_has_no_reuse_figures():
    harness = Harness().add(version="0.5.5")
    harness.send(stored(BLOCKS), removed(BLOCKS), stored(BLOCKS))
    assert math.isnan(restored_tokens(harness))
    assert harness.row().state == "partial"
    assert sizing(harness.store, ["a"]) is None


@pytest.mark.parametrize(("scenario", "least", "most"), [("healthy", 0, 0.05), ("cache-thrash", 0.4, 1)])
def test_a_simulated_fleet_thrashes_only_in_its_scenario(scenario, least, most):
    store = simulated(220, scenario=scenario, servers=1, ranks=2, incident_at_s=30).store
    shares = store.latest("gpu-a", KV)["kv_thrash_share"]
    assert ((least <= shares) & (shares <= most)).all()


def test_the_curve_is_what_larger_lru_caches_really_save(harness):
    caches = {factor: Lru(int(1000 * factor)) for factor in (1, 1.5, 2, 4)}
    for request in zipf_requests(Random(1), documents=400, length=25, count=3000):
        events = {factor: cache.request(request) for factor, cache in caches.items()}
        harness.send(*events[1])
    harness.write()
    saved = {factor: 1 - cache.computed / caches[1].computed for factor, cache in caches.items()}
    assert sizing(harness.store, ["a"]).curve == pytest.approx(saved, rel=0.03)


def test_sizing_covers_the_range_that_is_asked_for(harness):
    harness.send(stored(BLOCKS))
    harness.write()
    middle = harness.now
    harness.send(removed(BLOCKS), stored(BLOCKS))
    harness.write()
    ranges = [(None, None), (None, middle), (middle, None)]
    assert [sizing(harness.store, ["a"], *edges).restored_share for edges in ranges] == [0.5, 0, 1]


def test_sizing_over_lost_batches_stays_partial_after_a_clear(harness):
    harness.send(stored(BLOCKS))
    harness.send(CLEARED, skip=1)
    harness.write()
    cleared = harness.now
    harness.send(stored(BLOCKS))
    harness.write()
    assert [sizing(harness.store, ["a"], start).accuracy for start in (None, cleared)] == ["partial", "exact"]


@pytest.mark.parametrize(
    ("restored", "saved", "words"),
    [
        (0, (0, 0, 0), "would have saved no prefill"),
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
