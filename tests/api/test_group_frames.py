import pandas as pd

from sglscope.api.frames import sample_frame
from sglscope.model.catalog import HEALTH, LOADS
from sglscope.model.samples import Sample
from sglscope.storage.tables import SampleTable
from tests.storage.stores import T0, Harness, frame, minute_frame


def test_a_frame_has_a_row_per_time_target_and_rank():
    rows = frame(Harness("ba").tick(2))
    assert list(rows.columns) == ["time", "target", "dp_rank", *LOADS.names]
    assert rows["time"][0] == pd.Timestamp("2026-01-01 00:00:01", tz="UTC")
    assert rows[["num_running_reqs", "target", "dp_rank"]].to_numpy().tolist() == [
        [second, target, rank] for second in (1, 2) for target in "ab" for rank in (0, 1)
    ]


def test_an_empty_frame_has_the_same_columns_and_dtypes():
    dtypes = frame(Harness()).dtypes
    assert dtypes.equals(frame(Harness().tick()).dtypes)
    assert [str(dtypes[name]) for name in ("time", "num_used_tokens", "token_usage")] == [
        "datetime64[us, UTC]",
        "Int64",
        "float64",
    ]
    assert list(frame(Harness(), HEALTH).columns[:3]) == ["time", "target", "up"]


def test_a_gap_is_missing_and_not_zero():
    store = Harness()
    store.append("a", Sample.unknown(LOADS, T0, ()))
    store.tick(ranks=(0,)).append("a", Sample.unknown(LOADS, T0 + 2, (0,)))
    assert frame(store)["num_running_reqs"].tolist() == [pd.NA, 1, pd.NA]
    assert frame(store)["dp_rank"].tolist() == [pd.NA, 0, 0]


def test_a_frame_begins_at_its_start():
    rows = sample_frame(Harness("b").tick(4, ranks=(0,)), SampleTable(LOADS), start=T0 + 3)
    assert rows[["target", "num_running_reqs"]].to_numpy().tolist() == [["b", 3], ["b", 4]]


def test_minutes_have_whole_extremes_and_a_fractional_mean():
    row = minute_frame(Harness().tick(121)).iloc[-1]
    assert [row[f"num_running_reqs_{name}"] for name in ("min", "mean", "max")] == [60, 89.5, 119]
