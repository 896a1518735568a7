from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.model.samples import Series, with_keys
from sglscope.storage.timeline import CHUNK_ROWS, ChunkedSeries

METRICS = ("constant", "unknown", "small", "huge", "patchy")
KEYS = (0, 1, 2)
runs = st.lists(st.tuples(st.sets(st.sampled_from(KEYS)), st.integers(1, 150)), min_size=1, max_size=4)
edges = st.integers(-5, 600) | st.sampled_from([-inf, inf])
quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def filled(runs, packed_rows=CHUNK_ROWS):
    """A track, and the same rows in one plain array. Each metric packs in another way."""
    track, rows, rng = ChunkedSeries(METRICS, 0, packed_rows), [], np.random.default_rng(1)
    for keys, length in runs:
        keys = sorted(keys)
        for _ in range(length):
            row = np.full((len(METRICS), len(KEYS)), nan)
            for key in keys:
                patchy = rng.random() if rng.random() < 0.5 else nan
                row[:, key] = [key, nan, rng.integers(99), 2**53 - rng.integers(99), patchy]
            track.append(float(len(rows)), tuple(keys), row[:, keys])
            rows.append(row)
    return track, np.stack(rows, axis=1)


@quick
@given(runs, edges, edges, st.sampled_from([CHUNK_ROWS, 4 * CHUNK_ROWS]))
def test_any_range_reads_back_exactly(runs, start, end, packed_rows):
    track, values = filled(runs, packed_rows)
    times = [time for time in range(values.shape[1]) if start <= time < end]
    series = track.read(METRICS[::-1], start, end)
    assert series.times.tolist() == times
    np.testing.assert_array_equal(with_keys(series, KEYS), values[::-1][:, times])


@quick
@given(st.data(), st.sampled_from([1, 10, 10_000, 7]), st.integers(0, 63), st.integers(0, 63))
def test_numbers_of_any_size_and_spread_read_back_exactly(data, divisor, size_bits, spread_bits):
    base = data.draw(st.integers(-(1 << size_bits), 1 << size_bits))
    offsets = data.draw(st.lists(st.integers(0, 1 << spread_bits), min_size=4, max_size=4))
    odd = data.draw(st.lists(st.floats(), min_size=4, max_size=4))
    values = np.array([[(base + offset) / divisor for offset in offsets], odd]).reshape(2, 2, 2)
    track = ChunkedSeries(("regular", "odd"))
    track.extend(Series(track.metrics, np.arange(2.0), (0, 1), values))
    np.testing.assert_array_equal(track.read(track.metrics, -inf, inf).values, values)


@pytest.mark.parametrize("spread", [edge + step for edge in (1 << 8, 1 << 16, 1 << 32) for step in (-1, 0)])
@pytest.mark.parametrize("divisor", [1, 10_000])
def test_a_spread_at_the_edge_of_a_form_reads_back_exactly(spread, divisor):
    values = (10**10 + np.array([[[0], [1], [spread]]])) / divisor
    track = ChunkedSeries(("counter",))
    track.extend(Series(track.metrics, np.arange(3.0), (0,), values))
    np.testing.assert_array_equal(track.read(track.metrics, -inf, inf).values, values)


@quick
@given(runs, st.integers(0, 600))
def test_dropping_loses_nothing_newer_and_keeps_at_most_a_chunk_of_older(runs, cut):
    track, values = filled(runs)
    track.drop_before(cut)
    times = track.read(METRICS, -inf, inf).times.tolist()
    assert [time for time in times if time >= cut] == list(range(cut, values.shape[1]))
    assert sum(time < cut for time in times) <= CHUNK_ROWS
    assert track.span() == (times[0], times[-1])


def test_a_range_that_ends_before_it_starts_is_empty():
    track, _ = filled([({0}, 200)])
    assert len(track.read(METRICS, 20, 10)) == 0


def test_rows_added_at_once_read_like_rows_added_one_by_one():
    track, values = filled([(set(KEYS), 150)])
    copy = ChunkedSeries(METRICS)
    copy.extend(Series(METRICS, np.arange(149.0), KEYS, values[:, :149]))
    copy.append(149.0, KEYS, values[:, 149])
    np.testing.assert_array_equal(copy.read(METRICS, 7, inf).values, track.read(METRICS, 7, inf).values)
