from math import inf, nan

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.collectors.series.samples import Series, with_keys
from sglscope.collectors.series.track import CHUNK_ROWS, Track

METRICS = ("constant", "unknown", "small", "huge", "patchy")
KEYS = (0, 1, 2)
runs = st.lists(st.tuples(st.sets(st.sampled_from(KEYS)), st.integers(1, 150)), min_size=1, max_size=4)
edges = st.integers(-5, 600) | st.sampled_from([-inf, inf])
quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def filled(runs):
    """A track, and the same rows in one plain array. Each metric packs in another way."""
    track, rows, rng = Track(METRICS), [], np.random.default_rng(1)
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
@given(runs, edges, edges)
def test_any_range_reads_back_exactly(runs, start, end):
    track, values = filled(runs)
    times = [time for time in range(values.shape[1]) if start <= time < end]
    series = track.read(METRICS[::-1], start, end)
    assert series.times.tolist() == times
    np.testing.assert_array_equal(with_keys(series, KEYS), values[::-1][:, times])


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
    copy = Track(METRICS)
    copy.extend(Series(METRICS, np.arange(149.0), KEYS, values[:, :149]))
    copy.append(149.0, KEYS, values[:, 149])
    np.testing.assert_array_equal(copy.read(METRICS, 7, inf).values, track.read(METRICS, 7, inf).values)
