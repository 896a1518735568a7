"""Queries Prometheus's HTTP API, which Thanos, Mimir and VictoriaMetrics also speak."""

import re
import ssl
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path
from types import NoneType
from typing import TypeVar, cast, get_args, get_type_hints

import httpx
import msgspec

from sglscope.common import limits
from sglscope.common.errors import InputError, SglscopeError
from sglscope.common.proxies import proxy_for
from sglscope.model.messages import from_words
from sglscope.model.targets import parse_target, tls_context
from sglscope.storage.prometheus.schema import Fields, RecordSeries
from sglscope.storage.upgrades import upgrade_record

TENANT_VARIABLE = "SGLSCOPE_PROMETHEUS_TENANT"

_TIMEOUT = httpx.Timeout(30, connect=3)
_PAGE_OR_API = re.compile(r"/(api|graph|query)$")
_LABEL_NAME = re.compile(r"[a-zA-Z_]\w*", re.ASCII)
T = TypeVar("T")
_JSON_LABELS = ("dp_ranks", "settings", "codes", "facts", "declaration")


class PrometheusError(SglscopeError):
    """Prometheus could not be reached, or its answer could not be used."""


class Result(msgspec.Struct, gc=False):
    """One series in the reply to a query."""

    metric: dict[str, str]
    value: tuple[float, float] = (0.0, 0.0)  # The time and the value, if the query was an instant one.
    values: list[tuple[float, float]] = []


class _Data(msgspec.Struct):
    result: list[Result]


class _Reply(msgspec.Struct):
    status: str
    data: _Data | list[dict[str, str]] | None = None
    error: str = ""
    warnings: list[str] = []


class _Metadata(msgspec.Struct):
    data: dict[str, list[dict[str, str]]]


