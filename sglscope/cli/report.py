"""The `report` command."""

from contextlib import ExitStack
from typing import Annotated

from typer import Option

from sglscope.cli.flags import Json, Sources, TimeFlags, WatchFlags
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, read


def report(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
    duration: Duration = None,
    token_file: TokenFile = None,
    as_json: Json = False,
    redact: Annotated[bool, Option("--redact", help="Replace hosts and addresses by aliases.")] = False,
) -> None:
    """Print a post-mortem in Markdown, to paste into a ticket."""
    from sglscope.api.fleet import Fleet
    from sglscope.cli.printing import print_json

    with read(sources, watching, times, scraping, duration, token_file) as (history, span, _):
        written = Fleet(history, ExitStack(), times.zone, span).report(redact=redact)
        if as_json:
            print_json(written.as_dict())
        else:
            print(written)
