import numpy as np
import pytest

from sglscope.insights.changes import changes
from sglscope.model.catalog import LOADS
from sglscope.model.samples import Sample
from tests.storage.stores import T0, Harness
from tests.support.playing import simulated

RANDOM = np.random.default_rng(1)


def store_of(**series):
    """Each series has 400 seconds of two ranks, or of both alike."""
    store = Harness()
    for second in range(400):
        store.time = T0 + second
        sample = Sample.unknown(LOADS, store.time, (0, 1))
        for name, values in series.items():
            sample[name] = values[second]
        store.append("a", sample)
    return store


def step(before, during, noise=0.0, until=400):
    seconds = np.arange(400)
    return np.where((seconds >= 300) & (seconds < until), during, before) + RANDOM.normal(0, noise, 400)


def moved(store):
    return changes(store, T0 + 300, T0 + 400).rows


def test_neither_size_nor_noise_nor_one_spike_makes_a_move():
    spike = step(10, 10)
    spike[350] = 9000
    store = store_of(
        spec_accept_rate=step(0.8, 0.2, 0.01),
        num_used_tokens=step(1e6, 1.1e6, 1e3),
        gen_throughput=step(1000, 1400, 400),
        num_running_reqs=spike,
        num_waiting_reqs=step(0, 1),
        est_step_time_ms=step(20, np.nan),
    )
    (change,) = moved(store)
    assert (change.metric, change.others) == ("spec_accept_rate", 1)
    assert (change.before, change.during) == pytest.approx((0.8, 0.2), abs=0.02)


def test_series_that_tell_one_story_are_one_row():
    usage = step(0.2, 0.9, 0.02)
    store = store_of(token_usage=usage, num_used_tokens=step(2e4, 9e4), lora_slots_used=usage * 8)
    assert len(moved(store)) == 1


def test_a_move_in_part_of_the_range_counts_for_less():
    store = store_of(num_waiting_reqs=step(0, 50, until=330), num_running_reqs=step(2, 50))
    assert [(row.metric, row.measure) for row in moved(store)] == [
        ("num_running_reqs", "median"),
        ("num_waiting_reqs", "p80"),
    ]


def test_no_time_before_is_not_the_same_as_no_move():
    store = store_of(num_running_reqs=step(5, 5))
    assert changes(store, T0 + 2, T0 + 100).before is None
    assert changes(store, T0 + 300, T0 + 400)[:2] == ((T0, T0 + 300), [])


@pytest.mark.slow
def test_the_swamped_rank_is_named():
    store = simulated(150, scenario="imbalance", incident_at_s=90).store
    rows = changes(store, store.start() + 95, store.now()).rows
    assert ("num_waiting_reqs", "gpu-b", 1) in [(row.metric, row.target, row.dp_rank) for row in rows[:3]]
