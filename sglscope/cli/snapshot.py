"""`snapshot`: one HTML file, from live servers, a running sglscope, a recording or another snapshot."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from sglscope.cli.flags import Sources, TimeFlags, WatchFlags, text
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, options_for
from sglscope.common.errors import InputError
from sglscope.sources.source import Opened


def snapshot(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    output: Annotated[Path, text("FILE", "The HTML file to write.", "-o", "--output")],
    sources: Sources = None,
    duration: Duration = None,
    last: Annotated[
        str | None, text("TIME", "How much to take. Default: 15m of a running sglscope, all of a file.")
    ] = None,
    note: Annotated[str | None, text("TEXT", "Words for the top of the report.")] = None,
    redact: Annotated[
        bool, Option("--redact", help="Replace hosts and callers' addresses by aliases.")
    ] = False,
    token_file: TokenFile = None,
    command: Annotated[list[str] | None, Option(hidden=True)] = None,
) -> None:
    """Write an incident report as one HTML file, with its data inside.

    With a COMMAND, such as a load test, it watches for as long as that runs, and passes on its exit status.
    """
    from sglscope.common.files import check_writable, write_atomically
    from sglscope.common.words import parse_duration
    from sglscope.sources.running_sglscope import RunningSglscope
    from sglscope.sources.servers import Servers
    from sglscope.storage.formats import NOTE_CHARS
    from sglscope.storage.snapshot.embedding import extract_from
    from sglscope.storage.snapshot.unpacking import manifest_of

    sources, command, status = sources or [], command or [], 0
    if command and not shutil.which(command[0]):
        if sources and ":" not in command[0] and not scraping.source(sources, watching.ca_path).has_past:
            raise InputError(f"Cannot run {command[0]}: there is no such program.")
        sources, command = [*sources, *command], []  # `--` also serves to end the options.
    if duration and last:
        raise InputError(
            "Give --for to watch servers, or --last to take from what was already gathered; not both."
        )
    if last and times.start is not None:
        raise InputError("Give either --last or --from, not both.")
    if len(note or "") > NOTE_CHARS:
        raise InputError(f"The note is over the limit of {NOTE_CHARS:,} characters.")
    check_writable(output)
    source, last_s = scraping.source(sources, watching.ca_path), parse_duration(last) if last else None
    if command and (duration or last or times.range or source.has_past):
        raise InputError(
            "A command sets how long to watch servers. It cannot go with a range, or with a past."
        )
    if last and not source.has_past:
        raise InputError("--last needs a source with a past. To watch servers, use --for.")
    options = options_for(source, watching, times, scraping, duration, token_file)
    html = None
    if command and isinstance(source, Servers):
        opened, status = source.read_during(options, command)
        html = _html(opened, last_s, note, redact, times)
    elif isinstance(source, RunningSglscope):
        html = source.snapshot(options, last=last_s, note=note, redact=redact)
    if html is None:
        if last and times.end is None and source.reads_only_the_range:
            options = replace(options, asked=replace(times.range, start=f"-{last}"))
        with source.read(options) as opened:
            html = _html(opened, last_s, note, redact, times)
    write_atomically(output.expanduser(), html)
    is_thinned = manifest_of(extract_from(html, output), str(output)).thinned_before is not None
    thinned = ", thinned to minutes away from its incidents and its end" * is_thinned
    print(f"Wrote {output} ({len(html) / 1e6:.1f} MB{thinned})", file=sys.stderr if command else sys.stdout)
    raise Exit(status)


def _html(opened: Opened, last_s: float | None, note: str | None, redact: bool, times: TimeFlags) -> str:
    from sglscope.cli.printing import say
    from sglscope.dashboard.selection import Selection
    from sglscope.dashboard.snapshot import snapshot_html

    history, (start, end) = opened.history, opened.span
    start, look = end - last_s if last_s else start, Selection().in_zone(times.range.zone)
    html = snapshot_html(history, start, end, None, note or history.origin.note, redact, look)
    for problem in history.origin.problems:  # Damage shows only once the data has been read.
        say(f"sglscope: {problem}", stderr=True)
    return html
