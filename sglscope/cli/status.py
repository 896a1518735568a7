"""`status`: watch briefly or open a file, print the state, and exit."""

import logging
from typing import Annotated

from typer import Exit

from sglscope.cli.flags import Json, Sources, TimeFlags, WatchFlags, text
from sglscope.cli.sources import PrometheusFlags, TokenFile, options_for


def status(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
    duration: Annotated[
        str | None,
        text("TIME", "Watch for exactly this long. Default: 3s, and up to 25s if in doubt.", "--for"),
    ] = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Print the state of servers, or of a file at --to.

    Exits 1 if something is critical, and 2 if it cannot tell.
    """
    from sglscope.cli.printing import print_json, print_moment, print_status
    from sglscope.diagnosis.assessment import assess
    from sglscope.server.status import status_of

    logging.getLogger("sglscope").setLevel(logging.ERROR)  # the report says it all
    source, zone = scraping.source(sources, watching.ca_path), times.range.zone
    with source.glance(options_for(source, watching, times, scraping, duration, token_file)) as opened:
        history, at = opened.history, opened.span.end if times.end else None
        if as_json:
            print_json(status_of(history, at))
        else:
            if source.has_past:
                print_moment(history, opened.span, zone)
            print_status(history, at, zone, can_watch_longer=not source.has_past)
        assessment = assess(history, at)
    raise Exit(1 if assessment.is_critical else 2 if assessment.cannot_tell else 0)
