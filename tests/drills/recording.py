"""What sglscope read and what the clients got in one session, as a file that can be played again."""

import json
import lzma
import re
import time
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from unittest.mock import patch

from sglscope.collectors import poller
from sglscope.simulation.exchange import Exchange
from sglscope.watching.target_writer import TargetWriter
from tests.drills.client import Request
from tests.support.playing import played

TARGET = "a"


@dataclass
class Span:
    """One drill. The server is quiet at `start` and at `end`, and the incident begins at `staged`."""

    name: str
    causes: list[str]
    start: float
    staged: float
    end: float


@dataclass
class Recording:
    replies: list = field(default_factory=list)  # Each has a time, a kind and a body.
    requests: list[Request] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    log: str = ""  # The server's own.
    counters: str = ""  # What /metrics said at the end about the work that the log tells of.

    def save(self, path):
        path.write_bytes(lzma.compress(json.dumps(asdict(self), separators=(",", ":")).encode()))

    @classmethod
    def load(cls, path):
        data = json.loads(lzma.decompress(path.read_bytes()))
        requests, spans = [Request(**each) for each in data["requests"]], [Span(**s) for s in data["spans"]]
        return cls(data["replies"], requests, spans, data.get("log", ""), data.get("counters", ""))

    def keep_log(self, text, metrics):
        self.counters = "".join(
            re.findall(r"(?m)^sglang:(?:realtime_tokens|num_retracted_requests)_total.*\n", metrics)
        )
        self.log = without_local_paths(text)

    def play(self, *kinds, **options):
        return self.collector(*kinds, **options).store

    def collector(self, kinds=("server_info", "loads", "metrics", "timeout"), target=TARGET, **settings):
        """A collector that has seen these kinds of reply."""
        replies = (reply for reply in sorted(self.replies, key=lambda reply: reply[0]) if reply[1] in kinds)
        exchanges = (Exchange(time, target, kind, body and body.encode()) for time, kind, body in replies)
        return played(exchanges, **settings)

    @contextmanager
    def listening(self):
        """Keep every reply that a collector in this process gets."""

        def tap(owner, name, reply_of):
            def tapped(*arguments):
                self.replies.append((time.time(), *reply_of(*arguments)))
                return original(*arguments)

            original = getattr(owner, name)
            stack.enter_context(patch.object(owner, name, tapped))

        with ExitStack() as stack:
            tap(poller, "decode_server_info", lambda body: ("server_info", _without_paths(body)))
            tap(poller, "decode_metrics", lambda body, _: ("metrics", body.decode()))
            tap(TargetWriter, "on_loads", lambda _, __, loads: ("loads", loads.body.decode()))
            tap(
                TargetWriter,
                "on_poll_failure",
                lambda *a: ("timeout" if a[2].state == "timeout" else "loads", None),
            )
            yield


def without_local_paths(text):
    return re.sub(r"/[\w/.-]*real-sglang/(?:[\d.]+|extras)|/[\w/.-]*/tests/real", "/opt/sglang", text)


def _without_paths(body):
    info = json.loads(body)
    deployment = info.get("deployment_info") or {}
    info["deployment_info"] = {
        name: value for name, value in deployment.items() if '"/' not in json.dumps(value)
    }
    return json.dumps(
        {
            name: value
            for name, value in info.items()
            if "/." not in json.dumps(value) and '"/' not in json.dumps(value)
        }
    )
