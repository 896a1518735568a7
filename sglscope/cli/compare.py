"""The `compare` command."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument

from sglscope.cli.flags import Json, TimeFlags, WatchFlags, text
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, options_for
from sglscope.common import words
from sglscope.common.errors import InputError

if TYPE_CHECKING:
    from sglscope.insights.comparison import Comparison, Difference

T = TypeVar("T")


def compare(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="A [B]",
            help="Two snapshots, recordings, logs or live servers; or one source of two ranges or servers.",
            show_default=False,
        ),
    ] = None,
    ranges: Annotated[
        list[str] | None, text("FROM..TO", "A's range and then B's, as in 10:00..10:05.", "--range")
    ] = None,
    servers: Annotated[
        list[str] | None, text("NAME", "A's server and then B's. Default: all of a source's.", "--server")
    ] = None,
    duration: Duration = None,
    token_file: TokenFile = None,
    output: Annotated[Path | None, text("FILE", "Write an HTML file with charts.", "-o", "--output")] = None,
    as_json: Json = False,
) -> None:
    """Tell which of two runs, ranges or servers was better, and why."""
    from sglscope.cli.printing import print_json
    from sglscope.common.files import check_writable
    from sglscope.insights.comparison import Comparison, Run, named_apart
    from sglscope.sources.servers import Servers

    sources = sources or []
    given = len(sources) + bool(scraping.prometheus)
    if given > 2 or (given < 2 and 2 not in (len(ranges or ()), len(servers or ()))):
        raise InputError("Give two sources; or one, with --range twice or --server twice.")
    if ranges and times.range:
        raise InputError("Give either --range or --from and --to, not both.")
    if output:
        check_writable(output)
    asked = [_times(times, each) if each else times for each in _for_both(ranges, "--range")]
    names = _for_both(servers, "--server")
    with ExitStack() as resources:
        resolved = {
            each: scraping.source([each] if each else [], watching.ca_path) for each in sources or [""]
        }
        if not any(source.has_past for source in resolved.values()):
            # A canary has to be watched at the same time as the server that it is compared with.
            canary = Servers(sources)
            options = options_for(canary, watching, asked[0], scraping, duration, token_file)
            sides = 2 * [resources.enter_context(canary.read(options))]
            names = names if servers else [target.name for target in options.settings(sources).targets]
            if len(names) != 2:
                raise InputError("Give two different servers, or choose two with --server.")
        else:
            sides = []
            for source, its_times in zip(_for_both(sources, "a source"), asked, strict=True):
                if sides and len(sources) < 2 and its_times == asked[0]:
                    sides.append(sides[0])
                    continue
                its_source = resolved[source or ""]
                options = options_for(its_source, watching, its_times, scraping, duration, token_file)
                sides.append(resources.enter_context(its_source.read(options)))
        runs = (Run.of(side.history, side.span, name) for side, name in zip(sides, names, strict=True))
        comparison = Comparison(*named_apart(runs, times.range.zone))
        if as_json:
            print_json(comparison.as_dict())
        else:
            _print(comparison)
        if output:
            from sglscope.common.files import write_atomically
            from sglscope.dashboard.comparison import comparison_html

            write_atomically(output.expanduser(), comparison_html(comparison, times.range.zone))


def _for_both(given: list[T] | None, what: str) -> list[T | None]:
    if len(given or ()) > 2:
        raise InputError(f"Give {what} once for both, or once for each.")
    return [given[0], given[-1]] if given else [None, None]


def _times(times: TimeFlags, typed: str) -> TimeFlags:
    start, dots, end = (part.strip() for part in typed.partition(".."))
    if not dots:
        raise InputError(f"--range: write FROM..TO, as in 10:00..10:05, not {typed[:60]!r}.")
    return replace(times, start=start or None, end=end or None)


def _print(comparison: "Comparison") -> None:
    from sglscope.cli.printing import plain, print_table, say

    def row(figure: "Difference") -> tuple[str, ...]:
        return figure.label, *figure.values, figure.change, figure.better or ""

    say(plain(comparison.headline, "bold"))
    for remark in comparison.remarks:
        say(remark)
    names = [f">{side}: {words.printable(run.name)}" for side, run in comparison.runs.items()]
    for title, figures in (("What users got", comparison.outcomes), ("The load", comparison.load)):
        if figures:
            print()
            print_table(
                (title, *names, "B against A", "Better" * (figures is comparison.outcomes)),
                list(map(row, figures)),
            )
