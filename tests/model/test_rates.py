"""Rates and quantiles."""

from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.model.rates import TrailingWindow, histogram_quantile, histogram_quantiles

BOUNDS = np.array([0.1, 0.5, 2.0, inf])


@pytest.mark.parametrize(
    ("quantile", "counts", "expected"),
    [
        pytest.param(0.5, [10, 10, 10, 10], 0.05, id="the lowest bucket starts at zero"),
        pytest.param(0.5, [2, 6, 10, 10], 0.4, id="linear within a bucket"),
        pytest.param(0.6, [2, 6, 6, 10], 0.5, id="on a bound"),
        pytest.param(0.99, [2, 6, 9, 10], 2.0, id="the last finite bound beyond it"),
        pytest.param(0.7, [6, 5, 10, 10], 0.875, id="counts are made monotonic"),
        pytest.param(0.5, [2, nan, 8, 10], 1.05, id="a bucket that does not exist"),
        pytest.param(0.5, [0, 0, 0, 0], nan, id="no observations"),
        pytest.param(0.5, [2, 6, 10, nan], nan, id="no infinite bucket"),
        pytest.param(0.5, [nan, nan, nan, 10], nan, id="only the infinite bucket"),
        pytest.param(0.0, [0, 6, 10, 10], nan, id="nothing to interpolate"),
    ],
)
def test_quantiles_follow_the_definition_of_prometheus(quantile, counts, expected):
    np.testing.assert_allclose(histogram_quantile(quantile, BOUNDS, np.array(counts, float)), expected)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0.001, 2), min_size=1, max_size=30), st.sampled_from([0.25, 0.5, 0.75]))
def test_a_quantile_lies_in_the_bucket_of_the_true_one(observations, quantile):
    counts = np.array([sum(value <= bound for value in observations) for bound in BOUNDS], float)
    bucket = BOUNDS.searchsorted(np.quantile(observations, quantile, method="inverted_cdf"))
    assert [0, *BOUNDS][bucket] < histogram_quantile(quantile, BOUNDS, counts) <= BOUNDS[bucket] + 1e-12


def rates(window, *samples):
    return [window.rate(time, [value])[0] for time, value in samples]


def test_a_rate_uses_the_real_times_and_survives_a_reset():
    np.testing.assert_equal(rates(TrailingWindow(0), (0, 100), (4, 120), (5, 3)), [nan, 5, 3])


def test_a_window_forgets_what_is_older():
    assert rates(TrailingWindow(2), (0, 0), (1, 100), (2, 100), (3, 100))[1:] == [100, 50, 0]


def test_an_unknown_counter_has_an_unknown_rate():
    np.testing.assert_equal(rates(TrailingWindow(0), (0, 1), (1, nan), (2, 9), (3, 10)), [nan, nan, nan, 1])


def test_a_clock_that_steps_back_gives_no_rate():
    np.testing.assert_equal(rates(TrailingWindow(0), (9, 1), (5, 2), (6, 4)), [nan, nan, 2])


def test_a_known_restart_counts_from_zero_even_past_the_old_value():
    window = TrailingWindow(0)
    window.add(0, [10])
    window.restart()
    assert window.rate(1, [12]) == 12


@given(
    st.lists(st.lists(st.sampled_from([0, 0, 1, 2, 7.5, np.nan]), min_size=4, max_size=4), min_size=1),
    st.sampled_from([(0.1, 1, 5, np.inf), (0, 1, 5, np.inf), (0.1, 1, 5, 9)]),
)
def test_the_quantiles_of_many_rows_are_those_of_each(rows, bounds):
    counts, bounds, shares = np.array(rows, float), np.array(bounds), (0.5, 0.9, 1)
    expected = [[histogram_quantile(share, bounds, row) for row in counts] for share in shares]
    np.testing.assert_array_equal(histogram_quantiles(shares, bounds, counts), expected)
