"""Delivers letters, through Apprise or to Alertmanager. A URL is a secret, and is in no error or log."""

import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import httpx

from sglscope.common import limits, words
from sglscope.common.errors import InputError, SglscopeError
from sglscope.common.proxies import proxy_for
from sglscope.config.file import NotifyEntry
from sglscope.config.settings import read_secret
from sglscope.model.records import Severity
from sglscope.model.targets import Target, tls_context
from sglscope.notify.letters import Letter
from sglscope.storage.findings import SEVERITIES

_MIN_SEVERITY = re.compile(r"(?i)(?<=[?&])min[_-]severity=([^&]*)&?")
_TIMEOUT_S = 10
_FIRES_FOR_S = 600  # Alertmanager ends an alert that is not renewed, so this has to outlast a restart.


class DeliveryError(SglscopeError):
    """A letter did not arrive. Its text says why, as the end of a sentence."""


class Receiver(ABC):
    """Where letters go."""

    service: str
    renews_every_s: float | None = None  # Set if it has to be told again that an alert goes on.

    def __init__(self, number: int, url: str, min_severity: Severity) -> None:
        self.number, self.url, self.min_severity = number, url, min_severity

    def __str__(self) -> str:
        return f"URL {self.number} ({self.service})"

    @abstractmethod
    def send(self, letter: Letter) -> None:
        """Raises DeliveryError."""


class AppriseReceiver(Receiver):
    """Any service that Apprise knows."""

    def __init__(self, number: int, url: str, min_severity: Severity) -> None:
        import apprise  # It takes a third of a second and 20 MB, which only those who notify should pay.

        super().__init__(number, url, min_severity)
        for name in ("apprise", "urllib3"):  # Their warnings can quote the URL.
            logging.getLogger(name).propagate = False
        self._asset = apprise.AppriseAsset(app_id="sglscope", app_desc="sglscope", async_mode=False)
        if (plugin := apprise.Apprise.instantiate(url, self._asset)) is None:
            raise InputError(
                "Apprise does not accept it. Check its scheme and its parts against Apprise's list of "
                "services. A plain webhook is json://HOST/PATH, or jsons:// with TLS."
            )
        self.service = str(plugin.service_name)

    def send(self, letter: Letter) -> None:
        import apprise

        kinds = {"critical": "failure", "warning": "warning", "info": "info"}
        services = apprise.Apprise(asset=self._asset)
        services.add(self._url_for(letter))
        result = services.notify(
            letter.body,
            letter.title,
            "success" if letter.is_over else kinds[letter.severity],
            apprise.NotifyFormat.TEXT,
            log_level=logging.WARNING,
        )
        if not result:
            status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
            raise DeliveryError(
                f"it answered HTTP {status[1]}" if status else "it cannot be reached, or refused it"
            )

    def _url_for(self, letter: Letter) -> str:
        """Without a key and an action, PagerDuty would take the end of an incident for a new one."""
        if not self.url.lower().startswith("pagerduty:"):
            return self.url
        base, _, query = self.url.partition("?")
        return f"{base}?action=map&dedup={letter.id}&{query}".rstrip("&")


class Alertmanager(Receiver):
    """Alertmanager's own API, at alertmanager://HOST:PORT/PREFIX, or alertmanagers:// with TLS."""

    service, renews_every_s = "Alertmanager", 60

    def __init__(self, number: int, url: str, min_severity: Severity) -> None:
        super().__init__(number, url, min_severity)
        try:
            base = httpx.URL(re.sub("(?i)^alertmanager", "http", url))
            if not base.host or base.query or (base.port or 0) > 65535:
                raise httpx.InvalidURL("")
        except httpx.InvalidURL:
            raise InputError("Write it as alertmanager://[USER:PASSWORD@]HOST:PORT[/PREFIX].") from None
        self._api = base.copy_with(
            path=f"{base.path.rstrip('/').removesuffix('/api/v2/alerts')}/api/v2/alerts"
        )

    def send(self, letter: Letter) -> None:
        now = time.time()
        alert = {
            "annotations": {"summary": letter.title, "description": letter.body},
            "startsAt": words.iso(min(letter.since, now)),
            "generatorURL": letter.link or "",
        }
        ends = [(letter.labels, now if letter.is_over else now + _FIRES_FOR_S)]
        if letter.replaces not in (None, letter.labels):  # Other labels make it another alert there.
            ends.append((letter.replaces, now))
        place = Target("", f"{self._api.scheme}://{self._api.netloc.decode()}")
        try:
            reply = httpx.post(
                self._api,
                json=[alert | {"labels": labels, "endsAt": words.iso(end)} for labels, end in ends],
                timeout=_TIMEOUT_S,
                verify=tls_context(None),
                proxy=None if place.is_local else proxy_for(place.url),
                trust_env=False,
            )
        except httpx.HTTPError as error:
            raise DeliveryError(f"it cannot be reached ({type(error).__name__})") from None
        if not reply.is_success:
            raise DeliveryError(f"it answered HTTP {reply.status_code}")


def receivers_of(entries: Sequence[NotifyEntry]) -> list[Receiver]:
    """A URL that is given twice is one receiver. A bad one raises InputError, which names it by its place."""
    if len(entries) > limits.RECEIVERS:
        raise InputError(f"There are {len(entries):,} notify URLs, and the limit is {limits.RECEIVERS}.")
    receivers: dict[str, Receiver] = {}
    for number, entry in enumerate(entries, 1):
        try:
            receiver = _receiver(number, entry)
        except InputError as error:
            raise InputError(f"Notify URL {number} cannot be used. {error}") from None
        receivers.setdefault(receiver.url, receiver)
    return list(receivers.values())


def _receiver(number: int, entry: NotifyEntry) -> Receiver:
    url = _url_of(entry).strip()
    in_url = _MIN_SEVERITY.search(url)
    severity = (in_url[1] if in_url else entry.min_severity or "warning").lower()
    if severity not in SEVERITIES:
        raise InputError(f"Its min_severity must be {words.listed(SEVERITIES, 'or')}.")
    kind = Alertmanager if re.match("(?i)alertmanagers?:", url) else AppriseReceiver
    return kind(number, _MIN_SEVERITY.sub("", url).rstrip("?&") if in_url else url, cast(Severity, severity))


def _url_of(entry: NotifyEntry) -> str:
    if sum(each is not None for each in (entry.url, entry.url_env, entry.url_file)) != 1:
        raise InputError("Give one of url, url_env and url_file.")
    if entry.url_file:
        return read_secret(Path(entry.url_file), "URL")
    if url := entry.url or os.environ.get(entry.url_env or ""):
        return url
    raise InputError(
        "It is empty." if entry.url_env is None else "The variable that url_env names is not set."
    )
