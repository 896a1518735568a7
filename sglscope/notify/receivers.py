"""Delivers messages, through Apprise or to Alertmanager. A URL is a secret, and is in no error or log."""

import logging
import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qsl, quote

import httpx

from sglscope.common import clock, limits, words
from sglscope.common.errors import InputError, SglscopeError
from sglscope.common.proxies import proxy_for
from sglscope.config.file import NotifyEntry
from sglscope.config.settings import read_secret
from sglscope.model.records import SEVERITIES, Severity
from sglscope.model.targets import Target, tls_context
from sglscope.notify.formatting import Notification

_MIN_SEVERITY = re.compile(r"(?i)(?<=[?&])min[_-]severity=([^&]*)&?")
_APPRISE_TYPES = {"critical": "failure", "warning": "warning", "info": "info"}
# Apprise's names for the id of an incident.
_ID_FIELDS = ("dedup", "entity_id", "alias", "thirdparty", "external_id")
_TIMEOUT_S = 10
_ANSWER_WITHIN_S, _MAIL_WITHIN_S = 60, 300  # A message that is given up on too soon arrives twice.
_TITLE_MARKUP_CHARS = 16
_FIRES_FOR_S = 600  # Alertmanager ends an alert that is not renewed, so this has to outlast a restart.


class DeliveryError(SglscopeError):
    """A message was not accepted. Its text says why, as the end of a sentence."""

    def __init__(self, why: str, is_unanswered: bool = False) -> None:
        super().__init__(why)
        self.is_unanswered = is_unanswered  # Whether the service was sent the message and did not answer.


class Receiver(ABC):
    """Where messages go."""

    service: str
    renews_every_s: float | None = None  # Set if it has to be told again that an alert goes on.
    merges_repeats = False  # Whether it knows an incident by its id, so that a repeat reaches no one.

    def __init__(self, number: int, url: str, min_severity: Severity) -> None:
        self.number, self.url, self.min_severity = number, url, min_severity

    def __str__(self) -> str:
        return f"URL {self.number} ({self.service})"

    @abstractmethod
    def send(self, notification: Notification, reached: set[object]) -> None:
        """Skips the recipients in `reached`, and adds those that accept it. Raises DeliveryError."""


class AppriseReceiver(Receiver):
    """Any service that Apprise knows."""

    def __init__(self, number: int, url: str, min_severity: Severity) -> None:
        import apprise  # It takes a third of a second and 20 MB, which only those who notify should pay.

        super().__init__(number, url, min_severity)
        for name in ("apprise", "urllib3"):  # Their warnings can quote the URL.
            logging.getLogger(name).propagate = False
        self._asset = apprise.AppriseAsset(app_id="sglscope", app_desc="sglscope", async_mode=False)
        plugin: Any = apprise.Apprise.instantiate(url, self._asset)
        if plugin is None:
            raise InputError(
                "Apprise does not accept it. Check its scheme and its parts against Apprise's list of "
                "services. A plain webhook is json://HOST/PATH, or jsons:// with TLS."
            )
        self.service = str(plugin.service_name)
        self._given = {name.lower() for name, _ in parse_qsl(url.partition("?")[2])}
        # The action "map" is Apprise's mark of a service that opens and resolves incidents.
        can_resolve = "map" in plugin.template_args.get("action", {}).get("values", ())
        self._id_field = next((name for name in _ID_FIELDS if can_resolve and hasattr(plugin, name)), None)
        self.merges_repeats = self._id_field is not None

    def send(self, notification: Notification, reached: set[object]) -> None:
        import apprise
        import requests
        from apprise.plugins.base import _delivery_tracker

        plugin = self._plugin_for(notification)
        if self._id_field == "alias" and notification.is_over and "action" not in self._given:
            _close_by_alias(plugin, notification)
            return
        services, errors = apprise.Apprise(plugin, asset=self._asset), list[BaseException | None]()
        body = (
            notification.body
            if "overflow" in self._given
            else notification.cut_to(_room(plugin, notification))
        )
        # Apprise keeps track of who has a message only within one call, so it is lent a set that outlasts it.
        token = _delivery_tracker.set(reached)  # type: ignore[arg-type]
        try:
            result = services.notify(
                body,
                notification.title,
                "success" if notification.is_over else _APPRISE_TYPES[notification.severity],
                apprise.NotifyFormat.TEXT,
                # Apprise logs while it handles an error, and passes the error on in no other way.
                log_callback=lambda *_: errors.append(sys.exception()),
                log_level=logging.WARNING,
            )
        finally:
            _delivery_tracker.reset(token)
        if result:
            return
        if any(isinstance(error, requests.ReadTimeout) for error in errors):
            raise DeliveryError(f"it gave no answer in {plugin.socket_read_timeout:g} s", is_unanswered=True)
        status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
        raise DeliveryError(
            f"it answered HTTP {status[1]}" if status else "it cannot be reached, or refused it"
        )

    def _plugin_for(self, notification: Notification) -> Any:
        """Apprise's object for the service, with our defaults for what the URL does not set."""
        import apprise

        plugin: Any = apprise.Apprise.instantiate(self.url, self._asset)
        plugin.retry = 0  # The notifier retries, without holding up other messages.
        if "rto" not in self._given:
            plugin.socket_read_timeout = _ANSWER_WITHIN_S
        if "cto" not in self._given and hasattr(plugin, "smtp_host"):  # Mail has one timeout for everything.
            plugin.socket_connect_timeout = _MAIL_WITHIN_S
        if "overflow" not in self._given:  # Escaping for the service's markup can make a message longer.
            plugin.overflow_mode = apprise.OverflowMode.TRUNCATE
        if self._id_field:
            # Without an id of its own, one incident's end would open a new one there, or close another.
            prefix = getattr(plugin, self._id_field)
            setattr(plugin, self._id_field, f"{prefix}/{notification.id}" if prefix else notification.id)
            if "action" not in self._given:
                plugin.action = "new" if self._id_field == "alias" else "map"
        return plugin


