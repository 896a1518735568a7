"""The `report` command."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sglscope.cli.flags import TOKEN_VARIABLE, Json, TimeFlags, WatchFlags, secret, text
from sglscope.cli.sources import PrometheusFlags, are_files, open_range
from sglscope.common.errors import InputError


def report(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="SOURCE...",
            help="Logs, or servers to watch; or one snapshot, recording, Prometheus or running sglscope.",
            show_default=False,
        ),
    ] = None,
    duration: Annotated[str | None, text("TIME", "How long to watch servers. Default: 60s.", "--for")] = None,
    as_json: Json = False,
    redact: Annotated[bool, Option("--redact", help="Replace hosts and addresses by aliases.")] = False,
    token_file: Annotated[
        Path | None, text("FILE", f"A running sglscope's token. Default: {TOKEN_VARIABLE}.")
    ] = None,
) -> None:
    """Print a post-mortem in Markdown, to paste into a ticket."""
    from sglscope.cli import capture
    from sglscope.cli.printing import print_json
    from sglscope.common.words import parse_duration
    from sglscope.fleet import Fleet
    from sglscope.storage.snapshot.archive import unpack
    from sglscope.storage.snapshot.embedding import extract_from

    sources, span = sources or [], None
    ca_file = watching.ca_path
    prometheus = scraping.url(sources, lambda url: capture.is_prometheus(url, ca_file))
    if duration and (prometheus or are_files(sources)):
        raise InputError("--for is for watching servers. To choose from a past, give --from and --to.")
    resources = ExitStack()
    if prometheus:
        history, span = resources.enter_context(scraping.open(prometheus, watching, times))
    elif are_files(sources):
        history, span = open_range(sources, watching, times)
    elif len(sources) == 1 and capture.is_sglscope(sources[0], ca_file):
        token = secret(token_file, TOKEN_VARIABLE, "token")
        html = capture.from_sglscope(sources[0], capture.Request(None, None, False, times), token, ca_file)
        history = unpack(extract_from(html, sources[0]), sources[0])
    else:
        times.refuse_range()
        history = capture.watched(
            times.applied_to(watching.settings(sources)), parse_duration(duration or 60)
        )
    with Fleet(history, resources, times.zone, span) as fleet:
        written = fleet.report(redact=redact)
        if as_json:
            print_json(written.as_dict())
        else:
            print(written)
