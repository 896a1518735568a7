"""What sglscope read from a deployment and what its clients got, as a file that can be played again."""

import json
import lzma
import re
import time
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from unittest.mock import patch

from sglscope.collectors.failures import PollError
from sglscope.collectors.http import Connection
from sglscope.config.settings import Settings
from sglscope.model.targets import Target
from sglscope.simulation.exchange import Exchange
from sglscope.watching.collector import Collector
from sglscope.watching.running import play
from tests.drills.client import Request
from tests.drills.recording import Span, without_local_paths

PORTS = {"router": 30000, "a": 31000, "b": 31100, "prefill": 31000, "decode": 31100}
PORTS |= {"node-0": 31000, "node-1": 31100}
_METRICS_URL = "http://127.0.0.1:29000"
_KINDS = {"/v1/loads": "loads", "/server_info": "server_info", "/metrics": "metrics"}
_KINDS |= {"/workers": "workers", "/router/metrics": "router_metrics"}


def url_of(name):
    return f"http://127.0.0.1:{PORTS[name]}"


@dataclass
class Recording:
    given: list[str]  # What sglscope was told to watch.
    replies: list = field(default_factory=list)  # Each has a time, a URL, a route, a failure and a body.
    requests: list[Request] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    logs: dict[str, str] = field(default_factory=dict)

    def save(self, path):
        text = without_local_paths(json.dumps(asdict(self), separators=(",", ":")))
        path.write_bytes(lzma.compress(text.encode()))

    @classmethod
    def load(cls, path):
        data = json.loads(lzma.decompress(path.read_bytes()))
        data["requests"] = [Request(**each) for each in data["requests"]]
        return cls(**data | {"spans": [Span(**each) for each in data["spans"]]})

    def keep_logs(self, files):
        for name, launches in files.items():
            self.logs[name] = "".join(each.read() for each in launches)
            for each in launches:
                each.close()

    def play(self, routes=tuple(_KINDS), **settings):
        """The store of a collector that has seen the replies of these routes."""
        # Only a poller can tell a later node from a server, so here it is left out.
        targets = tuple(Target(name, url_of(name)) for name in self.given if name != "node-1")
        names = {target.url: target.name for target in targets}
        exchanges = []
        for at, url, route, failure, body in sorted(self.replies, key=lambda reply: reply[0]):
            url, route = (url_of("router"), "/router/metrics") if url == _METRICS_URL else (url, route)
            if route in routes and not isinstance(failure, int):
                kind = "timeout" if (failure, route) == ("timeout", "/v1/loads") else _KINDS[route]
                name = names.get(url, url.removeprefix("http://"))
                exchanges.append(Exchange(at, name, kind, body and body.encode()))
        collector = Collector(Settings(targets, **settings), since=exchanges[0].time)
        play(collector, exchanges)
        collector.store.clock = lambda: exchanges[-1].time
        return collector.store

    @contextmanager
    def listening(self):
        """Keep every reply that a collector in this process gets."""
        get = Connection.get

        async def tapped(connection, route, **options):
            url = connection._target.url
            try:
                body = await get(connection, route, **options)
            except PollError as error:
                self.replies.append((time.time(), url, route, error.status or error.state, None))
                raise
            self.replies.append((time.time(), url, route, None, re.sub(r"(?m)^#.*\n", "", body.decode())))
            return body

        with patch.object(Connection, "get", tapped):
            yield
