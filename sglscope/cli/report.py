"""The `report` command."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from sglscope.cli.flags import Json, Sources, TimeFlags, WatchFlags, text
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, read


def report(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
    duration: Duration = None,
    token_file: TokenFile = None,
    by: Annotated[str | None, text("PERIOD", "Review the range by hour, day or week.")] = None,
    gpu_price: Annotated[
        float | None, Option(metavar="PRICE", help="What an accelerator costs for an hour, for the review.")
    ] = None,
    gpus: Annotated[
        int | None, Option(metavar="N", help="The accelerators of a server whose settings are not known.")
    ] = None,
    as_json: Json = False,
    redact: Annotated[bool, Option("--redact", help="Replace hosts and addresses by aliases.")] = False,
) -> None:
    """Print a post-mortem in Markdown, or for a long range a review of availability, objectives and cost."""
    from sglscope.api.review import report_of
    from sglscope.cli.printing import print_json
    from sglscope.insights.review import Terms

    terms = Terms.of(by, gpu_price, gpus, replace(watching, log=None).settings(None).objectives)
    with read(sources, watching, times, scraping, duration, token_file) as (history, span, _):
        written = report_of(history, span, times.range.zone, terms, redact)
        if as_json:
            print_json(written.as_dict())
        else:
            print(written)
