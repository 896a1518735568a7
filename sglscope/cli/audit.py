"""`callers` and `scan`: what an upgrade would break, from servers' callers and from source code."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from sglscope.cli.flags import ConfigFile, Json, Sources, TimeFlags, WatchFlags, text
from sglscope.cli.sources import Duration, PrometheusFlags, TokenFile, options_for
from sglscope.common import words
from sglscope.common.errors import InputError

_FORMATS = ("text", "json", "github")

Format = Annotated[
    str | None, text("FORMAT", "text, json, or github to annotate a pull request.", "--format")
]
UpgradeTo = Annotated[
    str | None, text("RELEASE", "Exit 1 only if this release of SGLang would break something.")
]


def callers(
    watching: WatchFlags,
    times: TimeFlags,
    scraping: PrometheusFlags,
    sources: Sources = None,
    upgrade_to: UpgradeTo = None,
    duration: Duration = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Name who calls legacy routes. Exits 1 if calls fail, or with --upgrade-to if they would.

    With --upgrade-to it also checks each server's launch flags. Only a log can name a caller.
    """
    from sglscope.cli.audit_output import print_audit
    from sglscope.cli.printing import plain, say
    from sglscope.deprecations.verdict import breaks_in, flag_rows, unknown_release
    from sglscope.sglang.releases import NEWEST, named_release

    release = NEWEST if upgrade_to is None else named_release(upgrade_to)
    source = scraping.source(sources, watching.ca_path)
    audit = source.callers(options_for(source, watching, times, scraping, duration, token_file))
    for remark in audit.remarks:
        say(plain(remark, "yellow"), stderr=True)
    flags = flag_rows(audit.launches, release)
    others = [row for row in audit.rows if not row.own]
    stops_launch = any(row.is_sure and row.breaks for row in flags)
    if others or stops_launch or audit.seen_s:
        print_audit(audit, flags, release, times.range.zone, as_json)
    if (upgrade_to and stops_launch) or any(
        breaks_in(row, release) if upgrade_to else row.state == "broken" for row in others
    ):
        raise Exit(1)
    if audit.unseen or not audit.servers:
        raise InputError(f"Cannot tell who calls {', '.join(audit.unseen) or 'the servers'}.")
    if unknown := unknown_release(release):
        raise InputError(str(unknown))


def scan(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Source files or folders.")],
    upgrade_to: UpgradeTo = None,
    as_json: Json = False,
    output_format: Format = None,
    config: ConfigFile = None,
) -> None:
    """Find legacy flags, imports, variables, metrics and routes. Exits 1 if one breaks, 2 if unsure."""
    from sglscope.cli.audit_output import print_scan
    from sglscope.cli.printing import plain, say
    from sglscope.config.settings import settings_from
    from sglscope.deprecations.scan import scan as scan_paths
    from sglscope.deprecations.table import LEGACY
    from sglscope.deprecations.verdict import judged_as, unknown_release
    from sglscope.sglang.releases import NEWEST, named_release

    output_format = output_format or ("json" if as_json else "text")
    if output_format not in _FORMATS or (as_json and output_format != "json"):
        raise InputError("--format takes text, json or github, and --json is short for --format json.")
    release = NEWEST if upgrade_to is None else named_release(upgrade_to)
    table = {legacy.name: legacy for legacy in LEGACY} | dict(settings_from(None, config).routes)
    result = scan_paths(paths, table.values(), judged_as(release))
    for path, reason in result.skipped:
        say(plain(f"Skipped {path}: {reason}.", "yellow"), stderr=True)
    if not result.files:
        raise InputError(f"There is no source file to read in {', '.join(map(str, paths))}.")
    print_scan(result, release, output_format)
    if any(use.breaks_in(judged_as(release)) for use in result.uses):
        raise Exit(1)
    if result.doubtful:
        raise InputError(f"Cannot tell what is in {words.some_of(result.doubtful)}.")
    if result.unchecked:
        places = words.some_of(list(dict.fromkeys(f"{path}:{line}" for path, line, _ in result.unchecked)))
        raise InputError(
            f"Cannot tell what is used at {places}. Check it yourself, and then mark the place "
            "with the comment 'sglscope: allow unchecked'."
        )
    if unknown := unknown_release(release):
        raise InputError(str(unknown))
