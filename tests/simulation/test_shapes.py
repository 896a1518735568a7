"""The simulated replies, held against what real servers of the same release sent."""

import json
from functools import cache

import msgspec
import pytest

from sglscope.simulation import fleet as offline
from sglscope.simulation.fleet import Fleet
from sglscope.simulation.routes import Call, answer
from sglscope.simulation.scenarios import FleetSpec
from tests.simulation.wire import samples
from tests.support.recordings import Recording

pytestmark = pytest.mark.parametrize("release", ["0.5.7", "0.5.9", "0.5.10", "0.5.12", "0.5.20", "1.0.1"])


@cache
def server_like(release):
    ranks = Recording(release).json("server_info.json")["dp_size"]
    return Fleet(FleetSpec(servers=1, ranks=ranks, release=release), offline.DEFAULT_START).servers[0]


def get(release, path):
    return answer(server_like(release), Call("127.0.0.1:1", path))


def shape(value):
    """The keys and the kinds of value. A number that can be null counts as a number."""
    if isinstance(value, dict):
        return {key: shape(inner) for key, inner in value.items() if key != "accelerator"}  # null on a CPU
    if isinstance(value, list):
        return [shape(inner) for inner in value]
    return "text" if isinstance(value, str) else "number"


def event_shapes(payloads):
    events = (event for payload in payloads for event in msgspec.msgpack.decode(payload)[1])
    return {(e["type"], *sorted(e)) if isinstance(e, dict) else (e[0], len(e)) for e in events}


@pytest.mark.parametrize("file", ["loads.jsonl", "get_load.jsonl"])
def test_loads_have_the_recorded_status_and_shape(release, file):
    recorded = Recording(release).rows(file)[-1]
    reply = get(release, recorded["path"])
    assert reply.status == recorded["status"]
    assert shape(json.loads(reply.body)) == shape(json.loads(recorded["body"]))


def test_server_info_invents_no_field(release):
    simulated, recorded = (
        json.loads(get(release, "/server_info").body),
        Recording(release).json("server_info.json"),
    )
    assert simulated.keys() - recorded.keys() == set()
    assert shape(simulated.get("kv_events")) == shape(recorded.get("kv_events"))


def test_metrics_invent_no_series_and_no_label(release):
    def series(body):
        return {(sample.name, *sorted(sample.labels)) for sample in samples(body)}

    assert (
        series(get(release, "/metrics").body) - series(Recording(release).bytes("metrics-end.txt")) == set()
    )


def test_kv_events_are_in_the_recorded_dialect(release):
    exchanges = offline.play(FleetSpec(servers=1, ranks=1, release=release), 60)
    simulated = event_shapes(exchange.body for exchange in exchanges if exchange.kind == "kv")
    assert simulated == event_shapes(
        bytes.fromhex(row["payload_hex"]) for row in Recording(release).rows("kv.jsonl")
    )
