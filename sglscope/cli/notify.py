"""`notify` and `silence`, and the flags by which `serve` and `collect` send messages."""

import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from sglscope.cli.flags import TOKEN_VARIABLE, ConfigFile, Json, secret, text
from sglscope.common.errors import InputError

if TYPE_CHECKING:
    from sglscope.config.settings import Settings
    from sglscope.notify.receivers import Receiver

NOTIFY_VARIABLE = "SGLSCOPE_NOTIFY"
_TIMEOUT_S = 10


@dataclass
class NotifyFlags:
    """Whom to tell."""

    notify: Annotated[
        list[str] | None,
        text("URL", f"An Apprise URL, or alertmanager://HOST:PORT. Default: {NOTIFY_VARIABLE}."),
    ] = None
    page_url: Annotated[str | None, text("URL", "The page's address, for the links in messages.")] = None

    def added_to(self, settings: "Settings") -> "Settings":
        from sglscope.config.file import NotifyEntry

        urls = self.notify or os.environ.get(NOTIFY_VARIABLE, "").split()
        page_url = (self.page_url or settings.page_url or "").strip()
        if page_url and not page_url.lower().startswith(("http://", "https://")):
            raise InputError("page_url: begin with http:// or https://.")
        return replace(
            settings,
            notify=(*settings.notify, *map(NotifyEntry, urls)),
            page_url=page_url and f"{page_url.partition('?')[0].rstrip('/')}/",
        )


def receivers_in(settings: "Settings") -> "list[Receiver]":
    from sglscope.notify.receivers import receivers_of

    return receivers_of(settings.notify)


def notify(
    urls: Annotated[
        list[str] | None,
        Argument(metavar="URL...", help=f"Default: {NOTIFY_VARIABLE}.", show_default=False),
    ] = None,
    test: Annotated[bool, Option("--test", help="Send each a test message.")] = False,
    config: ConfigFile = None,
    more: Annotated[list[str] | None, Option("--notify", hidden=True)] = None,
) -> None:
    """Check the URLs that messages go to, and with --test prove that they arrive."""
    from sglscope.config.settings import settings_from
    from sglscope.notify.formatting import sample_notification
    from sglscope.notify.receivers import DeliveryError

    settings = NotifyFlags((urls or []) + (more or [])).added_to(settings_from(None, config))
    if not (receivers := receivers_in(settings)):
        raise InputError(f"There is no URL. Give one, or --config, or set {NOTIFY_VARIABLE}.")
    failed = False
    for receiver in receivers:
        outcome = "is well formed; --test sends it a message"
        try:
            if test:
                receiver.send(sample_notification(time.time()), set())
                outcome = "took the test message"
        except DeliveryError as error:
            failed, outcome = True, f"failed: {error}"
        print(f"{receiver}, from {receiver.min_severity} up, {outcome}.")
    raise Exit(int(failed))


def silence(
    url: Annotated[
        str, Argument(metavar="URL", help="A running `serve` or `collect`. Default: localhost:5006.")
    ] = "localhost:5006",
    length: Annotated[str | None, text("TIME", "Add a silence that lasts this long.", "--for")] = None,
    reason: Annotated[str | None, text("TEXT", "Why, for the timeline.")] = None,
    target: Annotated[str | None, text("NAME", "Only of this server.")] = None,
    rule: Annotated[str | None, text("RULE", "Only of this rule's findings.")] = None,
    end: Annotated[str | None, text("ID", "End this silence now.")] = None,
    token_file: Annotated[Path | None, text("FILE", f"Its token. Default: {TOKEN_VARIABLE}.")] = None,
    ca_file: Annotated[Path | None, text("FILE", "The authority of its TLS certificate.")] = None,
    as_json: Json = False,
) -> None:
    """Hold back the messages about a finding or a server for a time, or list the silences."""
    from sglscope.cli.printing import say

    fields = {"for": length, "reason": reason, "target": target, "rule": rule}
    if any(fields.values()) and (end or not length or not reason):
        raise InputError("To add a silence, give --for and --reason. To end one, give --end alone.")
    method = "DELETE" if end else "POST" if length else "GET"
    given = {name: value for name, value in (fields | {"id": end}).items() if value}
    silences = _ask(url, method, given, secret(token_file, TOKEN_VARIABLE, "token"), ca_file)
    if as_json:
        print(json.dumps({"silences": silences}, indent=2))
    elif not silences:
        say("There is no silence.")
    else:
        for each in silences:
            what = f"{each['rule'] or 'any finding'} on {each['target'] or 'any server'}"
            say(f"{each['id']}  {what}, until {each['until']}: {each['reason']}")


def _ask(url: str, method: str, fields: dict[str, str], token: str | None, ca_file: Path | None) -> list[Any]:
    import httpx

    from sglscope.server.routes import SILENCES_ROUTE
    from sglscope.sources.probe import client_of

    with client_of(url, ca_file, _TIMEOUT_S, token) as client:
        place = str(client.base_url).rstrip("/")
        try:
            reply = client.request(method, SILENCES_ROUTE, params=fields)
            answer = reply.json()
            if reply.is_success:
                return list(answer["silences"])
            refusal = str(answer["error"])
        except httpx.HTTPError as error:
            raise InputError(f"The sglscope at {place} does not answer: {type(error).__name__}.") from None
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{place} is not a running sglscope of this release.") from None
    if reply.status_code == 401:
        refusal = f"{place} needs its token. Set {TOKEN_VARIABLE}, or pass --token-file."
    raise InputError(refusal)
