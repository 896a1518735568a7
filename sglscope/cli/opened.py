"""Opens any kind of source for a command that reads a range of time, and then ends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from sglscope.cli.flags import TOKEN_VARIABLE, TimeFlags, WatchFlags, secret, text
from sglscope.cli.sources import PrometheusFlags, are_files, open_range
from sglscope.common.errors import InputError
from sglscope.common.times import Span

if TYPE_CHECKING:
    from sglscope.storage.history import History

AnySources = Annotated[
    list[str] | None,
    Argument(
        metavar="SOURCE...",
        help="Logs, or servers to watch; or one snapshot, recording, Prometheus or running sglscope.",
        show_default=False,
    ),
]


@dataclass
class LiveFlags:
    """For a source that is running."""

    duration: Annotated[str | None, text("TIME", "How long to watch servers. Default: 60s.", "--for")] = None
    token_file: Annotated[
        Path | None, text("FILE", f"A running sglscope's token. Default: {TOKEN_VARIABLE}.")
    ] = None


def are_servers(sources: Sequence[str], watching: WatchFlags) -> bool:
    from sglscope.cli import capture

    probes = (capture.is_prometheus, capture.is_sglscope)
    return not any(
        are_files([each]) or any(is_so(each, watching.ca_path) for is_so in probes) for each in sources
    )


@contextmanager
def opened(
    sources: Sequence[str], watching: WatchFlags, times: TimeFlags, scraping: PrometheusFlags, live: LiveFlags
) -> Iterator[tuple["History", Span | None]]:
    """The span is None where all of the History was asked for."""
    from sglscope.cli import capture
    from sglscope.common.words import parse_duration
    from sglscope.storage.snapshot.embedding import extract_from
    from sglscope.storage.snapshot.unpacking import unpack

    ca_file = watching.ca_path
    prometheus = scraping.url(sources, lambda url: capture.is_prometheus(url, ca_file))
    if live.duration and (prometheus or are_files(sources)):
        raise InputError("--for is for watching servers. To choose from a past, give --from and --to.")
    if prometheus:
        with scraping.open(prometheus, watching, times) as found:
            yield found
    elif are_files(sources):
        yield open_range(sources, watching, times)
    elif len(sources) == 1 and capture.is_sglscope(sources[0], ca_file):
        token = secret(live.token_file, TOKEN_VARIABLE, "token")
        html = capture.from_sglscope(sources[0], capture.Request(None, None, False, times), token, ca_file)
        yield unpack(extract_from(html, sources[0]), sources[0]), None
    else:
        times.refuse_range()
        settings = times.applied_to(watching.settings(sources))
        yield capture.watched(settings, parse_duration(live.duration or 60)), None
