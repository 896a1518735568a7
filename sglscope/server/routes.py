"""Serves the routes that need no page: health, status, metrics, and the History for a notebook."""

import asyncio
import re
from math import inf
from typing import Any

import msgspec
from tornado.web import RequestHandler

from sglscope.common.errors import InputError
from sglscope.notify.silences import add_silence, as_json, end_silence, open_silences
from sglscope.server import exporter
from sglscope.server.status import status_of
from sglscope.storage.history import History

HEALTH_ROUTE, HISTORY_ROUTE, SILENCES_ROUTE = "/healthz", "/api/history", "/api/silences"
LIVE_HEADER = "X-Sglscope-Live"
HEALTHY = {"sglscope": "ok"}
REQUEST_BYTES = 1 << 20  # the largest body; a password or a silence is all that is ever sent in one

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

    def send_file(self, name: str, media_type: str, text: str) -> None:
        self.set_header("Content-Type", f"{media_type}; charset=utf-8")
        self.set_header("Content-Disposition", f'attachment; filename="{name}"')
        self.finish(text.encode(errors="replace"))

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


class _News(HistoryHandler):
    async def get(self) -> None:
        from sglscope.storage.snapshot.archive import pack_update

        since = self.get_query_argument("since", None)
        if since is not None and not re.fullmatch(r"\d{1,10}(\.\d{1,9})?", since):
            raise InputError("since takes Unix seconds.")
        for name in self.get_query_arguments("keep"):
            if name in self.history.families.declared():
                await asyncio.to_thread(self.history.families.read, name, (), 0, inf)
        self.set_header("Content-Type", "application/zip")
        self.set_header(LIVE_HEADER, int(self.history.origin.live))
        self.finish(await asyncio.to_thread(pack_update, self.history, float(since) if since else None))


class _Silences(HistoryHandler):
    def get(self) -> None:
        self.send_json({"silences": open_silences(self.history)})

    def post(self) -> None:
        given = (self.get_argument(name, "") for name in ("for", "reason", "target", "rule"))
        self.send_json({"silences": [as_json(add_silence(self.history, *given))]})

    def delete(self) -> None:
        self.send_json({"silences": [as_json(end_silence(self.history, self.get_argument("id", "")))]})


def plain_routes(history: History) -> list[Route]:
    """The routes that need no page. They serve what is in memory, and not all that a recording holds."""
    reading = {"history": (history.origin.live and history.store) or history}
    return [
        (HEALTH_ROUTE, _Health, {}),
        (HISTORY_ROUTE, _News, reading),
        (SILENCES_ROUTE, _Silences, reading),
        ("/api/status", _Status, reading),
        ("/metrics", _Metrics, reading),
    ]
