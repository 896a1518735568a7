import tempfile
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.model.catalog import BUILT_IN, HEALTH, HISTOGRAMS, LOADS, ROUTES
from sglscope.model.records import TABLES
from sglscope.model.samples import NO_KEY, Sample
from sglscope.sources.files import open_history
from tests.storage.stores import Harness, assert_same_frames, recorder_of, repacked
from tests.support.playing import simulated

pytestmark = pytest.mark.slow

KEYS = {LOADS: (0, 1, 2, 1023), HISTOGRAMS: (0.1, 2.5, inf), ROUTES: ("/get_load", "/é"), HEALTH: NO_KEY}
WHOLE = st.sampled_from([nan, 0, 7, 2**24 + 1, 2**53 - 1, 2**63 - 1024, -(2**62)]) | st.integers(0, 2**53)
REAL = st.sampled_from([nan, 0.8906, 198.25, 1e-7, inf]) | st.floats(-1e30, 1e30)


@st.composite
def polls(draw):
    group = draw(st.sampled_from([LOADS, LOADS, *KEYS]))
    keys = tuple(sorted(draw(st.sets(st.sampled_from(KEYS[group]))))) if group.key else NO_KEY
    sample = Sample.unknown(group, 0, keys)
    for name in draw(st.sets(st.sampled_from(group.names[:6]), max_size=3)):
        sample[name] = [draw(WHOLE if BUILT_IN.metrics[name].integer else REAL) for _ in keys]
    return draw(st.sampled_from("ab")), draw(st.floats(0, 70)), sample, draw(st.booleans())


@settings(max_examples=12)
@given(st.lists(polls(), min_size=4, max_size=25))
def test_a_snapshot_and_a_recording_give_back_the_frames_of_the_store(polls):
    store = Harness("ab")
    with tempfile.TemporaryDirectory() as folder:
        recorder = recorder_of(store, Path(folder))
        for target, pause_s, sample, flush in polls:
            store.time += pause_s + 0.001
            store.append(target, Sample(sample.group, store.time, sample.keys, sample.values))
            if flush:
                recorder.flush()
        recorder.close()
        for copy in (repacked(store), open_history(folder)):
            assert_same_frames(store, copy, KEYS)
            for target in "ab":  # frames round what is declared whole, so compare the numbers too
                before, after = (history.series(target, LOADS.names) for history in (store, copy))
                np.testing.assert_array_equal(before.values, after.values)
                np.testing.assert_array_equal(before.times, after.times)


@pytest.fixture(scope="module")
def fleet():
    return simulated(130, servers=2, ranks=2).store


@pytest.fixture(params=["snapshot", "recording"])
def copy_of(request, tmp_path):
    def recorded(store):
        recorder_of(store, tmp_path).close()
        return open_history(tmp_path)

    return repacked if request.param == "snapshot" else recorded


def test_everything_about_a_simulated_fleet_comes_back(fleet, copy_of):
    copy = copy_of(fleet)
    assert_same_frames(fleet, copy)
    assert (copy.targets(), copy.events()) == (fleet.targets(), fleet.events())
    assert [copy.table(row) for row in TABLES.values()] == [fleet.table(row) for row in TABLES.values()]
    assert (copy.start(), copy.now()) == (fleet.start(), fleet.now())
    assert (copy.origin.live, copy.origin.simulated) == (False, True)


def test_a_rank_that_has_gone_does_not_come_back_as_a_missing_one(copy_of):
    copy = copy_of(Harness().tick(3, ranks=(0, 1, 2)).tick(3, ranks=(0,)))
    assert copy.latest("a", LOADS).keys == (0,)
    assert copy.latest("a", LOADS, at=copy.now() - 3).keys == (0, 1, 2)
