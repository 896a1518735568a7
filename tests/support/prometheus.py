"""Real Prometheus and promtool, and a sharded fleet for them to scrape."""

import json
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.server import exporter
from sglscope.simulation.scenarios import FleetSpec
from sglscope.simulation.thread import FleetThread
from sglscope.watching.collector import Collector
from tests.support.programs import program
from tests.support.scripted_server import ScriptedServer, reply
from tests.support.waiting import wait_patiently


def promtool(*arguments, stdin=b""):
    done = subprocess.run(
        [program("promtool", package="prometheus"), *arguments], input=stdin, capture_output=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@contextmanager
def prometheus(ports=(), labels=None, past=None):
    """Scrapes the ports every second, and yields its URL. `past` is OpenMetrics text to load first."""
    group = {"targets": [f"127.0.0.1:{port}" for port in ports], "labels": labels or {}}
    job = {"job_name": "sglscope", "honor_labels": True, "static_configs": [group]}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory(prefix="sglscope-prometheus-") as folder:
        config, log, data, text = (Path(folder, name) for name in ("config.yml", "log", "data", "past"))
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
        if past:
            text.write_text(past)
            promtool("tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=99h", text, data)
        options = [
            f"--config.file={config}",
            f"--storage.tsdb.path={data}",
            f"--web.listen-address={address}",
        ]
        with log.open("wb") as output:
            process = subprocess.Popen([program("prometheus"), *options], stdout=output, stderr=output)
        try:
            wait_patiently(lambda: process.poll() is not None or "Server is ready" in log.read_text())
            assert process.poll() is None, log.read_text()
            yield f"http://{address}"
        finally:
            process.kill()
            process.wait()


@contextmanager
def victoria_metrics(port=None, held_back_s=30, past=None):
    """Scrapes the port every second, and yields its URL. `past` is OpenMetrics text to load first."""
    job = {
        "job_name": "sglscope",
        "honor_labels": True,
        "static_configs": [{"targets": [f"127.0.0.1:{port}"] if port else []}],
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory(prefix="sglscope-victoria-") as folder:
        config, log, data = (Path(folder, name) for name in ("config.yml", "log", "data"))
        config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
        options = [f"-promscrape.config={config}", f"-storageDataPath={data}", f"-httpListenAddr={address}"]
        options.append(f"-search.latencyOffset={held_back_s}s")
        with log.open("wb") as output:
            process = subprocess.Popen([program("victoria-metrics"), *options], stdout=output, stderr=output)
        try:
            ready = "added targets: 1" if port else "starting http server"
            wait_patiently(lambda: process.poll() is not None or ready in log.read_text())
            assert process.poll() is None, log.read_text()
            if past:
                _load(f"http://{address}", past)
            yield f"http://{address}"
        finally:
            process.kill()
            process.wait()


def _load(url, past):
    """VictoriaMetrics wants milliseconds, and shows what it was given only once that is flushed."""
    rows = [line.rpartition(" ") for line in past.splitlines() if not line.startswith("#")]
    text = "".join(f"{sample} {round(float(time) * 1000)}\n" for sample, _, time in rows)
    with httpx.Client(base_url=url, timeout=60, transport=httpx.HTTPTransport(retries=5)) as client:
        client.post("/api/v1/import/prometheus", content=text).raise_for_status()

        def stored():
            client.get("/internal/force_flush")
            lines = client.get("/api/v1/export", params={"match[]": '{__name__!=""}'}).text.splitlines()
            return sum(len(json.loads(line)["values"]) for line in lines)

        wait_patiently(lambda: stored() == len(rows))


def query(url, expression):
    return httpx.get(f"{url}/api/v1/query", params={"query": expression}, timeout=30).json()["data"]["result"]


def exporting(history):
    """A server with the history's /metrics."""
    headers = {"Content-Type": exporter.CONTENT_TYPE}
    return ScriptedServer({"/metrics": reply(lambda: exporter.render(history), headers=headers)})


class ShardedFleet:
    """A simulated fleet, two shards that both have servers, and a Prometheus at `url` that scrapes them."""

    def __init__(self, servers=4, ranks=2, labels=None, **spec):
        with ExitStack() as stack:
            self.fleet, self.shards = _evenly_sharded(stack, FleetSpec(servers, ranks, **spec))
            self.exporters = [stack.enter_context(exporting(shard.store)) for shard in self.shards]
            for shard in self.shards:
                stack.enter_context(shard)
            self.url = stack.enter_context(prometheus([one.port for one in self.exporters], labels=labels))
            wait_patiently(lambda: len(query(self.url, "sglscope_num_running_reqs")) == servers * ranks)
            wait_patiently(
                lambda: len(query(self.url, "rate(sglscope_collector_timestamp_seconds[1m])")) == 2
            )
            self._resources = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._resources.close()

    def store_of(self, server):
        """What direct polling gives."""
        return next(shard.store for shard in self.shards if server in shard.writers)

    @contextmanager
    def without_shard(self, index):
        """As Prometheus sees a shard that was killed. Yields the names of its servers."""
        self.exporters[index].stop()
        try:
            yield sorted(self.shards[index].writers)
        finally:
            self.exporters[index].start()


def _evenly_sharded(stack, spec):
    for _ in range(20):  # the shares follow the ports, which the kernel picks
        fleet = stack.enter_context(FleetThread(spec))
        targets = tuple(Target(server.name, server.url, labels={"zone": "a"}) for server in fleet.servers)
        quick = {"interval_s": 0.25, "metrics_interval_s": 1, "simulated": True}
        shards = [Collector(Settings(targets, shard=(index, 2), **quick)) for index in range(2)]
        if all(shard.writers for shard in shards):
            return fleet, shards
        fleet.close()
    raise AssertionError("one shard always got every server")
