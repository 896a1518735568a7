"""The store, its minutes, and the grid that charts read from it."""

from math import isnan, nan
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.common import limits
from sglscope.model.catalog import LOADS
from sglscope.model.records import Event
from sglscope.model.samples import Sample
from sglscope.storage.history import MOST_STEPS, Steps
from sglscope.storage.memory import Store

START = 1_767_225_600
METRIC = "num_total_tokens"
VALID_S = 15
quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


@st.composite
def histories(draw):
    """Pairs of a time and a value, with gaps of both kinds."""
    pauses = st.sampled_from([0.25, 1, 1, 7, 20, 130])
    rows = draw(st.lists(st.tuples(pauses, st.integers(0, 10**9) | st.just(nan)), min_size=1, max_size=90))
    times = START + np.cumsum([pause for pause, _ in rows])
    return [(float(time), value) for time, (_, value) in zip(times, rows, strict=True)]


def holding(rows, **retention):
    store = Store(clock=lambda: rows[-1][0], **retention)
    for time, value in rows:
        sample = Sample.unknown(LOADS, time, range(np.size(value)))
        sample[METRIC] = value
        store.append("a", sample)
    return store


def known(rows, start, end):
    return [value for time, value in rows if start <= time < end and not isnan(value)]


def grid(store, steps, ranks=(0,)):
    return store.fleet_series((METRIC,), steps, {"a": ranks}).values[0]


def window(store, seconds, ranks=(0,)):
    return grid(store, Steps.covering(store.now() - seconds, store.now(), 1), ranks)


@quick
@given(histories())
def test_each_finished_minute_has_its_minimum_mean_and_maximum(rows):
    minutes = holding(rows).minutes("a", LOADS, [f"{METRIC}_{name}" for name in ("min", "mean", "max")])
    assert minutes.times.tolist() == sorted({time // 60 * 60 for time, _ in rows})[:-1]
    for index, minute in enumerate(minutes.times):
        values = known(rows, minute, minute + 60) or [nan]
        lowest, mean, highest = minutes.values[:, index, 0]
        np.testing.assert_equal((lowest, highest), (min(values), max(values)))
        np.testing.assert_allclose(mean, fmean(values), rtol=1e-6)


@quick
@given(histories(), st.sampled_from([1, 5, 30]), st.integers(-3, 40), st.sampled_from([1, 3, 4, 60]))
def test_a_step_holds_its_peak_or_else_a_recent_sample(rows, seconds, offset, count):
    first = START // seconds + offset
    steps = Steps(seconds, first, first + count - 1)
    expected = []
    for edge in steps.edges[:-1]:
        if any(edge <= time < edge + seconds for time, _ in rows):
            expected.append(max(known(rows, edge, edge + seconds), default=nan))
        else:
            expected.append([nan, *(value for time, value in rows if edge - VALID_S < time < edge)][-1])
    np.testing.assert_array_equal(grid(holding(rows), steps)[:, 0], expected)


@quick
@given(histories(), st.sampled_from([60, 180]))
def test_a_long_step_holds_its_peak_after_the_raw_samples_are_gone(rows, seconds):
    steps = Steps(seconds, START // seconds, int(rows[-1][0] // seconds))
    expected = [max(known(rows, edge, edge + seconds), default=nan) for edge in steps.edges[:-1]]
    np.testing.assert_array_equal(grid(holding(rows, raw_s=60), steps)[:, 0], expected)


@pytest.mark.parametrize(("window_s", "age_s"), [(3600, 3000), (86_400, 4400)])
def test_a_peak_of_three_seconds_shows_in_the_long_windows(window_s, age_s):
    spike = range(4500 - age_s, 4503 - age_s)
    store = holding([(START + n, [9000, 9000, 88_000 if n in spike else 9000, 9000]) for n in range(4500)])
    assert np.nanmax(window(store, window_s, (0, 1, 2, 3)), axis=0).tolist() == [9000, 9000, 88_000, 9000]


def test_minutes_and_raw_samples_meet_without_a_hole_or_a_lost_peak():
    rows = [(START + n, 1) for n in range(900)]
    last_expired = int(holding(rows, raw_s=300).raw_start("a", LOADS)) - START - 1
    rows[last_expired] = (START + last_expired, 50)
    values = window(holding(rows, raw_s=300), 890)
    assert (values.min(), values.max()) == (1, 50)


def test_targets_stand_side_by_side_and_what_is_absent_is_unknown():
    store = holding([(START, [5, 6])])
    values = store.fleet_series((METRIC,), Steps(1, START, START), {"b": (0,), "a": (1, 9)}).values
    np.testing.assert_array_equal(values, [[[nan, 6, nan]]])


@pytest.mark.parametrize("seconds", [1, 300, 3600, 86_400, 30 * 86_400])
def test_steps_cover_a_window_within_their_limit(seconds):
    steps = Steps.covering(START + 0.5, START + 0.5 + seconds, 1)
    assert steps.edges[0] <= START + 0.5 < START + 0.5 + seconds < steps.edges[-1]
    assert len(steps) <= MOST_STEPS + 1


def test_old_samples_and_minutes_expire():
    store = holding([(START + 10 * n, n) for n in range(1440)], raw_s=600, minutes_s=3600)
    assert 600 <= store.now() - store.raw_start("a", LOADS) < 1400
    assert 3600 <= store.now() - store.start() < 7600


def test_samples_stay_in_order_when_the_clock_steps_back():
    series = holding([(START + 100, 1), (START, 2), (START + 1, 3)]).series("a", [METRIC])
    assert series.values.ravel().tolist() == [1, 2, 3]
    assert (np.diff(series.times) > 0).all()


@pytest.mark.parametrize(("at", "value"), [(-1, None), (0, 1), (14, 1), (16, None), (100, 2), (116, None)])
def test_a_sample_stands_only_for_a_while(at, value):
    sample = holding([(START, 1), (START + 100, 2)]).latest("a", LOADS, START + at)
    assert (sample and sample[METRIC][0]) == value


def test_events_are_in_order_and_bounded():
    store = Store()
    for n in [*range(1, limits.EVENTS + 1), 1.5]:
        store.add_event(Event(START + n, "a", "gap", ""))
    assert len(store.events()) == limits.EVENTS
    assert [event.time - START for event in store.events(end=START + 3)] == [1.5, 2]
