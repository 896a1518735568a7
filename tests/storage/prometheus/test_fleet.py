"""Two shards and a simulated fleet, read back through real Prometheus."""

import httpx
import numpy as np
import pytest
from msgspec.structs import replace

from sglscope.common.errors import InputError
from sglscope.model.catalog import KV, LOADS
from sglscope.model.records import Caller, CannotTell, KvStream, Visibility
from sglscope.server.exporter import render
from sglscope.sources.prometheus import open_prometheus
from sglscope.storage.findings import active_findings, findings_between
from sglscope.storage.history import Steps
from tests.support.prometheus import ShardedFleet
from tests.support.waiting import wait_for

pytestmark = pytest.mark.outside

CLUSTER = 'eu "west" \\ 1'
RANKS = (0, 1)


@pytest.fixture(scope="module")
def sharded():
    with ShardedFleet(servers=4, ranks=2, labels={"cluster": CLUSTER}, scenario="speculative") as sharded:
        yield sharded


@pytest.fixture(scope="module")
def history(sharded):
    with open_prometheus(sharded.url, labels={"cluster": CLUSTER}) as history:
        yield history


def target(history, name):
    return next(info for info in history.targets() if info.name == name)


def test_every_rank_shows_once_with_a_sample_that_direct_polling_gave(sharded, history):
    assert [info.name for info in history.targets()] == [server.name for server in sharded.fleet.servers]
    for info in history.targets():
        sample = history.latest(info.name, LOADS)
        direct = sharded.store_of(info.name).series(info.name, LOADS.names)
        assert sample.keys == RANKS
        assert (sample["max_total_num_tokens"] > 0).all()
        polls = direct.values.swapaxes(0, 1)
        assert any(np.allclose(sample.values, poll, rtol=0, atol=1e-9, equal_nan=True) for poll in polls)


def test_a_target_reads_as_its_shard_has_it(sharded, history):
    def lasting(info):
        return replace(info, last_reply=None, aggregate=sorted(info.aggregate), kv_detail=None)

    direct = sharded.store_of("gpu-a")
    wait_for(lambda: lasting(target(history, "gpu-a")) == lasting(direct.target("gpu-a")))
    assert target(history, "gpu-a").labels == {"zone": "a"}
    assert "Prometheus holds no eviction ages" in str(target(history, "gpu-a").kv_detail)


def test_the_origin_names_the_resolution(history):
    assert (history.origin.interval_s, history.origin.simulated) == (1, True)
    assert "a sample every 1 s" in history.origin.note


def test_tables_read_as_their_shard_has_them(sharded, history):
    direct = sharded.store_of("gpu-a")
    httpx.get(f"{sharded.fleet.servers[0].url}/get_server_info")
    for table in (Caller, Visibility, CannotTell):
        wait_for(lambda table=table: set(history.table(table, "gpu-a")) == set(direct.table(table, "gpu-a")))
    (caller,) = wait_for(lambda: history.table(Caller, "gpu-a"))
    assert (caller.route, caller.caller, caller.calls) == ("/get_server_info", None, 1)


def test_kv_streams_have_their_tiers(history):
    wait_for(lambda: [bool(row.tiers) for row in history.table(KvStream, "gpu-a")] == [True, True])
    cached = history.series("gpu-a", ["kv_gpu_tokens"])["kv_gpu_tokens"]
    assert history.latest("gpu-a", KV).keys == RANKS
    assert np.nanmax(cached) > 0


def test_a_finding_comes_back_whole_and_is_still_known_after_it_has_ended(sharded, history):
    direct, said = sharded.store_of("gpu-b"), set()

    def comes_back_in_later_words():
        # A shard exports no incident, since it cannot see the findings of the other shards.
        said.update(
            replace(found, incident="") for found in active_findings(direct) if found.rule == "unreachable"
        )
        onsets = {replace(event.finding, incident="") for event in direct.events() if event.finding}
        return next((found for found in active_findings(history) if found in said - onsets), None)

    sharded.fleet.stop("gpu-b")
    finding = wait_for(comes_back_in_later_words)
    assert target(history, "gpu-b").state == "unreachable"
    assert np.isnan(history.latest("gpu-b", LOADS)["num_running_reqs"]).tolist() == [True, True]
    sharded.fleet.start("gpu-b")
    wait_for(lambda: finding.since not in [found.since for found in active_findings(history)], 40)
    with open_prometheus(sharded.url) as later:
        for reader in (history, later):
            (ended,) = (found for found in findings_between(reader) if found.rule == "unreachable")
            assert (ended.target, ended.severity, ended.since) == ("gpu-b", "critical", finding.since)
            assert ended.since < ended.until < reader.now()
            assert {"gap", "restart"} <= {event.kind for event in reader.events() if event.target == "gpu-b"}


def test_a_killed_shard_is_missing_data_and_not_zeros(sharded, history):
    keys = {info.name: RANKS for info in history.targets()}
    with sharded.without_shard(1) as lost:
        wait_for(lambda: all("gets nothing" in str(target(history, name).detail) for name in lost))
        since = history.now()
        wait_for(lambda: history.latest(lost[0], LOADS).time > since + 1)
        step = int(history.latest(lost[0], LOADS).time)
        with open_prometheus(sharded.url) as later:
            for reader in (history, later):
                capacity = reader.fleet_series(("max_total_num_tokens",), Steps(1, step, step), keys).values[
                    0, 0
                ]
                assert np.isnan(capacity).tolist() == [name in lost for name in keys for _ in RANKS]
                assert np.isnan(reader.latest(lost[0], LOADS).values).all()
                assert f"no data for {len(lost)} of 4 servers" in reader.origin.problems[0]
    wait_for(lambda: not history.origin.problems)


def test_labels_that_no_series_has_are_refused(sharded):
    with pytest.raises(InputError, match="has no series of sglscope's"):
        open_prometheus(sharded.url, labels={"cluster": 'eu"}'})


def test_what_was_read_from_prometheus_is_not_offered_to_it_again(history):
    assert b"sglscope_" not in render(history)
