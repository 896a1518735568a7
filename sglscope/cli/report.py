"""The `report` command."""

from contextlib import ExitStack
from typing import Annotated

from typer import Option

from sglscope.cli.flags import Json, TimeFlags, WatchFlags
from sglscope.cli.opened import AnySources, LiveFlags, opened
from sglscope.cli.sources import PrometheusFlags


def report(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    live: LiveFlags,
    sources: AnySources = None,
    as_json: Json = False,
    redact: Annotated[bool, Option("--redact", help="Replace hosts and addresses by aliases.")] = False,
) -> None:
    """Print a post-mortem in Markdown, to paste into a ticket."""
    from sglscope.cli.printing import print_json
    from sglscope.fleet import Fleet

    with opened(sources or [], watching, times, scraping, live) as (history, span):
        written = Fleet(history, ExitStack(), times.zone, span).report(redact=redact)
        if as_json:
            print_json(written.as_dict())
        else:
            print(written)
