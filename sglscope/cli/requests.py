"""The `requests` command."""

from datetime import UTC, datetime, tzinfo
from math import inf, isnan
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sglscope.cli.flags import Json, Sources, TimeFlags, WatchFlags, text
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, read
from sglscope.common import limits, words
from sglscope.common.errors import InputError

if TYPE_CHECKING:
    from sglscope.model.requests import Request, Requests
    from sglscope.storage.history import History

_USUAL_ROWS = 10
_HEADS = (
    *("Received", "Id", "Server", ">Rank", "Client", ">Queue", ">First token", ">Whole"),
    *(">Prompt", ">Cached", ">Output", "Outcome"),
)
_CLIENT_HEADS = (
    *("Client", ">Requests", ">Share", ">Prompt tokens", ">Output tokens"),
    *(">Failed", ">Unfinished", ">First token p90", ">Whole p90"),
)


def requests(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
    duration: Duration = None,
    token_file: TokenFile = None,
    slowest: Annotated[
        int | None, Option(min=1, metavar="N", help="List the N slowest. Default: 10, and in JSON all.")
    ] = None,
    rid: Annotated[str | None, text("ID", "Tell where the time of this request went.", "--id")] = None,
    client: Annotated[str | None, text("NAME", "Only the requests of this client.")] = None,
    as_json: Json = False,
) -> None:
    """Show which requests were slow or failed, and who sent them."""
    from sglscope.cli.printing import print_json, say
    from sglscope.insights.requests import NO_RECORDS, with_id
    from sglscope.model.records import LOG_SOURCE

    with read(sources, watching, times, scraping, duration, token_file) as (history, span, _):
        start, end = span if times.range else (-inf, inf)
        found = history.requests(-inf if times.start is None else start, inf if times.end is None else end)
        if not found:
            is_polled = any(info.source != LOG_SOURCE for info in history.targets())
            say(NO_RECORDS, "For a running server, give its log with --log." * is_polled, stderr=as_json)
        elif client is not None and not (found := found.where(found["client"] == client)):
            raise InputError(f"No request is from the client {client!r}.")
        elif rid is not None and not (found := with_id(found, rid)):
            raise InputError(f"No request that was kept has {rid!r} in its id.")
        if as_json:
            print_json(_as_dict(found, slowest))
        elif rid is not None and len(found) == 1:
            _print_one(history, found.rows()[0], times.range.zone)
        elif found:
            _print_all(history, found, slowest or _USUAL_ROWS, times.range.zone)


def _as_dict(found: "Requests", most: int | None) -> dict[str, Any]:
    from sglscope.insights.requests import Totals, by_client, slowest

    listed = slowest(found, most) if most else found.single().rows()
    clients, _ = by_client(found, limits.CLIENTS)
    return {
        "requests": list(map(_record, listed)),
        "clients": [{"client": name or None, **_plain(totals._asdict())} for name, totals in clients.items()],
        "totals": _plain(Totals.of(found)._asdict()),
        "sampled": len(found.single()) < len(found),
    }


def _record(request: "Request") -> dict[str, Any]:
    fields = {
        name: value for name, value in request._asdict().items() if name not in ("time", "requests", "weight")
    }
    received = datetime.fromtimestamp(request.time, UTC).isoformat(timespec="milliseconds")
    return _plain(fields) | {"client": request.client or None, "received": received.replace("+00:00", "Z")}


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    def plain(name: str, value: float) -> float | None:
        return None if isnan(value) else round(value, 6) if name.endswith("_s") else round(value)

    return {name: plain(name, value) if isinstance(value, float) else value for name, value in fields.items()}


def _print_one(history: "History", request: "Request", zone: tzinfo) -> None:
    from sglscope.cli.printing import print_table, say, state
    from sglscope.insights.requests import explain

    why = explain(history, request)
    print_table(_HEADS, [_row(request, None, zone)])
    print()
    say(*why.sentences)
    if why.phases_s:
        rows = [
            (name, *map(words.duration, (seconds, why.usual_s.get(name))))
            for name, seconds in why.phases_s.items()
        ]
        print()
        print_table(("Phase", ">This request", ">Median"), rows)
    for found in why.findings:
        print()
        say(state(found.severity), found.message, found.remedy)


def _print_all(history: "History", found: "Requests", most: int, zone: tzinfo) -> None:
    from sglscope.cli.printing import plain, print_table, say
    from sglscope.common.times import Span
    from sglscope.insights import requests as insights
    from sglscope.storage.findings import findings_between

    totals, span = insights.Totals.of(found), Span(*found["time"][[0, -1]].tolist())
    say(
        plain(f"{words.counted(totals.requests, 'request')}, {span.in_words(zone)}.", "bold"),
        f"{totals.failed:,} failed and {totals.unfinished + totals.running:,} did not finish. "
        f"First token p50 {words.duration(totals.ttft_p50_s)}, p90 {words.duration(totals.ttft_p90_s)}; "
        f"whole answer p50 {words.duration(totals.e2e_p50_s)}, p90 {words.duration(totals.e2e_p90_s)}.",
    )
    if remark := insights.sample_remark(found):
        say(plain(remark, "dim"))
    bad = insights.unserved(found).where(slice(most)).rows()
    for title, rows in (
        ("Slowest", insights.slowest(found, most)),
        ("Failed or unfinished, newest first", bad),
    ):
        if rows:
            print(f"\n{title}")
            print_table(_HEADS, [_row(each, span.start, zone) for each in rows])
    clients, count = insights.by_client(found, max(most, _USUAL_ROWS))
    print()
    if not any(clients):
        if not any(history.requests()["client"]):
            say(plain(insights.NO_CLIENTS, "dim"))
        return
    print("Clients" + f", the largest {len(clients)} of {count:,}" * (count > len(clients)))
    rows_of_clients = [
        (
            name or None,
            words.whole(client.requests),
            words.percent(client.requests / totals.requests),
            *map(words.whole, (client.prompt_tokens, client.output_tokens, client.failed, client.unfinished)),
            *map(words.duration, (client.ttft_p90_s, client.e2e_p90_s)),
        )
        for name, client in clients.items()
    ]
    print_table(_CLIENT_HEADS, rows_of_clients)
    for finding in [each for each in findings_between(history, *span) if "client_share" in each.evidence][
        -3:
    ]:
        print()
        say(f"From {words.clock(finding.since, span.start, zone)}: {finding.message}")


def _row(request: "Request", day: float | None, zone: tzinfo) -> tuple[object, ...]:
    return (
        words.clock(request.time, day, zone),
        request.id,
        request.target,
        words.whole(request.dp_rank),
        request.client or None,
        *map(words.duration, (request.queue_s, request.ttft_s, request.e2e_s)),
        *map(words.whole, (request.prompt_tokens, request.cached_tokens, request.output_tokens)),
        request.outcome,
    )
