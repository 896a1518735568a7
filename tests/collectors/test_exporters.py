"""Other Prometheus exporters are read beside a server, and never affect its verdict."""

import math
import socket
from itertools import count

import numpy as np
import psutil
import pytest

import sglscope
from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.config.settings import settings_from
from sglscope.diagnosis.assessment import assess
from sglscope.model.exporters import exporters_of
from sglscope.model.families import VALUE, Query
from sglscope.storage.queries import answer
from tests.support.collectors import problem
from tests.support.exporters import dcgm_body, node_exporter
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_for

CLOCK = "DCGM_FI_DEV_SM_CLOCK"


def read(collector, name, target, **query):
    if name not in collector.store.families.declared():
        return None
    return answer(collector.store, Query.of(name, **query), [target], 0, math.inf).get(target)


def test_servers_on_one_machine_share_a_scrape_which_carries_no_key(enter, worker, collect):
    scrapes = count()
    dcgm = enter(ScriptedServer({"/metrics": reply(lambda: dcgm_body(SM_CLOCK={1: next(scrapes)}))}))
    options = {"exporters": (f"gpu=http://{{host}}:{dcgm.port}",), "api_key": "the-servers-key"}
    collector = collect(f"a={worker().url}", f"b={worker().url}", options=options)
    wait_for(lambda: len(read(collector, CLOCK, "b") or ()) > 3)
    for target in "ab":
        clocks = read(collector, CLOCK, target, by=["exporter", "gpu"])
        assert clocks.keys == tuple((("exporter", "gpu"), ("gpu", gpu)) for gpu in "01")
        assert set(np.diff(clocks[VALUE][:, 1])) == {1}
    assert not any("Authorization" in request.headers for request in dcgm.requests)


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        (reply(b"", 500), "it answered HTTP 500"),
        (reply(b"<html>Node Exporter 1</html>"), "it has no series of its own"),
        (reply(b"# TYPE sglang:token_usage gauge\nsglang:token_usage 1\n"), "it has no series of its own"),
        (reply(b"#" * (limits.EXPORTER_BYTES + 1)), "a body over the limit"),
    ],
)
def test_an_exporter_that_fails_is_named_and_changes_no_verdict(enter, worker, collect, behaviour, reason):
    good, bad = (enter(ScriptedServer({"/metrics": each})) for each in (reply(dcgm_body()), behaviour))
    server = worker()
    collector = collect(f"a={server.url}", options={"exporters": (bad.url, good.url)})
    without = collect(f"a={server.url}")
    assert f"{bad.url}/metrics cannot be read" in problem(collector)
    assert reason in problem(collector)
    wait_for(lambda: read(collector, CLOCK, "a"))
    assert sorted(read(collector, "exporter_up", "a")[VALUE][-1]) == [0, 1]
    wait_for(lambda: assess(collector.store).services == assess(without.store).services)
    assert collector.store.target("a").state == "up"
    assert not assess(collector.store).findings
    bad.routes["/metrics"] = reply(b"queue_depth 4\n")
    wait_for(lambda: not collector.store.origin.problems and read(collector, "queue_depth", "a"))


def test_a_counter_does_not_jump_when_one_of_two_exporters_returns(enter, worker, collect):
    nodes = [enter(ScriptedServer({"/metrics": reply(dcgm_body(1))})) for _ in range(2)]
    collector = collect(f"a={worker().url}", options={"exporters": tuple(node.url for node in nodes)})

    def wait_for_up(wanted):
        wait_for(lambda: (up := read(collector, "exporter_up", "a")) and up[VALUE][-2:].sum() == 2 * wanted)

    wait_for_up(2)
    nodes[1].stop()
    wait_for_up(1)
    nodes[1].start()
    wait_for_up(2)
    assert np.nanmax(read(collector, "DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "a")[VALUE]) == 0


def test_an_address_is_filled_in_for_each_server():
    exporters = ["http://me:pw@{host}:9100/metrics?collect[]=cpu", "https://{host}:9100/gpu/{port}"]
    (target,) = settings_from(["[::1]:8000"], exporters=exporters).targets
    first, second = exporters_of(target)
    assert (first.name, first.url, first.query) == (
        "[::1]:9100",
        "http://[::1]:9100/metrics",
        "?collect[]=cpu",
    )
    assert (second.name, second.url) == ("[::1]:9100-2", "https://[::1]:9100/gpu/8000")
    assert first.connection.basic_auth == ("me", "pw")
    assert "pw" not in repr((target, first))


@pytest.mark.parametrize(
    "text", ["{host}:9400", "grpc://{host}:1", "http://{node}:9400", "http://{host}:port", ""]
)
def test_a_bad_address_is_refused_at_the_start(text):
    with pytest.raises(InputError, match=r"exporters: .*address of an exporter"):
        settings_from(["gpu-a"], exporters=[text])


@pytest.mark.outside
@pytest.mark.usefixtures("data_only")
def test_the_real_node_exporter_reaches_a_notebook_a_rule_a_recording_and_a_snapshot(enter, worker, tmp_path):
    (config := tmp_path / "sglscope.toml").write_text(f"""
        metrics_interval = 0.3
        record = "recording"
        [[targets]]
        url = "a={worker().url}"
        exporters = ["http://{{host}}:{enter(node_exporter())}/metrics"]
        [[rules]]
        name = "has-memory"
        series = "node_memory_MemTotal_bytes"
        above = 1
    """)
    with sglscope.watch(config=config) as fleet:
        wait_for(lambda: "has-memory" in set(fleet.findings()["rule"]))
        wait_for(lambda: fleet.series("node_cpu_seconds_total", by=[])["value"].count() >= 3)
        assert fleet.status()["problems"] == []
        assert fleet.series("node_cpu_seconds_total", by=[])["value"].median() == pytest.approx(
            fleet.series("node_cpu_seconds_total", by="cpu")["cpu"].nunique(), rel=0.5
        )
        texts = [str(fleet.report(redact=redact)) for redact in (False, True)]
        public = fleet.snapshot(tmp_path / "public.html", redact=True)
    assert texts[1].partition("## What could")[2] == texts[0].partition("## What could")[2]
    for path in (tmp_path / "recording", public):
        assert set(sglscope.read(path).series("node_memory_MemTotal_bytes")["value"]) == {
            psutil.virtual_memory().total
        }
    assert socket.gethostname() in set(
        sglscope.read(tmp_path / "recording").series("node_uname_info", by="nodename")["nodename"]
    )
    assert socket.gethostname() not in set(
        sglscope.read(public).series("node_uname_info", by="nodename")["nodename"]
    )
