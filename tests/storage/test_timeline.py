from itertools import accumulate
from math import inf

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sglscope.model.catalog import LOADS
from sglscope.model.samples import Sample
from sglscope.storage.timeline import Timeline

pauses = st.lists(st.sampled_from([1, 7, 20, 59, 61, 200]), min_size=1, max_size=80)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(pauses, st.integers(0, 31), st.sampled_from([5, 3600]))
def test_each_minute_holds_its_least_and_greatest_however_late_it_is_closed(pauses, stagger, raw_s):
    timeline, times = Timeline(LOADS, raw_s, inf, stagger), list(accumulate(pauses))
    for time in [*times, times[-1] + 120]:
        sample = Sample.unknown(LOADS, time)
        sample["num_waiting_reqs"] = time
        timeline.append(sample)

    minutes = timeline.minutes.read(("num_waiting_reqs_min", "num_waiting_reqs_max"), -inf, inf)
    starts = sorted({time // 60 * 60 for time in times})
    members = [[time for time in times if start <= time < start + 60] for start in starts]
    assert minutes.times.tolist() == starts
    np.testing.assert_array_equal(minutes.values[..., 0], [list(map(min, members)), list(map(max, members))])
