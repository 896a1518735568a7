"""`callers` and `scan`: what an upgrade would break, from logs and from source code."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from sglscope.cli.flags import ConfigFile, Json, LogZone, TimeFlags, text
from sglscope.common import words
from sglscope.common.errors import InputError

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
    """Name who calls legacy routes, from logs. Exits 1 if calls fail, or with --upgrade-to if they would."""
    from sglscope.cli.log_reading import read_logs
    from sglscope.cli.printing import plain, print_callers, print_json, say
    from sglscope.collectors.protocol.releases import NEWEST, format_release
    from sglscope.config.settings import audit_settings, named_release
    from sglscope.deprecations.verdict import breaks_in, callers_json, judge_calls

    release = named_release(upgrade_to) if upgrade_to else NEWEST
    reading = read_logs(logs, times.applied_to(audit_settings(config, log_timezone)), times.range)
    for remark in reading.remarks:
        say(plain(remark, "yellow"), stderr=True)
    cannot_tell = InputError(f"Cannot tell who calls {', '.join(reading.blind)}.")
    if len(reading.blind) == reading.servers:
        raise cannot_tell
    listed = callers_json(reading.rows)
    if as_json:
        print_json(listed | {"remarks": reading.remarks})
    else:
        if verdict := judge_calls(reading.rows, release):
            say(plain(f"{verdict.headline}.", "bold red"), verdict.detail)
        elif not reading.blind:
            found = (
                f"{format_release(release)} breaks no caller" if listed["legacy"] else "No legacy call was"
            )
            say(plain(f"{found} seen {reading.span}.", "green"))
        print_callers(listed["legacy"], times.range.zone)
        if own := sum(row["calls"] for row in listed["own_calls"]):
            print(f"\nSet apart: {own:,} of sglscope's own calls.")
    others = [row for row in reading.rows if not row.own]
    if any(breaks_in(row, release) if upgrade_to else row.state == "broken" for row in others):
        raise Exit(1)
    if reading.blind:
        raise cannot_tell


def scan(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Source files or folders.")],
    upgrade_to: UpgradeTo = None,
    as_json: Json = False,
    config: ConfigFile = None,
) -> None:
    """Find legacy routes, fields and imports in source code. Exits 1 if SGLang has removed one."""
    from sglscope.cli.printing import plain, print_json, print_uses, say
    from sglscope.collectors.protocol.releases import NEWEST, format_release
    from sglscope.config.settings import audit_settings, named_release
    from sglscope.deprecations.scan import scan as scan_paths
    from sglscope.deprecations.table import LEGACY

    release = named_release(upgrade_to) if upgrade_to else NEWEST
    table = {legacy.name: legacy for legacy in LEGACY} | dict(audit_settings(config, None).routes)
    result = scan_paths(paths, table.values())
    breaking = [use for use in result.uses if use.legacy.breaks_in(release)]
    for path, reason in result.skipped:
        say(plain(f"Skipped {path}: {reason}.", "yellow"), stderr=True)
    if not result.files:
        raise InputError(f"There is no source file to read in {', '.join(map(str, paths))}.")
    if as_json:
        uses = [
            {
                "path": use.path,
                "line": use.line,
                "name": use.legacy.name,
                "removed_in": use.legacy.removed_in and format_release(use.legacy.removed_in),
                "replacement": use.legacy.replacement,
                "cell": use.cell,
                "text": use.text,
                "breaks": use.legacy.breaks_in(release),
            }
            for use in result.uses
        ]
        skipped = [{"path": path, "reason": reason} for path, reason in result.skipped]
        print_json({"uses": uses, "files": result.files, "skipped": skipped})
    else:
        print_uses(result.uses, release)
        found = (
            f"{words.counted(len(result.uses), 'legacy use')} in {words.counted(result.files, 'source file')}"
        )
        say(f"{found}; {format_release(release)} breaks {len(breaking):,}.")
    if breaking:
        raise Exit(1)
