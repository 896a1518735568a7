"""`snapshot`: one HTML file, from live servers, a running sglscope, a recording or another snapshot."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from sglscope.cli.flags import TOKEN_VARIABLE, TimeFlags, WatchFlags, secret, text
from sglscope.cli.opened import are_servers
from sglscope.cli.sources import PrometheusFlags, are_files, open_range
from sglscope.common.errors import InputError
from sglscope.common.times import Span


def snapshot(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    output: Annotated[Path, text("FILE", "The HTML file to write.", "-o", "--output")],
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="SOURCE...",
            help="Servers to watch, or their logs; or one running sglscope's URL, one recording or "
            "one snapshot.",
            show_default=False,
        ),
    ] = None,
    duration: Annotated[str | None, text("TIME", "How long to watch servers. Default: 60s.", "--for")] = None,
    last: Annotated[
        str | None, text("TIME", "How much to take. Default: 15m of a running sglscope, all of a file.")
    ] = None,
    note: Annotated[str | None, text("TEXT", "Words for the top of the report.")] = None,
    redact: Annotated[
        bool, Option("--redact", help="Replace hosts and callers' addresses by aliases.")
    ] = False,
    token_file: Annotated[
        Path | None, text("FILE", f"A running sglscope's token. Default: {TOKEN_VARIABLE}.")
    ] = None,
    command: Annotated[list[str] | None, Option(hidden=True)] = None,
) -> None:
    """Write an incident report as one HTML file, with its data inside.

    With a COMMAND, such as a load test, it watches for as long as that runs, and passes on its exit status.
    """
    from sglscope.cli import capture
    from sglscope.common.files import write_atomically
    from sglscope.common.words import parse_duration
    from sglscope.storage.formats import NOTE_CHARS
    from sglscope.storage.snapshot.embedding import extract_from
    from sglscope.storage.snapshot.unpacking import manifest_of

    sources, command, status = sources or [], command or [], 0
    if command and not shutil.which(command[0]):
        if sources and not are_files(sources) and ":" not in command[0]:
            raise InputError(f"Cannot run {command[0]}: there is no such program.")
        sources, command = [*sources, *command], []  # `--` also serves to end the options.
    if command and (
        duration or last or times.range or scraping.prometheus or not are_servers(sources, watching)
    ):
        raise InputError(
            "A command sets how long to watch servers. It cannot go with a range, or with a past."
        )
    if duration and last:
        raise InputError(
            "Give --for to watch servers, or --last to take from what was already gathered; not both."
        )
    if last and times.start is not None:
        raise InputError("Give either --last or --from, not both.")
    if len(note or "") > NOTE_CHARS:
        raise InputError(f"The note is over the limit of {NOTE_CHARS:,} characters.")
    capture.check_writable(output)
    request = capture.Request(parse_duration(last) if last else None, note, redact, times)
    ca_file = watching.ca_path
    if command:
        history, status = capture.watched_during(times.applied_to(watching.settings(sources)), command)
        html = capture.from_history(history, Span(history.start(), history.now()), request)
    elif prometheus := scraping.url(sources, lambda url: capture.is_prometheus(url, ca_file)):
        if duration:
            raise InputError("--for is for watching servers. To choose from a past, give --from and --to.")
        asked = replace(times, start=f"-{last}") if last and times.end is None else times
        with scraping.open(prometheus, watching, asked) as (history, span):
            html = capture.from_history(history, span, request)
    elif are_files(sources):
        if duration:
            raise InputError(f"{sources[0]} is not live, so --for does not apply. --last takes its end.")
        html = capture.from_history(*open_range(sources, watching, times), request)
    elif len(sources) == 1 and capture.is_sglscope(sources[0], ca_file):
        if duration:
            raise InputError("That is a running sglscope, so --for does not apply. --last takes its past.")
        html = capture.from_sglscope(
            sources[0], request, secret(token_file, TOKEN_VARIABLE, "token"), ca_file
        )
    elif last:
        raise InputError(
            "--last needs a running sglscope, a recording or a snapshot. To watch servers, use --for."
        )
    else:
        times.refuse_range()
        html = capture.from_servers(
            times.applied_to(watching.settings(sources)), parse_duration(duration or 60), request
        )
    write_atomically(output.expanduser(), html)
    is_thinned = manifest_of(extract_from(html, output), str(output)).thinned_before is not None
    thinned = ", thinned to minutes away from its incidents and its end" * is_thinned
    print(f"Wrote {output} ({len(html) / 1e6:.1f} MB{thinned})", file=sys.stderr if command else sys.stdout)
    raise Exit(status)