class Api:
    """A client for one Prometheus."""

    def __init__(
        self,
        url: str,
        token: str | None,
        ca_file: Path | None,
        labels: Mapping[str, str],
        tenant: str | None = None,
    ) -> None:
        address = parse_target(url if "://" in url else f"http://{url}", "a Prometheus URL")
        if address.is_grpc or address.is_dns:
            raise InputError("A Prometheus URL starts with http:// or https://.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("The Prometheus token holds a character that cannot be sent. Copy it again.")
        tenant = (tenant or "").strip()
        if not (tenant.isascii() and tenant.isprintable()):
            raise InputError("The Prometheus tenant holds a character that cannot be sent. Copy it again.")
        if token and address.basic_auth:
            raise InputError("Give Prometheus a password in the URL or a token, not both.")
        if wrong := [name for name in labels if not _LABEL_NAME.fullmatch(name)]:
            raise InputError(f"{wrong[0]!r} is not the name of a Prometheus label.")
        self.url = _PAGE_OR_API.sub("", address.url)
        self.warning: str | None = None  # The latest one, such as that part of the storage is down.
        self._secret = token or (address.basic_auth[1] if address.basic_auth else "")
        # JSON's strings are PromQL's too.
        self._matchers = "".join(f",{n}={msgspec.json.encode(v).decode()}" for n, v in labels.items())
        headers = {
            "User-Agent": "sglscope",
            "Authorization": token and f"Bearer {token}",
            "X-Scope-OrgID": tenant,
        }
        self._client = httpx.Client(
            auth=address.basic_auth,
            headers={name: value for name, value in headers.items() if value},
            verify=tls_context(ca_file),
            timeout=_TIMEOUT,
            proxy=None if address.is_local else proxy_for(address.url),
            trust_env=False,
        )

    def select(self, *names: str) -> str:
        """The selector of these metrics, within the labels that the user chose."""
        operator = "=" if len(names) == 1 else "=~"
        return f'{{__name__{operator}"{"|".join(names)}"{self._matchers}}}'

    def instant(self, query: str, time: float) -> list[Result]:
        return self._results("query", {"query": query, "time": time})

    def range(self, query: str, start: float, end: float, step_s: float) -> list[Result]:
        return self._results("query_range", {"query": query, "start": start, "end": end, "step": step_s})

    def label_sets(self, selector: str, start: float, end: float) -> list[dict[str, str]]:
        data = self._ask("series", {"match[]": selector, "start": start, "end": end})
        return data if isinstance(data, list) else []

    def help_texts(self) -> dict[str, str]:
        """The help text of each family. Not every kind of Prometheus keeps them."""
        with suppress(httpx.HTTPError, msgspec.DecodeError, PrometheusError):
            with self._client.stream("GET", f"{self.url}/api/v1/metadata") as response:
                reply = msgspec.json.decode(self._read(response.iter_bytes()), type=_Metadata)
            return {name: entries[0].get("help", "") for name, entries in reply.data.items() if entries}
        return {}

    def held_back_s(self, now: float) -> float:
        """How old data must be to be read. VictoriaMetrics answers for an earlier time than it is asked for.

        It can be told not to, but then a series whose labels have just changed is missing for some seconds.
        """
        answered_for = next((result.value[1] for result in self.instant("vector(time())", now)), now)
        return ceil(now - answered_for) + 1 if 1 <= now - answered_for < inf else 0

    def close(self) -> None:
        self._client.close()

    def _results(self, route: str, form: Mapping[str, str | float]) -> list[Result]:
        data = self._ask(route, form)
        return data.result if isinstance(data, _Data) else []

    def _ask(self, route: str, form: Mapping[str, str | float]) -> _Data | list[dict[str, str]] | None:
        if self._client.is_closed:
            raise self._error("is no longer read, since this history was closed.")
        try:
            with self._client.stream("POST", f"{self.url}/api/v1/{route}", data=form) as response:
                status, body = response.status_code, self._read(response.iter_bytes())
        except httpx.HTTPError as error:
            raise self._error(_explain(error)) from None
        if status in (401, 403):
            raise self._error(
                f"answered HTTP {status}. Check the password in its URL, or the token. "
                f"Mimir also needs its tenant, in {TENANT_VARIABLE}."
            )
        try:
            reply = msgspec.json.decode(body, type=_Reply, strict=False)  # Numbers come as strings.
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._error(
                f"answered HTTP {status}, and not as its API does. Check the port and any path prefix."
            ) from None
        if reply.status != "success":
            raise self._error(f"refused a query (HTTP {status}): {self._quote(reply.error)}")
        if reply.warnings:
            self.warning = f"Prometheus at {self.url} warns: {self._quote(reply.warnings[0])}"
        return reply.data

    def _read(self, chunks: Iterable[bytes]) -> bytearray:
        body = bytearray()
        for chunk in chunks:
            body += chunk
            if len(body) > limits.PROMETHEUS_BYTES:
                raise self._error(f"sent more than the limit of {limits.PROMETHEUS_BYTES // limits.MIB} MiB.")
        return body

    def _quote(self, text: str) -> str:
        return (text.replace(self._secret, "…") if self._secret else text)[: limits.TEXT_CHARS]

    def _error(self, predicate: str) -> PrometheusError:
        return PrometheusError(f"Prometheus at {self.url} {predicate}")


def _explain(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "gave no reply in time."
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"has a certificate that was not accepted ({cause.verify_message}). Give its authority's file."
    return "cannot be reached. Check the address, and that it runs."


class RowDecoder:
    """Turns the series of a reply back into the fields of records."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._by_name: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            self._by_name[result.metric.get("__name__", "")].append(result)

    def of(self, record_series: RecordSeries) -> list[Fields]:
        """Each row once. If two collectors export it, the one that still polls its target wins."""
        rows: dict[tuple[str | None, ...], Fields] = {}
        for result in self._by_name[record_series.info.name] if record_series.info else ():
            key = tuple(map(result.metric.get, record_series.keys))
            if key not in rows or rows[key].get("state") == "departed":
                rows[key] = fields_of(result.metric)
        for field, gauge in record_series.figures.items():
            for result in self._by_name[gauge.name]:
                key = tuple(map(result.metric.get, record_series.keys))
                if key not in rows:
                    rows[key] = fields_of(result.metric)
                rows[key][field] = max(result.value[1], rows[key].get(field, result.value[1]))
        for result in self._by_name[record_series.codes.name] if record_series.codes else ():
            rows.get(tuple(map(result.metric.get, record_series.keys)), {}).update(fields_of(result.metric))
        return list(rows.values())


def fields_of(labels: dict[str, str]) -> Fields:
    try:
        return labels | {name: msgspec.json.decode(labels[name]) for name in _JSON_LABELS if name in labels}
    except msgspec.DecodeError:
        raise PrometheusError("Prometheus holds sglscope labels that were cut short or rewritten.") from None


def record(record_type: type[T], fields: Fields, **given: object) -> T:
    known = {**_blanks(cast("type", record_type)), **from_words(dict(fields)), **given}
    try:
        return msgspec.convert(upgrade_record(record_type, known), record_type, strict=False)
    except msgspec.ValidationError as error:
        raise PrometheusError(
            f"Prometheus holds a {record_type.__name__} that cannot be read ({error}). "
            "Run the same release of sglscope here and in the collectors."
        ) from None


@cache
def _blanks(record_type: type) -> Fields:
    """The values of fields whose label is missing. Prometheus drops a label that is empty."""
    optional = (name for name, kind in get_type_hints(record_type).items() if NoneType in get_args(kind))
    return {**dict.fromkeys(optional), "dp_ranks": (), "message": ""}
