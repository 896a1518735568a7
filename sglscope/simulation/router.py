"""A simulated smg in front of a fleet. It passes no request on, and counts those of its servers."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from sglscope.simulation.routes import PROMETHEUS_TEXT, Reply
from sglscope.simulation.server import Server
from sglscope.simulation.settings import MODEL_NAME, Ports

NAME = "router"

_PATH = "/v1/chat/completions"
_HEADERS_S = 0.004  # SGLang sends a stream's headers before it has a token.
_Response = tuple[int, str]


class Router:
    """Its own refusals come on top of the servers' traffic."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self.refusals: dict[_Response, float] = {}  # How many a second it answers so.
        self.queued = 0
        self.open_breakers: set[str] = set()
        self._servers, self._now = servers, 0.0
        self._responses = Counter[_Response]()
        self._refused: dict[_Response, float] = {}
        self._seen: dict[tuple[str, float], Counter[_Response]] = {}  # By server and launch.

    def answer(self, path: str, now: float) -> Reply:
        self._advance(now)
        if path == "/workers":
            return Reply(200, msgspec.json.encode({"workers": list(map(_worker, self._servers))}))
        if path == "/readiness":
            is_ready = all(
                any(s.is_up for s in self._servers if _role(s) == _role(one)) for one in self._servers
            )
            return Reply(200 if is_ready else 503, b"{}")
        if path == "/metrics":
            return Reply(200, "\n".join([*self._lines(), ""]).encode(), PROMETHEUS_TEXT)
        return Reply(404, b'{"error":{"type":"invalid_request_error","code":"unknown_url"}}')

    def _advance(self, now: float) -> None:
        for response, rate in self.refusals.items():
            self._refused[response] = self._refused.get(response, 0) + rate * max(0, now - self._now)
        self._now = max(now, self._now)
        for server in (each for each in self._servers if _role(each) != "prefill"):
            counts = server.frontend
            ended = {(200, ""): counts.closed_streams - counts.aborted, (500, ""): counts.failed}
            ended[499, "client_closed_request"] = counts.aborted
            seen = self._seen.setdefault((server.name, server.started_at), Counter())
            self._responses += (new := Counter(ended) - seen)
            seen += new

    def _lines(self) -> list[str]:
        responses = self._responses + Counter({each: int(count) for each, count in self._refused.items()})
        route, total = f'{{method="POST",path="{_PATH}"}}', responses.total()
        lines = [
            f'smg_http_responses_total{{path="{_PATH}",status_code="{status}",error_code="{code}"}} {count}'
            for (status, code), count in responses.items()
        ]
        lines += [
            f"smg_http_request_duration_seconds_sum{route} {total * _HEADERS_S}",
            f"smg_http_request_duration_seconds_count{route} {total}",
            f"smg_http_connections_active {sum(server.frontend.open_requests for server in self._servers)}",
            f"smg_admission_queue_depth {self.queued}",
        ]
        for role, size in Counter(map(_role, self._servers)).items():
            labels = f'worker_type="{role}",connection_mode="http",model="{MODEL_NAME}"'
            lines.append(f"smg_worker_pool_size{{{labels}}} {size}")
        for server in self._servers:
            worker = f'{{worker="{_url(server)}"}}'
            lines.append(f"smg_worker_health{worker} {server.is_up:d}")
            lines.append(f"smg_worker_cb_state{worker} {server.name in self.open_breakers:d}")
        return lines


def _role(server: Server) -> str:
    return "regular" if server.settings.role == "null" else server.settings.role


def _url(server: Server) -> str:
    """A fleet without sockets has addresses that lead nowhere."""
    host = f"{server.name}.invalid" if server.ports == Ports() else "127.0.0.1"
    return f"http://{host}:{server.ports.http}"


def _worker(server: Server) -> dict[str, object]:
    identity = {"url": _url(server), "model_id": MODEL_NAME, "worker_type": _role(server)}
    return identity | {"connection_mode": "http", "runtime_type": "sglang", "is_healthy": server.is_up}
