"""Every command and every Python call, against every kind of source."""

import json
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

import sglscope
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from tests.storage.stores import Harness, record
from tests.support.forked import serving
from tests.support.prometheus import prometheus, query
from tests.support.waiting import wait_patiently
from tests.watching.logs import busy, launch

pytestmark = pytest.mark.outside
KINDS = [
    "server",
    "log",
    "snapshot",
    "recording",
    "serve",
    "collect",
    "Prometheus of SGLang",
    "Prometheus of collect",
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What a user would type for each kind. Each has one server, with traffic."""
    folder = tmp_path_factory.mktemp("sources")
    (folder / "a.log").write_text(launch(0) + busy(2, 60))
    (config := folder / "quick.toml").write_text('metrics_interval = "0.5s"\ninterval = "0.25s"')
    with ExitStack() as stack:
        fleet = stack.enter_context(
            FleetThread(FleetSpec(servers=1, ranks=1, scenario="healthy", history_s=60))
        )
        server = fleet.servers[0].url
        page = stack.enter_context(serving("serve", server, "--config", config))
        collector = stack.enter_context(serving("collect", server, "--config", config))
        of_collect = stack.enter_context(prometheus([int(collector.url.split(":")[2].strip("/"))]))
        of_sglang = stack.enter_context(prometheus([int(server.split(":")[2])]))
        with sglscope.watch(server, config=config, record=folder / "recording") as watched:
            for url, series in ((of_collect, "sglscope_num_running_reqs"), (of_sglang, "up")):
                wait_patiently(partial(query, url, f"count_over_time({series}[1m]) > 4"))
            watched.wait("6s").snapshot(folder / "a.html")
        typed = [server, *(str(folder / name) for name in ("a.log", "a.html", "recording"))]
        yield dict(zip(KINDS, [*typed, page.url, collector.url, of_sglang, of_collect], strict=True))


@pytest.fixture(params=KINDS)
def source(request, sources):
    is_server = request.param == "server"
    return SimpleNamespace(
        kind=request.param, typed=sources[request.param], flags=["--for", "2.5s"] * is_server
    )


@pytest.mark.usefixtures("data_only")
def test_the_commands_that_look_once(source, cli, tmp_path):
    def answer(command, *more):
        outcome = cli(command, source.typed, *source.flags, *more, "--json")
        assert outcome.out, outcome.err
        return outcome.json

    (target,) = answer("status")["targets"]
    assert target["state"] == "up"
    assert [each["name"] for each in answer("report")["targets"]] == [target["name"]]
    assert [each["name"] for each in answer("capacity")["targets"]] == [target["name"]]
    callers = cli("callers", source.typed, *source.flags, "--json")
    if source.kind == "Prometheus of SGLang":  # Its scrapes are not searched for legacy calls.
        assert (callers.code, "Cannot tell who calls" in callers.err) == (2, True)
    else:
        assert (callers.json["legacy"], callers.json["unseen"]) == ([], [])
    assert answer("requests")["requests"] == []
    assert answer("compare", "--server", target["name"], "--server", target["name"])["verdict"] == "alike"
    assert cli("snapshot", source.typed, *source.flags, "-o", tmp_path / "b.html").code == 0
    assert [each["name"] for each in sglscope.read(tmp_path / "b.html").status()["targets"]] == [
        target["name"]
    ]


def test_serve(source):
    with serving("serve", source.typed) as page:
        wait_patiently(lambda: [each["state"] for each in page.status()["targets"]] == ["up"])
        assert "Traceback" not in page.output


@pytest.mark.parametrize("kind", KINDS[1:])
def test_collect_says_what_it_was_given_instead_of_a_server(sources, kind, cli):
    outcome = cli("collect", sources[kind], "--port", 0)
    assert (outcome.code, "`collect` polls live servers, and this is a" in outcome.err) == (2, True)


def test_the_python_calls(source):
    with sglscope.watch(source.typed) as fleet:
        wait_patiently(lambda: len(fleet.frame()))
        (name,) = fleet.frame().target.unique()
    if source.kind == "server":
        with pytest.raises(sglscope.InputError, match="live server, which has no past"):
            sglscope.read(source.typed)
        return
    with sglscope.read(source.typed) as past:
        assert list(past.frame().target.unique()) == [name]
        assert json.dumps(past.report().as_dict())
    assert sglscope.compare(source.typed, targets=[name, name]).verdict == "alike"
    if source.kind in ("serve", "collect"):
        with sglscope.attach(source.typed) as attached:
            assert [each["name"] for each in attached.status()["targets"]] == [name]


def test_watch_reaches_back_into_its_recording_as_serve_does(sources, tmp_path):
    long_ago = Harness(at=time.time() - Harness().time - 3 * 86_400)
    record(long_ago, tmp_path, flushes=2)
    with sglscope.watch(f"a={sources['server']}", record=tmp_path) as fleet:
        assert fleet.frame(start="-4d", end="-2d").num_running_reqs.count() == 20
