import json

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import sglscope
from sglscope.model.catalog import BUILT_IN
from sglscope.model.records import TABLES
from tests.api.fleets import fleet_of
from tests.support.playing import played, recorded_exchanges
from tests.support.recordings import Recording

pytestmark = pytest.mark.slow


def frames_of(fleet):
    return {
        **{
            name: getattr(fleet, name)()
            for name in ("frame", "findings", "events", "callers", "cache_sizing")
        },
        **{f"group {name}": fleet.frame(group=name) for name in BUILT_IN.groups},
        **{f"table {name}": fleet.table(name) for name in TABLES},
        "minutes": fleet.frame(minutes=True),
    }


def test_the_frame_has_utc_times_whole_numbers_and_no_objects(real):
    dtypes = real.frame().dtypes.astype(str)
    assert list(dtypes[:3].items()) == [
        ("time", "datetime64[us, UTC]"),
        ("target", "string"),
        ("dp_rank", "int64"),
    ]
    assert (dtypes.num_used_tokens, dtypes.token_usage) == ("Int64", "float64")
    assert set(dtypes[3:]) == {"Int64", "float64"}


def test_before_any_reply_every_frame_has_its_usual_columns_and_dtypes(real, mute_server):
    with sglscope.watch(mute_server, timeout="60s") as fleet:
        early = frames_of(fleet)
    assert early["frame"].empty
    for name, usual in frames_of(real).items():
        assert_series_equal(early[name].dtypes, usual.dtypes, obj=name)


def test_a_snapshot_reads_back_as_the_same_frames(real, tmp_path):
    past = frames_of(sglscope.read(real.snapshot(tmp_path / "incident.html")))
    for name, live in frames_of(real).items():
        assert_frame_equal(past[name], live, obj=name)


def test_the_kv_metrics_follow_the_servers_reply(real):
    frame = real.frame()
    row = frame.loc[frame.num_waiting_reqs.idxmax()]
    polls = Recording("1.0.1").rows("loads.jsonl")
    poll = min(polls, key=lambda poll: abs(poll["t"] - row.time.timestamp()))
    reply = json.loads(poll["body"])["loads"][row.dp_rank]
    assert dict(row.iloc[-8:]) == {
        "request_active_slots": reply["num_running_reqs"],
        "request_total_slots": 8,
        "kv_active_blocks": int(reply["token_usage"] * 4096),
        "kv_total_blocks": 4096,
        "num_requests_waiting": reply["queues"]["waiting"],
        "gpu_cache_usage_perc": reply["token_usage"],
        "gpu_prefix_cache_hit_rate": reply["cache_hit_rate"],
        "data_parallel_rank": reply["dp_rank"],
    }


def test_each_poll_has_the_kv_figures_of_its_own_rank(real):
    polls, samples = real.frame(), real.frame(group="kv")
    for poll in polls.iloc[200:202].itertuples():
        earlier = samples[(samples.dp_rank == poll.dp_rank) & (samples.time <= poll.time)]
        assert poll.kv_gpu_tokens == earlier.kv_gpu_tokens.iloc[-1] > 0


def test_what_a_release_lacks_is_missing():
    frame = fleet_of(played(recorded_exchanges(Recording("0.5.10")))).frame()
    assert frame.num_total_tokens.isna().all()
    assert frame.num_used_tokens.max() > 0


@pytest.mark.parametrize("last", ["30s", 30])
def test_last_counts_back_from_the_end(real, last):
    times = real.frame(last=last).time
    assert times.max() == real.frame().time.max()
    assert pd.Timedelta("28s") < times.max() - times.min() <= pd.Timedelta("30s")
    assert set(real.findings(last=last).rule) >= {"legacy-caller", "imbalance"}
    assert "rank-silent" in set(real.findings().rule) - set(real.findings(last=last).rule)
