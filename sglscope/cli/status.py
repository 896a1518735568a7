"""`status`: watch briefly, print, and exit."""

import logging
from typing import Annotated

from typer import Exit

from sglscope.cli.flags import Json, Targets, WatchFlags, text
from sglscope.cli.sources import are_files
from sglscope.common.errors import InputError


def status(
    watching: WatchFlags,
    targets: Targets = None,
    duration: Annotated[
        str | None,
        text("TIME", "Watch for exactly this long. Default: 3s, and up to 25s if in doubt.", "--for"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Watch briefly and print the state. Exits 1 if something is critical."""
    from sglscope.cli.printing import print_json, print_status
    from sglscope.cli.short_watch import watch_briefly
    from sglscope.common.words import parse_duration

    logging.getLogger("sglscope").setLevel(logging.ERROR)  # the report says it all
    if targets and are_files(targets):
        stored = targets[0]
        raise InputError(
            f"{stored} is not a server. To open a snapshot or a recording: sglscope serve {stored}"
        )
    report, undecided = watch_briefly(
        watching.settings(targets), parse_duration(duration) if duration else None
    )
    if as_json:
        print_json(report)
    else:
        print_status(report, undecided)
    failing = any(target["service"]["state"] == "failing" for target in report["targets"])
    if (
        failing
        or any(finding["severity"] == "critical" for finding in report["findings"])
        or not report["targets"]
    ):
        raise Exit(1)
