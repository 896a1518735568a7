"""The `capacity` command."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from sglscope.cli.flags import Json, Sources, TimeFlags, WatchFlags
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, read
from sglscope.common import words


def capacity(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
    duration: Duration = None,
    token_file: TokenFile = None,
    rate: Annotated[
        float | None, Option(metavar="N", help="Tell how many replicas so many requests a second need.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Tell how much more each server could take, and what limits it. It sends no traffic."""
    from msgspec.structs import asdict

    from sglscope.cli.printing import print_json, say
    from sglscope.insights import capacity as insights

    insights.check_rate(rate)
    objectives = replace(watching, log=None).settings(None).objectives
    with read(sources, watching, times, scraping, duration, token_file) as (history, span, _):
        found = [insights.capacity(history, info.name, span, objectives) for info in history.targets()]
    if as_json:
        print_json({"targets": [asdict(each) | each.replica_fields(rate) for each in found]})
        return
    for each in found:
        say(each.in_words)
        if rate and (replicas := each.replicas(rate)):
            count = f"{replicas[0]:,} to " * (replicas[0] < replicas[1]) + words.counted(
                replicas[1], "replica"
            )
            most = "at most " * bool(each.needs)
            say(
                f"{words.number(rate)} requests a second need {most}{count} like it, evenly loaded.", indent=2
            )
