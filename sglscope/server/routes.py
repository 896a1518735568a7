"""Serves the routes that need no page: health, status and metrics."""

import asyncio
from typing import Any

import msgspec
from tornado.web import RequestHandler

from sglscope.common.errors import InputError
from sglscope.server import exporter
from sglscope.server.status import status_of
from sglscope.storage.history import History

HEALTH_ROUTE = "/healthz"
HEALTHY = {"sglscope": "ok"}
REQUEST_BYTES = 1 << 20  # the largest body; a password is all that is ever sent in one

Route = tuple[str, type[RequestHandler], dict[str, Any]]


class Handler(RequestHandler):
    """The base of our handlers, which forbids caching and sends errors as JSON."""

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("X-Content-Type-Options", "nosniff")

    def send_json(self, value: object, status: int = 200) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.finish(msgspec.json.encode(value))

    def log_exception(self, typ: Any, value: BaseException | None, tb: Any) -> None:
        if not isinstance(value, InputError):
            super().log_exception(typ, value, tb)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs.get("exc_info", (None, None, None))
        if isinstance(error, InputError):
            self.send_json({"error": str(error)}, 400)
        else:
            self.send_json({"error": self._reason}, status_code)


class Refusal(Handler):
    """Answers any request with one error."""

    def initialize(self, status: int, reason: str) -> None:
        self._refusal = ({"error": reason}, status)

    def prepare(self) -> None:
        if self._refusal[1] == 401:
            self.set_header("WWW-Authenticate", "Bearer")
        self.send_json(*self._refusal)


class HistoryHandler(Handler):
    """A handler that reads a History."""

    def initialize(self, history: History) -> None:
        self.history = history


class _Health(Handler):
    def get(self) -> None:
        self.send_json(HEALTHY)

    head = get


class _Status(HistoryHandler):
    async def get(self) -> None:
        self.send_json(await asyncio.to_thread(status_of, self.history))


class _Metrics(HistoryHandler):
    async def get(self) -> None:
        self.set_header("Content-Type", exporter.CONTENT_TYPE)
        self.finish(await asyncio.to_thread(exporter.render, self.history))


def plain_routes(history: History) -> list[Route]:
    reading = {"history": history}
    return [(HEALTH_ROUTE, _Health, {}), ("/api/status", _Status, reading), ("/metrics", _Metrics, reading)]
