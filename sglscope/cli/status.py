"""`status`: watch briefly or open a file, print the state, and exit."""

import logging
from typing import Annotated

from typer import Exit

from sglscope.cli.flags import Json, Sources, TimeFlags, WatchFlags, text
from sglscope.cli.sources import are_files, open_range
from sglscope.common.errors import InputError


def status(
    watching: WatchFlags,
    times: TimeFlags,
    targets: Sources = None,
    duration: Annotated[
        str | None,
        text("TIME", "Watch for exactly this long. Default: 3s, and up to 25s if in doubt.", "--for"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the state of servers, or of a file at --to.

    Exits 1 if something is critical, and 2 if it cannot tell.
    """
    from sglscope.cli.printing import print_json, print_moment, print_status
    from sglscope.cli.short_watch import watch_briefly
    from sglscope.common.words import parse_duration
    from sglscope.diagnosis.assessment import assess
    from sglscope.server.status import status_of

    logging.getLogger("sglscope").setLevel(logging.ERROR)  # the report says it all
    is_live = not are_files(targets or [])
    if targets and not is_live:
        if duration:
            raise InputError(f"{targets[0]} is not live, so --for does not apply. --to chooses the time.")
        history, span = open_range(targets, watching, times)
        at: float | None = span.end
        if not as_json:
            print_moment(history, span, times.range.zone)
    else:
        times.refuse_range()
        at, history = (
            None,
            watch_briefly(
                times.applied_to(watching.settings(targets)), parse_duration(duration) if duration else None
            ),
        )
    if as_json:
        print_json(status_of(history, at))
    else:
        print_status(history, at, times.range.zone, is_live)
    assessment = assess(history, at)
    raise Exit(1 if assessment.is_critical else 2 if assessment.cannot_tell else 0)
