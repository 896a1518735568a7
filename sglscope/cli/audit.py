"""`callers` and `scan`: what an upgrade would break, from logs and from source code."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from sglscope.cli.flags import ConfigFile, Json, LogZone, TimeFlags, text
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
    times: TimeFlags,
    logs: Annotated[
        list[str], Argument(metavar="LOG...", help="A file, a glob or -, with an optional server= in front.")
    ],
    upgrade_to: UpgradeTo = None,
    as_json: Json = False,
    log_timezone: LogZone = None,
    config: ConfigFile = None,
) -> None:
    """Name who calls legacy routes, from logs. Exits 1 if calls fail, or with --upgrade-to if they would.

    With --upgrade-to it also checks the flags in each log's start line.
    """
    from sglscope.cli.audit_output import print_reading
    from sglscope.cli.log_reading import read_logs
    from sglscope.cli.printing import plain, say
    from sglscope.config.settings import settings_from
    from sglscope.deprecations.verdict import breaks_in, flag_rows, unknown_release
    from sglscope.sglang.releases import NEWEST, named_release

    release = NEWEST if upgrade_to is None else named_release(upgrade_to)
    reading = read_logs(
        logs, settings_from(None, config, zone=times.zone, log_timezone=log_timezone), times.range
    )
    for remark in reading.remarks:
        say(plain(remark, "yellow"), stderr=True)
    flags = flag_rows(reading.launches, release)
    others = [row for row in reading.rows if not row.own]
    stops_launch = any(row.is_sure and row.breaks for row in flags)
    if others or stops_launch or len(reading.blind) < reading.servers:
        print_reading(reading, flags, release, as_json)
    if (upgrade_to and stops_launch) or any(
        breaks_in(row, release) if upgrade_to else row.state == "broken" for row in others
    ):
        raise Exit(1)
    if reading.blind:
        raise InputError(f"Cannot tell who calls {', '.join(reading.blind)}.")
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