def _room(plugin: Any, notification: Notification) -> int:
    """How many characters the service takes in the body."""
    has_title_in_body: bool = plugin.title_maxlen <= 0 or plugin.overflow_amalgamate_title
    return int(plugin.body_maxlen) - (len(notification.title) + _TITLE_MARKUP_CHARS) * has_title_in_body


def _close_by_alias(plugin: Any, notification: Notification) -> None:
    """For Opsgenie and Jira. Apprise closes only the alerts that the same process opened."""
    from apprise.plugins.jira import JIRA_API_LOOKUP, NotifyJira
    from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

    api = (JIRA_API_LOOKUP if isinstance(plugin, NotifyJira) else OPSGENIE_API_LOOKUP)[plugin.region_name]
    _post(
        httpx.URL(f"{api}/{quote(plugin.alias, safe='')}/close", params={"identifierType": "alias"}),
        {"source": "sglscope", "note": notification.body},
        {"Authorization": f"GenieKey {plugin.apikey}"},
    )


def _post(url: httpx.URL, body: object, headers: dict[str, str] | None = None) -> None:
    place = Target("", f"{url.scheme}://{url.netloc.decode()}")
    try:
        reply = httpx.post(
            url,
            json=body,
            headers=headers,
            timeout=_TIMEOUT_S,
            verify=tls_context(None),
            proxy=None if place.is_local else proxy_for(place.url),
            trust_env=False,
        )
    except httpx.HTTPError as error:
        raise DeliveryError(f"it cannot be reached ({type(error).__name__})") from None
    if not reply.is_success:
        raise DeliveryError(f"it answered HTTP {reply.status_code}")


class Alertmanager(Receiver):
    """Alertmanager's own API, at alertmanager://HOST:PORT/PREFIX, or alertmanagers:// with TLS."""

    service, renews_every_s, merges_repeats = "Alertmanager", 60, True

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

    def send(self, notification: Notification, reached: set[object]) -> None:
        # After a step of the system clock, Alertmanager's clock may agree with either of the two.
        now, latest_now = sorted((time.time(), clock.now()))
        alert = {
            "annotations": {"summary": notification.title, "description": notification.body},
            "startsAt": words.iso(min(notification.since, now)),
            "generatorURL": notification.link or "",
        }
        ends = [(notification.labels, now if notification.is_over else latest_now + _FIRES_FOR_S)]
        if notification.replaces not in (
            None,
            notification.labels,
        ):  # Other labels make it another alert there.
            ends.append((notification.replaces, now))
        _post(self._api, [alert | {"labels": labels, "endsAt": words.iso(end)} for labels, end in ends])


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
