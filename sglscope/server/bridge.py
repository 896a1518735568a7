"""Answers old clients from our latest poll, so that a server can be upgraded before they are."""

from base64 import b64encode
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import quote

from tornado.web import Application, Finish

from sglscope.common import limits
from sglscope.common.errors import InputError
from sglscope.deprecations.callers import AddressBook
from sglscope.deprecations.table import LOADS_WITH_AGGREGATE
from sglscope.server.access import has_bearer
from sglscope.server.routes import Handler, Refusal
from sglscope.sglang.legacy_replies import as_get_load, with_aggregate
from sglscope.sglang.loads import LEGACY_ROUTE, LOADS_ROUTE, Loads
from sglscope.sglang.logs.extractors import Call
from sglscope.watching.collector import Collector

_FRESH_FOR_POLLS = 3
_FRESH_FOR_AT_LEAST_S = 3.0
_USAGE = f"The bridge serves only /<target>{LEGACY_ROUTE} and /<target>{LOADS_ROUTE}, by the target's name."


def bridge(collector: Collector) -> Application:
    proxies = AddressBook(dict.fromkeys(collector.settings.trusted_proxies, "proxy"))
    shared = {"collector": collector, "proxies": proxies, "opened": int(collector.store.now())}
    routes = [(f"/(.+){LEGACY_ROUTE}/?", _GetLoad, shared), (f"/(.+){LOADS_ROUTE}/?", _Loads, shared)]
    unknown = (".*", Refusal, {"status": 404, "reason": _USAGE})
    return Application([*routes, unknown], log_function=lambda _: None)


class _Legacy(Handler):
    def initialize(self, collector: Collector, proxies: AddressBook, opened: int) -> None:
        self._collector, self._proxies, self._opened = collector, proxies, opened

    def latest_loads(self, name: str, route: str) -> Loads:
        """Record the call, and give the latest reply if this caller may have it and it is fresh."""
        writer, store = self._collector.writers.get(name), self._collector.store
        if writer is None:
            raise self.refusal(404, f"No target has this name. {_USAGE}")
        target = writer.target
        if not self._has_credentials(target.api_key, target.basic_auth):
            self.set_header("WWW-Authenticate", "Bearer" if target.basic_auth is None else "Basic")
            raise self.refusal(401, "This target needs the same key here as at the server.")
        agent = self.request.headers.get("User-Agent", "")[: limits.TEXT_CHARS]
        writer.call_counter.bridged(Call(store.now(), self._caller(), route, 200, agent or None))
        self.set_header("Deprecation", f"@{self._opened}")  # the header needs a date, so we give our start
        self.set_header("Link", f'<{quote(target.url, safe=":/[]%")}{LOADS_ROUTE}>; rel="successor-version"')

        info = store.target(name)
        fresh_for = max(_FRESH_FOR_AT_LEAST_S, _FRESH_FOR_POLLS * store.origin.interval_s)
        if (
            writer.last_reply is None
            or info.state == "starting"
            or store.now() - (info.last_reply or 0) > fresh_for
        ):
            self.set_header("Retry-After", "1")
            raise self.refusal(
                503, f"There are no fresh figures for this target. {info.detail or ''}".strip()
            )
        return writer.last_reply

    def answer(self, reply: object) -> None:
        if reply is None:
            raise self.refusal(501, "This server's replies lack what that one is made of.")
        self.send_json(reply)

    def refusal(self, status: int, reason: str) -> Finish:
        self.set_status(status)
        return Finish({"error": reason})

    def _has_credentials(self, key: str | None, login: tuple[str, str] | None) -> bool:
        if login is not None:
            expected = b"Basic " + b64encode(":".join(login).encode())
            return compare_digest(self.request.headers.get("Authorization", "").encode(), expected)
        return key is None or has_bearer(self.request, key)

    def _caller(self) -> str:
        """The nearest hop that is not one of the configured proxies. Anything further out could be forged."""
        caller = self.request.remote_ip or ""
        for hop in reversed(self.request.headers.get("X-Forwarded-For", "").split(",")):
            if self._proxies.name_of(caller) is None:
                break
            try:
                caller = str(ip_address(hop.strip()))[: limits.TEXT_CHARS]
            except ValueError:
                break
        return caller


class _GetLoad(_Legacy):
    def get(self, name: str) -> None:
        self.answer(as_get_load(self.latest_loads(name, LEGACY_ROUTE)))


class _Loads(_Legacy):
    def get(self, name: str) -> None:
        loads = self.latest_loads(name, LOADS_WITH_AGGREGATE)
        include = [part.strip() for part in (self.get_query_argument("include", "") or "all").split(",")]
        rank = self.get_query_argument("dp_rank", "")
        if rank and not (rank.isdecimal() and len(rank) < 10):
            raise InputError("dp_rank must be a whole number.")
        if self.get_query_argument("format", "") == "prometheus":
            raise InputError("The bridge gives only JSON. The server itself still has format=prometheus.")
        self.answer(with_aggregate(loads, include, int(rank) if rank else None))
